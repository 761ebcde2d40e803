"""Our rule, ``x <= threshold`` in float64, in terms of float32."""

import numpy as np

from daskboost.data.binning.cuts import cut_below
from daskboost.runtime.jit import kernel


def to_float32(values: np.ndarray) -> np.ndarray:
    with np.errstate(over="ignore"):
        return np.asarray(values).astype(np.float32)


def round_down(thresholds: np.ndarray) -> np.ndarray:
    """The largest float32 at or below each threshold: it parts float32 values as the threshold does."""
    nearest = to_float32(thresholds)
    with np.errstate(over="ignore"):
        return np.where(nearest > thresholds, np.nextafter(nearest, np.float32(-np.inf)), nearest)


def largest_below(limits: np.ndarray) -> np.ndarray:
    """`cut_below` for a vector of float32 `limits`."""
    thresholds = np.empty(len(limits))
    _fill_cuts_below(limits, thresholds)
    return thresholds


@kernel
def _fill_cuts_below(limits: np.ndarray, out: np.ndarray) -> None:
    for i in range(len(limits)):
        out[i] = cut_below(limits[i])
