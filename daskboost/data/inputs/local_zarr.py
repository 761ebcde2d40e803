"""Reading a zarr array from a local disk on the thread that wants its rows.

zarr reads and decompresses on a pool of its own. glibc gives each thread an arena, which keeps up to two chunks' worth
of what was freed, so that pool came to hold 300 MB. A Dask worker's nanny has glibc give memory back, and needs none
of this.
"""

import asyncio
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from typing import Any

from dask.task_spec import DataNode

from daskboost.data.containers import is_instance
from daskboost.data.inputs.chunks import Graph


class _CallingThread(ThreadPoolExecutor):
    """An executor that does the work at once. An event loop takes no other base class."""

    def submit(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future:
        future: Future = Future()
        future.set_result(function(*args, **kwargs))
        return future


class _Reader:
    """It stands in for a zarr array in the tasks that slice it."""

    def __init__(self, array: Any) -> None:
        self._array = array

    def __getitem__(self, index: Any) -> Any:
        import zarr

        if not (isinstance(index, tuple) and all(isinstance(part, slice) for part in index)):
            return self._array[index]
        with closing(asyncio.new_event_loop()) as loop:
            loop.set_default_executor(_CallingThread())
            return loop.run_until_complete(zarr.AsyncArray(self._array.metadata, self._array.store_path).getitem(index))


def _is_on_local_disk(value: Any) -> bool:
    """A remote store's connections belong to zarr's own event loop."""
    if not is_instance(value, "zarr", "Array"):
        return False
    wrapped = getattr(getattr(value.store, "fs", None), "sync_fs", None)
    is_local = is_instance(wrapped, "fsspec.implementations.local", "LocalFileSystem")
    return is_local or is_instance(value.store, "zarr.storage", "LocalStore")


def with_local_readers(graph: Graph) -> Graph:
    """Return a graph with the same results, for this process's threads."""
    readers = {}
    for key, node in graph.items():
        value = node.value if isinstance(node, DataNode) else node
        # This is how `from_array` names the array that its tasks slice.
        if isinstance(key, str) and key.startswith("original-") and _is_on_local_disk(value):
            readers[key] = DataNode(key, _Reader(value))
    return graph | readers
