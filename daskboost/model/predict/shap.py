"""Exact TreeSHAP values, by Gauss-Legendre quadrature, for a block of rows at a time.

On the path to a leaf, let z be the share of cover that passes a feature's splits, and o be 1 if the row passes them
all, else 0. With f(t) = z (1 - t) + o t for each feature, the leaf adds to the Shapley value of one of them

    value * integral from 0 to 1 of  a(t) * product of every f(t),      a = (o - z) / f.

The integrand is a polynomial of degree below the number of features on the path, so half as many points integrate it
exactly. For each point, one pass down the tree builds the products, and one pass up sums them over leaves and credits
each edge with the change that it makes to its feature's `a`. Every factor lies in [0, 1], so depth costs no accuracy.

The interaction of two features is half the same integral with both their `a` in it. So each edge's credit, times the
change that each edge above it makes, goes to that pair.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from daskboost.data.ragged import starts_of
from daskboost.model.forest import Forest
from daskboost.model.predict.packed_nodes import PackedNodes, goes_right
from daskboost.runtime.jit import helper, kernel

_BLOCK = 64
_SCRATCH_CELLS = 2**21  # Blocks shrink for huge trees.

# What is known, whatever the row, about the edge that leads to a node.
_EDGE = np.dtype(
    [
        ("share", np.float64),  # of the parent's cover
        ("passing", np.float64),  # z of the edge's feature, this edge included; 1 at the root
        ("earlier", np.uint64),  # in the tree: the nearest ancestor reached by the same feature, or else the root
        ("parent", np.uint64),  # in the tree
    ],
    align=True,
)


class _Trees(NamedTuple):
    """The forest, with each tree's quadrature rule."""

    nodes: np.ndarray  # PACKED_NODE (n_nodes,)
    edges: np.ndarray  # _EDGE (n_nodes,)
    values: np.ndarray  # float64 (n_nodes,)
    splits: np.ndarray  # (n_splits,): the number of each within its tree
    node_starts: np.ndarray  # (n_trees + 1,)
    outputs: np.ndarray  # (n_trees,)
    point_starts: np.ndarray  # (n_trees,): where each tree's rule starts in `points`
    n_points: np.ndarray  # (n_trees,)
    points: np.ndarray  # float64 (any, 2): a point of [0, 1] and its weight


class _Pairs(NamedTuple):
    """The interactions of a block of rows, and room to work them out."""

    sums: np.ndarray  # float64 (n_outputs, n_columns, n_columns, n_rows): by the lower edge's column, then the upper's
    changes: np.ndarray  # float64 (nodes in the largest tree, n_rows): what the edge to each node does to its `a`
    credit: np.ndarray  # float64 (n_rows,)


class Explainer:
    """Computes the Shapley values of one forest. `expected` (n_outputs,) is the mean of its trees' sum, by cover."""

    def __init__(self, forest: Forest, packed: PackedNodes, n_outputs: int) -> None:
        edges, n_path_features = _describe_edges(forest)
        n_points = (np.maximum.reduceat(n_path_features, forest.node_starts[:-1]) + 1) // 2
        point_starts, points = _quadrature_rules(n_points)
        splits = forest.splits - forest.node_starts[forest.tree_of_node[forest.splits]]
        values = np.ascontiguousarray(forest.nodes["value"])
        self._trees = _Trees(
            packed.nodes, edges, values, splits, forest.node_starts, forest.outputs, point_starts, n_points, points
        )
        self._tables, self._n_outputs = packed.tables, n_outputs
        self._max_nodes = int(np.diff(forest.node_starts).max(initial=1))
        self._block = min(_BLOCK, max(_SCRATCH_CELLS // self._max_nodes, 8))
        self.expected = _expected_margins(forest, edges["share"], n_outputs)

    def write_contributions(self, X: np.ndarray, columns: np.ndarray, out: np.ndarray) -> None:
        """Write the values of the columns of X to ``out[:, :, columns]``, for `out` (n_rows, n_outputs, any)."""
        for rows, contributions, _ in self._blocks(X, self._block, with_pairs=False):
            out[rows, :, columns] = contributions.transpose(2, 0, 1)

    def write_interactions(self, X: np.ndarray, columns: np.ndarray, out: np.ndarray) -> None:
        """Do the same on both last axes of `out` (n_rows, n_outputs, any, any). Each row adds up to a contribution."""
        block = max(min(self._block, _SCRATCH_CELLS // (self._n_outputs * max(len(columns), 1) ** 2)), 1)
        diagonal = np.arange(len(columns))
        for rows, contributions, pairs in self._blocks(X, block, with_pairs=True):
            pairs = 0.5 * (pairs + pairs.swapaxes(1, 2))
            pairs[:, diagonal, diagonal] = contributions - pairs.sum(axis=2)
            out[rows, :, columns[:, None], columns] = pairs.transpose(3, 0, 1, 2)

    def _blocks(self, X: np.ndarray, block: int, with_pairs: bool) -> Iterator[tuple[slice, np.ndarray, Any]]:
        """Yield some rows, and what `_add_contributions` gives for them."""
        cells = self._max_nodes * min(len(X), block)
        all_passes, all_products, all_changes = np.empty(cells, np.bool_), np.empty(cells), np.empty(cells * with_pairs)
        for first in range(0, len(X), block):
            by_column = np.array(X[first : first + block].T, np.float64, order="C")
            shape = self._max_nodes, by_column.shape[1]
            passes, products = np.ndarray(shape, np.bool_, all_passes), np.ndarray(shape, np.float64, all_products)
            contributions, pairs = np.zeros((self._n_outputs, *by_column.shape)), None
            if with_pairs:
                changes, credit = np.ndarray(shape, np.float64, all_changes), np.empty(shape[1])
                pairs = _Pairs(np.zeros((self._n_outputs, len(by_column), *by_column.shape)), changes, credit)
            _add_contributions(by_column, self._trees, self._tables, passes, products, contributions, pairs)
            yield slice(first, first + block), contributions, pairs and pairs.sums


def _describe_edges(forest: Forest) -> tuple[np.ndarray, np.ndarray]:
    """Return the _EDGE of each node, and the number of distinct features on the path to it."""
    edges = np.zeros(len(forest.nodes), _EDGE)
    edges["share"] = edges["passing"] = 1.0
    covers = np.nan_to_num(forest.nodes["cover"], posinf=0.0).clip(0.0)
    totals = covers[forest.children] + covers[forest.children + 1]
    for children in (forest.children, forest.children + 1):
        edges["share"][children] = np.divide(covers[children], totals, out=np.full(len(totals), 0.5), where=totals > 0)
    n_path_features = np.zeros(len(edges), np.int64)
    features = np.ascontiguousarray(forest.nodes["feature"])
    _link_edges(forest.parents, features, forest.node_starts[forest.tree_of_node], edges, n_path_features)
    return edges, n_path_features


@kernel
def _link_edges(parents: Any, features: Any, roots: Any, edges: Any, n_path_features: Any) -> None:
    """Fill in the edges' `earlier` and `passing`, and `n_path_features`. Parents come before their children."""
    for node in range(len(parents)):
        parent = earlier = parents[node]
        if parent < 0:
            continue
        while earlier != roots[node] and features[parents[earlier]] != features[parent]:
            earlier = parents[earlier]
        edges[node].earlier, edges[node].parent = earlier - roots[node], parent - roots[node]
        edges[node].passing = edges[earlier].passing * edges[node].share
        n_path_features[node] = n_path_features[parent] + (earlier == roots[node])


def _expected_margins(forest: Forest, shares: np.ndarray, n_outputs: int) -> np.ndarray:
    means = forest.nodes["value"].copy()
    for splits, lefts in reversed(forest.splits_by_depth):
        means[splits] = shares[lefts] * means[lefts] + shares[lefts + 1] * means[lefts + 1]
    return np.bincount(forest.outputs, means[forest.node_starts[:-1]], n_outputs)


def _quadrature_rules(n_points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return where each tree's rule starts, and all the rules' points on [0, 1] with their weights."""
    sizes, rule_of_tree = np.unique(n_points, return_inverse=True)
    rules = [np.column_stack(np.polynomial.legendre.leggauss(size)) for size in sizes if size]
    return starts_of(sizes)[rule_of_tree], (np.concatenate([np.empty((0, 2)), *rules]) + np.array([1.0, 0.0])) / 2


@kernel
def _add_contributions(
    X: Any, trees: _Trees, tables: Any, passes: Any, products: Any, out: Any, pairs: _Pairs | None
) -> None:
    """Add the Shapley values of X (n_columns, n_rows) to `out` (n_outputs, n_columns, n_rows), and any `pairs`.

    `passes` and `products` are scratch, of shape (nodes in the largest tree, n_rows).
    """
    for i in range(X.shape[1]):
        passes[0, i] = True
    for tree in range(len(trees.outputs)):
        root, stop = trees.node_starts[tree], trees.node_starts[tree + 1]
        nodes, edges, values = trees.nodes[root:stop], trees.edges[root:stop], trees.values[root:stop]
        # Looping over listed splits, not a range of nodes, keeps LLVM from judging that the inner loops overlap.
        splits = trees.splits[(root - tree) // 2 : (stop - tree) // 2]
        _route(X, splits, nodes, tables, edges, root, passes)
        for point in range(trees.point_starts[tree], trees.point_starts[tree] + trees.n_points[tree]):
            t, weight = trees.points[point, 0], trees.points[point, 1]
            _multiply_down(splits, nodes, edges, values, root, t, passes, products)
            _credit_up(splits, nodes, edges, root, t, weight, passes, products, out[trees.outputs[tree]])
            if pairs is not None:
                _credit_pairs(splits, nodes, edges, root, t, weight, passes, products, pairs, trees.outputs[tree])


@helper
def _route(X: Any, splits: Any, nodes: Any, tables: Any, edges: Any, root: int, passes: Any) -> None:
    """Set ``passes[node]`` to the o of the feature that leads to the node."""
    for node in splits:
        split = nodes[node]
        left = split.left - root
        column, before = X[split.feature], passes[edges[left].earlier]
        to_left, to_right = passes[left], passes[left + 1]
        for i in range(len(column)):
            right = goes_right(split, column[i], tables)
            to_left[i], to_right[i] = before[i] & (not right), before[i] & right


@helper
def _multiply_down(
    splits: Any, nodes: Any, edges: Any, values: Any, root: int, t: float, passes: Any, products: Any
) -> None:
    """Set ``products[node]`` to the product of f(t) down to the node, times the value at a leaf."""
    for i in range(products.shape[1]):
        products[0, i] = 1.0
    for node in splits:
        left = nodes[node].left - root
        earlier = edges[left].earlier
        above, before = products[node], passes[earlier]
        inverse = 1 / (edges[earlier].passing * (1 - t) + t)
        for child in (left, left + 1):
            scale = 1.0 if nodes[child].is_split else values[child]
            fails_here = scale * edges[child].passing * (1 - t) * inverse
            still_passes, failed_before = fails_here + scale * t * inverse, scale * edges[child].share
            now, below = passes[child], products[child]
            for i in range(len(below)):
                otherwise = fails_here if before[i] else failed_before
                below[i] = above[i] * (still_passes if now[i] else otherwise)


@helper
def _credit_up(
    splits: Any, nodes: Any, edges: Any, root: int, t: float, weight: float, passes: Any, sums: Any, out: Any
) -> None:
    """Turn the products into their sums over the leaves below each node, crediting features on the way."""
    for node in splits[::-1]:
        left = nodes[node].left - root
        earlier = edges[left].earlier
        a_before = _a_if_passing(edges[earlier].passing, t)
        fails = weight * (-1 / (1 - t) - a_before)
        left_passes = weight * (_a_if_passing(edges[left].passing, t) - a_before)
        right_passes = weight * (_a_if_passing(edges[left + 1].passing, t) - a_before)
        before, to_left, credit = passes[earlier], passes[left], out[nodes[node].feature]
        total, left_sum, right_sum = sums[node], sums[left], sums[left + 1]
        for i in range(len(total)):
            on_left, on_right = left_sum[i], right_sum[i]
            change = on_left * (left_passes if to_left[i] else fails) + on_right * (
                fails if to_left[i] else right_passes
            )
            credit[i] += change if before[i] else 0.0
            total[i] = on_left + on_right


@helper
def _credit_pairs(
    splits: Any,
    nodes: Any,
    edges: Any,
    root: int,
    t: float,
    weight: float,
    passes: Any,
    sums: Any,
    pairs: _Pairs,
    output: int,
) -> None:
    """Credit each split's feature together with that of each edge above it. `sums` are as `_credit_up` leaves them."""
    changes, credit = pairs.changes, pairs.credit
    for node in splits:
        left, feature = nodes[node].left - root, nodes[node].feature
        before = passes[edges[left].earlier]
        a_before = _a_if_passing(edges[edges[left].earlier].passing, t)
        for child in (left, left + 1):
            if_passing, if_failing = _a_if_passing(edges[child].passing, t) - a_before, -1 / (1 - t) - a_before
            now, change = passes[child], changes[child]
            for i in range(len(change)):
                change[i] = if_passing if now[i] else if_failing if before[i] else 0.0
        left_change, right_change, left_sum, right_sum = changes[left], changes[left + 1], sums[left], sums[left + 1]
        for i in range(len(credit)):
            credit[i] = weight * (left_change[i] * left_sum[i] + right_change[i] * right_sum[i])
        above = np.uint64(node)
        while above:
            change, above = changes[above], edges[above].parent
            if nodes[above].feature != feature:
                total = pairs.sums[output, feature, nodes[above].feature]
                for i in range(len(total)):
                    total[i] += credit[i] * change[i]


@helper
def _a_if_passing(z: float, t: float) -> float:
    return (1 - z) / (z * (1 - t) + t)
