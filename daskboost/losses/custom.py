"""The user's own objectives and metrics. They get copies, so nothing that they do can damage training."""

import functools
import inspect
import numbers
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from daskboost.losses.metric import Metric
from daskboost.losses.rows import Reduce, Rows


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
    marked = functools.partial(metric)
    vars(marked).update(higher_is_better=True, __name__=_name_of(metric))
    return marked


def _name_of(function: Any) -> str:
    if hasattr(function, "__name__"):
        return function.__name__.strip("<>")
    return _name_of(function.func) if isinstance(function, functools.partial) else type(function).__name__


def _counted(rows: Rows) -> tuple[np.ndarray | slice, np.ndarray, np.ndarray]:
    """Which rows have weight, and copies of their labels and (n_rows, n_outputs) margins."""
    kept = slice(None) if rows.weights is None or rows.weights.all() else rows.weights > 0
    return kept, rows.labels[kept].copy(), rows.margins.T[kept].copy()


def custom_gradients(function: Callable[..., Any], rows: Rows, out: np.ndarray) -> None:
    kept, labels, margins = _counted(rows)
    if len(labels) < len(rows.labels):
        out[:] = 0
    if not len(labels):
        return
    margins = margins[:, 0] if len(out) == 1 else margins
    shape = margins.shape
    pair = function(labels, margins)
    if not isinstance(pair, tuple | list) or len(pair) != 2:
        raise ValueError(f"objective must return the pair (gradient, hessian), but returned {type(pair).__name__}.")
    weights = 1.0 if rows.weights is None else rows.weights[kept]
    for position, kind in enumerate(["gradient", "hessian"]):
        values = np.asarray(pair[position])
        if values.shape != shape or values.dtype.kind not in "biuf":
            raise ValueError(
                f"objective must return a {kind} of numbers with the margin's shape {shape}, but returned "
                f"{values.dtype} of shape {values.shape}. It is called on one part of the rows at a time."
            )
        with np.errstate(over="ignore"):
            weighted = (values.T.astype(np.float64) * weights).astype(np.float32)
        if not np.isfinite(weighted).all():
            raise ValueError(f"objective returned a {kind} that is NaN, infinite or too large for float32.")
        out[:, kept, position] = weighted


def _gather(rows: Rows) -> list[tuple[int, np.ndarray, np.ndarray, np.ndarray]]:
    kept, labels, margins = _counted(rows)
    weights = np.ones(len(labels)) if rows.weights is None else rows.weights[kept].copy()
    return [(rows.first_row, labels, margins, weights)]


@dataclass
class CustomMetric(Metric):
    """A function of all rows at once, which are gathered to the driver for it."""

    function: Callable[..., float]
    response: Callable[[np.ndarray], np.ndarray]

    @classmethod
    def of(cls, function: Callable[..., float], response: Callable[[np.ndarray], np.ndarray]) -> "CustomMetric":
        name = _name_of(function)
        # scikit-learn ends a name in "_score" exactly when higher is better.
        higher_is_better = bool(getattr(function, "higher_is_better", name.endswith("_score")))
        return cls(name, function, response, higher_is_better=higher_is_better)

    def evaluate(self, reduce: Reduce) -> float:
        parts = sorted(reduce(_gather, operator.add), key=operator.itemgetter(0))
        labels, margins, weights = (np.concatenate(column) for column in list(zip(*parts, strict=True))[1:])
        takes_weights = inspect.signature(self.function).parameters.get("sample_weight")
        weighted = takes_weights and (takes_weights.default is takes_weights.empty or (weights != 1).any())
        value = self.function(labels, self.response(margins), **({"sample_weight": weights} if weighted else {}))
        if not isinstance(value[()] if isinstance(value, np.ndarray) else value, numbers.Real):
            raise ValueError(f"eval_metric {self.name!r} must return one number, but returned {value!r:.80}.")
        return float(value)
