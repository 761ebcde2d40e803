"""From Newton steps to the values that a round's trees keep."""

import numpy as np

from daskboost.growth.builder import RoundTrees
from daskboost.model.tree import LEAF
from daskboost.options import ResolvedOptions
from daskboost.runtime.jit import kernel


def finish_leaves(grown: RoundTrees, step_size: float, options: ResolvedOptions) -> np.ndarray:
    """Scale, clip and smooth the trees in place. Returns a copy of all nodes' values."""
    values = grown.nodes["value"]
    values *= step_size
    if options.max_tree_output:
        np.clip(values, -options.max_tree_output, options.max_tree_output, out=values)
    for tree in grown.trees if options.smoothing else ():
        _smooth(tree.nodes, float(options.smoothing))
    return values.copy()


@kernel
def _smooth(nodes: np.ndarray, smoothing: float) -> None:
    """Give each inner node the mean of its leaves by rows, then blend each node with its parent from the root down."""
    for index in range(len(nodes) - 1, -1, -1):
        if nodes[index].left != LEAF:
            left, right = nodes[nodes[index].left], nodes[nodes[index].left + 1]
            nodes[index].value = (left.value * left.count + right.value * right.count) / (left.count + right.count)
    for index in range(len(nodes)):
        if nodes[index].left != LEAF:
            for child in range(nodes[index].left, nodes[index].left + 2):
                nodes[child].value = (1 - smoothing) * nodes[child].value + smoothing * nodes[index].value
