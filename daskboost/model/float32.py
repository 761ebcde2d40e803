"""Our rule, ``x <= threshold`` in float64, in terms of float32."""

import numpy as np

_DOWN = np.float32(-np.inf)
_OVERFLOW = 2.0**128  # Rounding treats infinity as the float32 that would come after the largest.


def to_float32(values: np.ndarray) -> np.ndarray:
    with np.errstate(over="ignore"):
        return np.asarray(values).astype(np.float32)


def round_down(thresholds: np.ndarray) -> np.ndarray:
    """The largest float32 at or below each threshold: it parts float32 values as the threshold does."""
    nearest = to_float32(thresholds)
    return np.where(nearest > thresholds, _previous(nearest), nearest)


def largest_below(limits: np.ndarray) -> np.ndarray:
    """For float32 `limits`, the thresholds such that ``x <= threshold`` just when ``float32(x) < limit``."""
    midpoints = (
        _previous(limits).astype(np.float64).clip(min=-_OVERFLOW) + limits.astype(np.float64).clip(max=_OVERFLOW)
    ) / 2
    return np.where(to_float32(midpoints) < limits, midpoints, np.nextafter(midpoints, -np.inf))


def _previous(values: np.ndarray) -> np.ndarray:
    with np.errstate(over="ignore"):
        return np.nextafter(values, _DOWN)
