"""Ruling out a sparse numeric column, by a test of its listed bins that is far cheaper than scoring them.

With a and b the two sides' denominators, lambda included, and W = a + b, the sides' scores add up to at most

    G^2 / W + (G_a - a G / W)^2 W / (a b)

since alpha, clipping and constraints only lower them. One side of any threshold holds stored entries alone, so the
test needs no absent bin. It may pass a column in vain, and never fails one that could reach the gain.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from daskboost.histograms.fixed_point import NO_SUMS, FixedPoint, IntSums, has_rows, of_lanes, plus, read_lanes
from daskboost.histograms.sparse import ListedBins, Run, first_from
from daskboost.runtime.jit import helper
from daskboost.splitting.gain import SplitParams
from daskboost.splitting.numeric import is_too_small
from daskboost.splitting.records import int_sums_of, real_sums

# Margins for the rounding of the true gain: one for all sides, and one for those that are tiny beside the node.
_GAIN_MARGIN, _PRODUCT_MARGIN = 1e-9, 1e-12


class GainBound(NamedTuple):
    """To give a certain gain, a side needs ``(G_a - a * mean)^2 >= factor * (a * b - margin)``, and must be heavy."""

    mean: float  # G / W
    both: float  # W
    factor: float
    margin: float
    least_hessian: int


@helper
def gain_bound(
    gain: float, node: Any, own_score: float, least_hessian: int, params: SplitParams, scale: FixedPoint
) -> GainBound:
    gradient, _, denominator = real_sums(int_sums_of(node), scale, params)
    both = denominator + 2 * params.reg_lambda
    pooled = gradient * gradient / both
    needed = gain + own_score - pooled - params.entropy_bonus * node.count * math.log(2.0)
    needed -= _GAIN_MARGIN * (gain + abs(own_score) + pooled)
    return GainBound(gradient / both, both, max(needed, 0.0) / both, _PRODUCT_MARGIN * both * both, least_hessian)


@helper
def _reaches(side: IntSums, bound: GainBound, params: SplitParams, scale: FixedPoint) -> bool:
    gradient, _, denominator = real_sums(side, scale, params)
    own = denominator + params.reg_lambda
    excess = gradient - bound.mean * own
    if excess * excess < bound.factor * (own * (bound.both - own) - bound.margin):
        return False
    return not is_too_small(side, bound.least_hessian, params)


@helper
def may_reach(
    listed: ListedBins,
    run: Run,
    missing_bin: int,
    absent_bin: int,
    bound: GainBound,
    params: SplitParams,
    scale: FixedPoint,
) -> bool:
    """Say whether any threshold of the column that is listed in `run` may give the bound's gain."""
    (bins, sums), (start, stop), extra = listed, run, NO_SUMS
    if bins[np.uint64(start)] == missing_bin:
        extra, start = read_lanes(sums, start, scale), start + 1
        if _reaches(of_lanes(extra, scale), bound, params, scale):
            return True
    above = start
    if start < stop and bins[np.uint64(start)] < absent_bin:
        above = first_from(bins, start, stop, absent_bin)
    below = stop if absent_bin == missing_bin and stop - start > 1 else above
    while True:  # With the missing bin, if there is one, and then without.
        side = extra
        for i in range(start, below):
            side = plus(side, read_lanes(sums, i, scale))
            if _reaches(of_lanes(side, scale), bound, params, scale):
                return True
        side = extra
        for i in range(stop - 1, above - 1, -1):
            side = plus(side, read_lanes(sums, i, scale))
            if _reaches(of_lanes(side, scale), bound, params, scale):
                return True
        if not has_rows(extra, scale):
            return False
        extra = NO_SUMS
