"""The best set of one column's categories in one node, as FastTree finds it.

Categories, or bundles of them, are *units*. They are ordered by their Newton step and moved right one at a time, from
either end. All the rest stay left, with levels that training never saw. Missing values are a category like any other.
"""

from typing import Any, NamedTuple

import numpy as np

from daskboost.data.block import UNLISTED_CODE
from daskboost.histograms.fixed_point import FixedPoint, minus, plus, read_bin
from daskboost.options import Options
from daskboost.runtime.heap import pop, push
from daskboost.runtime.jit import helper
from daskboost.splitting.gain import SplitParams
from daskboost.splitting.records import IntSums, gain_of_moving, int_sums_of, real_sums, set_int_sums

_NO_BUNDLES, _AGGREGATE, _ADJACENT = range(3)
_SMALL_NODE_ROWS = 100  # Up to this many rows are too few to order categories by.
_N_CODES = 4  # The column of `SortedWorkspace.units` that follows the sums.


class SortedWorkspace(NamedTuple):
    """The options of the search, and one thread's workspace."""

    max_moved: int
    max_to_onehot: int
    max_groups: int
    bias: float
    bundling: int
    min_samples: int
    min_fraction: float
    units: np.ndarray  # int64 (n_codes, 5): sums, then the number of codes
    unit_of_code: np.ndarray  # int32, -1 for none
    moved: np.ndarray  # int32 (2, n_codes): the units in the order that they were moved, from each end
    steps: np.ndarray  # what units are ordered by
    keys: np.ndarray  # with `items`, a heap
    items: np.ndarray

    @classmethod
    def of(cls, options: Options, n_codes: int) -> "SortedWorkspace":
        return cls(
            options.max_cat_threshold,
            options.max_cat_to_onehot,
            options.max_cat_groups or 1,  # Bundling has no use for it, so workers are not sent it.
            float(options.cat_bias),
            ("none", "aggregate", "adjacent").index(options.cat_bundling),
            options.min_cat_samples,
            float(options.min_cat_fraction),
            np.empty((n_codes + 1, 5), np.int64),
            np.empty(n_codes, np.int32),
            np.empty((2, n_codes), np.int32),
            np.empty(n_codes),
            np.empty(n_codes),
            np.empty(n_codes, np.int64),
        )

    def most_right_codes(self) -> int:
        n_codes = len(self.unit_of_code)
        return n_codes if self.bundling else min(n_codes, self.max_moved)


@helper
def _sums_of(units: np.ndarray, unit: int) -> IntSums:
    return units[unit, 0], units[unit, 1], units[unit, 2], units[unit, 3]


@helper
def _set(units: np.ndarray, unit: int, sums: IntSums, n_codes: int) -> None:
    units[unit, 0], units[unit, 1], units[unit, 2], units[unit, 3] = sums
    units[unit, _N_CODES] = n_codes


@helper
def _form_units(
    histogram: np.ndarray,
    n_rows: int,
    bundling: int,
    params: SplitParams,
    scale: FixedPoint,
    space: SortedWorkspace,
) -> int:
    """Fill `units` and `unit_of_code`. Returns the number of units."""
    units, unit_of_code = space.units, space.unit_of_code
    n_codes = len(histogram) // len(scale.lanes)
    least = max(space.min_samples, space.min_fraction * n_rows) if bundling else params.min_child_samples
    nothing = (np.int64(0), np.int64(0), np.int64(0), np.int64(0))
    pending, n_pending, first_pending, n_units = nothing, 0, 0, 0
    is_pending = -2
    for code in range(n_codes + 1):
        target = -1  # The unit that the pending small categories join now.
        if code == n_codes:
            if bundling == _AGGREGATE and n_pending:
                target = n_units
        else:
            unit_of_code[code] = -1
            cell = read_bin(histogram, code, scale)
            if cell[2] == 0 or code == UNLISTED_CODE:
                continue
            if cell[2] >= least:
                _set(units, n_units, cell, 1)
                unit_of_code[code] = n_units
                n_units += 1
                if bundling == _ADJACENT and n_pending:
                    target = max(n_units - 2, 0)
            elif bundling:
                unit_of_code[code] = is_pending
                pending, n_pending = plus(pending, cell), n_pending + 1
                if bundling == _ADJACENT and pending[2] >= least:
                    target = n_units
        if target == n_units:
            _set(units, target, nothing, 0)
            n_units += 1
        if target >= 0:
            _set(units, target, plus(_sums_of(units, target), pending), units[target, _N_CODES] + n_pending)
            for earlier in range(first_pending, min(code + 1, n_codes)):
                if unit_of_code[earlier] == is_pending:
                    unit_of_code[earlier] = target
            pending, n_pending, first_pending = nothing, 0, code
    return n_units


@helper
def _select(n_units: int, sign: int, space: SortedWorkspace, chosen: np.ndarray) -> None:
    """Fill `chosen` with the units whose steps, times `sign`, are greatest: in that order, and by code among equals."""
    keys, items, size = space.keys, space.items, 0  # The last in line is on top, so most units cost one comparison.
    for unit in range(n_units):
        key = -sign * space.steps[unit]
        if size == len(chosen):
            if key >= keys[0]:
                continue
            pop(keys, items, size)
            size -= 1
        size = push(keys, items, size, key, -unit)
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
    """The best gain, and the end and the number of the units in `moved` that give it."""
    n_levels = len(histogram) // len(scale.lanes) - 2
    one_against_rest = node.count <= _SMALL_NODE_ROWS or n_levels < space.max_to_onehot
    n_units = _form_units(
        histogram, node.count, _NO_BUNDLES if one_against_rest else space.bundling, params, scale, space
    )
    best, best_end, best_length = 0.0, 0, 0
    if one_against_rest:
        for unit in range(n_units):
            gain = gain_of_moving(_sums_of(space.units, unit), node, least_gain, params, scale)
            if gain > best:
                best, best_length, space.moved[0, 0] = gain, 1, unit
        return best, 0, best_length

    for unit in range(n_units):
        gradient, _, denominator = real_sums(_sums_of(space.units, unit), scale, params)
        space.steps[unit] = -gradient / (denominator + space.bias) if denominator + space.bias > 0 else 0.0
    for end in range(2):
        moved = space.moved[end, : min(n_units, space.max_moved)]
        _select(n_units, 1 - 2 * end, space, moved)
        right, n_moved = (np.int64(0), np.int64(0), np.int64(0), np.int64(0)), 0
        quota, groups_left, rows_at_last_try = node.count // space.max_groups, space.max_groups - 1, 0
        for position in range(len(moved)):
            if n_moved >= space.max_moved:
                break
            unit = moved[position]
            right, n_moved = plus(right, _sums_of(space.units, unit)), n_moved + space.units[unit, _N_CODES]
            if space.bundling == _NO_BUNDLES:
                if right[2] < params.min_child_samples or right[2] - rows_at_last_try < quota:
                    continue
                rows_at_last_try, groups_left = right[2], groups_left - 1
                quota = (node.count - right[2]) // groups_left if groups_left > 0 else 0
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
        unit = space.moved[end, position]
        left = minus(left, _sums_of(space.units, unit))
        space.units[unit, _N_CODES] = -1  # Marks it as moved.
    set_int_sums(out, left)
    out.n_codes, out.reliability = 0, 1.0
    for code in range(n_codes):
        if space.unit_of_code[code] >= 0 and space.units[space.unit_of_code[code], _N_CODES] < 0:
            right_codes[out.n_codes] = code
            out.n_codes += 1
