"""Leaf values that trust each split only as far as it stands out from noise.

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

from daskboost.growth.frontier import Frontier, value_of
from daskboost.growth.gain import child_bounds
from daskboost.growth.nodes import units_of
from daskboost.growth.scoring import Criteria
from daskboost.jit import kernel

_ROWS_PER_SHRINKAGE = 3


class Shrunk(NamedTuple):
    """An entry for each growing node. Both arrays are empty if nothing is ever shrunk."""

    values: np.ndarray  # Set for the roots, and where the parent's split is kept.
    gains: np.ndarray  # Set where the node's own split is kept.


def shrink(frontier: Frontier, criteria: Criteria) -> Shrunk:
    n_nodes = frontier.n_nodes if criteria.rules.dispersion else 0
    shrunk = Shrunk(np.empty(n_nodes), np.empty(n_nodes))
    if n_nodes:
        _shrink(frontier.nodes, frontier.best, criteria, np.ones(n_nodes), np.empty((n_nodes, 2)), shrunk)
    return shrunk


@kernel
def _shrink(
    nodes: np.ndarray,
    best: np.ndarray,
    criteria: Criteria,
    reliabilities: np.ndarray,
    bounds: np.ndarray,
    shrunk: Shrunk,
) -> None:
    """Shrunk values need monotone bounds of their own, since they drift from those that the search kept to."""
    rules, scale, values = criteria.rules, criteria.scale, shrunk.values
    for index in range(len(values)):  # Parents come before their children.
        node, split = nodes[index], best[index]
        step = value_of(units_of(node), node, rules, scale)
        if node.parent < 0:
            values[index], bounds[index, 0], bounds[index, 1] = step, -rules.max_delta_step, rules.max_delta_step
        if not node.is_kept:
            continue
        own_reliability = split.reliability if split.cut < 0 else 1.0
        reliability = min(reliabilities[index], own_reliability)
        trust = reliability * split.gain / (split.gain + rules.split_shrinkage * rules.dispersion)
        trust *= node.count / (node.count + _ROWS_PER_SHRINKAGE * rules.split_shrinkage)
        share = trust / own_reliability  # The search has already put a split's own reliability into its gain.
        shrunk.gains[index] = split.gain * share * share
        lower, upper, left = bounds[index, 0], bounds[index, 1], node.left
        for child in range(left, left + 2):
            reliabilities[child] = reliability
            own_step = value_of(units_of(nodes[child]), nodes[child], rules, scale)
            values[child] = min(max(values[index] + trust * (own_step - step), lower), upper)
        narrowed = child_bounds(values[left], values[left + 1], (lower, upper), criteria.monotone[split.feature])
        for side in range(2):
            bounds[left + side, 0], bounds[left + side, 1] = narrowed[side]
