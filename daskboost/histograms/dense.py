"""Building the histograms of dense rows. Most of a fit's time is spent here.

Columns are taken a tile at a time, which is as many as keep their bins in the processor's cache.
"""

from typing import Any, NamedTuple, Self

import numpy as np
from numpy import uint64

from daskboost.histograms.fixed_point import (
    PACKED_ROWS,
    FixedPoint,
    add_to_bin,
    lanes_of,
    minus,
    read_bin,
    row_sums,
    sum_of_bins,
    unpack,
)
from daskboost.histograms.shard_view import NodeRows, node_rows, view_at
from daskboost.runtime.intrinsics import add_lanes, array_at, holds_bytes, load_four, offset, prefetch, shortened
from daskboost.runtime.jit import helper, subroutine
from daskboost.runtime.scratch import thread_scratch

TILE_COLUMNS = 32  # With 256 bins each, a tile's packed words take 64 KB.
_WORD = (0,)  # A packed word has one lane, as NARROW bins have two and WIDE ones four.
_ROWS_PER_FLUSH = PACKED_ROWS - 1023  # A word that holds up to 1023 rows has room for this many more.
_TILE_BINS = 2**14
_MOST_SPAN = 2**16  # A tile's columns are listed as uint16, counted from its first.
_STRIDE = 256 + 8  # Words per uint8 column. Not a power of two, or all columns' low codes would share cache sets.
_ROWS_AHEAD = 16
_UPDATES_PER_FLUSH = 2  # Packing pays once each word is updated about this often.


class ColumnSelection(NamedTuple):
    """The columns that a histogram holds. Column ``columns[j]`` starts at bin ``starts[j]``, and the total is last."""

    columns: np.ndarray  # int64, ascending.
    starts: np.ndarray  # int64 (len(columns) + 1,)

    @classmethod
    def of(cls, offsets: np.ndarray, columns: np.ndarray | None = None) -> Self:
        """Select some columns, or all. `offsets` says where each starts in a histogram of all."""
        if columns is None:
            return cls(np.arange(len(offsets) - 1), offsets)
        return cls(columns, np.concatenate([[0], np.cumsum(offsets[columns + 1] - offsets[columns])]))

    @property
    def n_bins(self) -> int:
        return int(self.starts[-1]) + 1

    def take(self, histogram: np.ndarray, sources: np.ndarray) -> np.ndarray:
        """Return these columns' bins, which begin at `sources` in a larger histogram of shape (n_bins, lanes)."""
        starts = self.starts
        return histogram.take(np.repeat(sources - starts[:-1], np.diff(starts)) + np.arange(starts[-1]), axis=0)


class Tile(NamedTuple):
    """One thread's workspace for the tile that it is summing."""

    words: np.ndarray  # int64: packed sums, which are zero between calls.
    columns: np.ndarray  # uint16 (TILE_COLUMNS,): the tile's columns, counted from its first.
    starts: np.ndarray  # uint16 (TILE_COLUMNS,): where each column's bins or words begin.


def tile_of_thread() -> Tile:
    """Return this thread's tile, which has a word for every code that a column can have."""

    def allocate(n_words: int) -> Tile:
        columns, starts = np.zeros((2, TILE_COLUMNS), np.uint16)
        return Tile(np.zeros(n_words, np.int64), columns, starts)

    return thread_scratch("tile", 2**16, allocate)


class _TileCodes(NamedTuple):
    """One shard's codes of the tile."""

    codes: np.ndarray  # Row-major and flat, from the tile's first column on.
    row_width: int
    n_columns: int


@subroutine
def build_dense(
    shards: np.ndarray,
    code_type: np.ndarray,
    node: int,
    selection: ColumnSelection,
    scale: FixedPoint,
    clear: bool,
    tile: Tile,
    histogram: np.ndarray,
) -> None:
    """Add the rows that these shards have in a node to `histogram`, which is int64 (n_bins * lanes,).

    `code_type` is any array with the dtype of the shards' codes. With `clear`, the histogram is emptied first.
    """
    columns, starts, lanes = selection.columns, selection.starts, len(scale.lanes)
    n_tiles = (len(columns) + TILE_COLUMNS - 1) // TILE_COLUMNS
    tile_width = ((len(columns) + n_tiles - 1) // n_tiles + 3) // 4 * 4
    first = n_rows = 0
    for address in shards:
        n_rows += len(node_rows(view_at(address), node).rows)
    while first < len(columns):
        stop = first + _choose_columns(columns[first:], starts[first:], min(tile_width, len(columns) - first), tile)
        own = histogram[starts[first] * lanes : starts[stop] * lanes]
        for i in range(len(own) if clear else 0):
            own[i] = 0
        _sum_tile(shards, code_type, node, n_rows, columns[first], starts[first : stop + 1], scale, tile, own)
        first = stop
    # Any one column holds every row, so the total becomes the sum of the first.
    total = len(histogram) // lanes - 1
    change = minus(sum_of_bins(histogram, 0, starts[1], scale), read_bin(histogram, total, scale))
    add_to_bin(histogram, total, change, scale)


@helper
def _choose_columns(columns: np.ndarray, starts: np.ndarray, most_columns: int, tile: Tile) -> int:
    """List as many of the first `columns` as make a tile, and return their number."""
    n = 1
    while n < most_columns and starts[n + 1] - starts[0] <= _TILE_BINS and columns[n] - columns[0] < _MOST_SPAN:
        n += 1
    for j in range(n):
        tile.columns[j] = columns[j] - columns[0]
    return n


@helper
def _sum_tile(
    shards: np.ndarray,
    code_type: np.ndarray,
    node: int,
    n_rows: Any,
    first_column: int,
    starts: np.ndarray,
    scale: FixedPoint,
    tile: Tile,
    histogram: np.ndarray,
) -> None:
    """Add a node's `n_rows` to the tile's part of a histogram. Words carry over from one shard to the next."""
    n_columns, room = len(starts) - 1, np.int64(PACKED_ROWS)
    packed = scale.packed_gradient_shift > 0 and n_rows * n_columns > _UPDATES_PER_FLUSH * (starts[-1] - starts[0])
    for j in range(n_columns):  # The words of byte codes lie at a fixed stride, which is 25% faster than a look-up.
        tile.starts[j] = j * _STRIDE if packed and holds_bytes(code_type) else starts[j] - starts[0]
    for address in shards:
        shard = view_at(address)
        flat = array_at(code_type, shard.codes, (shard.n_codes,))
        codes, in_node = _TileCodes(flat[first_column:], shard.row_width, n_columns), node_rows(shard, node)
        rows = in_node.rows
        for i in range(min(len(rows), _ROWS_AHEAD)):
            _prefetch_row(codes, np.int64(tile.columns[n_columns - 1]), in_node.gradients, rows[i])
        if not packed:
            _add_run(codes, in_node, np.int64(0), len(rows), tile, scale, scale.lanes, histogram)
        start = np.int64(0)
        while packed and start < len(rows):
            n_taken = min(len(rows) - start, room)
            _add_run(codes, in_node, start, start + n_taken, tile, scale, _WORD, tile.words)
            start, room, n_rows = start + n_taken, room - n_taken, n_rows - n_taken
            if room == 0 or n_rows == 0:
                _flush(tile, starts, scale, n_rows > 0, histogram)
                room = np.int64(_ROWS_PER_FLUSH)


@helper
def _prefetch_row(codes: _TileCodes, span: int, gradients: np.ndarray, row: int) -> None:
    prefetch(codes.codes, row * codes.row_width)
    prefetch(codes.codes, row * codes.row_width + span)
    prefetch(gradients, row)


@subroutine
def _add_run(
    codes: _TileCodes,
    in_node: NodeRows,
    start: int,
    stop: int,
    tile: Tile,
    scale: FixedPoint,
    form: tuple,
    out: np.ndarray,
) -> None:
    """Add the node's rows from `start` to `stop` to words or bins, whichever has as many lanes as `form`.

    Inlined into its caller, the loop would run short of registers.
    """
    if tile.columns[uint64(codes.n_columns - 1)] == codes.n_columns - 1:
        _add_rows(codes, in_node, start, stop, tile, scale, form, True, out)
    else:
        _add_rows(codes, in_node, start, stop, tile, scale, form, False, out)


@helper
def _add_rows(
    codes: _TileCodes,
    in_node: NodeRows,
    start: int,
    stop: int,
    tile: Tile,
    scale: FixedPoint,
    form: tuple,
    consecutive: bool,
    out: np.ndarray,
) -> None:
    """`consecutive` says whether the tile's columns are neighbours, and must be a constant.

    The loop is limited by its memory accesses, so codes are read four in one load, and a four's loads all come before
    its stores, which the processor would otherwise wait for.
    """
    rows, gradients, n_columns = in_node.rows, in_node.gradients, codes.n_columns
    span, last = np.int64(tile.columns[uint64(n_columns - 1)]), len(rows) - 1
    is_strided, size = len(form) == 1 and holds_bytes(codes.codes), uint64(len(form))
    for i in range(start, stop):
        _prefetch_row(codes, span, gradients, rows[uint64(min(i + _ROWS_AHEAD, last))])
        row = np.int64(rows[uint64(i)])
        sums, word = lanes_of(row_sums(gradients, in_node.weights, uint64(row), scale), scale), gradients[uint64(row)]
        lanes = shortened((word, word, word, word) if len(form) == 1 else sums, form)
        line = offset(codes.codes, row * codes.row_width)
        for j in range(0, TILE_COLUMNS, 4):  # A constant bound, so that it unrolls and strides become constants.
            if j + 4 > n_columns:
                break
            a, b, c, d = load_four(line, j) if consecutive else _listed_four(line, tile.columns, j)
            at = _strided_four(j) if is_strided else load_four(tile.starts, j)
            add_lanes(out, (at[0] + a) * size, lanes)
            add_lanes(out, (at[1] + b) * size, lanes)
            add_lanes(out, (at[2] + c) * size, lanes)
            add_lanes(out, (at[3] + d) * size, lanes)
        for k in range(3):
            if k == n_columns & 3:
                break
            j = (n_columns & ~3) + k
            code = uint64(line[uint64(j) if consecutive else uint64(tile.columns[uint64(j)])])
            add_lanes(out, (uint64(j * _STRIDE if is_strided else tile.starts[uint64(j)]) + code) * size, lanes)


@helper
def _listed_four(line: np.ndarray, columns: np.ndarray, j: int) -> tuple:
    a, b, c, d = load_four(columns, j)
    return uint64(line[a]), uint64(line[b]), uint64(line[c]), uint64(line[d])


@helper
def _strided_four(j: int) -> tuple:
    return uint64(j * _STRIDE), uint64((j + 1) * _STRIDE), uint64((j + 2) * _STRIDE), uint64((j + 3) * _STRIDE)


@helper
def _flush(tile: Tile, starts: np.ndarray, scale: FixedPoint, only_full: bool, histogram: np.ndarray) -> None:
    """Move the tile's words into its bins and leave them zero. `only_full` skips columns whose words all have room."""
    for j in range(len(starts) - 1):
        source = tile.words[np.int64(tile.starts[j]) :][: starts[j + 1] - starts[j]]
        counts = 0
        for code in range(len(source) if only_full else 0):
            counts |= source[code]
        if only_full and counts & PACKED_ROWS <= PACKED_ROWS - _ROWS_PER_FLUSH:
            continue
        target = histogram[(starts[j] - starts[0]) * len(scale.lanes) :]
        for code in range(len(source)):
            lanes = lanes_of(unpack(source[code], scale), scale)
            for lane in range(len(scale.lanes)):  # Unlike `add_to_bin`, this vectorises across bins.
                target[len(scale.lanes) * code + lane] += lanes[lane]
            source[code] = 0


class PartialHistogram(NamedTuple):
    """Some columns of one node's histogram, in parts that add up to it: one part for each thread that summed rows."""

    parts: np.ndarray  # int64 (n_parts, n_nodes, n_bins * lanes)
    position: int  # The node's index on the second axis.
    columns: np.ndarray  # int64. A column of -1 is to be passed over.
    starts: np.ndarray  # int64: the bin at which each of them starts, and then where the last ends.


@helper
def add_parts(histogram: PartialHistogram, start: int, out: np.ndarray) -> None:
    """Fill `out` with the sum of the parts, from their int64 number `start` on."""
    parts = histogram.parts
    source = parts[0, histogram.position, start:]
    for i in range(len(out)):
        out[i] = source[i]
    for part in range(1, len(parts)):
        source = parts[part, histogram.position, start:]
        for i in range(len(out)):
            out[i] += source[i]
