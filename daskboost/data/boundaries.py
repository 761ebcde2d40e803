"""The cuts of every numeric column, from a sample of rows and each column's first distinct values."""

import itertools
from typing import Any

import numpy as np

from daskboost.data.containers import concatenate, is_sparse
from daskboost.data.cuts import choose_cuts, sort_short_lists
from daskboost.data.distinct import Distinct
from daskboost.data.ragged import Ragged, starts_of
from daskboost.data.tables import read_only
from daskboost.randomness import uniforms
from daskboost.threads import run_in_threads

_SAMPLE_CELLS, _SAMPLE_ROWS = 2**23, (2**12, 2**16)
_SAMPLE_KEY = 0x5A3B1E  # Not the user's seed: bins depend on the data and the binning options alone.
_TILE_CELLS = 2**17
_SHORT_LIST = 32


def count_bins(max_bin: int) -> int:
    """The bins for values. One fewer at 256, so that the code for "missing" fits in a byte as well."""
    return 255 if max_bin == 256 else max_bin


def sample_size(n_rows: int, n_columns: int, n_bins: int) -> int:
    fewest, most = _SAMPLE_ROWS
    return min(n_rows, max(fewest, min(_SAMPLE_CELLS // n_columns, max(most, 32 * n_bins))))


def sampled_rows(n_rows: int, n_sampled: int, start: int, stop: int) -> np.ndarray:
    """The sampled rows from `start` to `stop`, counted from `start`: one from each of `n_sampled` equal stretches."""
    first, last = max(start * n_sampled // n_rows - 1, 0), min(stop * n_sampled // n_rows + 1, n_sampled)
    edges = np.arange(first, last + 1) * n_rows // n_sampled
    rows = edges[:-1] + (uniforms(_SAMPLE_KEY, first, last - first) * np.diff(edges)).astype(np.int64)
    return rows[rows.searchsorted(start) : rows.searchsorted(stop)] - start


def take_sample(values: Any, rows: np.ndarray) -> Any:
    """Some rows of a matrix. Dense ones come in column-major order, ready for sorting."""
    if is_sparse(values):
        return values[rows]
    if values.flags.f_contiguous:
        return values.T.take(rows, axis=1).T
    sample, step = np.empty((len(rows), values.shape[1]), values.dtype, order="F"), 1024
    for start in range(0, len(rows), step):  # In steps that stay in the cache while they are transposed.
        sample[start : start + step] = values[rows[start : start + step]]
    return sample


def find_cuts(
    samples: list[Any],
    distinct: Distinct | None,
    numeric: np.ndarray,
    n_bins: int,
    absent_is_zero: bool,
    n_threads: int,
) -> Ragged:
    """Cuts for the columns where `numeric` is set. `distinct` is None when the samples hold every row."""
    n_rows, n_columns = sum(sample.shape[0] for sample in samples), len(numeric)
    extra = _extra_values(distinct, n_bins) if distinct else Ragged.empty(n_columns)
    stored = _stored_values(samples) if any(map(is_sparse, samples)) else None
    n_cells = n_rows * n_columns if stored is None else len(stored.values)
    n_tiles = min(n_columns, n_cells // _TILE_CELLS + 1)

    def cut_tile(columns: tuple[int, int]) -> Ragged:
        start, stop = columns
        if stored is None:
            ordered = _sort_dense(samples, start + np.flatnonzero(numeric[start:stop]), start, stop)
            n_zeros = np.zeros(stop - start, np.int64)
        else:
            ordered = _sort_lists(stored.section(start, stop))
            n_zeros = (n_rows - ordered.lengths) * absent_is_zero
        return _cut(ordered, n_zeros, extra.section(start, stop), n_bins)

    tiles = list(itertools.pairwise(i * n_columns // n_tiles for i in range(n_tiles + 1)))
    return Ragged.chain(run_in_threads(cut_tile, tiles, n_threads))


def _stored_values(samples: list[Any]) -> Ragged:
    by_column = concatenate(samples).tocsc()
    return Ragged(by_column.indptr.astype(np.int64), by_column.data)


def _extra_values(distinct: Distinct, n_bins: int) -> Ragged:
    """The lists with their zeros, sorted. A full list may have been ended before its zero, so it never gets one."""
    has_zero = distinct.has_zero & (distinct.nonzero.lengths <= n_bins)
    return _sort_lists(Ragged.interleave([distinct.nonzero, Ragged(starts_of(has_zero), np.zeros(has_zero.sum()))]))


def _sort_dense(samples: list[np.ndarray], columns: np.ndarray, start: int, stop: int) -> Ragged:
    """A list for each column from `start` to `stop`: its sorted sample if it is among `columns`, else nothing."""
    n_rows = sum(map(len, samples))
    tile = np.empty((len(columns), n_rows), np.result_type(*{sample.dtype for sample in samples}))
    chosen = slice(start, stop) if len(columns) == stop - start else columns
    np.concatenate([sample[:, chosen].T for sample in samples], axis=1, out=tile)
    tile.sort()
    lengths = np.zeros(stop - start, np.int64)
    lengths[columns - start] = n_rows
    return Ragged(starts_of(lengths), tile.astype(np.float64, copy=False).reshape(-1))


def _sort_lists(lists: Ragged) -> Ragged:
    """A sorted copy. Python is entered only for long lists, so the cost follows the values and not the lists."""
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
    choose_cuts(sample.values, sample.starts, n_zeros, extra.values, extra.starts, n_bins, values, counts, cuts, starts)
    return Ragged(starts, cuts[: starts[-1]])
