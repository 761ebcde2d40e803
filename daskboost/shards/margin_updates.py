"""The shard's half of each optimiser: how margins move from one round to the next."""

from typing import ClassVar

import numpy as np

from daskboost.shards.journal import FinishedRound, RoundStart
from daskboost.shards.row_state import RowState


class MarginUpdate:
    """Gradient descent. A shard calls each method at most once a round, in the order that they stand here."""

    n_arrays: ClassVar[int] = 0  # How many it needs in the shard's `optimizer_state`. They are zero at first.
    follows_gradients: ClassVar[bool] = False  # Whether a replay has to take each round's gradients too.

    def open(self, shard: RowState, start: RoundStart, earlier: list[FinishedRound]) -> None:
        """Move the margins to where this round takes its gradients."""

    def redirect(self, shard: RowState, start: RoundStart) -> None:
        """Turn the fresh gradients into what the trees are fitted to."""

    def finish(self, shard: RowState, finished: FinishedRound) -> None:
        """Make the margins those of the model after this round."""
        finished.routing.add_to(shard, finished.start.number, finished.values, shard.arrays.margins)


class MomentumUpdate(MarginUpdate):
    """Nesterov's method looks ahead along the last move."""

    n_arrays = 1

    @staticmethod
    def previous_margins(shard: RowState) -> np.ndarray:
        return shard.arrays.optimizer_state[0]

    def open(self, shard: RowState, start: RoundStart, earlier: list[FinishedRound]) -> None:
        margins, (previous,) = shard.arrays.margins, shard.arrays.optimizer_state
        move = start.momentum * (margins - previous)
        previous[:] = margins
        margins += move


class DropoutUpdate(MarginUpdate):
    """DART fits without some earlier rounds, and then shares their weight with the new one."""

    n_arrays = 1

    def open(self, shard: RowState, start: RoundStart, earlier: list[FinishedRound]) -> None:
        margins, (dropped,) = shard.arrays.margins, shard.arrays.optimizer_state
        dropped[:] = 0
        for number, multiplier in start.dropped:
            earlier[number].routing.add_to(shard, number, earlier[number].values * multiplier, dropped)
        margins -= dropped

    def finish(self, shard: RowState, finished: FinishedRound) -> None:
        margins, (dropped,) = shard.arrays.margins, shard.arrays.optimizer_state
        # Checkpoints of release 0.1.0 can hold rounds with no trees, which give the dropped ones back whole.
        new_share = 1 / (len(finished.start.dropped) + 1) if len(finished.values) else 0.0
        margins += dropped * (1 - new_share)
        super().finish(shard, finished._replace(values=finished.values * new_share))


class ForestUpdate(MarginUpdate):
    """A forest's trees are all fitted to the same gradients, so the margins move only after the last of them."""

    n_arrays = 1

    def __init__(self, n_trees: int) -> None:
        self.n_trees = n_trees

    def finish(self, shard: RowState, finished: FinishedRound) -> None:
        margins, (pending,) = shard.arrays.margins, shard.arrays.optimizer_state
        finished.routing.add_to(shard, finished.start.number, finished.values, pending)
        if (finished.start.number + 1) % self.n_trees == 0:
            margins += pending
            pending[:] = 0


class ConjugateUpdate(MarginUpdate):
    """Polak and Ribière's method fits the gradient plus beta times the last direction."""

    n_arrays, follows_gradients = 2, True

    @staticmethod
    def previous_gradients(shard: RowState) -> np.ndarray:
        return shard.arrays.optimizer_state[0]

    def redirect(self, shard: RowState, start: RoundStart) -> None:
        gradients, (previous, direction) = shard.arrays.gradients[:, :, 0], shard.arrays.optimizer_state
        previous[:] = gradients
        np.add(gradients, start.beta * direction, out=direction)
        gradients[:] = direction
