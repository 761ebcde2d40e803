"""How a fit fails when its rows cannot be kept or brought back."""

from typing import Any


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
