"""exp and log from additions, multiplications and divisions alone.

The C library's versions stop a loop from vectorising, and their last bit differs from one machine to the next.
"""

import math
from typing import Any

import numpy as np
from numba.extending import intrinsic

from daskboost.runtime.intrinsics import bits_of_float32, bits_of_float64, float32_of_bits, float64_of_bits
from daskboost.runtime.jit import helper

LN2 = 0.6931471805599453
_LOG2_E = 1.4426950408889634
_SQRT_HALF_BITS = 0x3FE6A09E667F3BCD

# ln 2 in two parts, the first short enough that its product with an exponent is exact.
_LN2_HIGH, _LN2_LOW = 0.6931471803691238, 1.9082149292705877e-10
_LN2_HIGH32, _LN2_LOW32 = np.float32(0.693359375), np.float32(LN2 - 0.693359375)

# Adding one of these rounds to an integer, and leaves that integer plus the exponent bias in the low bits.
_ROUNDER, _ROUNDER32 = 1.5 * 2**52 + 1023, np.float32(1.5 * 2**23 + 127)


def polynomial(coefficients: list[float]) -> Any:
    """A polynomial, constant term first, in its argument's precision. Estrin's order keeps dependency chains short."""

    def evaluate(_: Any, x: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            power = arguments[0]
            terms = [power.type(coefficient) for coefficient in coefficients]
            while len(terms) > 1:
                pairs = [terms[i : i + 2] for i in range(0, len(terms), 2)]
                terms = [builder.fadd(p[0], builder.fmul(p[1], power)) if len(p) == 2 else p[0] for p in pairs]
                power = builder.fmul(power, power)
            return terms[0]

        return x(x), generate

    return intrinsic(evaluate)


_exp_series = polynomial([1 / math.factorial(n) for n in range(13)])
_short_exp_series = polynomial([1 / math.factorial(n) for n in range(7)])
_twice_atanh_series = polynomial([2 / n for n in range(1, 20, 2)])
_stirling_series = polynomial([1 / 12, -1 / 360, 1 / 1260, -1 / 1680, 1 / 1188, -691 / 360360])
_rising_product = polynomial([40320, 109584, 118124, 67284, 22449, 4536, 546, 36, 1])  # (x + 1)(x + 2)...(x + 8)


@helper
def exp(x: float) -> float:
    """Within a few units of the last place. It levels off at 3e-308 and 8e307; NaN stays NaN."""
    x = -708.0 if x < -708.0 else x
    x = 709.0 if x > 709.0 else x
    rounded = x * _LOG2_E + _ROUNDER
    exponent = rounded - _ROUNDER
    return _exp_series(x - exponent * _LN2_HIGH - exponent * _LN2_LOW) * float64_of_bits(bits_of_float64(rounded) << 52)


@helper
def exp32(x: Any) -> np.float32:
    """In single precision, for gradients, and for x ≤ 80 only. It levels off at exp(-60), well clear of denormals."""
    x = np.float32(-60) if x < np.float32(-60) else x
    rounded = x * np.float32(_LOG2_E) + _ROUNDER32
    exponent = rounded - _ROUNDER32
    scale = float32_of_bits(np.int32(bits_of_float32(rounded) << 23))
    return _short_exp_series(x - exponent * _LN2_HIGH32 - exponent * _LN2_LOW32) * scale


@helper
def log(x: float) -> float:
    """For finite x > 0. Zero and denormals give about -709, so that ``x * log(x)`` is 0 at 0; NaN stays NaN."""
    bits = bits_of_float64(x + 0.0)  # Adding zero turns -0.0 into 0.0.
    exponent = (bits - _SQRT_HALF_BITS) >> 52
    mantissa = float64_of_bits(bits - (exponent << 52))
    z = (mantissa - 1.0) / (mantissa + 1.0)
    return float(np.int32(exponent)) * LN2 + z * _twice_atanh_series(z * z) + x * 0.0


@helper
def softplus(x: float) -> float:
    """log(1 + exp(x)), accurate in both tails."""
    small = exp(-abs(x))
    halved = small > 0.4142
    z = (small - 1.0 if halved else small) / (small + (3.0 if halved else 2.0))
    return (x if x > 0 else 0.0) + (LN2 if halved else 0.0) + z * _twice_atanh_series(z * z)


@helper
def log_factorial(x: float) -> float:
    """log Γ(x + 1) for x ≥ 0, by Stirling's series at x + 9."""
    far = x + 9.0
    inverse = 1.0 / far
    stirling = (far - 0.5) * log(far) - far + 0.9189385332046727 + inverse * _stirling_series(inverse * inverse)
    return stirling - log(_rising_product(x))
