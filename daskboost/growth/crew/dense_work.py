"""The crew's work on dense rows.

A ROWS item also sums its shard's part of the large nodes, into the thread's own part. SEARCH has an item for each task
and run of columns: a small node is summed there and then, in a buffer that stays in the cache.
"""

from typing import NamedTuple

import numpy as np

from daskboost.data.block import BinLayout
from daskboost.growth.crew.shared import N_LARGE, N_RUNS, N_TASKS, ROWS, STAGE, Own, Shared, update_shard
from daskboost.growth.frontier import FrontierArrays
from daskboost.histograms.bundling import Bundling, unbundle
from daskboost.histograms.dense import TILE_COLUMNS, build_dense
from daskboost.histograms.shard_view import BY_COLUMN, COLUMN_STRIDE, N_ROWS, ROW_STRIDE
from daskboost.intrinsics import array_at
from daskboost.jit import helper, subroutine
from daskboost.shards.partition import Columns
from daskboost.splitting.categorical import CategoricalWorkspace
from daskboost.splitting.dense import BUILT, Kept, gather_parts, search_task, take_total
from daskboost.splitting.records import clear_candidate
from daskboost.splitting.scoring import SplitCriteria

RUNS_PER_THREAD = 4

_build_dense = subroutine(build_dense)


class Buffers(NamedTuple):
    """One thread's, all int64."""

    cells: np.ndarray  # one small node's histogram, of one run of columns
    places: np.ndarray  # where those columns start in it
    joint: np.ndarray  # the cells of one group of merged columns
    members: np.ndarray  # (1, 1, any): those of its members
    member_places: np.ndarray


class Dense(NamedTuple):
    """This round's layout of cells, and the arrays that hold them."""

    layout: BinLayout
    bundling: Bundling
    some_codes: np.ndarray  # any shard's, for their type and width
    groups: np.ndarray  # with `places`, a Selection of the merged columns
    places: np.ndarray
    searched: np.ndarray  # for each of `groups`: its lone column, or -1 if it has several or the round may not use it
    searched_members: np.ndarray  # the same for each member of a group
    n_rows: int
    least_large_rows: int
    large_nodes: np.ndarray  # int32: those that are summed by shard
    positions: np.ndarray  # each task's place among them, or -1
    parts: np.ndarray  # int64 (n_threads, most large nodes, n_cells * lanes)
    has_part: np.ndarray  # by thread: whether it has begun its part in this step
    kept: Kept
    no_gains: np.ndarray
    own: Buffers


@helper
def plan_dense_step(trees: FrontierArrays, shared: Shared, dense: Dense) -> None:
    """Decide which nodes are large, and into how many runs the columns are cut."""
    n_threads, n_tasks, n_columns, n_large = len(shared.candidates), shared.counters[N_TASKS], len(dense.groups), 0
    for t in range(n_tasks):
        node = trees.nodes[shared.tasks[t, BUILT]]
        n_rows = dense.n_rows if node.parent < 0 else node.count
        dense.positions[t] = -1
        if n_rows >= dense.least_large_rows and n_large < dense.parts.shape[1]:
            dense.positions[t], dense.large_nodes[n_large] = n_large, shared.tasks[t, BUILT]
            n_large += 1
        for thread in range(n_threads):
            clear_candidate(shared.candidates[thread, t, 0])
            clear_candidate(shared.candidates[thread, t, 1])
    for thread in range(n_threads):
        dense.has_part[thread] = False
    n_runs = (n_columns + TILE_COLUMNS - 1) // TILE_COLUMNS
    if n_tasks < 4 * n_threads:  # Too few to share evenly. Short runs cost nothing where no node is summed in them.
        n_runs = max(n_runs, min(n_threads * (RUNS_PER_THREAD if n_large == n_tasks else 1), (n_columns + 3) // 4))
    shared.counters[N_LARGE], shared.counters[N_RUNS] = n_large, n_runs


@helper
def open_dense_search(shared: Shared, dense: Dense) -> int:
    """Clear the parts that no thread has begun. Returns the number of items."""
    for thread in range(len(dense.parts)):
        if not dense.has_part[thread]:
            cells = dense.parts[thread, : shared.counters[N_LARGE]].reshape(-1)
            for i in range(len(cells)):
                cells[i] = 0
    return shared.counters[N_RUNS] * shared.counters[N_TASKS]


@helper
def do_dense_item(
    item: int,
    thread: int,
    trees: FrontierArrays,
    criteria: SplitCriteria,
    shared: Shared,
    dense: Dense,
    own: Own,
    categorical: CategoricalWorkspace | None,
) -> None:
    counters, tasks, scale, bundling, buffers = shared.counters, shared.tasks, criteria.scale, dense.bundling, dense.own
    lanes, n_columns = len(scale.lanes), len(dense.groups)
    if counters[STAGE] == ROWS:
        shard, clear, large = shared.shards[item], not dense.has_part[thread], dense.large_nodes[: counters[N_LARGE]]
        codes = array_at(dense.some_codes, shard[BY_COLUMN], (shard[N_ROWS] * len(bundling.members),))
        update_shard(shard, Columns(codes, shard[ROW_STRIDE], shard[COLUMN_STRIDE]), None, trees, scale, counters, own)
        dense.has_part[thread], shards, out = True, shared.shards[item : item + 1], dense.parts[thread]
        _build_dense(shards, dense.some_codes, large, dense.groups, dense.places, scale, clear, own.tile, out)
        return

    t, run, n_fours = item % counters[N_TASKS], item // counters[N_TASKS], (n_columns + 3) // 4
    start, stop = n_fours * run // counters[N_RUNS] * 4, min(n_fours * (run + 1) // counters[N_RUNS] * 4, n_columns)
    groups, places, parts, position = dense.groups[start:stop], dense.places[start:], dense.parts, dense.positions[t]
    if position < 0:
        for j in range(len(groups) + 1):
            buffers.places[j] = places[j] - places[0]
        size, node = (buffers.places[len(groups)] + 1) * lanes, tasks.reshape(-1)[t * tasks.shape[1] + BUILT :][:1]
        places, parts, position = buffers.places, buffers.cells[:size].reshape(1, 1, size), 0
        _build_dense(shared.shards, dense.some_codes, node, groups, places, scale, np.True_, own.tile, parts[0])
    if trees.nodes[tasks[t, BUILT]].parent < 0:  # Every run writes the same sums.
        take_total(trees.nodes[tasks[t, BUILT]], parts, position, scale)

    # First the run's lone columns, where they lie, and then the members of each group in turn.
    columns, cells, at, starts = dense.searched[start:stop], parts, position, places
    for j in range(-1, len(groups)):
        if j >= 0:
            first, last = bundling.starts[groups[j]], bundling.starts[groups[j] + 1]
            if last - first == 1:
                continue
            gather_parts(parts, position, places[j] * lanes, buffers.joint[: (places[j + 1] - places[j]) * lanes])
            unbundle(buffers.joint, bundling, groups[j], scale, buffers.members[0, 0])
            for m in range(first, last):
                buffers.member_places[m - first] = bundling.places[m] - bundling.places[first]
            columns, cells, at, starts = dense.searched_members[first:last], buffers.members, 0, buffers.member_places
        # fmt: off
        search_task(trees.nodes, tasks, t, cells, at, columns, starts, dense.layout, criteria, shared.is_allowed,
                    dense.kept, own.spare, own.numeric, categorical, shared.candidates[thread],
                    shared.candidate_codes[thread], dense.no_gains)
        # fmt: on
