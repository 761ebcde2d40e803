"""Prediction by block: every split of a tree is tested on a whole block of quantized rows.

That is many more tests than following one path makes, but a vector instruction makes 32 or 64 of them, with no branch
or gather. Each row ends at an *exit node*, whose number fits in a byte. In most trees those are the leaves. A tree with
too many leaves is tested in this way only at the top, and its rows then traverse the *deep nodes* below in step.
"""

from typing import Any, NamedTuple

import numpy as np

from daskboost.data.columns.tables import flatten
from daskboost.data.ragged import starts_of
from daskboost.model.forest import Forest
from daskboost.model.predict.packed_nodes import PackedNodes
from daskboost.model.predict.quantize import QuantizedColumns, Quantizer, quantize
from daskboost.model.predict.simd import BLOCK_ROWS, SPLIT_TEST, route_block
from daskboost.runtime.jit import helper, kernel
from daskboost.runtime.numba_internals import awaits_first_entry

_MAX_EXITS = 256
_TOP_DEPTH = 7  # The depth of the exit nodes in a tree with more leaves than that.
_GROUP = 4  # Trees that are added to a margin between its load and its store.

_TREE = np.dtype(
    [
        ("first_test", np.int64),
        ("stop_test", np.int64),
        ("first_exit", np.int64),
        ("output", np.int64),
        ("deep_steps", np.int64),  # from an exit node to the deepest leaf
        ("root", np.int64),  # its position in the forest
    ],
    align=True,
)

# A node as a traversing row sees it. A leaf points to itself and sends every row left.
_DEEP_NODE = np.dtype([("codes_start", np.uint32), ("left", np.uint16), ("mask", np.int8), ("limit", np.int8)])


class _DeepNodes(NamedTuple):
    """What takes rows from the exit nodes to the leaves."""

    of_exit: np.ndarray  # uint16 (n_exits,): each exit node's number within its tree
    nodes: np.ndarray  # _DEEP_NODE, one for each node of the forest
    values: np.ndarray  # float64, likewise


def block_cycles(forest: Forest) -> float:
    """Estimate the processor cycles for each row of a full block, or return infinity if blocks cannot be used."""
    if not len(forest.splits) or forest.n_leaves.max() > 2**15:
        return np.inf
    n_columns = np.count_nonzero(np.bincount(forest.nodes["feature"][forest.splits]))
    n_exits = np.where(forest.n_leaves > _MAX_EXITS, 2**_TOP_DEPTH, forest.n_leaves)
    return 8.0 * n_columns + float(np.sum(1.2 + 0.05 * n_exits + 3.0 * _count_deep_steps(forest)))


def is_never_compiled() -> bool:
    """Say whether the cache on disk still awaits the kernel that most models predict with."""
    return awaits_first_entry(_add_shallow_trees)


class BlockPredictor:
    """Adds up trees a block of rows at a time, with the same bits as `RowPredictor`."""

    def __init__(self, forest: Forest, packed: PackedNodes) -> None:
        self._tables, self._columns = packed.tables, QuantizedColumns(packed.nodes[forest.splits])
        trees = np.zeros(forest.n_trees, _TREE)
        trees["output"], trees["root"] = forest.outputs, forest.node_starts[:-1]
        trees["deep_steps"] = _count_deep_steps(forest)
        is_tested, exits, first_exits = _find_exits(forest, trees["deep_steps"])
        self._tests = _make_tests(forest, self._columns, first_exits)[is_tested[forest.splits]]
        n_exits = np.bincount(forest.tree_of_node[exits])
        test_starts, trees["first_exit"] = starts_of(n_exits - 1), starts_of(n_exits)[:-1]
        trees["first_test"], trees["stop_test"] = test_starts[:-1], test_starts[1:]
        values = forest.nodes["value"]
        self._deep: _DeepNodes | None = None
        if trees["deep_steps"].any():
            of_exit = (exits - trees["root"][forest.tree_of_node[exits]]).astype(np.uint16)
            self._trees, self._deep = trees, _DeepNodes(of_exit, _make_deep_nodes(forest, self._columns), values.copy())
        else:
            self._trees = _group_by_output(trees, len(exits))
            self._exit_values = np.append(values[exits], -0.0)  # The last is for padding: adding -0.0 changes no bit.

    def add_margins(self, X: np.ndarray, out: np.ndarray) -> None:
        """Add every tree's value to `out` (n_rows, n_outputs)."""
        rows, quantizer, exits = flatten(X), self._columns.quantizer(X.dtype), np.empty((_GROUP, BLOCK_ROWS), np.uint8)
        if self._deep is None:
            _add_shallow_trees(rows, self._tables, quantizer, self._tests, self._trees, self._exit_values, exits, out)
        else:
            positions = np.empty(BLOCK_ROWS, np.uint32)
            _add_deep_trees(
                rows, self._tables, quantizer, self._tests, self._trees, self._deep, exits[0], positions, out
            )


def _count_deep_steps(forest: Forest) -> np.ndarray:
    """Return how far each tree reaches below its exit nodes."""
    is_large = forest.n_leaves > _MAX_EXITS
    return is_large * (forest.tree_depths - _TOP_DEPTH) if is_large.any() else np.zeros(forest.n_trees, np.int64)


def _find_exits(forest: Forest, deep_steps: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return whether each node is a split above the exit nodes, their positions, and each node's leftmost exit.

    Within a tree, exit nodes are listed and numbered from left to right.
    """
    is_tested = np.zeros(len(forest.nodes), bool)
    is_tested[forest.splits] = True
    is_tested &= (deep_steps[forest.tree_of_node] == 0) | (forest.depths < _TOP_DEPTH)
    is_reached = is_tested[forest.parents] | (forest.parents < 0)
    n_exits, first = np.ones(len(forest.nodes), np.int64), np.zeros(len(forest.nodes), np.int64)
    for splits, lefts in reversed(forest.splits_by_depth):
        n_exits[splits] = np.where(is_tested[splits], n_exits[lefts] + n_exits[lefts + 1], 1)
    for splits, lefts in forest.splits_by_depth:
        first[lefts], first[lefts + 1] = first[splits], first[splits] + n_exits[lefts]
    exits = np.flatnonzero(is_reached & ~is_tested)
    return is_tested, exits[np.argsort(forest.tree_of_node[exits] * _MAX_EXITS + first[exits])], first


def _make_tests(forest: Forest, columns: QuantizedColumns, first_exits: np.ndarray) -> np.ndarray:
    """Return a SPLIT_TEST for every split of the forest."""

    def four_times(values: np.ndarray) -> np.ndarray:
        return values.astype(np.uint8) * np.uint32(0x01010101)

    tests = np.empty(len(forest.splits), SPLIT_TEST)
    tests["codes_start"] = columns.of_split * BLOCK_ROWS
    tests["mask"], tests["limit"] = four_times(columns.masks), four_times(columns.limits)
    tests["first_exit"] = four_times(first_exits[forest.splits])
    tests["right_exit"] = four_times(first_exits[forest.children + 1])
    return tests


def _make_deep_nodes(forest: Forest, columns: QuantizedColumns) -> np.ndarray:
    nodes = np.zeros(len(forest.nodes), _DEEP_NODE)
    nodes["left"] = np.arange(len(nodes)) - forest.node_starts[forest.tree_of_node]
    nodes["limit"] = np.iinfo(np.int8).max
    nodes["codes_start"][forest.splits] = columns.of_split * BLOCK_ROWS
    nodes["left"][forest.splits] = forest.nodes["left"][forest.splits]
    nodes["mask"][forest.splits], nodes["limit"][forest.splits] = columns.masks, columns.limits
    return nodes


def _group_by_output(trees: np.ndarray, blank_exit: int) -> np.ndarray:
    """Return the trees by output, with each output padded to whole groups by trees that add nothing."""
    outputs, counts = np.unique(trees["output"], return_counts=True)
    padded_outputs = np.repeat(outputs, -counts % _GROUP)
    padding = np.zeros(len(padded_outputs), _TREE)
    padding["first_exit"], padding["output"] = blank_exit, padded_outputs
    trees = np.concatenate([trees, padding], dtype=_TREE)
    return trees[np.argsort(trees["output"], kind="stable")]


@kernel
def _add_shallow_trees(
    X: Any, tables: Any, quantizer: Quantizer, tests: Any, trees: Any, values: Any, exits: Any, out: Any
) -> None:
    """Add to `out` trees whose exit nodes are leaves with these `values`. `exits` (_GROUP, BLOCK_ROWS) is scratch."""
    for first_row in range(0, len(out), BLOCK_ROWS):
        block = out[first_row : first_row + BLOCK_ROWS]
        quantize(X, first_row, len(block), tables, quantizer)
        for first in range(0, len(trees), _GROUP):
            for member in range(_GROUP):
                tree = trees[first + member]
                route_block(quantizer.codes, tests[tree.first_test : tree.stop_test], tables, exits[member])
            output = np.uint64(trees[first].output)
            a, b = values[trees[first].first_exit :], values[trees[first + 1].first_exit :]
            c, d = values[trees[first + 2].first_exit :], values[trees[first + 3].first_exit :]
            for i in range(len(block)):
                block[i, output] = block[i, output] + a[exits[0, i]] + b[exits[1, i]] + c[exits[2, i]] + d[exits[3, i]]


@kernel
def _add_deep_trees(
    X: Any,
    tables: Any,
    quantizer: Quantizer,
    tests: Any,
    trees: Any,
    deep: _DeepNodes,
    exits: Any,
    positions: Any,
    out: Any,
) -> None:
    """Add to `out` trees of which some have deep nodes. `exits` and `positions`, both (BLOCK_ROWS,), are scratch."""
    for first_row in range(0, len(out), BLOCK_ROWS):
        block = out[first_row : first_row + BLOCK_ROWS]
        quantize(X, first_row, len(block), tables, quantizer)
        for tree in trees:
            of_exit, nodes, values = deep.of_exit[tree.first_exit :], deep.nodes[tree.root :], deep.values[tree.root :]
            route_block(quantizer.codes, tests[tree.first_test : tree.stop_test], tables, exits)
            for i in range(BLOCK_ROWS):
                positions[i] = of_exit[exits[i]]
            for _ in range(tree.deep_steps):
                _step_down(quantizer.codes, nodes, tables, positions)
            output = np.uint64(tree.output)
            for i in range(len(block)):
                block[i, output] += values[positions[i]]


@helper
def _step_down(codes: Any, nodes: Any, tables: Any, positions: Any) -> None:
    """Move each row of a block from its deep node to a child."""
    for i in range(BLOCK_ROWS):
        node = nodes[positions[i]]
        code = codes[np.uint64(node.codes_start + i)]
        if tables is not None:
            code &= node.mask
        positions[i] = node.left + (code > node.limit)
