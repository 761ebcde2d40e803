"""The kernels that sum the rows of nodes.

Shapes: `gradients` is int64 (n_outputs, n_rows), as `row_sums` reads it; `order` and `ranges` are a `Partition`'s.
"""

import numpy as np
from numpy import uint64

from daskboost.intrinsics import array_at
from daskboost.jit import helper, kernel
from daskboost.shards.addresses import CODES, N_ROWS, state_at
from daskboost.shards.cells import PACKED_ROWS, Scale, add_to_cell, minus, read_cell, row_sums, sum_of_cells, to_units
from daskboost.shards.tiles import (
    RUN_ROWS,
    TILE_COLUMNS,
    WORD,
    Tile,
    add_run,
    choose_columns,
    flush,
    place_columns,
    prefetch_first_rows,
)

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
    scale: Scale,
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
    scale: Scale,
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
