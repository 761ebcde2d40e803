"""The exact method with every kind of input, and with the rest of training."""

import dask.array as da
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import zarr
from distributed import Client

import daskboost


def train(X, y=None, **options):
    return daskboost.train(X, y, **{"tree_method": "exact", "n_estimators": 5} | options)


@pytest.fixture(scope="module")
def data():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(20_000, 7)).astype(np.float32)
    X[rng.random(X.shape) < 0.4] = 0
    X[:, 5], X[:, 6] = rng.integers(12, size=len(X)), X[:, 0]
    y = X[:, 0] + X[:, 1] * X[:, 2] + np.sin(X[:, 5]) + rng.normal(size=len(X))
    X[:, 1:6][rng.random((len(X), 5)) < 0.05] = np.nan
    return X, y


@pytest.mark.parametrize("options", [{}, {"missing": 0}, {"categorical_features": [5], "subsample": 0.6}], ids=str)
def test_threads_and_containers_never_change_the_model(data, options):
    X, y = data
    expected = train(X, y, n_jobs=1, **options).to_bytes()
    forms = [X, X.astype(float), np.asfortranarray(X), scipy.sparse.csc_array(X), da.from_array(X, (3001, 4))]
    for n_jobs, form in enumerate([*forms, zarr.array(X, chunks=(7000, 7))], start=2):
        assert train(form, y, n_jobs=n_jobs, **options).to_bytes() == expected


def test_rows_are_gathered_from_a_cluster(data):
    X, y = data
    with Client(processes=False, n_workers=2, threads_per_worker=1, dashboard_address=":0"):
        model = train(da.from_array(X, (5000, 7)).persist(), da.from_array(y, 3000))
    assert model.to_bytes() == train(X, y).to_bytes()


def test_too_much_data_is_refused_before_it_is_read():
    def unreadable(chunk):
        raise AssertionError

    X = da.zeros((10**7, 100), chunks=(10**6, 100)).map_blocks(unreadable, meta=np.empty((0, 0)))
    with pytest.raises(MemoryError, match=r"GiB for 10,000,000 rows.*'hist'"):
        train(X, da.zeros(10**7, chunks=10**6), memory_limit="1GB")


def test_a_binned_dataset_is_refused(data):
    binned = daskboost.Dataset(*data)
    with pytest.raises(ValueError, match="raw values"):
        train(binned)
    with pytest.raises(ValueError, match=r"eval_set\[0\].*raw values"):
        train(*data, eval_set=[binned])


@pytest.mark.parametrize(
    "options", [{"max_bin": 64}, {"max_leaves": 8}, {"max_depth": 0}, {"colsample_bynode": 0.5}, {"runner": "graph"}]
)
def test_options_of_the_histogram_method_are_refused(data, options):
    with pytest.raises(ValueError, match="tree_method='hist'"):
        train(*data, **options)


@pytest.mark.parametrize("form", [np.asarray, scipy.sparse.csr_array])
@pytest.mark.parametrize(
    "options", [{}, {"gamma": 20}, {"subsample": 0.5}, {"dropout_rate": 0.5}, {"optimizer": "accelerated"}], ids=str
)
def test_training_and_evaluation_see_the_margins_that_the_model_predicts(data, form, options):
    X, y = data
    sets = {"train": (form(X), y), "valid_0": (form(X[::7] * 2), y[::7])}
    for name, rows in sets.items():
        eval_set = None if name == "train" else [rows]
        model = train(form(X), y, eval_set=eval_set, eval_metric="rmse", categorical_features=[5], **options)
        expected = np.sqrt(np.mean((model.predict(rows[0]) - rows[1]) ** 2))
        assert model.history[name]["rmse"][-1] == pytest.approx(expected, rel=1e-9)


@pytest.mark.parametrize("options", [{"subsample": 0.8}, {"dropout_rate": 0.5}, {"optimizer": "conjugate"}], ids=str)
def test_a_resumed_fit_gives_the_same_bytes(data, options, tmp_path):
    train(*data, checkpoint_dir=tmp_path, callbacks=[lambda progress: progress.round == 2], **options)
    assert train(*data, checkpoint_dir=tmp_path, **options).to_bytes() == train(*data, **options).to_bytes()


def test_a_continued_fit_predicts_as_one_long_one(data):
    X, y = data
    continued = train(X, y, n_estimators=2, init_model=train(X, y, n_estimators=3))
    np.testing.assert_allclose(continued.predict(X), train(X, y).predict(X), atol=1e-6)


def test_rows_without_weight_take_no_part(data):
    X, y = data
    is_kept = np.arange(len(y)) % 3 > 0
    weighted, dropped = train(X, y, sample_weight=is_kept * 1.0), train(X[is_kept], y[is_kept])
    np.testing.assert_allclose(weighted.predict(X), dropped.predict(X), atol=1e-6)


def test_ranking_improves(data):
    X, y = data
    options = {"objective": "rank:ndcg", "qid": np.arange(len(y)) // 50, "eval_metric": "ndcg"}
    (values,) = train(X, np.digitize(y, [0, 1, 2]), **options).history["train"].values()
    assert values[-1] > values[0] > 0.7


def test_small_labels_give_the_same_trees(data):
    X, y = data
    np.testing.assert_allclose(train(X, y * 2.0**-30).predict(X) * 2.0**30, train(X, y).predict(X), atol=1e-9)


def test_values_that_float32_cannot_tell_apart_are_split():
    seconds = pd.DataFrame({"time": 1.7e9 + np.arange(1000) / 8})
    y = np.arange(1000) > 613
    np.testing.assert_array_equal(train(seconds, y).predict(seconds) > 0.5, y)


def test_a_deep_tree_on_many_empty_columns_fits_every_row():
    rng = np.random.default_rng(0)
    X = scipy.sparse.hstack([rng.random((500, 1)), scipy.sparse.csr_array((500, 200_000))]).tocsr()
    y = rng.normal(size=500)
    model = train(X, y, n_estimators=1, max_depth=500, learning_rate=1, reg_lambda=0)
    np.testing.assert_allclose(model.predict(X), y, atol=2e-3)


def test_estimators_take_the_exact_method(data):
    X, y = data
    options = {"tree_method": "exact", "n_estimators": 5}
    estimator = daskboost.DaskBoostRegressor(**options).fit(X, y)
    np.testing.assert_array_equal(estimator.predict(X), train(X, y).predict(X))


def test_cross_validation_scores_rows_that_were_held_out(data):
    last = daskboost.cv(*data, tree_method="exact", n_estimators=8, n_folds=2, return_train_score=True).iloc[-1]
    assert last["train-rmse-mean"] < last["test-rmse-mean"] < 0.9 * data[1].std()
