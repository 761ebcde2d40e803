"""The graph runner: one Dask task for each shard and a tree of merge tasks, on a cluster or on Dask's threads."""

import copy
import itertools
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import dask.threaded
from dask.highlevelgraph import HighLevelGraph, MaterializedLayer
from dask.task_spec import Task, TaskRef

from daskboost.runners.cluster import ClusterRunner
from daskboost.runners.host import merge_on_worker, run_on_shards
from daskboost.runners.local import ThreadRunner
from daskboost.runners.messages import FAN_IN, Parcel, Reply, merge_replies
from daskboost.shards.site import Span, Visit, voter_of
from daskboost.shards.step import Step

Graph = dict[Any, Task]


def _groups(step: Step, spans: Sequence[Span], voter_edges: Sequence[int]) -> list[list[Span]]:
    """The shards of each task."""
    spans = [span for span in spans if span.data_set == step.data_set]
    if step.scope == "voter":
        return [list(group) for _, group in itertools.groupby(spans, lambda span: voter_of(span, voter_edges))]
    return [spans] if step.scope == "all" else [[span] for span in spans]


def _add_merges(graph: Graph, keys: list[Any], merge: Callable[..., Any], label: tuple) -> Any:
    """Add a tree of merges over the keys, and return its root."""
    while len(keys) > 1:
        groups, keys = [keys[start : start + FAN_IN] for start in range(0, len(keys), FAN_IN)], []
        for group in groups:
            key = ("daskboost-merge", *label, len(graph)) if len(group) > 1 else group[0]
            if len(group) > 1:
                graph[key] = Task(key, merge, *map(TaskRef, group))
            keys.append(key)
    return keys[0]


def _reduction(
    step: Step, visits: list[Callable[[], Any]], merge: Callable[..., Any], label: tuple
) -> tuple[Graph, Any]:
    # The scheduler remembers every name that it has seen, so only the rest of a key is unique.
    keys = [(f"daskboost-{type(step).__name__.lower()}", *label, position) for position in range(len(visits))]
    graph = {key: Task(key, visit) for key, visit in zip(keys, visits, strict=True)}
    return graph, _add_merges(graph, keys, merge, label)


class GraphRunner(ClusterRunner):
    name = "graph"

    def _exchange(self, step: Step, request: Parcel, addresses: list[str], serial: int) -> Reply:
        merge = partial(merge_on_worker, request)
        layers, roots, n_tasks = {}, [], 0
        for position, address in enumerate(addresses):
            graph, root = _reduction(step, self._visits(step, request, address), merge, (self.fit, serial, position))
            layers[address] = MaterializedLayer(graph, annotations={"workers": [address]})
            roots.append(root)
            n_tasks += len(graph)
        across: Graph = {}
        root = _add_merges(across, roots, merge, (self.fit, serial))
        layers["merge"] = MaterializedLayer(across)
        dependencies = {**{address: set() for address in addresses}, "merge": set(addresses)}
        future = self.client.get(HighLevelGraph(layers, dependencies), root, sync=False)
        [(_, (_, reply))] = self.watch.finished([future], partial(self.watch.require_running, addresses))
        self.traffic.bytes_to_driver += reply.nbytes
        return merge_replies(step, [reply], reply.nbytes + (n_tasks + len(across)) * request.nbytes)

    def _visits(self, step: Step, request: Parcel, address: str) -> list[Callable[[], Any]]:
        if step.scope == "all":
            return [partial(run_on_shards, self.fit, request, None, None)]
        groups = _groups(step, self.owned[address], self.voter_edges)
        return [partial(run_on_shards, self.fit, request, spans, 1) for spans in groups]


class LocalGraphRunner(ThreadRunner):
    name = "graph"

    def run(self, step: Step) -> Any:
        groups = _groups(step, sorted(self.site.shards), self.voter_edges)
        visits: list[Callable[[], Any]] = [
            partial(self._visit, step, spans, max(1, self.n_threads // len(groups))) for spans in groups
        ]
        graph, root = _reduction(step, visits, lambda *results: step.merge(list(results)), ())
        return dask.threaded.get(graph, root, num_workers=self.n_threads)

    def _visit(self, step: Step, spans: list[Span], n_threads: int) -> Any:
        with self.site.lent_buffers() as buffers:
            result = step.export(step.run(Visit(self.site, spans, self.journal, buffers, n_threads)))
            return copy.deepcopy(result)  # It may lie in the buffers.
