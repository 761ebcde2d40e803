"""Data sets for the exact method: raw values beside blocks that have labels and weights but no codes."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from dask.task_spec import DataNode, Task, TaskRef
from dask.utils import format_bytes

from daskboost.data.binning.binner import Binning
from daskboost.data.binning.hashing import hash_rows
from daskboost.data.binning.sketch import Sketch, SketchSpec, check_same_reading, find_fingerprint, sketch_source
from daskboost.data.block import Block, join_blocks
from daskboost.data.columns.inference import infer_schema
from daskboost.data.columns.schema import Encoded, Schema
from daskboost.data.containers import concatenate, is_sparse
from daskboost.data.continuation import InitialModel, add_margins
from daskboost.data.dataset import Dataset
from daskboost.data.info import DatasetInfo, binning_options
from daskboost.data.inputs.chunks import new_name
from daskboost.data.inputs.execution import Executor
from daskboost.data.inputs.opening import open_source
from daskboost.data.inputs.source import RawRows, Source
from daskboost.data.inputs.targets import Summary
from daskboost.data.providers import CachedBlocks
from daskboost.data.ragged import Ragged
from daskboost.data.views import Ranges, Select
from daskboost.growth.exact.columns import MAX_ROWS, SortedColumns, sort_columns
from daskboost.options import Options
from daskboost.runtime.memory import memory_budget

# Training holds each raw value, its distinct value, and its sorted and its working entry. The rest is for copies.
_TRAINING_ENTRY_BYTES, _EVALUATION_ENTRY_BYTES, _ROW_BYTES = 40, 16, 64


class RawDataset(Dataset):
    """A Dataset whose blocks have no codes, with the raw values beside it. Shards hold its row state as usual."""

    def __init__(
        self, source: Source, sketch: Sketch, initial: InitialModel | None, options: Options, executor: Executor
    ) -> None:
        values, blocks, checksums = zip(
            *_load(source, _Encoder(sketch.schema, sketch.summary, initial), executor), strict=True
        )
        n_rows, queries = source.n_rows, source.query_starts
        if sketch.checksums is not None:
            check_same_reading(sum(checksums), sketch.checksums.total(0, n_rows), 0, n_rows)
        self.values = concatenate(list(values))  # It may be the user's own array, so it is never written to.
        self._n_threads, self._source = executor.n_threads, source
        self._slices: dict[tuple[int, int], Any] = {}
        settings = binning_options(sketch.schema, options.max_bin, options.max_categories)
        no_bins = Binning.of(Schema.of(1), Ragged.empty(1))
        self._info = DatasetInfo(n_rows, 0, False, sketch.schema, no_bins, settings, sketch.summary, queries)
        block = dataclasses.replace(join_blocks(blocks), query_starts=queries)
        self._provider = CachedBlocks([[block]], np.array([0, n_rows]), queries, None)
        self._find_fingerprint = find_fingerprint(source, sketch, executor)

    def views(self, ranges: Ranges, selections: Sequence[Select | None]) -> list[Self]:
        """These hold copies of their rows' values."""
        views = super().views(ranges, selections)
        for view, select in zip(views, selections, strict=True):
            assert select
            view.values, view._slices = self.values[np.concatenate(ranges.each_block(select))], {}
            vars(view).pop("columns", None)
        return views

    def margins_by(self, model: InitialModel) -> Callable[[Block, np.ndarray], np.ndarray]:
        def margins(block: Block, rows: np.ndarray) -> np.ndarray:
            values = Encoded(self.values[block.first_row + rows])
            return add_margins(block.take(rows).base_margin, model.predict(values, output="margin"))

        return margins

    @functools.cached_property
    def columns(self) -> SortedColumns:
        """The sorted columns, which only a training set needs."""
        return sort_columns(self.values, self.schema, self._n_threads)

    def values_of(self, first_row: int, n_rows: int) -> Any:
        """Return some rows of the encoded matrix. They are cached, since slicing a sparse matrix copies it."""
        if (first_row, n_rows) not in self._slices:
            self._slices[first_row, n_rows] = self.values[first_row : first_row + n_rows]
        return self._slices[first_row, n_rows]


def load_raw_dataset(
    X: Any,
    y: Any,
    *,
    options: Options,
    client: Any,
    reference: Dataset | None = None,
    initial: InitialModel | None = None,
    on_total: Callable[[int], None] | None = None,
    on_progress: Callable[[int], None] | None = None,
    **row_arguments: Any,
) -> RawDataset:
    """Load a training set or, with that as `reference`, an evaluation set. See `Dataset.streamed`."""
    executor = Executor.of(options, client)
    source = open_source(executor, options, X, y, **row_arguments)
    if on_total:
        on_total(source.n_rows)
    schema = infer_schema(
        source.example, source.profiles, options, reference, initial, source.names, source.target_names
    )
    bytes_per_entry = _TRAINING_ENTRY_BYTES if reference is None else _EVALUATION_ENTRY_BYTES
    max_bytes, n_rows = memory_budget(options.memory_limit), source.n_rows

    def check_size(n_entries: float) -> None:
        if (n_bytes := int(n_entries * bytes_per_entry + n_rows * _ROW_BYTES)) > max_bytes:
            raise MemoryError(
                f"tree_method='exact' needs {format_bytes(n_bytes)} for {n_rows:,} rows of "
                f"{schema.n_columns:,} columns, but the memory budget is {format_bytes(max_bytes)}. "
                "Use tree_method='hist', which trains on data of any size, or raise memory_limit."
            )

    check_size(0 if source.is_lazy and is_sparse(source.example) else source.entries_per_row * n_rows)
    if n_rows > MAX_ROWS:
        raise ValueError(f"tree_method='exact' takes up to {MAX_ROWS:,} rows, but X has {n_rows:,}. Use 'hist'.")
    spec = SketchSpec(schema, n_rows, 0, options.max_categories if reference is None else 0, source.is_lazy)
    sketch = sketch_source(source, spec, executor, on_progress)
    check_size(sketch.n_entries)
    return RawDataset(source, sketch, initial, options, executor)


class _Encoder(NamedTuple):
    """All that it takes to encode raw rows."""

    schema: Schema
    summary: Summary
    initial: InitialModel | None

    def encode(self, rows: RawRows, hashes: bool) -> tuple[Any, Block, int]:
        """Return the values, a block without codes, and the sum of the rows' hashes if `hashes` asks for it."""
        targets, checksum = rows.targets(), 0
        if hashes:
            checksum = int(hash_rows(rows.first_row, self.schema.read(rows.X), targets, self.schema.absent).sum())
        labels, weights, margin = targets.filled(self.summary)
        if self.initial is not None:
            margin = add_margins(margin, self.initial.predict(rows.X, output="margin"))
        block = Block(rows.first_row, np.empty((rows.n_rows, 0), np.uint8), labels, weights, margin, None)
        return self.schema.encode(rows.X), block, checksum


def _load(source: Source, encoder: _Encoder, executor: Executor) -> list[tuple[Any, Block, int]]:
    if not source.is_lazy:
        return [encoder.encode(source.take(0, source.n_rows), False)]
    shared = new_name("encoder")
    graph = source.graph | {shared: DataNode(shared, encoder)}
    ranges = itertools.pairwise(np.unique(source.edges["X"]).tolist())
    tasks = [Task(None, _Encoder.encode, TaskRef(shared), source.take(*ends), True) for ends in ranges]
    return executor.compute_all(graph, "load", tasks)
