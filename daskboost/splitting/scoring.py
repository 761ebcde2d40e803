"""One column's bid to split one node: its best gain, less penalties, against the best so far."""

import math
from typing import Any, NamedTuple

import numpy as np

from daskboost.histograms.fixed_point import FixedPointScale
from daskboost.jit import helper
from daskboost.randomness import SOFTMAX, mix, uniform
from daskboost.splitting.categorical import CategoricalWorkspace, categorical_gain, record_categorical
from daskboost.splitting.gain import SplitParams, score
from daskboost.splitting.numeric import numeric_gain, record_numeric
from daskboost.splitting.records import int_sums_of, outranks, real_sums

ROUNDING = 1e-13  # A gain below this share of the node's score is rounding error.


class SplitCriteria(NamedTuple):
    """All that a search depends on, beside the nodes and their histograms."""

    params: SplitParams
    scale: FixedPointScale
    monotone: np.ndarray  # int8 (n_columns,)
    penalties: np.ndarray  # float64 (n_columns,), or empty
    hessians_are_positive: bool
    may_skip_columns: bool = True  # those that an ancestor could not split


@helper
def baseline_of(node: Any, params: SplitParams, scale: FixedPointScale) -> tuple[float, float, float]:
    """A node's score, the gain that rounding alone could give it, and the least gain that is significant."""
    total = real_sums(int_sums_of(node), scale, params)
    own_score = score(total, (node.lower, node.upper), params)
    dither = 8 * node.count / (scale.gradient_factor * scale.gradient_factor * (total[2] + params.reg_lambda))
    noise = ROUNDING * abs(own_score) + abs(dither)  # Never negative: a gain of 0 stands for no split at all.
    if params.confidence == 0:
        return own_score, noise, 0.0
    n = float(node.count)
    variance = (node.squares - total[0] * total[0] / n) / (n - 1) * n / total[2]
    return own_score, noise, params.confidence * variance * n / (n - 1)


@helper
def score_column(
    histogram: np.ndarray,
    column: int,
    is_categorical: bool,
    node: Any,
    baseline: tuple[float, float, float],
    criteria: SplitCriteria,
    numeric: np.ndarray,
    categorical: CategoricalWorkspace | None,
    best: Any,
    right_codes: np.ndarray,
) -> tuple[float, bool]:
    """Put the column's best split in `best` and `right_codes` if it outranks what is there.

    Returns its gain, or 0, and whether the node's descendants may be able to split on the column.
    """
    params, scale = criteria.params, criteria.scale
    own_score, noise, least_gain = baseline
    raw_gain, is_splittable, which, length = 0.0, True, 0, 0
    if not is_categorical:
        direction, are_positive = criteria.monotone[column], criteria.hessians_are_positive
        raw_gain, is_splittable, which, length = numeric_gain(
            histogram, node, own_score, direction, least_gain, are_positive, params, scale, numeric
        )
    elif categorical is not None:
        raw_gain, which, length = categorical_gain(histogram, node, least_gain, params, scale, categorical)

    gain = raw_gain - criteria.penalties[column] if len(criteria.penalties) else raw_gain
    if not (gain > noise and gain >= params.gamma and raw_gain >= least_gain):
        return 0.0, is_splittable
    rank = gain
    if params.temperature > 0:  # The greatest of these is a draw with odds exp(gain / temperature).
        rank -= params.temperature * math.log(-math.log(uniform(mix(node.key, SOFTMAX), column)))
    if outranks(rank, column, best):
        best.gain, best.rank, best.feature = gain, rank, column
        if not is_categorical:
            record_numeric(histogram, node, raw_gain, which, length, scale, numeric, best)
        elif categorical is not None:
            record_categorical(len(histogram) // len(scale.lanes), node, which, length, categorical, best, right_codes)
    return gain, is_splittable
