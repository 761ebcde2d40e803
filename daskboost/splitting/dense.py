"""Searching dense histograms."""

from typing import Any, NamedTuple

import numpy as np

from daskboost.histograms.dense import PartialHistogram, add_parts
from daskboost.histograms.fixed_point import NO_SUMS, plus, read_bin
from daskboost.runtime.jit import helper, subroutine
from daskboost.splitting.finder import SplitFinder, baseline_of, score_column, take_total
from daskboost.splitting.records import criteria_of


class CachedHistograms(NamedTuple):
    """The pool's dense histograms, each of all columns."""

    histograms: np.ndarray  # int64 (n_slots, n_bins * lanes)
    is_splittable: np.ndarray  # bool (n_slots, n_columns), as in `PoolSlots`.


@helper
def _subtract(parent: np.ndarray, child: np.ndarray, in_place: bool, spare: np.ndarray) -> None:
    if in_place:  # Spelled apart, since a loop whose arrays may be the same does not vectorise.
        for i in range(len(child)):
            parent[i] -= child[i]
    else:
        for i in range(len(child)):
            spare[i] = parent[i] - child[i]


@subroutine
def search_dense(
    histogram: PartialHistogram,
    has_total: bool,
    task: Any,
    position: int,
    cached: CachedHistograms,
    finder: SplitFinder,
) -> None:
    """Improve the candidates of a task's nodes, at `position` and the next, from some columns of the built one.

    With `has_total`, the histogram's last bin is its total, which the nodes take first. Each column is added up,
    subtracted and searched while it is in the processor's cache.
    """
    nodes, offsets, spare = finder.nodes, finder.layout.offsets, finder.workspace.histograms
    criteria = criteria_of(nodes[task.built], finder.criteria)
    params, scale, parts = criteria.params, criteria.scale, histogram.parts
    built_slot, parent_slot, lanes = task.built_slot, task.parent_slot, len(scale.lanes)
    if has_total:  # Threads that search other columns of the node write the same sums.
        total = NO_SUMS
        for part in range(len(parts)):
            total = plus(total, read_bin(parts[part, histogram.position], parts.shape[2] // lanes - 1, scale))
        take_total(nodes, task, total)
    n_sides = 1 if task.derived < 0 else 2
    siblings = task.built, task.built if task.derived < 0 else task.derived
    baselines = baseline_of(nodes[siblings[0]], params, scale), baseline_of(nodes[siblings[1]], params, scale)
    for j in range(len(histogram.columns)):
        column = histogram.columns[j]
        if column < 0 or (parent_slot >= 0 and not cached.is_splittable[parent_slot, column]):
            continue
        start, size = offsets[column] * lanes, (offsets[column + 1] - offsets[column]) * lanes
        built = parts[0, histogram.position, histogram.starts[j] * lanes :][:size]
        if built_slot >= 0 or len(parts) > 1:
            built = cached.histograms[built_slot, start : start + size] if built_slot >= 0 else spare[0, :size]
            add_parts(histogram, histogram.starts[j] * lanes, built)
        derived = spare[1, :size]
        if n_sides == 2:
            parent = cached.histograms[parent_slot, start : start + size]
            _subtract(parent, built, task.keeps_derived != 0, derived)
            derived = parent if task.keeps_derived else derived

        for side in range(n_sides):
            node, own, slot = nodes[siblings[side]], derived if side else built, parent_slot if side else built_slot
            if not node.is_open or (finder.is_allowed.shape[1] and not finder.is_allowed[position + side, column]):
                continue
            is_splittable = score_column(own, column, node, baselines[side], position + side, finder)
            if not is_splittable and slot >= 0 and criteria.may_skip_columns:
                cached.is_splittable[slot, column] = False
