"""The driver's half of each optimiser: what it decides before a round's trees are grown."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from daskboost.losses.base import OnePassMetric
from daskboost.losses.objectives import Objective
from daskboost.losses.sums import ratio
from daskboost.model.tree import Multipliers, Round
from daskboost.options import Options
from daskboost.runners.base import Runner
from daskboost.runtime.randomness import DROPOUT, RANDOM_START, stream, uniforms
from daskboost.shards.journal import Journal, RoundStart
from daskboost.shards.margin_updates import ConjugateUpdate, DropoutUpdate, ForestUpdate, MarginUpdate, MomentumUpdate
from daskboost.shards.shard import Shard
from daskboost.shards.steps import GradientProducts, ShardStep


class Optimizer:
    """Gradient descent. Optimisers go by the finished rounds alone, so a resumed fit decides as the first one did."""

    margin_update = MarginUpdate()

    def __init__(self, options: Options, objective: Objective) -> None:
        self.options, self.objective = options, objective
        if options.num_parallel_tree > 1:
            self.margin_update = ForestUpdate(options.num_parallel_tree)

    def start(self, rounds: list[Round], runner: Runner) -> RoundStart:
        """Return where the round after `rounds` takes its gradients."""
        is_noisy = self.options.random_start and not rounds
        return RoundStart(len(rounds), noise_key=stream(self.options.seed, RANDOM_START, 0) if is_noisy else None)

    def direct(self, start: RoundStart, runner: Runner) -> RoundStart:
        """Return what the trees are fitted to, given those gradients."""
        return start


@dataclass
class LastLosses(ShardStep):
    """The totals of `loss` before and after the last finished round, under accelerated descent."""

    loss: OnePassMetric

    def on_shard(self, shard: Shard, journal: Journal) -> list[Any]:
        shard.catch_up(journal)
        rows = shard.rows()
        before = rows._replace(margins=MomentumUpdate.previous_margins(shard))
        return [self.loss.per_block(before), self.loss.per_block(rows)]

    def combine(self, a: list[Any], b: list[Any]) -> list[Any]:
        return list(map(self.loss.combine, a, b, strict=True))


class Accelerated(Optimizer):
    """Nesterov's momentum (k - 1) / (k + 2), where k goes back to 1 after a round that worsened the training loss.

    One tree cannot correct all that momentum carries on, so without that restart the errors add up and diverge.
    """

    margin_update = MomentumUpdate()

    def start(self, rounds: list[Round], runner: Runner) -> RoundStart:
        start = super().start(rounds, runner)
        if len(rounds) < 2 or self._has_worsened(runner):
            return start
        k = round((1 + 2 * rounds[-1].momentum) / (1 - rounds[-1].momentum)) + 1  # The last round's, plus one.
        return start._replace(momentum=(k - 1) / (k + 2))

    def _has_worsened(self, runner: Runner) -> bool:
        loss = self.objective.line_search_loss
        assert isinstance(loss, OnePassMetric)
        before, after = map(loss.finish, runner.run(LastLosses(loss)))
        return not (after >= before if loss.higher_is_better else after <= before)


class Conjugate(Optimizer):
    margin_update = ConjugateUpdate()

    def direct(self, start: RoundStart, runner: Runner) -> RoundStart:
        change, previous = runner.run(GradientProducts(start)) if start.number else (0, 0)
        return start._replace(beta=max(0.0, ratio(change, previous)) if previous else 0.0)


class Dropout(Optimizer):
    margin_update = DropoutUpdate()

    def __init__(self, options: Options, objective: Objective) -> None:
        super().__init__(options, objective)
        self._multipliers = Multipliers()

    def start(self, rounds: list[Round], runner: Runner) -> RoundStart:
        draws = uniforms(stream(self.options.seed, DROPOUT, len(rounds)), 0, len(rounds))
        # At least one is dropped, and the least draw is a uniform choice.
        numbers = np.flatnonzero((draws < self.options.dropout_rate) | (draws == draws.min(initial=1.0)))
        dropped = zip(numbers.tolist(), self._multipliers.of(rounds)[numbers].tolist(), strict=True)
        return super().start(rounds, runner)._replace(dropped=tuple(dropped))


def make_optimizer(options: Options, objective: Objective) -> Optimizer:
    kinds = {
        "gradient": Dropout if options.dropout_rate else Optimizer,
        "accelerated": Accelerated,
        "conjugate": Conjugate,
    }
    return kinds[options.optimizer](options, objective)
