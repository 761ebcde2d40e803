"""A model as a short piece of HTML. All text passes through `_text`, since names come from data."""

from html import escape
from typing import Any

import numpy as np

from daskboost.model.inspection import counted, display_names, gain_shares, shortened, size_of
from daskboost.model.tree import Ensemble

_MOST_COLUMNS, _MOST_POINTS = 10, 300
_WIDTH, _HEIGHT, _LEFT, _BELOW = 360, 170, 62, 20
_COLOURS = "#1f77b4", "#d95f02", "#1b9e77", "#7570b3", "#e7298a"


def as_html(model: Ensemble, report: Any) -> str:
    names, schema = model.output_names, model.schema
    outputs = ", ".join(map(str, names[:8])) + (f" and {len(names) - 8:,} more" if len(names) > 8 else "")
    facts = {
        "Task": model.objective["name"],
        model.output_kind.capitalize() + ("es" if model.output_kind == "class" else "s"): len(names) > 1 and outputs,
        "Size": size_of(model),
        "Columns": f"{schema.n_columns:,}, of which {len(schema.categorical):,} categorical",
        "Best round": model.best_iteration is not None and str(model.best_iteration),
        "Fit": report and str(report),
    }
    rows = "".join(_row(_text(name), _text(value, 400)) for name, value in facts.items() if value)
    figures = f'<div style="display:flex;flex-wrap:wrap;gap:2em">{_curves(model)}{_importances(model)}</div>'
    return f'<div style="max-width:52em"><b>daskboost.Model</b><table>{rows}</table>{figures}</div>'


def _text(value: Any, width: int = 40) -> str:
    return escape(shortened(value, width)).replace("$", "<span>$</span>")  # A notebook would read $...$ as a formula.


def _row(*cells: str) -> str:
    style = "text-align:left;vertical-align:top;padding-right:0.6em"
    return "<tr>" + "".join(f'<td style="{style}">{cell}</td>' for cell in cells) + "</tr>"


def _importances(model: Ensemble) -> str:
    shares, names = gain_shares(model), display_names(model.schema)
    leading = [j for j in np.argsort(-shares, kind="stable")[:_MOST_COLUMNS] if shares[j] > 0]
    bar = '<div style="width:{:.0f}px;height:0.8em;background:' + _COLOURS[0] + '"></div>'
    rows = "".join(
        _row(_text(names[j]), f"{shares[j]:.1%}", bar.format(120 * shares[j] / shares.max())) for j in leading
    )
    return rows and f"<div>Share of gain<table>{rows}</table></div>"


def _curves(model: Ensemble) -> str:
    """Draw the last metric on each evaluation set."""
    metric = next((name for values in model.history.values() for name in reversed(values)), None)
    curves = {name: np.array(values[metric], float) for name, values in model.history.items() if metric in values}
    known = np.concatenate([np.empty(0), *(own[np.isfinite(own)] for own in curves.values())])
    if not len(known):
        return ""
    low, high, n_rounds = known.min(), known.max(), max(map(len, curves.values()))
    shapes, keys = [], []
    for position, (name, values) in enumerate(curves.items()):
        rounds = np.unique(np.linspace(0, len(values) - 1, _MOST_POINTS).astype(int))
        rounds, colour = rounds[np.isfinite(values[rounds])], _COLOURS[position % len(_COLOURS)]
        across = _LEFT + (_WIDTH - _LEFT - 4) * rounds / max(n_rounds - 1, 1)
        down = 8 + (_HEIGHT - _BELOW - 12) * (high - values[rounds]) / (high - low or 1)
        points = " ".join(f"{x:.1f},{y:.1f}" for x, y in zip(across.repeat(2), down.repeat(2), strict=True))
        shapes.append(
            f'<polyline points="{points}" fill="none" stroke="{colour}" stroke-width="2" stroke-linecap="round"/>'
        )
        keys.append(f'<span style="color:{colour}">{_text(name)} {values[-1]:.5g}</span>')
    labels = [(_LEFT - 6, 12, f"{high:.4g}"), (_LEFT - 6, _HEIGHT - _BELOW, f"{low:.4g}")]
    labels.append((_WIDTH, _HEIGHT - 4, counted(n_rounds, "round")))
    shapes += [
        f'<text x="{x}" y="{y}" text-anchor="end" font-size="11" fill="currentColor">{own}</text>'
        for x, y, own in labels
    ]
    shapes.append(f'<path d="M{_LEFT} 0V{_HEIGHT - _BELOW}H{_WIDTH}" fill="none" stroke="grey"/>')
    picture = f'<svg width="{_WIDTH}" height="{_HEIGHT}">{"".join(shapes)}</svg>'
    return f"<div>{_text(metric)}: {', '.join(keys)}<br>{picture}</div>"
