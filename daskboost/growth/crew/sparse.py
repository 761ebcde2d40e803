"""A crew for sparse rows, and its lists' buffers."""

import numpy as np

from daskboost.growth.constraints import ColumnSampler
from daskboost.growth.crew.sparse_work import Half, Sparse, most_cells_of
from daskboost.growth.crew.strategy import Crew, Work, tasks_for
from daskboost.growth.frontier import Frontier
from daskboost.growth.strategy import Growing
from daskboost.histograms.fixed_point import WIDE
from daskboost.histograms.sparse import SPARE_CELLS, SparseHistograms
from daskboost.histograms.sparse_pool import ListPool
from daskboost.options import Options
from daskboost.runners.runner import Runner
from daskboost.shards.shard import Shard
from daskboost.shards.sparse_histograms import bins_spanned
from daskboost.splitting.sparse import ColumnTable, Leaders

_CELL_BYTES = 8 * len(WIDE) + 4


def suits_sparse_crew(runner: Runner, frontier: Frontier, sampler: ColumnSampler) -> bool:
    """Whether there are at most two shards, and the buffers of the widest step fit one request."""
    shards, layout = runner.resident, runner.config.layout
    if shards is None or len(shards) > 2:
        return False
    most_pairs = frontier.n_trees * min(frontier.shape.most_leaves, runner.datasets[0].n_rows)
    masks = 2 * tasks_for(most_pairs) * len(layout.absent_codes) * sampler.restricts_nodes
    return (_most_cells(shards) + len(shards) * int(layout.offsets[-1])) * _CELL_BYTES + masks <= runner.request_bytes


def _most_cells(shards: list[Shard]) -> int:
    """In one step's lists, whose nodes share no row within a tree."""
    return sum(len(shard.arrays["codes"]) * shard.config.n_outputs for shard in shards)


class SparseCrew(Crew):
    def __init__(
        self, runner: Runner, options: Options, frontier: Frontier, sampler: ColumnSampler, pauses: bool
    ) -> None:
        super().__init__(runner, options, frontier, sampler, pauses)
        self._most_cells = _most_cells(self._shards)
        self._hire(self._most_cells // frontier.n_trees)
        self._items_per_task = self._n_threads
        self._lists = ListPool(self._n_threads, runner.histogram_bytes, self._pool_slots(), frontier.shape.max_depth)
        self._pool, self._columns = self._lists.slots, ColumnTable.of(self._layout)
        self._halves: tuple[Half, ...] = ()
        self._totals = np.empty((2, 0, 0), np.int64)

    def _make_room(self, growing: Growing, pairs: np.ndarray) -> bool:
        lists, scale = self._lists, growing.criteria.scale
        if pairs[0, 1] < 0:
            lists.empty(len(scale.lanes))
        store = lists.store
        lists.make_room(most_cells_of.py_func(len(pairs), self._most_cells, len(self._columns.of_bin)), scale)
        return lists.store is not store

    def _make_work(self, columns: np.ndarray, lanes: int, n_tasks: int) -> list[Work]:
        if self._totals.shape != (2, n_tasks, lanes):
            self._totals = np.zeros((2, n_tasks, lanes), np.int64)
            halves = [self._make_half(*given) for given in zip(self._shards, self._totals, strict=False)]
            nothing = halves[0].lists._replace(starts=np.zeros(n_tasks + 1, np.int64), totals=self._totals[1])
            self._halves = (*halves, halves[0]._replace(lists=nothing))[:2]
        a, b = self._halves
        sparse = Sparse(
            (a, b),
            self._totals,
            np.empty(n_tasks, np.int32),
            bins_spanned(self._layout, columns),
            self._most_cells,
            self._columns.searching(columns),
            self._lists.store,
            self._pool.keeping.owners,
            Leaders(np.empty((n_tasks, 2, 0)), np.empty((n_tasks, 2, 0), np.int64)),
        )
        return [(None, sparse)] * self._n_threads

    def _make_half(self, shard: Shard, totals: np.ndarray) -> Half:
        """Its buffers take memory only where they are used."""
        (n_tasks, lanes), n_bins, room = totals.shape, len(self._columns.of_bin), _most_cells([shard]) + 1
        assert shard.index is not None
        return Half(
            shard.arrays["row_starts"],
            shard.arrays["codes"],
            shard.columns,
            shard.index,
            np.empty(n_tasks, np.int64),
            np.zeros(lanes * (n_bins + SPARE_CELLS), np.int64),
            np.zeros(n_bins // 64 + 1, np.uint64),
            SparseHistograms(
                np.zeros(n_tasks + 1, np.int64), np.empty(room, np.uint32), np.empty(room * lanes, np.int64), totals
            ),
        )
