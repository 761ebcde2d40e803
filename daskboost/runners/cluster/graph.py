"""The graph runner: one Dask task for each shard and a tree of merge tasks, on a cluster or on Dask's threads."""

import copy
import itertools
import uuid
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import dask.threaded
from dask.highlevelgraph import HighLevelGraph, MaterializedLayer
from dask.task_spec import Task
from distributed import KilledWorker, get_worker

from daskboost.data.inputs.chunks import Graph
from daskboost.data.inputs.execution import reduce_in_tree
from daskboost.runners.cluster.mailbox import Mailbox
from daskboost.runners.cluster.registry import find_session
from daskboost.runners.cluster.runner import ClusterRunner, DriverSettings
from daskboost.runners.cluster.session import WorkerSession
from daskboost.runners.cluster.transport import FAN_IN, Payload, Reply, Request, exported, merge_replies
from daskboost.runners.context import FitContext
from daskboost.runners.threads import ThreadRunner
from daskboost.runtime.dask_internals import client_beside
from daskboost.runtime.errors import WorkerLost
from daskboost.runtime.monitor import wait_for
from daskboost.shards.step import Step, StepContext
from daskboost.shards.store import RowRange, voter_of


def _groups(step: Step, row_ranges: Sequence[RowRange], voter_edges: Sequence[int]) -> list[list[RowRange]]:
    """Return the shards of each task."""
    row_ranges = [row_range for row_range in row_ranges if row_range.data_set == step.data_set]
    if step.scope == "voter":
        return [
            list(group)
            for _, group in itertools.groupby(row_ranges, lambda row_range: voter_of(row_range, voter_edges))
        ]
    return [row_ranges] if step.scope == "all" else [[row_range] for row_range in row_ranges]


def _add_calls(graph: Graph, step: Step, calls: list[Callable[[], Any]]) -> list[Any]:
    """Add a task for each call, and return their keys."""
    # The scheduler remembers every name that it has seen, so only the rest of a key is unique.
    name, token = f"daskboost-{type(step).__name__.lower()}", uuid.uuid4().hex
    keys = [(name, token, position) for position in range(len(calls))]
    graph.update({key: Task(key, call) for key, call in zip(keys, calls, strict=True)})
    return keys


def _run_on_shards(
    fit_id: str, payload: Payload, row_ranges: Sequence[RowRange] | None, n_threads: int | None
) -> tuple[str, Payload]:
    """Return the worker's address and its reply."""
    worker, request = get_worker(), payload.open()

    def detached(reply: Reply) -> Payload:
        return Payload(list(map(bytearray, exported(request.step, reply).frames)))

    return worker.address, find_session(worker, fit_id).run(request, row_ranges, n_threads, detached)


def _merge_on_worker(replies: list[tuple[str, Payload]], payload: Payload) -> tuple[str, Payload]:
    step = payload.open().step
    return get_worker().address, exported(step, merge_replies(step, [reply.open() for _, reply in replies]))


class GraphRunner(ClusterRunner):
    name = "graph"

    def __init__(self, context: FitContext, settings: DriverSettings, session: WorkerSession, mailbox: Mailbox) -> None:
        super().__init__(context, settings, session, mailbox)
        self._client = client_beside(session.worker)

    def _exchange(self, request: Request, addresses: list[str]) -> Reply:
        step, payload = request.step, Payload.of(request, request.step.carries_functions)
        merge = partial(_merge_on_worker, payload=payload)
        layers, roots = {}, []
        for address in addresses:
            graph: Graph = {}
            keys = _add_calls(graph, step, self._calls(step, payload, address))
            roots.append(reduce_in_tree(graph, keys, merge, fan_in=FAN_IN))
            layers[address] = MaterializedLayer(graph, annotations={"workers": [address]})
        across: Graph = {}
        root = reduce_in_tree(across, roots, merge, fan_in=FAN_IN)
        layers["merge"] = MaterializedLayer(across)
        dependencies = {**{address: set() for address in addresses}, "merge": set(addresses)}
        future = self._client.get(HighLevelGraph(layers, dependencies), root, sync=False)

        async def fetch() -> Any:
            return await future

        try:
            _, reply = wait_for(self.session.rpc.start(fetch()), partial(self.mailbox.check, addresses))
        except KilledWorker as error:
            raise WorkerLost(str(error)) from None
        finally:
            future.release()
        return reply.open()

    def _calls(self, step: Step, payload: Payload, address: str) -> list[Callable[[], Any]]:
        fit_id = self.session.rpc.fit_id
        if step.scope == "all":
            return [partial(_run_on_shards, fit_id, payload, None, None)]
        groups = _groups(step, self.owned[address], self.context.voter_edges)
        return [partial(_run_on_shards, fit_id, payload, row_ranges, 1) for row_ranges in groups]

    def close(self) -> None:
        self._client.close()


class LocalGraphRunner(ThreadRunner):
    name = "graph"

    def run(self, step: Step) -> Any:
        groups = _groups(step, sorted(self.store.shards), self.context.voter_edges)
        calls: list[Callable[[], Any]] = [
            partial(self._run_group, step, row_ranges, max(1, self.context.n_threads // len(groups)))
            for row_ranges in groups
        ]
        graph: Graph = {}
        root = reduce_in_tree(graph, _add_calls(graph, step, calls), step.merge, fan_in=FAN_IN)
        return dask.threaded.get(graph, root, num_workers=self.context.n_threads)

    def _run_group(self, step: Step, row_ranges: list[RowRange], n_threads: int) -> Any:
        with self.store.lent_buffers() as buffers:
            result = step.run(StepContext(self.store, row_ranges, self.context.journal, buffers, n_threads))
            return copy.deepcopy(result)  # It may lie in the buffers.
