"""Binning all rows once and keeping the blocks: on a cluster, in memory and a scratch file, or in a store."""

import functools
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
from dask.delayed import Delayed
from dask.highlevelgraph import HighLevelGraph
from dask.optimization import cull
from dask.task_spec import Task, TaskRef

from daskboost.data.block import Block
from daskboost.data.chunks import Graph
from daskboost.data.execution import Executor, add_tasks
from daskboost.data.supplies import KeptSupply, SpilledBlock
from daskboost.spilling import SpillFile
from daskboost.threads import run_in_threads


class Part(NamedTuple):
    """Consecutive rows that are loaded together."""

    first_row: int
    n_rows: int
    load: Any  # gives a list of blocks: a Delayed if the Dataset is lazy, else a function without arguments


def make_loads(tasks: list[Task], graph: Graph | None) -> list[Any]:
    """Each Delayed gets only the tasks that it needs, so that submitting one does not send the whole graph."""
    if graph is None:
        return [functools.partial(Task.__call__, task) for task in tasks]
    graph = dict(graph)
    loads = []
    for key in add_tasks(graph, "bin", tasks):
        layer = f"{key[0]}-{key[1]}"
        loads.append(Delayed(key, HighLevelGraph({layer: cull(graph, [key])[0]}, {layer: set()}), layer=layer))
    return loads


def _merged_graph(parts: Sequence[Part]) -> Graph:
    return {key: task for part in parts for key, task in part.load.dask.items()}


def for_each_block(parts: Sequence[Part], function: Callable[[Block], Any], executor: Executor) -> list[Any]:
    """The results of `function` on every block, in row order. Blocks are let go as soon as it has seen them."""
    if isinstance(parts[0].load, Delayed):
        tasks = [Task(None, _each, function, TaskRef(part.load.key)) for part in parts]
        # After an error Dask leaves its other tasks running. Closing the pool waits, so none writes after a clean-up.
        with ThreadPoolExecutor(executor.n_threads, "daskboost") as pool:
            results = executor._replace(pool=pool).compute_all(_merged_graph(parts), "keep", tasks)
    else:
        results = run_in_threads(lambda part: _each(function, part.load()), parts, executor.n_threads)
    return [result for of_part in results for result in of_part]


def _each(function: Callable[[Block], Any], blocks: list[Block]) -> list[Any]:
    return [function(block) for block in blocks]


def keep_on_cluster(parts: Sequence[Part], query_starts: np.ndarray | None, executor: Executor) -> KeptSupply:
    """The scheduler remembers how each part was made, and makes it again if its worker is lost."""
    futures = executor.client.get(_merged_graph(parts), [part.load.key for part in parts], sync=False)
    try:
        executor.wait(futures)
    except BaseException:
        executor.client.cancel(futures)
        raise
    edges = np.cumsum([0, *(part.n_rows for part in parts)])
    return KeptSupply([TaskRef(f.key) for f in futures], edges, query_starts, {f.key: f for f in futures})


def keep_here(
    parts: Sequence[Part], query_starts: np.ndarray | None, executor: Executor, ram_bytes: int, cache_dir: Any
) -> KeptSupply:
    """Blocks stay in memory up to `ram_bytes`, and go to a scratch file after that."""
    lock, file = threading.Lock(), None

    def keep(block: Block) -> tuple[int, Any]:
        nonlocal ram_bytes, file
        with lock:
            ram_bytes -= block.nbytes
            if ram_bytes >= 0:
                return block.n_rows, [block]
            file = file or SpillFile(cache_dir)
        return block.n_rows, SpilledBlock(block, file)

    try:
        lengths, holdings = zip(*for_each_block(parts, keep, executor._replace(client=None)), strict=True)
    except BaseException:
        if file:
            file.close()
        raise
    return KeptSupply(holdings, np.cumsum([0, *lengths]), query_starts, None)
