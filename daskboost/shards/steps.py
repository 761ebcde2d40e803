"""The steps that look at margins and gradients as a whole."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from daskboost.histograms.dense import sum_squared_gradients
from daskboost.histograms.fixed_point import FixedPointScale
from daskboost.jit import kernel
from daskboost.losses.metric import OnePassMetric
from daskboost.losses.rows import Rows
from daskboost.losses.sums import add_totals, exact_sum
from daskboost.randomness import NOISE_SAMPLE, stream
from daskboost.shards.dispersion import Moments
from daskboost.shards.journal import FinishedRound, RoundStart
from daskboost.shards.partition import Splits
from daskboost.shards.shard import Shard
from daskboost.shards.step import Step
from daskboost.shards.store import StepContext

_LEAST_SHARED_MARGINS = 12_000  # Fewer are dealt with before another thread has woken.


class ShardStep(Step):
    """A step with a small result for each shard."""

    on_shard: Callable[[Shard, list], Any]
    combine: Callable[[Any, Any], Any]

    def run(self, context: StepContext) -> Any:
        if context.resident and context.n_rows * context.config.n_outputs < _LEAST_SHARED_MARGINS:
            return self.merge([self.on_shard(shard, context.journal) for shard in context.resident])
        return self.merge(context.map(lambda shard, _: self.on_shard(shard, context.journal)))

    def merge(self, results: list[Any]) -> Any:
        return functools.reduce(self.combine, results)


@dataclass
class ReduceRows(ShardStep):
    """What objectives and metrics ask through `Reduce`: of the finished rounds, or as `start` will see the rows."""

    per_block: Callable[[Rows], Any]
    combine: Callable[[Any, Any], Any]
    data_set: int
    start: RoundStart | None = None

    def on_shard(self, shard: Shard, journal: list) -> Any:
        shard.catch_up(journal, self.start)
        return self.per_block(shard.rows(self.start))


class GradientStats(NamedTuple):
    """What a round's fixed-point format is chosen from. A NaN anywhere makes one of the first two NaN."""

    largest_gradient: float  # in magnitude
    largest_hessian: float  # in magnitude
    least_hessian: float  # among rows with weight; some negative number if any is negative
    moments: Moments = Moments()
    unexplained: float = 1.0  # The booster adds this: the gradients' variance, as a share of that before any tree.


@dataclass
class TakeGradients(ShardStep):
    """Finish the last round, and differentiate the loss for this one."""

    start: RoundStart
    stride: int = 0  # The moments are those of one row in this many, other rows each round; or of none.

    def on_shard(self, shard: Shard, journal: list) -> GradientStats:
        shard.catch_up(journal, self.start)
        shard.take_gradients(self.start)
        bits = np.empty(3, np.int32)
        _find_extremes(shard.arrays["gradients"].view(np.int32), shard.weights, bits)
        gradient, hessian, least_hessian = bits.view(np.float32).tolist()
        if not self.stride:
            return GradientStats(gradient, hessian, least_hessian)
        key = stream(shard.config.seed, NOISE_SAMPLE, self.start.number)
        moments = Moments.of(shard.arrays["gradients"], shard.first_row, self.stride, key)
        return GradientStats(gradient, hessian, least_hessian, moments)

    def combine(self, a: GradientStats, b: GradientStats) -> GradientStats:
        largest = [x if x > y or x != x else y for x, y in zip(a[:2], b[:2], strict=True)]
        return GradientStats(largest[0], largest[1], min(a.least_hessian, b.least_hessian), a.moments.plus(b.moments))


@kernel
def _find_extremes(bits: np.ndarray, weights: np.ndarray, out: np.ndarray) -> None:
    """Floats are compared by their bits, since only integer reductions vectorise without fastmath."""
    magnitude, infinity = np.int32(0x7FFFFFFF), np.int32(0x7F800000)
    gradient = hessian = np.int32(0)
    least = infinity
    for output in range(len(bits)):
        pairs = bits[output].reshape(-1)
        for row in range(bits.shape[1]):
            gradient = max(gradient, np.int32(pairs[np.uint64(2 * row)] & magnitude))
            this = pairs[np.uint64(2 * row + 1)]
            hessian = max(hessian, np.int32(this & magnitude))
            least = min(least, infinity if len(weights) and weights[row] == 0 else this)
    out[0], out[1], out[2] = gradient, hessian, least


@dataclass
class GradientProducts(ShardStep):
    """The exact totals g · (g - previous g) and previous g · previous g, for conjugate descent."""

    start: RoundStart
    combine = staticmethod(add_totals)

    def on_shard(self, shard: Shard, journal: list) -> tuple[int, int]:
        shard.catch_up(journal, self.start)
        pairs = np.empty_like(shard.arrays["gradients"])
        shard.config.objective.gradients(shard.rows(self.start), self.start.loss_constant, pairs)
        gradients, previous = pairs[:, :, 0], shard.arrays["previous_gradients"]
        return exact_sum(gradients * (gradients - previous)), exact_sum(previous * previous)


@dataclass
class TrialLosses(ShardStep):
    """The totals of `loss` if the round's trees were added with each of several step sizes."""

    trial: FinishedRound
    step_sizes: list[float]
    loss: OnePassMetric

    def on_shard(self, shard: Shard, journal: list) -> list[Any]:
        start, routing, values = self.trial
        shard.catch_up(journal, start)
        rows = shard.rows(start)
        direction = np.zeros_like(rows.margins)
        routing.add_to(shard, start.number, values, direction)
        return [self.loss.per_block(rows._replace(margins=rows.margins + size * direction)) for size in self.step_sizes]

    def combine(self, a: list[Any], b: list[Any]) -> list[Any]:
        return list(map(self.loss.combine, a, b))


@dataclass
class SquaredGradients(ShardStep):
    """Each node's sum of squared gradients, in units of 1 / `factor`."""

    start: RoundStart
    splits: Splits
    nodes: np.ndarray
    scale: FixedPointScale
    factor: float
    combine = staticmethod(np.add)

    def on_shard(self, shard: Shard, journal: list) -> np.ndarray:
        ranges = shard.grow(journal, self.start, self.splits, self.scale).ranges
        sums = np.zeros(len(self.nodes), np.int64)
        rows = shard.pairs, shard.weights, shard.arrays["order"], ranges, self.nodes
        sum_squared_gradients(*rows, self.scale, self.factor, sums)
        return sums
