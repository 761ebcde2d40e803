"""Whether a user's metric is to rise or to fall is found out, or refused."""

import numpy as np
import pytest
import scipy.stats
from sklearn import metrics

import daskboost
from tests.boosting.support import classes_of, fit
from tests.reference import coarse_table

X, Y = coarse_table(0, n_rows=900)


def brier_score(y, p):
    return np.mean((y - p) ** 2)


def logistic(y, margin):
    p = 1 / (1 + np.exp(-margin))
    return p - y, p * (1 - p)


@pytest.mark.parametrize(
    ("objective", "y", "metric", "best"),
    [
        ("binary:logistic", Y > 1, lambda y, p: metrics.f1_score(y, p > 0.5), np.argmax),
        ("binary:logistic", Y > 1, lambda y, p: metrics.recall_score(y, p > 0.4), np.argmax),
        ("binary:logistic", Y > 1, metrics.log_loss, np.argmin),
        ("binary:logistic", Y > 1, brier_score, np.argmin),
        (logistic, Y > 1, lambda y, margin: np.mean((margin > 0) == y), np.argmax),
        ("multi:softprob", classes_of(Y, 3), lambda y, p: np.mean(p.argmax(axis=1) == y), np.argmax),
        ("multi:softmax", classes_of(Y, 3), metrics.matthews_corrcoef, np.argmax),
        ("reg:squarederror", Y, lambda y, p: scipy.stats.spearmanr(y, p).statistic, np.argmax),
        ("reg:squarederror", Y, lambda y, p: -np.mean((y - p) ** 2), np.argmax),
        ("reg:squarederror", Y, lambda y, p: abs(p.mean() - y.mean()), np.argmin),
        ("count:poisson", np.abs(Y).round(), metrics.mean_poisson_deviance, np.argmin),
    ],
)
def test_the_best_round_is_the_one_that_a_reader_of_the_metric_would_pick(objective, y, metric, best):
    options = {"objective": objective, "eval_metric": metric, "n_estimators": 10, "pruning": "best"}
    model = fit(X[:600], y[:600], eval_set=[(X[600:], y[600:])], **options)
    (values,) = model.history["valid_0"].values()
    assert model.best_iteration == best(values)
    assert np.argmin(values) != np.argmax(values)


def test_cv_finds_the_direction_too():
    options = {"objective": "binary:logistic", "n_estimators": 8, "n_folds": 2, "pruning": "best"}
    found = daskboost.cv(X, Y > 0, eval_metric=lambda y, p: -brier_score(y, p), **options)
    assert len(found) == len(daskboost.cv(X, Y > 0, eval_metric="rmse", **options)) > 1


@pytest.mark.parametrize(
    "metric", [lambda y, p: np.mean(p - y), lambda y, p: 1.0, lambda y, p: abs(np.mean(y <= p) - 0.1)]
)
def test_a_metric_with_no_evident_direction_may_be_watched_but_must_be_marked_to_decide(metric):
    fit(X, Y, eval_set=[(X, Y)], eval_metric=metric)
    with pytest.raises(ValueError, match=r"daskboost\.maximize or daskboost\.minimize"):
        fit(X, Y, eval_set=[(X, Y)], eval_metric=metric, early_stopping_rounds=2)
    model = fit(X, Y, eval_set=[(X, Y)], eval_metric=daskboost.minimize(metric), early_stopping_rounds=2)
    assert model.best_iteration == np.argmin(model.history["valid_0"]["lambda"])


def test_a_metric_that_always_fails_gives_its_own_error():
    with pytest.raises(ValueError, match="continuous"):
        fit(X, Y, eval_set=[(X, Y)], eval_metric=lambda y, p: metrics.f1_score(y, p), early_stopping_rounds=2)
