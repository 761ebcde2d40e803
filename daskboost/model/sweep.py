"""Prediction by sweeping: every split of a tree is tested on a whole block of rows, one byte per row.

That is many more tests than walking makes, but a vector instruction makes 32 or 64 of them, with no branch or gather.
"""

from typing import Any

import numpy as np

from daskboost.data.tables import flatten
from daskboost.jit import kernel
from daskboost.model.forest import Forest, starts_of
from daskboost.model.planes import Planes, fill_planes
from daskboost.model.rules import Rules
from daskboost.model.vectors import BLOCK, FIRST_LEAF, LIMIT, MASK, PLANE, RIGHT_LEAF, STEP_WIDTH, route_block

MAX_LEAVES = 256  # A leaf's number must fit in a byte.
_GROUP = 4  # Trees added to a margin between its load and its store.

# The columns of the table that describes each tree.
_FIRST_STEP, _STOP_STEP, _FIRST_VALUE, _OUTPUT = range(4)


class Sweeper:
    """Adds up trees of at most MAX_LEAVES leaves, with the same bits as `Walker`."""

    def __init__(self, forest: Forest, rules: Rules) -> None:
        self._tables = rules.tables
        self._planes = Planes(rules.nodes[forest.splits])
        first_leaves = _first_leaves(forest)
        steps = np.empty((len(forest.splits), STEP_WIDTH), np.int64)
        steps[:, MASK], steps[:, LIMIT] = self._planes.masks, self._planes.limits
        steps[:, FIRST_LEAF], steps[:, RIGHT_LEAF] = first_leaves[forest.splits], first_leaves[forest.children + 1]
        self._steps = steps.astype(np.uint8) * np.uint32(0x01010101)
        self._steps[:, PLANE] = self._planes.of_split * BLOCK

        value_starts = starts_of(forest.n_leaves)
        leaves = np.flatnonzero(~rules.nodes["is_split"])
        self._values = np.full(len(leaves) + 1, -0.0)  # The last is for padding: adding -0.0 changes no bit.
        self._values[value_starts[forest.tree_of_node[leaves]] + first_leaves[leaves]] = forest.nodes["value"][leaves]
        self._trees = _group_by_output(forest, value_starts)

    def add_margins(self, X: np.ndarray, out: np.ndarray) -> None:
        """Add to `out` (n_rows, n_outputs)."""
        planes, leaves = _aligned_planes(self._planes.n_planes), np.empty((_GROUP, BLOCK), np.uint8)
        arguments = self._planes.arguments(X.dtype)
        _add_margins(flatten(X), self._tables, arguments, planes, self._steps, self._trees, self._values, leaves, out)


def _first_leaves(forest: Forest) -> np.ndarray:
    """For each node, the number of its leftmost leaf, counting the tree's leaves from the left."""
    n_leaves, first = np.ones(len(forest.nodes), np.int64), np.zeros(len(forest.nodes), np.int64)
    for splits, lefts in reversed(forest.splits_by_depth):
        n_leaves[splits] = n_leaves[lefts] + n_leaves[lefts + 1]
    for splits, lefts in forest.splits_by_depth:
        first[lefts], first[lefts + 1] = first[splits], first[splits] + n_leaves[lefts]
    return first


def _group_by_output(forest: Forest, value_starts: np.ndarray) -> np.ndarray:
    """The trees of one output after another, each output padded to whole groups with trees that add nothing."""
    step_starts = starts_of(forest.n_leaves - 1)
    trees = np.column_stack([step_starts[:-1], step_starts[1:], value_starts[:-1], forest.outputs])
    outputs, counts = np.unique(forest.outputs, return_counts=True)
    padded_outputs = np.repeat(outputs, -counts % _GROUP)
    padding = np.zeros((len(padded_outputs), 4), np.int64)
    padding[:, _FIRST_VALUE], padding[:, _OUTPUT] = value_starts[-1], padded_outputs
    trees = np.concatenate([trees, padding])
    return trees[np.argsort(trees[:, _OUTPUT], kind="stable")]


def _aligned_planes(n_planes: int) -> np.ndarray:
    memory = np.empty(n_planes * BLOCK + 64, np.int8)
    return memory[-memory.ctypes.data % 64 :][: n_planes * BLOCK].reshape(n_planes, BLOCK)


@kernel
def _add_margins(
    X: Any, tables: Any, arguments: Any, planes: Any, steps: Any, trees: Any, values: Any, leaves: Any, out: Any
) -> None:
    for first_row in range(0, len(out), BLOCK):
        block = out[first_row : first_row + BLOCK]
        fill_planes(X, first_row, len(block), tables, arguments, planes)
        for first in range(0, len(trees), _GROUP):
            for member in range(_GROUP):
                tree = trees[first + member]
                route_block(planes, steps[tree[_FIRST_STEP] : tree[_STOP_STEP]], tables, leaves[member])
            output = np.uint64(trees[first, _OUTPUT])
            a, b = values[trees[first, _FIRST_VALUE] :], values[trees[first + 1, _FIRST_VALUE] :]
            c, d = values[trees[first + 2, _FIRST_VALUE] :], values[trees[first + 3, _FIRST_VALUE] :]
            for i in range(len(block)):
                block[i, output] = (
                    block[i, output] + a[leaves[0, i]] + b[leaves[1, i]] + c[leaves[2, i]] + d[leaves[3, i]]
                )
