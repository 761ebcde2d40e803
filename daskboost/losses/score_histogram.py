"""The distribution of scores over all shards, in bounded memory: a histogram whose bins can be split on demand.

Each bin knows its least and greatest score, so a bin of ties is seen to be exact. Weights are rounded to integers, in
units of 2**-61 of their class's total, so that they add up to the same bits in any order.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from daskboost.losses.base import Reduce, Rows
from daskboost.losses.sums import add_totals, total_to_float, weighted_totals
from daskboost.runtime.jit import kernel

_MOST_BINS = 2**14  # For one distribution in one pass: half a megabyte, and enough for most AUCs to need no more.
MOST_SPLIT = _MOST_BINS // 8  # The bins that one pass can split.
_NARROWEST = 1e-300  # Scores closer than this count as tied.

# Gives, for each of several distributions, every row's score and the share of its weight that is positive.
Scorer = Callable[[Rows], Iterator[tuple[np.ndarray, np.ndarray]]]


class Bins(NamedTuple):
    """Occupied bins in ascending order, as float64 arrays. Weights are shares of their class's total."""

    lows: np.ndarray
    highs: np.ndarray
    positives: np.ndarray
    negatives: np.ndarray

    @property
    def are_ties(self) -> np.ndarray:
        return self.highs - self.lows < _NARROWEST


class Distribution(NamedTuple):
    bins: Bins
    positive_weight: float
    negative_weight: float


class _Extent(NamedTuple):
    n_rows: int
    low: float
    high: float
    totals: tuple[int, ...]  # Of the positive weight, and of all weight.


class _Request(NamedTuple):
    """Ranges of scores, each to be divided evenly."""

    lows: np.ndarray
    highs: np.ndarray
    bins_each: int
    positive_unit: float
    negative_unit: float


class _Directory(NamedTuple):
    """An even grid over a request's ranges, by which a score finds its range."""

    n_ended: np.ndarray  # int64: entry c counts the ranges that end before cell c
    cells_per_unit: float
    bins_per_unit: np.ndarray  # float64, for each range


class _Table(NamedTuple):
    """The bins of a request, with two entries for each in both arrays."""

    sums: np.ndarray  # int64: the positive weight, and the negative
    ends: np.ndarray  # float64: minus the least score, and the greatest, so that both join by a maximum


def refine_distributions(
    reduce: Reduce, scorer: Scorer, choose: Callable[[Distribution], np.ndarray]
) -> list[Distribution]:
    """Split the bins that `choose` names, one exchange at a time, until it names none.

    It gives ascending indices, at most MOST_SPLIT, of bins that are not ties. It is not asked about a distribution
    with a non-finite score or with no weight, whose one bin has NaN ends.
    """
    extents = reduce(functools.partial(_find_extents, scorer), _join_extents)
    distributions = [_whole(extent) for extent in extents]
    while True:
        chosen = [choose(d) if np.isfinite(d.bins.lows[0]) else np.empty(0, np.intp) for d in distributions]
        if not any(map(len, chosen)):
            return distributions
        requests = [_request(d, split, extents[0].n_rows) for d, split in zip(distributions, chosen, strict=True)]
        tables = reduce(functools.partial(_count, scorer, requests), _join_tables)
        distributions = [_refined(*parts) for parts in zip(distributions, chosen, tables, strict=True)]


def label_quantile(reduce: Reduce, alpha: float) -> float:
    """Return the least label at which the cumulative weight reaches the share `alpha` of the total."""
    return label_quantiles(reduce, [alpha]).item()


def label_quantiles(reduce: Reduce, alphas: Sequence[float]) -> np.ndarray:
    """Return `label_quantile` for each of `alphas`, from the same few passes."""

    def positions(bins: Bins) -> np.ndarray:
        cumulative = np.cumsum(bins.positives)
        return np.searchsorted(cumulative, np.multiply(alphas, cumulative[-1]) * (1 - 1e-12))

    def choose(distribution: Distribution) -> np.ndarray:
        indices = np.unique(positions(distribution.bins))
        return indices[~distribution.bins.are_ties[indices]][:MOST_SPLIT]

    bins = refine_distributions(reduce, _labels_as_scores, choose)[0].bins
    return bins.lows[positions(bins)]


def _labels_as_scores(rows: Rows) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    yield rows.labels, np.ones(len(rows.labels))


def _find_extents(scorer: Scorer, rows: Rows) -> list[_Extent]:
    extents = []
    for scores, shares in scorer(rows):
        if rows.weights is not None and not rows.weights.all():
            scores = scores[rows.weights > 0]
        low, high = scores.min(initial=np.inf) + 0.0, scores.max(initial=-np.inf) + 0.0
        extents.append(_Extent(len(scores), low, high, weighted_totals(shares, rows.weights)))
    return extents


def _join_extents(first: list[_Extent], second: list[_Extent]) -> list[_Extent]:
    return [_join_extent(a, b) for a, b in zip(first, second, strict=True)]


def _join_extent(a: _Extent, b: _Extent) -> _Extent:
    low, high = np.minimum(a.low, b.low), np.maximum(a.high, b.high)  # Unlike min and max, these keep a NaN.
    return _Extent(a.n_rows + b.n_rows, low, high, add_totals(a.totals, b.totals))


def _whole(extent: _Extent) -> Distribution:
    """Return a distribution with all its scores in one bin."""
    positive_total, total = extent.totals
    positive, negative = total_to_float(positive_total), total_to_float(total - positive_total)
    ends = (extent.low, extent.high) if np.isfinite(float(extent.high) - float(extent.low)) else (np.nan, np.nan)
    return Distribution(Bins(*np.array([*ends, positive > 0, negative > 0])[:, None]), positive, negative)


def _request(distribution: Distribution, chosen: np.ndarray, n_rows: int) -> _Request:
    bins, *weights = distribution
    bins_each = max(min(_MOST_BINS, 8 * n_rows) // max(len(chosen), 1), 8)
    positive_unit, negative_unit = (2.0**61 / weight if weight > 1e-280 else 0.0 for weight in weights)
    return _Request(bins.lows[chosen], bins.highs[chosen], bins_each, positive_unit, negative_unit)


def _count(scorer: Scorer, requests: list[_Request], rows: Rows) -> list[_Table]:
    tables = []
    for (scores, shares), request in zip(scorer(rows), requests, strict=True):
        n_bins = len(request.lows) * request.bins_each
        table = _Table(np.zeros(2 * n_bins, np.int64), np.full(2 * n_bins, -np.inf))
        if n_bins:
            _fill(scores, shares, rows.weights, request, _directory(request), table)
        tables.append(table)
    return tables


def _directory(request: _Request) -> _Directory:
    n_cells = min(8 * len(request.lows), _MOST_BINS)
    scale = n_cells / (request.highs[-1] - request.lows[0])
    last_cells = ((request.highs - request.lows[0]) * scale).astype(np.int64)
    n_ended = np.bincount(last_cells + 1, minlength=n_cells + 2).cumsum()
    return _Directory(n_ended, scale, request.bins_each / (request.highs - request.lows))


def _join_tables(first: list[_Table], second: list[_Table]) -> list[_Table]:
    return [_Table(a.sums + b.sums, np.maximum(a.ends, b.ends)) for a, b in zip(first, second, strict=True)]


def _refined(distribution: Distribution, chosen: np.ndarray, table: _Table) -> Distribution:
    """Return `distribution` with its `chosen` bins replaced by the occupied ones of `table`."""
    sums, ends = table
    used = 2 * np.flatnonzero(ends[::2] > -np.inf)
    bins = Bins(0.0 - ends[used], ends[used + 1], sums[used] * 2.0**-61, sums[used + 1] * 2.0**-61)
    if len(chosen) < len(distribution.bins.lows):
        kept = [np.delete(column, chosen) for column in distribution.bins]
        places = np.searchsorted(kept[0], bins.lows)
        bins = Bins(*(np.insert(old, places, new) for old, new in zip(kept, bins, strict=True)))
    return distribution._replace(bins=bins)


@kernel
def _fill(
    scores: np.ndarray,
    shares: np.ndarray,
    weights: np.ndarray | None,
    request: _Request,
    directory: _Directory,
    table: _Table,
) -> None:
    """Add to `table` the rows whose scores lie in the request's ranges. `shares` of their weights are positive."""
    (lows, highs, bins_each, positive_unit, negative_unit), (sums, ends) = request, table
    one = np.uint64(1)
    lowest, highest = lows[0], highs[-1]
    for i in range(len(scores)):
        score, weight = scores[i], 1.0
        if weights is not None:
            weight = weights[i]
        if not (lowest <= score <= highest and weight > 0):
            continue
        found = np.uint64(0)
        if len(lows) > 1:  # Find the first range that ends at or after the score.
            entry = np.uint64(np.int64((score - lowest) * directory.cells_per_unit))
            found, last = np.uint64(directory.n_ended[entry]), np.uint64(directory.n_ended[entry + one])
            while found < last:
                middle = (found + last) >> one
                found, last = (middle + one, last) if highs[middle] < score else (found, middle)
            if score < lows[found]:
                continue
        offset = min(int((score - lows[found]) * directory.bins_per_unit[found]), bins_each - 1)
        cell = np.uint64(2 * (np.int64(found) * bins_each + offset))
        sums[cell] += np.int64(weight * shares[i] * positive_unit)
        sums[cell + one] += np.int64(weight * (1 - shares[i]) * negative_unit)
        ends[cell] = ends[cell] if ends[cell] > -score else -score
        ends[cell + one] = ends[cell + one] if ends[cell + one] > score else score
