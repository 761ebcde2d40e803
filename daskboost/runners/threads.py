"""The threads runner: every shard is in the calling process."""

from collections.abc import Callable, Sequence
from typing import Any

import dask

from daskboost.data.block import Block
from daskboost.data.dataset import Dataset
from daskboost.options import Options
from daskboost.runners.base import OnProgress, Runner, TrainingInterrupted, held_bytes
from daskboost.runtime.spilling import ScratchError
from daskboost.runtime.threads import run_in_threads
from daskboost.shards.shard import FitConfig
from daskboost.shards.step import Step, StepContext
from daskboost.shards.store import Buffers, ShardStore

_LEAST_SHARD_BYTES, _LEAST_SPARSE_SHARD_BYTES = 450_000, 4_000_000


class ThreadRunner(Runner):
    name, is_local = "threads", True

    def __init__(self, datasets: Sequence[Dataset], config: FitConfig, options: Options, n_workers: int = 1) -> None:
        super().__init__(datasets, config, options, n_workers)
        expected_bytes = held_bytes(datasets, config)
        self.store = ShardStore(
            config, self.budget, self.n_threads, options.cache_dir, self.voter_edges, expected_bytes
        )
        self.request_bytes = self.budget.request_bytes(self.n_threads * self.n_voters + 1)
        self._buffers: Buffers = {}
        self._visits: list[StepContext] = []

    def load(self, on_progress: OnProgress) -> None:
        for data_set in range(len(self.datasets)):
            try:
                self._load(data_set, on_progress)
            except ScratchError as error:
                raise TrainingInterrupted(str(error)) from error
            row_ranges = sorted(row_range for row_range in self.store.shards if row_range.data_set == data_set)
            self._visits.append(StepContext(self.store, row_ranges, self.journal, self._buffers, self.n_threads))
        if self.name == ThreadRunner.name:
            self.in_memory_shards = self._visits[0].in_memory

    def _load(self, data_set: int, on_progress: OnProgress) -> None:
        def keep(blocks: list[Block]) -> None:
            for block in blocks:
                self.store.add(block, data_set)
                on_progress(block.n_rows)

        dataset = self.datasets[data_set]
        parts = self._parts_of(dataset, self._n_slots(dataset), self.budget.shard_bytes(self.n_threads))
        if dataset.is_lazy:
            self._compute([part.load for part in parts], keep)
        else:
            run_in_threads(lambda part: keep(part.load()), parts, self.n_threads)

    def _n_slots(self, dataset: Dataset) -> int:
        """How many threads get a shard. Each shard costs some Python in every round, and if sparse a list to merge."""
        n_bytes = dataset.binned_bytes + dataset.n_rows * self.config.shard_layout.state_bytes_per_row
        n_slots = n_bytes // _LEAST_SHARD_BYTES
        if dataset.is_sparse:
            n_slots = min(n_slots, max(2, n_bytes // _LEAST_SPARSE_SHARD_BYTES))
        return max(1, min(self.n_threads, n_slots))

    def _compute(self, loads: list[Any], keep: Callable[[list[Block]], None]) -> None:
        # Dask works depth first, so each raw chunk is binned, kept and released before more are read.
        keep_later = dask.delayed(keep, name="daskboost-keep")
        dask.compute([keep_later(load) for load in loads], scheduler="threads", num_workers=self.n_threads)

    def run(self, step: Step) -> Any:
        return step.run(self._visits[step.data_set])

    def close(self) -> None:
        self.in_memory_shards = ()
        self._visits.clear()
        self._buffers.clear()
        self.store.close()
