"""All of a model's trees end to end, so that one array operation serves thousands of them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from daskboost.data.ragged import starts_of
from daskboost.model.tree import LEAF, NODE, Round, Tree, round_multipliers


@dataclass(frozen=True, eq=False)
class Forest:
    """Trees in round order. The indices inside a node stay relative to its own tree."""

    nodes: np.ndarray  # NODE
    categories: np.ndarray  # int32
    node_starts: np.ndarray  # (n_trees + 1,)
    category_starts: np.ndarray  # (n_trees + 1,)
    outputs: np.ndarray  # (n_trees,)
    rounds: np.ndarray  # (n_trees,): the round of each tree

    @classmethod
    def of(cls, rounds: Sequence[Round]) -> Self:
        trees = [tree for this in rounds for tree in this.trees]
        # Joined as bytes, since NumPy copies records field by field.
        records = [np.ascontiguousarray(tree.nodes, NODE).view(np.uint8) for tree in trees]
        return cls(
            nodes=np.concatenate([np.empty(0, np.uint8), *records]).view(NODE),
            categories=np.concatenate([np.empty(0, np.int32), *(tree.categories for tree in trees)]).astype(np.int32),
            node_starts=starts_of([len(tree.nodes) for tree in trees]),
            category_starts=starts_of([len(tree.categories) for tree in trees]),
            outputs=np.array([tree.output for tree in trees], np.int64),
            rounds=np.repeat(np.arange(len(rounds)), np.array([len(this.trees) for this in rounds], np.int64)),
        )

    @classmethod
    def scaled(cls, rounds: Sequence[Round]) -> Self:
        """Return the forest of `rounds`, with their multipliers folded into the values."""
        forest = cls.of(rounds)
        forest.nodes["value"] *= round_multipliers(rounds)[forest.rounds][forest.tree_of_node]
        return forest

    @property
    def n_trees(self) -> int:
        return len(self.outputs)

    @property
    def n_leaves(self) -> np.ndarray:
        return (np.diff(self.node_starts) + 1) // 2

    @cached_property
    def tree_of_node(self) -> np.ndarray:
        return np.repeat(np.arange(self.n_trees), np.diff(self.node_starts))

    @cached_property
    def splits(self) -> np.ndarray:
        """The positions of the nodes that are not leaves."""
        return np.flatnonzero(self.nodes["feature"] != LEAF)

    @cached_property
    def children(self) -> np.ndarray:
        """The position of each split's left child."""
        return self.nodes["left"][self.splits] + self.node_starts[self.tree_of_node[self.splits]]

    @cached_property
    def parents(self) -> np.ndarray:
        """The position of each node's parent; -1 at a root."""
        parents = np.full(len(self.nodes), -1)
        parents[self.children] = parents[self.children + 1] = self.splits
        return parents

    @cached_property
    def splits_by_depth(self) -> list[tuple[np.ndarray, np.ndarray]]:
        """For each depth, the positions of its splits in all trees, and of their left children."""
        lefts = np.full(len(self.nodes), LEAF)
        lefts[self.splits] = self.children
        layers, positions = [], self.node_starts[:-1]
        while len(splits := positions[lefts[positions] != LEAF]):
            layers.append((splits, lefts[splits]))
            positions = (lefts[splits, None] + np.arange(2)).ravel()
        return layers

    @cached_property
    def depths(self) -> np.ndarray:
        depths = np.zeros(len(self.nodes), np.int64)
        for depth, (_, lefts) in enumerate(self.splits_by_depth, start=1):
            depths[lefts] = depths[lefts + 1] = depth
        return depths

    @cached_property
    def tree_depths(self) -> np.ndarray:
        return np.maximum.reduceat(self.depths, self.node_starts[:-1])

    def levels_sent_right(self, splits: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the levels of the categorical nodes at `splits` end to end, and which of those nodes lists each."""
        starts = self.nodes["category_start"][splits].astype(np.int64)
        sizes = self.nodes["category_stop"][splits] - starts
        owners = np.repeat(np.arange(len(splits)), sizes)
        shifts = starts + self.category_starts[self.tree_of_node[splits]] - starts_of(sizes)[:-1]
        return self.categories[np.arange(len(owners)) + shifts[owners]], owners

    def narrowed(self) -> tuple[Self, np.ndarray]:
        """Return this forest renumbered for only the columns that it uses, and those columns."""
        nodes = self.nodes.copy()
        columns, nodes["feature"][self.splits] = np.unique(nodes["feature"][self.splits], return_inverse=True)
        return replace(self, nodes=nodes), columns

    def trees(self) -> list[Tree]:
        """Return the trees, as views of the forest's arrays."""
        nodes, categories = self.node_starts.tolist(), self.category_starts.tolist()
        return [
            Tree(self.nodes[nodes[i] : nodes[i + 1]], self.categories[categories[i] : categories[i + 1]], output)
            for i, output in enumerate(self.outputs.tolist())
        ]

    def check(self, n_levels: np.ndarray, n_outputs: int) -> None:
        """Raise ValueError unless every index is in range and every tree is a tree. Kernels rely on this."""
        require((self.outputs >= 0) & (self.outputs < n_outputs), "a tree adds to an output that does not exist")
        require(np.diff(self.node_starts) > 0, "a tree has no nodes")
        features = self.nodes["feature"][self.splits]
        require((features >= 0) & (features < len(n_levels)), "a split's feature index is out of range")
        ends = self.node_starts[1:][self.tree_of_node[self.splits]]
        require((self.children > self.splits) & (self.children + 1 < ends), "a split's child index is out of range")
        reached = np.zeros(len(self.nodes), bool)
        reached[self.node_starts[:-1]] = reached[self.children] = reached[self.children + 1] = True
        require(
            reached.all() and self.n_trees + 2 * len(self.splits) == len(self.nodes),
            "the child indices do not give each node one parent",
        )
        is_categorical = self.nodes["is_categorical"][self.splits]
        require(is_categorical == (n_levels[features] >= 0), "a split is not of its column's kind")
        self._check_levels(self.splits[is_categorical], n_levels[features[is_categorical]])

    def _check_levels(self, splits: np.ndarray, n_levels: np.ndarray) -> None:
        starts, stops = self.nodes["category_start"][splits], self.nodes["category_stop"][splits]
        sizes = np.diff(self.category_starts)[self.tree_of_node[splits]]
        require((starts >= 0) & (starts <= stops) & (stops <= sizes), "a split's list of categories is out of range")
        require((stops - starts) <= n_levels, "a split lists more categories than its column has")
        levels, owners = self.levels_sent_right(splits)
        require((levels >= 0) & (levels < n_levels[owners]), "a split names a category that its column lacks")


def count_levels(levels: Sequence[Any]) -> np.ndarray:
    """Return the number of levels in each column of a schema, with -1 for a numeric column."""
    return np.array([-1 if column is None else len(column) for column in levels], np.int64)


def require(holds: Any, fault: str) -> None:
    """Raise ValueError with the message `fault` unless everything in `holds` is true."""
    if not np.all(holds):
        raise ValueError(fault)
