"""From Newton steps to the values that a round's trees keep: line search, scaling, clipping and smoothing.

The line search is FastTree's: bracketing, and then golden sections.
"""

import math
from collections.abc import Callable

import numpy as np

from daskboost.growth.builder import RoundTrees
from daskboost.losses.base import OnePassMetric
from daskboost.losses.objectives import Objective
from daskboost.model.tree import LEAF
from daskboost.options import ResolvedOptions
from daskboost.runners.base import Runner
from daskboost.runtime.jit import kernel
from daskboost.shards.journal import FinishedRound
from daskboost.shards.steps import TrialLosses

PHI = (1 + math.sqrt(5)) / 2
_MOST_MOVES = 64
# After an uphill round the step is next to nothing, where all losses look alike and no search would find its way out.
_LEAST_START = 1e-6
_LOOKAHEAD = 3  # While bracketing, this many sizes are measured in each pass over the rows.

Losses = Callable[[list[float]], list[float]]


def search_line(
    runner: Runner, objective: Objective, trial: FinishedRound, previous: float | None, options: ResolvedOptions
) -> float:
    """Return the factor on `trial`'s values, starting from the one that the `previous` round took."""
    loss = objective.line_search_loss
    assert isinstance(loss, OnePassMetric)
    sign = -1 if loss.higher_is_better else 1

    def measure(sizes: list[float]) -> list[float]:
        values = [sign * loss.finish(total) for total in runner.run(TrialLosses(trial, sizes, loss))]
        return [value if math.isfinite(value) else math.inf for value in values]

    least = options.min_step_size
    first = previous if previous and previous >= _LEAST_START else max(1.0, least)
    return minimize(measure, first, least, options.line_search_steps)


def minimize(measure: Losses, first: float, least: float, n_sections: int) -> float:
    """Return a size of at least `least` near a minimum. `measure` gives the losses of several sizes at once."""
    known: dict[float, float] = {}

    def loss(size: float, *likely_next: float) -> float:
        if size not in known:
            sizes = [new for new in (size, *likely_next) if new not in known]
            known.update(zip(sizes, measure(sizes), strict=True))
        return known[size]

    def size_at(power: int) -> float:
        return first * PHI**power

    loss(first, size_at(-1), size_at(1))
    way = -1 if loss(size_at(-1)) < loss(first) or loss(first) == math.inf else 1
    power = 0
    while abs(power) < _MOST_MOVES:
        following = loss(*(size_at(power + way * ahead) for ahead in range(1, _LOOKAHEAD + 1)))
        if following >= loss(size_at(power)) and loss(size_at(power)) < math.inf:
            break
        power += way
        if size_at(power + 1) <= least:
            return least
    low, middle, high = size_at(power - 1), size_at(power), size_at(power + 1)

    right = low + (high - low) / PHI if n_sections else middle
    for _ in range(n_sections):
        if loss(right) == loss(middle):
            break
        if loss(right) < loss(middle):
            low, middle = middle, right
            right = low + (high - low) / PHI
        else:
            high, right = right, middle
            if high <= least:
                return least
            middle = high - (high - low) / PHI
    return max(least, right if loss(right, middle) < loss(middle) else middle)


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
