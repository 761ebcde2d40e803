"""Leaf values and split gains, for every builder and every kind of split.

With G and H the sums of gradients and hessians, and soft(G) = sign(G) * max(|G| - alpha, 0):

    value  v = -soft(G) / (H + lambda), clipped to max_delta_step and to the monotone bounds
    score  S = -(2 G v + (H + lambda) v^2 + 2 alpha |v|), which is G^2 / (H + lambda) with no alpha and no clipping
    gain     = S(left) + S(right) - S(parent)

Sums are (G, H, D), where D stands for H in the score: H itself, or in first-order mode the rows' weight.
"""

import math
from typing import NamedTuple

from daskboost.runtime.jit import helper

Sums = tuple[float, float, float]
Bounds = tuple[float, float]


class SplitParams(NamedTuple):
    """The options that decide whether a split is allowed, and what it gains."""

    reg_lambda: float
    reg_alpha: float
    max_delta_step: float  # inf for none
    min_child_weight: float
    min_child_samples: int  # at least 1
    gamma: float
    first_order: bool
    is_plain: bool  # no alpha or monotone constraint
    entropy_bonus: float
    confidence: float  # z squared
    temperature: float
    split_shrinkage: float
    max_thresholds: int  # 0 for all
    dispersion: float = 0.0  # this round's, if anything is shrunk by it: what a fixed split gains from noise


@helper
def leaf_value(gradient: float, hessian: float, bounds: Bounds, params: SplitParams) -> float:
    shrunk = max(gradient - params.reg_alpha, 0.0) + min(gradient + params.reg_alpha, 0.0)
    value = (0.0 - shrunk) / (hessian + params.reg_lambda) if hessian > 0 else 0.0
    value = min(max(value, -params.max_delta_step), params.max_delta_step)
    return min(max(value, bounds[0]), bounds[1])


@helper
def score(sums: Sums, bounds: Bounds, params: SplitParams) -> float:
    gradient, _, denominator = sums
    value = leaf_value(gradient, denominator, (-math.inf, math.inf) if params.first_order else bounds, params)
    return -(value * (2 * gradient + (denominator + params.reg_lambda) * value) + 2 * params.reg_alpha * abs(value))


@helper
def _clipped_square(gradient: float, weight: float, params: SplitParams) -> float:
    """A side's score times its `weight`, H + lambda. That is exactly G^2 unless max_delta_step clips its value."""
    size, limit = abs(gradient), params.max_delta_step * weight
    used = limit if limit < size else size
    return used * (2 * size - used)


@helper
def plain_gain(left: Sums, total: Sums, parent_score: float, params: SplitParams) -> float:
    """The gain under plain rules, with one division, for sides that are known to be heavy enough."""
    left_weight, right_weight = left[2] + params.reg_lambda, total[2] - left[2] + params.reg_lambda
    left_square = _clipped_square(left[0], left_weight, params)
    right_square = _clipped_square(total[0] - left[0], right_weight, params)
    return (left_square * right_weight + right_square * left_weight) / (left_weight * right_weight) - parent_score


@helper
def split_gain(
    left: Sums, total: Sums, parent_score: float, bounds: Bounds, direction: int, params: SplitParams, plain: bool
) -> float:
    """The gain: -inf if a side is too light, hugely negative if it is against `direction`. Counts are not checked.

    It has no branches, so loops over it vectorise. Pass a constant for `plain`, which saves three divisions.
    """
    right = (total[0] - left[0], total[1] - left[1], total[2] - left[2])
    if plain:
        gain = plain_gain(left, total, parent_score, params)
    else:
        gain = score(left, bounds, params) + score(right, bounds, params) - parent_score
        rise = leaf_value(right[0], right[1], bounds, params) - leaf_value(left[0], left[1], bounds, params)
        gain = gain if direction * rise >= 0 else -1e300
    lighter = min(left[1], right[1])
    return gain if (lighter >= params.min_child_weight) & (lighter > 0) & (gain < math.inf) else -math.inf


@helper
def child_bounds(left_value: float, right_value: float, bounds: Bounds, direction: int) -> tuple[Bounds, Bounds]:
    """Under a monotone split, neither side's leaves may cross the middle of the two values."""
    middle = 0.5 * (left_value + right_value)
    if direction > 0:
        return (bounds[0], middle), (middle, bounds[1])
    if direction < 0:
        return (middle, bounds[1]), (bounds[0], middle)
    return bounds, bounds


@helper
def with_entropy_bonus(gain: float, least_gain: float, n_left: int, n_rows: int, params: SplitParams) -> float:
    """FastTree's bonus for even splits, for a gain that is significant without it."""
    if params.confidence > 0 and gain < least_gain:
        return -math.inf
    n_right = n_rows - n_left
    entropy = n_rows * math.log(n_rows) - n_left * math.log(n_left) - n_right * math.log(n_right)
    return gain + params.entropy_bonus * entropy
