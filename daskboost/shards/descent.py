"""The shard's half of each optimiser: how margins move from one round to the next."""

from typing import TYPE_CHECKING, ClassVar

import numpy as np

from daskboost.shards.journal import FinishedRound, RoundStart
from daskboost.shards.step import TRAINING_SET

if TYPE_CHECKING:
    from daskboost.shards.shard import Shard


class MarginUpdate:
    """Gradient descent. A shard calls each hook at most once a round, in this order."""

    state: ClassVar[tuple[str, ...]] = ()  # further float64 (n_outputs, n_rows) arrays of a shard, zero at first

    def open(self, shard: "Shard", start: RoundStart, journal: list) -> None:
        """Move the margins to where this round takes its gradients."""

    def redirect(self, shard: "Shard", start: RoundStart) -> None:
        """Turn the fresh gradients into what the trees are fitted to."""

    def finish(self, shard: "Shard", finished: FinishedRound) -> None:
        """Make the margins those of the model after this round."""
        finished.routing.add_to(shard, finished.start.number, finished.values, shard.arrays["margins"])


class MomentumUpdate(MarginUpdate):
    """Nesterov's: look ahead along the last move."""

    state = ("previous_margins",)

    def open(self, shard: "Shard", start: RoundStart, journal: list) -> None:
        margins, previous = shard.arrays["margins"], shard.arrays["previous_margins"]
        move = start.momentum * (margins - previous)
        previous[:] = margins
        margins += move


class DropoutUpdate(MarginUpdate):
    """DART: fit without some earlier rounds, then share their weight with the new one."""

    state = ("dropped_margins",)

    def open(self, shard: "Shard", start: RoundStart, journal: list) -> None:
        dropped = shard.arrays["dropped_margins"]
        dropped[:] = 0
        for number, multiplier in start.dropped:
            earlier = journal[number + 1]
            earlier.routing.add_to(shard, number, earlier.values * multiplier, dropped)
        shard.arrays["margins"] -= dropped

    def finish(self, shard: "Shard", finished: FinishedRound) -> None:
        # Checkpoints of release 0.1.0 can hold rounds with no trees, which give the dropped ones back whole.
        n_dropped = len(finished.start.dropped)
        new_share = 1 / (n_dropped + 1) if len(finished.values) else 0.0
        shard.arrays["margins"] += shard.arrays["dropped_margins"] * (1 - new_share)
        super().finish(shard, finished._replace(values=finished.values * new_share))


class ConjugateUpdate(MarginUpdate):
    """Polak-Ribière: fit the gradient plus beta times the last direction."""

    state = ("previous_gradients", "direction")

    def redirect(self, shard: "Shard", start: RoundStart) -> None:
        gradients, direction = shard.arrays["gradients"][:, :, 0], shard.arrays["direction"]
        shard.arrays["previous_gradients"][:] = gradients
        np.add(gradients, start.beta * direction, out=direction)
        gradients[:] = direction

    def finish(self, shard: "Shard", finished: FinishedRound) -> None:
        if shard.data_set == TRAINING_SET:
            shard.take_gradients(finished.start)  # The direction has to be followed in a replay too.
        super().finish(shard, finished)
