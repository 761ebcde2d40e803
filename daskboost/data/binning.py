"""The bins of every column, and the way from encoded values to codes and back."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np

from daskboost.data.block import BinLayout, SparseCodes
from daskboost.data.ragged import Ragged, starts_of
from daskboost.data.schema import Schema
from daskboost.data.search import CELLS, GROUP, TILE, bin_dense, bin_entries, drop_absent
from daskboost.data.tables import csr_arrays, flatten, read_only


@dataclass(frozen=True, eq=False)
class Binning:
    """``x <= cuts[j][c - 1]`` if and only if ``1 <= code <= c``. Column j has ``len(cuts[j]) + 2`` codes.

    A categorical column has a cut half a step below each level's position, so the same rule gives its codes.
    """

    cuts: Ragged
    layout: BinLayout

    @classmethod
    def of(cls, schema: Schema, numeric_cuts: Ragged) -> Self:
        cuts = numeric_cuts.replace({j: np.arange(len(schema.levels[j] or ())) - 0.5 for j in schema.categorical})
        offsets = cuts.starts + 2 * np.arange(len(cuts) + 1)
        if offsets[-1] >= 2**32:
            raise ValueError(f"The columns have {offsets[-1]:,} bins in all, and the limit is 2^32. Lower max_bin.")
        is_categorical = np.zeros(len(cuts), bool)
        is_categorical[list(schema.categorical)] = True
        below = starts_of(cuts.values < np.repeat(schema.absent_values, cuts.lengths))
        absent_codes = np.diff(below[cuts.starts]) + ~np.isnan(schema.absent_values)
        return cls(cuts, BinLayout(offsets, is_categorical, absent_codes))

    @cached_property
    def most_cuts(self) -> int:
        return int(self.cuts.lengths.max())

    @cached_property
    def absent_bins(self) -> np.ndarray:
        return (self.layout.offsets[:-1] + self.layout.absent_codes).astype(np.uint32)

    @property
    def dtype(self) -> np.dtype:
        """The type of dense codes."""
        return np.dtype(np.uint8 if self.most_cuts + 2 <= 256 else np.uint16)

    def bin_dense(self, values: np.ndarray, out: np.ndarray) -> None:
        """Write the codes of an encoded matrix, which has as many columns as there are lists of cuts."""
        scratch = (
            np.empty((GROUP, 3 * self.most_cuts + 1)),
            np.empty((GROUP, CELLS), np.uint16),
            np.empty((GROUP, 3)),
            np.empty(TILE),
            np.empty(TILE, np.uint32),
        )
        bin_dense(*flatten(values), read_only(self.cuts.values), read_only(self.cuts.starts), *scratch, out)

    def bin_sparse(self, values: Any) -> SparseCodes:
        starts, bins = np.empty(values.shape[0] + 1, np.int64), np.empty(values.nnz, np.uint32)
        row_starts, columns, entries = csr_arrays(values)
        scratch = np.empty(TILE, np.int64), np.empty(TILE, np.int64)
        bin_entries(columns, entries, read_only(self.cuts.values), read_only(self.cuts.starts), *scratch, bins)
        drop_absent(row_starts, columns, read_only(self.absent_bins), starts, bins)
        return SparseCodes(starts, bins[: starts[-1]])

    def representatives(self) -> np.ndarray:
        """For each bin of the layout, an encoded value that falls in it."""
        offsets, is_categorical = self.layout.offsets, self.layout.is_categorical
        columns = np.repeat(np.arange(len(self.cuts)), self.cuts.lengths)
        values = np.full(offsets[-1], np.nan)
        values[np.arange(len(columns)) + 2 * columns + 1] = self.cuts.values - 0.5 * is_categorical[columns]
        values[offsets[1:] - 1] = np.where(is_categorical, self.cuts.lengths - 1, np.inf)
        return values
