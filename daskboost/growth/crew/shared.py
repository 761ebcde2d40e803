"""What the crew's loop passes to the work that it hands out."""

from typing import NamedTuple

import numpy as np

from daskboost.growth.frontier import FrontierArrays
from daskboost.histograms.dense import Tile
from daskboost.histograms.fixed_point import FixedPointScale, pack_rows
from daskboost.histograms.shard_view import FIRST_ROW, state_at
from daskboost.jit import helper, subroutine
from daskboost.shards.partition import Columns, SparseIndex, apply_splits

# The counters. Those up to MUST_PACK pass between Python and the kernel; the others describe the phase.
N_SPLITS, N_RIGHT_CODES, N_PAIRS, N_APPLIED, MUST_PACK, STAGE, N_TASKS, N_LARGE, N_RUNS = range(9)
N_COUNTERS = 9
BETWEEN_STEPS, ROWS, SEARCH = range(3)

_pack_rows, _apply_splits = subroutine(pack_rows), subroutine(apply_splits)


class Shared(NamedTuple):
    """What the threads have in common. Arrays by task have room for more than a step has."""

    board: np.ndarray
    counters: np.ndarray
    shards: np.ndarray  # a table of addresses
    tasks: np.ndarray
    candidates: np.ndarray  # (n_threads, n_tasks, 2)
    candidate_codes: np.ndarray
    is_allowed: np.ndarray  # bool (n_tasks, 2, n_columns or none)
    is_splittable: np.ndarray  # the pool's
    is_wanted: np.ndarray


class Own(NamedTuple):
    """One thread's workspace, from its scratch arrays and then from the search."""

    tile: Tile
    rows: np.ndarray
    goes_right: np.ndarray
    column: np.ndarray
    spare: np.ndarray
    numeric: np.ndarray


@helper
def update_shard(
    shard: np.ndarray,
    columns: Columns,
    index: SparseIndex | None,
    trees: FrontierArrays,
    scale: FixedPointScale,
    counters: np.ndarray,
    own: Own,
) -> None:
    """What `Shard.grow` does once the rows are in the roots."""
    order, ranges, gradients, _ = state_at(shard)
    if counters[MUST_PACK]:
        _pack_rows(gradients, shard[FIRST_ROW], scale)
    splits, first_child = (
        trees.table[counters[N_APPLIED] : counters[N_SPLITS]],
        len(gradients) + 2 * counters[N_APPLIED],
    )
    spaces = own.rows, own.goes_right, own.column
    _apply_splits(splits, trees.right_codes, first_child, columns, index, order, ranges, *spaces)
