"""The best set of one column's categories in one node, by either method. Only the one in use is compiled."""

from typing import Any, NamedTuple

import numpy as np

from daskboost.data.block import MISSING_CODE
from daskboost.growth.gain import Rules
from daskboost.growth.shrunk_categories import Shrunk, record_shrunk, shrunk_gain
from daskboost.growth.sorted_categories import Sorted, record_sorted, sorted_gain
from daskboost.jit import helper
from daskboost.options import Options
from daskboost.shards.cells import Scale


class Categorical(NamedTuple):
    """One thread's workspace, for one of the methods."""

    shrunk: Shrunk | None
    by_order: Sorted | None
    n_codes: int

    @classmethod
    def of(cls, options: Options, n_codes: int) -> "Categorical":
        """`options` must be resolved."""
        if options.cat_split == "sorted":
            return cls(None, Sorted.of(options, n_codes), n_codes)
        return cls(Shrunk.of(n_codes), None, n_codes)

    def most_right_codes(self) -> int:
        return self.by_order.most_right_codes() if self.by_order else self.n_codes


@helper
def categorical_gain(
    cells: np.ndarray, node: Any, least_gain: float, rules: Rules, scale: Scale, space: Categorical
) -> tuple[float, int, int]:
    """The best gain; from which end of their order categories move right for it, and how far."""
    return _gain(cells, node, least_gain, rules, scale, space.shrunk, space.by_order)


@helper
def record_categorical(
    n_codes: int, node: Any, end: int, length: int, space: Categorical, out: Any, right_codes: np.ndarray
) -> None:
    """Describe the split for which `categorical_gain` has just returned."""
    _record(n_codes, node, end, length, space.shrunk, space.by_order, out, right_codes)
    out.cut, out.missing_left = -1, right_codes[0] != MISSING_CODE


# Numba drops a branch on None only where it tests an argument.


@helper
def _gain(
    cells: np.ndarray,
    node: Any,
    least_gain: float,
    rules: Rules,
    scale: Scale,
    shrunk: Shrunk | None,
    by_order: Sorted | None,
) -> tuple[float, int, int]:
    found = 0.0, 0, 0
    if shrunk is not None:
        found = shrunk_gain(cells, node, least_gain, rules, scale, shrunk)
    if by_order is not None:
        found = sorted_gain(cells, node, least_gain, rules, scale, by_order)
    return found


@helper
def _record(
    n_codes: int,
    node: Any,
    end: int,
    length: int,
    shrunk: Shrunk | None,
    by_order: Sorted | None,
    out: Any,
    right_codes: np.ndarray,
) -> None:
    if shrunk is not None:
        record_shrunk(node, end, length, shrunk, out, right_codes)
    if by_order is not None:
        record_sorted(n_codes, node, end, length, by_order, out, right_codes)
