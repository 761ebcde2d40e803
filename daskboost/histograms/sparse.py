"""Histograms of sparse rows: for each node, the cells of its stored entries, listed in ascending order of bin.

No list holds a column's absent bin, whose cell is the node's total less the column's other cells.
"""

from typing import NamedTuple

import numpy as np
from numpy import uint64

from daskboost.histograms.dense import node_rows
from daskboost.histograms.fixed_point import (
    NO_SUMS,
    FixedPointScale,
    add_to_bin,
    has_rows,
    plus,
    read_lanes,
    row_sums,
    write_lanes,
)
from daskboost.intrinsics import prefetch, trailing_zeros
from daskboost.jit import helper, kernel

SPARE_CELLS = 3  # Cells are read four at a time.
_ROWS_AHEAD = 16
_BINS_PER_LINE = 16
_BINS_PER_MARK = 2  # With more entries than one to this many bins, reading all bins costs less than marking some.


class SparseHistograms(NamedTuple):
    """Node i has the cells from ``starts[i]`` to ``starts[i + 1]``. There may be spare room after the last."""

    starts: np.ndarray  # int64 (n_nodes + 1,)
    bins: np.ndarray  # uint32 (n_cells,)
    cells: np.ndarray  # int64 (n_cells * lanes,)
    totals: np.ndarray  # int64 (n_nodes, lanes)


@kernel
def count_entries(
    row_starts: np.ndarray, order: np.ndarray, ranges: np.ndarray, nodes: np.ndarray, n_bins: int, out: np.ndarray
) -> int:
    """Write the most cells that each node's list can have: its stored entries, up to `n_bins`. Returns their sum."""
    n_cells = 0
    for position in range(len(nodes)):
        rows = order[ranges[nodes[position], 0] : ranges[nodes[position], 1]]
        n_entries = 0
        for row in rows:
            n_entries += row_starts[uint64(row) + uint64(1)] - row_starts[row]
            if n_entries >= n_bins:
                break
        out[position] = min(n_entries, n_bins)
        n_cells += out[position]
    return n_cells


@kernel
def build_lists(
    row_starts: np.ndarray,
    bins: np.ndarray,
    gradients: np.ndarray,
    weights: np.ndarray,
    order: np.ndarray,
    ranges: np.ndarray,
    nodes: np.ndarray,
    n_entries: np.ndarray,
    low: int,
    high: int,
    scale: FixedPointScale,
    dense: np.ndarray,
    marks: np.ndarray,
    out: SparseHistograms,
) -> None:
    """List each node's cells of the bins from `low` to `high`. `out` needs room for one more cell than it gets.

    `dense` has a cell for every bin, then `SPARE_CELLS`, and `marks` a bit for each bin. Both are zero before and
    after.
    """
    out.starts[0] = 0
    for position in range(len(nodes)):
        rows, pairs = node_rows(order, ranges, nodes[position], gradients)
        is_marked = _BINS_PER_MARK * n_entries[position] < high - low
        is_trimmed = (high - low + SPARE_CELLS) * len(scale.lanes) < len(dense)
        total = NO_SUMS
        for i in range(len(rows)):
            prefetch(row_starts, rows[uint64(min(i + _ROWS_AHEAD, len(rows) - 1))])
            ahead = uint64(rows[uint64(min(i + _ROWS_AHEAD // 2, len(rows) - 1))])
            prefetch(pairs, ahead)
            for line in range(4):
                prefetch(bins, min(row_starts[ahead] + line * _BINS_PER_LINE, row_starts[ahead + uint64(1)]))
            row = uint64(rows[i])
            sums, first, stop = row_sums(pairs, weights, row, scale), row_starts[row], row_starts[row + uint64(1)]
            total = plus(total, sums)
            if is_trimmed:
                first, stop = first_from(bins, first, stop, low), first_from(bins, first, stop, high)
            if is_marked:
                _add_row(bins, first, stop, sums, scale, True, dense, marks)
            else:
                _add_row(bins, first, stop, sums, scale, False, dense, marks)
        write_lanes(out.totals[position], 0, NO_SUMS, scale)
        add_to_bin(out.totals[position], 0, total, scale)
        end = out.starts[position]
        if not is_marked:
            end = _take_all(dense, low, high, scale, out, end)
        elif len(rows):
            end = _take_marked(dense, marks, low, high, scale, out, end)
        out.starts[position + 1] = end


@helper
def _add_entry(
    found: int, sums: tuple, scale: FixedPointScale, is_marked: bool, dense: np.ndarray, marks: np.ndarray
) -> None:
    add_to_bin(dense, found, sums, scale)
    if is_marked:
        marks[uint64(found) >> uint64(6)] |= uint64(1) << (uint64(found) & uint64(63))


@helper
def _add_row(
    bins: np.ndarray,
    first: int,
    stop: int,
    sums: tuple,
    scale: FixedPointScale,
    is_marked: bool,
    dense: np.ndarray,
    marks: np.ndarray,
) -> None:
    """`is_marked` must be a constant. A four's loads come before its stores, which the processor would wait for."""
    while first + 4 <= stop:
        four = bins[uint64(first)], bins[uint64(first + 1)], bins[uint64(first + 2)], bins[uint64(first + 3)]
        for k in range(4):
            _add_entry(four[k], sums, scale, is_marked, dense, marks)
        first += 4
    while first < stop:
        _add_entry(bins[uint64(first)], sums, scale, is_marked, dense, marks)
        first += 1


@helper
def _take_all(dense: np.ndarray, low: int, high: int, scale: FixedPointScale, out: SparseHistograms, end: int) -> int:
    for at in range(low, high, 4):
        four = (
            read_lanes(dense, at, scale),
            read_lanes(dense, at + 1, scale),
            read_lanes(dense, at + 2, scale),
            read_lanes(dense, at + 3, scale),
        )
        for k in range(4):
            write_lanes(dense, at + k, NO_SUMS, scale)
            write_lanes(out.cells, end, four[k], scale)
            out.bins[uint64(end)] = at + k
            end += has_rows(four[k], scale)
    return end


@helper
def _take_marked(
    dense: np.ndarray, marks: np.ndarray, low: int, high: int, scale: FixedPointScale, out: SparseHistograms, end: int
) -> int:
    """The cells are moved in a loop of their own, in which no branch keeps their cache misses from overlapping."""
    start = end
    for word in range(low >> 6, (high + 63) >> 6):
        bits = marks[uint64(word)]
        if bits:
            marks[uint64(word)] = 0
            while bits:
                out.bins[uint64(end)] = 64 * word + trailing_zeros(bits)
                bits, end = bits & (bits - uint64(1)), end + 1
    for i in range(start, end):
        found = out.bins[uint64(i)]
        write_lanes(out.cells, i, read_lanes(dense, found, scale), scale)
        write_lanes(dense, found, NO_SUMS, scale)
    return end


@helper
def first_from(bins: np.ndarray, start: int, stop: int, least: int) -> int:
    """The first place from `start` on whose bin is at least `least`, or `stop`."""
    while start < stop:
        middle = (start + stop) >> 1
        start, stop = (middle + 1, stop) if bins[uint64(middle)] < least else (start, middle)
    return start


@helper
def _times(lanes: tuple[int, int, int, int], flag: bool) -> tuple:
    mask = -np.int64(flag)
    return lanes[0] & mask, lanes[1] & mask, lanes[2] & mask, lanes[3] & mask


@helper
def copy_run(
    from_bins: np.ndarray,
    from_cells: np.ndarray,
    start: int,
    stop: int,
    scale: FixedPointScale,
    bins: np.ndarray,
    cells: np.ndarray,
    end: int,
) -> int:
    for i in range(stop - start):
        bins[uint64(end + i)] = from_bins[uint64(start + i)]
    lanes = len(scale.lanes)
    for i in range((stop - start) * lanes):
        cells[uint64(end * lanes + i)] = from_cells[uint64(start * lanes + i)]
    return end + stop - start


@helper
def add_runs(
    a: SparseHistograms,
    i: int,
    i_stop: int,
    b: SparseHistograms,
    j: int,
    j_stop: int,
    scale: FixedPointScale,
    bins: np.ndarray,
    cells: np.ndarray,
    end: int,
) -> int:
    """Write the sum of a run of `a` and a run of `b` from place `end` on. Returns the new end."""
    while i < i_stop and j < j_stop:
        first, second = a.bins[uint64(i)], b.bins[uint64(j)]
        in_a, in_b = first <= second, second <= first
        bins[uint64(end)] = min(first, second)
        lanes = plus(_times(read_lanes(a.cells, i, scale), in_a), _times(read_lanes(b.cells, j, scale), in_b))
        write_lanes(cells, end, lanes, scale)
        i, j, end = i + in_a, j + in_b, end + 1
    end = copy_run(a.bins, a.cells, i, i_stop, scale, bins, cells, end)
    return copy_run(b.bins, b.cells, j, j_stop, scale, bins, cells, end)


def add_lists(a: SparseHistograms, b: SparseHistograms, scale: FixedPointScale) -> SparseHistograms:
    room = a.starts[-1] + b.starts[-1]
    bins, cells = np.empty(room, np.uint32), np.empty(room * len(scale.lanes), np.int64)
    total = SparseHistograms(np.zeros_like(a.starts), bins, cells, a.totals + b.totals)
    _add_lists(a, b, scale, total)
    return total


@kernel
def _add_lists(a: SparseHistograms, b: SparseHistograms, scale: FixedPointScale, out: SparseHistograms) -> None:
    for node in range(len(out.starts) - 1):
        out.starts[node + 1] = add_runs(
            a,
            a.starts[node],
            a.starts[node + 1],
            b,
            b.starts[node],
            b.starts[node + 1],
            scale,
            out.bins,
            out.cells,
            out.starts[node],
        )
