"""The best threshold of one numeric column in one node."""

from typing import Any

import numpy as np
from numpy import uint64

from daskboost.data.block import MISSING_CODE
from daskboost.growth.gain import Rules, score, split_gain, with_entropy_bonus
from daskboost.growth.nodes import real_sums, set_units, units_of
from daskboost.intrinsics import bits_of_float64, float64_of_bits
from daskboost.jit import helper
from daskboost.shards.cells import Scale, plus, read_cell

# The rows of the float64 workspace: running sums over the bins that hold rows, then gains by where missing values go.
_GRADIENT, _HESSIAN, _COUNT, _WEIGHT, _GAINS = range(5)
WORKSPACE_ROWS = 6


@helper
def _accumulate(cells: np.ndarray, scale: Scale, space: np.ndarray) -> int:
    """Running sums up to each bin that holds rows. Returns the number of such bins."""
    gradients, hessians, counts, weights = space[_GRADIENT], space[_HESSIAN], space[_COUNT], space[_WEIGHT]
    total = (np.int64(0), np.int64(0), np.int64(0), np.int64(0))
    n_bins = uint64(0)
    for code in range(1, len(cells) // len(scale.lanes)):
        cell = read_cell(cells, code, scale)
        total = plus(total, cell)
        gradients[n_bins], hessians[n_bins], counts[n_bins] = total[0], total[1], total[2]
        if len(scale.lanes) == 4:
            weights[n_bins] = total[3]
        n_bins += uint64(cell[2] != 0)
    return np.int64(n_bins)


@helper
def _fill_gains(
    space: np.ndarray,
    low: int,
    extra: tuple,
    node: Any,
    direction: int,
    rules: Rules,
    scale: Scale,
    plain: bool,
    gains: np.ndarray,
) -> None:
    """The gains of the thresholds from `low` on, with `extra` on the left side too."""
    total, bounds = real_sums(units_of(node), scale, rules), (node.lower, node.upper)
    parent_score = score(total, bounds, rules)
    row, unit = _HESSIAN, 1 / scale.hessian_factor
    if rules.first_order:
        row, unit = (_WEIGHT, 1 / scale.weight_factor) if scale.weight_factor > 0 else (_COUNT, 1.0)
    gradients, hessians, denominators = space[_GRADIENT, low:], space[_HESSIAN, low:], space[row, low:]
    for i in range(len(gains)):
        left = (
            gradients[i] * (1 / scale.gradient_factor) + extra[0],
            hessians[i] * (1 / scale.hessian_factor) + extra[1],
            denominators[i] * unit + extra[2],
        )
        gains[i] = split_gain(left, total, parent_score, bounds, direction, rules, plain)


@helper
def numeric_gain(
    cells: np.ndarray, node: Any, direction: int, least_gain: float, rules: Rules, scale: Scale, space: np.ndarray
) -> tuple[float, bool, int, int]:
    """The best gain; whether any threshold met the minimums; and the side and end of the gains that hold the best."""
    n_bins = _accumulate(cells, scale, space)
    counts = space[_COUNT]
    missing = read_cell(cells, MISSING_CODE, scale)
    best, is_splittable, best_side, best_end = 0.0, False, 0, 0
    for missing_left in range(2 if missing[2] else 1):
        extra = (
            missing[0] * missing_left,
            missing[1] * missing_left,
            missing[2] * missing_left,
            missing[3] * missing_left,
        )
        low, high = 0, n_bins
        while low < high and counts[uint64(low)] + extra[2] < rules.min_child_samples:
            low += 1
        while low < high and node.count - extra[2] - counts[uint64(high - 1)] < rules.min_child_samples:
            high -= 1
        if low == high:
            continue
        gains = space[_GAINS + missing_left, low:high]
        if rules.is_plain:
            _fill_gains(space, low, real_sums(extra, scale, rules), node, direction, rules, scale, True, gains)
        else:
            _fill_gains(space, low, real_sums(extra, scale, rules), node, direction, rules, scale, False, gains)
        # Positive floats order as their bits do, and only an integer maximum vectorises without fastmath.
        top = differences = np.int64(0)
        for i in range(len(gains)):
            top = max(top, bits_of_float64(gains[i]))
            differences |= bits_of_float64(gains[i]) ^ bits_of_float64(-np.inf)
        is_splittable |= differences != 0
        gain = float64_of_bits(top)
        if rules.entropy_bonus > 0:
            gain = 0.0
            for i in range(len(gains)):
                n_left = np.int64(counts[low + i]) + extra[2]
                gains[i] = with_entropy_bonus(gains[i], least_gain, n_left, node.count, rules)
                gain = max(gain, gains[i])
        if gain > best:
            best, best_side, best_end = gain, missing_left, high
    return best, is_splittable, best_side, best_end


@helper
def record_numeric(
    cells: np.ndarray, node: Any, gain: float, missing_left: int, end: int, scale: Scale, space: np.ndarray, out: Any
) -> None:
    """Describe the split for which `numeric_gain` has just returned. Among equal gains the highest threshold wins."""
    best = end - 1
    while space[_GAINS + missing_left, uint64(best)] != gain:
        best -= 1
    n_present_left = np.int64(space[_COUNT, best])
    left, cut = (np.int64(0), np.int64(0), np.int64(0), np.int64(0)), 0
    while left[2] < n_present_left:
        cut += 1
        left = plus(left, read_cell(cells, cut, scale))
    # Every cut across a run of empty bins divides these rows alike. The middle one suits new rows best.
    following, n_codes = cut + 1, len(cells) // len(scale.lanes)
    while following < n_codes and read_cell(cells, following, scale)[2] == 0:
        following += 1
    out.cut = n_codes - 1 if following == n_codes else (cut + following) // 2
    missing = read_cell(cells, MISSING_CODE, scale)
    set_units(out, plus(left, missing) if missing_left else left)
    # With none to learn from, missing values follow the majority.
    out.missing_left = missing_left != 0 if missing[2] else 2 * left[2] > node.count
    out.n_codes = 0
