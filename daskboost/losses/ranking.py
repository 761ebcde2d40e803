"""LambdaMART's gradients and NDCG. Memory follows the longest query's rows, never its pairs."""

import functools
from dataclasses import dataclass

import numpy as np

from daskboost.jit import helper, kernel
from daskboost.losses.elementary import exp32, log
from daskboost.losses.gradients import store
from daskboost.losses.lanes import N_LANES, larger, load_lanes, repeated, store_lanes, sum_lanes
from daskboost.losses.links import logarithms
from daskboost.losses.metric import OnePassMetric
from daskboost.losses.rows import Rows
from daskboost.losses.sums import weighted_totals

DEFAULT_GAINS = tuple(2.0**label - 1 for label in range(32))

_WIDEST_SPREAD = 40.0  # Of a query's margins, for one exponential per row to serve all its pairs in float32.
_GAIN, _DISCOUNT, _ODDS, _MARGIN, _GRADIENT, _HESSIAN = range(6)  # The rows of a query's table.


def lambda_gradients(
    rows: Rows, out: np.ndarray, gains: tuple[float, ...], truncation: int, by_distance: bool, normalise: bool
) -> None:
    """Write (g, h) pairs to flat `out`. A `truncation` of 0 leaves queries unnormalised, which optimises DCG."""
    query, room = _query_arguments(rows, gains, "objective 'rank:ndcg'")
    out[:] = 0
    _lambdas(*query, np.zeros((6, room), np.float32), truncation, by_distance, normalise, out)


@dataclass
class Ndcg(OnePassMetric):
    """Tied rows share their positions' discounts, as in scikit-learn. A query weighs the mean of its rows' weights."""

    gains: tuple[float, ...]
    truncation: int
    score_without_gain: float = 1.0

    def per_block(self, rows: Rows) -> tuple[int, int]:
        self.check_labels(rows)
        query, _ = _query_arguments(rows, self.gains, f"eval_metric {self.name!r}")
        scores, weights = np.zeros((2, len(query[0]) - 1))
        _ndcg(*query, self.truncation, self.score_without_gain, scores, weights)
        return weighted_totals(scores, weights)


def _query_arguments(rows: Rows, gains: tuple[float, ...], user: str) -> tuple[tuple, int]:
    """What both kernels start with, and the length of their working arrays."""
    if rows.query_starts is None:
        raise ValueError(f"{user} needs qid: pass the query of each row, for evaluation sets too.")
    room = int(np.diff(rows.query_starts).max()) + N_LANES
    discounts = _discounts(1 << room.bit_length())
    working = np.empty((3, room), np.uint64), np.empty((3, room)), np.empty(len(gains) + 1, np.int64)
    return (rows.query_starts, rows.labels, rows.margins[0], rows.weights, np.array(gains), discounts, *working), room


@functools.lru_cache(maxsize=4)
def _discounts(length: int) -> np.ndarray:
    return 1 / logarithms(np.arange(2.0, length + 2))


@kernel
def _arrange(
    start: int,
    stop: int,
    labels: np.ndarray,
    margins: np.ndarray,
    weights: np.ndarray | None,
    indices: np.ndarray,
    scores: np.ndarray,
    counts: np.ndarray,
) -> int:
    """Count a query's rows of positive weight, and list them by rising label in ``indices[0]``.

    ``scores[0]`` gets their margins, and ``indices[1]`` their places in that list by falling margin. Both sorts are
    stable, so of two tied rows the less relevant ranks first.
    """
    top = len(counts) - 2
    for label in range(len(counts)):
        counts[label] = 0
    for row in range(start, stop):
        if weights is None or weights[row] > 0:
            counts[min(np.uint64(labels[row]), np.uint64(top)) + np.uint64(1)] += 1
    for label in range(top + 1):
        counts[label + 1] += counts[label]
    for row in range(start, stop):
        if weights is None or weights[row] > 0:
            grade = min(np.uint64(labels[row]), np.uint64(top))
            place = np.uint64(counts[grade])
            counts[grade] += 1
            indices[0, place], scores[0, place] = row, margins[row]
    _sort_falling(counts[top], indices, scores)
    return counts[top]


@helper
def _sort_falling(count: int, indices: np.ndarray, scores: np.ndarray) -> None:
    """Rank short runs by counting, which vectorises, then merge them. The result is in row 1; row 2 is spare."""
    width, source = 64, 1
    n_merges = 0
    while width << n_merges < count:
        n_merges += 1
    source += n_merges & 1
    for start in range(0, count, width):
        run = scores[0, start : min(start + width, count)]
        for i in range(len(run)):
            indices[source, start + i] = start + i  # Stays in range even if NaN makes two ranks collide.
        for i in range(len(run)):
            score, rank = run[i], start
            for j in range(len(run)):
                rank += (run[j] > score) | ((run[j] == score) & (j < i))
            indices[source, np.uint64(rank)], scores[source, np.uint64(rank)] = start + i, score
    while width < count:
        keys, places, merged_keys, merged = scores[source], indices[source], scores[3 - source], indices[3 - source]
        for start in range(0, count, 2 * width):
            middle, stop = np.uint64(min(start + width, count)), np.uint64(min(start + 2 * width, count))
            left, right = np.uint64(start), middle
            for target in range(left, stop):
                from_right = (left == middle) | ((right < stop) & (keys[right] > keys[left]))
                taken = right if from_right else left
                merged_keys[target], merged[target] = keys[taken], places[taken]
                right += np.uint64(from_right)
                left += np.uint64(not from_right)
        width, source = 2 * width, 3 - source


@helper
def _gain(gains: np.ndarray, label: float) -> float:
    return gains[min(np.uint64(label), np.uint64(len(gains) - 1))]


@helper
def _ideal_dcg(listed: np.ndarray, labels: np.ndarray, gains: np.ndarray, discounts: np.ndarray, top: int) -> float:
    total = 0.0
    for position in range(min(len(listed), top)):
        total += _gain(gains, labels[listed[len(listed) - 1 - position]]) * discounts[position]
    return total


@kernel
def _ndcg(
    starts: np.ndarray,
    labels: np.ndarray,
    margins: np.ndarray,
    weights: np.ndarray | None,
    gains: np.ndarray,
    discounts: np.ndarray,
    indices: np.ndarray,
    scores: np.ndarray,
    counts: np.ndarray,
    truncation: int,
    score_without_gain: float,
    out: np.ndarray,
    out_weights: np.ndarray,
) -> None:
    for query in range(len(out)):
        count = _arrange(starts[query], starts[query + 1], labels, margins, weights, indices, scores, counts)
        listed = indices[0, :count]
        dcg = tied_gain = tied_discount = n_tied = weight = 0.0
        for position in range(count):
            row = listed[indices[1, position]]
            weight += 1.0 if weights is None else weights[row]
            tied_gain += _gain(gains, labels[row])
            tied_discount += discounts[position] if position < truncation else 0.0
            n_tied += 1
            if position + 1 == count or scores[1, position + 1] != scores[1, position]:
                dcg += tied_gain / n_tied * tied_discount
                tied_gain = tied_discount = n_tied = 0.0
        ideal = _ideal_dcg(listed, labels, gains, discounts, truncation)
        out[query] = dcg / ideal if ideal > 0 else score_without_gain
        out_weights[query] = weight / max(count, 1)


@kernel
def _lambdas(
    starts: np.ndarray,
    labels: np.ndarray,
    margins: np.ndarray,
    weights: np.ndarray | None,
    gains: np.ndarray,
    discounts: np.ndarray,
    indices: np.ndarray,
    scores: np.ndarray,
    counts: np.ndarray,
    table: np.ndarray,
    truncation: int,
    by_distance: bool,
    normalise: bool,
    out: np.ndarray,
) -> None:
    for query in range(len(starts) - 1):
        count = _arrange(starts[query], starts[query + 1], labels, margins, weights, indices, scores, counts)
        listed = indices[0, :count]
        ideal = _ideal_dcg(listed, labels, gains, discounts, truncation) if truncation else 1.0
        if count < 2 or ideal == 0:
            continue
        highest = scores[1, 0]
        spread = highest - scores[1, count - 1]
        for i in range(count):
            table[_GAIN, i] = _gain(gains, labels[listed[i]]) / ideal
            table[_DISCOUNT, indices[1, i]] = discounts[i]
            table[_MARGIN, i] = scores[0, i] - highest
        total = _add_pairs(table, scores[0, :count], spread > _WIDEST_SPREAD, by_distance and spread > 0)
        factor = 1.0
        if normalise and total > 0:
            factor = 10 * (log(1 + total) / total if total > 1e-8 else 1.0)
        for i in range(count):
            store(out, weights, listed[i], table[_GRADIENT, i] * factor, table[_HESSIAN, i] * factor)


@helper
def _add_pairs(table: np.ndarray, scores: np.ndarray, is_wide: bool, by_distance: bool) -> float:
    """Fill in gradients and hessians from every pair of rows, which are by rising gain. Returns 4 Σ lambda."""
    gains, discounts, odds, margins = table[_GAIN], table[_DISCOUNT], table[_ODDS], table[_MARGIN]
    gradients, hessians = table[_GRADIENT], table[_HESSIAN]
    count, zero = len(scores), repeated(0)
    for i in range(count):
        odds[i], gradients[i], hessians[i] = exp32(margins[i]), 0, 0
    for i in range(count, count + N_LANES):  # Padding: a row whose gain is not lower adds nothing.
        gains[i], discounts[i], odds[i], margins[i] = gains[count - 1], 0, 1, 0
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
        gain, discount = repeated(gains[high]), repeated(discounts[high])
        high_odds, margin = repeated(odds[high]), repeated(margins[high])
        pull = curvature = zero
        for low in range(0, n_lower, N_LANES):
            gap = discount - load_lanes(discounts, low)
            change = larger(gain - load_lanes(gains, low), zero) * larger(gap, zero - gap)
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
