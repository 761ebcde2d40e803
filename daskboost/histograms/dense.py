"""Adding rows to a tile of a few columns: most of a fit's time is spent here.

`codes` is a shard's row-major codes, flat and from the tile's first column on. No index is checked.

The kernels that sum the rows of nodes.

Shapes: `gradients` is int64 (n_outputs, n_rows), as `row_sums` reads it; `order` and `ranges` are a `Partition`'s.
"""

from typing import NamedTuple

import numpy as np
from numpy import uint64

from daskboost.histograms.fixed_point import (
    PACKED_ROWS,
    FixedPointScale,
    add_to_bin,
    lanes_of,
    minus,
    read_bin,
    row_sums,
    sum_of_bins,
    to_fixed,
    unpack,
)
from daskboost.histograms.shard_view import CODES, N_ROWS, state_at
from daskboost.intrinsics import add_lanes, array_at, holds_bytes, load_four, offset, prefetch, shortened
from daskboost.jit import helper, kernel, subroutine

TILE_COLUMNS = 32  # With 256 bins each, a tile's packed words take 64 KB.
WORD = (0,)  # As NARROW and WIDE are for cells.
RUN_ROWS = PACKED_ROWS - 1023  # A word that holds up to 1023 rows has room for this many more.
_TILE_CELLS = 2**14
_MOST_SPAN = 2**16  # of a tile's columns, which are listed as uint16
_STRIDE = 256 + 8  # Words per uint8 column. Not a power of two, or all columns' low codes would share cache sets.
_ROWS_AHEAD = 16
_YES, _NO = np.True_, np.False_  # Constants to LLVM, whereas Numba would translate a callee anew for each literal.


class Tile(NamedTuple):
    """One thread's workspace. The last two describe the tile in hand, from its first column."""

    words: np.ndarray  # int64: zero between calls
    columns: np.ndarray  # uint16
    starts: np.ndarray  # uint16: where each column's cells or words begin


@helper
def choose_columns(columns: np.ndarray, places: np.ndarray, most_columns: int, tile: Tile) -> int:
    """Take as many of the first `columns` as make a tile. Returns their number."""
    n = 1
    while n < most_columns and places[n + 1] - places[0] <= _TILE_CELLS and columns[n] - columns[0] < _MOST_SPAN:
        n += 1
    for j in range(n):
        tile.columns[j] = columns[j] - columns[0]
    return n


@helper
def place_columns(places: np.ndarray, codes: np.ndarray, packed: bool, tile: Tile) -> None:
    """The words of byte codes lie at a fixed stride, which needs no look-up and is 25% faster."""
    for j in range(len(places) - 1):
        tile.starts[j] = j * _STRIDE if packed and holds_bytes(codes) else places[j] - places[0]


@helper
def prefetch_first_rows(codes: np.ndarray, width: int, rows: np.ndarray, pairs: np.ndarray, span: int) -> None:
    for i in range(min(len(rows), _ROWS_AHEAD)):
        _prefetch_row(codes, width, span, pairs, rows[i])


@helper
def _prefetch_row(codes: np.ndarray, width: int, span: int, pairs: np.ndarray, row: int) -> None:
    prefetch(codes, row * width)
    prefetch(codes, row * width + span)
    prefetch(pairs, row)


@subroutine
def add_run(
    codes: np.ndarray,
    width: int,
    rows: np.ndarray,
    n_rows: int,
    pairs: np.ndarray,
    weights: np.ndarray,
    n_columns: int,
    tile: Tile,
    scale: FixedPointScale,
    form: tuple,
    out: np.ndarray,
) -> None:
    """Add the first `n_rows` of `rows` to words or cells, as `form` says.

    Inlined into its caller, the loop would run short of registers.
    """
    if tile.columns[uint64(n_columns - 1)] == n_columns - 1:
        _add_rows(codes, width, rows, n_rows, pairs, weights, n_columns, tile, scale, form, _YES, out)
    else:
        _add_rows(codes, width, rows, n_rows, pairs, weights, n_columns, tile, scale, form, _NO, out)


@helper
def _add_rows(
    codes: np.ndarray,
    width: int,
    rows: np.ndarray,
    n_rows: int,
    pairs: np.ndarray,
    weights: np.ndarray,
    n_columns: int,
    tile: Tile,
    scale: FixedPointScale,
    form: tuple,
    consecutive: bool,
    out: np.ndarray,
) -> None:
    """`consecutive` must be a constant.

    The loop is limited by its memory accesses, so codes are read four in one load, and a four's loads all come before
    its stores, which the processor would otherwise wait for.
    """
    span, last = np.int64(tile.columns[uint64(n_columns - 1)]), len(rows) - 1
    is_strided, size = len(form) == 1 and holds_bytes(codes), uint64(len(form))
    for i in range(n_rows):
        _prefetch_row(codes, width, span, pairs, rows[uint64(min(i + _ROWS_AHEAD, last))])
        row = np.int64(rows[uint64(i)])
        cell, word = lanes_of(row_sums(pairs, weights, uint64(row), scale), scale), pairs[uint64(row)]
        lanes, line = shortened((word, word, word, word) if len(form) == 1 else cell, form), offset(codes, row * width)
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
def flush(tile: Tile, places: np.ndarray, scale: FixedPointScale, only_full: bool, histogram: np.ndarray) -> None:
    """Move a tile's words into its cells and leave them zero: all, or those of columns with a word that is filling."""
    for j in range(len(places) - 1):
        source = tile.words[np.int64(tile.starts[j]) :][: places[j + 1] - places[j]]
        counts = 0
        for code in range(len(source) if only_full else 0):
            counts |= source[code]
        if only_full and counts & PACKED_ROWS <= PACKED_ROWS - RUN_ROWS:
            continue
        target = histogram[places[j] * len(scale.lanes) :]
        for code in range(len(source)):
            lanes = lanes_of(unpack(source[code], scale), scale)
            for lane in range(len(scale.lanes)):  # Unlike `add_to_bin`, this vectorises across cells.
                target[len(scale.lanes) * code + lane] += lanes[lane]
            source[code] = 0


_UPDATES_PER_FLUSH = 2  # Packing pays once each word is updated about this often.


@helper
def _clear(values: np.ndarray) -> None:
    for i in range(len(values)):
        values[i] = 0


@helper
def node_rows(order: np.ndarray, ranges: np.ndarray, node: int, gradients: np.ndarray) -> tuple:
    """A node's rows, and the gradient pairs of its tree."""
    n_rows = gradients.shape[1]
    output = ranges[node, 0] // n_rows
    return order[ranges[node, 0] : ranges[node, 1]], gradients.reshape(-1)[n_rows * output :]


@helper
def _sum_tile(
    shards: np.ndarray,
    some_codes: np.ndarray,
    node: int,
    n_rows: int,
    first_column: int,
    places: np.ndarray,
    scale: FixedPointScale,
    tile: Tile,
    cells: np.ndarray,
) -> None:
    """Add a node's `n_rows` to the cells of the tile in hand. Words carry over from one shard to the next."""
    n_columns, width, room = len(places) - 1, some_codes.shape[1], PACKED_ROWS
    packed = scale.packed_gradient_shift > 0 and n_rows * n_columns > _UPDATES_PER_FLUSH * (places[-1] - places[0])
    place_columns(places, some_codes, packed, tile)
    own_cells = cells[places[0] * len(scale.lanes) :]
    for shard in range(len(shards)):
        codes = array_at(some_codes, shards[shard, CODES], (shards[shard, N_ROWS] * width,))[first_column:]
        order, ranges, gradients, weights = state_at(shards[shard])
        rows, pairs = node_rows(order, ranges, node, gradients)
        prefetch_first_rows(codes, width, rows, pairs, tile.columns[n_columns - 1])
        if not packed:
            add_run(codes, width, rows, len(rows), pairs, weights, n_columns, tile, scale, scale.lanes, own_cells)
        while packed and len(rows):
            n_taken = min(len(rows), room)
            add_run(codes, width, rows, n_taken, pairs, weights, n_columns, tile, scale, WORD, tile.words)
            rows, room, n_rows = rows[n_taken:], room - n_taken, n_rows - n_taken
            if room == 0 or n_rows == 0:
                flush(tile, places, scale, n_rows > 0, cells)
                room = RUN_ROWS


@kernel
def build_dense(
    shards: np.ndarray,
    some_codes: np.ndarray,
    nodes: np.ndarray,
    columns: np.ndarray,
    places: np.ndarray,
    scale: FixedPointScale,
    clear: bool,
    tile: Tile,
    out: np.ndarray,
) -> None:
    """Add each node's rows in these shards to its histogram, where column ``columns[j]`` starts at cell ``places[j]``.

    `shards` is a table of addresses, and `some_codes` gives the type and width of their codes. `out` is int64
    (n_nodes, n_cells * lanes). Only those columns' cells are cleared and written, and the total with the first.
    """
    lanes = len(scale.lanes)
    n_tiles = (len(columns) + TILE_COLUMNS - 1) // TILE_COLUMNS
    tile_width = ((len(columns) + n_tiles - 1) // n_tiles + 3) // 4 * 4
    for position in range(len(nodes)):
        node, cells, start, n_rows = nodes[position], out[position], 0, 0
        for shard in range(len(shards)):
            ranges = state_at(shards[shard]).ranges
            n_rows += ranges[node, 1] - ranges[node, 0]
        while start < len(columns):
            stop = start + choose_columns(columns[start:], places[start:], min(tile_width, len(columns) - start), tile)
            if clear:
                _clear(cells[places[start] * lanes : places[stop] * lanes])
            _sum_tile(shards, some_codes, node, n_rows, columns[start], places[start : stop + 1], scale, tile, cells)
            start = stop
        if places[0] == 0:
            total = len(cells) // lanes - 1
            missing = minus(sum_of_bins(cells, 0, places[1], scale), read_bin(cells, total, scale))
            add_to_bin(cells, total, missing, scale)


@kernel
def sum_squared_gradients(
    gradients: np.ndarray,
    weights: np.ndarray,
    order: np.ndarray,
    ranges: np.ndarray,
    nodes: np.ndarray,
    scale: FixedPointScale,
    factor: float,
    out: np.ndarray,
) -> None:
    for position in range(len(nodes)):
        rows, pairs = node_rows(order, ranges, nodes[position], gradients)
        for row in rows:
            gradient = row_sums(pairs, weights, uint64(row), scale)[0] / scale.gradient_factor
            out[position] += to_fixed(gradient * gradient * factor)
