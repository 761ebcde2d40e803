"""Fitted trees as plain arrays."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

LEAF = -1

NODE = np.dtype(
    [
        ("feature", np.int32),  # LEAF at a leaf
        ("left", np.int32),  # the right child is left + 1; LEAF at a leaf
        ("threshold", np.float64),  # x <= threshold goes left; +inf parts present values from missing ones
        ("value", np.float64),  # what the node adds to the margin as a leaf, the learning rate included
        ("gain", np.float64),  # 0 at a leaf
        ("cover", np.float64),  # the sum of hessians
        ("count", np.int64),  # training rows; 0 if unknown
        ("category_start", np.int32),  # the levels categories[start:stop] go right; all others, unseen too, go left
        ("category_stop", np.int32),
        ("is_categorical", np.bool_),  # the list of levels may be empty, when only missing values go right
        ("missing_left", np.bool_),
    ],
    align=True,
)


@dataclass(frozen=True, eq=False)
class Tree:
    """One tree. Nodes are numbered breadth first from the root, 0."""

    nodes: np.ndarray  # NODE (n_nodes,)
    categories: np.ndarray  # int32: positions in the schema's list of a column's levels, ascending within a node
    output: int  # the margin that this tree adds to


@dataclass(frozen=True, eq=False)
class Round:
    """What one boosting round did to the margins x, given those of the two rounds before:

        x[k] = x[k-1] + momentum * (x[k-1] - x[k-2]) + trees

    With d > 0 earlier rounds dropped, those are scaled by d / (d + 1) for good, and `trees` by 1 / (d + 1).
    """

    trees: tuple[Tree, ...]  # at most one per output; may be empty
    momentum: float = 0.0
    dropped: tuple[int, ...] = ()


def has_split(trees: Iterable[Tree]) -> bool:
    return any(len(tree.nodes) > 1 for tree in trees)
