"""The columns that a model was trained on, and how any input is matched to them."""

import difflib
import itertools
import math
import numbers
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from daskboost.data.columns.kinds import (
    CODE,
    EMPTY,
    KIND_NAMES,
    NOTATIONS,
    NUMBER,
    TEXT,
    UNRECORDED,
    ColumnType,
    ColumnTypes,
)
from daskboost.data.columns.levels import UNSEEN, Factorized, Level, extend_levels, level_of
from daskboost.data.columns.tables import Table, read_table
from daskboost.data.containers import as_container, frame_column_names, has_labels, is_integer, is_sparse

MAX_COLUMNS = 2**24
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
    """Column names and types, the levels of categorical columns, and the value that means missing.

    Two schemas are equal if they give the same encoded values, even if only one of them has recorded the kinds.
    """

    n_columns: int
    names: tuple[str, ...] | None
    levels: tuple[tuple[Level, ...] | None, ...]  # None for a numeric column
    missing: float
    types: ColumnTypes = UNRECORDED
    integer_labels: tuple[int, ...] = ()  # the columns that a DataFrame labelled with an integer
    verbatim: frozenset[int] = frozenset()  # the columns in which each spelling that is found becomes a level
    target_names: tuple[str, ...] | None = None  # of the columns of y, if it had several
    # What the dtypes of the training frame listed, used or not. It is no part of the model, and is not saved.
    listed_levels: Mapping[int, tuple[Level, ...]] = field(default_factory=dict)

    @classmethod
    def of(
        cls,
        n_columns: int,
        names: Iterable[str] | None = None,
        levels: Iterable[Iterable[Any] | None] | None = None,
        missing: float = math.nan,
    ) -> Self:
        """Return a checked schema. All columns are numeric unless `levels` says otherwise."""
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

    def with_levels(self, levels: Mapping[int, tuple[Level, ...] | None]) -> Self:
        """Return this schema with other levels in some columns."""
        if not levels:
            return self
        listed = list(self.levels)
        for column, new in levels.items():
            listed[column] = new
        return replace(self, levels=tuple(listed))

    def extended(self, found: Mapping[int, Mapping[Level, int]], limit: int) -> Self:
        """Return this schema with more levels, up to `limit` a column. `found` counts them, most frequent first."""
        extended = self.with_levels({j: self._extended_levels(j, counts, limit) for j, counts in found.items()})
        return replace(extended, verbatim=frozenset()) if self.verbatim else extended

    def _extended_levels(self, column: int, counts: Mapping[Level, int], limit: int) -> tuple[Level, ...]:
        new = list(counts)
        if (kind := self.kind(column)) is not None:
            from daskboost.data.columns.respelling import distinct_levels

            positions = self.find_levels(column, new, is_text=True)
            unseen = {level: counts[level] for level, place in zip(new, positions, strict=True) if place == UNSEEN}
            new = distinct_levels(unseen, kind, column in self.verbatim)
        return extend_levels(self.levels[column] or (), new, limit)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Schema) and self._encoding == other._encoding

    @property
    def _encoding(self) -> tuple[Any, ...]:
        return self.n_columns, self.names, self.levels, repr(self.missing), self.orders

    def __hash__(self) -> int:
        return hash((self.n_columns, self.names))

    def __repr__(self) -> str:
        return f"<Schema of {self.n_columns} columns, {len(self.categorical)} categorical>"

    def __getstate__(self) -> dict[str, Any]:
        return {own.name: getattr(self, own.name) for own in fields(self)}  # Not the cached look-up tables.

    def to_json(self) -> dict[str, Any]:
        """Return plain JSON values. JSON has no NaN or infinity, so `missing` and such levels are written as text."""
        document = {
            "n_columns": self.n_columns,
            "names": None if self.names is None else list(self.names),
            "levels": {str(j): _spell_levels(self.levels[j] or ()) for j in self.categorical},
            "missing": repr(self.missing),
        } | ({"target_names": list(self.target_names)} if self.target_names else {})
        if self.types == UNRECORDED:
            return document
        return document | {
            "usual_kind": self.types.usual.kind,
            "types": {str(j): _spell_type(column) for j, column in sorted(self.types.others.items())},
            "integer_labels": list(self.integer_labels),
        }

    @classmethod
    def from_json(cls, document: Any) -> Self:
        try:
            schema = cls.of(document["n_columns"], _parse_names(document["names"]), None, float(document["missing"]))
            schema = replace(schema, target_names=_parse_names(document.get("target_names")))
            levels = {schema._position(j): _parse_levels(listed) for j, listed in document["levels"].items()}
            if "types" in document:
                others = {schema._position(j): _parse_type(entry) for j, entry in document["types"].items()}
                if document["usual_kind"] not in (None, NUMBER):
                    raise ValueError("the usual kind must be numbers")
                types = ColumnTypes(ColumnType(document["usual_kind"]), others)
                labels = tuple(map(schema._position, document["integer_labels"]))
                schema = replace(schema, types=types, integer_labels=labels)
            if not all(_fits(column, j in levels) for j, column in schema.types.others.items()):
                raise ValueError("a column's type does not agree with its levels")
        except (KeyError, TypeError, ValueError, AttributeError, IndexError, OverflowError) as error:
            raise ValueError(f"The schema is not valid: {type(error).__name__}: {error}") from error
        return schema.with_levels(levels)

    def _position(self, stored: Any) -> int:
        if not 0 <= int(stored) < self.n_columns:
            raise ValueError(f"there is no column {stored}")
        return int(stored)

    def kind(self, column: int) -> str | None:
        """Return what a column held in training: "number", "instant", "duration", "text", "empty", or None."""
        return self.types.of(column).kind

    @cached_property
    def orders(self) -> dict[int, tuple[Level, ...]]:
        """The categories, from the lowest, of each ordered column that is read as their ranks."""
        return {j: column.order for j, column in self.types.others.items() if column.order is not None}

    @property
    def empty(self) -> tuple[int, ...]:
        """The indices of the columns that held no value in training."""
        return tuple(j for j, column in self.types.others.items() if column.kind == EMPTY)

    @property
    def padding(self) -> tuple[int, ...]:
        """The indices of the empty columns that had no header either, which a CSV's trailing separators make."""
        return tuple(j for j in self.empty if self.names and re.fullmatch(r"(Unnamed: \d+)?", str(self.names[j])))

    @cached_property
    def categorical(self) -> tuple[int, ...]:
        """The indices of the categorical columns."""
        if self.levels.count(None) == self.n_columns:
            return ()
        return tuple(j for j, levels in enumerate(self.levels) if levels is not None)

    @cached_property
    def is_categorical(self) -> np.ndarray:
        """Whether each column is categorical: bool (n_columns,)."""
        flags = np.zeros(self.n_columns, bool)
        flags[list(self.categorical)] = True
        return flags

    @property
    def absent(self) -> float:
        """The raw value of an entry that a sparse matrix leaves out."""
        return math.nan if self.missing == 0 else 0.0

    @cached_property
    def absent_values(self) -> np.ndarray:
        """The encoded value of an entry that a sparse matrix leaves out: float64 (n_columns,)."""
        values = np.full(self.n_columns, self.absent)
        if self.absent == 0:
            values[list(self.categorical)] = [self.level_positions[j].get(0, UNSEEN) for j in self.categorical]
        return values

    @cached_property
    def level_positions(self) -> dict[int, dict[Level, int]]:
        """The position of each level, for each categorical or ordered column."""
        listed = {j: self.levels[j] or () for j in self.categorical} | self.orders
        return {j: {level: i for i, level in enumerate(levels)} for j, levels in listed.items()}

    @cached_property
    def _respellings(self) -> dict[int, Any]:
        """The `Respellings` of the columns that have needed one."""
        return {}

    @cached_property
    def _indices(self) -> dict[str, int]:
        return {name: j for j, name in enumerate(self.names or ())}

    @cached_property
    def _takes_floats_as_they_are(self) -> bool:
        return not self.categorical and not self.types.others and math.isnan(self.missing)

    def column_index(self, label: Any, argument: str) -> int:
        """Return the position of a column that the user named in `argument`.

        An integer names the column that bears it as its label. If there is none, it is a position.
        """
        if isinstance(label, tuple):
            label = tuple(part.item() if isinstance(part, np.generic) else part for part in label)
        named = self._indices.get(str(label))
        if named is not None and (not is_integer(label) or named in self.integer_labels):
            return named
        if isinstance(label, str | tuple):
            nearest = difflib.get_close_matches(str(label), self._indices, n=1, cutoff=0.0)
            hint = f"Did you mean {nearest[0]!r}?" if nearest else "X has no column names: give an index."
            raise ValueError(f"{argument} names the column {label!r}, which X does not have. {hint}")
        if not is_integer(label) or not 0 <= label < self.n_columns:
            raise ValueError(
                f"{argument} must give columns by name or by an index from 0 to {self.n_columns - 1}, "
                f"but has {label!r}."
            )
        if self.names and label in self.integer_labels and 0 <= int(self.names[label]) < self.n_columns:
            raise ValueError(
                f"{argument} names the column {label}, which X does not have. X's columns are labelled with integers "
                f"that could be positions too, so give the label: that at position {label} is {self.names[label]}."
            )
        return int(label)

    def column_key(self, column: int) -> int | str:
        """Return what `column_index` reads as this column: its position, or its name where labels are integers too."""
        if self.names is None or not (self.integer_labels or self.types == UNRECORDED):
            return column
        name = self.names[column]
        is_confusable = str(column) in self._indices or (name.isdecimal() and int(name) < self.n_columns)
        return name if is_confusable and name != str(column) else column

    def with_column_keys(self, options: dict[str, Any]) -> dict[str, Any]:
        """Return recorded options, in which integers are positions, as `train` must be given them to mean the same."""

        def keyed(entry: Any) -> Any:
            if isinstance(entry, list):
                return list(map(keyed, entry))
            return self.column_key(entry) if is_integer(entry) and 0 <= entry < self.n_columns else entry

        groups = options.get("interaction_constraints")
        return options | {"interaction_constraints": keyed(groups)} if groups else options

    def label(self, column: int) -> str:
        """Return the name by which messages refer to a column."""
        return repr(self.names[column]) if self.names else str(column)

    def encode(self, X: Any) -> Any:
        """Return any in-memory input as a C-contiguous float matrix, or as canonical CSR if it is sparse.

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
        table = read_table(self.select(X), tuple(self.level_positions), self.missing, self.types, self.label)
        if not self.orders:
            return table
        table = table.writable()
        ranks = (self._encode_column(j, table.categories.pop(j), table.values.dtype) for j in self.orders)
        _write_columns(table.values, self.orders, (np.where(rank == UNSEEN, np.nan, rank) for rank in ranks))
        return table

    def select(self, X: Any) -> Any:
        """Return this schema's columns of a container."""
        places = self.locate(X)
        return X if places is None else X.iloc[:, places]

    def locate(self, X: Any) -> list[int] | None:
        """Return this schema's places in a container, by label if both have labels, or None if they are in order."""
        if has_labels(X) and (given := frame_column_names(X)) != self.names:
            if self.names is not None:
                return _find(self.names, given or list(map(str, X.columns)), X.columns)
            if given and set(given) == set(numbered := list(map(str, range(self.n_columns)))):
                return _find(numbered, given, X.columns)
        self.check_width(X.shape[1])
        return None

    def check_width(self, n_columns: int) -> None:
        if n_columns != self.n_columns:
            raise ValueError(
                f"X has {n_columns} features, but daskboost is expecting {self.n_columns} features as input: "
                "give the same columns as in training."
            )

    def encode_table(self, table: Table) -> Any:
        """Encode what `read` gave, in any memory order."""
        if not self.categorical:
            return table.values
        values = table.writable().values
        positions = (self._encode_column(j, table.categories[j], values.dtype) for j in self.categorical)
        _write_columns(values, self.categorical, positions)
        return values

    def _encode_column(self, column: int, factors: Factorized, dtype: Any) -> np.ndarray:
        return factors.translate(self.find_levels(column, factors.levels, factors.is_text), np.nan, dtype)

    def find_levels(self, column: int, levels: Sequence[Level], is_text: bool) -> list[float]:
        """Return the position of each of `levels` among a column's own: `UNSEEN` if new, NaN if it means missing."""
        known, kind = self.level_positions[column], self.types.of(column).kind
        positions: list[float] = list(map(known.get, levels, itertools.repeat(UNSEEN)))
        if not known or UNSEEN not in positions or kind == CODE:
            return positions
        subject = f"Column {self.label(column)}"
        if kind is None:
            if max(positions) == UNSEEN and {type(x) is str for x in known}.isdisjoint(type(x) is str for x in levels):
                raise ValueError(
                    f"{subject} held categories such as {next(iter(known))!r} in training, "
                    f"but now holds {levels[0]!r}. Give the categories themselves, in the same type."
                )
            return positions
        if column not in self._respellings:
            from daskboost.data.columns.respelling import Respellings

            self._respellings[column] = Respellings(list(known), kind)
        others = [level for level, position in zip(levels, positions, strict=True) if position == UNSEEN]
        found = iter(self._respellings[column].find(others, is_text, subject))
        return [next(found) if position == UNSEEN else position for position in positions]


def _find(wanted: Sequence[str], given: Sequence[str], labels: Iterable[Any]) -> list[int]:
    """Return the place of each wanted name among the given ones, and refuse any that is absent."""
    indices = {name: j for j, name in enumerate(given)}
    if not all(name in indices for name in wanted):
        # A CSV's header may be padded, and XGBoost's files join the parts of a tuple with spaces.
        spelled = [" ".join(map(str, label)) if type(label) is tuple else str(label).strip() for label in labels]
        for spellings in spelled, [name.replace(" ", "_") for name in given]:  # LightGBM's have no spaces.
            others = {name: j for j, name in enumerate(spellings) if given[j] not in wanted}
            lacking = [name for name in wanted if name not in indices and spellings.count(name.strip()) == 1]
            indices |= {name: others[name.strip()] for name in lacking if name.strip() in others}
    if absent := [name for name in wanted if name not in indices]:
        more = f" and {len(absent) - 10} more" if len(absent) > 10 else ""
        unknown = sorted(set(given) - set(wanted))
        instead = f" Its other columns include {unknown[:10]}." if unknown else ""
        raise ValueError(f"X lacks columns that were there in training: {absent[:10]}{more}.{instead}")
    return [indices[name] for name in wanted]


def _write_columns(values: Any, columns: Collection[int], contents: Iterable[np.ndarray]) -> None:
    """Replace some columns of a dense matrix, or their stored entries in a sparse one."""
    if not is_sparse(values):
        for j, column in zip(columns, contents, strict=True):
            values[:, j] = column
    else:
        places = type(values)((np.arange(values.nnz), values.indices, values.indptr), shape=values.shape).tocsc()
        for j, column in zip(columns, contents, strict=True):
            stored = slice(places.indptr[j], places.indptr[j + 1])
            values.data[places.data[stored]] = column[places.indices[stored]]


def _spell_type(column: ColumnType) -> dict[str, Any]:
    entries = column._asdict() | {"order": column.order and _spell_levels(column.order)}
    return {name: entry for name, entry in entries.items() if entry}


def _parse_type(entry: Any) -> ColumnType:
    column = ColumnType(**entry)
    notations = (None, *NOTATIONS.get(column.kind or "", ()))
    if column.kind not in KIND_NAMES or column.notation not in notations or not isinstance(column.unit, str):
        raise ValueError(f"{entry} is not a column's type")
    return column if column.order is None else column._replace(order=_parse_levels(column.order))


def _fits(column: ColumnType, has_levels: bool) -> bool:
    """Return whether a column of this type can have levels, or lack them, as it does."""
    return not has_levels if column.order is not None else has_levels or column.kind not in (TEXT, CODE)


def _parse_names(names: Any) -> tuple[str, ...] | None:
    if names is not None and not (isinstance(names, list) and all(isinstance(name, str) for name in names)):
        raise ValueError("the names must be a list of strings")
    return None if names is None else tuple(names)


def _spell_levels(levels: Iterable[Level]) -> list[Any]:
    return [[repr(level)] if level in (math.inf, -math.inf) else level for level in levels]


def _parse_levels(listed: Any) -> tuple[Level, ...]:
    levels = [float(level[0]) if isinstance(level, list) else level for level in listed]
    is_valid = isinstance(listed, list) and all(type(level) in (str, int, float) for level in levels)
    if not is_valid or len(set(levels)) < len(levels):
        raise ValueError("a column's levels must be a list of distinct strings and numbers")
    return tuple(levels)
