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
from daskboost.runners.cluster.reduce_tree import Branches, Socket, serve
from daskboost.runners.cluster.transport import CALL, LINE, Courier, Parcel, Reply, failure, merge_replies, wait_for
from daskboost.runtime.memory import Budget
from daskboost.runtime.spilling import default_folder
from daskboost.shards.shard import FitConfig
from daskboost.shards.step import Rank, StepContext
from daskboost.shards.store import RowRange, ShardStore, cut_block

_UNCLAIMED_SECONDS = 60  # How long an unused host waits for the task that ties it to its client.

_hosts: dict[tuple[str, str], "Host"] = {}  # By worker and fit: workers may share a process.
_finished: deque[tuple[str, str]] = deque(maxlen=256)  # So that a late task does not bring a fit back.
_hosts_lock = threading.Lock()


class Settings(NamedTuple):
    """What a worker needs to join a fit."""

    config: FitConfig
    memory_limit: int | str | None
    n_jobs: int | None
    cache_dir: str | os.PathLike | None
    voter_edges: list[int]
    expected_bytes: int


class Holdings(NamedTuple):
    row_ranges: list[RowRange]
    budget: Budget
    n_threads: int


class Host:
    """One fit on one worker. Its methods run off the event loop, in threads that take no task slots."""

    def __init__(self, worker: Any, fit: str, settings: Settings) -> None:
        n_threads = settings.n_jobs if settings.n_jobs and settings.n_jobs > 0 else worker.state.nthreads
        budget = Budget.of(settings.memory_limit, worker)
        cache_dir = settings.cache_dir or default_folder(worker.local_directory)
        self.store = ShardStore(
            settings.config, budget, n_threads, cache_dir, settings.voter_edges, settings.expected_bytes
        )
        self.worker, self.name = worker, (worker.id, fit)
        self.courier = Courier(fit, worker)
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
    def _holding(self, row_ranges: Sequence[RowRange]) -> Iterator[None]:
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

    def holdings(self) -> Holdings:
        return Holdings(list(self.store.shards), self.store.budget, self.store.n_threads)

    def add(self, data_set: int, blocks: list[Block]) -> None:
        for block in blocks:
            self.store.add(block, data_set)

    def block(self, row_range: RowRange) -> Block:
        with self._holding([row_range]):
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
            arrival = self.courier.start(self.courier.call(address, "block", row_range))
            self.store.add(wait_for(arrival, self.check_open), row_range.data_set)

    def assign(self, serial: int, journal: list[Any], owned: list[RowRange], kept: list[RowRange], rank: Rank) -> None:
        """Take the shards to work on and the place among the participants, and drop what is not to be `kept`."""
        self._catch_up(serial, 0, journal)
        self._owned, self._kept, self._rank = owned, kept, rank
        for row_range in set(self.store.shards).difference(kept):
            self._drop(row_range)

    def _drop(self, row_range: RowRange) -> None:
        with self._holding([row_range]):
            self.store.drop(row_range)

    def run(
        self,
        parcel: Parcel,
        row_ranges: Sequence[RowRange] | None = None,
        n_threads: int | None = None,
        outlives_step: bool = False,
    ) -> Parcel:
        """The reply to a request, from the given shards or else from all that the step should see here."""
        serial, step, journal_start, entries = parcel.open()
        if row_ranges is None:
            candidates = self._kept if step.scope == "all" else self._owned
            row_ranges = [row_range for row_range in candidates if row_range.data_set == step.data_set]
        with self._holding(row_ranges), self.store.lent_buffers() as buffers:
            journal = self._catch_up(serial, journal_start, entries)
            context = StepContext(
                self.store, row_ranges, journal, buffers, n_threads or self.store.n_threads, self._rank
            )
            reply = Parcel.of(Reply(step.export(step.run(context))))
            return Parcel(list(map(bytearray, reply.frames))) if outlives_step else reply  # It may lie in the buffers.

    def answer(self, request: Parcel, below: Sequence[str], branches: Branches | None = None) -> Parcel:
        """The reply of this worker and those below it in the tree."""
        self.last_used = time.monotonic()
        try:
            if not below:
                return self.run(request)
            branches = branches or Branches(self.courier, keeps_sockets=False)
            replies = branches.exchange(request, below, self.check_open, partial(self.run, request))
            moved = sum(request.nbytes + reply.nbytes for reply in replies[1:])
            return Parcel.of(merge_replies(request.open().step, replies, moved))
        except Exception as error:
            return self.failure(error)

    def serve(self, socket: Socket) -> None:
        with closing(Branches(self.courier)) as branches:
            serve(socket, partial(self.answer, branches=branches), self.check_open)

    def failure(self, error: Exception) -> Parcel:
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
        with _hosts_lock:
            if _hosts.get(self.name) is self:
                del _hosts[self.name]
        self.closed.set()
        self.store.close()
        self.threads.shutdown(wait=False)


def _check_claim(name: tuple[str, str]) -> None:
    if host := _hosts.get(name):
        host.close_if_abandoned()


def _find(worker: Any, fit: str) -> Host:
    host = _hosts.get((worker.id, fit))
    if host is None:
        raise WorkerLost.emptied(worker.address)
    host.last_used = time.monotonic()
    return host


def _find_or_open(worker: Any, fit: str, settings: Parcel) -> Host:
    name = worker.id, fit
    with _hosts_lock:
        if name not in _hosts and name not in _finished:
            _hosts[name] = Host(worker, fit, settings.open())
            _add_handlers(worker)
            worker.loop.add_callback(_check_claim, name)
    return _find(worker, fit)


def _add_handlers(worker: Any) -> None:
    """Both answer None for a fit that is not here. They run on the event loop, so they hand all work to threads."""

    async def call(fit: str, parcel: Parcel) -> dict | None:
        def work() -> Parcel:
            method, arguments = parcel.open()
            return Parcel.of(Reply(getattr(host, method)(*arguments)))

        if (worker.id, fit) not in _hosts:
            return None
        host = _find(worker, fit)
        try:
            reply = await asyncio.wrap_future(host.threads.submit(work))
        except Exception as error:
            reply = host.failure(error)
        return {"parcel": to_serialize(reply)}

    async def line(comm: Any, fit: str) -> Status | None:
        if (host := _hosts.get((worker.id, fit))) is None:
            return None
        await comm.write(True)
        try:
            await asyncio.wrap_future(host.threads.submit(host.serve, Socket(comm)))
        finally:
            comm.abort()
        return Status.dont_reply

    worker.handlers.update({CALL: call, LINE: line})


# For `Client.run`.


def open_host(fit: str, settings: Parcel, dask_worker: Any) -> Holdings:
    return _find_or_open(dask_worker, fit, settings).holdings()


def close_host(fit: str, dask_worker: Any) -> None:
    with _hosts_lock:
        _finished.append((dask_worker.id, fit))
    if host := _hosts.get((dask_worker.id, fit)):
        host.close()


# Tasks.


def hold(fit: str, settings: Parcel) -> None:
    """Last as long as the fit, outside the task slots.

    An adaptive cluster spares a worker that runs such a task. And when a client dies the scheduler cancels its tasks,
    which is how the worker learns that it should free the shards.
    """
    worker = get_worker()
    try:
        host = _find_or_open(worker, fit, settings)
    except WorkerLost:  # The fit ended before this task had its turn.
        return
    host.is_claimed = True
    task = worker.state.tasks[worker.get_current_task()]
    secede()
    while not host.closed.wait(0.25):
        if task.state == "cancelled" or worker.status in (Status.closing, Status.closed):
            host.close()


def keep_blocks(fit: str, settings: Parcel, data_set: int, blocks: list[Block]) -> None:
    _find_or_open(get_worker(), fit, settings).add(data_set, blocks)


def run_on_shards(
    fit: str, request: Parcel, row_ranges: Sequence[RowRange] | None, n_threads: int | None
) -> tuple[str, Parcel]:
    """The worker's address and its reply."""
    worker = get_worker()
    return worker.address, _find(worker, fit).run(request, row_ranges, n_threads, outlives_step=True)


def merge_on_worker(request: Parcel, *replies: tuple[str, Parcel]) -> tuple[str, Parcel]:
    here = get_worker().address
    moved = sum(reply.nbytes for address, reply in replies if address != here)
    return here, Parcel.of(merge_replies(request.open().step, [reply for _, reply in replies], moved))
