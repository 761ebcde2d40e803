"""Parallel trees, and the weights of columns."""

import numpy as np
import pandas as pd
import pytest
from sklearn.ensemble import RandomForestRegressor
from sklearn.metrics import mean_squared_error

import daskboost

METHODS = ["hist", "exact"]


def draw(n_rows, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n_rows, 6))
    return X, X[:, 0] * X[:, 1] + np.sin(2 * X[:, 2]) + rng.normal(size=n_rows)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("objective", ["reg:squarederror", "multi:softprob"])
def test_without_draws_a_forest_is_its_one_tree(method, objective):
    X, y = draw(1000)
    y = np.digitize(y, [-1, 1])
    options = {"objective": objective, "tree_method": method, "defaults": "plain", "n_estimators": 3}
    forest, single = (daskboost.train(X, y, num_parallel_tree=n, eval_set=[(X, y)], **options) for n in (4, 1))
    assert (forest.n_rounds, forest.n_trees) == (3, 4 * single.n_trees)
    for n_rounds in 1, 3:
        np.testing.assert_allclose(forest.predict(X, n_rounds=n_rounds), single.predict(X, n_rounds=n_rounds), 1e-6)
    np.testing.assert_allclose(*(list(model.history["valid_0"].values()) for model in (forest, single)), 1e-6)


@pytest.mark.parametrize("method", METHODS)
def test_each_tree_draws_its_own_rows_and_columns(method):
    X, y = draw(1000)
    options = {"tree_method": method, "subsample": 0.5, "colsample_bytree": 0.34, "max_depth": 4}
    model = daskboost.train(X, y, n_estimators=1, num_parallel_tree=12, eval_set=[(X, y)], **options)
    trees = [tree.nodes for tree in model.rounds[0].trees]
    assert len({nodes["count"][0] for nodes in trees}) > 6
    assert len({frozenset(nodes["feature"].tolist()) for nodes in trees}) > 4
    assert model.history["valid_0"]["rmse"] == [pytest.approx(mean_squared_error(y, model.predict(X)) ** 0.5)]
    np.testing.assert_allclose(model.predict(X[:9], output="contributions").sum(axis=1), model.predict(X[:9]), 1e-4)


def test_a_default_random_forest_is_as_good_as_scikit_learns():
    (X, y), (X_new, y_new) = draw(2000), draw(4000, 1)
    ours = daskboost.train(X, y, n_estimators=1, num_parallel_tree=50).predict(X_new)
    theirs = RandomForestRegressor(50, max_features=0.5, random_state=0).fit(X, y).predict(X_new)
    assert mean_squared_error(y_new, ours) < 1.08 * mean_squared_error(y_new, theirs)


@pytest.mark.parametrize("other", [{"dropout_rate": 0.1}, {"line_search": True}, {"compress_ensemble": True}], ids=str)
def test_options_that_take_single_trees_refuse_a_forest(other):
    with pytest.raises(ValueError, match="num_parallel_tree=2"):
        daskboost.train(*draw(100), num_parallel_tree=2, **other)


@pytest.mark.parametrize(
    ("method", "draws"),
    [("hist", "bytree"), ("hist", "bylevel"), ("hist", "bynode"), ("exact", "bytree"), ("exact", "bylevel")],
)
def test_columns_are_drawn_in_proportion_to_their_weights(method, draws):
    X, weights = draw(200)[0], np.array([8, 4, 2, 1, 1, 0])
    options = {"tree_method": method, f"colsample_{draws}": 0.2, "defaults": "plain", "max_depth": 1}
    model = daskboost.train(
        X, X.sum(axis=1), n_estimators=1, num_parallel_tree=2000, feature_weights=weights, **options
    )
    np.testing.assert_allclose(model.feature_importance("count") / 2000, weights / 16, atol=0.03)
    assert model.feature_importance("count")[5] == 0


def test_weights_go_by_name_and_must_have_an_effect():
    X, y = draw(500)
    X = pd.DataFrame(X, columns=list("abcdef"))
    given = [[1, 1, 5, 1, 0, 1], {"e": 0, "c": 5}, pd.Series({"e": 0, "c": 5})]
    assert len({daskboost.train(X, y, n_estimators=3, feature_weights=each).to_bytes() for each in given}) == 1
    assert not daskboost.train(X, y, defaults="plain", feature_weights={"a": 0}).feature_importance()[0]
    for weights, message in ({"a": 2}, "would be ignored"), ([0] * 6, "zero"), ([1], "1 entries"), ({"a": -1}, "-1"):
        with pytest.raises(ValueError, match=message):
            daskboost.train(X, y, defaults="plain", feature_weights=weights)
