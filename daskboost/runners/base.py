"""What boosting and growth ask of a runner."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, Self

from daskboost.runners.context import FitContext
from daskboost.shards.shard import Shard
from daskboost.shards.step import Step

OnProgress = Callable[[int], Any]  # Called with the number of rows binned since the last call.


class Runner(ABC):
    """Carries a step to every shard and merges the results. Leaving its `with` block frees the shards."""

    name: str
    is_local: bool  # Whether the shards are in the driver's process.
    request_bytes: int  # The largest histogram result that one step may ask for.
    n_processes = 1  # How many hold shards.

    def __init__(self, context: FitContext) -> None:
        self.context = context

    @abstractmethod
    def load(self, on_progress: OnProgress) -> None:
        """Bin the data into shards."""

    @abstractmethod
    def run(self, step: Step) -> Any:
        """Return the step's result over all shards of its data set. It may be overwritten by the next step."""

    @abstractmethod
    def close(self) -> None:
        """Free everything that the fit holds, wherever it is."""

    def in_memory_shards(self) -> list[Shard]:
        """Return the training shards if the driver may use them directly and none is paged, and else none."""
        return []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
