"""Harrell's concordance index, from a sample of bounded size that does not depend on how the rows are divided."""

import functools
import math
import operator
from dataclasses import dataclass

import numpy as np

from daskboost.losses.base import Metric, Reduce, Rows
from daskboost.runtime.jit import kernel
from daskboost.runtime.randomness import CONCORDANCE, stream, uniforms

MOST_COMPARED_ROWS = 100_000  # The index of this many has a standard error of about 0.001.


@dataclass
class Concordance(Metric):
    """Of the pairs of rows whose order in time is known, the share that the margins have in that order.

    A tie counts half, and a pair weighs the product of its rows' weights.
    """

    def evaluate(self, reduce: Reduce) -> float:
        share = MOST_COMPARED_ROWS / reduce(_count_rows, operator.add)
        pieces = sorted(reduce(functools.partial(_sample, share), operator.add), key=operator.itemgetter(0))
        lowers, uppers, margins, weights = np.concatenate([table for _, table in pieces], axis=1)
        if not len(margins) or np.isnan(margins).any():
            return math.nan
        # A row that was censored at some time has outlived those that failed at that time.
        starts = np.where(lowers < uppers, np.nextafter(lowers, np.inf), lowers)
        by_start, by_end = np.argsort(starts, kind="stable"), np.argsort(uppers, kind="stable")
        ranks = np.unique(margins, return_inverse=True)[1]
        n_earlier = uppers[by_end].searchsorted(starts[by_start])
        right, total = _count_pairs(by_start, by_end, n_earlier, ranks, weights, np.zeros(len(ranks) + 1))
        return right / total if total else math.nan


def _count_rows(rows: Rows) -> int:
    return rows.n_rows if rows.weights is None else int(np.count_nonzero(rows.weights))


def _sample(share: float, rows: Rows) -> list[tuple[int, np.ndarray]]:
    """Return the first row's index, and the bounds, margins and weights of the drawn rows as (4, n_drawn)."""
    weights = np.ones(rows.n_rows) if rows.weights is None else rows.weights
    drawn = np.flatnonzero((uniforms(stream(0, CONCORDANCE, 0), rows.first_row, rows.n_rows) < share) & (weights > 0))
    return [(rows.first_row, np.vstack([rows.labels[:, drawn], rows.margins[:, drawn], weights[drawn]]))]


@kernel
def _count_pairs(
    by_start: np.ndarray,
    by_end: np.ndarray,
    n_earlier: np.ndarray,
    ranks: np.ndarray,
    weights: np.ndarray,
    sums: np.ndarray,
) -> tuple[float, float]:
    """Return the weight of the pairs that are in the right order, and of all.

    Row ``by_start[i]`` has outlived the first ``n_earlier[i]`` of `by_end`. `sums` is zero, and becomes a Fenwick tree
    of those rows' weights, by the `ranks` of their margins.
    """
    right = total = ended = 0.0
    n_ended = 0
    for i in range(len(by_start)):
        for row in by_end[n_ended : n_earlier[i]]:
            place, ended = ranks[row] + 1, ended + weights[row]
            while place < len(sums):
                sums[place] += weights[row]
                place += place & -place
        row, n_ended = by_start[i], n_earlier[i]
        total += weights[row] * ended
        for place in (ranks[row], ranks[row] + 1):  # Half of those below, and half of those that are not above.
            while place > 0:
                right += 0.5 * weights[row] * sums[place]
                place -= place & -place
    return right, total
