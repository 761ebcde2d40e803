"""The best threshold of one numeric column in one node."""

from typing import Any

import numpy as np
from numpy import uint64

from daskboost.data.block import MISSING_CODE
from daskboost.histograms.fixed_point import (
    NO_SUMS,
    FixedPoint,
    IntSums,
    has_rows,
    minus,
    of_lanes,
    plus,
    read_bin,
    read_lanes,
)
from daskboost.runtime.intrinsics import bits_of_float64, float64_of_bits
from daskboost.runtime.jit import helper
from daskboost.runtime.randomness import THRESHOLDS, mix, uniform
from daskboost.splitting.gain import SplitParams, plain_gain, split_gain, with_entropy_bonus
from daskboost.splitting.records import ColumnSplit, SplitCriteria, int_sums_of, newton_sums, real_sums, set_int_sums

# The workspace is int64. Rows 0 to 3 hold each lane's running sum over the bins that have rows. The last two hold the
# bits of each threshold's gain, with missing values going right and going left.
_GAINS, WORKSPACE_ROWS = 4, 6


@helper
def _accumulate(histogram: np.ndarray, scale: FixedPoint, space: np.ndarray) -> np.int64:
    """Write the running sums over the bins that have rows, and return the number of those bins."""
    total = NO_SUMS
    n_bins = uint64(0)
    for code in range(1, len(histogram) // len(scale.lanes)):
        lanes = read_lanes(histogram, code, scale)
        total = plus(total, lanes)
        space[0, n_bins], space[1, n_bins] = total[0], total[1]
        if len(scale.lanes) == 4:
            space[2, n_bins], space[3, n_bins] = total[2], total[3]
        n_bins += uint64(has_rows(lanes, scale))
    return np.int64(n_bins)


@helper
def _thin(space: np.ndarray, n_bins: int, n_kept: int, offset: float) -> np.int64:
    """Keep the running sums of `n_kept` evenly spaced thresholds, and the last, which splits off the missing values."""
    for i in range(n_kept + 1):
        position = uint64(min(int((i + offset) * (n_bins - 1) / n_kept), n_bins - 1))
        for lane in range(_GAINS):
            space[lane, i] = space[lane, position]
    return np.int64(n_kept + 1)


@helper
def _up_to(space: np.ndarray, position: int, scale: FixedPoint) -> IntSums:
    index = uint64(position)
    return of_lanes((space[0, index], space[1, index], space[2, index], space[3, index]), scale)


@helper
def _fill_gains(
    space: np.ndarray,
    low: int,
    extra: IntSums,
    node: Any,
    parent_score: float,
    direction: int,
    criteria: SplitCriteria,
    plain: bool,
    gains: np.ndarray,
) -> float:
    """Score the thresholds from `low` on, with `extra` on the left too. Returns the best gain, or 0."""
    params, scale = criteria.params, criteria.scale
    total, bounds = real_sums(int_sums_of(node), scale, params), (node.lower, node.upper)
    top: Any = np.int64(0)  # Positive floats order as their bits do, and only an integer maximum vectorises.
    for i in range(len(gains)):
        left = plus(_up_to(space, low + i, scale), extra)
        if plain:
            gain = plain_gain(newton_sums(left, scale), total, parent_score, params)
        else:
            gain = split_gain(real_sums(left, scale, params), total, parent_score, bounds, direction, params, False)
        gains[i] = bits_of_float64(gain)
        top = max(top, bits_of_float64(gain))
    return float64_of_bits(top)


@helper
def least_hessian_of(hessians_are_positive: bool, params: SplitParams, scale: FixedPoint) -> Any:
    """Return the units of hessian below which a side is too small, and so is every part of it."""
    if not hessians_are_positive:
        return -(2**63)
    return max(1, np.int64(np.ceil(min(params.min_child_weight * scale.hessian_factor, 2.0**62))))


@helper
def is_too_small(side: IntSums, least_hessian: int, params: SplitParams) -> bool:
    return (side[2] < params.min_child_samples) | (side[1] < least_hessian)


@helper
def numeric_gain(
    histogram: np.ndarray,
    column: int,
    node: Any,
    parent_score: float,
    least_gain: float,
    criteria: SplitCriteria,
    space: np.ndarray,
) -> tuple[ColumnSplit, bool]:
    """Return the best split in one column's histogram, and whether a descendant of the node may split on it."""
    params, scale, hessians_are_positive = criteria.params, criteria.scale, criteria.hessians_are_positive
    direction = criteria.monotone[column]
    n_bins = _accumulate(histogram, scale, space)
    is_splittable = 0 < params.max_thresholds < n_bins - 1  # Its descendants then draw other thresholds.
    if is_splittable:
        n_bins = _thin(space, n_bins, params.max_thresholds, uniform(mix(node.key, THRESHOLDS), column))
    missing, total = read_bin(histogram, MISSING_CODE, scale), int_sums_of(node)
    # While sums only grow, the thresholds that meet the minimums are one run, and need no test of their own.
    least_hessian = least_hessian_of(hessians_are_positive, params, scale)
    best, best_side, best_end = 0.0, 0, 0
    if hessians_are_positive and total[1] >> 51 >= least_hessian:
        # A lighter side could round to nothing when taken from the total. It may still be split off a lighter node.
        least_hessian, is_splittable = 1 + (total[1] >> 51), True
    for missing_left in range(2 if missing[2] else 1):
        extra = missing if missing_left else NO_SUMS
        low, high, rest = 0, n_bins, minus(total, extra)
        while low < high and is_too_small(plus(_up_to(space, low, scale), extra), least_hessian, params):
            low += 1
        while low < high and is_too_small(minus(rest, _up_to(space, high - 1, scale)), least_hessian, params):
            high -= 1
        if low == high:
            continue
        is_splittable, gains = True, space[_GAINS + missing_left, low:high]
        if params.is_plain and hessians_are_positive and not params.first_order:
            gain = _fill_gains(space, low, extra, node, parent_score, direction, criteria, True, gains)
        else:
            gain = _fill_gains(space, low, extra, node, parent_score, direction, criteria, False, gains)
        if params.entropy_bonus > 0:
            gain = 0.0
            for i in range(len(gains)):
                n_left = _up_to(space, low + i, scale)[2] + extra[2]
                with_bonus = with_entropy_bonus(float64_of_bits(gains[i]), least_gain, n_left, node.count, params)
                gains[i], gain = bits_of_float64(with_bonus), max(gain, with_bonus)
        if gain > best:
            best, best_side, best_end = gain, missing_left, high
    return ColumnSplit(best, best_side, best_end), is_splittable


@helper
def record_numeric(
    histogram: np.ndarray, node: Any, found: ColumnSplit, scale: FixedPoint, space: np.ndarray, out: Any
) -> None:
    """Write the split that `numeric_gain` has just returned to the candidate `out`. The highest threshold wins ties."""
    gain, missing_left, end = found
    best = end - 1
    while space[_GAINS + missing_left, uint64(best)] != bits_of_float64(gain):
        best -= 1
    left, cut, n_rows = _up_to(space, best, scale), best, 0
    for code in range(1, cut + 1):  # The bin cannot come before its position, and this much vectorises.
        n_rows += read_bin(histogram, code, scale)[2]
    while n_rows < left[2]:
        cut += 1
        n_rows += read_bin(histogram, cut, scale)[2]
    # Every cut across a run of empty bins divides these rows alike. The middle one suits new rows best.
    following, n_codes = cut + 1, len(histogram) // len(scale.lanes)
    while following < n_codes and read_bin(histogram, following, scale)[2] == 0:
        following += 1
    out.cut = n_codes - 1 if following == n_codes else (cut + following) // 2
    missing = read_bin(histogram, MISSING_CODE, scale)
    set_int_sums(out, plus(left, missing) if missing_left else left)
    # With none to learn from, missing values follow the majority.
    out.missing_left = missing_left != 0 if missing[2] else 2 * left[2] > node.count
    out.n_codes = 0
