"""Has the cell lists of a batch of nodes built and searched, a request at a time."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from daskboost.growth.constraints import ColumnSampler
from daskboost.growth.frontier import Frontier
from daskboost.growth.strategy import Batch, Growing, OnGains, RequestLimits, Stepwise
from daskboost.histograms.fixed_point import FixedPointScale
from daskboost.histograms.sparse import SparseHistograms
from daskboost.histograms.sparse_pool import TOP, ListPool, settle
from daskboost.options import Options
from daskboost.runners.runner import Runner
from daskboost.shards.histograms import Selection
from daskboost.shards.plan import FitConfig
from daskboost.shards.sparse_histograms import BuildCellLists, bins_spanned
from daskboost.shards.store import StepContext
from daskboost.splitting.dense import BUILT, Found, SplitSearch, take_totals
from daskboost.splitting.records import CANDIDATE
from daskboost.splitting.sparse import ColumnTable, Leaders, add_columns, cell_of, search_lists, share_columns
from daskboost.threads import run_in_threads

_LEAST_SHARED_CELLS = 12_000  # A smaller search is done before another thread has woken.
_LEAST_SHARED_BINS = 1000


class SparseSearcher:
    """What `Searcher` is for dense data."""

    def __init__(self, config: FitConfig, options: Options, sampler: ColumnSampler, pool: ListPool) -> None:
        layout, self._sampler, self.pool = config.layout, sampler, pool
        self._dense = SplitSearch(layout, options, pool.n_shares)
        self._table = ColumnTable.of(layout)
        self._columns: np.ndarray | None = None
        self._top_k = min(options.top_k, len(layout.absent_codes))
        self._layout = layout

    def search(
        self,
        batch: Batch,
        columns: np.ndarray,
        run: Callable[[BuildCellLists], Any],
        limits: RequestLimits,
        on_gains: OnGains | None = None,
    ) -> Iterator[Found]:
        """Search `columns`, which are some of the round's. `on_gains` is shown each node's `top_k` best, at least."""
        growing, nodes, scale = batch.growing, batch.nodes, batch.growing.criteria.scale
        if columns is not self._columns:
            self._columns, self._table = columns, self._table.searching(columns)
        span = bins_spanned(self._layout, columns)
        n_leaders = self._top_k + 1 if on_gains else 0
        tasks = self.pool.assign(nodes, batch.best, batch.pairs)
        for some in self._requests(nodes, tasks, span[1] - span[0], n_leaders, scale, limits):
            step = BuildCellLists(growing.start, batch.splits, some[:, BUILT].copy(), span, scale)
            shape = self.pool.n_shares, len(some), 2, n_leaders
            gains, leaders = np.zeros(shape), np.zeros(shape, np.int64)
            yield self._search(batch, some, *step.as_pair(run(step)), gains, leaders)
            if on_gains:
                on_gains(some, *(-np.concatenate(heaps[..., :-1], axis=2) for heaps in (gains, leaders)))

    def _requests(
        self,
        nodes: np.ndarray,
        tasks: np.ndarray,
        n_bins: int,
        n_leaders: int,
        scale: FixedPointScale,
        limits: RequestLimits,
    ) -> list[np.ndarray]:
        """The tasks in groups whose lists, going by the average row, fit a request with their masks and leaders."""
        cell_bytes = 8 * len(scale.lanes) + 4
        other_bytes = 2 * (len(self._layout.absent_codes) * self._sampler.restricts_nodes + 16 * n_leaders)
        if len(tasks) * (n_bins * cell_bytes + other_bytes) <= limits.preferred:
            return [tasks]
        n_cells = np.minimum(nodes["count"][tasks[:, BUILT]] * (limits.row_bytes // 4), n_bins)
        n_cells[nodes["parent"][tasks[:, BUILT]] < 0] = n_bins  # Roots have no count yet.
        group_of = np.cumsum(n_cells * cell_bytes + other_bytes) // max(limits.preferred, 1)
        return np.split(tasks, np.flatnonzero(np.diff(group_of)) + 1)

    def _search(
        self,
        batch: Batch,
        tasks: np.ndarray,
        a: SparseHistograms,
        b: SparseHistograms,
        gains: np.ndarray,
        leaders: np.ndarray,
    ) -> Found:
        growing, nodes, pool, n_shares = batch.growing, batch.nodes, self.pool, self.pool.n_shares
        take_totals(nodes, tasks, (a.totals + b.totals)[None], growing.criteria.scale)
        is_allowed = self._sampler.of_nodes(growing.start.number, growing.columns, nodes, tasks)
        is_allowed = is_allowed if len(is_allowed) else np.empty((len(tasks), 2, 0), np.bool_)
        n_cells = int(a.starts[-1] + b.starts[-1])
        pool.make_room(n_cells, growing.criteria.scale)
        share_columns(a, self._table, pool.store)
        candidates = np.empty((n_shares, len(tasks), 2), CANDIDATE)
        right_codes = np.empty((n_shares, len(tasks), 2, self._dense.most_right_codes), np.uint16)
        given = nodes, tasks, a, b, pool.store, self._table, growing.criteria, is_allowed

        def search(share: int) -> None:
            out = candidates[share], right_codes[share], Leaders(gains[share], leaders[share])
            search_lists(*given, share, *self._dense.spaces[share], *out)

        run_in_threads(
            search, range(n_shares), n_shares if pool.store.marks[TOP] + n_cells > _LEAST_SHARED_CELLS else 1
        )
        settle(pool.store, pool.slots.keeping.owners, tasks, n_cells)
        return Found(tasks, candidates, right_codes)

    def add_columns(
        self, nodes: np.ndarray, node: int, selection: Selection, scale: FixedPointScale, out: np.ndarray
    ) -> bool:
        """Add a node's list to a dense histogram of some columns, if it has been kept."""
        runs, (bins, cells, *_) = self.pool.runs_of(nodes, node), self.pool.store
        if runs is not None:
            total = np.zeros(len(scale.lanes), np.int64)
            cell_of(nodes, node, scale, total)
            add_columns(bins, cells, runs, total, self._layout, *selection, scale, out.reshape(-1))
        return runs is not None


def add_from_rows(step: BuildCellLists, context: StepContext, selection: Selection, out: np.ndarray) -> None:
    """Add the list of the step's one node to a dense histogram of some columns."""
    for starts, bins, cells, totals in step.run(context):
        add_columns(
            bins, cells, starts[None], totals[0], context.config.layout, *selection, step.scale, out.reshape(-1)
        )


class SparseDataParallel(Stepwise):
    """Each participant lists the cells of its rows, and the driver searches the merged lists."""

    def __init__(self, runner: Runner, options: Options, frontier: Frontier, sampler: ColumnSampler) -> None:
        super().__init__(runner, options, frontier, sampler)
        n_shares = runner.n_threads if runner.config.layout.offsets[-1] > _LEAST_SHARED_BINS else 1
        pool = ListPool(n_shares, runner.histogram_bytes, self._pool_slots(), frontier.shape.max_depth)
        self._searcher = SparseSearcher(runner.config, options, sampler, pool)
        self._limits = RequestLimits.of(runner, runner.is_local)

    def search(self, growing: Growing, pairs: np.ndarray) -> Iterator[Found]:
        if pairs[0, 1] < 0:
            self._searcher.pool.empty(len(growing.criteria.scale.lanes))
        return self._searcher.search(self._batch(growing, pairs), growing.columns, self.runner.run, self._limits)
