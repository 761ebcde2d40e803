"""The noise in a round's gradients: their variance for each unit of hessian.

For squared error this is the variance of the residuals, and for a calibrated binary classifier it is 1.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np

from daskboost.losses.objectives import Objective
from daskboost.losses.rows import Reduce, Rows
from daskboost.losses.sums import ONE, add_totals, exact_sum, ratio

_ENOUGH_ROWS, _LONGEST_STRIDE = 20_000, 17


def stride_for(n_rows: int) -> int:
    """Large data is sampled, at an odd stride, which seldom falls in step with a pattern in the rows."""
    return min(n_rows // _ENOUGH_ROWS | 1, _LONGEST_STRIDE)


class Moments(NamedTuple):
    """Exact totals, so that they do not depend on how rows are divided."""

    n_terms: int = 0
    gradients: int = 0
    squares: int = 0
    hessians: int = 0

    @classmethod
    def of(cls, pairs: np.ndarray) -> Self:
        """`pairs` is float32 (n_outputs, n_rows, 2). Rows of weight 0 have no hessian, and do not count."""
        gradients, hessians = pairs[:, :, 0].astype(np.float64), pairs[:, :, 1].astype(np.float64)
        totals = exact_sum(gradients), exact_sum(gradients * gradients), exact_sum(hessians)
        return cls(int(np.count_nonzero(hessians != 0)), *totals)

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
        """0 if it is unknown."""
        return ratio(self._centred_squares, self.hessians) if self.hessians > 0 else 0.0


def variance_before_trees(objective: Objective, reduce: Reduce, stride: int) -> float:
    """That of the gradients at the best constant. It depends on the labels alone, so a resumed fit finds it again."""
    margin = objective.base_margin(reduce, None)

    def at_start(per_block: Callable[[Rows], Any], combine: Callable[[Any, Any], Any]) -> Any:
        return reduce(partial(_at_margin, margin, per_block), combine)

    constant = objective.round_constant(at_start)
    return at_start(partial(_moments_of_rows, objective, constant, stride), Moments.plus).variance


def _at_margin(margin: np.ndarray, per_block: Callable[[Rows], Any], rows: Rows) -> Any:
    return per_block(rows._replace(margins=np.repeat(margin[:, None], len(rows.labels), axis=1)))


def _moments_of_rows(objective: Objective, constant: float, stride: int, rows: Rows) -> Moments:
    pairs = np.empty((*rows.margins.shape, 2), np.float32)
    objective.gradients(rows, constant, pairs)
    return Moments.of(pairs[:, -rows.first_row % stride :: stride])
