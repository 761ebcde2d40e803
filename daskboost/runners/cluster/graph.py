"""The graph runner on a cluster. The driver submits each step's tasks through a client of its own."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

from dask.highlevelgraph import HighLevelGraph, MaterializedLayer
from dask.task_spec import List, Task, TaskRef
from distributed import Future, KilledWorker, get_worker, span

from daskboost.data.inputs.chunks import Graph
from daskboost.data.inputs.execution import reduce_in_tree
from daskboost.runners.base import FAN_IN, OnProgress
from daskboost.runners.cluster.mailbox import Mailbox
from daskboost.runners.cluster.reduce_tree import subtrees
from daskboost.runners.cluster.registry import find_session
from daskboost.runners.cluster.runner import ClusterRunner, DriverSettings
from daskboost.runners.cluster.session import WorkerSession
from daskboost.runners.cluster.transport import Payload, Reply, Request, all_of, exported, merge_replies
from daskboost.runners.context import FitContext
from daskboost.runners.graph import add_calls, shards_of_tasks
from daskboost.runtime.dask_internals import client_beside
from daskboost.runtime.errors import WorkerLost
from daskboost.runtime.monitor import wait_for
from daskboost.shards.step import Step
from daskboost.shards.store import RowRange


def _run_on_shards(fit_id: str, payload: Payload, row_ranges: Sequence[RowRange] | None) -> Payload:
    """Return the reply from these shards, on one thread; or from all that the step should see, on all threads."""
    request = payload.open()

    def detached(reply: Reply) -> Payload:
        return Payload(list(map(bytearray, exported(request.step, reply).frames)))

    return find_session(get_worker(), fit_id).run(request, row_ranges, None if row_ranges is None else 1, detached)


def _merge(replies: list[Payload], payload: Payload) -> Payload:
    step = payload.open().step
    return exported(step, merge_replies(step, [reply.open() for reply in replies]))


def _counted(fit_id: str, reply: Payload, is_leaving: bool) -> Payload:
    """Add a reply that Dask carries between workers to this worker's traffic."""
    traffic = find_session(get_worker(), fit_id).rpc.traffic
    if is_leaving:
        traffic.sent += reply.nbytes
    else:
        traffic.received += reply.nbytes
    return reply


class GraphRunner(ClusterRunner):
    """Results take the same tree of workers as the resident runner's. The driver does the last merge itself."""

    name = "graph"

    def __init__(self, context: FitContext, settings: DriverSettings, session: WorkerSession, mailbox: Mailbox) -> None:
        super().__init__(context, settings, session, mailbox)
        self._fit_id, self._cleanup = session.rpc.fit_id, ExitStack()
        self._futures: list[Future] = []

    def load(self, on_progress: OnProgress) -> None:
        self._client = client_beside(self.session.worker)
        self._cleanup.callback(self._client.close)
        self._cleanup.enter_context(span("daskboost", "boosting"))
        super().load(on_progress)

    def _exchange(self, request: Request, addresses: list[str]) -> Reply:
        step, payload = request.step, Payload.of(request, request.step.carries_functions)
        graphs: dict[str, Graph] = defaultdict(dict)
        others = [address for address in addresses if address != self.address]
        keys = [self._add_subtree(graphs, step, payload, subtree) for subtree in subtrees(others)]
        if len(others) < len(addresses):
            keys.append(self._add_own_tasks(graphs[self.address], step, payload, self.address))
        layers = {address: MaterializedLayer(graph, {"workers": [address]}) for address, graph in graphs.items()}
        graph = HighLevelGraph(layers, {address: set() for address in layers})
        # The last step's tasks are released only now. A client sends at most every 10 ms, and a release would delay it.
        self._futures = self._client.get(graph, keys, sync=False)
        try:
            fetching = self.session.rpc.start(all_of(lambda future: future, self._futures))
            replies = wait_for(fetching, partial(self.mailbox.check, addresses))
        except KilledWorker as error:
            raise WorkerLost(str(error)) from None
        self.session.rpc.traffic.received += sum(reply.nbytes for reply in replies[: min(FAN_IN, len(others))])
        return merge_replies(step, [reply.open() for reply in replies])

    def _add_subtree(self, graphs: dict[str, Graph], step: Step, payload: Payload, addresses: Sequence[str]) -> Any:
        """Add the tasks that make the merged reply of some workers on the first of them, and return the last's key."""
        address, *descendants = addresses
        children = [self._add_subtree(graphs, step, payload, subtree) for subtree in subtrees(descendants)]
        graph = graphs[address]
        key = self._add_own_tasks(graph, step, payload, address)
        last = graph[key]
        if children:
            arrivals = (Task(None, _counted, self._fit_id, TaskRef(child), False) for child in children)
            key, last = ("daskboost-merge", *key[1:], 0), Task(None, _merge, List(TaskRef(key), *arrivals), payload)
        graph[key] = Task(key, _counted, self._fit_id, last, True)
        return key

    def _add_own_tasks(self, graph: Graph, step: Step, payload: Payload, address: str) -> Any:
        groups: Sequence[list[RowRange] | None] = [None]
        if step.scope != "all":
            groups = shards_of_tasks(step, self.owned[address], self.context.voter_edges, self.threads[address])
        calls: list[Callable[[], Any]] = [partial(_run_on_shards, self._fit_id, payload, group) for group in groups]
        return reduce_in_tree(graph, add_calls(graph, step, calls), partial(_merge, payload=payload), fan_in=FAN_IN)

    def close(self) -> None:
        self._futures.clear()
        self._cleanup.close()
