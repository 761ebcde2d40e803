"""Every use of Dask's and distributed's private parts.

tests/runners/test_dask_internals.py has a test for each, and pyproject.toml bounds their versions. Importing this
module does not import distributed. A `node` is a client or a worker.
"""

import sys
import threading
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import dask.base
import dask.threaded
from dask._task_spec import convert_legacy_graph
from dask.task_spec import Alias

if TYPE_CHECKING:
    import asyncio


def lower_frames(frames: list[Any], simplify: bool) -> tuple[dict[Any, Any], list[list[Any]]]:
    """Return one graph for some Dask DataFrames, and the keys of each. No partitions are joined or fused."""
    expression = dask.base.collections_to_expr(frames)
    lowered = (expression.simplify() if simplify else expression).lower_completely()
    return lowered.__dask_graph__(), lowered.__dask_keys__()


def forget_thread_pools() -> None:
    """Make Dask's threaded scheduler start new pools. After a fork it would wait for the old ones for ever."""
    dask.threaded.default_pool, dask.threaded.pools_lock = None, threading.Lock()
    dask.threaded.pools.clear()


def all_clients() -> Iterable[Any]:
    """Return every client in this process, including those that are not the default."""
    module = sys.modules.get("distributed.client")
    return module.Client._instances if module else ()


def current_worker() -> Any:
    """Return the worker whose task is calling, or None. `get_worker` alone would need distributed imported."""
    module = sys.modules.get("distributed.worker")
    return module.get_worker() if module and hasattr(module.thread_state, "execution_state") else None


def worker_threads(worker: Any) -> int:
    return worker.state.nthreads


def worker_memory_limit(worker: Any) -> int | None:
    return worker.memory_manager.memory_limit or None


def is_closing(worker: Any) -> bool:
    return worker.status.name in ("closing", "closed")


def cancellation_check(worker: Any) -> Callable[[], bool]:
    """Return a function that says whether the scheduler has cancelled the task that calls this one."""
    task = worker.state.tasks[worker.get_current_task()]
    return lambda: task.state == "cancelled"


def client_beside(worker: Any) -> Any:
    """Return a new client on a worker's event loop. Unlike `get_client`'s, it does not become the default."""
    from distributed import Client

    settings = {"loop": worker.loop, "security": worker.security, "direct_to_workers": True}
    return Client(worker.scheduler.address, name="daskboost", set_as_default=False, **settings)


def event_loop(node: Any) -> asyncio.AbstractEventLoop:
    return node.loop.asyncio_loop


async def list_workers(client: Any) -> dict[str, dict[str, Any]]:
    """Return each worker's "status", "nthreads" and "last_seen" as of now. `scheduler_info` may be seconds old."""
    return (await client.scheduler.identity(n_workers=-1))["workers"]


async def fetch_results(client: Any, keys: list[Any]) -> dict[Any, Any]:
    """Return the results of finished tasks, or only some of them if a worker has been lost.

    `Client.gather` has five slots, which all its callers share, and a fetch from a frozen worker would keep one.
    """
    from distributed.utils_comm import gather_from_workers

    results: dict[Any, Any] = {}
    if client.direct_to_workers:
        results, *_ = await gather_from_workers(await client.scheduler.who_has(keys=keys), rpc=client.rpc)
    if others := [key for key in keys if key not in results]:
        results |= (await client.scheduler.gather(keys=others)).get("data", {})
    return results


def as_tasks(graph: Mapping[Any, Any]) -> dict[Any, Any]:
    """Return a graph with `dask.task_spec` nodes in place of tuples and values, and without its futures."""
    return convert_legacy_graph(graph)


def renamed_task(task: Any, key: Any, names: dict[Any, Any]) -> Any:
    """Return a node of a graph under another key, with the new `names` of its dependencies."""
    return Alias(key, names.get(task.target, task.target)) if isinstance(task, Alias) else task.substitute(names, key)


def is_shuffle_barrier(key: Any) -> bool:
    """Return whether this is the task that a peer-to-peer shuffle is known by, and so cannot be renamed."""
    return isinstance(key, str) and key.startswith("shuffle-barrier-")


@dataclass
class Inputs:
    """How some workers can come by results that the scheduler knows, without the help of the other workers."""

    holders: dict[Any, list[str]] = field(default_factory=dict)  # For each result that they have, which of them do.
    tasks: dict[Any, Any] = field(default_factory=dict)  # The tasks that would make the other results again.
    are_stranded: bool = False  # Whether some result has no such task.
    removal_seconds: float = 0  # The longest that `worker-ttl` lets a worker be silent, or 0 if it is off.


async def trace_inputs(client: Any, keys: list[Any], workers: set[str]) -> Inputs:
    """Follow the keys back through the scheduler's tasks, as far as results that the given workers hold."""
    return await client.run_on_scheduler(_trace_inputs, keys, workers)


def _trace_inputs(keys: list[Any], workers: set[str], dask_scheduler: Any) -> Inputs:
    inputs, known = Inputs(), dask_scheduler.tasks
    if ttl := dask_scheduler.worker_ttl:  # It is also the time between the scheduler's checks.
        inputs.removal_seconds = ttl + max(ttl, 10 * heartbeat_seconds(len(dask_scheduler.workers)))
    stack = [known[key] for key in keys if key in known]
    while stack:
        task = stack.pop()
        if is_shuffle_barrier(task.key):
            inputs.are_stranded = True
        elif holders := [worker.address for worker in task.who_has or () if worker.address in workers]:
            inputs.holders[task.key] = holders
        elif task.run_spec is None or task.has_lost_dependencies:
            inputs.are_stranded = True
        elif task.key not in inputs.tasks:
            inputs.tasks[task.key] = task.run_spec
            stack += task.dependencies
    return inputs


async def lift_restrictions(client: Any, keys: list[Any]) -> None:
    """Let any worker run these tasks from now on."""
    await client.run_on_scheduler(_lift_restrictions, keys)


def _lift_restrictions(keys: list[Any], dask_scheduler: Any) -> None:
    dask_scheduler.set_restrictions({key: None for key in keys if key in dask_scheduler.tasks})


def heartbeat_seconds(n_workers: int) -> float:
    """Return how often each worker of a cluster of this size sends a heartbeat."""
    from distributed.scheduler import heartbeat_interval

    return heartbeat_interval(n_workers)


def add_handlers(worker: Any, handlers: Mapping[str, Callable[..., Any]]) -> None:
    """Have a worker answer more kinds of message. One whose first parameter is `comm` is given the connection."""
    worker.handlers.update(handlers)


def no_reply() -> Any:
    """Return what a handler returns if the worker is not to answer on its connection."""
    from distributed.core import Status

    return Status.dont_reply


async def call_handler(node: Any, address: str, handler: str, **fields: Any) -> Any:
    """Call a worker's handler over the node's pool of connections."""
    return await getattr(node.rpc(address), handler)(**fields)


async def relay_to_handler(client: Any, address: str, handler: str, **fields: Any) -> Any:
    """Call a worker's handler by way of the scheduler."""
    return await client.scheduler.proxy(worker=address, msg={"op": handler, **fields})


async def connect_to_handler(node: Any, address: str, handler: str, **fields: Any) -> tuple[Any, Any]:
    """Call a worker's handler over a new connection, which belongs to no pool. Return that, and the answer."""
    from distributed.comm import connect
    from distributed.core import send_recv

    comm = await connect(address, **node.rpc.connection_args)
    return comm, await send_recv(comm, op=handler, **fields)


def take_socket(comm: Any) -> tuple[Any, Callable[[], None]]:
    """Return the socket of a TCP or TLS connection, and a function that closes the connection from any thread.

    Call this on the connection's event loop, which then stops reading from the socket.
    """
    loop, socket = comm.stream.io_loop, comm.stream.socket
    loop.remove_handler(socket)
    return socket, lambda: loop.add_callback(comm.abort)
