"""Each row's unweighted loss. Kernels read float64 (n_rows,) arrays, unless they say otherwise, and fill `out`."""

import math

import numpy as np

from daskboost.runtime.jit import helper, kernel
from daskboost.runtime.math import exp, log, log_factorial, softplus
from daskboost.runtime.scratch import scratch_floats


@kernel
def squared_errors(labels: np.ndarray, predictions: np.ndarray, out: np.ndarray) -> None:
    for i in range(len(out)):
        residual = predictions[i] - labels[i]
        out[i] = residual * residual


@kernel
def absolute_errors(labels: np.ndarray, predictions: np.ndarray, out: np.ndarray) -> None:
    for i in range(len(out)):
        out[i] = abs(predictions[i] - labels[i])


@kernel
def root_errors(labels: np.ndarray, predictions: np.ndarray, out: np.ndarray) -> None:
    for i in range(len(out)):
        out[i] = math.sqrt(abs(predictions[i] - labels[i]))


@kernel
def relative_errors(labels: np.ndarray, predictions: np.ndarray, out: np.ndarray) -> None:
    for i in range(len(out)):
        out[i] = abs(predictions[i] - labels[i]) / (abs(labels[i]) if labels[i] != 0 else 2.0**-52)


@kernel
def squared_log_errors(labels: np.ndarray, predictions: np.ndarray, out: np.ndarray) -> None:
    for i in range(len(out)):
        difference = log((1.0 if predictions[i] < 0 else 1 + predictions[i]) / (1 + labels[i]))
        out[i] = difference * difference


@kernel
def huber_losses(labels: np.ndarray, predictions: np.ndarray, out: np.ndarray, slope: float) -> None:
    for i in range(len(out)):
        square = (predictions[i] - labels[i]) * (predictions[i] - labels[i])
        out[i] = square / (math.sqrt(1 + square / (slope * slope)) + 1)  # This form does not cancel near 0.


@kernel
def pinball_losses(labels: np.ndarray, predictions: np.ndarray, out: np.ndarray, level: float) -> None:
    for i in range(len(out)):
        residual = predictions[i] - labels[i]
        out[i] = residual * (1 - level if residual >= 0 else -level)


@kernel
def logistic_losses(labels: np.ndarray, margins: np.ndarray, out: np.ndarray, positive_weight: float) -> None:
    for i in range(len(out)):
        label, margin = labels[i], margins[i]
        loss = softplus(-abs(margin)) + margin * (1 - label if margin > 0 else -label)
        out[i] = loss * (positive_weight if label == 1 else 1.0)


@kernel
def binary_errors(labels: np.ndarray, margins: np.ndarray, out: np.ndarray, threshold: float) -> None:
    for i in range(len(out)):
        out[i] = 1 - labels[i] if margins[i] > threshold else labels[i]


@helper
def _tweedie_loss(label: float, margin: float, power: float) -> float:
    """The negative log-likelihood, without the terms that depend on the label alone."""
    observed = margin if power == 1 else exp((1 - power) * margin) / (1 - power)
    expected = margin if power == 2 else exp((2 - power) * margin) / (2 - power)
    return expected - label * observed


@kernel
def tweedie_losses(labels: np.ndarray, margins: np.ndarray, out: np.ndarray, power: float) -> None:
    for i in range(len(out)):
        out[i] = _tweedie_loss(labels[i], margins[i], power)


@kernel
def tweedie_deviances(labels: np.ndarray, margins: np.ndarray, out: np.ndarray, power: float) -> None:
    for i in range(len(out)):
        label = labels[i]
        least = _tweedie_loss(label, log(label), power) if label > 0 else 0.0
        out[i] = 2 * (_tweedie_loss(label, margins[i], power) - least)


@kernel
def poisson_losses(labels: np.ndarray, margins: np.ndarray, out: np.ndarray) -> None:
    for i in range(len(out)):
        out[i] = _tweedie_loss(labels[i], margins[i], 1.0) + log_factorial(labels[i])


def log_normalisers(margins: np.ndarray) -> np.ndarray:
    """Each row's log Σ exp(margin), from (n_classes, n_rows) margins, in a scratch array."""
    out = scratch_floats("normalisers", margins.shape[1])
    _log_sum_exp(margins, scratch_floats("sums", 1024), out)
    return out


@kernel
def _log_sum_exp(margins: np.ndarray, totals: np.ndarray, out: np.ndarray) -> None:
    for start in range(0, len(out), len(totals)):
        largest, first = out[start : start + len(totals)], np.uint64(start)
        for i in range(len(largest)):
            largest[i], totals[i] = -np.inf, 0.0
        for k in range(len(margins)):
            source = margins[k]
            for i in range(len(largest)):
                margin = source[first + np.uint64(i)]
                largest[i] = margin if margin > largest[i] else largest[i]
        for k in range(len(margins)):
            source = margins[k]
            for i in range(len(largest)):
                totals[i] += exp(source[first + np.uint64(i)] - largest[i])
        for i in range(len(largest)):
            largest[i] += log(totals[i])


def softmax_losses(labels: np.ndarray, margins: np.ndarray, out: np.ndarray) -> None:
    """`margins` is (n_classes, n_rows)."""
    np.subtract(log_normalisers(margins), margins[labels.astype(np.intp), np.arange(len(labels))], out=out)


@kernel
def class_errors(labels: np.ndarray, margins: np.ndarray, out: np.ndarray) -> None:
    """`margins` is (n_classes, n_rows). The first of the largest margins is the prediction."""
    for i in range(len(out)):
        best, largest = 0, margins[0, i]
        for k in range(len(margins)):
            if margins[k, i] > largest:
                best, largest = k, margins[k, i]
        out[i] = 0.0 if labels[i] == best else 1.0
