"""Contributions in the form that the shap package plots."""

from typing import Any

import numpy as np

from daskboost.data.columns.kinds import DURATION, INSTANT
from daskboost.data.columns.schema import Schema
from daskboost.data.containers import has_labels, is_sparse
from daskboost.model.inspection import display_names, shown_number
from daskboost.model.tree import Ensemble


def as_explanation(model: Ensemble, X: Any, contributions: np.ndarray) -> Any:
    """Return a `shap.Explanation` of the contributions for a container of rows."""
    try:
        import shap
    except ImportError as error:
        raise ImportError("explain needs shap. Install it with: pip install 'daskboost[explain]'") from error
    encoded = model.schema.encode(X)
    encoded = encoded.toarray() if is_sparse(encoded) else np.array(encoded, np.float64)
    has_several = contributions.ndim == 3
    return shap.Explanation(
        values=np.moveaxis(contributions[..., :-1], -1, 1),
        base_values=contributions[..., -1],
        data=encoded,
        display_data=_as_shown(model.schema, X, encoded),
        feature_names=display_names(model.schema),
        output_names=list(map(str, model.output_names)) if has_several else None,
    )


def _as_shown(schema: Schema, X: Any, encoded: np.ndarray) -> np.ndarray | None:
    """Return the rows with categories and times as text, or None if there are none. shap sorts a column's text."""
    times = [j for j, column in schema.types.others.items() if column.kind in (INSTANT, DURATION)]
    if not (listed := [*schema.categorical, *schema.orders]) and not times:
        return None
    shown, given = encoded.astype(object), schema.select(X)
    values: list[Any]
    for j in {*listed, *times}:
        if j not in listed:
            values = [shown_number(schema, j, value) for value in encoded[:, j].tolist()]
        elif has_labels(given):  # A level that training never saw keeps its value too.
            values = given.iloc[:, j].tolist()
        else:
            levels = [*(schema.orders.get(j) or schema.levels[j] or ()), "unseen"]
            values = [levels[int(code)] for code in np.nan_to_num(encoded[:, j], nan=-1)]
        shown[:, j] = np.where(np.isnan(encoded[:, j]), "missing", list(map(str, values)))
    return shown
