"""The user's X, y, weights, margins and queries as one aligned sequence of rows, in memory or in a task graph."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from dask.task_spec import List, Task

from daskboost.data.block import slice_queries
from daskboost.data.columns.inference import Profiles, merge_profiles, profile_columns
from daskboost.data.containers import (
    NUMERIC_KINDS,
    check_matrix,
    concatenate,
    count_stored_values,
    frame_column_names,
    is_frame,
    is_sparse,
    slice_rows,
    take_rows,
)
from daskboost.data.inputs.chunks import KEEP_TOGETHER, Chunks, Graph, Opened, is_lazy, open_chunks, overlaps
from daskboost.data.inputs.execution import Executor
from daskboost.data.inputs.local_zarr import with_local_readers
from daskboost.data.inputs.map_rows import as_rows, check_lengths, fetch_beside, inspect_chunks
from daskboost.data.inputs.target_names import target_names_of
from daskboost.data.inputs.targets import (
    EncodedLabels,
    LabelEncoder,
    QueryRuns,
    Targets,
    find_query_starts,
    join_columns,
    read_targets,
)
from daskboost.data.inputs.throttling import Throttle, throttle_for
from daskboost.data.ragged import starts_of
from daskboost.data.ranges import even_edges

# Rows are converted a piece at a time, so there is never a whole copy of X. Wide tables get larger pieces, since
# each piece has a cost per column.
_PIECE_ENTRIES, _PIECE_ROWS = 2**21, 2**10
_TINY_ENTRIES = 2**17
_SCANNED_ROWS = 2**17  # At a time, of arguments in memory.
_GUESSED_SPARSE_ROW = 256  # Entries, until they have been counted.


@dataclass(frozen=True)
class RawRows:
    """Consecutive rows as the user gave them."""

    first_row: int
    n_rows: int
    segments: dict[str, list[Any]]  # by argument: containers that hold the rows between them
    query_starts: np.ndarray | None  # counted from `first_row`
    encoder: LabelEncoder | None
    allows_gaps: bool

    def take(self, start: int, stop: int) -> Self:
        segments = {
            name: [slice_rows(held[i], low, high) for i, low, high in overlaps(_edges_of(held), start, stop)]
            for name, held in self.segments.items()
        }
        queries = slice_queries(self.query_starts, start, stop)
        return replace(
            self, first_row=self.first_row + start, n_rows=stop - start, segments=segments, query_starts=queries
        )

    def select(self, positions: np.ndarray) -> Self:
        """Return the rows at these positions, which ascend, without their queries."""
        segments = {}
        for name, held in self.segments.items():
            edges = _edges_of(held)
            own = np.split(positions, positions.searchsorted(edges[1:-1]))
            segments[name] = [
                take_rows(rows, at - first) for rows, at, first in zip(held, own, edges, strict=False) if len(at)
            ]
        return replace(self, n_rows=len(positions), segments=segments, query_starts=None)

    def pieces(self) -> Iterator[Self]:
        """Yield consecutive pieces of bounded size, each with its X in one container."""
        for start, X in zip(_edges_of(self.segments["X"]).tolist(), self.segments["X"], strict=False):
            n_pieces = (
                min(count_stored_values(X) // _PIECE_ENTRIES, X.shape[0] // (1 if is_sparse(X) else _PIECE_ROWS)) + 1
            )
            for low, high in itertools.pairwise(even_edges(X.shape[0], n_pieces).tolist()):
                yield self if high - low == self.n_rows else self.take(start + low, start + high)

    @property
    def X(self) -> Any:
        """The features of a piece."""
        (X,) = self.segments["X"]
        return X

    def column(self, argument: str) -> Any:
        return join_columns(self.segments[argument], argument)

    def targets(self) -> Targets:
        columns = {name: self.column(name) for name in self.segments if name != "X"}
        return read_targets(columns, self.first_row, self.encoder, self.allows_gaps)


def _edges_of(segments: list[Any]) -> np.ndarray:
    return starts_of([segment.shape[0] for segment in segments])


@dataclass(frozen=True)
class Source:
    """All the row arguments, from which any range of rows can be taken, however each argument is chunked."""

    n_rows: int
    example: Any  # X or an empty chunk of it, for its columns
    profiles: Profiles
    query_starts: np.ndarray | None
    held: dict[str, Any]  # the arguments that are in memory
    chunks: dict[str, Chunks]  # those that are in `graph`
    edges: dict[str, np.ndarray]  # where the latter are cut
    graph: Graph
    throttle: Throttle  # for tasks that read the chunks
    encoder: LabelEncoder | None
    names: tuple[str, ...] | None  # of the columns, if X came from xarray
    target_names: tuple[str, ...] | None
    allows_gaps: bool = False  # whether a row may lack some of several targets

    @classmethod
    def beside(cls, executor: Executor, n_rows: int, **optional: Any) -> Self:
        """Return arguments that go with the rows of a Dataset, which stands for X. Those in memory are copied."""
        given = {name: value for name, value in optional.items() if value is not None}
        graph, chunks = open_chunks({name: value for name, value in given.items() if is_lazy(value)})
        held = {name: as_rows(value, name).copy() for name, value in given.items() if name not in chunks}
        inspect_chunks(executor, graph, {name: c for name, c in chunks.items() if c.lengths is None}, held, Throttle())
        edges = {name: lazy.edges() for name, lazy in chunks.items()}
        lengths = {name: len(rows) for name, rows in held.items()} | {name: own[-1] for name, own in edges.items()}
        check_lengths({"The Dataset": n_rows} | lengths)
        return cls(
            n_rows, None, {}, None, held, chunks, edges, graph, Throttle(), None, None, target_names_of(given.get("y"))
        )

    @classmethod
    def open(cls, executor: Executor, X: Any, y: Any, **optional: Any) -> Self:
        """Check what can be checked without reading X. It is read only if its chunk sizes or types are unknown."""
        if y is None:
            raise ValueError("Training requires y to be passed, but the target y is None.")
        y, encoder = y if isinstance(y, EncodedLabels) else (y, None)
        given = {name: value for name, value in {"X": X, "y": y, **optional}.items() if value is not None}
        if not is_lazy(X):  # X is in memory, so the other arguments are brought there too.
            given = fetch_beside(executor, given)
        graph, chunks = open_chunks({name: value for name, value in given.items() if is_lazy(value)})
        graph = graph if executor.client else with_local_readers(graph)
        in_memory = {name: value for name, value in given.items() if name not in chunks}
        held = {name: as_rows(value, name) for name, value in in_memory.items()}
        if "X" in chunks and not is_frame(chunks["X"].meta):
            check_matrix(chunks["X"].shape, chunks["X"].meta.dtype)
        throttle = throttle_for(executor, graph, chunks["X"]) if chunks else Throttle()
        if executor.kept:
            executor.kept.want([key for lazy in chunks.values() for key in lazy.flat], throttle.spare_bytes)
            if "X" in chunks and not executor.client and executor.kept.is_pointless_for(chunks["X"].n_bytes):
                # No chunk then waits in memory for its turn.
                throttle = throttle._replace(most_readers=throttle.most_readers or 1)
        example, profiles, runs = _inspect(executor, graph, throttle, chunks, in_memory, held)
        lengths = {name: rows.shape[0] for name, rows in held.items()}
        lengths |= {name: sum(lazy.lengths or ()) for name, lazy in chunks.items()}
        _check_shape(lengths, example.shape[1])
        frame_column_names(example)  # It refuses duplicate names.
        held.pop("qid", None)
        chunks.pop("qid", None)
        edges = {name: lazy.edges() for name, lazy in chunks.items()}
        queries = find_query_starts(runs) if runs else None
        names = X.names if isinstance(X, Opened) else None
        return cls(
            lengths["X"],
            example,
            profiles,
            queries,
            held,
            chunks,
            edges,
            graph,
            throttle,
            encoder,
            names,
            target_names_of(y),
        )

    @property
    def is_lazy(self) -> bool:
        return bool(self.chunks)

    @property
    def entries_per_row(self) -> float:
        if not self.is_lazy:
            return count_stored_values(self.example) / self.n_rows
        return min(self.example.shape[1], _GUESSED_SPARSE_ROW if is_sparse(self.example) else math.inf)

    @property
    def raw_bytes(self) -> float:
        """About what all chunks take. A frame's text, and a sparse matrix's indices, are allowed for."""
        is_plain = isinstance(self.example, np.ndarray) and self.example.dtype.kind in NUMERIC_KINDS
        return self.n_rows * (self.entries_per_row * (self.example.itemsize if is_plain else 16) + 8 * len(self.chunks))

    def only(self, *names: str) -> Source:
        """Return a source that reads only these arguments."""
        held, chunks = ({name: own[name] for name in names if name in own} for own in (self.held, self.chunks))
        return replace(self, held=held, chunks=chunks)

    @property
    def scan_edges(self) -> np.ndarray:
        """The ranges of a scan: the chunks of X, if there are any."""
        edges = self.edges.get("X", next(iter(self.edges.values()), None))
        return even_edges(self.n_rows, self.n_rows // _SCANNED_ROWS) if edges is None else np.unique(edges)

    def scan(self, executor: Executor, function: Callable[..., Any], *each: Sequence[Any]) -> list[Any]:
        """Return ``function(rows, *its own)`` for each range between `scan_edges`, computed where the rows are."""
        ranges = zip(itertools.pairwise(self.scan_edges.tolist()), *each, strict=True)
        if not self.is_lazy:
            return [function(self.take(*ends), *own) for ends, *own in ranges]
        tasks = [Task(None, function, self.take(*ends), *own) for ends, *own in ranges]
        return executor.compute_all(self.graph, "scan", self.throttle.apply(self.graph, tasks))

    def take(self, start: int, stop: int) -> Any:
        """Return these rows as `RawRows`, or a task that gives them if the source is lazy."""
        queries = slice_queries(self.query_starts, start, stop)
        segments: dict[str, Any] = {name: [slice_rows(rows, start, stop)] for name, rows in self.held.items()}
        if not self.is_lazy:
            return RawRows(start, stop - start, segments, queries, self.encoder, self.allows_gaps)
        for name, lazy in self.chunks.items():
            assert lazy.lengths is not None
            cuts = list(overlaps(self.edges[name], start, stop))
            bounds = [(lazy.lengths[i], low, high) for i, low, high in cuts]
            segments[name] = Task(None, _cut_chunks, List(*(lazy.chunk(i) for i, _, _ in cuts)), bounds, name)
        return Task(
            None, RawRows, start, stop - start, Task(None, dict, **segments), queries, self.encoder, self.allows_gaps
        )


def _cut_chunks(chunks: list[Any], bounds: list[tuple[int, int, int]], argument: str) -> list[Any]:
    """Return the wanted rows of each chunk. Tiny arrays are joined, since every later step has a cost per container."""
    segments = []
    for chunk, (n_rows, start, stop) in zip(chunks, bounds, strict=True):
        rows = as_rows(chunk, argument)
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
    executor: Executor,
    graph: Graph,
    throttle: Throttle,
    chunks: dict[str, Chunks],
    in_memory: dict[str, Any],
    held: dict[str, Any],
) -> tuple[Any, Profiles, list[QueryRuns]]:
    """Return an example of X, its profiles and the runs of qid, and fill in the chunk lengths, in one pass at most."""
    unclear = [name for name, lazy in chunks.items() if name == "qid" or not _is_clear(lazy)]
    found = inspect_chunks(executor, graph, {name: chunks[name] for name in unclear}, in_memory, throttle, _look_at)
    runs = [QueryRuns.of(held["qid"])] if "qid" in held else found.get("qid", [])
    if "X" in held:
        return held["X"], profile_columns(held["X"]), runs
    example = chunks["X"].meta
    if not is_frame(example):
        n_columns = found["X"][0][0] if "X" in found else chunks["X"].shape[1]
        example = _empty_like(example, n_columns)
    return example, merge_profiles([profiles for _, profiles in found.get("X", [])]), runs


def _is_clear(lazy: Chunks) -> bool:
    """Return whether a collection's shape and the kinds of its columns are known without reading it."""
    return not any(map(math.isnan, lazy.shape)) and lazy.meta.dtype.kind in NUMERIC_KINDS


def _empty_like(meta: Any, n_columns: int) -> Any:
    if not is_sparse(meta):
        return np.empty((0, n_columns), meta.dtype)
    import scipy.sparse

    return scipy.sparse.csr_array((0, n_columns), dtype=meta.dtype)


def _look_at(chunk: Any, argument: str) -> Any:
    rows = as_rows(chunk, argument)
    if argument == "X":
        return rows.shape[1], profile_columns(rows)
    return QueryRuns.of(rows) if argument == "qid" else None


def _check_shape(lengths: dict[str, int], n_columns: int) -> None:
    shape = (lengths["X"], n_columns)
    if not n_columns:
        raise ValueError(f"X has no columns: 0 feature(s) (shape={shape}) while a minimum of 1 is required.")
    if not lengths["X"]:
        raise ValueError(f"X has no rows: 0 sample(s) (shape={shape}) while a minimum of 1 is required.")
    check_lengths({"X": lengths["X"]} | lengths)
