"""A worker's side of one fit: its shards, and the calls and steps that reach them."""

import os
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from typing import Any, NamedTuple

from daskboost.data.block import Block
from daskboost.model.report import WorkerReport
from daskboost.runners.cluster.mailbox import Mailbox
from daskboost.runners.cluster.peers import PeerConnections, partners_of
from daskboost.runners.cluster.reduce_tree import ChildConnections, serve
from daskboost.runners.cluster.sockets import Check, FramedSocket
from daskboost.runners.cluster.transport import (
    Payload,
    Reply,
    Request,
    Serial,
    WorkerRPC,
    error_reply,
    exported,
    merge_replies,
)
from daskboost.runtime.dask_internals import is_closing, worker_threads
from daskboost.runtime.errors import WorkerLost
from daskboost.runtime.memory import Budget
from daskboost.runtime.monitor import wait_for
from daskboost.runtime.spilling import default_folder
from daskboost.runtime.threads import resolve_threads
from daskboost.shards.shard import FitConfig
from daskboost.shards.step import Rank, StepContext
from daskboost.shards.store import RowRange, ShardStore, cut_block


class SessionSettings(NamedTuple):
    """What a worker needs to join a fit."""

    config: FitConfig
    memory_limit: int | str | None
    n_jobs: int | None
    cache_dir: str | os.PathLike | None
    voter_edges: list[int]
    expected_rows: int


class Inventory(NamedTuple):
    """The shards that a worker holds, and the memory and threads that it has for them."""

    row_ranges: list[RowRange]
    budget: Budget
    n_threads: int
    report: WorkerReport
    is_paged: bool  # Whether the rows that trees are grown on are.


class Assignment(NamedTuple):
    """A worker's part in the steps to come."""

    serial: Serial
    journal: list[Any]
    owned: list[RowRange]  # The shards to work on.
    kept: list[RowRange]  # Those, and any others that it is not to drop.
    rank: Rank
    peers: list[str]  # The workers that reduce among themselves, in order of rank.


class WorkerSession:
    """One fit on one worker. Its methods run off the event loop, in threads that take no task slots."""

    def __init__(self, worker: Any, fit_id: str, settings: SessionSettings) -> None:
        budget = Budget.of(settings.memory_limit, worker, favours_rows=bool(settings.config.sample_gradients))
        n_threads = budget.useful_threads(resolve_threads(settings.n_jobs, worker_threads(worker)))
        cache_dir = settings.cache_dir or default_folder(worker.local_directory)
        self.store = ShardStore(
            settings.config, budget, n_threads, cache_dir, settings.voter_edges, settings.expected_rows
        )
        self.worker = worker
        self.rpc = WorkerRPC(fit_id, worker)
        self.closed = threading.Event()
        self.claim: object = None  # That of the latest `keepalive` task.
        self.last_used = time.monotonic()
        self.threads = ThreadPoolExecutor(32, "daskboost")  # Started as needed: most only wait for other workers.
        self._lock = threading.Lock()
        self._shard_locks: dict[RowRange, threading.Lock] = defaultdict(threading.Lock)
        self._journal: list[Any] = []
        self.serial = Serial(0, 0)  # The latest that it has seen.
        self.mailbox: Mailbox | None = None  # The driver's, if that is here.
        self._journal_epoch = 0  # Of the driver whose journal the shards follow.
        self._peers = PeerConnections(Rank(), {})
        self._arrivals: dict[Any, Future[FramedSocket]] = defaultdict(Future)  # Peers' sockets, by serial and rank.
        self._owned: list[RowRange] = []
        self._kept: list[RowRange] = []
        self._rank = Rank()

    @contextmanager
    def _locked(self, row_ranges: Sequence[RowRange]) -> Iterator[None]:
        """Keep others off some shards: a step that was given up may still be running."""
        with self._lock:
            locks = [self._shard_locks[row_range] for row_range in sorted(row_ranges)]
        with ExitStack() as stack:
            for lock in locks:
                stack.enter_context(lock)
            if not all(row_range in self.store.shards for row_range in row_ranges):
                raise WorkerLost.emptied(self.worker.address)
            yield

    def _catch_up(self, serial: Serial, journal_start: int, entries: list[Any]) -> list[Any]:
        with self._lock:
            if serial < self.serial or journal_start > len(self._journal):
                raise WorkerLost(f"the worker at {self.worker.address} is out of step")
            self.serial = serial
            if new := entries[len(self._journal) - journal_start :]:
                self._journal = self._journal + new  # A new list, as older steps keep theirs.
            return self._journal

    def inventory(self) -> Inventory:
        store, traffic = self.store, self.rpc.traffic
        report = store.report()._replace(bytes_sent=traffic.sent, bytes_received=traffic.received)
        return Inventory(list(store.shards), store.budget, store.n_threads, report, store.is_paged)

    def interrupt(self, serial: Serial) -> Inventory:
        """End any earlier step that still waits for another worker, and so holds its shards."""
        self._catch_up(serial, 0, [])
        self._peers.close()
        return self.inventory()

    def add(self, data_set: int, blocks: list[Block]) -> None:
        for block in blocks:
            self.store.add(block, data_set)

    def block(self, row_range: RowRange) -> Block:
        with self._locked([row_range]):
            return self.store.block(row_range)

    def cut(self, row_range: RowRange, row: int) -> list[RowRange]:
        """Cut a shard in two, near a row. One that is a single query stays whole."""
        pieces = cut_block(self.block(row_range), [row])
        row_ranges = [added for piece in pieces for added in self.store.add(piece, row_range.data_set)]
        if row_range not in row_ranges:
            self._drop(row_range)
        return row_ranges

    def pull(self, sources: dict[RowRange, str]) -> None:
        """Copy shards from other workers, one at a time to bound memory. Their row state is replayed, not copied."""
        for row_range, address in sources.items():
            arrival = self.rpc.start(self.rpc.call(address, WorkerSession.block, row_range))
            self.store.add(wait_for(arrival, self.check_open), row_range.data_set)

    def assign(self, assignment: Assignment) -> Inventory:
        """Take a new part in the fit, and drop the shards that it does not need."""
        serial, journal, owned, kept, rank, peers = assignment
        self._catch_up(serial, 0, [])
        for row_range in set(self.store.shards).difference(kept):
            self._drop(row_range)
        if self._journal_epoch not in (0, serial.epoch):
            # The last driver may have been rounds ahead of this one, and row state cannot go back.
            for row_range in kept:
                block = self.block(row_range)
                self._drop(row_range)
                self.store.add(block, row_range.data_set)
            self._journal = []
        self.store.drop_buffers()  # The new part may need other pools, which must not come on top of these.
        self._journal_epoch, self._owned, self._kept, self._rank = serial.epoch, owned, kept, rank
        self._catch_up(serial, 0, journal)
        self._connect_peers(serial, peers if self.worker.address in peers else [self.worker.address])
        return self.inventory()

    def _connect_peers(self, serial: Serial, peers: list[str]) -> None:
        """Connect to the partners of higher rank, and wait for the others to connect."""
        rank, check = Rank(peers.index(self.worker.address), len(peers)), partial(self._check_current, serial)
        self._close_arrivals(before=serial)
        sockets: dict[int, FramedSocket] = {}
        self._peers = PeerConnections(rank, sockets)
        for partner in sorted(partners_of(rank), reverse=True):
            if partner > rank.number:
                sockets[partner] = FramedSocket.connect(self.rpc, peers[partner], check, (*serial, rank.number))
            else:
                sockets[partner] = wait_for(self.arrival((*serial, partner)), check)

    def arrival(self, peer: tuple[int, ...]) -> Future[FramedSocket]:
        with self._lock:
            return self._arrivals[peer]

    def _close_arrivals(self, before: Serial) -> None:
        with self._lock:
            arrivals = [self._arrivals.pop(peer) for peer in list(self._arrivals) if peer[:2] < before]
        for arrival in arrivals:
            if not arrival.cancel():
                arrival.result().close()

    def _drop(self, row_range: RowRange) -> None:
        with self._locked([row_range]):
            self.store.drop(row_range)

    def run(
        self,
        request: Request,
        row_ranges: Sequence[RowRange] | None = None,
        n_threads: int | None = None,
        finish: Callable[[Reply], Any] = lambda reply: reply,
    ) -> Any:
        """Return the reply to a request, from the given shards or else from all that the step should see here.

        It may lie in buffers that the next step uses. `finish` is applied to it before any other step can.
        """
        serial, step, journal_start, entries = request
        if row_ranges is None:
            candidates = self._kept if step.scope == "all" else self._owned
            row_ranges = [row_range for row_range in candidates if row_range.data_set == step.data_set]
        peers, n_threads = self._peers, n_threads or self.store.n_threads
        began = time.perf_counter() - peers.waited
        with self._locked(row_ranges), self.store.lent_buffers() as buffers:
            journal = self._catch_up(serial, journal_start, entries)
            value = step.run(StepContext(self.store, row_ranges, journal, buffers, n_threads, self._rank, peers))
            seconds = (time.perf_counter() - peers.waited - began) * n_threads / self.store.n_threads
            return finish(Reply(value, ((self.worker.address, seconds),)))

    def _peers_for(self, request: Request) -> PeerConnections:
        """A request that was given up, and is about to be refused, must not disturb the present step's peers."""
        return self._peers if request.serial >= self.serial else PeerConnections(Rank(), {})

    def reply_to(self, request: Request, check: Check | None = None) -> Reply:
        """Do as `run` does, but return an error as a reply. `check` is called while the step waits for its peers."""
        peers = self._peers_for(request)
        peers.check = check or partial(self._check_current, request.serial)
        try:
            return self.run(request)
        except Exception as error:
            peers.close()
            return self.error_reply(error)

    def answer(self, payload: Payload, descendants: Sequence[str], children: ChildConnections | None = None) -> Payload:
        """Return the merged reply of this worker and its descendants in the tree."""
        self.last_used, peers = time.monotonic(), self._peers
        try:
            request = payload.open()
            peers = self._peers_for(request)
            children = children or ChildConnections(self.rpc, WorkerSession.answer, keeps_sockets=False)
            check = partial(self._check_current, request.serial)
            replies = children.exchange(payload, descendants, check, partial(self.reply_to, request))
            return exported(request.step, merge_replies(request.step, replies))
        except Exception as error:
            peers.close()
            return Payload.of(self.error_reply(error))

    def serve(self, socket: FramedSocket) -> None:
        with closing(ChildConnections(self.rpc, WorkerSession.answer)) as children:
            serve(socket, partial(self.answer, children=children), self.check_open)

    def error_reply(self, error: BaseException) -> Reply:
        # Closing under a running step causes errors of its own.
        return error_reply(
            WorkerLost.emptied(self.worker.address) if self.closed.is_set() else error, self.worker.address
        )

    @property
    def has_ended(self) -> bool:
        return self.closed.is_set() or is_closing(self.worker)

    def check_open(self) -> None:
        if self.has_ended:
            raise WorkerLost.emptied(self.worker.address)

    def _check_current(self, serial: Serial) -> None:
        self.check_open()
        if serial < self.serial:
            raise WorkerLost(f"the driver has given up a step on the worker at {self.worker.address}")

    def close(self) -> None:
        self.final_report = self.inventory().report
        self.closed.set()
        if self.mailbox:
            self.mailbox.wake()
        self._peers.close()
        self._close_arrivals(before=Serial(sys.maxsize, 0))
        self.store.close()
        self.threads.shutdown(wait=False)
