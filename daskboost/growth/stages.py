"""The one compiled step of tree growth, which every process that holds rows or searches histograms runs.

A batch of nodes passes through these stages:

    PLAN     Take the next pairs of siblings, and decide which of each is built and which is had by subtraction.
    BUILD    Partition the rows by the new splits, and sum them into histograms.
    EXPORT   Write those out to be reduced with other processes'. Only a process that does not search does this.
    SEARCH   Subtract, and find each node's best split.
    ACCEPT   Record the best of the threads' candidates. If siblings are left, plan another batch.
    EXPAND   Choose the nodes to split, whose children are the next siblings. If there are none, the trees are DONE.

A process that has all rows in memory goes round inside the kernel, since a stage can take less time than
Python needs to wake a thread. One that lacks the rows returns at BUILD, and comes back at SEARCH with the reduced
histograms. One that only holds rows runs from BUILD to EXPORT.

The threads share BUILD, EXPORT and SEARCH through a work queue. Thread 0 does the other stages alone.
"""

import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from daskboost.growth.batch import ACCEPT, BUILD, DONE, EXPAND, EXPORT, PLAN, SEARCH, Batch, ShardRows
from daskboost.growth.column_sampling import NodeColumnSampler, allow_columns
from daskboost.growth.dense import DenseBuffers, finish_dense_run, open_dense_build, open_dense_runs
from daskboost.growth.frontier import FrontierArrays, GrowthPolicy, accept_candidates, expand_trees, has_room
from daskboost.growth.sparse import (
    SparseBuffers,
    build_sparse_part,
    close_sparse_search,
    open_sparse_search,
    search_sparse_share,
)
from daskboost.histograms.dense import build_dense, tile_of_thread
from daskboost.histograms.fixed_point import FixedPoint
from daskboost.histograms.pool import BatchLimit, PoolSlots, plan_tasks
from daskboost.runtime.jit import helper, kernel, subroutine
from daskboost.runtime.numba_internals import FixedTypes, awaits_first_entry
from daskboost.runtime.threads import run_in_threads
from daskboost.runtime.work_queue import (
    abandon,
    claim,
    close,
    finish_item,
    is_open,
    publish,
    reopen,
    wait_for_items,
    wait_for_phase,
)
from daskboost.shards.partition import PartitionScratch, Splits, prepare_rows
from daskboost.shards.shard import Shard
from daskboost.splitting.finder import SplitCandidates, SplitFinder, TopColumns
from daskboost.splitting.records import SplitCriteria, clear_candidate

_NAP_SECONDS = 0.01

_allow_columns, _accept_candidates, _expand_trees = map(subroutine, (allow_columns, accept_candidates, expand_trees))


class TreeState(NamedTuple):
    """What thread 0 needs to plan batches and expand the trees."""

    frontier: FrontierArrays
    policy: GrowthPolicy
    pool: PoolSlots
    limit: BatchLimit


class Searching(NamedTuple):
    """The kernel's arguments for a process that searches."""

    trees: TreeState | None = None
    sampler: NodeColumnSampler | None = None
    finder_for: Callable[[int], SplitFinder | None] = lambda thread: None
    kernel: FixedTypes | None = None  # From `fresh_kernel`, if the types of all arguments last for several calls.


def fresh_kernel() -> FixedTypes:
    return FixedTypes(_run)


def run_stages(
    batch: Batch,
    scale: FixedPoint,
    buffers: DenseBuffers | SparseBuffers,
    shards: Sequence[Shard],
    splits: Splits,
    searching: Searching = Searching(),  # noqa: B008
    is_shared: bool = True,
) -> int:
    """Run the kernel from the batch's stage, on its threads if `is_shared`, and return the stage that it has reached.

    It is `stop`, or DONE, or BUILD if the rows are elsewhere, or the stage that ran out of room in some array.
    The shards must have been put in the round's roots.
    """
    for shard in shards:
        shard.partition.reserve(splits)
    addresses = np.array([shard.partition.address for shard in shards], np.int64)
    most_rows = max([shard.n_rows for shard in shards], default=0)
    dense, sparse = (buffers, None) if isinstance(buffers, DenseBuffers) else (None, buffers)
    trees, sampler, finder_for, run = *searching[:3], searching.kernel or fresh_kernel()

    def join(thread: int) -> None:
        rows = None
        if shards:
            scratch = PartitionScratch.of_thread(most_rows)
            rows = ShardRows(addresses, splits, shards[0].code_format, tile_of_thread(), scratch)
        try:
            while is_open(batch.queue):
                run(thread, batch, scale, rows, dense, sparse, trees, sampler, finder_for(thread))
                if is_open(batch.queue):  # This thread gave up waiting for one long item, and should not miss the rest.
                    time.sleep(_NAP_SECONDS)
        except BaseException:
            abandon(batch.queue)
            raise

    reopen(batch.queue)
    n_threads = batch.n_threads if is_shared else 1
    run_in_threads(join, range(n_threads), n_threads)
    return int(batch.progress[0]["stage"])


def is_never_compiled() -> bool:
    """Say whether the cache on disk still awaits this kernel, for any kind of data."""
    return awaits_first_entry(_run)


@kernel
def _run(
    thread: int,
    batch: Batch,
    scale: FixedPoint,
    rows: ShardRows | None,
    dense: DenseBuffers | None,
    sparse: SparseBuffers | None,
    trees: TreeState | None,
    sampler: NodeColumnSampler | None,
    finder: SplitFinder | None,
) -> None:
    """The work for an argument that is None is not compiled."""
    queue, progress, phase, n_seen = batch.queue, batch.progress[0], 0, 0
    while True:
        # Any thread does any item of the stage that is published.
        item, n_seen = claim(queue, thread, batch.n_threads, n_seen)
        if item >= 0:
            if rows is not None and progress.stage == BUILD:
                _build(item, thread, batch, scale, rows, dense, sparse)
            elif dense is not None:
                finish_dense_run(item, thread, batch, scale, rows, dense, finder)
            elif sparse is not None and finder is not None:
                search_sparse_share(item, thread, batch.tasks[: progress.n_tasks], sparse, finder)
            finish_item(queue)
            continue
        n_seen = 0
        if thread:
            phase = wait_for_phase(queue, phase)
            if phase < 0:
                return
            continue

        # Thread 0 ends that stage, does those that follow alone, and publishes the next one that is shared.
        if not wait_for_items(queue) or (progress.is_published and not _end_shared_stage(batch, sparse, trees)):
            break
        if trees is not None and finder is not None:
            _accept_and_expand(progress, trees, finder.criteria, finder.candidates)
            if progress.stage == PLAN:
                _plan(batch, trees, finder.candidates, finder.top_columns)
                if sampler is not None and finder.is_allowed.shape[1]:
                    wanted = finder.candidates.nodes[: 2 * progress.n_tasks]
                    _allow_columns(finder.nodes, wanted, sampler, finder.is_allowed)
        n_items = -1
        if progress.stage == progress.stop:
            break
        if rows is not None and progress.stage == BUILD:
            if dense is not None:
                open_dense_build(batch, dense)
                n_items = progress.n_groups if progress.n_groups else len(rows.shards)
            if sparse is not None:
                sparse.n_claimed[0], n_items = 0, len(sparse.parts.starts)
        elif progress.stage == SEARCH or progress.stage == EXPORT:
            if dense is not None:
                n_items = open_dense_runs(batch, rows, dense)
            if sparse is not None and finder is not None:
                n_items = open_sparse_search(batch.tasks[: progress.n_tasks], sparse, finder)
        if n_items < 0:
            break
        progress.is_published = True
        publish(queue, n_items)
    close(queue)


@helper
def _build(
    item: int,
    thread: int,
    batch: Batch,
    scale: FixedPoint,
    rows: ShardRows,
    dense: DenseBuffers | None,
    sparse: SparseBuffers | None,
) -> None:
    """Partition and sum the shards of one item. Sparse ones make one part of the histograms."""
    progress = batch.progress[0]
    n_shards = len(rows.shards)
    n_items = progress.n_groups if progress.n_groups else n_shards
    if sparse is not None:
        n_items = len(sparse.parts.starts)
    shards = rows.shards[n_shards * item // n_items : n_shards * (item + 1) // n_items]
    splits, tasks = (
        Splits(rows.splits.table[: progress.n_splits], rows.splits.right_codes),
        batch.tasks[: progress.n_tasks],
    )
    for address in shards:
        prepare_rows(address, splits, rows.code_format, scale, rows.scratch)
    if dense is not None:
        for task in tasks:
            if task.part_index >= 0:
                node, part, clear = (
                    np.int64(task.built),
                    dense.parts[thread, task.part_index],
                    not dense.has_part[thread],
                )
                build_dense(
                    shards, rows.code_format.code_type, node, dense.selected.bundles, scale, clear, rows.tile, part
                )
        dense.has_part[thread] = True
    if sparse is not None:
        build_sparse_part(item, thread, shards, tasks, scale, sparse)


@helper
def _end_shared_stage(batch: Batch, sparse: SparseBuffers | None, trees: TreeState | None) -> bool:
    """Move on from the stage whose items are finished. Returns False if it lacked room, and has to be run again."""
    progress = batch.progress[0]
    progress.is_published = False
    if sparse is not None:
        if progress.stage == BUILD and sparse.n_claimed[0] > len(sparse.parts.listed.bins):
            return False
        if trees is not None and progress.stage == SEARCH:
            close_sparse_search(batch.tasks[: progress.n_tasks], sparse)
    if progress.stage == BUILD:
        progress.stage = EXPORT if trees is None else SEARCH
    else:
        progress.stage = DONE if trees is None else ACCEPT
    return True


@helper
def _accept_and_expand(progress: Any, trees: TreeState, criteria: SplitCriteria, candidates: SplitCandidates) -> None:
    """Do these two stages if they are due. The stage stays at ACCEPT if the frontier lacks room for either."""
    frontier, n_positions = trees.frontier, 2 * progress.n_tasks
    if progress.stage == ACCEPT != progress.stop and has_room(frontier, n_positions * candidates.right_codes.shape[2]):
        _accept_candidates(candidates, n_positions, frontier)
        progress.stage = PLAN if progress.n_planned < frontier.sizes[0].n_pairs else EXPAND
        if progress.stage == EXPAND != progress.stop:
            _expand_trees(frontier, trees.policy, criteria)
            progress.stage, progress.n_planned = PLAN if frontier.sizes[0].n_pairs else DONE, 0


@helper
def _plan(batch: Batch, trees: TreeState, candidates: SplitCandidates, top_columns: TopColumns) -> None:
    """Fill the batch with the next siblings, which have no candidates yet."""
    progress, frontier, tasks = batch.progress[0], trees.frontier, batch.tasks
    siblings = frontier.siblings[: frontier.sizes[0].n_pairs]
    progress.n_planned, progress.n_tasks = plan_tasks(
        frontier.nodes, frontier.best, siblings, progress.n_planned, trees.pool, trees.limit, tasks
    )
    progress.stage, progress.n_splits = BUILD, frontier.sizes[0].n_splits
    for position in range(2 * progress.n_tasks):
        candidates.nodes[position] = tasks[position // 2].derived if position % 2 else tasks[position // 2].built
        for searcher in range(len(candidates.splits)):
            clear_candidate(candidates.splits[searcher, position])
            for k in range(top_columns.gains.shape[2]):
                top_columns.gains[searcher, position, k] = 0.0
