"""Refusing row arguments whose pandas indexes show that they are in different orders.

Rows are always matched by position. The indexes are compared through sketches, which have a bounded size and merge, so
that a Dask DataFrame's index is never gathered. An index that was merely reset looks like one in another order; there,
a test of whether y depends on X tells rows that belong together from rows paired by accident.
"""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from daskboost.data.containers import is_instance
from daskboost.data.inputs.chunks import KEEP_TOGETHER, is_dask_frame

_SAMPLE_SIZE = 256  # labels in a sketch
_MOST_ROWS, _MOST_COLUMNS, _N_GROUPS = 20_000, 200, 6  # of the test of independence

# In standard deviations, of the column that scores highest. Among 200 independent ones that is about 3.
_INDEPENDENT, _DEPENDENT = 5.0, 6.0


class IndexSketch(NamedTuple):
    """A summary of the index of some consecutive rows. Its sums wrap at 2**64."""

    n_rows: int
    name: Any
    is_reset: bool  # whether it just counts the rows, in each partition
    total: int  # of the labels' hashes, which is the same for any order
    moment: int  # the sum of each hash times its position
    sampled: np.ndarray  # the least hashes, so that every index that has one of these labels samples it
    positions: np.ndarray  # of the sampled labels

    @classmethod
    def of(cls, index: Any) -> Self:
        hashes, positions = hash_labels(index), np.arange(len(index), dtype=np.uint64)
        sums = int(hashes.sum()), int(hashes @ positions)
        return cls(len(index), index.name, _counts_rows(index), *sums, *_least(hashes, positions))

    @classmethod
    def blank(cls, index: Any) -> Self:
        """Return a sketch without hashes, for rows on which all the indexes agree."""
        return cls.of(index[:0])._replace(n_rows=len(index), is_reset=_counts_rows(index))

    @classmethod
    def merge(cls, parts: Sequence[Self]) -> Self:
        starts = list(itertools.accumulate((part.n_rows for part in parts), initial=0))
        placed = list(zip(parts, starts, strict=False))
        sampled = np.concatenate([part.sampled for part in parts])
        return cls(
            starts[-1],
            parts[0].name,
            all(part.is_reset for part in parts),
            sum(part.total for part in parts) % 2**64,
            sum(part.moment + start * part.total for part, start in placed) % 2**64,
            *_least(sampled, np.concatenate([part.positions + np.uint64(start) for part, start in placed])),
        )

    def contradicts(self, other: Self) -> bool:
        """Return whether the labels that the two share, which may be all or only some, are in different orders."""
        if self.total == other.total:
            return self.moment != other.moment
        if self.is_reset or other.is_reset or self.name != other.name:  # Any labels in common are so by chance.
            return False
        (own, own_positions), (others, other_positions) = self._unrepeated(), other._unrepeated()
        _, here, there = np.intersect1d(own, others, return_indices=True)
        return not np.array_equal(own_positions[here].argsort(), other_positions[there].argsort())

    def _unrepeated(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the sampled labels that only one row has, and their positions.

        The largest is left out, since the sample may hold only some of its rows.
        """
        labels, firsts, counts = np.unique(self.sampled, return_index=True, return_counts=True)
        is_single = counts == 1
        is_single[-1:] &= len(self.sampled) < _SAMPLE_SIZE
        return labels[is_single], self.positions[firsts[is_single]]


def hash_labels(index: Any) -> np.ndarray:
    """Hash each label, so that equal labels get equal hashes whatever the width or unit of their type."""
    import pandas as pd

    if isinstance(index, pd.CategoricalIndex) or (index.dtype == object and index.nlevels == 1):
        index = pd.Index(np.asarray(index)).infer_objects()
    if index.dtype.kind in "Mm":
        index = (pd.DatetimeIndex if index.dtype.kind == "M" else pd.TimedeltaIndex)(index).as_unit("us")
    elif index.dtype.kind in "iuf":
        index = pd.Index(index.to_numpy(np.float64, na_value=np.nan))
    # pandas hashes zero to zero, which would leave that row out of the sums.
    return pd.util.hash_pandas_object(index).to_numpy() + np.uint64(0x9E3779B97F4A7C15)


def _least(hashes: np.ndarray, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    kept = hashes.argpartition(_SAMPLE_SIZE)[:_SAMPLE_SIZE] if len(hashes) > _SAMPLE_SIZE else slice(None)
    return hashes[kept], positions[kept]


def _counts_rows(index: Any) -> bool:
    """Return whether each label is one more than the last, or starts again from zero as joined partitions do."""
    if is_instance(index, "pandas", "RangeIndex"):
        return index.step == 1 or len(index) < 2
    if not (isinstance(index.dtype, np.dtype) and index.dtype.kind in "iu"):
        return not len(index)
    labels = index.to_numpy()
    return bool(((np.diff(labels) == 1) | (labels[1:] == 0)).all())


def has_index(rows: Any) -> bool:
    return is_instance(rows, "pandas", "DataFrame", "Series") or (is_dask_frame(rows) and has_index(rows._meta))


def sketch_indexes(arguments: Mapping[str, Any]) -> dict[str, IndexSketch]:
    """Sketch the index of each in-memory argument that has one. If several are given, no others may be compared."""
    indexes = {name: rows.index for name, rows in arguments.items() if has_index(rows)}
    agree = len(arguments) > 1 and _are_equal(indexes.values())
    return {name: (IndexSketch.blank if agree else IndexSketch.of)(index) for name, index in indexes.items()}


def check_sketches(chunks: Sequence[Mapping[str, IndexSketch]]) -> None:
    """Compare every two arguments, given their sketches in the order of the rows."""
    names = dict.fromkeys(name for chunk in chunks for name in chunk)
    merged = {name: IndexSketch.merge([chunk[name] for chunk in chunks if name in chunk]) for name in names}
    for first, second in itertools.combinations(merged, 2):
        if merged[first].n_rows == merged[second].n_rows and merged[first].contradicts(merged[second]):
            raise ValueError(
                f"The indexes of {first} and {second} show their rows to be in different orders, but rows are matched "
                f"by position. To match them by index, pass `{second}.loc[{first}.index]`, or take both from one "
                f"table. If the positions are right, pass `{second}.values`. With Dask DataFrames, {KEEP_TOGETHER}"
            )


def check_order(arguments: Mapping[str, Any]) -> None:
    """Compare the indexes of arguments that are in memory."""
    indexes = {name: rows.index for name, rows in arguments.items() if has_index(rows)}
    if _are_equal(indexes.values()):
        return
    sketches = {name: IndexSketch.of(index) for name, index in indexes.items()}
    if {"X", "y"} <= sketches.keys() and _was_merely_reset(arguments["X"], arguments["y"], sketches):
        for side in indexes["X"], indexes["y"]:  # Any other argument must go with one of the two.
            check_sketches([{name: sketches[name] for name, index in indexes.items() if not index.equals(side)}])
    else:
        check_sketches([sketches])


def _was_merely_reset(X: Any, y: Any, sketches: Mapping[str, IndexSketch]) -> bool:
    """Return whether the indexes of X and y conflict only because one was reset, which leaves the positions right.

    The two may have been split or shuffled together since, as in cross-validation. If the table was in order at the
    reset, the indexes still rank the rows alike. Otherwise the values have to tell this from a shuffle of only one.
    """
    own, labels = sketches["X"], sketches["y"]
    could_be_reset = any(index.dtype.kind in "iu" for index in (X.index, y.index))
    if not (could_be_reset and len(X) == len(y) and own.contradicts(labels) and y.index.is_unique):
        return False
    if own.total == labels.total and own.is_reset == labels.is_reset:
        return False
    if X.index.dtype.kind == y.index.dtype.kind and y.index[X.index.argsort()].is_monotonic_increasing:
        return True
    return _fits_only_by_position(X, y if y.ndim == 1 else y.iloc[:, 0])


def _are_equal(indexes: Iterable[Any]) -> bool:
    return all(first.equals(second) for first, second in itertools.pairwise(indexes))


def _fits_only_by_position(X: Any, y: Any) -> bool:
    """Return whether `y` clearly depends on `X` as the rows stand, and not when they are matched by index."""
    rng = np.random.default_rng(0)
    limits = zip(X.shape, (_MOST_ROWS, _MOST_COLUMNS), strict=True)
    rows, columns = (rng.choice(n, min(n, most), replace=False) for n, most in limits)
    features, places = [_groups(X.iloc[rows, j]) for j in columns], y.index.get_indexer(X.index[rows])
    is_shared = places >= 0
    as_given, as_indexed = _groups(y.iloc[rows]), _groups(y.iloc[places[is_shared]])
    by_position = max((_dependence(feature, as_given) for feature in features), default=0.0)
    by_index = max((_dependence(feature[is_shared], as_indexed) for feature in features if is_shared.any()), default=0)
    return by_position > _DEPENDENT and by_index < _INDEPENDENT


def _groups(column: Any) -> np.ndarray:
    """Return each row's group: a range of values if they are ordered, and otherwise some of the levels."""
    import pandas as pd

    is_ordered = column.dtype.kind in "biufMm"
    codes, levels = pd.factorize(column if is_ordered else column.astype(str), sort=is_ordered, use_na_sentinel=False)
    if not is_ordered or len(levels) <= _N_GROUPS:
        return codes % _N_GROUPS
    counts = np.bincount(codes)
    return ((counts.cumsum() - counts) * _N_GROUPS // len(codes)).take(codes)


def _dependence(first: np.ndarray, second: np.ndarray) -> float:
    """Return the G-test of independence of two groupings, in standard deviations by Fisher's approximation."""
    counts = np.bincount(first * _N_GROUPS + second, minlength=_N_GROUPS**2).reshape(_N_GROUPS, _N_GROUPS)
    across, down = counts.sum(axis=1), counts.sum(axis=0)
    expected, is_filled = np.outer(across, down) / len(first), counts > 0
    statistic = 2 * float(counts[is_filled] @ np.log(counts[is_filled] / expected[is_filled]))
    freedom = int((np.count_nonzero(across) - 1) * (np.count_nonzero(down) - 1))
    return float(np.sqrt(2 * max(statistic, 0.0)) - np.sqrt(max(2 * freedom - 1, 0)))
