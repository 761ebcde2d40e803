"""Replacing a store, and reading one from other processes."""

import itertools
import multiprocessing
import os
import shutil
import signal

import dask.array as da
import fsspec
import numpy as np
import pytest
import zarr
from distributed import Client

import daskboost
from daskboost import Dataset
from tests.data.helpers import assert_same, blocks_of, rows_of, streamed

X = np.random.default_rng(0).normal(size=(600, 3))
y = X[:, 0].copy()


@pytest.fixture
def store(tmp_path):
    Dataset(X, y, store=tmp_path / "bins", n_jobs=2)
    return tmp_path / "bins"


def files_in(store):
    return sorted(path.relative_to(store) for path in store.rglob("*"))


def test_other_rows_need_overwrite_but_the_same_do_not(store, tmp_path):
    opened = Dataset.open(store)
    for other in ({"X": X[:-1], "y": y[:-1]}, {"X": X, "y": -y}, {"X": X, "y": y, "sample_weight": y**2}):
        with pytest.raises(FileExistsError, match="overwrite=True"):
            Dataset(**other, store=store)
    Dataset(X, y, store=store, n_jobs=2)
    assert_same(opened, streamed(X, y))
    assert_same(Dataset(X, y, store=store, max_bin=8), streamed(X, y, max_bin=8))

    expected = streamed(X[:99], y[:99], reference=Dataset.open(store))
    assert_same(Dataset(X[:99], y[:99], store=store, reference=Dataset.open(store), overwrite=True), expected)
    Dataset(X[:99], y[:99], store=tmp_path / "fresh", reference=Dataset.open(store))
    assert files_in(store) == files_in(tmp_path / "fresh")


def test_overwrite_replaces_only_a_dataset(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(FileExistsError, match="not overwritten"):
        Dataset(X, y, store=tmp_path, overwrite=True)
    with pytest.raises(ValueError, match="needs store"):
        Dataset(X, y, overwrite=True)


def test_zarr_itself_reads_a_store(store):
    blocks = sorted(zarr.open_group(store, mode="r")["blocks"].groups(), key=lambda pair: int(pair[0].split("-")[0]))
    np.testing.assert_array_equal(np.concatenate([group["labels"][:] for _, group in blocks]), y)


def rewrite_until_killed(store, n_renames, appends=False):
    """Die just before some rename or removal, which are the only steps that change what a store holds."""

    def counted(function):
        def call(*arguments, **keywords):
            nonlocal n_renames
            if (n_renames := n_renames - 1) < 0:
                os.kill(os.getpid(), signal.SIGKILL)
            return function(*arguments, **keywords)

        return call

    os.replace, os.rmdir = counted(os.replace), counted(os.rmdir)
    if appends:
        Dataset.open(store).append(X, -y)
    else:
        Dataset(X, -y, store=store, reference=Dataset.open(store), overwrite=True, n_jobs=1)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="forks")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_rewrite_killed_at_any_step_leaves_the_old_rows_or_the_new(store, tmp_path):
    signs = []
    Dataset(X, y, reference=Dataset.open(store))  # Or every child would compile its kernels.
    for n_renames in range(15):
        copy = shutil.copytree(store, tmp_path / str(n_renames))
        opened = Dataset.open(copy)
        child = multiprocessing.get_context("fork").Process(target=rewrite_until_killed, args=(copy, n_renames))
        child.start()
        child.join()
        assert child.exitcode == -signal.SIGKILL
        labels = rows_of(Dataset.open(copy))["labels"]
        signs.append(labels[0] / y[0])
        np.testing.assert_array_equal(labels, signs[-1] * y)
        if signs[-1] == 1:
            np.testing.assert_array_equal(rows_of(opened)["labels"], y)
        Dataset(X, y, store=copy, overwrite=True, n_jobs=2)
        assert files_in(copy) == files_in(store)
    assert signs == sorted(signs, reverse=True) and set(signs) == {1, -1}


@pytest.mark.skipif(not hasattr(os, "fork"), reason="forks")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_an_append_killed_at_any_step_leaves_the_old_rows_or_all(store, tmp_path):
    Dataset(X, y, reference=Dataset.open(store))  # Or every child would compile its kernels.
    for n_renames in itertools.count(step=2):
        copy = shutil.copytree(store, tmp_path / str(n_renames))
        child = multiprocessing.get_context("fork").Process(target=rewrite_until_killed, args=(copy, n_renames, True))
        child.start()
        child.join()
        if (data := Dataset.open(copy)).n_rows > len(y):
            break
        assert child.exitcode == -signal.SIGKILL
        np.testing.assert_array_equal(rows_of(data)["labels"], y)
    np.testing.assert_array_equal(rows_of(data)["labels"], [*y, *-y])
    assert n_renames > 4


def test_a_store_that_has_gone_is_not_called_damaged(store):
    opened = Dataset.open(store)
    shutil.rmtree(store)
    with pytest.raises(FileNotFoundError, match="moved or removed"):
        blocks_of(opened)


def test_workers_in_another_folder_or_without_the_store(tmp_path, monkeypatch):
    (tmp_path / "theirs").mkdir()
    expected = daskboost.train(X, y, n_estimators=2).to_bytes()
    url = f"memory://{tmp_path.name}"  # Each process has its own.
    unshared = Dataset(X, y, store=url)
    with Client(n_workers=1, threads_per_worker=1, dashboard_address="127.0.0.1:0") as client:
        client.run(os.chdir, tmp_path / "theirs")
        monkeypatch.chdir(tmp_path)
        data = Dataset(da.from_array(X, 200), y, store="#bins")
        assert daskboost.train(data, n_estimators=2, runner="resident").to_bytes() == expected
        many = da.random.default_rng(0).random((20_000, 3))
        daskboost.train(many, many[:, 0], n_estimators=1, runner="resident", memory_limit="300kB", cache_dir="scratch")
        assert sorted(os.listdir()) == ["#bins", "scratch", "theirs"] and not os.listdir("theirs")

        for runner in ("resident", "threads"):
            with pytest.raises(FileNotFoundError, match=r"cannot be seen from.*all workers share"):
                daskboost.train(unshared, runner=runner)
        with pytest.raises(FileNotFoundError, match="all workers share"):
            Dataset(da.from_array(X, 200), -y, store=url, overwrite=True)
        assert not any(client.run(lambda: fsspec.filesystem("memory").find("/")).values())
    assert_same(unshared, streamed(X, y))
