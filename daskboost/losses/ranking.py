"""LambdaMART's gradients and NDCG. Memory follows the longest query's rows, and so does time once it is long."""

import functools
from dataclasses import dataclass

import numpy as np

from daskboost.losses.base import OnePassMetric, Rows
from daskboost.losses.gradients import store
from daskboost.losses.links import logarithms
from daskboost.losses.sums import weighted_totals
from daskboost.runtime.jit import helper, kernel, subroutine
from daskboost.runtime.math import exp32, log
from daskboost.runtime.simd import N_LANES, exceeds, larger, load_lanes, repeated, store_lanes, sum_lanes

DEFAULT_GAINS = tuple(2.0**label - 1 for label in range(32))

# A longer query takes every pair of its top rows, and a sample of the others in which a row has twice _N_GAPS partners.
_MOST_PAIRED_ROWS, _N_TOP_ROWS, _N_GAPS = 10_000, 64, 64
_MOST_COUNTED_ROWS = 2048  # Up to here, ranking by counting is faster than merging.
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
    longest = int(np.diff(rows.query_starts).max())
    room = longest + 2 * N_LANES
    discounts = _discounts(1 << room.bit_length())
    indices, counts = np.empty((4, room), np.uint64), np.empty(len(gains) + 1, np.int64)
    working = indices, np.empty((2, room)), np.empty(room, np.float32), counts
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
    keys: np.ndarray,
    counts: np.ndarray,
) -> int:
    """Count a query's rows of positive weight, and list them by rising label in ``indices[0]``.

    ``scores[0]`` gets their margins, ``scores[1]`` the same in falling order, and ``indices[1]`` where each of those is
    in the list. Both sorts are stable, so of two tied rows the less relevant ranks first.
    """
    top = len(counts) - 2
    for label in range(len(counts)):
        counts[label] = 0
    for row in range(np.uint64(start), np.uint64(stop)):
        if weights is None or weights[row] > 0:
            counts[_grade(labels[row], top) + np.uint64(1)] += 1
    for label in range(top + 1):
        counts[label + 1] += counts[label]
    for row in range(np.uint64(start), np.uint64(stop)):
        if weights is None or weights[row] > 0:
            grade = _grade(labels[row], top)
            place = np.uint64(counts[grade])
            counts[grade] += 1
            indices[0, place], scores[0, place] = row, margins[row]
    if counts[top] > _MOST_COUNTED_ROWS:
        _merge_falling(scores[0, : counts[top]], indices[1], indices[2], scores[1])
    else:
        _sort_falling(scores[0, : counts[top]], keys, indices, scores)
    return counts[top]


@helper
def _sort_falling(listed: np.ndarray, keys: np.ndarray, indices: np.ndarray, scores: np.ndarray) -> None:
    """Rank rows by counting the higher ones in float32, then mend the few near ties in float64.

    This is quadratic, as the pairs are, but has no branch to mispredict.
    """
    count = len(listed)
    places, taken, ranks, ordered = indices[1], indices[2], indices[3], scores[1]
    for i in range(count):
        key = np.float32(listed[i] - listed[0])
        keys[i], taken[i] = key if key == key else -np.inf, 0
    for i in range(count, count + 2 * N_LANES):
        keys[i] = -np.inf
    for i in range(count):
        key, higher = repeated(keys[i]), repeated(0)
        for j in range(0, count, 2 * N_LANES):
            higher = higher + (exceeds(load_lanes(keys, j), key) + exceeds(load_lanes(keys, j + N_LANES), key))
        ranks[i] = np.int32(sum_lanes(higher))
    for i in range(count):
        rank = ranks[i]
        position = rank + taken[rank]
        taken[rank] += np.uint64(1)
        places[position], ordered[position] = i, listed[i]
    for i in range(1, count):
        while i > 0 and ordered[i] > ordered[i - 1]:
            ordered[i], ordered[i - 1], places[i], places[i - 1] = ordered[i - 1], ordered[i], places[i - 1], places[i]
            i -= 1


@subroutine
def _merge_falling(listed: np.ndarray, places: np.ndarray, spare: np.ndarray, ordered: np.ndarray) -> None:
    """A stable merge sort. `ordered` gets the scores in falling order, and `places` where each is in `listed`."""
    count, width = len(listed), 1
    for i in range(count):
        places[i] = i
    while width < count:
        for start in range(0, count, 2 * width):
            middle, stop = min(start + width, count), min(start + 2 * width, count)
            left, right = start, middle
            for i in range(start, stop):
                takes_right = right < stop and (left == middle or listed[places[right]] > listed[places[left]])
                spare[i] = places[right if takes_right else left]
                left, right = left + (not takes_right), right + takes_right
        for i in range(count):
            places[i] = spare[i]
        width *= 2
    for i in range(count):
        ordered[i] = listed[places[i]]


@helper
def _grade(label: float, top: int) -> np.uint64:
    """A label as an index that cannot leave its table."""
    return min(np.uint64(np.int64(label)), np.uint64(top))


@helper
def _ideal_dcg(listed: np.ndarray, labels: np.ndarray, gains: np.ndarray, discounts: np.ndarray, top: int) -> float:
    total = 0.0
    for position in range(min(len(listed), top)):
        total += gains[_grade(labels[listed[len(listed) - 1 - position]], len(gains) - 1)] * discounts[position]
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
    keys: np.ndarray,
    counts: np.ndarray,
    truncation: int,
    score_without_gain: float,
    out: np.ndarray,
    out_weights: np.ndarray,
) -> None:
    for query in range(len(out)):
        count = _arrange(starts[query], starts[query + 1], labels, margins, weights, indices, scores, keys, counts)
        listed = indices[0, :count]
        dcg = tied_gain = tied_discount = n_tied = weight = 0.0
        for position in range(count):
            row = listed[indices[1, position]]
            tied_gain += gains[_grade(labels[row], len(gains) - 1)]
            tied_discount += discounts[position] if position < truncation else 0.0
            n_tied += 1
            if position + 1 == count or scores[1, position + 1] != scores[1, position]:
                dcg += tied_gain / n_tied * tied_discount
                tied_gain = tied_discount = n_tied = 0.0
                if position >= truncation:
                    break
        for i in range(count):
            weight += 1.0 if weights is None else weights[listed[i]]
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
    keys: np.ndarray,
    counts: np.ndarray,
    table: np.ndarray,
    truncation: int,
    by_distance: bool,
    normalise: bool,
    out: np.ndarray,
) -> None:
    for query in range(len(starts) - 1):
        count = _arrange(starts[query], starts[query + 1], labels, margins, weights, indices, scores, keys, counts)
        listed = indices[0, :count]
        ideal = _ideal_dcg(listed, labels, gains, discounts, truncation) if truncation else 1.0
        if count < 2 or ideal == 0:
            continue
        highest = scores[1, 0]
        spread = highest - scores[1, count - 1]
        is_sampled = count > _MOST_PAIRED_ROWS
        if is_sampled:  # The table then lists the rows by rank, not by label.
            for i in range(count):
                indices[2, i] = listed[indices[1, i]]
            listed = indices[2, :count]
        for i in range(count):
            table[_GAIN, i] = gains[_grade(labels[listed[i]], len(gains) - 1)] / ideal
            table[_DISCOUNT, np.uint64(i) if is_sampled else indices[1, i]] = discounts[i]
            table[_MARGIN, i] = scores[np.int64(is_sampled), i] - highest
        if is_sampled:
            total = _add_sampled_pairs(table, count, by_distance and spread > 0)
        else:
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


@subroutine
def _add_sampled_pairs(table: np.ndarray, count: int, by_distance: bool) -> float:
    """Like `_add_pairs`, in linear time, for rows that are listed by rank.

    The top rows, whose pairs matter most, meet every other row. The rest stand in a ring, and each meets those at
    _N_GAPS evenly spaced distances on either side. Such a pair stands for all the pairs at the distances around it.
    """
    for i in range(count):
        table[_GRADIENT, i] = table[_HESSIAN, i] = 0
    total, n_others = 0.0, count - _N_TOP_ROWS
    for top in range(_N_TOP_ROWS):
        gradient = hessian = 0.0
        for other in range(top + 1, count):
            pull, curvature = _add_pair(table, top, other, 1.0, by_distance)
            gradient, hessian, total = gradient + pull, hessian + curvature, total + abs(pull)
        table[_GRADIENT, top] += gradient
        table[_HESSIAN, top] += hessian
    spacing = (n_others - 1) / (2 * _N_GAPS)
    for number in range(_N_GAPS):
        gap = 1 + int((number + 0.5) * spacing)
        for row in range(_N_TOP_ROWS, count):
            other = row + gap if row + gap < count else row + gap - n_others
            pull, curvature = _add_pair(table, row, other, spacing, by_distance)
            table[_GRADIENT, row] += pull
            table[_HESSIAN, row] += curvature
            total += abs(pull)
    return 4 * total


@helper
def _add_pair(table: np.ndarray, row: int, other: int, weight: float, by_distance: bool) -> tuple[float, float]:
    """Add a pair's gradient and hessian to those of `other`, and return the ones that `row` is due."""
    gain = table[_GAIN, row] - table[_GAIN, other]
    if gain == 0:
        return 0.0, 0.0
    lead = table[_MARGIN, row] - table[_MARGIN, other]
    change = weight * gain * abs(table[_DISCOUNT, row] - table[_DISCOUNT, other])
    if by_distance:
        change /= 0.01 + abs(lead)
    odds = exp32(min(lead if gain > 0 else -lead, np.float32(_WIDEST_SPREAD)))  # Of the pair being in order.
    gradient = -change / (1 + odds)
    hessian = abs(gradient) * odds / (1 + odds)
    table[_GRADIENT, other] -= gradient
    table[_HESSIAN, other] += hessian
    return gradient, hessian
