"""A crew for dense rows: which columns it merges, and its histograms' buffers."""

import math

import numpy as np

from daskboost.data.ragged import starts_of
from daskboost.growth.constraints import ColumnSampler
from daskboost.growth.crew.dense_work import RUNS_PER_THREAD, Buffers, Dense
from daskboost.growth.crew.strategy import Crew, Work
from daskboost.growth.frontier import Frontier
from daskboost.growth.strategy import WORTH_LISTING, Growing
from daskboost.histograms.bundling import MOST_JOINT_CODES, Bundling
from daskboost.histograms.dense import TILE_COLUMNS
from daskboost.histograms.fixed_point import WIDE
from daskboost.histograms.pool import Pool
from daskboost.options import Options
from daskboost.runners.runner import Runner
from daskboost.shards.scratch import aligned_bytes
from daskboost.splitting.dense import NO_GAINS
from daskboost.threads import run_in_threads

# Sizes in updates for each cell. A node with this many, in all and in each shard, is summed by shard.
_LARGE_NODE, _LARGE_IN_SHARD = 12, 4
_WORTH_KEEPING = 1.5  # A node with fewer is quicker to sum again than to store, fetch and subtract.
_WORTH_MERGING = 9  # With this many, the updates that merging saves are worth twice what its cells cost.


class DenseCrew(Crew):
    def __init__(
        self, runner: Runner, options: Options, frontier: Frontier, sampler: ColumnSampler, pauses: bool
    ) -> None:
        super().__init__(runner, options, frontier, sampler, pauses)
        self._merging = self._merge_columns()
        n_groups = len(self._merging.offsets) - 1
        self._hire(self._n_rows * n_groups)
        self._items_per_task = max(-(-n_groups // TILE_COLUMNS), RUNS_PER_THREAD * self._n_threads)
        self._cells_per_group = int(self._merging.offsets[-1]) / n_groups
        sizes = int(self._layout.offsets[-1]) + 1, len(self._merging.members)
        limits = runner.histogram_bytes, self._pool_slots(), frontier.shape.max_depth
        self._pool = Pool(*sizes, *limits, least_rows=int(_WORTH_KEEPING * self._cells_per_group))
        self._buffers = [self._make_buffers() for _ in range(self._n_threads)]
        self._parts = np.empty(0, np.int64)

    def _merge_columns(self) -> Bundling:
        """Merge columns as far as the average node has rows to pay for their joint cells."""
        shards, n_leaves, n_threads = self._shards, self.frontier.shape.most_leaves, self.runner.n_threads
        if "by_column" not in shards[0].arrays:  # Partitions then read the very codes that would be replaced.
            return Bundling.of(self._layout, np.zeros_like(self._layout.absent_codes), 0)
        node_rows = self._n_rows * self.options.subsample * math.log2(n_leaves) / n_leaves
        lowest = np.min(run_in_threads(lambda shard: shard.arrays["by_column"].min(axis=1), shards, n_threads), axis=0)
        most_codes = int(min(node_rows / _WORTH_MERGING, MOST_JOINT_CODES))
        bundling = Bundling.of(self._layout, lowest.astype(np.int64), most_codes)
        if bundling.merges:
            run_in_threads(lambda shard: shard.merge_columns(bundling), shards, n_threads)
        return bundling

    def _make_buffers(self) -> Buffers:
        bundling, lanes = self._merging, len(WIDE)
        run_cells = int(np.sort(np.diff(bundling.offsets))[-TILE_COLUMNS:].sum()) + 1
        member_cells = int(np.diff(bundling.places[bundling.starts]).max())
        return Buffers(
            _aligned(run_cells * lanes),
            np.empty(2 * TILE_COLUMNS, np.int64),
            _aligned(MOST_JOINT_CODES * lanes),
            _aligned(member_cells * lanes).reshape(1, 1, -1),
            np.empty(np.diff(bundling.starts).max(), np.int64),
        )

    def _make_room(self, growing: Growing, pairs: np.ndarray) -> bool:
        if pairs[0, 1] < 0:
            self._pool.empty(len(growing.criteria.scale.lanes))
        return False

    def _make_work(self, columns: np.ndarray, lanes: int, n_tasks: int) -> list[Work]:
        bundling, n_threads = self._merging, self._n_threads
        is_used = np.zeros(len(bundling.members), np.bool_)
        is_used[columns] = True
        members, firsts = np.where(is_used[bundling.members], bundling.members, -1), bundling.starts[:-1]
        groups = np.flatnonzero(np.maximum.reduceat(members, firsts) >= 0)
        if len(groups) > WORTH_LISTING * len(firsts):
            groups = np.arange(len(firsts))
        places = starts_of(np.diff(bundling.offsets)[groups])
        searched = np.where(np.diff(bundling.starts) == 1, members[firsts], -1)[groups]
        least_rows = math.ceil(max(_LARGE_NODE, _LARGE_IN_SHARD * len(self._shards)) * self._cells_per_group)
        codes = self._layout, bundling, self._shards[0].arrays["codes"], groups, places, searched, members
        large = self._n_rows, least_rows, np.empty(n_tasks, np.int32), np.empty(n_tasks, np.int32)
        parts = self._make_parts((int(places[-1]) + 1) * lanes, least_rows), np.zeros(n_threads, np.bool_)
        return [(Dense(*codes, *large, *parts, self._pool.kept, NO_GAINS, own), None) for own in self._buffers]

    def _make_parts(self, size: int, least_rows: int) -> np.ndarray:
        n_threads = self._n_threads
        n_large = min(self.frontier.n_trees * (self._n_rows // least_rows), self.runner.request_bytes // (8 * size))
        if 2 * len(self._shards) <= n_threads:  # Too few shards to occupy the threads.
            n_large = 0
        if len(self._parts) < n_threads * n_large * size:
            self._parts = _aligned(n_threads * n_large * size)
        return self._parts[: n_threads * n_large * size].reshape(n_threads, n_large, size)


def _aligned(size: int) -> np.ndarray:
    return aligned_bytes(8 * size).view(np.int64)
