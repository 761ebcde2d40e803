"""Which of a shard's rows are in which node."""

from typing import NamedTuple

import numpy as np
from numpy import uint64

from daskboost.intrinsics import permute8
from daskboost.jit import helper, kernel
from daskboost.randomness import uniform
from daskboost.shards.scratch import scratch

# The columns of a split table. A numeric split sends codes from 1 to CUT left. A categorical one has a CUT of -1
# and sends `right_codes[CODES_START:CODES_STOP]` right. A FEATURE of -1 marks a split that was tried and not kept.
NODE, FEATURE, CUT, MISSING_LEFT, CODES_START, CODES_STOP = range(6)
SPLIT_FIELDS = 6

_ENTRIES_PER_SEARCH = 16  # A binary search for one row costs about as much as marking this many entries.
_ROWS_PER_ERASURE = 32  # Clearing this many neighbours costs about as much as erasing one entry.


def _deal_of(sides: int) -> tuple[int, int]:
    """For eight rows whose bits in `sides` say "right": the order that `permute8` needs, and how many those are."""
    right = [row for row in range(8) if sides >> row & 1]
    order = [row for row in range(8) if row not in right] + right[::-1]
    return sum(row << 3 * place for place, row in enumerate(order)), len(right)


_DEALS = np.array([_deal_of(sides) for sides in range(256)], np.int32)


class Splits(NamedTuple):
    """A round's splits so far, for all outputs' trees. Nodes 0 to k - 1 are the roots of k trees.

    Split i makes nodes k + 2i (left) and k + 2i + 1.
    """

    table: np.ndarray  # int32 (n_splits, SPLIT_FIELDS)
    right_codes: np.ndarray  # uint16


class Columns(NamedTuple):
    """A shard's codes, for reading one column at a time. Sparse codes are XORed with their column's absent code."""

    codes: np.ndarray  # flat
    row_stride: int
    column_stride: int


class SparseIndex(NamedTuple):
    """What makes `Columns.codes` a CSC matrix."""

    starts: np.ndarray  # int64 (n_columns + 1,)
    rows: np.ndarray  # uint32
    absent_codes: np.ndarray


class Partition:
    """The nodes of one round's trees, as ranges of `order`: uint32 (n_outputs * n_rows,), each tree's rows in turn.

    Rows ascend within a node until it is split. Splits are applied lazily, when a step first needs their children.
    """

    def __init__(self, roots: np.ndarray) -> None:
        self.ranges = roots
        self._n_roots = len(roots)
        self.n_applied = 0

    def reserve(self, n_nodes: int) -> None:
        if n_nodes > len(self.ranges):
            ranges, self.ranges = self.ranges, np.empty((2 * n_nodes, 2), np.int64)
            self.ranges[: len(ranges)] = ranges

    def apply(self, splits: Splits, columns: Columns, index: SparseIndex | None, order: np.ndarray) -> None:
        n_splits = len(splits.table)
        if n_splits <= self.n_applied:
            return
        self.reserve(self._n_roots + 2 * n_splits)
        space = scratch.for_rows(len(order) // self._n_roots)
        apply_splits(
            splits.table[self.n_applied :],
            splits.right_codes,
            self._n_roots + 2 * self.n_applied,
            columns,
            index,
            order,
            self.ranges,
            space.rows,
            space.goes_right,
            space.column,
        )
        self.n_applied = n_splits


def whole_partition(order: np.ndarray, n_outputs: int) -> Partition:
    """Put every row in each root."""
    roots = np.empty((n_outputs, 2), np.int64)
    _fill_roots(order, roots)
    return Partition(roots)


def sampled_partitions(
    order: np.ndarray,
    gradients: np.ndarray,
    weights: np.ndarray,
    first_row: int,
    key: int,
    subsample: float,
    skip_zero_gradients: bool,
) -> list[Partition]:
    """Two partitions: the rows that the trees learn from, and the others, which are only scored."""
    roots = np.empty((2, len(gradients), 2), np.int64)
    spare = scratch.for_rows(gradients.shape[1]).rows
    _sample_roots(order, gradients, weights, first_row, key, subsample, skip_zero_gradients, spare, roots)
    return [Partition(roots[0]), Partition(roots[1])]


@kernel
def _fill_roots(order: np.ndarray, roots: np.ndarray) -> None:
    n_rows = len(order) // len(roots)
    for output in range(len(roots)):
        roots[output, 0], roots[output, 1] = output * n_rows, (output + 1) * n_rows
        rows = order[output * n_rows :]
        for row in range(n_rows):
            rows[row] = row


@kernel
def _sample_roots(
    order: np.ndarray,
    gradients: np.ndarray,
    weights: np.ndarray,
    first_row: int,
    key: int,
    subsample: float,
    skip_zero_gradients: bool,
    spare: np.ndarray,
    roots: np.ndarray,
) -> None:
    n_rows = gradients.shape[1]
    for output in range(len(gradients)):
        rows = order[output * n_rows : (output + 1) * n_rows]
        n_in = n_out = uint64(0)
        for row in range(n_rows):
            is_out = subsample < 1 and uniform(key, first_row + row) >= subsample
            if len(weights):
                is_out |= weights[row] == 0
            if skip_zero_gradients:
                is_out |= gradients[output, row, 0] == 0
            rows[n_in] = spare[n_out] = row
            n_in += uint64(not is_out)
            n_out += uint64(is_out)
        _copy(spare, rows[np.int64(n_in) :])
        roots[0, output, 0], roots[1, output, 1] = output * n_rows, (output + 1) * n_rows
        roots[0, output, 1] = roots[1, output, 0] = output * n_rows + np.int64(n_in)


@helper
def _copy(source: np.ndarray, target: np.ndarray) -> None:
    for i in range(len(target)):
        target[i] = source[i]


@helper
def _code(column: np.ndarray, row: int, stride: int, flip: int) -> np.uint64:
    return uint64(column[uint64(row) * uint64(stride)]) ^ uint64(flip)


@helper
def _divide(
    rows: np.ndarray,
    column: np.ndarray,
    stride: int,
    flip: int,
    split: np.ndarray,
    goes_right: np.ndarray,
    spare: np.ndarray,
) -> int:
    """Move the rows that go left to the front, in order and without branching on them. Returns their number."""
    is_categorical = split[CUT] < 0
    # Subtracting 1 wraps the missing code, 0, around to the far right.
    shift = uint64(1 - split[MISSING_LEFT])
    last_left = uint64(split[CUT]) - shift
    n_right, n_in_eights = 0, len(rows) // 8 * 8
    for start in range(0, n_in_eights, 8):
        sides = uint64(0)
        if is_categorical:
            for i in range(7, -1, -1):
                sides += sides + uint64(goes_right[_code(column, rows[uint64(start + i)], stride, flip)])
        else:
            for i in range(7, -1, -1):
                sides += sides + uint64(_code(column, rows[uint64(start + i)], stride, flip) - shift > last_left)
        permute8(rows, start, _DEALS[sides, 0], start - n_right, spare, n_right)
        n_right += _DEALS[sides, 1]
    for i in range(n_in_eights, len(rows)):
        row = rows[uint64(i)]
        code = _code(column, row, stride, flip)
        rows[uint64(i - n_right)] = spare[uint64(n_right)] = row
        n_right += goes_right[code] != 0 if is_categorical else code - shift > last_left
    _copy(spare, rows[len(rows) - n_right :])
    return len(rows) - n_right


@helper
def _spread(entry_rows: np.ndarray, entry_codes: np.ndarray, rows: np.ndarray, mask: int, column: np.ndarray) -> None:
    """Write a sparse column's codes for `rows` into the dense `column`; or with a mask of 0, erase them."""
    if len(entry_rows) < _ENTRIES_PER_SEARCH * len(rows):
        if mask == 0 and len(entry_rows) and entry_rows[-1] < _ROWS_PER_ERASURE * len(entry_rows):
            for row in range(entry_rows[-1] + 1):
                column[uint64(row)] = 0
            return
        for entry in range(len(entry_rows)):
            column[entry_rows[entry]] = entry_codes[entry] & mask
        return
    for row in rows:
        low, span = 0, len(entry_rows) * (mask != 0)
        while span > 1:
            half = span // 2
            low += half * (entry_rows[uint64(low + half)] <= row)
            span -= half
        column[row] = entry_codes[low] & mask if entry_rows[low] == row else 0


@kernel
def apply_splits(
    table: np.ndarray,
    right_codes: np.ndarray,
    first_child: int,
    columns: Columns,
    index: SparseIndex | None,
    order: np.ndarray,
    ranges: np.ndarray,
    spare: np.ndarray,
    goes_right: np.ndarray,
    dense_column: np.ndarray,
) -> None:
    for i in range(len(table)):
        split = table[i]
        start, stop = ranges[split[NODE], 0], ranges[split[NODE], 1]
        middle, feature = start, split[FEATURE]
        if feature >= 0 and start < stop:
            rows = order[start:stop]
            for position in range(split[CODES_START], split[CODES_STOP]):
                goes_right[right_codes[position]] = 1
            if index is None:
                column = columns.codes[feature * columns.column_stride :]
                if columns.row_stride == 1:  # Spelled apart, to lose the multiplication.
                    middle += _divide(rows, column, np.int64(1), 0, split, goes_right, spare)
                else:
                    middle += _divide(rows, column, columns.row_stride, 0, split, goes_right, spare)
            if index is not None:
                entry_rows = index.rows[index.starts[feature] : index.starts[feature + 1]]
                entry_codes = columns.codes[index.starts[feature] :]
                _spread(entry_rows, entry_codes, rows, 0xFFFF, dense_column)
                middle += _divide(rows, dense_column, 1, index.absent_codes[feature], split, goes_right, spare)
                _spread(entry_rows, entry_codes, rows, 0, dense_column)
            for position in range(split[CODES_START], split[CODES_STOP]):
                goes_right[right_codes[position]] = 0
        left = first_child + 2 * i
        ranges[left, 0], ranges[left, 1] = start, middle
        ranges[left + 1, 0], ranges[left + 1, 1] = middle, stop


@kernel
def add_to_leaves(
    order: np.ndarray, ranges: np.ndarray, leaves: np.ndarray, values: np.ndarray, margins: np.ndarray
) -> None:
    """Add ``values[i]`` to the margins of the rows in node ``leaves[i]``, unless that is -1."""
    for i in range(len(leaves)):
        if leaves[i] >= 0 and ranges[leaves[i], 0] < ranges[leaves[i], 1]:
            start, stop = ranges[leaves[i], 0], ranges[leaves[i], 1]
            target, value, rows = margins[start // margins.shape[1]], values[i], order[start:stop]
            for j in range(len(rows)):
                target[rows[j]] += value
