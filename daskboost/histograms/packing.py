"""Packing histograms for the wire, without loss, into as few bits as their counts allow.

Bins are packed in blocks of 64. A bin's fields are its count less the block's least, and its other sums less the count
times the block's mean for a row. So a sum of n rows costs about the bits of its noise, which grows as sqrt(n), and a
constant hessian costs none. Each field has one width in a block, and empty bins are left out:

    number of bins with rows | their mask, unless that is none or all | each field's mean (or least) and width | fields

A bin's fields lie together if they fit one word, and otherwise each field has a run of its own. Any mean gives
the same sums back. Blocks form sections, which begin with their size, for threads to share.
"""

import sys
import threading
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic
from numpy import uint64

from daskboost.histograms.fixed_point import FixedPoint, lanes_of, plus, read_bin, read_lanes, write_lanes
from daskboost.runtime.intrinsics import indexed_address, offset, trailing_zeros
from daskboost.runtime.jit import helper, kernel, subroutine
from daskboost.runtime.threads import run_in_threads

int64: Any = np.int64  # In a kernel this is the type of every int, which mypy cannot know.

_BLOCK_BINS = 64
_SECTION_BLOCKS = 2048  # Enough work to be worth waking a thread.
_WORD_BYTES = 8
_WORD_BITS = 56  # What one word holds wherever it starts in a byte. A wider field takes 64 bits, and so whole bytes.
_MOST_HEADER_BYTES = 1 + _WORD_BYTES + 4 * (10 + 1)
_MOST_GAP_BYTES = 5
_COUNT = 2  # Its place in `IntSums`.


class _Scratch(threading.local):
    """Each thread's working space. Dask's workers return freed memory at once, so a new one would double the time."""

    def __init__(self) -> None:
        most_block_bytes = _MOST_HEADER_BYTES + 4 * _BLOCK_BINS * _WORD_BYTES
        self.fields = np.empty((4, _BLOCK_BINS), np.int64)
        self.out = np.empty(_SECTION_BLOCKS * most_block_bytes + 2 * _WORD_BYTES, np.uint8)  # Mostly never touched.


_scratch = _Scratch()


def pack_bins(histograms: np.ndarray, start: int, stop: int, scale: FixedPoint, n_threads: int = 1) -> np.ndarray:
    """Return bins `start` to `stop` of every node, packed into a new array of uint8.

    `histograms` is C-contiguous int64 (n_nodes, n_bins * lanes). A bin whose count is 0 must be all zero.
    """

    def pack(blocks: tuple[int, int]) -> np.ndarray:
        size = _pack_section(histograms, start, stop, blocks, scale, _scratch.fields, _scratch.out)
        return _scratch.out[:size].copy()

    sections = run_in_threads(pack, _sections(len(histograms), stop - start), n_threads)
    return sections[0] if len(sections) == 1 else np.concatenate([np.empty(0, np.uint8), *sections])


def add_packed(
    packed: np.ndarray, histograms: np.ndarray, start: int, stop: int, scale: FixedPoint, n_threads: int = 1
) -> None:
    """Add what `pack_bins` returned to bins `start` to `stop` of each node of `histograms`.

    There must be as many nodes, and as many bins from `start` to `stop`, as were packed.
    """
    sections, at = [], 0
    for blocks in _sections(len(histograms), stop - start):
        sections.append((packed[at:], blocks))
        at += int.from_bytes(packed[at : at + _WORD_BYTES].data, "little")
    run_in_threads(
        lambda section: _add_section(*section, histograms, start, stop, scale, _scratch.fields), sections, n_threads
    )


def pack_gaps(bins: np.ndarray) -> np.ndarray:
    """Return uint32 bin numbers as uint8. One that is less than 128 above the one before it takes one byte."""
    out = np.empty(_MOST_GAP_BYTES * len(bins), np.uint8)
    out.resize(_pack_gaps(bins, out), refcheck=False)
    return out


@kernel
def _pack_gaps(bins: np.ndarray, out: np.ndarray) -> int:
    at, previous = 0, 0
    for number in bins:
        at, previous = _write_varint(out, at, (int64(number) - previous) & 0xFFFFFFFF), int64(number)
    return at


@kernel
def unpack_gaps(packed: np.ndarray, out: np.ndarray) -> None:
    """Fill `out`, of uint32, with the bin numbers that `pack_gaps` was given."""
    at, number = 0, 0
    for i in range(len(out)):
        gap, at = _read_varint(packed, at)
        number += gap
        out[i] = number


def _sections(n_nodes: int, n_bins: int) -> list[tuple[int, int]]:
    """Return each section's first block and the one after its last. Blocks are numbered through all nodes."""
    n_blocks = n_nodes * -(-n_bins // _BLOCK_BINS)
    return [(first, min(first + _SECTION_BLOCKS, n_blocks)) for first in range(0, n_blocks, _SECTION_BLOCKS)]


@helper
def _n_fields(scale: FixedPoint) -> int:
    return 3 if len(scale.lanes) == 2 else 4


@helper
def _block_of(histograms: np.ndarray, start: int, stop: int, block: int, scale: FixedPoint) -> tuple[np.ndarray, int]:
    """Return a node's histogram from the block's first bin on, and the block's number of bins."""
    per_node = (stop - start + _BLOCK_BINS - 1) // _BLOCK_BINS
    first = start + block % per_node * _BLOCK_BINS
    return offset(histograms[block // per_node], first * len(scale.lanes)), min(_BLOCK_BINS, stop - first)


@kernel
def _pack_section(
    histograms: np.ndarray,
    start: int,
    stop: int,
    blocks: tuple[int, int],
    scale: FixedPoint,
    fields: np.ndarray,
    out: np.ndarray,
) -> int:
    """Return the section's size. `fields` is scratch space, int64 (4, 64)."""
    at = _WORD_BYTES
    for block in range(blocks[0], blocks[1]):
        bins, n_bins = _block_of(histograms, start, stop, block, scale)
        at = _pack_block(bins, n_bins, scale, fields, out, at)
    _store_word(out, at, 0)  # Reading the last field loads a whole word.
    _store_word(out, 0, at + _WORD_BYTES)
    return at + _WORD_BYTES


@helper
def _pack_block(bins: np.ndarray, n_bins: int, scale: FixedPoint, fields: np.ndarray, out: np.ndarray, at: int) -> int:
    """Return the new end of `out`. Empty bins go through all loops but the one that writes, so that they vectorise."""
    counts, present, n_present, n_rows, least = fields[_COUNT], 0, 0, 0, uint64(2**64 - 1)
    for i in range(n_bins):
        sums = read_bin(bins, i, scale)
        fields[0, i], fields[1, i], counts[i] = sums[:3]
        if _n_fields(scale) == 4:
            fields[3, i] = sums[3]
        count = sums[_COUNT]
        present, n_present, n_rows = present | int64(count != 0) << i, n_present + (count != 0), n_rows + count
        least = min(least, uint64(count - 1))  # An empty bin wraps around to the greatest.
    out[at] = n_present
    at += 1
    if not n_present:
        return at
    if n_present < n_bins:
        _store_word(out, at, present)
        at += _WORD_BYTES

    gradient, at = _subtract_mean(fields[0], counts, n_bins, n_rows, out, at)
    hessian, at = _subtract_mean(fields[1], counts, n_bins, n_rows, out, at)
    weight, used, least_count = 0, 0, int64(least) + 1
    if _n_fields(scale) == 4:
        weight, at = _subtract_mean(fields[3], counts, n_bins, n_rows, out, at)
    for i in range(n_bins):
        counts[i] = counts[i] - least_count if counts[i] else 0
        used |= counts[i]
    count, at = _write_field_header(least_count, used, out, at)

    widths = gradient, hessian, count, weight
    width = gradient + hessian + count + weight
    if width <= _WORD_BITS:
        for i in range(n_bins):
            word = fields[3, i] + _bias(weight) if _n_fields(scale) == 4 else 0
            word = ((word << count | counts[i]) << hessian) + fields[1, i] + _bias(hessian)
            fields[0, i] += word << gradient
        return _write_run(fields[0], _bias(gradient), present, width, out, at)
    for field in range(_n_fields(scale)):
        at = _write_run(fields[field], 0 if field == _COUNT else _bias(widths[field]), present, widths[field], out, at)
    return at


@subroutine
def _subtract_mean(
    sums: np.ndarray, counts: np.ndarray, n_bins: int, n_rows: int, out: np.ndarray, at: int
) -> tuple[int, int]:
    """Turn sums into residuals in place, and write the field's header. Returns its width and the new end of `out`."""
    total, used = 0, 0
    for i in range(n_bins):
        total += sums[i]
    mean = total // max(n_rows, 1)
    for i in range(n_bins):
        sums[i] -= counts[i] * mean
        used |= _zigzag(sums[i])
    return _write_field_header(mean, used, out, at)


@helper
def _write_field_header(base: int, used: int, out: np.ndarray, at: int) -> tuple[int, int]:
    """Return the width that holds the bits of `used`, and the new end of `out`."""
    width = _bit_length(used)
    width = width if width <= _WORD_BITS else 64
    out[at] = width
    return width, _write_varint(out, at + 1, _zigzag(base))


@helper
def _read_field_header(packed: np.ndarray, at: int) -> tuple[int, int, int]:
    """Return the field's width, its mean or least, and the place after them."""
    zigzag, end = _read_varint(packed, at + 1)
    return int64(packed[at]), _shifted_down(zigzag, 1) ^ -(zigzag & 1), end


@subroutine
def _write_run(values: np.ndarray, bias: int, present: int, width: int, out: np.ndarray, at: int) -> int:
    """Write each present bin's value plus `bias` in `width` bits, and return the new end of `out`."""
    word, n_bits, kept = 0, 0, -int64(width < 64)
    while present:
        word |= values[uint64(trailing_zeros(present))] + bias << n_bits
        _store_word(out, at, word)
        n_bits += width
        word = _shifted_down(word, n_bits & 56) & kept
        at, n_bits, present = at + (n_bits >> 3), n_bits & 7, _without_lowest(present)
    return at + (n_bits > 0)


@kernel
def _add_section(
    packed: np.ndarray,
    blocks: tuple[int, int],
    histograms: np.ndarray,
    start: int,
    stop: int,
    scale: FixedPoint,
    fields: np.ndarray,
) -> None:
    at = _WORD_BYTES
    for block in range(blocks[0], blocks[1]):
        bins, n_bins = _block_of(histograms, start, stop, block, scale)
        n_present, present = int64(packed[at]), _mask(n_bins)
        at += 1
        if 0 < n_present < n_bins:
            present, at = _load_word(packed, at), at + _WORD_BYTES
        if n_present:
            at = _add_block(packed, at, present, scale, fields, bins, n_bins)


@subroutine
def _add_block(
    packed: np.ndarray, at: int, present: int, scale: FixedPoint, fields: np.ndarray, bins: np.ndarray, n_bins: int
) -> int:
    """Add the block whose field headers begin at `at`, and return the place after it."""
    gradient, gradient_mean, at = _read_field_header(packed, at)
    hessian, hessian_mean, at = _read_field_header(packed, at)
    weight, weight_mean = 0, 0
    if _n_fields(scale) == 4:
        weight, weight_mean, at = _read_field_header(packed, at)
    count, least, at = _read_field_header(packed, at)
    widths, width = (gradient, hessian, count, weight), gradient + hessian + count + weight
    if width <= _WORD_BITS:
        at = _read_run(packed, at, present, width, fields[0])
        rows, shifts = (0, 0, 0, 0), (0, gradient, gradient + hessian, width - weight)
    else:
        for field in range(_n_fields(scale)):
            at = _read_run(packed, at, present, widths[field], fields[field])
        rows, shifts = (0, 1, 2, 3), (0, 0, 0, 0)

    gradients, hessians, counts, weights = fields[rows[0]], fields[rows[1]], fields[rows[2]], fields[rows[3]]
    for i in range(n_bins):  # Empty bins are masked, not skipped, so that this vectorises.
        kept = -(_shifted_down(present, i) & 1)
        n_rows = (_shifted_down(counts[i], shifts[2]) & _mask(count)) + least
        sums = (
            _residual(gradients[i], shifts[0], gradient) + n_rows * gradient_mean & kept,
            _residual(hessians[i], shifts[1], hessian) + n_rows * hessian_mean & kept,
            n_rows & kept,
            _residual(weights[i], shifts[3], weight) + n_rows * weight_mean & kept,
        )
        write_lanes(bins, i, plus(read_lanes(bins, i, scale), lanes_of(sums, scale)), scale)
    return at


@subroutine
def _read_run(packed: np.ndarray, at: int, present: int, width: int, out: np.ndarray) -> int:
    """Give each present bin a word of `out` whose low bits are its value. Returns the place after the run."""
    bit = 8 * at
    while present:
        out[uint64(trailing_zeros(present))] = _shifted_down(_load_word(packed, bit >> 3), bit & 7)
        bit, present = bit + width, _without_lowest(present)
    return (bit + 7) >> 3


@helper
def _residual(word: int, shift: int, width: int) -> int:
    return (_shifted_down(word, shift) & _mask(width)) - _bias(width)


@helper
def _mask(width: int) -> int:
    return (1 << width) - 1 if width < 64 else -1


@helper
def _bias(width: int) -> int:
    """Return what is added to a signed residual of this width so that it needs no bits above it."""
    return 1 << width - 1 if 0 < width < 64 else 0


@helper
def _zigzag(value: int) -> int:
    """Number 0, -1, 1, -2 and so on from 0 up, so that small values of either sign have few bits."""
    return value << 1 ^ value >> 63


@helper
def _without_lowest(bits: int) -> int:
    return bits & int64(uint64(bits) - uint64(1))


@helper
def _shifted_down(word: int, n_bits: int) -> int:
    return int64(uint64(word) >> uint64(n_bits))


@helper
def _write_varint(out: np.ndarray, at: int, value: int) -> int:
    """Write seven bits to a byte, whose high bit says that more follow. Returns the new end."""
    while value >> 7:
        out[uint64(at)] = value & 127 | 128
        at, value = at + 1, _shifted_down(value, 7)
    out[uint64(at)] = value
    return at + 1


@helper
def _read_varint(packed: np.ndarray, at: int) -> tuple[int, int]:
    """Return the value, and the place after it."""
    value, shift, byte = 0, 0, 128
    while byte & 128:
        byte = int64(packed[uint64(at)])
        value, shift, at = value | (byte & 127) << shift, shift + 7, at + 1
    return value, at


def _word_address(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    address = indexed_address(context, builder, signature, arguments, _WORD_BYTES)
    return builder.bitcast(address, ir.IntType(64).as_pointer())


def _little_endian(builder: Any, word: Any) -> Any:
    return word if sys.byteorder == "little" else builder.bswap(word)


def _load(_: Any, array: Any, index: Any) -> Any:
    """The int64 that begins at any place of an array of bytes."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return _little_endian(builder, builder.load(_word_address(context, builder, signature, arguments), align=1))

    return types.int64(array, index), generate


def _store(_: Any, array: Any, index: Any, word: Any) -> Any:
    """Write an int64 at any place of an array of bytes."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        address = _word_address(context, builder, signature, arguments)
        builder.store(_little_endian(builder, arguments[2]), address, align=1)

    return types.void(array, index, types.int64), generate


def _count_bits(_: Any, word: Any) -> Any:
    """``int.bit_length`` of a word taken as unsigned."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.sub(ir.IntType(64)(64), builder.ctlz(arguments[0], ir.IntType(1)(0)))

    return types.int64(types.int64), generate


_load_word: Any = intrinsic(_load)
_store_word: Any = intrinsic(_store)
_bit_length: Any = intrinsic(_count_bits)
