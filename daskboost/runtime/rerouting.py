"""Running a task graph on a cluster, around the workers that are silent.

Dask leaves tasks on a silent worker until its `worker-ttl` ends, if it has one. So the unfinished part of the graph is
released, and submitted again for the other workers. Nothing else on the cluster is touched.
"""

import itertools
import time
import uuid
from collections.abc import Callable, Generator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from dask.highlevelgraph import HighLevelGraph, MaterializedLayer
from dask.optimization import cull
from dask.task_spec import Task, TaskRef
from dask.utils import key_split
from distributed import Future

from daskboost.runtime.dask_internals import (
    Inputs,
    as_tasks,
    is_shuffle_barrier,
    lift_restrictions,
    renamed_task,
    trace_inputs,
)
from daskboost.runtime.errors import TrainingInterrupted
from daskboost.runtime.monitor import ClusterMonitor

_MAX_ATTEMPTS = 10  # A task that silences every worker it meets must not be tried for ever.


class _Obstructed(Exception):
    """Some of the submitted tasks may never run."""


@dataclass
class _Submission:
    futures: list[Future]
    avoided: set[str] = field(default_factory=set)  # The workers that were silent at the time.
    allowed: set[str] = field(default_factory=set)  # The others, if there were any such.
    restricted: list[Any] = field(default_factory=list)  # The keys of the tasks that only the others may run.

    def check(self, monitor: ClusterMonitor, on_poll: Callable[[], Any]) -> None:
        on_poll()
        usable = _usable(monitor)
        if usable and (monitor.watch.silent - self.avoided or self.allowed - usable):
            raise _Obstructed


def compute(
    monitor: ClusterMonitor,
    graph: dict[Any, Any],
    keys: Sequence[Any],
    on_poll: Callable[[], Any] = lambda: None,
    persists: bool = False,
) -> Generator[tuple[int, Any]]:
    """Yield the position and result of each key, once, as it ends. See `ClusterMonitor.finished`."""
    pending = dict(enumerate(keys))
    for _ in range(_MAX_ATTEMPTS):
        if not pending:
            return
        positions, submission = list(pending), _submit(monitor, graph, list(pending.values()))
        finished = monitor.finished(submission.futures, partial(submission.check, monitor, on_poll), persists)
        with suppress(_Obstructed), closing(finished):
            for index, result in finished:
                del pending[positions[index]]
                yield positions[index], result
        # Otherwise Dask could not make a lost result again once the allowed workers have been replaced.
        if persists and submission.restricted:
            monitor.result(lift_restrictions(monitor.client, submission.restricted))
    if pending:
        raise TrainingInterrupted(
            f"Workers fell silent or left {_MAX_ATTEMPTS} times while the same rows were read. A task that holds the "
            "GIL keeps its worker from sending heartbeats: use smaller chunks, or raise worker_timeout."
        )


def persist(monitor: ClusterMonitor, graph: dict[Any, Any], keys: Sequence[Any]) -> list[Future]:
    """Compute the keys and leave their results on the workers. The futures may have other keys."""
    futures: dict[int, Future] = {}
    try:
        futures.update(compute(monitor, graph, keys, persists=True))
    except BaseException:
        for future in futures.values():
            future.release()
        raise
    return [futures[position] for position in range(len(keys))]


def _usable(monitor: ClusterMonitor) -> set[str]:
    return monitor.workers.keys() - monitor.watch.long_paused


def _submit(monitor: ClusterMonitor, graph: dict[Any, Any], keys: list[Any]) -> _Submission:
    """Submit the graph as it is if no worker is known to be silent, which takes no round trip."""
    for seconds in itertools.count():
        silent, usable = monitor.watch.silent, _usable(monitor)
        if not (silent and usable):
            break
        tasks = as_tasks(cull(graph, keys)[0])
        needed = set(keys).union(*(task.dependencies for task in tasks.values())) - tasks.keys()
        inputs = monitor.result(trace_inputs(monitor.client, [*needed, *filter(is_shuffle_barrier, tasks)], usable))
        if not inputs.are_stranded:
            moved, new_keys = _moved(tasks, keys, inputs, usable)
            return _Submission(monitor.client.get(moved, new_keys, sync=False), silent, usable, list(moved))
        # There is always a second look, since the first may overtake the release of the last attempt.
        if seconds > inputs.removal_seconds:
            raise TrainingInterrupted(
                f"The rows depend on scattered data or a shuffle that a silent worker holds up "
                f"({', '.join(sorted(silent))}), and Dask's worker-ttl has not removed that worker. Revive or restart "
                "it. Data that is read from storage depends on no single worker."
            )
        time.sleep(1)
    return _Submission(monitor.client.get(graph, keys, sync=False))


def _moved(tasks: dict[Any, Any], keys: list[Any], inputs: Inputs, workers: set[str]) -> tuple[Any, list[Any]]:
    """Return a graph for these workers, and its keys. They are fresh: a worker may be stuck fetching an old one."""
    tasks, token = tasks | inputs.tasks, uuid.uuid4().hex
    fresh = {key: (key_split(key), token, i) for i, key in enumerate([*tasks, *inputs.holders])}
    fresh |= {key: key for key in filter(is_shuffle_barrier, tasks)}
    graph = {fresh[key]: renamed_task(task, fresh[key], fresh) for key, task in tasks.items()}
    # Others would fetch an input from any of its holders, silent or not. So they get a copy that only these have.
    graph |= {fresh[key]: Task(fresh[key], _same, TaskRef(key)) for key in inputs.holders}
    places = dict.fromkeys(graph, sorted(workers)) | {fresh[key]: held for key, held in inputs.holders.items()}
    layer = MaterializedLayer(graph, annotations={"workers": places.get})
    return HighLevelGraph({token: layer}, {token: set()}), [fresh.get(key, key) for key in keys]


def _same(value: Any) -> Any:
    return value
