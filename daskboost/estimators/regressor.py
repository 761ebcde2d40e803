"""`DaskBoostRegressor`."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from sklearn.base import RegressorMixin
from sklearn.exceptions import NotFittedError

from daskboost.data.containers import is_cube
from daskboost.estimators.base import Arguments, Estimator, suggesting_names
from daskboost.estimators.intervals import find_widening, widened
from daskboost.estimators.scoring import concordance, r_squared
from daskboost.options import check_argument, interval


@suggesting_names
@dataclass(kw_only=True, repr=False, eq=False)
class DaskBoostRegressor(RegressorMixin, Estimator):
    """Gradient-boosted trees that predict a number, or several: targets, quantiles or an interval.

    Parameters
    ----------
    warm_start : bool
        Have `fit` keep the rounds so far, and add more up to `n_estimators`.
    **options
        See `daskboost.options.Options`, or the options page of the manual.

    Attributes
    ----------
    model_ : Model
        The trees, with their `history` and `best_iteration`.
    best_iteration_, best_score_, evals_result_
        The best round and its value of the deciding metric, or None if none was looked for, and the history.
    interval_widening_ : float
        What `calibrate` found that the outer quantiles must move apart by, on each side.
    n_features_in_, feature_names_in_, feature_importances_
        As in scikit-learn.

    Examples
    --------
    >>> X = np.random.default_rng(0).normal(size=(1000, 5))
    >>> DaskBoostRegressor().fit(X, 2 * X[:, 0]).score(X, 2 * X[:, 0]) > 0.9
    True
    """

    def _fit(self, arguments: Arguments, continues: bool) -> Self:
        if isinstance(self.objective, str) and self.objective.startswith("multi:"):
            raise ValueError(f"objective={self.objective!r} predicts classes. Use DaskBoostClassifier.")
        super()._fit(arguments, continues)
        self.__dict__.pop("interval_widening_", None)
        return self

    def calibrate(self, X: Any, y: Any, sample_weight: Any = None, *, coverage: float | None = None) -> Self:
        """Set the width of `predict_interval` on rows that were not trained on. Dask input stays where it is.

        `coverage` is the share of new rows that intervals should hold. By default it is that between the outer two
        of `quantile_alpha`.
        """
        alphas = self._alphas()
        coverage = alphas[-1] - alphas[0] if coverage is None else coverage
        check_argument("coverage", coverage, interval("(0, 1)"))
        rows = self._scored_rows(X=X, y=y, sample_weight=sample_weight)
        self.interval_widening_ = find_widening(self._predictor(X, "response"), coverage, rows)
        return self

    def predict_interval(self, X: Any, *, where: Any = None) -> Any:
        """Predict each row's lower and upper bound, of shape (n, 2), after `calibrate`. It is lazy if X is."""
        self._alphas()
        if not hasattr(self, "interval_widening_"):
            raise NotFittedError(
                "predict_interval needs calibrate(X, y) after fit, on rows that were not trained on. "
                "predict gives the quantiles as they are."
            )
        widen = functools.partial(widened, widening=self.interval_widening_)
        bounds = self._per_row(widen, self._predict(X, "response", where=where), "bound")
        return bounds.assign_coords(bound=["lower", "upper"]) if is_cube(X) else bounds

    def _alphas(self) -> list[float]:
        if not self._has_quantiles:
            raise ValueError(
                "Intervals need a fit with objective='reg:quantileerror' and at least two quantiles, such as "
                "quantile_alpha=[0.05, 0.5, 0.95]."
            )
        return self._model.output_names

    @property
    def _has_quantiles(self) -> bool:
        return self._model.output_kind == "quantile" and self._model.n_outputs > 1

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return R², computed chunk by chunk on Dask input.

        Of several targets it is the mean, and of several quantiles that of the one nearest the median. For survival it
        is the concordance index.
        """
        rows, predict = self._scored_rows(X=X, y=y, sample_weight=sample_weight), self._predictor(X, "response")
        if self._model.objective["name"] == "survival:aft":
            return concordance(self._predictor(X, "margin"), self._model.objective, rows)
        if self._has_quantiles:
            predict = functools.partial(_one_output, predict, int(np.abs(np.subtract(self._alphas(), 0.5)).argmin()))
        return r_squared(predict, rows)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags


def _one_output(predict: Callable[[Any], np.ndarray], output: int, X: Any) -> np.ndarray:
    return predict(X)[:, output]
