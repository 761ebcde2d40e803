"""Reading the monotone and interaction constraints that a user gives, by column name or index."""

from typing import Any

import numpy as np

from daskboost.data.columns.inference import given_directions, parse_constraints
from daskboost.data.columns.schema import Schema


def monotone_directions(given: Any, schema: Schema) -> np.ndarray:
    """int8 (n_columns,): 1 for rising, -1 for falling and 0 for free."""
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
    if given is None:
        return None
    groups = parse_constraints(given, "interaction_constraints")
    if any(isinstance(group, str) or not np.iterable(group) for group in groups):
        raise ValueError(f"interaction_constraints must be a list of lists of columns, but is {given!r}.")
    return [
        sorted({schema.column_index(name, "interaction_constraints") for name in group}) for group in groups
    ] or None
