"""A worker's side of one fit: its shards, and the calls and steps that reach them."""

import os
import threading
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from typing import Any, NamedTuple

from daskboost.data.block import Block
from daskboost.runners.cluster.reduce_tree import ChildConnections, FramedSocket, serve
from daskboost.runners.cluster.transport import (
    Payload,
    Reply,
    WorkerRPC,
    error_reply,
    merge_replies,
)
from daskboost.runtime.dask_internals import is_closing, worker_threads
from daskboost.runtime.errors import WorkerLost
from daskboost.runtime.memory import Budget
from daskboost.runtime.monitor import wait_for
from daskboost.runtime.spilling import default_folder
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
    expected_bytes: int


class Inventory(NamedTuple):
    """The shards that a worker holds, and the memory and threads that it has for them."""

    row_ranges: list[RowRange]
    budget: Budget
    n_threads: int


class WorkerSession:
    """One fit on one worker. Its methods run off the event loop, in threads that take no task slots."""

    def __init__(self, worker: Any, fit_id: str, settings: SessionSettings) -> None:
        n_threads = settings.n_jobs if settings.n_jobs and settings.n_jobs > 0 else worker_threads(worker)
        budget = Budget.of(settings.memory_limit, worker)
        cache_dir = settings.cache_dir or default_folder(worker.local_directory)
        self.store = ShardStore(
            settings.config, budget, n_threads, cache_dir, settings.voter_edges, settings.expected_bytes
        )
        self.worker = worker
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
                self._journal = self._journal + new  # A new list, as older steps keep theirs.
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
            arrival = self.rpc.start(self.rpc.call(address, WorkerSession.block, row_range))
            self.store.add(wait_for(arrival, self.check_open), row_range.data_set)

    def assign(self, serial: int, journal: list[Any], owned: list[RowRange], kept: list[RowRange], rank: Rank) -> None:
        """Take the shards to work on and the place among the workers, and drop what is not to be `kept`."""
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
        """Return the reply to a request, from the given shards or else from all that the step should see here."""
        serial, step, journal_start, entries = payload.open()
        if row_ranges is None:
            candidates = self._kept if step.scope == "all" else self._owned
            row_ranges = [row_range for row_range in candidates if row_range.data_set == step.data_set]
        with self._locked(row_ranges), self.store.lent_buffers() as buffers:
            journal = self._catch_up(serial, journal_start, entries)
            context = StepContext(
                self.store, row_ranges, journal, buffers, n_threads or self.store.n_threads, self._rank
            )
            reply = Payload.of(Reply(step.export(step.run(context))), step.carries_functions)
            return Payload(list(map(bytearray, reply.frames))) if outlives_step else reply  # It may lie in the buffers.

    def answer(self, request: Payload, descendants: Sequence[str], children: ChildConnections | None = None) -> Payload:
        """Return the merged reply of this worker and its descendants in the tree."""
        self.last_used = time.monotonic()
        try:
            if not descendants:
                return self.run(request)
            children = children or ChildConnections(self.rpc, WorkerSession.answer, keeps_sockets=False)
            replies = children.exchange(request, descendants, self.check_open, partial(self.run, request))
            moved = sum(request.nbytes + reply.nbytes for reply in replies[1:])
            return Payload.of(merge_replies(request.open().step, replies, moved))
        except Exception as error:
            return self.error_reply(error)

    def serve(self, socket: FramedSocket) -> None:
        with closing(ChildConnections(self.rpc, WorkerSession.answer)) as children:
            serve(socket, partial(self.answer, children=children), self.check_open)

    def error_reply(self, error: Exception) -> Payload:
        # Closing under a running step causes errors of its own.
        return error_reply(
            WorkerLost.emptied(self.worker.address) if self.closed.is_set() else error, self.worker.address
        )

    def check_open(self) -> None:
        if self.closed.is_set() or is_closing(self.worker):
            raise WorkerLost.emptied(self.worker.address)

    def close(self) -> None:
        self.closed.set()
        self.store.close()
        self.threads.shutdown(wait=False)
