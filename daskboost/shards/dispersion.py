"""The noise in a round's gradients: their variance for each unit of hessian.

For squared error this is the variance of the residuals, and for a calibrated binary classifier it is 1.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np

from daskboost.losses.base import Reduce, Rows
from daskboost.losses.objectives import Objective
from daskboost.losses.sums import N_PLACES, ONE, TILE, add_to_places, add_totals, ratio, totals_of
from daskboost.runtime.jit import kernel
from daskboost.runtime.randomness import mix
from daskboost.runtime.scratch import scratch_floats

_ENOUGH_ROWS, _LONGEST_STRIDE = 20_000, 17
_NO_WEIGHTS = np.empty(0)


def stride_for(n_rows: int) -> int:
    """Return n such that one row is drawn from each run of n. No pattern in the rows' order can hide from that."""
    return min(max(n_rows // _ENOUGH_ROWS, 1), _LONGEST_STRIDE)


class Moments(NamedTuple):
    """Exact totals, so that they do not depend on how rows are divided."""

    terms: int = 0  # Their number. In a weighted sample these four estimate the totals of all rows.
    gradients: int = 0
    squares: int = 0
    hessians: int = 0
    noise: int = 0  # The squares of the gradients as they are summed, with any weights of the sample.

    @classmethod
    def of(
        cls, derivatives: np.ndarray, first_row: int, stride: int = 1, key: int = 0, weights: np.ndarray = _NO_WEIGHTS
    ) -> Self:
        """Return the moments of one row in each run of `stride`, drawn by `key` and the run's place in the data set.

        `derivatives` is contiguous float32 (n_outputs, n_rows, 2), and starts at row `first_row` of the data set.
        `weights` are the inverse chances, if the rows are a sample whose derivatives have been multiplied by those.
        """
        places = np.zeros((5 if len(weights) else 3, N_PLACES), np.int64)
        tiles = scratch_floats("moments", 6 * TILE).reshape(6, TILE)
        n_terms = _sum_moments(derivatives, weights, first_row, stride, key, tiles, places)
        gradients, noise, hessians, *of_all_rows = totals_of(places)
        squares, terms = of_all_rows or (noise, n_terms * ONE)
        return cls(terms, gradients, squares, hessians, noise)

    @classmethod
    def of_sample(
        cls, derivatives: np.ndarray, row_ids: np.ndarray, weights: np.ndarray, stride: int, key: int
    ) -> Self:
        """Return the moments of about one in `stride` of a sample's rows."""
        rows = scratch_floats("picked", len(row_ids)).view(np.int64)
        rows = rows[: _pick(row_ids, key, 2**32 // stride - 1, rows)]
        return cls.of(derivatives.take(rows, axis=1), 0, weights=weights.take(rows) if len(weights) else weights)

    def plus(self, other: Self) -> Self:
        return type(self)(*add_totals(self, other))

    def _centred(self, squares: int) -> int:
        return max(squares - self.gradients**2 // max(self.terms, ONE), 0)

    @property
    def variance(self) -> float:
        return ratio(self._centred(self.squares), max(self.terms, ONE))

    @property
    def own_share(self) -> float:
        """The share of the noise in a sum that the rows would have anyway. A weighted sample adds the rest."""
        return ratio(self.squares, self.noise) if self.noise > self.squares else 1.0

    @property
    def dispersion(self) -> float:
        """The gradients' variance for each unit of hessian, or 0 if that is unknown."""
        return ratio(self._centred(self.noise), self.hessians) if self.hessians > 0 else 0.0


@kernel
def _pick(row_ids: np.ndarray, key: int, most: int, out: np.ndarray) -> np.int64:
    """List the rows whose term of a Weyl sequence is at most `most`, and return their number."""
    n = np.uint64(0)
    for row in range(len(row_ids)):
        out[n] = row
        n += np.uint64(np.uint32(row_ids[row] * np.uint32(0x9E3779B9) + np.uint32(key)) <= np.uint32(most))
    return np.int64(n)


@kernel
def _sum_moments(
    derivatives: np.ndarray,
    weights: np.ndarray,
    first_row: int,
    stride: int,
    key: int,
    tiles: np.ndarray,
    places: np.ndarray,
) -> int:
    """Add the sampled gradients, their squares and the hessians to the rows of `places`, and return their number.

    With `weights`, two more rows get the squares over those, and the weights themselves. Rows of weight 0 have no
    hessian, and do not count. `tiles` (6, TILE) is scratch.
    """
    n_terms, gradients, squares, hessians, spare = 0, tiles[0], tiles[1], tiles[2], tiles[5]
    n_rows = derivatives.shape[1]
    stop_run = (first_row + n_rows + stride - 1) // stride
    for output in range(len(derivatives)):
        flat = derivatives[output].reshape(-1)
        for first_run in range(first_row // stride, stop_run, TILE):
            n, stop = 0, min(first_run + TILE, stop_run)
            if stride == 1 and not len(weights):  # Spelled apart, since this vectorises.
                pairs, n = flat[2 * (first_run - first_row) :], stop - first_run
                for i in range(n):
                    gradient, hessian = np.float64(pairs[np.uint64(2 * i)]), pairs[np.uint64(2 * i + 1)]
                    gradients[i], squares[i], hessians[i] = gradient, gradient * gradient, hessian
                    n_terms += hessian != 0
            for run in range(first_run + n, stop):
                offset = (mix(key, run) & 0xFFFFFFFF) * stride >> 32 if stride > 1 else 0
                row = run * stride + offset - first_row
                if 0 <= row < n_rows:  # The first and last runs may reach into other shards.
                    gradient, hessian = np.float64(flat[np.uint64(2 * row)]), flat[np.uint64(2 * row + 1)]
                    gradients[n], squares[n], hessians[n] = gradient, gradient * gradient, hessian
                    if len(weights):
                        tiles[3, n] = squares[n] / weights[row] if gradient else 0.0
                        tiles[4, n] = weights[row] * (hessian != 0)
                    n, n_terms = n + 1, n_terms + (hessian != 0)
            for moment in range(len(places)):
                add_to_places(tiles[moment, :n], None, spare, places[moment])
    return n_terms


def variances_before_trees(objective: Objective, margin: np.ndarray, reduce: Reduce) -> list[float]:
    """Return the variance of the gradients of each of the objective's parts at the best constant `margin`.

    It depends on the labels alone, so a resumed fit finds it again.
    """

    def at_start(per_block: Callable[[Rows], Any], combine: Callable[[Any, Any], Any]) -> Any:
        return reduce(partial(_at_margin, margin, per_block), combine)

    constant = objective.round_constant(at_start)
    return [moments.variance for moments in at_start(partial(_moments_of_rows, objective, constant), _add_each)]


def _at_margin(margin: np.ndarray, per_block: Callable[[Rows], Any], rows: Rows) -> Any:
    return per_block(rows._replace(margins=np.repeat(margin[:, None], rows.n_rows, axis=1)))


def _moments_of_rows(objective: Objective, constant: Any, rows: Rows) -> list[Moments]:
    derivatives = np.empty((*rows.margins.shape, 2), np.float32)
    objective.gradients(rows, constant, derivatives)
    return [Moments.of(own, rows.first_row) for own in derivatives.reshape(len(objective.parts), -1, rows.n_rows, 2)]


def _add_each(first: list[Moments], second: list[Moments]) -> list[Moments]:
    return list(map(Moments.plus, first, second, strict=True))
