"""A model described in numbers and words: importances, the table of nodes, the summary."""

import datetime
import math
from typing import TYPE_CHECKING, Any

import numpy as np

from daskboost.data.columns.kinds import DURATION, INSTANT
from daskboost.data.columns.schema import Schema
from daskboost.model.forest import Forest
from daskboost.model.tree import Ensemble
from daskboost.options import Range, check_argument, one_of

if TYPE_CHECKING:
    import pandas as pd

_MOST_SECONDS = 6e10  # Python has no date much further from 1970.


def display_names(schema: Schema) -> list[Any]:
    """Return the columns' own names, or "f0", "f1", ... for an array."""
    return list(schema.names) if schema.names is not None else [f"f{j}" for j in range(schema.n_columns)]


def feature_importance(model: Ensemble, kind: str, output: Any = None) -> np.ndarray:
    """Return the total gain, cover or count of each column's splits, as float64 (n_columns,)."""
    check_argument("kind", kind, one_of("gain", "cover", "count"))
    forest = Forest.of(model.rounds)
    splits, names = forest.splits, model.output_names
    if output is not None:
        check_argument("output", output, Range(f"one of {names!r:.200}", names.__contains__))
        splits = splits[forest.outputs[forest.tree_of_node[splits]] == names.index(output)]
    weights = None if kind == "count" else forest.nodes[kind][splits]
    return np.bincount(forest.nodes["feature"][splits], weights, model.schema.n_columns).astype(np.float64)


def gain_shares(model: Ensemble) -> np.ndarray:
    """Return each column's share of all gain. Several targets count alike, whatever their units."""
    forest = Forest.of(model.rounds)
    gains, outputs = forest.nodes["gain"][forest.splits], forest.outputs[forest.tree_of_node[forest.splits]]
    if model.output_kind == "target":
        gains = gains / np.maximum(np.bincount(outputs, gains), np.finfo(float).tiny)[outputs]
    totals = np.bincount(forest.nodes["feature"][forest.splits], gains, model.schema.n_columns)
    return totals / (totals.sum() or 1.0)


def node_frame(model: Ensemble) -> pd.DataFrame:
    """Return the table that `Model.to_frame` gives, with the rounds' multipliers folded into the values."""
    import pandas as pd

    forest = Forest.scaled(model.rounds)
    nodes, trees = forest.nodes, forest.tree_of_node
    is_split = nodes["feature"] >= 0
    names = np.fromiter([*display_names(model.schema), None], object)  # A leaf's feature, -1, picks None.

    def at_splits(values: np.ndarray) -> Any:
        return pd.Series(pd.array(values)).where(is_split)

    return pd.DataFrame(
        {
            "tree": trees,
            "round": forest.rounds[trees],
            "output": forest.outputs[trees],
            "node": np.arange(len(nodes)) - forest.node_starts[trees],
            "depth": forest.depths,
            "feature": pd.Series(names[nodes["feature"]], dtype=object),
            "threshold": np.where(is_split & ~nodes["is_categorical"], nodes["threshold"], np.nan),
            "categories": _categories_sent_right(forest, model.schema),
            "missing_left": at_splits(nodes["missing_left"]),
            "left": at_splits(nodes["left"]),
            "right": at_splits(nodes["left"] + 1),
            "value": nodes["value"],
            "gain": np.where(is_split, nodes["gain"], np.nan),
            "cover": nodes["cover"],
            "count": nodes["count"],
        }
    )


def _categories_sent_right(forest: Forest, schema: Schema) -> np.ndarray:
    """Return an object array (n_nodes,) with a list of values at each categorical split, and None elsewhere."""
    lists = np.full(len(forest.nodes), None, object)
    for position in forest.splits[forest.nodes["is_categorical"][forest.splits]]:
        categories = forest.categories[forest.category_starts[forest.tree_of_node[position]] :]
        lists[position] = level_values(schema, forest.nodes[position], categories)
    return lists


def level_values(schema: Schema, node: Any, categories: np.ndarray) -> list[Any]:
    """Return the values that a categorical node sends right, given its tree's `categories`."""
    levels: Any = schema.levels[node["feature"]]
    return [levels[level] for level in categories[node["category_start"] : node["category_stop"]].tolist()]


def summary(model: Ensemble) -> str:
    """Return the one line that a model prints as."""
    n_categorical = sum(levels is not None for levels in model.schema.levels)
    parts = [
        model.objective["name"] + (f" with {model.n_outputs} outputs" if model.n_outputs > 1 else ""),
        size_of(model),
        counted(model.schema.n_columns, "column") + (f" ({n_categorical:,} categorical)" if n_categorical else ""),
    ]
    if model.best_iteration is not None:
        parts.append(f"best_iteration={model.best_iteration}")
    return f"<daskboost.Model: {', '.join(parts)}>"


def size_of(model: Ensemble) -> str:
    most_leaves = max(((len(tree.nodes) + 1) // 2 for this in model.rounds for tree in this.trees), default=0)
    size = f"{counted(model.n_rounds, 'round')}, {counted(model.n_trees, 'tree')}"
    return size + (f" of up to {most_leaves:,} leaves" if most_leaves > 1 else "")


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def shortened(value: Any, width: int) -> str:
    """Return a value as printable text, without its middle if it is long. Names often differ only at one end."""
    text = "".join(character if character.isprintable() else repr(character)[1:-1] for character in str(value))
    return text if len(text) <= width else f"{text[: width // 2]}…{text[1 - (width + 1) // 2 :]}"


def shown_number(schema: Schema, column: int, value: float) -> str:
    """Return an encoded value of a numeric column as the user knows it: perhaps a date, a duration or a level."""
    if (order := schema.orders.get(column)) and 0 <= value < math.inf:
        return str(order[min(int(value), len(order) - 1)])
    if schema.kind(column) in (INSTANT, DURATION) and abs(value) < _MOST_SECONDS:
        span = datetime.timedelta(seconds=value if abs(value) < 1 else math.floor(value))
        if schema.kind(column) == DURATION:
            return f"-{-span}" if value < 0 else str(span)
        return str(datetime.datetime(1970, 1, 1) + span).removesuffix(" 00:00:00")
    return f"{value:.7g}"
