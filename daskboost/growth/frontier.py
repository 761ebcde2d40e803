"""A round's trees while they grow, and the choice of which nodes to split next.

One rule serves both growth policies. Each expansion replays one-at-a-time growth from the root over the splits found so
far. Where that reaches a node that has not been split yet, the node is split, and the replay runs on for a while to
split the nodes that are likely to come next, so that all their children are searched in one exchange. The first
replay that needs nothing new is exactly the one-at-a-time tree; splits that it does not reach are dropped.
"""

from typing import Any, NamedTuple

import numpy as np

from daskboost.histograms.fixed_point import minus
from daskboost.jit import helper, kernel
from daskboost.randomness import mix
from daskboost.shards.partition import SPLIT, Splits
from daskboost.splitting.finder import SplitCandidates
from daskboost.splitting.gain import child_bounds
from daskboost.splitting.heap import pop, push
from daskboost.splitting.records import (
    CANDIDATE,
    GROWING_NODE,
    SplitCriteria,
    clear_candidate,
    int_sums_of,
    outranks,
    set_int_sums,
    value_of,
)

UNLIMITED = 2**30

_SIZES = np.dtype([(name, np.int64) for name in ("n_trees", "n_splits", "n_right_codes", "n_pairs")])


class GrowthPolicy(NamedTuple):
    by_gain: bool  # Whether to split the leaf that gains most, rather than the shallowest.
    max_depth: int
    max_splits: int
    speculation: float  # The share of a tree's remaining splits that a replay runs on for. 0 is one split at a time.

    @property
    def most_leaves(self) -> int:
        return min(self.max_splits + 1, 2 ** min(self.max_depth, 30))


class FrontierArrays(NamedTuple):
    """The frontier as kernels take it. The arrays have room to spare, and `sizes` says how much of them is in use."""

    nodes: np.ndarray  # GROWING_NODE
    best: np.ndarray  # CANDIDATE, for each node.
    splits: Splits
    siblings: np.ndarray  # int32 (n, 2): the pairs to search next, the one with fewer rows first. A root pairs with -1.
    heap_keys: np.ndarray
    heap_items: np.ndarray
    sizes: np.ndarray  # _SIZES (1,)


class FrontierSnapshot(NamedTuple):
    """The part of a frontier that is in use, for a worker that searches it."""

    nodes: np.ndarray
    best: np.ndarray
    splits: Splits
    siblings: np.ndarray


class Frontier:
    """Nodes are numbered as in `Splits`. The arrays are reused from round to round."""

    def __init__(self, n_trees: int, policy: GrowthPolicy) -> None:
        self.n_trees, self.policy = n_trees, policy
        sizes = np.array([(n_trees, 0, 0, 0)], _SIZES)
        self._sizes = sizes[0]
        self._allocate(131 * n_trees, 0, sizes)

    def _allocate(self, n_nodes: int, n_right_codes: int, sizes: np.ndarray) -> None:
        self.nodes, self.best = np.zeros(n_nodes, GROWING_NODE), np.zeros(n_nodes, CANDIDATE)
        splits = Splits(np.zeros(n_nodes // 2, SPLIT), np.zeros(n_right_codes, np.uint16))
        siblings, heap_keys, heap_items = (
            np.zeros((n_nodes // 2, 2), np.int32),
            np.zeros(n_nodes),
            np.zeros(n_nodes, np.int64),
        )
        self.arrays = FrontierArrays(self.nodes, self.best, splits, siblings, heap_keys, heap_items, sizes)

    def make_room(self, n_more_codes: int = 0) -> None:
        """Make sure that every leaf can be split once more, and that this many more codes can be sent right."""
        if not has_room.py_func(self.arrays, n_more_codes):
            snapshot = self.snapshot()
            n_codes = max(len(self.arrays.splits.right_codes), 2 * (len(snapshot.splits.right_codes) + n_more_codes))
            self._allocate(max(len(self.nodes), 3 * self.n_nodes), n_codes, self.arrays.sizes)
            self.restore(snapshot)

    def snapshot(self) -> FrontierSnapshot:
        """Return views of the arrays, which hold until the frontier next changes."""
        n_nodes = self.n_nodes
        return FrontierSnapshot(self.nodes[:n_nodes], self.best[:n_nodes], self.splits, self.siblings)

    def restore(self, snapshot: FrontierSnapshot) -> None:
        nodes, best, (table, right_codes), siblings = snapshot
        if len(nodes) > len(self.nodes) or len(right_codes) > len(self.arrays.splits.right_codes):
            self._allocate(3 * len(nodes), 2 * len(right_codes), self.arrays.sizes)
        self.arrays.sizes[0] = self.n_trees, len(table), len(right_codes), len(siblings)
        self.nodes[: len(nodes)], self.best[: len(best)], self.siblings[:] = nodes, best, siblings
        self.splits.table[:], self.splits.right_codes[:] = table, right_codes

    @property
    def n_splits(self) -> int:
        return int(self._sizes["n_splits"])

    @property
    def n_nodes(self) -> int:
        return self.n_trees + 2 * self.n_splits

    @property
    def splits(self) -> Splits:
        table, right_codes = self.arrays.splits
        return Splits(table[: self._sizes["n_splits"]], right_codes[: self._sizes["n_right_codes"]])

    @property
    def siblings(self) -> np.ndarray:
        """The pairs of nodes to search next. There are none once the trees are complete."""
        return self.arrays.siblings[: self._sizes["n_pairs"]]

    def init_roots(self, key: int) -> None:
        """Start a round, whose nodes will draw their random numbers from `key`."""
        self.arrays.sizes[0] = self.n_trees, 0, 0, self.n_trees
        _init_roots(self.nodes, self.best, key, self.siblings)

    def accept(self, candidates: SplitCandidates) -> None:
        self.make_room(candidates.right_codes[0].size)
        accept_candidates(candidates, len(candidates.nodes), self.arrays)

    def expand(self, criteria: SplitCriteria) -> None:
        self.make_room()
        expand_trees(self.arrays, self.policy, criteria)


@helper
def has_room(frontier: FrontierArrays, n_more_codes: int) -> bool:
    sizes = frontier.sizes[0]
    has_nodes = 3 * sizes["n_trees"] + 4 * sizes["n_splits"] <= len(frontier.nodes)
    return has_nodes and sizes["n_right_codes"] + n_more_codes <= len(frontier.splits.right_codes)


@helper
def _create(node: Any, best: Any, parent: int, depth: int, key: int, bounds: tuple[float, float]) -> None:
    node.parent, node.depth, node.key, node.left, node.slot = parent, depth, key, -1, -1
    node.lower, node.upper = bounds
    node.is_open, node.is_kept = True, False
    clear_candidate(best)


@kernel
def _init_roots(nodes: np.ndarray, best: np.ndarray, key: int, siblings: np.ndarray) -> None:
    for root in range(len(siblings)):
        _create(nodes[root], best[root], np.int64(-1), np.int64(0), mix(key, root), (-np.inf, np.inf))
        siblings[root, 0], siblings[root, 1] = root, -1


@kernel
def accept_candidates(candidates: SplitCandidates, n_positions: int, frontier: FrontierArrays) -> None:
    """Give each of the first `n_positions` nodes the best of its candidates, these and earlier ones."""
    best, sizes = frontier.best, frontier.sizes[0]
    for position in range(n_positions):
        node, winner = candidates.nodes[position], -1
        for searcher in range(len(candidates.splits) if node >= 0 else 0):
            new = candidates.splits[searcher, position]
            if new.feature >= 0 and outranks(new.rank, new.feature, best[node]):
                best[node], winner = new, searcher
        if winner >= 0:
            best[node].codes_start = sizes.n_right_codes
            for i in range(best[node].n_codes):
                frontier.splits.right_codes[sizes.n_right_codes] = candidates.right_codes[winner, position, i]
                sizes.n_right_codes += 1


@helper
def _split(
    nodes: np.ndarray, best: np.ndarray, parent: int, left: int, may_open: bool, criteria: SplitCriteria, row: Any
) -> None:
    """Create a node's children, and write its split to `row` of the table."""
    params, scale = criteria.params, criteria.scale
    node, split = nodes[parent], best[parent]
    node.left = left
    row.node, row.feature, row.cut, row.missing_left = parent, split.feature, split.cut, split.missing_left
    row.codes_start, row.n_codes = split.codes_start, split.n_codes
    sums = int_sums_of(split), minus(int_sums_of(node), int_sums_of(split))
    values = value_of(sums[0], node, params, scale), value_of(sums[1], node, params, scale)
    bounds = child_bounds(values[0], values[1], (node.lower, node.upper), criteria.monotone[split.feature])
    for side in range(2):
        child = nodes[left + side]
        _create(child, best[left + side], parent, node.depth + 1, mix(node.key, -2 - side), bounds[side])
        set_int_sums(child, sums[side])
        child.parent_feature = split.feature
        is_heavy = child.hessian * (1 / scale.hessian_factor) >= 2 * params.min_child_weight
        child.is_open = may_open and is_heavy and child.count >= 2 * params.min_child_samples


@kernel
def expand_trees(frontier: FrontierArrays, policy: GrowthPolicy, criteria: SplitCriteria) -> None:
    """Split nodes, and list their children as the siblings to search next. The frontier must have room."""
    nodes, best, keys, items = frontier.nodes, frontier.best, frontier.heap_keys, frontier.heap_items
    sizes, n_pairs = frontier.sizes[0], 0
    n_trees, n_splits = sizes.n_trees, sizes.n_splits
    for index in range(n_trees + 2 * n_splits):
        nodes[index].is_kept = False
    for root in range(n_trees):
        if n_pairs and policy.speculation == 0:
            break
        # An item is a node below its place in the order of ties. By gain that is its leaf index: a left child keeps
        # its parent's, and a right child takes the next. By depth it is the order of creation.
        keys[0], items[0] = 0.0, root
        size, n_taken, horizon, is_guessing = np.int64(best[root].feature >= 0), 0, policy.max_splits, False
        while size and n_taken < horizon:
            item = pop(keys, items, size)
            size, n_taken = size - 1, n_taken + 1
            index = item & 0xFFFFFFFF
            node = nodes[index]
            node.is_kept = True
            if node.left < 0:
                left = n_trees + 2 * n_splits
                may_open = node.depth + 1 < policy.max_depth and n_taken < policy.max_splits
                _split(nodes, best, index, left, may_open, criteria, frontier.splits.table[n_splits])
                n_splits += 1
                if nodes[left].is_open or nodes[left + 1].is_open:
                    smaller = 0 if nodes[left].count < nodes[left + 1].count else 1
                    frontier.siblings[n_pairs, 0], frontier.siblings[n_pairs, 1] = left + smaller, left + 1 - smaller
                    n_pairs += 1
                    if not is_guessing:
                        horizon, is_guessing = n_taken + int((policy.max_splits - n_taken) * policy.speculation), True
            for side in range(2):
                child = node.left + side
                if best[child].feature >= 0:
                    key, place = -1.0 - node.depth, 2 * n_taken + side
                    if policy.by_gain:
                        key, place = best[child].gain, n_taken if side else item >> 32
                    size = push(keys, items, size, key, place << 32 | child)
    sizes.n_splits, sizes.n_pairs = n_splits, n_pairs
