"""Merging columns of few codes, so that one histogram update serves several.

A group's code is its members' codes read as the digits of one number. Its histogram is their joint one, from which
each member's own is summed, exactly, before the search. So merging never changes a tree.
"""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
from numpy import uint64

from daskboost.data.block import BinLayout
from daskboost.data.ragged import starts_of
from daskboost.histograms.fixed_point import NO_SUMS, FixedPointScale, plus, read_lanes, write_lanes
from daskboost.jit import helper, kernel

MOST_JOINT_CODES = 256
_LEAST_SAVING = 0.05  # of the columns: less does not repay a new copy of the codes
_ROWS_AT_ONCE = 256


class Bundling(NamedTuple):
    """Group g has the columns ``members[starts[g] : starts[g + 1]]``, the highest digit first."""

    starts: np.ndarray  # int64 (n_groups + 1,)
    members: np.ndarray  # int64 (n_columns,)
    lowest: np.ndarray  # int64, as `members`: the code that is digit 0. Most columns have no missing value.
    places: np.ndarray  # int64 (n_columns + 1,): where the members' cells start, if they are laid out in this order
    offsets: np.ndarray  # int64 (n_groups + 1,): where the groups' cells do

    @classmethod
    def of(cls, layout: BinLayout, lowest: np.ndarray, most_codes: int) -> Self:
        """`lowest` has each column's least code. No group of several has more than `most_codes`."""
        sizes = np.diff(layout.offsets)
        groups = _group(sizes - lowest, most_codes)
        if sum(len(group) - 1 for group in groups) < _LEAST_SAVING * len(sizes):
            groups = []
        merged = np.array([column for group in groups for column in group], np.int64)
        lone = np.delete(np.arange(len(sizes)), merged)
        members = np.concatenate([lone, merged])
        starts = starts_of(np.concatenate([np.ones_like(lone), np.array(list(map(len, groups)), np.int64)]))
        lowest = np.concatenate([np.zeros_like(lone), lowest[merged]])
        n_codes = np.multiply.reduceat(sizes[members] - lowest, starts[:-1])
        return cls(starts, members, lowest, starts_of(sizes[members]), starts_of(n_codes))

    @property
    def merges(self) -> bool:
        return len(self.starts) <= len(self.members)


def _group(n_digits: np.ndarray, most_codes: int) -> Sequence[list[int]]:
    """Join the widest column that is left to the narrowest ones. Returns only groups of several."""
    narrow = np.flatnonzero(n_digits <= most_codes)
    waiting, widths = narrow[np.argsort(n_digits[narrow], kind="stable")].tolist(), n_digits.tolist()
    groups, first = [], 0
    while first < len(waiting):
        widest, start = waiting.pop(), first
        n_codes = widths[widest]
        # Constant columns add no codes, so their number needs a bound of its own.
        while first < min(len(waiting), start + 8) and n_codes * widths[waiting[first]] <= most_codes:
            n_codes, first = n_codes * widths[waiting[first]], first + 1
        if first > start:
            groups.append([*waiting[start:first], widest])
    return groups


def bundled_codes(by_column: np.ndarray, bundling: Bundling) -> np.ndarray:
    """The groups' codes, row by row."""
    out = np.empty((by_column.shape[1], len(bundling.starts) - 1), by_column.dtype)
    _merge(by_column, bundling, np.empty(_ROWS_AT_ONCE, by_column.dtype), out)
    return out


@kernel
def _merge(by_column: np.ndarray, bundling: Bundling, joint: np.ndarray, out: np.ndarray) -> None:
    flat, width = out.reshape(-1), out.shape[1]
    for start in range(0, len(out), len(joint)):
        n_rows = min(len(joint), len(out) - start)
        for group in range(width):
            for m in range(bundling.starts[group], bundling.starts[group + 1]):
                source, lowest = by_column[bundling.members[m], start:], bundling.lowest[m]
                base = (bundling.places[m + 1] - bundling.places[m] - lowest) * (m > bundling.starts[group])
                for i in range(n_rows):
                    joint[i] = joint[i] * base + source[i] - lowest
            target = flat[start * width + group :]
            for i in range(n_rows):
                target[uint64(i * width)] = joint[i]


@helper
def unbundle(joint: np.ndarray, bundling: Bundling, group: int, scale: FixedPointScale, out: np.ndarray) -> None:
    """Write the members' cells to `out`, from the group's first. It uses up `joint`, the group's own cells."""
    n_cells, first = bundling.offsets[group + 1] - bundling.offsets[group], bundling.starts[group]
    for m in range(first, bundling.starts[group + 1]):
        place, lowest = bundling.places[m] - bundling.places[first], bundling.lowest[m]
        n_codes = bundling.places[m + 1] - bundling.places[m]
        n_cells //= n_codes - lowest
        for code in range(n_codes):
            total = NO_SUMS
            for i in range(n_cells if code >= lowest else 0):
                lanes = read_lanes(joint, (code - lowest) * n_cells + i, scale)
                total = plus(total, lanes)
                if code > lowest:  # Folding this digit away leaves the joint cells of the other members.
                    write_lanes(joint, i, plus(read_lanes(joint, i, scale), lanes), scale)
            write_lanes(out, place + code, total, scale)
