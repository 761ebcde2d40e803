"""The step that builds the histograms of sparse rows, at a cost that follows their stored entries."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from daskboost.data.block import BinLayout
from daskboost.histograms.fixed_point import FixedPointScale
from daskboost.histograms.sparse import SPARE_CELLS, SparseHistograms, add_lists, build_lists, count_entries
from daskboost.jit import as_writable_contiguous
from daskboost.shards.journal import RoundStart
from daskboost.shards.partition import Splits
from daskboost.shards.shard import Shard
from daskboost.shards.step import Step
from daskboost.shards.store import StepContext
from daskboost.threads import run_in_threads

_LEAST_SHARED_ENTRIES = 300_000  # Less work than this is done before another thread has woken.


def bins_spanned(layout: BinLayout, columns: np.ndarray) -> tuple[int, int]:
    """The bins from the first of these columns to the last."""
    return int(layout.offsets[columns[0]]), int(layout.offsets[columns[-1] + 1])


@dataclass
class BuildCellLists(Step):
    """Apply the splits that shards have not seen, and list the cells of `nodes`.

    The result is a few `SparseHistograms` that add up to the histograms. `as_pair` reads it.
    """

    start: RoundStart
    splits: Splits
    nodes: np.ndarray  # int32
    span: tuple[int, int]  # Bins outside it are left out.
    scale: FixedPointScale

    def run(self, context: StepContext) -> list[SparseHistograms]:
        stacks: list[list[SparseHistograms]] = [[] for _ in range(context.n_threads)]
        n_added = [0] * context.n_threads

        def add(shard: Shard, thread: int) -> None:
            # A thread sums its shards as a binary counter carries, so that each cell is copied only a few times.
            stack, count = stacks[thread], n_added[thread]
            while count and count % 2 == 0:
                stack.append(add_lists(stack.pop(), stack.pop(), self.scale))
                count //= 2
            stack.append(self._of_shard(context, shard, thread, n_added[thread] % 2))
            n_added[thread] += 1

        if context.resident is not None and self._is_small(context.resident):
            for shard in context.resident:
                add(shard, 0)
        else:
            context.map(add)
        return self._reduce([lists for stack in stacks for lists in stack], 2, context.n_threads)

    @staticmethod
    def _is_small(shards: list[Shard]) -> bool:
        return sum(len(shard.arrays["codes"]) * shard.config.n_outputs for shard in shards) < _LEAST_SHARED_ENTRIES

    def _of_shard(self, context: StepContext, shard: Shard, thread: int, turn: int) -> SparseHistograms:
        """The lists lie in the thread's buffer for this turn."""
        ranges, arrays = shard.grow(context.journal, self.start, self.splits, self.scale).ranges, shard.arrays
        lanes, n_nodes, n_bins = len(self.scale.lanes), len(self.nodes), int(context.config.layout.offsets[-1])
        n_entries = np.empty(n_nodes, np.int64)
        room = 1 + count_entries(arrays["row_starts"], arrays["order"], ranges, self.nodes, n_bins, n_entries)
        lists = SparseHistograms(
            np.empty(n_nodes + 1, np.int64),
            context.buffer(("bins", thread, turn), 4 << room.bit_length()).view(np.uint32),
            context.buffer(("cells", thread, turn), 8 * lanes << room.bit_length()).view(np.int64),
            np.empty((n_nodes, lanes), np.int64),
        )
        dense = context.buffer(("dense", thread), 8 * lanes * (n_bins + SPARE_CELLS)).view(np.int64)
        marks = context.buffer(("marks", thread), 8 * (n_bins // 64 + 1)).view(np.uint64)
        rows = arrays["row_starts"], arrays["codes"], shard.pairs, shard.weights, arrays["order"], ranges
        build_lists(*rows, self.nodes, n_entries, *self.span, self.scale, dense, marks, lists)
        return lists

    def _reduce(self, parts: list[SparseHistograms], n_parts: int, n_threads: int = 1) -> list[SparseHistograms]:
        while (n_sums := min(len(parts) // 2, len(parts) - n_parts)) > 0:
            pairs = list(zip(parts[:n_sums], parts[n_sums:], strict=False))
            parts = parts[2 * n_sums :] + run_in_threads(
                lambda pair: add_lists(pair[0], pair[1], self.scale), pairs, n_threads
            )
        return parts

    def export(self, result: list[SparseHistograms]) -> list[SparseHistograms]:
        starts, bins, cells, totals = self._reduce(result, 1)[0]
        bins, cells = bins[: starts[-1]], cells[: starts[-1] * len(self.scale.lanes)]
        return [
            SparseHistograms(starts, bins.copy(), cells.copy(), totals)
            if len(result) == 1
            else SparseHistograms(starts, bins, cells, totals)
        ]

    def merge(self, results: list[Any]) -> list[SparseHistograms]:
        return self.export([_usable(lists) for result in results for lists in result])

    def as_pair(self, result: list[SparseHistograms]) -> tuple[SparseHistograms, SparseHistograms]:
        """Two parts that add up to the histograms."""
        if len(result) == 2:
            return result[0], result[1]
        only = _usable(result[0])
        return only, SparseHistograms(np.zeros(len(only.starts), np.int64), only.bins, only.cells, 0 * only.totals)


def _usable(lists: SparseHistograms) -> SparseHistograms:
    return SparseHistograms(*map(as_writable_contiguous, lists))
