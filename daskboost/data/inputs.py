"""Lazy work on the rows of Dask and zarr inputs, such as prediction."""

import itertools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import DataNode, Task, TaskRef

from daskboost.data.chunks import Chunks, Graph, is_lazy, new_name, open_chunks, overlaps
from daskboost.data.containers import as_array, check_matrix, concatenate, is_frame, slice_rows
from daskboost.data.execution import Executor, active_client
from daskboost.options import Options

__all__ = ["is_lazy", "map_rows"]


def map_rows(
    X: Any, function: Callable[..., Any], shared: Any, *others: Any, shape: tuple[int, ...], dtype: Any
) -> Any:
    """A Dask array of ``function(shared, chunk, *other_chunks)`` over the chunks of whole rows of `X`.

    `shared` is in the graph once. `others` have one entry per row, and arrive as arrays cut at the same rows as `X`;
    None stays None. `shape` is that of one row of the result. Chunks with no rows never reach `function`.
    Nothing is computed, unless chunk sizes are unknown and needed to align `others`.
    """
    import dask.array as da

    given = {f"argument {i}": other for i, other in enumerate(others)}
    graph, chunks = open_chunks({"X": X} | {name: other for name, other in given.items() if is_lazy(other)})
    rows = chunks["X"]
    if not is_frame(rows.meta):
        check_matrix(rows.shape, rows.meta.dtype)
    paired = {name for name, other in chunks.items() if _are_cut_alike(rows, other)}
    if any(other is not None and name not in paired for name, other in given.items()):
        _count_rows(graph, list(chunks.values()))
    aligned = [_align(rows, chunks.get(name, other), name in paired) for name, other in given.items()]

    name, shared_key = new_name("map"), new_name("shared")
    graph[shared_key] = DataNode(shared_key, shared)
    for i in range(len(rows.keys)):
        key = (name, i, *(0 for _ in shape))
        arguments = (rows.chunk(i), *(other[i] for other in aligned))
        graph[key] = Task(key, _apply, function, TaskRef(shared_key), shape, dtype, *arguments)
    sizes = (tuple(rows.lengths or [math.nan] * len(rows.keys)), *((size,) for size in shape))
    return da.Array(HighLevelGraph({name: graph}, {name: set()}), name, sizes, meta=np.empty((0,) * len(sizes), dtype))


def _are_cut_alike(rows: Chunks, other: Chunks) -> bool:
    """Unknown sizes are taken to be equal if the numbers of chunks are; each task then checks its own."""
    return len(rows.keys) == len(other.keys) and rows.lengths == other.lengths


def _count_rows(graph: Graph, collections: list[Chunks]) -> None:
    unknown = [chunks for chunks in collections if chunks.lengths is None]
    if unknown:
        counts = [Task(None, _length, TaskRef(keys[0])) for chunks in unknown for keys in chunks.keys]
        lengths = iter(Executor.of(Options(), active_client()).compute_all(graph, "count", counts))
        for chunks in unknown:
            chunks.lengths = list(itertools.islice(lengths, len(chunks.keys)))


def _length(chunk: Any) -> int:
    return chunk.shape[0]


def _align(rows: Chunks, other: Any, is_paired: bool) -> list[Any]:
    """A task argument for each chunk of `rows`, that gives the same rows of `other`."""
    if other is None:
        return [None] * len(rows.keys)
    if is_paired:
        return [other.chunk(i) for i in range(len(rows.keys))]
    ranges = list(itertools.pairwise(rows.edges().tolist()))
    if not isinstance(other, Chunks):
        array = np.atleast_1d(as_array(other, "An argument beside X"))
        _check_length(ranges[-1][1], len(array))
        return [array[start:stop] for start, stop in ranges]
    edges = other.edges()
    _check_length(ranges[-1][1], edges[-1])
    return [
        Task(None, _join, *(Task(None, slice_rows, other.chunk(i), *cut) for i, *cut in overlaps(edges, start, stop)))
        for start, stop in ranges
    ]


def _join(*chunks: Any) -> Any:
    return concatenate([as_array(chunk, "An argument beside X") for chunk in chunks]) if chunks else np.empty(0)


def _check_length(n_rows: int, length: int, where: str = "") -> None:
    if n_rows != length:
        raise ValueError(
            f"X has {n_rows} rows{where}, but an argument that needs one value per row (such as base_margin or y) "
            f"has {length}."
        )


def _apply(function: Callable[..., Any], shared: Any, shape: tuple[int, ...], dtype: Any, X: Any, *others: Any) -> Any:
    arrays = [None if other is None else _join(other) for other in others]
    for array in arrays:
        if array is not None:
            _check_length(X.shape[0], len(array), " in one chunk")
    return function(shared, X, *arrays) if X.shape[0] else np.empty((0, *shape), dtype)
