"""Areas under the ROC and precision-recall curves, from binned scores with a proven error bound."""

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from daskboost.losses.base import Metric, Reduce, Rows
from daskboost.losses.row_losses import log_normalisers
from daskboost.losses.score_histogram import MOST_SPLIT, Distribution, refine_distributions
from daskboost.losses.sums import exact_sum, total_to_float

_TOLERANCE = 9.9e-5
_CLASSES_AT_ONCE = 8  # Bounds the size of a message.


def roc_terms(distribution: Distribution) -> tuple[np.ndarray, np.ndarray]:
    """Return each bin's part of the area, and how far the order of the rows inside it could move that part."""
    bins = distribution.bins
    if not distribution.negative_weight:
        return np.array([np.nan]), np.zeros(1)
    inside = 0.5 * bins.positives * bins.negatives
    return bins.positives * np.cumsum(bins.negatives) - inside, np.where(bins.are_ties, 0, inside)


def precision_terms(distribution: Distribution) -> tuple[np.ndarray, np.ndarray]:
    """Do as `roc_terms` does for average precision: the mean, over positive rows, of the precision at their score."""
    bins = distribution.bins
    hits, misses = bins.positives * distribution.positive_weight, bins.negatives * distribution.negative_weight
    hits_through, misses_through = np.cumsum(hits[::-1])[::-1], np.cumsum(misses[::-1])[::-1]
    hits_above, misses_above = np.append(hits_through[1:], 0), np.append(misses_through[1:], 0)
    tiny = np.finfo(float).tiny  # Makes the precision of no rows 1.
    tied = (hits_through + tiny) / (hits_through + misses_through + tiny)
    best = (hits_through + tiny) / (hits_through + misses_above + tiny)
    worst = (hits_above + tiny) / (hits_above + misses_through + tiny)
    ties = bins.are_ties
    precision = np.where(ties, tied, 0.5 * (best + worst))
    return bins.positives * precision, np.where(ties, 0, 0.5 * bins.positives * (best - worst))


@dataclass
class CurveArea(Metric):
    """The area under a curve. With several outputs it is the weighted mean over each class against the rest."""

    terms: Callable[[Distribution], tuple[np.ndarray, np.ndarray]]
    n_outputs: int

    def evaluate(self, reduce: Reduce) -> float:
        areas, weights = [], []
        for first in range(0, self.n_outputs, _CLASSES_AT_ONCE):
            classes = range(first, min(first + _CLASSES_AT_ONCE, self.n_outputs))
            for distribution in refine_distributions(
                reduce, functools.partial(self._scores, classes), self._doubtful_bins
            ):
                if np.isnan(distribution.bins.lows[0]):
                    return math.nan
                if distribution.positive_weight:
                    areas.append(total_to_float(exact_sum(self.terms(distribution)[0])))
                    weights.append(distribution.positive_weight)
        if not areas:
            return math.nan
        total = math.fsum(weights)
        return min(math.fsum(area * (weight / total) for area, weight in zip(areas, weights, strict=True)), 1.0)

    def _scores(self, classes: range, rows: Rows) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield for each class every row's score, and the share of its weight that is positive."""
        self.check_labels(rows)
        if self.n_outputs == 1:
            yield rows.margins[0], rows.labels
            return
        normalisers = log_normalisers(rows.margins)
        for k in classes:
            yield rows.margins[k] - normalisers, (rows.labels == k).astype(np.float64)

    def _doubtful_bins(self, distribution: Distribution) -> np.ndarray:
        """Return the worst bins, until the others hold half the tolerance, or none if the error is within it."""
        errors = self.terms(distribution)[1]
        if total_to_float(exact_sum(errors)) <= _TOLERANCE:
            return np.empty(0, np.intp)
        ascending = np.sort(errors)
        n_tolerated = int(np.searchsorted(np.cumsum(ascending), _TOLERANCE / 2))
        return np.flatnonzero(errors >= ascending[max(n_tolerated, len(errors) - MOST_SPLIT)])[-MOST_SPLIT:]
