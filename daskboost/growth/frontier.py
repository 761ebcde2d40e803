"""A round's trees while they grow, and the choice of which nodes to split next.

One rule serves both growth policies. Each expansion goes on with one-at-a-time growth, over the splits found so far,
until it splits a node whose children have yet to be searched. What it has taken up to there is settled. It then runs on
for a while and splits the nodes that are likely to come next, so that all their children are searched in one exchange.
The finished tree is the settled part, which is exactly the one-at-a-time tree. Other splits are dropped.
"""

from typing import Any, NamedTuple

import numpy as np

from daskboost.histograms.fixed_point import minus
from daskboost.runtime.heap import LINK, merge, pop, push
from daskboost.runtime.jit import helper, kernel
from daskboost.runtime.randomness import NODE_COLUMNS, mix, stream
from daskboost.shards.partition import SPLIT, Splits
from daskboost.splitting.finder import SplitCandidates
from daskboost.splitting.gain import child_bounds
from daskboost.splitting.records import (
    CANDIDATE,
    GROWING_NODE,
    SplitCriteria,
    clear_candidate,
    criteria_of,
    int_sums_of,
    outranks,
    set_int_sums,
    value_of,
)

UNLIMITED = 2**30

_SIZES = np.dtype([(name, np.int64) for name in ("n_trees", "n_splits", "n_right_codes", "n_pairs")])

_SETTLED = np.dtype(
    [
        ("n_splits", np.int64),
        ("last", np.int64),  # The last node that was settled, if its children have yet to be queued, and else -1.
        ("next", np.int64),  # The top of the linked heap of the leaves that can be split, or -1.
    ]
)


class GrowthPolicy(NamedTuple):
    by_gain: bool  # Whether to split the leaf that gains most, rather than the shallowest.
    max_depth: int
    max_splits: int
    speculation: (
        float  # The share of a tree's remaining splits that an expansion runs on for. 0 is one split at a time.
    )

    @property
    def most_leaves(self) -> int:
        return min(self.max_splits + 1, 2 ** min(self.max_depth, 30))


class FrontierArrays(NamedTuple):
    """The frontier as kernels take it. The arrays have room to spare, and `sizes` says how much of them is in use."""

    nodes: np.ndarray  # GROWING_NODE
    best: np.ndarray  # CANDIDATE, for each node.
    splits: Splits
    siblings: np.ndarray  # int32 (n, 2): the pairs to search next, the one with fewer rows first. A root pairs with -1.
    settled: np.ndarray  # _SETTLED, for each tree.
    links: np.ndarray  # LINK, for each node.
    heap_keys: np.ndarray  # These two are a heap of the leaves that speculation may take.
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
        self._sizes, self._settled = np.array([(n_trees, 0, 0, 0)], _SIZES), np.zeros(n_trees, _SETTLED)
        self._size = self._sizes[0]
        self._allocate(131 * n_trees, 0)

    def _allocate(self, n_nodes: int, n_right_codes: int) -> None:
        self.nodes, self.best = np.zeros(n_nodes, GROWING_NODE), np.zeros(n_nodes, CANDIDATE)
        self.arrays = FrontierArrays(
            nodes=self.nodes,
            best=self.best,
            splits=Splits(np.zeros(n_nodes // 2, SPLIT), np.zeros(n_right_codes, np.uint16)),
            siblings=np.zeros((n_nodes // 2, 2), np.int32),
            settled=self._settled,
            links=np.zeros(n_nodes, LINK),
            heap_keys=np.zeros(n_nodes),
            heap_items=np.zeros(n_nodes, np.int64),
            sizes=self._sizes,
        )

    def make_room(self, n_more_codes: int = 0) -> None:
        """Make sure that every leaf can be split once more, and that this many more codes can be sent right."""
        if not has_room.py_func(self.arrays, n_more_codes):
            snapshot, links = self.snapshot(), self.arrays.links[: self.n_nodes]
            n_codes = max(len(self.arrays.splits.right_codes), 2 * (len(snapshot.splits.right_codes) + n_more_codes))
            self._allocate(max(len(self.nodes), 3 * self.n_nodes), n_codes)
            self.restore(snapshot)
            self.arrays.links[: len(links)] = links

    def snapshot(self) -> FrontierSnapshot:
        """Return views of the arrays, which hold until the frontier next changes."""
        n_nodes = self.n_nodes
        return FrontierSnapshot(self.nodes[:n_nodes], self.best[:n_nodes], self.splits, self.siblings)

    def restore(self, snapshot: FrontierSnapshot) -> None:
        """Take the state of another frontier, to search it. Only the original can be expanded."""
        nodes, best, (table, right_codes), siblings = snapshot
        if len(nodes) > len(self.nodes) or len(right_codes) > len(self.arrays.splits.right_codes):
            self._allocate(3 * len(nodes), 2 * len(right_codes))
        self._sizes[0] = self.n_trees, len(table), len(right_codes), len(siblings)
        self.nodes[: len(nodes)], self.best[: len(best)], self.siblings[:] = nodes, best, siblings
        self.splits.table[:], self.splits.right_codes[:] = table, right_codes

    @property
    def n_splits(self) -> int:
        return int(self._size["n_splits"])

    @property
    def n_nodes(self) -> int:
        return self.n_trees + 2 * self.n_splits

    @property
    def splits(self) -> Splits:
        table, right_codes = self.arrays.splits
        return Splits(table[: self._size["n_splits"]], right_codes[: self._size["n_right_codes"]])

    @property
    def is_complete(self) -> bool:
        return not self._size["n_pairs"]

    @property
    def siblings(self) -> np.ndarray:
        """The pairs of nodes to search next. There are none once the trees are complete."""
        return self.arrays.siblings[: self._size["n_pairs"]]

    def init_roots(self, seed: int, number: int, criteria: SplitCriteria) -> None:
        """Start the round of this number. Trees with scales of their own all draw what a lone tree would."""
        self._sizes[0] = self.n_trees, 0, 0, self.n_trees
        _init_roots(self.arrays, stream(seed, NODE_COLUMNS, number), not len(criteria.trees))

    def best_of(self, nodes: np.ndarray) -> SplitCandidates:
        """Return a copy of these nodes' best splits so far, for another frontier to accept."""
        best = self.best[nodes]
        places = best["codes_start"][:, None] + np.arange((best["n_codes"] * (best["feature"] >= 0)).max())
        return SplitCandidates(nodes, best[None], self.splits.right_codes.take(places, mode="clip")[None])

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
def _init_roots(frontier: FrontierArrays, key: int, draws_apart: bool) -> None:
    for root in range(len(frontier.settled)):
        node, own_key = frontier.nodes[root], mix(key, root * draws_apart)
        _create(node, frontier.best[root], np.int64(-1), np.int64(0), own_key, (-np.inf, np.inf))
        node.tree = root
        tree, link = frontier.settled[root], frontier.links[root]
        frontier.siblings[root, 0], frontier.siblings[root, 1] = root, -1
        tree.n_splits, tree.last, tree.next = 0, -1, -1
        link.item, link.left, link.right = root, -1, -1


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
    node, split = nodes[parent], best[parent]
    own = criteria_of(node, criteria)
    params, scale = own.params, own.scale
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
        child.parent_feature, child.tree = split.feature, node.tree
        is_heavy = child.hessian * (1 / scale.hessian_factor) >= 2 * params.min_child_weight
        child.is_open = may_open and is_heavy and child.count >= 2 * params.min_child_samples


@kernel
def expand_trees(frontier: FrontierArrays, policy: GrowthPolicy, criteria: SplitCriteria) -> None:
    """Split nodes, and list their children as the siblings to search next. The frontier must have room."""
    nodes, best, links, keys, items = (
        frontier.nodes,
        frontier.best,
        frontier.links,
        frontier.heap_keys,
        frontier.heap_items,
    )
    sizes = frontier.sizes[0]
    sizes.n_pairs = 0
    for root in range(sizes.n_trees):
        if sizes.n_pairs and policy.speculation == 0:
            break
        tree = frontier.settled[root]
        if tree.n_splits == 0 and best[root].feature >= 0:
            tree.next = root
        index, n_taken, tree.last = tree.last, tree.n_splits, -1
        size, horizon, is_speculating = np.int64(0), policy.max_splits, False
        while True:
            for child in range(nodes[index].left, nodes[index].left + 2 * (index >= 0)):
                if best[child].feature >= 0:
                    _place_in_order(links, index, child, n_taken, nodes[index], best[child].gain, policy)
                    if is_speculating:
                        size = push(keys, items, size, links[child].key, links[child].item)
                    else:
                        tree.next = merge(links, tree.next, child)
            if n_taken >= horizon or (size == 0 if is_speculating else tree.next < 0):
                break
            n_taken += 1
            if is_speculating:  # The settled leaves' heap is read from the top down, and left as it is.
                index, size = pop(keys, items, size) & 0xFFFFFFFF, size - 1
                for below in (links[index].left, links[index].right):
                    size = push(keys, items, size, links[below].key, links[below].item) if below >= 0 else size
            else:
                index, tree.n_splits = tree.next, n_taken
                nodes[index].is_kept, tree.next = True, merge(links, links[index].left, links[index].right)
            if nodes[index].left >= 0:
                continue
            left = sizes.n_trees + 2 * sizes.n_splits
            may_open = nodes[index].depth + 1 < policy.max_depth and n_taken < policy.max_splits
            _split(nodes, best, index, left, may_open, criteria, frontier.splits.table[sizes.n_splits])
            sizes.n_splits += 1
            if nodes[left].is_open or nodes[left + 1].is_open:
                smaller = 0 if nodes[left].count < nodes[left + 1].count else 1
                frontier.siblings[sizes.n_pairs, 0] = left + smaller
                frontier.siblings[sizes.n_pairs, 1] = left + 1 - smaller
                sizes.n_pairs += 1
                if not is_speculating:
                    tree.last, is_speculating = index, True
                    horizon = n_taken + int((policy.max_splits - n_taken) * policy.speculation)
                    if tree.next >= 0:
                        size = push(keys, items, size, links[tree.next].key, links[tree.next].item)


@helper
def _place_in_order(
    links: np.ndarray, parent: int, child: int, n_taken: int, node: Any, gain: float, policy: GrowthPolicy
) -> None:
    """Give a child of `node` its key, and its item, which is its number below its place in the order of ties.

    By gain that place is its leaf index: a left child keeps its parent's, and a right child takes the next. By depth it
    is the order of creation.
    """
    link, side = links[child], child - node.left
    key, place = -1.0 - node.depth, 2 * n_taken + side
    if policy.by_gain:
        key, place = gain, n_taken if side else links[parent].item >> 32
    link.key, link.item, link.left, link.right = key, place << 32 | child, -1, -1
