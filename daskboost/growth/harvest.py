"""Between trees over codes, as they are grown, and trees over raw values, as a model holds them."""

import numpy as np

from daskboost.data.block import FIRST_LEVEL_CODE, MISSING_CODE, BinLayout
from daskboost.growth.builder import Grown
from daskboost.growth.frontier import Frontier, value_of
from daskboost.growth.gain import Rules
from daskboost.growth.nodes import units_of
from daskboost.growth.scoring import Criteria
from daskboost.growth.shrinkage import Shrunk, shrink
from daskboost.jit import kernel
from daskboost.model.tree import LEAF, NODE, Round, Tree
from daskboost.shards import partition
from daskboost.shards.cells import Scale
from daskboost.shards.journal import BinnedRouting
from daskboost.shards.partition import FEATURE, SPLIT_FIELDS, Splits


def harvest(frontier: Frontier, criteria: Criteria, layout: BinLayout, thresholds: np.ndarray) -> Grown:
    """The finished trees. `thresholds` gives, for each bin, the greatest raw value in it."""
    table, right_codes = frontier.splits
    splits = Splits(table.copy(), right_codes.copy())
    nodes, origins = np.zeros(frontier.n_nodes, NODE), np.empty(frontier.n_nodes, np.int32)
    categories, ends = np.empty(len(right_codes), np.int32), np.zeros((frontier.n_trees + 1, 2), np.int64)
    given = frontier.nodes, frontier.best, *splits, criteria.rules, criteria.scale, layout.offsets, thresholds
    _renumber(*given, shrink(frontier, criteria), nodes, origins, categories, ends)
    edges = ends.tolist()
    n_kept = edges[-1][0]
    nodes = nodes[:n_kept] if n_kept == len(nodes) else nodes[:n_kept].copy()
    trees = tuple(
        Tree(nodes[edges[k][0] : edges[k + 1][0]], categories[edges[k][1] : edges[k + 1][1]], k)
        for k in range(frontier.n_trees)
    )
    return Grown(nodes, trees, BinnedRouting(splits, origins[:n_kept]))


@kernel
def _renumber(
    growing: np.ndarray,
    best: np.ndarray,
    table: np.ndarray,
    right_codes: np.ndarray,
    rules: Rules,
    scale: Scale,
    offsets: np.ndarray,
    thresholds: np.ndarray,
    shrunk: Shrunk,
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
            node.value, gain = value_of(units_of(source), source, rules, scale), split.gain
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
