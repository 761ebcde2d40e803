"""The engine's work on sparse rows.

In the BUILD stage each thread takes some shards, and lists its part of every node's histogram. In the SEARCH stage each
takes a share of the columns, in which it adds up the parts, subtracts and searches.
"""

from typing import Any, NamedTuple

import numpy as np

from daskboost.data.block import BinLayout
from daskboost.growth.batch import Batch, RowShare
from daskboost.histograms.fixed_point import NO_SUMS, FixedPoint, lanes_of, plus, read_bin, write_lanes
from daskboost.histograms.pool import BatchLimit, PoolLimits, PoolSlots
from daskboost.histograms.sparse import (
    Accumulator,
    ListedBins,
    Run,
    SparseHistograms,
    add_sparse_parts,
    build_sparse,
    count_entries,
)
from daskboost.histograms.sparse_pool import SparseArena, commit
from daskboost.runtime.intrinsics import atomic_add
from daskboost.runtime.jit import helper
from daskboost.shards.row_state import ShardLayout
from daskboost.splitting.finder import SplitFinder, take_total
from daskboost.splitting.sparse import SparseColumns, search_sparse, subtract_run


class _SparseSearch(NamedTuple):
    columns: SparseColumns
    arena: SparseArena
    owners: np.ndarray  # The pool's.


class SparseBuffers(NamedTuple):
    parts: SparseHistograms  # With room for more tasks than a batch has.
    n_claimed: np.ndarray  # int64 (1,): the room in `parts` that they have asked for, which may be more than there is.
    n_entries: np.ndarray  # int64 (n_parts, most tasks): what `count_entries` gave.
    bin_range: Run  # Bins outside it are left out.
    accumulators: Accumulator  # One for each thread.
    search: Any  # A `_SparseSearch`, or None in a process that does not search.


def bins_spanned(layout: BinLayout, columns: np.ndarray) -> Run:
    """Return the bins from the first of these columns to the last."""
    return int(layout.offsets[columns[0]]), int(layout.offsets[columns[-1] + 1])


class SparseFormat:
    """Owns one process's buffers for sparse histograms. `DenseFormat` says what the first three methods do."""

    buffers: SparseBuffers

    def __init__(self, layout: ShardLayout, entries_per_row: float, n_threads: int, share: RowShare) -> None:
        self._shard_layout, self._layout, self._entries_per_row = layout, layout.bins, entries_per_row
        self._n_threads, self.share = n_threads, share
        self._shape = 0, 0, 0  # The parts, tasks and lanes that the buffers are for.
        self._search: _SparseSearch | None = None
        self._columns: np.ndarray | None = None

    def items_per_task(self) -> int:
        return self._n_threads

    def make_pool(self, limits: PoolLimits, scale: FixedPoint) -> PoolSlots:
        pool = PoolSlots.of(limits, 16 * self._n_threads)
        arena = SparseArena.of(len(pool.owners), self._n_threads, limits.most_bytes, len(scale.lanes))
        columns = SparseColumns(self._shard_layout.column_of_bin, np.empty(0, np.bool_))
        self._search, self._columns = _SparseSearch(columns, arena, pool.owners), None
        return pool

    def begin_round(self, columns: np.ndarray, scale: FixedPoint, most_tasks: int, most_bytes: int) -> BatchLimit:
        assert self._search is not None
        if columns is not self._columns:
            is_searched = np.zeros(len(self._layout.absent_codes), np.bool_)
            is_searched[columns] = True
            searched = self._search.columns._replace(is_searched=is_searched[: 0 if is_searched.all() else None])
            self._search, self._columns = self._search._replace(columns=searched), columns
        self._search.arena.extent["top"] = 0
        low, high = bins_spanned(self._layout, columns)
        self.reserve((low, high), most_tasks, scale)
        self._batch_bins = min(most_bytes // (8 * len(scale.lanes) + 4), 2 * most_tasks * (high - low))
        return BatchLimit(float(self._batch_bins), float(high - low), self._entries_per_row, self.share.total_rows)

    def reserve(self, bin_range: Run, most_tasks: int, scale: FixedPoint) -> None:
        """Get ready to build these bins, for up to `most_tasks` nodes at once."""
        n_parts, lanes = min(self._n_threads, self.share.n_shards), len(scale.lanes)
        if lanes != self._shape[2]:
            n_bins = int(self._layout.offsets[-1]) if n_parts else 0
            self._accumulators = Accumulator.for_threads(self._n_threads, n_bins, lanes)
            self._listed = ListedBins.empty(0, lanes)
        if (n_parts, most_tasks, lanes) != self._shape:
            self._shape = n_parts, most_tasks, lanes
            starts, totals = np.zeros((n_parts, most_tasks + 1), np.int64), np.zeros(self._shape, np.int64)
            self.buffers = SparseBuffers(
                parts=SparseHistograms(starts, self._listed, totals),
                n_claimed=np.zeros(1, np.int64),
                n_entries=np.empty((n_parts, most_tasks), np.int64),
                bin_range=bin_range,
                accumulators=self._accumulators,
                search=self._search,
            )
        self.buffers = self.buffers._replace(bin_range=bin_range, search=self._search)

    def make_room(self, batch: Batch, scale: FixedPoint) -> None:
        """Enlarge the buffer for which the kernel has returned."""
        parts, n_claimed = self.buffers.parts, int(self.buffers.n_claimed[0])
        if n_claimed > len(parts.listed.bins):
            self._listed = ListedBins.empty(2 * n_claimed, len(scale.lanes))
            self.buffers = self.buffers._replace(parts=parts._replace(listed=self._listed))
        elif self._search:
            n_bins = _count_listed.py_func(parts, batch.progress[0]["n_tasks"])
            arena = self._search.arena.with_room(n_bins, self._batch_bins, self._search.owners, scale)
            self._search = self._search._replace(arena=arena)
            self.buffers = self.buffers._replace(search=self._search)


@helper
def _count_listed(parts: SparseHistograms, n_tasks: int) -> int:
    n_bins = 0
    for starts in parts.starts:
        n_bins += starts[n_tasks] - starts[0]
    return n_bins


@helper
def build_sparse_part(
    part: int, thread: int, shards: np.ndarray, tasks: np.ndarray, scale: FixedPoint, sparse: SparseBuffers
) -> None:
    """List the tasks' histograms of these shards, if `parts` has room for the most that they can take."""
    parts, n_entries, room = sparse.parts, sparse.n_entries[part], np.int64(1)
    for t in range(len(tasks)):
        n_entries[t] = count_entries(shards, np.int64(tasks[t].built), sparse.bin_range[1] - sparse.bin_range[0])
        room += n_entries[t]
    end = parts.starts[part, 0] = atomic_add(sparse.n_claimed, 0, room)
    accumulator = Accumulator(sparse.accumulators.histogram[thread], sparse.accumulators.marks[thread])
    for t in range(len(tasks) if end + room <= len(parts.listed.bins) else 0):
        node = np.int64(tasks[t].built)
        end, total = build_sparse(shards, node, n_entries[t], sparse.bin_range, scale, accumulator, parts.listed, end)
        parts.starts[part, t + 1] = end
        write_lanes(parts.totals[part, t], 0, lanes_of(total, scale), scale)


@helper
def open_sparse_search(tasks: np.ndarray, sparse: SparseBuffers, finder: SplitFinder) -> int:
    """Give the nodes their totals. Returns the number of items, or -1 if the arena lacks room."""
    parts, arena, column_of_bin = sparse.parts, sparse.search.arena, sparse.search.columns.column_of_bin
    for task in tasks:  # A slot's runs are its last owner's, which must not be moved when room is made.
        for run in arena.runs[task.built_slot]:
            run[0] = run[1] = 0
    if arena.extent[0].top + _count_listed(parts, len(tasks)) > arena.extent[0].reach:
        return -1
    for t in range(len(tasks)):
        total = NO_SUMS
        for part in range(len(parts.totals)):
            total = plus(total, read_bin(parts.totals[part, t], 0, finder.criteria.scale))
        take_total(finder.nodes, tasks[t], total)
    n_shares = len(arena.edges) - 1
    if arena.extent[0].top == 0:  # The shares divide the first histogram evenly, and stay while any is cached.
        first, n_bins = parts.starts[0, 0], parts.starts[0, 1] - parts.starts[0, 0]
        arena.edges[n_shares] = len(column_of_bin)
        for share in range(1, n_shares if n_bins else 0):
            column = column_of_bin[parts.listed.bins[first + n_bins * share // n_shares]]
            arena.edges[share] = finder.layout.offsets[column]
    return n_shares


@helper
def search_sparse_share(share: int, thread: int, tasks: np.ndarray, sparse: SparseBuffers, finder: SplitFinder) -> None:
    """Search the bins between two of the arena's edges, in every task. Built histograms are written at its top."""
    arena, scale = sparse.search.arena, finder.criteria.scale
    accumulator = Accumulator(sparse.accumulators.histogram[thread], sparse.accumulators.marks[thread])
    bin_range, top = (arena.edges[share], arena.edges[share + 1]), arena.extent[0].top
    for t in range(len(tasks)):
        task = tasks[t]
        built = add_sparse_parts(sparse.parts, t, bin_range, scale, accumulator, arena.listed, top)
        arena.runs[task.built_slot, share, 0], arena.runs[task.built_slot, share, 1] = built
        for side in range(1, -1, -1):  # The sibling comes first, while the built histogram is whole.
            node = task.derived if side else task.built
            if node >= 0 and finder.nodes[node].is_open:
                run = arena.runs[task.parent_slot if side else task.built_slot, share]
                if side:
                    subtract_run(arena.listed, (run[0], run[1]), built, scale)
                run[1] = search_sparse(arena.listed, (run[0], run[1]), 2 * t + side, sparse.search.columns, finder)


@helper
def close_sparse_search(tasks: np.ndarray, sparse: SparseBuffers) -> None:
    commit(sparse.search.arena, sparse.search.owners, tasks, _count_listed(sparse.parts, len(tasks)))
