"""Shards as the rows of an int64 table, so that one kernel can pass over many.

A tuple of arrays would be a new type, and a new compilation, for every number of shards.
"""

from typing import NamedTuple

import numpy as np

from daskboost.intrinsics import array_at
from daskboost.jit import helper

# The columns: sizes, then the addresses of arrays.
FIRST_ROW, N_ROWS, N_OUTPUTS, N_NODES, ROW_STRIDE, COLUMN_STRIDE = range(6)
CODES, BY_COLUMN, GRADIENTS, WEIGHTS, ORDER, RANGES = range(6, 12)
ADDRESS_FIELDS = 12

_UINT32, _FLOAT64 = np.empty(0, np.uint32), np.empty(0)


class RowState(NamedTuple):
    order: np.ndarray
    ranges: np.ndarray
    gradients: np.ndarray
    weights: np.ndarray  # not to be read unless the shard has weights


@helper
def state_at(shard: np.ndarray) -> RowState:
    """The arrays that one row of the table points to."""
    n_outputs, n_rows = shard[N_OUTPUTS], shard[N_ROWS]
    return RowState(
        array_at(_UINT32, shard[ORDER], (n_outputs * n_rows,)),
        array_at(shard, shard[RANGES], (shard[N_NODES], 2)),
        array_at(shard, shard[GRADIENTS], (n_outputs, n_rows)),
        array_at(_FLOAT64, shard[WEIGHTS], (n_rows,)),
    )
