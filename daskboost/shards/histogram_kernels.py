"""Adding rows to histograms: most of a fit's time is spent here.

Shapes: `gradients` is float32 (n_outputs, n_rows, 2); `order` and `ranges` are a `Partition`'s; `out` is int64
(n_nodes, n_cells * lanes). `weights` is read only if the scale sums them. No index is checked.
"""

import numpy as np
from numpy import uint64

from daskboost.intrinsics import load_four, prefetch
from daskboost.jit import helper, kernel
from daskboost.shards.cells import (
    PACKED_ROWS,
    Scale,
    add_to_cell,
    minus,
    pack,
    read_cell,
    sum_of_cells,
    to_units,
    unpack,
)

TILE_COLUMNS = 32  # With 256 bins each, a tile's packed words take 64 KB.
_TILE_CELLS = 2**14
_STRIDE = 256 + 8  # Words per uint8 column. Not a power of two, or all columns' low codes would share cache sets.
_ROWS_AHEAD = 16
_CELLS_PER_FLUSH = 3  # Packing pays once each word is updated about this often.


@helper
def _row_sums(pairs: np.ndarray, weights: np.ndarray, row: int, first_row: int, scale: Scale) -> tuple:
    gradient, hessian = to_units(
        pairs[uint64(2) * row], pairs[uint64(2) * row + uint64(1)], uint64(first_row) + row, scale
    )
    weight = np.int64(0)
    if len(scale.lanes) == 4 and scale.weight_factor > 0:
        weight = np.int64(weights[row] * scale.weight_factor + 0.5)
    return gradient, hessian, np.int64(1), weight


@helper
def _add_tile(
    codes: np.ndarray,
    rows: np.ndarray,
    pairs: np.ndarray,
    weights: np.ndarray,
    first_row: int,
    columns: np.ndarray,
    places: np.ndarray,
    scale: Scale,
    packed: bool,
    out: np.ndarray,
) -> None:
    """Add `rows` to the cells of a few columns, or if `packed`, which must be a constant, to their words."""
    flat, width = codes.reshape(-1), uint64(codes.shape[1])
    first, last = uint64(columns[0]), uint64(columns[len(columns) - 1])
    # Consecutive columns are read four at a time: the loop is limited by its number of memory accesses.
    n_fours = len(columns) // 4 if last - first + uint64(1) == uint64(len(columns)) else 0
    origin = places[0] if packed else 0
    for i in range(len(rows)):
        ahead = uint64(rows[uint64(min(i + _ROWS_AHEAD, len(rows) - 1))])
        prefetch(flat, ahead * width + first)
        prefetch(flat, ahead * width + last)
        prefetch(pairs, uint64(2) * ahead)
        row = uint64(rows[i])
        sums = _row_sums(pairs, weights, row, first_row, scale)
        word = pack(sums[0], sums[1], scale)
        for four in range(n_fours):
            values = load_four(flat, row * width + first + uint64(4 * four))
            for k in range(4):
                _update(codes, places, origin, uint64(4 * four + k), values[k], sums, word, scale, packed, out)
        for j in range(4 * n_fours, len(columns)):
            code = uint64(flat[row * width + uint64(columns[uint64(j)])])
            _update(codes, places, origin, uint64(j), code, sums, word, scale, packed, out)


@helper
def _word_place(codes: np.ndarray, places: np.ndarray, origin: int, j: int) -> int:
    """Where the words of a tile's column j start. A fixed stride needs no look-up, and is 25% faster."""
    return uint64(j) * uint64(_STRIDE) if codes.itemsize == 1 else uint64(places[j] - origin)


@helper
def _update(
    codes: np.ndarray,
    places: np.ndarray,
    origin: int,
    j: int,
    code: int,
    sums: tuple,
    word: int,
    scale: Scale,
    packed: bool,
    out: np.ndarray,
) -> None:
    if packed:
        out[_word_place(codes, places, origin, j) + code] += word
    else:
        add_to_cell(out, uint64(places[j]) + code, sums, scale)


@helper
def _flush(codes: np.ndarray, places: np.ndarray, scale: Scale, words: np.ndarray, cells: np.ndarray) -> None:
    """Move a tile's words into its cells, and leave them zero."""
    for j in range(len(places) - 1):
        source = words[np.int64(_word_place(codes, places, places[0], j)) :]
        target = cells[places[j] * len(scale.lanes) :]
        for code in range(places[j + 1] - places[j]):
            add_to_cell(target, code, unpack(source[code], scale), scale)
            source[code] = 0


@helper
def _clear(values: np.ndarray) -> None:
    for i in range(len(values)):
        values[i] = 0


@helper
def _node_rows(order: np.ndarray, ranges: np.ndarray, node: int, gradients: np.ndarray) -> tuple:
    """A node's rows, and the gradient pairs of its tree."""
    n_rows = gradients.shape[1]
    output = ranges[node, 0] // n_rows
    return order[ranges[node, 0] : ranges[node, 1]], gradients.reshape(-1)[2 * n_rows * output :]


@kernel
def build_dense(
    codes: np.ndarray,
    gradients: np.ndarray,
    weights: np.ndarray,
    first_row: int,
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
        rows, pairs = _node_rows(order, ranges, nodes[position], gradients)
        cells = out[position]
        start = 0
        while start < n_columns:
            stop = min(start + tile_width, n_columns)
            while places[stop] - places[start] > _TILE_CELLS and stop > start + 1:
                stop -= 1
            tile, tile_places = columns[start:stop], places[start : stop + 1]
            if clear:
                _clear(cells[places[start] * lanes : places[stop] * lanes])
            n_updates = min(len(rows), PACKED_ROWS) * len(tile)
            if scale.packed_gradient_shift and n_updates > _CELLS_PER_FLUSH * (places[stop] - places[start]):
                n_runs = (len(rows) + PACKED_ROWS - 1) // PACKED_ROWS
                for run in range(n_runs):
                    some = rows[len(rows) * run // n_runs : len(rows) * (run + 1) // n_runs]
                    _add_tile(codes, some, pairs, weights, first_row, tile, tile_places, scale, True, words)
                    _flush(codes, tile_places, scale, words, cells)
            else:
                _add_tile(codes, rows, pairs, weights, first_row, tile, tile_places, scale, False, cells)
            start = stop
        if places[0] == 0:
            total = len(cells) // lanes - 1
            missing = minus(sum_of_cells(cells, 0, places[1], scale), read_cell(cells, total, scale))
            add_to_cell(cells, total, missing, scale)


@kernel
def build_sparse(
    starts: np.ndarray,
    bins: np.ndarray,
    gradients: np.ndarray,
    weights: np.ndarray,
    first_row: int,
    order: np.ndarray,
    ranges: np.ndarray,
    nodes: np.ndarray,
    scale: Scale,
    clear: bool,
    out: np.ndarray,
) -> None:
    """Add each node's stored entries to its histogram. The search derives the absent ones from the total."""
    for position in range(len(nodes)):
        rows, pairs = _node_rows(order, ranges, nodes[position], gradients)
        cells = out[position]
        if clear:
            _clear(cells)
        for i in range(len(rows)):
            prefetch(starts, rows[uint64(min(i + _ROWS_AHEAD, len(rows) - 1))])
            ahead = uint64(rows[uint64(min(i + _ROWS_AHEAD // 4, len(rows) - 1))])
            prefetch(pairs, uint64(2) * ahead)
            for line in range(starts[ahead], starts[ahead + uint64(1)] + 15, 16):
                prefetch(bins, line)
            row = uint64(rows[i])
            sums = _row_sums(pairs, weights, row, first_row, scale)
            add_to_cell(cells, len(cells) // len(scale.lanes) - 1, sums, scale)
            for entry in range(starts[row], starts[row + uint64(1)]):
                add_to_cell(cells, bins[uint64(entry)], sums, scale)


@kernel
def sum_squared_gradients(
    gradients: np.ndarray, order: np.ndarray, ranges: np.ndarray, nodes: np.ndarray, factor: float, out: np.ndarray
) -> None:
    for position in range(len(nodes)):
        rows, pairs = _node_rows(order, ranges, nodes[position], gradients)
        for row in rows:
            gradient = np.float64(pairs[2 * np.int64(row)])
            out[position] += np.int64(gradient * gradient * factor + 0.5)
