"""The step size that suits a round's trees best: FastTree's bracketing, then golden sections."""

import math
from collections.abc import Callable

from daskboost.losses.base import OnePassMetric
from daskboost.losses.objectives import Objective
from daskboost.options import ResolvedOptions
from daskboost.runners.base import Runner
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
    """The factor on `trial`'s values, starting from the one that the `previous` round took."""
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
    """A size of at least `least` near a minimum. `measure` gives the losses of several sizes at once."""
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
