"""Pictures of a model, drawn with matplotlib."""

import itertools
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from daskboost.data.columns.schema import Schema
from daskboost.model.inspection import display_names, feature_importance, level_values, shortened, shown_number
from daskboost.model.tree import LEAF, Ensemble, Tree, round_multipliers
from daskboost.options import check_argument, integer, one_of

# Names come from data, so "$" and "_" in them must not be read as markup.
_PLAIN = {"parse_math": False, "usetex": False}
_IMPORTANCE_LABELS = {"gain": "total gain", "cover": "total cover", "count": "number of splits"}
_MAX_DRAWN_DEPTH, _MOST_DRAWN_LEVELS, _LEVEL_WIDTH = 8, 3, 24
_SPLIT_COLOUR, _LEAF_COLOUR, _CUT_COLOUR = "#e3edf7", "#e5f3e0", "#eeeeee"


def plot_importance(model: Ensemble, kind: str, output: Any, max_features: int, ax: Any) -> Any:
    check_argument("max_features", max_features, integer(1))
    importance, names = feature_importance(model, kind, output), display_names(model.schema)
    leading = np.argsort(-importance, kind="stable")[:max_features][::-1]
    ax = ax or _new_axes(7, 1 + 0.28 * len(leading))
    ax.barh(range(len(leading)), importance[leading])
    ax.set_yticks(range(len(leading)), [shortened(names[j], 40) for j in leading], **_PLAIN)
    ax.set_xlabel(_IMPORTANCE_LABELS[kind])
    ax.margins(y=0.01)
    return ax


def plot_history(model: Ensemble, metric: str | None, ax: Any) -> Any:
    metrics = list(dict.fromkeys(name for curves in model.history.values() for name in curves))
    if not metrics:
        raise ValueError("This model has no history to plot. Train it with eval_set=[(X_valid, y_valid)].")
    metric = metrics[-1] if metric is None else metric
    check_argument("metric", metric, one_of(*metrics))
    ax = ax or _new_axes(7, 4)
    curves = {name: values[metric] for name, values in model.history.items() if metric in values}
    lines = [ax.plot(values, marker="o" if len(values) == 1 else None)[0] for values in curves.values()]
    labels = list(curves)
    if model.best_iteration is not None:
        lines.append(ax.axvline(model.best_iteration, color="grey", linestyle=":"))
        labels.append(f"best_iteration = {model.best_iteration}")
    for text in ax.legend(lines, labels).get_texts():
        text.set(**_PLAIN)
    ax.locator_params(axis="x", integer=True)
    ax.set_xlabel("round")
    ax.set_ylabel(metric, **_PLAIN)
    return ax


def plot_tree(model: Ensemble, index: int, max_depth: int, ax: Any) -> Any:
    trees = [
        (tree, factor)
        for this, factor in zip(model.rounds, round_multipliers(model.rounds), strict=True)
        for tree in this.trees
    ]
    if not trees:
        raise ValueError("This model has no trees to plot: no round found a split.")
    check_argument("tree", index, integer(0, len(trees) - 1))
    check_argument("max_depth", max_depth, integer(1, _MAX_DRAWN_DEPTH))
    tree, multiplier = trees[index]
    places = _lay_out(tree, max_depth)
    depth, height = (max(place[axis] for place in places.values()) for axis in (0, 1))
    ax = ax or _new_axes(3 * (depth + 1), 0.6 * (height + 1) + 0.6)
    for position, (x, y) in places.items():
        node = tree.nodes[position]
        if node["feature"] == LEAF:
            text, colour = f"{node['value'] * multiplier:+.4g}", _LEAF_COLOUR
        elif x == max_depth:
            text, colour = "more splits…", _CUT_COLOUR
        else:
            text, colour = _question(model.schema, tree, node), _SPLIT_COLOUR
            _draw_branches(ax, node, places[position], places)
        text += f"\n{node['count']:,} rows" if node["count"] else f"\ncover {node['cover']:.4g}"
        box = {"boxstyle": "round", "facecolor": colour, "edgecolor": "grey"}
        ax.text(x, y, text, ha="center", va="center", fontsize=8, bbox=box, **_PLAIN)
    ax.set(xlim=(-0.5, depth + 0.5), ylim=(height + 0.6, -0.6))
    whose = f", for {model.output_kind} {shortened(model.output_names[tree.output], 40)}" if model.n_outputs > 1 else ""
    ax.set_title(f"tree {index}{whose}", **_PLAIN)
    ax.set_axis_off()
    return ax


def _lay_out(tree: Tree, max_depth: int) -> dict[int, tuple[int, float]]:
    """Return the (depth, line) of each node that is drawn.

    A node with no drawn children has a line of its own, and a parent lies between its children.
    """
    places: dict[int, tuple[int, float]] = {}
    lines = iter(range(len(tree.nodes)))

    def place(position: int, depth: int) -> float:
        left = int(tree.nodes["left"][position])
        is_end = tree.nodes["feature"][position] == LEAF or depth == max_depth
        line = next(lines) if is_end else (place(left, depth + 1) + place(left + 1, depth + 1)) / 2
        places[position] = depth, line
        return line

    place(0, 0)
    return places


def _question(schema: Schema, tree: Tree, node: Any) -> str:
    """Return the text of a split's box."""
    name = shortened(display_names(schema)[node["feature"]], 24)
    if not node["is_categorical"]:
        limit = shortened(shown_number(schema, node["feature"], node["threshold"]), 26)
        return f"{name} is present" if node["threshold"] == np.inf else f"{name}\n≤ {limit}"
    values = level_values(schema, node, tree.categories)
    texts = [_told_apart(value, schema.levels[node["feature"]] or ()) for value in values[:_MOST_DRAWN_LEVELS]]
    texts += [f"{len(values) - len(texts)} more"] * (len(values) > len(texts))
    separator = ", " if sum(map(len, texts)) < _LEVEL_WIDTH else ",\n"
    return f"{name} in\n{{{separator.join(texts)}}}" if values else f"{name} is missing"


def _told_apart(value: Any, levels: Sequence[Any]) -> str:
    """Return a level in few letters. If others would look the same, those around its first difference are kept."""
    text, short = str(value), shortened(value, _LEVEL_WIDTH)
    twins = [
        str(other)
        for other in levels
        if other != value and len(str(other)) > _LEVEL_WIDTH and shortened(other, _LEVEL_WIDTH) == short
    ]
    if not twins:
        return short
    n_shared = max(sum(itertools.takewhile(bool, map(operator.eq, text, twin, strict=False))) for twin in twins)
    start = max(n_shared - _LEVEL_WIDTH // 2, 0)
    return "…" + shortened(text[start : start + _LEVEL_WIDTH - 2], _LEVEL_WIDTH) + "…"


def _draw_branches(ax: Any, node: Any, start: tuple[int, float], places: dict[int, tuple[int, float]]) -> None:
    answers = ("no", "yes") if node["is_categorical"] else ("yes", "no")
    for side, answer in enumerate(answers):
        x, y = places[node["left"] + side]
        ax.plot([start[0], start[0], x], [start[1], y, y], color="grey", linewidth=0.8)
        label = answer + (", missing" if node["missing_left"] == (side == 0) else "")
        ax.text(x - 0.62, y, label, ha="center", va="bottom", fontsize=7, color="dimgrey")


def _new_axes(width: float, height: float) -> Any:
    try:
        from matplotlib import pyplot
    except ImportError as error:
        raise ImportError("Plots need matplotlib. Install it with: pip install 'daskboost[plot]'") from error
    return pyplot.subplots(figsize=(width, height), layout="constrained")[1]
