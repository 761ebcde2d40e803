"""A hash of each row's values and position. Their wrapping sum is the same for any chunking and any container."""

import functools
import zlib

import numpy as np

from daskboost.data.columns.levels import Level
from daskboost.data.columns.tables import CsrArrays, FlatMatrix, Table, csr_arrays, flatten
from daskboost.data.inputs.targets import Targets
from daskboost.runtime.intrinsics import bits_of_float64
from daskboost.runtime.jit import helper, kernel
from daskboost.runtime.randomness import mix


def hash_rows(first_row: int, table: Table, targets: Targets, absent: float) -> np.ndarray:
    """Return each row's hash: uint64 (n_rows,). `absent` is what a sparse matrix leaves out, zero or NaN."""
    values = table.values
    n_rows, n_columns = values.shape
    hashes = np.zeros(n_rows, np.uint64)
    factors = _factors(n_columns, 0).copy()
    for j, column in table.categories.items():
        hashes += column.translate(map(_hash_level, column.levels), 0, np.uint64) * factors[j]
        factors[j] = 0
    if isinstance(values, np.ndarray):
        _add_dense(flatten(values), factors, absent, hashes)
    else:
        _add_sparse(csr_arrays(values), factors, absent, hashes)
    return hash_targets(first_row, targets, hashes)


def hash_targets(first_row: int, targets: Targets, hashes: np.ndarray | None = None) -> np.ndarray:
    """Return a hash of each row's targets and position, made in the `hashes` of its features if there are any."""
    hashes = np.zeros(targets.labels.shape[-1], np.uint64) if hashes is None else hashes
    for seed, target in enumerate(targets, 1):
        if target is not None:
            columns = np.atleast_2d(target).T
            _add_dense(flatten(columns), _factors(columns.shape[1], seed).copy(), 0.0, hashes)
    _mix_positions(first_row, hashes)
    return hashes


@functools.lru_cache(8)
def _factors(n_columns: int, seed: int) -> np.ndarray:
    return np.random.PCG64(seed).random_raw(n_columns) | np.uint64(1)


def _hash_level(level: Level) -> int:
    return zlib.crc32(repr(level).encode()) + 1


@helper
def _word(value: float) -> np.uint64:
    """Return a value's bits, with one zero and one NaN, folded so that round numbers differ in the low bits too."""
    bits = np.uint64(bits_of_float64(value + 0.0 if value == value else np.nan))
    return bits ^ (bits >> np.uint64(32))


@kernel
def _add_dense(matrix: FlatMatrix, factors: np.ndarray, absent: float, hashes: np.ndarray) -> None:
    flat, row_step, column_step = matrix
    for row in range(len(hashes)):
        total = hashes[row]
        for column in range(len(factors)):
            value = np.float64(flat[np.uint64(row * row_step + column * column_step)])
            total += (_word(value) - _word(absent)) * factors[column]
        hashes[row] = total


@kernel
def _add_sparse(matrix: CsrArrays, factors: np.ndarray, absent: float, hashes: np.ndarray) -> None:
    starts, columns, values = matrix
    for row in range(len(hashes)):
        for entry in range(starts[row], starts[row + 1]):
            hashes[row] += (_word(np.float64(values[entry])) - _word(absent)) * factors[columns[entry]]


@kernel
def _mix_positions(first_row: int, hashes: np.ndarray) -> None:
    for row in range(len(hashes)):
        hashes[row] = mix(hashes[row], first_row + row)
