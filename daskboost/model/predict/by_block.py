"""Turning a block of rows into planes: one byte per row, on which a split is a single vector comparison.

A numeric plane holds each value's rank among 255 of its column's thresholds, with missing values at one end.
A categorical plane holds the row's byte from one table of `rules`.

Prediction by sweeping: every split of a tree is tested on a whole block of rows, one byte per row.

That is many more tests than walking makes, but a vector instruction makes 32 or 64 of them, with no branch or gather.
A tree with too many leaves for a byte is swept at the top, and its rows then climb down the rest in step.
"""

from typing import Any

import numpy as np

from daskboost.data.columns.tables import flatten
from daskboost.data.ragged import starts_of
from daskboost.model.forest import Forest
from daskboost.model.predict.packed_nodes import PackedNodes, table_entry
from daskboost.model.predict.simd import (
    BLOCK_ROWS,
    FAN_OUT,
    FIRST_LEAF,
    LIMIT,
    MASK,
    PLANE,
    RIGHT_LEAF,
    STEP_WIDTH,
    count_below,
    route_block,
)
from daskboost.model.thresholds import round_down
from daskboost.runtime.jit import helper, kernel

_RANKS_PER_PLANE = 255
_LOWEST, _HIGHEST = -128, 127  # Vector units compare signed bytes.
_MISSING_RANK = -1

# The columns of the table that describes each used column of X.
_FEATURE, _FIRST_TIER, _STOP_TIER, _FIRST_PLANE, _STOP_PLANE = range(5)


class Planes:
    """The planes that some splits need. Split i goes right if ``plane[of_split[i]] & masks[i] > limits[i]``."""

    def __init__(self, splits: np.ndarray) -> None:
        self.of_split = np.empty(len(splits), np.int64)
        self.masks = np.where(splits["bit"], splits["bit"], 0xFF)
        self.limits = np.zeros(len(splits), np.int64)
        self._planes: list[tuple[int, int]] = []  # (first rank or table start, the byte of a missing value)
        self._tiers: list[np.ndarray] = []
        order = np.argsort(splits["feature"], kind="stable")
        features, starts = np.unique(splits["feature"][order], return_index=True)
        columns = []
        for feature, members in zip(features, np.split(order, starts[1:]), strict=False):
            first_tier, first_plane = len(self._tiers), len(self._planes)
            add = self._add_categorical if splits["bit"][members[0]] else self._add_numeric
            add(splits, members)
            columns.append((feature, first_tier, len(self._tiers), first_plane, len(self._planes)))
        self.n_planes = len(self._planes)
        self._columns = np.array(columns, np.int64).reshape(-1, 5)
        self._plane_table = np.array(self._planes, np.int64).reshape(-1, 2)
        self._tier_starts = starts_of([len(tier) for tier in self._tiers])
        keys = np.concatenate([np.empty(0), *self._tiers])
        self._keys = {np.dtype(np.float64): keys, np.dtype(np.float32): round_down(keys)}

    def _add_numeric(self, splits: np.ndarray, members: np.ndarray) -> None:
        thresholds, ranks = np.unique(splits["threshold"][members], return_inverse=True)
        pages, places = np.divmod(ranks, _RANKS_PER_PLANE)
        kinds, planes = np.unique(2 * pages + splits["missing_right"][members], return_inverse=True)
        self.of_split[members], self.limits[members] = len(self._planes) + planes, places + _LOWEST
        self._planes += [(kind // 2 * _RANKS_PER_PLANE, _HIGHEST if kind % 2 else _LOWEST) for kind in kinds.tolist()]
        self._tiers += _search_tiers(thresholds)

    def _add_categorical(self, splits: np.ndarray, members: np.ndarray) -> None:
        tables, planes = np.unique(splits["table"][members], return_inverse=True)
        self.of_split[members] = len(self._planes) + planes
        # The top bit is stored inverted: a signed comparison can then tell it, too, from its absence.
        self.limits[members] = np.where(splits["bit"][members] == 0x80, _LOWEST, 0)
        self._planes += [(table, 0) for table in tables.tolist()]

    def arguments(self, dtype: np.dtype) -> tuple[Any, ...]:
        """What `fill_planes` needs for rows of this type, fresh scratch included."""
        scratch = np.empty(BLOCK_ROWS, dtype), np.empty(BLOCK_ROWS, np.int32)
        return self._columns, self._plane_table, self._tier_starts, self._keys[dtype], *scratch


def _search_tiers(keys: np.ndarray) -> list[np.ndarray]:
    """A search tree over sorted keys, root first. A tier lists the last key of each group in the tier below."""
    padded = np.concatenate([keys, np.full(FAN_OUT - len(keys) % FAN_OUT, np.inf)])
    return [padded] if len(padded) == FAN_OUT else [*_search_tiers(keys[FAN_OUT - 1 :: FAN_OUT]), padded]


@helper
def _rank(values: Any, tier_starts: Any, keys: Any, ranks: Any) -> None:
    for i in range(BLOCK_ROWS):
        ranks[i] = 0
    for tier in range(len(tier_starts)):
        start = tier_starts[tier]
        for i in range(BLOCK_ROWS):
            group = FAN_OUT * ranks[i]
            ranks[i] = group + count_below(keys, start + group, values[i])
    for i in range(BLOCK_ROWS):
        ranks[i] |= _MISSING_RANK * np.int32(values[i] != values[i])  # A conditional store would be far slower.


@kernel
def fill_planes(X: Any, first_row: int, n_rows: int, tables: Any, arguments: Any, planes: Any) -> None:
    """Fill int8 `planes`, laid end to end, from up to BLOCK flattened rows. Lanes past the last get any bytes."""
    cells, row_step, column_step = X
    columns, plane_table, tier_starts, keys, values, ranks = arguments
    for column in range(len(columns)):
        start = first_row * row_step + columns[column, _FEATURE] * column_step
        for i in range(n_rows):
            values[i] = cells[np.uint64(start + i * row_step)]
        first_tier, stop_tier = columns[column, _FIRST_TIER], columns[column, _STOP_TIER]
        first_plane, stop_plane = columns[column, _FIRST_PLANE], columns[column, _STOP_PLANE]
        if tables is not None and first_tier == stop_tier:
            for i in range(n_rows):
                ranks[i] = table_entry(values[i])
            for plane in range(first_plane, stop_plane):
                table, out = tables[plane_table[plane, 0] :], planes[plane * BLOCK_ROWS :]
                for i in range(n_rows):
                    out[i] = table[np.uint32(ranks[i])] ^ 0x80
            continue
        _rank(values, tier_starts[first_tier:stop_tier], keys, ranks)
        for plane in range(first_plane, stop_plane):
            shift, missing, out = (
                np.int32(_LOWEST - plane_table[plane, 0]),
                np.int8(plane_table[plane, 1]),
                planes[plane * BLOCK_ROWS :],
            )
            for i in range(BLOCK_ROWS):
                code = min(max(np.int32(ranks[i] + shift), np.int32(_LOWEST)), np.int32(_HIGHEST))
                out[i] = missing if ranks[i] == _MISSING_RANK else np.int8(code)


_MAX_TIPS = 256  # A tip is where the swept part of a tree ends. Its number must fit in a byte.
_TOP_DEPTH = 7  # Of a larger tree.
_GROUP = 4  # Trees added to a margin between its load and its store.

# The columns of the table that describes each tree.
_FIRST_STEP, _STOP_STEP, _FIRST_TIP, _OUTPUT, _N_RUNGS, _ROOT = range(6)

# A node as a climbing row sees it. A leaf points to itself and sends every row left.
_RUNG = np.dtype([("plane", np.uint32), ("left", np.uint16), ("mask", np.int8), ("limit", np.int8)])


def block_cycles(forest: Forest) -> float:
    """Roughly the processor cycles that a row takes to sweep; infinite if the forest cannot be swept."""
    if not len(forest.splits) or forest.n_leaves.max() > 2**15:
        return np.inf
    n_columns = np.count_nonzero(np.bincount(forest.nodes["feature"][forest.splits]))
    n_tips = np.where(forest.n_leaves > _MAX_TIPS, 2**_TOP_DEPTH, forest.n_leaves)
    return 8.0 * n_columns + float(np.sum(1.2 + 0.05 * n_tips + 3.0 * _count_rungs(forest)))


class BlockPredictor:
    """Adds up trees, with the same bits as `RowPredictor`."""

    def __init__(self, forest: Forest, rules: PackedNodes) -> None:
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
        scratch = np.empty((_GROUP, BLOCK_ROWS), np.uint8), np.empty(BLOCK_ROWS, np.uint32)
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
    words[:, PLANE] = planes.of_split * BLOCK_ROWS
    return words


def _make_rungs(forest: Forest, planes: Planes) -> np.ndarray:
    rungs = np.zeros(len(forest.nodes), _RUNG)
    rungs["left"] = np.arange(len(rungs)) - forest.node_starts[forest.tree_of_node]
    rungs["limit"] = np.iinfo(np.int8).max
    rungs["plane"][forest.splits] = planes.of_split * BLOCK_ROWS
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
    memory = np.empty(n_planes * BLOCK_ROWS + 64, np.int8)
    return memory[-memory.ctypes.data % 64 :][: n_planes * BLOCK_ROWS]


@kernel
def _sweep(
    X: Any, tables: Any, arguments: Any, planes: Any, steps: Any, trees: Any, values: Any, scratch: Any, out: Any
) -> None:
    tips = scratch[0]
    for first_row in range(0, len(out), BLOCK_ROWS):
        block = out[first_row : first_row + BLOCK_ROWS]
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
    for first_row in range(0, len(out), BLOCK_ROWS):
        block = out[first_row : first_row + BLOCK_ROWS]
        fill_planes(X, first_row, len(block), tables, arguments, planes)
        for index in range(len(trees)):
            tree = trees[index]
            places, rungs, values = ends[0][tree[_FIRST_TIP] :], ends[1][tree[_ROOT] :], ends[2][tree[_ROOT] :]
            route_block(planes, steps[tree[_FIRST_STEP] : tree[_STOP_STEP]], tables, tips)
            for i in range(BLOCK_ROWS):
                positions[i] = places[tips[i]]
            for _ in range(tree[_N_RUNGS]):
                _climb(planes, rungs, tables, positions)
            output = np.uint64(tree[_OUTPUT])
            for i in range(len(block)):
                block[i, output] += values[positions[i]]


@helper
def _climb(planes: Any, rungs: Any, tables: Any, positions: Any) -> None:
    for i in range(BLOCK_ROWS):
        rung = rungs[positions[i]]
        code = planes[np.uint64(rung.plane + i)]
        if tables is not None:
            code &= rung.mask
        positions[i] = rung.left + (code > rung.limit)
