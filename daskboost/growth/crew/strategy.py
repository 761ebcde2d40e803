"""The Python side of a crew: it makes room for a round, and sends the threads into the kernel."""

from abc import abstractmethod

import numpy as np

from daskboost.growth.constraints import ColumnSampler
from daskboost.growth.crew.dense_work import Dense
from daskboost.growth.crew.loop import grow_together
from daskboost.growth.crew.shared import MUST_PACK, N_APPLIED, N_COUNTERS, Own, Shared
from daskboost.growth.crew.sparse_work import Sparse
from daskboost.growth.frontier import UNLIMITED, Frontier
from daskboost.growth.strategy import Growing, Strategy
from daskboost.histograms.pool import Pool
from daskboost.histograms.shard_view import ADDRESS_FIELDS, N_NODES, N_ROWS, RANGES
from daskboost.options import Options
from daskboost.runners.runner import Runner
from daskboost.shards.partition import Partition
from daskboost.shards.scratch import scratch
from daskboost.splitting.dense import TASK_FIELDS, SplitSearch
from daskboost.splitting.records import CANDIDATE
from daskboost.threads import run_in_threads
from daskboost.work_queue import new_board, reopen

# A round's work, in updates of cells at the roots: what repays waking a thread, and what searching a bin is worth.
_WORK_PER_THREAD, _WORK_PER_BIN = 150_000, 100
_ROWS_TO_PLANT_TOGETHER, _COST_OF_SAMPLING = 600_000, 15
_LEAST_TASKS = 64

Work = tuple[Dense | None, Sparse | None]


def tasks_for(n_pairs: int) -> int:
    """The tasks to make room for, once a step has this many siblings."""
    return max(4 * n_pairs, _LEAST_TASKS)


class Crew(Strategy):
    _pool: Pool
    _search: SplitSearch
    _items_per_task: int  # at most, in a phase

    def __init__(
        self, runner: Runner, options: Options, frontier: Frontier, sampler: ColumnSampler, pauses: bool
    ) -> None:
        """With `pauses`, `advance` returns after every step."""
        super().__init__(runner, options, frontier, sampler)
        assert runner.resident
        self._shards, self._layout, self._n_rows = runner.resident, runner.config.layout, runner.datasets[0].n_rows
        self._most_steps = 1 if pauses else UNLIMITED
        self._table = np.zeros((len(self._shards), ADDRESS_FIELDS), np.int64)
        self._most_rows = max(shard.n_rows for shard in self._shards)
        self._made_for: tuple[np.ndarray, int, int] = (np.empty(0), 0, 0)  # columns, lanes and tasks
        self._work: list[Work] = []

    def _hire(self, n_updates: int) -> None:
        """Choose the threads, given the cells that one tree's root updates."""
        work = self.frontier.n_trees * (n_updates + _WORK_PER_BIN * int(self._layout.offsets[-1]))
        self._n_threads = max(1, min(self.runner.n_threads, work // _WORK_PER_THREAD))
        self._search = SplitSearch(self._layout, self.options, self._n_threads)

    @abstractmethod
    def _make_room(self, growing: Growing, pairs: np.ndarray) -> bool:
        """Empty the pool for roots, and let it take this step. Returns whether its arrays have been replaced."""

    @abstractmethod
    def _make_work(self, columns: np.ndarray, lanes: int, n_tasks: int) -> list[Work]:
        """What each thread is given."""

    def advance(self, growing: Growing, pairs: np.ndarray) -> np.ndarray:
        frontier, criteria = self.frontier, growing.criteria
        frontier.make_room(2 * len(pairs) * self._search.most_right_codes)
        self._equip(growing, pairs)
        partitions, shared, work = self._partitions(growing), self._shared, self._work
        must_pack = [shard.claim_packing(growing.start, criteria.scale) for shard in self._shards]  # All are alike.
        counts = frontier.n_splits, frontier.n_right_codes, len(pairs), partitions[0].n_applied, must_pack[0]
        shared.counters[: MUST_PACK + 1] = counts
        trees = frontier.trees, frontier.n_trees, frontier.shape
        sampler = self.sampler.for_nodes(growing.start.number, growing.columns)
        common = self._most_steps, *trees, criteria, self._pool.keeping, sampler, shared

        def join(thread: int) -> None:
            space, (spare, numeric, categorical) = scratch.for_rows(self._most_rows), self._search.spaces[thread]
            own = Own(space.tile, space.rows, space.goes_right, space.column, spare, numeric)
            grow_together(thread, *common, *work[thread], own, categorical)

        reopen(shared.board)
        run_in_threads(join, range(self._n_threads), self._n_threads)
        frontier.n_splits, frontier.n_right_codes, n_pairs, n_applied = shared.counters[: N_APPLIED + 1].tolist()
        for partition in partitions:
            partition.n_applied = n_applied
        return frontier.trees.pairs[:n_pairs]

    def _equip(self, growing: Growing, pairs: np.ndarray) -> None:
        """Renew whatever no longer suits the round or the step."""
        (columns, old_lanes, n_tasks), lanes = self._made_for, len(growing.criteria.scale.lanes)
        is_stale = self._make_room(growing, pairs)
        if lanes != old_lanes or 2 * len(pairs) > n_tasks:
            n_tasks, is_stale = max(n_tasks, tasks_for(len(pairs))), True
            self._shared = self._make_shared(n_tasks)
        if is_stale or columns is not growing.columns:
            self._made_for = growing.columns, lanes, n_tasks
            self._work = self._make_work(*self._made_for)

    def _make_shared(self, n_tasks: int) -> Shared:
        is_splittable, n_columns = self._pool.kept.is_splittable, len(self._layout.absent_codes)
        return Shared(
            new_board(max(len(self._shards), self._items_per_task * n_tasks)),
            np.zeros(N_COUNTERS, np.int64),
            self._table,
            np.empty((n_tasks, TASK_FIELDS), np.int32),
            np.empty((self._n_threads, n_tasks, 2), CANDIDATE),
            np.empty((self._n_threads, n_tasks, 2, self._search.most_right_codes), np.uint16),
            np.empty((n_tasks, 2, n_columns if self.sampler.restricts_nodes else 0), np.bool_),
            is_splittable,
            np.zeros(is_splittable.shape[1], np.bool_),
        )

    def _partitions(self, growing: Growing) -> list[Partition]:
        """Each shard's partition, with room for all the nodes that may follow."""
        journal, shards = self.runner.journal, self._shards
        cost = self._n_rows * self.frontier.n_trees * (1 if shards[0].takes_all_rows else _COST_OF_SAMPLING)
        n_threads = self._n_threads if cost > _ROWS_TO_PLANT_TOGETHER else 1
        partitions = run_in_threads(lambda shard: shard.plant(journal, growing.start), shards, n_threads)
        for row, shard, partition in zip(self._table, shards, partitions, strict=True):
            partition.reserve(len(self.frontier.nodes))
            if not row[N_ROWS]:  # A resident shard's own arrays stay where they are.
                row[:] = shard.addresses()
            row[N_NODES], row[RANGES] = len(partition.ranges), partition.ranges.ctypes.data
        return partitions
