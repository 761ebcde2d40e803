"""The best set of one column's categories in one node, by either method. Only the one in use is compiled."""

from typing import Any, NamedTuple

import numpy as np

from daskboost.data.block import MISSING_CODE
from daskboost.histograms.fixed_point import FixedPointScale
from daskboost.jit import helper
from daskboost.options import Options
from daskboost.splitting.categorical_shrunk import ShrunkWorkspace, record_shrunk, shrunk_gain
from daskboost.splitting.categorical_sorted import SortedWorkspace, record_sorted, sorted_gain
from daskboost.splitting.gain import SplitParams


class CategoricalWorkspace(NamedTuple):
    """One thread's workspace, for one of the methods."""

    shrunk: ShrunkWorkspace | None
    by_order: SortedWorkspace | None
    n_codes: int

    @classmethod
    def of(cls, options: Options, n_codes: int) -> "CategoricalWorkspace":
        """`options` must be resolved."""
        if options.cat_split == "sorted":
            return cls(None, SortedWorkspace.of(options, n_codes), n_codes)
        return cls(ShrunkWorkspace.of(n_codes), None, n_codes)

    def most_right_codes(self) -> int:
        return self.by_order.most_right_codes() if self.by_order else self.n_codes


@helper
def categorical_gain(
    histogram: np.ndarray,
    node: Any,
    least_gain: float,
    params: SplitParams,
    scale: FixedPointScale,
    space: CategoricalWorkspace,
) -> tuple[float, int, int]:
    """The best gain; from which end of their order categories move right for it, and how far."""
    return _gain(histogram, node, least_gain, params, scale, space.shrunk, space.by_order)


@helper
def record_categorical(
    n_codes: int, node: Any, end: int, length: int, space: CategoricalWorkspace, out: Any, right_codes: np.ndarray
) -> None:
    """Describe the split for which `categorical_gain` has just returned."""
    _record(n_codes, node, end, length, space.shrunk, space.by_order, out, right_codes)
    out.cut, out.missing_left = -1, right_codes[0] != MISSING_CODE


# Numba drops a branch on None only where it tests an argument.


@helper
def _gain(
    histogram: np.ndarray,
    node: Any,
    least_gain: float,
    params: SplitParams,
    scale: FixedPointScale,
    shrunk: ShrunkWorkspace | None,
    by_order: SortedWorkspace | None,
) -> tuple[float, int, int]:
    found = 0.0, 0, 0
    if shrunk is not None:
        found = shrunk_gain(histogram, node, least_gain, params, scale, shrunk)
    if by_order is not None:
        found = sorted_gain(histogram, node, least_gain, params, scale, by_order)
    return found


@helper
def _record(
    n_codes: int,
    node: Any,
    end: int,
    length: int,
    shrunk: ShrunkWorkspace | None,
    by_order: SortedWorkspace | None,
    out: Any,
    right_codes: np.ndarray,
) -> None:
    if shrunk is not None:
        record_shrunk(node, end, length, shrunk, out, right_codes)
    if by_order is not None:
        record_sorted(n_codes, node, end, length, by_order, out, right_codes)
