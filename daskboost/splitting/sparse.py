"""Searching sparse histograms.

Only the few columns that a bound on the gain cannot rule out are spread into dense bins, and scored as dense ones are.
"""

from typing import NamedTuple

import numpy as np
from numpy import uint64

from daskboost.data.block import BinLayout
from daskboost.histograms.fixed_point import (
    NO_SUMS,
    FixedPoint,
    IntSums,
    add_to_bin,
    has_rows,
    minus,
    of_lanes,
    plus,
    read_bin,
    read_lanes,
    write_lanes,
)
from daskboost.histograms.sparse import ListedBins, Run, copy_run, first_from
from daskboost.runtime.intrinsics import prefetch
from daskboost.runtime.jit import helper, subroutine
from daskboost.splitting.finder import SplitFinder, baseline_of, score_column
from daskboost.splitting.numeric import is_too_small, least_hessian_of
from daskboost.splitting.records import criteria_of, int_sums_of
from daskboost.splitting.sparse_bound import gain_bound, may_reach

_BINS_AHEAD = 12
_LEAST_COPIED_BINS = 8


class SparseColumns(NamedTuple):
    column_of_bin: np.ndarray  # uint32 (n_bins,)
    is_searched: np.ndarray  # bool (n_columns,), or empty if all are.


@helper
def subtract_run(listed: ListedBins, parent: Run, child: Run, scale: FixedPoint) -> None:
    """Take a child's run from its parent's, which may have dropped some columns."""
    (bins, sums), (place, end) = listed, parent
    for i in range(child[0], child[1]):
        wanted = bins[uint64(i)]
        while place + 8 < end and bins[uint64(place + 8)] <= wanted:
            place += 8
        if place + 8 < end:  # Counting has no branch to mispredict.
            n_before = 0
            for ahead in range(8):
                n_before += bins[uint64(place + ahead)] < wanted
            found = place + n_before
        else:
            found = first_from(bins, place, end, wanted)
        if found < end and bins[uint64(found)] == wanted:
            write_lanes(sums, found, minus(read_lanes(sums, found, scale), read_lanes(sums, i, scale)), scale)


@helper
def spread_column(
    listed: ListedBins,
    run: Run,
    layout: BinLayout,
    column: int,
    total: IntSums,
    scale: FixedPoint,
    out: np.ndarray,
) -> None:
    """Add a column's listed bins, and the absent one that the node's `total` implies, to its dense histogram."""
    for i in range(run[0], run[1]):
        sums = read_bin(listed.sums, i, scale)
        add_to_bin(out, listed.bins[uint64(i)] - layout.offsets[column], sums, scale)
        total = minus(total, sums)
    add_to_bin(out, layout.absent_codes[column], total, scale)


@helper
def _prefetch_columns(column_of_bin: np.ndarray, layout: BinLayout, bins: np.ndarray, i: int, stop: int) -> None:
    """A small node's columns lie far apart, and each would otherwise wait for two cache misses in turn."""
    prefetch(column_of_bin, bins[uint64(min(i + 2 * _BINS_AHEAD, stop - 1))])
    column = column_of_bin[bins[uint64(min(i + _BINS_AHEAD, stop - 1))]]
    prefetch(layout.offsets, column)
    prefetch(layout.absent_codes, column)


@helper
def _close_up(listed: ListedBins, start: int, stop: int, n_filled: int, end: int, scale: FixedPoint) -> int:
    """Move a column's bins down to `end`, without the empty ones if those are many. Returns the new end."""
    if 4 * n_filled > 3 * (stop - start):
        if end == start:
            return stop
        if stop - start > _LEAST_COPIED_BINS:
            return copy_run(listed, (start, stop), scale, listed, end)
    for i in range(start, stop):
        index, lanes = listed.bins[uint64(i)], read_lanes(listed.sums, i, scale)
        listed.bins[uint64(end)] = index
        write_lanes(listed.sums, end, lanes, scale)
        end += has_rows(lanes, scale)
    return end


@subroutine
def search_sparse(listed: ListedBins, run: Run, position: int, columns: SparseColumns, finder: SplitFinder) -> int:
    """Improve the candidate at `position` from a run of its node's histogram.

    The run is closed up without the columns that no descendant can split. Returns its new end.
    """
    (bins, sums), (i, stop), layout, node = listed, run, finder.layout, finder.nodes[finder.candidates.nodes[position]]
    criteria = criteria_of(node, finder.criteria)
    params, scale = criteria.params, criteria.scale
    baseline, is_allowed = baseline_of(node, params, scale), finder.is_allowed[position]
    least_hessian = least_hessian_of(criteria.hessians_are_positive, params, scale)
    floor = max(baseline.noise, baseline.least_gain, params.gamma)
    bound, end = gain_bound(floor, node, baseline.score, least_hessian, params, scale), i
    while i < stop:
        _prefetch_columns(columns.column_of_bin, layout, bins, i, stop)
        column, source = uint64(columns.column_of_bin[bins[uint64(i)]]), i
        first_bin, stop_bin = layout.offsets[column], layout.offsets[column + uint64(1)]
        stored, n_filled = NO_SUMS, 0
        while True:
            lanes = read_lanes(sums, i, scale)
            stored, n_filled, i = plus(stored, lanes), n_filled + has_rows(lanes, scale), i + 1
            if i == stop or bins[uint64(i)] >= stop_bin:
                break
        is_categorical = finder.workspace.categorical.n_codes > 0 and layout.is_categorical[column]
        is_light = not is_categorical and is_too_small(of_lanes(stored, scale), least_hessian, params)
        is_spent = n_filled == 0 or is_light
        if (is_spent and criteria.may_skip_columns) or (len(columns.is_searched) and not columns.is_searched[column]):
            continue
        start, end = end, _close_up(listed, source, i, n_filled, end, scale)
        if is_spent or (len(is_allowed) and not is_allowed[column]):
            continue
        absent_bin = first_bin + layout.absent_codes[column]
        if not (is_categorical or may_reach(listed, (start, end), first_bin, absent_bin, bound, params, scale)):
            continue

        histogram = finder.workspace.histograms[0, : (stop_bin - first_bin) * len(scale.lanes)]
        for lane in range(len(histogram)):
            histogram[lane] = 0
        spread_column(listed, (start, end), layout, np.int64(column), int_sums_of(node), scale, histogram)
        score_column(histogram, np.int64(column), node, baseline, position, finder)
        to_beat = 0.0 if params.temperature > 0 else finder.candidates.splits[finder.searcher, position].gain
        if finder.top_columns.gains.shape[2]:
            to_beat = -finder.top_columns.gains[finder.searcher, position, 0]
        bound = gain_bound(max(floor, to_beat), node, baseline.score, least_hessian, params, scale)
    return end
