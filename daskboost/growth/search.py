"""From histograms to each node's best split."""

import math
from typing import Any, NamedTuple

import numpy as np

from daskboost.data.block import BinLayout
from daskboost.growth.categorical import Categorical, categorical_gain, record_categorical
from daskboost.growth.gain import Rules, score
from daskboost.growth.nodes import CANDIDATE, clear_candidate, real_sums, set_units, units_of
from daskboost.growth.numeric import WORKSPACE_ROWS, numeric_gain, record_numeric
from daskboost.jit import helper, kernel
from daskboost.options import Options
from daskboost.randomness import SOFTMAX, mix, uniform
from daskboost.shards.cells import WIDE, Scale, add_to_cell, minus, plus, read_cell, sum_of_cells
from daskboost.threads import run_in_threads

# The columns of a task table. A task has one node built from its rows, and may have its sibling, DERIVED from the
# parent's histogram, which it then replaces if KEEPS_DERIVED. Nodes and slots are -1 for none.
BUILT, DERIVED, BUILT_SLOT, PARENT_SLOT, KEEPS_DERIVED = range(5)
TASK_FIELDS = 5

_LEAST_SHARED_CELLS = 12_000  # A smaller search is done before another thread has woken.
_ROUNDING = 1e-13  # A gain below this share of the node's score is rounding error.
_NO_GAINS = np.empty((0, 0, 0))


class Kept(NamedTuple):
    """The histograms kept for subtraction, each of all columns, and which of those can still be split."""

    cells: np.ndarray  # int64 (n_slots, n_bins * lanes)
    is_splittable: np.ndarray  # bool (n_slots, n_columns)


NOTHING_KEPT = Kept(np.empty((0, 0), np.int64), np.empty((0, 0), np.bool_))


class Criteria(NamedTuple):
    """All that a search depends on, beside the nodes and their histograms."""

    rules: Rules
    scale: Scale
    monotone: np.ndarray  # int8 (n_columns,)
    penalties: np.ndarray  # float64 (n_columns,), or empty
    hessians_are_positive: bool  # If not, a column too light to split may be heavy enough in a child.


class Found(NamedTuple):
    """Candidates for the two nodes of each task, from each of several searchers of different columns."""

    tasks: np.ndarray
    candidates: np.ndarray  # CANDIDATE (n_searchers, n_tasks, 2)
    right_codes: np.ndarray  # uint16 (n_searchers, n_tasks, 2, any)


class SplitSearch:
    """Searches histograms on a few threads, and owns their workspaces."""

    def __init__(self, layout: BinLayout, is_sparse: bool, options: Options, n_threads: int) -> None:
        self._layout, self._is_sparse, self._n_threads = layout, is_sparse, n_threads
        sizes = np.diff(layout.offsets)
        n_codes, n_category_codes = int(sizes.max()), int(sizes.max(where=layout.is_categorical, initial=0))
        self._spaces = [
            (
                np.empty((2, n_codes * len(WIDE)), np.int64),
                np.empty((WORKSPACE_ROWS, n_codes + 8), np.int64),
                Categorical.of(options, n_category_codes) if n_category_codes else None,
            )
            for _ in range(n_threads)
        ]
        categorical = self._spaces[0][2]
        self._most_right_codes = categorical.most_right_codes() if categorical else 0

    def __call__(
        self,
        nodes: np.ndarray,
        tasks: np.ndarray,
        parts: np.ndarray,
        columns: np.ndarray,
        places: np.ndarray,
        criteria: Criteria,
        is_allowed: np.ndarray,
        kept: Kept = NOTHING_KEPT,
        column_gains: np.ndarray = _NO_GAINS,
    ) -> Found:
        """Search `columns`, whose cells start at `places` in `parts`: the histograms of the tasks' built nodes.

        Those nodes take their sums from the histograms. `is_allowed` is bool (n_tasks, 2, n_columns), or empty for
        no restriction. If `column_gains` has that shape, each column's best gain is written to it.
        """
        n_shares = self._n_threads if len(tasks) * parts.shape[2] > 2 * _LEAST_SHARED_CELLS else 1
        candidates = np.empty((n_shares, len(tasks), 2), CANDIDATE)
        right_codes = np.empty((n_shares, len(tasks), 2, self._most_right_codes), np.uint16)
        given = nodes, tasks, parts, columns, places, self._layout, self._is_sparse, criteria, is_allowed, kept

        def search(share: int) -> None:
            _search(*given, *self._spaces[share], share, candidates, right_codes, column_gains)

        _take_totals(nodes, tasks, parts, criteria.scale)
        run_in_threads(search, range(n_shares), n_shares)
        return Found(tasks, candidates, right_codes)


@kernel
def _take_totals(nodes: np.ndarray, tasks: np.ndarray, parts: np.ndarray, scale: Scale) -> None:
    for task in range(len(tasks)):
        total = (np.int64(0), np.int64(0), np.int64(0), np.int64(0))
        for part in range(len(parts)):
            total = plus(total, read_cell(parts[part, task], parts.shape[2] // len(scale.lanes) - 1, scale))
        built = nodes[tasks[task, BUILT]]
        set_units(built, total)
        if tasks[task, DERIVED] >= 0:  # News only to a voter, whose sums are those of its own rows.
            set_units(nodes[tasks[task, DERIVED]], minus(units_of(nodes[built.parent]), total))


@helper
def _gather(parts: np.ndarray, task: int, start: int, out: np.ndarray) -> None:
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


@helper
def _gain_floors(node: Any, rules: Rules, scale: Scale) -> tuple[float, float]:
    """The gain that rounding alone could give, and the least that is significant at the confidence level."""
    total = real_sums(units_of(node), scale, rules)
    dither = 8 * node.count / (scale.gradient_factor * scale.gradient_factor * (total[2] + rules.reg_lambda))
    noise = _ROUNDING * abs(score(total, (node.lower, node.upper), rules)) + dither
    if rules.confidence == 0:
        return noise, 0.0
    n = float(node.count)
    variance = (node.squares - total[0] * total[0] / n) / (n - 1) * n / total[2]
    return noise, rules.confidence * variance * n / (n - 1)


@kernel
def _search(
    nodes: np.ndarray,
    tasks: np.ndarray,
    parts: np.ndarray,
    columns: np.ndarray,
    places: np.ndarray,
    layout: BinLayout,
    is_sparse: bool,
    criteria: Criteria,
    is_allowed: np.ndarray,
    kept: Kept,
    spare: np.ndarray,
    numeric: np.ndarray,
    categorical: Categorical | None,
    share: int,
    candidates: np.ndarray,
    right_codes: np.ndarray,
    column_gains: np.ndarray,
) -> None:
    """One thread's share: a run of each task's columns. A column is merged, subtracted and searched while in cache."""
    rules, scale = criteria.rules, criteria.scale
    lanes, n_shares = len(scale.lanes), len(candidates)
    for t in range(len(tasks)):
        task = tasks[t]
        built_slot, parent_slot = task[BUILT_SLOT], task[PARENT_SLOT]
        n_sides = 1 if task[DERIVED] < 0 else 2
        floors = _gain_floors(nodes[task[BUILT]], rules, scale), _gain_floors(nodes[task[n_sides - 1]], rules, scale)
        clear_candidate(candidates[share, t, 0])
        clear_candidate(candidates[share, t, 1])
        run = (share + t) % n_shares  # Runs differ in cost, so they take turns.
        for j in range(len(columns) * run // n_shares, len(columns) * (run + 1) // n_shares):
            column = columns[j]
            if parent_slot >= 0 and not kept.is_splittable[parent_slot, column]:
                continue
            n_codes = layout.offsets[column + 1] - layout.offsets[column]
            start, size = layout.offsets[column] * lanes, n_codes * lanes
            built = kept.cells[built_slot, start : start + size] if built_slot >= 0 else spare[0, :size]
            _gather(parts, t, places[j] * lanes, built)
            if is_sparse:
                absent = minus(units_of(nodes[task[BUILT]]), sum_of_cells(built, 0, n_codes, scale))
                add_to_cell(built, layout.absent_codes[column], absent, scale)
            derived = spare[1, :size]
            if n_sides == 2:
                parent = kept.cells[parent_slot, start : start + size]
                _subtract(parent, built, task[KEEPS_DERIVED] != 0, derived)
                derived = parent if task[KEEPS_DERIVED] else derived

            for side in range(n_sides):
                node, cells = nodes[task[side]], derived if side else built
                if not node.is_open or (len(is_allowed) and not is_allowed[t, side, column]):
                    continue
                noise, least_gain = floors[side]
                raw_gain, which, length = 0.0, 0, 0
                if not layout.is_categorical[column]:
                    direction = criteria.monotone[column]
                    raw_gain, is_splittable, which, length = numeric_gain(
                        cells, node, direction, least_gain, rules, scale, numeric
                    )
                    slot = parent_slot if side else built_slot
                    if not is_splittable and slot >= 0 and criteria.hessians_are_positive:
                        kept.is_splittable[slot, column] = False
                elif categorical is not None:
                    raw_gain, which, length = categorical_gain(cells, node, least_gain, rules, scale, categorical)

                gain = raw_gain - criteria.penalties[column] if len(criteria.penalties) else raw_gain
                if not (gain > noise and gain >= rules.gamma and raw_gain >= least_gain):
                    continue
                if len(column_gains):
                    column_gains[t, side, column] = gain
                rank = gain
                if rules.temperature > 0:  # The greatest of these is a draw with odds exp(gain / temperature).
                    rank -= rules.temperature * math.log(-math.log(uniform(mix(node.key, SOFTMAX), column)))
                best = candidates[share, t, side]
                if rank > best.rank:
                    best.gain, best.rank, best.feature = gain, rank, column
                    if not layout.is_categorical[column]:
                        record_numeric(cells, node, raw_gain, which, length, scale, numeric, best)
                    elif categorical is not None:
                        record_categorical(n_codes, node, which, length, categorical, best, right_codes[share, t, side])
