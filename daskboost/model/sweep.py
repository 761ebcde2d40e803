"""Prediction by sweeping: every split of a tree is tested on a whole block of rows, one byte per row.

That is many more tests than walking makes, but a vector instruction makes 32 or 64 of them, with no branch or gather.
A tree with too many leaves for a byte is swept at the top, and its rows then climb down the rest in step.
"""

from typing import Any

import numpy as np

from daskboost.data.ragged import starts_of
from daskboost.data.tables import flatten
from daskboost.jit import helper, kernel
from daskboost.model.forest import Forest
from daskboost.model.planes import Planes, fill_planes
from daskboost.model.rules import Rules
from daskboost.model.vectors import BLOCK, FIRST_LEAF, LIMIT, MASK, PLANE, RIGHT_LEAF, STEP_WIDTH, route_block

_MAX_TIPS = 256  # A tip is where the swept part of a tree ends. Its number must fit in a byte.
_TOP_DEPTH = 7  # Of a larger tree.
_GROUP = 4  # Trees added to a margin between its load and its store.

# The columns of the table that describes each tree.
_FIRST_STEP, _STOP_STEP, _FIRST_TIP, _OUTPUT, _N_RUNGS, _ROOT = range(6)

# A node as a climbing row sees it. A leaf points to itself and sends every row left.
_RUNG = np.dtype([("plane", np.uint32), ("left", np.uint16), ("mask", np.int8), ("limit", np.int8)])


def sweep_cycles(forest: Forest) -> float:
    """Roughly the processor cycles that a row takes to sweep; infinite if the forest cannot be swept."""
    if not len(forest.splits) or forest.n_leaves.max() > 2**15:
        return np.inf
    n_columns = np.count_nonzero(np.bincount(forest.nodes["feature"][forest.splits]))
    n_tips = np.where(forest.n_leaves > _MAX_TIPS, 2**_TOP_DEPTH, forest.n_leaves)
    return 8.0 * n_columns + float(np.sum(1.2 + 0.05 * n_tips + 3.0 * _count_rungs(forest)))


class Sweeper:
    """Adds up trees, with the same bits as `Walker`."""

    def __init__(self, forest: Forest, rules: Rules) -> None:
        self._tables = rules.tables
        self._planes = Planes(rules.nodes[forest.splits])
        n_rungs = _count_rungs(forest)
        is_swept, tips, first_tips = _divide(forest, n_rungs)
        self._steps = _make_steps(forest, self._planes, first_tips)[is_swept[forest.splits]]
        n_tips = np.bincount(forest.tree_of_node[tips])
        step_starts, tip_starts, roots = starts_of(n_tips - 1), starts_of(n_tips), forest.node_starts[:-1]
        trees = np.column_stack([step_starts[:-1], step_starts[1:], tip_starts[:-1], forest.outputs, n_rungs, roots])
        values = forest.nodes["value"]
        if n_rungs.any():
            self._kernel, self._trees = _sweep_and_climb, trees
            places = (tips - roots[forest.tree_of_node[tips]]).astype(np.uint16)
            self._ends: Any = places, _make_rungs(forest, self._planes), values.copy()
        else:
            self._kernel, self._trees = _sweep, _group_by_output(trees, len(tips))
            self._ends = np.append(values[tips], -0.0)  # The last is for padding: adding -0.0 changes no bit.

    def add_margins(self, X: np.ndarray, out: np.ndarray) -> None:
        """Add to `out` (n_rows, n_outputs)."""
        planes, arguments = _aligned_planes(self._planes.n_planes), self._planes.arguments(X.dtype)
        scratch = np.empty((_GROUP, BLOCK), np.uint8), np.empty(BLOCK, np.uint32)
        self._kernel(flatten(X), self._tables, arguments, planes, self._steps, self._trees, self._ends, scratch, out)


def _count_rungs(forest: Forest) -> np.ndarray:
    """The levels of each tree that are climbed."""
    is_large = forest.n_leaves > _MAX_TIPS
    return is_large * (forest.tree_depths - _TOP_DEPTH) if is_large.any() else np.zeros(forest.n_trees, np.int64)


def _divide(forest: Forest, n_rungs: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Whether each node is a swept split; the tips, from left to right in each tree; each node's leftmost tip."""
    is_swept = np.zeros(len(forest.nodes), bool)
    is_swept[forest.splits] = True
    is_swept &= (n_rungs[forest.tree_of_node] == 0) | (forest.depths < _TOP_DEPTH)
    is_reached = is_swept[forest.parents] | (forest.parents < 0)
    n_tips, first = np.ones(len(forest.nodes), np.int64), np.zeros(len(forest.nodes), np.int64)
    for splits, lefts in reversed(forest.splits_by_depth):
        n_tips[splits] = np.where(is_swept[splits], n_tips[lefts] + n_tips[lefts + 1], 1)
    for splits, lefts in forest.splits_by_depth:
        first[lefts], first[lefts + 1] = first[splits], first[splits] + n_tips[lefts]
    tips = np.flatnonzero(is_reached & ~is_swept)
    return is_swept, tips[np.argsort(forest.tree_of_node[tips] * _MAX_TIPS + first[tips])], first


def _make_steps(forest: Forest, planes: Planes, first_tips: np.ndarray) -> np.ndarray:
    steps = np.zeros((len(forest.splits), STEP_WIDTH), np.uint8)
    steps[:, MASK], steps[:, LIMIT] = planes.masks, planes.limits
    steps[:, FIRST_LEAF], steps[:, RIGHT_LEAF] = first_tips[forest.splits], first_tips[forest.children + 1]
    words = steps * np.uint32(0x01010101)
    words[:, PLANE] = planes.of_split * BLOCK
    return words


def _make_rungs(forest: Forest, planes: Planes) -> np.ndarray:
    rungs = np.zeros(len(forest.nodes), _RUNG)
    rungs["left"] = np.arange(len(rungs)) - forest.node_starts[forest.tree_of_node]
    rungs["limit"] = np.iinfo(np.int8).max
    rungs["plane"][forest.splits] = planes.of_split * BLOCK
    rungs["left"][forest.splits] = forest.nodes["left"][forest.splits]
    rungs["mask"][forest.splits], rungs["limit"][forest.splits] = planes.masks, planes.limits
    return rungs


def _group_by_output(trees: np.ndarray, blank_tip: int) -> np.ndarray:
    """The trees of one output after another, each output padded to whole groups with trees that add nothing."""
    outputs, counts = np.unique(trees[:, _OUTPUT], return_counts=True)
    padded_outputs = np.repeat(outputs, -counts % _GROUP)
    padding = np.zeros((len(padded_outputs), trees.shape[1]), np.int64)
    padding[:, _FIRST_TIP], padding[:, _OUTPUT] = blank_tip, padded_outputs
    trees = np.concatenate([trees, padding])
    return trees[np.argsort(trees[:, _OUTPUT], kind="stable")]


def _aligned_planes(n_planes: int) -> np.ndarray:
    memory = np.empty(n_planes * BLOCK + 64, np.int8)
    return memory[-memory.ctypes.data % 64 :][: n_planes * BLOCK]


@kernel
def _sweep(
    X: Any, tables: Any, arguments: Any, planes: Any, steps: Any, trees: Any, values: Any, scratch: Any, out: Any
) -> None:
    tips = scratch[0]
    for first_row in range(0, len(out), BLOCK):
        block = out[first_row : first_row + BLOCK]
        fill_planes(X, first_row, len(block), tables, arguments, planes)
        for first in range(0, len(trees), _GROUP):
            for member in range(_GROUP):
                tree = trees[first + member]
                route_block(planes, steps[tree[_FIRST_STEP] : tree[_STOP_STEP]], tables, tips[member])
            output = np.uint64(trees[first, _OUTPUT])
            a, b = values[trees[first, _FIRST_TIP] :], values[trees[first + 1, _FIRST_TIP] :]
            c, d = values[trees[first + 2, _FIRST_TIP] :], values[trees[first + 3, _FIRST_TIP] :]
            for i in range(len(block)):
                block[i, output] = block[i, output] + a[tips[0, i]] + b[tips[1, i]] + c[tips[2, i]] + d[tips[3, i]]


@kernel
def _sweep_and_climb(
    X: Any, tables: Any, arguments: Any, planes: Any, steps: Any, trees: Any, ends: Any, scratch: Any, out: Any
) -> None:
    tips, positions = scratch[0][0], scratch[1]
    for first_row in range(0, len(out), BLOCK):
        block = out[first_row : first_row + BLOCK]
        fill_planes(X, first_row, len(block), tables, arguments, planes)
        for index in range(len(trees)):
            tree = trees[index]
            places, rungs, values = ends[0][tree[_FIRST_TIP] :], ends[1][tree[_ROOT] :], ends[2][tree[_ROOT] :]
            route_block(planes, steps[tree[_FIRST_STEP] : tree[_STOP_STEP]], tables, tips)
            for i in range(BLOCK):
                positions[i] = places[tips[i]]
            for _ in range(tree[_N_RUNGS]):
                _climb(planes, rungs, tables, positions)
            output = np.uint64(tree[_OUTPUT])
            for i in range(len(block)):
                block[i, output] += values[positions[i]]


@helper
def _climb(planes: Any, rungs: Any, tables: Any, positions: Any) -> None:
    for i in range(BLOCK):
        rung = rungs[positions[i]]
        code = planes[np.uint64(rung.plane + i)]
        if tables is not None:
            code &= rung.mask
        positions[i] = rung.left + (code > rung.limit)
