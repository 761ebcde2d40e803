"""Rearranging a block's codes by column. Histograms read whole rows, whereas a partition reads one column."""

from typing import NamedTuple

import numpy as np
from numpy import uint64

from daskboost.data.block import BinLayout, SparseCodes
from daskboost.runtime.jit import kernel

_AT_ONCE = 256


class SparseByColumn(NamedTuple):
    """Codes in CSC form. Each is XORed with its column's absent code, so that absent entries read as 0."""

    starts: np.ndarray  # int64 (n_columns + 2,), of which the last is spare.
    rows: np.ndarray  # uint32 (n_entries,)
    codes: np.ndarray  # uint16 (n_entries,)


def transposed(codes: np.ndarray) -> np.ndarray:
    """Return a contiguous copy of ``codes.T``, several times as fast as NumPy makes one."""
    out = np.empty(codes.shape[::-1], codes.dtype)
    # The inner loops run along the longer axis, for a stretch that stays in the cache.
    (_transpose_tall if len(codes) >= codes.shape[1] else _transpose_wide)(codes, out)
    return out


@kernel
def _transpose_tall(codes: np.ndarray, out: np.ndarray) -> None:
    flat, width = codes.reshape(-1), codes.shape[1]
    for start in range(0, len(codes), _AT_ONCE):
        for column in range(width):
            source, target = flat[start * width + column :], out[column, start : start + _AT_ONCE]
            for i in range(len(target)):
                target[i] = source[uint64(i * width)]


@kernel
def _transpose_wide(codes: np.ndarray, out: np.ndarray) -> None:
    flat, height = out.reshape(-1), len(codes)
    for start in range(0, codes.shape[1], _AT_ONCE):
        for row in range(height):
            source, target = codes[row, start : start + _AT_ONCE], flat[start * height + row :]
            for i in range(len(source)):
                target[uint64(i * height)] = source[i]


def sparse_by_column(codes: SparseCodes, layout: BinLayout, column_of_bin: np.ndarray) -> SparseByColumn:
    starts, n_entries = np.zeros(len(layout.absent_codes) + 2, np.int64), len(codes.bins)
    out = SparseByColumn(starts, np.empty(n_entries, np.uint32), np.empty(n_entries, np.uint16))
    _sort_by_column(codes, layout, column_of_bin, out)
    return out


@kernel
def _sort_by_column(codes: SparseCodes, layout: BinLayout, column_of_bin: np.ndarray, out: SparseByColumn) -> None:
    starts = out.starts  # Column j's cursor lives at starts[j + 1], and ends where column j + 1 starts.
    for entry in range(len(codes.bins)):
        starts[column_of_bin[codes.bins[entry]] + 2] += 1
    for column in range(2, len(starts)):
        starts[column] += starts[column - 1]
    for row in range(len(codes.starts) - 1):
        for entry in range(codes.starts[row], codes.starts[row + 1]):
            column = column_of_bin[codes.bins[entry]]
            place = starts[column + 1]
            starts[column + 1] += 1
            out.rows[place] = row
            out.codes[place] = (codes.bins[entry] - layout.offsets[column]) ^ layout.absent_codes[column]
