"""`storage_options`, on an S3-compatible server on loopback. Every call gives its endpoint and dummy credentials."""

import io
import logging
import pickle

import dask.array as da
import fsspec
import numpy as np
import pytest
import zarr
from moto.server import ThreadedMotoServer
from sklearn.base import clone
from sklearn.pipeline import make_pipeline

import daskboost
from daskboost import Dataset
from tests.random_fits import small_cluster

SECRET = "dummy-secret-that-stays-unseen"
X = np.random.default_rng(0).normal(size=(600, 3))
Y, OPTIONS = X[:, 0] * X[:, 1], {"n_estimators": 3, "max_leaves": 4}


@pytest.fixture(scope="module")
def s3():
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    where = {"endpoint_url": "http://{}:{}".format(*server.get_host_and_port())}
    options = where | {"key": "dummy", "secret": SECRET, "client_kwargs": {"region_name": "eu-west-1"}}
    fsspec.filesystem("s3", **options).mkdir("bucket")
    yield {"storage_options": options}
    server.stop()


@pytest.fixture(scope="module")
def expected():
    return daskboost.train(X, Y, **OPTIONS).to_bytes()


def requests_in(caplog):
    n_requests = sum(record.name == "werkzeug" for record in caplog.records)
    caplog.clear()
    return n_requests


def test_workers_write_and_read_a_store_in_few_requests(s3, expected, caplog):
    caplog.set_level(logging.INFO, "werkzeug")
    with small_cluster() as client:
        Dataset(da.from_array(X, 200), Y, store="s3://bucket/rows.zarr", client=client, **s3)
        assert 3 * 5 < requests_in(caplog) <= 30 + 3 * 6  # There is a block for each worker.
        data = Dataset.open("s3://bucket/rows.zarr", **s3)
        assert requests_in(caplog) == 3
        assert daskboost.train(data, client=client, runner="resident", **OPTIONS).to_bytes() == expected
        assert requests_in(caplog) == 3 * 2
    data.append(X[:50], Y[:50])
    assert Dataset.open("s3://bucket/rows.zarr", **s3).n_rows == 650


def test_models_and_checkpoints_go_there_and_the_secret_goes_nowhere(s3, expected, caplog):
    caplog.set_level(logging.DEBUG, "daskboost")
    saved = OPTIONS | s3 | {"checkpoint_dir": "s3://bucket/progress"}
    daskboost.train(X, Y, callbacks=[lambda progress: True], **saved)
    estimator = clone(daskboost.DaskBoostRegressor(**saved)).fit(X, Y)
    estimator.model_.save("s3://bucket/model.json", **s3)
    estimator.model_.to_xgboost("s3://bucket/xgboost.json", **s3)
    assert daskboost.load("s3://bucket/model.json", **s3).to_bytes() == expected
    np.testing.assert_allclose(
        daskboost.from_xgboost("s3://bucket/xgboost.json", **s3).predict(X), estimator.predict(X), atol=1e-6
    )
    assert daskboost.train(X, Y, init_model="s3://bucket/model.json", **OPTIONS, **s3).n_rounds == 6

    shown = [
        repr(estimator),
        repr(make_pipeline(estimator)),
        estimator._repr_html_(),
        pickle.dumps(estimator),
        caplog.text,
    ]
    for call in (
        lambda: Dataset(X, Y, store="s3://no-such-bucket/rows", **s3),
        lambda: daskboost.load("s3://bucket/absent", **s3),
        lambda: daskboost.train(X, Y, **s3),
        lambda: daskboost.train(X, Y, checkpoint_dir="s3://bucket/other", storage_options=SECRET),
        lambda: estimator.model_.save("local.json", **s3),
    ):
        with pytest.raises((OSError, ValueError)) as error:
            call()
        shown.append(repr(error.value))
    shown += fsspec.filesystem("s3", **s3["storage_options"]).cat("bucket", recursive=True, on_error="omit").values()
    assert not any(SECRET in str(text) for text in shown)


def test_zarr_stores_and_open_files_are_taken(s3, expected, tmp_path):
    remote = zarr.storage.FsspecStore.from_url("s3://bucket/object.zarr", **s3)
    for store in zarr.storage.MemoryStore(), zarr.storage.LocalStore(tmp_path / "store"), remote:
        Dataset(X[:9], Y[:9], store=store)
        Dataset(X, Y, store=store, overwrite=True, n_jobs=1)
        assert daskboost.train(Dataset.open(store), **OPTIONS).to_bytes() == expected
        assert len(list(zarr.open_group(store, mode="r")["blocks"].group_keys())) == 1
    for file in io.BytesIO(), io.StringIO():
        daskboost.Model.from_bytes(expected).save(file)
        file.seek(0)
        assert daskboost.load(file).to_bytes() == expected
