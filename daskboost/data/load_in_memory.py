"""Loading any input as one encoded matrix in memory, for the exact method."""

import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from dask.task_spec import DataNode, Task, TaskRef
from dask.utils import format_bytes

from daskboost.data.binning.hashing import hash_rows
from daskboost.data.binning.sketch import SketchSpec, check_same_reading, find_fingerprint, sketch_source
from daskboost.data.columns.inference import infer_schema
from daskboost.data.columns.schema import Schema
from daskboost.data.containers import concatenate, is_sparse
from daskboost.data.continuation import InitialModel, add_margins
from daskboost.data.inputs.chunks import new_name
from daskboost.data.inputs.execution import Executor
from daskboost.data.inputs.source import RawRows, Source
from daskboost.data.inputs.targets import Summary, Targets
from daskboost.options import Options

# Training holds each raw value, its distinct value, and its sorted and its working entry. The rest is for copies.
_TRAINING_ENTRY_BYTES, _EVALUATION_ENTRY_BYTES, _ROW_BYTES = 40, 16, 64


@dataclass(frozen=True)
class InMemoryRows:
    schema: Schema
    values: Any  # as `Schema.encode` gives them; possibly the caller's own array, so never written to
    labels: np.ndarray  # this and the next three are as in `Block`
    weights: np.ndarray | None
    base_margin: np.ndarray | None
    query_starts: np.ndarray | None
    summary: Summary
    find_fingerprint: Callable[[], int]

    @property
    def n_rows(self) -> int:
        return len(self.labels)

    @functools.cached_property
    def fingerprint(self) -> int:
        """The hash of the rows, which is the same as a Dataset of them has."""
        return self.find_fingerprint()


def load_in_memory(
    X: Any,
    y: Any,
    *,
    options: Options,
    client: Any,
    max_bytes: int,
    reference: Schema | None = None,
    initial: InitialModel | None = None,
    on_progress: Callable[[int], None] | None = None,
    **row_arguments: Any,
) -> InMemoryRows:
    """Load all rows, unless the exact method would need more than `max_bytes` for them.

    `reference` is the training set's schema, if these are evaluation rows. The rest is as in `Dataset.streamed`.
    """
    executor = Executor.of(options, client)
    source = Source.open(executor, X, y, **row_arguments)
    schema = infer_schema(source.example, source.profiles, options, reference, initial.schema if initial else None)
    bytes_per_entry = _TRAINING_ENTRY_BYTES if reference is None else _EVALUATION_ENTRY_BYTES

    def check_size(n_entries: float) -> None:
        n_bytes = int(n_entries * bytes_per_entry + source.n_rows * _ROW_BYTES)
        if n_bytes > max_bytes:
            raise MemoryError(
                f"tree_method='exact' needs {format_bytes(n_bytes)} for {source.n_rows:,} rows of "
                f"{schema.n_columns:,} columns, but the memory budget is {format_bytes(max_bytes)}. "
                "Use tree_method='hist', which trains on data of any size, or raise memory_limit."
            )

    check_size(0 if source.is_lazy and is_sparse(source.example) else source.entries_per_row * source.n_rows)
    max_categories = options.max_categories if reference is None else 0
    sketch = sketch_source(
        source, SketchSpec(schema, source.n_rows, 0, max_categories, source.is_lazy), executor, on_progress
    )
    check_size(sketch.n_entries)
    encoding = _Encoding(sketch.schema, sketch.summary, initial)
    values, targets, checksums = zip(*_load(source, encoding, executor), strict=True)
    if sketch.checksums is not None:
        check_same_reading(sum(checksums) % 2**64, sketch.checksums.total(0, source.n_rows), 0, source.n_rows)
    matrix = concatenate(list(values))
    joined: list[Any] = [
        None if each[0] is None else concatenate(list(each), -1) for each in zip(*targets, strict=True)
    ]
    labels, weights, margin = joined
    fingerprint = find_fingerprint(source, sketch, executor)
    return InMemoryRows(
        sketch.schema, matrix, labels, weights, margin, source.query_starts, sketch.summary, fingerprint
    )


class _Encoding(NamedTuple):
    """All that it takes to encode raw rows."""

    schema: Schema
    summary: Summary
    initial: InitialModel | None

    def encode(self, rows: RawRows, hashes: bool) -> tuple[Any, Targets, int]:
        """Return the values, the targets, and the sum of the rows' hashes if `hashes` asks for it."""
        targets, checksum = rows.targets(), 0
        if hashes:
            checksum = int(hash_rows(rows.first_row, self.schema.read(rows.X), targets, self.schema.absent).sum())
        targets = targets.filled(self.summary)
        if self.initial is not None:
            margins = add_margins(targets.base_margin, self.initial.predict(rows.X, output="margin"))
            targets = targets._replace(base_margin=margins)
        return self.schema.encode(rows.X), targets, checksum


def _load(source: Source, encoding: _Encoding, executor: Executor) -> list[tuple[Any, Targets, int]]:
    if not source.is_lazy:
        return [encoding.encode(source.take(0, source.n_rows), False)]
    shared = new_name("schema")
    graph = source.graph | {shared: DataNode(shared, encoding)}
    ranges = itertools.pairwise(np.unique(source.edges["X"]).tolist())
    tasks = [Task(None, _Encoding.encode, TaskRef(shared), source.take(*ends), True) for ends in ranges]
    return executor.compute_all(graph, "load", tasks)
