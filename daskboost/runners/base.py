"""What boosting and growth ask of a runner."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Self

from daskboost.model.report import Report
from daskboost.runners.context import FitContext
from daskboost.shards.journal import RoundStart
from daskboost.shards.shard import Shard
from daskboost.shards.step import Step

FAN_IN = 4  # The most results that arrive at one place for one merge.

OnProgress = Callable[[int], Any]  # Called with the number of rows binned since the last call.


class PeerLimits(NamedTuple):
    """What every worker can count on in a step whose scope is "peers", where all must plan alike."""

    n_threads: int
    pool_bytes: int


class Runner(ABC):
    """Carries a step to every shard and merges the results. Leaving its `with` block frees the shards."""

    name: str
    is_local: bool  # Whether the shards are in the driver's process.
    request_bytes: int  # The largest histogram result that one step may ask for.
    n_processes = 1  # How many hold shards.
    is_paged = False  # Whether any worker pages the shards that trees are grown on.
    peer_limits: PeerLimits | None = None  # None if the workers cannot talk to each other during a step.
    placement = 0  # It rises whenever shards have moved, and the attributes above may have changed.

    def __init__(self, context: FitContext) -> None:
        self.context = context
        self.report = Report(self.name)  # It is complete once the runner is closed.

    @abstractmethod
    def load(self, on_progress: OnProgress) -> None:
        """Bin the data into shards."""

    @abstractmethod
    def run(self, step: Step) -> Any:
        """Return the step's result over all shards of its data set. It may be overwritten by the next step."""

    @abstractmethod
    def close(self) -> None:
        """Free everything that the fit holds, wherever it is."""

    def begin_round(self) -> None:  # noqa: B027
        """Take the chance to move shards, which costs least between rounds."""

    def in_memory_shards(self, start: RoundStart) -> list[Shard]:
        """Return the shards that a round learns from, if all are in the driver's memory, and else none."""
        return []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


Job = Callable[[Runner], Iterator[Any]]  # What a driver does with its own runner. It yields what the caller is sent.


class RemoteRunner(Runner):
    """The caller's end of a fit whose driver is on a worker. It passes steps on to the driver's own runner."""

    is_local = False

    @abstractmethod
    def start(self, make_job: Callable[[], Job], runs_ahead: bool) -> Any:
        """Have a driver do ``make_job()``, and return the first thing that this yields, by which it says it is ready.

        If that driver is lost, another is given a new job. Unless it `runs_ahead`, a job goes on only during `receive`.
        """

    @abstractmethod
    def receive(self) -> Any:
        """Return the next thing that the job has yielded, or raise what it raised instead."""

    @abstractmethod
    def show_round(self, number: int) -> None:
        """Show on the cluster's dashboard that the fit has reached this round."""

    @abstractmethod
    def can_send(self, value: Any) -> bool:
        """Return whether a user's function, or something that holds one, can be rebuilt on the workers."""
