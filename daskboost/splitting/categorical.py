"""The best set of one column's categories in one node, by either method. Only the one in use is compiled."""

from typing import Any, NamedTuple, Self

import numpy as np

from daskboost.data.block import MISSING_CODE
from daskboost.histograms.fixed_point import FixedPoint
from daskboost.options import Options
from daskboost.runtime.jit import helper
from daskboost.splitting.categorical_shrunk import ShrunkWorkspace, record_shrunk, shrunk_gain
from daskboost.splitting.categorical_sorted import SortedWorkspace, record_sorted, sorted_gain
from daskboost.splitting.gain import SplitParams
from daskboost.splitting.records import ColumnSplit


class CategoricalWorkspace(NamedTuple):
    """One thread's workspace for the method in use. It has neither if no column is categorical."""

    shrunk: ShrunkWorkspace | None
    by_order: SortedWorkspace | None
    n_codes: int  # Of the widest categorical column.

    @classmethod
    def of(cls, options: Options, n_codes: int) -> Self:
        if not n_codes:
            return cls(None, None, 0)
        if options.cat_split == "sorted":
            return cls(None, SortedWorkspace.of(options, n_codes), n_codes)
        return cls(ShrunkWorkspace.of(n_codes), None, n_codes)

    def most_right_codes(self) -> int:
        return self.by_order.most_right_codes() if self.by_order else self.n_codes


# These take the two workspaces apart, since Numba drops a branch on None only where it tests an argument.


@helper
def categorical_gain(
    histogram: np.ndarray,
    node: Any,
    least_gain: float,
    params: SplitParams,
    scale: FixedPoint,
    shrunk: ShrunkWorkspace | None,
    by_order: SortedWorkspace | None,
) -> ColumnSplit:
    gain, end, length = 0.0, 0, 0
    if shrunk is not None:
        gain, end, length = shrunk_gain(histogram, node, least_gain, params, scale, shrunk)
    if by_order is not None:
        gain, end, length = sorted_gain(histogram, node, least_gain, params, scale, by_order)
    return ColumnSplit(gain, end, length)


@helper
def record_categorical(
    n_codes: int,
    node: Any,
    found: ColumnSplit,
    shrunk: ShrunkWorkspace | None,
    by_order: SortedWorkspace | None,
    out: Any,
    right_codes: np.ndarray,
) -> None:
    """Write the split that `categorical_gain` has just returned to the candidate `out` and to `right_codes`."""
    if shrunk is not None:
        record_shrunk(node, found.side, found.length, shrunk, out, right_codes)
    if by_order is not None:
        record_sorted(n_codes, node, found.side, found.length, by_order, out, right_codes)
    out.cut, out.missing_left = -1, right_codes[0] != MISSING_CODE
