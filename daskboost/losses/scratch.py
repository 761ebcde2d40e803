"""Working arrays that each thread reuses: on a Dask worker, faulting in a fresh one costs more than filling it."""

import threading

import numpy as np

_LONGEST_KEPT = 2**18
_arrays = threading.local()


def scratch(purpose: str, length: int) -> np.ndarray:
    """An uninitialised float64 array, valid until this thread next asks for the same purpose."""
    if length > _LONGEST_KEPT:
        return np.empty(length)
    kept = vars(_arrays)
    if purpose not in kept or len(kept[purpose]) < length:
        kept[purpose] = np.empty(length)
    return kept[purpose][:length]
