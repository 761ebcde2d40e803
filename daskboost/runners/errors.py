"""How a fit fails when its rows cannot be kept or brought back."""

from typing import Any


class TrainingInterrupted(RuntimeError):
    """Training cannot go on. `model` holds the rounds that were finished, or None if there were none."""

    model: Any = None


class WorkerLost(Exception):
    """A worker, or what it held, is gone. The runner catches this, rebuilds what is missing and tries again."""
