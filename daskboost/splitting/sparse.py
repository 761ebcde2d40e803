"""From cell lists to each node's best split.

Only the few columns that the bound cannot rule out are spread into dense cells, and scored as dense ones are.
"""

from typing import Any, NamedTuple, Self

import numpy as np
from numpy import uint64

from daskboost.data.block import BinLayout
from daskboost.histograms.fixed_point import (
    NO_SUMS,
    FixedPointScale,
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
from daskboost.histograms.sparse import SparseHistograms, add_runs, copy_run, first_from
from daskboost.histograms.sparse_pool import TOP, Store
from daskboost.intrinsics import prefetch
from daskboost.jit import helper, kernel
from daskboost.shards.columns import columns_of_bins
from daskboost.splitting.categorical import CategoricalWorkspace
from daskboost.splitting.dense import BUILT_SLOT, PARENT_SLOT
from daskboost.splitting.heap import pop, push
from daskboost.splitting.numeric import is_too_small, least_hessian_of
from daskboost.splitting.records import clear_candidate, int_sums_of
from daskboost.splitting.scoring import SplitCriteria, baseline_of, score_column
from daskboost.splitting.sparse_bound import bar_for, may_clear

_CELLS_AHEAD = 12
_LEAST_COPIED_CELLS = 8


class ColumnTable(NamedTuple):
    layout: BinLayout
    of_bin: np.ndarray  # uint32 (n_bins,)
    is_searched: np.ndarray  # bool (n_columns,), or empty for all

    @classmethod
    def of(cls, layout: BinLayout) -> Self:
        return cls(layout, columns_of_bins(layout), np.empty(0, np.bool_))

    def searching(self, columns: np.ndarray) -> Self:
        n_columns = len(self.layout.absent_codes)
        is_searched = np.zeros(n_columns, np.bool_)
        is_searched[columns] = True
        return self._replace(is_searched=is_searched if len(columns) < n_columns else is_searched[:0])


class Leaders(NamedTuple):
    """For voting: each node's best few columns, as heaps with the worst on top. Both arrays hold negatives."""

    gains: np.ndarray  # float64 (n_tasks, 2, how many + 1), zero at first; or (n_tasks, 2, 0) if none are wanted
    columns: np.ndarray  # int64


@helper
def _subtract(store: Store, place: int, end: int, start: int, stop: int, scale: FixedPointScale) -> None:
    """Take a child's run from its parent's, which lies from `place` to `end` and may have dropped some columns."""
    bins, cells = store.bins, store.cells
    for i in range(start, stop):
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
            write_lanes(cells, found, minus(read_lanes(cells, found, scale), read_lanes(cells, i, scale)), scale)


@helper
def _spread(
    bins: np.ndarray,
    cells: np.ndarray,
    start: int,
    stop: int,
    layout: BinLayout,
    column: int,
    total: IntSums,
    scale: FixedPointScale,
    out: np.ndarray,
) -> None:
    """Add a column's listed cells, and the absent one, to its dense cells."""
    for i in range(start, stop):
        cell = read_bin(cells, i, scale)
        add_to_bin(out, bins[uint64(i)] - layout.offsets[column], cell, scale)
        total = minus(total, cell)
    add_to_bin(out, layout.absent_codes[column], total, scale)


@kernel
def cell_of(nodes: np.ndarray, node: int, scale: FixedPointScale, out: np.ndarray) -> None:
    add_to_bin(out, 0, int_sums_of(nodes[node]), scale)


@kernel
def add_columns(
    bins: np.ndarray,
    cells: np.ndarray,
    runs: np.ndarray,
    total_cell: np.ndarray,
    layout: BinLayout,
    columns: np.ndarray,
    places: np.ndarray,
    scale: FixedPointScale,
    out: np.ndarray,
) -> None:
    """Add a node's list, which lies in `runs`, to a dense histogram of some columns."""
    total = read_bin(total_cell, 0, scale)
    for j in range(len(columns)):
        column, start, stop = columns[j], 0, 0
        for run in range(len(runs)):
            if start == stop:
                start = first_from(bins, runs[run, 0], runs[run, 1], layout.offsets[column])
                stop = first_from(bins, start, runs[run, 1], layout.offsets[column + 1])
        _spread(bins, cells, start, stop, layout, column, total, scale, out[places[j] * len(scale.lanes) :])
    add_to_bin(out, places[len(columns)], total, scale)


@helper
def _prefetch_columns(table: ColumnTable, bins: np.ndarray, i: int, stop: int) -> None:
    """A small node's columns lie far apart, and each would otherwise wait for two cache misses in turn."""
    prefetch(table.of_bin, bins[uint64(min(i + 2 * _CELLS_AHEAD, stop - 1))])
    column = table.of_bin[bins[uint64(min(i + _CELLS_AHEAD, stop - 1))]]
    prefetch(table.layout.offsets, column)
    prefetch(table.layout.absent_codes, column)


@helper
def _close_up(store: Store, start: int, stop: int, n_filled: int, end: int, scale: FixedPointScale) -> int:
    """Move a column's cells down to `end`, without the empty ones if those are many. Returns the new end."""
    if 4 * n_filled > 3 * (stop - start):
        if end == start:
            return stop
        if stop - start > _LEAST_COPIED_CELLS:
            return copy_run(store.bins, store.cells, start, stop, scale, store.bins, store.cells, end)
    for i in range(start, stop):
        found, lanes = store.bins[uint64(i)], read_lanes(store.cells, i, scale)
        store.bins[uint64(end)] = found
        write_lanes(store.cells, end, lanes, scale)
        end += has_rows(lanes, scale)
    return end


@helper
def _search_run(
    store: Store,
    i: int,
    stop: int,
    node: Any,
    table: ColumnTable,
    criteria: SplitCriteria,
    is_allowed: np.ndarray,
    spare: np.ndarray,
    numeric: np.ndarray,
    categorical: CategoricalWorkspace | None,
    best: Any,
    right_codes: np.ndarray,
    leading_gains: np.ndarray,
    leading_columns: np.ndarray,
) -> int:
    """Search a run, and close it up without the columns that are spent. Returns its new end."""
    bins, cells, layout, params, scale = store.bins, store.cells, table.layout, criteria.params, criteria.scale
    baseline = own_score, noise, least_gain = baseline_of(node, params, scale)
    least_hessian = least_hessian_of(criteria.hessians_are_positive, params, scale)
    floor = max(noise, least_gain, params.gamma)
    bar = bar_for(floor, node, own_score, params, scale)
    end, n_leaders = i, 0
    while i < stop:
        _prefetch_columns(table, bins, i, stop)
        column, source = uint64(table.of_bin[bins[uint64(i)]]), i
        first_bin, stop_bin = layout.offsets[column], layout.offsets[column + uint64(1)]
        stored, n_filled = NO_SUMS, 0
        while True:
            lanes = read_lanes(cells, i, scale)
            stored, n_filled, i = plus(stored, lanes), n_filled + has_rows(lanes, scale), i + 1
            if i == stop or bins[uint64(i)] >= stop_bin:
                break
        is_categorical = categorical is not None and layout.is_categorical[column]
        is_spent = n_filled == 0 or (
            not is_categorical and is_too_small(of_lanes(stored, scale), least_hessian, params)
        )
        if (is_spent and criteria.may_skip_columns) or (len(table.is_searched) and not table.is_searched[column]):
            continue
        start, end = end, _close_up(store, source, i, n_filled, end, scale)
        if is_spent:
            continue
        if len(is_allowed) and not is_allowed[column]:
            continue
        absent_bin = first_bin + layout.absent_codes[column]
        if not (
            is_categorical
            or may_clear(bins, cells, start, end, first_bin, absent_bin, bar, least_hessian, params, scale)
        ):
            continue

        dense = spare[: (stop_bin - first_bin) * len(scale.lanes)]
        for lane in range(len(dense)):
            dense[lane] = 0
        _spread(bins, cells, start, end, layout, np.int64(column), int_sums_of(node), scale, dense)
        gain, _ = score_column(
            dense, np.int64(column), is_categorical, node, baseline, criteria, numeric, categorical, best, right_codes
        )
        to_beat = 0.0 if params.temperature > 0 else best.gain
        if len(leading_gains):
            n_leaders = push(leading_gains, leading_columns, n_leaders, -gain, -np.int64(column))
            if n_leaders == len(leading_gains):
                pop(leading_gains, leading_columns, n_leaders)
                n_leaders -= 1
            to_beat = -leading_gains[0] if n_leaders == len(leading_gains) - 1 else 0.0
        bar = bar_for(max(floor, to_beat), node, own_score, params, scale)
    return end


@kernel
def share_columns(lists: SparseHistograms, table: ColumnTable, store: Store) -> None:
    """Give the threads equal parts of the first list, unless some are kept: those must keep their shares."""
    if store.marks[TOP] == 0:
        n_shares, n_cells = len(store.edges) - 1, lists.starts[1]
        store.edges[n_shares] = len(table.of_bin)
        for share in range(1, n_shares if n_cells else 0):
            store.edges[share] = table.layout.offsets[table.of_bin[lists.bins[n_cells * share // n_shares]]]


@kernel
def search_lists(
    nodes: np.ndarray,
    tasks: np.ndarray,
    a: SparseHistograms,
    b: SparseHistograms,
    store: Store,
    table: ColumnTable,
    criteria: SplitCriteria,
    is_allowed: np.ndarray,
    share: int,
    spare: np.ndarray,
    numeric: np.ndarray,
    categorical: CategoricalWorkspace | None,
    candidates: np.ndarray,
    right_codes: np.ndarray,
    leaders: Leaders,
) -> None:
    """One thread's share: the bins between two of the store's edges, in every task.

    The built nodes' lists are `a` plus `b`, and are written at the top of the store. `is_allowed` is bool
    (n_tasks, 2, n_columns), or (n_tasks, 2, 0) for no restriction.
    """
    scale, top, low, high = criteria.scale, store.marks[TOP], store.edges[share], store.edges[share + 1]
    for t in range(len(tasks)):
        task = tasks[t]
        i, j = (
            first_from(a.bins, a.starts[t], a.starts[t + 1], low),
            first_from(b.bins, b.starts[t], b.starts[t + 1], low),
        )
        i_stop, j_stop = first_from(a.bins, i, a.starts[t + 1], high), first_from(b.bins, j, b.starts[t + 1], high)
        built = store.runs[task[BUILT_SLOT], share]
        built[0], built[1] = (
            top + i + j,
            add_runs(a, i, i_stop, b, j, j_stop, scale, store.bins, store.cells, top + i + j),
        )
        for side in range(1, -1, -1):  # The sibling first, while the built list is whole.
            best = candidates[t, side]
            clear_candidate(best)
            if task[side] < 0 or not nodes[task[side]].is_open:
                continue
            run = store.runs[task[PARENT_SLOT], share] if side else built
            if side:
                _subtract(store, run[0], run[1], built[0], built[1], scale)
            run[1] = _search_run(
                store,
                run[0],
                run[1],
                nodes[task[side]],
                table,
                criteria,
                is_allowed[t, side],
                spare[0],
                numeric,
                categorical,
                best,
                right_codes[t, side],
                leaders.gains[t, side],
                leaders.columns[t, side],
            )
