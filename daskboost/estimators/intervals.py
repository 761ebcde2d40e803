"""Conformalised quantile regression (Romano, Patterson and Candès, 2019).

The outer two quantiles are moved apart, or together, by the amount at which they cover enough held-out rows.
"""

import functools
import math
from typing import Any

import numpy as np

from daskboost.data.inputs.targets import Targets
from daskboost.estimators.scoring import Predict, ScoredRows, check_columns
from daskboost.losses.base import Rows
from daskboost.losses.score_histogram import label_quantile
from daskboost.losses.sums import add_totals, ratio, total_to_float, weighted_totals


def find_widening(predict: Predict, coverage: float, rows: ScoredRows) -> float:
    """Return what to add on both sides, to cover a new row like these with a chance of at least `coverage`."""
    reduce = rows.reducer(functools.partial(_misses, predict))
    squares, total = reduce(_weight_totals, add_totals)
    n_rows = total_to_float(total) * ratio(total, squares) if squares else 0.0  # As many as the weights are worth.
    share = math.ceil(round(coverage * (n_rows + 1), 9)) / max(n_rows, 1.0)
    if not n_rows or share > 1 + 1e-9:
        raise ValueError(
            f"A coverage of {coverage:.10g} needs at least {math.ceil(round(coverage / (1 - coverage), 9))} held-out "
            f"rows, but there are {n_rows:.0f}. Give more, or a lower coverage."
        )
    return label_quantile(reduce, min(share, 1.0))


def _misses(predict: Predict, X: Any, targets: Targets) -> Rows:
    """Return rows whose labels say how far y lies outside the outer quantiles. Inside them it is negative."""
    check_columns(targets.labels, 1)
    quantiles = predict(X)
    misses = np.maximum(quantiles[:, 0] - targets.labels, targets.labels - quantiles[:, -1])
    return Rows(0, misses, targets.weights, None, misses[None])


def _weight_totals(rows: Rows) -> tuple[int, int]:
    return weighted_totals(np.ones(rows.n_rows) if rows.weights is None else rows.weights, rows.weights)


def widened(quantiles: np.ndarray, widening: float) -> np.ndarray:
    """Return (n, 2) bounds for rows of rising quantiles. Bounds that would pass each other meet in the middle."""
    low, high = quantiles[:, 0], quantiles[:, -1]
    middle = (low + high) / 2
    return np.stack([np.minimum(low - widening, middle), np.maximum(high + widening, middle)], axis=1)
