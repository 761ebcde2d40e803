"""The Python side of a process that searches: it owns the kernel's arrays, and enlarges those that run out."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from daskboost.growth.batch import ACCEPT, BUILD, DONE, PLAN, SEARCH, Batch, RowShare
from daskboost.growth.column_sampling import ColumnSampler
from daskboost.growth.dense import DenseFormat
from daskboost.growth.frontier import Frontier
from daskboost.growth.sparse import SparseFormat
from daskboost.growth.stages import Searching, TreeState, fresh_kernel, run_stages
from daskboost.histograms.pool import TASK, PoolLimits
from daskboost.options import ResolvedOptions
from daskboost.runtime.numba_internals import FixedTypes
from daskboost.shards.journal import Journal, RoundStart, bundling_in
from daskboost.shards.shard import FitConfig, Shard, init_all_roots
from daskboost.splitting.finder import SearchWorkspace, SplitCandidates, SplitFinder, TopColumns
from daskboost.splitting.records import CANDIDATE, SplitCriteria

# A round's work is counted in updates of bins at the roots: what repays waking a thread, and a bin's search.
_WORK_PER_THREAD, _WORK_PER_BIN = 150_000, 100
_MOST_TASKS = 2048  # A larger batch gains nothing, and its candidates leave the processor's cache.


class RoundContext(NamedTuple):
    """The round in progress."""

    start: RoundStart
    columns: np.ndarray  # int64: those that its trees may use, or one worker's share of them.
    criteria: SplitCriteria


class EngineLimits(NamedTuple):
    """The sizes that an engine's buffers are chosen from."""

    n_rows: int  # About how many the trees are grown on, in all processes.
    entries_per_row: float  # The codes that an average row stores.
    pool: PoolLimits
    batch_bytes: int  # What one copy of a batch's histograms should take.
    request_bytes: int  # What it must not pass, even if that takes several requests for one node's columns.


def threads_for(work: float, n_threads: int) -> int:
    """Return how many of the threads it pays to wake for this many updates of bins."""
    return max(1, min(n_threads, int(work // _WORK_PER_THREAD)))


class TreeEngine:
    """Searches a frontier's nodes, and can go on to grow its trees.

    It builds the histograms itself if it has `shards`, which must all be in memory. Otherwise `run` returns at BUILD,
    and the caller has them built elsewhere and passes them to `receive`.
    """

    format: DenseFormat | SparseFormat

    def __init__(
        self,
        config: FitConfig,
        options: ResolvedOptions,
        frontier: Frontier,
        journal: Journal,
        shards: Sequence[Shard],
        limits: EngineLimits,
        n_threads: int,
        top_k: int = 0,
    ) -> None:
        """With `top_k`, it also reports that many of each node's best columns."""
        layout, bundling = config.layout, bundling_in(journal)
        n_columns, n_rows = len(layout.absent_codes), sum(shard.n_rows for shard in shards)
        self.frontier, self.layout, self.limits, self._shards = frontier, layout, limits, shards
        self.sampler = ColumnSampler(options, n_columns, config.empty_columns)
        n_updates = n_rows * (bundling.n_bundles if bundling else limits.entries_per_row)
        n_threads = threads_for(frontier.n_trees * (n_updates + _WORK_PER_BIN * int(layout.offsets[-1])), n_threads)
        share = RowShare(len(shards), n_rows, limits.n_rows)
        if config.is_sparse:
            self.format = SparseFormat(config.shard_layout, limits.entries_per_row, n_threads, share)
        else:
            self.format = DenseFormat(layout, bundling, n_threads, share)
        self._workspaces = [SearchWorkspace.of(layout, options) for _ in range(n_threads)]
        self._n_lanes = 0
        self._kernel: FixedTypes | None = None

        n_right_codes, n_masked = (
            self._workspaces[0].categorical.most_right_codes(),
            n_columns * self.sampler.restricts_nodes,
        )
        node_bytes = n_threads * (CANDIDATE.itemsize + 16 * top_k) + (n_threads + 2) * 2 * n_right_codes + n_masked
        most_nodes = frontier.n_trees * min(frontier.policy.most_leaves, limits.n_rows)
        n_tasks = limits.batch_bytes // (2 * node_bytes + 8 * self.format.items_per_task())
        n_tasks = max(2, min(n_tasks, most_nodes + 1, _MOST_TASKS))
        most_items = max(len(shards), n_tasks * self.format.items_per_task())
        self._batch = Batch.of(np.empty(n_tasks, TASK), most_items, n_threads)
        self._progress = self._batch.progress[0]
        self._is_allowed = np.empty((2 * n_tasks, n_masked), np.uint8)
        self.candidates = SplitCandidates.empty(n_threads, 2 * n_tasks, n_right_codes)
        self.top_columns = TopColumns.empty(n_threads, 2 * n_tasks, top_k)

    def replace_shards(self, shards: Sequence[Shard]) -> None:
        """Build from these from the next round on. They are another sample of about as many rows."""
        self._shards, self._kernel = shards, fresh_kernel()
        self.format.share = self.format.share._replace(n_shards=len(shards), n_rows=sum(s.n_rows for s in shards))
        self._batch = self._batch.with_room(len(shards))

    def begin_round(self, journal: Journal, current: RoundContext) -> None:
        """Forget the cached histograms, and get ready to search these columns."""
        scale = current.criteria.scale
        if len(scale.lanes) != self._n_lanes:
            self.pool, self._n_lanes = self.format.make_pool(self.limits.pool, scale), len(scale.lanes)
            # The types of histograms that come from elsewhere are not this engine's to vouch for.
            self._kernel = fresh_kernel() if self._shards else None
        self.pool.clear()
        self._limit = self.format.begin_round(current.columns, scale, len(self._batch.tasks), self.limits.batch_bytes)
        self._node_sampler = self.sampler.for_nodes(current.start.number)
        self.round = current
        init_all_roots(self._shards, journal, current.start, self._batch.n_threads)

    def begin_siblings(self) -> None:
        """Make the frontier's first siblings the next to be searched."""
        self._progress["stage"], self._progress["n_planned"] = PLAN, 0

    def expand(self) -> int:
        """Go on from EXPAND, in an engine without shards, and return BUILD or DONE."""
        self._progress["stage"], self._progress["n_tasks"] = ACCEPT, 0  # The kernel expands only after accepting.
        return self.run(stop=DONE)

    def skip_accepting(self) -> bool:
        """Drop the candidates of the batch that has been searched, and say whether there is another to plan."""
        self._progress["stage"] = PLAN
        return self._progress["n_planned"] < len(self.frontier.siblings)

    @property
    def tasks(self) -> np.ndarray:
        """The batch in hand."""
        return self._batch.tasks[: self._progress["n_tasks"]]

    def run(self, stop: int) -> int:
        """Run until `stop` is next, or the trees are DONE, or BUILD needs rows, and return that stage."""
        frontier, scale, self._progress["stop"] = self.frontier, self.round.criteria.scale, stop
        while True:
            trees = TreeState(frontier.arrays, frontier.policy, self.pool, self._limit)
            searching = Searching(trees, self._node_sampler, self._finder_for, self._kernel)
            is_shared = bool(self._shards) or self._progress["stage"] == SEARCH
            stage = run_stages(
                self._batch, scale, self.format.buffers, self._shards, frontier.arrays.splits, searching, is_shared
            )
            if stage in (stop, DONE) or (stage == BUILD and not self._shards):
                return stage
            if stage in (BUILD, SEARCH) and isinstance(self.format, SparseFormat):
                self.format.make_room(self._batch, scale)
            else:
                frontier.make_room(2 * len(self.tasks) * self.candidates.right_codes.shape[2])

    def receive(self, parts: Any) -> None:
        """Make the batch's reduced histograms, of all columns or some, the next to be searched."""
        self.format.buffers = self.format.buffers._replace(parts=parts)  # type: ignore[assignment]
        self._progress["stage"] = SEARCH

    def _finder_for(self, thread: int) -> SplitFinder:
        nodes, criteria, workspace = self.frontier.nodes, self.round.criteria, self._workspaces[thread]
        return SplitFinder(
            nodes, self.layout, criteria, self._is_allowed, self.candidates, self.top_columns, thread, workspace
        )
