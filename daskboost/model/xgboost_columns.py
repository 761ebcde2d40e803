"""How XGBoost's JSON format names columns and categories, in both directions.

Its trees list category codes. An array holds the codes themselves. For a DataFrame, XGBoost 3.1 and later look each
value up in the file's `cats`, and earlier releases take its position in the column's dtype.
"""

import ast
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from daskboost.data.containers import is_frame
from daskboost.data.kinds import CODE, NUMBER, TEXT, ColumnType
from daskboost.data.levels import Level, level_of
from daskboost.data.ragged import starts_of
from daskboost.data.schema import Schema

_MAX_CODE = 2**24 - 1  # XGBoost holds a category in a float32.
_INT64 = 15  # XGBoost's code for the type of a list of integer categories.


class Coding(NamedTuple):
    """One column's categories in the order of XGBoost's codes."""

    names: Sequence[Level]
    positions: np.ndarray  # of each among our levels or ranks: -1 if it is unseen, NaN if it counts as missing

    def sent_right(self, node: Any, categories: np.ndarray) -> np.ndarray:
        """The codes that a split sends right. An ordered column is split by a threshold on the ranks."""
        if node["is_categorical"]:
            goes_right = np.isin(self.positions, categories[node["category_start"] : node["category_stop"]])
        else:
            goes_right = self.positions > node["threshold"]
        return np.flatnonzero(np.where(np.isnan(self.positions), not node["missing_left"], goes_right))


def codings_of(schema: Schema, like: Any) -> dict[int, Coding]:
    """The coding of each categorical or ordered column. With `like`, the codes are those of that frame's dtypes."""
    listed = {} if like is None else categories_like(like, schema, (*schema.categorical, *schema.orders))
    codings = {}
    for j in (*schema.categorical, *schema.orders):
        levels = schema.orders.get(j) or schema.levels[j] or ()
        names = _code_names(schema, j, levels, listed.get(j))
        positions = np.array(schema.find_levels(j, names, any(isinstance(name, str) for name in names)), float)
        codings[j] = Coding(names, np.where(positions < 0, np.nan, positions) if j in schema.orders else positions)
    return codings


def _code_names(schema: Schema, column: int, levels: Any, listed: list[Level] | None) -> Sequence[Level]:
    if listed is not None:
        if schema.kind(column) == CODE:
            raise ValueError(f"Column {schema.label(column)} has only category codes. Give like to from_xgboost first.")
        found = set(schema.find_levels(column, listed, any(isinstance(name, str) for name in listed)))
        levels = [*listed, *(level for position, level in enumerate(levels) if position not in found)]
    are_strings = all(isinstance(level, str) for level in levels)
    is_from_frame = listed is not None or schema.names is not None or column in schema.integer_labels
    is_from_frame &= schema.kind(column) != CODE
    if are_strings or (is_from_frame and all(isinstance(level, int) and level < 2**63 for level in levels)):
        return levels
    if not is_from_frame and all(isinstance(level, int) and 0 <= level <= _MAX_CODE for level in levels):
        return range(max(levels) + 1)  # Each value is its own code, whether it comes in an array or in a frame.
    accepted = "integers" if is_from_frame else f"integers from 0 to {_MAX_CODE:,}"
    raise ValueError(
        f"XGBoost cannot express the categories of column {schema.label(column)}, such as {list(levels[:3])}: "
        f"they must be all strings or all {accepted}. Convert the column and train again."
    )


def categories_like(like: Any, schema: Schema, columns: Sequence[int]) -> dict[int, list[Level]]:
    """The categories of some of a frame's columns, in the order of their codes."""
    if not is_frame(like):
        raise ValueError(f"like must be a pandas DataFrame, but is {type(like).__name__}.")
    frame = schema.select(like)
    return {j: list(map(level_of, frame.iloc[:, j].astype("category").cat.categories.tolist())) for j in columns}


def feature_names(schema: Schema) -> list[str]:
    """XGBoost joins the parts of a MultiIndex's labels with spaces."""
    names = list(schema.names or ())
    if not all(name.startswith("(") for name in names):
        return names
    try:
        labels = list(map(ast.literal_eval, names))
    except (ValueError, SyntaxError):
        return names
    return [" ".join(map(str, label)) for label in labels] if all(type(x) is tuple for x in labels) else names


def write_categories(columns: Sequence[Sequence[Any]]) -> dict[str, Any]:
    """The `cats` object, by which XGBoost recodes a DataFrame. Each column has only strings, only integers, or none."""
    encodings, orders = [], []
    for levels in columns:
        if levels and isinstance(levels[0], int):
            keys = list(levels)
            encodings.append({"type": _INT64, "values": keys})
        else:
            # XGBoost searches these in the order of signed bytes.
            keys = [np.frombuffer(level.encode(), np.int8).tolist() for level in levels]
            offsets = starts_of([len(key) for key in keys]).tolist() if keys else []
            encodings.append({"offsets": offsets, "values": list(itertools.chain(*keys))})
        orders += sorted(range(len(keys)), key=keys.__getitem__)
    return {"enc": encodings, "feature_segments": starts_of([len(c) for c in columns]), "sorted_idx": orders}


def read_categories(encoding: dict[str, Any]) -> list[Any]:
    """One column's levels, from its entry in `cats`."""
    if "offsets" not in encoding:
        return encoding["values"]
    text = bytes(value % 256 for value in encoding["values"])
    return [text[start:stop].decode() for start, stop in itertools.pairwise(encoding["offsets"])]


def type_of_categories(names: Sequence[Level]) -> ColumnType:
    return ColumnType(TEXT if any(isinstance(name, str) for name in names) else NUMBER)
