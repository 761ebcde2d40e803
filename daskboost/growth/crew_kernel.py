"""The kernel in which a process's threads grow a round's trees together, without returning to Python.

It is the grower's loop over the same pieces. Each step has two phases. ROWS has an item for each shard: apply the new
splits, and sum the large nodes into the thread's own part. SEARCH has one for each task and run of columns: a small
node is summed there and then, in a buffer that stays in the cache. Between steps thread 0 chooses the splits.
"""

from typing import NamedTuple

import numpy as np

from daskboost.board import close, finish_item, post, take, wait_for_items, wait_for_phase
from daskboost.data.block import BinLayout
from daskboost.growth.categorical import Categorical
from daskboost.growth.constraints import NodeChoice, allow_columns
from daskboost.growth.frontier import Shape, Trees, accept_candidates, expand_trees, has_room
from daskboost.growth.nodes import clear_candidate
from daskboost.growth.pool import Keeping, assign_slots
from daskboost.growth.scoring import Criteria
from daskboost.growth.search import BUILT, Kept, gather_parts, search_task, take_total
from daskboost.intrinsics import array_at
from daskboost.jit import helper, kernel, subroutine
from daskboost.shards.addresses import BY_COLUMN, COLUMN_STRIDE, FIRST_ROW, N_ROWS, ROW_STRIDE, state_at
from daskboost.shards.cells import pack_rows
from daskboost.shards.histogram_kernels import TILE_COLUMNS, Workspace, build_dense
from daskboost.shards.merging import Merging, separate
from daskboost.shards.partition import Columns, apply_splits

# The counters. The first five pass between Python and the kernel; the others describe the phase.
N_SPLITS, N_RIGHT_CODES, N_PAIRS, N_APPLIED, MUST_PACK, _STAGE, _N_TASKS, _N_LARGE, _N_RUNS = range(9)
N_COUNTERS = 9
_BETWEEN_STEPS, _ROWS, _SEARCH = range(3)
RUNS_PER_THREAD = 4

_pack_rows, _apply_splits, _build_dense = map(subroutine, (pack_rows, apply_splits, build_dense))
_assign_slots, _allow_columns = subroutine(assign_slots), subroutine(allow_columns)
_accept_candidates, _expand_trees = subroutine(accept_candidates), subroutine(expand_trees)


class Shared(NamedTuple):
    """What the threads have in common. Arrays by task have room for more than a step has."""

    board: np.ndarray
    counters: np.ndarray
    shards: np.ndarray  # a table of addresses
    some_codes: np.ndarray  # any shard's, for their type and width
    tasks: np.ndarray
    large_nodes: np.ndarray  # int32: those that are summed by shard
    positions: np.ndarray  # each task's place among them, or -1
    has_part: np.ndarray  # by thread: whether it has begun its part in this step
    candidates: np.ndarray  # (n_threads, n_tasks, 2)
    candidate_codes: np.ndarray
    is_allowed: np.ndarray
    is_wanted: np.ndarray
    no_gains: np.ndarray


class Histograms(NamedTuple):
    """This round's layout of cells."""

    merging: Merging
    groups: np.ndarray  # with `places`, a Selection of the merged columns
    places: np.ndarray
    searched: np.ndarray  # for each of `groups`: its lone column, or -1 if it has several or the round may not use it
    searched_members: np.ndarray  # the same for each member of a group
    parts: np.ndarray  # int64 (n_threads, most large nodes, n_cells * lanes)
    least_large_rows: int
    n_rows: int


class Own(NamedTuple):
    """One thread's workspace."""

    tile: Workspace
    rows: np.ndarray
    goes_right: np.ndarray
    column: np.ndarray
    spare: np.ndarray
    numeric: np.ndarray
    cells: np.ndarray  # int64: one small node's histogram, of one run of columns
    places: np.ndarray  # where those columns start in it
    joint: np.ndarray  # int64: the cells of one group of merged columns
    members: np.ndarray  # int64 (1, 1, any): those of its members
    member_places: np.ndarray


@helper
def _partition(shard: np.ndarray, trees: Trees, n_trees: int, n_columns: int, shared: Shared, own: Own) -> None:
    first, last = shared.counters[N_APPLIED], shared.counters[N_SPLITS]
    codes = array_at(shared.some_codes, shard[BY_COLUMN], (shard[N_ROWS] * n_columns,))
    columns = Columns(codes, shard[ROW_STRIDE], shard[COLUMN_STRIDE])
    order, ranges, _, _ = state_at(shard)
    # fmt: off
    _apply_splits(trees.table[first:last], trees.right_codes, n_trees + 2 * first, columns, None, order, ranges,
                 own.rows, own.goes_right, own.column)
    # fmt: on


@helper
def _plan_step(trees: Trees, n_tasks: int, shared: Shared, histograms: Histograms) -> None:
    """Decide which nodes are large, and into how many runs the columns are cut."""
    n_threads, n_columns, n_large = len(shared.candidates), len(histograms.groups), 0
    for t in range(n_tasks):
        node = trees.nodes[shared.tasks[t, BUILT]]
        n_rows = histograms.n_rows if node.parent < 0 else node.count
        shared.positions[t] = -1
        if n_rows >= histograms.least_large_rows and n_large < histograms.parts.shape[1]:
            shared.positions[t], shared.large_nodes[n_large] = n_large, shared.tasks[t, BUILT]
            n_large += 1
        for thread in range(n_threads):
            clear_candidate(shared.candidates[thread, t, 0])
            clear_candidate(shared.candidates[thread, t, 1])
    for thread in range(n_threads):
        shared.has_part[thread] = False
    n_runs = (n_columns + TILE_COLUMNS - 1) // TILE_COLUMNS
    if n_tasks < 4 * n_threads:  # Too few to share evenly. Short runs cost nothing where no node is summed in them.
        n_runs = max(n_runs, min(n_threads * (RUNS_PER_THREAD if n_large == n_tasks else 1), (n_columns + 3) // 4))
    shared.counters[_N_TASKS], shared.counters[_N_LARGE], shared.counters[_N_RUNS] = n_tasks, n_large, n_runs


@helper
def _clear_unused_parts(shared: Shared, parts: np.ndarray) -> None:
    for thread in range(len(parts)):
        if not shared.has_part[thread]:
            cells = parts[thread, : shared.counters[_N_LARGE]].reshape(-1)
            for i in range(len(cells)):
                cells[i] = 0


@kernel
def grow_together(
    thread: int,
    most_steps: int,
    trees: Trees,
    n_trees: int,
    shape: Shape,
    criteria: Criteria,
    layout: BinLayout,
    keeping: Keeping,
    kept: Kept,
    choice: NodeChoice | None,
    shared: Shared,
    histograms: Histograms,
    own: Own,
    categorical: Categorical | None,
) -> None:
    """Search the pairs and go on from there, until the trees are grown, `most_steps` are done or an array is full."""
    board, counters, tasks, scale = shared.board, shared.counters, shared.tasks, criteria.scale
    n_threads, n_columns, phase, n_seen = len(shared.candidates), len(histograms.groups), 0, 0
    while True:
        item, n_seen = take(board, thread, n_threads, n_seen)
        if item >= 0:
            # Both phases build histograms, and share one call so that it is compiled once.
            first_shard, last_shard, clear = item, item + 1, not shared.has_part[thread]
            nodes, start, stop = shared.large_nodes[: counters[_N_LARGE]], 0, n_columns
            places, parts, part, position = histograms.places, histograms.parts, thread, 0
            t = item % counters[_N_TASKS]
            if counters[_STAGE] == _ROWS:
                if counters[MUST_PACK]:
                    _pack_rows(state_at(shared.shards[item]).gradients, shared.shards[item, FIRST_ROW], scale)
                _partition(shared.shards[item], trees, n_trees, len(shared.is_wanted), shared, own)
                shared.has_part[thread] = True
            else:
                run, n_fours = item // counters[_N_TASKS], (n_columns + 3) // 4
                start = n_fours * run // counters[_N_RUNS] * 4
                stop = min(n_fours * (run + 1) // counters[_N_RUNS] * 4, n_columns)
                first_shard, last_shard, position, places = 0, 0, shared.positions[t], places[start:]
                if position < 0:
                    for j in range(stop - start + 1):
                        own.places[j] = places[j] - places[0]
                    size = (own.places[stop - start] + 1) * len(scale.lanes)
                    last_shard, clear, nodes = (
                        len(shared.shards),
                        True,
                        tasks.reshape(-1)[t * tasks.shape[1] + BUILT :][:1],
                    )
                    places, parts, part, position = own.places, own.cells[:size].reshape(1, 1, size), 0, 0
            if first_shard < last_shard:
                shards, columns = shared.shards[first_shard:last_shard], histograms.groups[start:stop]
                _build_dense(shards, shared.some_codes, nodes, columns, places, scale, clear, own.tile, parts[part])
            if counters[_STAGE] == _SEARCH:
                if trees.nodes[tasks[t, BUILT]].parent < 0:  # Every run writes the same sums.
                    take_total(trees.nodes[tasks[t, BUILT]], parts, position, scale)
                # First the run's lone columns, where they lie, and then the members of each group in turn.
                merging, columns, cells, at = histograms.merging, histograms.searched[start:stop], parts, position
                run_places = places
                for j in range(start - 1, stop):
                    if j >= start:
                        group = histograms.groups[j]
                        first, last = merging.starts[group], merging.starts[group + 1]
                        if last - first == 1:
                            continue
                        size = (merging.offsets[group + 1] - merging.offsets[group]) * len(scale.lanes)
                        gather_parts(parts, position, run_places[j - start] * len(scale.lanes), own.joint[:size])
                        separate(own.joint, merging, group, scale, own.members[0, 0])
                        for m in range(first, last):
                            own.member_places[m - first] = merging.places[m] - merging.places[first]
                        columns, cells, at, places = (
                            histograms.searched_members[first:last],
                            own.members,
                            0,
                            own.member_places,
                        )
                    # fmt: off
                    search_task(trees.nodes, tasks, t, cells, at, columns, places, layout, criteria, shared.is_allowed,
                                kept, own.spare, own.numeric, categorical, shared.candidates[thread],
                                shared.candidate_codes[thread], shared.no_gains)
                    # fmt: on
            finish_item(board)
            continue

        n_seen = 0
        if thread:
            phase = wait_for_phase(board, phase)
            if phase < 0:
                return
            continue

        wait_for_items(board)
        if counters[_STAGE] == _ROWS:
            _clear_unused_parts(shared, histograms.parts)
            counters[_STAGE], counters[N_APPLIED], counters[MUST_PACK] = _SEARCH, counters[N_SPLITS], 0
            post(board, counters[_N_RUNS] * counters[_N_TASKS])
            continue
        if counters[_STAGE] == _SEARCH:
            found = tasks[: counters[_N_TASKS]]
            counters[N_RIGHT_CODES] = _accept_candidates(
                found, shared.candidates, shared.candidate_codes, trees.best, trees.right_codes, counters[N_RIGHT_CODES]
            )
            counters[N_SPLITS], counters[N_PAIRS] = _expand_trees(trees, n_trees, counters[N_SPLITS], shape, criteria)
            counters[_STAGE], most_steps = _BETWEEN_STEPS, most_steps - 1

        pairs = trees.pairs[: counters[N_PAIRS]]
        n_codes = counters[N_RIGHT_CODES] + 2 * len(pairs) * shared.candidate_codes.shape[3]
        fits = 2 * len(pairs) <= len(tasks) and has_room(trees, n_trees, counters[N_SPLITS], n_codes)
        if not (len(pairs) and most_steps and fits):
            close(board)
            return
        n_tasks = _assign_slots(trees.nodes, trees.best, pairs, keeping, kept.is_splittable, tasks, shared.is_wanted)
        if choice is not None:
            _allow_columns(trees.nodes, tasks[:n_tasks], choice, shared.is_allowed)
        _plan_step(trees, n_tasks, shared, histograms)
        counters[_STAGE] = _ROWS
        post(board, len(shared.shards))
