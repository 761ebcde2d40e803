"""A worker's side of a fit: its shards, and the calls, steps and tasks that reach them."""

import asyncio
import os
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

from distributed import get_worker, secede
from distributed.core import Status
from distributed.protocol import to_serialize

from daskboost.data.block import Block
from daskboost.memory import Budget
from daskboost.runners.errors import WorkerLost
from daskboost.runners.messages import CALL, STEP, Courier, Parcel, Reply, failure, merge_replies
from daskboost.shards.plan import Plan
from daskboost.shards.site import Site, Span, Visit, cut_block

_UNCLAIMED_SECONDS = 60  # How long an unused host waits for the task that ties it to its client.

_hosts: dict[tuple[str, str], "Host"] = {}  # By worker and fit: workers may share a process.
_finished: deque[tuple[str, str]] = deque(maxlen=256)  # So that a late task does not bring a fit back.
_hosts_lock = threading.Lock()


class Settings(NamedTuple):
    """What a worker needs to join a fit."""

    plan: Plan
    memory_limit: int | str | None
    n_jobs: int | None
    cache_dir: str | os.PathLike | None
    voter_edges: list[int]
    expected_bytes: int


class Holdings(NamedTuple):
    spans: list[Span]
    budget: Budget
    n_threads: int


class Host:
    """One fit on one worker. Its methods run off the event loop, in threads that take no task slots."""

    def __init__(self, worker: Any, fit: str, settings: Settings) -> None:
        n_threads = settings.n_jobs if settings.n_jobs and settings.n_jobs > 0 else worker.state.nthreads
        budget = Budget.of(settings.memory_limit, worker)
        cache_dir = settings.cache_dir or worker.local_directory
        self.site = Site(settings.plan, budget, n_threads, cache_dir, settings.voter_edges, settings.expected_bytes)
        self.worker, self.name = worker, (worker.id, fit)
        self.courier = Courier(fit, worker.rpc)
        self.closed = threading.Event()
        self.is_claimed, self.last_used = False, time.monotonic()
        self.step_thread = ThreadPoolExecutor(1, "daskboost-step")  # Always the same one, for its warm scratch arrays.
        self.call_threads = ThreadPoolExecutor(8, "daskboost-call")  # Several: two workers may pull from each other.
        self._lock = threading.Lock()
        self._span_locks: dict[Span, threading.Lock] = defaultdict(threading.Lock)
        self._journal: list[Any] = []
        self._serial = -1
        self._owned: list[Span] = []
        self._kept: list[Span] = []
        self._position = 0, 1

    @contextmanager
    def _holding(self, spans: Sequence[Span]) -> Iterator[None]:
        """Keep others off some shards: a step that was given up may still be running."""
        with self._lock:
            locks = [self._span_locks[span] for span in sorted(spans)]
        with ExitStack() as stack:
            for lock in locks:
                stack.enter_context(lock)
            if not all(span in self.site.shards for span in spans):
                raise WorkerLost(f"the worker at {self.worker.address} no longer holds its rows")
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
        return Holdings(list(self.site.shards), self.site.budget, self.site.n_threads)

    def add(self, data_set: int, blocks: list[Block]) -> None:
        for block in blocks:
            self.site.add(block, data_set)

    def block(self, span: Span) -> Block:
        with self._holding([span]):
            return self.site.block(span)

    def cut(self, span: Span, row: int) -> list[Span]:
        """Cut a shard in two, near a row. One that is a single query stays whole."""
        pieces = cut_block(self.block(span), [row])
        spans = [added for piece in pieces for added in self.site.add(piece, span.data_set)]
        if span not in spans:
            self._drop(span)
        return spans

    def pull(self, sources: dict[Span, str]) -> None:
        """Copy shards from other workers, one at a time to bound memory. Their row state is replayed, not copied."""
        for span, address in sources.items():
            call = self.courier.call(address, "block", span)
            arrival = asyncio.run_coroutine_threadsafe(call, self.worker.loop.asyncio_loop)
            while wait([arrival], timeout=0.5).not_done:
                if self.closed.is_set():
                    arrival.cancel()
                    return
            self.site.add(arrival.result(), span.data_set)

    def assign(
        self, serial: int, journal: list[Any], owned: list[Span], kept: list[Span], position: tuple[int, int]
    ) -> None:
        """Take the shards to work on and the place among the participants, and drop what is not to be `kept`."""
        self._catch_up(serial, 0, journal)
        self._owned, self._kept, self._position = owned, kept, position
        for span in set(self.site.shards).difference(kept):
            self._drop(span)

    def _drop(self, span: Span) -> None:
        with self._holding([span]):
            self.site.drop(span)

    def run(self, parcel: Parcel, spans: Sequence[Span] | None = None, n_threads: int | None = None) -> Parcel:
        """The reply to a request, from the given shards or else from all that the step should see here."""
        serial, step, journal_start, entries = parcel.open()
        if spans is None:
            candidates = self._kept if step.scope == "all" else self._owned
            spans = [span for span in candidates if span.data_set == step.data_set]
        with self._holding(spans), self.site.lent_buffers() as buffers:
            journal = self._catch_up(serial, journal_start, entries)
            visit = Visit(self.site, spans, journal, buffers, n_threads or self.site.n_threads, *self._position)
            return Parcel.of(Reply(step.export(step.run(visit))))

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
        self.site.close()
        self.step_thread.shutdown(wait=False)
        self.call_threads.shutdown(wait=False)


def _check_claim(name: tuple[str, str]) -> None:
    if host := _hosts.get(name):
        host.close_if_abandoned()


def _find(worker: Any, fit: str) -> Host:
    host = _hosts.get((worker.id, fit))
    if host is None:
        raise WorkerLost(f"the worker at {worker.address} no longer holds its rows")
    host.last_used = time.monotonic()
    return host


def _find_or_open(worker: Any, fit: str, settings: Parcel) -> Host:
    name = worker.id, fit
    with _hosts_lock:
        if name not in _hosts and name not in _finished:
            _hosts[name] = Host(worker, fit, settings.open())
            worker.handlers.update({CALL: _handler(worker, _call), STEP: _handler(worker, _step)})
            worker.loop.add_callback(_check_claim, name)
    return _find(worker, fit)


# Handlers, on the worker's event loop.


def _handler(worker: Any, answer: Callable[..., Any]) -> Callable[..., Any]:
    async def handle(fit: str, **fields: Any) -> Any:
        try:
            return {"parcel": to_serialize(await answer(_find(worker, fit), **fields))}
        except Exception as error:
            is_gone = (worker.id, fit) not in _hosts  # Closing under a running step causes errors of its own.
            return None if is_gone else {"parcel": to_serialize(failure(error, worker.address))}

    return handle


async def _call(host: Host, parcel: Parcel) -> Parcel:
    def call() -> Parcel:
        method, arguments = parcel.open()
        return Parcel.of(Reply(getattr(host, method)(*arguments)))

    return await asyncio.wrap_future(host.call_threads.submit(call))


async def _step(host: Host, parcel: Parcel, below: Sequence[str]) -> Parcel:
    in_thread = partial(asyncio.get_running_loop().run_in_executor, host.step_thread)
    if not below:
        return await in_thread(host.run, parcel)
    own, others = await asyncio.gather(in_thread(host.run, parcel), host.courier.spread(parcel, below))
    moved = sum(parcel.nbytes + reply.nbytes for reply in others)
    return await in_thread(lambda: Parcel.of(merge_replies(parcel.open().step, [own, *others], moved)))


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


def run_on_shards(fit: str, request: Parcel, spans: Sequence[Span] | None, n_threads: int | None) -> tuple[str, Parcel]:
    """The worker's address and its reply."""
    worker = get_worker()
    return worker.address, _find(worker, fit).run(request, spans, n_threads)


def merge_on_worker(request: Parcel, *replies: tuple[str, Parcel]) -> tuple[str, Parcel]:
    here = get_worker().address
    moved = sum(reply.nbytes for address, reply in replies if address != here)
    return here, Parcel.of(merge_replies(request.open().step, [reply for _, reply in replies], moved))
