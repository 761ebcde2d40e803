"""The kernel in which a process's threads grow a round's trees together, without returning to Python.

It is the grower's loop over the same pieces. Each step has two phases. ROWS has an item for each shard, which applies
the new splits; SEARCH finds the next ones. Between steps thread 0 chooses among them.
"""

from daskboost.growth.constraints import NodeColumnSampler, allow_columns
from daskboost.growth.crew.dense_work import Dense, do_dense_item, open_dense_search, plan_dense_step
from daskboost.growth.crew.shared import (
    BETWEEN_STEPS,
    MUST_PACK,
    N_APPLIED,
    N_PAIRS,
    N_RIGHT_CODES,
    N_SPLITS,
    N_TASKS,
    ROWS,
    SEARCH,
    STAGE,
    Own,
    Shared,
)
from daskboost.growth.crew.sparse_work import (
    Sparse,
    close_sparse_search,
    do_sparse_item,
    open_sparse_search,
    plan_sparse_step,
    sparse_step_fits,
)
from daskboost.growth.frontier import FrontierArrays, GrowthPolicy, accept_candidates, expand_trees, has_room
from daskboost.histograms.pool import Keeping, assign_slots
from daskboost.jit import kernel, subroutine
from daskboost.splitting.categorical import CategoricalWorkspace
from daskboost.splitting.scoring import SplitCriteria
from daskboost.work_queue import close, finish_item, post, take, wait_for_items, wait_for_phase

_assign_slots, _allow_columns = subroutine(assign_slots), subroutine(allow_columns)
_accept_candidates, _expand_trees = subroutine(accept_candidates), subroutine(expand_trees)


@kernel
def grow_together(
    thread: int,
    most_steps: int,
    trees: FrontierArrays,
    n_trees: int,
    shape: GrowthPolicy,
    criteria: SplitCriteria,
    keeping: Keeping,
    sampler: NodeColumnSampler | None,
    shared: Shared,
    dense: Dense | None,
    sparse: Sparse | None,
    own: Own,
    categorical: CategoricalWorkspace | None,
) -> None:
    """Search the pairs and go on from there, until the trees are grown, `most_steps` are done or an array is full.

    One of `dense` and `sparse` is given, and only its work is compiled.
    """
    board, counters, tasks, phase, n_seen = shared.board, shared.counters, shared.tasks, 0, 0
    while True:
        item, n_seen = take(board, thread, len(shared.candidates), n_seen)
        if item >= 0:
            if dense is not None:
                do_dense_item(item, thread, trees, criteria, shared, dense, own, categorical)
            if sparse is not None:
                do_sparse_item(item, trees, criteria, shared, sparse, own, categorical)
            finish_item(board)
            continue

        n_seen = 0
        if thread:
            phase = wait_for_phase(board, phase)
            if phase < 0:
                return
            continue

        wait_for_items(board)
        if counters[STAGE] == ROWS:
            counters[STAGE], counters[N_APPLIED], counters[MUST_PACK] = SEARCH, counters[N_SPLITS], 0
            if dense is not None:
                post(board, open_dense_search(shared, dense))
            if sparse is not None:
                post(board, open_sparse_search(trees, criteria.scale, shared, sparse))
            continue
        if counters[STAGE] == SEARCH:
            if sparse is not None:
                close_sparse_search(shared, sparse)
            found = tasks[: counters[N_TASKS]]
            counters[N_RIGHT_CODES] = _accept_candidates(
                found, shared.candidates, shared.candidate_codes, trees.best, trees.right_codes, counters[N_RIGHT_CODES]
            )
            counters[N_SPLITS], counters[N_PAIRS] = _expand_trees(trees, n_trees, counters[N_SPLITS], shape, criteria)
            counters[STAGE], most_steps = BETWEEN_STEPS, most_steps - 1

        pairs = trees.pairs[: counters[N_PAIRS]]
        n_codes = counters[N_RIGHT_CODES] + 2 * len(pairs) * shared.candidate_codes.shape[3]
        fits = 2 * len(pairs) <= len(tasks) and has_room(trees, n_trees, counters[N_SPLITS], n_codes)
        if sparse is not None:
            fits &= sparse_step_fits(len(pairs), sparse)
        if not (len(pairs) and most_steps and fits):
            close(board)
            return
        n_tasks = _assign_slots(trees.nodes, trees.best, pairs, keeping, shared.is_splittable, tasks, shared.is_wanted)
        counters[STAGE], counters[N_TASKS] = ROWS, n_tasks
        if sampler is not None:
            _allow_columns(trees.nodes, tasks[:n_tasks], sampler, shared.is_allowed)
        if dense is not None:
            plan_dense_step(trees, shared, dense)
        if sparse is not None:
            plan_sparse_step(shared, sparse)
        post(board, len(shared.shards))
