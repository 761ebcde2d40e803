"""Blocks of binned rows, which are what the data layer hands to training."""

import itertools
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from daskboost.data.ragged import starts_of

# In every column code 0 means missing. Numeric values take codes 1, 2, ... in ascending order.
# In a categorical column code 1 is any level that the schema does not list, and level i has code i + 2.
MISSING_CODE, UNLISTED_CODE, FIRST_LEVEL_CODE = 0, 1, 2

MAX_BLOCK_ROWS = 2**17  # Only a single longer query makes a longer block.
_ROW_ARRAYS = "labels", "weights", "base_margin", "query_starts"


class BinLayout(NamedTuple):
    """The places of the columns' codes in a histogram: code c of column j is bin ``offsets[j] + c``."""

    offsets: np.ndarray  # int64 (n_columns + 1,)
    is_categorical: np.ndarray  # bool (n_columns,)
    absent_codes: np.ndarray  # int64 (n_columns,): the code of zero, which an absent sparse entry stands for


class SparseCodes(NamedTuple):
    """Codes in CSR form. No entry holds its column's absent code."""

    starts: np.ndarray  # int64 (n_rows + 1,), from 0
    bins: np.ndarray  # uint32 (n_entries,): offset plus code, ascending within a row


@dataclass(frozen=True)
class Block:
    """Consecutive rows, ending on a query boundary. Arrays are C-contiguous and never written to."""

    first_row: int
    codes: np.ndarray | SparseCodes  # dense: uint8 or uint16 (n_rows, n_columns), the same in all blocks of a dataset
    labels: np.ndarray  # float64 (n_rows,), or (n_targets, n_rows)
    weights: np.ndarray | None  # float64 (n_rows,)
    base_margin: np.ndarray | None  # float64 (n_outputs, n_rows)
    query_starts: np.ndarray | None  # int64 (n_queries + 1,), from 0 to n_rows

    @property
    def n_rows(self) -> int:
        return self.labels.shape[-1]

    @property
    def n_entries(self) -> int:
        return len(self.codes.bins) if isinstance(self.codes, SparseCodes) else self.codes.size

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self.to_arrays().values())

    def __sizeof__(self) -> int:
        return self.nbytes  # Dask's workers account for memory by this.

    @property
    def checksum(self) -> int:
        checksum = self.first_row % 2**32
        for array in self.to_arrays().values():
            checksum = zlib.crc32(array.data, checksum)
        return checksum

    def to_arrays(self) -> dict[str, np.ndarray]:
        codes = self.codes._asdict() if isinstance(self.codes, SparseCodes) else {"codes": self.codes}
        others = {name: getattr(self, name) for name in _ROW_ARRAYS}
        return codes | {name: array for name, array in others.items() if array is not None}

    @classmethod
    def from_arrays(cls, first_row: int, arrays: Mapping[str, Any]) -> Block:
        codes = arrays["codes"] if "codes" in arrays else SparseCodes(arrays["starts"], arrays["bins"])
        others: list[Any] = [arrays.get(name) for name in _ROW_ARRAYS]
        return cls(first_row, codes, *others)

    def slice(self, start: int, stop: int) -> Block:
        """Return the rows from `start` to `stop`, counted within this block. Both must be query boundaries."""
        if start == 0 and stop == self.n_rows:
            return self
        codes: np.ndarray | SparseCodes
        if isinstance(self.codes, SparseCodes):
            starts = self.codes.starts[start : stop + 1]
            codes = SparseCodes(starts - starts[0], self.codes.bins[starts[0] : starts[-1]])
        else:
            codes = self.codes[start:stop]
        return Block(
            self.first_row + start,
            codes,
            np.ascontiguousarray(self.labels[..., start:stop]),
            None if self.weights is None else self.weights[start:stop],
            None if self.base_margin is None else np.ascontiguousarray(self.base_margin[:, start:stop]),
            slice_queries(self.query_starts, start, stop),
        )

    def take(self, rows: np.ndarray) -> Block:
        """Return a copy of these rows, which ascend. Queries that lose all their rows are gone."""
        codes: np.ndarray | SparseCodes
        if isinstance(self.codes, SparseCodes):
            lengths = np.diff(self.codes.starts).take(rows)
            starts = starts_of(lengths)
            entries = np.arange(starts[-1]) + np.repeat(self.codes.starts.take(rows) - starts[:-1], lengths)
            codes = SparseCodes(starts, self.codes.bins.take(entries))
        else:
            codes = self.codes.take(rows, axis=0)
        return Block(
            self.first_row,
            codes,
            self.labels.take(rows, axis=-1),
            None if self.weights is None else self.weights.take(rows),
            None if self.base_margin is None else self.base_margin.take(rows, axis=1),
            None if self.query_starts is None else np.unique(rows.searchsorted(self.query_starts)),
        )


def slice_queries(query_starts: np.ndarray | None, start: int, stop: int) -> np.ndarray | None:
    """Return the query boundaries from `start` to `stop`, counted from `start`."""
    if query_starts is None:
        return None
    return query_starts[query_starts.searchsorted(start) : query_starts.searchsorted(stop, "right")] - start


def join_starts(starts: Sequence[np.ndarray]) -> np.ndarray:
    """Join arrays of boundaries that each run from 0 to their length."""
    shifts = itertools.accumulate((array[-1] for array in starts), initial=0)
    return np.concatenate([starts[0][:1], *(array[1:] + shift for array, shift in zip(starts, shifts, strict=False))])


def join_blocks(blocks: Sequence[Block]) -> Block:
    """Join consecutive blocks into one."""
    if len(blocks) == 1:
        return blocks[0]
    each = [block.to_arrays() for block in blocks]
    joined = {}
    for name in each[0]:
        arrays = [block[name] for block in each]
        axis = 0 if name == "codes" else -1
        joined[name] = join_starts(arrays) if name.endswith("starts") else np.concatenate(arrays, axis)
    return Block.from_arrays(blocks[0].first_row, joined)
