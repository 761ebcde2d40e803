import copy
import pickle

import dask.array as da
import dask.dataframe as dd
import dask_ml.model_selection
import dask_ml.preprocessing
import dask_ml.wrappers
import numpy as np
import pandas as pd
import pytest
from distributed import Client, LocalCluster, get_task_stream
from sklearn.base import clone
from sklearn.calibration import CalibratedClassifierCV
from sklearn.metrics import r2_score, roc_auc_score
from sklearn.model_selection import GridSearchCV, KFold, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from daskboost import DaskBoostClassifier, DaskBoostRanker, DaskBoostRegressor

FEW = {"n_estimators": 8, "learning_rate": 0.4}


@pytest.fixture(scope="module")
def cluster():
    with LocalCluster(n_workers=2, threads_per_worker=1, dashboard_address=":0") as cluster:
        yield cluster


@pytest.fixture
def client(cluster):
    with Client(cluster) as client:
        yield client


def chunked(*arrays):
    return [da.from_array(array, chunks=400) for array in arrays]


def test_a_frame_with_string_labels_gives_the_model_of_one_process(cluster, data, tmp_path):
    X, _, words = data
    frame = pd.DataFrame(X, columns=list("abcd")).assign(label=words).sort_values("label")
    frame.to_parquet(tmp_path / "rows.parquet", row_group_size=300, index=False)
    expected = DaskBoostClassifier(class_weight="balanced", **FEW).fit(frame[list("abcd")], frame["label"])
    with Client(cluster):
        lazy = dd.read_parquet(tmp_path / "rows.parquet", split_row_groups=True)
        fitted = clone(expected).set_params(runner="resident").fit(lazy[list("abcd")], lazy["label"])
        assert fitted.model_.to_bytes() == expected.model_.to_bytes()
        assert fitted.score(lazy[list("abcd")], lazy["label"]) == expected.score(frame, frame["label"])
        np.testing.assert_array_equal(fitted.predict(lazy).compute(), expected.predict(frame))


def test_copies_keep_the_client_and_pickles_outlive_it(cluster, data):
    X, y = chunked(*data[:2])
    with Client(cluster, set_as_default=False) as client:
        fitted = DaskBoostRegressor(client=client, **FEW).fit(X, y)
        assert (
            copy.copy(fitted).client is copy.deepcopy(fitted).client is clone(make_pipeline(fitted))[0].client is client
        )
        with get_task_stream(client) as stream:
            score = clone(fitted).fit(X, y).score(X, y)
        assert stream.data
        restored = pickle.loads(pickle.dumps(fitted))
        assert restored.client is None and fitted.client is client
    for estimator in fitted, restored, copy.deepcopy(fitted):
        assert r2_score(data[1], estimator.predict(X).compute()) == pytest.approx(score)
        assert estimator.score(X, y) == score
    with pytest.raises(ValueError, match="client is closed"):
        fitted.fit(X, y)


def test_the_ranker_fits_and_scores(client, data):
    X, relevance, qid = data[0], np.digitize(data[1], [-1, 1, 3]), np.arange(1200) // 30
    expected = DaskBoostRanker(**FEW).fit(X, relevance, qid=qid).score(X, relevance, qid=qid)
    X, relevance, qid = chunked(X, relevance, qid)
    assert DaskBoostRanker(**FEW).fit(X, relevance, qid=qid).score(X, relevance, qid=qid) == expected


def test_scikit_learn_searches_a_pipeline(client, data):
    pipeline = make_pipeline(StandardScaler(), DaskBoostRegressor(client=client, **FEW))
    search = GridSearchCV(pipeline, {"daskboostregressor__n_estimators": [1, 8]}, cv=2, error_score="raise")
    assert search.fit(*data[:2]).best_params_ == {"daskboostregressor__n_estimators": 8}
    assert search.score(*data[:2]) > 0.9


def test_scikit_learn_searches_with_dask_arrays(client, data):
    search = GridSearchCV(DaskBoostRegressor(**FEW), {"n_estimators": [1, 8]}, cv=2, error_score="raise")
    assert search.fit(*chunked(*data[:2])).best_params_ == {"n_estimators": 8}
    assert isinstance(search.predict(*chunked(data[0])), da.Array)


@pytest.mark.parametrize("is_lazy", [False, True])
def test_cross_val_score_measures_auc(client, data, is_lazy):
    X, y, estimator = data[0], data[1] > 0, DaskBoostClassifier(client=client, **FEW)
    expected = [
        roc_auc_score(y[test], clone(estimator).fit(X[rest], y[rest]).decision_function(X[test]))
        for rest, test in KFold(2).split(X)
    ]
    rows = chunked(X, y) if is_lazy else (X, y)
    scores = cross_val_score(estimator, *rows, cv=KFold(2), scoring="roc_auc", error_score="raise")
    np.testing.assert_allclose(scores, expected)


def test_scikit_learn_calibrates(client, data):
    X, _, words = data
    calibrated = CalibratedClassifierCV(DaskBoostClassifier(client=client, **FEW), cv=2).fit(X, words)
    assert calibrated.predict_proba(X).shape == (1200, 3) and calibrated.score(X, words) > 0.85


def test_a_dask_ml_pipeline_stays_lazy(client, data):
    X, X_test, y, y_test = dask_ml.model_selection.train_test_split(*chunked(data[0], data[2]), random_state=0)
    pipeline = make_pipeline(dask_ml.preprocessing.StandardScaler(), DaskBoostClassifier(**FEW)).fit(X, y)
    assert isinstance(pipeline.predict_proba(X_test), da.Array) and pipeline.score(X_test, y_test) > 0.8


@pytest.mark.parametrize("passes_client", [False, True])
def test_dask_ml_searches_inside_the_workers(client, data, passes_client):
    estimator = DaskBoostClassifier(client=client if passes_client else None, **FEW)
    search = dask_ml.model_selection.GridSearchCV(estimator, {"n_estimators": [1, 8]}, cv=2)
    search.fit(*chunked(data[0], data[1] > 0))
    assert search.best_params_ == {"n_estimators": 8} and search.score(data[0], data[1] > 0) > 0.9


def test_dask_ml_fits_incrementally(client, data):
    X, words = chunked(data[0], data[2])
    fitted = dask_ml.wrappers.Incremental(DaskBoostClassifier(client=client, **FEW))
    fitted.fit(X, words, classes=np.unique(data[2]))
    assert fitted.estimator_.model_.n_rounds == 3 * 8 and (fitted.predict(X).compute() == data[2]).mean() > 0.85


def test_dask_ml_predicts_in_parallel(client, data):
    X, y = data[0], data[1] > 0
    fitted = dask_ml.wrappers.ParallelPostFit(DaskBoostClassifier(client=client, **FEW)).fit(X, y)
    np.testing.assert_array_equal(fitted.predict_proba(*chunked(X)).compute(), fitted.estimator.predict_proba(X))
    assert fitted.score(*chunked(X, y)) == pytest.approx(fitted.estimator.score(X, y))


def test_a_fit_inside_a_task_starts_no_threads(client):
    def new_threads():
        import threading

        X = np.random.default_rng(0).normal(size=(100_000, 8))
        before = set(threading.enumerate())
        DaskBoostClassifier(n_estimators=2).fit(X, X[:, 0] > 0).predict_proba(X)
        return [thread.name for thread in set(threading.enumerate()) - before if "daskboost" in thread.name]

    assert client.submit(new_threads).result() == []
