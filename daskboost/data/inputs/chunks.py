"""Dask collections and zarr arrays as row chunks in one plain task graph, from which any range of rows can be taken.

Shuffles and joins decide the order of a collection's rows, so collections that do not share theirs are refused.
"""

import itertools
import math
import uuid
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from dask.core import flatten
from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import List, Task, TaskRef

from daskboost.data.containers import check_matrix, concatenate, is_instance
from daskboost.data.ragged import starts_of
from daskboost.runtime.dask_internals import lower_frames

Graph = dict[Any, Any]

# zarr is read in bands of whole rows. Stored chunks are joined up to the first size, and split only past the second.
_BAND_BYTES = 2**24, 2**27
KEEP_TOGETHER = (
    "persist or write out the whole table first (`frame = frame.persist()`), and only then select X, y and the other "
    "arguments from it. Persisted one by one, each may get its own order of rows."
)

# The beginnings of Dask's names for their tasks. Its disk shuffle orders rows as its tasks happen to finish. The others
# repeat their order for the same partitions, but Dask chooses those anew for each selection of columns.
_RANDOM = "diskshuffle-"
_REPEATABLE = (
    *("shuffle-transfer-", "hash-join-transfer-"),  # peer to peer
    *("group-simpleshuffle-", "group-taskshuffle-", "group-stage-", "inter-broadcastjoin-"),
)


def is_dask_frame(value: Any) -> bool:
    return is_instance(value, "dask.dataframe", "DataFrame", "Series", "Index")


def is_lazy(X: Any) -> bool:
    """Return whether `X` is a Dask collection, a zarr array, or chunks that were made of such."""
    if type(X) is np.ndarray:
        return False
    is_array = is_instance(X, "dask.array", "Array") or is_instance(X, "zarr", "Array")
    return is_array or is_dask_frame(X) or isinstance(X, Opened)


def new_name(purpose: str) -> str:
    """Return a unique name for tasks, which spares Dask hashing their arguments. The scheduler groups by its words."""
    return f"daskboost-{purpose}-{uuid.uuid4().hex}"


@dataclass
class Chunks:
    """The row chunks of one collection."""

    keys: list[list[Any]]  # for each chunk of rows, its chunks of columns
    lengths: list[int] | None  # None until they have been counted
    meta: Any  # an empty chunk
    shape: tuple[Any, ...]  # NaN where unknown

    def chunk(self, index: int) -> Any:
        """Return a task argument that stands for one chunk of whole rows."""
        references = [TaskRef(key) for key in self.keys[index]]
        return references[0] if len(references) == 1 else Task(None, concatenate, List(*references), 1)

    @property
    def flat(self) -> list[Any]:
        return [key for row in self.keys for key in row]

    @property
    def n_bytes(self) -> float:
        """The size of all chunks of a dense array, and otherwise NaN."""
        return math.prod(self.shape) * self.meta.itemsize if isinstance(self.meta, np.ndarray) else math.nan

    def edges(self) -> np.ndarray:
        assert self.lengths is not None
        return starts_of(self.lengths)


@dataclass
class Opened:
    """A lazy argument that is in a graph already, and stands in for a Dask collection."""

    graph: Graph
    chunks: Chunks
    names: tuple[str, ...] | None = None  # Of the columns of an array.
    pieces: list[Any] | None = None  # Keys that are best computed first and kept, since many chunks need each.


def overlaps(edges: np.ndarray, start: int, stop: int) -> Iterator[tuple[int, int, int]]:
    """Yield the index of each chunk that has rows of a range, with the start and stop of those rows within it."""
    first, last = int(edges.searchsorted(start, "right")) - 1, int(edges.searchsorted(stop))
    for index, (low, high) in enumerate(itertools.pairwise(edges[first : last + 1].tolist()), first):
        if low < high:
            yield index, max(start, low) - low, min(stop, high) - low


def open_chunks(collections: Mapping[str, Any], compares: bool = True) -> tuple[Graph, dict[str, Chunks]]:
    """Return one graph for several collections, and the chunks of each. What they share is computed once.

    If it `compares` them, collections that are shuffled apart are refused.
    """
    opened = {name: value for name, value in collections.items() if isinstance(value, Opened)}
    frames = {name: value for name, value in collections.items() if is_dask_frame(value)}
    arrays = {name: _as_dask_array(value, name) for name, value in collections.items() if name not in frames | opened}
    graph = {key: node for value in opened.values() for key, node in value.graph.items()}
    chunks = {name: replace(value.chunks) for name, value in opened.items()}
    shuffles = {name: find_shuffles(array.__dask_graph__()) for name, array in arrays.items() if len(collections) > 1}
    if arrays:
        import dask.array as da

        merged = HighLevelGraph.merge(*(array.__dask_graph__() for array in arrays.values()))
        if frames and any(shuffles.values()):  # Fusing renames a shuffle's tasks, which frames then cannot share.
            graph.update(merged)
        else:
            graph.update(da.optimize(merged, [array.__dask_keys__() for array in arrays.values()]))
    for name, array in arrays.items():
        lengths = None if math.isnan(array.shape[0]) else list(map(int, array.chunks[0]))
        chunks[name] = Chunks(
            [list(flatten([row])) for row in array.__dask_keys__()], lengths, array._meta, array.shape
        )
    if frames:
        frames_graph, frames_keys = _lower_together(list(frames.values()))
        graph.update(frames_graph)
        shuffles[next(iter(frames))] = find_shuffles(frames_graph)
        for (name, frame), keys in zip(frames.items(), frames_keys, strict=True):
            chunks[name] = Chunks([[key] for key in keys], None, frame._meta, (math.nan, *frame._meta.shape[1:]))
    if compares:
        check_shuffled_alike(shuffles)
    return graph, {name: chunks[name] for name in collections}


def _lower_together(frames: list[Any]) -> tuple[Graph, list[list[Any]]]:
    """Return the graph of some Dask DataFrames and the keys of each, keeping their shared shuffles shared."""
    # Full optimisation would join the partitions of narrow selections, and so set y's apart from X's.
    graph, keys = lower_frames(frames, simplify=True)
    if len(frames) > 1 and (n_shuffles := len(find_shuffles(graph))) > 1:
        plain_graph, plain_keys = lower_frames(frames, simplify=False)
        if len(find_shuffles(plain_graph)) < n_shuffles:
            return plain_graph, plain_keys
    return graph, keys


def _as_dask_array(value: Any, argument: str) -> Any:
    import dask.array as da

    if argument == "X":
        check_matrix(value.shape, value.dtype)
    if value.ndim not in (1, 2):
        raise ValueError(f"{argument} must have one row per sample and at most two axes, but has shape {value.shape}.")
    if isinstance(value, da.Array):
        return value
    row_bytes = max(math.prod(value.shape[1:]) * value.dtype.itemsize, 1)
    least, most = (max(size // row_bytes, 1) for size in _BAND_BYTES)
    stored = value.chunks[0]
    rows = stored * max(least // stored, 1) if stored <= most else math.ceil(stored / math.ceil(stored / most))
    return da.from_zarr(value, chunks=(rows, *value.shape[1:]), name=new_name("read"))


def find_shuffles(graph: Iterable[Any]) -> Counter[str]:
    """Return the name of each shuffle and join in a graph, with its number of tasks."""
    names = Counter(key[0] for key in graph if isinstance(key, tuple) and isinstance(key[0], str))
    return Counter({name: count for name, count in names.items() if name.startswith((_RANDOM, *_REPEATABLE))})


def check_shuffled_alike(shuffles: Mapping[str, Counter[str]]) -> None:
    """Refuse collections that each come from a shuffle of their own. An array has no index that would show it."""
    for first, second in itertools.combinations([name for name in shuffles if shuffles[name]], 2):
        if _order_of(shuffles[first]) != _order_of(shuffles[second]):
            raise ValueError(
                f"{first} and {second} come from separate runs of a shuffle or a join, so their rows may be in "
                f"different orders. Each array that is taken from a Dask DataFrame runs its own. To avoid it, "
                f"{KEEP_TOGETHER}"
            )


def _order_of(shuffles: Counter[str]) -> tuple[set[str], list[int]]:
    """Return what has to be equal for two graphs to give their rows in one order."""
    return {name for name in shuffles if name.startswith(_RANDOM)}, sorted(shuffles.values())
