"""Choosing each column's cuts, from a sample of the rows and the column's first distinct values.

A column with few values is cut between every two. Otherwise each frequent value gets a bin of its own, and the other
bins hold about equal numbers of rows.
"""

import itertools
from typing import Any

import numpy as np

from daskboost.data.binning.distinct import DistinctValues
from daskboost.data.columns.schema import Schema
from daskboost.data.columns.tables import read_only
from daskboost.data.containers import concatenate, is_sparse
from daskboost.data.ragged import Ragged, RaggedArrays, starts_of
from daskboost.runtime.jit import helper, kernel
from daskboost.runtime.randomness import uniforms
from daskboost.runtime.threads import run_in_threads

_SAMPLE_CELLS, _SAMPLE_ROWS = 2**23, (2**12, 2**16)
_SAMPLE_KEY = 0x5A3B1E  # Not the user's seed: bins depend on the data and the binning options alone.
_TILE_CELLS = 2**17  # Columns are sorted and cut in tiles of about this many values.
_BATCH_TILES = 16  # Tiles are cut in batches, and only one batch's cuts are ever held twice.
_SHORT_LIST = 32
_LARGEST = float(np.finfo(np.float64).max)
_LARGEST_32 = float(np.finfo(np.float32).max)
_INFINITY_32 = 2.0**128  # Where float32's infinity would be, as far as rounding is concerned.


def count_bins(max_bin: int) -> int:
    """Return the number of bins for values. It is one fewer at 256, so that the code for missing fits in a byte too."""
    return 255 if max_bin == 256 else max_bin


def sample_size(n_rows: int, n_columns: int, n_bins: int) -> int:
    fewest, most = _SAMPLE_ROWS
    return min(n_rows, max(fewest, min(_SAMPLE_CELLS // n_columns, max(most, 32 * n_bins))))


def sampled_rows(n_rows: int, n_sampled: int, start: int, stop: int) -> np.ndarray:
    """Return the sampled rows from `start` to `stop`, counted from `start`.

    One row is drawn from each of `n_sampled` equal ranges of all rows.
    """
    first, last = max(start * n_sampled // n_rows - 1, 0), min(stop * n_sampled // n_rows + 1, n_sampled)
    edges = np.arange(first, last + 1) * n_rows // n_sampled
    rows = edges[:-1] + (uniforms(_SAMPLE_KEY, first, last - first) * np.diff(edges)).astype(np.int64)
    return rows[rows.searchsorted(start) : rows.searchsorted(stop)] - start


def take_sample(values: Any, rows: np.ndarray) -> Any:
    """Return some rows of a matrix. Dense ones come in column-major order, ready for sorting."""
    if is_sparse(values):
        return values[rows]
    if values.flags.f_contiguous:
        return values.T.take(rows, axis=1).T
    sample, step = np.empty((len(rows), values.shape[1]), values.dtype, order="F"), 1024
    for start in range(0, len(rows), step):  # In steps that stay in the cache while they are transposed.
        sample[start : start + step] = values[rows[start : start + step]]
    return sample


def level_cuts(schema: Schema, column: int) -> np.ndarray:
    """Return a categorical column's cuts, which lie half a step below the position of each level."""
    return np.arange(len(schema.levels[column] or ())) - 0.5


def find_cuts(
    samples: list[Any], distinct: DistinctValues | None, schema: Schema, n_bins: int, n_threads: int
) -> Ragged:
    """Return the cuts of every column. `distinct` is None when the samples hold every row."""
    n_rows, n_columns = sum(sample.shape[0] for sample in samples), schema.n_columns
    extra = _extra_values(distinct, n_bins) if distinct else Ragged.empty(n_columns)
    stored = _stored_values(samples) if any(map(is_sparse, samples)) else None
    n_cells = n_rows * n_columns if stored is None else len(stored.values)
    n_tiles = min(n_columns, n_cells // _TILE_CELLS + 1)

    def cut_tile(columns: tuple[int, int]) -> Ragged:
        start, stop = columns
        is_categorical = schema.is_categorical[start:stop]
        if stored is None:
            ordered = _sort_dense(samples, start + np.flatnonzero(~is_categorical), start, stop)
            n_zeros = np.zeros(stop - start, np.int64)
        else:
            ordered = _sort_lists(stored.section(start, stop))
            n_zeros = (n_rows - ordered.lengths) * (schema.absent == 0)
        cuts = _cut(ordered, n_zeros, extra.section(start, stop), n_bins)
        return cuts.replace({j: level_cuts(schema, start + j) for j in np.flatnonzero(is_categorical).tolist()})

    tiles = list(itertools.pairwise(i * n_columns // n_tiles for i in range(n_tiles + 1)))
    size = max(_BATCH_TILES, 2 * n_threads)
    batches = (run_in_threads(cut_tile, tiles[i : i + size], n_threads) for i in range(0, n_tiles, size))
    return Ragged.chain(itertools.chain.from_iterable(batches))


def _stored_values(samples: list[Any]) -> Ragged:
    """Return the values that sparse samples store, column by column."""
    by_column = concatenate(samples).tocsc()
    return Ragged(by_column.indptr.astype(np.int64), by_column.data)


def _extra_values(distinct: DistinctValues, n_bins: int) -> Ragged:
    """Return the distinct values and zeros, sorted. A full list may have ended before its zero, and gets none."""
    has_zero = distinct.has_zero & (distinct.nonzero.lengths <= n_bins)
    return _sort_lists(Ragged.interleave([distinct.nonzero, Ragged(starts_of(has_zero), np.zeros(has_zero.sum()))]))


def _sort_dense(samples: list[np.ndarray], columns: np.ndarray, start: int, stop: int) -> Ragged:
    """Return a list for each column from `start` to `stop`: its sorted sample if it is among `columns`, else empty."""
    n_rows = sum(map(len, samples))
    tile = np.empty((len(columns), n_rows), np.result_type(*{sample.dtype for sample in samples}))
    chosen = slice(start, stop) if len(columns) == stop - start else columns
    np.concatenate([sample[:, chosen].T for sample in samples], axis=1, out=tile)
    tile.sort()
    lengths = np.zeros(stop - start, np.int64)
    lengths[columns - start] = n_rows
    return Ragged(starts_of(lengths), tile.astype(np.float64, copy=False).reshape(-1))


def _sort_lists(lists: Ragged) -> Ragged:
    """Return a sorted copy. Python is entered only for long lists, so the cost follows the values and not the lists."""
    ordered = Ragged(lists.starts, lists.values.astype(np.float64))
    sort_short_lists(ordered.values, read_only(ordered.starts), _SHORT_LIST)
    long = np.flatnonzero(ordered.lengths > _SHORT_LIST)
    for start, stop in zip(ordered.starts[long].tolist(), ordered.starts[long + 1].tolist(), strict=True):
        ordered.values[start:stop].sort()
    return ordered


def _cut(sample: Ragged, n_zeros: np.ndarray, extra: Ragged, n_bins: int) -> Ragged:
    most_values = sample.lengths + extra.lengths + 1
    values, counts = np.empty(most_values.max()), np.empty(most_values.max(), np.int64)
    cuts, starts = np.empty(np.minimum(most_values, n_bins).sum()), np.zeros(len(sample) + 1, np.int64)
    choose_cuts(sample.arrays, n_zeros, extra.arrays, n_bins, values, counts, RaggedArrays(starts, cuts))
    return Ragged(starts, cuts[: starts[-1]])


@helper
def _clip(value: float, bound: float) -> float:
    return -bound if value < -bound else bound if value > bound else value


@helper
def cut_between(low: float, high: float) -> float:
    """Return a finite cut near the midpoint, with ``low <= cut < high``.

    If float32 tells the two apart, the cut is the largest float64 that rounds to some float32. The rule
    ``x <= cut`` is then the same as XGBoost's ``float32(x) < threshold``, for every x.
    """
    low_32, high_32 = np.float32(low), np.float32(high)
    if low_32 == high_32:
        middle = _clip(low, _LARGEST) / 2 + _clip(high, _LARGEST) / 2
        return middle if low <= middle < high else _clip(low, _LARGEST)
    above = np.float32(_clip(low, _LARGEST_32) / 2 + _clip(high, _LARGEST_32) / 2)
    return cut_below(high_32 if above <= low_32 else above)


@helper
def cut_below(limit: np.float32) -> float:
    """Return the cut such that ``x <= cut`` if and only if ``float32(x) < limit``."""
    previous = np.nextafter(limit, np.float32(-np.inf))
    tie = (_clip(np.float64(previous), _INFINITY_32) + _clip(np.float64(limit), _INFINITY_32)) / 2
    return tie if np.float32(tie) < limit else np.nextafter(tie, -np.inf)


@kernel
def choose_cuts(
    sample: RaggedArrays,
    n_zeros: np.ndarray,
    extra: RaggedArrays,
    n_bins: int,
    values: np.ndarray,
    counts: np.ndarray,
    out: RaggedArrays,
) -> None:
    """Write each column's cuts to `out`.

    A column's sample is sorted, NaN last, and `n_zeros` counts the zeros that a sparse one leaves out. Its `extra`
    values are sorted too; they occur in the data, and get the bins that the sample leaves over. `values` and `counts`
    are scratch space.
    """
    for column in range(len(n_zeros)):
        n = _count_runs(sample.values[sample.starts[column] : sample.starts[column + 1]], values, counts)
        if n_zeros[column]:
            n = _insert(0.0, n_zeros[column], values, counts, n)
        if n <= n_bins:
            n = _unite(extra.values[extra.starts[column] : extra.starts[column + 1]], values, counts, n)
        first = out.starts[column]
        out.starts[column + 1] = first + _divide(values, counts, n, n_bins, out.values[first:])


@helper
def _count_runs(ordered: np.ndarray, values: np.ndarray, counts: np.ndarray) -> int:
    """Write the distinct values of a sorted list and their counts, and return how many there are."""
    n, run, previous = 0, 0, np.nan
    for i in range(len(ordered)):
        value = _clip(ordered[i], _LARGEST)
        if value != value:
            break
        is_new = int(value != previous)
        n += is_new
        run = run * (1 - is_new) + 1
        values[np.uint64(n - 1)], counts[np.uint64(n - 1)], previous = value, run, value
    return n


@helper
def _insert(value: float, count: int, values: np.ndarray, counts: np.ndarray, n: int) -> int:
    """Add `count` of one value to the `n` sorted values, and return their new number."""
    place = 0
    while place < n and values[place] < value:
        place += 1
    if place < n and values[place] == value:
        counts[place] += count
        return n
    for i in range(n, place, -1):
        values[i], counts[i] = values[i - 1], counts[i - 1]
    values[place], counts[place] = value, count
    return n + 1


@helper
def _unite(extra: np.ndarray, values: np.ndarray, counts: np.ndarray, n: int) -> int:
    """Add the extra values that are not among the `n` sorted values, once each, and return their new number."""
    shift = len(extra)
    for i in range(n - 1, -1, -1):
        values[i + shift], counts[i + shift] = values[i], counts[i]
    old, new, united = shift, 0, 0
    while old < n + shift or new < shift:
        if new == shift or (old < n + shift and values[old] <= _clip(extra[new], _LARGEST)):
            value, count = values[old], counts[old]
            old += 1
        else:
            value, count = _clip(extra[new], _LARGEST), 1
            new += 1
        if united == 0 or values[united - 1] != value:
            values[united], counts[united] = value, count
            united += 1
    return united


@helper
def _heavy_values(counts: np.ndarray, n: int, n_bins: int) -> tuple[float, int, int]:
    """Return the least count of a heavy value, the number of rows with light values, and the number of forced cuts.

    A heavy value gets a bin of its own, which forces a cut on either side. A value is heavy if it has at least the
    share of the rows that a bin of the light values would have.
    """
    total, most = 0, 0
    for i in range(n):
        total += counts[i]
        most = counts[i] if counts[i] > most else most
    threshold, light, n_forced, may_fall = total / n_bins, total, 0, True
    while most >= threshold:
        light, n_heavy, n_forced = 0, 0, 0
        for i in range(n):
            n_heavy += counts[i] >= threshold
            light += 0 if counts[i] >= threshold else counts[i]
            n_forced += i > 0 and (counts[i] >= threshold or counts[i - 1] >= threshold)
        if n_forced >= n_bins:  # Light values between the heavy ones need bins too.
            threshold, light, n_forced, may_fall = 1.1 * threshold, total, 0, False
        elif may_fall and light / (n_bins - n_heavy) < 0.99 * threshold:
            threshold = light / (n_bins - n_heavy)
        else:
            break
    return threshold, light, n_forced


@helper
def _divide(values: np.ndarray, counts: np.ndarray, n: int, n_bins: int, cuts: np.ndarray) -> int:
    """Cut around each heavy value, and share the other cuts evenly among the rest. Return the number of cuts."""
    threshold, light, n_forced = 0.0, 0, 0
    if n > n_bins:
        threshold, light, n_forced = _heavy_values(counts, n, n_bins)
    n_cuts, n_free, n_optional, filled = 0, n_bins - 1 - n_forced, n - 1 - n_forced, 0
    share = light / (n_free + 1)
    for i in range(n - 1):
        count, following = counts[i], counts[np.uint64(i + 1)]
        filled += count if count < threshold else 0
        if count < threshold and following < threshold:
            n_optional -= 1
            if n_free == 0 or (filled + following / 2 <= share and n_optional >= n_free):
                continue
            n_free -= 1
        cuts[n_cuts] = cut_between(values[i], values[i + 1])
        n_cuts += 1
        light -= filled
        filled, share = 0, light / (n_free + 1)
    return n_cuts


@kernel
def sort_short_lists(values: np.ndarray, starts: np.ndarray, longest: int) -> None:
    """Sort, NaN last, each list of at most `longest` values."""
    for column in range(len(starts) - 1):
        first, stop = starts[column], starts[column + 1]
        if stop - first <= longest:
            for i in range(first + 1, stop):
                value, place = values[i], i
                while place > first and value == value and not values[place - 1] <= value:
                    values[place] = values[place - 1]
                    place -= 1
                values[place] = value
