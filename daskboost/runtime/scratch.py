"""Working arrays for kernels, which cannot create any themselves.

Each thread keeps its own and reuses them: on a Dask worker, faulting in a fresh array costs more than filling it.
"""

import math
import threading
from collections.abc import Callable
from typing import Any

import numpy as np

CACHE_LINE_BYTES = 64
_LONGEST_KEPT_FLOATS = 2**18
_of_thread = threading.local()


def thread_scratch[Scratch](purpose: str, length: int, make: Callable[[int], Scratch]) -> Scratch:
    """Return what this thread keeps for `purpose`, after replacing it with ``make(length)`` if it is too short."""
    kept = vars(_of_thread)
    if purpose not in kept or kept[purpose][0] < length:
        kept[purpose] = length, make(length)
    return kept[purpose][1]


def scratch_floats(purpose: str, length: int) -> np.ndarray:
    """Return an uninitialised float64 array, which is valid until this thread next asks for the same purpose."""
    return np.empty(length) if length > _LONGEST_KEPT_FLOATS else thread_scratch(purpose, length, np.empty)[:length]


def aligned(allocate: Callable[..., np.ndarray], shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    """Return an array from `np.zeros` or `np.empty` that starts on a cache line, so that no vector straddles two."""
    n_bytes = math.prod(shape) * np.dtype(dtype).itemsize
    padded = allocate(n_bytes + CACHE_LINE_BYTES, np.uint8)
    return padded[-padded.ctypes.data % CACHE_LINE_BYTES :][:n_bytes].view(dtype).reshape(shape)


def aligned_zeros(*shape: int) -> np.ndarray:
    """Return int64 zeros that start on a cache line. They take memory only once they are used."""
    return aligned(np.zeros, shape, np.int64)
