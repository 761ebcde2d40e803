"""What momentum and dropout make of each round's trees."""

from collections.abc import Sequence

import numpy as np

from daskboost.model.tree import Round


def round_multipliers(rounds: Sequence[Round]) -> np.ndarray:
    """The factor on each round's trees once all of `rounds` are done.

    Later rounds change the factors of earlier ones, so a model cut back needs those of its own rounds.
    """
    current, previous = np.zeros(len(rounds)), np.zeros(len(rounds))
    for index, this in enumerate(rounds):
        change = current[:index] - previous[:index] if this.momentum else None
        previous[:index] = current[:index]
        if change is not None:
            current[:index] += this.momentum * change
        n_dropped = len(this.dropped)
        if n_dropped:
            current[list(this.dropped)] *= n_dropped / (n_dropped + 1)
        current[index] = 1 / (n_dropped + 1)
    return current
