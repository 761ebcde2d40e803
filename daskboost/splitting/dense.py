"""From histograms to each node's best split."""

from typing import Any, NamedTuple

import numpy as np

from daskboost.data.block import BinLayout
from daskboost.histograms.fixed_point import WIDE, FixedPointScale, minus, plus, read_bin
from daskboost.jit import helper, kernel, subroutine
from daskboost.options import Options
from daskboost.splitting.categorical import CategoricalWorkspace
from daskboost.splitting.numeric import WORKSPACE_ROWS
from daskboost.splitting.records import CANDIDATE, clear_candidate, int_sums_of, set_int_sums
from daskboost.splitting.scoring import SplitCriteria, baseline_of, score_column
from daskboost.threads import run_in_threads

# The columns of a task table. A task has one node built from its rows, and may have its sibling, DERIVED from the
# parent's histogram, which it then replaces if KEEPS_DERIVED. Nodes and slots are -1 for none.
BUILT, DERIVED, BUILT_SLOT, PARENT_SLOT, KEEPS_DERIVED = range(5)
TASK_FIELDS = 5

_LEAST_SHARED_CELLS = 12_000  # A smaller search is done before another thread has woken.
NO_GAINS = np.empty((0, 0, 0))


class Kept(NamedTuple):
    """The histograms kept for subtraction, each of all columns, and which of those can still be split."""

    cells: np.ndarray  # int64 (n_slots, n_bins * lanes)
    is_splittable: np.ndarray  # bool (n_slots, n_columns)


NOTHING_KEPT = Kept(np.empty((0, 0), np.int64), np.empty((0, 0), np.bool_))


class Found(NamedTuple):
    """Candidates for the two nodes of each task, from each of several searchers of different columns."""

    tasks: np.ndarray
    candidates: np.ndarray  # CANDIDATE (n_searchers, n_tasks, 2)
    right_codes: np.ndarray  # uint16 (n_searchers, n_tasks, 2, any)


class SplitSearch:
    """Searches histograms on a few threads, and owns their workspaces."""

    def __init__(self, layout: BinLayout, options: Options, n_threads: int) -> None:
        self._layout, self._n_threads = layout, n_threads
        sizes = np.diff(layout.offsets)
        n_codes, n_category_codes = int(sizes.max()), int(sizes.max(where=layout.is_categorical, initial=0))
        self.spaces = [
            (
                np.empty((2, n_codes * len(WIDE)), np.int64),
                np.empty((WORKSPACE_ROWS, n_codes + 8), np.int64),
                CategoricalWorkspace.of(options, n_category_codes) if n_category_codes else None,
            )
            for _ in range(n_threads)
        ]
        categorical = self.spaces[0][2]
        self.most_right_codes = categorical.most_right_codes() if categorical else 0

    def __call__(
        self,
        nodes: np.ndarray,
        tasks: np.ndarray,
        parts: np.ndarray,
        columns: np.ndarray,
        places: np.ndarray,
        criteria: SplitCriteria,
        is_allowed: np.ndarray,
        kept: Kept = NOTHING_KEPT,
        column_gains: np.ndarray = NO_GAINS,
    ) -> Found:
        """Search `columns`, whose cells start at `places` in `parts`: the histograms of the tasks' built nodes.

        Those nodes take their sums from the histograms. `is_allowed` is bool (n_tasks, 2, n_columns), or has no
        columns for no restriction. If `column_gains` has that shape, each column's best gain is written to it.
        """
        n_shares = self._n_threads if len(tasks) * parts.shape[2] > 2 * _LEAST_SHARED_CELLS else 1
        candidates = np.empty((n_shares, len(tasks), 2), CANDIDATE)
        right_codes = np.empty((n_shares, len(tasks), 2, self.most_right_codes), np.uint16)
        given = nodes, tasks, parts, columns, places, self._layout, criteria, is_allowed, kept

        def search(share: int) -> None:
            _search(*given, *self.spaces[share], share, candidates, right_codes, column_gains)

        take_totals(nodes, tasks, parts, criteria.scale)
        run_in_threads(search, range(n_shares), n_shares)
        return Found(tasks, candidates, right_codes)


@helper
def take_total(node: Any, parts: np.ndarray, position: int, scale: FixedPointScale) -> None:
    total = (np.int64(0), np.int64(0), np.int64(0), np.int64(0))
    for part in range(len(parts)):
        total = plus(total, read_bin(parts[part, position], parts.shape[2] // len(scale.lanes) - 1, scale))
    set_int_sums(node, total)


@kernel
def take_totals(nodes: np.ndarray, tasks: np.ndarray, parts: np.ndarray, scale: FixedPointScale) -> None:
    for task in range(len(tasks)):
        built = nodes[tasks[task, BUILT]]
        take_total(built, parts, task, scale)
        if tasks[task, DERIVED] >= 0:  # Voting needs this: a voter's sums are those of its own rows, not the split's.
            set_int_sums(nodes[tasks[task, DERIVED]], minus(int_sums_of(nodes[built.parent]), int_sums_of(built)))


@helper
def gather_parts(parts: np.ndarray, task: int, start: int, out: np.ndarray) -> None:
    source = parts[0, task, start:]
    for i in range(len(out)):
        out[i] = source[i]
    for part in range(1, len(parts)):
        source = parts[part, task, start:]
        for i in range(len(out)):
            out[i] += source[i]


@helper
def _subtract(parent: np.ndarray, child: np.ndarray, in_place: bool, spare: np.ndarray) -> None:
    if in_place:  # Spelled apart, since a loop whose arrays may be the same does not vectorise.
        for i in range(len(child)):
            parent[i] -= child[i]
    else:
        for i in range(len(child)):
            spare[i] = parent[i] - child[i]


@subroutine
def search_task(
    nodes: np.ndarray,
    tasks: np.ndarray,
    t: int,
    parts: np.ndarray,
    position: int,
    columns: np.ndarray,
    places: np.ndarray,
    layout: BinLayout,
    criteria: SplitCriteria,
    is_allowed: np.ndarray,
    kept: Kept,
    spare: np.ndarray,
    numeric: np.ndarray,
    categorical: CategoricalWorkspace | None,
    candidates: np.ndarray,
    right_codes: np.ndarray,
    column_gains: np.ndarray,
) -> None:
    """Improve the two candidates of task `t` from ``parts[:, position]``. A column of -1 is passed over.

    Each column is merged, subtracted and searched while it is in the cache.
    """
    params, scale, task = criteria.params, criteria.scale, tasks[t]
    built_slot, parent_slot, lanes = task[BUILT_SLOT], task[PARENT_SLOT], len(scale.lanes)
    n_sides = 1 if task[DERIVED] < 0 else 2
    baselines = baseline_of(nodes[task[BUILT]], params, scale), baseline_of(nodes[task[n_sides - 1]], params, scale)
    for j in range(len(columns)):
        column = columns[j]
        if column < 0 or (parent_slot >= 0 and not kept.is_splittable[parent_slot, column]):
            continue
        n_codes = layout.offsets[column + 1] - layout.offsets[column]
        start, size = layout.offsets[column] * lanes, n_codes * lanes
        built = parts[0, position, places[j] * lanes :][:size]
        if built_slot >= 0 or len(parts) > 1:
            built = kept.cells[built_slot, start : start + size] if built_slot >= 0 else spare[0, :size]
            gather_parts(parts, position, places[j] * lanes, built)
        derived = spare[1, :size]
        if n_sides == 2:
            parent = kept.cells[parent_slot, start : start + size]
            _subtract(parent, built, task[KEEPS_DERIVED] != 0, derived)
            derived = parent if task[KEEPS_DERIVED] else derived

        for side in range(n_sides):
            node, cells, slot = nodes[task[side]], derived if side else built, parent_slot if side else built_slot
            if not node.is_open or (is_allowed.shape[2] and not is_allowed[t, side, column]):
                continue
            is_categorical, best, codes = layout.is_categorical[column], candidates[t, side], right_codes[t, side]
            gain, is_splittable = score_column(
                cells, column, is_categorical, node, baselines[side], criteria, numeric, categorical, best, codes
            )
            if not is_splittable and slot >= 0 and criteria.may_skip_columns:
                kept.is_splittable[slot, column] = False
            if len(column_gains):
                column_gains[t, side, column] = gain


@kernel
def _search(
    nodes: np.ndarray,
    tasks: np.ndarray,
    parts: np.ndarray,
    columns: np.ndarray,
    places: np.ndarray,
    layout: BinLayout,
    criteria: SplitCriteria,
    is_allowed: np.ndarray,
    kept: Kept,
    spare: np.ndarray,
    numeric: np.ndarray,
    categorical: CategoricalWorkspace | None,
    share: int,
    candidates: np.ndarray,
    right_codes: np.ndarray,
    column_gains: np.ndarray,
) -> None:
    """One thread's share: a run of each task's columns."""
    n_shares, own, own_codes = len(candidates), candidates[share], right_codes[share]
    for t in range(len(tasks)):
        clear_candidate(own[t, 0])
        clear_candidate(own[t, 1])
        run = (share + t) % n_shares  # Runs differ in cost, so they take turns.
        start, stop = len(columns) * run // n_shares, len(columns) * (run + 1) // n_shares
        # fmt: off
        search_task(nodes, tasks, t, parts, t, columns[start:stop], places[start:], layout, criteria,
                    is_allowed, kept, spare, numeric, categorical, own, own_codes, column_gains)
        # fmt: on
