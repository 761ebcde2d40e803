"""The driver's runner on a worker: running steps on all workers, and recovering when they change."""

import itertools
import math
import os
import time
from abc import abstractmethod
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from daskboost.model.report import Link
from daskboost.options import Options
from daskboost.runners.base import FAN_IN, OnProgress, PeerLimits, Runner
from daskboost.runners.cluster.mailbox import Mailbox, Repair
from daskboost.runners.cluster.rebalancing import Owned, Rebalancing, Sessions
from daskboost.runners.cluster.recovery import with_recovery
from daskboost.runners.cluster.reduce_tree import ChildConnections
from daskboost.runners.cluster.session import Inventory, WorkerSession
from daskboost.runners.cluster.sockets import has_socket
from daskboost.runners.cluster.stragglers import Speeds
from daskboost.runners.cluster.transport import PROBE_BYTES, Payload, Reply, Request, Serial, merge_replies, probe_rate
from daskboost.runners.context import FitContext
from daskboost.runners.costs import seconds_in_one_process, seconds_on_workers, suits_one_process
from daskboost.runtime.errors import WorkerLost
from daskboost.shards.journal import RoundStart
from daskboost.shards.row_state import TRAINING_SET
from daskboost.shards.shard import Shard
from daskboost.shards.step import Step, StepContext
from daskboost.shards.store import RowRange


class DriverSettings(NamedTuple):
    """What the caller gives a new driver."""

    epoch: int  # It rises with each driver of a fit.
    context: FitContext  # Its data sets have no rows.
    options: Options
    parts: list[RowRange]  # The ranges of rows that the caller can load.
    speeds: dict[str, float]  # The factors that the last driver found.


@dataclass
class Probe(Step):
    """A step that only sends some bytes back."""

    scope, carries_functions = "all", False
    data_set = -1  # It needs no shards, which may be in any state when a driver starts.
    n_bytes: int

    def run(self, context: StepContext) -> np.ndarray:
        # They are random, since Dask may be set to compress.
        return context.buffer(("probe", self.n_bytes), lambda: np.frombuffer(os.urandom(self.n_bytes), np.uint8))

    def merge(self, results: list[np.ndarray]) -> np.ndarray:
        return results[0]


class ClusterRunner(Runner):
    """Subclasses say how a request travels. Whenever the workers change, `_rebalance` puts the shards right again."""

    is_local = False
    connects_peers = False

    def __init__(self, context: FitContext, settings: DriverSettings, session: WorkerSession, mailbox: Mailbox) -> None:
        super().__init__(context)
        self.session, self.mailbox, self._settings = session, mailbox, settings
        self.address = self.report.driver = session.worker.address
        self.owned: Owned = {}  # Of the workers that take part in steps.
        self.speeds = Speeds(time.monotonic(), settings.speeds)
        mailbox.report, mailbox.speeds = self.report, self.speeds.factors
        self._serials = (Serial(settings.epoch, number) for number in itertools.count())
        self.threads: dict[str, int] = {}  # Of the workers at the last rebalancing. It is empty if one is due.
        self._journal_seen: dict[str, int] = {}  # How many entries each worker has.
        self._owners_by_set: dict[int, list[str]] = {}

    @abstractmethod
    def _exchange(self, request: Request, addresses: list[str]) -> Reply:
        """Carry a request to the given workers and merge their replies, or raise WorkerLost."""

    def load(self, on_progress: OnProgress) -> None:
        with_recovery(self._settle, self._on_loss)

    def begin_round(self) -> None:
        rows = {
            address: sum(row_range.n_rows for row_range in own if row_range.data_set == TRAINING_SET)
            for address, own in self.owned.items()
        }
        have_changed = self.speeds.review(time.monotonic(), rows, self.threads)
        if have_changed and self.address not in self.speeds.weights(self.threads):
            raise WorkerLost(f"the driver's worker, at {self.address}, stays slow")  # The caller starts another.
        if have_changed or self.threads.keys() != self.mailbox.workers.keys():
            self.threads = {}

    def run(self, step: Step) -> Any:
        return with_recovery(partial(self._attempt, step), self._on_loss)

    def _attempt(self, step: Step) -> Any:
        self._settle()
        addresses = list(self.owned) if step.scope == "all" else self._owners_by_set[step.data_set]
        self.mailbox.check(addresses)
        journal, start = self.context.journal, min(self._journal_seen[address] for address in addresses)
        reply = self._exchange(Request(next(self._serials), step, start, journal[start:]), addresses)
        self._journal_seen.update(dict.fromkeys(addresses, len(journal)))
        for address, seconds in reply.busy:
            self.speeds.busy[address] += seconds
        self.report.exchanges += addresses != [self.address]
        return reply.value

    def _on_loss(self, cause: str) -> None:
        self.threads = {}
        self.mailbox.ask(Repair([], cause))

    def _settle(self) -> None:
        if not self.threads:
            self._rebalance()

    def _rebalance(self) -> None:
        """Bring the cluster from any state to one where each row has one owner, and each worker a fair share."""
        rebalancing = self._look()
        if rebalancing.missing:
            self.mailbox.ask(Repair(rebalancing.missing))
            rebalancing = self._look()
        if rebalancing.missing:
            raise WorkerLost("a worker was lost while rows were being binned")
        context, options = self.context, self._settings.options
        threads = {address: held.n_threads for address, held in rebalancing.inventories.items()}
        weights = self._weights(threads)
        connects = self.connects_peers and options.parallelism == "data" and all(map(has_socket, weights))
        self.owned, held = rebalancing.run(context, options.parallelism, weights, connects)
        self._journal_seen = dict.fromkeys(self.owned, len(context.journal))
        self._owners_by_set = {
            data_set: [address for address, own in self.owned.items() if any(s.data_set == data_set for s in own)]
            for data_set in range(len(context.datasets))
        }
        self._set_limits(held, connects)
        self.threads, self.placement = threads, self.placement + 1
        self.speeds.restart(time.monotonic())

    def _look(self) -> Rebalancing:
        # The driver's own worker comes first, as the root of every tree of workers.
        addresses = sorted(self.mailbox.workers, key=lambda address: (address != self.address, address))
        sessions = Sessions(self.session.rpc, addresses, self.mailbox.check, self._serials)
        return Rebalancing(sessions, self._settings.parts, self.owned)

    def _weights(self, threads: dict[str, int]) -> dict[str, float]:
        """Return the workers that are to have rows, each with its relative share."""
        context, options, weights = self.context, self._settings.options, self.speeds.weights(threads)
        others = [address for address in weights if address != self.address]
        if others and self.report.link is None and options.runner != "worker":
            self.report.link = self._measure_link(others[-1])
        is_alone = options.runner == "worker"
        if options.runner == "auto" and self.report.link and suits_one_process(context, options):
            spread = seconds_on_workers(context, options, sum(weights.values()), self.report.link)
            is_alone = seconds_in_one_process(context, options, context.n_threads) <= spread
        self.report.runner = "worker" if is_alone else self.name
        return {self.address: 1.0} if is_alone else weights

    def _measure_link(self, address: str) -> Link:
        """Time some exchanges with one worker. The first of each size also pays for connecting and for slow start."""

        def seconds(n_bytes: int) -> float:
            began = time.perf_counter()
            self._exchange(Request(next(self._serials), Probe(n_bytes), 0, []), [address])
            return time.perf_counter() - began

        latency = min(seconds(0) for _ in range(3))
        return Link(latency, probe_rate(min(seconds(PROBE_BYTES) for _ in range(2)), latency))

    def _set_limits(self, inventories: list[Inventory], connects: bool) -> None:
        self.n_processes, self.is_local = len(inventories), list(self.owned) == [self.address]
        n_copies = math.ceil(self.context.n_voters / self.n_processes)
        self.request_bytes = min(
            held.budget.request_bytes(held.n_threads * n_copies + FAN_IN + 2) for held in inventories
        )
        self.is_paged = any(held.is_paged for held in inventories)
        self.peer_limits = None
        if connects and len(self._owners_by_set[TRAINING_SET]) > 1:
            self.peer_limits = PeerLimits(
                min(held.n_threads for held in inventories), min(held.budget.pool_bytes for held in inventories)
            )


class ResidentRunner(ClusterRunner):
    """Steps go straight to the workers, and results are merged up a tree of them. The driver's worker is its root."""

    name, connects_peers = "resident", True

    def __init__(self, context: FitContext, settings: DriverSettings, session: WorkerSession, mailbox: Mailbox) -> None:
        super().__init__(context, settings, session, mailbox)
        self._children = ChildConnections(session.rpc, WorkerSession.answer)

    def in_memory_shards(self, start: RoundStart) -> list[Shard]:
        if not self.is_local:
            return []
        own = [row_range for row_range in self.owned[self.address] if row_range.data_set == TRAINING_SET]
        store = self.session.store
        return StepContext(store, own, self.context.journal, {}, store.n_threads).of_round(start).in_memory

    def _exchange(self, request: Request, addresses: list[str]) -> Reply:
        check = partial(self.mailbox.check, addresses)
        others = [address for address in addresses if address != self.address]
        own_work = partial(self.session.reply_to, request, check) if len(others) < len(addresses) else None
        if own_work and not others:
            return merge_replies(request.step, [own_work()])
        payload = Payload.of(request, request.step.carries_functions)
        return merge_replies(request.step, self._children.exchange(payload, others, check, own_work))

    def _rebalance(self) -> None:
        self._children.close()  # The tree may take another shape.
        super()._rebalance()

    def close(self) -> None:
        self._children.close()
