"""The best set of one column's categories in one node, judged by what it should gain on new rows.

Levels are taken as random effects. With G the sum of a level's gradients, less its share of the node's, and
W = H (1 - H / the node's H) its weight,

    E[G^2] = dispersion * W + variance * W^2

where the first term is noise, and `variance` is that of the levels' true effects. It is estimated from these moments.
A level's likeliest effect is then G / (W + dispersion / variance), which is near 0 for a rare level, and for all
levels of a column of noise. Levels are put in bins by effect, in place of sorting them, and bins move right from either
end. Levels that the node has not seen stay left, with those of no effect.

A split's *reliability* is the share of the difference between its sides that the likeliest effects account for. Its
step is multiplied by that, and so its gain by the square.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy import uint64

from daskboost.data.block import UNLISTED_CODE
from daskboost.histograms.fixed_point import FixedPoint, minus, plus, read_bin
from daskboost.runtime.intrinsics import add_lanes
from daskboost.runtime.jit import helper
from daskboost.splitting.gain import SplitParams
from daskboost.splitting.records import IntSums, gain_of_moving, int_sums_of, newton_sums, set_int_sums

_SIDE_BINS = 32  # on each side of the middle one
_N_BINS = 2 * _SIDE_BINS + 1
_FREE_LEVELS = 5  # This many overfit no more than a numeric column does, so their noise is not held against them.
_STEADYING_ROWS = 5  # Levels with fewer rows count for less in the moments, since one outlier rules their sums.
_LEAST_SIGNAL = 0.01  # The share of the levels' spread that always counts as real, so that learning never stalls.

_LEVEL = np.dtype([("gradient", np.float64), ("weight", np.float64), ("code", np.uint32), ("bin", np.uint32)])
_LAST_SEARCH = np.dtype([("n_levels", np.int64), ("reliability", np.float64)])


class ShrunkWorkspace(NamedTuple):
    """One thread's workspace."""

    levels: np.ndarray  # _LEVEL: those that have rows in the node
    sums: np.ndarray  # int64 (_N_BINS, 4)
    expected: np.ndarray  # (_N_BINS,): the gradients that the likeliest effects account for
    last: np.ndarray  # _LAST_SEARCH (1,)

    @classmethod
    def of(cls, n_codes: int) -> ShrunkWorkspace:
        sums = np.empty((_N_BINS, 4), np.int64)
        return cls(np.empty(n_codes, _LEVEL), sums, np.empty(_N_BINS), np.empty(1, _LAST_SEARCH))


@helper
def count_of(sums: IntSums) -> int:
    _, _, count, _ = sums
    return count


@helper
def _list_levels(histogram: np.ndarray, scale: FixedPoint, levels: np.ndarray) -> np.int64:
    """Write the codes that have rows, with no branch to mispredict, and return their number."""
    n_levels = uint64(0)
    for code in range(len(histogram) // len(scale.lanes)):
        levels[n_levels].code = code
        n_levels += uint64((count_of(read_bin(histogram, code, scale)) > 0) & (code != UNLISTED_CODE))
    return np.int64(n_levels)


@helper
def _fit_prior(
    histogram: np.ndarray, node: Any, params: SplitParams, scale: FixedPoint, levels: np.ndarray
) -> tuple[float, float]:
    """Fill in G and W. Return dispersion / variance, and the typical size of a likeliest effect, or 0 for none."""
    node_gradient, node_hessian, _ = newton_sums(int_sums_of(node), scale)
    per_hessian, steadying = 1 / node_hessian, _STEADYING_ROWS * node_hessian / node.count
    spread = per_dispersion = per_variance = 0.0
    lone_squares, lone_weight = params.dispersion * steadying, steadying
    for i in range(len(levels)):
        sums = read_bin(histogram, levels[i].code, scale)
        gradient, hessian, _ = newton_sums(sums, scale)
        share = hessian * per_hessian
        gradient, weight = gradient - share * node_gradient, max(hessian * (1 - share), 0.0)
        levels[i].gradient, levels[i].weight = gradient, weight
        importance = 1 / (weight + steadying)
        spread += importance * gradient * gradient
        per_dispersion += importance * weight
        per_variance += importance * weight * weight
        lone_squares += (count_of(sums) == 1) * gradient * gradient
        lone_weight += (count_of(sums) == 1) * weight
    if not (node_hessian > 0 and spread > 0 and per_variance > 0):
        return 0.0, 0.0
    # A node that is noisier than most would seem to have effects. Its levels of one row show its own dispersion.
    dispersion = max(params.dispersion, lone_squares / lone_weight)
    noise = dispersion * per_dispersion * max(len(levels) - _FREE_LEVELS, 0) / len(levels)
    signal = max(spread - noise, _LEAST_SIGNAL * spread)
    variance = signal / per_variance
    return (spread - signal) / per_dispersion / variance, math.sqrt(variance * signal / spread)


@helper
def _fill_bins(
    histogram: np.ndarray,
    levels: np.ndarray,
    prior_weight: float,
    typical: float,
    scale: FixedPoint,
    space: ShrunkWorkspace,
) -> float:
    """Add each level to the workspace's bin for its likeliest effect, and return the total of `expected`."""
    sums, total = space.sums.reshape(-1), 0.0
    for i in range(len(sums)):
        sums[i] = 0
    for i in range(_N_BINS):
        space.expected[i] = 0.0
    for i in range(len(levels)):
        level = levels[i]
        effect = level.gradient / (level.weight + prior_weight) if level.weight > 0 else 0.0
        position = 0.5 * _N_BINS * (1 + effect / (abs(effect) + typical))  # Bins widen outwards, to hold any effect.
        level.bin = place = uint64(position if position < _N_BINS else _N_BINS - 1)
        add_lanes(sums, uint64(4) * place, read_bin(histogram, level.code, scale))
        space.expected[place] += effect * level.weight
        total += effect * level.weight
    return total


@helper
def _bin_from(end: int, position: int) -> int:
    return _N_BINS - 1 - position if end else position


@helper
def _sums_of(sums: np.ndarray, place: int) -> IntSums:
    index = uint64(place)
    return sums[index, 0], sums[index, 1], sums[index, 2], sums[index, 3]


@helper
def shrunk_gain(
    histogram: np.ndarray,
    node: Any,
    least_gain: float,
    params: SplitParams,
    scale: FixedPoint,
    space: ShrunkWorkspace,
) -> tuple[float, int, int]:
    """Return the best gain, and the end and the number of the bins that give it."""
    levels, last = space.levels[: _list_levels(histogram, scale, space.levels)], space.last[0]
    prior_weight, typical = _fit_prior(histogram, node, params, scale, levels)
    best, best_end, best_length = 0.0, 0, 0
    if not typical > 0:
        return best, best_end, best_length
    all_expected = _fill_bins(histogram, levels, prior_weight, typical, scale, space)
    node_gradient, node_hessian, _ = newton_sums(int_sums_of(node), scale)
    for end in range(2):
        right, expected = (np.int64(0), np.int64(0), np.int64(0), np.int64(0)), 0.0
        for position in range(_SIDE_BINS):
            place = _bin_from(end, position)
            sums = _sums_of(space.sums, place)
            if count_of(sums) == 0:
                continue
            right, expected = plus(right, sums), expected + space.expected[place]
            gain = gain_of_moving(right, node, least_gain, params, scale)
            if gain > best:
                gradient, hessian, _ = newton_sums(right, scale)
                share = hessian / node_hessian
                reliability = (expected - share * all_expected) / (gradient - share * node_gradient)
                reliability = min(max(reliability, 0.0), 1.0) if prior_weight > 0 else 1.0
                if gain * reliability * reliability > best:
                    best, best_end, best_length = gain * reliability * reliability, end, position + 1
                    last.n_levels, last.reliability = len(levels), reliability
    return best, best_end, best_length


@helper
def record_shrunk(node: Any, end: int, length: int, space: ShrunkWorkspace, out: Any, right_codes: np.ndarray) -> None:
    """Describe the split for which `shrunk_gain` has just returned."""
    left, n_codes = int_sums_of(node), uint64(0)
    for position in range(length):
        left = minus(left, _sums_of(space.sums, _bin_from(end, position)))
    for i in range(space.last[0].n_levels):
        right_codes[n_codes] = space.levels[i].code
        n_codes += uint64(_bin_from(end, np.int64(space.levels[i].bin)) < length)
    set_int_sums(out, left)
    out.n_codes, out.reliability = n_codes, space.last[0].reliability
