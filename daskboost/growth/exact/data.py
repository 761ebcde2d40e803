"""Data sets for the exact method: raw values beside blocks that have labels and weights but no codes."""

from typing import Any

import numpy as np

from daskboost.data.binning.binner import Binning
from daskboost.data.block import Block
from daskboost.data.columns.schema import Schema
from daskboost.data.dataset import Dataset
from daskboost.data.info import DatasetInfo, binning_options
from daskboost.data.load_in_memory import InMemoryRows, load_in_memory
from daskboost.data.providers import CachedBlocks
from daskboost.data.ragged import Ragged
from daskboost.growth.exact.columns import MAX_ROWS, SortedColumns, sort_columns
from daskboost.options import Options
from daskboost.runtime.memory import memory_budget
from daskboost.runtime.threads import resolve_threads


class RawDataset(Dataset):
    """A Dataset whose blocks have no codes, with the raw values beside it. Shards hold its row state as usual."""

    columns: SortedColumns  # of a training set only

    def __init__(self, rows: InMemoryRows, options: Options) -> None:
        settings = binning_options(rows.schema, options.max_bin, options.max_categories)
        no_bins = Binning.of(Schema.of(1), Ragged.empty(1))
        self._info = DatasetInfo(rows.n_rows, 0, False, rows.schema, no_bins, settings, rows.summary, rows.query_starts)
        no_codes = np.empty((rows.n_rows, 0), np.uint8)
        block = Block(0, no_codes, rows.labels, rows.weights, rows.base_margin, rows.query_starts)
        self._provider = CachedBlocks([[block]], np.array([0, rows.n_rows]), rows.query_starts, None)
        self._find_fingerprint = rows.find_fingerprint
        self._values = rows.values
        self._slices: dict[tuple[int, int], Any] = {}

    def values_of(self, first_row: int, n_rows: int) -> Any:
        """Return some rows of the encoded matrix. They are cached, since slicing a sparse matrix copies it."""
        if (first_row, n_rows) not in self._slices:
            self._slices[first_row, n_rows] = self._values[first_row : first_row + n_rows]
        return self._slices[first_row, n_rows]


def load_raw_dataset(X: Any, y: Any, *, options: Options, reference: Dataset | None, **arguments: Any) -> RawDataset:
    """Load a training set and sort it, or with that as `reference`, an evaluation set. See `load_in_memory`."""
    schema, budget = reference.schema if reference else None, memory_budget(options.memory_limit)
    rows = load_in_memory(X, y, options=options, reference=schema, max_bytes=budget, **arguments)
    if rows.n_rows > MAX_ROWS:
        raise ValueError(f"tree_method='exact' takes up to {MAX_ROWS:,} rows, but X has {rows.n_rows:,}. Use 'hist'.")
    data = RawDataset(rows, options)
    if reference is None:
        data.columns = sort_columns(rows.values, rows.schema, resolve_threads(options.n_jobs))
    return data
