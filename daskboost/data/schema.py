"""The columns that a model was trained on, and how any input is matched to them."""

import difflib
import itertools
import math
import numbers
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any, Self

import numpy as np

from daskboost.data.containers import as_container, column_names, is_frame, is_sparse
from daskboost.data.levels import Factors, Level, level_of
from daskboost.data.tables import Table, read_table

MAX_COLUMNS = 2**24
UNSEEN = -1
_FLOATS = (np.dtype(np.float32), np.dtype(np.float64))


@dataclass(frozen=True)
class Encoded:
    """A matrix that is in encoded form already, which `Schema.encode` hands back as it is."""

    matrix: Any

    @property
    def shape(self) -> tuple[int, int]:
        return self.matrix.shape


@dataclass(frozen=True, eq=False, repr=False)
class Schema:
    """Column names, the levels of categorical columns, and the value that means missing."""

    n_columns: int
    names: tuple[str, ...] | None
    levels: tuple[tuple[Level, ...] | None, ...]  # None for a numeric column
    missing: float

    @classmethod
    def of(
        cls,
        n_columns: int,
        names: Iterable[str] | None = None,
        levels: Iterable[Iterable[Any] | None] | None = None,
        missing: float = math.nan,
    ) -> Self:
        """A checked schema; all columns are numeric unless `levels` says otherwise."""
        if not isinstance(n_columns, numbers.Integral) or not 0 < n_columns <= MAX_COLUMNS:
            raise ValueError(f"The number of columns must be from 1 to {MAX_COLUMNS:,}, but is {n_columns!r}.")
        names = None if names is None else tuple(names)
        if names is not None and not len(names) == len(set(names)) == n_columns:
            raise ValueError(f"There must be one distinct name for each of the {n_columns} columns.")
        listed: tuple[Any, ...] = (None,) * n_columns
        if levels is not None:
            listed = tuple(None if column is None else tuple(map(level_of, column)) for column in levels)
            if len(listed) != n_columns or any(len(set(column)) < len(column) for column in filter(None, listed)):
                raise ValueError(f"There must be distinct levels, or none, for each of the {n_columns} columns.")
        return cls(int(n_columns), names, listed, float(missing))

    def with_levels(self, levels: dict[int, tuple[Level, ...]]) -> Self:
        """This schema with other levels in some columns."""
        if not levels:
            return self
        listed = list(self.levels)
        for column, new in levels.items():
            listed[column] = new
        return type(self)(self.n_columns, self.names, tuple(listed), self.missing)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Schema) and self.to_json() == other.to_json()

    def __hash__(self) -> int:
        return hash((self.n_columns, self.names))

    def __repr__(self) -> str:
        return f"<Schema of {self.n_columns} columns, {len(self.categorical)} categorical>"

    def __getstate__(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(self)}  # Not the cached look-up tables.

    def to_json(self) -> dict[str, Any]:
        """Plain JSON values. JSON has no NaN or infinity, so `missing` is text, and so is such a level, in a list."""
        return {
            "n_columns": self.n_columns,
            "names": None if self.names is None else list(self.names),
            "levels": {
                str(j): [[repr(level)] if level in (math.inf, -math.inf) else level for level in self.levels[j] or ()]
                for j in self.categorical
            },
            "missing": repr(self.missing),
        }

    @classmethod
    def from_json(cls, document: Any) -> Self:
        try:
            names = document["names"]
            if names is not None and not (isinstance(names, list) and all(isinstance(name, str) for name in names)):
                raise ValueError("the names must be a list of strings")
            schema = cls.of(document["n_columns"], names, None, float(document["missing"]))
            levels = {
                schema.column_index(int(j), "levels"): _parse_levels(listed) for j, listed in document["levels"].items()
            }
        except (KeyError, TypeError, ValueError, AttributeError, IndexError, OverflowError) as error:
            raise ValueError(f"The schema is not valid: {type(error).__name__}: {error}") from error
        return schema.with_levels(levels)

    @cached_property
    def categorical(self) -> tuple[int, ...]:
        """The indices of the categorical columns."""
        if self.levels.count(None) == self.n_columns:
            return ()
        return tuple(j for j, levels in enumerate(self.levels) if levels is not None)

    @property
    def absent(self) -> float:
        """The raw value of an entry that a sparse matrix leaves out."""
        return math.nan if self.missing == 0 else 0.0

    @cached_property
    def absent_values(self) -> np.ndarray:
        """The encoded value of an entry that a sparse matrix leaves out: float64 (n_columns,)."""
        values = np.full(self.n_columns, self.absent)
        if self.absent == 0:
            values[list(self.categorical)] = [self._positions[j].get(0, UNSEEN) for j in self.categorical]
        return values

    @cached_property
    def _positions(self) -> dict[int, dict[Level, int]]:
        return {j: {level: i for i, level in enumerate(self.levels[j] or ())} for j in self.categorical}

    @cached_property
    def _indices(self) -> dict[str, int]:
        return {name: j for j, name in enumerate(self.names or ())}

    @cached_property
    def _takes_floats_as_they_are(self) -> bool:
        return not self.categorical and math.isnan(self.missing)

    def column_index(self, name_or_index: Any, argument: str) -> int:
        """The position of a column that the user named in `argument`."""
        if isinstance(name_or_index, str):
            if name_or_index in self._indices:
                return self._indices[name_or_index]
            nearest = difflib.get_close_matches(name_or_index, self._indices, n=1, cutoff=0.0)
            hint = f"Did you mean {nearest[0]!r}?" if nearest else "X has no column names: give an index."
            raise ValueError(f"{argument} names the column {name_or_index!r}, which X does not have. {hint}")
        is_index = isinstance(name_or_index, numbers.Integral) and not isinstance(name_or_index, bool)
        if not is_index or not 0 <= name_or_index < self.n_columns:
            raise ValueError(
                f"{argument} must give columns by name or by an index from 0 to {self.n_columns - 1}, "
                f"but has {name_or_index!r}."
            )
        return int(name_or_index)

    def label(self, column: int) -> str:
        """How messages refer to a column."""
        return repr(self.names[column]) if self.names else str(column)

    def encode(self, X: Any) -> Any:
        """Any in-memory input as a C-contiguous float matrix, or as canonical CSR if it is sparse.

        Missing values are NaN. A category is its position in `levels`, or -1. The result may be `X` itself.
        """
        is_plain = type(X) is np.ndarray and X.ndim == 2 and X.dtype in _FLOATS and X.flags.carray
        if is_plain and self._takes_floats_as_they_are and X.shape[1] == self.n_columns:
            return X
        if isinstance(X, Encoded):
            return X.matrix
        values = self.encode_table(self.read(as_container(X)))
        return values if is_sparse(values) else np.require(values, requirements=("C", "A"))

    def read(self, X: Any) -> Table:
        """Read this schema's columns from what `as_container` gave."""
        return read_table(self.select(X), self.categorical, self.missing)

    def select(self, X: Any) -> Any:
        """This schema's columns of a container: by name if both have names, else by position."""
        if is_frame(X):
            given = column_names(X)
            if self.names is not None and given != self.names:
                return X.iloc[:, self._find(self.names, given or list(map(str, X.columns)))]
            if self.names is None and given is not None and set(X.columns) == set(range(self.n_columns)):
                return X[list(range(self.n_columns))]
        self.check_width(X.shape[1])
        return X

    def check_width(self, n_columns: int) -> None:
        if n_columns != self.n_columns:
            raise ValueError(
                f"X has {n_columns} features, but daskboost is expecting {self.n_columns} features as input: "
                "give the same columns as in training."
            )

    @staticmethod
    def _find(wanted: Sequence[str], given: Sequence[str]) -> list[int]:
        indices = {name: j for j, name in enumerate(given)}
        if absent := [name for name in wanted if name not in indices]:
            more = f" and {len(absent) - 10} more" if len(absent) > 10 else ""
            raise ValueError(f"X lacks columns that were there in training: {absent[:10]}{more}.")
        return [indices[name] for name in wanted]

    def encode_table(self, table: Table) -> Any:
        """Like `encode`, in whatever memory order the table has."""
        values = table.values
        positions = (self._encode_column(j, table.categories[j], values.dtype) for j in self.categorical)
        if not is_sparse(values):
            for j, column in zip(self.categorical, positions, strict=True):
                values[:, j] = column
        elif self.categorical:
            places = type(values)((np.arange(values.nnz), values.indices, values.indptr), shape=values.shape).tocsc()
            for j, column in zip(self.categorical, positions, strict=True):
                stored = slice(places.indptr[j], places.indptr[j + 1])
                values.data[places.data[stored]] = column[places.indices[stored]]
        return values

    def _encode_column(self, column: int, factors: Factors, dtype: Any) -> np.ndarray:
        known = self._positions[column]
        positions = list(map(known.get, factors.levels, itertools.repeat(UNSEEN)))
        if known and max(positions, default=0) == UNSEEN:
            kinds = {isinstance(level, str) for level in known}
            if kinds.isdisjoint(isinstance(level, str) for level in factors.levels):
                raise ValueError(
                    f"Column {self.label(column)} held categories such as {next(iter(known))!r} in training, "
                    f"but now holds {factors.levels[0]!r}. Give the categories themselves, in the same type."
                )
        return factors.translate(positions, np.nan, dtype)


def _parse_levels(listed: Any) -> tuple[Level, ...]:
    levels = [float(level[0]) if isinstance(level, list) else level for level in listed]
    is_valid = isinstance(listed, list) and all(type(level) in (str, int, float) for level in levels)
    if not is_valid or len(set(levels)) < len(levels):
        raise ValueError("a column's levels must be a list of distinct strings and numbers")
    return tuple(levels)
