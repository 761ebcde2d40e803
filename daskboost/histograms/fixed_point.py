"""A histogram's bins: sums of gradients, hessians, rows and weights, in fixed point.

Integer addition commutes, and that is what makes a model independent of how rows are divided. A bin has two or four
int64 lanes:

    narrow:  gradient | hessian above the count
    wide:    gradient | hessian | count | weight

A node's dense histogram is its columns' bins one after another, and then one bin for the node's total.
When the precision allows it, rows are first added up in single packed words, and those are moved into bins, without
loss, before one holds more than `PACKED_ROWS`. Words take half the cache, which makes an update 35% cheaper.
"""

import sys
from typing import Any, NamedTuple

import numpy as np

from daskboost.runtime.intrinsics import add_lanes, bits_of_float64, float32_of_bits, float64_of_bits, shortened
from daskboost.runtime.jit import helper

NARROW, WIDE = (0, 0), (0, 0, 0, 0)  # Only the length counts. As part of a type, it specialises the kernels.
NO_SUMS = (np.int64(0), np.int64(0), np.int64(0), np.int64(0))

IntSums = tuple[Any, Any, Any, Any]  # int64: gradient, hessian, count and weight

PACKED_COUNT_BITS = 12
PACKED_ROWS = 2**PACKED_COUNT_BITS - 1
MOST_ROW_BITS = 50  # What `to_fixed` can convert.
NARROW_SUM_BITS, WIDE_SUM_BITS = 51, 62  # What `to_float` can.

_LITTLE_ENDIAN = sys.byteorder == "little"
_DITHER_UNIT = 0.9995 * 2.0**-32  # Just short of a half either way, so that whole numbers stay as they are.
_ROUNDER = 1.5 * 2.0**52  # Adding this leaves the nearest integer in a float's low bits.


class FixedPoint(NamedTuple):
    """One round's fixed-point format. A factor turns a real number into units."""

    gradient_factor: float
    hessian_factor: float
    weight_factor: float  # 0 unless weights are summed.
    count_bits: int  # The low bits of a narrow bin's second lane, which hold the count.
    packed_gradient_shift: int  # 0 if rows may not be packed; PACKED_COUNT_BITS if the count stands for the hessian.
    lanes: tuple[int, ...]  # NARROW or WIDE.


@helper
def to_fixed(scaled: float) -> int:
    """Return the nearest integer. Unlike a cast, this vectorises without AVX-512."""
    return bits_of_float64(scaled + _ROUNDER) - bits_of_float64(_ROUNDER)


@helper
def to_float(units: int, scale: FixedPoint) -> float:
    """Return ``float(units)`` in a way that vectorises without AVX-512. A wide sum is converted in two halves."""
    if len(scale.lanes) == 2:
        return float64_of_bits(units + bits_of_float64(_ROUNDER)) - _ROUNDER
    biased = np.uint64(units) ^ np.uint64(2**63)
    high = float64_of_bits(np.int64(biased >> np.uint64(32)) | bits_of_float64(2.0**84))
    low = float64_of_bits(units & 0xFFFFFFFF | bits_of_float64(2.0**52))
    return (high - (2.0**84 + 2.0**63 + 2.0**52)) + low


@helper
def add_to_bin(histogram: np.ndarray, index: int, sums: IntSums, scale: FixedPoint) -> None:
    start = np.uint64(index) * np.uint64(len(scale.lanes))
    add_lanes(histogram, start, shortened(lanes_of(sums, scale), scale.lanes))


@helper
def lanes_of(sums: IntSums, scale: FixedPoint) -> IntSums:
    """Return sums as a bin stores them. Only the first two count if bins are narrow."""
    return (sums[0], (sums[1] << scale.count_bits) + sums[2], sums[2], sums[3]) if len(scale.lanes) == 2 else sums


@helper
def read_lanes(histogram: np.ndarray, index: int, scale: FixedPoint) -> IntSums:
    """Return a bin as it is stored. To make four values, the two lanes of a narrow bin are repeated."""
    start, last = np.uint64(index) * np.uint64(len(scale.lanes)), np.uint64(len(scale.lanes) - 1)
    return (
        histogram[start],
        histogram[start + np.uint64(1)],
        histogram[start + last - np.uint64(1)],
        histogram[start + last],
    )


@helper
def write_lanes(histogram: np.ndarray, index: int, lanes: IntSums, scale: FixedPoint) -> None:
    start = np.uint64(index) * np.uint64(len(scale.lanes))
    histogram[start], histogram[start + np.uint64(1)] = lanes[0], lanes[1]
    if len(scale.lanes) == 4:
        histogram[start + np.uint64(2)], histogram[start + np.uint64(3)] = lanes[2], lanes[3]


@helper
def has_rows(lanes: IntSums, scale: FixedPoint) -> bool:
    return (lanes[1] if len(scale.lanes) == 2 else lanes[2]) != 0  # The lane that holds the count.


@helper
def of_lanes(lanes: IntSums, scale: FixedPoint) -> IntSums:
    if len(scale.lanes) == 2:
        return lanes[0], lanes[1] >> scale.count_bits, lanes[1] & ((1 << scale.count_bits) - 1), np.int64(0)
    return lanes


@helper
def read_bin(histogram: np.ndarray, index: int, scale: FixedPoint) -> IntSums:
    return of_lanes(read_lanes(histogram, index, scale), scale)


@helper
def plus(a: IntSums, b: IntSums) -> IntSums:
    return a[0] + b[0], a[1] + b[1], a[2] + b[2], a[3] + b[3]


@helper
def minus(a: IntSums, b: IntSums) -> IntSums:
    return a[0] - b[0], a[1] - b[1], a[2] - b[2], a[3] - b[3]


@helper
def sum_of_bins(histogram: np.ndarray, start: int, stop: int, scale: FixedPoint) -> IntSums:
    total = NO_SUMS
    for index in range(start, stop):
        total = plus(total, read_bin(histogram, index, scale))
    return total


@helper
def pack_rows(words: np.ndarray, first_row: int, row_ids: np.ndarray, scale: FixedPoint) -> None:
    """Turn each row's float32 gradient and hessian, seen as int64 (n_outputs, n_rows), into a word in their place.

    A word is the gradient, the hessian and a count of 1, from the high bits down. With so few bits, each is rounded
    up with the probability of its fraction, which keeps sums unbiased even when many rows share a value.
    It goes by the row's index in the data set, which `row_ids` gives unless it is empty.
    """
    hessian_factor = scale.hessian_factor if scale.packed_gradient_shift > PACKED_COUNT_BITS else 0.0
    for output in range(len(words)):
        own = words[output]
        for row in range(len(own)):
            gradient, hessian = split_gradient_pair(own[row])
            # Two Weyl sequences over the global row index, in (-0.5, 0.5).
            index = row_ids[row] if len(row_ids) else np.uint32(first_row + row)
            first = np.int32(index * np.uint32(0x9E3779B9)) * _DITHER_UNIT
            second = np.int32(index * np.uint32(0xC13FA9A9)) * _DITHER_UNIT
            own[row] = (
                (to_fixed(gradient * scale.gradient_factor + first) << scale.packed_gradient_shift)
                + (to_fixed(hessian * hessian_factor + second) << PACKED_COUNT_BITS)
                + 1
            )


@helper
def row_sums(gradients: np.ndarray, weights: np.ndarray, row: int, scale: FixedPoint) -> IntSums:
    """Return what one row adds to a bin.

    Each int64 of `gradients` is a packed word or, if the scale does not pack, a float32 gradient and hessian. `weights`
    is read only if weights are summed.
    """
    if scale.packed_gradient_shift:
        return unpack(gradients[row], scale)
    gradient, hessian = split_gradient_pair(gradients[row])
    weight = np.int64(0)
    if len(scale.lanes) == 4 and scale.weight_factor > 0:
        weight = to_fixed(weights[row] * scale.weight_factor)
    return to_fixed(gradient * scale.gradient_factor), to_fixed(hessian * scale.hessian_factor), np.int64(1), weight


@helper
def split_gradient_pair(pair: int) -> tuple[float, float]:
    """Return the float32 gradient and hessian that lie in the eight bytes of `pair`."""
    low, high = np.float64(float32_of_bits(np.int32(pair))), np.float64(float32_of_bits(np.int32(pair >> 32)))
    return (low, high) if _LITTLE_ENDIAN else (high, low)


@helper
def unpack(word: int, scale: FixedPoint) -> IntSums:
    shift = scale.packed_gradient_shift
    hessian = (word & ((1 << shift) - 1)) >> (PACKED_COUNT_BITS * (shift > PACKED_COUNT_BITS))
    return word >> shift, hessian, word & PACKED_ROWS, np.int64(0)
