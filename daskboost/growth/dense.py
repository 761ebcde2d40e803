"""The engine's work on dense rows.

A large node is summed shard by shard, in the BUILD stage, while the shard's rows are still in the cache from their
partition. Each thread adds to its own part. A small node is summed over all shards in the next stage, a run of columns
at a time, in a buffer that stays in the cache until it has been searched or exported.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from daskboost.data.block import BinLayout
from daskboost.growth.batch import EXPORT, Batch, RowShare, ShardRows
from daskboost.histograms.bundling import MOST_JOINT_CODES, Bundling, unbundle
from daskboost.histograms.dense import TILE_COLUMNS, ColumnSelection, PartialHistogram, add_parts, build_dense
from daskboost.histograms.fixed_point import WIDE, FixedPoint
from daskboost.histograms.pool import BatchLimit, PoolLimits, PoolSlots
from daskboost.runtime.jit import helper
from daskboost.runtime.scratch import aligned_zeros
from daskboost.splitting.dense import CachedHistograms, search_dense
from daskboost.splitting.finder import SplitFinder

WORTH_LISTING = 0.7  # Reading a list of columns costs a third more for each than reading them all.
_RUNS_PER_THREAD = 4

# These are in rows for each bin of an average column.
_LARGE_NODE, _LARGE_IN_SHARD = 12, 4  # A node with this many, in all and in each shard, is summed by shard.
_WORTH_CACHING = 1.5  # A node with fewer is quicker to sum again than to store, fetch and subtract.


class _Selected(NamedTuple):
    """The bundles that are built, and the columns in them that are wanted. An unwanted column is given as -1."""

    bundles: ColumnSelection
    lone_columns: np.ndarray  # int64: for each of `bundles`, its column if it has just one, and else -1.
    member_columns: np.ndarray  # int64: one for each of the bundling's `members`.


class _RunBuffers(NamedTuple):
    """Each array is int64, and has a row for each thread."""

    small_node: np.ndarray  # The histogram of one run of bundles.
    small_starts: np.ndarray
    joint: np.ndarray  # The histogram of one bundle.
    members: np.ndarray  # Those of its members.
    member_starts: np.ndarray


class DenseBuffers(NamedTuple):
    bundling: Bundling
    selected: _Selected
    least_large_rows: int
    parts: np.ndarray  # int64 (n_threads, most large nodes, n_bins * lanes)
    has_part: np.ndarray  # bool (n_threads,): whether the thread has begun its part for this batch.
    runs: _RunBuffers
    cached: Any  # `CachedHistograms`, or None in a process that does not search.
    exported: np.ndarray  # int64 (n_tasks, n_bins * lanes), with no bundles, for a process that does not.
    exported_starts: np.ndarray  # int64 (n_columns,): where each column starts in it.


class DenseFormat:
    """Owns one process's buffers for dense histograms."""

    buffers: DenseBuffers

    def __init__(self, layout: BinLayout, bundling: Bundling | None, n_threads: int, share: RowShare) -> None:
        self._layout, self._n_threads, self.share = layout, n_threads, share
        self._holders_bundling = bundling
        self._bundling = bundling = bundling if bundling and share.n_shards else Bundling.none(layout)
        self._columns = np.empty(0, np.int64)
        self._storage = self._exported = np.empty(0, np.int64)
        sizes = np.diff(bundling.offsets)
        self._bins_per_bundle = float(sizes.mean())
        run_bins = int(np.sort(sizes)[-TILE_COLUMNS:].sum()) + 1
        member_bins = int(np.add.reduceat(np.diff(layout.offsets)[bundling.members], bundling.starts[:-1]).max())
        widths = run_bins * len(WIDE), 2 * TILE_COLUMNS, MOST_JOINT_CODES * len(WIDE), member_bins * len(WIDE), 16
        runs = _RunBuffers._make(aligned_zeros(n_threads, -(-width // 8) * 8) for width in widths)
        nothing = np.empty(0, np.int64)
        self.buffers = DenseBuffers(
            bundling=bundling,
            selected=_Selected(ColumnSelection(nothing, nothing), nothing, nothing),
            least_large_rows=0,
            parts=np.empty((0, 0, 0), np.int64),
            has_part=np.zeros(n_threads, np.bool_),
            runs=runs,
            cached=None,
            exported=np.empty((0, 0), np.int64),
            exported_starts=nothing,
        )

    def items_per_task(self) -> int:
        """Return the most items that a task adds to one stage."""
        return max(-(-self._bundling.n_bundles // TILE_COLUMNS), _RUNS_PER_THREAD * self._n_threads)

    def make_pool(self, limits: PoolLimits, scale: FixedPoint) -> PoolSlots:
        """Allocate the cache of histograms, for bins of this scale's width."""
        n_columns, size = len(self._layout.absent_codes), int(self._layout.offsets[-1]) * len(scale.lanes)
        # Summing a small node again is quick only for a process that has all of its rows.
        has_all_rows = self.share.n_rows > 0.75 * self.share.total_rows
        least_rows = int(_WORTH_CACHING * self._bins_per_bundle) if has_all_rows else 0
        pool = PoolSlots.of(limits, 8 * size + n_columns, n_columns, least_rows)
        cached = CachedHistograms(np.empty((len(pool.owners), size), np.int64), pool.is_splittable)
        self.buffers = self.buffers._replace(cached=cached)
        return pool

    def begin_round(self, columns: np.ndarray, scale: FixedPoint, most_tasks: int, most_bytes: int) -> BatchLimit:
        """Get ready to search these columns, and return the limit that keeps a batch within `most_bytes`."""
        n_bins, most_bins = self.select(columns).n_bins, most_bytes // (8 * len(scale.lanes))
        if self.share.n_shards:  # Nodes for which the parts have no room are summed as small ones.
            self.reserve_parts(min(most_tasks, most_bins // n_bins), scale)
            return BatchLimit(math.inf, 1.0, 1.0, self.share.total_rows)
        bundled_bins = self._holders_bundling.offsets[-1] if self._holders_bundling else 0
        return BatchLimit(float(most_bins), float(max(n_bins, bundled_bins)), math.inf, self.share.total_rows)

    def select(self, columns: np.ndarray, may_widen: bool = True) -> ColumnSelection:
        """Work on these columns from now on, and return the bundles that will be built for them.

        With `may_widen`, that is all bundles if the list would have most of them anyway.
        """
        if columns is not self._columns or not may_widen:
            bundling, firsts = self._bundling, self._bundling.starts[:-1]
            is_wanted = np.zeros(len(bundling.members), np.bool_)
            is_wanted[columns] = True
            members = np.where(is_wanted[bundling.members], bundling.members, -1)
            listed = np.flatnonzero(np.maximum.reduceat(members, firsts) >= 0)
            takes_all = may_widen and len(listed) > WORTH_LISTING * len(firsts)
            bundles = ColumnSelection.of(bundling.offsets, None if takes_all else listed)
            lone = np.where(np.diff(bundling.starts) == 1, members[firsts], -1)[bundles.columns]
            self._columns, self.buffers = columns, self.buffers._replace(selected=_Selected(bundles, lone, members))
        return self.buffers.selected.bundles

    def search_only(self, first: int, stop: int) -> None:
        """Pass over the selected columns outside this range of them. No columns may be bundled."""
        selected = self.buffers.selected
        lone = np.full(len(selected.lone_columns), -1)
        lone[first:stop] = selected.bundles.columns[first:stop]
        self.buffers = self.buffers._replace(selected=selected._replace(lone_columns=lone))

    def reserve_parts(self, most_large: int, scale: FixedPoint, all_are_large: bool = False) -> None:
        """Give each thread a part for up to `most_large` nodes of the selected columns."""
        (n_shards, n_rows, total_rows), n_threads = self.share, self._n_threads
        least_rows = max(_LARGE_NODE, _LARGE_IN_SHARD * n_shards) * self._bins_per_bundle * total_rows / n_rows
        if all_are_large:
            least_rows = 0
        elif 2 * n_shards <= n_threads:  # There are too few shards to occupy the threads.
            most_large = 0
        shape = n_threads, most_large, self.buffers.selected.bundles.n_bins * len(scale.lanes)
        if (shape, math.ceil(least_rows)) != (self.buffers.parts.shape, self.buffers.least_large_rows):
            if len(self._storage) < math.prod(shape):
                self._storage = aligned_zeros(math.prod(shape))
            parts = self._storage[: math.prod(shape)].reshape(shape)
            self.buffers = self.buffers._replace(parts=parts, least_large_rows=math.ceil(least_rows))

    def reserve_export(
        self, selection: ColumnSelection, n_nodes: int, scale: FixedPoint, exported: np.ndarray | None
    ) -> np.ndarray:
        """Select these columns, and return the array to which their histograms will go: `exported`, or a buffer."""
        starts = self.buffers.exported_starts
        if not np.array_equal(selection.columns, self._columns):
            self.select(selection.columns)
            starts = np.zeros(len(self._layout.absent_codes), np.int64)
            starts[selection.columns] = selection.starts[:-1]
        if exported is None:
            size = selection.n_bins * len(scale.lanes)
            if len(self._exported) < n_nodes * size:
                self._exported = aligned_zeros(n_nodes * size)
            exported = self._exported[: n_nodes * size].reshape(n_nodes, size)
        self.buffers = self.buffers._replace(exported=exported, exported_starts=starts)
        return exported


@helper
def open_dense_build(batch: Batch, dense: DenseBuffers) -> None:
    """Decide which nodes are large."""
    n_large = 0
    for task in batch.tasks[: batch.progress[0].n_tasks]:
        is_large = task.n_rows >= dense.least_large_rows and n_large < dense.parts.shape[1]
        task.part_index, n_large = n_large if is_large else -1, n_large + is_large


@helper
def open_dense_runs(batch: Batch, rows: ShardRows | None, dense: DenseBuffers) -> int:
    """Clear the parts that no thread has begun, and cut the columns into runs. Returns the number of items."""
    progress, n_threads, n_bundles = batch.progress[0], batch.n_threads, len(dense.selected.bundles.columns)
    n_large = progress.n_tasks
    if rows is not None:
        for task in batch.tasks[: progress.n_tasks]:
            n_large -= task.part_index < 0
        for thread in range(len(dense.parts)):
            unused = dense.parts[thread, : 0 if dense.has_part[thread] else n_large].reshape(-1)
            for i in range(len(unused)):
                unused[i] = 0
            dense.has_part[thread] = False
    progress.n_runs = (n_bundles + TILE_COLUMNS - 1) // TILE_COLUMNS
    if progress.n_tasks < 4 * n_threads:  # Too few to share evenly. Short runs cost nothing if no node is small.
        n_wanted = n_threads * (_RUNS_PER_THREAD if n_large == progress.n_tasks else 1)
        progress.n_runs = max(progress.n_runs, min(n_wanted, (n_bundles + 3) // 4))
    return progress.n_runs * progress.n_tasks


@helper
def finish_dense_run(
    item: int,
    thread: int,
    batch: Batch,
    scale: FixedPoint,
    rows: ShardRows | None,
    dense: DenseBuffers,
    finder: SplitFinder | None,
) -> None:
    """Complete one run of columns of one task's histogram, and search it, or export it if there is no finder."""
    progress, selected, bundling, buffers, lanes = (
        batch.progress[0],
        dense.selected,
        dense.bundling,
        dense.runs,
        len(scale.lanes),
    )
    t, run, n_bundles = item % progress.n_tasks, item // progress.n_tasks, len(selected.bundles.columns)
    n_fours, task = (n_bundles + 3) // 4, batch.tasks[t]
    first, stop = n_fours * run // progress.n_runs * 4, min(n_fours * (run + 1) // progress.n_runs * 4, n_bundles)
    bundles, starts = selected.bundles.columns[first:stop], selected.bundles.starts[first:]
    parts, position = dense.parts, t
    if rows is not None:
        position = np.int64(task.part_index)
        if position < 0:
            for j in range(len(bundles) + 1):
                buffers.small_starts[thread, j] = starts[j] - starts[0]
            starts, position = buffers.small_starts[thread], np.int64(0)
            parts = buffers.small_node[thread, : (starts[len(bundles)] + 1) * lanes].reshape(1, 1, -1)
            selection, code_type = ColumnSelection(bundles, starts), rows.code_format.code_type
            build_dense(rows.shards, code_type, np.int64(task.built), selection, scale, True, rows.tile, parts[0, 0])
    whole = histogram = PartialHistogram(parts, position, selected.lone_columns[first:stop], starts)
    if progress.stage == EXPORT and run == 0:
        add_parts(whole, parts.shape[2] - lanes, dense.exported[t, -lanes:])

    # First come the run's lone columns, where they lie, and then the members of each bundle in turn.
    for j in range(-1, len(bundles)):
        if j >= 0:
            low, high = bundling.starts[bundles[j]], bundling.starts[bundles[j] + 1]
            if high - low == 1:
                continue
            joint, members = buffers.joint[thread, : (starts[j + 1] - starts[j]) * lanes], buffers.members[thread]
            add_parts(whole, starts[j] * lanes, joint)
            member_starts = buffers.member_starts[thread]
            unbundle(joint, bundling.members[low:high], bundling.digits, scale, members, member_starts)
            histogram = PartialHistogram(members.reshape(1, 1, -1), 0, selected.member_columns[low:high], member_starts)
        if finder is not None:
            search_dense(histogram, j < 0, task, 2 * t, dense.cached, finder)
            continue
        for k in range(len(histogram.columns)):
            if histogram.columns[k] >= 0:
                size = (histogram.starts[k + 1] - histogram.starts[k]) * lanes
                out = dense.exported[t, dense.exported_starts[histogram.columns[k]] * lanes :][:size]
                add_parts(histogram, histogram.starts[k] * lanes, out)
