"""NDCG and average precision, and the ordering of each query's rows that they share with LambdaMART.

Memory follows the longest query.
"""

import functools
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from daskboost.losses.base import OnePassMetric, Rows
from daskboost.losses.links import Labels, logarithms
from daskboost.losses.sums import weighted_totals
from daskboost.runtime.jit import helper, kernel, subroutine
from daskboost.runtime.simd import N_LANES, exceeds, load_lanes, repeated, sum_lanes

DEFAULT_GAINS = tuple(2.0**label - 1 for label in range(32))
BINARY_GAINS, BINARY_LABELS = (0.0, 1.0), Labels("0 or 1", 0, 1, integers=True)
_MOST_COUNTED_ROWS = 2048  # Up to here, ranking by counting is faster than merging.


class Queries(NamedTuple):
    """One shard's rows. Their weights go beside them, since Numba drops a test for None only on an argument."""

    starts: np.ndarray  # int64 (n_queries + 1,)
    labels: np.ndarray  # float64 (n_rows,)
    margins: np.ndarray  # float64 (n_rows,)
    gains: np.ndarray  # float64, by label
    discounts: np.ndarray  # float64, by position


class QueryOrder(NamedTuple):
    """One query's rows of positive weight, as `order_query` leaves them. There is room for the longest query."""

    rows: np.ndarray  # uint64: by rising label
    margins: np.ndarray  # float64: those of `rows`
    falling: np.ndarray  # float64: the same margins, from the highest down
    places: np.ndarray  # uint64: where each of `falling` is in `rows`
    spare: np.ndarray  # uint64: scratch, like the rest
    ranks: np.ndarray  # uint64
    keys: np.ndarray  # float32
    counts: np.ndarray  # int64 (n_labels + 1,): how many rows have each label or a lower one


@dataclass
class QueryMetric(OnePassMetric):
    """NDCG or average precision, over all orders of tied rows. A query weighs the mean of its rows' weights."""

    gains: tuple[float, ...]
    truncation: int
    score_without_gain: float = 1.0
    is_precision: bool = False

    def per_block(self, rows: Rows) -> tuple[int, int]:
        self.check_labels(rows)
        queries, order = prepare_queries(rows, self.gains, f"eval_metric {self.name!r}")
        scores, weights = np.zeros((2, len(queries.starts) - 1))
        _score_queries(
            queries, rows.weights, order, self.truncation, self.score_without_gain, self.is_precision, scores, weights
        )
        return weighted_totals(scores, weights)


def prepare_queries(rows: Rows, gains: tuple[float, ...], user: str) -> tuple[Queries, QueryOrder]:
    """Return a shard's queries, and room to order any of them. `user` names the objective or metric in errors."""
    if rows.query_starts is None:
        raise ValueError(f"{user} needs qid: pass the query of each row, for evaluation sets too.")
    room = int(np.diff(rows.query_starts).max()) + 2 * N_LANES
    queries = Queries(
        rows.query_starts, rows.labels, rows.margins[0], np.array(gains), _discounts(1 << room.bit_length())
    )
    (listed, places, spare, ranks), (margins, falling) = np.empty((4, room), np.uint64), np.empty((2, room))
    keys, counts = np.empty(room, np.float32), np.empty(len(gains) + 1, np.int64)
    return queries, QueryOrder(listed, margins, falling, places, spare, ranks, keys, counts)


@functools.lru_cache(maxsize=4)
def _discounts(length: int) -> np.ndarray:
    return 1 / logarithms(np.arange(2.0, length + 2))


@kernel
def order_query(queries: Queries, query: int, weights: np.ndarray | None, order: QueryOrder) -> int:
    """Fill `order` for one query, and return the number of its rows of positive weight.

    Both sorts are stable, so of two tied rows the less relevant ranks first.
    """
    start, stop = np.uint64(queries.starts[query]), np.uint64(queries.starts[query + 1])
    labels, counts, top = queries.labels, order.counts, len(queries.gains) - 1
    for label in range(len(counts)):
        counts[label] = 0
    for row in range(start, stop):
        if weights is None or weights[row] > 0:
            counts[_grade(labels[row], top) + np.uint64(1)] += 1
    for label in range(top + 1):
        counts[label + 1] += counts[label]
    for row in range(start, stop):
        if weights is None or weights[row] > 0:
            grade = _grade(labels[row], top)
            place = np.uint64(counts[grade])
            counts[grade] += 1
            order.rows[place], order.margins[place] = row, queries.margins[row]
    if counts[top] > _MOST_COUNTED_ROWS:
        _merge_falling(order.margins[: counts[top]], order.places, order.spare, order.falling)
    else:
        _sort_falling(order.margins[: counts[top]], order)
    return counts[top]


@helper
def _sort_falling(listed: np.ndarray, order: QueryOrder) -> None:
    """Rank rows by counting the higher ones in float32, then mend the few near ties in float64.

    This is quadratic, as the pairs are, but has no branch to mispredict.
    """
    count = len(listed)
    places, ordered, taken, ranks, keys = order.places, order.falling, order.spare, order.ranks, order.keys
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
    """Merge sort stably. `ordered` gets the margins in falling order, and `places` where each is in `listed`."""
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
    """Return a label as an index that cannot leave its table."""
    return min(np.uint64(np.int64(label)), np.uint64(top))


@helper
def gain_of_row(queries: Queries, row: int) -> float:
    return queries.gains[_grade(queries.labels[row], len(queries.gains) - 1)]


@helper
def ideal_dcg(queries: Queries, listed: np.ndarray, truncation: int) -> float:
    """Return the best DCG that the rows `listed` by rising label can have."""
    total = 0.0
    for position in range(min(len(listed), truncation)):
        total += gain_of_row(queries, listed[len(listed) - 1 - position]) * queries.discounts[position]
    return total


@helper
def _tied_precisions(start: int, stop: int, n_tied: float, n_hits: float, n_above: float) -> float:
    """Sum the precision that a hit can expect at each of these positions, which start a tie with `n_hits` in it."""
    total, share = 0.0, (n_hits - 1) / max(n_tied - 1, 1.0)
    for position in range(start, stop):
        total += (n_above + 1 + (position - start) * share) / (position + 1)
    return total


@kernel
def _score_queries(
    queries: Queries,
    weights: np.ndarray | None,
    order: QueryOrder,
    truncation: int,
    score_without_gain: float,
    is_precision: bool,
    out: np.ndarray,
    out_weights: np.ndarray,
) -> None:
    """Write each query's score to `out`, and its weight to `out_weights`."""
    for query in range(len(out)):
        count = order_query(queries, query, weights, order)
        listed = order.rows[:count]
        total = gain_above = tied_gain = tied_discount = n_tied = weight = 0.0
        for position in range(count):
            tied_gain += gain_of_row(queries, listed[order.places[position]])
            tied_discount += queries.discounts[position] if position < truncation else 0.0
            n_tied += 1
            if position + 1 == count or order.falling[position + 1] != order.falling[position]:
                if is_precision:
                    first = position + 1 - int(n_tied)
                    tied_discount = _tied_precisions(
                        first, min(position + 1, truncation), n_tied, tied_gain, gain_above
                    )
                total, gain_above = total + tied_gain / n_tied * tied_discount, gain_above + tied_gain
                tied_gain = tied_discount = n_tied = 0.0
                if position >= truncation:
                    break
        for i in range(count):
            weight += 1.0 if weights is None else weights[listed[i]]
        ideal = min(count - order.counts[0], truncation) if is_precision else ideal_dcg(queries, listed, truncation)
        out[query] = total / ideal if ideal > 0 else score_without_gain
        out_weights[query] = weight / max(count, 1)
