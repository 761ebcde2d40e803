"""Finding the cluster, and running task graphs on it or on this machine's threads."""

import contextlib
import itertools
import os
import sys
import uuid
import weakref
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import dask.threaded
from dask.optimization import cull
from dask.task_spec import List, Task, TaskRef

from daskboost.data.inputs.chunks import Graph, new_name
from daskboost.data.inputs.keeping import KeptChunks
from daskboost.options import Options
from daskboost.runtime.arenas import reading_threads
from daskboost.runtime.dask_internals import all_clients, current_worker
from daskboost.runtime.threads import resolve_threads
from daskboost.runtime.worker_watch import watching

if TYPE_CHECKING:
    from daskboost.runtime.monitor import ClusterMonitor

FAN_IN = 8


class Executor(NamedTuple):
    """Where graphs run. On a cluster, they avoid a worker that has been silent for `worker_timeout` seconds."""

    client: Any  # None: threads in this process
    n_threads: int
    worker_timeout: float
    kept: KeptChunks | None = None

    @classmethod
    def of(cls, options: Options, client: Any) -> Self:
        _check_not_inherited(client)
        return cls(client, resolve_threads(options.n_jobs), options.worker_timeout)

    def compute(
        self,
        graph: Graph,
        key: Any,
        milestones: Mapping[Any, int] | None = None,
        on_progress: Callable[[int], None] | None = None,
    ) -> Any:
        """Return the result of one key. `on_progress` is given the rows of each of the `milestones` that is reached."""
        pending = dict(milestones) if milestones and on_progress else {}
        report = on_progress or _nothing
        graph = cull(self.kept.in_place_in(graph) if self.kept else graph, [key])[0]

        def after_task(done: Any, result: Any, *_: Any) -> None:
            if self.kept:
                self.kept.offer(done, result)
            if done in pending:
                report(pending[done])

        if self.client is None:
            callbacks = [(None, None, None, after_task, None)]
            with reading_threads(self.n_threads) as pool:
                return dask.threaded.get(graph, key, pool=pool, callbacks=callbacks)
        from daskboost.runtime import rerouting

        # Holding a milestone's own future would keep its result in memory.
        marks = add_tasks(graph, "progress", [Task(None, _nothing, TaskRef(milestone)) for milestone in pending])
        unreported = dict(enumerate(pending.values(), start=1))
        with self.monitor() as monitor, contextlib.closing(rerouting.compute(monitor, graph, [key, *marks])) as results:
            while (ended := next(results))[0] != 0:
                report(unreported.pop(ended[0]))
        report(sum(unreported.values()))
        return ended[1]

    def compute_all(self, graph: Graph, purpose: str, tasks: list[Task]) -> list[Any]:
        """Return the results of tasks that refer to `graph`."""
        graph = dict(graph)
        keys = add_tasks(graph, purpose, [Task(None, _listed, task) for task in tasks])
        return self.compute(graph, reduce_in_tree(graph, keys, _chain))

    def persist(self, graph: Graph, keys: list[Any]) -> list[Any]:
        """Compute the keys on the cluster, and return futures that keep the results there."""
        from daskboost.runtime import rerouting

        with self.monitor() as monitor:
            return rerouting.persist(monitor, graph, keys)

    def watching(self, is_lazy: bool) -> contextlib.AbstractContextManager:
        """Return a context in which all graphs that read lazy data share what is known of the workers."""
        return watching(self.client, self.worker_timeout) if self.client and is_lazy else contextlib.nullcontext()

    def monitor(self) -> ClusterMonitor:
        """Return a monitor of the cluster, for a `with` block."""
        from daskboost.runtime.monitor import ClusterMonitor

        return ClusterMonitor(self.client, self.worker_timeout)


_inherited_clients: weakref.WeakSet = weakref.WeakSet()


def _note_inherited_clients() -> None:
    """A forked child has its parent's clients without the threads that serve them, so any call on one would hang."""
    _inherited_clients.update(all_clients())


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_inherited_clients)


def _check_not_inherited(client: Any) -> None:
    if client is not None and client in _inherited_clients:
        raise ValueError(
            "The client belongs to the process that this one was forked from, and cannot be used here. "
            "Connect a new Client in this process, and give a Dataset a store= to share it."
        )


def active_client() -> Any:
    """Return the `distributed.Client` that Dask would use, if this process can use it, or None."""
    distributed = sys.modules.get("distributed")
    try:
        client = distributed.get_client() if distributed else None
    except ValueError:
        return None
    return None if client in _inherited_clients else client


def find_client(options: Options, is_lazy: bool = True) -> Any:
    """Return the `distributed.Client` that was passed or is active, or None.

    Data in memory stays in this process by default if the active client is asynchronous, and so cannot be waited
    for, or if the caller is a task, which is one of many on the cluster.
    """
    client = options.client
    if client is None:
        may_stay = not is_lazy and options.runner in ("auto", "threads")
        client = None if may_stay and current_worker() is not None else active_client()
        if may_stay and client is not None and client.asynchronous:
            return None
    _check_not_inherited(client)
    if client is not None and client.status in ("closing", "closed"):
        raise ValueError("The client is closed. Pass an open one, or none to train in this process.")
    return client


def _nothing(_: Any) -> None:
    pass


def _listed(result: Any) -> list[Any]:
    return [result]


def _chain(lists: list[list[Any]]) -> list[Any]:
    return list(itertools.chain.from_iterable(lists))


def add_tasks(graph: Graph, purpose: str, tasks: list[Any]) -> list[Any]:
    """Put tasks in a graph under one new name, and return their keys."""
    name = new_name(purpose)
    keys = [(name, i) for i in range(len(tasks))]
    graph.update({key: Task(key, task.func, *task.args) for key, task in zip(keys, tasks, strict=True)})
    return keys


def reduce_in_tree(
    graph: Graph, keys: list[Any], merge: Callable[..., Any], *arguments: Any, fan_in: int = FAN_IN
) -> Any:
    """Add tasks that ``merge(results, *arguments)``, neighbours first and `fan_in` at a time. Return the root's key."""
    token = uuid.uuid4().hex

    def add_merge(group: list[Any]) -> Any:
        # The scheduler remembers every name that it has seen, so only the rest of a key is unique.
        key = "daskboost-merge", token, len(graph)
        graph[key] = Task(key, merge, List(*map(TaskRef, group)), *arguments)
        return key

    while len(keys) > 1:
        groups = [keys[start : start + fan_in] for start in range(0, len(keys), fan_in)]
        keys = [add_merge(group) if len(group) > 1 else group[0] for group in groups]
    return keys[0]
