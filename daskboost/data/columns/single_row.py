"""Encoding one row in plain Python, which is many times as quick as reading it column by column.

It takes the usual values: numbers where training had numbers, known levels, new words, and gaps. A row with any other
is read as a table, so there is one set of rules.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from daskboost.data.columns.kinds import CODE, DURATION, INSTANT
from daskboost.data.columns.schema import Schema

_NUMBERS = frozenset([float, int, bool, *(np.dtype(code).type for code in "?fd" + np.typecodes["AllInteger"])])
_LEVELS = _NUMBERS | {str}
_LARGEST_EXACT = 2**53


class RowEncoder:
    def __init__(self, schema: Schema) -> None:
        self._schema, self._names = schema, list(schema.names or ())
        kinds = {j: column.kind for j, column in schema.types.others.items()}
        self._is_usable = CODE not in kinds.values()
        # For each column that does not take numbers as they are, the levels that it does take.
        self._tables: dict[int, Mapping[Any, float]] = {
            j: {} for j, kind in kinds.items() if kind in (INSTANT, DURATION)
        }
        self._tables |= schema.level_positions

    def of_mapping(self, row: Mapping[Any, Any]) -> np.ndarray:
        """Return the encoded (1, n_columns) matrix of a dict with a value for each column."""
        if self._names and (encoded := self._encoded([row.get(name, ...) for name in self._names])) is not None:
            return encoded
        if any(np.ndim(value) for name, value in row.items() if str(name) in (self._names or [str(name)])):
            raise TypeError(
                "X is a dict of lists, but a dict is read as one row. Make a table with `pandas.DataFrame(X)`."
            )
        import pandas as pd

        return self._schema.encode(pd.DataFrame([dict(row)]))

    def of_frame(self, frame: Any) -> np.ndarray:
        """Return the encoded matrix of a DataFrame of one row."""
        row = frame.iloc[0]  # It is ten times as quick with categories, but would round large integers among floats.
        values = (row if row.dtype == object else frame.to_numpy(object)[0]).tolist()
        if frame.columns.tolist() != self._names and (places := self._schema.locate(frame)):
            values = [values[j] for j in places]
        encoded = self._encoded(values)
        return self._schema.encode(frame) if encoded is None else encoded

    def _encoded(self, values: Sequence[Any]) -> np.ndarray | None:
        """Return None unless every value is a usual one."""
        encoded, tables, missing = list(values), self._tables, self._schema.missing
        if not self._is_usable or missing == missing:  # A value that means missing is compared in its column's type.
            return None
        for j, value in enumerate(values):
            if value is None or (type(value) in _NUMBERS and value != value):
                encoded[j] = math.nan
            elif j in tables:
                if type(value) not in _LEVELS:
                    return None
                if (position := tables[j].get(value)) is None:
                    if type(value) is not str or self._schema.levels[j] is None:
                        return None
                    [position] = self._schema.find_levels(j, [value], is_text=True)
                encoded[j] = position
            elif type(value) not in _NUMBERS or (type(value) is int and abs(value) > _LARGEST_EXACT):
                return None
        return np.array([encoded], np.float64)
