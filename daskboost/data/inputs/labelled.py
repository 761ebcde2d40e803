"""missing_labels="drop": a source without the rows that have no label, which are left out as they are read."""

import itertools
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from dask.task_spec import Task

from daskboost.data.block import slice_queries
from daskboost.data.inputs.execution import Executor
from daskboost.data.inputs.source import RawRows, Source
from daskboost.data.inputs.targets import is_unlabelled
from daskboost.data.ragged import starts_of


@dataclass(frozen=True, kw_only=True)
class LabelledSource(Source):
    """Its rows are numbered without the others, so it gives what a table without them would."""

    whole: Source
    whole_edges: np.ndarray  # Of ranges of all rows.
    own_edges: np.ndarray  # Of the labelled rows in the same ranges.

    @property
    def entries_per_row(self) -> float:
        return self.whole.entries_per_row

    @property
    def raw_bytes(self) -> float:
        return self.whole.raw_bytes

    def only(self, *names: str) -> Source:
        whole = self.whole.only("y", *names)
        return replace(self, whole=whole, chunks=whole.chunks)

    def take(self, start: int, stop: int) -> Any:
        first, last = self.own_edges.searchsorted(start, "right") - 1, self.own_edges.searchsorted(stop)
        rows = self.whole.take(int(self.whole_edges[first]), int(self.whole_edges[last]))
        wanted = slice(start - self.own_edges[first], stop - self.own_edges[first])
        arguments = rows, wanted, start, slice_queries(self.query_starts, start, stop)
        return Task(None, _take_labelled, *arguments) if self.is_lazy else _take_labelled(*arguments)


def without_unlabelled(source: Source, executor: Executor) -> Source:
    """Return the labelled rows of a source. Counting them reads y alone."""
    edges = source.scan_edges
    queries = [slice_queries(source.query_starts, *ends) for ends in itertools.pairwise(edges.tolist())]
    counts, starts = zip(*source.only("y").scan(executor, _count_labelled, queries), strict=True)
    own_edges = starts_of(counts)
    if own_edges[-1] == source.n_rows:
        return source
    if not own_edges[-1]:
        raise ValueError("Every label in y is missing, so missing_labels='drop' leaves no row.")
    query_starts = None
    if source.query_starts is not None:
        query_starts = np.unique(np.concatenate([own + first for own, first in zip(starts, own_edges, strict=False)]))
    own: dict[str, Any] = {"n_rows": int(own_edges[-1]), "query_starts": query_starts, "edges": {"X": own_edges}}
    return LabelledSource(**vars(source) | own, whole=source, whole_edges=edges, own_edges=own_edges)


def _labelled_in(rows: RawRows) -> np.ndarray:
    return np.flatnonzero(~is_unlabelled(rows.column("y")))


def _count_labelled(rows: RawRows, query_starts: np.ndarray | None) -> tuple[int, np.ndarray | None]:
    """Return the number of labelled rows, and how many of them come before each query that starts here."""
    labelled = _labelled_in(rows)
    return len(labelled), None if query_starts is None else labelled.searchsorted(query_starts)


def _take_labelled(rows: RawRows, wanted: slice, first_row: int, query_starts: np.ndarray | None) -> RawRows:
    return replace(rows.select(_labelled_in(rows)[wanted]), first_row=first_row, query_starts=query_starts)
