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
    nodes: np.ndarray  # RULE, one per node of the forest
    # uint8. Eight splits on one column share a table, in which a set bit means "go right". None if there are none.
    tables: np.ndarray | None


def pack_nodes(forest: Forest, n_levels: np.ndarray) -> PackedNodes:
    splits = forest.splits
    rules = np.zeros(len(forest.nodes), PACKED_NODE)
    rules["threshold"], rules["left"] = np.inf, np.arange(len(rules))
    rules["is_split"][splits], rules["left"][splits] = True, forest.children
    rules["feature"][splits] = forest.nodes["feature"][splits]
    rules["threshold"][splits] = forest.nodes["threshold"][splits]
    rules["missing_right"][splits] = ~forest.nodes["missing_left"][splits]
    tables = _make_tables(forest, n_levels, rules)
    return PackedNodes(rules, tables if len(tables) else None)


def _make_tables(forest: Forest, n_levels: np.ndarray, rules: np.ndarray) -> np.ndarray:
    """Build the tables, and point the categorical `rules` at them."""
    splits = forest.splits[forest.nodes["is_categorical"][forest.splits]]
    splits = splits[np.argsort(rules["feature"][splits], kind="stable")]
    features = rules["feature"][splits]
    places = (np.arange(len(splits)) - np.searchsorted(features, features)) % _NODES_PER_TABLE
    table_starts = starts_of(n_levels[features[places == 0]] + LEVEL_SHIFT)
    if table_starts[-1] >= 2**32:
        raise ValueError("The model's categorical splits need over 4 GB of tables. Train with a lower max_categories.")
    starts, bits = table_starts[np.cumsum(places == 0) - 1], (1 << places).astype(np.uint8)
    rules["table"][splits], rules["bit"][splits] = starts, bits

    tables = np.zeros(table_starts[-1], np.uint8)
    levels, owners = forest.levels_sent_right(splits)
    np.bitwise_or.at(tables, starts[owners] + levels + LEVEL_SHIFT, bits[owners])
    np.bitwise_or.at(tables, starts, bits * rules["missing_right"][splits])
    return tables


@helper
def table_entry(value: float) -> Any:
    """Where a table holds the bits for an encoded categorical value."""
    return np.uint64(np.int64(value + LEVEL_SHIFT if value == value else 0.0))


@helper
def goes_right(rule: Any, value: float, tables: Any) -> bool:
    """`tables` is None when no split is categorical, which compiles that test away."""
    if tables is not None and rule.bit:
        return tables[rule.table + table_entry(value)] & rule.bit != 0
    return (value > rule.threshold) | ((value != value) & rule.missing_right)
