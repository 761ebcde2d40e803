"""Real workers are frozen, and the model does not change."""

import os
import signal
import time
from functools import partial

import numpy as np
import pytest
from runner_support import OPTIONS, RUNNERS, chunked, disturb, first_time, fit, in_round

import daskboost


@pytest.mark.parametrize("runner", RUNNERS)
def test_a_frozen_worker_is_given_up(client, rows, expected, runner):
    address, pid = min(client.run(os.getpid).items())
    callbacks = in_round(2, lambda: os.kill(pid, signal.SIGSTOP))
    try:
        assert (
            fit(*chunked(rows, 3000), client=client, runner=runner, worker_timeout=2, callbacks=callbacks) == expected
        )
        assert address not in client.nthreads()
    finally:
        os.kill(pid, signal.SIGKILL)


def freezing_once(X, marker):
    """The same array, but the first worker to read a chunk stops, and leaves its pid in `marker`."""

    def read(chunk):
        if first_time(marker):
            marker.write_text(str(os.getpid()))
            os.kill(os.getpid(), signal.SIGSTOP)
        return chunk

    return X.map_blocks(read, meta=X._meta)


@pytest.mark.parametrize("entry", ["train", "cv"])
def test_a_worker_that_freezes_in_the_first_reading_is_given_up(client, rows, expected, entry, tmp_path, caplog):
    marker = tmp_path / "pid"
    caplog.set_level("WARNING", "daskboost")
    X, y = chunked(rows, 3000)
    X, where = freezing_once(X, marker), {"client": client, "worker_timeout": 2}
    try:
        if entry == "train":
            assert fit(X, y, **where) == expected
        else:
            assert daskboost.cv(X, y, n_folds=2, **OPTIONS, **where).equals(daskboost.cv(*rows, n_folds=2, **OPTIONS))
        assert "has been silent" in caplog.text  # Dask itself would drop it only after five minutes.
    finally:
        os.kill(int(marker.read_text()), signal.SIGKILL)


@pytest.mark.parametrize("entry", ["Dataset", "score"])
def test_a_worker_that_freezes_outside_a_fit_is_given_up(client, rows, expected, entry, tmp_path, caplog):
    marker = tmp_path / "pid"
    caplog.set_level("WARNING", "daskboost")
    X, y = chunked(rows, 3000)
    # A worker sends no heartbeat while it imports scikit-learn, and the healthy one must not be given up too.
    estimator = daskboost.DaskBoostClassifier(**OPTIONS).fit(*rows)
    accuracy = np.mean(estimator.predict(rows[0]) == rows[1])
    client.run(daskboost.DaskBoostClassifier.score, estimator, *rows)
    X = freezing_once(X, marker)
    try:
        if entry == "Dataset":
            assert fit(daskboost.Dataset(X, y, client=client, worker_timeout=2), runner="threads") == expected
        else:
            assert estimator.set_params(client=client, worker_timeout=2).score(X, y) == pytest.approx(accuracy)
        assert "has been silent" in caplog.text
    finally:
        os.kill(int(marker.read_text()), signal.SIGKILL)


def test_a_slow_step_is_not_taken_for_a_frozen_worker(client, rows, expected):
    workers = client.nthreads()
    disturb(client, 3, partial(time.sleep, 4))
    assert fit(*chunked(rows, 3000), client=client, runner="resident", worker_timeout=2) == expected
    assert client.nthreads() == workers
