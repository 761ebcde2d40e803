import json

import numpy as np
import pytest
import scipy.sparse
import xgboost
from sklearn.metrics import log_loss, mean_squared_error

import daskboost


def problem(kind, n_rows=3000):
    """Features for us, the same for XGBoost, and labels."""
    rng = np.random.default_rng(1)
    X = rng.normal(size=(n_rows, 6)).astype(np.float32)
    X[:, 4], X[:, 5] = np.round(X[:, 4]), X[:, 5] > 0.5
    y = X[:, 0] + np.sin(2 * X[:, 1]) + X[:, 2] * X[:, 3] + 0.3 * X[:, 4] + X[:, 5] + rng.normal(size=n_rows)
    if kind == "nan":
        X[:, :5][rng.random((n_rows, 5)) < 0.25] = np.nan
        y += 2 * np.isnan(X[:, 1])
    if kind == "sparse":
        X[rng.random(X.shape) < 0.6] = 0
        X = scipy.sparse.csr_matrix(X)
    return X, y.astype(np.float32), {"missing": 0} if kind == "sparse" else {}


def splits_of(document):
    """Each tree as nested (feature, threshold, default direction, left, right), whatever its nodes' numbers."""

    def nested(tree, node):
        if tree["left_children"][node] < 0:
            return None
        children = (nested(tree, tree[side][node]) for side in ("left_children", "right_children"))
        threshold = np.float32(tree["split_conditions"][node])
        return tree["split_indices"][node], threshold, bool(tree["default_left"][node]), *children

    return [nested(tree, 0) for tree in document["learner"]["gradient_booster"]["model"]["trees"]]


@pytest.mark.filterwarnings("ignore:XGBoost's file cannot record")
@pytest.mark.parametrize("kind", ["dense", "nan", "sparse"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"weighted": True},
        {"reg_alpha": 3.0},
        {"gamma": 15.0},
        {"gamma": 1e9},
        {"max_delta_step": 1.5},
        {"monotone_constraints": "(1,-1,0,0,1,0)"},
        {"interaction_constraints": "[[0, 1], [2, 3, 4], [1, 5]]"},
        {"default_direction": "left"},
        {"default_direction": "right"},
        {"opt_dense_col": 0.5},
        {"objective": "binary:logistic"},
        {"objective": "multi:softprob", "num_class": 3},
    ],
    ids=str,
)
def test_trees_are_those_of_xgboost(kind, options, tmp_path):
    X, y, ours_only = problem(kind)
    options = {"tree_method": "exact", "max_depth": 4, "min_child_weight": 20, "base_score": 0.5} | options
    rng = np.random.default_rng(2)
    is_weighted = options.pop("weighted", False) or "objective" in options  # Without weights, classes' gains tie.
    weights = rng.uniform(0.5, 2, len(y)).astype(np.float32) if is_weighted else None
    if "objective" in options:
        y = np.digitize(y, [0, 1.5][: options.get("num_class", 2) - 1])
    ours_only |= {"softmax_hessian": "error"} if "num_class" in options else {}
    theirs = xgboost.train(options | {"nthread": 1}, xgboost.DMatrix(X, y, weight=weights), 5)
    ours = daskboost.train(X, y, sample_weight=weights, n_estimators=5, **options, **ours_only)

    expected = theirs.predict(xgboost.DMatrix(X))
    np.testing.assert_allclose(ours.predict(X), expected, rtol=1e-5, atol=1e-5)
    ours.to_xgboost(tmp_path / "model.json")
    exported = json.loads((tmp_path / "model.json").read_text())
    assert splits_of(exported) == splits_of(json.loads(theirs.save_raw("json")))


@pytest.mark.parametrize(
    ("name", "objective", "loss"),
    [
        ("higgs_sample", "binary:logistic", log_loss),
        ("adult", "binary:logistic", log_loss),
        ("california_housing", "reg:squarederror", lambda y, p: mean_squared_error(y, p) ** 0.5),
    ],
)
def test_held_out_loss_on_real_data_is_that_of_xgboost(real_data, name, objective, loss):
    frame, y = real_data(name)
    X = frame.apply(lambda column: column.cat.codes if column.dtype == "category" else column).to_numpy(np.float32)
    is_held_out = np.random.default_rng(0).random(len(y)) < 0.3
    X_train, y_train = X[~is_held_out], y[~is_held_out].to_numpy()
    options = {"tree_method": "exact", "objective": objective, "learning_rate": 0.1, "base_score": y_train.mean()}
    theirs = xgboost.train(options | {"nthread": 1}, xgboost.DMatrix(X_train, y_train), 40)
    ours = daskboost.train(X_train, y_train, n_estimators=40, **options)
    expected = loss(y[is_held_out], theirs.predict(xgboost.DMatrix(X[is_held_out])))
    assert loss(y[is_held_out], ours.predict(X[is_held_out])) == pytest.approx(expected, rel=0.005)
