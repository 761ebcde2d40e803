"""The steps that reduce each shard to a few numbers."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from daskboost.histograms.fixed_point import FixedPoint, row_sums, to_fixed
from daskboost.histograms.shard_view import node_rows, view_at
from daskboost.losses.base import OnePassMetric, Rows
from daskboost.losses.sums import add_totals, exact_sum
from daskboost.runtime.jit import kernel
from daskboost.runtime.randomness import NOISE_SAMPLE, stream
from daskboost.shards.dispersion import Moments
from daskboost.shards.journal import FinishedRound, Journal, RoundStart
from daskboost.shards.margin_updates import ConjugateUpdate
from daskboost.shards.partition import CodeFormat, PartitionScratch, Splits, prepare_rows
from daskboost.shards.sampling import inverse_chances, n_stand_ins
from daskboost.shards.shard import Shard
from daskboost.shards.step import Step, StepContext

_LEAST_SHARED_MARGINS = 12_000  # Fewer are dealt with before another thread has woken.


class ShardStep(Step):
    """A step with a small result for each shard."""

    on_shard: Callable[[Shard, Journal], Any]
    combine: Callable[[Any, Any], Any]

    def run(self, context: StepContext) -> Any:
        if context.in_memory and context.n_rows * context.config.n_outputs < _LEAST_SHARED_MARGINS:
            return self.merge([self.on_shard(shard, context.journal) for shard in context.in_memory])
        return self.merge(context.map(lambda shard, _: self.on_shard(shard, context.journal)))

    def merge(self, results: list[Any]) -> Any:
        return functools.reduce(self.combine, results)


class RoundStep(ShardStep):
    """A step on the rows that the round of `start` learns from, which may be a sample."""

    start: RoundStart | None

    def run(self, context: StepContext) -> Any:
        return super().run(context.of_round(self.start))


class CatchUp(ShardStep):
    """Replay the journal now, rather than in the next step that needs it."""

    combine = staticmethod(lambda a, b: None)

    def on_shard(self, shard: Shard, journal: Journal) -> None:
        shard.catch_up(journal)


class LowestCodes(ShardStep):
    """Find the least code in each column of dense rows."""

    combine = staticmethod(np.minimum)

    def on_shard(self, shard: Shard, journal: Journal) -> np.ndarray:
        return shard.dense_by_column().min(axis=1)


@dataclass
class ReduceRows(RoundStep):
    """What objectives and metrics ask through `Reduce`: of the finished rounds, or as `start` will see the rows."""

    per_block: Callable[[Rows], Any]
    combine: Callable[[Any, Any], Any]
    data_set: int
    start: RoundStart | None = None

    def on_shard(self, shard: Shard, journal: Journal) -> Any:
        shard.catch_up(journal, self.start)
        return self.per_block(shard.rows(self.start))


class GradientStats(NamedTuple):
    """What a round's fixed-point format is chosen from. A NaN anywhere makes one of the first two NaN."""

    largest_gradient: float  # in magnitude
    largest_hessian: float  # in magnitude
    least_hessian: float  # among rows with weight; some negative number if any is negative
    n_rows: int  # that the round's sums can have
    moments: Moments = Moments()
    unexplained: float = 1.0  # The booster adds this: the gradients' variance, as a share of that before any tree.

    def plus(self, other: GradientStats) -> GradientStats:
        gradient, hessian = (x if x > y or x != x else y for x, y in zip(self[:2], other[:2], strict=True))
        least_hessian, moments = min(self.least_hessian, other.least_hessian), self.moments.plus(other.moments)
        return GradientStats(gradient, hessian, least_hessian, self.n_rows + other.n_rows, moments)


@dataclass
class TakeGradients(RoundStep):
    """Finish the last round, and differentiate the loss for this one."""

    carries_functions = False
    start: RoundStart
    stride: int = 0  # The moments are those of one row in this many, other rows each round; or of none.

    def on_shard(self, shard: Shard, journal: Journal) -> list[GradientStats]:
        """Return the statistics of each of the objective's parts."""
        gradients, parts = shard.take_gradients(journal, self.start), shard.config.objective.split(shard.rows())
        each = gradients.reshape(len(parts), -1, shard.n_rows, 2)
        return [self._stats(shard, own, rows.weights) for own, rows in zip(each, parts, strict=True)]

    def _stats(self, shard: Shard, gradients: np.ndarray, weights: np.ndarray | None) -> GradientStats:
        bits = np.empty(3, np.int32)
        _find_extremes(gradients.view(np.int32), shard.weights if weights is None else weights, bits)
        gradient, hessian, least_hessian = bits.view(np.float32).tolist()
        is_sample = shard.arrays.row_ids is not None
        stats = GradientStats(gradient, hessian, least_hessian, shard.n_rows - (is_sample and n_stand_ins(shard)))
        if not self.stride:
            return stats
        key = stream(shard.config.seed, NOISE_SAMPLE, self.start.number)
        if is_sample:
            moments = Moments.of_sample(gradients, shard.arrays.row_ids, inverse_chances(shard), self.stride, key)
            return stats._replace(moments=moments)
        return stats._replace(moments=Moments.of(gradients, shard.first_row, self.stride, key))

    def combine(self, a: list[GradientStats], b: list[GradientStats]) -> list[GradientStats]:
        return list(map(GradientStats.plus, a, b, strict=True))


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

    def on_shard(self, shard: Shard, journal: Journal) -> tuple[int, int]:
        shard.catch_up(journal, self.start)
        pairs = np.empty_like(shard.arrays.gradients)
        shard.config.objective.gradients(shard.rows(self.start), self.start.loss_constant, pairs)
        gradients, previous = pairs[:, :, 0], ConjugateUpdate.previous_gradients(shard)
        return exact_sum(gradients * (gradients - previous)), exact_sum(previous * previous)


@dataclass
class TrialLosses(ShardStep):
    """The totals of `loss` if the round's trees were added with each of several step sizes."""

    trial: FinishedRound
    step_sizes: list[float]
    loss: OnePassMetric

    def on_shard(self, shard: Shard, journal: Journal) -> list[Any]:
        start, routing, values = self.trial
        shard.catch_up(journal, start)
        rows = shard.rows(start)
        direction = np.zeros_like(rows.margins)
        routing.add_to(shard, start.number, values, direction)
        return [self.loss.per_block(rows._replace(margins=rows.margins + size * direction)) for size in self.step_sizes]

    def combine(self, a: list[Any], b: list[Any]) -> list[Any]:
        return list(map(self.loss.combine, a, b, strict=True))


@dataclass
class SquaredGradients(RoundStep):
    """Each node's sum of squared gradients, in units of 1 / `factor`."""

    start: RoundStart
    splits: Splits
    nodes: np.ndarray
    scale: FixedPoint
    factor: float
    combine = staticmethod(np.add)

    def on_shard(self, shard: Shard, journal: Journal) -> np.ndarray:
        shard.init_roots(journal, self.start)
        shard.partition.reserve(self.splits)
        sums, space = np.zeros(len(self.nodes), np.int64), PartitionScratch.of_thread(shard.n_rows)
        _sum_squares(
            shard.partition.address, self.splits, shard.code_format, self.nodes, self.scale, self.factor, space, sums
        )
        return sums


@kernel
def _sum_squares(
    address: int,
    splits: Splits,
    code_format: CodeFormat,
    nodes: np.ndarray,
    scale: FixedPoint,
    factor: float,
    space: PartitionScratch,
    out: np.ndarray,
) -> None:
    prepare_rows(address, splits, code_format, scale, space)
    for position in range(len(nodes)):
        rows, gradients, weights = node_rows(view_at(address), nodes[position])
        for row in rows:
            gradient = row_sums(gradients, weights, np.uint64(row), scale)[0] / scale.gradient_factor
            out[position] += to_fixed(gradient * gradient * factor)
