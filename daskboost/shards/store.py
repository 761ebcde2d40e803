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
from daskboost.runtime.memory import Budget
from daskboost.shards.block_routing import BlockRoutings
from daskboost.shards.paging import Demand, Pager
from daskboost.shards.row_state import TRAINING_SET
from daskboost.shards.samples import Samples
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
    """Shards and the samples that are drawn from them, in RAM while the budget lasts, and paged after that.

    `add` and `drop` may be called from any thread. Steps that overlap in time must not share shards or buffers.
    """

    def __init__(
        self,
        config: FitConfig,
        budget: Budget,
        n_threads: int,
        cache_dir: str | os.PathLike | None,
        voter_edges: Sequence[int],
        expected_rows: int,
    ) -> None:
        """`expected_rows` is about how many it will hold, an evaluation row counting as the part that it costs."""
        self.config, self.budget, self.n_threads, self.voter_edges = config, budget, n_threads, voter_edges
        self.shards: dict[RowRange, Shard] = {}
        self.pager = Pager(budget, cache_dir)
        self._rows = Demand(expected_rows)
        self.samples = Samples(config, self.pager, expected_rows, budget.shard_bytes(n_threads))
        self._routings = BlockRoutings(config.layout, config.n_outputs) if config.sample_gradients == "own" else None
        self._claimed: set[RowRange] = set()  # Those of `shards`, and those that are being added.
        self._lock = threading.Lock()
        self._idle_buffers: list[Buffers] = []
        self.caches: dict[int | None, Any] = {}  # By voter; see `StepContext.cached`.
        self._is_closed = False

    def add(self, block: Block, data_set: int) -> list[RowRange]:
        """Keep a block, as one shard for each voter that it reaches into."""
        pieces = cut_block(block, self.voter_edges if data_set == TRAINING_SET else ())
        return [self._add_shard(piece, data_set) for piece in pieces if piece.n_rows]

    def _add_shard(self, block: Block, data_set: int) -> RowRange:
        row_range, config = RowRange(data_set, block.first_row, block.first_row + block.n_rows), self.config
        with self._lock:
            if row_range in self._claimed or self._is_closed:
                return row_range
            self._claimed.add(row_range)
        try:
            grows_trees = config.grows_trees_on(data_set)
            keeps_gradients = data_set == TRAINING_SET and config.sample_gradients != "own"
            codes = block.codes if isinstance(block.codes, np.ndarray) else block.codes.bins
            code_bytes, state_bytes = codes.nbytes / block.n_rows, config.shard_layout.state_bytes_per_row(True)
            row_bytes = block.nbytes / block.n_rows + code_bytes + state_bytes
            has_room = self._rows.n_expected * row_bytes <= self.pager.row_bytes
            arrays = config.shard_layout.arrays_of(block, grows_trees, keeps_gradients, has_room)
            if data_set == TRAINING_SET:  # Samples are read far more often, so they have the first claim on RAM.
                self._rows.reserved_bytes = self.samples.expected_bytes((2.5 if config.is_sparse else 2) * code_bytes)
            shard = Shard(arrays, block.first_row, data_set, config, self._routings)
            self.pager.place(shard, self._rows)
        except BaseException:
            self._claimed.discard(row_range)
            raise
        self.shards[row_range] = shard
        self.caches.clear()  # Another voter's arrival changes each one's share of the budget.
        return row_range

    def drop(self, row_range: RowRange) -> None:
        with self._lock:
            self._claimed.discard(row_range)
            shard = self.shards.pop(row_range, None)
            self.caches.clear()
        if shard:
            self.samples.drop([shard])
            self.pager.release(shard)
        if self._routings:
            self._routings.forget()

    def block(self, row_range: RowRange) -> Block:
        """Return a shard's rows without their state."""
        with self.pager.paged_in(shard := self.shards[row_range]):
            return copy.deepcopy(shard.block()) if shard.paged else shard.block()  # Pages are reused.

    @property
    def is_paged(self) -> bool:
        """Whether the rows that trees are grown on are paged, or will be."""
        if self.config.sample_gradients:
            return self._rows.reserved_bytes > 1.5 * self.budget.row_bytes  # That counts their codes twice.
        return any(shard.paged for shard in list(self.shards.values()))

    def report(self) -> WorkerReport:
        n_rows = sum(row_range.n_rows for row_range in list(self.shards) if row_range.data_set == TRAINING_SET)
        return WorkerReport(n_rows, self.n_threads, self.budget.total, self.pager.paged_bytes)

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
            self.shards, self._idle_buffers, self.caches = {}, [], {}
        self.samples.close()
        self.pager.close()
