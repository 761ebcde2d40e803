"""Adding rows to histograms: most of a fit's time is spent here.

Shapes: `gradients` is int64 (n_outputs, n_rows), each a packed word or, if the scale does not pack, two float32;
 `order` and `ranges` are a `Partition`'s; `out` is int64
(n_nodes, n_cells * lanes). `weights` is read only if the scale sums them. No index is checked.
"""

from typing import NamedTuple

import numpy as np
from numpy import uint64

from daskboost.intrinsics import add_lanes, array_at, holds_bytes, load_four, offset, prefetch, shortened
from daskboost.jit import helper, kernel, subroutine
from daskboost.shards.addresses import CODES, N_ROWS, state_at
from daskboost.shards.cells import (
    PACKED_ROWS,
    Scale,
    add_to_cell,
    lanes_of,
    minus,
    read_cell,
    split_pair,
    sum_of_cells,
    to_units,
    unpack,
)

TILE_COLUMNS = 32  # With 256 bins each, a tile's packed words take 64 KB.
_TILE_CELLS = 2**14
_STRIDE = 256 + 8  # Words per uint8 column. Not a power of two, or all columns' low codes would share cache sets.
_WORD = (0,)  # As NARROW and WIDE are for cells.
_ROWS_AHEAD = 16
_RUN_ROWS = PACKED_ROWS - 1023  # A word that holds up to 1023 rows has room for this many more.
_YES, _NO = np.True_, np.False_  # Constants to LLVM, whereas Numba would translate a callee anew for each literal.
_UPDATES_PER_FLUSH = 2  # Packing pays once each word is updated about this often.
_MOST_SPAN = 2**16  # of a tile's columns, which are listed as uint16


class Workspace(NamedTuple):
    """One thread's. The last two describe the tile in hand, from its first column."""

    words: np.ndarray  # int64: zero between calls
    columns: np.ndarray  # uint16
    starts: np.ndarray  # uint16: where each column's cells or words begin


@helper
def row_sums(pairs: np.ndarray, weights: np.ndarray, row: int, scale: Scale) -> tuple:
    if scale.packed_gradient_shift:
        return unpack(pairs[row], scale)
    gradient, hessian = split_pair(pairs[row])
    weight = np.int64(0)
    if len(scale.lanes) == 4 and scale.weight_factor > 0:
        weight = to_units(weights[row] * scale.weight_factor)
    return to_units(gradient * scale.gradient_factor), to_units(hessian * scale.hessian_factor), np.int64(1), weight


@helper
def _add_rows(
    codes: np.ndarray,
    width: int,
    rows: np.ndarray,
    n_rows: int,
    pairs: np.ndarray,
    weights: np.ndarray,
    n_columns: int,
    tile: Workspace,
    scale: Scale,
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


@subroutine
def _add_run(
    codes: np.ndarray,
    width: int,
    rows: np.ndarray,
    n_rows: int,
    pairs: np.ndarray,
    weights: np.ndarray,
    n_columns: int,
    tile: Workspace,
    scale: Scale,
    form: tuple,
    out: np.ndarray,
) -> None:
    """Add the first `n_rows` of `rows` to words or cells, as `form` says. `codes` is flat, from the first column on.

    Inlined into its caller, the loop would run short of registers.
    """
    if tile.columns[uint64(n_columns - 1)] == n_columns - 1:
        _add_rows(codes, width, rows, n_rows, pairs, weights, n_columns, tile, scale, form, _YES, out)
    else:
        _add_rows(codes, width, rows, n_rows, pairs, weights, n_columns, tile, scale, form, _NO, out)


@helper
def _prefetch_row(codes: np.ndarray, width: int, span: int, pairs: np.ndarray, row: int) -> None:
    prefetch(codes, row * width)
    prefetch(codes, row * width + span)
    prefetch(pairs, row)


@helper
def _flush(tile: Workspace, places: np.ndarray, scale: Scale, only_full: bool, cells: np.ndarray) -> None:
    """Move a tile's words into its cells and leave them zero: all, or those of columns with a word that is filling."""
    for j in range(len(places) - 1):
        source = tile.words[np.int64(tile.starts[j]) :][: places[j + 1] - places[j]]
        counts = 0
        for code in range(len(source) if only_full else 0):
            counts |= source[code]
        if only_full and counts & PACKED_ROWS <= PACKED_ROWS - _RUN_ROWS:
            continue
        target = cells[places[j] * len(scale.lanes) :]
        for code in range(len(source)):
            lanes = lanes_of(unpack(source[code], scale), scale)
            for lane in range(len(scale.lanes)):  # Unlike `add_to_cell`, this vectorises across cells.
                target[len(scale.lanes) * code + lane] += lanes[lane]
            source[code] = 0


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
def _describe_tile(columns: np.ndarray, places: np.ndarray, most_columns: int, tile: Workspace) -> int:
    """Take as many of the first `columns` as make a tile. Returns their number."""
    n = 1
    while n < most_columns and places[n + 1] - places[0] <= _TILE_CELLS and columns[n] - columns[0] < _MOST_SPAN:
        n += 1
    for j in range(n):
        tile.columns[j] = columns[j] - columns[0]
    return n


@kernel
def build_dense(
    shards: np.ndarray,
    some_codes: np.ndarray,
    nodes: np.ndarray,
    columns: np.ndarray,
    places: np.ndarray,
    scale: Scale,
    clear: bool,
    tile: Workspace,
    out: np.ndarray,
) -> None:
    """Add each node's rows in these shards to its histogram, where column ``columns[j]`` starts at cell ``places[j]``.

    `shards` is a table of addresses, and `some_codes` gives the type and width of their codes. Only those columns'
    cells are cleared and written, and the total by whoever has the first: threads can share `out`.
    """
    lanes, width = len(scale.lanes), some_codes.shape[1]
    n_tiles = (len(columns) + TILE_COLUMNS - 1) // TILE_COLUMNS
    tile_width = ((len(columns) + n_tiles - 1) // n_tiles + 3) // 4 * 4
    for position in range(len(nodes)):
        node, cells, start, n_rows = nodes[position], out[position], 0, 0
        for shard in range(len(shards)):
            ranges = state_at(shards[shard]).ranges
            n_rows += ranges[node, 1] - ranges[node, 0]
        while start < len(columns):
            n_columns = _describe_tile(columns[start:], places[start:], min(tile_width, len(columns) - start), tile)
            own_places, first = places[start : start + n_columns + 1], columns[start]
            own_cells = cells[own_places[0] * lanes : own_places[n_columns] * lanes]
            packed = scale.packed_gradient_shift > 0 and n_rows * n_columns * lanes > _UPDATES_PER_FLUSH * len(own_cells)
            for j in range(n_columns):
                tile.starts[j] = j * _STRIDE if packed and holds_bytes(some_codes) else own_places[j] - own_places[0]
            if clear:
                _clear(own_cells)
            room, n_left = PACKED_ROWS, n_rows
            for shard in range(len(shards)):
                given = shards[shard]
                codes = array_at(some_codes, given[CODES], (given[N_ROWS] * width,))[first:]
                order, ranges, gradients, weights = state_at(given)
                rows, pairs = node_rows(order, ranges, node, gradients)
                for i in range(min(len(rows), _ROWS_AHEAD)):
                    _prefetch_row(codes, width, tile.columns[n_columns - 1], pairs, rows[i])
                while len(rows):
                    n = min(len(rows), room) if packed else len(rows)
                    if packed:
                        _add_run(codes, width, rows, n, pairs, weights, n_columns, tile, scale, _WORD, tile.words)
                    else:
                        _add_run(codes, width, rows, n, pairs, weights, n_columns, tile, scale, scale.lanes, own_cells)
                    rows, room, n_left = rows[n:], room - n, n_left - n
                    if packed and (room == 0 or n_left == 0):
                        _flush(tile, own_places, scale, n_left > 0, cells)
                        room = _RUN_ROWS
            start += n_columns
        if places[0] == 0:
            total = len(cells) // lanes - 1
            missing = minus(sum_of_cells(cells, 0, places[1], scale), read_cell(cells, total, scale))
            add_to_cell(cells, total, missing, scale)


@kernel
def sum_squared_gradients(
    gradients: np.ndarray,
    weights: np.ndarray,
    order: np.ndarray,
    ranges: np.ndarray,
    nodes: np.ndarray,
    scale: Scale,
    factor: float,
    out: np.ndarray,
) -> None:
    for position in range(len(nodes)):
        rows, pairs = node_rows(order, ranges, nodes[position], gradients)
        for row in rows:
            gradient = row_sums(pairs, weights, uint64(row), scale)[0] / scale.gradient_factor
            out[position] += to_units(gradient * gradient * factor)
