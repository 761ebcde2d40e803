"""The driver's records of growing trees. Sums are in the round's fixed-point units."""

from typing import Any

import numpy as np

from daskboost.histograms.fixed_point import FixedPointScale, IntSums, to_float
from daskboost.jit import helper
from daskboost.splitting.gain import SplitParams, Sums, score, split_gain, with_entropy_bonus

SUM_FIELDS = "gradient", "hessian", "count", "weight"
_SUMS = [(name, np.int64) for name in SUM_FIELDS]

GROWING_NODE = np.dtype(
    [
        *_SUMS,
        ("lower", np.float64),  # the monotone bounds on its value
        ("upper", np.float64),
        ("squares", np.float64),  # the sum of squared gradients, if a confidence level asks for it
        ("key", np.int64),  # of its random draws: a hash of its path, since node numbers change with batching
        ("parent", np.int32),  # -1 at a root
        ("parent_feature", np.int32),
        ("left", np.int32),  # -1 until it is split
        ("depth", np.int32),
        ("slot", np.int32),  # where the pool last kept its histogram
        ("is_open", np.bool_),  # large and shallow enough to search
        ("is_kept", np.bool_),  # its split is part of the tree
    ],
    align=True,
)

# A node's best split so far. The sums are those of the left side; the other fields are as in a split table.
CANDIDATE = np.dtype(
    [
        *_SUMS,
        ("gain", np.float64),  # after bonus and penalties; 0 if there is no split
        ("rank", np.float64),  # what columns compete on: the gain, plus noise under a softmax temperature
        ("reliability", np.float64),  # of a categorical split: the share of its step that should hold on new rows
        ("feature", np.int32),
        ("cut", np.int32),
        ("codes_start", np.int32),
        ("n_codes", np.int32),
        ("missing_left", np.bool_),
    ],
    align=True,
)


@helper
def int_sums_of(record: Any) -> IntSums:
    return record.gradient, record.hessian, record.count, record.weight


@helper
def set_int_sums(record: Any, units: IntSums) -> None:
    record.gradient, record.hessian, record.count, record.weight = units


@helper
def newton_sums(units: IntSums, scale: FixedPointScale) -> Sums:
    hessian = to_float(units[1], scale) * (1 / scale.hessian_factor)
    return to_float(units[0], scale) * (1 / scale.gradient_factor), hessian, hessian


@helper
def real_sums(units: IntSums, scale: FixedPointScale, params: SplitParams) -> Sums:
    gradient, hessian, denominator = newton_sums(units, scale)
    if params.first_order:
        denominator = (
            to_float(units[3], scale) * (1 / scale.weight_factor)
            if scale.weight_factor > 0
            else to_float(units[2], scale)
        )
    return gradient, hessian, denominator


@helper
def gain_of_moving(right: IntSums, node: Any, least_gain: float, params: SplitParams, scale: FixedPointScale) -> float:
    """The gain of sending these rows of a node right, with no monotone direction; -inf if that is not allowed."""
    if min(right[2], node.count - right[2]) < params.min_child_samples:
        return -np.inf
    total, bounds = real_sums(int_sums_of(node), scale, params), (node.lower, node.upper)
    sums, parent_score = real_sums(right, scale, params), score(total, bounds, params)
    gain = split_gain(sums, total, parent_score, bounds, 0, params, params.is_plain)
    return with_entropy_bonus(gain, least_gain, right[2], node.count, params) if params.entropy_bonus > 0 else gain


@helper
def clear_candidate(candidate: Any) -> None:
    candidate.gain, candidate.rank, candidate.feature = 0.0, -np.inf, -1


@helper
def outranks(rank: float, feature: int, candidate: Any) -> bool:
    """The one order of all splits: the higher rank, then the lower column."""
    return rank > candidate.rank or (rank == candidate.rank and feature < candidate.feature)
