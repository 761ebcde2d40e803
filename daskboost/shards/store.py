"""The shards that one process holds for one fit."""

import bisect
import copy
import itertools
import os
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from daskboost.data.block import Block
from daskboost.model.report import WorkerReport
from daskboost.runtime.memory import Budget, stays_in_file_cache
from daskboost.runtime.spilling import Page
from daskboost.shards.paging import ScratchFile
from daskboost.shards.row_state import TRAINING_SET, ShardArrays
from daskboost.shards.shard import FitConfig, Shard

Buffers = dict[Any, Any]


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

    `add` and `drop` may be called from any thread. Steps that overlap in time must not share shards or buffers.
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
        size = self.config.shard_layout.shard_bytes(block, data_set, self._is_tight)
        with self._lock:
            if row_range in self._held or self._is_closed:
                return row_range
            fits = self._has_room(size)
            if not fits and self._scratch is None:
                self._scratch = ScratchFile(self._cache_dir)
            self._held[row_range] = size if fits else 0
            self._held_bytes += self._held[row_range]
        try:
            shard = Shard(block, data_set, self.config, self._is_tight)
            if not fits:
                self.pages[row_range] = self.scratch.write(shard.detach().present())
        except BaseException:
            self.drop(row_range)
            raise
        self.shards[row_range] = shard
        self.caches.clear()  # Another voter's arrival changes each one's share of the budget.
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
        """Return a shard's rows without their state."""
        with self.paged_in(self.shards[row_range]) as shard:
            return copy.deepcopy(shard.block()) if row_range in self.pages else shard.block()  # Pages are reused.

    @contextmanager
    def paged_in(self, shard: Shard) -> Iterator[Shard]:
        """Give a shard its arrays for a while. If it replaces some, they must be no larger than the old ones."""
        row_range = row_range_of(shard)
        if page := self.pages.get(row_range):
            shard.attach(ShardArrays(**self.scratch.map(page)))
        before = shard.arrays
        try:
            yield shard
        finally:
            if shard.arrays is not before:
                self._shrink(shard, before)
            if row_range in self.pages:
                shard.detach()

    def _shrink(self, shard: Shard, before: ShardArrays) -> None:
        """Take note that a shard has bundled its columns, which may leave room for it in RAM."""
        row_range, arrays = row_range_of(shard), shard.arrays.present()
        size, page = shard.n_bytes, self.pages.get(row_range)
        with self._lock:
            self._held_bytes -= self._held[row_range]
            fits = page is None or self._has_room(size)
            self._held[row_range] = size if fits else 0
            self._held_bytes += self._held[row_range]
        if page and fits:
            shard.attach(ShardArrays(**{name: array.copy() for name, array in arrays.items()}))
            self.scratch.release(self.pages.pop(row_range))
        elif page:
            for name, old in before.present().items():
                if (new := arrays[name]) is not old:
                    old.reshape(-1)[: new.size] = new.reshape(-1)
                    page.arrays[name] = page.arrays[name][0], new.shape, new.dtype

    def report(self) -> WorkerReport:
        n_rows = sum(row_range.n_rows for row_range in list(self.shards) if row_range.data_set == TRAINING_SET)
        paged = sum(shard.n_bytes for row_range, shard in list(self.shards.items()) if row_range in self.pages)
        return WorkerReport(n_rows, self.n_threads, self.budget.total, paged)

    def _has_room(self, size: int) -> bool:
        return self._held_bytes + size <= self.budget.row_bytes and self.budget.process_has_room(size)

    @contextmanager
    def lent_buffers(self) -> Iterator[Buffers]:
        """Lend buffers that no other step is using. After an error they are not lent again."""
        with self._lock:
            buffers = self._idle_buffers.pop() if self._idle_buffers else {}
        yield buffers
        self._idle_buffers.append(buffers)

    def drop_buffers(self) -> None:
        self._idle_buffers = []

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            self.shards, self.pages, self._idle_buffers, self.caches = {}, {}, [], {}
            if self._scratch is not None:
                self._scratch.close()
