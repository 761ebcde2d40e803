"""The shards that one process holds for one fit, and a step's visit to them."""

import bisect
import copy
import itertools
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from daskboost.data.block import Block
from daskboost.memory import Budget, stays_in_file_cache
from daskboost.shards.paging import ScratchFile
from daskboost.shards.plan import Plan
from daskboost.shards.scratch import aligned_bytes
from daskboost.shards.shard import Shard
from daskboost.shards.step import TRAINING_SET
from daskboost.spilling import Page
from daskboost.threads import run_in_threads

Buffers = dict[Any, np.ndarray]


class Span(NamedTuple):
    """The rows of one shard, which are also its name."""

    data_set: int
    start: int
    stop: int

    @property
    def n_rows(self) -> int:
        return self.stop - self.start


def voter_of(span: Span, voter_edges: Sequence[int]) -> int:
    return bisect.bisect_right(voter_edges, span.start)


def cut_block(block: Block, rows: Sequence[int]) -> list[Block]:
    """Cut a block before each of the given global rows, or before the first query that starts at or after it."""
    cuts = [row - block.first_row for row in rows if 0 < row - block.first_row < block.n_rows]
    if not cuts:
        return [block]
    if block.query_starts is not None:
        cuts = block.query_starts[np.searchsorted(block.query_starts, cuts)].tolist()
    ranges = itertools.pairwise(sorted({0, *cuts, block.n_rows}))
    return [copy.deepcopy(block.slice(start, stop)) for start, stop in ranges]  # A view would keep the whole alive.


def span_of(shard: Shard) -> Span:
    return Span(shard.data_set, shard.first_row, shard.first_row + shard.n_rows)


class Site:
    """Shards in RAM while the budget lasts, and in a scratch file after that.

    `add` and `drop` may be called from any thread. Visits that overlap in time must not share shards or buffers.
    """

    def __init__(
        self,
        plan: Plan,
        budget: Budget,
        n_threads: int,
        cache_dir: str | os.PathLike | None,
        voter_edges: Sequence[int],
        expected_bytes: int,
    ) -> None:
        self.plan, self.budget, self.n_threads, self.voter_edges = plan, budget, n_threads, voter_edges
        self.shards: dict[Span, Shard] = {}
        self.pages: dict[Span, Page] = {}
        self._cache_dir = cache_dir
        # A second copy of the codes saves up to a third of the time, unless it pushes rows out of RAM or onto the disk.
        is_paged_anyway = expected_bytes > 2 * budget.row_bytes
        self._is_tight = (
            not stays_in_file_cache(expected_bytes) if is_paged_anyway else expected_bytes > budget.row_bytes
        )
        self._held: dict[Span, int] = {}
        self._held_bytes = 0
        self._lock = threading.Lock()
        self._scratch: ScratchFile | None = None
        self._idle_buffers: list[Buffers] = []
        self.caches: dict[int | None, Any] = {}  # By voter; see `Visit.cached`.
        self._is_closed = False

    def add(self, block: Block, data_set: int) -> list[Span]:
        """Keep a block, as one shard for each voter that it reaches into."""
        pieces = cut_block(block, self.voter_edges if data_set == TRAINING_SET else ())
        return [self._add_shard(piece, data_set) for piece in pieces if piece.n_rows]

    def _add_shard(self, block: Block, data_set: int) -> Span:
        span = Span(data_set, block.first_row, block.first_row + block.n_rows)
        size = Shard.size(block, data_set, self.plan, self._is_tight)
        with self._lock:
            if span in self._held or self._is_closed:
                return span
            fits = self._held_bytes + size <= self.budget.row_bytes and self.budget.process_has_room(size)
            if not fits and self._scratch is None:
                self._scratch = ScratchFile(self._cache_dir)
            self._held[span] = size if fits else 0
            self._held_bytes += self._held[span]
        try:
            shard = Shard(block, data_set, self.plan, self._is_tight)
            if not fits:
                self.pages[span] = self.scratch.write(shard.arrays)
                shard.arrays = {}
        except BaseException:
            self.drop(span)
            raise
        self.shards[span] = shard
        return span

    @property
    def scratch(self) -> ScratchFile:
        assert self._scratch is not None
        return self._scratch

    def drop(self, span: Span) -> None:
        with self._lock:
            self.shards.pop(span, None)
            self.caches.clear()
            self._held_bytes -= self._held.pop(span, 0)
            if span in self.pages:
                self.scratch.release(self.pages.pop(span))

    def block(self, span: Span) -> Block:
        """A shard's rows without their state."""
        with self.paged_in(self.shards[span]) as shard:
            return copy.deepcopy(shard.block()) if span in self.pages else shard.block()  # Pages are reused.

    @contextmanager
    def paged_in(self, shard: Shard) -> Iterator[Shard]:
        page = self.pages.get(span_of(shard))
        if page is None:
            yield shard
            return
        shard.arrays = self.scratch.map(page)
        try:
            yield shard
        finally:
            shard.arrays = {}

    @contextmanager
    def lent_buffers(self) -> Iterator[Buffers]:
        """Buffers that no other visit is using. After an error they are not lent again."""
        with self._lock:
            buffers = self._idle_buffers.pop() if self._idle_buffers else {}
        yield buffers
        self._idle_buffers.append(buffers)

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            self.shards, self.pages, self._idle_buffers, self.caches = {}, {}, [], {}
            if self._scratch is not None:
                self._scratch.close()


class Visit:
    """What a step sees: some shards of one data set, in row order, with threads and buffers to work on them."""

    def __init__(
        self,
        site: Site,
        spans: Sequence[Span],
        journal: list[Any],
        buffers: Buffers,
        n_threads: int,
        participant: int = 0,
        n_participants: int = 1,
        voter: int | None = None,
    ) -> None:
        self.plan, self.journal, self.n_threads = site.plan, journal, n_threads
        self.participant, self.n_participants = participant, n_participants
        self.n_rows, self.n_shards = sum(span.n_rows for span in spans), len(spans)
        self._site, self._spans, self._buffers, self._voter = site, spans, buffers, voter
        self._shards = [site.shards[span] for span in spans]
        self.resident = None if site.pages and any(span in site.pages for span in spans) else self._shards

    def map(self, function: Callable[[Shard, int], Any], shards: Sequence[Shard] | None = None) -> list[Any]:
        """``function(shard, thread)`` for each shard, paged in for the call. No two calls share a `thread` at once."""
        shards = self._shards if shards is None else shards
        n_threads = min(self.n_threads, len(shards))
        if n_threads <= 1 and self.resident is not None:
            return [function(shard, 0) for shard in shards]
        idle = list(reversed(range(n_threads)))

        def call(position: int) -> Any:
            thread = idle.pop()
            try:
                if self.resident is not None:
                    return function(shards[position], thread)
                self._read_ahead(shards[(position + n_threads) % len(shards)])
                with self._site.paged_in(shards[position]) as shard:
                    return function(shard, thread)
            finally:
                idle.append(thread)

        return run_in_threads(call, range(len(shards)), n_threads)

    def _read_ahead(self, shard: Shard) -> None:
        if page := self._site.pages.get(span_of(shard)):
            self._site.scratch.read_ahead(page)

    def voters(self) -> dict[int, "Visit"]:
        """One visit for each voter that has rows here, with buffers of its own."""
        shared = self.journal, self._buffers, self.n_threads, self.participant, self.n_participants
        return {
            voter: Visit(self._site, list(spans), *shared, voter)
            for voter, spans in itertools.groupby(self._spans, lambda span: voter_of(span, self._site.voter_edges))
        }

    @contextmanager
    def cached(self, make: Callable[[int], Any]) -> Iterator[Any]:
        """What earlier steps kept for this voter, or this process, or else ``make(the bytes that it may hold)``.

        It is private while in use, and is forgotten after an error or when a shard leaves.
        """
        site = self._site
        cache = site.caches.pop(self._voter, None)
        if cache is None:
            voters = {voter_of(span, site.voter_edges) for span in list(site.shards) if span.data_set == TRAINING_SET}
            cache = make(site.budget.pool_bytes // len(voters))
        yield cache
        site.caches[self._voter] = cache

    def buffer(self, name: Any, n_bytes: int) -> np.ndarray:
        """Scratch bytes aligned to a cache line: zero when first made or grown, else as the last step left them."""
        kept = self._buffers.get((self._voter, name))
        if kept is None or len(kept) < n_bytes:
            kept = self._buffers[self._voter, name] = aligned_bytes(n_bytes)
        return kept[:n_bytes]
