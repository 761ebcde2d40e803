"""Finding the workers that stay slow, from the time that each spends on its steps. Nothing here talks to a cluster."""

import statistics
from collections import defaultdict
from collections.abc import Mapping

_WINDOW_SECONDS = 1.0  # Times are compared over whole rounds that take at least this long.
_LEAST_WINDOWS = 3  # One worker must be the slowest in this many in a row, so that a single delay moves nothing.
_LEAST_SAVING = 0.2  # The share of a window that moving rows would have saved.
_LEAST_SHARE_OF_FIT = 0.1  # Rows that move replay the rounds so far, which takes about this share of their time.
_LEAST_SPEED = 0.1  # A slower worker would still delay every exchange, so it gets no rows at all.
_REST_SECONDS = 300.0  # After this long it is tried again with a few.


class Speeds:
    """How fast each worker's threads are, beside the fastest worker's. It is 1 until a worker has proved slow."""

    def __init__(self, now: float, known: Mapping[str, float]) -> None:
        self.factors = dict(known)  # 0 for a worker that is left out.
        self.busy: dict[str, float] = defaultdict(float)  # Each worker's seconds in this window.
        self._began = self._changed_at = self._window_began = self._streak_began = now
        self._slowest = ""
        self._streak: list[dict[str, float]] = []  # Each worker's rows a second, in the windows that it has slowed.

    def weights(self, threads: Mapping[str, int]) -> dict[str, float]:
        """Return the workers that should have rows, each with its relative share."""
        weights = {address: n * self.factors.get(address, 1.0) for address, n in threads.items()}
        return {address: weight for address, weight in weights.items() if weight} or dict(threads)

    def restart(self, now: float) -> None:
        """Forget the times so far, which were those of another placement."""
        self.busy, self._streak, self._window_began = defaultdict(float), [], now

    def review(self, now: float, rows: Mapping[str, int], threads: Mapping[str, int]) -> bool:
        """Close the window if it is long enough, and return whether the factors have changed."""
        began, busy = self._window_began, self.busy
        if now - began < _WINDOW_SECONDS:
            return False
        self.busy, self._window_began = defaultdict(float), now
        if now - self._changed_at > _REST_SECONDS and 0 in self.factors.values():
            return self._change(now, {address: speed or 2 * _LEAST_SPEED for address, speed in self.factors.items()})
        rates = {address: n_rows / busy[address] for address, n_rows in rows.items() if n_rows and busy[address]}
        slowest = max(rates, key=busy.__getitem__, default="")
        if not slowest or busy[slowest] - sum(rows.values()) / sum(rates.values()) < _LEAST_SAVING * (now - began):
            self._streak = []
            return False
        if slowest != self._slowest or not self._streak:
            self._slowest, self._streak, self._streak_began = slowest, [], began
        self._streak.append(rates)
        if len(self._streak) < _LEAST_WINDOWS or now - self._streak_began < _LEAST_SHARE_OF_FIT * (now - self._began):
            return False
        speeds = {a: statistics.median(past.get(a, rates[a]) for past in self._streak) / threads[a] for a in rates}
        factors = {address: speed / max(speeds.values()) for address, speed in speeds.items()}
        return self._change(now, {address: factor * (factor >= _LEAST_SPEED) for address, factor in factors.items()})

    def _change(self, now: float, factors: dict[str, float]) -> bool:
        self.factors.update(factors)
        self._changed_at = now
        return True
