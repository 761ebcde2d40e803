"""The user's X, y, weights, margins and queries as one aligned sequence of rows, in memory or in a task graph."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from dask.task_spec import List, Task

from daskboost.data.block import slice_queries
from daskboost.data.chunks import KEEP_TOGETHER, Chunks, Graph, is_lazy, open_chunks, overlaps
from daskboost.data.containers import (
    NUMERIC_KINDS,
    as_container,
    check_matrix,
    column_names,
    concatenate,
    count_entries,
    is_frame,
    is_sparse,
    slice_rows,
    text_columns,
)
from daskboost.data.execution import Executor
from daskboost.data.ranges import even_edges
from daskboost.data.targets import QueryRuns, Targets, as_column, find_query_starts, read_numbers

# Rows are converted a piece at a time, so there is never a whole copy of X. Wide tables get larger pieces, since
# each piece has a cost per column.
_PIECE_ENTRIES, _PIECE_ROWS = 2**21, 2**10
_TINY_ENTRIES = 2**17
_GUESSED_SPARSE_ROW = 256  # Entries, until they have been counted.


@dataclass(frozen=True)
class RawRows:
    """Consecutive rows as the user gave them."""

    first_row: int
    n_rows: int
    segments: dict[str, list[Any]]  # by argument: containers that hold the rows between them
    query_starts: np.ndarray | None  # counted from `first_row`

    def take(self, start: int, stop: int) -> Self:
        segments = {
            name: [slice_rows(held[i], low, high) for i, low, high in overlaps(_edges_of(held), start, stop)]
            for name, held in self.segments.items()
        }
        return type(self)(self.first_row + start, stop - start, segments, slice_queries(self.query_starts, start, stop))

    def pieces(self) -> Iterator[Self]:
        """Stretches of bounded size, whose X is in one container."""
        for start, X in zip(_edges_of(self.segments["X"]).tolist(), self.segments["X"], strict=False):
            n_pieces = min(count_entries(X) // _PIECE_ENTRIES, X.shape[0] // (1 if is_sparse(X) else _PIECE_ROWS)) + 1
            for low, high in itertools.pairwise(even_edges(X.shape[0], n_pieces).tolist()):
                yield self if high - low == self.n_rows else self.take(start + low, start + high)

    @property
    def X(self) -> Any:
        """The features of a piece."""
        (X,) = self.segments["X"]
        return X

    def targets(self) -> Targets:
        read = {name: _read_segments(held, name, self.first_row) for name, held in self.segments.items() if name != "X"}
        margin = read.get("base_margin")
        return Targets(read["y"], read.get("sample_weight"), None if margin is None else np.atleast_2d(margin))


def _read_segments(segments: list[Any], argument: str, first_row: int) -> np.ndarray:
    starts = (first_row + _edges_of(segments)).tolist()
    return concatenate([read_numbers(rows, argument, start) for rows, start in zip(segments, starts, strict=False)], -1)


def _edges_of(segments: list[Any]) -> np.ndarray:
    return np.array([0, *itertools.accumulate(segment.shape[0] for segment in segments)])


@dataclass(frozen=True)
class Source:
    """Any range of rows can be taken from it, however each argument is chunked."""

    n_rows: int
    example: Any  # X or an empty chunk of it, for its columns
    text_columns: set[int]
    query_starts: np.ndarray | None
    held: dict[str, Any]  # the arguments that are in memory
    chunks: dict[str, Chunks]  # those that are in `graph`
    edges: dict[str, np.ndarray]  # where the latter are cut
    graph: Graph

    @classmethod
    def open(cls, executor: Executor, X: Any, y: Any, **optional: Any) -> Self:
        """Check what can be checked without reading X. It is read only if its chunk sizes or types are unknown."""
        if y is None:
            raise ValueError("Training requires y to be passed, but the target y is None.")
        given = {name: value for name, value in {"X": X, "y": y, **optional}.items() if value is not None}
        graph, chunks = open_chunks({name: value for name, value in given.items() if is_lazy(value)})
        held = {name: _as_rows(value, name) for name, value in given.items() if name not in chunks}
        if "X" in chunks and not is_frame(chunks["X"].meta):
            check_matrix(chunks["X"].shape, chunks["X"].meta.dtype)
        example, text, runs = _inspect(executor, graph, chunks, held)
        lengths = {name: rows.shape[0] for name, rows in held.items()}
        lengths |= {name: sum(lazy.lengths or ()) for name, lazy in chunks.items()}
        _check_shape(lengths, example.shape[1])
        column_names(example)
        held.pop("qid", None)
        chunks.pop("qid", None)
        if "X" in held and chunks:  # The rows are here, so their labels and weights had better be.
            held |= _fetch(executor, graph, chunks)
            graph, chunks = {}, {}
        edges = {name: lazy.edges() for name, lazy in chunks.items()}
        return cls(lengths["X"], example, text, find_query_starts(runs) if runs else None, held, chunks, edges, graph)

    @property
    def is_lazy(self) -> bool:
        return bool(self.chunks)

    @property
    def entries_per_row(self) -> float:
        if not self.is_lazy:
            return count_entries(self.example) / self.n_rows
        return min(self.example.shape[1], _GUESSED_SPARSE_ROW if is_sparse(self.example) else math.inf)

    def take(self, start: int, stop: int) -> Any:
        """A task argument that gives these rows as `RawRows`; if the source is in memory, the rows themselves."""
        queries = slice_queries(self.query_starts, start, stop)
        segments: dict[str, Any] = {name: [slice_rows(rows, start, stop)] for name, rows in self.held.items()}
        if not self.is_lazy:
            return RawRows(start, stop - start, segments, queries)
        for name, lazy in self.chunks.items():
            assert lazy.lengths is not None
            cuts = list(overlaps(self.edges[name], start, stop))
            bounds = [(lazy.lengths[i], low, high) for i, low, high in cuts]
            segments[name] = Task(None, _cut_chunks, List(*(lazy.chunk(i) for i, _, _ in cuts)), bounds, name)
        return Task(None, RawRows, start, stop - start, Task(None, dict, **segments), queries)


def _as_rows(value: Any, argument: str) -> Any:
    return as_container(value) if argument == "X" else as_column(value, argument)


def _cut_chunks(chunks: list[Any], bounds: list[tuple[int, int, int]], argument: str) -> list[Any]:
    """The wanted rows of each chunk; tiny arrays are joined, since every later step has a cost per container."""
    segments = []
    for chunk, (n_rows, start, stop) in zip(chunks, bounds, strict=True):
        rows = _as_rows(chunk, argument)
        if rows.shape[0] != n_rows:
            raise ValueError(
                f"A chunk of {argument} has {rows.shape[0]} rows where {n_rows} were expected. Either its chunk sizes "
                f"are declared wrongly, or it gives other rows each time it is computed. In that case, {KEEP_TOGETHER}"
            )
        segments.append(slice_rows(rows, start, stop))
    if len({(type(rows), getattr(rows, "dtype", None), rows.shape[1:]) for rows in segments}) > 1:
        return segments
    is_joinable = not hasattr(segments[0], "iloc") and sum(rows.size for rows in segments) < _TINY_ENTRIES * len(chunks)
    return [concatenate(segments)] if is_joinable else segments


def _inspect(
    executor: Executor, graph: Graph, chunks: dict[str, Chunks], held: dict[str, Any]
) -> tuple[Any, set[int], list[QueryRuns]]:
    """An example of X, its text columns and the runs of qid. Fills in chunk lengths, in one pass if any is needed."""
    unclear = [name for name, lazy in chunks.items() if name == "qid" or not _is_clear(lazy)]
    tasks = [
        Task(None, _look_at, chunks[name].chunk(i), name) for name in unclear for i in range(len(chunks[name].keys))
    ]
    found: dict[str, list[Any]] = {}
    if tasks:
        results = iter(executor.compute_all(graph, "count", tasks))
        for name in unclear:
            lengths, found[name] = map(list, zip(*itertools.islice(results, len(chunks[name].keys)), strict=True))
            chunks[name].lengths = lengths
    runs = [QueryRuns.of(held["qid"])] if "qid" in held else found.get("qid", [])
    if "X" in held:
        return held["X"], text_columns(held["X"]), runs
    example = chunks["X"].meta
    if not is_frame(example):
        n_columns = found["X"][0][0] if "X" in found else chunks["X"].shape[1]
        example = _empty_like(example, n_columns)
    return example, text_columns(example).union(*(text for _, text in found.get("X", []))), runs


def _is_clear(lazy: Chunks) -> bool:
    return not any(map(math.isnan, lazy.shape)) and lazy.meta.dtype.kind in NUMERIC_KINDS


def _empty_like(meta: Any, n_columns: int) -> Any:
    if not is_sparse(meta):
        return np.empty((0, n_columns), meta.dtype)
    import scipy.sparse

    return scipy.sparse.csr_array((0, n_columns), dtype=meta.dtype)


def _look_at(chunk: Any, argument: str) -> tuple[int, Any]:
    rows = _as_rows(chunk, argument)
    if argument == "X":
        return rows.shape[0], (rows.shape[1], text_columns(rows))
    return rows.shape[0], QueryRuns.of(rows) if argument == "qid" else None


def _fetch(executor: Executor, graph: Graph, chunks: dict[str, Chunks]) -> dict[str, np.ndarray]:
    tasks = [Task(None, _join_numbers, name, *map(lazy.chunk, range(len(lazy.keys)))) for name, lazy in chunks.items()]
    return dict(zip(chunks, executor.compute_all(graph, "fetch", tasks), strict=True))


def _join_numbers(argument: str, *chunks: Any) -> np.ndarray:
    return _read_segments([as_column(chunk, argument) for chunk in chunks], argument, 0).T


def _check_shape(lengths: dict[str, int], n_columns: int) -> None:
    shape = (lengths["X"], n_columns)
    if not n_columns:
        raise ValueError(f"X has no columns: 0 feature(s) (shape={shape}) while a minimum of 1 is required.")
    if not lengths["X"]:
        raise ValueError(f"X has no rows: 0 sample(s) (shape={shape}) while a minimum of 1 is required.")
    for name, length in lengths.items():
        if length != lengths["X"]:
            raise ValueError(
                f"X and {name} have inconsistent numbers of samples: X has {lengths['X']} rows, but the length of "
                f"{name} is {length}."
            )
