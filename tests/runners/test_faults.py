"""Real workers are killed, retired and added, and the model does not change."""

import os
import signal
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import dask.array as da
import numpy as np
import pytest
from runner_support import (
    OPTIONS,
    RUNNERS,
    chunked,
    cluster_of,
    die_once,
    disturb,
    fail,
    first_time,
    fit,
    fit_here,
    footprint,
    in_round,
    is_clean,
    kill_a_worker,
    make_rows,
    rows_by_worker,
    shards_by_worker,
    wait_until,
    while_binning,
)

import daskboost
from daskboost.runtime.errors import TrainingInterrupted

pytestmark = pytest.mark.usefixtures("lockstep")


@pytest.mark.parametrize("runner", RUNNERS)
@pytest.mark.usefixtures("reads_twice")
def test_workers_killed_while_binning_mid_tree_and_in_the_last_round(client, rows, expected, runner, tmp_path):
    X, y = chunked(rows, 1500)
    X = while_binning(X, partial(die_once, tmp_path / "binning"))
    callbacks = [
        *in_round(2, lambda: disturb(client, 2, partial(die_once, tmp_path / "tree"))),
        *in_round(OPTIONS["n_estimators"] - 1, lambda: client.wait_for_workers(2) or kill_a_worker(client)),
    ]
    assert fit(X, y, client=client, runner=runner, callbacks=callbacks) == expected
    assert (tmp_path / "binning").exists()
    assert (tmp_path / "tree").exists()


def test_only_lost_shards_are_rebuilt_and_paged_ones_too(client):
    data, seen = make_rows(160_000), {}

    def kill():
        seen["before"] = shards_by_worker(client)
        del seen["before"][kill_a_worker(client)]

    def look():
        seen["after"] = shards_by_worker(client)

    callbacks = in_round(2, kill) + in_round(3, look)
    model = fit(*chunked(data, 40_000), client=client, runner="resident", memory_limit="4MB", callbacks=callbacks)
    assert model == fit_here(*data)
    [(survivor, shards)] = seen["before"].items()
    assert len(shards.items() & seen["after"][survivor].items()) >= len(shards) - 2  # The new worker may take some.


@pytest.mark.usefixtures("lockstep")
@pytest.mark.parametrize(("runner", "drives"), [("resident", False), ("graph", True)])
def test_a_worker_is_killed_while_rounds_share_a_sample(client, rows, runner, drives):
    # The metric has taken the survivor's rows past the draw, so they have to go back for it.
    options = {"sampling_method": "gradient_based", "subsample": 0.3, "subsample_freq": 3, "eval_metric": "logloss"}
    callbacks = in_round(4, lambda: kill_a_worker(client, drives))
    model = fit(*chunked(rows, 3000), client=client, runner=runner, **options, callbacks=callbacks)
    assert model == fit_here(*rows, **options)


def test_data_in_memory_outlives_every_worker(client, rows, expected):
    def kill_all():
        for pid in client.run(os.getpid).values():
            os.kill(pid, signal.SIGKILL)

    assert fit(*rows, client=client, runner="resident", callbacks=in_round(3, kill_all)) == expected


def test_the_cluster_is_restarted(client, rows, expected):
    assert fit(*chunked(rows, 3000), client=client, runner="graph", callbacks=in_round(3, client.restart)) == expected


@pytest.mark.parametrize("runner", RUNNERS)
def test_workers_join_and_retire(rows, expected, runner):
    with cluster_of(1, processes=False) as client:
        [first], shares = client.nthreads(), []

        def grow():
            client.cluster.scale(3)
            client.wait_for_workers(3)
            time.sleep(1.5)  # The runner looks for new workers twice a second.

        callbacks = [
            *in_round(1, grow),
            *in_round(3, lambda: shares.extend(rows_by_worker(client).values())),
            *in_round(4, lambda: client.retire_workers([first])),
        ]
        assert fit(*chunked(rows, 12_000), client=client, runner=runner, callbacks=callbacks) == expected
        assert shares == [4000] * 3


def test_an_adaptive_cluster_starts_workers_and_keeps_them_until_the_end(rows, expected):
    with cluster_of(0, processes=False) as client:
        client.cluster.adapt(minimum=0, maximum=2, interval="100ms", wait_count=3)
        held = []
        callbacks = in_round(2, lambda: time.sleep(1.5) or held.extend(rows_by_worker(client).values()))
        assert fit(*chunked(rows, 3000), client=client, runner="resident", callbacks=callbacks) == expected
        assert sum(held) == 12_000
        wait_until(lambda: not client.cluster.scheduler.workers)


def test_a_dataset_trains_on_the_cluster_that_keeps_it_until_that_closes(rows, expected):
    with cluster_of(1, processes=False) as client:
        data = daskboost.Dataset(*chunked(rows, 3000), client=client)
        assert fit(data) == expected
    for entry in (daskboost.train, daskboost.cv):
        with pytest.raises(ValueError, match=r"client was closed.*store="):
            entry(data)


def close_a_worker(client):
    """For a cluster without nannies, where none takes its place."""
    client.cluster.sync(client.cluster.workers[0].close)


def interrupted(match, *data, **options):
    """Train, expecting to be stopped after round 2 with those rounds kept."""
    with pytest.raises(TrainingInterrupted, match=match) as caught:
        fit(*data, **options)
    assert caught.value.model.n_rounds == 2


@pytest.mark.parametrize("runner", RUNNERS)
def test_no_worker_returns(rows, runner):
    with cluster_of(1, processes=False) as client:
        callbacks = in_round(2, lambda: close_a_worker(client))
        interrupted(
            "No worker", *chunked(rows, 3000), client=client, runner=runner, worker_timeout=1, callbacks=callbacks
        )


def test_scattered_data_is_lost_with_its_worker(client, rows):
    address = min(client.nthreads())
    X = da.from_delayed(client.scatter(rows[0], workers=[address]), rows[0].shape, rows[0].dtype)
    callbacks = in_round(2, lambda: client.restart_workers(list(client.nthreads())))
    interrupted("Scattered data", X, rows[1], client=client, runner="resident", callbacks=callbacks)


@pytest.mark.parametrize(("damage", "cause"), [("unreadable", "No such file"), ("changed", "changed")])
def test_a_source_that_cannot_give_the_lost_rows_again(rows, tmp_path, damage, cause):
    X, y = rows
    path = tmp_path / "X.npy"
    np.save(path, X)
    source = da.from_delayed(da.core.delayed(np.load)(path), X.shape, X.dtype)
    with cluster_of(2, processes=False) as client:

        def lose_rows():
            path.unlink() if damage == "unreadable" else np.save(path, X[::-1])
            close_a_worker(client)

        interrupted(cause, source, y, client=client, runner="resident", callbacks=in_round(2, lose_rows))


@pytest.mark.parametrize("runner", RUNNERS)
@pytest.mark.usefixtures("reads_twice")
def test_an_error_on_a_worker_reaches_the_caller_and_leaves_nothing(client, rows, runner):
    X, y = chunked(rows, 3000)
    disturb(client, 3, fail)
    with pytest.raises(ConnectionError, match="its own") as in_step:
        fit(X, y, client=client, runner=runner)
    wait_until(lambda: is_clean(client))
    with pytest.raises(ConnectionError, match="its own") as in_binning:
        fit(while_binning(X, fail), y, client=client, runner=runner)
    wait_until(lambda: is_clean(client))
    del in_step, in_binning  # Until here their tracebacks were alive, as in a notebook.


@pytest.fixture
def ctrl_c():
    """A shell starts background jobs with SIGINT ignored, and Python then leaves it so."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous)


@pytest.mark.usefixtures("ctrl_c")
@pytest.mark.parametrize("runner", RUNNERS)
@pytest.mark.parametrize("stage", ["binning", "step"])
@pytest.mark.usefixtures("reads_twice")
def test_ctrl_c_leaves_nothing(client, rows, runner, stage, tmp_path):
    caller = os.getpid()

    def press():
        if first_time(tmp_path / "pressed"):
            os.kill(caller, signal.SIGINT)
        time.sleep(0.5)

    X, y = chunked(rows, 3000)
    if stage == "step":
        disturb(client, 3, press)
    with pytest.raises(KeyboardInterrupt):
        fit(while_binning(X, press) if stage == "binning" else X, y, client=client, runner=runner)
    wait_until(lambda: is_clean(client))


KILLED_CLIENT = """
import os, signal, sys
from distributed import Client
from runner_support import chunked, fit, in_round, make_rows

callbacks = in_round(4, lambda: os.kill(os.getpid(), signal.SIGKILL))
client = Client(sys.argv[1])
fit(*chunked(make_rows(), 3000), runner="resident", checkpoint_dir=sys.argv[2], callbacks=callbacks)
"""


def test_a_killed_client_is_forgotten_and_its_checkpoint_resumes(client, rows, expected, tmp_path):
    command = [sys.executable, "-c", KILLED_CLIENT, client.scheduler.address, tmp_path]
    assert subprocess.run(command, cwd=Path(__file__).parent).returncode == -signal.SIGKILL
    wait_until(lambda: is_clean(client))

    rounds = []
    callbacks = [lambda progress: rounds.append(progress.round)]
    assert (
        fit(*chunked(rows, 5000), client=client, runner="graph", checkpoint_dir=tmp_path, callbacks=callbacks)
        == expected
    )
    assert rounds[0] > 1


@pytest.mark.parametrize("runner", RUNNERS)
def test_init_model_continues_on_a_cluster(client, rows, runner):
    initial = daskboost.train(*rows, **OPTIONS)
    assert fit(*chunked(rows, 5000), client=client, runner=runner, init_model=initial) == fit_here(
        *rows, init_model=initial
    )


def test_twenty_fits_leave_nothing_behind(client):
    X = da.random.default_rng(0).random((200_000, 20), chunks=(50_000, 20), dtype=np.float32)
    scheduler = client.cluster.scheduler

    def after_fits(n_fits):
        for number in range(n_fits):
            limit = "8MB" if number % 4 > 1 else None
            fit(
                X,
                X[:, 0] > 0.5,
                client=client,
                runner=RUNNERS[number % 2],
                n_estimators=1,
                max_depth=2,
                memory_limit=limit,
            )
        wait_until(lambda: is_clean(client))
        return sum(client.run(footprint).values()), len(scheduler.task_prefixes)

    (before, prefixes_before), (after, prefixes_after) = after_fits(4), after_fits(20)
    assert (after - before < [30, 8, 8]).all()  # One fit holds 15 MB, two files and four threads.
    assert prefixes_after == prefixes_before
    assert not scheduler.task_groups
