"""How a fit fails when its rows cannot be kept or brought back.

What the learner needs from a runner.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, Self

from daskboost.data.dataset import Dataset
from daskboost.runners.context import FitContext
from daskboost.shards.shard import Shard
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


class Runner(ABC):
    """Carries a step to every shard and merges the results. Leaving its `with` block frees the shards."""

    name: str
    is_local: bool  # Whether the shards are in the driver's process.
    request_bytes: int  # The largest histogram result that one step may ask for.
    n_processes = 1  # How many hold shards.
    in_memory_shards: Sequence[Shard] = ()  # The training shards, if the driver may use them and none is paged.

    def __init__(self, context: FitContext) -> None:
        self.context = context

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
        share = dataset.binned_bytes / self.context.shard_bytes(dataset)
        return dataset.parts(n_slots, int(shard_bytes * share))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
