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

from daskboost.data.inputs.chunks import Graph
from daskboost.data.inputs.execution import reduce_in_tree
from daskboost.runners.cluster.runner import ClusterRunner
from daskboost.runners.cluster.tasks import merge_on_worker, run_on_shards
from daskboost.runners.cluster.transport import FAN_IN, Payload, Reply, merge_replies
from daskboost.runners.threads import ThreadRunner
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


class GraphRunner(ClusterRunner):
    name = "graph"

    def _exchange(self, step: Step, request: Payload, addresses: list[str]) -> Reply:
        merge = partial(merge_on_worker, request=request)
        layers, roots, n_tasks = {}, [], 0
        for address in addresses:
            graph: Graph = {}
            keys = _add_calls(graph, step, self._calls(step, request, address))
            root = reduce_in_tree(graph, keys, merge, fan_in=FAN_IN)
            layers[address] = MaterializedLayer(graph, annotations={"workers": [address]})
            roots.append(root)
            n_tasks += len(graph)
        across: Graph = {}
        root = reduce_in_tree(across, roots, merge, fan_in=FAN_IN)
        layers["merge"] = MaterializedLayer(across)
        dependencies = {**{address: set() for address in addresses}, "merge": set(addresses)}
        future = self.workers.client.get(HighLevelGraph(layers, dependencies), root, sync=False)
        [(_, (_, reply))] = self.monitor.finished([future], partial(self.monitor.require_running, addresses))
        self.traffic.bytes_to_driver += reply.nbytes
        return merge_replies(step, [reply], reply.nbytes + (n_tasks + len(across)) * request.nbytes)

    def _calls(self, step: Step, request: Payload, address: str) -> list[Callable[[], Any]]:
        if step.scope == "all":
            return [partial(run_on_shards, self.workers.fit_id, request, None, None)]
        groups = _groups(step, self.owned[address], self.context.voter_edges)
        return [partial(run_on_shards, self.workers.fit_id, request, row_ranges, 1) for row_ranges in groups]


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
            result = step.export(
                step.run(StepContext(self.store, row_ranges, self.context.journal, buffers, n_threads))
            )
            return copy.deepcopy(result)  # It may lie in the buffers.
