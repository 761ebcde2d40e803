"""A batch of nodes on its way through the engine's stages."""

from typing import NamedTuple, Self

import numpy as np

from daskboost.histograms.dense import Tile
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
        ("n_groups", np.int64),  # Into how many items of BUILD the dense shards are divided; 0 for one each.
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

    def with_room(self, n_items: int) -> Self:
        queue = new_queue(n_items)
        return self._replace(queue=queue) if len(queue) > len(self.queue) else self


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
    total_rows: int  # In all processes. Of a sample, it is an estimate.
