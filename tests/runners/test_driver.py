"""The driver is on a worker and runs ahead, yet the caller sees what it would of a fit in its own process."""

import json
import os
import threading
import time
from functools import partial

import numpy as np
import pytest
from distributed import Client
from runner_support import (
    OPTIONS,
    RUNNERS,
    chunked,
    die_once,
    fit,
    fit_here,
    in_round,
    is_clean,
    kill_a_worker,
    make_rows,
    rounds_driven,
    wait_until,
)

import daskboost
from daskboost.runners.cluster.session import WorkerSession
from daskboost.runners.cluster.worker_group import WorkerGroup


@pytest.fixture
def far_ahead(monkeypatch):
    monkeypatch.setattr("daskboost.runners.cluster.caller._LEAD_ROUND_TRIPS", 10**6)


def wait_for_the_driver(client, n_rounds):
    wait_until(lambda: max(client.run(rounds_driven).values()) >= n_rounds)


@pytest.mark.usefixtures("far_ahead")
@pytest.mark.parametrize("runner", ["worker", *RUNNERS])
def test_a_stop_cuts_back_the_rounds_that_the_driver_has_gone_on_with(client, rows, runner, tmp_path, capsys):
    def train(folder, wait, *data, **where):
        seen = []
        callbacks = [seen.append, *in_round(1, wait), lambda progress: progress.round == 4]
        options = {"n_estimators": 9, "eval_set": [(rows[0][:900], rows[1][:900])], "compress_ensemble": True}
        model = fit(*data, **options, **where, verbose=2, checkpoint_dir=tmp_path / folder, callbacks=callbacks)
        saved = json.loads((tmp_path / folder / "checkpoint.json").read_text())
        return model, seen, capsys.readouterr().out, saved["rounds"], saved["model"]

    there = train("there", partial(wait_for_the_driver, client, 9), *chunked(rows, 3000), client=client, runner=runner)
    assert there == train("here", lambda: None, *rows)
    wait_until(lambda: is_clean(client))


@pytest.mark.usefixtures("far_ahead")
def test_an_error_in_a_round_that_is_cut_back_is_not_raised(client, rows):
    def fails_later(y, margin):
        if margin.any():
            raise ZeroDivisionError
        return margin - y, np.ones(len(y))

    where = {"client": client, "runner": "resident", "objective": fails_later}
    stop = [lambda progress: time.sleep(0.2) or True]
    assert fit(*chunked(rows, 3000), **where, callbacks=stop) == fit_here(*rows, objective=fails_later, callbacks=stop)
    with pytest.raises(ZeroDivisionError):
        fit(*chunked(rows, 3000), **where)


@pytest.mark.usefixtures("far_ahead")
def test_the_drivers_worker_is_killed_when_the_shards_are_ahead_of_the_caller(client):
    X, y = make_rows(30_000)
    X[:, 3:] = X[:, 3:] > 0  # These are bundled.
    options = {"n_estimators": 60, "eval_set": [(X[:900], y[:900])], "optimizer": "conjugate", "learning_rate": None}
    rounds = []
    kill = in_round(1, lambda: wait_for_the_driver(client, 60) or kill_a_worker(client, drives=True))
    callbacks = [*kill, lambda progress: rounds.append(progress.round)]
    model = daskboost.train(
        *chunked([X, y], 5000), client=client, runner="resident", **OPTIONS | options, callbacks=callbacks
    )
    assert model.to_bytes() == fit_here(X, y, **options)
    assert (rounds, model.report.recoveries) == (list(range(1, 61)), 1)


@pytest.mark.usefixtures("lockstep")
@pytest.mark.parametrize("runner", ["worker", "graph"])
def test_the_drivers_worker_is_killed_in_a_round_and_before_compression(client, rows, runner):
    def kill():
        client.wait_for_workers(2)
        kill_a_worker(client, drives=True)

    callbacks = in_round(2 if runner == "graph" else OPTIONS["n_estimators"], kill)
    model = fit(*chunked(rows, 3000), client=client, runner=runner, compress_ensemble=True, callbacks=callbacks)
    assert model == fit_here(*rows, compress_ensemble=True)


def test_a_custom_metric_runs_beside_the_driver_unless_it_cannot_be_sent(client, rows):
    lock = threading.Lock()

    def accuracy(y, p):
        return np.mean((p > 0.5) == y)

    def locked(y, p):
        with lock:
            return accuracy(y, p)

    def process(y, p):
        return os.getpid()

    data = chunked(rows, 3000)
    for metric in accuracy, locked:
        options = {"eval_set": [data], "eval_metric": metric, "early_stopping_rounds": 1, "n_estimators": 30}
        assert fit(*data, client=client, runner="resident", **options) == fit_here(*rows, **options)
    model = daskboost.train(*data, client=client, eval_metric=process, **OPTIONS)
    assert model.history["train"]["process"][0] == client.run(os.getpid)[model.report.driver]


def test_auto_fetches_small_data_for_an_objective_that_cannot_be_sent(client, rows):
    lock = threading.Lock()

    def locked(y, margin):
        with lock:
            return margin - y, np.ones(len(y))

    assert fit(*chunked(rows, 3000), client=client, objective=locked) == fit_here(*rows, objective=locked)


def test_the_caller_is_sent_little_more_than_the_trees(client, monkeypatch):
    groups, close = [], WorkerGroup.close
    monkeypatch.setattr(WorkerGroup, "close", lambda group: groups.append(group) or close(group))
    data = chunked(make_rows(100_000), 50_000)
    model = daskboost.train(*data, client=client, runner="resident", eval_set=[data], eval_metric="auc", **OPTIONS)
    assert groups[0].rpc.traffic.received < model.__sizeof__() + 20_000 < model.report.bytes_sent / 50


@pytest.mark.usefixtures("far_ahead")
def test_a_client_that_closes_leaves_the_rounds_that_it_had_received(client, rows):
    with Client(client.cluster, set_as_default=False) as own, pytest.raises(daskboost.TrainingInterrupted) as raised:
        fit(*chunked(rows, 3000), client=own, runner="resident", n_estimators=10_000, callbacks=in_round(2, own.close))
    model = raised.value.model
    assert model.n_rounds >= 2
    expected = daskboost.train(*rows, **OPTIONS | {"n_estimators": model.n_rounds})
    np.testing.assert_array_equal(model.predict(rows[0]), expected.predict(rows[0]))
    wait_until(lambda: is_clean(client))


def test_the_drivers_worker_is_lost_just_after_it_has_cut_a_shard(client, rows, expected, tmp_path):
    def die_after_a_cut(assign=WorkerSession.assign):
        def disturbed(session, assignment):
            WorkerSession.assign = assign
            if session.mailbox:
                die_once(tmp_path / "died")
            return assign(session, assignment)

        disturbed.__qualname__, disturbed.__module__ = assign.__qualname__, assign.__module__  # For pickle.
        WorkerSession.assign = disturbed

    client.run(die_after_a_cut)
    assert fit(*chunked(rows, len(rows[1])), client=client, runner="resident") == expected
    assert (tmp_path / "died").exists()
