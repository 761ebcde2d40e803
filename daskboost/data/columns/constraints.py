"""Reading the constraints and the weights that a user gives to columns, by name or index."""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from daskboost.data.columns.schema import Schema
from daskboost.data.containers import is_instance
from daskboost.options import NON_NEGATIVE, check_argument


def monotone_directions(given: Any, schema: Schema) -> np.ndarray:
    """Return each column's direction as int8 (n_columns,): 1 for rising, -1 for falling and 0 for free."""
    directions = np.zeros(schema.n_columns, np.int8)
    for column, direction in given_directions(given, schema).items():
        if direction and schema.levels[column] is not None:
            raise ValueError(
                f"monotone_constraints names column {schema.label(column)}, which is read as unordered categories. To "
                "constrain it, give it an ordered category dtype, leave it out of categorical_features, and pass X "
                "and y themselves: a Dataset or an init_model that was made without the constraint keeps no order."
            )
        directions[column] = direction
    return directions


def interaction_groups(given: Any, schema: Schema) -> list[list[int]] | None:
    """Return the groups of `interaction_constraints` as sorted lists of positions, or None if there are none."""
    if given is None:
        return None
    groups = _as_list(given, "interaction_constraints")
    if any(isinstance(group, str) or not np.iterable(group) for group in groups):
        raise ValueError(f"interaction_constraints must be a list of lists of columns, but is {given!r}.")
    return [
        sorted({schema.column_index(name, "interaction_constraints") for name in group}) for group in groups
    ] or None


def given_directions(given: Any, schema: Schema) -> dict[int, Any]:
    """Return the entries of `monotone_constraints` by the position of their column."""
    by_index = {} if given is None else _by_column(given, schema, "monotone_constraints")
    for direction in by_index.values():
        if not np.isscalar(direction) or direction not in (-1, 0, 1):
            raise ValueError(f"monotone_constraints must hold 1, 0 or -1, but holds {direction!r}.")
    return by_index


def column_weights(given: Any, schema: Schema) -> list[float] | None:
    """Return `feature_weights` as a list with an entry for each column, or None if none were given."""
    if given is None:
        return None
    by_index = _by_column(given, schema, "feature_weights")
    for weight in by_index.values():
        check_argument("Each of feature_weights", weight, NON_NEGATIVE)
    weights = [float(by_index.get(column, 1.0)) for column in range(schema.n_columns)]
    if not any(np.delete(weights, schema.padding)):
        raise ValueError("feature_weights is zero for every column. At least one weight must be positive.")
    return weights


def _by_column(given: Any, schema: Schema, argument: str) -> dict[int, Any]:
    """Return the entries of a list, or of a dict or a Series by column, by the position of their column."""
    is_named_series = is_instance(given, "pandas", "Series") and schema.names and given.index.dtype.kind == "O"
    if isinstance(given, Mapping) or is_named_series:
        return {schema.column_index(name, argument): value for name, value in given.items()}
    by_index = dict(enumerate(_as_list(given, argument)))
    if len(by_index) != schema.n_columns:
        raise ValueError(
            f"{argument} has {len(by_index)} entries, but X has {schema.n_columns} columns. "
            "Give one for each column, or a dict of some."
        )
    return by_index


def _as_list(given: Any, argument: str) -> list[Any]:
    """Return constraints as a list. As in XGBoost, they may be given as text, such as "(1,0,-1)"."""
    try:
        return list(json.loads(given.replace("(", "[").replace(")", "]")) if isinstance(given, str) else given)
    except ValueError, TypeError:
        raise ValueError(f"{argument} must be a list, but is {given!r}.") from None
