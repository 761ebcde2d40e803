"""The step that builds the histograms of sparse rows, at a cost that follows their stored entries."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from daskboost.data.block import BinLayout
from daskboost.jit import usable
from daskboost.shards.cell_lists import SPARE_CELLS, CellLists, add_lists, build_lists, count_entries
from daskboost.shards.cells import Scale
from daskboost.shards.journal import RoundStart
from daskboost.shards.partition import Splits
from daskboost.shards.shard import Shard
from daskboost.shards.site import Visit
from daskboost.shards.step import Step
from daskboost.threads import run_in_threads

_LEAST_SHARED_ENTRIES = 300_000  # Less work than this is done before another thread has woken.


def bins_spanned(layout: BinLayout, columns: np.ndarray) -> tuple[int, int]:
    """The bins from the first of these columns to the last."""
    return int(layout.offsets[columns[0]]), int(layout.offsets[columns[-1] + 1])


@dataclass
class BuildCellLists(Step):
    """Apply the splits that shards have not seen, and list the cells of `nodes`.

    The result is a few `CellLists` that add up to the histograms. `as_pair` reads it.
    """

    start: RoundStart
    splits: Splits
    nodes: np.ndarray  # int32
    span: tuple[int, int]  # Bins outside it are left out.
    scale: Scale

    def run(self, visit: Visit) -> list[CellLists]:
        stacks: list[list[CellLists]] = [[] for _ in range(visit.n_threads)]
        n_added = [0] * visit.n_threads

        def add(shard: Shard, thread: int) -> None:
            # A thread sums its shards as a binary counter carries, so that each cell is copied only a few times.
            stack, count = stacks[thread], n_added[thread]
            while count and count % 2 == 0:
                stack.append(add_lists(stack.pop(), stack.pop(), self.scale))
                count //= 2
            stack.append(self._of_shard(visit, shard, thread, n_added[thread] % 2))
            n_added[thread] += 1

        if visit.resident is not None and self._is_small(visit.resident):
            for shard in visit.resident:
                add(shard, 0)
        else:
            visit.map(add)
        return self._reduce([lists for stack in stacks for lists in stack], 2, visit.n_threads)

    @staticmethod
    def _is_small(shards: list[Shard]) -> bool:
        return sum(len(shard.arrays["codes"]) * shard.plan.n_outputs for shard in shards) < _LEAST_SHARED_ENTRIES

    def _of_shard(self, visit: Visit, shard: Shard, thread: int, turn: int) -> CellLists:
        """The lists lie in the thread's buffer for this turn."""
        ranges, arrays = shard.grow(visit.journal, self.start, self.splits, self.scale).ranges, shard.arrays
        lanes, n_nodes, n_bins = len(self.scale.lanes), len(self.nodes), int(visit.plan.layout.offsets[-1])
        n_entries = np.empty(n_nodes, np.int64)
        room = 1 + count_entries(arrays["row_starts"], arrays["order"], ranges, self.nodes, n_bins, n_entries)
        lists = CellLists(
            np.empty(n_nodes + 1, np.int64),
            visit.buffer(("bins", thread, turn), 4 << room.bit_length()).view(np.uint32),
            visit.buffer(("cells", thread, turn), 8 * lanes << room.bit_length()).view(np.int64),
            np.empty((n_nodes, lanes), np.int64),
        )
        dense = visit.buffer(("dense", thread), 8 * lanes * (n_bins + SPARE_CELLS)).view(np.int64)
        marks = visit.buffer(("marks", thread), 8 * (n_bins // 64 + 1)).view(np.uint64)
        rows = arrays["row_starts"], arrays["codes"], shard.pairs, shard.weights, arrays["order"], ranges
        build_lists(*rows, self.nodes, n_entries, *self.span, self.scale, dense, marks, lists)
        return lists

    def _reduce(self, parts: list[CellLists], n_parts: int, n_threads: int = 1) -> list[CellLists]:
        while (n_sums := min(len(parts) // 2, len(parts) - n_parts)) > 0:
            pairs = list(zip(parts[:n_sums], parts[n_sums:], strict=False))
            parts = parts[2 * n_sums :] + run_in_threads(
                lambda pair: add_lists(pair[0], pair[1], self.scale), pairs, n_threads
            )
        return parts

    def export(self, result: list[CellLists]) -> list[CellLists]:
        starts, bins, cells, totals = self._reduce(result, 1)[0]
        bins, cells = bins[: starts[-1]], cells[: starts[-1] * len(self.scale.lanes)]
        return [
            CellLists(starts, bins.copy(), cells.copy(), totals)
            if len(result) == 1
            else CellLists(starts, bins, cells, totals)
        ]

    def merge(self, results: list[Any]) -> list[CellLists]:
        return self.export([_usable(lists) for result in results for lists in result])

    def as_pair(self, result: list[CellLists]) -> tuple[CellLists, CellLists]:
        """Two parts that add up to the histograms."""
        if len(result) == 2:
            return result[0], result[1]
        only = _usable(result[0])
        return only, CellLists(np.zeros(len(only.starts), np.int64), only.bins, only.cells, 0 * only.totals)


def _usable(lists: CellLists) -> CellLists:
    return CellLists(*map(usable, lists))
