"""The crew's work on one or two shards of sparse rows.

A ROWS item also lists its shard's cells of every node. SEARCH has an item for each thread's share of the columns.
"""

from typing import NamedTuple

import numpy as np

from daskboost.growth.crew.shared import N_TASKS, ROWS, STAGE, Own, Shared, update_shard
from daskboost.growth.frontier import FrontierArrays
from daskboost.histograms.fixed_point import FixedPointScale
from daskboost.histograms.shard_view import state_at
from daskboost.histograms.sparse import SparseHistograms, build_lists, count_entries
from daskboost.histograms.sparse_pool import Store, is_within_reach, settle
from daskboost.jit import helper, subroutine
from daskboost.shards.partition import Columns, SparseIndex
from daskboost.splitting.categorical import CategoricalWorkspace
from daskboost.splitting.dense import BUILT, take_totals
from daskboost.splitting.scoring import SplitCriteria
from daskboost.splitting.sparse import ColumnTable, Leaders, search_lists, share_columns

_count_entries, _build_lists, _search_lists = map(subroutine, (count_entries, build_lists, search_lists))
_take_totals, _share_columns, _settle = map(subroutine, (take_totals, share_columns, settle))


class Half(NamedTuple):
    """One shard's codes, and the arguments of `build_lists` that are its own."""

    row_starts: np.ndarray
    bins: np.ndarray
    columns: Columns
    by_column: SparseIndex
    n_entries: np.ndarray
    dense: np.ndarray
    marks: np.ndarray
    lists: SparseHistograms


class Sparse(NamedTuple):
    halves: tuple[Half, Half]  # With one shard, the second's lists stay empty.
    totals: np.ndarray  # int64 (2, n_tasks, lanes): those of the halves' lists
    nodes: np.ndarray  # int32: the tasks' built nodes
    span: tuple[int, int]
    most_cells: int  # that a step's lists can have, however many nodes it has
    table: ColumnTable
    store: Store
    owners: np.ndarray
    no_leaders: Leaders


@helper
def most_cells_of(n_pairs: int, most_cells: int, n_bins: int) -> int:
    """In a step's lists: one for each half of each sibling."""
    return min(most_cells, 4 * n_pairs * n_bins)


@helper
def sparse_step_fits(n_pairs: int, sparse: Sparse) -> bool:
    return is_within_reach(sparse.store, most_cells_of(n_pairs, sparse.most_cells, len(sparse.table.of_bin)))


@helper
def plan_sparse_step(shared: Shared, sparse: Sparse) -> None:
    for t in range(shared.counters[N_TASKS]):
        sparse.nodes[t] = shared.tasks[t, BUILT]


@helper
def open_sparse_search(trees: FrontierArrays, scale: FixedPointScale, shared: Shared, sparse: Sparse) -> int:
    """Returns the number of items."""
    _take_totals(trees.nodes, shared.tasks[: shared.counters[N_TASKS]], sparse.totals, scale)
    _share_columns(sparse.halves[0].lists, sparse.table, sparse.store)
    return len(shared.candidates)


@helper
def close_sparse_search(shared: Shared, sparse: Sparse) -> None:
    tasks, (a, b) = shared.tasks[: shared.counters[N_TASKS]], sparse.halves
    _settle(sparse.store, sparse.owners, tasks, a.lists.starts[len(tasks)] + b.lists.starts[len(tasks)])


@helper
def do_sparse_item(
    item: int,
    trees: FrontierArrays,
    criteria: SplitCriteria,
    shared: Shared,
    sparse: Sparse,
    own: Own,
    categorical: CategoricalWorkspace | None,
) -> None:
    n_tasks, scale = shared.counters[N_TASKS], criteria.scale
    # fmt: off
    if shared.counters[STAGE] == ROWS:
        half, nodes, shard = sparse.halves[item], sparse.nodes[:n_tasks], shared.shards[item]
        update_shard(shard, half.columns, half.by_column, trees, scale, shared.counters, own)
        order, ranges, gradients, weights = state_at(shard)
        _count_entries(half.row_starts, order, ranges, nodes, len(sparse.table.of_bin), half.n_entries)
        _build_lists(half.row_starts, half.bins, gradients, weights, order, ranges, nodes, half.n_entries,
                     sparse.span[0], sparse.span[1], scale, half.dense, half.marks, half.lists)
    else:
        _search_lists(trees.nodes, shared.tasks[:n_tasks], sparse.halves[0].lists, sparse.halves[1].lists,
                      sparse.store, sparse.table, criteria, shared.is_allowed, item, own.spare, own.numeric,
                      categorical, shared.candidates[item], shared.candidate_codes[item], sparse.no_leaders)
    # fmt: on
