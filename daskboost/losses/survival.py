"""The objective for censored times."""

import functools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from daskboost.losses.aft import DISTRIBUTIONS, aft_gradients
from daskboost.losses.base import Reduce, Rows
from daskboost.losses.links import Labels, Link
from daskboost.losses.objectives import Objective
from daskboost.losses.sums import add_totals, exact_sum, ratio
from daskboost.options import Options

_BOUNDS = (
    "y must have shape (n, 2), with a lower and an upper bound for each time: the same for an observed time, "
    "infinity as the upper one if it is right-censored, and 0 as the lower one if it is left-censored."
)
_REACH, _TOLERANCE, _MOST_STEPS = 3.0, 1e-3, 60  # Of the search for a base margin. The first two are in scales.


@dataclass(frozen=True)
class AcceleratedFailureTime(Objective):
    name = "survival:aft"
    link = Link.LOG
    labels = Labels("at least 0", 0, math.inf)
    default_metric = "aft-nloglik"
    safe_max_delta_step = 2.0
    n_targets = 2
    aft_loss_distribution: str = Options.aft_loss_distribution
    aft_loss_distribution_scale: float = Options.aft_loss_distribution_scale

    @property
    def noise(self) -> tuple[float, tuple]:
        """The scale and the distribution, as the kernels take them."""
        return self.aft_loss_distribution_scale, DISTRIBUTIONS[self.aft_loss_distribution]

    def check_labels(self, summary: Any, argument: str) -> None:
        if summary.n_targets != 2 or summary.has_gaps:
            fault = "NaN in one bound of a row" if summary.n_targets == 2 else f"{summary.n_targets} column(s)"
            raise ValueError(f"{argument} has {fault}. For objective {self.name!r}, {_BOUNDS}")
        super().check_labels(summary, argument)

    def check_rows(self, reduce: Reduce, argument: str) -> None:
        if faults := reduce(_first_fault, _earlier):
            row, lower, upper = faults[0]
            raise ValueError(
                f"{argument} has the bounds {lower:.10g} and {upper:.10g} in row {row}, which hold no positive time. "
                f"For objective {self.name!r}, {_BOUNDS}"
            )

    def _estimate_margin(self, reduce: Reduce) -> float:
        """Take Newton's steps within the times' range, and halve that range where they leave it or are slow."""
        scale, ends = self.aft_loss_distribution_scale, reduce(_extreme_times, np.maximum)
        if not np.isfinite(ends).all():  # Every row is censored on both sides.
            return 0.0
        low, high = self.link.margin(np.abs(ends)) + np.array([-_REACH, _REACH]) * scale
        margin, last_step = (low + high) / 2, high - low
        for _ in range(_MOST_STEPS):
            step = -ratio(*reduce(functools.partial(self._derivative_totals, margin), add_totals))
            low, high = (margin, high) if step > 0 else (low, margin)
            if not (low <= margin + step <= high and abs(step) < last_step / 2):
                step = (low + high) / 2 - margin
            margin, last_step = margin + step, abs(step)
            if last_step < _TOLERANCE * scale:
                break
        return margin

    def _derivative_totals(self, margin: float, rows: Rows) -> tuple[int, int]:
        pairs = np.empty((rows.n_rows, 2), np.float32)
        self.gradients(rows._replace(margins=np.full((1, rows.n_rows), margin)), 0.0, pairs)
        return exact_sum(pairs[:, 0]), exact_sum(pairs[:, 1])

    def gradients(self, rows: Rows, constant: float, out: np.ndarray) -> None:
        aft_gradients(rows.labels, rows.margins[0], rows.weights, out.ravel(), *self.noise)


def _has_weight(rows: Rows) -> Any:
    return True if rows.weights is None else rows.weights > 0


def _first_fault(rows: Rows) -> list[tuple[int, float, float]]:
    lowers, uppers = rows.labels
    faults = np.flatnonzero(((uppers < lowers) | (uppers == 0)) & _has_weight(rows))[:1].tolist()
    return [(rows.first_row + row, float(lowers[row]), float(uppers[row])) for row in faults]


def _earlier(first: list[Any], second: list[Any]) -> list[Any]:
    return sorted(first + second)[:1]


def _extreme_times(rows: Rows) -> np.ndarray:
    """Return minus the least bound that is positive and finite, and the greatest, so that both join by a maximum."""
    times = rows.labels[(rows.labels > 0) & (rows.labels < np.inf) & _has_weight(rows)]
    return np.array([-times.min(initial=np.inf), times.max(initial=-np.inf)])
