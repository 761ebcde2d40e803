"""Gradients and hessians of the losses that take each row alone.

Each kernel reads float64 `labels`, `margins` and `weights` (or None) of shape (n_rows,), and writes each row's weighted
gradient and hessian side by side in `out`, float32 (2 * n_rows,). The loops have no calls or branches once compiled.
"""

import math
from typing import Any

import numpy as np

from daskboost.runtime.jit import helper, kernel
from daskboost.runtime.math import exp, exp32, log

_ONE, _LEAST_HESSIAN = np.float32(1), np.float32(1e-16)
_TILE = 1024
_LEAST_SHIFTED = 0.1
# The absolute and quantile losses are rounded off within this share of a typical residual. XGBoost rounds the absolute
# loss over the whole of one, which on skewed noise finds the 59th percentile.
CORNER = 0.04


@helper
def store(out: np.ndarray, weights: np.ndarray | None, row: Any, gradient: Any, hessian: Any) -> None:
    """Write one row's weighted gradient and hessian. A weight of 0 gives zeros, even from a stale margin's NaN."""
    position = np.uint64(row)
    weighted_gradient, weighted_hessian = np.float32(gradient), np.float32(hessian)
    if weights is not None:
        weight = weights[position]
        weighted_gradient = np.float32(gradient * weight if weight != 0 else 0.0)
        weighted_hessian = np.float32(hessian * weight if weight != 0 else 0.0)
    out[position + position] = weighted_gradient
    out[position + position + np.uint64(1)] = weighted_hessian


@kernel
def squared_gradients(labels: np.ndarray, margins: np.ndarray, weights: np.ndarray | None, out: np.ndarray) -> None:
    for i in range(len(labels)):
        store(out, weights, i, margins[i] - labels[i], 1.0)


@kernel
def logistic_gradients(
    labels: np.ndarray, margins: np.ndarray, weights: np.ndarray | None, out: np.ndarray, positive_weight: float
) -> None:
    """Make three passes over each tile, since a loop that touches no float64 runs twice as many lanes."""
    for start in range(0, len(labels), _TILE):
        first, count = np.uint64(start), min(_TILE, len(labels) - start)
        target, one = out[2 * start :], np.uint64(1)
        for i in range(np.uint64(count)):
            store(target, None, i, labels[first + i], margins[first + i])
        for i in range(np.uint64(count)):
            label, margin = target[i + i], target[i + i + one]
            odds = exp32(-abs(margin))
            likelier = _ONE / (_ONE + odds)
            rarer = odds * likelier
            # Working from the smaller probability keeps a confident row's gradient from cancelling to zero.
            gradient = (_ONE - label) - rarer if margin > np.float32(0) else rarer - label
            hessian = likelier * rarer
            hessian = _LEAST_HESSIAN if hessian < _LEAST_HESSIAN else hessian
            factor = np.float32(positive_weight) if label == _ONE else _ONE
            store(target, None, i, gradient * factor, hessian * factor)
        if weights is not None:
            tile_weights = weights[start:]
            for i in range(np.uint64(count)):
                store(target, tile_weights, i, target[i + i], target[i + i + one])


@kernel
def tweedie_gradients(
    labels: np.ndarray, margins: np.ndarray, weights: np.ndarray | None, out: np.ndarray, power: float, damping: float
) -> None:
    """Power 1 is the Poisson loss and 2 the gamma loss. Hessians are multiplied by exp(damping)."""
    factor = exp(damping)
    for i in range(len(labels)):
        observed = labels[i] * (1.0 if power == 1 else exp((1 - power) * margins[i]))
        expected = 1.0 if power == 2 else exp((2 - power) * margins[i])
        store(out, weights, i, expected - observed, ((2 - power) * expected + (power - 1) * observed) * factor)


@kernel
def squared_log_gradients(labels: np.ndarray, margins: np.ndarray, weights: np.ndarray | None, out: np.ndarray) -> None:
    """The hessian is Gauss and Newton's, since the exact one turns negative where a prediction is far too high.

    The loss has a pole at -1, so below -0.9 it is continued as a parabola.
    """
    for i in range(len(labels)):
        shifted = margins[i] + 1
        bounded = _LEAST_SHIFTED if shifted < _LEAST_SHIFTED else shifted
        slope = 1 / bounded
        difference = log(bounded / (labels[i] + 1)) + (shifted - bounded) * slope
        store(out, weights, i, difference * slope, slope * slope)


@kernel
def huber_gradients(
    labels: np.ndarray, margins: np.ndarray, weights: np.ndarray | None, out: np.ndarray, slope: float
) -> None:
    for i in range(len(labels)):
        residual = margins[i] - labels[i]
        shrink = slope / math.sqrt(slope * slope + residual * residual)
        store(out, weights, i, residual * shrink, shrink * shrink * shrink)


@kernel
def absolute_gradients(
    labels: np.ndarray, margins: np.ndarray, weights: np.ndarray | None, out: np.ndarray, scale: float, corner: float
) -> None:
    """Write the sign of the residual times `scale`, rounded off within `corner` of 0, and XGBoost's hessian.

    That is the gradient of the pseudo-Huber loss whose slope is `corner`, times ``scale / corner``.
    """
    for i in range(len(labels)):
        residual = margins[i] - labels[i]
        square = residual * residual
        gradient = scale * residual / math.sqrt(corner * corner + square) if scale > 0 else 0.0
        store(out, weights, i, gradient, scale / math.sqrt(scale * scale + square) if scale > 0 else 1.0)


@kernel
def quantile_gradients(
    labels: np.ndarray, margins: np.ndarray, weights: np.ndarray | None, out: np.ndarray, scale: float, alpha: float
) -> None:
    """Differentiate the pinball loss times `scale`, with the step in its gradient smoothed to a tanh."""
    sharpness = 1 / (CORNER * scale) if scale > 0 else 0.0
    peak = 0.5 / CORNER if scale > 0 else 0.0
    for i in range(len(labels)):
        x = (margins[i] - labels[i]) * sharpness
        tanh = 1 - 2 / (exp(2 * x) + 1)
        slope = 1.0 if abs(x) < 1e-6 else tanh / x
        store(out, weights, i, 0.5 * scale * (tanh + 1 - 2 * alpha), peak * (3e-4 if slope < 3e-4 else slope))


@kernel
def softmax_gradients(
    labels: np.ndarray,
    margins: np.ndarray,
    weights: np.ndarray | None,
    out: np.ndarray,
    by_error: bool,
    work: np.ndarray,
) -> None:
    """`margins` and `out` have a row per class. `work` is float32 (n_classes + 3, tile): a tile stays in the cache.

    With `by_error` the hessian is the gradient's size, which averages to 2p(1 - p) if the probabilities are right.
    """
    n_classes, tile = len(margins), work.shape[1]
    largest, totals, classes = work[n_classes], work[n_classes + 1], work[n_classes + 2]
    for start in range(0, len(labels), tile):
        first, count = np.uint64(start), min(tile, len(labels) - start)
        # Margins are taken relative to the first class before they are narrowed, so a common offset costs no digits.
        anchors = margins[0]
        for i in range(count):
            largest[i], totals[i], classes[i] = 0, 0, labels[first + np.uint64(i)]
        for k in range(n_classes):
            source, shares = margins[k], work[k]
            for i in range(count):
                relative = np.float32(source[first + np.uint64(i)] - anchors[first + np.uint64(i)])
                shares[i] = relative
                largest[i] = relative if relative > largest[i] else largest[i]
        for k in range(n_classes):
            shares = work[k]
            for i in range(count):
                share = exp32(shares[i] - largest[i])
                shares[i] = share
                totals[i] += share
        for k in range(n_classes):
            shares, target = work[k], out[k]
            for i in range(count):
                row = first + np.uint64(i)
                probability = shares[i] / totals[i]
                gradient = probability - _ONE if classes[i] == np.float32(k) else probability
                hessian = abs(gradient) if by_error else (probability + probability) * (_ONE - probability)
                store(target, weights, row, gradient, _LEAST_HESSIAN if hessian < _LEAST_HESSIAN else hessian)
