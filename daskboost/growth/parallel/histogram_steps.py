"""The steps in which a process builds a batch's histograms for another to search, and how those are reduced."""

import copy
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from daskboost.growth.batch import BUILD, DONE, EXPORT, Batch, RowShare
from daskboost.growth.dense import DenseFormat
from daskboost.growth.engine import threads_for
from daskboost.growth.sparse import SparseFormat
from daskboost.growth.stages import run_stages
from daskboost.histograms.dense import ColumnSelection
from daskboost.histograms.fixed_point import FixedPoint
from daskboost.histograms.sparse import ListedBins, Run, SparseHistograms, add_sparse
from daskboost.runtime.jit import as_writable_contiguous
from daskboost.runtime.threads import run_in_threads
from daskboost.shards.journal import RoundStart, bundling_in
from daskboost.shards.partition import Splits
from daskboost.shards.shard import Shard, init_all_roots
from daskboost.shards.step import Step, StepContext


class HistogramRequest(NamedTuple):
    """The nodes to build, and all that it takes to bring a shard's rows into them."""

    start: RoundStart
    splits: Splits
    scale: FixedPoint
    tasks: np.ndarray  # TASK. Only the built nodes and their numbers of rows are read.
    total_rows: int

    def batch(self, stage: int, stop: int, most_items: int, n_threads: int) -> Batch:
        batch = Batch.of(self.tasks.copy(), most_items, n_threads)
        progress = batch.progress[0]
        progress["stage"], progress["stop"] = stage, stop
        progress["n_tasks"], progress["n_splits"] = len(self.tasks), len(self.splits.table)
        return batch


class _Nonzero(NamedTuple):
    """Dense histograms without their empty bins, for the wire."""

    shape: tuple[int, ...]
    is_present: np.ndarray  # Bits, one for each bin.
    bins: np.ndarray  # int64 (n_present, lanes)


class DenseHistogramStep(Step):
    """A step whose result is dense histograms: int64 (1, n_nodes, n_bins * lanes), once `read` has unpacked it."""

    carries_functions = False
    n_lanes: int

    def export(self, result: np.ndarray) -> Any:
        bins = result.reshape(-1, self.n_lanes)
        counts = bins[:, self.n_lanes // 2]  # The lane that holds the count.
        sample = counts[::61]
        if 2 * np.count_nonzero(sample) > len(sample):
            return result
        is_present = counts != 0
        return _Nonzero(result.shape, np.packbits(is_present), bins.compress(is_present, axis=0))

    def merge(self, results: list[Any]) -> Any:
        total = self.read(results[0])
        for n_added, result in enumerate(results[1:]):  # The first sum makes the array that the others are added to.
            total = np.add(total, self.read(result), out=total if n_added else None)
        return self.export(total) if any(isinstance(result, _Nonzero) for result in results) else total

    def read(self, result: Any) -> np.ndarray:
        if not isinstance(result, _Nonzero):
            return as_writable_contiguous(result)
        histograms = np.zeros(result.shape, np.int64)
        bins = histograms.reshape(-1, self.n_lanes)
        bins[np.unpackbits(result.is_present, count=len(bins)).view(bool).nonzero()[0]] = result.bins
        return histograms


@dataclass
class BuildDense(DenseHistogramStep):
    request: HistogramRequest
    columns: np.ndarray | None  # None stands for all.

    def __post_init__(self) -> None:
        self.n_lanes = len(self.request.scale.lanes)

    def run(self, context: StepContext) -> np.ndarray:
        request, layout, scale = self.request, context.config.layout, self.request.scale
        n_threads = threads_for(context.n_rows * len(layout.absent_codes), context.n_threads)
        share = RowShare(len(context.shards), context.n_rows, request.total_rows)
        if not context.in_memory:
            n_threads = min(context.n_threads, share.n_shards)
        bundling = bundling_in(context.journal)
        dense = context.buffer(("dense", n_threads), lambda: DenseFormat(layout, bundling, n_threads, share))
        dense.share = share
        histograms = dense.reserve_export(ColumnSelection.of(layout.offsets, self.columns), len(request.tasks), scale)
        dense.reserve_parts(len(request.tasks), scale, all_are_large=not context.in_memory)
        buffers, most_items = dense.buffers, max(share.n_shards, len(request.tasks) * dense.items_per_task())
        if context.in_memory:
            init_all_roots(context.shards, context.journal, request.start, n_threads)
            run_stages(
                request.batch(BUILD, DONE, most_items, n_threads), scale, buffers, context.shards, request.splits
            )
            return histograms[None]

        def add_to_own_part(group: list[Shard], thread: int) -> None:
            init_all_roots(group, context.journal, request.start, 1)
            own = buffers._replace(parts=buffers.parts[thread:][:1], has_part=buffers.has_part[thread:][:1])
            batch = request.batch(BUILD, EXPORT, 1, 1)
            batch.progress["n_groups"] = 1
            run_stages(batch, scale, own, group, request.splits)

        # Each thread pages in a few shards at a time. No node is small, so exporting reads no rows.
        context.map_groups(add_to_own_part)
        batch = request.batch(EXPORT, DONE, most_items, n_threads)
        batch.tasks["part_index"] = np.arange(len(batch.tasks))
        run_stages(batch, scale, buffers, context.shards[:1], request.splits)
        return histograms[None]


@dataclass
class BuildSparse(Step):
    """Its result is `SparseHistograms` of one part."""

    carries_functions = False
    request: HistogramRequest
    bin_range: Run

    def run(self, context: StepContext) -> SparseHistograms:
        if context.in_memory:
            init_all_roots(context.shards, context.journal, self.request.start, context.n_threads)
            n_threads = threads_for(sum(shard.arrays.codes.size for shard in context.shards), context.n_threads)
            return self._add(self._build(context, context.shards, n_threads, "all"), n_threads)

        # Each thread pages in one shard at a time, and adds up its own as a binary counter carries, so that each bin is
        # copied only a few times. A sum lies in new arrays, so only a lone part has to leave the thread's buffer.
        stacks: list[list[SparseHistograms]] = [[] for _ in range(context.n_threads)]
        n_added = [0] * context.n_threads

        def add(shard: Shard, thread: int) -> None:
            stack, count = stacks[thread], n_added[thread]
            while count and count % 2 == 0:
                stack.append(add_sparse(stack.pop(), stack.pop(), self.request.scale))
                count //= 2
            shard.init_roots(context.journal, self.request.start)
            [part] = self._build(context, [shard], 1, thread)
            stack.append(part if n_added[thread] % 2 else copy.deepcopy(self.export(part)))
            n_added[thread] += 1

        context.map(add)
        return self._add([part for stack in stacks for part in stack], context.n_threads)

    def _build(self, context: StepContext, shards: list[Shard], n_threads: int, name: Any) -> list[SparseHistograms]:
        """Return the parts one by one. They lie in the buffer of this name."""
        request, layout = self.request, context.config.shard_layout
        share = RowShare(len(shards), context.n_rows, request.total_rows)
        sparse = context.buffer(("sparse", n_threads, name), lambda: SparseFormat(layout, 0.0, n_threads, share))
        sparse.share = share
        sparse.reserve(self.bin_range, len(request.tasks), request.scale)
        batch = request.batch(BUILD, EXPORT, n_threads, n_threads)
        while run_stages(batch, request.scale, sparse.buffers, shards, request.splits) == BUILD:
            sparse.make_room(batch, request.scale)
        starts, listed, totals = sparse.buffers.parts
        return [SparseHistograms(starts[[part]], listed, totals[[part]]) for part in range(len(starts))]

    def _add(self, parts: list[SparseHistograms], n_threads: int = 1) -> SparseHistograms:
        while n_sums := len(parts) // 2:
            pairs = list(zip(parts[:n_sums], parts[n_sums:], strict=False))
            sums = run_in_threads(lambda pair: add_sparse(pair[0], pair[1], self.request.scale), pairs, n_threads)
            parts = parts[2 * n_sums :] + sums
        return parts[0]

    def export(self, result: SparseHistograms) -> SparseHistograms:
        n_bins = result.starts[0, -1]
        return result._replace(
            listed=ListedBins(result.listed.bins[:n_bins], result.listed.sums[: n_bins * result.totals.shape[2]])
        )

    def merge(self, results: list[SparseHistograms]) -> SparseHistograms:
        return self.export(self._add([self.read(result) for result in results]))

    def read(self, result: SparseHistograms) -> SparseHistograms:
        starts, bins, sums, totals = map(as_writable_contiguous, (result.starts, *result.listed, result.totals))
        return SparseHistograms(starts, ListedBins(bins, sums), totals)
