"""Histogram cells: sums of gradient, hessian, rows and weight, in fixed point.

Integer addition commutes, and that is what makes a model independent of how rows are divided. A cell is

    narrow, 2 x int64:  gradient | hessian above the count
    wide,   4 x int64:  gradient | hessian | count | weight

A node's histogram is its columns' cells one after another, then one cell for the node's total.
When the precision allows it, rows are first added up `PACKED_ROWS` at a time in single words, without loss: those
take half the cache, which made an update 35% cheaper.
"""

from typing import NamedTuple

import numpy as np

from daskboost.intrinsics import add_lanes
from daskboost.jit import helper

NARROW, WIDE = (0, 0), (0, 0, 0, 0)  # Only the length counts. As part of a type, it specialises the kernels.

PACKED_COUNT_BITS = 12
PACKED_ROWS = 2**PACKED_COUNT_BITS - 1
DITHER_BITS = 16


class Scale(NamedTuple):
    """One round's fixed-point format. A factor turns a real number into units."""

    gradient_factor: float
    hessian_factor: float
    weight_factor: float  # 0 unless weights are summed
    count_bits: int  # of a narrow cell
    packed_gradient_shift: int  # 0 if rows may not be packed; PACKED_COUNT_BITS if the count serves as the hessian
    lanes: tuple[int, ...]


@helper
def to_units(gradient: float, hessian: float, global_row: int, scale: Scale) -> tuple[int, int]:
    """One row's gradient and hessian as integers.

    Each is rounded up with the probability of its fraction, so sums are unbiased even when many rows share a value.
    """
    dither = np.uint64(global_row) * np.uint64(0x9E3779B97F4A7C15)
    fine_gradient = np.int64(gradient * (scale.gradient_factor * 2.0**DITHER_BITS))
    fine_hessian = np.int64(hessian * (scale.hessian_factor * 2.0**DITHER_BITS) + 0.5)
    return (
        (fine_gradient + np.int64(dither >> np.uint64(64 - DITHER_BITS))) >> DITHER_BITS,
        (fine_hessian + (np.int64(dither >> np.uint64(32)) & (2**DITHER_BITS - 1))) >> DITHER_BITS,
    )


@helper
def add_to_cell(cells: np.ndarray, index: int, sums: tuple[int, int, int, int], scale: Scale) -> None:
    start = np.uint64(index) * np.uint64(len(scale.lanes))
    if len(scale.lanes) == 2:
        add_lanes(cells, start, (sums[0], (sums[1] << scale.count_bits) + sums[2]))
    else:
        add_lanes(cells, start, sums)


@helper
def read_cell(cells: np.ndarray, index: int, scale: Scale) -> tuple[int, int, int, int]:
    """(gradient, hessian, count, weight), in units."""
    start = np.uint64(index) * np.uint64(len(scale.lanes))
    gradient, second = cells[start], cells[start + np.uint64(1)]
    if len(scale.lanes) == 2:
        return gradient, second >> scale.count_bits, second & ((1 << scale.count_bits) - 1), np.int64(0)
    return gradient, second, cells[start + np.uint64(2)], cells[start + np.uint64(3)]


@helper
def plus(a: tuple[int, int, int, int], b: tuple[int, int, int, int]) -> tuple[int, int, int, int]:
    return a[0] + b[0], a[1] + b[1], a[2] + b[2], a[3] + b[3]


@helper
def minus(a: tuple[int, int, int, int], b: tuple[int, int, int, int]) -> tuple[int, int, int, int]:
    return a[0] - b[0], a[1] - b[1], a[2] - b[2], a[3] - b[3]


@helper
def sum_of_cells(cells: np.ndarray, start: int, stop: int, scale: Scale) -> tuple[int, int, int, int]:
    total = (np.int64(0), np.int64(0), np.int64(0), np.int64(0))
    for index in range(start, stop):
        total = plus(total, read_cell(cells, index, scale))
    return total


@helper
def pack(gradient: int, hessian: int, scale: Scale) -> int:
    """One row as a word: gradient, hessian and a count of 1, from the high bits down."""
    hessian_place = (1 << PACKED_COUNT_BITS) * (scale.packed_gradient_shift > PACKED_COUNT_BITS)
    return (gradient << scale.packed_gradient_shift) + hessian * hessian_place + 1


@helper
def unpack(word: int, scale: Scale) -> tuple[int, int, int, int]:
    shift = scale.packed_gradient_shift
    hessian = (word & ((1 << shift) - 1)) >> (PACKED_COUNT_BITS * (shift > PACKED_COUNT_BITS))
    return word >> shift, hessian, word & PACKED_ROWS, np.int64(0)
