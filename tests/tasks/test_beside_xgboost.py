"""Models of each task go to XGBoost and come from it, and fits at its options are as good as its own."""

import numpy as np
import pytest
import xgboost

import daskboost
from daskboost.losses.catalog import objective_from
from tests.losses.blocks import divide, measure

N = 15_000
QID = np.arange(N) // 15
TASKS = {
    "targets": ({}, lambda s: s * [1e-6, 1, 1e6]),
    "labels": ({"objective": "binary:logistic"}, lambda s: (s > 1) * 1.0),
    "quantiles": ({"objective": "reg:quantileerror", "quantile_alpha": [0.1, 0.5, 0.55]}, lambda s: s[:, 0]),
    "forest of classes": (
        {"objective": "multi:softprob", "num_class": 3, "num_parallel_tree": 3, "subsample": 0.8},
        lambda s: s.argmax(axis=1),
    ),
    "survival": (
        {"objective": "survival:aft", "aft_loss_distribution": "logistic", "aft_loss_distribution_scale": 0.75},
        lambda s: np.exp(s[:, :1]) * np.where(s[:, 1:2] > 1, [1, np.inf], 1),
    ),
    "squared log": ({"objective": "reg:squaredlogerror"}, lambda s: np.exp(s[:, 0] / 2)),
    "pairwise": ({"objective": "rank:pairwise"}, lambda s: np.digitize(s[:, 0], [0, 1])),
    "map": ({"objective": "rank:map"}, lambda s: (s[:, 0] > 1) * 1),
}


def problem(task, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(N, 5)).astype(np.float32)
    options, labels_of = TASKS[task]
    y = labels_of(X[:, :3] + X[:, 2:] ** 2 / 2 + rng.normal(size=(N, 3)))
    return X, y, {"qid": QID} if "rank" in options.get("objective", "") else {}, options


def matrix(task, X, y, queries):
    labels = {"label_lower_bound": y[:, 0], "label_upper_bound": y[:, 1]} if task == "survival" else {"label": y}
    return xgboost.DMatrix(X, **labels, **queries)


def assert_close(actual, expected):
    """Each output is compared on its own scale."""
    scale = abs(expected).max(axis=(0, 2)[: expected.ndim - 1] or 0, keepdims=True)
    np.testing.assert_allclose(actual / scale, expected / scale, atol=1e-5)


@pytest.mark.parametrize("task", TASKS)
def test_an_export_predicts_the_same_there_and_back(task, tmp_path):
    X, y, queries, options = problem(task)
    model = daskboost.train(X, y, n_estimators=4, **queries, **options)
    model.to_xgboost(tmp_path / "model.json")
    booster, back = xgboost.Booster(model_file=tmp_path / "model.json"), daskboost.from_xgboost(tmp_path / "model.json")
    assert booster.num_boosted_rounds() == back.n_rounds == 4
    assert back.objective == model.objective
    assert_close(booster.inplace_predict(X), model.predict(X))
    assert_close(booster.inplace_predict(X, iteration_range=(0, 2)), model.predict(X, n_rounds=2))
    assert_close(back.predict(X), model.predict(X))


def test_rounds_of_unequal_forests_are_padded(tmp_path):
    X, y, _, _ = problem("targets")
    model = daskboost.train(X, y, n_estimators=1, num_parallel_tree=3, init_model=daskboost.train(X, y, n_estimators=2))
    model.to_xgboost(tmp_path / "model.json")
    assert_close(xgboost.Booster(model_file=tmp_path / "model.json").inplace_predict(X), model.predict(X))


@pytest.mark.parametrize("task", TASKS)
def test_an_import_predicts_and_explains_the_same_and_our_fit_is_as_good(task, tmp_path):
    (X, y, queries, options), (X_new, y_new, _, _), history = problem(task), problem(task, 1), {}
    options = options | {"max_depth": 3, "learning_rate": 0.2}
    metric = {"pairwise": "ndcg", "map": "map"}.get(task)
    held_out = matrix(task, X_new, y_new, queries)
    booster = xgboost.train(
        options | ({"eval_metric": metric} if metric else {}),
        matrix(task, X, y, queries),
        40,
        evals=[(held_out, "new")],
        evals_result=history,
        verbose_eval=False,
    )
    booster.save_model(tmp_path / "model.json")
    imported = daskboost.from_xgboost(tmp_path / "model.json")
    assert_close(imported.predict(X_new), booster.predict(held_out))
    assert_close(imported.predict(X_new, output="contributions"), booster.predict(held_out, pred_contribs=True))

    ranks = {"eval_qid": [QID], "normalize_lambdas": True, "distance_weight": True} if queries else {}
    model = daskboost.train(
        X, y, n_estimators=40, defaults="plain", eval_set=[(X_new, y_new)], **options | queries | ranks
    )
    [(name, theirs)], [ours] = history["new"].items(), model.history["valid_0"].values()
    assert list(model.history["valid_0"]) == [name]
    if task == "survival":  # XGBoost's metric does not follow the distribution, so its model is measured here.
        assert ours[-1] < 1.01 * measure(
            name, objective_from(imported.objective), divide(y_new, np.log(imported.predict(X_new)))
        )
    else:
        assert ours[-1] == pytest.approx(theirs[-1], rel=0.01)
