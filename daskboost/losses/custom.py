"""The user's own objectives and metrics. They get copies, so nothing that they do can damage training."""

import contextlib
import functools
import inspect
import math
import numbers
import operator
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from daskboost.losses.base import Metric, Reduce, Rows
from daskboost.losses.links import Link

_DOUBT = 1e-3  # Trial probabilities and means stay this far inside their range, where a user's logarithm is finite.
_NUDGE = 1e-9  # Trial predictions miss the labels by this share of their range, so that ties decide nothing.


def maximize(metric: Callable[..., float]) -> Callable[..., float]:
    """Mark a function for `eval_metric` as one whose higher values are better.

    Parameters
    ----------
    metric : callable
        ``metric(y_true, y_pred)``, optionally with a ``sample_weight`` parameter. It is not changed.

    Examples
    --------
    >>> accuracy = maximize(lambda y_true, y_pred: ((y_pred > 0.5) == y_true).mean())
    """
    return _marked(metric, higher_is_better=True)


def minimize(metric: Callable[..., float]) -> Callable[..., float]:
    """Mark a function for `eval_metric` as one whose lower values are better. See `maximize`.

    Examples
    --------
    >>> coverage_gap = minimize(lambda y_true, y_pred: abs((y_true <= y_pred).mean() - 0.9))
    """
    return _marked(metric, higher_is_better=False)


def _marked(metric: Callable[..., float], higher_is_better: bool) -> Callable[..., float]:
    marked = functools.partial(metric)
    vars(marked).update(higher_is_better=higher_is_better, __name__=_name_of(metric))
    return marked


def _name_of(function: Any) -> str:
    if hasattr(function, "__name__"):
        return function.__name__.strip("<>")
    return _name_of(function.func) if isinstance(function, functools.partial) else type(function).__name__


def _counted(rows: Rows) -> tuple[np.ndarray | slice, np.ndarray, np.ndarray]:
    """Return which rows have weight, and copies of their labels and margins, with the rows along the first axis."""
    kept = slice(None) if rows.weights is None or rows.weights.all() else rows.weights > 0
    return kept, rows.labels.T[kept].copy(), rows.margins.T[kept].copy()


def custom_gradients(function: Callable[..., Any], rows: Rows, out: np.ndarray) -> None:
    """Call the user's objective on the rows that have weight, and check and weight its result into `out`."""
    kept, labels, margins = _counted(rows)
    if len(labels) < rows.n_rows:
        out[:] = 0
    if not len(labels):
        return
    margins = margins[:, 0] if len(out) == 1 else margins
    shape, is_gap = margins.shape, np.isnan(labels) if rows.has_gaps else None
    returned = function(labels, margins)
    if not isinstance(returned, tuple | list) or len(returned) != 2:
        raise ValueError(f"objective must return the pair (gradient, hessian), but returned {type(returned).__name__}.")
    weights = 1.0 if rows.weights is None else rows.weights[kept]
    for position, kind in enumerate(["gradient", "hessian"]):
        values = np.asarray(returned[position])
        if values.shape != shape or values.dtype.kind not in "biuf":
            raise ValueError(
                f"objective must return a {kind} of numbers with the margin's shape {shape}, but returned "
                f"{values.dtype} of shape {values.shape}. It is called on one part of the rows at a time."
            )
        values = values if is_gap is None else np.where(is_gap, 0, values)
        with np.errstate(over="ignore"):
            weighted = (values.T.astype(np.float64) * weights).astype(np.float32)
        if not np.isfinite(weighted).all():
            raise ValueError(f"objective returned a {kind} that is NaN, infinite or too large for float32.")
        out[:, kept, position] = weighted


def _gather(rows: Rows) -> list[tuple[int, np.ndarray, np.ndarray, np.ndarray]]:
    kept, labels, margins = _counted(rows)
    weights = np.ones(len(labels)) if rows.weights is None else rows.weights[kept].copy()
    return [(rows.first_row, labels, margins, weights)]


def _gathered(reduce: Reduce) -> list[np.ndarray]:
    """Return the labels, (n_rows, n_outputs) margins and weights of all rows that have weight, in order."""
    parts = sorted(reduce(_gather, operator.add), key=operator.itemgetter(0))
    return [np.concatenate(column) for column in list(zip(*parts, strict=True))[1:]]


def _trial_margins(
    labels: np.ndarray, n_outputs: int, n_classes: int, link: Link | None
) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """Return some (n_rows, n_outputs) margins that predict the labels all but perfectly, and some that do badly."""
    if n_classes > 1:
        perfect = -math.log(_DOUBT) * (labels[:, None] == np.arange(n_classes))
        return [perfect], [np.roll(perfect, 1, axis=1)]
    table = labels.reshape(len(labels), -1)
    if table.shape[1] > n_outputs:  # The bounds of a time.
        table = np.where((table[:, :1] == 0) & (table[:, 1:] < np.inf), table[:, 1:], table[:, :1])
    table = np.where(np.isnan(table), np.fmin.reduce(table, axis=0), table)
    good, bad = zip(*(_trials_of(own, link) for own in np.broadcast_to(table, (len(table), n_outputs)).T), strict=True)
    return list(np.concatenate(good, axis=2)), list(np.concatenate(bad, axis=2))


def _trials_of(labels: np.ndarray, link: Link | None) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """Return the good and the bad margins of one output, each of shape (n_rows, 1)."""
    # A custom objective's margins for two classes are read as logits, and others as being on the labels' scale.
    scale = link or (Link.LOGIT if np.isin(labels, (0, 1)).all() else Link.IDENTITY)
    if scale is Link.LOGIT:
        labels = np.clip(labels, _DOUBT, 1 - _DOUBT)
    elif scale is Link.LOG:
        labels = np.where(labels > 0, labels, _DOUBT * labels.min(where=labels > 0, initial=1.0))
    perfect = scale.margin(labels)[:, None]
    order, opposite = np.argsort(labels, kind="stable"), np.empty_like(perfect)
    opposite[order] = perfect[order[::-1]]
    # On an unknown scale a constant may well beat the labels themselves, but their opposite order cannot.
    constants = [np.full_like(perfect, end) for end in (perfect.min(), perfect.max())] if link else []
    nudge = _NUDGE * np.ptp(perfect)
    return [perfect + nudge, perfect - nudge], [opposite, *constants]


@dataclass
class CustomMetric(Metric):
    """A function of all rows at once, which are gathered to the driver for it."""

    function: Callable[..., float]
    response: Callable[[np.ndarray], np.ndarray]
    link: Link | None  # The objective's, or None if that is the user's own.
    n_classes: int

    @classmethod
    def of(
        cls,
        function: Callable[..., float],
        response: Callable[[np.ndarray], np.ndarray],
        link: Link | None,
        n_classes: int,
    ) -> CustomMetric:
        name = _name_of(function)
        # scikit-learn ends a name in "_score" exactly when higher is better.
        higher_is_better = bool(getattr(function, "higher_is_better", name.endswith("_score")))
        return cls(name, function, response, link, n_classes, higher_is_better=higher_is_better)

    def evaluate(self, reduce: Reduce) -> float:
        return self._value(*_gathered(reduce))

    def find_direction(self, reduce: Reduce) -> bool:
        """Unless the function is marked, see whether it rates perfect predictions above bad ones or below them."""
        if hasattr(self.function, "higher_is_better"):
            return self.higher_is_better
        labels, margins, weights = _gathered(reduce)
        good, bad = (
            [self._trial_value(labels, trial, weights) for trial in trials]
            for trials in _trial_margins(labels, margins.shape[1], self.n_classes, self.link)
        )
        leads = np.array([one - other for one in good for other in bad])
        rounding = 1e-6 * np.abs(leads[np.isfinite(leads)]).max(initial=0.0)
        is_above, is_below = bool((leads > rounding).any()), bool((leads < -rounding).any())
        if is_above != is_below:
            return is_above
        if self.higher_is_better:  # Its name says so.
            return True
        self._value(labels, margins, weights)  # If it fails on any input, its own error says more.
        raise ValueError(
            f"eval_metric {self.name!r} decides which round is best, but it rates perfect predictions neither above "
            "nor below bad ones, so its direction is unknown. Wrap it in daskboost.maximize or daskboost.minimize."
        )

    def _trial_value(self, labels: np.ndarray, margins: np.ndarray, weights: np.ndarray) -> float:
        """Return the value, or NaN where it is undefined, as a correlation is for constant predictions."""
        with warnings.catch_warnings(action="ignore"), contextlib.suppress(ValueError, ArithmeticError):
            return self._value(labels.copy(), margins, weights.copy())
        return math.nan

    def _value(self, labels: np.ndarray, margins: np.ndarray, weights: np.ndarray) -> float:
        takes_weights = inspect.signature(self.function).parameters.get("sample_weight")
        weighted = takes_weights and (takes_weights.default is takes_weights.empty or (weights != 1).any())
        value = self.function(labels, self.response(margins), **({"sample_weight": weights} if weighted else {}))
        if not isinstance(value[()] if isinstance(value, np.ndarray) else value, numbers.Real):
            raise ValueError(f"eval_metric {self.name!r} must return one number, but returned {value!r:.80}.")
        return float(value)
