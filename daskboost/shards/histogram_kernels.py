"""Adding rows to histograms: most of a fit's time is spent here.

Shapes: `gradients` is int64 (n_outputs, n_rows), each a packed word or, if the scale does not pack, two float32;
 `order` and `ranges` are a `Partition`'s; `out` is int64
(n_nodes, n_cells * lanes). `weights` is read only if the scale sums them. No index is checked.
"""

import numpy as np
from numpy import uint64

from daskboost.intrinsics import holds_bytes, load_four, prefetch
from daskboost.jit import helper, kernel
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
_ROWS_AHEAD = 16
_RUN_ROWS = PACKED_ROWS - 1023  # A word that holds up to 1023 rows has room for this many more.
_YES, _NO = np.True_, np.False_  # Constants to LLVM, whereas Numba would translate a callee anew for each literal.
_CELLS_PER_FLUSH = 3  # Packing pays once each word is updated about this often.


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
def _word_place(codes: np.ndarray, places: np.ndarray, j: int) -> np.uint64:
    """Where the words of a tile's column j start. A fixed stride needs no look-up, and is 25% faster."""
    return uint64(j) * uint64(_STRIDE) if holds_bytes(codes) else uint64(places[j] - places[0])


@helper
def _add_rows(
    codes: np.ndarray,
    rows: np.ndarray,
    pairs: np.ndarray,
    weights: np.ndarray,
    columns: np.ndarray,
    places: np.ndarray,
    scale: Scale,
    packed: bool,
    consecutive: bool,
    out: np.ndarray,
) -> None:
    """Add `rows` to the cells of a tile of columns, or if `packed` to their words. Both flags must be constants.

    The loop is limited by its memory accesses, so consecutive codes are read four in one load; and a four's loads
    all come before its stores, which the processor would otherwise wait for.
    """
    width, n_fours = uint64(codes.shape[1]), len(columns) // 4
    first, origin = columns[0], places[0] if packed else 0
    flat, last = codes.reshape(-1), columns[len(columns) - 1]
    for i in range(len(rows)):
        ahead = uint64(rows[uint64(min(i + _ROWS_AHEAD, len(rows) - 1))])
        prefetch(flat, ahead * width + uint64(first))
        prefetch(flat, ahead * width + uint64(last))
        prefetch(pairs, ahead)
        row = uint64(rows[i])
        sums, word, start = row_sums(pairs, weights, row, scale), pairs[row], row * width
        line = flat[np.int64(start) :]
        for four in range(TILE_COLUMNS // 4):  # A constant bound, so that it unrolls and strides become constants.
            if four == n_fours:
                break
            j = 4 * four
            if consecutive:
                found = load_four(line, first + j)
            else:
                found = (
                    uint64(line[uint64(columns[j])]),
                    uint64(line[uint64(columns[j + 1])]),
                    uint64(line[uint64(columns[j + 2])]),
                    uint64(line[uint64(columns[j + 3])]),
                )
            at = (places[j], places[j + 1], places[j + 2], places[j + 3])
            for k in range(4):
                place = (j + k) * _STRIDE if packed and holds_bytes(codes) else at[k] - origin
                _update(uint64(place) + found[k], sums, word, scale, packed, out)
        for j in range(4 * n_fours, len(columns)):
            code = uint64(line[uint64(first + j if consecutive else columns[uint64(j)])])
            place = j * _STRIDE if packed and holds_bytes(codes) else places[uint64(j)] - origin
            _update(uint64(place) + code, sums, word, scale, packed, out)


@helper
def _update(index: int, sums: tuple, word: int, scale: Scale, packed: bool, out: np.ndarray) -> None:
    if packed:
        out[index] += word
    else:
        add_to_cell(out, index, sums, scale)


@helper
def _flush(
    codes: np.ndarray, places: np.ndarray, scale: Scale, only_full: bool, words: np.ndarray, cells: np.ndarray
) -> None:
    """Move a tile's words into its cells and leave them zero: all, or those of columns with a word that is filling."""
    for j in range(len(places) - 1):
        source = words[np.int64(_word_place(codes, places, j)) :][: places[j + 1] - places[j]]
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


@kernel
def build_dense(
    codes: np.ndarray,
    gradients: np.ndarray,
    weights: np.ndarray,
    order: np.ndarray,
    ranges: np.ndarray,
    nodes: np.ndarray,
    columns: np.ndarray,
    places: np.ndarray,
    scale: Scale,
    clear: bool,
    words: np.ndarray,
    out: np.ndarray,
) -> None:
    """Add each node's rows to its histogram, where column ``columns[j]`` starts at cell ``places[j]``.

    Only those columns' cells are cleared and written, and the total by whoever has the first: threads can share `out`.
    """
    lanes, n_columns = len(scale.lanes), len(columns)
    n_tiles = (n_columns + TILE_COLUMNS - 1) // TILE_COLUMNS
    tile_width = ((n_columns + n_tiles - 1) // n_tiles + 3) // 4 * 4
    for position in range(len(nodes)):
        rows, pairs = node_rows(order, ranges, nodes[position], gradients)
        cells = out[position]
        start = 0
        while start < n_columns:
            stop = min(start + tile_width, n_columns)
            while places[stop] - places[start] > _TILE_CELLS and stop > start + 1:
                stop -= 1
            tile, tile_places = columns[start:stop], places[start : stop + 1]
            if clear:
                _clear(cells[places[start] * lanes : places[stop] * lanes])
            n_updates, consecutive = len(rows) * len(tile), columns[stop - 1] - columns[start] == stop - 1 - start
            if scale.packed_gradient_shift and n_updates > _CELLS_PER_FLUSH * (places[stop] - places[start]):
                for first in range(0, len(rows), _RUN_ROWS):
                    run = rows[first : first + _RUN_ROWS]
                    if consecutive:
                        _add_rows(codes, run, pairs, weights, tile, tile_places, scale, _YES, _YES, words)
                    else:
                        _add_rows(codes, run, pairs, weights, tile, tile_places, scale, _YES, _NO, words)
                    _flush(codes, tile_places, scale, first + _RUN_ROWS < len(rows), words, cells)
            elif consecutive:
                _add_rows(codes, rows, pairs, weights, tile, tile_places, scale, _NO, _YES, cells)
            else:
                _add_rows(codes, rows, pairs, weights, tile, tile_places, scale, _NO, _NO, cells)
            start = stop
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
