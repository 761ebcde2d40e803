"""The best set of one column's categories in one node, as FastTree finds it.

A *group* is one category, or several rare ones that `cat_bundling` joins. Groups are ordered by their Newton step and
moved right one at a time, from either end. All the rest stay left, with levels that training never saw. Missing values
are a category like any other.
"""

from typing import Any, NamedTuple

import numpy as np

from daskboost.data.block import UNLISTED_CODE
from daskboost.histograms.fixed_point import FixedPoint, minus, plus, read_bin
from daskboost.options import Options
from daskboost.runtime.heap import pop, push
from daskboost.runtime.jit import helper
from daskboost.splitting.categorical_shrunk import count_of
from daskboost.splitting.gain import SplitParams
from daskboost.splitting.records import (
    SUM_FIELDS,
    IntSums,
    gain_of_moving,
    int_sums_of,
    real_sums,
    set_int_sums,
)

_NO_GROUPING, _AGGREGATE, _ADJACENT = range(3)
_SMALL_NODE_ROWS = 100  # Up to this many rows are too few to order categories by.
_GROUP = np.dtype([(name, np.int64) for name in (*SUM_FIELDS, "n_codes")], align=True)


class SortedWorkspace(NamedTuple):
    """The options of the search, and one thread's workspace."""

    max_moved: int
    max_to_onehot: int
    max_tries: int
    bias: float
    grouping: int
    min_samples: int
    min_fraction: float
    groups: np.ndarray  # _GROUP (n_codes + 1,)
    group_of_code: np.ndarray  # int32, -1 for none
    moved: np.ndarray  # int32 (2, n_codes): the groups in the order that they were moved, from each end
    steps: np.ndarray  # what groups are ordered by
    keys: np.ndarray  # with `items`, a heap
    items: np.ndarray

    @classmethod
    def of(cls, options: Options, n_codes: int) -> SortedWorkspace:
        return cls(
            max_moved=options.max_cat_threshold,
            max_to_onehot=options.max_cat_to_onehot,
            max_tries=options.max_cat_groups or 1,  # Grouping has no use for it, so workers are not sent it.
            bias=float(options.cat_bias),
            grouping=("none", "aggregate", "adjacent").index(options.cat_bundling),
            min_samples=options.min_cat_samples,
            min_fraction=float(options.min_cat_fraction),
            groups=np.empty(n_codes + 1, _GROUP),
            group_of_code=np.empty(n_codes, np.int32),
            moved=np.empty((2, n_codes), np.int32),
            steps=np.empty(n_codes),
            keys=np.empty(n_codes),
            items=np.empty(n_codes, np.int64),
        )

    def most_right_codes(self) -> int:
        n_codes = len(self.group_of_code)
        return n_codes if self.grouping else min(n_codes, self.max_moved)


@helper
def _set(group: Any, sums: IntSums, n_codes: int) -> None:
    set_int_sums(group, sums)
    group.n_codes = n_codes


@helper
def _form_groups(
    histogram: np.ndarray,
    n_rows: int,
    grouping: int,
    params: SplitParams,
    scale: FixedPoint,
    space: SortedWorkspace,
) -> int:
    """Fill the workspace's `groups` and `group_of_code` from one column's bins, and return the number of groups."""
    groups, group_of_code = space.groups, space.group_of_code
    n_codes = len(histogram) // len(scale.lanes)
    least = max(space.min_samples, space.min_fraction * n_rows) if grouping else params.min_child_samples
    nothing = (np.int64(0), np.int64(0), np.int64(0), np.int64(0))
    pending, n_pending, first_pending, n_groups = nothing, 0, 0, 0
    is_pending = -2
    for code in range(n_codes + 1):
        target = -1  # The group that the pending small categories join now.
        if code == n_codes:
            if grouping == _AGGREGATE and n_pending:
                target = n_groups
        else:
            group_of_code[code] = -1
            sums = read_bin(histogram, code, scale)
            if count_of(sums) == 0 or code == UNLISTED_CODE:
                continue
            if count_of(sums) >= least:
                _set(groups[n_groups], sums, 1)
                group_of_code[code] = n_groups
                n_groups += 1
                if grouping == _ADJACENT and n_pending:
                    target = max(n_groups - 2, 0)
            elif grouping:
                group_of_code[code] = is_pending
                pending, n_pending = plus(pending, sums), n_pending + 1
                if grouping == _ADJACENT and count_of(pending) >= least:
                    target = n_groups
        if target == n_groups:
            _set(groups[target], nothing, 0)
            n_groups += 1
        if target >= 0:
            _set(groups[target], plus(int_sums_of(groups[target]), pending), groups[target].n_codes + n_pending)
            for earlier in range(first_pending, min(code + 1, n_codes)):
                if group_of_code[earlier] == is_pending:
                    group_of_code[earlier] = target
            pending, n_pending, first_pending = nothing, 0, code
    return n_groups


@helper
def _select(n_groups: int, sign: int, space: SortedWorkspace, chosen: np.ndarray) -> None:
    """Fill `chosen` with the groups whose steps, times `sign`, are greatest: in that order, and by code if equal."""
    keys, items, size = space.keys, space.items, 0  # The last in line is on top, so most cost one comparison.
    for group in range(n_groups):
        key = -sign * space.steps[group]
        if size == len(chosen):
            if key >= keys[0]:
                continue
            pop(keys, items, size)
            size -= 1
        size = push(keys, items, size, key, -group)
    for place in range(size, 0, -1):
        chosen[place - 1] = -pop(keys, items, place)


@helper
def sorted_gain(
    histogram: np.ndarray,
    node: Any,
    least_gain: float,
    params: SplitParams,
    scale: FixedPoint,
    space: SortedWorkspace,
) -> tuple[float, int, int]:
    """Return the best gain, and the end and the number of the groups in `moved` that give it."""
    n_levels = len(histogram) // len(scale.lanes) - 2
    one_against_rest = node.count <= _SMALL_NODE_ROWS or n_levels < space.max_to_onehot
    n_groups = _form_groups(
        histogram, node.count, _NO_GROUPING if one_against_rest else space.grouping, params, scale, space
    )
    best, best_end, best_length = 0.0, 0, 0
    if one_against_rest:
        for group in range(n_groups):
            gain = gain_of_moving(int_sums_of(space.groups[group]), node, least_gain, params, scale)
            if gain > best:
                best, best_length, space.moved[0, 0] = gain, 1, group
        return best, 0, best_length

    for group in range(n_groups):
        gradient, _, denominator = real_sums(int_sums_of(space.groups[group]), scale, params)
        space.steps[group] = -gradient / (denominator + space.bias) if denominator + space.bias > 0 else 0.0
    for end in range(2):
        moved = space.moved[end, : min(n_groups, space.max_moved)]
        _select(n_groups, 1 - 2 * end, space, moved)
        right, n_moved = (np.int64(0), np.int64(0), np.int64(0), np.int64(0)), 0
        quota, tries_left, rows_at_last_try = node.count // space.max_tries, space.max_tries - 1, 0
        for position in range(len(moved)):
            if n_moved >= space.max_moved:
                break
            group = moved[position]
            right, n_moved = plus(right, int_sums_of(space.groups[group])), n_moved + space.groups[group].n_codes
            if space.grouping == _NO_GROUPING:
                if count_of(right) < params.min_child_samples or count_of(right) - rows_at_last_try < quota:
                    continue
                rows_at_last_try, tries_left = count_of(right), tries_left - 1
                quota = (node.count - count_of(right)) // tries_left if tries_left > 0 else 0
            gain = gain_of_moving(right, node, least_gain, params, scale)
            if gain > best:
                best, best_end, best_length = gain, end, position + 1
    return best, best_end, best_length


@helper
def record_sorted(
    n_codes: int, node: Any, end: int, length: int, space: SortedWorkspace, out: Any, right_codes: np.ndarray
) -> None:
    """Describe the split for which `sorted_gain` has just returned."""
    left = int_sums_of(node)
    for position in range(length):
        group = space.moved[end, position]
        left = minus(left, int_sums_of(space.groups[group]))
        space.groups[group].n_codes = -1  # Marks it as moved.
    set_int_sums(out, left)
    out.n_codes, out.reliability = 0, 1.0
    for code in range(n_codes):
        if space.group_of_code[code] >= 0 and space.groups[space.group_of_code[code]].n_codes < 0:
            right_codes[out.n_codes] = code
            out.n_codes += 1
