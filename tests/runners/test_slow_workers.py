"""A worker that lags only slows a fit, and one that stays slow loses its rows."""

import socket
import sys
import time

import pytest
from runner_support import OPTIONS, chunked, cluster_of, first_time, fit_here, make_rows

import daskboost
from daskboost.growth.parallel.histogram_steps import BuildDense
from daskboost.runners.cluster import registry
from daskboost.runners.cluster.stragglers import Speeds
from daskboost.shards.steps import TakeGradients


@pytest.fixture(scope="module")
def client():
    with cluster_of(3, processes=False, protocol="tcp://", host="127.0.0.1") as client:
        yield client


@pytest.mark.skipif(sys.platform != "linux", reason="only there does Dask limit how long data may lie unread")
@pytest.mark.parametrize("penalty", [0, 1e-9], ids=["among workers", "to the driver"])
def test_histograms_may_lie_unread_past_dasks_tcp_timeout(client, penalty, monkeypatch, tmp_path):
    def set_timeout(stream):  # Dask's own setting cannot be below 11 s.
        stream.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 300)

    def lagging(step, context, *arguments, run=BuildDense.run):
        time.sleep(2 * (context.rank.number == 0 and first_time(tmp_path / "lagged")))
        return run(step, context, *arguments)

    X, y = make_rows(1500, 1500)  # A histogram is more than a socket takes in unread.
    options = {"n_estimators": 1, "max_depth": 1, "feature_first_use_penalty": penalty}
    expected = fit_here(X, y, **options)
    monkeypatch.setattr("distributed.comm.tcp.set_tcp_timeout", set_timeout)
    monkeypatch.setattr(BuildDense, "run", lagging)
    monkeypatch.setattr("daskboost.runners.cluster.runner.PROBE_BYTES", 1)  # A probe would enlarge the buffers.
    model = daskboost.train(X, y, client=client, runner="resident", **OPTIONS | options)
    assert (model.to_bytes(), model.report.recoveries) == (expected, 0)


def slow_down(monkeypatch, drives, seconds_for):
    """Make one worker take longer over its gradients: the first driver's, or another. Returns a list of its session."""
    chosen = []

    def slowly(step, context, run=TakeGradients.run):
        if not chosen:
            chosen.append(next(held for held in registry._sessions.values() if bool(held.mailbox) == drives))
        time.sleep(seconds_for(context.n_rows, context._store is chosen[0].store))
        return run(step, context)

    monkeypatch.setattr(TakeGradients, "run", slowly)
    monkeypatch.setattr("daskboost.runners.cluster.stragglers._WINDOW_SECONDS", 0.0)
    return chosen


def test_a_worker_keeps_rows_in_proportion_to_its_speed(client, rows, monkeypatch):
    options = {"n_estimators": 7, "max_depth": 1}
    expected = fit_here(*rows, **options)
    slow = slow_down(monkeypatch, False, lambda n_rows, is_slow: n_rows * (8e-5 if is_slow else 2e-5))
    model = daskboost.train(*chunked(rows, 3000), client=client, runner="resident", **OPTIONS | options)
    assert model.to_bytes() == expected
    assert model.report.workers[slow[0].worker.address].rows == pytest.approx(12_000 / 9, rel=0.5)


@pytest.mark.parametrize("drives", [False, True])
def test_a_worker_that_is_slow_whatever_it_holds_is_left_out(client, rows, drives, monkeypatch):
    options = {"n_estimators": 12, "max_depth": 1}
    expected = fit_here(*rows, **options)
    slow = slow_down(monkeypatch, drives, lambda n_rows, is_slow: 0.25 * is_slow)
    model = daskboost.train(*chunked(rows, 3000), client=client, runner="resident", **OPTIONS | options)
    assert model.to_bytes() == expected
    assert model.report.workers[slow[0].worker.address].rows == 0
    assert model.report.driver != slow[0].worker.address


def test_one_long_delay_moves_nothing_and_a_worker_that_was_left_out_is_tried_again():
    speeds, rows, threads, now = Speeds(0.0, {}), {"a": 100, "b": 100}, {"a": 1, "b": 1}, [0.0]

    def window(seconds):
        speeds.busy |= {"a": 1.0, "b": seconds}
        now[0] += seconds
        return speeds.review(now[0], rows, threads)

    assert not any(map(window, [1, 1, 200, 1, 1, 1, 1.2, 1.2, 1.2, 1.2]))
    assert list(map(window, [20, 20, 20])) == [False, False, True]
    assert speeds.weights(threads) == {"a": 1.0}
    assert window(301)
    assert speeds.weights(threads) == {"a": 1.0, "b": 0.2}
