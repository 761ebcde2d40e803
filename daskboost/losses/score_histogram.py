"""The distribution of scores over all shards, in bounded memory: a histogram whose bins can be split on demand.

Each bin knows its least and greatest score, so a bin of ties is seen to be exact. Weights are rounded to integers, in
units of 2**-61 of their class's total, so that they add up to the same bits in any order.
"""

import functools
from collections.abc import Callable, Iterator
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


def refine_distributions(
    reduce: Reduce, scorer: Scorer, choose: Callable[[Distribution], np.ndarray]
) -> list[Distribution]:
    """Split the bins that `choose` names, one exchange at a time, until it names none.

    It gives ascending indices, at most MOST_SPLIT, of bins that are not ties. It is not asked about a distribution
    with a non-finite score or with no weight, whose one bin has NaN ends.
    """
    extents = reduce(functools.partial(_survey, scorer), _join_extents)
    distributions = [_whole(extent) for extent in extents]
    while True:
        chosen = [choose(d) if np.isfinite(d.bins.lows[0]) else np.empty(0, np.intp) for d in distributions]
        if not any(map(len, chosen)):
            return distributions
        requests = [_request(d, split, extents[0].n_rows) for d, split in zip(distributions, chosen, strict=True)]
        tables = reduce(functools.partial(_count, scorer, requests), _join_tables)
        distributions = [_refined(*parts) for parts in zip(distributions, chosen, tables, strict=True)]


def label_quantile(reduce: Reduce, level: float) -> float:
    """The least label at which the cumulative weight reaches `level` of the total."""

    def position(bins: Bins) -> int:
        cumulative = np.cumsum(bins.positives)
        return int(np.searchsorted(cumulative, level * cumulative[-1] * (1 - 1e-12)))

    def choose(distribution: Distribution) -> np.ndarray:
        index = position(distribution.bins)
        return np.array([] if distribution.bins.are_ties[index] else [index], np.intp)

    bins = refine_distributions(reduce, _labels_as_scores, choose)[0].bins
    return float(bins.lows[position(bins)])


def _labels_as_scores(rows: Rows) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    yield rows.labels, np.ones(len(rows.labels))


def _survey(scorer: Scorer, rows: Rows) -> list[_Extent]:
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
    positive, negative = total_to_float(extent.totals[0]), total_to_float(extent.totals[1] - extent.totals[0])
    ends = (extent.low, extent.high) if np.isfinite(float(extent.high) - float(extent.low)) else (np.nan, np.nan)
    return Distribution(Bins(*np.array([*ends, positive > 0, negative > 0])[:, None]), positive, negative)


def _request(distribution: Distribution, chosen: np.ndarray, n_rows: int) -> _Request:
    bins, *weights = distribution
    bins_each = max(min(_MOST_BINS, 8 * n_rows) // max(len(chosen), 1), 8)
    positive_unit, negative_unit = (2.0**61 / weight if weight > 1e-280 else 0.0 for weight in weights)
    return _Request(bins.lows[chosen], bins.highs[chosen], bins_each, positive_unit, negative_unit)


def _count(scorer: Scorer, requests: list[_Request], rows: Rows) -> list[tuple[np.ndarray, np.ndarray]]:
    tables = []
    for (scores, shares), request in zip(scorer(rows), requests, strict=True):
        n_bins = len(request.lows) * request.bins_each
        sums, ends = np.zeros(2 * n_bins, np.int64), np.full(2 * n_bins, -np.inf)
        if n_bins:
            scales = request.bins_each / (request.highs - request.lows)
            _fill(scores, shares, rows.weights, scales, *_directory(request), sums, ends, *request)
        tables.append((sums, ends))
    return tables


def _directory(request: _Request) -> tuple[np.ndarray, float]:
    """An even grid over the ranges, and its cells per unit. Entry c counts the ranges that end before cell c."""
    n_cells = min(8 * len(request.lows), _MOST_BINS)
    scale = n_cells / (request.highs[-1] - request.lows[0])
    last_cells = ((request.highs - request.lows[0]) * scale).astype(np.int64)
    return np.bincount(last_cells + 1, minlength=n_cells + 2).cumsum(), scale


def _join_tables(first: list, second: list) -> list[tuple[np.ndarray, np.ndarray]]:
    return [(a[0] + b[0], np.maximum(a[1], b[1])) for a, b in zip(first, second, strict=True)]


def _refined(distribution: Distribution, chosen: np.ndarray, table: tuple[np.ndarray, np.ndarray]) -> Distribution:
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
    scales: np.ndarray,
    directory: np.ndarray,
    directory_scale: float,
    sums: np.ndarray,
    ends: np.ndarray,
    lows: np.ndarray,
    highs: np.ndarray,
    bins_each: int,
    positive_unit: float,
    negative_unit: float,
) -> None:
    """For bin b, add to the weights ``sums[2b : 2b + 2]`` and raise ``ends[2b : 2b + 2]``: minus the low, the high."""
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
            entry = np.uint64(np.int64((score - lowest) * directory_scale))
            found, last = np.uint64(directory[entry]), np.uint64(directory[entry + one])
            while found < last:
                middle = (found + last) >> one
                found, last = (middle + one, last) if highs[middle] < score else (found, middle)
            if score < lows[found]:
                continue
        offset = min(int((score - lows[found]) * scales[found]), bins_each - 1)
        cell = np.uint64(2 * (np.int64(found) * bins_each + offset))
        sums[cell] += np.int64(weight * shares[i] * positive_unit)
        sums[cell + one] += np.int64(weight * (1 - shares[i]) * negative_unit)
        ends[cell] = ends[cell] if ends[cell] > -score else -score
        ends[cell + one] = ends[cell + one] if ends[cell + one] > score else score
