"""What an objective is, and those that take each row alone. Each is a frozen dataclass of the options that it reads."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from typing import Any, ClassVar, Self

import numpy as np

from daskboost.losses.base import Metric, OnePassMetric, Reduce, Rows
from daskboost.losses.custom import custom_gradients
from daskboost.losses.gradients import (
    CORNER,
    absolute_gradients,
    huber_gradients,
    logistic_gradients,
    quantile_gradients,
    softmax_gradients,
    squared_gradients,
    squared_log_gradients,
    tweedie_gradients,
)
from daskboost.losses.links import (
    ANY_LABELS,
    NON_NEGATIVE_LABELS,
    POSITIVE_LABELS,
    PROBABILITIES,
    Labels,
    Link,
    indices,
    logarithms,
)
from daskboost.losses.metrics import make_metrics, metric_named
from daskboost.losses.row_losses import MeanLoss, logistic_losses, root_errors
from daskboost.losses.score_histogram import label_quantile
from daskboost.losses.sums import ONE, add_totals, exact_sum, ratio, weighted_totals
from daskboost.options import Options

_ABSENT = 1e-6  # Stands in for the mean of labels that are all 0, and the share of a class with no rows.
ROOT_ERROR = MeanLoss("", root_errors)  # Its square is a typical residual, which outliers hardly move.

Constant = Any  # A float, or one for each part.


@dataclass(frozen=True)
class Objective(ABC):
    """A loss: its gradients, where boosting starts, and how margins become responses."""

    name: ClassVar[str]
    link: ClassVar[Link] = Link.IDENTITY
    default_max_delta_step: ClassVar[float] = 0.0  # XGBoost's, for the plain defaults.
    # For the automatic defaults. Where hessians can vanish while gradients do not, a Newton step has no bound.
    safe_max_delta_step: ClassVar[float] = 0.0

    @classmethod
    def from_options(cls, options: Options) -> Self:
        given = {field.name: getattr(options, field.name) for field in fields(cls)}
        given = {name: value for name, value in given.items() if value is not None}
        # A checkpoint gives 1 back for 1.0, which must not change the model's file.
        return cls(**given | {name: float(given[name]) for name in given if isinstance(getattr(cls, name), float)})

    def describe(self) -> dict[str, Any]:
        """Return the name and parameters, which a model stores and `objective_from` reads."""
        return {"name": self.name} | {field.name: getattr(self, field.name) for field in fields(self)}

    @property
    def n_classes(self) -> int:
        """The number of margins that compete for one label, or 1."""
        return getattr(self, "num_class", 1)

    @property
    def n_outputs(self) -> int:
        return self.n_classes

    @property
    def n_targets(self) -> int:
        """The number of columns in y."""
        return 1

    @property
    def parts(self) -> tuple[Objective, ...]:
        """The objectives of the outputs that are fitted apart, each with its own scale. Most have just themselves."""
        return (self,)

    def split(self, rows: Rows) -> list[Rows]:
        """Return the rows as each of the `parts` sees them."""
        return [rows]

    def as_measured(self, rows: Rows) -> list[Rows]:
        """Return the rows as metrics see them, for each of the `parts`."""
        return self.split(rows)

    @property
    def is_smoothed(self) -> bool:
        """Whether the gradients need `constant_for` the mean of `ROOT_ERROR`."""
        return False

    @property
    def labels(self) -> Labels:
        """The labels that the loss accepts."""
        return ANY_LABELS

    @property
    def default_metric(self) -> str:
        return "rmse"

    @property
    def line_search_loss(self) -> Metric:
        """The metric by which line search judges a step."""
        return metric_named(self.default_metric, self)

    def check_labels(self, summary: Any, argument: str) -> None:
        """Raise ValueError unless the labels in a Dataset's `summary` suit the loss. `argument` names them."""
        user = f"objective {self.name!r}"
        if summary.n_targets != self.n_targets:
            raise ValueError(
                f"{user} needs {self.n_targets} column(s) of labels here, but {argument} has {summary.n_targets}."
            )
        self.labels.check(summary.label_min, summary.label_max, summary.labels_are_integers, argument, user)

    def check_rows(self, reduce: Reduce, argument: str) -> None:  # noqa: B027
        """Raise ValueError for faults in the labels that a summary cannot show."""

    def base_margin(self, reduce: Reduce, base_score: float | None) -> np.ndarray:
        """Return the (n_outputs,) margins before any tree: those of `base_score`, or an estimate from the labels."""
        if base_score is None:
            return np.full(self.n_outputs, self._estimate_margin(reduce), np.float64)
        low, high = {Link.LOGIT: (0, 1), Link.LOG: (0, math.inf)}.get(self.link, (-math.inf, math.inf))
        if not low < base_score < high:
            raise ValueError(f"base_score must be in ({low}, {high}) for objective {self.name!r}, but is {base_score}.")
        return self.link.margin(np.full(self.n_outputs, base_score, np.float64))

    def _estimate_margin(self, reduce: Reduce) -> float | np.ndarray:
        """Return the best constant margin, which by default is that of the mean label."""
        mean = ratio(*reduce(_label_totals, add_totals))
        if self.link is not Link.IDENTITY and mean == 0:
            mean = _ABSENT
        elif self.link is Link.LOGIT and mean == 1:
            mean = 1 - _ABSENT
        return self.link.margin(np.array([mean]))

    def round_constant(self, reduce: Reduce) -> Constant:
        """Return a statistic of all rows, which this round's `gradients` receive as `constant`."""
        return self.constant_for(ROOT_ERROR.evaluate(reduce)) if self.is_smoothed else 0.0

    def constant_for(self, mean_root: float) -> float:
        return mean_root * mean_root

    @abstractmethod
    def gradients(self, rows: Rows, constant: Constant, out: np.ndarray) -> None:
        """Write weighted gradients and hessians to `out`, C-contiguous float32 (n_outputs, n_rows, 2)."""

    def response(self, margins: np.ndarray) -> np.ndarray:
        """Return the predictions for (n_rows, n_outputs) margins."""
        return self.link.response(margins[:, 0] if margins.shape[1] == 1 else margins)


def _label_totals(rows: Rows) -> tuple[int, int]:
    return weighted_totals(rows.labels, rows.weights)


@dataclass(frozen=True)
class SquaredError(Objective):
    name = "reg:squarederror"

    def gradients(self, rows: Rows, constant: float, out: np.ndarray) -> None:
        squared_gradients(rows.labels, rows.margins[0], rows.weights, out.ravel())


@dataclass(frozen=True)
class SquaredLogError(Objective):
    name = "reg:squaredlogerror"
    labels = NON_NEGATIVE_LABELS
    default_metric = "rmsle"

    def _estimate_margin(self, reduce: Reduce) -> np.ndarray:
        return Link.LOG.response(np.array([ratio(*reduce(_shifted_log_totals, add_totals))])) - 1

    def gradients(self, rows: Rows, constant: float, out: np.ndarray) -> None:
        squared_log_gradients(rows.labels, rows.margins[0], rows.weights, out.ravel())


def _shifted_log_totals(rows: Rows) -> tuple[int, int]:
    return weighted_totals(logarithms(rows.labels + 1), rows.weights)


@dataclass(frozen=True)
class _Smoothed(Objective):
    """A loss with a corner, which is rounded off in proportion to the current residuals so that sums suffice."""

    is_smoothed = True

    def _estimate_margin(self, reduce: Reduce) -> float:
        return label_quantile(reduce, getattr(self, "quantile_alpha", 0.5))


@dataclass(frozen=True)
class AbsoluteError(_Smoothed):
    name = "reg:absoluteerror"
    default_metric = "mae"

    def gradients(self, rows: Rows, constant: float, out: np.ndarray) -> None:
        absolute_gradients(rows.labels, rows.margins[0], rows.weights, out.ravel(), constant, CORNER * constant)


@dataclass(frozen=True)
class PseudoHuber(_Smoothed):
    """Its exact hessian vanishes far beyond the slope, where Newton steps stall or overshoot.

    The scaled one is that of the absolute loss, which this one then resembles.
    """

    name = "reg:pseudohubererror"
    default_metric = "mphe"
    huber_slope: float = Options.huber_slope
    huber_hessian: str = "exact"

    def describe(self) -> dict[str, Any]:
        return {"name": self.name, "huber_slope": self.huber_slope}  # The hessian is no part of the loss.

    @property
    def is_smoothed(self) -> bool:  # type: ignore[override]
        return self.huber_hessian == "scaled"

    def constant_for(self, mean_root: float) -> float:
        return max(super().constant_for(mean_root), self.huber_slope)

    def gradients(self, rows: Rows, constant: float, out: np.ndarray) -> None:
        if self.huber_hessian == "scaled":
            absolute_gradients(rows.labels, rows.margins[0], rows.weights, out.ravel(), constant, self.huber_slope)
        else:
            huber_gradients(rows.labels, rows.margins[0], rows.weights, out.ravel(), self.huber_slope)


@dataclass(frozen=True)
class QuantileError(_Smoothed):
    name = "reg:quantileerror"
    default_metric = "quantile"
    quantile_alpha: float = Options.quantile_alpha

    def gradients(self, rows: Rows, constant: float, out: np.ndarray) -> None:
        quantile_gradients(rows.labels, rows.margins[0], rows.weights, out.ravel(), constant, self.quantile_alpha)


@dataclass(frozen=True)
class Logistic(Objective):
    name = "binary:logistic"
    link = Link.LOGIT
    labels = PROBABILITIES
    default_metric = "logloss"
    safe_max_delta_step = 4.0
    scale_pos_weight: float = Options.scale_pos_weight

    @property
    def line_search_loss(self) -> Metric:
        return MeanLoss("logloss", logistic_losses, (self.scale_pos_weight,))

    def _estimate_margin(self, reduce: Reduce) -> float | np.ndarray:
        if self.scale_pos_weight == 1:
            return super()._estimate_margin(reduce)
        return 4 * ratio(*reduce(self._rescaled_totals, add_totals)) - 2  # One Newton step from 0, as in XGBoost.

    def _rescaled_totals(self, rows: Rows) -> tuple[int, int]:
        factors = np.where(rows.labels == 1, self.scale_pos_weight, 1.0)
        return weighted_totals(rows.labels, factors if rows.weights is None else factors * rows.weights)

    def gradients(self, rows: Rows, constant: float, out: np.ndarray) -> None:
        logistic_gradients(rows.labels, rows.margins[0], rows.weights, out.ravel(), self.scale_pos_weight)


@dataclass(frozen=True)
class LogisticRegression(Logistic):
    name = "reg:logistic"
    default_metric = "rmse"


@dataclass(frozen=True)
class Softprob(Objective):
    name = "multi:softprob"
    link = Link.SOFTMAX
    default_metric = "mlogloss"
    safe_max_delta_step = 4.0
    num_class: int = 2
    softmax_hessian: str = Options.softmax_hessian

    def describe(self) -> dict[str, Any]:
        return {"name": self.name, "num_class": self.num_class}  # The hessian is no part of the loss.

    @property
    def labels(self) -> Labels:
        return indices(self.num_class, "num_class")

    def _estimate_margin(self, reduce: Reduce) -> np.ndarray:
        totals = reduce(self._class_totals, add_totals)
        overall = sum(totals)
        margins = logarithms(np.array([ratio(total, overall) + _ABSENT for total in totals]))
        return margins - math.fsum(margins) / len(margins)

    def _class_totals(self, rows: Rows) -> tuple[int, ...]:
        classes = rows.labels.astype(np.uint16)
        counts = np.bincount(classes, minlength=self.num_class)
        if rows.weights is None:
            return tuple(count * ONE for count in counts.tolist())
        return tuple(map(exact_sum, np.split(rows.weights[np.argsort(classes, kind="stable")], counts.cumsum()[:-1])))

    def gradients(self, rows: Rows, constant: float, out: np.ndarray) -> None:
        work = np.empty((self.num_class + 3, 512 if self.num_class <= 48 else 128), np.float32)
        by_error = self.softmax_hessian == "error"
        softmax_gradients(rows.labels, rows.margins, rows.weights, out.reshape(self.num_class, -1), by_error, work)


@dataclass(frozen=True)
class Softmax(Softprob):
    """The response is the likeliest class."""

    name = "multi:softmax"

    def response(self, margins: np.ndarray) -> np.ndarray:
        return margins.argmax(axis=1).astype(np.float64)


@dataclass(frozen=True)
class Poisson(Objective):
    name = "count:poisson"
    link = Link.LOG
    labels = NON_NEGATIVE_LABELS
    default_metric = "poisson-nloglik"
    default_max_delta_step = safe_max_delta_step = 0.7
    max_delta_step: float = 0.7

    def gradients(self, rows: Rows, constant: float, out: np.ndarray) -> None:
        tweedie_gradients(rows.labels, rows.margins[0], rows.weights, out.ravel(), 1.0, self.max_delta_step)


@dataclass(frozen=True)
class Gamma(Objective):
    name = "reg:gamma"
    link = Link.LOG
    labels = POSITIVE_LABELS
    default_metric = "gamma-deviance"
    safe_max_delta_step = 1.0  # No step upwards is longer in any case.

    def gradients(self, rows: Rows, constant: float, out: np.ndarray) -> None:
        tweedie_gradients(rows.labels, rows.margins[0], rows.weights, out.ravel(), 2.0, 0.0)


@dataclass(frozen=True)
class Tweedie(Objective):
    name = "reg:tweedie"
    link = Link.LOG
    safe_max_delta_step = 0.5  # A leaf of zeros steps down by 1 / (2 - power) each round, however low it is.
    tweedie_variance_power: float = Options.tweedie_variance_power

    @property
    def labels(self) -> Labels:
        return POSITIVE_LABELS if self.tweedie_variance_power == 2 else NON_NEGATIVE_LABELS

    @property
    def default_metric(self) -> str:
        return f"tweedie-nloglik@{self.tweedie_variance_power}".removesuffix(".0")

    def gradients(self, rows: Rows, constant: float, out: np.ndarray) -> None:
        tweedie_gradients(rows.labels, rows.margins[0], rows.weights, out.ravel(), self.tweedie_variance_power, 0.0)


@dataclass(frozen=True)
class Custom(Objective):
    """The user's function. A saved model keeps only the number of outputs, and responds with margins."""

    name = "custom"
    objective: Callable[..., Any] | None = None
    num_class: int = 1
    search_metric: Metric | None = None

    @classmethod
    def from_options(cls, options: Options) -> Self:
        objective = cls(options.objective, options.num_class or 1)
        if not options.searches_line:
            return objective
        metric = options.eval_metric and make_metrics(options.eval_metric, objective)[-1]
        if not isinstance(metric, OnePassMetric):
            raise ValueError(
                "Line search needs a loss, which a function given as objective does not supply. Name it last in "
                "eval_metric (any built-in metric but auc and aucpr), or use optimizer='gradient' without line_search."
            )
        return replace(objective, search_metric=metric)

    def describe(self) -> dict[str, Any]:
        return {"name": self.name} | ({"num_class": self.num_class} if self.num_class > 1 else {})

    @property
    def default_metric(self) -> str:
        return "rmse" if self.num_class == 1 else "mlogloss"

    @property
    def line_search_loss(self) -> Metric:
        return self.search_metric or super().line_search_loss

    def _estimate_margin(self, reduce: Reduce) -> float:
        return 0.0

    def gradients(self, rows: Rows, constant: float, out: np.ndarray) -> None:
        assert self.objective, "A loaded model does not hold the function."
        custom_gradients(self.objective, rows, out)
