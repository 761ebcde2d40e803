"""Metrics that are a weighted mean of each row's loss, and those losses.

A loss takes labels and either predictions or margins, and fills `out` with unweighted values. All are float64
(n_rows,), unless its docstring says otherwise.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from daskboost.losses.base import OnePassMetric, Rows
from daskboost.losses.links import ANY_LABELS, NON_NEGATIVE_LABELS, POSITIVE_LABELS, PROBABILITIES, Labels, Link
from daskboost.losses.sums import ratio, weighted_totals
from daskboost.runtime.jit import helper, kernel
from daskboost.runtime.math import exp, log, log_factorial, softplus
from daskboost.runtime.scratch import scratch_floats

RowLoss = Callable[..., None]


@dataclass
class MeanLoss(OnePassMetric):
    """The mean of what ``losses(labels, scores, out, *parameters)`` writes for each row."""

    losses: RowLoss
    parameters: tuple[float, ...] = ()
    links: tuple[Link, Link] | None = None  # That of the margins and the one that `losses` expects, if they differ.
    root: bool = False  # Whether to take the square root of the mean.

    def per_block(self, rows: Rows) -> tuple[int, int]:
        self.check_labels(rows)
        scores = rows.margins if len(rows.margins) > 1 else rows.margins[0]
        if self.links:
            scores = self.links[1].margin(self.links[0].response(scores))
        losses = scratch_floats("losses", rows.n_rows)
        with np.errstate(invalid="ignore"):  # Rows of weight 0 may hold anything.
            self.losses(rows.labels, scores, losses, *self.parameters)
        return weighted_totals(losses, rows.weights)

    def finish(self, total: tuple[int, int]) -> float:
        return math.sqrt(ratio(*total)) if self.root else ratio(*total)


def row_loss(function: RowLoss) -> RowLoss:
    """Compile a kernel that pickles as a reference, as plain functions do. Every worker would compile a copy anew."""
    compiled = kernel(function)
    compiled.__reduce_ex__ = lambda protocol: function.__qualname__
    return compiled


@row_loss
def squared_errors(labels: np.ndarray, predictions: np.ndarray, out: np.ndarray) -> None:
    for i in range(len(out)):
        residual = predictions[i] - labels[i]
        out[i] = residual * residual


@row_loss
def absolute_errors(labels: np.ndarray, predictions: np.ndarray, out: np.ndarray) -> None:
    for i in range(len(out)):
        out[i] = abs(predictions[i] - labels[i])


@row_loss
def root_errors(labels: np.ndarray, predictions: np.ndarray, out: np.ndarray) -> None:
    for i in range(len(out)):
        out[i] = math.sqrt(abs(predictions[i] - labels[i]))


@row_loss
def relative_errors(labels: np.ndarray, predictions: np.ndarray, out: np.ndarray) -> None:
    for i in range(len(out)):
        out[i] = abs(predictions[i] - labels[i]) / (abs(labels[i]) if labels[i] != 0 else 2.0**-52)


@row_loss
def squared_log_errors(labels: np.ndarray, predictions: np.ndarray, out: np.ndarray) -> None:
    for i in range(len(out)):
        difference = log((1.0 if predictions[i] < 0 else 1 + predictions[i]) / (1 + labels[i]))
        out[i] = difference * difference


@row_loss
def huber_losses(labels: np.ndarray, predictions: np.ndarray, out: np.ndarray, slope: float) -> None:
    for i in range(len(out)):
        square = (predictions[i] - labels[i]) * (predictions[i] - labels[i])
        out[i] = square / (math.sqrt(1 + square / (slope * slope)) + 1)  # This form does not cancel near 0.


@row_loss
def pinball_losses(labels: np.ndarray, predictions: np.ndarray, out: np.ndarray, alpha: float) -> None:
    for i in range(len(out)):
        residual = predictions[i] - labels[i]
        out[i] = residual * (1 - alpha if residual >= 0 else -alpha)


@row_loss
def logistic_losses(labels: np.ndarray, margins: np.ndarray, out: np.ndarray, positive_weight: float) -> None:
    for i in range(len(out)):
        label, margin = labels[i], margins[i]
        loss = softplus(-abs(margin)) + margin * (1 - label if margin > 0 else -label)
        out[i] = loss * (positive_weight if label == 1 else 1.0)


@row_loss
def binary_errors(labels: np.ndarray, margins: np.ndarray, out: np.ndarray, threshold: float) -> None:
    for i in range(len(out)):
        out[i] = 1 - labels[i] if margins[i] > threshold else labels[i]


@helper
def _tweedie_loss(label: float, margin: float, power: float) -> float:
    """Return the negative log-likelihood, without the terms that depend on the label alone."""
    observed = margin if power == 1 else exp((1 - power) * margin) / (1 - power)
    expected = margin if power == 2 else exp((2 - power) * margin) / (2 - power)
    return expected - label * observed


@row_loss
def tweedie_losses(labels: np.ndarray, margins: np.ndarray, out: np.ndarray, power: float) -> None:
    for i in range(len(out)):
        out[i] = _tweedie_loss(labels[i], margins[i], power)


@row_loss
def tweedie_deviances(labels: np.ndarray, margins: np.ndarray, out: np.ndarray, power: float) -> None:
    for i in range(len(out)):
        label = labels[i]
        least = _tweedie_loss(label, log(label), power) if label > 0 else 0.0
        out[i] = 2 * (_tweedie_loss(label, margins[i], power) - least)


@row_loss
def poisson_losses(labels: np.ndarray, margins: np.ndarray, out: np.ndarray) -> None:
    for i in range(len(out)):
        out[i] = _tweedie_loss(labels[i], margins[i], 1.0) + log_factorial(labels[i])


def log_normalisers(margins: np.ndarray) -> np.ndarray:
    """Return each row's log Σ exp(margin), from (n_classes, n_rows) margins, in a scratch array."""
    out = scratch_floats("normalisers", margins.shape[1])
    _log_sum_exp(margins, scratch_floats("sums", 1024), out)
    return out


@kernel
def _log_sum_exp(margins: np.ndarray, totals: np.ndarray, out: np.ndarray) -> None:
    """Fill `out`, a tile of rows at a time. `totals` is scratch, and its length is that of a tile."""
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
    """Write the cross-entropy of `margins` (n_classes, n_rows)."""
    np.subtract(log_normalisers(margins), margins[labels.astype(np.intp), np.arange(len(labels))], out=out)


@row_loss
def class_errors(labels: np.ndarray, margins: np.ndarray, out: np.ndarray) -> None:
    """Write 1 unless the first of the largest `margins` (n_classes, n_rows) is that of the label."""
    for i in range(len(out)):
        best, largest = 0, margins[0, i]
        for k in range(len(margins)):
            if margins[k, i] > largest:
                best, largest = k, margins[k, i]
        out[i] = 0.0 if labels[i] == best else 1.0


class _Mean(NamedTuple):
    """What `metric_named` needs to make a `MeanLoss` for any objective."""

    losses: RowLoss
    link: Link = Link.IDENTITY  # The scale on which it takes predictions.
    labels: Labels = ANY_LABELS
    parameters: tuple[float, ...] = ()
    root: bool = False


MEAN_METRICS = {
    "rmse": _Mean(squared_errors, root=True),
    "rmsle": _Mean(squared_log_errors, labels=NON_NEGATIVE_LABELS, root=True),
    "mae": _Mean(absolute_errors),
    "mape": _Mean(relative_errors),
    "mphe": _Mean(huber_losses),
    "quantile": _Mean(pinball_losses),
    "logloss": _Mean(logistic_losses, Link.LOGIT, PROBABILITIES, (1.0,)),
    "error": _Mean(binary_errors, Link.LOGIT, PROBABILITIES),
    "mlogloss": _Mean(softmax_losses, Link.SOFTMAX),
    "merror": _Mean(class_errors, Link.SOFTMAX),
    "poisson-nloglik": _Mean(poisson_losses, Link.LOG, NON_NEGATIVE_LABELS),
    "poisson-deviance": _Mean(tweedie_deviances, Link.LOG, NON_NEGATIVE_LABELS, (1.0,)),
    "gamma-nloglik": _Mean(tweedie_losses, Link.LOG, POSITIVE_LABELS, (2.0,)),
    "gamma-deviance": _Mean(tweedie_deviances, Link.LOG, POSITIVE_LABELS, (2.0,)),
    "tweedie-nloglik": _Mean(tweedie_losses, Link.LOG, NON_NEGATIVE_LABELS),
    "tweedie-deviance": _Mean(tweedie_deviances, Link.LOG, NON_NEGATIVE_LABELS),
}
