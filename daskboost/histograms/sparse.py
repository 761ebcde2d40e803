"""Building and adding the histograms of sparse rows, at a cost that follows their stored entries.

A sparse histogram lists only the bins that have rows, in ascending order. It never lists the bin of a column's absent
entries, whose sums are the node's total less the column's other bins.
"""

from typing import NamedTuple, Self

import numpy as np
from numpy import uint64

from daskboost.histograms.fixed_point import (
    NO_SUMS,
    FixedPoint,
    IntSums,
    add_to_bin,
    has_rows,
    plus,
    read_lanes,
    row_sums,
    write_lanes,
)
from daskboost.histograms.shard_view import INT64S, UINT32S, node_rows, view_at
from daskboost.runtime.intrinsics import array_at, prefetch, trailing_zeros
from daskboost.runtime.jit import helper, kernel, subroutine

_SPARE_BINS = 3  # An accumulator's bins are read four at a time.
_ROWS_AHEAD = 16
_BINS_PER_LINE = 16
_BINS_PER_MARK = 2  # With more entries than one to this many bins, reading all bins costs less than marking some.

Run = tuple[int, int]  # A start and a stop.


class ListedBins(NamedTuple):
    """Storage for sparse histograms, each of which is a run of it."""

    bins: np.ndarray  # uint32 (n,): the index that each would have in a dense histogram.
    sums: np.ndarray  # int64 (n * lanes,)

    @classmethod
    def empty(cls, n: int, lanes: int) -> Self:
        return cls(np.empty(n, np.uint32), np.empty(n * lanes, np.int64))


class SparseHistograms(NamedTuple):
    """The histograms of some nodes, in parts that add up to them.

    Part p of node i is the run of `listed` from ``starts[p, i]`` to ``starts[p, i + 1]``.
    """

    starts: np.ndarray  # int64 (n_parts, n_nodes + 1)
    listed: ListedBins
    totals: np.ndarray  # int64 (n_parts, n_nodes, lanes)


class Accumulator(NamedTuple):
    """One thread's dense histogram of all columns, in which it adds up a sparse one. It is zero between calls."""

    histogram: np.ndarray  # int64
    marks: np.ndarray  # uint64: a bit for each bin that has been added to.

    @classmethod
    def for_threads(cls, n_threads: int, n_bins: int, lanes: int) -> Self:
        """Both arrays have a row for each thread."""
        histograms = np.zeros((n_threads, lanes * (n_bins + _SPARE_BINS)), np.int64)
        return cls(histograms, np.zeros((n_threads, n_bins // 64 + 8), np.uint64))


@helper
def count_entries(shards: np.ndarray, node: int, most: int) -> int:
    """Count the entries that these shards store in a node's rows, up to `most`."""
    n_entries = 0
    for address in shards:
        shard = view_at(address)
        row_starts = array_at(INT64S, shard.row_starts, (shard.n_rows + 1,))
        for row in node_rows(shard, node).rows:
            n_entries += row_starts[uint64(row) + uint64(1)] - row_starts[row]
            if n_entries >= most:
                return most
    return n_entries


@subroutine
def build_sparse(
    shards: np.ndarray,
    node: int,
    n_entries: int,
    bin_range: Run,
    scale: FixedPoint,
    accumulator: Accumulator,
    out: ListedBins,
    end: int,
) -> tuple[int, IntSums]:
    """List the histogram of the rows that these shards have in a node, from place `end` of `out` on.

    Only the bins in `bin_range` are listed. `n_entries` is what `count_entries` gave, and `out` needs room for one
    more. Returns the new end, and the rows' total.
    """
    low, high = bin_range
    is_marked = _BINS_PER_MARK * n_entries < high - low
    is_trimmed = (high - low + _SPARE_BINS) * len(scale.lanes) < len(accumulator.histogram)
    total = NO_SUMS
    for address in shards:
        shard = view_at(address)
        rows, gradients, weights = node_rows(shard, node)
        row_starts = array_at(INT64S, shard.row_starts, (shard.n_rows + 1,))
        bins = array_at(UINT32S, shard.codes, (shard.n_codes,))
        for i in range(len(rows)):
            prefetch(row_starts, rows[uint64(min(i + _ROWS_AHEAD, len(rows) - 1))])
            ahead = uint64(rows[uint64(min(i + _ROWS_AHEAD // 2, len(rows) - 1))])
            prefetch(gradients, ahead)
            for line in range(4):
                prefetch(bins, min(row_starts[ahead] + line * _BINS_PER_LINE, row_starts[ahead + uint64(1)]))
            row = uint64(rows[i])
            sums, first, stop = row_sums(gradients, weights, row, scale), row_starts[row], row_starts[row + uint64(1)]
            total = plus(total, sums)
            if is_trimmed:
                first, stop = first_from(bins, first, stop, low), first_from(bins, first, stop, high)
            if is_marked:
                _add_row(bins, first, stop, sums, scale, True, accumulator)
            else:
                _add_row(bins, first, stop, sums, scale, False, accumulator)
    if not is_marked:
        end = _take_all(accumulator.histogram, bin_range, scale, out, end)
    elif n_entries:
        end = _take_marked(accumulator, bin_range, scale, out, end)
    return end, total


@helper
def _mark(marks: np.ndarray, index: int) -> None:
    marks[uint64(index) >> uint64(6)] |= uint64(1) << (uint64(index) & uint64(63))


@helper
def _add_row(
    bins: np.ndarray, first: int, stop: int, sums: IntSums, scale: FixedPoint, is_marked: bool, out: Accumulator
) -> None:
    """`is_marked` must be a constant. A four's loads come before its stores, which the processor would wait for."""
    while first + 4 <= stop:
        four = bins[uint64(first)], bins[uint64(first + 1)], bins[uint64(first + 2)], bins[uint64(first + 3)]
        for k in range(4):
            add_to_bin(out.histogram, four[k], sums, scale)
            if is_marked:
                _mark(out.marks, four[k])
        first += 4
    while first < stop:
        add_to_bin(out.histogram, bins[uint64(first)], sums, scale)
        if is_marked:
            _mark(out.marks, bins[uint64(first)])
        first += 1


@helper
def _take_all(histogram: np.ndarray, bin_range: Run, scale: FixedPoint, out: ListedBins, end: int) -> int:
    """Move the bins that have rows from an accumulator to `out`, looking at every one. Returns the new end."""
    for at in range(bin_range[0], bin_range[1], 4):
        four = (
            read_lanes(histogram, at, scale),
            read_lanes(histogram, at + 1, scale),
            read_lanes(histogram, at + 2, scale),
            read_lanes(histogram, at + 3, scale),
        )
        for k in range(4):
            write_lanes(histogram, at + k, NO_SUMS, scale)
            write_lanes(out.sums, end, four[k], scale)
            out.bins[uint64(end)] = at + k
            end += has_rows(four[k], scale)
    return end


@helper
def _take_marked(accumulator: Accumulator, bin_range: Run, scale: FixedPoint, out: ListedBins, end: int) -> int:
    """Move the marked bins from an accumulator to `out`. Returns the new end."""
    histogram, marks, start = accumulator.histogram, accumulator.marks, end
    for word in range(bin_range[0] >> 6, (bin_range[1] + 63) >> 6):
        bits = marks[uint64(word)]
        if bits:
            marks[uint64(word)] = 0
            while bits:
                out.bins[uint64(end)] = 64 * word + trailing_zeros(bits)
                bits, end = bits & (bits - uint64(1)), end + 1
    for i in range(start, end):  # In a loop of its own, no branch keeps the cache misses from overlapping.
        index = out.bins[uint64(i)]
        write_lanes(out.sums, i, read_lanes(histogram, index, scale), scale)
        write_lanes(histogram, index, NO_SUMS, scale)
    return end


@helper
def first_from(bins: np.ndarray, start: int, stop: int, least: int) -> int:
    """Return the first place from `start` on whose bin is at least `least`, or else `stop`."""
    while start < stop:
        middle = (start + stop) >> 1
        start, stop = (middle + 1, stop) if bins[uint64(middle)] < least else (start, middle)
    return start


@helper
def copy_run(source: ListedBins, run: Run, scale: FixedPoint, out: ListedBins, end: int) -> int:
    """Copy a run to place `end` of `out`, which may be an earlier place in the same arrays. Returns the new end."""
    (start, stop), lanes = run, len(scale.lanes)
    for i in range(stop - start):
        out.bins[uint64(end + i)] = source.bins[uint64(start + i)]
    for i in range((stop - start) * lanes):
        out.sums[uint64(end * lanes + i)] = source.sums[uint64(start * lanes + i)]
    return end + stop - start


@helper
def _times(lanes: IntSums, flag: bool) -> IntSums:
    mask = -np.int64(flag)
    return lanes[0] & mask, lanes[1] & mask, lanes[2] & mask, lanes[3] & mask


@helper
def _add_runs(
    a: ListedBins, a_run: Run, b: ListedBins, b_run: Run, scale: FixedPoint, out: ListedBins, end: int
) -> int:
    """Write the sum of two runs from place `end` of `out` on. Returns the new end."""
    (i, i_stop), (j, j_stop) = a_run, b_run
    while i < i_stop and j < j_stop:
        first, second = a.bins[uint64(i)], b.bins[uint64(j)]
        in_a, in_b = first <= second, second <= first
        out.bins[uint64(end)] = min(first, second)
        lanes = plus(_times(read_lanes(a.sums, i, scale), in_a), _times(read_lanes(b.sums, j, scale), in_b))
        write_lanes(out.sums, end, lanes, scale)
        i, j, end = i + in_a, j + in_b, end + 1
    return copy_run(b, (j, j_stop), scale, out, copy_run(a, (i, i_stop), scale, out, end))


@helper
def add_sparse_parts(
    parts: SparseHistograms,
    position: int,
    bin_range: Run,
    scale: FixedPoint,
    accumulator: Accumulator,
    out: ListedBins,
    first_place: int,
) -> Run:
    """Add up the parts of the node at `position`, within `bin_range`, and return the run of `out` that has the sum.

    The run lies as far past `first_place` as all parts have bins before it, so other nodes and ranges never overlap it.
    """
    listed, n_parts, start = parts.listed, len(parts.starts), first_place
    previous = run = (first_place, first_place)
    for part in range(n_parts):
        stop = parts.starts[part, position + 1]
        first = first_from(listed.bins, parts.starts[part, position], stop, bin_range[0])
        previous, run = run, (first, first_from(listed.bins, first, stop, bin_range[1]))
        start += first - parts.starts[part, 0]
        for i in range(first, run[1] if n_parts > 2 else first):  # Merging by pairs would copy each bin many times.
            index = listed.bins[uint64(i)]
            lanes = plus(read_lanes(accumulator.histogram, index, scale), read_lanes(listed.sums, i, scale))
            write_lanes(accumulator.histogram, index, lanes, scale)
            _mark(accumulator.marks, index)
    if n_parts > 2:
        return start, _take_marked(accumulator, bin_range, scale, out, start)
    return start, _add_runs(listed, previous, listed, run, scale, out, start)


def add_sparse(a: SparseHistograms, b: SparseHistograms, scale: FixedPoint) -> SparseHistograms:
    """Return the sum, in new arrays, of two sets of histograms that each have one part."""
    room = sum(int(part.starts[0, -1] - part.starts[0, 0]) for part in (a, b))
    total = SparseHistograms(np.zeros_like(a.starts), ListedBins.empty(room, len(scale.lanes)), a.totals + b.totals)
    _add_sparse(a, b, scale, total)
    return total


@kernel
def _add_sparse(a: SparseHistograms, b: SparseHistograms, scale: FixedPoint, out: SparseHistograms) -> None:
    for i in range(out.starts.shape[1] - 1):
        a_run, b_run = (a.starts[0, i], a.starts[0, i + 1]), (b.starts[0, i], b.starts[0, i + 1])
        out.starts[0, i + 1] = _add_runs(a.listed, a_run, b.listed, b_run, scale, out.listed, out.starts[0, i])
