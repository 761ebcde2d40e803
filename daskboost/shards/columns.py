"""A block's codes rearranged by column. Histograms read whole rows; a partition reads one column."""

import numpy as np
from numpy import uint64

from daskboost.data.block import BinLayout, SparseCodes
from daskboost.jit import kernel

_ROWS_AT_ONCE = 256


def dense_by_column(codes: np.ndarray) -> np.ndarray:
    out = np.empty(codes.shape[::-1], codes.dtype)
    _transpose(codes, out)
    return out


@kernel
def _transpose(codes: np.ndarray, out: np.ndarray) -> None:
    flat, width = codes.reshape(-1), codes.shape[1]
    for start in range(0, len(codes), _ROWS_AT_ONCE):
        for column in range(width):
            source, target = flat[start * width + column :], out[column, start : start + _ROWS_AT_ONCE]
            for i in range(len(target)):
                target[i] = source[uint64(i * width)]


def columns_of_bins(layout: BinLayout) -> np.ndarray:
    return np.repeat(np.arange(len(layout.absent_codes), dtype=np.uint32), np.diff(layout.offsets))


def sparse_by_column(codes: SparseCodes, layout: BinLayout) -> dict[str, np.ndarray]:
    """The CSC form, with each code XORed with its column's absent code, so that absent entries read as 0."""
    n_columns = len(layout.absent_codes)
    starts = np.zeros(n_columns + 2, np.int64)
    rows, by_column = np.empty(len(codes.bins), np.uint32), np.empty(len(codes.bins), np.uint16)
    _sort_by_column(codes, layout, columns_of_bins(layout), starts, rows, by_column)
    return {"column_starts": starts, "column_rows": rows, "by_column": by_column}


@kernel
def _sort_by_column(
    codes: SparseCodes,
    layout: BinLayout,
    column_of_bin: np.ndarray,
    starts: np.ndarray,
    rows: np.ndarray,
    by_column: np.ndarray,
) -> None:
    # Column j's cursor lives at starts[j + 1], and ends where column j + 1 starts.
    for entry in range(len(codes.bins)):
        starts[column_of_bin[codes.bins[entry]] + 2] += 1
    for column in range(2, len(starts)):
        starts[column] += starts[column - 1]
    for row in range(len(codes.starts) - 1):
        for entry in range(codes.starts[row], codes.starts[row + 1]):
            column = column_of_bin[codes.bins[entry]]
            place = starts[column + 1]
            starts[column + 1] += 1
            rows[place] = row
            by_column[place] = (codes.bins[entry] - layout.offsets[column]) ^ layout.absent_codes[column]
