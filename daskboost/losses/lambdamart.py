"""LambdaMART's gradients. Time is quadratic in a query's rows, and linear once the query is long."""

from typing import NamedTuple

import numpy as np

from daskboost.losses.base import Rows
from daskboost.losses.gradients import store
from daskboost.losses.ndcg import Queries, QueryOrder, gain_of_row, ideal_dcg, order_query, prepare_queries
from daskboost.runtime.jit import helper, kernel, subroutine
from daskboost.runtime.math import exp32, log
from daskboost.runtime.simd import N_LANES, exceeds, larger, load_lanes, repeated, store_lanes, sum_lanes

# A longer query takes every pair of its top rows, and a sample of the others in which a row has twice _N_GAPS partners.
_MOST_PAIRED_ROWS, _N_TOP_ROWS, _N_GAPS = 10_000, 64, 64
_WIDEST_SPREAD = 40.0  # Of a query's margins, for one exponential per row to serve all its pairs in float32.


BY_NDCG, BY_PRECISION, EQUALLY = range(3)


class PairWeights(NamedTuple):
    """How the pairs of a query are weighted."""

    kind: int  # One of the three above.
    truncation: int  # Of the ideal DCG that divides the gains. With 0 they are left as they are.
    by_distance: bool
    normalises: bool


class _QueryTable(NamedTuple):
    """One query's rows, as float32 arrays with room for the longest query and for padding.

    A pair weighs the difference of its gains, times what the better row would lose by falling to the other's rank or
    win by rising to it. That is a difference of their `falling` or of their `rising` discounts.
    """

    gains: np.ndarray  # divided by the query's ideal DCG, or by its number of relevant rows
    falling: np.ndarray  # These two are at each row's present rank. They are equal for NDCG.
    rising: np.ndarray
    margins: np.ndarray  # less the query's highest
    odds: np.ndarray  # the exponentials of `margins`
    gradients: np.ndarray
    hessians: np.ndarray


def lambda_gradients(rows: Rows, out: np.ndarray, gains: tuple[float, ...], pairs: PairWeights) -> None:
    """Write each row's gradient and hessian to `out` (2 * n_rows,)."""
    queries, order = prepare_queries(rows, gains, "A ranking objective")
    table = _QueryTable._make(np.zeros((len(_QueryTable._fields), len(order.rows)), np.float32))
    out[:] = 0
    _lambdas(queries, rows.weights, order, table, pairs, out)


@kernel
def _lambdas(
    queries: Queries,
    weights: np.ndarray | None,
    order: QueryOrder,
    table: _QueryTable,
    pairs: PairWeights,
    out: np.ndarray,
) -> None:
    for query in range(len(queries.starts) - 1):
        count = order_query(queries, query, weights, order)
        listed, margins = order.rows[:count], order.margins[:count]
        ideal = ideal_dcg(queries, listed, pairs.truncation) if pairs.truncation else 1.0
        if pairs.kind == BY_PRECISION:
            ideal = float(count - order.counts[0])
        if count < 2 or ideal == 0:
            continue
        highest = order.falling[0]
        spread = highest - order.falling[count - 1]
        is_sampled = count > _MOST_PAIRED_ROWS
        if is_sampled:  # The table then lists the rows by rank, not by label.
            for i in range(count):
                order.spare[i] = listed[order.places[i]]
            listed, margins = order.spare[:count], order.falling[:count]
        n_relevant = reciprocals = 0.0
        for i in range(count):
            table.gains[i] = gain_of_row(queries, listed[i]) / ideal
            table.margins[i] = margins[i] - highest
            place = np.uint64(i) if is_sampled else order.places[i]
            table.falling[place] = table.rising[place] = queries.discounts[i]
            if pairs.kind == BY_PRECISION:
                relevance = gain_of_row(queries, listed[place])
                n_relevant, reciprocals = n_relevant + relevance, reciprocals + relevance / (i + 1)
                table.falling[place] = n_relevant / (i + 1) - reciprocals
                table.rising[place] = (n_relevant + 1) / (i + 1) - reciprocals
        by_distance, are_equal = pairs.by_distance and spread > 0, pairs.kind == EQUALLY
        if is_sampled:
            total = _add_sampled_pairs(table, count, by_distance, are_equal)
        else:
            total = _add_pairs(table, margins, spread > _WIDEST_SPREAD, by_distance, are_equal)
        factor = 1.0
        if pairs.normalises and total > 0:
            # FastTree's shape, on the scale of LightGBM's and XGBoost's, so that their penalties mean the same here.
            factor = 2 * (log(1 + total) / total if total > 1e-8 else 1.0)
        for i in range(count):
            store(out, weights, listed[i], table.gradients[i] * factor, table.hessians[i] * factor)


@helper
def _add_pairs(table: _QueryTable, scores: np.ndarray, is_wide: bool, by_distance: bool, are_equal: bool) -> float:
    """Fill in gradients and hessians from every pair of rows, which are by rising gain, and return 4 Σ lambda.

    `scores` are the rows' margins in float64. `is_wide` says that they spread too far for the table's own.
    """
    gains, falling, rising, margins, odds, gradients, hessians = table
    count, zero = len(scores), repeated(0)
    for i in range(count):
        odds[i], gradients[i], hessians[i] = exp32(margins[i]), 0, 0
    for i in range(count, count + N_LANES):  # Padding: a row whose gain is not lower adds nothing.
        gains[i], falling[i], rising[i], odds[i], margins[i] = gains[count - 1], 0, 0, 1, 0
    n_lower, total = 0, 0.0
    for high in range(count):
        while gains[n_lower] < gains[high]:
            n_lower += 1
        if n_lower == 0:
            continue
        if is_wide:  # Measure from this row instead of from the query's top.
            for i in range(n_lower):
                margins[i] = scores[i] - scores[high]
                odds[i] = exp32(min(margins[i], np.float32(_WIDEST_SPREAD)))
            margins[high], odds[high] = 0, 1
        gain, from_above, from_below = repeated(gains[high]), repeated(falling[high]), repeated(rising[high])
        high_odds, margin = repeated(odds[high]), repeated(margins[high])
        pull = curvature = zero
        for low in range(0, n_lower, N_LANES):
            if are_equal:
                change = exceeds(gain, load_lanes(gains, low))
            else:
                gap = larger(from_above - load_lanes(falling, low), load_lanes(rising, low) - from_below)
                change = larger(gain - load_lanes(gains, low), zero) * gap
            if by_distance:
                distance = margin - load_lanes(margins, low)
                change = change / (repeated(0.01) + larger(distance, zero - distance))
            low_odds = load_lanes(odds, low)
            share = repeated(1) / (high_odds + low_odds)
            gradient = low_odds * share * change
            hessian = high_odds * share * gradient
            store_lanes(gradients, low, load_lanes(gradients, low) + gradient)
            store_lanes(hessians, low, load_lanes(hessians, low) + hessian)
            pull, curvature = pull + gradient, curvature + hessian
        gradients[high] -= sum_lanes(pull)
        hessians[high] += sum_lanes(curvature)
        total += sum_lanes(pull)
    return 4 * total


@subroutine
def _add_sampled_pairs(table: _QueryTable, count: int, by_distance: bool, are_equal: bool) -> float:
    """Do as `_add_pairs` does, in linear time, for rows that are listed by rank.

    The top rows, whose pairs matter most, meet every other row. The rest stand in a ring, and each meets those at
    _N_GAPS evenly spaced distances on either side. Such a pair stands for all the pairs at the distances around it.
    """
    for i in range(count):
        table.gradients[i] = table.hessians[i] = 0
    total, n_others = 0.0, count - _N_TOP_ROWS
    for top in range(_N_TOP_ROWS):
        gradient = hessian = 0.0
        for other in range(top + 1, count):
            pull, curvature = _add_pair(table, top, other, 1.0, by_distance, are_equal)
            gradient, hessian, total = gradient + pull, hessian + curvature, total + abs(pull)
        table.gradients[top] += gradient
        table.hessians[top] += hessian
    spacing = (n_others - 1) / (2 * _N_GAPS)
    for number in range(_N_GAPS):
        gap = 1 + int((number + 0.5) * spacing)
        for row in range(_N_TOP_ROWS, count):
            other = row + gap if row + gap < count else row + gap - n_others
            pull, curvature = _add_pair(table, row, other, spacing, by_distance, are_equal)
            table.gradients[row] += pull
            table.hessians[row] += curvature
            total += abs(pull)
    return 4 * total


@helper
def _add_pair(
    table: _QueryTable, row: int, other: int, weight: float, by_distance: bool, are_equal: bool
) -> tuple[float, float]:
    """Add a pair's gradient and hessian to those of `other`, and return the ones that `row` is due."""
    gain = table.gains[row] - table.gains[other]
    if gain == 0:
        return 0.0, 0.0
    lead = table.margins[row] - table.margins[other]
    high, low = (row, other) if gain > 0 else (other, row)
    gap = max(table.falling[high] - table.falling[low], table.rising[low] - table.rising[high])
    change = (weight if gain > 0 else -weight) if are_equal else weight * gain * gap
    if by_distance:
        change /= 0.01 + abs(lead)
    odds = exp32(min(lead if gain > 0 else -lead, np.float32(_WIDEST_SPREAD)))  # Of the pair being in order.
    gradient = -change / (1 + odds)
    hessian = abs(gradient) * odds / (1 + odds)
    table.gradients[other] -= gradient
    table.hessians[other] += hessian
    return gradient, hessian
