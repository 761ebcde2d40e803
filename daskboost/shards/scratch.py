"""Working arrays that each thread keeps, since fresh ones would be page-faulted in on every step."""

import threading

import numpy as np

from daskboost.data.block import MAX_BLOCK_ROWS
from daskboost.histograms.dense import TILE_COLUMNS, Tile

MAX_CODES = 2**16


class _Scratch(threading.local):
    """Kernels leave `tile.words`, `goes_right` and `column` all zero, as they found them."""

    def __init__(self) -> None:
        self.tile = Tile(np.zeros(MAX_CODES, np.int64), *np.zeros((2, TILE_COLUMNS), np.uint16))
        self.goes_right = np.zeros(MAX_CODES, np.uint8)
        self.rows = np.empty(MAX_BLOCK_ROWS, np.uint32)
        self.column = np.zeros(MAX_BLOCK_ROWS, np.uint16)

    def for_rows(self, n_rows: int) -> "_Scratch":
        if n_rows > len(self.rows):
            self.rows, self.column = np.empty(n_rows, np.uint32), np.zeros(n_rows, np.uint16)
        return self


scratch = _Scratch()


def aligned_bytes(n_bytes: int) -> np.ndarray:
    """Zeros that start on a cache line, so that no cell straddles two."""
    padded = np.zeros(n_bytes + 63, np.uint8)
    return padded[-padded.ctypes.data % 64 :][:n_bytes]
