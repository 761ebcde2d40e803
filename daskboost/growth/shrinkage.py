"""Leaf values that trust each split only as far as it stands out from noise.

A node's value is its parent's, plus a share of the difference between their Newton steps. The share is

    gain / (gain + s * dispersion) * rows / (rows + 3 s)

where s is the round's `split_shrinkage`. Noise alone gains a few times the dispersion.

The share is also multiplied by the least reliability among the categorical splits from the root down to this one. Such
a split has chosen rows by their noise, which the splits below would take for signal wherever its size varies.
"""

import numpy as np

from daskboost.growth.frontier import Frontier, value_of
from daskboost.growth.gain import child_bounds
from daskboost.growth.nodes import units_of
from daskboost.growth.scoring import Criteria
from daskboost.jit import kernel

_ROWS_PER_SHRINKAGE = 3


def shrunk_values(frontier: Frontier, criteria: Criteria) -> np.ndarray:
    """The value of each node whose parent's split is kept, and of the roots. Empty if nothing is ever shrunk."""
    if not criteria.rules.dispersion:
        return np.empty(0)
    values, reliabilities, bounds = (
        np.empty(frontier.n_nodes),
        np.ones(frontier.n_nodes),
        np.empty((frontier.n_nodes, 2)),
    )
    _shrink(frontier.nodes, frontier.best, criteria, reliabilities, bounds, values)
    return values


@kernel
def _shrink(
    nodes: np.ndarray,
    best: np.ndarray,
    criteria: Criteria,
    reliabilities: np.ndarray,
    bounds: np.ndarray,
    values: np.ndarray,
) -> None:
    """Shrunk values need monotone bounds of their own, since they drift from those that the search kept to."""
    rules, scale = criteria.rules, criteria.scale
    for index in range(len(values)):  # Parents come before their children.
        node, split = nodes[index], best[index]
        step = value_of(units_of(node), node, rules, scale)
        if node.parent < 0:
            values[index], bounds[index, 0], bounds[index, 1] = step, -rules.max_delta_step, rules.max_delta_step
        if not node.is_kept:
            continue
        reliability = min(reliabilities[index], split.reliability if split.cut < 0 else 1.0)
        trust = reliability * split.gain / (split.gain + rules.split_shrinkage * rules.dispersion)
        trust *= node.count / (node.count + _ROWS_PER_SHRINKAGE * rules.split_shrinkage)
        lower, upper, left = bounds[index, 0], bounds[index, 1], node.left
        for child in range(left, left + 2):
            reliabilities[child] = reliability
            own_step = value_of(units_of(nodes[child]), nodes[child], rules, scale)
            values[child] = min(max(values[index] + trust * (own_step - step), lower), upper)
        narrowed = child_bounds(values[left], values[left + 1], (lower, upper), criteria.monotone[split.feature])
        for side in range(2):
            bounds[left + side, 0], bounds[left + side, 1] = narrowed[side]
