"""Sums of floats with no rounding at all, so that their order cannot matter.

A total is a Python integer in units of 2**-1074, the least float64. Totals add with ``+``.
"""

import math
from typing import Any

import numpy as np

from daskboost.runtime.intrinsics import bits_of_float64, float64_of_bits
from daskboost.runtime.jit import kernel
from daskboost.runtime.scratch import scratch_floats

ONE = 1 << 1074

TILE = 1024  # Small enough for the first-level cache, and for a tile's 51-bit digits to add up within an int64.
_MAGNITUDE = 2**63 - 1
_LARGEST_EXPONENT = 2040  # Biased. Values past it, near 3e306, count as not finite.
_NOT_FINITE_PLACE = 2300  # So far above every finite place that no sum of those can reach or cancel it.
N_PLACES = _NOT_FINITE_PLACE + 1


def exact_sum(values: np.ndarray, weights: np.ndarray | None = None) -> int:
    """Return the total of `values`, each times its weight. A value of weight 0 is skipped, even if it is NaN."""
    places = np.zeros(N_PLACES, np.int64)
    add_to_places(np.ascontiguousarray(values, np.float64).ravel(), weights, scratch_floats("sums", TILE), places)
    return totals_of(places[None])[0]


def totals_of(places: np.ndarray) -> list[int]:
    """Return the totals whose digits `add_to_places` has written to the rows of `places`."""
    totals, digits = [0] * len(places), places.ravel()
    used = (digits != 0).nonzero()[0]
    for index, digit in zip(used.tolist(), digits[used].tolist(), strict=True):
        totals[index // N_PLACES] += digit << index % N_PLACES
    return totals


def weighted_totals(values: np.ndarray, weights: np.ndarray | None) -> tuple[int, int]:
    """Return the numerator and denominator of a weighted mean."""
    return exact_sum(values, weights), len(values) * ONE if weights is None else exact_sum(weights)


def add_totals(first: tuple[int, ...], second: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(a + b for a, b in zip(first, second, strict=True))


def ratio(numerator: int, denominator: int) -> float:
    """Divide two totals, rounding once. It is NaN if the denominator is 0 or either took in a non-finite value."""
    if denominator == 0 or max(numerator, denominator).bit_length() >= _NOT_FINITE_PLACE:
        return math.nan
    try:
        return numerator / denominator
    except OverflowError:
        return math.inf if (numerator > 0) == (denominator > 0) else -math.inf


def total_to_float(total: int) -> float:
    return ratio(total, ONE)


@kernel
def add_to_places(values: np.ndarray, weights: np.ndarray | None, tile: np.ndarray, places: np.ndarray) -> None:
    """Add `values` to a number whose digit ``places[p]`` is worth 2**p units.

    Adding a large constant rounds a value to a grid and leaves the multiple in the sum's low bits. Each pass so takes
    the top 50 bits off a tile, in vector instructions, until nothing remains: two passes for most data.
    """
    for start in range(0, len(values), TILE):
        part = values[start : start + TILE]
        first = np.uint64(start)
        largest: Any = 0
        for i in range(len(part)):
            value = part[i]
            if weights is not None:
                weight = weights[first + np.uint64(i)]
                value = value * weight if weight != 0 else 0.0
            tile[i] = value
            largest = max(largest, np.int32((bits_of_float64(value) & _MAGNITUDE) >> 52))
        if largest > _LARGEST_EXPONENT:
            places[_NOT_FINITE_PLACE] += 1
            continue
        place = largest + 2
        while True:
            shift_bits = (place + 1) << 52 | 1 << 51
            shift = float64_of_bits(shift_bits)
            digit = remaining = 0
            for i in range(len(part)):
                shifted = tile[i] + shift
                digit += bits_of_float64(shifted) - shift_bits
                tile[i] -= shifted - shift
                remaining |= bits_of_float64(tile[i])
            places[place] += digit & 0xFFFFFFFF
            places[place + 32] += digit >> 32
            if place == 0 or remaining & _MAGNITUDE == 0:
                break
            place = max(place - 51, 0)
