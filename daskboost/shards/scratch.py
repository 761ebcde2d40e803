"""Working arrays that each thread keeps, since fresh ones would be page-faulted in on every step."""

import threading
from typing import NamedTuple

import numpy as np

from daskboost.data.block import MAX_BLOCK_ROWS
from daskboost.histograms.bundling import MOST_JOINT_CODES
from daskboost.histograms.dense import TILE_COLUMNS, Tile

_MAX_CODES = 2**16


class PartitionScratch(NamedTuple):
    """Kernels leave `goes_right` and `column` all zero, as they found them."""

    rows: np.ndarray  # uint32 (n_rows,): those that go right, until the left ones are in place.
    goes_right: np.ndarray  # uint8, by code.
    joint_goes_right: np.ndarray  # uint8, by the code of a bundle.
    column: np.ndarray  # uint16 (n_rows,): one sparse column, spread out.

    @classmethod
    def of(cls, n_rows: int) -> "PartitionScratch":
        goes_right, joint_goes_right = np.zeros(_MAX_CODES, np.uint8), np.zeros(MOST_JOINT_CODES, np.uint8)
        return cls(np.empty(n_rows, np.uint32), goes_right, joint_goes_right, np.zeros(n_rows, np.uint16))


class _Scratch(threading.local):
    def __init__(self) -> None:
        columns, starts = np.zeros((2, TILE_COLUMNS), np.uint16)
        self.tile = Tile(np.zeros(_MAX_CODES, np.int64), columns, starts)
        self._partition = PartitionScratch.of(MAX_BLOCK_ROWS)

    def for_rows(self, n_rows: int) -> PartitionScratch:
        if n_rows > len(self._partition.rows):
            self._partition = PartitionScratch.of(n_rows)
        return self._partition


scratch = _Scratch()


def aligned_zeros(*shape: int) -> np.ndarray:
    """Return int64 zeros that start on a cache line, so that no bin straddles two. They take memory only once used."""
    padded = np.zeros(int(np.prod(shape)) + 7, np.int64)
    return padded[-padded.ctypes.data % 64 // 8 :][: len(padded) - 7].reshape(shape)
