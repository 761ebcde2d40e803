"""The steps in which a process builds a batch's histograms for another to search, and how those are reduced."""

import copy
from collections.abc import Collection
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
from daskboost.histograms.packing import add_packed, pack_bins, pack_gaps, unpack_gaps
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

    def needs(self, shard: Shard) -> Collection[str] | None:
        return shard.arrays_to_sum(self.start, sums_weights=self.scale.weight_factor > 0)

    def batch(self, stage: int, stop: int, most_items: int, n_threads: int) -> Batch:
        batch = Batch.of(self.tasks.copy(), most_items, n_threads)
        progress = batch.progress[0]
        progress["stage"], progress["stop"] = stage, stop
        progress["n_tasks"], progress["n_splits"] = len(self.tasks), len(self.splits.table)
        return batch


class _PackedDense(NamedTuple):
    """Dense histograms as they travel between processes."""

    shape: tuple[int, ...]
    sums: np.ndarray  # uint8


class _PackedSparse(NamedTuple):
    """`SparseHistograms` of one part as they travel between processes."""

    starts: np.ndarray
    gaps: np.ndarray  # uint8
    sums: np.ndarray  # uint8
    totals: np.ndarray


class DenseHistogramStep(Step):
    """A step whose result is dense histograms: int64 (1, n_nodes, n_bins * lanes), once `read` has unpacked it."""

    carries_functions = False
    request: HistogramRequest

    @property
    def n_lanes(self) -> int:
        return len(self.request.scale.lanes)

    def export(self, result: np.ndarray | _PackedDense) -> _PackedDense:
        if isinstance(result, _PackedDense):
            return result
        return _PackedDense(result.shape, _pack(result, self.request.scale))

    def merge(self, results: list[np.ndarray | _PackedDense]) -> np.ndarray:
        first, *others = sorted(results, key=lambda result: isinstance(result, _PackedDense))
        total = self.read(first) if isinstance(first, _PackedDense) else first.copy()
        for result in others:
            if isinstance(result, _PackedDense):
                _add_to(total, result.sums, self.request.scale)
            else:
                total += result
        return total

    def read(self, result: np.ndarray | _PackedDense) -> np.ndarray:
        if isinstance(result, _PackedDense):
            return _add_to(np.zeros(result.shape, np.int64), result.sums, self.request.scale)
        return as_writable_contiguous(result)


def _pack(sums: np.ndarray, scale: FixedPoint) -> np.ndarray:
    """Pack all the bins of a contiguous array of any shape."""
    return pack_bins(as_writable_contiguous(sums).reshape(1, -1), 0, sums.size // len(scale.lanes), scale)


def _add_to(sums: np.ndarray, packed: np.ndarray, scale: FixedPoint) -> np.ndarray:
    """Add what `_pack` returned to `sums`, and return those."""
    add_packed(as_writable_contiguous(packed), sums.reshape(1, -1), 0, sums.size // len(scale.lanes), scale)
    return sums


@dataclass
class BuildDense(DenseHistogramStep):
    request: HistogramRequest
    columns: np.ndarray | None  # None stands for all.

    def run(self, context: StepContext, out: np.ndarray | None = None) -> np.ndarray:
        """`out`, int64 (n_nodes, n_bins * lanes), takes the place of the context's buffer for the result."""
        request, layout, scale = self.request, context.config.layout, self.request.scale
        context = context.of_round(request.start)
        n_threads = threads_for(context.n_rows * len(layout.absent_codes), context.n_threads)
        share = RowShare(len(context.shards), context.n_rows, request.total_rows)
        if not context.in_memory:
            n_threads = min(context.n_threads, share.n_shards)
        bundling = bundling_in(context.journal)
        dense = context.buffer(("dense", n_threads), lambda: DenseFormat(layout, bundling, n_threads, share))
        dense.share = share
        selection = ColumnSelection.of(layout.offsets, self.columns)
        histograms = dense.reserve_export(selection, len(request.tasks), scale, out)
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
        context.map_groups(add_to_own_part, request.needs)
        batch = request.batch(EXPORT, DONE, most_items, n_threads)
        batch.tasks["part_index"] = np.arange(len(batch.tasks))
        run_stages(batch, scale, buffers, context.shards[:1], request.splits)
        return histograms[None]


@dataclass
class BuildSparse(Step):
    """Its result is `SparseHistograms` of one part, once `read` has unpacked it."""

    carries_functions = False
    request: HistogramRequest
    bin_range: Run

    def run(self, context: StepContext) -> SparseHistograms:
        context = context.of_round(self.request.start)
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
            stack.append(part if n_added[thread] % 2 else copy.deepcopy(_trimmed(part)))
            n_added[thread] += 1

        context.map(add, self.request.needs)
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
        return _trimmed(parts[0])

    def export(self, result: SparseHistograms | _PackedSparse) -> _PackedSparse:
        if isinstance(result, _PackedSparse):
            return result
        starts, (bins, sums), totals = self.read(result)
        return _PackedSparse(starts, pack_gaps(bins), _pack(sums, self.request.scale), totals)

    def merge(self, results: list[SparseHistograms | _PackedSparse]) -> SparseHistograms:
        return self._add([self.read(result) for result in results])

    def read(self, result: SparseHistograms | _PackedSparse) -> SparseHistograms:
        if isinstance(result, _PackedSparse):
            n_bins, scale = result.starts[0, -1], self.request.scale
            bins = np.empty(n_bins, np.uint32)
            unpack_gaps(as_writable_contiguous(result.gaps), bins)
            sums = _add_to(np.zeros(n_bins * len(scale.lanes), np.int64), result.sums, scale)
        else:
            bins, sums = map(as_writable_contiguous, result.listed)
        starts, totals = map(as_writable_contiguous, (result.starts, result.totals))
        return SparseHistograms(starts, ListedBins(bins, sums), totals)


def _trimmed(part: SparseHistograms) -> SparseHistograms:
    """Return views of a part that begins its arrays, without the spare room after it."""
    n_bins, (bins, sums) = part.starts[0, -1], part.listed
    return part._replace(listed=ListedBins(bins[:n_bins], sums[: n_bins * part.totals.shape[2]]))
