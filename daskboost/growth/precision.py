"""Choosing each round's fixed-point format, from statistics of all rows and so alike on any layout."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from daskboost.histograms.fixed_point import (
    MOST_ROW_BITS,
    NARROW,
    NARROW_SUM_BITS,
    PACKED_COUNT_BITS,
    WIDE,
    WIDE_SUM_BITS,
    FixedPoint,
)
from daskboost.losses.links import Link
from daskboost.losses.objectives import AbsoluteError, Objective, QuantileError
from daskboost.losses.ranking import Pairwise
from daskboost.shards.steps import GradientStats

# Packed words give a row these bits. With a constant hessian the count stands for it, and the gradient has the rest.
_PACKED_GRADIENT_BITS, _PACKED_HESSIAN_BITS = 14, 13
_PACKED_GRADIENT_ONLY_BITS = 63 - 2 * PACKED_COUNT_BITS
_LEAST_PACKED_ROWS, _LEAST_PACKED_UPDATES = 10_000, 1_000_000  # Smaller fits gain little, and keep all bits.

# How many bits below the least denominator of a leaf value one unit of hessian has to lie.
_FINE_MARGIN_BITS = 16

# Otherwise bins are wide. These gradient bits leave a row some nine beside another that is a million times larger.
_LEAST_GRADIENT_BITS, _LEAST_HESSIAN_BITS = 29, 20


class Coarseness(NamedTuple):
    """How many packed units a gradient and a hessian as large as the least denominator of a leaf value must have."""

    gradient: float
    hessian: float


FULL_PRECISION = Coarseness(math.inf, math.inf)
UNITLESS = Coarseness(2**11, 2**11)  # With 2**4, which would admit reg_lambda=0, a rare class gets wrong leaves.
# These gradients are all about as large as the largest, and a row's hessian is a pure number around 1.
_BOUNDED = Coarseness(0, 2**9)


def coarseness_for(objective: Objective, n_rows: int, n_columns: int) -> Coarseness:
    """Return when rows may be rounded to fit packed words. Gradients in the label's unit cannot show that it's safe."""
    if n_rows < _LEAST_PACKED_ROWS or n_rows * n_columns * objective.n_classes < _LEAST_PACKED_UPDATES:
        return FULL_PRECISION
    if isinstance(objective.parts[0], AbsoluteError | QuantileError):
        return _BOUNDED
    return UNITLESS if objective.link is not Link.IDENTITY or isinstance(objective, Pairwise) else FULL_PRECISION


def choose_scales(
    stats: Sequence[GradientStats], least_denominator: float, coarseness: Coarseness, summed_weight: float
) -> list[FixedPoint]:
    """Return the cheapest format whose rounding is far below the sampling noise of any leaf, for each of `stats`.

    They differ only in their factors. `least_denominator` is what the options guarantee of H + lambda. `summed_weight`
    is the largest weight if weights are summed, else 0.
    """
    formats = zip(*(_formats(own, least_denominator, coarseness, summed_weight) for own in stats), strict=True)
    return next([scale for scale, _ in each] for each in formats if all(suits for _, suits in each))


def _formats(
    stats: GradientStats, least_denominator: float, coarseness: Coarseness, summed_weight: float
) -> Iterator[tuple[FixedPoint, bool]]:
    """Yield the formats from the cheapest on, each with whether it suits these gradients. The last always does."""
    gradient, hessian, least_hessian, n_rows = stats[:4]
    count_bits = n_rows.bit_length()
    wide_bits = row_bits(n_rows)
    narrow_gradient_bits = NARROW_SUM_BITS - count_bits
    narrow_bits = min(WIDE_SUM_BITS - 2 * count_bits, narrow_gradient_bits)  # of the hessian, above the count
    denominator = max(least_hessian, least_denominator)

    if not summed_weight:
        is_narrow, is_constant = narrow_gradient_bits >= _LEAST_GRADIENT_BITS, hessian == least_hessian > 0
        bits = min(narrow_gradient_bits if is_narrow else wide_bits, _PACKED_GRADIENT_ONLY_BITS)
        factors = factor(gradient, bits), 1 / hessian if is_constant else 0.0
        yield FixedPoint(*factors, 0.0, count_bits, PACKED_COUNT_BITS, NARROW if is_narrow else WIDE), is_constant

        factors = factor(gradient, _PACKED_GRADIENT_BITS), factor(hessian, _PACKED_HESSIAN_BITS)
        shift, lanes = (
            2 * PACKED_COUNT_BITS + _PACKED_HESSIAN_BITS,
            NARROW if narrow_bits >= _PACKED_HESSIAN_BITS else WIDE,
        )
        suits = all(own * denominator >= least for own, least in zip(factors, coarseness, strict=True))
        yield FixedPoint(*factors, 0.0, count_bits, shift, lanes), suits

        factors = factor(gradient, narrow_gradient_bits), factor(hessian, narrow_bits)
        suits = narrow_bits >= _LEAST_HESSIAN_BITS and factors[1] * denominator >= 2**_FINE_MARGIN_BITS
        yield FixedPoint(*factors, 0.0, count_bits, 0, NARROW), suits
    weight_factor = summed_weight and factor(summed_weight, wide_bits)
    yield FixedPoint(factor(gradient, wide_bits), factor(hessian, wide_bits), weight_factor, count_bits, 0, WIDE), True


def factor(largest: float, bits: int) -> float:
    """Return the greatest power of two that keeps `largest` within 2**bits."""
    fraction, exponent = math.frexp(largest)
    return math.ldexp(1.0, bits - exponent + (fraction == 0.5))


def row_bits(n_rows: int) -> int:
    """Return the bits that each row may have of a 64-bit sum."""
    return min(WIDE_SUM_BITS - n_rows.bit_length(), MOST_ROW_BITS)
