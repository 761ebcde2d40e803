"""Computing lazy arguments once, together, and keeping their chunks for every later pass.

That is done only where reading again would be wrong or wasteful: after a shuffle, whose order may change; for data sets
that are cut from one source by a mask; and for cubes whose chunks do not follow their rows.
"""

import functools
import itertools
import math
import pickle
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np
from dask.sizeof import sizeof
from dask.task_spec import DataNode, Task, TaskRef

from daskboost.data.inputs.chunks import (
    Graph,
    Opened,
    find_shuffles,
    is_dask_frame,
    is_lazy,
    open_chunks,
)
from daskboost.data.inputs.execution import Executor
from daskboost.data.inputs.throttling import throttle_for
from daskboost.options import Options
from daskboost.runtime.dask_internals import lower_frames
from daskboost.runtime.memory import Budget
from daskboost.runtime.spilling import Page, SpillFile

Arguments = dict[str, Any]  # Those of one data set, by name.
_SHARE_IN_RAM = 16  # One part in this many of the budget. The chunks are held until the fit ends.
_SHARE_OF_ROOM = 2  # Chunks that could be computed again take at most one part in this many of a disk or a cluster.


def spooled(sets: Sequence[Arguments], executor: Executor, options: Options) -> list[Arguments]:
    """Return the same arguments, with chunks that are already computed in place of the lazy ones that need it."""
    lazy = [
        {name: value for name, value in each.items() if is_lazy(value)} if is_lazy(each["X"]) else {} for each in sets
    ]
    tasks = [_tasks_of(each) for each in lazy]
    is_shuffled = [bool(find_shuffles(own)) for own in tasks]
    chosen = {i for i, each in enumerate(lazy) if is_shuffled[i] or getattr(each.get("X"), "pieces", None)}
    is_needed = bool(chosen)
    for i, j in itertools.combinations([i for i, own in enumerate(tasks) if own], 2):
        chosen |= {i, j} if tasks[i] & tasks[j] else set()
    if not chosen:
        return list(sets)
    for i in chosen:
        open_chunks(lazy[i])  # It refuses arguments that are shuffled apart.
    named = {f"{name} {i}": value for i in sorted(chosen) for name, value in lazy[i].items()}
    graph, chunks = open_chunks(named, compares=False)
    wanted = {
        key for name, lazy_rows in chunks.items() for key in getattr(named[name], "pieces", None) or lazy_rows.flat
    }
    keys, lead = sorted(wanted, key=lambda key: key[1:]), next(iter(chunks.values()))
    if executor.client:
        kept = _keep_on_cluster(graph, keys, executor, is_needed, throttle_for(executor, graph, lead).spare_bytes)
    else:
        kept = _Spool(options, is_needed).fill(graph, keys, executor)
    graph |= kept
    opened = {name: Opened(graph, own, getattr(named[name], "names", None)) for name, own in chunks.items()}
    return [{name: opened.get(f"{name} {i}", value) for name, value in each.items()} for i, each in enumerate(sets)]


def _tasks_of(arguments: Arguments) -> set[Any]:
    """Return the keys, unoptimised, of arguments whose sizes are unknown. No others are masked or shuffled."""
    frames = list(filter(is_dask_frame, arguments.values()))
    arrays = [value for value in arguments.values() if hasattr(value, "numblocks") and math.isnan(value.shape[0])]
    graphs = [lower_frames(frames, simplify=False)[0]] if frames else []
    return {
        key
        for graph in (*graphs, *(array.__dask_graph__() for array in arrays))
        for key, node in graph.items()
        if not isinstance(node, DataNode | TaskRef | np.ndarray)
    }


def _keep_on_cluster(graph: Graph, keys: list[Any], executor: Executor, is_needed: bool, room: int) -> Graph:
    """Dask holds the chunks, and spills them if it has to. The first few show whether all would fit."""
    first = [key for key in keys if key[1:2] == keys[0][1:2]]
    futures = [] if is_needed else executor.persist(graph, first)
    if futures:
        sizes = [Task(None, sizeof, TaskRef(future.key)) for future in futures]
        n_bytes = sum(executor.compute_all({future.key: future for future in futures}, "size", sizes))
        if n_bytes * len(keys) / len(first) > room / _SHARE_OF_ROOM:
            return {}
    # A future has another key if its task had to avoid a silent worker.
    futures = executor.persist(graph, keys)
    aliases = {key: Task(key, _same, TaskRef(future.key)) for key, future in zip(keys, futures, strict=True)}
    return aliases | {future.key: future for future in futures}


def _same(chunk: Any) -> Any:
    return chunk


class _Spool:
    """Chunks in this process: a few in RAM, and the rest in a scratch file that goes with the last task to read it."""

    def __init__(self, options: Options, is_needed: bool) -> None:
        self._cache_dir, self._is_needed, self._lock = options.cache_dir, is_needed, threading.Lock()
        self._ram_bytes = Budget.of(options.memory_limit).total // _SHARE_IN_RAM
        self._file: SpillFile | None = None
        self._disk_bytes = 0.0

    def fill(self, graph: Graph, keys: list[Any], executor: Executor) -> Graph:
        """Compute the keys, and return tasks that give the chunks which could be kept."""
        tasks = [Task(None, functools.partial(self._keep, key), TaskRef(key)) for key in keys]
        return {key: node for kept in executor.compute_all(graph, "spool", tasks) for key, node in kept.items()}

    def _keep(self, key: Any, chunk: Any) -> Graph:
        n_bytes = sizeof(chunk)
        with self._lock:
            self._ram_bytes -= n_bytes
            if self._ram_bytes >= 0:
                return {key: DataNode(key, chunk.copy())}  # A view would hold all that it was cut from.
            if self._file is None:
                self._file = SpillFile(self._cache_dir)
                self._disk_bytes = math.inf if self._is_needed else self._file.free_bytes / _SHARE_OF_ROOM
            self._disk_bytes -= n_bytes
            if self._disk_bytes < 0:
                return {}
        page = self._file.write({"pickle": np.frombuffer(pickle.dumps(chunk, pickle.HIGHEST_PROTOCOL), np.uint8)})
        return {key: Task(key, functools.partial(_load, self._file, page))}


def _load(file: SpillFile, page: Page) -> Any:
    return pickle.loads(file.map(page)["pickle"].data)  # The file has no name, so only this process has written it.
