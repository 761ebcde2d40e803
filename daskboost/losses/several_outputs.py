"""Several targets, or several quantiles of one: an objective for each output, all fitted in the same passes."""

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np

from daskboost.losses.base import Metric, Reduce, Rows
from daskboost.losses.custom import custom_gradients
from daskboost.losses.links import Labels, Link
from daskboost.losses.objectives import ROOT_ERROR, Constant, Custom, Objective, QuantileError
from daskboost.losses.over_outputs import over_outputs, reduce_part
from daskboost.losses.score_histogram import label_quantiles
from daskboost.losses.sums import add_totals


@dataclass(frozen=True)
class _SeveralOutputs(Objective):
    """It has the name, link and defaults that its parts share."""

    each: tuple[Objective, ...]

    @property
    def parts(self) -> tuple[Objective, ...]:
        return self.each

    @property
    def name(self) -> str:  # type: ignore[override]
        return self.each[0].name

    @property
    def link(self) -> Link:  # type: ignore[override]
        return self.each[0].link

    @property
    def n_outputs(self) -> int:
        return len(self.each)

    @property
    def labels(self) -> Labels:
        return self.each[0].labels

    @property
    def default_metric(self) -> str:
        return self.each[0].default_metric

    @property
    def line_search_loss(self) -> Metric:
        return over_outputs([part.line_search_loss for part in self.each], self.split)

    def round_constant(self, reduce: Reduce) -> Constant:
        if not self.each[0].is_smoothed:
            return 0.0
        totals = reduce(self._root_totals, add_totals)
        means = map(ROOT_ERROR.finish, zip(totals[::2], totals[1::2], strict=True))
        return tuple(map(self.each[0].constant_for, means))

    def _root_totals(self, rows: Rows) -> tuple[int, ...]:
        return tuple(total for own in self.split(rows) for total in ROOT_ERROR.per_block(own))

    def gradients(self, rows: Rows, constant: Constant, out: np.ndarray) -> None:
        for output, (part, own) in enumerate(zip(self.each, self.split(rows), strict=True)):
            part.gradients(own, constant and constant[output], out[output : output + 1])


@dataclass(frozen=True)
class SeveralTargets(_SeveralOutputs):
    """One objective for each column of y. A row has weight zero for the targets that it lacks."""

    @property
    def n_targets(self) -> int:
        return len(self.each)

    def describe(self) -> dict[str, Any]:
        return self.each[0].describe() | {"num_target": self.n_targets}

    def split(self, rows: Rows) -> list[Rows]:
        weights: Any = [rows.weights] * self.n_targets
        if rows.has_gaps:
            weights = np.where(np.isnan(rows.labels), 0.0, 1.0 if rows.weights is None else rows.weights)
        return [
            Rows(rows.first_row, labels, own, rows.query_starts, margins[None])
            for labels, own, margins in zip(rows.labels, weights, rows.margins, strict=True)
        ]

    def _estimate_margin(self, reduce: Reduce) -> np.ndarray:
        reduces = (functools.partial(reduce_part, reduce, self.split, output) for output in range(self.n_targets))
        return np.concatenate([part.base_margin(own, None) for part, own in zip(self.each, reduces, strict=True)])

    def gradients(self, rows: Rows, constant: Constant, out: np.ndarray) -> None:
        if isinstance(self.each[0], Custom) and self.each[0].objective:  # The user's function sees all targets at once.
            custom_gradients(self.each[0].objective, rows, out)
        else:
            super().gradients(rows, constant, out)


@dataclass(frozen=True)
class SeveralQuantiles(_SeveralOutputs):
    """The response is the margins in rising order, so quantiles never cross. Sorting never raises the pinball loss."""

    each: tuple[QuantileError, ...]

    @property
    def alphas(self) -> list[float]:
        return [part.quantile_alpha for part in self.each]

    def describe(self) -> dict[str, Any]:
        return {"name": self.name, "quantile_alpha": self.alphas}

    def split(self, rows: Rows) -> list[Rows]:
        return [rows._replace(margins=margins[None]) for margins in rows.margins]

    def as_measured(self, rows: Rows) -> list[Rows]:
        return self.split(rows._replace(margins=np.sort(rows.margins, axis=0)))

    def _estimate_margin(self, reduce: Reduce) -> np.ndarray:
        return label_quantiles(reduce, self.alphas)

    def response(self, margins: np.ndarray) -> np.ndarray:
        return np.sort(margins, axis=1)
