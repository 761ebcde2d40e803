"""The threads runner: every shard is in the calling process."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import dask
from dask.highlevelgraph import HighLevelGraph

from daskboost.data.block import Block
from daskboost.options import Options
from daskboost.runners.base import OnProgress, Runner
from daskboost.runners.context import FitContext
from daskboost.runtime.arenas import reading_threads
from daskboost.runtime.errors import TrainingInterrupted
from daskboost.runtime.spilling import ScratchError
from daskboost.runtime.threads import run_in_threads
from daskboost.shards.journal import RoundStart
from daskboost.shards.row_state import TRAINING_SET
from daskboost.shards.shard import Shard
from daskboost.shards.step import Step, StepContext
from daskboost.shards.store import Buffers, ShardStore

if TYPE_CHECKING:
    from daskboost.runtime.monitor import ClusterMonitor


class ThreadRunner(Runner):
    """With a cluster's `monitor`, its workers bin the Dask chunks, and the blocks are fetched from them."""

    name, is_local = "threads", True

    def __init__(self, context: FitContext, options: Options, monitor: ClusterMonitor | None = None) -> None:
        super().__init__(context)
        self._monitor = monitor
        self.store = ShardStore(
            context.config,
            context.budget,
            context.n_threads,
            options.cache_dir,
            context.voter_edges,
            context.expected_rows,
        )
        self.request_bytes = context.budget.request_bytes(context.n_threads * context.n_voters + 1)
        self._buffers: Buffers = {}
        self._step_contexts: list[StepContext] = []

    def load(self, on_progress: OnProgress) -> None:
        for data_set in range(len(self.context.datasets)):
            try:
                self._load(data_set, on_progress)
            except ScratchError as error:
                raise TrainingInterrupted(str(error)) from error
            row_ranges = sorted(row_range for row_range in self.store.shards if row_range.data_set == data_set)
            self._step_contexts.append(
                StepContext(self.store, row_ranges, self.context.journal, self._buffers, self.store.n_threads)
            )
        if self._monitor:  # The cluster has no further part.
            self._monitor.close()

    def in_memory_shards(self, start: RoundStart) -> list[Shard]:
        return self._step_contexts[TRAINING_SET].of_round(start).in_memory if self.name == ThreadRunner.name else []

    def _load(self, data_set: int, on_progress: OnProgress) -> None:
        def keep(blocks: list[Block]) -> None:
            for block in blocks:
                self.store.add(block, data_set)
                on_progress(block.n_rows)

        dataset = self.context.datasets[data_set]
        parts = self.context.parts(dataset, [self.store.n_threads], [self.context.budget])
        if dataset.is_lazy:
            self._compute([part.load for part in parts], keep)
        else:
            run_in_threads(lambda part: keep(part.load()), parts, self.store.n_threads)

    def _compute(self, loads: list[Any], keep: Callable[[list[Block]], None]) -> None:
        if self._monitor:
            from daskboost.runtime import rerouting

            graph = dict(HighLevelGraph.merge(*(load.dask for load in loads)))
            for _, blocks in rerouting.compute(self._monitor, graph, [load.key for load in loads]):
                keep(blocks)
            return
        # Dask works depth first, so each raw chunk is binned, kept and released before more are read.
        keep_later = dask.delayed(keep, name="daskboost-keep")
        with reading_threads(self.store.n_threads) as pool:
            dask.compute([keep_later(load) for load in loads], scheduler="threads", pool=pool)

    def run(self, step: Step) -> Any:
        return step.run(self._step_contexts[step.data_set])

    def close(self) -> None:
        self.report.workers = {self.report.driver: self.store.report()}
        self._step_contexts.clear()
        self._buffers.clear()
        self.store.close()
