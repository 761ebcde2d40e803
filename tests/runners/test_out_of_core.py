"""Rows past the memory budget are paged, which changes nothing but the memory used."""

import os
import subprocess
import sys
import threading
from collections import Counter
from contextlib import nullcontext

import dask.array as da
import numcodecs
import numpy as np
import psutil
import pytest
import zarr
from runner_support import (
    RUNNERS,
    chunked,
    cluster_of,
    fit,
    fit_here,
    in_round,
    is_clean,
    limit_file_size,
    make_rows,
    wait_until,
)

import daskboost
from daskboost.runtime.errors import TrainingInterrupted
from daskboost.runtime.spilling import SpillFile

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def scratch_files(directory):
    """The status of this process's open files in a directory. They have no names."""
    links = [f"/proc/self/fd/{descriptor}" for descriptor in os.listdir("/proc/self/fd")]
    return [os.stat(link) for link in links if os.path.realpath(link).startswith(str(directory))]


@pytest.mark.parametrize("runner", ["threads", "graph"])
@pytest.mark.parametrize("memory_limit", ["300kB", "1MB"])
def test_the_budget_does_not_change_the_model(rows, expected, runner, memory_limit):
    assert fit(*chunked(rows, 5000), runner=runner, memory_limit=memory_limit) == expected


def test_many_threads_under_a_small_budget_page_no_more_often_than_two(rows, expected, monkeypatch):
    mapped, map_page = [], SpillFile.map
    monkeypatch.setattr(SpillFile, "map", lambda file, page: mapped.append(page) or map_page(file, page))

    def times_paged(n_jobs):
        mapped.clear()
        assert fit(*rows, memory_limit="300kB", n_jobs=n_jobs) == expected
        return len(mapped)

    with_two = times_paged(2)
    assert 0 < times_paged(64) < 1.2 * with_two
    monkeypatch.setattr("daskboost.runtime.memory._BUDGET_PER_THREAD", 1)
    assert times_paged(5) > 2 * with_two


@pytest.mark.parametrize("runner", ["resident", "graph"])
def test_a_worker_boosts_on_as_many_threads_as_its_budget_has_room_for(rows, runner):
    with cluster_of(1, threads_per_worker=6, processes=False) as client:
        for memory_limit, n_threads in ("4MB", 2), ("128MB", 4), ("1GB", 6):
            options = {"client": client, "runner": runner, "memory_limit": memory_limit, "n_estimators": 1}
            [worker] = daskboost.train(*chunked(rows, 5000), **options).report.workers.values()
            assert worker.threads == n_threads


@on_linux
@pytest.mark.parametrize("ending", [None, ZeroDivisionError, KeyboardInterrupt])
def test_scratch_files_are_private_and_always_go(rows, tmp_path, ending):
    files = []

    def look():
        files.extend(scratch_files(tmp_path))
        if ending:
            raise ending

    try:
        fit(*rows, memory_limit="300kB", cache_dir=tmp_path, callbacks=in_round(1, look))
    except ZeroDivisionError, KeyboardInterrupt:
        assert not scratch_files(tmp_path)  # Even while the traceback is alive.
    assert sum(file.st_size for file in files) > 200_000
    assert {file.st_mode & 0o077 for file in files} == {0}
    assert not scratch_files(tmp_path)
    assert not os.listdir(tmp_path)


def test_row_state_stays_in_ram_before_codes_and_a_tree_reads_those_once_for_each_level(monkeypatch):
    X, y = make_rows(40_000, 60)
    mapped, map_page = Counter(), SpillFile.map
    monkeypatch.setattr(
        SpillFile,
        "map",
        lambda file, page: mapped.update(dict.fromkeys(page.arrays, page.size)) or map_page(file, page),
    )

    def bytes_mapped(n_estimators, **options):
        mapped.clear()
        fit(X, y, memory_limit="2400kB", n_jobs=1, n_estimators=n_estimators, max_bin=16, **options)
        return mapped.copy()

    for options, most_passes in ({}, 1 + 4), ({"grow_policy": "lossguide", "max_leaves": 12, "max_depth": 5}, 1 + 6):
        one_tree = bytes_mapped(3, **options) - bytes_mapped(2, **options)
        assert set(one_tree) == {"codes"}
        assert 3 * X.size < one_tree["codes"] < 1.1 * most_passes * X.size
    shared = {"sampling_method": "gradient_based", "subsample": 0.05, "subsample_freq": 5}
    five_trees = bytes_mapped(10, **shared) - bytes_mapped(5, **shared)
    assert 0.5 * X.size < five_trees["by_column"] < 1.1 * X.size


@pytest.mark.parametrize("is_on_cluster", [False, True])
@pytest.mark.parametrize(("memory_limit", "n_readings"), [(None, 1), ("120kB", 2)])
def test_a_source_that_fits_the_budget_is_read_once(rows, expected, is_on_cluster, memory_limit, n_readings, tmp_path):
    def read(chunk):
        with open(tmp_path / "log", "a") as log:
            log.write("." * len(chunk))
        return chunk + 0

    X, y = chunked(rows, 3000)
    with cluster_of(1, processes=False) if is_on_cluster else nullcontext() as client:
        assert fit(X.map_blocks(read, meta=X._meta), y, client=client, memory_limit=memory_limit) == expected
        wait_until(lambda: not client or is_clean(client))
    assert (tmp_path / "log").stat().st_size == n_readings * len(X)


@pytest.mark.parametrize("wrap", [da.from_zarr, zarr.open_array])
def test_a_local_zarr_store_is_decompressed_on_the_fits_own_threads(rows, expected, tmp_path, monkeypatch, wrap):
    zarr.create_array(tmp_path / "X", data=rows[0], chunks=(3000, 3))
    threads, decode = set(), numcodecs.Zstd.decode

    def noting_decode(*arguments, **keywords):
        threads.add(threading.current_thread().name.partition("_")[0])
        return decode(*arguments, **keywords)

    monkeypatch.setattr(numcodecs.Zstd, "decode", noting_decode)
    monkeypatch.setattr("daskboost.data.inputs.chunks._BAND_BYTES", (1, 2**27))  # Several, as a large store has.
    assert fit(wrap(str(tmp_path / "X")), rows[1]) == expected
    assert threads == {"daskboost"}


def test_what_fits_is_not_paged(rows, tmp_path):
    fit(*rows, cache_dir=tmp_path / "unused")
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize("runner", RUNNERS)
def test_a_disk_that_takes_no_more_is_named(client, rows, tmp_path, runner):
    fit(*rows, client=client, runner=runner, n_estimators=1)  # Compiled code is cached in files too.
    previous = client.run(limit_file_size, 10_000)
    try:
        with pytest.raises(TrainingInterrupted, match=f"could not be paged to '{tmp_path}'.*cache_dir"):
            fit(*chunked(rows, 3000), client=client, runner=runner, memory_limit="300kB", cache_dir=tmp_path)
    finally:
        client.run(limit_file_size, max(previous.values()))


def test_an_unusable_cache_dir_is_named(rows, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(TrainingInterrupted, match="cache_dir"):
        fit(*rows, memory_limit="300kB", cache_dir=tmp_path / "file")


def test_wide_deep_trees_on_a_cluster_do_not_depend_on_the_histogram_pool(client):
    data, options = make_rows(3000, 300), {"max_depth": 7, "n_estimators": 1}
    small = {"memory_limit": "16MB", "histogram_pool_size": 3}
    assert fit(*chunked(data, 1000), client=client, runner="resident", **small, **options) == fit_here(*data, **options)


PEAK = """
import sys
import dask.array as da
import daskboost

X = da.random.default_rng(0).random(tuple(map(int, sys.argv[1:])), chunks=(50_000, -1), dtype="float32")
daskboost.train(X, X[:, 0] + X[:, 1], n_estimators=1, defaults="plain", max_depth=3, memory_limit="32MB", n_jobs=2)
print(next(line.split()[1] for line in open("/proc/self/status") if line.startswith("VmHWM")))
"""


@on_linux
def test_peak_memory_does_not_grow_with_the_rows():
    def peak(n_rows, n_columns=20):
        return int(subprocess.check_output([sys.executable, "-c", PEAK, str(n_rows), str(n_columns)]))

    peak(2**22, 2)  # Compiling kernels takes memory of its own, and this many rows have wide bins.
    assert peak(6_000_000) < 1.1 * peak(1_500_000)


WIDE = """
import numpy as np
import daskboost

def kilobytes(name):
    return next(int(line.split()[1]) for line in open("/proc/self/status") if line.startswith(name))

def fit(X, y, **options):
    return daskboost.train(X, y, n_estimators=1, defaults="plain", max_depth=12,
                           min_child_samples=1, reg_lambda=0, n_jobs=2, **options)

rng = np.random.default_rng(0)
X = rng.integers(16, size=(2000, 5000), dtype=np.uint8)
y = X[:, :12] // 8 @ 2.0 ** np.arange(12)
fit(X[:, :20], y, memory_limit="300kB")  # Compiling kernels takes memory of its own.
open("/proc/self/clear_refs", "w").write("5")  # Forget the peak so far.
before = kilobytes("VmRSS")
model = fit(X, y, memory_limit="48MB")
growth = kilobytes("VmHWM") - before
print(growth, len(model.to_frame()), model.to_bytes() == fit(X, y, memory_limit="4GB").to_bytes())
"""


@on_linux
def test_five_thousand_columns_at_depth_twelve_train_within_the_budget():
    kilobytes, n_nodes, is_same = subprocess.check_output([sys.executable, "-c", WIDE], text=True).split()
    assert int(n_nodes) > 2000  # Each node's histogram takes 1.4 MB.
    assert int(kilobytes) * 1024 < 1.25 * 48e6  # The bins and the trees come on top.
    assert is_same == "True"


def test_a_store_three_times_the_workers_memory_trains_with_default_options(tmp_path):
    limit, n_columns, chunk_rows = 500 * 10**6, 32, 110_000  # A chunk has 28 MB.
    chunk, labels = make_rows(chunk_rows, n_columns)
    chunk = np.nan_to_num(chunk).round(1).astype(np.float64)
    n_chunks = 3 * 2 * limit // chunk.nbytes + 1
    store = zarr.create_array(
        tmp_path / "X", shape=(n_chunks * chunk_rows, n_columns), chunks=chunk.shape, dtype="f8", compressors=None
    )
    store[:chunk_rows] = chunk
    for number in range(1, n_chunks):  # Links, to spare the disk.
        (tmp_path / f"X/c/{number}").mkdir()
        os.link(tmp_path / "X/c/0/0", tmp_path / f"X/c/{number}/0")
    X, y = da.from_zarr(tmp_path / "X"), da.tile(da.from_array(labels), n_chunks)
    expected = fit(X, y, n_estimators=2, memory_limit=psutil.virtual_memory().total)

    with cluster_of(2, threads_per_worker=4, memory_limit=limit) as client:
        pids = client.run(os.getpid)
        assert fit(X, y, client=client, n_estimators=2) == expected
        assert client.run(os.getpid) == pids
        changes = [event for address in pids for _, event in client.get_events(address)]
        assert {event["status"] for event in changes if event["action"] == "worker-status-change"} == {"running"}
