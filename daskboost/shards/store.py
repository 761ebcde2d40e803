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
from daskboost.shards.plan import FitConfig
from daskboost.shards.scratch import aligned_bytes
from daskboost.shards.shard import Shard
from daskboost.shards.step import TRAINING_SET
from daskboost.spilling import Page
from daskboost.threads import run_in_threads

Buffers = dict[Any, np.ndarray]


class RowRange(NamedTuple):
    """The rows of one shard, which are also its name."""

    data_set: int
    start: int
    stop: int

    @property
    def n_rows(self) -> int:
        return self.stop - self.start


def voter_of(row_range: RowRange, voter_edges: Sequence[int]) -> int:
    return bisect.bisect_right(voter_edges, row_range.start)


def cut_block(block: Block, rows: Sequence[int]) -> list[Block]:
    """Cut a block before each of the given global rows, or before the first query that starts at or after it."""
    cuts = [row - block.first_row for row in rows if 0 < row - block.first_row < block.n_rows]
    if not cuts:
        return [block]
    if block.query_starts is not None:
        cuts = block.query_starts[np.searchsorted(block.query_starts, cuts)].tolist()
    ranges = itertools.pairwise(sorted({0, *cuts, block.n_rows}))
    return [copy.deepcopy(block.slice(start, stop)) for start, stop in ranges]  # A view would keep the whole alive.


def row_range_of(shard: Shard) -> RowRange:
    return RowRange(shard.data_set, shard.first_row, shard.first_row + shard.n_rows)


class ShardStore:
    """Shards in RAM while the budget lasts, and in a scratch file after that.

    `add` and `drop` may be called from any thread. Visits that overlap in time must not share shards or buffers.
    """

    def __init__(
        self,
        config: FitConfig,
        budget: Budget,
        n_threads: int,
        cache_dir: str | os.PathLike | None,
        voter_edges: Sequence[int],
        expected_bytes: int,
    ) -> None:
        self.config, self.budget, self.n_threads, self.voter_edges = config, budget, n_threads, voter_edges
        self.shards: dict[RowRange, Shard] = {}
        self.pages: dict[RowRange, Page] = {}
        self._cache_dir = cache_dir
        # A second copy of the codes saves up to a third of the time, unless it pushes rows out of RAM or onto the disk.
        is_paged_anyway = expected_bytes > 2 * budget.row_bytes
        self._is_tight = (
            not stays_in_file_cache(expected_bytes) if is_paged_anyway else expected_bytes > budget.row_bytes
        )
        self._held: dict[RowRange, int] = {}
        self._held_bytes = 0
        self._lock = threading.Lock()
        self._scratch: ScratchFile | None = None
        self._idle_buffers: list[Buffers] = []
        self.caches: dict[int | None, Any] = {}  # By voter; see `StepContext.cached`.
        self._is_closed = False

    def add(self, block: Block, data_set: int) -> list[RowRange]:
        """Keep a block, as one shard for each voter that it reaches into."""
        pieces = cut_block(block, self.voter_edges if data_set == TRAINING_SET else ())
        return [self._add_shard(piece, data_set) for piece in pieces if piece.n_rows]

    def _add_shard(self, block: Block, data_set: int) -> RowRange:
        row_range = RowRange(data_set, block.first_row, block.first_row + block.n_rows)
        size = Shard.size(block, data_set, self.config, self._is_tight)
        with self._lock:
            if row_range in self._held or self._is_closed:
                return row_range
            fits = self._held_bytes + size <= self.budget.row_bytes and self.budget.process_has_room(size)
            if not fits and self._scratch is None:
                self._scratch = ScratchFile(self._cache_dir)
            self._held[row_range] = size if fits else 0
            self._held_bytes += self._held[row_range]
        try:
            shard = Shard(block, data_set, self.config, self._is_tight)
            if not fits:
                self.pages[row_range] = self.scratch.write(shard.arrays)
                shard.arrays = {}
        except BaseException:
            self.drop(row_range)
            raise
        self.shards[row_range] = shard
        return row_range

    @property
    def scratch(self) -> ScratchFile:
        assert self._scratch is not None
        return self._scratch

    def drop(self, row_range: RowRange) -> None:
        with self._lock:
            self.shards.pop(row_range, None)
            self.caches.clear()
            self._held_bytes -= self._held.pop(row_range, 0)
            if row_range in self.pages:
                self.scratch.release(self.pages.pop(row_range))

    def block(self, row_range: RowRange) -> Block:
        """A shard's rows without their state."""
        with self.paged_in(self.shards[row_range]) as shard:
            return copy.deepcopy(shard.block()) if row_range in self.pages else shard.block()  # Pages are reused.

    @contextmanager
    def paged_in(self, shard: Shard) -> Iterator[Shard]:
        page = self.pages.get(row_range_of(shard))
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


class StepContext:
    """What a step sees: some shards of one data set, in row order, with threads and buffers to work on them."""

    def __init__(
        self,
        store: ShardStore,
        row_ranges: Sequence[RowRange],
        journal: list[Any],
        buffers: Buffers,
        n_threads: int,
        participant: int = 0,
        n_participants: int = 1,
        voter: int | None = None,
    ) -> None:
        self.config, self.journal, self.n_threads = store.config, journal, n_threads
        self.participant, self.n_participants = participant, n_participants
        self.n_rows, self.n_shards = sum(row_range.n_rows for row_range in row_ranges), len(row_ranges)
        self._store, self._row_ranges, self._buffers, self._voter = store, row_ranges, buffers, voter
        self._shards = [store.shards[row_range] for row_range in row_ranges]
        self.resident = (
            None if store.pages and any(row_range in store.pages for row_range in row_ranges) else self._shards
        )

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
                with self._store.paged_in(shards[position]) as shard:
                    return function(shard, thread)
            finally:
                idle.append(thread)

        return run_in_threads(call, range(len(shards)), n_threads)

    def _read_ahead(self, shard: Shard) -> None:
        if page := self._store.pages.get(row_range_of(shard)):
            self._store.scratch.read_ahead(page)

    def voters(self) -> dict[int, "StepContext"]:
        """One visit for each voter that has rows here, with buffers of its own."""
        shared = self.journal, self._buffers, self.n_threads, self.participant, self.n_participants
        return {
            voter: StepContext(self._store, list(row_ranges), *shared, voter)
            for voter, row_ranges in itertools.groupby(
                self._row_ranges, lambda row_range: voter_of(row_range, self._store.voter_edges)
            )
        }

    @contextmanager
    def cached(self, make: Callable[[int], Any]) -> Iterator[Any]:
        """What earlier steps kept for this voter, or this process, or else ``make(the bytes that it may hold)``.

        It is private while in use, and is forgotten after an error or when a shard leaves.
        """
        store = self._store
        cache = store.caches.pop(self._voter, None)
        if cache is None:
            voters = {
                voter_of(row_range, store.voter_edges)
                for row_range in list(store.shards)
                if row_range.data_set == TRAINING_SET
            }
            cache = make(store.budget.pool_bytes // len(voters))
        yield cache
        store.caches[self._voter] = cache

    def buffer(self, name: Any, n_bytes: int) -> np.ndarray:
        """Scratch bytes aligned to a cache line: zero when first made or grown, else as the last step left them."""
        kept = self._buffers.get((self._voter, name))
        if kept is None or len(kept) < n_bytes:
            kept = self._buffers[self._voter, name] = aligned_bytes(n_bytes)
        return kept[:n_bytes]
