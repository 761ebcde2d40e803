"""What a fit did: where it ran, what it held and sent, and how long it took."""

from dataclasses import dataclass, field
from typing import NamedTuple

from dask.utils import format_bytes


class Link(NamedTuple):
    """The network between workers, as the driver measured it."""

    latency: float  # The seconds that an empty exchange with one worker takes.
    bytes_per_second: float


class WorkerReport(NamedTuple):
    """One process's part in a fit, as it was at the end. Sizes are in bytes."""

    rows: int  # Of the training set.
    threads: int
    budget: int
    bytes_paged: int  # What lies in its scratch files.
    bytes_sent: int = 0  # Steps, results, shards and finished rounds, but not what Dask moves to read the data.
    bytes_received: int = 0


@dataclass
class Report:
    """What a fit did. It is `Model.report`, and is not saved with the model.

    Attributes
    ----------
    runner : str
        The one that ran, which "auto" has chosen if it was asked to.
    driver : str
        The address of the worker that drove the fit last, or "local".
    workers : dict
        A `WorkerReport` for each worker that was there at the end, by address, or for "local".
    link : Link or None
        The measured latency and bandwidth between workers.
    exchanges : int
        How many steps the driver sent to other workers.
    recoveries : int
        How often the fit went on after losing a worker.
    seconds : dict
        The time of each phase.
    """

    runner: str
    driver: str = "local"
    workers: dict[str, WorkerReport] = field(default_factory=dict)
    link: Link | None = None
    exchanges: int = 0
    recoveries: int = 0
    seconds: dict[str, float] = field(default_factory=dict)

    @property
    def bytes_paged(self) -> int:
        return sum(worker.bytes_paged for worker in self.workers.values())

    @property
    def bytes_sent(self) -> int:
        return sum(worker.bytes_sent for worker in self.workers.values())

    def __str__(self) -> str:
        rows = sorted({worker.rows for worker in self.workers.values()} or {0})
        budget = min((worker.budget for worker in self.workers.values()), default=0)
        shares = f"{rows[0]:,}" if len(rows) == 1 else f"{rows[0]:,} to {rows[-1]:,}"
        phases = ", ".join(f"{phase} {seconds:.2f} s" for phase, seconds in self.seconds.items())
        return (
            f"the {self.runner} runner; processes: {len(self.workers)}; rows in each: {shares}; "
            f"budget: {format_bytes(budget)}; paged: {format_bytes(self.bytes_paged)}; "
            f"sent: {format_bytes(self.bytes_sent)}; recoveries: {self.recoveries}; {phases}"
        )
