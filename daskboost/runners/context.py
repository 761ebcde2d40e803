"""What a fit is made of, whichever runner carries its steps."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

from daskboost.data.dataset import Dataset
from daskboost.options import Options
from daskboost.runtime.memory import Budget
from daskboost.runtime.threads import resolve_threads
from daskboost.shards.journal import Journal
from daskboost.shards.paging import NARROW_ORDER_ROWS
from daskboost.shards.shard import FitConfig

_LEAST_SHARD_BYTES, _LEAST_SPARSE_SHARD_BYTES = 450_000, 4_000_000


@dataclass(frozen=True)
class FitContext:
    """The state that boosting, growth and the runner share. It holds no connection to a cluster."""

    datasets: Sequence[Dataset]  # The training set, and then the evaluation sets.
    config: FitConfig
    budget: Budget  # The driver's. Each worker has its own.
    n_threads: int  # The driver's.
    n_voters: int
    journal: Journal = field(default_factory=list)  # The driver appends to it, and the runner passes it to the shards.

    @classmethod
    def of(cls, datasets: Sequence[Dataset], config: FitConfig, options: Options, n_workers: int = 1) -> Self:
        """Return the context of a fit that this process drives."""
        n_voters = (options.n_voters or n_workers) if options.parallelism == "voting" else 1
        budget = Budget.of(options.memory_limit, favours_rows=bool(config.sample_gradients))
        return cls(datasets, config, budget, budget.useful_threads(resolve_threads(options.n_jobs)), n_voters)

    @property
    def training_set(self) -> Dataset:
        return self.datasets[0]

    @property
    def is_lazy(self) -> bool:
        return any(dataset.is_lazy for dataset in self.datasets)

    def without_rows(self) -> Self:
        """Return what a driver on a worker needs of this context."""
        return replace(self, datasets=[dataset.without_rows() for dataset in self.datasets], journal=[])

    @property
    def voter_edges(self) -> list[int]:
        """The first row of each voter but the first."""
        return [self.training_set.n_rows * voter // self.n_voters for voter in range(1, self.n_voters)]

    @property
    def copied_share(self) -> float:
        """The share of the training rows that are in a copied sample, or 1 if there is none."""
        return self.config.subsample if self.config.sample_gradients else 1.0

    @property
    def n_learning_rows(self) -> int:
        """About how many rows the shards have that trees are grown on."""
        return math.ceil(self.training_set.n_rows * self.copied_share)

    @property
    def held_bytes(self) -> int:
        """About what all shards and a sample take in RAM, with the second copy of the codes that trees are grown on."""
        training = self.training_set
        learning = 2 * training.binned_bytes + training.n_rows * self.config.shard_layout.state_bytes_per_row(True)
        scored = self.datasets if self.config.sample_gradients else self.datasets[1:]
        return round(learning * self.copied_share) + sum(map(self.shard_bytes, scored))

    @property
    def expected_rows(self) -> int:
        """The training rows, and as many more as would take the room of the evaluation sets."""
        return (
            self.training_set.n_rows * sum(map(self.shard_bytes, self.datasets)) // self.shard_bytes(self.training_set)
        )

    def shard_bytes(self, dataset: Dataset) -> int:
        """Return about what a data set's blocks and their row state take."""
        grows_trees = dataset is self.training_set and self.config.sample_gradients != "own"
        return dataset.binned_bytes + dataset.n_rows * self.config.shard_layout.state_bytes_per_row(grows_trees)

    def useful_slots(self, dataset: Dataset, n_threads: int) -> int:
        """Return how many of the threads get a shard. Each costs some Python in every round, and if sparse a merge."""
        n_bytes = self.shard_bytes(dataset)
        n_slots = n_bytes // _LEAST_SHARD_BYTES
        if dataset.is_sparse:
            n_slots = min(n_slots, max(2, n_bytes // _LEAST_SPARSE_SHARD_BYTES))
        return max(1, min(n_threads, n_slots))

    def parts(self, dataset: Dataset, threads: Sequence[int], budgets: Sequence[Budget]) -> list[Any]:
        """Return parts whose blocks, once they have their row state, make shards that suit these processes."""
        most_bytes = min(budget.shard_bytes(n_threads) for budget, n_threads in zip(budgets, threads, strict=True))
        if self.held_bytes > sum(budget.row_bytes for budget in budgets) and not self.config.sample_gradients:
            most_bytes = min(most_bytes, NARROW_ORDER_ROWS * self.shard_bytes(dataset) // dataset.n_rows)
        n_slots = self.useful_slots(dataset, sum(threads))
        return dataset.parts(n_slots, most_bytes * dataset.binned_bytes // self.shard_bytes(dataset))
