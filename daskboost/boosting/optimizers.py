"""The driver's half of each optimiser: what it decides before a round's trees are grown."""

import numpy as np

from daskboost.losses.sums import ratio
from daskboost.model.multipliers import round_multipliers
from daskboost.model.tree import Round
from daskboost.options import Options
from daskboost.randomness import DROPOUT, RANDOM_START, stream, uniforms
from daskboost.runners.runner import Runner
from daskboost.shards.descent import ConjugateDescent, Descent, DropoutDescent, MomentumDescent
from daskboost.shards.journal import RoundStart
from daskboost.shards.steps import GradientProducts


class Optimizer:
    """Gradient descent. Optimisers keep no state, so a resumed fit decides as the first one would have."""

    descent = Descent()

    def __init__(self, options: Options) -> None:
        self.options = options

    def start(self, rounds: list[Round]) -> RoundStart:
        """Where the round after `rounds` takes its gradients."""
        is_noisy = self.options.random_start and not rounds
        return RoundStart(len(rounds), noise_key=stream(self.options.seed, RANDOM_START, 0) if is_noisy else None)

    def direct(self, start: RoundStart, runner: Runner) -> RoundStart:
        """What the trees are fitted to, given those gradients."""
        return start


class Accelerated(Optimizer):
    descent = MomentumDescent()

    def start(self, rounds: list[Round]) -> RoundStart:
        return super().start(rounds)._replace(momentum=max(len(rounds) - 1, 0) / (len(rounds) + 2))


class Conjugate(Optimizer):
    descent = ConjugateDescent()

    def direct(self, start: RoundStart, runner: Runner) -> RoundStart:
        change, previous = runner.run(GradientProducts(start)) if start.number else (0, 0)
        return start._replace(beta=max(0.0, ratio(change, previous)) if previous else 0.0)


class Dropout(Optimizer):
    descent = DropoutDescent()

    def start(self, rounds: list[Round]) -> RoundStart:
        eligible = np.flatnonzero([len(finished.trees) for finished in rounds])
        draws = uniforms(stream(self.options.seed, DROPOUT, len(rounds)), 0, len(eligible))
        # At least one is dropped, and the least draw is a uniform choice.
        dropped = eligible[(draws < self.options.dropout_rate) | (draws == draws.min(initial=1.0))]
        multipliers = round_multipliers(rounds)[dropped]
        return super().start(rounds)._replace(dropped=tuple(zip(dropped.tolist(), multipliers.tolist(), strict=True)))


def make_optimizer(options: Options) -> Optimizer:
    kinds = {
        "gradient": Dropout if options.dropout_rate else Optimizer,
        "accelerated": Accelerated,
        "conjugate": Conjugate,
    }
    return kinds[options.optimizer](options)
