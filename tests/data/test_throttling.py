"""Where memory is short, chunks are read one at a time, and the rows are the same."""

import threading
import time
import weakref

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from distributed import Client, LocalCluster

from daskboost.data.inputs import throttling
from tests.data.helpers import assert_same, streamed

X = np.random.default_rng(0).random((240_000, 20))
y = X[:, 0].copy()


class Reads:
    """Makes chunks of X, and notes how many are in memory at once."""

    def __init__(self):
        self.held, self.most_held, self.lock = set(), 0, threading.Lock()

    def chunk(self, start):
        chunk = X[start : start + 30_000].copy()
        with self.lock:
            self.held.add(id(chunk))
            self.most_held = max(self.most_held, len(self.held))
        weakref.finalize(chunk, self.held.discard, id(chunk))
        time.sleep(0.005)  # So that other threads start theirs if they may.
        return chunk

    def array(self):
        chunks = [dask.delayed(self.chunk, pure=False)(start) for start in range(0, len(X), 30_000)]
        return da.concatenate([da.from_delayed(chunk, (30_000, X.shape[1]), X.dtype) for chunk in chunks])


@pytest.mark.parametrize("free_bytes", [0, 2**40])
def test_threads_read_together_only_if_there_is_room(free_bytes, monkeypatch):
    monkeypatch.setattr(throttling, "free_bytes", lambda: free_bytes)
    reads = Reads()
    lazy = reads.array()
    dataset = streamed(lazy, lazy[:, 0], n_jobs=4)
    assert reads.most_held > 2 if free_bytes else reads.most_held <= 2  # A task sketches two of these chunks.
    assert_same(dataset, streamed(X, y))


def layouts(client):
    narrow = X[:, :5]
    lazy = da.from_array(narrow, chunks=(20_000, 2))
    yield lazy, da.from_array(y, chunks=140_000)
    yield client.persist(lazy), y
    yield da.from_delayed(client.scatter(narrow), narrow.shape, narrow.dtype), lazy[:, 0].rechunk(-1)
    for method in ("tasks", "p2p"):
        yield da.from_array(narrow, chunks=(-1, 1)).rechunk((80_000, -1), method=method), y
    frame = dd.from_pandas(pd.DataFrame(narrow), npartitions=7)
    yield frame, frame[0]


@pytest.mark.filterwarnings("ignore:Sending large graph")
def test_any_graph_gives_the_same_rows_on_workers_without_room(monkeypatch):
    monkeypatch.setattr(throttling, "free_bytes_under", lambda limit, used: 0)
    expected = streamed(X[:, :5], y)
    settings = {"processes": False, "threads_per_worker": 2, "dashboard_address": "127.0.0.1:0"}
    with LocalCluster(n_workers=2, **settings) as cluster, Client(cluster) as client:
        for features, labels in layouts(client):
            assert_same(streamed(features, labels, client=client), expected)
