"""Evaluation, stopping, callbacks, continuing, sampling and constraints, through `train`."""

import itertools
import re

import dask.array as da
import numpy as np
import pandas as pd
import pytest
from sklearn import metrics

import daskboost
from tests.reference import PLAIN

rng = np.random.default_rng(0)
X = rng.normal(size=(3000, 10))
y = X.sum(axis=1) + 2 * X[:, 0] * X[:, 1] - 2 * X[:, 2] + 2 * np.sin(3 * X[:, 2]) + 2 * rng.normal(size=len(X))
SAMPLING = {"subsample": 0.6, "colsample_bytree": 0.8, "colsample_bylevel": 0.8, "colsample_bynode": 0.8}
GROWTH = [{}, {"grow_policy": "lossguide", "max_depth": 0, "max_leaves": 40}, {"tree_method": "exact"}]


def fit(features=X, labels=y, **options):
    return daskboost.train(features, labels, **PLAIN | {"n_estimators": 5} | options)


def splits_of(model):
    return model.to_frame().dropna(subset="feature")


@pytest.mark.parametrize(
    ("objective", "labels", "references"),
    [
        ("reg:squarederror", y, {"rmse": metrics.root_mean_squared_error, "mae": metrics.mean_absolute_error}),
        ("count:poisson", np.abs(y) // 1, {"poisson-deviance": metrics.mean_poisson_deviance}),
        ("multi:softprob", np.digitize(y, [-2, 2]), {"mlogloss": metrics.log_loss}),
        (
            "binary:logistic",
            y > 0,
            {
                "logloss": metrics.log_loss,
                "auc": metrics.roc_auc_score,
                "aucpr": metrics.average_precision_score,
                "error": lambda truth, p, **weights: metrics.zero_one_loss(truth, p > 0.5, **weights),
            },
        ),
    ],
)
def test_each_evaluation_set_is_measured_as_scikit_learn_would_in_every_round(objective, labels, references):
    by_label = 2000 + np.argsort(labels[2000:], kind="stable")  # so that most chunks hold one class
    rows, weights = [np.arange(1500, 2000), by_label], [None, np.linspace(0.1, 3, 1000)]
    lazy = da.from_array(X[by_label], chunks=((100, 0, 300, 550, 50), 10)), da.from_array(labels[by_label], 130)
    model = fit(
        X[:1500],
        labels[:1500],
        objective=objective,
        eval_set=[(X[rows[0]], labels[rows[0]]), lazy],
        sample_weight_eval_set=weights,
        eval_metric=list(references),
    )
    assert list(model.history) == ["valid_0", "valid_1"]
    for i, (name, reference) in itertools.product(range(2), references.items()):
        predictions = (model.predict(X[rows[i]], n_rounds=n) for n in range(1, 6))
        expected = [reference(labels[rows[i]], each, sample_weight=weights[i]) for each in predictions]
        assert model.history[f"valid_{i}"][name] == pytest.approx(expected, abs=1e-4 if "auc" in name else 1e-6)


@pytest.mark.parametrize(("metric", "find_best"), [("logloss", np.argmin), ("auc", np.argmax)])
def test_early_stopping_follows_the_last_metric_on_the_last_set_and_keeps_the_best_round(metric, find_best):
    training, validation = (X[:600], y[:600] > 0), (X[600:], y[600:] > 0)
    options = {"objective": "binary:logistic", "eval_metric": ["error", metric], "eval_set": [training, validation]}
    model = fit(*training, n_estimators=500, early_stopping_rounds=4, **options)

    values = model.history["valid_1"][metric]
    assert model.best_iteration == find_best(values) == len(values) - 1 - 4 == model.n_rounds - 1
    shorter = fit(*training, n_estimators=model.n_rounds, objective="binary:logistic")
    np.testing.assert_array_equal(model.predict(X), shorter.predict(X))


def test_every_callback_sees_every_round_until_one_returns_true():
    seen = []
    model = fit(n_estimators=9, eval_set=[(X, y)], callbacks=[lambda progress: progress.round == 3, seen.append])
    assert model.n_rounds == 3
    assert [(progress.round, progress.n_rounds) for progress in seen] == [(1, 9), (2, 9), (3, 9)]
    assert [progress.metrics["valid_0"]["rmse"] for progress in seen] == model.history["valid_0"]["rmse"]


def test_an_error_in_a_callback_reaches_the_caller():
    with pytest.raises(ZeroDivisionError):
        fit(callbacks=[lambda progress: 1 / 0])


def test_verbose_logs_training_and_validation_values_and_leaves_the_model_alone(capsys):
    arguments = {"features": X[:2000], "labels": y[:2000], "eval_set": [(X[2000:], y[2000:])]}
    model = fit(**arguments, verbose=2)
    lines = re.findall(r"\[(\d+)\]  train rmse: (\S+)  valid_0 rmse: (\S+)\n", capsys.readouterr().out)

    assert [int(line[0]) for line in lines] == [2, 4, 5]
    errors = model.predict(X) - y
    expected = [np.sqrt(np.mean(part**2)) for part in (errors[:2000], errors[2000:])]
    assert list(map(float, lines[-1][1:])) == pytest.approx(expected, rel=1e-5)
    assert fit(**arguments).to_bytes() == model.to_bytes()
    assert capsys.readouterr() == ("", "")


@pytest.mark.parametrize("as_dataset", [False, True])
@pytest.mark.parametrize("base_margin", [None, X[:, 3] + 5])
def test_a_continued_fit_predicts_as_one_long_fit(base_margin, as_dataset, tmp_path):
    if as_dataset:
        dataset = daskboost.Dataset(X, y, base_margin=base_margin)
        data = {"features": dataset, "labels": None, "eval_set": [dataset]}
    else:
        data = {"base_margin": base_margin, "eval_set": [(X, y)], "base_margin_eval_set": [base_margin]}
    fit(**data, n_estimators=3).save(tmp_path / "first.json")
    continued, whole = fit(**data, n_estimators=2, init_model=tmp_path / "first.json"), fit(**data)

    assert continued.n_rounds == 5
    np.testing.assert_allclose(*(m.predict(X, base_margin=base_margin) for m in (continued, whole)), atol=1e-5)
    assert continued.history["valid_0"]["rmse"] == pytest.approx(whole.history["valid_0"]["rmse"][3:])


def test_each_continuation_draws_other_samples_and_records_the_given_seed():
    model = None
    for _ in range(4):
        model = fit(n_estimators=1, init_model=model, subsample=0.5, colsample_bytree=0.3, random_state=7)
    assert model.options["random_state"] == 7
    splits = splits_of(model)
    assert splits.groupby("tree")["feature"].agg(frozenset).nunique() > 1
    assert splits[splits["node"] == 0]["count"].nunique() > 1


@pytest.mark.parametrize("growth", GROWTH)
def test_each_tree_uses_its_exact_share_of_the_columns(growth):
    by_tree = splits_of(fit(colsample_bytree=0.35, n_estimators=8, **growth)).groupby("tree")["feature"]
    assert set(by_tree.nunique()) == {3}
    assert by_tree.agg(frozenset).nunique() > 4


def test_levels_sample_from_the_tree_and_nodes_from_the_level():
    splits = splits_of(fit(colsample_bytree=0.6, colsample_bylevel=0.5, colsample_bynode=0.34, max_depth=8))
    assert splits.groupby("tree")["feature"].nunique().max() == 6
    assert splits.groupby(["tree", "depth"])["feature"].nunique().max() == 3


def test_nodes_with_one_column_each_cannot_all_take_the_best():
    assert set(splits_of(fit(X, X[:, 0], max_depth=3))["feature"]) == {"f0"}
    assert splits_of(fit(X, X[:, 0], max_depth=3, colsample_bynode=0.1))["feature"].nunique() > 6


def test_each_round_draws_its_own_share_of_the_rows():
    splits = splits_of(fit(subsample=0.3, n_estimators=20))
    counts = splits[splits["node"] == 0]["count"]
    assert counts.mean() == pytest.approx(0.3 * len(X), rel=0.03)
    assert counts.nunique() > 10


@pytest.mark.usefixtures("eager_threads")
def test_samples_depend_on_the_seed_and_not_on_the_layout():
    expected = fit(**SAMPLING, random_state=1, n_jobs=1)
    for chunks, execution in [(170, {"n_jobs": 3}), (1100, {"runner": "graph"}), (3000, {"memory_limit": "300kB"})]:
        model = fit(da.from_array(X, (chunks, 4)), **SAMPLING, random_state=1, **execution)
        assert model.to_bytes() == expected.to_bytes()
    assert not np.array_equal(fit(**SAMPLING, random_state=2).predict(X), expected.predict(X))


def margins_on_a_grid(model):
    """Shape (30, 30, 30): the first three columns vary."""
    axis = np.linspace(-3, 3, 30)
    rows = pd.DataFrame(np.tile(X[0], (30**3, 1)), columns=list("abcdefghij"))
    rows[["a", "b", "c"]] = np.array(list(itertools.product(axis, repeat=3)))
    return model.predict(rows, output="margin").reshape(30, 30, 30)


def fit_table(**options):
    with_gaps = np.where(np.random.default_rng(1).random(X.shape) < 0.05, np.nan, X)
    return fit(pd.DataFrame(with_gaps, columns=list("abcdefghij")), n_estimators=25, **options)


@pytest.mark.parametrize("loss", [{}, {"objective": "binary:logistic", "labels": y > 0, "subsample": 0.7}])
@pytest.mark.parametrize("growth", GROWTH)
def test_monotone_constraints_hold_on_a_dense_grid(growth, loss):
    margins = margins_on_a_grid(fit_table(monotone_constraints={"a": 1, "c": -1}, **growth, **loss))
    rising, free, falling = (np.diff(margins, axis=axis) for axis in range(3))
    assert rising.min() >= 0 >= falling.max()
    assert min(rising.max(), -falling.min(), free.max(), -free.min()) > 0


@pytest.mark.parametrize("growth", GROWTH)
def test_columns_of_different_groups_add_up_on_a_dense_grid(growth):
    margins = margins_on_a_grid(fit_table(interaction_constraints=[["a", "c"], ["b", "d"]], **growth))

    def interaction(first, second):
        return np.abs(np.diff(np.diff(margins, axis=first), axis=second)).max()

    assert max(interaction(0, 1), interaction(1, 2)) < 1e-5
    assert interaction(0, 2) > 0.01


@pytest.mark.parametrize("memory_limit", [0.5, 4, 512, "8"])
def test_a_memory_limit_that_lacks_its_unit_is_refused(memory_limit):
    with pytest.raises(ValueError, match="memory_limit must be a size such as '2GB'"):
        fit(memory_limit=memory_limit)


def test_a_node_whose_hessians_sum_below_zero_is_not_split():
    with pytest.warns(UserWarning, match="5 of 5 rounds found no split"):
        model = fit(objective=lambda y, margin: (margin - y, -np.ones_like(y)), min_child_weight=0, base_score=0.0)
    assert not model.predict(X).any()


def test_an_evaluation_set_needs_a_base_margin_if_training_has_one():
    X = np.arange(40.0)[:, None]
    with pytest.raises(ValueError, match="base_margin_eval_set"):
        daskboost.train(X, X[:, 0], base_margin=np.ones(40), eval_set=[(X, X[:, 0])])
