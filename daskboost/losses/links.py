"""The two ends of a loss: links, which turn margins into responses and back, and the labels that it accepts."""

import enum
import math
import sys
from typing import NamedTuple

import numpy as np

from daskboost.runtime.jit import kernel
from daskboost.runtime.math import exp, log

_LEAST_PROBABILITY = 2.0**-52
_LEAST_MEAN = 1e-300


class Link(enum.Enum):
    IDENTITY = enum.auto()
    LOGIT = enum.auto()
    LOG = enum.auto()
    SOFTMAX = enum.auto()

    __hash__ = object.__hash__  # An enum's own runs Python, for each prediction.

    def response(self, margins: np.ndarray) -> np.ndarray:
        """Return responses in the shape of `margins`, which is (n_rows, n_classes) for softmax."""
        if (write := _RESPONSES.get(self)) is None:
            return margins
        margins, out = np.ascontiguousarray(margins, np.float64), np.empty(margins.shape)
        if out.ndim == 1 or write is _softmax:
            write(margins, out)
        else:
            write(margins.ravel(), out.ravel())
        return out

    def margin(self, responses: np.ndarray) -> np.ndarray:
        """Return the margins of (n,) responses, which are first moved inside the link's domain."""
        if self is Link.LOG:
            return logarithms(np.maximum(responses, _LEAST_MEAN))
        if self is Link.LOGIT:
            probabilities = np.clip(responses, _LEAST_PROBABILITY, 1 - _LEAST_PROBABILITY)
            return logarithms(probabilities / (1 - probabilities))
        return responses


def logarithms(values: np.ndarray) -> np.ndarray:
    """Return the natural logarithms of a vector. Unlike NumPy's, they have the same bits on every processor."""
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


class Labels(NamedTuple):
    """A range of labels, with the `text` that describes it in errors."""

    text: str
    low: float = -sys.float_info.max
    high: float = sys.float_info.max
    integers: bool = False

    def covers(self, other: Labels) -> bool:
        return self.low <= other.low and other.high <= self.high and (other.integers or not self.integers)

    def check(self, low: float, high: float, integers: bool, argument: str, user: str) -> None:
        """Refuse labels that run from `low` to `high` unless they are covered."""
        if not self.covers(Labels("", low, high, integers)):
            fractions = ", not all of them integers" if self.integers and not integers else ""
            raise ValueError(
                f"{user} needs labels that are {self.text}, "
                f"but {argument} has labels from {low:.10g} to {high:.10g}{fractions}."
            )

    def check_values(self, labels: np.ndarray, argument: str, user: str) -> None:
        """Do as `check` does for an array, in which NaN is a label that a row lacks."""
        low, high = np.fmin.reduce(labels, initial=math.inf), np.fmax.reduce(labels, initial=-math.inf)
        self.check(low, high, self.integers and not (np.floor(labels) < labels).any(), argument, user)


ANY_LABELS = Labels("finite numbers")
PROBABILITIES = Labels("in [0, 1]", 0, 1)
NON_NEGATIVE_LABELS = Labels("at least 0", 0)
POSITIVE_LABELS = Labels("above 0", math.ulp(0))


def indices(count: int, limited_by: str) -> Labels:
    """Return the labels 0 to ``count - 1``. Errors point to the option `limited_by`."""
    return Labels(f"integers from 0 to {count - 1} (see {limited_by})", 0, count - 1, integers=True)
