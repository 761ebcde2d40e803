"""The records of growing trees and their candidate splits. Sums are in the round's fixed-point units."""

from typing import Any, NamedTuple

import numpy as np

from daskboost.histograms.fixed_point import FixedPoint, IntSums, to_float
from daskboost.runtime.jit import helper
from daskboost.splitting.gain import SplitParams, Sums, leaf_value, score, split_gain, with_entropy_bonus

SUM_FIELDS = "gradient", "hessian", "count", "weight"
_SUMS = [(name, np.int64) for name in SUM_FIELDS]

GROWING_NODE = np.dtype(
    [
        *_SUMS,
        ("lower", np.float64),  # These two are the monotone bounds on its value.
        ("upper", np.float64),
        ("squares", np.float64),  # The sum of squared gradients, if a confidence level asks for it.
        ("key", np.int64),  # Seeds its random draws. It is a hash of its path, since node numbers change with batching.
        ("parent", np.int32),  # -1 at a root.
        ("parent_feature", np.int32),
        ("left", np.int32),  # -1 until it is split. The right child follows the left.
        ("depth", np.int32),
        ("slot", np.int32),  # Where the pool last cached its histogram.
        ("tree", np.int16),
        ("is_open", np.bool_),  # Whether it is large and shallow enough to search.
        ("is_kept", np.bool_),  # Whether its split is part of the tree, and not just speculation.
    ],
    align=True,
)

# A node's best split so far. The sums are those of the left side; the last five fields are as in `SPLIT`.
CANDIDATE = np.dtype(
    [
        *_SUMS,
        ("gain", np.float64),  # After bonus and penalties; 0 if there is no split.
        ("rank", np.float64),  # What columns compete on: the gain, plus noise under a softmax temperature.
        ("reliability", np.float64),  # For a categorical split, the share of its step that should hold on new rows.
        ("feature", np.int32),  # -1 if there is no split.
        ("cut", np.int32),
        ("codes_start", np.int32),
        ("n_codes", np.int32),
        ("missing_left", np.bool_),
    ],
    align=True,
)


# What differs between trees whose outputs have scales of their own. The fields are those of the same names below.
TREE_SCALE = np.dtype(
    [(name, np.float64) for name in ("gradient_factor", "hessian_factor", "split_shrinkage", "dispersion")]
)


class SplitCriteria(NamedTuple):
    """All that a round's search depends on, beside the nodes and their histograms."""

    params: SplitParams
    scale: FixedPoint
    monotone: np.ndarray  # int8 (n_columns,): 1 for rising, -1 for falling and 0 for free.
    penalties: np.ndarray  # float64 (n_columns,): taken from each column's gains. Empty if there are none.
    hessians_are_positive: bool
    may_skip_columns: bool = True  # Whether to pass over the columns that an ancestor could not split.
    trees: np.ndarray = np.empty(0, TREE_SCALE)  # One for each tree, or none if `params` and `scale` serve them all.


class ColumnSplit(NamedTuple):
    """A column's best split, as its search left it in the workspace. Only one that wins is written out in full."""

    gain: float
    side: int  # Numeric: 1 if missing values go left. Categorical: the end of the order from which categories move.
    length: int  # Numeric: the number of thresholds up to the last that was scored. Categorical: how far they move.


@helper
def criteria_of(node: Any, criteria: SplitCriteria) -> SplitCriteria:
    """Return the criteria of a node's own tree."""
    if not len(criteria.trees):
        return criteria
    own, params, scale = criteria.trees[node.tree], criteria.params, criteria.scale
    return SplitCriteria(
        SplitParams(
            params.reg_lambda,
            params.reg_alpha,
            params.max_delta_step,
            params.min_child_weight,
            params.min_child_samples,
            params.gamma,
            params.first_order,
            params.is_plain,
            params.entropy_bonus,
            params.confidence,
            params.temperature,
            own.split_shrinkage,
            params.max_thresholds,
            own.dispersion,
        ),
        FixedPoint(
            own.gradient_factor,
            own.hessian_factor,
            scale.weight_factor,
            scale.count_bits,
            scale.packed_gradient_shift,
            scale.lanes,
        ),
        criteria.monotone,
        criteria.penalties,
        criteria.hessians_are_positive,
        criteria.may_skip_columns,
        criteria.trees,
    )


@helper
def int_sums_of(record: Any) -> IntSums:
    return record.gradient, record.hessian, record.count, record.weight


@helper
def set_int_sums(record: Any, sums: IntSums) -> None:
    record.gradient, record.hessian, record.count, record.weight = sums


@helper
def newton_sums(sums: IntSums, scale: FixedPoint) -> Sums:
    hessian = to_float(sums[1], scale) * (1 / scale.hessian_factor)
    return to_float(sums[0], scale) * (1 / scale.gradient_factor), hessian, hessian


@helper
def real_sums(sums: IntSums, scale: FixedPoint, params: SplitParams) -> Sums:
    gradient, hessian, denominator = newton_sums(sums, scale)
    if params.first_order:
        denominator = (
            to_float(sums[3], scale) * (1 / scale.weight_factor)
            if scale.weight_factor > 0
            else to_float(sums[2], scale)
        )
    return gradient, hessian, denominator


@helper
def value_of(sums: IntSums, node: Any, params: SplitParams, scale: FixedPoint) -> float:
    """Return the value of a leaf with these sums, within the bounds of `node`."""
    gradient, hessian, _ = real_sums(sums, scale, params)
    return leaf_value(gradient, hessian, (node.lower, node.upper), params)


@helper
def gain_of_moving(right: IntSums, node: Any, least_gain: float, params: SplitParams, scale: FixedPoint) -> float:
    """Return the gain of sending these rows of a node right, with no monotone direction; -inf if that is forbidden."""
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
    """The one order of all splits is by the higher rank, and then by the lower column."""
    return rank > candidate.rank or (rank == candidate.rank and feature < candidate.feature)
