"""A batch of nodes on its way through the engine's stages, and what the engine asks of a histogram format."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple, Self

import numpy as np

from daskboost.histograms.dense import Tile
from daskboost.histograms.fixed_point import FixedPoint
from daskboost.histograms.pool import BatchLimit, PoolLimits, PoolSlots
from daskboost.runtime.work_queue import new_queue
from daskboost.shards.partition import CodeFormat, PartitionScratch, Splits

# The stages, which `growth/stages.py` describes.
PLAN, BUILD, EXPORT, SEARCH, ACCEPT, EXPAND, DONE = range(7)

_PROGRESS = np.dtype(
    [
        ("stage", np.int64),
        ("stop", np.int64),  # The kernel returns instead of starting this stage.
        ("is_published", np.int64),  # Whether the stage's items are in the queue.
        ("n_planned", np.int64),  # How many of the frontier's pairs of siblings have been in a batch.
        ("n_tasks", np.int64),
        ("n_splits", np.int64),  # How many of the round's splits the rows have to follow.
        ("n_runs", np.int64),  # Into how many runs of columns each dense histogram is cut.
    ]
)


class Batch(NamedTuple):
    """What the threads in the kernel have in common."""

    queue: np.ndarray
    progress: np.ndarray  # _PROGRESS (1,)
    tasks: np.ndarray  # TASK, with room to spare.
    n_threads: int

    @classmethod
    def of(cls, tasks: np.ndarray, most_items: int, n_threads: int) -> Self:
        return cls(new_queue(most_items), np.zeros(1, _PROGRESS), tasks, n_threads)


class ShardRows(NamedTuple):
    """The shards that are in this process's memory, with one thread's scratch arrays for them."""

    shards: np.ndarray  # int64: the addresses of their views.
    splits: Splits  # With room to spare.
    code_format: CodeFormat
    tile: Tile
    scratch: PartitionScratch


class RowShare(NamedTuple):
    """The training rows that a process builds histograms of."""

    n_shards: int  # 0 if it searches histograms that were built elsewhere.
    n_rows: int
    total_rows: int  # In all processes.


class HistogramFormat(ABC):
    """Owns one process's buffers for dense or for sparse histograms."""

    buffers: Any  # The record that the kernel takes.

    @abstractmethod
    def items_per_task(self) -> int:
        """Return the most items that a task adds to one stage."""

    @abstractmethod
    def make_pool(self, limits: PoolLimits, scale: FixedPoint) -> PoolSlots:
        """Allocate the cache of histograms, for bins of this scale's width."""

    @abstractmethod
    def begin_round(self, columns: np.ndarray, scale: FixedPoint, most_tasks: int, most_bytes: int) -> BatchLimit:
        """Get ready to search these columns, and return the limit that keeps a batch within `most_bytes`."""

    @abstractmethod
    def make_room(self, batch: Batch, scale: FixedPoint) -> None:
        """Enlarge whichever buffer the kernel has returned for, if it is one of this format's."""
