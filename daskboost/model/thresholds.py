"""Thresholds in float32 and float64.

A model sends ``x <= threshold`` left, in float64. XGBoost sends ``float32(x) < limit`` left, and float32 rows are
quickest to compare in their own type. These functions convert between the rules without moving any value to the other
side.
"""

import numpy as np

from daskboost.data.binning.cuts import cut_below
from daskboost.runtime.jit import kernel

_BEYOND_LAST = np.float32(1e-6)  # As in XGBoost, where only missing values lie on one side of a split.


def to_float32(values: np.ndarray) -> np.ndarray:
    """Round to float32, overflowing to infinity without a warning."""
    with np.errstate(over="ignore"):
        return np.asarray(values).astype(np.float32)


def round_down(thresholds: np.ndarray) -> np.ndarray:
    """Return the largest float32 at or below each threshold. It parts float32 values as the threshold does."""
    nearest = to_float32(thresholds)
    with np.errstate(over="ignore"):
        return np.where(nearest > thresholds, np.nextafter(nearest, np.float32(-np.inf)), nearest)


def largest_below(limits: np.ndarray) -> np.ndarray:
    """Return for each float32 limit the threshold for which ``x <= threshold`` just when ``float32(x) < limit``."""
    thresholds = np.empty(len(limits))
    _fill_cuts_below(limits, thresholds)
    return thresholds


@kernel
def _fill_cuts_below(limits: np.ndarray, out: np.ndarray) -> None:
    for i in range(len(limits)):
        out[i] = cut_below(limits[i])


def thresholds_between(below: np.ndarray, above: np.ndarray) -> np.ndarray:
    """Return thresholds with ``below <= threshold < above``. NaN stands for a side with only missing values.

    Wherever float32 can tell the two apart, ``x <= threshold`` is XGBoost's own rule, ``float32(x) < midpoint``.
    Otherwise the threshold is the float64 midpoint.
    """
    below, above = below.astype(np.float64), above.astype(np.float64)
    low, high = to_float32(below), to_float32(above)
    with np.errstate(over="ignore", invalid="ignore"):
        limits = to_float32((low.astype(np.float64) + high) / 2)
        limits = np.where(limits > low, limits, high)  # The midpoint of neighbouring floats may round down.
        limits = np.where(np.isnan(above), low + (np.abs(low) + _BEYOND_LAST), limits)
        limits = np.where(np.isnan(below), high - (np.abs(high) + _BEYOND_LAST), limits)
        thresholds = np.where(np.isnan(above), np.inf, np.nextafter(above, -np.inf))
        for better in below / 2 + above / 2, largest_below(limits):
            is_between = ~(np.isnan(better) | (better < below) | (better >= above))
            thresholds = np.where(is_between, better, thresholds)
    return thresholds
