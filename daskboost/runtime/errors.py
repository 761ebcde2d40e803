"""How work on a cluster fails when its rows cannot be kept or brought back."""

from typing import Any, Self


class TrainingInterrupted(RuntimeError):
    """Training cannot go on. `model` holds the rounds that were finished, or None if there were none."""

    model: Any = None


class NoWorkers(TrainingInterrupted, TimeoutError):
    """No worker could run tasks for `worker_timeout`, whether during a fit, the reading of data or a score."""


class WorkerLost(Exception):
    """A worker, or what it held, is gone. The runner catches this, rebuilds what is missing and tries again."""

    @classmethod
    def unreachable(cls, address: str, error: OSError) -> Self:
        return cls(f"the worker at {address} could not be reached ({error})")

    @classmethod
    def left(cls, address: str) -> Self:
        return cls(f"the worker at {address} left the cluster or fell silent")

    @classmethod
    def emptied(cls, address: str) -> Self:
        return cls(f"the worker at {address} no longer holds its rows")
