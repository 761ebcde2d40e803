"""The sketch: the one pass over the rows that comes before binning, and finds the levels, cuts and checksums.

Each piece of rows gives a `PartialSketch`, these are merged in row order, and the result is finished as a `Sketch`. All
are bounded in size, and the result is the same however the rows are divided.
"""

import functools
import itertools
import math
import zlib
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import numpy as np
from dask.task_spec import DataNode, Task, TaskRef

from daskboost.data.binning.cuts import find_cuts, sample_size, sampled_rows, take_sample
from daskboost.data.binning.distinct import DistinctValues
from daskboost.data.binning.hashing import hash_rows
from daskboost.data.columns.levels import LevelCounts
from daskboost.data.columns.schema import Schema
from daskboost.data.columns.tables import Table
from daskboost.data.containers import count_stored_values, is_sparse
from daskboost.data.inputs.chunks import KEEP_TOGETHER, new_name
from daskboost.data.inputs.execution import FAN_IN, Executor, add_tasks, reduce_in_tree
from daskboost.data.inputs.source import RawRows, Source
from daskboost.data.inputs.targets import Summary, counted_rows
from daskboost.data.ragged import Ragged
from daskboost.data.ranges import even_edges, snap
from daskboost.runtime.threads import run_in_threads

_TASK_ENTRIES = 2**22  # Smaller chunks are sketched together.
_THREAD_ENTRIES = 2**18  # Less is not worth another thread.
_CHECKSUMS_PER_TASK = 32


class SketchSpec(NamedTuple):
    """What a sketch is to find out."""

    schema: Schema  # with the levels that are known beforehand
    n_rows: int
    n_bins: int  # 0: no cuts
    max_categories: int  # 0: no new levels
    hashes: bool

    @property
    def n_sampled(self) -> int:
        return sample_size(self.n_rows, self.schema.n_columns, self.n_bins)


class Checksums(NamedTuple):
    """The hashes of the rows, summed over short ranges, so that whoever reads some rows again can check them."""

    edges: np.ndarray
    sums: np.ndarray  # uint64 (len(edges) - 1,)

    def total(self, start: int, stop: int) -> int:
        return int(self.sums[self.edges.searchsorted(start) : self.edges.searchsorted(stop)].sum())

    def fingerprint(self, query_starts: np.ndarray | None) -> int:
        queries = 0 if query_starts is None else zlib.crc32(query_starts.astype("<i8").data)
        return (int(self.sums.sum()) + queries) % 2**63


def check_same_reading(checksum: int, expected: int, first_row: int, n_rows: int) -> None:
    """Refuse rows whose hashes do not add up to what the sketch found."""
    if checksum % 2**64 != expected:
        raise ValueError(
            f"The data changed between two readings, in rows {first_row:,} to {first_row + n_rows - 1:,}. "
            f"If it is in files, leave them alone while training. If it is shuffled, joined or random: {KEEP_TOGETHER}"
        )


class Sketch(NamedTuple):
    """The result of the pass. It has cuts and checksums only if the spec asked for them."""

    schema: Schema
    cuts: Ragged | None
    summary: Summary
    n_entries: int
    is_sparse: bool
    checksums: Checksums | None


class PartialSketch(NamedTuple):
    """The sketch of some consecutive rows, in a form that can be merged with its neighbours'."""

    summary: Summary
    n_entries: int
    is_sparse: bool
    samples: list[Any]
    distinct: DistinctValues | None
    levels: dict[int, LevelCounts]
    sums: list[np.ndarray]

    @classmethod
    def merge(cls, parts: list[Self], spec: SketchSpec) -> Self:
        if len(parts) == 1:
            return parts[0]
        distinct = [part.distinct for part in parts if part.distinct]
        return cls(
            Summary.merge([part.summary for part in parts]),
            sum(part.n_entries for part in parts),
            any(part.is_sparse for part in parts),
            [sample for part in parts for sample in part.samples],
            DistinctValues.merge(distinct, spec.n_bins + 1) if distinct else None,
            {j: LevelCounts.merge([p.levels[j] for p in parts], spec.max_categories) for j in parts[0].levels},
            [sums for part in parts for sums in part.sums],
        )


def sketch_source(
    source: Source, spec: SketchSpec, executor: Executor, on_progress: Callable[[int], None] | None = None
) -> Sketch:
    """Sketch all rows. `on_progress` is given the number of rows in each step."""
    run = _sketch_lazy if source.is_lazy else _sketch_in_memory
    result = run(source, spec, executor, on_progress)
    if result.summary.max_weight == 0:
        raise ValueError("sample_weight is zero in every row. At least one weight must be positive.")
    return result


def _sketch_in_memory(
    source: Source, spec: SketchSpec, executor: Executor, on_progress: Callable[[int], None] | None
) -> Sketch:
    n_entries = source.entries_per_row * source.n_rows
    edges = even_edges(source.n_rows, min(executor.n_threads, int(n_entries // _THREAD_ENTRIES)))

    def sketch_range(ends: tuple[int, int]) -> PartialSketch:
        return _sketch_rows(source.take(*ends), np.array(ends), spec, on_progress)

    parts = run_in_threads(sketch_range, list(itertools.pairwise(edges.tolist())), executor.n_threads)
    return _finish(PartialSketch.merge(parts, spec), edges, spec, executor.n_threads)


def _sketch_lazy(
    source: Source, spec: SketchSpec, executor: Executor, on_progress: Callable[[int], None] | None
) -> Sketch:
    share = source.entries_per_row * source.n_rows / _TASK_ENTRIES
    n_tasks = max(math.ceil(share), min(int(4 * share), FAN_IN))  # Smaller tasks, if there would be only a few.
    edges = snap(snap(even_edges(source.n_rows, n_tasks), source.edges["X"]), source.query_starts)
    ranges = list(itertools.pairwise(edges.tolist()))
    inner = [start + even_edges(stop - start, _CHECKSUMS_PER_TASK) for start, stop in ranges]
    checksum_edges = snap(np.unique(np.concatenate([source.edges["X"], *inner])), source.query_starts)
    if executor.client and executor.kept and executor.kept.has_room_for(source.raw_bytes):
        with executor.monitor() as monitor:
            if not monitor.watch.silent:  # It might be given some.
                executor.kept.hold_on(executor.client, source.graph)
    spec_key = new_name("spec")
    graph = source.graph | {spec_key: DataNode(spec_key, spec)}
    tasks = []
    for start, stop in ranges:
        own = checksum_edges[checksum_edges.searchsorted(start) : checksum_edges.searchsorted(stop, "right")]
        tasks.append(Task(None, _sketch_rows, source.take(start, stop), own, TaskRef(spec_key)))
    keys = add_tasks(graph, "sketch", source.throttle.apply(graph, tasks))
    root = reduce_in_tree(graph, keys, PartialSketch.merge, TaskRef(spec_key))
    n_threads = 1 if executor.client else executor.n_threads
    (key,) = add_tasks(
        graph, "cuts", [Task(None, _finish, TaskRef(root), checksum_edges, TaskRef(spec_key), n_threads)]
    )
    return executor.compute(graph, key, dict(zip(keys, np.diff(edges).tolist(), strict=True)), on_progress)


def _sketch_rows(
    rows: RawRows, checksum_edges: np.ndarray, spec: SketchSpec, on_piece: Callable[[int], None] | None = None
) -> PartialSketch:
    """Sketch some rows a piece at a time, summing their hashes between each two of `checksum_edges`."""
    parts: list[PartialSketch] = []
    sums = np.zeros(len(checksum_edges) - 1, np.uint64)
    unfilled = ~spec.schema.is_categorical
    for piece in rows.pieces():
        table, targets = spec.schema.read(piece.X), piece.targets()
        if spec.hashes:
            hashes = hash_rows(piece.first_row, table, targets, spec.schema.absent)
            running = np.append(np.uint64(0), np.cumsum(hashes))
            sums += np.diff(running[(checksum_edges - piece.first_row).clip(0, piece.n_rows)])
        counted = counted_rows(targets.weights)
        samples, distinct, levels = _sketch_table(table, piece.first_row, counted, unfilled, spec)
        if distinct:
            unfilled = unfilled & (distinct.nonzero.lengths <= spec.n_bins)
        summary, values = Summary.of(targets, rows.query_starts is not None), table.values
        parts.append(
            PartialSketch(summary, count_stored_values(values), is_sparse(values), samples, distinct, levels, [])
        )
        if len(parts) == FAN_IN:
            parts = [PartialSketch.merge(parts, spec)]
        if on_piece:
            on_piece(piece.n_rows)
    return PartialSketch.merge(parts, spec)._replace(sums=[sums])


def _sketch_table(
    table: Table, first_row: int, counted: np.ndarray | None, unfilled: np.ndarray, spec: SketchSpec
) -> tuple[list[Any], DistinctValues | None, dict[int, LevelCounts]]:
    """Return the sample, the distinct values and the levels of one piece.

    `counted` marks the rows of positive weight, and `unfilled` the columns whose distinct values are still wanted.
    """
    values, takes_all = table.values, spec.n_sampled == spec.n_rows
    every = slice(None) if counted is None else np.flatnonzero(counted)
    sampled: Any = every
    if not takes_all:
        sampled = sampled_rows(spec.n_rows, spec.n_sampled, first_row, first_row + values.shape[0])
        sampled = sampled if counted is None else sampled[counted[sampled]]
    levels = {}
    for j, column in table.categories.items() if spec.max_categories else ():
        present = set(column.levels if counted is None else column.tally(every))
        is_bounded = len(present) <= spec.max_categories
        levels[j] = LevelCounts(present if is_bounded else None, Counter(column.tally(sampled)))
    if not spec.n_bins:
        return [], None, levels
    distinct = None
    if not takes_all and unfilled.any() and (counted is None or counted.any()):
        scanned = values if counted is None else values[every]
        distinct = DistinctValues.of(scanned, unfilled, spec.n_bins + 1, spec.schema.absent == 0)
    return [values if isinstance(sampled, slice) else take_sample(values, sampled)], distinct, levels


def _finish(sketch: PartialSketch, checksum_edges: np.ndarray, spec: SketchSpec, n_threads: int) -> Sketch:
    levels = {j: counts.by_frequency() for j, counts in sketch.levels.items()}
    schema = spec.schema.extended(levels, spec.max_categories)
    cuts = find_cuts(sketch.samples, sketch.distinct, schema, spec.n_bins, n_threads) if spec.n_bins else None
    checksums = Checksums(checksum_edges, np.concatenate(sketch.sums)) if spec.hashes else None
    return Sketch(schema, cuts, sketch.summary, sketch.n_entries, sketch.is_sparse, checksums)


def find_fingerprint(source: Source, sketch: Sketch, executor: Executor) -> Callable[[], int]:
    """Return a function that gives the fingerprint. If the sketch did not hash the rows, that function does."""
    if sketch.checksums is not None:
        return functools.partial(int, sketch.checksums.fingerprint(source.query_starts))
    return functools.partial(_hash_source, source, sketch.schema, executor._replace(client=None))


def _hash_source(source: Source, schema: Schema, executor: Executor) -> int:
    sketch = sketch_source(source, SketchSpec(schema, source.n_rows, 0, 0, hashes=True), executor)
    return find_fingerprint(source, sketch, executor)()
