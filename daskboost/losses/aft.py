"""The likelihood of an accelerated failure time model, and its derivatives.

The logarithm of a time is the margin plus `scale` times some noise z. Labels are (2, n_rows), with the bounds of each
time. A censored row is worked out from the cumulative hazard of the tail that it lies in, so that no probabilities
near 1 are subtracted, and nothing has to be clipped.
"""

import numpy as np

from daskboost.losses.gradients import store
from daskboost.losses.row_losses import row_loss
from daskboost.runtime.jit import helper, kernel
from daskboost.runtime.math import exp, log, polynomial, softplus

# Only the length of each counts. As part of a type, it specialises the kernels.
DISTRIBUTIONS = {"normal": (0,), "logistic": (0, 0), "extreme": (0, 0, 0)}
_NORMAL, _LOGISTIC = 1, 2

Terms = tuple[float, float, float]  # A function, and its first and second derivative.

_LOG_SQRT_2PI = 0.9189385332046727
_LEAST_HESSIAN = 1e-16
_NARROWEST = 1e-5  # In units of the scale. A narrower interval has its density at the middle.
_HIGHEST_EXPONENT = 60.0  # Past it the extreme distribution's loss goes on straight, so that float32 holds its slope.
_SMALL_HAZARD = 1e-3

# Mills' ratio times (z + 4), as a function of (z - 4) / (z + 4), interpolated at Chebyshev's points.
_mills_series = polynomial(
    [
        *(1.893219063308448, -1.523770910819975, 0.9704095548750182, -0.4675409629995762),
        *(0.15139176206565105, -0.018900450821928417, -0.00872229207774069, 0.004087855177564848),
        *(0.00033422345112228403, -0.0005792660742713451, -4.70200241124985e-06, 8.808389547994008e-05),
        *(1.6036527085816484e-06, -1.4817070768913254e-05, -1.2887885532109063e-06, 2.5332527002319683e-06),
        *(4.0694576455280167e-07, -3.7209247238934014e-07, -5.6799035519361493e-08, 3.292225301265717e-08),
    ]
)


@helper
def _normal_tail(z: float) -> Terms:
    inverse = 1 / (abs(z) + 4)
    mills = _mills_series((abs(z) - 4) * inverse) * inverse
    exponent = 0.5 * z * z + _LOG_SQRT_2PI
    density = 1.0 if z > 0 else exp(-exponent)  # On the right, it and the tail are both divided by the density.
    tail = mills if z > 0 else 1 - density * mills
    hazard = density / tail
    return (exponent if z > 0 else 0.0) - log(tail), hazard, min(hazard * (hazard - z), 1.0)


@helper
def _logistic_tail(z: float) -> Terms:
    odds = exp(-abs(z))
    likelier = 1 / (1 + odds)
    return softplus(z), likelier if z > 0 else odds * likelier, odds * likelier * likelier


@helper
def _extreme_tail(z: float, is_left: bool) -> Terms:
    exponent = -z if is_left else z
    w = exp(_HIGHEST_EXPONENT if exponent > _HIGHEST_EXPONENT else exponent)
    survival = exp(-w)
    hazard = w * survival / (1 - survival)
    left = -log(1 - survival), hazard, hazard * (w + hazard - 1)
    far_left = z + w * (0.5 - w / 24), 1 - w * (0.5 - w / 12), w * (0.5 - w / 6)
    right = w * (1 + exponent - _HIGHEST_EXPONENT if exponent > _HIGHEST_EXPONENT else 1.0), w, w
    return (far_left if w < _SMALL_HAZARD else left) if is_left else right


@helper
def _tail(z: float, is_left: bool, distribution: tuple) -> Terms:
    """Return minus the logarithm of the chance that the noise is above z, or if `is_left`, below -z."""
    if len(distribution) == _NORMAL:
        return _normal_tail(z)
    if len(distribution) == _LOGISTIC:
        return _logistic_tail(z)
    return _extreme_tail(z, is_left)


@helper
def _point(z: float, distribution: tuple) -> Terms:
    """Return minus the logarithm of the density."""
    if len(distribution) == _NORMAL:
        return 0.5 * z * z + _LOG_SQRT_2PI, z, 1.0
    cumulative, hazard, slope = _tail(z, False, distribution)
    if len(distribution) == _LOGISTIC:
        return 2 * cumulative - z, 2 * hazard - 1, 2 * slope
    return cumulative - z, hazard - 1, slope


@helper
def _one_bound(lower: float, upper: float, margin: float, scale: float, distribution: tuple) -> Terms:
    """Return the loss of a row whose time is exact, or censored on one side, with derivatives in z."""
    is_left = lower == 0
    log_time = log(upper if is_left else lower)
    z = (log_time - margin) * (1 / scale)
    point, tail = _point(z, distribution), _tail(-z if is_left else z, is_left, distribution)
    exact = point[0] + log_time + log(scale), point[1], point[2]
    censored = tail[0], -tail[1] if is_left else tail[1], tail[2]
    return exact if lower == upper else (0.0, 0.0, 0.0) if is_left & (upper == np.inf) else censored


@helper
def _two_bounds(lower: float, upper: float, margin: float, scale: float, distribution: tuple) -> Terms:
    """Return the loss of a row whose time is in a finite interval, with derivatives in z."""
    low, width = (log(lower) - margin) / scale, log(upper / lower) / scale
    if width < _NARROWEST:
        point = _point(low + 0.5 * width, distribution)
        return point[0] - log(width), point[1], point[2]
    is_left = low + 0.5 * width < 0
    start = -(low + width) if is_left else low
    near, far = _tail(start, is_left, distribution), _tail(start + width, is_left, distribution)
    beyond = exp(near[0] - far[0])  # The share of the near tail that lies past the interval.
    odds, rise = beyond / (1 - beyond), far[1] - near[1]
    slope = near[1] - odds * rise
    curvature = near[2] - odds * (far[2] - near[2]) + odds * (1 + odds) * rise * rise
    return near[0] - log(1 - beyond), -slope if is_left else slope, curvature


@helper
def _is_interval(lower: float, upper: float) -> bool:
    return (lower > 0) & (lower < upper) & (upper < np.inf)


@helper
def _store_terms(out: np.ndarray, weights: np.ndarray | None, row: int, terms: Terms, scale: float) -> None:
    hessian = terms[2] * (1 / (scale * scale))
    store(out, weights, row, terms[1] * (-1 / scale), _LEAST_HESSIAN if hessian < _LEAST_HESSIAN else hessian)


@kernel
def aft_gradients(
    labels: np.ndarray,
    margins: np.ndarray,
    weights: np.ndarray | None,
    out: np.ndarray,
    scale: float,
    distribution: tuple,
) -> None:
    """The first loop vectorises. The second puts right the rows with an interval, which most data has none of."""
    lowers, uppers = labels[0], labels[1]
    for i in range(len(margins)):
        _store_terms(out, weights, i, _one_bound(lowers[i], uppers[i], margins[i], scale, distribution), scale)
    for i in range(len(margins)):
        if _is_interval(lowers[i], uppers[i]):
            _store_terms(out, weights, i, _two_bounds(lowers[i], uppers[i], margins[i], scale, distribution), scale)


@row_loss
def aft_losses(labels: np.ndarray, margins: np.ndarray, out: np.ndarray, scale: float, distribution: tuple) -> None:
    lowers, uppers = labels[0], labels[1]
    for i in range(len(out)):
        out[i] = _one_bound(lowers[i], uppers[i], margins[i], scale, distribution)[0]
    for i in range(len(out)):
        if _is_interval(lowers[i], uppers[i]):
            out[i] = _two_bounds(lowers[i], uppers[i], margins[i], scale, distribution)[0]
