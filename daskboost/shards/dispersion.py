"""The noise in a round's gradients: their variance for each unit of hessian.

For squared error this is the variance of the residuals, and for a calibrated binary classifier it is 1.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np

from daskboost.losses.base import Reduce, Rows
from daskboost.losses.objectives import Objective
from daskboost.losses.sums import N_PLACES, ONE, TILE, add_to_places, add_totals, ratio, total_of
from daskboost.runtime.jit import kernel
from daskboost.runtime.randomness import mix
from daskboost.runtime.scratch import scratch_floats

_ENOUGH_ROWS, _LONGEST_STRIDE = 20_000, 17


def stride_for(n_rows: int) -> int:
    """Return n such that one row is drawn from each run of n. No pattern in the rows' order can hide from that."""
    return min(max(n_rows // _ENOUGH_ROWS, 1), _LONGEST_STRIDE)


class Moments(NamedTuple):
    """Exact totals, so that they do not depend on how rows are divided."""

    n_terms: int = 0
    gradients: int = 0
    squares: int = 0
    hessians: int = 0

    @classmethod
    def of(cls, derivatives: np.ndarray, first_row: int, stride: int = 1, key: int = 0) -> Self:
        """Return the moments of one row in each run of `stride`, drawn by `key` and the run's place in the data set.

        `derivatives` is contiguous float32 (n_outputs, n_rows, 2), and starts at row `first_row` of the data set.
        """
        places = np.zeros((3, N_PLACES), np.int64)
        tiles = scratch_floats("moments", 4 * TILE).reshape(4, TILE)
        n_terms = _sum_moments(derivatives, first_row, stride, key, tiles, places)
        return cls(n_terms, *map(total_of, places))

    def plus(self, other: Self) -> Self:
        return type(self)(*add_totals(self, other))

    @property
    def _centred_squares(self) -> int:
        return max(self.squares - self.gradients**2 // (max(self.n_terms, 1) * ONE), 0)

    @property
    def variance(self) -> float:
        return ratio(self._centred_squares, max(self.n_terms, 1) * ONE)

    @property
    def dispersion(self) -> float:
        """The gradients' variance for each unit of hessian, or 0 if that is unknown."""
        return ratio(self._centred_squares, self.hessians) if self.hessians > 0 else 0.0


@kernel
def _sum_moments(
    derivatives: np.ndarray, first_row: int, stride: int, key: int, tiles: np.ndarray, places: np.ndarray
) -> int:
    """Add the sampled gradients, their squares and the hessians to the three rows of `places`, and return their number.

    Rows of weight 0 have no hessian, and do not count. `tiles` (4, TILE) is scratch.
    """
    n_terms, gradients, squares, hessians, spare = 0, tiles[0], tiles[1], tiles[2], tiles[3]
    n_rows = derivatives.shape[1]
    stop_run = (first_row + n_rows + stride - 1) // stride
    for output in range(len(derivatives)):
        flat = derivatives[output].reshape(-1)
        for first_run in range(first_row // stride, stop_run, TILE):
            n = 0
            for run in range(first_run, min(first_run + TILE, stop_run)):
                offset = (mix(key, run) & 0xFFFFFFFF) * stride >> 32 if stride > 1 else 0
                row = run * stride + offset - first_row
                if 0 <= row < n_rows:  # The first and last runs may reach into other shards.
                    gradient, hessian = np.float64(flat[np.uint64(2 * row)]), flat[np.uint64(2 * row + 1)]
                    gradients[n], squares[n], hessians[n] = gradient, gradient * gradient, hessian
                    n, n_terms = n + 1, n_terms + (hessian != 0)
            for moment in range(3):
                add_to_places(tiles[moment, :n], None, spare, places[moment])
    return n_terms


def variance_before_trees(objective: Objective, reduce: Reduce) -> float:
    """Return the variance of the gradients at the best constant margin.

    It depends on the labels alone, so a resumed fit finds it again.
    """
    margin = objective.base_margin(reduce, None)

    def at_start(per_block: Callable[[Rows], Any], combine: Callable[[Any, Any], Any]) -> Any:
        return reduce(partial(_at_margin, margin, per_block), combine)

    constant = objective.round_constant(at_start)
    return at_start(partial(_moments_of_rows, objective, constant), Moments.plus).variance


def _at_margin(margin: np.ndarray, per_block: Callable[[Rows], Any], rows: Rows) -> Any:
    return per_block(rows._replace(margins=np.repeat(margin[:, None], len(rows.labels), axis=1)))


def _moments_of_rows(objective: Objective, constant: float, rows: Rows) -> Moments:
    derivatives = np.empty((*rows.margins.shape, 2), np.float32)
    objective.gradients(rows, constant, derivatives)
    return Moments.of(derivatives, rows.first_row)
