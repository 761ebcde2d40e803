"""Steps as Dask tasks: one for each thread's run of shards, and a tree of merges. Here they run on Dask's threads."""

import copy
import itertools
import uuid
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import dask.threaded
from dask.task_spec import Task

from daskboost.data.inputs.chunks import Graph
from daskboost.data.inputs.execution import reduce_in_tree
from daskboost.runners.base import FAN_IN
from daskboost.runners.threads import ThreadRunner
from daskboost.shards.step import Step, StepContext
from daskboost.shards.store import RowRange, voter_of


def shards_of_tasks(
    step: Step, row_ranges: Sequence[RowRange], voter_edges: Sequence[int], n_threads: int
) -> list[list[RowRange]]:
    """Divide one process's shards among the step's tasks. More tasks than threads would only load the scheduler."""
    own = [row_range for row_range in row_ranges if row_range.data_set == step.data_set]
    if step.scope == "all":
        return [own]
    if step.scope == "voter":
        return [list(group) for _, group in itertools.groupby(own, partial(voter_of, voter_edges=voter_edges))]
    ends = list(itertools.accumulate(row_range.n_rows for row_range in own))
    threads = {shard: n_threads * (end - shard.n_rows / 2) // ends[-1] for shard, end in zip(own, ends, strict=True)}
    return [list(group) for _, group in itertools.groupby(own, threads.__getitem__)]


def add_calls(graph: Graph, step: Step, calls: list[Callable[[], Any]]) -> list[Any]:
    """Add a task for each call, and return their keys."""
    # The scheduler remembers every name that it has seen, so only the rest of a key is unique.
    name, token = f"daskboost-{type(step).__name__.lower()}", uuid.uuid4().hex
    keys = [(name, token, position) for position in range(len(calls))]
    graph.update({key: Task(key, call) for key, call in zip(keys, calls, strict=True)})
    return keys


class LocalGraphRunner(ThreadRunner):
    name = "graph"

    def run(self, step: Step) -> Any:
        n_threads = self.context.n_threads
        groups = shards_of_tasks(step, sorted(self.store.shards), self.context.voter_edges, n_threads)
        calls: list[Callable[[], Any]] = [
            partial(self._run_group, step, row_ranges, max(1, n_threads // len(groups))) for row_ranges in groups
        ]
        graph: Graph = {}
        root = reduce_in_tree(graph, add_calls(graph, step, calls), step.merge, fan_in=FAN_IN)
        return dask.threaded.get(graph, root, num_workers=n_threads)

    def _run_group(self, step: Step, row_ranges: list[RowRange], n_threads: int) -> Any:
        with self.store.lent_buffers() as buffers:
            result = step.run(StepContext(self.store, row_ranges, self.context.journal, buffers, n_threads))
            return copy.deepcopy(result)  # It may lie in the buffers.
