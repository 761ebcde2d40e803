"""A y of several columns: targets, and labels."""

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pytest
import scipy.sparse
import xarray as xr
from sklearn.metrics import accuracy_score, log_loss, r2_score, roc_auc_score
from sklearn.model_selection import cross_val_predict, cross_val_score

import daskboost
from daskboost import DaskBoostClassifier, DaskBoostRegressor

N, NAMES = 3000, ["small", "usual", "large"]
FEW = {"n_estimators": 6}


@pytest.fixture(scope="module")
def table():
    rng = np.random.default_rng(0)
    X = rng.integers(20, size=(N, 7)) * 1.0  # Any half of the rows gives the same bins.
    signal = np.stack([np.sin(X[:, 0] / 3), X[:, 1] * X[:, 2] / 100, X[:, 3] % 2], axis=1)
    return X, signal + rng.normal(size=(N, 3)) * [0.1, 1, 0.3]


def separately(X, Y, **options):
    rows = ~np.isnan(Y.T)
    return np.stack(
        [daskboost.train(X[own], y[own], **options).predict(X) for own, y in zip(rows, Y.T, strict=True)], 1
    )


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"defaults": "plain", "reg_alpha": 0.1, "monotone_constraints": {1: 1}},
        {"objective": "reg:absoluteerror"},
        {"objective": "reg:quantileerror", "quantile_alpha": 0.8},
        {"categorical_features": [3]},
        {"gain_confidence_level": 0.9},
        {"num_parallel_tree": 2},
        {"tree_method": "exact"},
    ],
    ids=str,
)
def test_targets_of_any_scales_get_the_models_of_separate_fits(table, options):
    X, Y = table[0], table[1] * [1e-6, 1, 1e6]
    np.testing.assert_array_equal(
        daskboost.train(X, Y, **FEW, **options).predict(X), separately(X, Y, **FEW, **options)
    )


def test_sparse_rows_and_weights_do_too(table):
    X, Y = scipy.sparse.csr_array(table[0] * (table[0] > 12)), table[1] * [1e-6, 1, 1e6]
    options = FEW | {"sample_weight": np.arange(N) % 4}
    np.testing.assert_allclose(daskboost.train(X, Y, **options).predict(X), separately(X, Y, **options), 1e-6)


@pytest.mark.parametrize("objective", ["binary:logistic", "count:poisson", "reg:tweedie", "reg:squaredlogerror"])
def test_other_objectives_do_too(table, objective):
    X, Y = table[0], (table[1] > 0.7) * 1.0 * (1 if "binary" in objective else np.array([1, 10, 1000]))
    options = FEW | {"objective": objective}
    np.testing.assert_allclose(daskboost.train(X, Y, **options).predict(X), separately(X, Y, **options), 1e-5)


@pytest.mark.parametrize("options", [{}, {"objective": "reg:absoluteerror"}, {"tree_method": "exact"}], ids=str)
def test_a_row_serves_the_targets_that_it_has(table, options):
    X, Y = table[0], np.where(np.random.default_rng(1).random((N, 3)) < [0.5, 0.1, 0.3], np.nan, table[1])
    with pytest.raises(ValueError, match=r"NaN in row.*missing_labels='drop'"):
        daskboost.train(X, Y, **options)
    model = daskboost.train(X, Y, missing_labels="drop", eval_set=[(X, Y)], eval_metric="mae", **FEW, **options)
    np.testing.assert_allclose(model.predict(X), separately(X, Y, **FEW, **options), atol=1e-6)
    assert [tree.nodes["count"][0] for tree in model.rounds[0].trees] == (~np.isnan(Y)).sum(axis=0).tolist()
    assert model.history["valid_0"]["mae"][-1] == pytest.approx(np.nanmean(abs(model.predict(X) - Y)))


def test_a_custom_objective_and_metric_see_all_targets_at_once(table):
    X, Y = table[0], table[1] * [1e-6, 1, 1e6]
    Y[::3, 0] = np.nan

    def worst(y, predicted):
        return np.nanmax(abs(y - predicted)[:, 1])

    options = FEW | {"missing_labels": "drop", "base_score": 0.0, "defaults": "plain", "eval_set": [(X, Y)]}
    model = daskboost.train(
        X, Y, objective=lambda y, m: (m - y, np.ones_like(m)), eval_metric=worst, early_stopping_rounds=3, **options
    )
    np.testing.assert_array_equal(model.predict(X), daskboost.train(X, Y, **options).predict(X))
    assert model.history["valid_0"]["worst"][-1] == pytest.approx(worst(Y, model.predict(X)))


def test_any_container_gives_the_same_model_and_keeps_the_names(table, tmp_path):
    X, Y = table
    frame, cube = pd.DataFrame(Y, columns=NAMES), xr.DataArray(X.reshape(30, 100, 7), dims=("a", "b", "column"))
    targets = xr.DataArray(Y.reshape(30, 100, 3), dims=("a", "b", "crop"), coords={"crop": NAMES})
    expected = daskboost.train(X, frame, **FEW)
    assert expected.output_names == NAMES
    daskboost.Dataset(X, frame, store=tmp_path / "store")
    for given in [
        (X, pl.from_pandas(frame)),
        (da.from_array(X, (700, 3)), dd.from_pandas(frame, npartitions=4)),
        (cube.chunk(a=7), targets.transpose("crop", ...).chunk(b=30)),
        (cube, targets.to_dataset("crop")),
        (daskboost.Dataset.open(tmp_path / "store"),),
        (daskboost.Dataset(X, Y[:, 0]).with_targets(frame),),
    ]:
        assert daskboost.train(*given, **FEW).to_bytes() == expected.to_bytes()
    unnamed = daskboost.train(X, da.from_array(Y, (999, 2)), **FEW)
    assert unnamed.output_names == [0, 1, 2]
    np.testing.assert_array_equal(unnamed.predict(da.from_array(X, (700, 7))), expected.predict(X))

    loaded = daskboost.Model.from_bytes(expected.to_bytes())
    assert list(loaded.predict_frame(pd.DataFrame(X))) == [f"prediction_{name}" for name in NAMES]
    np.testing.assert_array_equal(loaded.predict(cube).sel(target="large").values.ravel(), expected.predict(X)[:, 2])
    assert loaded.predict(cube, output="contributions").dims == ("a", "b", "target", "feature")


def test_later_labels_are_matched_by_name(table, tmp_path):
    X, frame = table[0], pd.DataFrame(table[1], columns=NAMES)
    frame.iloc[::5, 1] = np.nan
    options, mixed = FEW | {"missing_labels": "drop"}, frame[["large", "small", "usual"]]
    first = daskboost.train(X, frame, eval_set=[(X, frame), (X, mixed), (X, pl.from_pandas(mixed))], **options)
    assert first.history["valid_0"] == first.history["valid_1"] == first.history["valid_2"]
    continued = [daskboost.train(X, y, init_model=first, **options).to_bytes() for y in (frame, mixed)]
    assert continued[0] == continued[1]
    data = daskboost.Dataset(X[:2000], frame[:2000], store=tmp_path / "store", missing_labels="drop")
    data.append(X[2000:], mixed[2000:])
    np.testing.assert_array_equal(daskboost.train(data, **FEW).predict(X), first.predict(X))
    estimator = DaskBoostRegressor(**options).fit(X, frame)
    assert estimator.score(X, mixed) == estimator.score(X, frame)
    with pytest.raises(ValueError, match="lacks the target 'usual'"):
        daskboost.train(X, frame, eval_set=[(X, frame[["small", "large"]])], **options)
    with pytest.raises(ValueError, match="init_model has the targets"):
        daskboost.train(daskboost.Dataset(X, mixed, missing_labels="drop"), init_model=first)


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        (lambda Y: Y > 0, {"objective": "multi:softprob"}, "3 columns.*binary:logistic"),
        (lambda Y: Y > 0, {"objective": "rank:ndcg", "qid": np.arange(N) // 10}, "3 columns"),
        (lambda Y: Y, {"objective": "reg:quantileerror", "quantile_alpha": [0.1, 0.9]}, "several quantiles"),
        (lambda Y: Y * [1, np.nan, 1], {"missing_labels": "drop"}, "Column 1 of y has no label"),
        (lambda Y: Y[:, :2] + [0, np.inf], {}, "finite numbers"),
        (lambda Y: Y + np.inf, {}, "infinity in row 0"),
        (lambda Y: Y, {"eval_set": [(np.zeros((5, 7)), np.zeros(5))]}, "3 column.*eval_set.0.'s y has 1"),
        (lambda Y: Y, {"eval_metric": "mlogloss"}, "does not suit"),
        (lambda Y: Y[:, :, None], {}, "shape"),
    ],
)
def test_what_cannot_be_fitted_is_refused(table, change, options, message):
    with pytest.raises(ValueError, match=message):
        daskboost.train(table[0], change(table[1]), **options)


def test_cv_and_the_search_take_several_targets(table):
    X, Y = table
    scores, predicted = daskboost.cv(X, Y, folds=np.arange(N) % 2, return_predictions=True, **FEW)
    np.testing.assert_allclose(predicted[::2], daskboost.train(X[1::2], Y[1::2], **FEW).predict(X[::2]), atol=1e-12)
    assert scores["test-rmse-mean"].iloc[-1] == pytest.approx(np.sqrt(np.mean((predicted - Y) ** 2)), 1e-3)
    assert r2_score(Y[2000:], daskboost.train(X[:2000], Y[:2000], n_estimators="auto").predict(X[2000:])) > 0.65


def test_each_target_is_explained_apart(table):
    X, frame = table[0], pd.DataFrame(table[1] * [1e-6, 1, 1e6], columns=NAMES)
    estimator = DaskBoostRegressor(n_estimators=20).fit(X, frame)
    model = estimator.model_
    np.testing.assert_allclose(model.predict(X[:50], output="contributions").sum(axis=2), model.predict(X[:50]), 1e-4)
    assert [model.feature_importance(output=name).argmax() for name in ("small", "large")] == [0, 3]
    np.testing.assert_allclose(estimator.feature_importances_[[0, 3]], 1 / 3, atol=0.02)
    assert model.plot_tree(2).get_title() == "tree 2, for target large"
    weights = np.arange(N) % 3
    expected = r2_score(frame, estimator.predict(X), sample_weight=weights)
    assert estimator.score(da.from_array(X, (700, 7)), frame, weights) == pytest.approx(expected)


@pytest.mark.parametrize("n_labels", [2, 3])
def test_a_classifier_predicts_several_labels(table, n_labels):
    X, Y = table[0], pd.DataFrame(table[1] > 0.5, columns=NAMES).iloc[:, :n_labels]
    classifier = DaskBoostClassifier(eval_metric=["logloss", "auc"], **FEW).fit(X, Y, eval_set={"own": (X, Y)})
    lazy, chances = da.from_array(X, (700, 7)), classifier.predict_proba(X)
    np.testing.assert_allclose(chances, separately(X, Y.to_numpy(float), objective="binary:logistic", **FEW), 1e-5)
    np.testing.assert_array_equal(classifier.predict(lazy), classifier.decision_function(X) > 0)
    assert classifier.score(lazy, Y) == pytest.approx(accuracy_score(Y, chances > 0.5))
    history = classifier.model_.history["own"]
    assert history["auc"][-1] == pytest.approx(roc_auc_score(Y, chances), abs=1e-4)
    assert history["logloss"][-1] == pytest.approx(log_loss(Y.to_numpy().ravel(), chances.ravel()))
    np.testing.assert_array_equal(classifier.predict_frame(pd.DataFrame(X))["probability_usual"], chances[:, 1])
    cube = xr.DataArray(X, dims=("row", "column")).chunk(row=999)
    np.testing.assert_array_equal(classifier.predict_proba(cube).sel(target="usual"), chances[:, 1])
    if n_labels > 2:  # scikit-learn's scorers take two labels for two classes.
        assert cross_val_score(classifier, X, Y, cv=2, scoring="roc_auc", error_score="raise").min() > 0.75
    assert cross_val_predict(classifier, X, Y * 1, cv=2, method="predict_proba").shape == Y.shape
    assert classifier.partial_fit(X, Y).model_.n_rounds == 12
    with pytest.raises(ValueError, match="not as many"):
        classifier.partial_fit(X, Y["small"])
