"""A worker's side of a fit: its shards, and the calls, steps and tasks that reach them."""

import asyncio
import os
import threading
import time
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from typing import Any, NamedTuple

from distributed import get_worker, secede
from distributed.core import Status
from distributed.protocol import to_serialize

from daskboost.data.block import Block
from daskboost.runners.base import WorkerLost
from daskboost.runners.cluster.reduce_tree import ChildConnections, FramedSocket, serve
from daskboost.runners.cluster.transport import (
    CALL,
    CONNECT,
    Payload,
    Reply,
    WorkerRPC,
    failure,
    merge_replies,
    wait_for,
)
from daskboost.runtime.memory import Budget
from daskboost.runtime.spilling import default_folder
from daskboost.shards.shard import FitConfig
from daskboost.shards.step import Rank, StepContext
from daskboost.shards.store import RowRange, ShardStore, cut_block

_UNCLAIMED_SECONDS = 60  # How long an unused host waits for the task that ties it to its client.

_sessions: dict[tuple[str, str], "WorkerSession"] = {}  # By worker and fit: workers may share a process.
_finished: deque[tuple[str, str]] = deque(maxlen=256)  # So that a late task does not bring a fit back.
_lock = threading.Lock()


class SessionSettings(NamedTuple):
    """What a worker needs to join a fit."""

    config: FitConfig
    memory_limit: int | str | None
    n_jobs: int | None
    cache_dir: str | os.PathLike | None
    voter_edges: list[int]
    expected_bytes: int


class Inventory(NamedTuple):
    row_ranges: list[RowRange]
    budget: Budget
    n_threads: int


class WorkerSession:
    """One fit on one worker. Its methods run off the event loop, in threads that take no task slots."""

    def __init__(self, worker: Any, fit_id: str, settings: SessionSettings) -> None:
        n_threads = settings.n_jobs if settings.n_jobs and settings.n_jobs > 0 else worker.state.nthreads
        budget = Budget.of(settings.memory_limit, worker)
        cache_dir = settings.cache_dir or default_folder(worker.local_directory)
        self.store = ShardStore(
            settings.config, budget, n_threads, cache_dir, settings.voter_edges, settings.expected_bytes
        )
        self.worker, self.name = worker, (worker.id, fit_id)
        self.rpc = WorkerRPC(fit_id, worker)
        self.closed = threading.Event()
        self.is_claimed, self.last_used = False, time.monotonic()
        self.threads = ThreadPoolExecutor(32, "daskboost")  # Started as needed: most only wait for other workers.
        self._lock = threading.Lock()
        self._shard_locks: dict[RowRange, threading.Lock] = defaultdict(threading.Lock)
        self._journal: list[Any] = []
        self._serial = -1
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

    def _catch_up(self, serial: int, journal_start: int, entries: list[Any]) -> list[Any]:
        with self._lock:
            if serial < self._serial or journal_start > len(self._journal):
                raise WorkerLost(f"the worker at {self.worker.address} is out of step")
            self._serial = serial
            if new := entries[len(self._journal) - journal_start :]:
                self._journal = self._journal + new  # A new list, as older visits keep theirs.
            return self._journal

    def inventory(self) -> Inventory:
        return Inventory(list(self.store.shards), self.store.budget, self.store.n_threads)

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
            arrival = self.rpc.start(self.rpc.call(address, "block", row_range))
            self.store.add(wait_for(arrival, self.check_open), row_range.data_set)

    def assign(self, serial: int, journal: list[Any], owned: list[RowRange], kept: list[RowRange], rank: Rank) -> None:
        """Take the shards to work on and the place among the participants, and drop what is not to be `kept`."""
        self._catch_up(serial, 0, journal)
        self._owned, self._kept, self._rank = owned, kept, rank
        for row_range in set(self.store.shards).difference(kept):
            self._drop(row_range)

    def _drop(self, row_range: RowRange) -> None:
        with self._locked([row_range]):
            self.store.drop(row_range)

    def run(
        self,
        payload: Payload,
        row_ranges: Sequence[RowRange] | None = None,
        n_threads: int | None = None,
        outlives_step: bool = False,
    ) -> Payload:
        """The reply to a request, from the given shards or else from all that the step should see here."""
        serial, step, journal_start, entries = payload.open()
        if row_ranges is None:
            candidates = self._kept if step.scope == "all" else self._owned
            row_ranges = [row_range for row_range in candidates if row_range.data_set == step.data_set]
        with self._locked(row_ranges), self.store.lent_buffers() as buffers:
            journal = self._catch_up(serial, journal_start, entries)
            context = StepContext(
                self.store, row_ranges, journal, buffers, n_threads or self.store.n_threads, self._rank
            )
            reply = Payload.of(Reply(step.export(step.run(context))))
            return Payload(list(map(bytearray, reply.frames))) if outlives_step else reply  # It may lie in the buffers.

    def answer(self, request: Payload, descendants: Sequence[str], children: ChildConnections | None = None) -> Payload:
        """The reply of this worker and those below it in the tree."""
        self.last_used = time.monotonic()
        try:
            if not descendants:
                return self.run(request)
            children = children or ChildConnections(self.rpc, keeps_sockets=False)
            replies = children.exchange(request, descendants, self.check_open, partial(self.run, request))
            moved = sum(request.nbytes + reply.nbytes for reply in replies[1:])
            return Payload.of(merge_replies(request.open().step, replies, moved))
        except Exception as error:
            return self.failure(error)

    def serve(self, socket: FramedSocket) -> None:
        with closing(ChildConnections(self.rpc)) as children:
            serve(socket, partial(self.answer, children=children), self.check_open)

    def failure(self, error: Exception) -> Payload:
        # Closing under a running step causes errors of its own.
        return failure(WorkerLost.emptied(self.worker.address) if self.closed.is_set() else error, self.worker.address)

    def check_open(self) -> None:
        if self.closed.is_set() or self.worker.status in (Status.closing, Status.closed):
            raise WorkerLost.emptied(self.worker.address)

    def close_if_abandoned(self) -> None:
        if self.is_claimed or self.closed.is_set():
            return
        if time.monotonic() - self.last_used > _UNCLAIMED_SECONDS:
            self.close()
        else:
            self.worker.loop.call_later(5, _check_claim, self.name)

    def close(self) -> None:
        with _lock:
            if _sessions.get(self.name) is self:
                del _sessions[self.name]
        self.closed.set()
        self.store.close()
        self.threads.shutdown(wait=False)


def _check_claim(name: tuple[str, str]) -> None:
    if session := _sessions.get(name):
        session.close_if_abandoned()


def _find(worker: Any, fit_id: str) -> WorkerSession:
    session = _sessions.get((worker.id, fit_id))
    if session is None:
        raise WorkerLost.emptied(worker.address)
    session.last_used = time.monotonic()
    return session


def _find_or_open(worker: Any, fit_id: str, settings: Payload) -> WorkerSession:
    name = worker.id, fit_id
    with _lock:
        if name not in _sessions and name not in _finished:
            _sessions[name] = WorkerSession(worker, fit_id, settings.open())
            _add_handlers(worker)
            worker.loop.add_callback(_check_claim, name)
    return _find(worker, fit_id)


def _add_handlers(worker: Any) -> None:
    """Both answer None for a fit that is not here. They run on the event loop, so they hand all work to threads."""

    async def call(fit_id: str, payload: Payload) -> dict | None:
        def work() -> Payload:
            method, arguments = payload.open()
            return Payload.of(Reply(getattr(session, method)(*arguments)))

        if (worker.id, fit_id) not in _sessions:
            return None
        session = _find(worker, fit_id)
        try:
            reply = await asyncio.wrap_future(session.threads.submit(work))
        except Exception as error:
            reply = session.failure(error)
        return {"payload": to_serialize(reply)}

    async def connection(comm: Any, fit_id: str) -> Status | None:
        if (session := _sessions.get((worker.id, fit_id))) is None:
            return None
        await comm.write(True)
        try:
            await asyncio.wrap_future(session.threads.submit(session.serve, FramedSocket(comm)))
        finally:
            comm.abort()
        return Status.dont_reply

    worker.handlers.update({CALL: call, CONNECT: connection})


# For `Client.run`.


def open_session(fit_id: str, settings: Payload, dask_worker: Any) -> Inventory:
    return _find_or_open(dask_worker, fit_id, settings).inventory()


def close_session(fit_id: str, dask_worker: Any) -> None:
    with _lock:
        _finished.append((dask_worker.id, fit_id))
    if session := _sessions.get((dask_worker.id, fit_id)):
        session.close()


# Tasks.


def keepalive(fit_id: str, settings: Payload) -> None:
    """Last as long as the fit, outside the task slots.

    An adaptive cluster spares a worker that runs such a task. And when a client dies the scheduler cancels its tasks,
    which is how the worker learns that it should free the shards.
    """
    worker = get_worker()
    try:
        session = _find_or_open(worker, fit_id, settings)
    except WorkerLost:  # The fit ended before this task had its turn.
        return
    session.is_claimed = True
    task = worker.state.tasks[worker.get_current_task()]
    secede()
    while not session.closed.wait(0.25):
        if task.state == "cancelled" or worker.status in (Status.closing, Status.closed):
            session.close()


def keep_blocks(fit_id: str, settings: Payload, data_set: int, blocks: list[Block]) -> None:
    _find_or_open(get_worker(), fit_id, settings).add(data_set, blocks)


def run_on_shards(
    fit_id: str, request: Payload, row_ranges: Sequence[RowRange] | None, n_threads: int | None
) -> tuple[str, Payload]:
    """The worker's address and its reply."""
    worker = get_worker()
    return worker.address, _find(worker, fit_id).run(request, row_ranges, n_threads, outlives_step=True)


def merge_on_worker(request: Payload, *replies: tuple[str, Payload]) -> tuple[str, Payload]:
    here = get_worker().address
    moved = sum(reply.nbytes for address, reply in replies if address != here)
    return here, Payload.of(merge_replies(request.open().step, [reply for _, reply in replies], moved))
