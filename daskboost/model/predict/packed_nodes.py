"""The splits of a forest in the form that kernels test."""

from typing import Any, NamedTuple

import numpy as np

from daskboost.data.ragged import starts_of
from daskboost.model.forest import Forest
from daskboost.runtime.jit import helper

PACKED_NODE = np.dtype(
    [
        ("threshold", np.float64),
        ("feature", np.uint32),
        ("left", np.uint32),  # a position in the forest; a leaf points to itself and sends everything left
        ("table", np.uint32),  # categorical: where the node's table starts
        ("bit", np.uint8),  # categorical: the node's bit in that table; otherwise 0
        ("missing_right", np.bool_),
        ("is_split", np.bool_),
    ],
    align=True,
)

# A table has one byte for each of: missing, unseen (-1), level 0, level 1, ...
LEVEL_SHIFT = 2
_NODES_PER_TABLE = 8


class PackedNodes(NamedTuple):
    """A forest's nodes with only what prediction tests, and the tables of its categorical splits."""

    nodes: np.ndarray  # PACKED_NODE, one per node of the forest
    # uint8. Eight splits on one column share a table, in which a set bit means "go right". None if there are none.
    tables: np.ndarray | None


def pack_nodes(forest: Forest, n_levels: np.ndarray) -> PackedNodes:
    """Pack a forest that has been checked. `n_levels` is what `count_levels` gives for its columns."""
    splits = forest.splits
    packed = np.zeros(len(forest.nodes), PACKED_NODE)
    packed["threshold"], packed["left"] = np.inf, np.arange(len(packed))
    packed["is_split"][splits], packed["left"][splits] = True, forest.children
    packed["feature"][splits] = forest.nodes["feature"][splits]
    packed["threshold"][splits] = forest.nodes["threshold"][splits]
    packed["missing_right"][splits] = ~forest.nodes["missing_left"][splits]
    tables = _make_tables(forest, n_levels, packed)
    return PackedNodes(packed, tables if len(tables) else None)


def _make_tables(forest: Forest, n_levels: np.ndarray, packed: np.ndarray) -> np.ndarray:
    """Return the tables end to end, and point the categorical nodes of `packed` at them."""
    splits = forest.splits[forest.nodes["is_categorical"][forest.splits]]
    splits = splits[np.argsort(packed["feature"][splits], kind="stable")]
    features = packed["feature"][splits]
    places = (np.arange(len(splits)) - np.searchsorted(features, features)) % _NODES_PER_TABLE
    table_starts = starts_of(n_levels[features[places == 0]] + LEVEL_SHIFT)
    if table_starts[-1] >= 2**32:
        raise ValueError("The model's categorical splits need over 4 GB of tables. Train with a lower max_categories.")
    starts, bits = table_starts[np.cumsum(places == 0) - 1], (1 << places).astype(np.uint8)
    packed["table"][splits], packed["bit"][splits] = starts, bits

    tables = np.zeros(table_starts[-1], np.uint8)
    levels, owners = forest.levels_sent_right(splits)
    np.bitwise_or.at(tables, starts[owners] + levels + LEVEL_SHIFT, bits[owners])
    np.bitwise_or.at(tables, starts, bits * packed["missing_right"][splits])
    return tables


@helper
def table_entry(value: float) -> Any:
    """Return the position in a table of the bits for an encoded categorical value."""
    return np.uint64(np.int64(value + LEVEL_SHIFT if value == value else 0.0))


@helper
def goes_right(node: Any, value: float, tables: Any) -> bool:
    """Test a value at a packed node. `tables` is None if no split is categorical, which compiles that test away."""
    if tables is not None and node.bit:
        return tables[node.table + table_entry(value)] & node.bit != 0
    return (value > node.threshold) | ((value != value) & node.missing_right)
