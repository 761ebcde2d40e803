"""How a fit fails when its rows cannot be kept or brought back.

What the learner needs from a runner.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

from daskboost.data.dataset import Dataset
from daskboost.options import Options
from daskboost.runtime.memory import Budget
from daskboost.runtime.threads import resolve_threads
from daskboost.shards.shard import FitConfig, Shard
from daskboost.shards.step import Step


class TrainingInterrupted(RuntimeError):
    """Training cannot go on. `model` holds the rounds that were finished, or None if there were none."""

    model: Any = None


class WorkerLost(Exception):
    """A worker, or what it held, is gone. The runner catches this, rebuilds what is missing and tries again."""

    @classmethod
    def unreachable(cls, address: str, error: OSError) -> "WorkerLost":
        return cls(f"the worker at {address} could not be reached ({error})")

    @classmethod
    def emptied(cls, address: str) -> "WorkerLost":
        return cls(f"the worker at {address} no longer holds its rows")


OnProgress = Callable[[int], Any]  # Called with the number of rows binned since the last call.


@dataclass
class Traffic:
    """What the steps of a fit have sent between processes. Loading and moving shards is not counted."""

    exchanges: int = 0
    bytes_to_driver: int = 0
    bytes_in_all: int = 0


def held_bytes(datasets: Sequence[Dataset], config: FitConfig) -> int:
    """About what all shards take in RAM, with the second copy of their codes."""
    return sum(
        2 * dataset.binned_bytes + dataset.n_rows * config.shard_layout.state_bytes_per_row for dataset in datasets
    )


class Runner(ABC):
    """Runs a step on every shard and merges the results. Leaving its context frees the shards."""

    name: str
    is_local: bool
    request_bytes: int  # The largest histogram result that one step may ask for.
    n_participants = 1
    in_memory_shards: Sequence[Shard] = ()  # The training shards, if the driver may use them and none is paged.

    def __init__(self, datasets: Sequence[Dataset], config: FitConfig, options: Options, n_workers: int) -> None:
        self.datasets, self.config, self.options = datasets, config, options
        self.journal: list[Any] = []
        self.traffic = Traffic()
        self.n_threads = resolve_threads(options.n_jobs)
        self.budget = Budget.of(options.memory_limit)
        self.histogram_bytes = self.budget.pool_bytes
        self.n_voters = (options.n_voters or n_workers) if options.parallelism == "voting" else 1
        self.voter_edges = [datasets[0].n_rows * voter // self.n_voters for voter in range(1, self.n_voters)]

    @abstractmethod
    def load(self, on_progress: OnProgress) -> None:
        """Bin the data into shards."""

    @abstractmethod
    def run(self, step: Step) -> Any:
        """The step's result over all shards of its data set. It may be overwritten by the next step."""

    @abstractmethod
    def close(self) -> None:
        """Free everything that the fit holds, wherever it is."""

    def _parts_of(self, dataset: Dataset, n_slots: int, shard_bytes: int) -> list[Any]:
        """Parts whose blocks, once they have their row state, make shards of at most the given size."""
        share = dataset.binned_bytes / (
            dataset.binned_bytes + dataset.n_rows * self.config.shard_layout.state_bytes_per_row
        )
        return dataset.parts(n_slots, int(shard_bytes * share))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
