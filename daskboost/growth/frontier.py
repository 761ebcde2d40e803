"""A round's trees while they grow, and the choice of which nodes to split next.

One rule serves both growth policies. Each step replays one-at-a-time growth from the root over the splits found so
far. Where that reaches a node that has not been split yet, the node is split, and the replay runs on for a while to
split the nodes that are likely to come next, so that all their children are searched in one exchange. The first
replay that needs nothing new is exactly the one-at-a-time tree; splits that it does not reach are dropped.
"""

from typing import Any, NamedTuple

import numpy as np

from daskboost.histograms.fixed_point import FixedPointScale, IntSums, minus
from daskboost.jit import helper, kernel
from daskboost.randomness import mix
from daskboost.shards.partition import CODES_START, CODES_STOP, CUT, FEATURE, MISSING_LEFT, NODE, SPLIT_FIELDS, Splits
from daskboost.splitting.dense import Found
from daskboost.splitting.gain import SplitParams, child_bounds, leaf_value
from daskboost.splitting.heap import pop, push
from daskboost.splitting.records import (
    CANDIDATE,
    GROWING_NODE,
    clear_candidate,
    int_sums_of,
    outranks,
    real_sums,
    set_int_sums,
)
from daskboost.splitting.scoring import SplitCriteria

UNLIMITED = 2**30


class GrowthPolicy(NamedTuple):
    """How trees grow."""

    by_gain: bool  # Split the leaf that gains most, rather than the shallowest.
    max_depth: int
    max_splits: int
    speculation: float  # The share of a tree's remaining splits that a replay runs on for. 0 is one split at a time.

    @property
    def most_leaves(self) -> int:
        return min(self.max_splits + 1, 2 ** min(self.max_depth, 30))


class FrontierArrays(NamedTuple):
    """The frontier's arrays, which have room to spare."""

    nodes: np.ndarray  # GROWING_NODE
    best: np.ndarray  # CANDIDATE, for each node
    table: np.ndarray  # with `right_codes`, as in Splits
    right_codes: np.ndarray
    keys: np.ndarray  # with `items`, a heap
    items: np.ndarray
    pairs: np.ndarray  # int32 (n, 2): the siblings to search next


class Frontier:
    """Nodes are numbered as in `Splits`. The arrays are reused from round to round."""

    def __init__(self, n_trees: int, shape: GrowthPolicy) -> None:
        self.n_trees, self.shape = n_trees, shape
        self.n_splits = self.n_right_codes = 0
        self.trees = FrontierArrays(
            *(np.zeros(0, GROWING_NODE), np.zeros(0, CANDIDATE)),
            *(np.zeros((0, SPLIT_FIELDS), np.int32), np.zeros(0, np.uint16)),
            *(np.zeros(0), np.zeros(0, np.int64), np.zeros((0, 2), np.int32)),
        )
        self.make_room(0)

    def make_room(self, n_more_codes: int) -> None:
        """Make sure that every leaf can be split once more, and that this many more codes can be sent right."""
        trees, n_codes = self.trees, self.n_right_codes + n_more_codes
        if not has_room.py_func(trees, self.n_trees, self.n_splits, n_codes):
            n = max(len(trees.nodes), 3 * self.n_nodes + 128 * self.n_trees)
            sizes = n, n, n, max(len(trees.right_codes), 2 * n_codes), n, n, n
            self.trees = FrontierArrays(
                *(np.resize(old, (size, *old.shape[1:])) for old, size in zip(trees, sizes, strict=True))
            )
            self.nodes, self.best = self.trees.nodes, self.trees.best

    @property
    def n_nodes(self) -> int:
        return self.n_trees + 2 * self.n_splits

    @property
    def splits(self) -> Splits:
        return Splits(self.trees.table[: self.n_splits], self.trees.right_codes[: self.n_right_codes])

    def plant(self, key: int) -> np.ndarray:
        """Start a round. Returns the roots as `expand` would, with -1 for their siblings."""
        self.n_splits = self.n_right_codes = 0
        _plant(self.nodes, self.best, key, self.trees.pairs[: self.n_trees])
        return self.trees.pairs[: self.n_trees]

    def accept(self, found: Found) -> None:
        """Give each node the best of its candidates, these and earlier ones."""
        self.make_room(found.right_codes[0].size)
        self.n_right_codes = accept_candidates(*found, self.best, self.trees.right_codes, self.n_right_codes)

    def expand(self, criteria: SplitCriteria) -> np.ndarray:
        """Split nodes. Returns the siblings to search next, the one with fewer rows first; none when all is grown."""
        self.make_room(0)
        self.n_splits, n_pairs = expand_trees(self.trees, self.n_trees, self.n_splits, self.shape, criteria)
        return self.trees.pairs[:n_pairs]


@helper
def has_room(trees: FrontierArrays, n_trees: int, n_splits: int, n_right_codes: int) -> bool:
    return 3 * n_trees + 4 * n_splits <= len(trees.nodes) and n_right_codes <= len(trees.right_codes)


@helper
def _create(node: Any, best: Any, parent: int, depth: int, key: int, bounds: tuple[float, float]) -> None:
    node.parent, node.depth, node.key, node.left, node.slot = parent, depth, key, -1, -1
    node.lower, node.upper = bounds
    node.is_open, node.is_kept = True, False
    clear_candidate(best)


@kernel
def _plant(nodes: np.ndarray, best: np.ndarray, key: int, pairs: np.ndarray) -> None:
    for root in range(len(pairs)):
        _create(nodes[root], best[root], np.int64(-1), np.int64(0), mix(key, root), (-np.inf, np.inf))
        pairs[root, 0], pairs[root, 1] = root, -1


@kernel
def accept_candidates(
    tasks: np.ndarray,
    candidates: np.ndarray,
    candidate_codes: np.ndarray,
    best: np.ndarray,
    right_codes: np.ndarray,
    n_right_codes: int,
) -> int:
    for task in range(len(tasks)):
        for side in range(2):
            node, winner = tasks[task, side], -1
            for searcher in range(len(candidates) if node >= 0 else 0):
                new = candidates[searcher, task, side]
                if new.feature >= 0 and outranks(new.rank, new.feature, best[node]):
                    best[node], winner = new, searcher
            if winner >= 0:
                best[node].codes_start = n_right_codes
                for i in range(best[node].n_codes):
                    right_codes[n_right_codes] = candidate_codes[winner, task, side, i]
                    n_right_codes += 1
    return n_right_codes


@helper
def value_of(units: IntSums, node: Any, params: SplitParams, scale: FixedPointScale) -> float:
    """The value of a leaf with these sums, within the bounds of `node`."""
    gradient, hessian, _ = real_sums(units, scale, params)
    return leaf_value(gradient, hessian, (node.lower, node.upper), params)


@helper
def _split(
    nodes: np.ndarray, best: np.ndarray, parent: int, left: int, may_open: bool, criteria: SplitCriteria
) -> None:
    params, scale = criteria.params, criteria.scale
    node, split = nodes[parent], best[parent]
    node.left = left
    units = int_sums_of(split), minus(int_sums_of(node), int_sums_of(split))
    values = value_of(units[0], node, params, scale), value_of(units[1], node, params, scale)
    bounds = child_bounds(values[0], values[1], (node.lower, node.upper), criteria.monotone[split.feature])
    for side in range(2):
        child = nodes[left + side]
        _create(child, best[left + side], parent, node.depth + 1, mix(node.key, -2 - side), bounds[side])
        set_int_sums(child, units[side])
        child.parent_feature = split.feature
        is_heavy = child.hessian * (1 / scale.hessian_factor) >= 2 * params.min_child_weight
        child.is_open = may_open and is_heavy and child.count >= 2 * params.min_child_samples


@helper
def _write_row(row: np.ndarray, node: int, split: Any) -> None:
    row[NODE], row[FEATURE], row[CUT], row[MISSING_LEFT] = node, split.feature, split.cut, split.missing_left
    row[CODES_START], row[CODES_STOP] = split.codes_start, split.codes_start + split.n_codes


@kernel
def expand_trees(
    trees: FrontierArrays, n_trees: int, n_splits: int, shape: GrowthPolicy, criteria: SplitCriteria
) -> tuple[int, int]:
    """Returns the new numbers of splits and of pairs."""
    nodes, best, table, _, keys, items, pairs = trees
    n_pairs = 0
    for index in range(n_trees + 2 * n_splits):
        nodes[index].is_kept = False
    for root in range(n_trees):
        if n_pairs and shape.speculation == 0:
            break
        # An item is a node below its place in the order of ties. By gain that is its leaf index: a left child keeps
        # its parent's, and a right child takes the next. By depth it is the order of creation.
        keys[0], items[0] = 0.0, root
        size, n_taken, horizon, is_guessing = np.int64(best[root].feature >= 0), 0, shape.max_splits, False
        while size and n_taken < horizon:
            item = pop(keys, items, size)
            size, n_taken = size - 1, n_taken + 1
            index = item & 0xFFFFFFFF
            node = nodes[index]
            node.is_kept = True
            if node.left < 0:
                left = n_trees + 2 * n_splits
                _split(
                    nodes, best, index, left, node.depth + 1 < shape.max_depth and n_taken < shape.max_splits, criteria
                )
                _write_row(table[n_splits], index, best[index])
                n_splits += 1
                if nodes[left].is_open or nodes[left + 1].is_open:
                    smaller = 0 if nodes[left].count < nodes[left + 1].count else 1
                    pairs[n_pairs, 0], pairs[n_pairs, 1] = left + smaller, left + 1 - smaller
                    n_pairs += 1
                    if not is_guessing:
                        horizon, is_guessing = n_taken + int((shape.max_splits - n_taken) * shape.speculation), True
            for side in range(2):
                child = node.left + side
                if best[child].feature >= 0:
                    key, place = -1.0 - node.depth, 2 * n_taken + side
                    if shape.by_gain:
                        key, place = best[child].gain, n_taken if side else item >> 32
                    size = push(keys, items, size, key, place << 32 | child)
    return n_splits, n_pairs
