"""Between trees over codes, as they are grown, and trees over raw values, as a model holds them.

Leaf values that trust each split only as far as it stands out from noise.

A node's value is its parent's, plus a share of the difference between their Newton steps. The share is

    gain / (gain + s * dispersion) * rows / (rows + 3 s)

where s is the round's `split_shrinkage`. Noise alone gains a few times the dispersion.

The share is also multiplied by the least reliability among the categorical splits from the root down to this one. Such
a split has chosen rows by their noise, which the splits below would take for signal wherever its size varies.

A step that is cut to a share of its length moves the predictions by the square of that share, as gains measure it. The
finished tree records that gain, so that importances do not credit a column with steps that were never taken.
"""

from typing import NamedTuple

import numpy as np

from daskboost.data.block import FIRST_LEVEL_CODE, MISSING_CODE, BinLayout
from daskboost.growth.builder import RoundTrees
from daskboost.growth.frontier import Frontier, value_of
from daskboost.histograms.fixed_point import FixedPointScale
from daskboost.jit import kernel
from daskboost.model.tree import LEAF, NODE, Round, Tree
from daskboost.shards import partition
from daskboost.shards.journal import BinnedRouting
from daskboost.shards.partition import FEATURE, SPLIT_FIELDS, Splits
from daskboost.splitting.gain import SplitParams, child_bounds
from daskboost.splitting.records import int_sums_of
from daskboost.splitting.scoring import SplitCriteria


def finalize_trees(
    frontier: Frontier, criteria: SplitCriteria, layout: BinLayout, thresholds: np.ndarray
) -> RoundTrees:
    """The finished trees. `thresholds` gives, for each bin, the greatest raw value in it."""
    table, right_codes = frontier.splits
    splits = Splits(table.copy(), right_codes.copy())
    nodes, origins = np.zeros(frontier.n_nodes, NODE), np.empty(frontier.n_nodes, np.int32)
    categories, ends = np.empty(len(right_codes), np.int32), np.zeros((frontier.n_trees + 1, 2), np.int64)
    given = frontier.nodes, frontier.best, *splits, criteria.params, criteria.scale, layout.offsets, thresholds
    _renumber(*given, shrink(frontier, criteria), nodes, origins, categories, ends)
    edges = ends.tolist()
    n_kept = edges[-1][0]
    nodes = nodes[:n_kept] if n_kept == len(nodes) else nodes[:n_kept].copy()
    trees = tuple(
        Tree(nodes[edges[k][0] : edges[k + 1][0]], categories[edges[k][1] : edges[k + 1][1]], k)
        for k in range(frontier.n_trees)
    )
    return RoundTrees(nodes, trees, BinnedRouting(splits, origins[:n_kept]))


@kernel
def _renumber(
    growing: np.ndarray,
    best: np.ndarray,
    table: np.ndarray,
    right_codes: np.ndarray,
    params: SplitParams,
    scale: FixedPointScale,
    offsets: np.ndarray,
    thresholds: np.ndarray,
    shrunk: "ShrunkNodes",
    nodes: np.ndarray,
    origins: np.ndarray,
    categories: np.ndarray,
    ends: np.ndarray,
) -> None:
    """Write the kept nodes breadth first. `origins` is the queue, and ends as `BinnedRouting.leaves`."""
    for row in range(len(table)):
        if not growing[table[row, 0]].is_kept:
            table[row, FEATURE] = -1
    n_nodes = n_categories = 0
    for root in range(len(ends) - 1):
        first_node, first_category = n_nodes, n_categories
        origins[n_nodes], n_nodes = root, n_nodes + 1
        position = first_node
        while position < n_nodes:
            source, split, node = growing[origins[position]], best[origins[position]], nodes[position]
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
                    node.threshold = thresholds[offsets[split.feature] + split.cut]
                else:
                    node.category_start = n_categories - first_category
                    for i in range(split.codes_start + (not split.missing_left), split.codes_start + split.n_codes):
                        categories[n_categories] = right_codes[i] - FIRST_LEVEL_CODE
                        n_categories += 1
                    node.category_stop = n_categories - first_category
            position += 1
        ends[root + 1, 0], ends[root + 1, 1] = n_nodes, n_categories


def routing_of(finished: Round, layout: BinLayout, thresholds: np.ndarray) -> BinnedRouting:
    """The way back, for trees that were grown on these very bins."""
    rows: list[list[int]] = []
    right_codes: list[int] = []
    leaves = []
    for tree in finished.trees:
        numbers = {0: tree.output}
        for index, node in enumerate(tree.nodes):
            leaves.append(numbers[index] if node["left"] == LEAF else -1)
            if node["left"] == LEAF:
                continue
            row = [0] * SPLIT_FIELDS
            row[partition.NODE], row[FEATURE] = numbers[index], node["feature"]
            row[partition.MISSING_LEFT], row[partition.CODES_START] = node["missing_left"], len(right_codes)
            if node["is_categorical"]:
                row[partition.CUT] = -1
                right_codes += [] if node["missing_left"] else [MISSING_CODE]
                right_codes += list(tree.categories[node["category_start"] : node["category_stop"]] + FIRST_LEVEL_CODE)
            else:
                cuts = thresholds[layout.offsets[node["feature"]] + 1 : layout.offsets[node["feature"] + 1]]
                row[partition.CUT] = int(cuts.searchsorted(node["threshold"])) + 1
            row[partition.CODES_STOP] = len(right_codes)
            left = len(finished.trees) + 2 * len(rows)
            numbers[node["left"]], numbers[node["left"] + 1] = left, left + 1
            rows.append(row)
    splits = Splits(np.array(rows, np.int32).reshape(-1, SPLIT_FIELDS), np.array(right_codes, np.uint16))
    return BinnedRouting(splits, np.array(leaves, np.int32))


_ROWS_PER_SHRINKAGE = 3


class ShrunkNodes(NamedTuple):
    """An entry for each growing node. Both arrays are empty if nothing is ever shrunk."""

    values: np.ndarray  # Set for the roots, and where the parent's split is kept.
    gains: np.ndarray  # Set where the node's own split is kept.


def shrink(frontier: Frontier, criteria: SplitCriteria) -> ShrunkNodes:
    n_nodes = frontier.n_nodes if criteria.params.dispersion else 0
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
    params, scale, values = criteria.params, criteria.scale, shrunk.values
    for index in range(len(values)):  # Parents come before their children.
        node, split = nodes[index], best[index]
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
