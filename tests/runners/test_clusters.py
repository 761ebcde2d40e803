"""Any layout and any runner give the model of one thread."""

import logging
import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import dask.array as da
import numpy as np
import pytest
import scipy.sparse
from dask.callbacks import Callback
from distributed import Client, SchedulerPlugin, span, wait
from runner_support import (
    OPTIONS,
    RUNNERS,
    assert_no_sessions,
    chunked,
    cluster_of,
    delay_probes,
    fit,
    fit_here,
    fit_in_task,
    in_round,
    is_clean,
    make_rows,
    rows_by_worker,
    set_cost_of_a_code,
    wait_until,
)

import daskboost
from daskboost.runners import costs
from daskboost.runners.base import FAN_IN
from daskboost.runners.cluster.transport import PROBE_BYTES
from tests.boosting.support import variant

pytestmark = pytest.mark.usefixtures("lockstep")


@pytest.fixture(scope="module")
def seven_workers():
    with cluster_of(7, processes=False, protocol="tcp://", host="127.0.0.1") as client:
        yield client


@pytest.mark.parametrize("runner", ["auto", "threads", "worker", *RUNNERS])
@pytest.mark.parametrize("chunk_rows", [700, 12_000, None])
def test_two_workers_give_the_same_bytes(client, rows, expected, runner, chunk_rows):
    assert fit(*(chunked(rows, chunk_rows) if chunk_rows else rows), client=client, runner=runner) == expected
    wait_until(lambda: is_clean(client))


@pytest.mark.parametrize("runner", RUNNERS)
def test_seven_workers_give_the_same_bytes_on_sorted_rows(seven_workers, rows, runner):
    X, y = rows
    for order in np.argsort(y), np.argsort(X[:, 0]):
        data = X[order], y[order]
        assert fit(*chunked(data, 5000), client=seven_workers, runner=runner, n_estimators=3) == fit_here(
            *data, n_estimators=3
        )


@pytest.mark.parametrize("runner", RUNNERS)
def test_one_worker_with_threads_gives_the_same_bytes(rows, expected, runner):
    with cluster_of(1, threads_per_worker=3, processes=False) as client:
        assert fit(*chunked(rows, 1000), client=client, runner=runner) == expected


@pytest.mark.parametrize("runner", ["threads", "graph"])
@pytest.mark.parametrize("n_jobs", [1, 3])
def test_without_a_cluster_gives_the_same_bytes(rows, expected, runner, n_jobs):
    assert fit(*chunked(rows, 1000), runner=runner, n_jobs=n_jobs) == expected


@pytest.mark.parametrize("runner", ["resident", "worker"])
def test_runners_that_need_a_cluster_are_refused_without_one(rows, runner):
    with pytest.raises(ValueError, match="needs a cluster"):
        fit(*rows, runner=runner)


@pytest.mark.parametrize("runner", RUNNERS)
def test_fewer_rows_than_workers(seven_workers, rows, runner):
    data = rows[0][:5], np.array([0.0, 1, 0, 1, 1])
    options = {"n_estimators": 2, "min_child_weight": 0.0}
    assert fit(*chunked(data, 2), client=seven_workers, runner=runner, **options) == fit_here(*data, **options)


@pytest.mark.parametrize("runner", RUNNERS)
@pytest.mark.parametrize("memory_limit", [None, "1MB"])
def test_weights_classes_and_evaluation_sets_give_the_same_bytes(client, rows, runner, memory_limit):
    X, y = rows
    y, weights = y + (X[:, 3] > 1), np.arange(len(y)) % 5.0

    def train(X, y, weights, **options):
        options |= {"objective": "multi:softprob", "n_estimators": 2, "subsample": 0.7}
        return fit(X, y, sample_weight=weights, eval_set=[(X[:900], y[:900]), (X[-9:], y[-9:])], **options)

    on_cluster = train(*chunked([X, y, weights], 5000), client=client, runner=runner, memory_limit=memory_limit)
    assert on_cluster == train(X, y, weights)


@pytest.mark.parametrize("runner", RUNNERS)
def test_queries_and_sparse_rows_survive_being_cut_and_moved(seven_workers, rows, runner):
    X, y = rows
    X = scipy.sparse.csr_array(np.where(X > 0.5, X, 0))
    options = {"objective": "rank:ndcg", "qid": np.arange(len(y)) // 37, "n_estimators": 2}
    assert fit(X, y, client=seven_workers, runner=runner, **options) == fit_here(X, y, **options)


def test_an_active_client_is_used_and_data_on_one_worker_is_spread(client, rows, expected):
    held = []
    with Client(client.cluster) as active:
        X, y = active.persist(chunked(rows, 12_000), workers=[min(active.nthreads())])
        wait([X, y])
        callbacks = in_round(1, lambda: held.extend(rows_by_worker(active).values()))
        assert fit(X, y, runner="resident", callbacks=callbacks) == expected
    assert held == [6000, 6000]


def test_auto_trains_small_data_on_one_worker_and_spreads_what_does_not_fit(client, rows):
    small, spread = (
        daskboost.train(*chunked(rows, 3000), client=client, memory_limit=limit, **OPTIONS).report
        for limit in (None, "1MB")
    )
    assert (small.runner, small.workers[small.driver].rows, small.exchanges) == ("worker", 12_000, 0)
    assert (spread.runner, [worker.rows for worker in spread.workers.values()]) == ("resident", [6000, 6000])
    assert daskboost.train(*rows, client=client, **OPTIONS).report.driver == "local"


def test_auto_goes_by_the_measured_link(client):
    def runner_chosen():
        data = chunked(make_rows(300_000), 150_000)
        return daskboost.train(*data, client=client, **OPTIONS | {"n_estimators": 1}).report.runner

    client.run(set_cost_of_a_code, 5e-9)  # A level then takes 20 ms in one process, and half that on two.
    try:
        assert runner_chosen() == "resident"
        client.run(delay_probes, 0.03)
        assert runner_chosen() == "worker"
    finally:
        client.run(delay_probes, 0)
        client.run(set_cost_of_a_code, costs._SECONDS_PER_CODE)


def test_the_report_says_what_the_fit_did_and_is_no_part_of_the_model(client, rows, expected, caplog):
    with caplog.at_level(logging.INFO, "daskboost"):
        model = daskboost.train(*chunked(rows, 3000), client=client, runner="resident", memory_limit="300kB", **OPTIONS)
    report = model.report
    assert caplog.messages == [f"Trained 6 rounds with {report}."]
    assert (report.runner, report.recoveries, list(report.seconds)) == (
        "resident",
        0,
        ["reading", "binning", "boosting"],
    )
    assert report.workers.keys() == client.nthreads().keys() > {report.driver}
    for worker in report.workers.values():
        assert (worker.rows, worker.threads, worker.budget) == (6000, 1, 300_000)
        assert 0 < worker.bytes_paged < 6000 * 60
        assert min(worker.bytes_sent, worker.bytes_received) > 6 * 3 * 256  # Half of each root's histogram.
    assert model.to_bytes() == expected
    assert daskboost.Model.from_bytes(expected).report is None

    local = daskboost.train(*rows, **OPTIONS).report
    assert (local.runner, local.workers["local"].rows, local.bytes_paged, local.bytes_sent) == ("threads", 12_000, 0, 0)


def test_graph_has_one_task_for_each_thread_and_bounded_merges(eager_threads):
    class Recorder(SchedulerPlugin):
        def update_graph(self, scheduler, *, tasks, **_):
            if any(key[0] == "daskboost-builddense" for key in tasks):
                graphs.append(Counter(len(scheduler.tasks[key].dependencies) for key in tasks))

    graphs, data = [], make_rows(40_000)
    with cluster_of(2, threads_per_worker=6, processes=False) as client:
        client.cluster.scheduler.add_plugin(Recorder(), name="recorder")
        model = fit(*chunked(data, 5000), client=client, runner="graph", memory_limit="4MB", n_estimators=1)
    assert model == fit_here(*data, n_estimators=1)
    assert len(graphs) >= OPTIONS["max_depth"]
    for n_inputs in graphs:
        assert n_inputs[0] == 12
        assert max(n_inputs) <= FAN_IN


def test_phases_are_spans_and_rounds_are_tasks(client, rows):
    with span("mine"):
        fit(*chunked(rows, 3000), client=client, runner="resident", callbacks=[lambda progress: time.sleep(0.1)])
    spans = client.cluster.scheduler.extensions["spans"].spans_search_by_name
    for phase, task in ("reading", "sketch"), ("binning", "keep"), ("boosting", "round"):
        groups = spans["mine", "daskboost", phase][-1].groups
        assert f"daskboost-{task}" in {group.prefix.name for group in groups}
        assert "daskboost-keepalive" not in {group.prefix.name for group in groups}


def test_a_workers_traffic_is_narrow_and_does_not_grow_with_chunks_or_workers(client, seven_workers):
    data, shape = make_rows(70_000, 14), {"n_estimators": 40, "max_depth": 3}
    n_bins = 40 * 4 * 14 * 256  # Four histograms in each tree.
    for workers, chunk_rows in (client, 35_000), (seven_workers, 2000):
        model = daskboost.train(*chunked(data, chunk_rows), client=workers, runner="resident", **OPTIONS | shape)
        for worker in model.report.workers.values():
            moved = 2 * PROBE_BYTES + 70_000 * 22
            assert max(worker.bytes_sent, worker.bytes_received) - moved < 9 * n_bins


@pytest.mark.parametrize("name", ["plain", "categories", "multiclass", "sampling"])
def test_seven_workers_that_share_the_columns_give_the_same_bytes(seven_workers, name, monkeypatch):
    monkeypatch.setattr("daskboost.growth.parallel.reduce_scatter._LEAST_PIECE_SECONDS", 1e-9)
    X, y, options = variant(name)
    options = options | {"n_estimators": 2, "grow_policy": "lossguide", "max_leaves": 20, "max_depth": 0}
    model = daskboost.train(X, y, **options, client=seven_workers, runner="resident")
    assert model.to_bytes() == daskboost.train(X, y, **options).to_bytes()
    assert model.report.exchanges < 12  # A round's trees take one step.


@pytest.mark.usefixtures("eager_threads")
def test_graph_without_a_cluster_runs_on_dasks_scheduler(rows):
    names = set()
    with Callback(pretask=lambda key, graph, state: names.add(key[0])):
        fit(*rows, runner="graph", n_jobs=2, n_estimators=1)
    assert "daskboost-merge" in names


@pytest.mark.parametrize("runner", RUNNERS)
def test_tls_cluster(rows, expected, runner):
    with (
        cluster_of(2, security=True, processes=False, host="127.0.0.1") as client,
    ):
        assert all(address.startswith("tls://") for address in client.nthreads())
        assert fit(*chunked(rows, 12_000), client=client, runner=runner) == expected


def test_a_client_that_cannot_reach_the_workers_goes_through_the_scheduler(seven_workers, rows, expected):
    with Client(seven_workers.cluster, set_as_default=False) as client:
        connect = client.rpc.connect

        async def behind_firewall(address, **settings):
            if address != client.scheduler.address:
                raise OSError("no route")
            return await connect(address, **settings)

        client.rpc.connect = behind_firewall
        assert fit(*chunked(rows, 5000), client=client, runner="resident") == expected


@pytest.mark.parametrize("runner", RUNNERS)
def test_fits_in_threads_each_get_their_serial_result(client, runner):
    data = [make_rows(4000, seed=seed) for seed in range(3)]
    with ThreadPoolExecutor(3) as pool:
        models = pool.map(lambda rows: fit(*chunked(rows, 1000), client=client, runner=runner, n_estimators=3), data)
        assert list(models) == [fit_here(*rows, n_estimators=3) for rows in data]


@pytest.mark.parametrize("runner", ["auto", *RUNNERS])
def test_fits_inside_tasks_that_fill_every_slot(client, runner):
    models = client.gather(client.map(fit_in_task, range(3), runner=runner))
    assert models == [fit_here(*make_rows(4000, seed=seed), n_estimators=2) for seed in range(3)]


def test_a_task_trains_on_its_own_rows_by_itself(client, rows, expected):
    held = client.submit(fit, *rows, memory_limit="1MB", callbacks=in_round(1, assert_no_sessions))
    assert held.result() == expected


@pytest.mark.parametrize("runner", RUNNERS)
def test_a_binned_dataset_trains_twice(client, rows, expected, runner):
    data = daskboost.Dataset(*chunked(rows, 5000), client=client)
    assert fit(data, client=client, runner=runner) == fit(data, client=client, runner=runner) == expected


@pytest.mark.usefixtures("reads_twice")
def test_inputs_shared_between_parts_are_not_computed_for_each(client, tmp_path):
    def make(block):
        with open(tmp_path / "calls", "a") as calls:
            calls.write("x")
        return make_rows(200_000)[0]

    X = da.zeros((200_000, 6), chunks=-1).map_blocks(make, meta=np.empty((0, 0), np.float32)).rechunk((25_000, 6))
    fit(X, X[:, 0] > 0, client=client, runner="resident", n_estimators=1)
    assert (tmp_path / "calls").read_text() == "xx"  # Once to survey, once to bin.


def test_a_pickled_payload_in_a_reference_cycle_is_collected_safely():
    code = (
        "import gc, pickle; from daskboost.runners.cluster.transport import Payload\n"
        "cycle = [Payload.of(1)]; pickle.dumps(cycle[0], 5, buffer_callback=cycle.append); cycle.append(cycle)\n"
        "del cycle; gc.collect()"
    )
    ended = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert (ended.returncode, ended.stderr) == (0, "")
