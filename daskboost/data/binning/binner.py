"""The bins of every column, and the kernels that turn encoded values into codes.

A value's code is 0 if it is NaN, and otherwise 1 plus the number of its column's cuts below it.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np

from daskboost.data.binning.cuts import level_cuts
from daskboost.data.block import BinLayout, SparseCodes
from daskboost.data.columns.schema import Schema
from daskboost.data.columns.tables import CsrArrays, FlatMatrix, csr_arrays, flatten, read_only
from daskboost.data.ragged import Ragged, RaggedArrays
from daskboost.runtime.jit import helper, kernel

GROUP, TILE = 16, 256  # Columns and rows that are binned together, while their cache lines are at hand.
CELLS = 1024  # A column's range is divided into a grid of this many equal cells.
_GRID = np.dtype([("origin", np.float64), ("scale", np.float64), ("first_step", np.int64)], align=True)


@dataclass(frozen=True, eq=False)
class Binning:
    """The cuts of every column, and the layout of their bins.

    Column j has ``len(cuts[j]) + 2`` codes, and ``x <= cuts[j][c - 1]`` if and only if ``1 <= code <= c``. A
    categorical column has a cut half a step below each level's position, so the same rule gives its codes.
    """

    cuts: Ragged
    layout: BinLayout

    @classmethod
    def of(cls, schema: Schema, numeric_cuts: Ragged) -> Self:
        cuts = numeric_cuts.replace({j: level_cuts(schema, j) for j in schema.categorical})
        offsets = cuts.starts + 2 * np.arange(len(cuts) + 1)
        if offsets[-1] >= 2**32:
            raise ValueError(f"The columns have {offsets[-1]:,} bins in all, and the limit is 2^32. Lower max_bin.")
        absent_codes = cuts.count_below(schema.absent_values) + ~np.isnan(schema.absent_values)
        return cls(cuts, BinLayout(offsets, schema.is_categorical, absent_codes))

    @property
    def _kernel_cuts(self) -> RaggedArrays:
        return RaggedArrays(read_only(self.cuts.starts), read_only(self.cuts.values))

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
        """Write the codes of an encoded matrix to `out`. Both have the shape (n_rows, n_columns)."""
        scratch = _Scratch(
            padded=np.empty((GROUP, 3 * self.most_cuts + 1)),
            below=np.empty((GROUP, CELLS), np.uint16),
            grids=np.empty(GROUP, _GRID),
            values=np.empty(TILE),
            places=np.empty(TILE, np.uint32),
        )
        bin_dense(flatten(values), self._kernel_cuts, scratch, out)

    def bin_sparse(self, values: Any) -> SparseCodes:
        """Return the codes of an encoded CSR matrix."""
        starts, bins = np.empty(values.shape[0] + 1, np.int64), np.empty(values.nnz, np.uint32)
        matrix = csr_arrays(values)
        bin_entries(matrix, self._kernel_cuts, np.empty(TILE, np.int64), np.empty(TILE, np.int64), bins)
        drop_absent(matrix.row_starts, matrix.columns, read_only(self.absent_bins), starts, bins)
        return SparseCodes(starts, bins[: starts[-1]])


class _Scratch(NamedTuple):
    """The working space of `bin_dense`, for one group of columns and one tile of rows."""

    padded: np.ndarray  # float64 (GROUP, 3 * most_cuts + 1): each column's cuts, followed by infinities
    below: np.ndarray  # uint16 (GROUP, CELLS): the number of cuts below each cell of the column's grid
    grids: np.ndarray  # `_GRID` (GROUP,)
    values: np.ndarray  # float64 (TILE,)
    places: np.ndarray  # uint32 (TILE,): how far each value's search has come


@helper
def _cell(value: float, origin: float, scale: float) -> np.uint32:
    """Return the cell of a column's grid that holds `value`. It never falls as the value rises; NaN gets the first."""
    position = (value - origin) * scale
    position = position if position > 0.0 else 0.0
    return np.uint32(np.int32(position if position < CELLS - 1.0 else CELLS - 1.0))


@helper
def _prepare_column(cuts: np.ndarray, padded: np.ndarray, below: np.ndarray, grid: Any) -> None:
    """Count the cuts below each cell. `grid` gets the origin, the scale and the first step of a search in one cell."""
    n = len(cuts)
    origin, scale = (cuts[0], (CELLS - 1) / (cuts[n - 1] - cuts[0])) if n > 1 else (0.0, 0.0)
    done, n_in_cell, most = 0, 0, 0
    for i in range(n):
        padded[i] = cuts[i]
        cell = np.int64(_cell(cuts[i], origin, scale))
        n_in_cell = n_in_cell + 1 if cell < done else 1
        most = n_in_cell if n_in_cell > most else most
        while done <= cell:
            below[done] = i
            done += 1
    for later in range(done, CELLS):
        below[later] = n
    window = 1
    while window <= most:
        window *= 2
    for i in range(n, n + window):
        padded[i] = np.inf
    grid["origin"], grid["scale"], grid["first_step"] = origin, scale, window // 2


@kernel
def bin_dense(matrix: FlatMatrix, all_cuts: RaggedArrays, scratch: _Scratch, out: np.ndarray) -> None:
    """Write the code of each value to `out`, of shape (n_rows, n_columns).

    A look-up by cell leaves one or two steps of binary search on most columns, in place of eight. Each step runs
    over a whole tile of rows, so that nothing waits for the load before it and no branch depends on the data.
    """
    flat, row_step, column_step = matrix
    cut_starts, cuts = all_cuts
    padded, below, grids, values, places = scratch
    n_rows, n_columns = out.shape
    for group in range(0, n_columns, GROUP):
        n_members = GROUP if group + GROUP < n_columns else n_columns - group
        for k in range(n_members):
            _prepare_column(cuts[cut_starts[group + k] : cut_starts[group + k + 1]], padded[k], below[k], grids[k])
        for tile in range(0, n_rows, TILE):
            n = TILE if tile + TILE < n_rows else n_rows - tile
            for k in range(n_members):
                first = tile * row_step + (group + k) * column_step
                origin, scale, step = grids[k]["origin"], grids[k]["scale"], grids[k]["first_step"]
                own_cuts, own_below = padded[k], below[k]
                for i in range(n):
                    values[i] = flat[np.uint64(first + i * row_step)]
                for i in range(n):
                    places[i] = _cell(values[i], origin, scale)
                for i in range(n):
                    places[i] = own_below[places[i]]
                while step > 1:
                    for i in range(n):
                        places[i] += step * np.int64(own_cuts[np.uint64(places[i] + step - 1)] < values[i])
                    step >>= 1
                for i in range(n):
                    # NaN is in the first cell and above no cut, so it alone ends with 0.
                    code = places[i] + np.int64(own_cuts[places[i]] < values[i]) + np.int64(values[i] == values[i])
                    out[np.uint64(tile + i), np.uint64(group + k)] = code


@kernel
def bin_entries(
    matrix: CsrArrays, all_cuts: RaggedArrays, places: np.ndarray, widths: np.ndarray, bins: np.ndarray
) -> None:
    """Write the bin of each sparse entry. `places` and `widths` are scratch space.

    The searches of a tile advance together, so that their cache misses overlap.
    """
    columns, values, cuts, cut_starts = matrix.columns, matrix.values, all_cuts.values, all_cuts.starts
    last = len(cuts) - 1
    for tile in range(0, len(values), TILE):
        own_columns, own_values, own_bins = columns[tile:], values[tile:], bins[tile:]
        n, widest = TILE if len(own_values) > TILE else len(own_values), 0
        for i in range(n):
            column = np.uint64(own_columns[i])
            places[i] = cut_starts[column]
            widths[i] = cut_starts[column + np.uint64(1)] - places[i]
            widest |= widths[i]
        while widest:
            for i in range(n):
                half = widths[i] >> 1
                middle = places[i] + half
                is_above = cuts[np.uint64(middle - np.int64(middle > last))] < own_values[i]
                places[i] += (widths[i] - half) * np.int64(is_above)
                widths[i] = half
            widest >>= 1
        for i in range(n):
            own_bins[i] = places[i] + 2 * own_columns[i] + np.int64(own_values[i] == own_values[i])


@kernel
def drop_absent(
    row_starts: np.ndarray, columns: np.ndarray, absent_bins: np.ndarray, starts: np.ndarray, bins: np.ndarray
) -> None:
    """Pack `bins` without the entries that are in their column's absent bin, and fill `starts`."""
    n_kept = 0
    starts[0] = 0
    for row in range(len(row_starts) - 1):
        for entry in range(row_starts[row], row_starts[row + 1]):
            found = bins[np.uint64(entry)]
            bins[np.uint64(n_kept)] = found
            n_kept += found != absent_bins[np.uint64(columns[np.uint64(entry)])]
        starts[row + 1] = n_kept
