"""An estimator's file, its attributes after early stopping, and MLflow."""

import io
import json

import numpy as np
import pandas as pd
import pytest

import daskboost
from daskboost import DaskBoostClassifier, DaskBoostRanker, DaskBoostRegressor
from daskboost.runtime.threads import resolve_threads

RNG = np.random.default_rng(0)
X = pd.DataFrame(RNG.normal(size=(900, 3)), columns=["a", "b", "c"])
Y = (X["a"] + RNG.normal(size=900)).to_numpy()
CODES = np.digitize(Y, [-1, 1])


def saved(estimator):
    estimator.save(file := io.BytesIO())
    return file.getvalue()


def reloaded(estimator):
    return type(estimator).load(io.BytesIO(saved(estimator)))


@pytest.mark.parametrize(
    "y",
    [
        np.array(["low", "mid", "very high é"])[CODES],
        pd.Series(CODES).map({0: "x", 1: "y", 2: "z"}),
        Y > 0,
        (CODES * 7 - 3).astype(np.int8),
        CODES * 2.0,
        np.uint64(2**64 - 3) + CODES.astype(np.uint64),
        np.datetime64("2024-01-01") + CODES,
        np.c_[Y > 0, Y > 1, Y < 2] * 1,
    ],
    ids=lambda y: str(y.dtype),
)
def test_a_classifier_keeps_its_labels(y):
    classifier = DaskBoostClassifier(n_estimators=3).fit(X, y)
    loaded = reloaded(classifier)
    np.testing.assert_array_equal(loaded.predict(X), classifier.predict(X), strict=True)
    np.testing.assert_array_equal(loaded.predict_proba(X), classifier.predict_proba(X))
    assert loaded.feature_names_in_.tolist() == ["a", "b", "c"]


def test_parameters_come_back_and_fit_the_same_model(tmp_path):
    options = {"class_weight": {0: 2, 2: 0.5}, "monotone_constraints": {0: 1}, "interaction_constraints": [("a", "b")]}
    options |= {"stopping_rule": daskboost.LowProgress(0.02, 3), "missing": -np.inf, "eval_metric": ["auc", "merror"]}
    classifier = DaskBoostClassifier(**options, callbacks=[print][:0], storage_options={"secret": "hunter2"})
    classifier.set_params(storage_options=None).fit(X, CODES, eval_set=[(X, CODES)])
    classifier.set_params(storage_options={"secret": "hunter2"}).save(tmp_path / "classifier.json")
    assert "hunter2" not in (tmp_path / "classifier.json").read_text()
    loaded = DaskBoostClassifier.load(tmp_path / "classifier.json")
    assert {name: loaded.get_params()[name] for name in options} == options
    assert loaded.best_score_ == classifier.best_score_
    assert loaded.fit(X, CODES, eval_set=[(X, CODES)]).model_.to_bytes() == classifier.model_.to_bytes()


def test_intervals_and_rankers_are_kept_and_functions_are_not():
    regressor = DaskBoostRegressor(objective="reg:quantileerror", quantile_alpha=np.array([0.1, 0.9]), n_estimators=5)
    np.testing.assert_array_equal(
        reloaded(regressor.fit(X, Y).calibrate(X, Y)).predict_interval(X), regressor.predict_interval(X)
    )
    ranker = DaskBoostRanker(n_estimators=3).fit(X, CODES, qid=np.arange(900) // 9)
    np.testing.assert_array_equal(reloaded(ranker).predict(X), ranker.predict(X))
    custom = DaskBoostRegressor(objective=lambda y, m: (m - y, np.ones_like(y)), n_estimators=3).fit(X, Y)
    np.testing.assert_array_equal(reloaded(custom).predict(X), custom.predict(X))
    with pytest.raises(ValueError, match="was not saved"):
        reloaded(custom).fit(X, Y)


def test_the_wrong_file_is_refused():
    classifier = DaskBoostClassifier(n_estimators=2).fit(X, CODES)
    content = saved(classifier)
    for read, given, message in [
        (DaskBoostRegressor.load, content, "holds a DaskBoostClassifier"),
        (daskboost.load, content, r"DaskBoostClassifier\.load"),
        (DaskBoostClassifier.load, classifier.model_.to_bytes(), r"daskboost\.load"),
        (DaskBoostClassifier.load, content[:-9], "truncated"),
        *(
            (DaskBoostClassifier.load, json.dumps(json.loads(content) | change).encode(), message)
            for change, message in [
                ({"version": 2}, "Upgrade"),
                ({"classes": {"dtype": "<i8", "values": [1]}}, "do not match"),
                ({"parameters": {"stopping_rule": {"rule": "exec", "fields": {}}}}, "inconsistent"),
                ({"model": None}, "not a daskboost model"),
            ]
        ),
    ]:
        with pytest.raises(ValueError, match=message):
            read(io.BytesIO(given))


def test_the_best_round_and_score_count_an_initial_models_rounds():
    first, sets = DaskBoostRegressor(n_estimators=2).fit(X[:600], Y[:600]), {"new": (X[600:], Y[600:])}
    assert (first.best_iteration_, first.best_score_, first.evals_result_) == (None, None, {})
    assert not hasattr(DaskBoostRegressor(), "best_iteration_")
    later = DaskBoostRegressor(early_stopping_rounds=4).fit(X[:600], Y[:600], eval_set=sets, init_model=first.model_)
    losses = later.evals_result_["new"]["rmse"]
    assert (later.best_iteration_, later.best_score_) == (2 + np.argmin(losses), min(losses))
    assert later.best_score_ == pytest.approx(np.sqrt(np.mean((later.predict(X[600:]) - Y[600:]) ** 2)))


def test_negative_jobs_count_back_from_the_cores():
    assert [resolve_threads(n_jobs, 8) for n_jobs in (None, -1, -2, -8, -99, 3)] == [8, 8, 7, 1, 1, 3]
    fitted = DaskBoostRegressor(n_jobs=-2, n_estimators=2).fit(X, Y)
    assert fitted.model_.report.workers["local"].threads == max(resolve_threads(None) - 1, 1)
    assert fitted.predict(X).shape == Y.shape


@pytest.mark.filterwarnings("ignore")
def test_mlflow_saves_and_loads_an_estimator_in_its_default_format(tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    flavour = pytest.importorskip("mlflow.sklearn")
    classifier = DaskBoostClassifier(n_estimators=3).fit(X, np.array(["x", "y", "z"])[CODES])
    expected = classifier.predict(X)
    trusted = ["daskboost.estimators.classifier.DaskBoostClassifier", "daskboost.model.model.Model"]
    flavour.save_model(classifier, tmp_path / "model", pip_requirements=[], skops_trusted_types=trusted)
    np.testing.assert_array_equal(flavour.load_model(tmp_path / "model").predict(X), expected)
