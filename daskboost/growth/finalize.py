"""From trees over codes, as they are grown, to trees over raw values, as a model holds them, and back.

Finished values trust each split only as far as it stands out from noise. A node's value is its parent's, plus a share
of the difference between their Newton steps. The share is

    gain / (gain + s * dispersion) * rows / (rows + 3 s)

where s is the round's `split_shrinkage`. Noise alone gains a few times the dispersion.

The share is also multiplied by the least reliability among the categorical splits from the root down to this one. Such
a split has chosen rows by their noise, which the splits below would take for signal wherever its size varies.

A step that is cut to a share of its length moves the predictions by the square of that share, as gains measure it. The
finished tree records that gain, so that importances do not credit a column with steps that were never taken.
"""

from typing import NamedTuple, Self

import numpy as np

from daskboost.data.block import FIRST_LEVEL_CODE, MISSING_CODE
from daskboost.data.columns.tables import read_only
from daskboost.data.ragged import Ragged
from daskboost.growth.builder import RoundTrees
from daskboost.growth.frontier import Frontier
from daskboost.model.tree import LEAF, NODE, Round, Tree
from daskboost.runtime.jit import kernel
from daskboost.shards.journal import BinnedRouting
from daskboost.shards.partition import SPLIT, Splits
from daskboost.splitting.gain import child_bounds
from daskboost.splitting.records import SplitCriteria, criteria_of, int_sums_of, value_of

_ROWS_PER_SHRINKAGE = 3


class Thresholds(NamedTuple):
    """Cut c of column j stands for ``values[starts[j] + c - 1]``, or for infinity if that is at ``stops[j]``."""

    values: np.ndarray
    starts: np.ndarray
    stops: np.ndarray

    @classmethod
    def of(cls, cuts: Ragged) -> Self:
        return cls(read_only(cuts.values), read_only(cuts.starts[:-1]), read_only(cuts.starts[1:]))


class ShrunkNodes(NamedTuple):
    """An entry for each growing node. Both arrays are empty if nothing is ever shrunk."""

    values: np.ndarray  # Set for the roots, and where the parent's split is kept.
    gains: np.ndarray  # Set where the node's own split is kept.


class _Finished(NamedTuple):
    """A round's trees, one after another."""

    nodes: np.ndarray  # NODE
    categories: np.ndarray  # int32
    origins: np.ndarray  # int32: each node's number while it grew, or -1 once it is known not to be a leaf.
    node_ends: np.ndarray  # int64 (n_trees + 1,)
    category_ends: np.ndarray


def finalize_trees(frontier: Frontier, criteria: SplitCriteria, thresholds: Thresholds) -> RoundTrees:
    (table, right_codes), n_nodes = frontier.splits, frontier.n_nodes
    splits = Splits(table.copy(), right_codes.copy())
    out = _Finished(
        nodes=np.zeros(n_nodes, NODE),
        categories=np.empty(len(right_codes), np.int32),
        origins=np.empty(n_nodes, np.int32),
        node_ends=np.zeros(frontier.n_trees + 1, np.int64),
        category_ends=np.zeros(frontier.n_trees + 1, np.int64),
    )
    _renumber(frontier.nodes, frontier.best, splits, criteria, thresholds, shrink(frontier, criteria), out)
    ends, category_ends = out.node_ends.tolist(), out.category_ends.tolist()
    nodes = out.nodes if ends[-1] == n_nodes else out.nodes[: ends[-1]].copy()
    categories = out.categories[: category_ends[-1]].copy() if len(out.categories) else out.categories
    trees = tuple(
        Tree(nodes[ends[k] : ends[k + 1]], categories[category_ends[k] : category_ends[k + 1]], k)
        for k in range(frontier.n_trees)
    )
    return RoundTrees(nodes, trees, BinnedRouting(splits, out.origins[: ends[-1]]))


@kernel
def _renumber(
    growing: np.ndarray,
    best: np.ndarray,
    splits: Splits,
    criteria: SplitCriteria,
    thresholds: Thresholds,
    shrunk: ShrunkNodes,
    out: _Finished,
) -> None:
    """Write the kept nodes breadth first, with `origins` as the queue, and mark the splits that were not kept."""
    origins = out.origins
    for row in splits.table:
        if not growing[row.node].is_kept:
            row.feature = -1
    n_nodes = n_categories = 0
    for root in range(len(out.node_ends) - 1):
        own = criteria_of(growing[root], criteria)
        params, scale, first_node, first_category = own.params, own.scale, n_nodes, n_categories
        origins[n_nodes], n_nodes = root, n_nodes + 1
        position = first_node
        while position < n_nodes:
            source, split, node = growing[origins[position]], best[origins[position]], out.nodes[position]
            node.feature = node.left = LEAF
            node.cover, node.count = source.hessian * (1 / scale.hessian_factor), source.count
            node.value, gain = value_of(int_sums_of(source), source, params, scale), split.gain
            if len(shrunk.values):
                node.value, gain = shrunk.values[origins[position]], shrunk.gains[origins[position]]
            if source.is_kept:
                node.feature, node.left, node.gain = split.feature, n_nodes - first_node, gain
                node.missing_left, node.is_categorical = split.missing_left, split.cut < 0
                origins[position], origins[n_nodes], origins[n_nodes + 1] = -1, source.left, source.left + 1
                n_nodes += 2
                if split.cut >= 0:
                    place = thresholds.starts[split.feature] + split.cut - 1
                    node.threshold = thresholds.values[place] if place < thresholds.stops[split.feature] else np.inf
                else:
                    node.category_start = n_categories - first_category
                    for i in range(split.codes_start + (not split.missing_left), split.codes_start + split.n_codes):
                        out.categories[n_categories] = splits.right_codes[i] - FIRST_LEVEL_CODE
                        n_categories += 1
                    node.category_stop = n_categories - first_category
            position += 1
        out.node_ends[root + 1], out.category_ends[root + 1] = n_nodes, n_categories


def routing_of(finished: Round, thresholds: Thresholds) -> BinnedRouting:
    """Turn finished trees back into splits of codes. They must have been grown on these very bins."""
    table = np.zeros(sum(len(tree.nodes) // 2 for tree in finished.trees), SPLIT)
    right_codes: list[int] = []
    leaves, n_splits = [], 0
    for tree in finished.trees:
        numbers = {0: tree.output}
        for index, node in enumerate(tree.nodes):
            leaves.append(numbers[index] if node["left"] == LEAF else -1)
            if node["left"] == LEAF:
                continue
            split, feature, left = table[n_splits], node["feature"], len(finished.trees) + 2 * n_splits
            split["node"], split["feature"], split["missing_left"] = numbers[index], feature, node["missing_left"]
            if node["is_categorical"]:
                codes = [] if node["missing_left"] else [MISSING_CODE]
                codes += list(tree.categories[node["category_start"] : node["category_stop"]] + FIRST_LEVEL_CODE)
                split["cut"], split["codes_start"], split["n_codes"] = -1, len(right_codes), len(codes)
                right_codes += codes
            else:
                cuts = thresholds.values[thresholds.starts[feature] : thresholds.stops[feature]]
                split["cut"] = cuts.searchsorted(node["threshold"]) + 1
            numbers[node["left"]], numbers[node["left"] + 1] = left, left + 1
            n_splits += 1
    return BinnedRouting(Splits(table, np.array(right_codes, np.uint16)), np.array(leaves, np.int32))


def shrink(frontier: Frontier, criteria: SplitCriteria) -> ShrunkNodes:
    n_nodes = frontier.n_nodes if criteria.params.dispersion or any(criteria.trees["dispersion"]) else 0
    shrunk = ShrunkNodes(np.empty(n_nodes), np.empty(n_nodes))
    if n_nodes:
        _shrink(frontier.nodes, frontier.best, criteria, np.ones(n_nodes), np.empty((n_nodes, 2)), shrunk)
    return shrunk


@kernel
def _shrink(
    nodes: np.ndarray,
    best: np.ndarray,
    criteria: SplitCriteria,
    reliabilities: np.ndarray,
    bounds: np.ndarray,
    shrunk: ShrunkNodes,
) -> None:
    """Shrunk values need monotone bounds of their own, since they drift from those that the search kept to."""
    values = shrunk.values
    for index in range(len(values)):  # Parents come before their children.
        node, split = nodes[index], best[index]
        own = criteria_of(node, criteria)
        params, scale = own.params, own.scale
        step = value_of(int_sums_of(node), node, params, scale)
        if node.parent < 0:
            values[index], bounds[index, 0], bounds[index, 1] = step, -params.max_delta_step, params.max_delta_step
        if not node.is_kept:
            continue
        own_reliability = split.reliability if split.cut < 0 else 1.0
        reliability = min(reliabilities[index], own_reliability)
        trust = reliability * split.gain / (split.gain + params.split_shrinkage * params.dispersion)
        trust *= node.count / (node.count + _ROWS_PER_SHRINKAGE * params.split_shrinkage)
        share = trust / own_reliability  # The search has already put a split's own reliability into its gain.
        shrunk.gains[index] = split.gain * share * share
        lower, upper, left = bounds[index, 0], bounds[index, 1], node.left
        for child in range(left, left + 2):
            reliabilities[child] = reliability
            own_step = value_of(int_sums_of(nodes[child]), nodes[child], params, scale)
            values[child] = min(max(values[index] + trust * (own_step - step), lower), upper)
        narrowed = child_bounds(values[left], values[left + 1], (lower, upper), criteria.monotone[split.feature])
        for side in range(2):
            bounds[left + side, 0], bounds[left + side, 1] = narrowed[side]
