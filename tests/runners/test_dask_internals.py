"""Each test names one thing that runtime/dask_internals.py assumes of Dask's or distributed's private parts."""

import asyncio
import re
import threading
import time
from pathlib import Path

import dask.array as da
import dask.dataframe as dd
import dask.threaded
import pandas as pd
import pytest
from dask.task_spec import Task, TaskRef
from distributed import Event, get_worker
from runner_support import cluster_of, wait_until

import daskboost
from daskboost.runtime import dask_internals as internals


@pytest.fixture(scope="module")
def client():
    """One worker in this process, reached over TCP."""
    settings = {"threads_per_worker": 3, "memory_limit": "50GB", "protocol": "tcp://", "host": "127.0.0.1"}
    with cluster_of(1, processes=False, **settings) as client:
        yield client


@pytest.fixture
def worker(client):
    return client.cluster.workers[0]


def on_loop(node, coroutine):
    return asyncio.run_coroutine_threadsafe(coroutine, internals.event_loop(node)).result(20)


def test_no_other_module_uses_the_private_parts():
    private = re.compile(
        r"\.stream\.|\.handlers\b|worker\.(state|status|loop)\b|\.scheduler\.|thread_state|memory_manager|asyncio_loop"
        r"|\.rpc\(|_instances|default_pool|collections_to_expr|lower_completely|distributed\.(core|comm|scheduler)"
    )
    users = [path.name for path in Path(daskboost.__file__).parent.rglob("*.py") if private.search(path.read_text())]
    assert users == ["dask_internals.py"]


@pytest.mark.parametrize("simplify", [False, True])
def test_frames_are_lowered_to_one_graph_with_their_partitions_kept(simplify):
    frame = dd.from_pandas(pd.DataFrame({"a": range(6), "b": range(6, 12)}), npartitions=3)
    graph, (a, b) = internals.lower_frames([frame[["a"]], frame.b], simplify)
    assert [part.a.tolist() for part in dask.threaded.get(graph, a)] == [[0, 1], [2, 3], [4, 5]]
    assert [part.tolist() for part in dask.threaded.get(graph, b)] == [[6, 7], [8, 9], [10, 11]]


def test_a_collections_meta_is_an_empty_chunk():
    assert da.zeros((4, 2), dtype="f4")._meta.dtype == "f4"
    meta = dd.from_pandas(pd.DataFrame({"a": [1.5]}), npartitions=1)._meta
    assert (list(meta), len(meta)) == (["a"], 0)


@pytest.mark.parametrize("num_workers", [None, 1])
def test_the_threaded_scheduler_keeps_its_pools_in_default_pool_and_pools(num_workers):
    def pool_name():
        thread = dask.threaded.get({"x": Task("x", threading.current_thread)}, "x", num_workers=num_workers)
        return thread.name.rpartition("_")[0]

    before = pool_name()
    assert pool_name() == before
    internals.forget_thread_pools()
    assert pool_name() != before


def test_every_client_is_in_instances(client):
    assert client in internals.all_clients()


def test_thread_state_has_an_execution_state_only_in_a_task(client, worker):
    assert internals.current_worker() is None
    assert client.submit(lambda: internals.current_worker().address).result() == worker.address


def test_a_worker_knows_its_threads_and_memory_limit(client, worker):
    assert internals.worker_threads(worker) == 3
    assert internals.worker_memory_limit(worker) == client.scheduler_info()["workers"][worker.address]["memory_limit"]


def test_a_running_task_that_is_released_has_the_state_cancelled(client):
    def wait_to_be_cancelled(started, ended):
        is_cancelled = internals.cancellation_check(get_worker())
        assert not is_cancelled()
        started.set()
        wait_until(is_cancelled)
        ended.set()

    started, ended = Event(client=client), Event(client=client)
    future = client.submit(wait_to_be_cancelled, started, ended)
    assert started.wait(20)
    future.release()
    assert ended.wait(20)


def test_the_schedulers_identity_lists_workers_with_their_last_heartbeat(client, worker):
    def listed():
        return on_loop(client, internals.list_workers(client))[worker.address]

    first = listed()
    assert (first["status"], first["nthreads"]) == ("running", 3)
    wait_until(lambda: listed()["last_seen"] != first["last_seen"])


def test_heartbeats_slow_down_on_large_clusters(worker):
    assert internals.heartbeat_seconds(1) == worker.periodic_callbacks["heartbeat"].callback_time / 1000
    assert internals.heartbeat_seconds(1000) > internals.heartbeat_seconds(1)


@pytest.mark.parametrize("send", [internals.call_handler, internals.relay_to_handler])
def test_added_handlers_and_identity_answer_directly_and_through_the_schedulers_proxy(client, worker, send):
    internals.add_handlers(worker, {"double": lambda value: 2 * value})
    assert on_loop(client, send(client, worker.address, "double", value=21)) == 42
    assert on_loop(client, send(client, worker.address, "identity"))["id"] == worker.id


def test_both_ends_can_take_a_connections_socket_from_tornado(client, worker):
    async def echo(comm):
        await comm.write(True)
        socket, close = internals.take_socket(comm)
        socket.settimeout(20)
        await asyncio.to_thread(lambda: socket.sendall(socket.recv(1).upper()))
        close()
        await asyncio.sleep(0)  # Until it is closed, the worker's next read would block its loop.
        return internals.no_reply()

    async def connect():
        comm, answer = await internals.connect_to_handler(client, worker.address, "echo")
        return answer, *internals.take_socket(comm)

    internals.add_handlers(worker, {"echo": echo})
    answer, socket, close = on_loop(client, connect())
    socket.settimeout(20)
    socket.sendall(b"a")
    time.sleep(0.1)  # An event loop that still read from the socket would take the reply.
    assert (answer, socket.recv(9), socket.recv(9)) == (True, b"A", b"")
    close()


@pytest.mark.parametrize("direct", [None, True])
def test_results_are_fetched_without_the_clients_gather(client, direct, monkeypatch):
    monkeypatch.setattr(client, "direct_to_workers", direct)
    future = client.submit(list, "ab")
    future.exception()
    assert on_loop(client, internals.fetch_results(client, [future.key])) == {future.key: ["a", "b"]}
    assert on_loop(client, internals.fetch_results(client, ["unknown"])) == {}


def test_any_graph_can_be_renamed():
    tasks = internals.as_tasks({"a": 1, "b": "a", "c": (sum, ["a", "b"]), "d": Task("d", str, TaskRef("c"))})
    names = {key: key.upper() for key in tasks}
    graph = {names[key]: internals.renamed_task(task, names[key], names) for key, task in tasks.items()}
    assert dask.threaded.get(graph, "D") == "2"


def test_a_shuffle_has_one_barrier():
    frame = dd.from_pandas(pd.DataFrame({"a": range(6)}), npartitions=3).shuffle("a", shuffle_method="p2p")
    assert sum(map(internals.is_shuffle_barrier, internals.lower_frames([frame], True)[0])) == 1


def test_the_scheduler_keeps_the_tasks_holders_and_restrictions_of_results(client, worker):
    graph = {"first": Task("first", abs, -1), "second": Task("second", str, TaskRef("first"))}
    made, scattered = client.get(graph, "second", workers=[worker.address], sync=False), client.scatter(7)
    made.exception()
    held = on_loop(client, internals.trace_inputs(client, [made.key], {worker.address}))
    assert held == internals.Inputs({"second": [worker.address]}, {}, False, 600)
    assert dask.threaded.get(on_loop(client, internals.trace_inputs(client, [made.key], set())).tasks, "second") == "1"
    assert on_loop(client, internals.trace_inputs(client, [scattered.key], set())).are_stranded
    on_loop(client, internals.lift_restrictions(client, ["first", "unknown"]))
    assert [bool(client.cluster.scheduler.tasks[key].worker_restrictions) for key in graph] == [False, True]


def test_a_workers_status_says_that_it_is_closing():
    with cluster_of(1, processes=False) as client:
        worker = client.cluster.workers[0]
        assert not internals.is_closing(worker)
        client.retire_workers([worker.address])
        wait_until(lambda: internals.is_closing(worker))
