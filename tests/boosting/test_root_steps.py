"""A tree with no split is one leaf, which takes the Newton step of all rows."""

import numpy as np
import pytest
import scipy.sparse

import daskboost
from tests.boosting.support import classes_of, fit
from tests.reference import coarse_table

pytestmark = pytest.mark.filterwarnings("ignore:.*found no split")
X, Y = coarse_table(0)


@pytest.mark.parametrize("columns", [X, np.zeros_like(X), scipy.sparse.csr_array(X), scipy.sparse.csr_array(X.shape)])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"tree_method": "exact"},
        {"split_shrinkage": 10},
        {"parallelism": "feature"},
        {"parallelism": "voting", "n_voters": 2, "top_k": 1},
        {"runner": "graph"},
        {"min_child_samples": 1000},
    ],
    ids=str,
)
def test_rounds_without_a_split_approach_the_mean(columns, options):
    model = fit(columns, Y, gamma=1e9, base_score=10, reg_lambda=0, learning_rate=0.5, **options)
    np.testing.assert_allclose(model.predict(X), Y.mean() + (10 - Y.mean()) / 8, rtol=1e-6)


def test_single_leaves_agree_with_xgboost_and_are_explained_and_exported(tmp_path):
    xgboost = pytest.importorskip("xgboost")
    labels = np.minimum(classes_of(Y, 6), 2)
    options = {"objective": "multi:softprob", "num_class": 3, "gamma": 1e9, "base_score": 0.0, "learning_rate": 0.3}
    model = fit(X, labels, **options, softmax_hessian="error")
    theirs = xgboost.train(options, xgboost.DMatrix(X, labels), 3)
    np.testing.assert_allclose(model.predict(X), theirs.inplace_predict(X), atol=1e-5)

    contributions = model.predict(X, output="contributions")
    assert not contributions[..., :-1].any()
    np.testing.assert_allclose(contributions[..., -1], model.predict(X, output="margin"), atol=1e-6)
    model.to_xgboost(tmp_path / "model.json")
    exported = xgboost.Booster(model_file=tmp_path / "model.json")
    np.testing.assert_allclose(exported.inplace_predict(X), model.predict(X), atol=1e-5)


@pytest.mark.parametrize("options", [{}, {"dropout_rate": 0.3}, {"optimizer": "accelerated"}], ids=str)
def test_a_fit_with_single_leaves_resumes_to_the_same_bytes(options, tmp_path):
    options = options | {"gamma": 1e9, "base_score": 10, "n_estimators": 6}
    fit(X, Y, **options, checkpoint_dir=tmp_path, callbacks=[lambda progress: progress.round == 3])
    assert fit(X, Y, **options, checkpoint_dir=tmp_path).to_bytes() == fit(X, Y, **options).to_bytes()


def test_a_custom_objective_learns_once_its_gradients_differ():
    y = 20 + X[:, 0]
    model = daskboost.train(X, y, objective=lambda y, margin: (np.clip(margin - y, -2, 2), np.ones_like(y)))
    assert np.abs(model.predict(X) - y).mean() < 0.2 * y.std()
