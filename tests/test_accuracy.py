"""Held-out loss on the real tables, beside XGBoost and LightGBM at matched options."""

from functools import partial

import lightgbm
import numpy as np
import pytest
import xgboost
from sklearn import metrics

import daskboost
from tests.reference import PLAIN

ROUNDS, DEPTH, LEARNING_RATE = 60, 6, 0.1

# By table: our objective, LightGBM's, the loss, and the number of splits to average over.
TABLES = {
    "flights": ("binary:logistic", "binary", metrics.log_loss, 1),
    "adult": ("binary:logistic", "binary", metrics.log_loss, 3),
    "higgs_sample": ("binary:logistic", "binary", metrics.log_loss, 5),
    "california_housing": ("reg:squarederror", "regression", metrics.root_mean_squared_error, 3),
    "letter": ("multi:softprob", "multiclass", metrics.log_loss, 1),
    "insurance_counts": ("count:poisson", "poisson", metrics.mean_poisson_deviance, 1),
    "insurance_amounts": ("reg:tweedie", "tweedie", partial(metrics.mean_tweedie_deviance, power=1.5), 1),
}


def by_daskboost(X, y, held_out, objective):
    options = PLAIN | {"max_depth": DEPTH, "learning_rate": LEARNING_RATE, "n_estimators": ROUNDS}
    return daskboost.train(X, y, objective=objective, **options).predict(held_out)


def by_xgboost(X, y, held_out, objective):
    options = {"objective": objective, "max_depth": DEPTH, "learning_rate": LEARNING_RATE, "nthread": 1}
    options |= {"num_class": y.nunique()} if objective == "multi:softprob" else {}
    data = xgboost.QuantileDMatrix(X, y, enable_categorical=True, nthread=1)
    return xgboost.train(options, data, ROUNDS).inplace_predict(held_out)


def by_lightgbm(X, y, held_out, objective):
    options = {"objective": objective, "max_depth": DEPTH, "num_leaves": 2**DEPTH, "min_child_samples": 1}
    scale = 1.0  # LightGBM's hessians over XGBoost's
    if objective == "multiclass":
        options["num_class"], scale = y.nunique(), y.nunique() / (y.nunique() - 1) / 2
    options |= {"learning_rate": LEARNING_RATE * scale, "reg_lambda": scale, "min_child_weight": scale}
    booster = lightgbm.train(options | {"n_jobs": 1, "verbose": -1}, lightgbm.Dataset(X, y), ROUNDS)
    return booster.predict(held_out, num_threads=1)


@pytest.mark.parametrize("name", TABLES)
def test_held_out_loss_is_within_a_percent_of_the_better_peer(real_data, name):
    objective, lightgbm_objective, loss, n_splits = TABLES[name]
    X, y = real_data(name)
    learners = [(by_daskboost, objective), (by_xgboost, objective), (by_lightgbm, lightgbm_objective)]
    losses = []
    for seed in range(n_splits):
        out = np.random.default_rng(seed).random(len(y)) < 0.25
        losses.append([loss(y[out], learn(X[~out], y[~out], X[out], named)) for learn, named in learners])
    ours, *peers = np.mean(losses, axis=0)
    assert ours <= 1.01 * min(peers)
