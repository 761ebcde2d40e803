"""Links: how margins become responses, and back."""

import enum

import numpy as np

from daskboost.jit import kernel
from daskboost.losses.elementary import exp, log

_LEAST_PROBABILITY = 2.0**-52
_LEAST_MEAN = 1e-300


class Link(enum.Enum):
    IDENTITY = enum.auto()
    LOGIT = enum.auto()
    LOG = enum.auto()
    SOFTMAX = enum.auto()

    def response(self, margins: np.ndarray) -> np.ndarray:
        """Responses in the shape of `margins`: (n_rows, n_classes) for softmax, else (n_rows,)."""
        if self is Link.IDENTITY:
            return margins
        out = np.empty(margins.shape)
        _RESPONSES[self](np.ascontiguousarray(margins, np.float64), out)
        return out

    def margin(self, responses: np.ndarray) -> np.ndarray:
        """The margins of (n,) responses, which are first moved inside the link's domain."""
        if self is Link.LOG:
            return logarithms(np.maximum(responses, _LEAST_MEAN))
        if self is Link.LOGIT:
            probabilities = np.clip(responses, _LEAST_PROBABILITY, 1 - _LEAST_PROBABILITY)
            return logarithms(probabilities / (1 - probabilities))
        return responses


def logarithms(values: np.ndarray) -> np.ndarray:
    out = np.empty(len(values))
    _fill_logarithms(np.ascontiguousarray(values, np.float64), out)
    return out


@kernel
def _fill_logarithms(values: np.ndarray, out: np.ndarray) -> None:
    for i in range(len(out)):
        out[i] = log(values[i])


@kernel
def _sigmoid(margins: np.ndarray, out: np.ndarray) -> None:
    for i in range(len(out)):
        out[i] = 1.0 / (1.0 + exp(-margins[i]))


@kernel
def _exponential(margins: np.ndarray, out: np.ndarray) -> None:
    for i in range(len(out)):
        out[i] = exp(margins[i])


@kernel
def _softmax(margins: np.ndarray, out: np.ndarray) -> None:
    for i in range(len(out)):
        row, shares = margins[i], out[i]
        largest = row[0]
        for k in range(len(row)):
            largest = row[k] if row[k] > largest else largest
        for k in range(len(row)):
            shares[k] = exp(row[k] - largest)
        total = 0.0
        for k in range(len(row)):
            total += shares[k]
        for k in range(len(row)):
            shares[k] /= total


_RESPONSES = {Link.LOGIT: _sigmoid, Link.LOG: _exponential, Link.SOFTMAX: _softmax}
