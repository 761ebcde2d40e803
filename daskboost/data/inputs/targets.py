"""What comes with each row besides its features: label, weight, base margin and query."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from daskboost.data.containers import NUMERIC_KINDS, as_array, as_floats, concatenate, is_frame, is_instance, is_sparse

# Given some rows' labels as `as_column` gave them, and their weights, it returns the labels and weights to train on.
LabelEncoder = Callable[[Any, np.ndarray | None], tuple[np.ndarray, np.ndarray | None]]
_MAY_BE_TABLES = "y", "base_margin"
DROP_UNLABELLED = "Pass missing_labels='drop' to leave out the rows without a label."


class EncodedLabels(NamedTuple):
    """A y that is turned into numbers while it is read, so that it stays beside X and keeps its index."""

    y: Any
    encoder: LabelEncoder


class Targets(NamedTuple):
    labels: np.ndarray  # float64 (n_rows,), or (n_targets, n_rows), where NaN is a target that a row lacks
    weights: np.ndarray | None  # float64 (n_rows,)
    base_margin: np.ndarray | None  # float64 (n_outputs, n_rows)

    def take(self, rows: slice) -> Self:
        return type(self)(self.labels[..., rows], *(None if other is None else other[..., rows] for other in self[1:]))

    def filled(self, summary: Summary) -> Self:
        """Replace the values in rows of weight zero that a loss could not take, since losses see those rows too."""
        labels, weights, margin = self
        if counted_rows(weights) is None:
            return self
        labels = np.where(summary.admits(labels), labels, summary.label_min)
        return type(self)(labels, weights, None if margin is None else np.where(np.isfinite(margin), margin, 0.0))


class Summary(NamedTuple):
    """The facts about the targets that are checked before training starts. Labels at weight zero play no part."""

    label_min: float
    label_max: float
    labels_are_integers: bool
    min_weight: float  # the least that is positive
    max_weight: float
    has_weights: bool
    has_queries: bool
    base_margin_outputs: int  # 0 if the user gave no base margin
    n_weighted_rows: int  # those of positive weight
    target_ranges: tuple[tuple[float, float], ...] = ()  # the least and greatest label in each column of a 2-D y
    has_gaps: bool = False  # whether some rows lack some of those

    @classmethod
    def of(cls, targets: Targets, has_queries: bool) -> Self:
        labels, weights, base_margin = targets
        if (counted := counted_rows(weights)) is not None:
            labels = labels[..., counted]
        table = np.atleast_2d(labels)
        lows = (np.fmin.reduce(table, axis=1, initial=math.inf) + 0.0).tolist()
        highs = (np.fmax.reduce(table, axis=1, initial=-math.inf) + 0.0).tolist()
        return cls(
            min(lows),
            max(highs),
            not (np.floor(labels) < labels).any(),
            1.0 if weights is None else float(np.where(weights > 0, weights, math.inf).min(initial=math.inf)),
            1.0 if weights is None else float(weights.max(initial=0.0)),
            weights is not None,
            has_queries,
            0 if base_margin is None else len(base_margin),
            labels.shape[-1],
            tuple(zip(lows, highs, strict=True)) if labels.ndim == 2 else (),
            labels.ndim == 2 and bool(np.isnan(labels).any()),
        )

    @classmethod
    def merge(cls, summaries: Sequence[Self]) -> Self:
        merges: Any = min, max, all, min, max, any, any, max, sum, _widest, any
        return cls(*(merge(values) for merge, values in zip(merges, zip(*summaries, strict=True), strict=True)))

    @property
    def n_targets(self) -> int:
        """The number of columns in y."""
        return len(self.target_ranges) or 1

    def to_json(self) -> dict[str, Any]:
        """Return plain JSON values. JSON has no infinity, so the ends of the labels are written as text."""
        ranges = [list(map(repr, ends)) for ends in self.target_ranges]
        return self._asdict() | {"label_max": repr(self.label_max), "target_ranges": ranges}

    @classmethod
    def from_json(cls, document: Mapping[str, Any], n_rows: int) -> Self:
        """Read what `to_json` gave. Stores of release 0.1.0 lack the last three fields, and counted every row."""
        fields = {"n_weighted_rows": n_rows, "target_ranges": (), "has_gaps": False, **document}
        kinds: Any = float, float, bool, float, float, bool, bool, int, int, _read_ranges, bool
        return cls._make(kind(fields[name]) for name, kind in zip(cls._fields, kinds, strict=True))

    def admits(self, labels: np.ndarray) -> np.ndarray:
        """Return whether each label is of the range and kind that this summary states."""
        is_within = (self.label_min <= labels) & (labels <= self.label_max)
        is_within = is_within & (np.rint(labels) == labels) if self.labels_are_integers else is_within
        return is_within | np.isnan(labels) if self.has_gaps else is_within

    def covers(self, targets: Targets) -> bool:
        """Return whether these labels and weights could be among those that were summarised."""
        own = self.of(targets, self.has_queries)
        has_weights_within = self.min_weight <= own.min_weight and own.max_weight <= self.max_weight
        return has_weights_within and bool(self.admits(targets.labels).all())


def _widest(ranges: Sequence[tuple[tuple[float, float], ...]]) -> tuple[tuple[float, float], ...]:
    if len(set(map(len, ranges))) > 1:
        raise ValueError("The chunks of y differ in their number of columns.")
    return tuple((min(low for low, _ in own), max(high for _, high in own)) for own in zip(*ranges, strict=True))


def _read_ranges(stored: Any) -> tuple[tuple[float, float], ...]:
    return tuple((float(low), float(high)) for low, high in stored)


def as_column(values: Any, argument: str) -> Any:
    """Return a row argument with shape (n,), or (n, k) for y or a base margin. A pandas object keeps its index."""
    if is_sparse(values):
        raise TypeError(f"{argument} must be dense, but is a sparse matrix. Pass {argument}.toarray().")
    may_be_table = argument in _MAY_BE_TABLES
    if is_frame(values) and values.shape[1] == 1:
        values = values.iloc[:, 0]
    if is_instance(values, "pandas", "Series") or (is_frame(values) and values.shape[1] and may_be_table):
        return values
    array = as_array(values, argument)
    if array.ndim == 2 and array.shape[1] == 1:
        array = array[:, 0]
    if array.ndim != 1 and not (array.ndim == 2 and array.shape[1] and may_be_table):
        raise ValueError(f"{argument} should be a 1d array with one value per row, but has shape {array.shape}.")
    return array


def join_columns(chunks: Sequence[Any], argument: str) -> Any:
    """Join consecutive chunks of an argument into one column, which keeps their index if they have one."""
    columns = [as_column(chunk, argument) for chunk in chunks]
    columns = [column for column in columns if len(column)] or columns[:1]  # Empty chunks may have any dtype.
    if len(columns) > 1 and not isinstance(columns[0], np.ndarray):
        import pandas as pd

        return pd.concat(columns)
    return concatenate(columns) if columns else np.empty(0)


def counted_rows(weights: np.ndarray | None) -> np.ndarray | None:
    """Return a mask of the rows of positive weight, or None if that is all of them."""
    return None if weights is None or weights.all() else weights > 0


def read_targets(
    columns: Mapping[str, Any], first_row: int, encoder: LabelEncoder | None = None, allows_gaps: bool = False
) -> Targets:
    """Read y, sample_weight and base_margin from what `as_column` gave.

    At weight zero the others may hold NaN, and so may a 2-D y in any row if it `allows_gaps`.
    """
    weights, margin = columns.get("sample_weight"), columns.get("base_margin")
    if weights is not None:
        weights = read_target(weights, "sample_weight", first_row)
    counted = counted_rows(weights)
    if margin is not None:
        margin = np.atleast_2d(read_target(margin, "base_margin", first_row, counted))
    if encoder is None:
        return Targets(read_target(columns["y"], "y", first_row, counted, allows_gaps), weights, margin)
    return Targets(*encoder(columns["y"], weights), margin)


def _as_numbers(column: Any, argument: str) -> np.ndarray:
    if is_frame(column):
        return np.array([_as_numbers(each, argument) for _, each in column.items()])
    if not isinstance(column, np.ndarray) or column.dtype.kind not in NUMERIC_KINDS:
        from daskboost.data.columns.frames import numbers

        is_flat = column.ndim == 1
        column = numbers(column, argument) if is_flat else np.stack([numbers(each, argument) for each in column.T], 1)
    return np.array(as_floats(column).T, np.float64, order="C")


def read_target(
    column: Any, argument: str, first_row: int, counted: np.ndarray | None = None, allows_gaps: bool = False
) -> np.ndarray:
    """Return what `as_column` gave as a new float64 array, rows last. It must be finite in the `counted` rows."""
    try:
        values = _as_numbers(column, argument)
    except TypeError, ValueError:
        if counted is None:
            raise
        values = np.full(column.shape[::-1], np.nan)  # Perhaps only rows that do not count hold something else.
        values[..., counted] = _as_numbers(column[counted], argument)
    is_valid = np.isfinite(values)
    if argument == "sample_weight":
        is_valid &= values >= 0
    if argument == "y" and values.ndim == 2:
        is_valid |= np.isnan(values) & allows_gaps
        if len(values) == 2:  # These may be the bounds of censored times. Other objectives refuse infinity.
            is_valid[1] |= values[1] == np.inf
    if counted is not None:
        is_valid |= ~counted
    if not is_valid.all():
        place = tuple(np.argwhere(~is_valid)[0])
        value = values[place]
        what = "NaN" if np.isnan(value) else "infinity" if np.isinf(value) else f"a negative value, {value},"
        way_out = DROP_UNLABELLED if argument == "y" and what == "NaN" else "Drop such rows or give them a value."
        raise ValueError(f"Input {argument} contains {what} in row {first_row + place[-1]}. {way_out}")
    return values


class QueryRuns(NamedTuple):
    """The runs of equal query ids in one chunk."""

    ids: np.ndarray
    lengths: np.ndarray

    @classmethod
    def of(cls, qid: Any) -> Self:
        column = as_column(qid, "qid")
        ids = np.asarray(column)
        if is_missing(column).any():
            raise ValueError("qid contains missing values. Every row needs the id of its query.")
        starts = np.flatnonzero(np.append(True, ids[1:] != ids[:-1]))[: len(ids)]
        return cls(ids[starts], np.diff(starts, append=len(ids)))


def is_missing(column: Any) -> np.ndarray:
    """Return whether each entry of what `as_column` gave is NaN, null or masked."""
    if isinstance(column, np.ndarray) and column.dtype.kind in NUMERIC_KINDS:
        return np.isnan(as_floats(column))
    import pandas as pd

    return np.asarray(pd.isna(column)) | (np.ma.getmaskarray(column) if np.ma.is_masked(column) else False)


def is_unlabelled(y: Any) -> np.ndarray:
    """Return whether each row of what `as_column` gave lacks its label, or all of its labels."""
    return is_missing(y) if y.ndim == 1 else is_missing(y).all(axis=1)


def find_query_starts(chunks: Sequence[QueryRuns]) -> np.ndarray:
    """Return the first row of each query, and then the number of rows. A query may span chunks."""
    ids = np.concatenate([chunk.ids for chunk in chunks if len(chunk.ids)])
    ids = ids.astype(str) if ids.dtype == object else ids
    ends = np.cumsum(np.concatenate([chunk.lengths for chunk in chunks]))
    is_last = np.append(ids[1:] != ids[:-1], True)
    ids, starts = ids[is_last], np.append(0, ends[is_last])
    _, firsts = np.unique(ids, return_index=True)
    if len(firsts) < len(ids):
        query = np.setdiff1d(np.arange(len(ids)), firsts)[0]
        raise ValueError(
            f"qid {ids[query]} comes back in row {starts[query]}, after other queries. "
            "The rows of a query must be consecutive: sort the data by qid."
        )
    return starts
