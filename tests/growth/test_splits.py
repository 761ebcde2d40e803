import numpy as np
import pytest
import scipy.sparse

import daskboost
from tests.reference import PLAIN, Learner, coarse_table

SETTINGS = [
    {},
    {"reg_alpha": 2.0, "reg_lambda": 5.0},
    {"gamma": 4.0},
    {"max_delta_step": 0.7, "min_child_samples": 15},
    {"min_child_weight": 12.0},
    {"min_child_samples": 25, "reg_lambda": 0.0},
    {"max_leaves": 6},
    {"grow_policy": "lossguide", "max_depth": 0, "max_leaves": 23},
    {"grow_policy": "lossguide", "max_depth": 3, "max_leaves": 7},
    {"grow_policy": "lossguide", "max_depth": 0, "max_leaves": 0, "min_child_samples": 20},
]


@pytest.mark.parametrize("logistic", [False, True])
@pytest.mark.parametrize(("seed", "setting"), list(enumerate(SETTINGS)))
def test_trees_match_a_numpy_learner(seed, setting, logistic):
    X, y = coarse_table(seed)
    y = 1 / (1 + np.exp(-y)) if logistic else y
    weights = np.random.default_rng(seed).uniform(0.5, 4, len(y)) if logistic or seed % 2 else None
    options = PLAIN | {"max_depth": 4} | setting
    loss = {"objective": "binary:logistic", "base_score": 0.5} if logistic else {"base_score": 0.0}

    model = daskboost.train(X, y, sample_weight=weights, n_estimators=3, **loss, **options)

    expected = Learner(**options).margins(X, y, 3, weights=1.0 if weights is None else weights, logistic=logistic)
    np.testing.assert_allclose(model.predict(X, output="margin"), expected, atol=1e-5)


def test_nodes_record_the_sums_of_their_rows():
    X, y = coarse_table(0)
    weights = np.random.default_rng(0).uniform(0.5, 2, len(y))
    model = daskboost.train(X, y, sample_weight=weights, n_estimators=1, base_score=0.0, **PLAIN)
    nodes, leaves = model.rounds[0].trees[0].nodes, model.predict(X, output="leaf")[:, 0]
    is_leaf = nodes["left"] < 0

    np.testing.assert_array_equal(nodes["count"][is_leaf], np.bincount(leaves, minlength=len(nodes))[is_leaf])
    np.testing.assert_allclose(nodes["cover"][is_leaf], np.bincount(leaves, weights, len(nodes))[is_leaf], rtol=1e-6)
    assert nodes["gain"][0] == pytest.approx(Learner().best_split(X, -weights * y, weights)[0], rel=1e-6)


@pytest.mark.parametrize("setting", [SETTINGS[0], SETTINGS[7], {"colsample_bytree": 0.4, "subsample": 0.6}])
@pytest.mark.usefixtures("eager_threads")
def test_pool_size_memory_and_threads_never_change_the_model(setting):
    X, y = coarse_table(1, n_rows=9000, n_columns=40)
    X[:, 20:] += np.random.default_rng(0).random((len(X), 20))
    options = PLAIN | setting | {"n_estimators": 4}
    expected = daskboost.train(X, y, n_jobs=1, **options).to_bytes()
    for execution in [
        {"histogram_pool_size": 2},
        {"histogram_pool_size": 5, "n_jobs": 3},
        {"n_jobs": 7},
        {"runner": "graph"},
        {"memory_limit": "2MB"},
        {"memory_limit": "300kB"},  # Not one whole histogram fits.
    ]:
        assert daskboost.train(X, y, **options, **execution).to_bytes() == expected, execution


@pytest.mark.parametrize("setting", [SETTINGS[0], SETTINGS[7], {"colsample_bytree": 0.5, "subsample": 0.7}])
def test_sparse_and_dense_forms_give_one_model(setting):
    X, y = coarse_table(2, n_rows=3000, n_columns=12)
    X[np.random.default_rng(0).random(X.shape) < np.linspace(0.1, 0.99, 12)] = 0
    sparse, options = scipy.sparse.csr_array(X), PLAIN | setting | {"n_estimators": 5}
    models = [daskboost.train(form, y, eval_set=[(other, y)], **options) for form, other in [(X, sparse), (sparse, X)]]
    assert models[0].to_bytes() == models[1].to_bytes()


def test_each_class_gets_the_tree_of_its_own_gradients():
    X, score = coarse_table(3)
    y = np.digitize(score, [-1, 0, 1])
    options = PLAIN | {"grow_policy": "lossguide", "max_leaves": 6, "min_child_weight": 0.0, "min_child_samples": 20}
    weights = np.random.default_rng(0).uniform(1, 2, len(y))
    model = daskboost.train(X, y, sample_weight=weights, objective="multi:softprob", n_estimators=1, **options)

    p = np.exp(model.base_margin) / np.exp(model.base_margin).sum()
    added = model.predict(X, output="margin") - model.base_margin
    for k in range(4):
        expected = Learner(**options).tree(X, weights * (p[k] - (y == k)), weights * 2 * p[k] * (1 - p[k]))
        np.testing.assert_allclose(added[:, k], expected, atol=1e-5)


def test_leaf_wise_growth_takes_few_exchanges(monkeypatch):
    from daskboost.runners.graph import LocalGraphRunner

    steps, run = [], LocalGraphRunner.run
    monkeypatch.setattr(LocalGraphRunner, "run", lambda runner, step: steps.append(step) or run(runner, step))
    X, y = coarse_table(4, n_rows=30_000)
    options = PLAIN | {"grow_policy": "lossguide", "max_depth": 0, "max_leaves": 255}
    model = daskboost.train(X, y, n_estimators=1, runner="graph", **options)
    assert len(model.rounds[0].trees[0].nodes) == 2 * 255 - 1
    assert 8 < len(steps) < 45


def test_rows_of_weight_zero_are_as_good_as_absent():
    X, y = coarse_table(5)
    keep = np.random.default_rng(0).random(len(y)) < 0.7
    options = PLAIN | {"n_estimators": 4, "min_child_samples": 10}
    weighted = daskboost.train(X, y, sample_weight=keep * 1.0, **options)
    np.testing.assert_allclose(weighted.predict(X[keep]), daskboost.train(X[keep], y[keep], **options).predict(X[keep]))


def test_a_round_without_a_split_adds_one_leaf():
    X, y = np.ones((50, 2)), np.arange(50.0)
    with pytest.warns(UserWarning, match="3 of 3 rounds"):
        model = daskboost.train(X, y, n_estimators=3)
    assert (model.n_rounds, model.n_trees) == (3, 3)
    np.testing.assert_allclose(model.predict(X), y.mean())
    with pytest.raises(ValueError, match="allow_empty_trees"):
        daskboost.train(X, y, allow_empty_trees=False)
