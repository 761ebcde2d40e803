"""A shard's sizes and the addresses of its arrays in one record, so that a kernel can pass over many shards.

A tuple of arrays would be a new type, and a new compilation, for every number of shards. So kernels take `shards`, an
int64 array with the address of each shard's view. The shard owns its view, and keeps it true.
"""

from typing import Any, NamedTuple

import numpy as np

from daskboost.runtime.intrinsics import array_at
from daskboost.runtime.jit import helper

# The shard's arrays that kernels reach through its view.
ADDRESSES = (
    "codes",
    "by_column",
    "gradients",
    "weights",
    "order",
    "row_ids",
    "row_starts",
    "column_starts",
    "column_rows",
)

SHARD_VIEW = np.dtype(
    [
        ("first_row", np.int64),
        ("n_rows", np.int64),
        ("n_outputs", np.int64),
        ("n_codes", np.int64),  # Rows times `row_width` if the shard is dense, and its stored entries if it is sparse.
        ("row_width", np.int64),
        ("row_stride", np.int64),  # These two place a dense code in `by_column`.
        ("column_stride", np.int64),
        ("n_nodes", np.int64),  # How many `ranges` has room for.
        ("n_applied", np.int64),  # How many of the round's splits the rows have followed.
        ("is_packed", np.int64),  # Whether the round's gradients have been turned into packed words.
        ("ranges", np.int64),  # This and the rest are addresses, which are 0 for an array that the shard lacks.
        *((name, np.int64) for name in ADDRESSES),
    ]
)

# `array_at` takes its element type from an example.
UINT32S, INT64S, _FLOAT64S, _VIEWS = (np.empty(0, kind) for kind in (np.uint32, np.int64, np.float64, SHARD_VIEW))


class NodeRows(NamedTuple):
    """The rows that one shard has in one node."""

    rows: np.ndarray  # uint32: their positions in the shard.
    gradients: np.ndarray  # int64 (n_rows,): the shard's gradients for the node's tree, as `row_sums` reads them.
    weights: np.ndarray  # float64 (n_rows,). They must not be read unless the shard has weights.


@helper
def view_at(address: int) -> Any:
    return array_at(_VIEWS, address, (np.int64(1),))[0]


@helper
def node_rows(shard: Any, node: int) -> NodeRows:
    ranges, n_rows = array_at(INT64S, shard.ranges, (shard.n_nodes, 2)), shard.n_rows
    start, stop, n_slots = ranges[node, 0], ranges[node, 1], shard.n_outputs * n_rows
    return NodeRows(
        array_at(UINT32S, shard.order, (n_slots,))[start:stop],
        array_at(INT64S, shard.gradients, (n_slots,))[start // n_rows * n_rows :],
        array_at(_FLOAT64S, shard.weights, (n_rows,)),
    )
