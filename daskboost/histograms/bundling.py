"""Bundling columns of few codes, so that one histogram update serves several.

A bundle's code is its members' codes read as the digits of one number. Its histogram is their joint one, from which
each member's own is summed, exactly, before the search. So bundling never changes a tree.
"""

from typing import NamedTuple, Self

import numpy as np

from daskboost.data.block import BinLayout
from daskboost.data.ragged import starts_of
from daskboost.histograms.fixed_point import NO_SUMS, FixedPoint, plus, read_lanes, write_lanes
from daskboost.runtime.jit import helper, kernel

MOST_JOINT_CODES = 256
_LEAST_SAVING = 0.05  # Saving a smaller share of the columns does not repay a new copy of the codes.
_MOST_MEMBERS = 9  # Constant columns add no codes, so their number needs a bound of its own.

# A column's code is ``joint // unit % base + lowest``, where joint is its bundle's code.
DIGIT = np.dtype(
    [
        ("bundle", np.int32),
        ("unit", np.int32),
        ("base", np.int32),
        ("lowest", np.int32),  # Most columns have no missing value, and so need no digit for code 0.
        ("n_joint", np.int32),  # The number of the bundle's codes, or 0 if the column is alone in it.
    ]
)


class Bundling(NamedTuple):
    """Bundle b has the columns ``members[starts[b] : starts[b + 1]]``, the highest digit first."""

    starts: np.ndarray  # int64 (n_bundles + 1,)
    members: np.ndarray  # int64 (n_columns,)
    offsets: np.ndarray  # int64 (n_bundles + 1,): where each bundle starts in a histogram of all.
    digits: np.ndarray  # DIGIT (n_columns,), by column.

    @classmethod
    def none(cls, layout: BinLayout) -> Self:
        """Leave each column alone in a bundle."""
        digits = np.zeros(len(layout.offsets) - 1, DIGIT)
        digits["bundle"], digits["unit"], digits["base"] = np.arange(len(digits)), 1, np.diff(layout.offsets)
        return cls(np.arange(len(digits) + 1), np.arange(len(digits)), layout.offsets, digits)

    @classmethod
    def of(cls, layout: BinLayout, lowest: np.ndarray, most_codes: int) -> Self | None:
        """Bundle columns up to `most_codes` joint codes, given each one's `lowest` code. None if it saves little."""
        sizes = np.diff(layout.offsets)
        groups = _group(sizes - lowest, most_codes)
        if sum(len(group) - 1 for group in groups) < _LEAST_SAVING * len(sizes):
            return None
        bundled = np.array([column for group in groups for column in group], np.int64)
        lone = np.delete(np.arange(len(sizes)), bundled)
        members, digits = np.concatenate([lone, bundled]), cls.none(layout).digits
        starts = starts_of(np.concatenate([np.ones_like(lone), [len(group) for group in groups]]))
        digits["bundle"][members] = np.repeat(np.arange(len(starts) - 1), np.diff(starts))
        digits["lowest"][bundled], digits["base"][bundled] = lowest[bundled], (sizes - lowest)[bundled]
        for group in groups:
            products = np.cumprod(digits["base"][group[::-1]])[::-1]
            digits["unit"][group], digits["n_joint"][group] = np.append(products[1:], 1), products[0]
        n_codes = np.multiply.reduceat(digits["base"][members], starts[:-1], dtype=np.int64)
        return cls(starts, members, starts_of(n_codes), digits)

    @property
    def n_bundles(self) -> int:
        return len(self.starts) - 1


def _group(bases: np.ndarray, most_codes: int) -> list[list[int]]:
    """Join the widest column that is left to the narrowest ones. Only groups of several are returned."""
    narrow = np.flatnonzero(bases <= most_codes)
    waiting, widths = narrow[np.argsort(bases[narrow], kind="stable")].tolist(), bases.tolist()
    groups, first = [], 0
    while first < len(waiting):
        widest, start = waiting.pop(), first
        n_codes = widths[widest]
        while first < min(len(waiting), start + _MOST_MEMBERS - 1) and n_codes * widths[waiting[first]] <= most_codes:
            n_codes, first = n_codes * widths[waiting[first]], first + 1
        if first > start:
            groups.append([*waiting[start:first], widest])
    return groups


def bundle_codes(by_column: np.ndarray, bundling: Bundling) -> np.ndarray:
    """Turn codes of shape (n_columns, n_rows) into codes of shape (n_bundles, n_rows)."""
    joint = np.zeros((bundling.n_bundles, by_column.shape[1]), by_column.dtype)
    _add_digits(by_column, bundling.digits, joint)
    return joint


@kernel
def _add_digits(by_column: np.ndarray, digits: np.ndarray, joint: np.ndarray) -> None:
    for column in range(len(digits)):
        source, target = by_column[column], joint[digits[column].bundle]
        unit, lowest = digits[column].unit, digits[column].lowest
        for row in range(len(source)):
            target[row] += (source[row] - lowest) * unit


def unbundle_codes(joint: np.ndarray, bundling: Bundling) -> np.ndarray:
    """Turn codes of shape (n_rows, n_bundles) back into codes of shape (n_rows, n_columns)."""
    codes = joint.take(bundling.digits["bundle"], axis=1)
    for column in np.flatnonzero(bundling.digits["n_joint"]):
        digit = bundling.digits[column]
        codes[:, column] = codes[:, column] // digit["unit"] % digit["base"] + digit["lowest"]
    return codes


@helper
def unbundle(
    joint: np.ndarray,
    members: np.ndarray,
    digits: np.ndarray,
    scale: FixedPoint,
    out: np.ndarray,
    starts: np.ndarray,
) -> None:
    """Write the histograms of a bundle's members to `out`, and the bins at which they start and end to `starts`.

    It uses up `joint`, which is the bundle's own histogram.
    """
    start = starts[0] = 0
    for member in range(len(members)):
        column = members[member]
        unit, lowest = np.int64(digits[column].unit), np.int64(digits[column].lowest)
        for code in range(lowest + digits[column].base):
            total = NO_SUMS
            for i in range(unit if code >= lowest else 0):
                lanes = read_lanes(joint, (code - lowest) * unit + i, scale)
                total = plus(total, lanes)
                if code > lowest:  # Folding this digit away leaves the joint histogram of the other members.
                    write_lanes(joint, i, plus(read_lanes(joint, i, scale), lanes), scale)
            write_lanes(out, start, total, scale)
            start += 1
        starts[member + 1] = start
