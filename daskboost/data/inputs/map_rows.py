"""Applying a function to the rows of X and the same rows of other arguments, however each is held and chunked.

Rows are matched by position, and every path here refuses indexes that show different orders.
"""

import functools
import itertools
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
from dask.highlevelgraph import HighLevelGraph
from dask.optimization import cull
from dask.task_spec import DataNode, List, Task, TaskRef

from daskboost.data.containers import as_container, check_matrix, is_frame, slice_rows
from daskboost.data.inputs.chunks import Chunks, Graph, is_dask_frame, is_lazy, new_name, open_chunks, overlaps
from daskboost.data.inputs.execution import Executor, active_client, add_tasks, reduce_in_tree
from daskboost.data.inputs.order import IndexSketch, check_order, check_sketches, has_index, sketch_indexes
from daskboost.data.inputs.targets import as_column, join_columns
from daskboost.data.inputs.throttling import Throttle, throttle_for
from daskboost.options import Options

Arguments = Mapping[str, Any]  # by name, each with an entry per row. The first is the one whose chunks are followed.
Look = Callable[[Any, str], Any]
Combine = Callable[[Any, Any], Any]


def as_rows(value: Any, argument: str) -> Any:
    """Return an argument, or a chunk of one, in a container that the data layer knows."""
    return as_container(value) if argument == "X" else as_column(value, argument)


def fetch_beside(executor: Executor, arguments: Arguments) -> dict[str, Any]:
    """Return the arguments with the lazy ones brought into memory. Those are computed together."""
    lazy = {name: value for name, value in arguments.items() if is_lazy(value)}
    if not lazy:
        return dict(arguments)
    graph, chunks = open_chunks(lazy)
    tasks = [Task(None, join_columns, List(*map(c.chunk, range(len(c.keys)))), name) for name, c in chunks.items()]
    return {**arguments, **dict(zip(chunks, executor.compute_all(graph, "fetch", tasks), strict=True))}


def rows_beside(X: Any, others: Arguments) -> dict[str, Any]:
    """Return `others` in memory, once they are seen to be in the order of an `X` that is in memory."""
    if any(map(is_lazy, others.values())):
        others = fetch_beside(_default_executor(), others)
    check_order({"X": X, **others})
    return dict(others)


def _default_executor() -> Executor:
    return Executor.of(Options(), active_client())


def inspect_chunks(
    executor: Executor,
    graph: Graph,
    chunks: dict[str, Chunks],
    in_memory: Arguments,
    throttle: Throttle,
    look: Look | None = None,
) -> dict[str, list[Any]]:
    """Fill in the lengths of `chunks` in one pass, and compare their indexes with each other and those `in_memory`.

    Return ``look(chunk, name)`` for each chunk of each argument.
    """
    indexed = [name for name, lazy in chunks.items() if has_index(lazy.meta)]
    if not indexed:
        check_order(in_memory)
    held = {name: rows for name, rows in in_memory.items() if indexed and has_index(rows)}
    groups = [[name] for name in chunks]
    if not held and len({len(chunks[name].keys) for name in indexed}) == 1:  # Equal indexes then need no hashing.
        groups = [indexed, *([name] for name in chunks if name not in indexed)]
    compares = len(indexed) + len(held) > 1
    tasks = [
        Task(None, _inspect_chunk, _by_name({name: chunks[name].chunk(i) for name in group}), look, compares)
        for group in groups
        for i in range(len(chunks[group[0]].keys))
    ]
    results = executor.compute_all(graph, "count", throttle.apply(graph, tasks)) if tasks else []
    for name, lazy in chunks.items():
        lazy.lengths = [lengths[name] for lengths, _, _ in results if name in lengths]
    sketches = [sketch for _, sketch, _ in results]
    check_sketches(sketches + [sketch_indexes({name: rows}) for name, rows in held.items()])
    return {name: [found[name] for _, _, found in results if name in found] for name in chunks}


def _by_name(arguments: Arguments) -> Task:
    return Task(None, dict, **arguments)


def _inspect_chunk(
    chunks: Arguments, look: Look | None, compares: bool
) -> tuple[dict[str, int], dict[str, IndexSketch], dict[str, Any]]:
    found = {name: look(chunk, name) for name, chunk in chunks.items()} if look else {}
    return _lengths_of(chunks), sketch_indexes(chunks) if compares else {}, found


class _SideBySide:
    """Arguments in one graph, with the others cut at the same rows as the first, which is lazy."""

    def __init__(self, arguments: Arguments, shared: Any) -> None:
        given = {name: value for name, value in arguments.items() if value is not None}
        self.graph, self._chunks = open_chunks({name: value for name, value in given.items() if is_lazy(value)})
        self._first, *self._others = given
        self._held = {name: as_column(value, name) for name, value in given.items() if name not in self._chunks}
        self.rows = self._chunks[self._first]
        self.is_counted = False
        key = new_name("shared")
        self.graph[key], self.shared = DataNode(key, shared), TaskRef(key)

    def _is_cut_alike(self, name: str) -> bool:
        """Unknown sizes are taken to be equal if the numbers of chunks are; each task then checks its own."""
        other = self._chunks.get(name)
        return other is not None and len(self.rows.keys) == len(other.keys) and self.rows.lengths == other.lengths

    @property
    def is_cut_alike(self) -> bool:
        return all(map(self._is_cut_alike, self._others))

    @property
    def has_unrelated_indexes(self) -> bool:
        """Whether frames have different sources, so that comparing their indexes chunk by chunk is not enough."""
        firsts = [lazy.keys[0] for lazy in self._chunks.values() if has_index(lazy.meta)]
        return len(firsts) > 1 and not set.intersection(*(set(cull(self.graph, keys)[0]) for keys in firsts))

    def count(self, executor: Executor) -> None:
        """Find the unknown chunk sizes, and compare the arguments' lengths and indexes."""
        unknown = {name: lazy for name, lazy in self._chunks.items() if lazy.lengths is None}
        inspect_chunks(executor, self.graph, unknown, self._held, throttle_for(executor, self.graph, self.rows))
        lengths = {name: int(lazy.edges()[-1]) for name, lazy in self._chunks.items()}
        check_lengths(lengths | {name: len(column) for name, column in self._held.items()})
        self.is_counted = True

    def chunks(self) -> list[Task]:
        """Return, for each chunk of the first argument, a task that gives those rows of all arguments by name."""
        cut = {self._first: list(map(self.rows.chunk, range(len(self.rows.keys))))}
        cut |= {name: self._cut(name) for name in self._others}
        return [_by_name(dict(zip(cut, each, strict=True))) for each in zip(*cut.values(), strict=True)]

    def _cut(self, name: str) -> list[Any]:
        if self._is_cut_alike(name):
            return [Task(None, as_column, self._chunks[name].chunk(i), name) for i in range(len(self.rows.keys))]
        ranges = list(itertools.pairwise(self.rows.edges().tolist()))
        if name in self._held:
            return [slice_rows(self._held[name], start, stop) for start, stop in ranges]
        other, edges = self._chunks[name], self._chunks[name].edges()
        pieces = [
            [Task(None, _slice_column, other.chunk(i), name, *cut) for i, *cut in overlaps(edges, *ends)]
            for ends in ranges
        ]
        return [Task(None, join_columns, List(*each), name) for each in pieces]


def _slice_column(chunk: Any, argument: str, start: int, stop: int) -> Any:
    return slice_rows(as_column(chunk, argument), start, stop)


def check_lengths(lengths: Mapping[str, int], where: str = "") -> None:
    """Refuse arguments that have another number of rows than the first."""
    (first, n_rows), *others = lengths.items()
    for name, length in others:
        if length != n_rows:
            raise ValueError(
                f"{first} and {name} have inconsistent numbers of samples{where}: {first} has {n_rows} rows, but the "
                f"length of {name} is {length}."
            )


def _lengths_of(chunks: Arguments) -> dict[str, int]:
    return {name: chunk.shape[0] for name, chunk in chunks.items()}


def map_rows(
    X: Any, function: Callable[..., Any], shared: Any, others: Arguments, *, shape: tuple[int, ...], dtype: Any
) -> Any:
    """Return a Dask array of ``function(shared, X=chunk, **other_chunks)`` over the row chunks of a lazy `X`.

    `shared` is in the graph once. `others` have one entry per row, and arrive as `as_column` gives them, cut at the
    same rows as `X`; those that are None are left out. `shape` is that of one row of the result. Chunks with no rows
    never reach `function`. Nothing is computed, unless that is needed to align `others` or to compare their indexes.
    """
    import dask.array as da

    from daskboost.data.inputs.partitioned import PartitionedArray

    arguments = _SideBySide({"X": X, **others}, shared)
    graph, rows, name = arguments.graph, arguments.rows, new_name("map")
    if not is_frame(rows.meta):
        check_matrix(rows.shape, rows.meta.dtype)
    if not arguments.is_cut_alike or arguments.has_unrelated_indexes:
        arguments.count(_default_executor())
    for i, chunks in enumerate(arguments.chunks()):
        key = (name, i, *(0 for _ in shape))
        graph[key] = Task(key, _map_chunk, function, arguments.shared, chunks, arguments.is_counted, shape, dtype)
    sizes = (tuple(rows.lengths or [math.nan] * len(rows.keys)), *((size,) for size in shape))
    kind = PartitionedArray if is_dask_frame(X) else da.Array
    return kind(HighLevelGraph({name: graph}, {name: set()}), name, sizes, meta=np.empty((0,) * len(sizes), dtype))


def _map_chunk(
    function: Callable[..., Any], shared: Any, chunks: Arguments, is_counted: bool, shape: tuple[int, ...], dtype: Any
) -> Any:
    check_lengths(_lengths_of(chunks), " in one chunk (cut both at the same rows)")
    if not is_counted:
        check_order(chunks)
    return function(shared, **chunks) if chunks["X"].shape[0] else np.empty((0, *shape), dtype)


def summarise_rows(
    executor: Executor, function: Callable[..., Any], shared: Any, arguments: Arguments, combine: Combine | None = None
) -> list[Any]:
    """List ``function(shared, **chunks)`` for each chunk of the first argument that has rows. See `map_rows`.

    Lazy arguments are computed together, so a shuffle that they share gives them one order. If the first argument is
    in memory, it is a single chunk. With `combine`, the results are joined into one where the chunks are.
    """
    (first, rows), *_ = arguments.items()
    if not is_lazy(rows):
        given = fetch_beside(executor, {name: value for name, value in arguments.items() if value is not None})
        lengths = {name: as_rows(value, name).shape[0] for name, value in given.items()}
        check_lengths(lengths)
        check_order(given)
        return [function(shared, **_as_columns(given))] if lengths[first] else []

    lazy = _SideBySide(arguments, shared)
    if not lazy.is_cut_alike:
        lazy.count(executor)
    while True:
        tasks = [Task(None, _summarise_chunk, function, lazy.shared, each, lazy.is_counted) for each in lazy.chunks()]
        graph = dict(lazy.graph)
        key = reduce_in_tree(graph, add_tasks(graph, "summarise", tasks), _join_summaries, combine)
        if (summaries := executor.compute(graph, key)) is not None:
            check_sketches(summaries.sketches)
            return summaries.results
        lazy.count(executor)


class _Summaries(NamedTuple):
    sketches: list[dict[str, IndexSketch]]
    results: list[Any]


def _join_summaries(parts: list[Any], combine: Combine | None) -> _Summaries | None:
    if None in parts:
        return None
    results = [result for part in parts for result in part.results]
    joined = [functools.reduce(combine, results)] if combine and results else results
    return _Summaries([sketch for part in parts for sketch in part.sketches], joined)


def _summarise_chunk(
    function: Callable[..., Any], shared: Any, chunks: Arguments, is_counted: bool
) -> _Summaries | None:
    """Return a chunk's index sketches and summary, or None if its arguments prove to be cut at different rows."""
    lengths = _lengths_of(chunks)
    if not is_counted and len(set(lengths.values())) > 1:
        return None
    check_lengths(lengths, " in one chunk")
    sketches = {} if is_counted or len(chunks) < 2 else sketch_indexes(chunks)
    return _Summaries([sketches], [function(shared, **_as_columns(chunks))] if any(lengths.values()) else [])


def _as_columns(arguments: Arguments) -> dict[str, Any]:
    """Apply `as_column` to all but X, which a model expects as the user gave it."""
    return {name: value if name == "X" else as_column(value, name) for name, value in arguments.items()}
