import gc
import json
import os
import pickle
import shutil
import signal
import sys
import time
from pathlib import Path

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import zarr
from distributed import Client, LocalCluster

from daskboost.data.columns.schema import Schema
from daskboost.data.dataset import Dataset
from daskboost.data.store import DatasetStore
from daskboost.growth.exact.data import load_raw_dataset
from daskboost.options import Options
from tests.data.helpers import assert_same, awkward_table, blocks_of, rows_of, streamed

N = 6000
X, y = awkward_table(N), np.arange(N) % 5
OTHERS = {"sample_weight": y + 1, "base_margin": np.column_stack([y, -y]), "qid": np.arange(N) // 7}
FORMS = {"dense": X, "sparse": scipy.sparse.csr_array(X), "dask": da.from_array(X, chunks=(900, -1))}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("place", ["memory", "files", "store", "url"])
def test_kept_blocks_are_those_of_the_source_however_they_are_cut(form, place, tmp_path):
    store = {"store": tmp_path / "binned.zarr", "url": f"memory://{tmp_path.name}/binned.zarr"}.get(place)
    limit = {"memory_limit": "200kB", "cache_dir": tmp_path} if place == "files" else {}
    dataset = Dataset(FORMS[form], y, **OTHERS, categorical_features=[3], store=store, **limit)
    dataset = Dataset.open(store) if store else dataset
    expected = streamed(X, y, **OTHERS, categorical_features=[3])
    assert_same(dataset, expected, n_slots=1)
    assert_same(dataset, expected, n_slots=5, max_block_bytes=20_000)


def test_rows_past_the_memory_limit_are_in_a_nameless_file_that_goes_with_the_dataset(tmp_path):
    def open_files():
        links = (os.path.realpath(link) for link in Path("/proc/self/fd").glob("*"))
        return [link for link in links if link.startswith(str(tmp_path))]

    dataset = Dataset(X, y, memory_limit="100kB", cache_dir=tmp_path)
    assert not list(tmp_path.iterdir())  # So there is nothing for a killed process to leave.
    assert len(open_files()) == (sys.platform == "linux")
    sent = pickle.dumps(dataset.parts(2, 2**30)[1].load)
    del dataset
    gc.collect()
    assert not open_files()
    assert pickle.loads(sent)()[0].n_rows == N / 2


def test_a_dataset_does_not_depend_on_its_source_afterwards():
    features, labels = X.copy(), y.astype(float)
    dataset = Dataset(features, labels)
    features[:], labels[:] = 0, 0
    assert_same(dataset, streamed(X, y))


def test_a_reference_lends_its_bins():
    reference = Dataset(pd.DataFrame({"a": [1, 2, 3], "b": list("xyy")}), [0, 1, 0])
    dataset = Dataset(pd.DataFrame({"b": ["y", "new"], "a": [9, 1.9]}), [0, 1], reference=reference)
    assert rows_of(dataset)["codes"].tolist() == [[3, 3], [2, 1]]


@pytest.fixture
def store(tmp_path):
    Dataset(X, y, store=tmp_path / "binned.zarr", n_jobs=2)
    return tmp_path / "binned.zarr"


def test_a_store_can_be_moved_and_written_again(store, tmp_path):
    shutil.move(store, tmp_path / "moved")
    opened = Dataset.open(tmp_path / "moved")
    assert_same(opened, streamed(X, y))
    Dataset(X[:50], y[:50], store=tmp_path / "moved", overwrite=True)
    assert_same(Dataset.open(tmp_path / "moved"), streamed(X[:50], y[:50]))
    with pytest.raises(ValueError, match="replaced after it was opened"):
        blocks_of(opened)


def test_bad_input_leaves_an_earlier_store_as_it_was(store):
    with pytest.raises(ValueError, match="NaN"):
        Dataset(X, y * np.nan, store=store)
    assert_same(Dataset.open(store), streamed(X, y))


@pytest.mark.usefixtures("reads_twice")
def test_a_half_written_store_is_refused_and_can_be_replaced(tmp_path):
    reads = []

    def fail_on_second_pass(chunk):
        reads.append(1)
        if len(reads) > FORMS["dask"].npartitions + 2:
            raise OSError("lost")
        return chunk

    with pytest.raises(OSError, match="lost"):
        Dataset(FORMS["dask"].map_blocks(fail_on_second_pass, meta=X[:0]), y, store=tmp_path, n_jobs=1)
    with pytest.raises(ValueError, match="incomplete"):
        Dataset.open(tmp_path)
    assert Dataset(X, y, store=tmp_path).n_rows == N


def test_anything_else_is_never_overwritten(store, tmp_path):
    (tmp_path / "file").write_text("mine")
    (store / "notes.txt").write_text("mine")
    zarr.create_array(tmp_path / "array", data=y)
    zarr.create_group(tmp_path / "group")
    before = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    for path in (tmp_path, store, *(tmp_path / name for name in ("file", "array", "group"))):
        with pytest.raises(FileExistsError, match="not overwritten"):
            Dataset(X, y, store=path)
    assert before == {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    for name in ("file", "array", "group", "nothing"):
        with pytest.raises(FileNotFoundError, match="no Dataset"):
            Dataset.open(tmp_path / name)


def test_a_newer_store_is_refused(store):
    zarr.open_group(store).attrs["version"] = 99
    with pytest.raises(ValueError, match="version 99"):
        Dataset.open(store)
    with pytest.raises(FileExistsError, match="overwrite=True"):
        Dataset(X, y, store=store)


@pytest.mark.parametrize("file", ["bins-*/cuts/c/0", "blocks/0-*/codes/c/0/0", "blocks/0-*/labels/c/0"])
@pytest.mark.parametrize("kept_bytes", [None, 0, 30])
def test_a_store_with_a_lost_or_truncated_file_is_refused(store, file, kept_bytes):
    [path] = store.glob(file)
    content = path.read_bytes()
    path.unlink()
    if kept_bytes is not None:
        path.write_bytes(content[:kept_bytes])
    with pytest.raises(ValueError, match="damaged"):
        blocks_of(Dataset.open(store))
    assert_same(Dataset(X, y, store=store, n_jobs=2), streamed(X, y))  # Writing it again mends it.


def test_an_edited_description_is_refused(store):
    document = json.loads((store / "zarr.json").read_text())
    document["attributes"]["contents"]["summary"]["label_max"] = 1.0
    (store / "zarr.json").write_text(json.dumps(document))
    with pytest.raises(ValueError, match="damaged"):
        Dataset.open(store)


@pytest.mark.parametrize("array", ["codes", "labels"])
def test_values_out_of_range_are_refused_even_with_right_checksums(store, array):
    info, fingerprint, _ = DatasetStore(store).read()
    blocks = blocks_of(Dataset.open(store))
    getattr(blocks[0], array)[0] = 200
    DatasetStore(store).write(info, fingerprint, lambda write: list(map(write, blocks)), overwrite=True)
    with pytest.raises(ValueError, match="out of range"):
        blocks_of(Dataset.open(store))


class Stump:
    """A model whose margin is 1 where column 0 is above a threshold, plus 10 times the position of column 1's level."""

    n_outputs = 1

    def __init__(self, threshold):
        self.schema, self.threshold = Schema.of(2, levels=[None, [9, 2, 0]]), threshold

    def thresholds(self):
        return np.array([0]), np.array([self.threshold])

    def predict(self, X, output):
        values = self.schema.encode(X)
        if scipy.sparse.issparse(values):
            dense, entries = np.tile(self.schema.absent_values, (values.shape[0], 1)), values.tocoo()
            dense[entries.row, entries.col] = entries.data
            values = dense
        return (values[:, 0] > np.float64(self.threshold)) + 10 * values[:, 1]


@pytest.mark.parametrize("form", FORMS)
def test_continuing_on_bins_equals_scoring_the_raw_rows(form):
    features = FORMS[form][:, [0, 3]]
    dataset = Dataset(features, y, base_margin=y, categorical_features=[1])
    model = Stump(dataset.binning.cuts[0][77])
    raw = streamed(features, y, base_margin=y, initial=model)
    assert raw.schema.levels[1] == (9, 2, 0, -3, -2, -1, 1, 3)
    np.testing.assert_array_equal(rows_of(raw)["base_margin"][0], y + model.predict(X[:, [0, 3]], "margin"))
    assert_same(dataset.continued(model), raw)
    with pytest.raises(ValueError, match=r"column 0 at 0\.123, which is inside"):
        dataset.continued(Stump(0.123))


@pytest.mark.parametrize("form", FORMS)
def test_loading_in_memory_gives_the_encoded_rows(form):
    options = {"options": Options(categorical_features=[3]), "client": None}
    rows, dataset = (
        load_raw_dataset(FORMS[form], y, **OTHERS, **options),
        streamed(X, y, **OTHERS, categorical_features=[3]),
    )
    assert (rows.schema, rows.summary, rows.fingerprint) == (dataset.schema, dataset.summary, dataset.fingerprint)
    np.testing.assert_array_equal(rows_of(rows)["base_margin"], OTHERS["base_margin"].T)
    if form != "sparse":
        np.testing.assert_array_equal(rows.values, dataset.schema.encode(X))


def test_loading_in_memory_refuses_what_would_not_fit_before_reading_it():
    with pytest.raises(MemoryError, match=r"36\.\d+ TiB.*tree_method='hist'"):
        load_raw_dataset(
            da.zeros((10**10, 100), chunks=(10**8, -1)),
            da.zeros(10**10),
            options=Options(memory_limit=2**30),
            client=None,
        )


def test_a_cluster_gives_the_same_and_keeps_nothing_afterwards(tmp_path):
    frame = pd.DataFrame(X).assign(text=np.array(list("abcde"))[y])
    expected = streamed(frame, y)
    with (
        LocalCluster(n_workers=2, threads_per_worker=1, dashboard_address="127.0.0.1:0") as cluster,
        Client(cluster) as client,
    ):
        lazy, progress = dd.from_pandas(frame, npartitions=5), []
        assert_same(streamed(lazy.persist(), y, client=client, on_progress=progress.append), expected)
        assert sum(progress) == N
        scattered = da.from_delayed(client.scatter(X), X.shape, X.dtype)
        assert_same(streamed(scattered, y, client=client), streamed(X, y))
        with pytest.raises(ValueError, match="y contains NaN"):
            Dataset(lazy, y * np.nan)
        with pytest.raises(OSError, match="all workers share"):
            Dataset(lazy, y, store=f"memory://{tmp_path.name}")
        Dataset(lazy, y, store=tmp_path)
        kept = Dataset(lazy, y)
        assert kept.is_lazy
        os.kill(next(iter(client.run(os.getpid).values())), signal.SIGKILL)
        assert_same(kept, expected, n_slots=3)
        del kept, scattered
        gc.collect()
        deadline = time.monotonic() + 20
        while cluster.scheduler.tasks and time.monotonic() < deadline:
            time.sleep(0.05)
        assert not list(cluster.scheduler.tasks)
    assert_same(Dataset.open(tmp_path), expected)


def test_a_cluster_without_workers_is_not_waited_for_for_ever():
    with Client(n_workers=0, dashboard_address="127.0.0.1:0") as client, pytest.raises(TimeoutError, match="no worker"):
        streamed(FORMS["dask"], y, client=client, worker_timeout=0.3)


def test_a_task_can_make_a_dataset_on_its_own_single_threaded_worker():
    with Client(n_workers=1, threads_per_worker=1, processes=False, dashboard_address="127.0.0.1:0") as client:
        made = client.submit(lambda: Dataset(da.ones((100, 2), chunks=30), np.zeros(100)).n_rows)
        assert made.result(timeout=60) == 100
