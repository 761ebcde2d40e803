"""Running steps on a cluster's workers, and recovering when the workers change."""

import logging
import math
import time
from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from daskboost.options import Options
from daskboost.runners.base import OnProgress, Runner
from daskboost.runners.cluster.loading import ShardLoader
from daskboost.runners.cluster.rebalancing import Owned, Rebalancing
from daskboost.runners.cluster.reduce_tree import ChildConnections
from daskboost.runners.cluster.session import SessionSettings, WorkerSession
from daskboost.runners.cluster.transport import FAN_IN, Payload, Reply, Request, merge_replies
from daskboost.runners.cluster.worker_group import WorkerGroup
from daskboost.runners.context import FitContext
from daskboost.runtime.errors import TrainingInterrupted, WorkerLost
from daskboost.runtime.monitor import ClusterMonitor
from daskboost.runtime.spilling import ScratchError, absolute_folder
from daskboost.shards.step import Step

logger = logging.getLogger("daskboost")

_MAX_ATTEMPTS = 10  # At one step. A step that kills every worker it meets must not be tried for ever.


@dataclass
class Traffic:
    """What the steps of a fit have sent between processes. Loading and moving shards is not counted."""

    exchanges: int = 0
    bytes_to_driver: int = 0
    bytes_in_all: int = 0


class ClusterRunner(Runner):
    """Subclasses say how a request travels. Whenever the workers change, `_rebalance` puts the shards right again."""

    is_local = False

    def __init__(self, context: FitContext, options: Options, monitor: ClusterMonitor) -> None:
        super().__init__(context)
        self.traffic = Traffic()
        self._parallelism = options.parallelism
        n_shares = 1 if options.parallelism == "feature" else max(1, len(monitor.workers))
        settings = SessionSettings(
            config=context.config,
            memory_limit=options.memory_limit,
            n_jobs=options.n_jobs,
            cache_dir=absolute_folder(options.cache_dir),
            voter_edges=context.voter_edges,
            expected_bytes=context.held_bytes // n_shares,
        )
        self.monitor, self.workers = monitor, WorkerGroup(monitor, settings)
        self.owned: Owned = {}
        self._members: dict[str, int] = {}  # The workers at the last rebalancing. It is empty if one is due.
        self._loader: ShardLoader | None = None
        self._on_progress: OnProgress = lambda n_rows: None
        self._journal_seen: dict[str, int] = {}  # How many entries each worker has.
        self._owners_by_set: dict[int, list[str]] = {}

    @abstractmethod
    def _exchange(self, step: Step, request: Payload, addresses: list[str]) -> Reply:
        """Carry a request to the given workers and merge their replies, or raise WorkerLost."""

    def load(self, on_progress: OnProgress) -> None:
        self._on_progress = on_progress
        self._with_recovery(lambda: None)

    def run(self, step: Step) -> Any:
        return self._with_recovery(partial(self._attempt, step))

    def _attempt(self, step: Step) -> Any:
        addresses = list(self.owned) if step.scope == "all" else self._owners_by_set[step.data_set]
        start, serial = min(self._journal_seen[address] for address in addresses), next(self.workers.serials)
        request = Payload.of(Request(serial, step, start, self.context.journal[start:]), step.carries_functions)
        reply = self._exchange(step, request, addresses)
        self._journal_seen.update(dict.fromkeys(addresses, len(self.context.journal)))
        self.traffic.exchanges += 1
        self.traffic.bytes_in_all += reply.bytes_moved
        return reply.value

    def _with_recovery(self, action: Callable[[], Any]) -> Any:
        for attempt in range(_MAX_ATTEMPTS):
            try:
                if not self._members or self._members != self.monitor.workers:
                    self._rebalance()
                return action()
            except WorkerLost as error:
                cause, self._members = str(error), {}
                logger.info("Recovering, because %s.", cause)
                time.sleep(0.1 * attempt)
            except ScratchError as error:
                raise TrainingInterrupted(str(error)) from error
        raise TrainingInterrupted(
            f"A step failed {_MAX_ATTEMPTS} times in a row, the last time because {cause}. "
            "If workers are dying for lack of memory, lower memory_limit."
        )

    def _rebalance(self) -> None:
        """Bring the cluster from any state to one where each row has one owner, and each worker a fair share."""
        members, inventories = self.workers.inventory()
        context = self.context
        self._loader = loader = self._loader or ShardLoader(context, self.workers, inventories, self._on_progress)
        rebalancing = Rebalancing(self.workers, inventories, loader.parts, self.owned)
        if rebalancing.missing:
            loader.load(rebalancing.missing, inventories, is_first_reading=not self.owned)
            members, inventories = self.workers.inventory()
            rebalancing = Rebalancing(self.workers, inventories, loader.parts, self.owned)
        if rebalancing.missing:
            raise WorkerLost("a worker was lost while rows were being binned")
        self.owned = rebalancing.run(context, self._parallelism)
        self._journal_seen = dict.fromkeys(members, len(context.journal))
        self._owners_by_set = {
            data_set: [address for address, own in self.owned.items() if any(s.data_set == data_set for s in own)]
            for data_set in range(len(context.datasets))
        }
        n_copies = math.ceil(context.n_voters / len(members))
        self.request_bytes = min(
            context.budget.request_bytes(FAN_IN + 1),
            *(held.budget.request_bytes(held.n_threads * n_copies + FAN_IN + 2) for held in inventories.values()),
        )
        self._members, self.n_processes = members, len(members)

    def close(self) -> None:
        logger.info("Sent between processes: %s.", self.traffic, extra={"traffic": self.traffic})
        self._loader = None  # Its graphs may keep the user's futures alive.
        self.workers.close()


class ResidentRunner(ClusterRunner):
    """Steps go straight to the workers, and results are merged up a tree of them."""

    name = "resident"

    def __init__(self, context: FitContext, options: Options, monitor: ClusterMonitor) -> None:
        super().__init__(context, options, monitor)
        self._children = ChildConnections(self.workers.rpc, WorkerSession.answer)

    def _exchange(self, step: Step, request: Payload, addresses: list[str]) -> Reply:
        replies = self._children.exchange(request, addresses, partial(self.monitor.check, addresses))
        arrived = sum(reply.nbytes for reply in replies)
        self.traffic.bytes_to_driver += arrived
        return merge_replies(step, replies, arrived + len(replies) * request.nbytes)

    def _rebalance(self) -> None:
        self._children.close()  # The tree may take another shape.
        super()._rebalance()

    def close(self) -> None:
        self._children.close()
        super().close()
