"""One column's bid to split one node: its best gain, less penalties, against the best so far."""

import math
from typing import Any, NamedTuple

import numpy as np

from daskboost.growth.categorical import Categorical, categorical_gain, record_categorical
from daskboost.growth.gain import Rules, score
from daskboost.growth.nodes import outranks, real_sums, units_of
from daskboost.growth.numeric import numeric_gain, record_numeric
from daskboost.jit import helper
from daskboost.randomness import SOFTMAX, mix, uniform
from daskboost.shards.cells import Scale

ROUNDING = 1e-13  # A gain below this share of the node's score is rounding error.


class Criteria(NamedTuple):
    """All that a search depends on, beside the nodes and their histograms."""

    rules: Rules
    scale: Scale
    monotone: np.ndarray  # int8 (n_columns,)
    penalties: np.ndarray  # float64 (n_columns,), or empty
    hessians_are_positive: bool
    may_skip_columns: bool = True  # those that an ancestor could not split


@helper
def baseline_of(node: Any, rules: Rules, scale: Scale) -> tuple[float, float, float]:
    """A node's score, the gain that rounding alone could give it, and the least gain that is significant."""
    total = real_sums(units_of(node), scale, rules)
    own_score = score(total, (node.lower, node.upper), rules)
    dither = 8 * node.count / (scale.gradient_factor * scale.gradient_factor * (total[2] + rules.reg_lambda))
    noise = ROUNDING * abs(own_score) + abs(dither)  # Never negative: a gain of 0 stands for no split at all.
    if rules.confidence == 0:
        return own_score, noise, 0.0
    n = float(node.count)
    variance = (node.squares - total[0] * total[0] / n) / (n - 1) * n / total[2]
    return own_score, noise, rules.confidence * variance * n / (n - 1)


@helper
def score_column(
    cells: np.ndarray,
    column: int,
    is_categorical: bool,
    node: Any,
    baseline: tuple[float, float, float],
    criteria: Criteria,
    numeric: np.ndarray,
    categorical: Categorical | None,
    best: Any,
    right_codes: np.ndarray,
) -> tuple[float, bool]:
    """Put the column's best split in `best` and `right_codes` if it outranks what is there.

    Returns its gain, or 0, and whether the node's descendants may be able to split on the column.
    """
    rules, scale = criteria.rules, criteria.scale
    own_score, noise, least_gain = baseline
    raw_gain, is_splittable, which, length = 0.0, True, 0, 0
    if not is_categorical:
        direction, are_positive = criteria.monotone[column], criteria.hessians_are_positive
        raw_gain, is_splittable, which, length = numeric_gain(
            cells, node, own_score, direction, least_gain, are_positive, rules, scale, numeric
        )
    elif categorical is not None:
        raw_gain, which, length = categorical_gain(cells, node, least_gain, rules, scale, categorical)

    gain = raw_gain - criteria.penalties[column] if len(criteria.penalties) else raw_gain
    if not (gain > noise and gain >= rules.gamma and raw_gain >= least_gain):
        return 0.0, is_splittable
    rank = gain
    if rules.temperature > 0:  # The greatest of these is a draw with odds exp(gain / temperature).
        rank -= rules.temperature * math.log(-math.log(uniform(mix(node.key, SOFTMAX), column)))
    if outranks(rank, column, best):
        best.gain, best.rank, best.feature = gain, rank, column
        if not is_categorical:
            record_numeric(cells, node, raw_gain, which, length, scale, numeric, best)
        elif categorical is not None:
            record_categorical(len(cells) // len(scale.lanes), node, which, length, categorical, best, right_codes)
    return gain, is_splittable
