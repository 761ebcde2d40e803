"""Real workers are frozen with worker-ttl off. The model does not change, and the workers are left alone."""

import os
import signal
import threading
import time
from contextlib import contextmanager
from functools import partial

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from distributed import Client, Event
from runner_support import (
    OPTIONS,
    RUNNERS,
    chunked,
    cluster_of,
    count_tasks,
    disturb,
    fit,
    freeze_once,
    freezing,
    in_round,
    is_clean,
    outlast,
    wait_until,
    while_binning,
)

import daskboost
from daskboost.runtime.monitor import ClusterMonitor

TIMEOUT = 1.5  # Three heartbeats: no less is ever taken for silence.


@pytest.fixture(scope="module")
def two_processes():
    # The active memory manager drops, at a time of its own, the second copy of data that a test has broadcast.
    settings = {"distributed.scheduler.worker-ttl": None, "distributed.scheduler.active-memory-manager.start": False}
    with dask.config.set(settings), cluster_of(2) as client:
        yield client


@pytest.fixture
def where(client, caplog):
    """The options of a call. Afterwards the same processes must be in the cluster, with nothing of ours on them."""
    caplog.set_level("WARNING", "daskboost")
    pids = client.run(os.getpid)
    yield {"client": client, "worker_timeout": TIMEOUT}
    for pid in pids.values():
        os.kill(pid, signal.SIGCONT)
    assert client.run(os.getpid) == pids
    wait_until(lambda: is_clean(client) and not any(client.run(count_tasks).values()))


@contextmanager
def silent_worker(client):
    """Freeze a worker for longer than the timeout, while nothing watches. Give its address and a way to thaw it."""
    address, pid = min(client.run(os.getpid).items())
    workers = client.cluster.scheduler.workers
    os.kill(pid, signal.SIGSTOP)
    try:
        wait_until(lambda: max(worker.last_seen for worker in workers.values()) > workers[address].last_seen + TIMEOUT)
        yield address, partial(os.kill, pid, signal.SIGCONT)
    finally:
        os.kill(pid, signal.SIGCONT)


@pytest.mark.usefixtures("lockstep")
@pytest.mark.parametrize("runner", RUNNERS)
def test_a_fit_leaves_a_frozen_worker_and_other_peoples_tasks_alone(client, where, rows, expected, runner, caplog):
    address, pid = min(client.run(os.getpid).items())
    X, y = client.persist(chunked(rows, 3000), workers=[address])
    with Client(client.scheduler.address, set_as_default=False) as other:
        started, released = Event(client=other), Event(client=other)
        theirs = other.submit(outlast, started, released, workers=[address])
        assert started.wait(20)
        callbacks = in_round(2, lambda: os.kill(pid, signal.SIGSTOP))
        assert fit(X, y, runner=runner, callbacks=callbacks, **where) == expected
        assert f"{address}, which has been silent" in caplog.text
        assert address in client.nthreads()
        os.kill(pid, signal.SIGCONT)
        released.set()
        assert theirs.result(20)


@pytest.mark.parametrize("phase", ["inspecting", "binning"])
@pytest.mark.usefixtures("reads_twice")
def test_a_task_that_is_stuck_on_a_frozen_worker_runs_elsewhere(where, rows, expected, phase, tmp_path, caplog):
    X, y = chunked(rows, 3000)
    if phase == "inspecting":
        X = X.map_blocks(partial(freezing, tmp_path / "frozen"), meta=X._meta, chunks=((np.nan,) * 4, X.shape[1:]))
    else:
        X = while_binning(X, partial(freeze_once, tmp_path / "frozen"))
    assert fit(X, y, runner="resident", **where) == expected
    assert "has been silent" in caplog.text


def test_every_call_gets_round_a_worker_that_is_silent_already(client, where, rows, expected):
    # A worker sends no heartbeat while it imports scikit-learn.
    estimator = daskboost.DaskBoostClassifier(**OPTIONS).fit(*rows)
    client.run(daskboost.DaskBoostClassifier.score, estimator, *rows)
    accuracy, table = estimator.score(*rows), daskboost.cv(*rows, n_folds=2, **OPTIONS)
    X, y = client.persist(chunked(rows, 3000), workers=[min(client.nthreads())])
    everywhere = da.from_delayed(client.scatter(rows[0], broadcast=True), X.shape, X.dtype)
    kept = daskboost.Dataset(X, y, **where)
    frame = dd.from_pandas(pd.DataFrame({"x": range(900), "y": 1.0}), npartitions=3).shuffle("x", shuffle_method="p2p")

    with silent_worker(client) as (address, thaw), ClusterMonitor(client, TIMEOUT) as monitor:
        assert len(monitor.wait_for_workers()) == 1  # The scheduler's first answer shows it.
        assert fit(X, y, runner="threads", **where) == expected
        assert fit(everywhere, y, runner="resident", **where) == expected
        assert daskboost.Dataset(frame[["x"]], frame.y, **where).n_rows == 900
        assert fit(kept, runner="resident", **where) == expected
        assert daskboost.cv(X, y, n_folds=2, runner="resident", **OPTIONS, **where).equals(table)
        assert estimator.set_params(runner="resident", **where).fit(X, y).score(X, y) == pytest.approx(accuracy)
        made = daskboost.Dataset(X, y, **where)
        ours = [task for task in client.cluster.scheduler.tasks.values() if task.prefix.name == "daskboost-bin"]
        assert ours
        assert not any(task.worker_restrictions for task in ours)  # Any worker can make them again.
        del ours
        thaw()
        wait_until(lambda: address in monitor.workers)
    assert fit(made, runner="resident", **where) == expected


def test_the_only_copy_of_scattered_data_is_waited_for_only_under_worker_ttl(client, where, rows, expected):
    scattered = client.scatter(rows[0], workers=[min(client.nthreads())])
    X, scheduler = da.from_delayed(scattered, rows[0].shape, rows[0].dtype), client.cluster.scheduler
    with silent_worker(client) as (address, thaw):
        with pytest.raises(daskboost.TrainingInterrupted, match=f"{address}.*read from storage"):
            fit(X, rows[1], **where)
        scheduler.worker_ttl = 300
        threading.Timer(1.5, thaw).start()
        try:
            assert fit(X, rows[1], **where) == expected
        finally:
            scheduler.worker_ttl = None
    scattered.release()


def test_a_slow_step_is_not_taken_for_a_frozen_worker(client, where, rows, expected, caplog):
    disturb(client, 3, partial(time.sleep, 2 * TIMEOUT))
    assert fit(*chunked(rows, 3000), runner="resident", **where) == expected
    assert "silent" not in caplog.text
