"""Data as people bring it, all the way through `train` and `predict`."""

import subprocess
import sys

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import xgboost
import zarr
from distributed import Client, LocalCluster
from sklearn.metrics import log_loss

import daskboost
from tests.reference import PLAIN

ONE_FULL_STEP = PLAIN | {"n_estimators": 1, "learning_rate": 1.0, "reg_lambda": 0.0}

rng = np.random.default_rng(0)
X = rng.integers(0, 100, (900, 4)).astype(np.float64)  # Every dtype holds these exactly.
y = X[:, 0] * (X[:, 1] > 50) + rng.normal(size=len(X))
weights = rng.uniform(0.5, 2, len(X))


def fit(X, y, sample_weight=weights, **options):
    return daskboost.train(X, y, sample_weight=sample_weight, **PLAIN | {"n_estimators": 3} | options)


def of_unknown_size(array):
    lazy = da.from_array(array, chunks=(250, *array.shape[1:]))
    return lazy[da.ones(len(array), dtype=bool, chunks=250)]


FORMS = {
    "chunked by column": lambda: (da.from_array(X, chunks=(400, 1)), y),
    "chunked differently": lambda: (da.from_array(X, (400, 4)), da.from_array(y, 77), da.from_array(weights, 500)),
    "unknown chunk sizes": lambda: tuple(map(of_unknown_size, (X, y, weights))),
    "empty chunks": lambda: (da.from_array(X, chunks=((0, 500, 0, 400, 0), 4)), da.from_array(y, ((900, 0),))),
    "zarr": lambda: (zarr.create_array({}, data=X, chunks=(128, 3)), zarr.create_array({}, data=y, chunks=(50,))),
    "Fortran order": lambda: (np.asfortranarray(X), y),
    "strided": lambda: (np.repeat(X, 2, axis=1)[:, ::2], y),
    "column vector y": lambda: (X, y[:, None]),
    "lazy column vector y": lambda: (da.from_array(X, chunks=300), da.from_array(y[:, None], chunks=200)),
    "lists": lambda: (X.tolist(), y.tolist(), weights.tolist()),
} | {dtype: lambda dtype=dtype: (X.astype(dtype), y) for dtype in ("uint8", "int32", "int64", "float16", "float32")}


@pytest.mark.parametrize("form", FORMS)
def test_layout_and_dtype_change_neither_the_model_nor_its_predictions(form):
    arguments, expected = FORMS[form](), fit(X, y)
    model = fit(*arguments)
    assert model.to_bytes() == expected.to_bytes()
    np.testing.assert_array_equal(np.asarray(model.predict(arguments[0])), expected.predict(X))


def test_booleans_are_zeros_and_ones():
    assert fit(X > 50, y).to_bytes() == fit((X > 50) * 1.0, y).to_bytes()


def test_infinities_are_values_and_apart_from_missing_ones():
    column = np.tile([-np.inf, -1.0, 1.0, np.inf, np.nan], 20)[:, None]
    labels = np.tile([3.0, 0.0, 5.0, -2.0, 9.0], 20)
    model = daskboost.train(column, labels, **ONE_FULL_STEP)
    np.testing.assert_allclose(model.predict(column), labels, atol=1e-5)


def test_constant_and_all_missing_columns_are_as_good_as_absent():
    padded = np.column_stack([np.full(len(X), 7.0), X, np.full(len(X), np.nan)])
    np.testing.assert_array_equal(fit(padded, y).predict(padded), fit(X, y).predict(X))


def test_a_flag_set_in_ten_rows_of_a_million_is_learnt():
    rng = np.random.default_rng(1)
    features = np.column_stack([rng.random(10**6), np.zeros(10**6)])
    features[rng.choice(10**6, 10, replace=False), 1] = 1
    labels = 100 * features[:, 1] + rng.normal(size=10**6)
    model = daskboost.train(da.from_array(features, chunks=(130_000, 2)), labels, **ONE_FULL_STEP | {"max_depth": 1})
    np.testing.assert_allclose(model.predict([[0.5, 0], [0.5, 1]]), [0, 100], atol=1.5)


@pytest.mark.parametrize("dtype", ["int64", "float64", "datetime64[s]"])
def test_epoch_seconds_one_apart_are_separated(dtype):
    seconds = 1_700_000_000 + np.arange(200)
    table, labels = pd.DataFrame({"time": seconds.astype(dtype)}), seconds > seconds[77]
    model = daskboost.train(table, labels, **ONE_FULL_STEP | {"max_depth": 1})
    np.testing.assert_allclose(model.predict(table), labels, atol=1e-6)


def test_a_class_that_only_the_last_chunk_holds_is_learnt():
    ordered = X[np.argsort(X[:, 0])]
    labels = np.digitize(ordered[:, 0], [50, 95])
    assert 2 not in labels[:800]
    model = fit(da.from_array(ordered, (100, 4)), da.from_array(labels, 100), objective="multi:softprob")
    np.testing.assert_array_equal(model.predict(ordered).argmax(axis=1), labels)


def never_read(chunk):
    raise AssertionError("The data was read.")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"max_dept": 3}, "Did you mean 'max_depth'"),
        ({"num_leaves": 31}, "Did you mean 'max_leaves'"),
        ({"learning_rate": -1}, "learning_rate must be"),
        ({"subsample": 1.5}, "subsample must be"),
        ({"n_estimators": 2.5}, "n_estimators must be an integer"),
        ({"objective": "binary:logistc"}, "Did you mean 'binary:logistic'"),
        ({"eval_metric": "rsme"}, "Did you mean 'rmse'"),
        ({"quantile_alpha": 0.9}, "would be ignored"),
        ({"early_stopping_rounds": 5}, "eval_set"),
        ({"eval_set": (X, y)}, r"eval_set must be a list of \(X, y\) pairs"),
        ({"init_model": 3}, "init_model must be"),
        ({"y": y[:-1]}, "900 rows, but the length of y is 899"),
    ],
)
def test_bad_arguments_are_refused_before_the_data_is_read(arguments, message):
    unreadable = da.from_array(X, chunks=300).map_blocks(never_read, meta=X[:0])
    with pytest.raises(ValueError, match=message):
        daskboost.train(unreadable, **{"y": y} | arguments)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"X": X[:0], "y": y[:0]}, "no rows"),
        ({"y": np.append(y[1:], np.nan)}, "y contains NaN"),
        ({"y": np.append(y[1:], np.inf)}, "y contains infinity"),
        ({"sample_weight": weights - 1}, "sample_weight contains a negative"),
        ({"sample_weight": weights * 0}, "sample_weight is zero in every row"),
        ({"objective": "binary:logistic"}, "binary:logistic"),
        ({"objective": "count:poisson"}, "count:poisson"),
        ({"objective": "multi:softprob", "y": np.abs(y)}, "multi:softprob"),
        ({"objective": "binary:logistic", "y": y > 0, "eval_set": [(X, y)]}, r"eval_set\[0\]"),
        ({"eval_set": [(X, y), (X[:, :3], y)]}, r"eval_set\[1\].*3 features"),
        ({"objective": "rank:ndcg", "y": y > 0}, "qid"),
        ({"objective": "rank:ndcg", "y": y > 0, "qid": np.arange(900) // 10 % 80}, "qid 0 comes back"),
        ({"objective": lambda y, margin: (margin * np.nan, margin + 1)}, "objective"),
        ({"objective": lambda y, margin: (margin[1:], margin[1:])}, "objective.*shape"),
        ({"monotone_constraints": [1, 0]}, "monotone_constraints has 2 entries"),
        ({"interaction_constraints": [[0, 9]]}, "interaction_constraints"),
    ],
)
def test_bad_data_is_refused_by_name_before_any_round(arguments, message):
    rounds = []
    with pytest.raises(ValueError, match=message):
        daskboost.train(**{"X": X, "y": y} | arguments, callbacks=[rounds.append])
    assert not rounds


@pytest.fixture(scope="module")
def client():
    with (
        LocalCluster(n_workers=2, threads_per_worker=1, dashboard_address="127.0.0.1:0") as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        yield client


@pytest.mark.parametrize(
    "options",
    [
        {"objective": "reg:quantileerror", "quantile_alpha": 0.8, "subsample": 0.7, "colsample_bytree": 0.5},
        {"objective": "reg:tweedie", "grow_policy": "lossguide", "max_leaves": 9},
        {
            "objective": lambda truth, margin: (np.tanh(margin - truth), np.ones_like(margin)),
            "eval_metric": lambda truth, prediction: np.median(truth - prediction),
        },
    ],
)
def test_a_table_gives_one_model_on_every_runner_and_out_of_core(client, options):
    table = pd.DataFrame(X).add_prefix("x").assign(x1=[f"level {value // 5}" for value in X[:, 1]])
    lazy = dd.from_pandas(table, npartitions=5)
    expected = fit(table, np.abs(y), eval_set=[(table, np.abs(y))], **options).to_bytes()
    for execution in [{"runner": "threads"}, {"runner": "graph"}, {"runner": "resident", "memory_limit": "100kB"}]:
        model = fit(lazy, np.abs(y), eval_set=[(lazy, np.abs(y))], client=client, **options, **execution)
        assert model.to_bytes() == expected, execution


def test_flights_from_zarr_on_a_cluster_are_learnt_as_well_as_by_xgboost(real_data, client, tmp_path):
    table, labels = real_data("flights")
    features, labels = table.select_dtypes("number").to_numpy(np.float32, na_value=np.nan), labels.to_numpy()
    held_out = np.random.default_rng(0).random(len(labels)) < 0.2
    stored = [
        zarr.create_array(tmp_path / name, data=values[~held_out], chunks=(40_000, *values.shape[1:]))
        for name, values in [("X", features), ("y", labels)]
    ]
    options = PLAIN | {"objective": "binary:logistic", "n_estimators": 100, "learning_rate": 0.1, "max_bin": 256}
    model = daskboost.train(*stored, client=client, runner="resident", **options)

    del options["min_child_samples"]
    peer = xgboost.XGBClassifier(**options, n_jobs=1).fit(features[~held_out], labels[~held_out])
    expected = log_loss(labels[held_out], peer.predict_proba(features[held_out])[:, 1])
    assert log_loss(labels[held_out], model.predict(features[held_out])) == pytest.approx(expected, rel=0.005)


def test_a_dataset_refuses_other_bins_even_at_the_default_but_not_from_an_untouched_estimator():
    X = np.random.default_rng(0).normal(size=(300, 3))
    data = daskboost.Dataset(X, X[:, 0] > 0, max_bin=16)
    for call in (daskboost.train, daskboost.cv):
        with pytest.raises(ValueError, match="max_bin=256 would be ignored"):
            call(data, max_bin=256)
    assert daskboost.DaskBoostClassifier(n_estimators=2).fit(data).model_.options["max_bin"] == 16


def test_reading_arrays_does_not_import_pandas():
    script = "import sys, daskboost.data.dataset; assert 'pandas' not in sys.modules"
    subprocess.run([sys.executable, "-c", script], check=True)
