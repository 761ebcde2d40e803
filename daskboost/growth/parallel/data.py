"""Data parallelism: each process sums its own rows, and the reduced histograms are searched in one place."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import numpy as np

from daskboost.growth.batch import ACCEPT, BUILD, DONE, EXPAND
from daskboost.growth.dense import WORTH_LISTING, DenseFormat
from daskboost.growth.engine import EngineLimits, RoundContext, TreeEngine
from daskboost.growth.frontier import Frontier
from daskboost.growth.parallel.histogram_steps import BuildDense, BuildSparse, HistogramRequest
from daskboost.histograms.dense import ColumnSelection
from daskboost.histograms.pool import PoolLimits
from daskboost.options import ResolvedOptions
from daskboost.runners.base import Runner
from daskboost.runners.context import FitContext
from daskboost.shards.shard import Shard
from daskboost.shards.step import Step

_CACHED_BYTES = 8 * 2**20  # A result of this size is still in the processor's cache when it is searched.
_MOST_LEAVES_CACHED = 2**14


class Parallelism(ABC):
    """A way to find the best splits of all rows, wherever they are. The sums in a candidate are those of all rows."""

    def __init__(self, context: FitContext, runner: Runner, options: ResolvedOptions, frontier: Frontier) -> None:
        self.context, self.runner, self.options, self.frontier = context, runner, options, frontier

    @abstractmethod
    def search(self, current: RoundContext) -> None:
        """Give the frontier's siblings their best splits, and roots their sums. It may go on and finish the trees."""

    def take_sample(self, shards: list[Shard]) -> None:  # noqa: B027
        """Take note that the shards in the driver's memory are now these."""

    def _limits(self, prefers_small_batches: bool) -> EngineLimits:
        """Where no network lies between rows and search, small batches stay in the cache and cost few more passes."""
        runner, policy, data = self.runner, self.frontier.policy, self.context.training_set
        # A tree that speculates can have more leaves at once than it ends with.
        most_leaves = min(2 * policy.max_splits, 2 ** min(policy.max_depth - 1, 30), data.n_rows, _MOST_LEAVES_CACHED)
        most_slots = self.options.histogram_pool_size or self.frontier.n_trees * most_leaves
        batch_bytes = runner.request_bytes
        if prefers_small_batches:
            batch_bytes = min(batch_bytes, max(_CACHED_BYTES, data.binned_bytes // 4))
        pool = PoolLimits(self.context.budget.pool_bytes, most_slots, policy.max_depth)
        return EngineLimits(
            self.context.n_learning_rows, data.n_entries / data.n_rows, pool, batch_bytes, runner.request_bytes
        )


class DataParallel(Parallelism):
    """If all rows are in the driver's memory there is nothing to reduce, and a round stays in the kernel."""

    def __init__(
        self,
        context: FitContext,
        runner: Runner,
        options: ResolvedOptions,
        frontier: Frontier,
        pauses: bool,
        shards: list[Shard],
    ) -> None:
        """With `pauses`, `search` leaves each expansion to the caller. `shards` are empty unless all are in memory."""
        super().__init__(context, runner, options, frontier)
        self._stop = EXPAND if pauses else DONE
        limits = self._limits(prefers_small_batches=runner.is_local and not shards)
        self._engine = TreeEngine(context.config, options, frontier, context.journal, shards, limits, context.n_threads)

    def take_sample(self, shards: list[Shard]) -> None:
        self._engine.replace_shards(shards)

    def search(self, current: RoundContext) -> None:
        if not self.frontier.n_splits:
            self._engine.begin_round(self.context.journal, current)
        self._engine.begin_siblings()
        run_with_reduction(self._engine, self.runner.run, self._stop)


def run_with_reduction(engine: TreeEngine, run_step: Callable[[Step], Any], stop: int) -> None:
    """Run the engine up to `stop`. The histograms that it cannot build itself come from `run_step`."""
    while engine.run(stop) == BUILD:
        start, _, criteria = engine.round
        request = HistogramRequest(start, engine.frontier.splits, criteria.scale, engine.tasks, engine.limits.n_rows)
        if isinstance(engine.format, DenseFormat):
            for number, (columns, may_widen) in enumerate(_column_groups(engine)):
                if number:  # Search the last group before its buffers are used again.
                    engine.run(stop=ACCEPT)
                built = engine.format.select(columns, may_widen).columns
                dense = BuildDense(request, None if len(built) == len(engine.layout.absent_codes) else built)
                engine.receive(dense.read(run_step(dense)))
        else:
            sparse = BuildSparse(request, engine.format.buffers.bin_range)
            engine.receive(sparse.read(run_step(sparse)))


def _column_groups(engine: TreeEngine) -> list[tuple[np.ndarray, bool]]:
    """Return the columns that the batch may split on, in as many groups as it takes for each to fit a request.

    With each comes whether it may be widened to all columns.
    """
    columns, offsets, parent_slots = engine.round.columns, engine.layout.offsets, engine.tasks["parent_slot"]
    if parent_slots.min() >= 0:
        splittable = columns[engine.pool.is_splittable[parent_slots].any(axis=0)[columns]]
        if len(splittable) <= WORTH_LISTING * (len(offsets) - 1):
            columns = splittable if len(splittable) else columns[:1]
    most_bins = max(1, engine.limits.request_bytes // (8 * len(engine.round.criteria.scale.lanes) * len(parent_slots)))
    if offsets[-1] < most_bins:
        return [(columns, True)]
    group_of = ColumnSelection.of(offsets, columns).starts[1:] // most_bins
    edges = [0, *(np.flatnonzero(np.diff(group_of)) + 1), len(columns)]
    return [(columns[start:stop], False) for start, stop in itertools.pairwise(edges) if start < stop]
