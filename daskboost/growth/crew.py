"""Data-parallel growth for dense rows that are all in this process's memory.

There a step can take microseconds, less than it costs Python to describe it and wake a thread. So the threads stay
in one kernel for a whole round. The trees are the same as by any other way.
"""

import math

import numpy as np

from daskboost.board import new_board, reopen
from daskboost.data.ragged import starts_of
from daskboost.growth.constraints import ColumnChoice
from daskboost.growth.crew_kernel import (
    MUST_PACK,
    N_APPLIED,
    N_COUNTERS,
    RUNS_PER_THREAD,
    Histograms,
    Own,
    Shared,
    grow_together,
)
from daskboost.growth.frontier import UNLIMITED, Frontier
from daskboost.growth.nodes import CANDIDATE
from daskboost.growth.pool import Pool
from daskboost.growth.search import NO_GAINS, TASK_FIELDS, SplitSearch
from daskboost.growth.strategy import WORTH_LISTING, Growing, Strategy
from daskboost.options import Options
from daskboost.runners.runner import Runner
from daskboost.shards.addresses import ADDRESS_FIELDS, N_NODES, N_ROWS, RANGES
from daskboost.shards.cells import WIDE
from daskboost.shards.histogram_kernels import TILE_COLUMNS
from daskboost.shards.merging import MOST_JOINT_CODES, Merging
from daskboost.shards.partition import Partition
from daskboost.shards.scratch import aligned_bytes, scratch
from daskboost.threads import run_in_threads

# Sizes in cell updates. A round needs this many for each thread to repay waking it.
_UPDATES_PER_THREAD = 15_000
# A node with this many for each cell, in all and in each shard, is summed by shard into a part for each thread.
_LARGE_NODE, _LARGE_IN_SHARD = 12, 4
_ROWS_PER_JOINT_CELL = 9  # The rows of a node whose saved updates repay twice over what one more cell costs.
# A node with fewer than this for each cell is quicker to sum again than to store, fetch and subtract.
_WORTH_KEEPING = 1.5
_ROWS_TO_PLANT_TOGETHER, _COST_OF_SAMPLING = 600_000, 15


class Crew(Strategy):
    def __init__(
        self, runner: Runner, options: Options, frontier: Frontier, choice: ColumnChoice, pauses: bool
    ) -> None:
        """With `pauses`, `advance` returns after every step."""
        super().__init__(runner, options, frontier, choice)
        assert runner.resident
        self._shards, self._layout, self._n_rows = runner.resident, runner.plan.layout, runner.datasets[0].n_rows
        self._most_steps = 1 if pauses else UNLIMITED
        self._merging = self._merge_columns()
        n_cells, n_groups = int(self._merging.offsets[-1]) + 1, len(self._merging.offsets) - 1
        self._rows_per_update = n_cells / n_groups
        n_updates = frontier.n_trees * self._n_rows * n_groups
        self._n_threads = max(1, min(runner.n_threads, n_updates // _UPDATES_PER_THREAD))
        sizes = int(self._layout.offsets[-1]) + 1, len(self._merging.members)
        limits = runner.histogram_bytes, self._pool_slots(), frontier.shape.max_depth
        self._pool = Pool(*sizes, *limits, least_rows=int(_WORTH_KEEPING * self._rows_per_update))
        self._search = SplitSearch(self._layout, options, self._n_threads)
        self._buffers = [self._make_buffers() for _ in range(self._n_threads)]
        self._planned: tuple[np.ndarray, int, Histograms] | None = None
        self._parts = np.empty(0, np.int64)
        self._table = np.zeros((len(self._shards), ADDRESS_FIELDS), np.int64)
        self._most_rows = max(shard.n_rows for shard in self._shards)
        self._shared = self._make_shared(64)

    def _merge_columns(self) -> Merging:
        """Merge columns as far as the average node has rows to pay for their joint cells."""
        n_leaves = min(self.frontier.shape.max_splits + 1, 2 ** min(self.frontier.shape.max_depth, 30))
        node_rows = self._n_rows * self.options.subsample * math.log2(n_leaves) / n_leaves
        most_codes = int(min(node_rows / _ROWS_PER_JOINT_CELL, MOST_JOINT_CODES))
        if "by_column" not in self._shards[0].arrays:  # Partitions then read the very codes that would be replaced.
            return Merging.of(self._layout, np.zeros_like(self._layout.absent_codes), 0)
        shards, n_threads = self._shards, self.runner.n_threads
        lowest = np.min(run_in_threads(lambda shard: shard.arrays["by_column"].min(axis=1), shards, n_threads), axis=0)
        merging = Merging.of(self._layout, lowest.astype(np.int64), most_codes)
        if merging.merges:
            run_in_threads(lambda shard: shard.merge_columns(merging), shards, n_threads)
        return merging

    def _make_buffers(self) -> tuple[np.ndarray, ...]:
        """The last fields of `Own`."""
        merging, lanes = self._merging, len(WIDE)
        run_cells = int(np.sort(np.diff(merging.offsets))[-TILE_COLUMNS:].sum()) + 1
        member_cells = int(np.diff(merging.places[merging.starts]).max())
        run = _aligned(run_cells * lanes), np.empty(2 * TILE_COLUMNS, np.int64)
        group = _aligned(MOST_JOINT_CODES * lanes), _aligned(member_cells * lanes).reshape(1, 1, -1)
        return *run, *group, np.empty(np.diff(merging.starts).max(), np.int64)

    def _make_shared(self, n_tasks: int) -> Shared:
        n_threads, n_columns = self._n_threads, len(self._merging.members)
        most_runs = max(-(-n_columns // TILE_COLUMNS), RUNS_PER_THREAD * n_threads)
        return Shared(
            new_board(max(len(self._shards), most_runs * n_tasks)),
            np.zeros(N_COUNTERS, np.int64),
            self._table,
            self._shards[0].arrays["codes"],
            np.empty((n_tasks, TASK_FIELDS), np.int32),
            np.empty(n_tasks, np.int32),
            np.empty(n_tasks, np.int32),
            np.zeros(n_threads, np.bool_),
            np.empty((n_threads, n_tasks, 2), CANDIDATE),
            np.empty((n_threads, n_tasks, 2, self._search.most_right_codes), np.uint16),
            np.empty((n_tasks if self.choice.restricts_nodes else 0, 2, n_columns), np.bool_),
            np.zeros(n_columns, np.bool_),
            NO_GAINS,
        )

    def advance(self, growing: Growing, pairs: np.ndarray) -> np.ndarray:
        frontier, criteria = self.frontier, growing.criteria
        if pairs[0, 1] < 0:
            self._pool.empty(len(criteria.scale.lanes))
        if 2 * len(pairs) > len(self._shared.tasks):
            self._shared = self._make_shared(4 * len(pairs))
        frontier.make_room(2 * len(pairs) * self._search.most_right_codes)
        partitions, shared = self._partitions(growing), self._shared
        must_pack = [shard.claim_packing(growing.start, criteria.scale) for shard in self._shards]  # All are alike.
        counts = frontier.n_splits, frontier.n_right_codes, len(pairs), partitions[0].n_applied, must_pack[0]
        shared.counters[: MUST_PACK + 1] = counts
        choice = self.choice.for_nodes(growing.start.number, growing.columns)
        common = (
            *(self._most_steps, frontier.trees, frontier.n_trees, frontier.shape, criteria, self._layout),
            *(self._pool.keeping, self._pool.kept, choice, shared, self._histograms(growing)),
        )

        def work(thread: int) -> None:
            space, (spare, numeric, categorical) = scratch.for_rows(self._most_rows), self._search.spaces[thread]
            own = Own(space.tile, space.rows, space.goes_right, space.column, spare, numeric, *self._buffers[thread])
            grow_together(thread, *common, own, categorical)

        reopen(shared.board)
        run_in_threads(work, range(self._n_threads), self._n_threads)
        frontier.n_splits, frontier.n_right_codes, n_pairs, _ = shared.counters[:4].tolist()
        for partition in partitions:
            partition.n_applied = int(shared.counters[N_APPLIED])
        return frontier.trees.pairs[:n_pairs]

    def _partitions(self, growing: Growing) -> list[Partition]:
        """Each shard's partition, with room for all the nodes that may follow."""
        journal, shards = self.runner.journal, self._shards
        work = self._n_rows * self.frontier.n_trees * (1 if shards[0].takes_all_rows else _COST_OF_SAMPLING)
        n_threads = self._n_threads if work > _ROWS_TO_PLANT_TOGETHER else 1
        partitions = run_in_threads(lambda shard: shard.plant(journal, growing.start), shards, n_threads)
        for row, shard, partition in zip(self._table, self._shards, partitions, strict=True):
            partition.reserve(len(self.frontier.nodes))
            if not row[N_ROWS]:  # A resident shard's own arrays stay where they are.
                row[:] = shard.addresses()
            row[N_NODES], row[RANGES] = len(partition.ranges), partition.ranges.ctypes.data
        return partitions

    def _histograms(self, growing: Growing) -> Histograms:
        columns, lanes = growing.columns, len(growing.criteria.scale.lanes)
        if self._planned is None or self._planned[0] is not columns or self._planned[1] != lanes:
            self._planned = columns, lanes, self._plan_histograms(columns, lanes)
        return self._planned[2]

    def _plan_histograms(self, columns: np.ndarray, lanes: int) -> Histograms:
        merging, is_used = self._merging, np.zeros(len(self._merging.members), np.bool_)
        is_used[columns] = True
        members, firsts = np.where(is_used[merging.members], merging.members, -1), merging.starts[:-1]
        groups = np.flatnonzero(np.maximum.reduceat(members, firsts) >= 0)
        if len(groups) > WORTH_LISTING * len(firsts):
            groups = np.arange(len(firsts))
        places = starts_of(np.diff(merging.offsets)[groups])
        searched = np.where(np.diff(merging.starts) == 1, members[firsts], -1)[groups]
        size = (int(places[-1]) + 1) * lanes
        least_rows = max(_LARGE_NODE, _LARGE_IN_SHARD * len(self._shards)) * self._rows_per_update
        n_large = min(self.frontier.n_trees * int(self._n_rows // least_rows), self.runner.request_bytes // (8 * size))
        if 2 * len(self._shards) <= self._n_threads:  # Too few shards to occupy the threads.
            n_large = 0
        if len(self._parts) < self._n_threads * n_large * size:
            self._parts = _aligned(self._n_threads * n_large * size)
        parts = self._parts[: self._n_threads * n_large * size].reshape(self._n_threads, n_large, size)
        return Histograms(merging, groups, places, searched, members, parts, int(least_rows), self._n_rows)


def _aligned(size: int) -> np.ndarray:
    return aligned_bytes(8 * size).view(np.int64)
