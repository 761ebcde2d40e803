"""Turning another library's tree, whose nodes point to their children in any order, into one of ours."""

from collections.abc import Mapping, Sequence

import numpy as np

from daskboost.data.ragged import starts_of
from daskboost.model.forest import require
from daskboost.model.tree import LEAF, NODE, Tree


def assemble_tree(
    lefts: Sequence[int],
    rights: Sequence[int],
    fields: Mapping[str, np.ndarray],
    levels: Mapping[int, np.ndarray],
    output: int,
) -> Tree:
    """Number the nodes breadth first from node 0, which leaves out any that pruning deleted.

    A leaf has -1 in `lefts`. `fields` has some of NODE's for each node, and `levels` those that each categorical split
    sends right.
    """
    order = _breadth_first(lefts, rights)
    nodes, is_split = np.zeros(len(order), NODE), np.take(lefts, order) != -1
    for name, values in fields.items():
        nodes[name] = values[order] * is_split if name in ("missing_left", "is_categorical") else values[order]
    require(nodes["feature"][is_split] >= 0, "a split's feature index is out of range")
    nodes["feature"][~is_split], nodes["gain"][~is_split] = LEAF, 0.0
    nodes["threshold"][~is_split | nodes["is_categorical"]] = 0.0
    nodes["left"] = np.where(is_split, 2 * np.cumsum(is_split) - 1, LEAF)
    require(np.isfinite(nodes["value"]) & ~np.isnan(nodes["threshold"]), "a leaf or a threshold is not a number")
    listed = [levels[order[position]] for position in np.flatnonzero(nodes["is_categorical"])]
    starts = starts_of([len(own) for own in listed])
    nodes["category_start"][nodes["is_categorical"]] = starts[:-1]
    nodes["category_stop"][nodes["is_categorical"]] = starts[1:]
    return Tree(nodes, np.concatenate([np.empty(0, np.int64), *listed]).astype(np.int32), output)


def _breadth_first(lefts: Sequence[int], rights: Sequence[int]) -> list[int]:
    order, seen = [0], {0}
    for node in order:
        if lefts[node] != -1:
            for child in (lefts[node], rights[node]):
                if child in seen or not 0 < child < len(lefts):
                    raise ValueError("a split's child index is out of range or repeated")
                seen.add(child)
                order.append(child)
    return order
