"""Reading no more raw chunks at once than a process has room for.

Dask computes a chunk on every thread, and holds more that wait for their turn, whatever their size. So where memory is
short, each task that uses chunks computes them itself, and first waits until its process has room for them.
"""

import functools
import math
import sys
import threading
import uuid
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import dask.core
import numpy as np
import psutil
from dask.optimization import cull
from dask.sizeof import sizeof
from dask.task_spec import Task, TaskRef

from daskboost.data.containers import is_frame
from daskboost.data.inputs.chunks import Chunks, Graph
from daskboost.data.inputs.execution import Executor
from daskboost.runtime.dask_internals import as_tasks, is_shuffle_barrier
from daskboost.runtime.memory import free_bytes, free_bytes_under

# How many times its size a chunk may take while it is read. Compressed zarr was measured at 3, and Parquet at 6.6.
_ARRAY_COPIES, _FRAME_COPIES = 4, 7
_JOINED_BYTES = 2**25  # Smaller chunks are read together.
_GUESSED_BYTES = 2**27  # Dask's default size for a chunk.
_MOST_READERS = 2  # A chunk that lies across the edge between two tasks is read by both.
_MOST_INPUTS = 8  # A task that needs more shared results, as after a shuffle, would hold them all at once.
_PATIENCE_SECONDS = 60  # With no task ending for so long, the running ones may be waiting for this one.


def throttle_for(executor: Executor, graph: Graph, X: Chunks) -> Throttle:
    """Return a throttle, which does nothing if every thread that will read X has room for its chunks."""
    if all(key not in graph or isinstance(graph[key], TaskRef) for keys in X.keys for key in keys):
        return Throttle()  # The chunks are persisted, so there is no need to ask the scheduler.
    n_bytes, n_copies = _GUESSED_BYTES, _FRAME_COPIES if is_frame(X.meta) else _ARRAY_COPIES
    if X.lengths and isinstance(X.meta, np.ndarray) and not math.isnan(row_size := math.prod(X.shape[1:])):
        n_bytes = max(max(X.lengths) * row_size * X.meta.itemsize, _JOINED_BYTES)
    if executor.client is None:
        rooms = [(free_bytes(), executor.n_threads)]
    else:
        workers = executor.client.scheduler_info(n_workers=-1)["workers"].values()
        limits = [worker["memory_limit"] or psutil.virtual_memory().total for worker in workers]
        rooms = [
            (free_bytes_under(limit, worker["metrics"]["memory"]), worker["nthreads"])
            for limit, worker in zip(limits, workers, strict=True)
        ]
    is_short = min((room / n_threads for room, n_threads in rooms), default=0) < n_copies * n_bytes
    return Throttle(_MOST_READERS * is_short, n_bytes, n_copies, 0 if is_short else sum(room for room, _ in rooms))


class Throttle(NamedTuple):
    """Makes tasks wait for memory."""

    most_readers: int = 0  # A task computes the chunks that no more than this many need. 0: no task need wait.
    expected_bytes: int = 0  # Of one task's chunks, until a process has seen some.
    n_copies: int = 1
    spare_bytes: int = 0  # What the processes that read have free between them, if none is short.

    def apply(self, graph: Graph, tasks: list[Task]) -> list[Task]:
        """Return tasks with the same results. Each has taken in the tasks of `graph` that it alone needs."""
        if not self.most_readers:
            return tasks
        nodes = as_tasks(graph)
        needed = [cull(nodes, [key for key in task.dependencies if key in nodes])[0] for task in tasks]
        n_readers = Counter(key for subgraph in needed for key in subgraph)
        name, throttled = uuid.uuid4().hex, []
        for task, subgraph in zip(tasks, needed, strict=True):
            own = {key: node for key, node in subgraph.items() if n_readers[key] <= self.most_readers}
            inputs = list(set(task.dependencies).union(*(node.dependencies for node in own.values())).difference(own))
            # The scheduler has to see the tasks of a peer-to-peer shuffle.
            if own and len(inputs) <= _MOST_INPUTS and not any(map(is_shuffle_barrier, subgraph)):
                run = functools.partial(_run_with_room, self, name, task, own, inputs)
                task = Task(None, run, *map(TaskRef, inputs))
            throttled.append(task)
        return throttled


def _run_with_room(throttle: Throttle, name: str, task: Task, own: Graph, inputs: list[Any], *values: Any) -> Any:
    """Compute the tasks in `own` and then `task`, given the `values` of the keys in `inputs`."""
    sizes = _sizes_seen(name)

    def run() -> Any:  # Its chunks are freed when it returns.
        given, keys = dict(zip(inputs, values, strict=True)), [key for key in task.dependencies if key in own]
        chunks = dask.core.get(own, keys, dict(given))
        sizes[:] = [max(sum(map(sizeof, chunks)), *sizes, 0)]
        return task(given | dict(zip(keys, chunks, strict=True)))

    with _room_for(lambda: throttle.n_copies * max(sizes, default=throttle.expected_bytes)):
        return run()


@functools.lru_cache(16)
def _sizes_seen(name: str) -> list[int]:
    """Return this process's list for one pass over the rows. It holds the size of the largest task's chunks so far."""
    return []


_reserved: list[int] = []  # The bytes of each task that is running in this process, whichever fit it belongs to.
_task_ended = threading.Condition()


@contextmanager
def _room_for(needed_bytes: Callable[[], int]) -> Iterator[None]:
    """Wait until this process has room for ``needed_bytes()`` more, or no other task is reading."""
    with _task_ended:
        while _reserved and sum(_reserved) + needed_bytes() > free_bytes() and _task_ended.wait(_PATIENCE_SECONDS):
            pass
        _reserved.append(n_bytes := needed_bytes())
    try:
        yield
    finally:
        if arrow := sys.modules.get("pyarrow"):  # Its allocator keeps what was freed.
            arrow.default_memory_pool().release_unused()
        with _task_ended:
            _reserved.remove(n_bytes)
            _task_ended.notify_all()
