"""What momentum and dropout make of each round's trees."""

from collections.abc import Sequence

import numpy as np

from daskboost.model.tree import Round


class Multipliers:
    """The factor on each round's trees, kept up to date as rounds are added. A round touches only those it changes."""

    def __init__(self) -> None:
        self._current, self._previous = np.zeros(0), np.zeros(0)
        self._n_rounds = 0
        self._first_changed = 0  # The last round left the factors before this one as they were.

    def of(self, rounds: Sequence[Round]) -> np.ndarray:
        """The factors once all of `rounds` are done. They must begin with the rounds of the previous call."""
        if len(rounds) > len(self._current):
            spare = np.zeros(len(rounds))
            self._current, self._previous = np.append(self._current, spare), np.append(self._previous, spare)
        for this in rounds[self._n_rounds :]:
            self._add(this)
        return self._current[: self._n_rounds]

    def _add(self, this: Round) -> None:
        current, index = self._current, self._n_rounds
        moving = slice(self._first_changed, index)
        change = current[moving] - self._previous[moving] if this.momentum else None
        self._previous[moving] = current[moving]
        if change is None:
            self._first_changed = index
        else:
            current[moving] += this.momentum * change
        n_dropped = len(this.dropped)
        if n_dropped:
            current[list(this.dropped)] *= n_dropped / (n_dropped + 1)
            self._first_changed = min(self._first_changed, *this.dropped)
        current[index] = 1 / (n_dropped + 1)
        self._n_rounds += 1


def round_multipliers(rounds: Sequence[Round]) -> np.ndarray:
    """The factor on each round's trees once all of `rounds` are done.

    Later rounds change the factors of earlier ones, so a model cut back needs those of its own rounds.
    """
    return Multipliers().of(rounds)
