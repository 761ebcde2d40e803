"""Running the data layer's task graphs, on a cluster or on this machine's threads."""

import contextlib
import itertools
import os
import sys
import time
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, Self

import dask.threaded
from dask.optimization import cull
from dask.task_spec import List, Task, TaskRef

from daskboost.data.inputs.chunks import Graph, new_name
from daskboost.options import Options
from daskboost.runtime.memory import current_worker
from daskboost.runtime.threads import resolve_threads

FAN_IN = 8
_POLL_SECONDS = 0.25


class Executor(NamedTuple):
    client: Any  # None: threads in this process
    n_threads: int
    worker_timeout: float
    pool: Any = None  # of threads, in place of the one that Dask keeps

    @classmethod
    def of(cls, options: Options, client: Any) -> Self:
        check_not_inherited(client)
        return cls(client, resolve_threads(options.n_jobs), options.worker_timeout)

    def compute(
        self,
        graph: Graph,
        key: Any,
        milestones: Mapping[Any, int] | None = None,
        on_progress: Callable[[int], None] | None = None,
    ) -> Any:
        """The result of one key. `on_progress` is given the rows of each of the `milestones` that has been reached."""
        pending = dict(milestones) if milestones and on_progress else {}
        report = on_progress or _nothing
        graph = cull(graph, [key])[0]
        if self.client is None:
            callbacks = [(None, None, None, lambda done, *_: done in pending and report(pending[done]), None)]
            return dask.threaded.get(graph, key, num_workers=self.n_threads, pool=self.pool, callbacks=callbacks)
        # Holding a milestone's own future would keep its result in memory.
        marks = add_tasks(graph, "progress", [Task(None, _nothing, TaskRef(milestone)) for milestone in pending])
        result, *futures = self.client.get(graph, [key, *marks], sync=False)
        unreported = dict(zip(futures, pending.values(), strict=True))

        def report_reached() -> None:
            report(sum(unreported.pop(mark) for mark in list(unreported) if result.done() or mark.done()))

        try:
            self.wait([result], report_reached)
            return result.result()
        finally:
            for future in (result, *futures):
                future.release()

    def compute_all(self, graph: Graph, purpose: str, tasks: list[Task]) -> list[Any]:
        """The results of tasks that refer to `graph`."""
        graph = dict(graph)
        keys = add_tasks(graph, purpose, [Task(None, _listed, task) for task in tasks])
        return self.compute(graph, reduce_in_tree(graph, keys, _chain))

    def wait(self, futures: list[Any], on_poll: Callable[[], None] = lambda: None) -> None:
        """Wait until all futures are done or one has failed, but not for ever on a cluster with no workers."""
        staffed = time.monotonic()
        with _off_the_workers_threads():
            while True:
                with contextlib.suppress(TimeoutError):
                    # distributed.wait would need a default client.
                    any(future.exception(_POLL_SECONDS) for future in futures if not future.done())
                on_poll()
                for future in futures:
                    if future.done() and future.status != "finished":
                        future.result()
                if all(future.done() for future in futures):
                    return
                if self.client.nthreads():
                    staffed = time.monotonic()
                elif time.monotonic() - staffed > self.worker_timeout:
                    raise TimeoutError(
                        f"The cluster had no worker for {self.worker_timeout:g} s while the data was being read. "
                        "Start workers, or raise worker_timeout."
                    )


_inherited_clients: weakref.WeakSet = weakref.WeakSet()


def _note_inherited_clients() -> None:
    """A forked child has its parent's clients without the threads that serve them, so any call on one would hang."""
    if module := sys.modules.get("distributed.client"):
        _inherited_clients.update(module.Client._instances)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_inherited_clients)


def check_not_inherited(client: Any) -> None:
    if client is not None and client in _inherited_clients:
        raise ValueError(
            "The client belongs to the process that this one was forked from, and cannot be used here. "
            "Connect a new Client in this process, and give a Dataset a store= to share it."
        )


def active_client() -> Any:
    """The `distributed.Client` that Dask would use, if this process can use it, or None."""
    distributed = sys.modules.get("distributed")
    try:
        client = distributed.get_client() if distributed else None
    except ValueError:
        return None
    return None if client in _inherited_clients else client


@contextlib.contextmanager
def _off_the_workers_threads() -> Iterator[None]:
    """A task that waits for other tasks must give up its thread, or a single-threaded worker would never run them."""
    import distributed

    with contextlib.ExitStack() as stack:
        if current_worker() is not None:
            with contextlib.suppress(KeyError):  # It has given it up already.
                distributed.secede()
                stack.callback(distributed.rejoin)
        yield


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


def reduce_in_tree(graph: Graph, keys: list[Any], merge: Callable[..., Any], *arguments: Any) -> Any:
    """Add tasks that ``merge(results, *arguments)``, neighbours first and a few at a time. Returns the root's key."""
    while len(keys) > 1:
        groups = [List(*map(TaskRef, keys[i : i + FAN_IN])) for i in range(0, len(keys), FAN_IN)]
        keys = add_tasks(graph, "merge", [Task(None, merge, group, *arguments) for group in groups])
    return keys[0]
