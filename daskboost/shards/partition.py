"""Which of a shard's rows are in which node.

A shard's `order` is uint32 (n_outputs * n_rows,), and holds the rows of each tree in turn. A node is a range of it.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy import uint64

from daskboost.data.block import MAX_BLOCK_ROWS
from daskboost.histograms.bundling import MOST_JOINT_CODES
from daskboost.histograms.fixed_point import FixedPoint, pack_rows
from daskboost.histograms.shard_view import INT64S, SHARD_VIEW, UINT32S, view_at
from daskboost.runtime.intrinsics import array_at, permute8
from daskboost.runtime.jit import helper, kernel, subroutine
from daskboost.runtime.randomness import uniform
from daskboost.runtime.scratch import thread_scratch

SPLIT = np.dtype(
    [
        ("node", np.int32),
        ("feature", np.int32),  # -1 marks a split that was tried and not kept.
        ("cut", np.int32),  # A numeric split sends codes from 1 to this left. It is -1 in a categorical split.
        ("missing_left", np.int32),
        ("codes_start", np.int32),  # A categorical split sends this range of `right_codes` right.
        ("n_codes", np.int32),
    ]
)

_MAX_CODES = 2**16
_ENTRIES_PER_SEARCH = 16  # A binary search for one row costs about as much as marking this many entries.
_ROWS_PER_ERASURE = 32  # Clearing this many neighbours costs about as much as erasing one entry.


def _permutation_for(sides: int) -> tuple[int, int]:
    """For eight rows whose bits in `sides` say "right", return the order that `permute8` needs and their number."""
    right = [row for row in range(8) if sides >> row & 1]
    order = [row for row in range(8) if row not in right] + right[::-1]
    return sum(row << 3 * place for place, row in enumerate(order)), len(right)


_PERMUTATIONS = np.array([_permutation_for(sides) for sides in range(256)], np.int32)


class PartitionScratch(NamedTuple):
    """Kernels leave `goes_right` and `column` all zero, as they found them."""

    rows: np.ndarray  # uint32 (n_rows,): those that go right, until the left ones are in place.
    goes_right: np.ndarray  # uint8, by code.
    joint_goes_right: np.ndarray  # uint8, by the code of a bundle.
    column: np.ndarray  # uint16 (n_rows,): one sparse column, spread out.

    @classmethod
    def _allocate(cls, n_rows: int) -> PartitionScratch:
        goes_right, joint_goes_right = np.zeros(_MAX_CODES, np.uint8), np.zeros(MOST_JOINT_CODES, np.uint8)
        return cls(np.empty(n_rows, np.uint32), goes_right, joint_goes_right, np.zeros(n_rows, np.uint16))

    @classmethod
    def of_thread(cls, n_rows: int) -> PartitionScratch:
        """Return this thread's scratch, with room for at least `n_rows`."""
        return thread_scratch("partition", max(n_rows, MAX_BLOCK_ROWS), cls._allocate)


class Splits(NamedTuple):
    """A round's splits so far, for all outputs' trees.

    Nodes 0 to k - 1 are the roots of k trees. Split i makes nodes k + 2i, on the left, and k + 2i + 1.
    """

    table: np.ndarray  # SPLIT (n_splits,)
    right_codes: np.ndarray  # uint16


NO_SPLITS = Splits(np.empty(0, SPLIT), np.empty(0, np.uint16))


class CodeFormat(NamedTuple):
    """How to read a column from the shards of one data set. Exactly one of the last two is given."""

    code_type: np.ndarray  # An empty array with the dtype of `by_column`.
    digits: np.ndarray | None  # For dense codes: where each column is in its bundle.
    absent_codes: np.ndarray | None  # For sparse codes.


class Partition:
    """The nodes that some of a shard's rows are in. Splits are applied lazily, when a step first needs their children.

    Kernels reach it and the shard's arrays through `view`, a `SHARD_VIEW` record that lies at `address`.
    """

    def __init__(self, n_roots: int) -> None:
        records = np.zeros(1, SHARD_VIEW)
        self.view, self.address = records[0], records.ctypes.data
        self.ranges = np.empty((0, 2), np.int64)  # The start and stop of each node in `order`.
        self._n_roots = n_roots
        self.reserve(NO_SPLITS)

    def reserve(self, splits: Splits) -> None:
        """Make room for the nodes of as many splits as these."""
        n_nodes = self._n_roots + 2 * len(splits.table)
        if n_nodes > len(self.ranges):
            ranges, self.ranges = self.ranges, np.empty((max(n_nodes, 2 * len(self.ranges)), 2), np.int64)
            self.ranges[: len(ranges)] = ranges
            self.view["n_nodes"], self.view["ranges"] = len(self.ranges), self.ranges.ctypes.data


class RowSampling(NamedTuple):
    """Which rows a round's trees learn from. Those of weight zero never take part."""

    key: int
    subsample: float
    skips_zero_gradients: bool


@kernel
def fill_roots(address: int) -> None:
    """Start a partition afresh, with every row in each root."""
    shard = view_at(address)
    order, ranges = _arrays_of(shard)
    shard.n_applied = shard.is_packed = 0
    for output in range(shard.n_outputs):
        ranges[output, 0], ranges[output, 1] = output * shard.n_rows, (output + 1) * shard.n_rows
        rows = order[output * shard.n_rows :]
        for row in range(shard.n_rows):
            rows[row] = row


@kernel
def sample_roots(
    sampled_address: int,
    others_address: int,
    gradients: np.ndarray,
    weights: np.ndarray,
    labels: np.ndarray,
    sampling: RowSampling,
    spare: np.ndarray,
) -> None:
    """Start two partitions afresh: of the rows that the trees learn from, and of the others, which are only scored.

    `gradients` is float32 (n_outputs, n_rows, 2), and `weights` may be empty. `labels` is (n_outputs, n_rows), with NaN
    for the targets that a row lacks, or is empty.
    """
    sampled, others = view_at(sampled_address), view_at(others_address)
    (order, ranges), other_ranges = _arrays_of(sampled), _arrays_of(others)[1]
    sampled.n_applied = sampled.is_packed = others.n_applied = 0
    n_rows, first_row = sampled.n_rows, sampled.first_row
    for output in range(len(gradients)):
        rows = order[output * n_rows : (output + 1) * n_rows]
        n_in = n_out = uint64(0)
        for row in range(n_rows):
            is_out = sampling.subsample < 1 and uniform(sampling.key, first_row + row) >= sampling.subsample
            if len(weights):
                is_out |= weights[row] == 0
            if len(labels):
                is_out |= np.isnan(labels[output, row])
            if sampling.skips_zero_gradients:
                is_out |= gradients[output, row, 0] == 0
            rows[n_in] = spare[n_out] = row
            n_in += uint64(not is_out)
            n_out += uint64(is_out)
        _copy(spare, rows[np.int64(n_in) :])
        ranges[output, 0], other_ranges[output, 1] = output * n_rows, (output + 1) * n_rows
        ranges[output, 1] = other_ranges[output, 0] = output * n_rows + np.int64(n_in)


@kernel
def scale_rows(gradients: np.ndarray, factors: np.ndarray) -> None:
    """Multiply float32 (n_outputs, n_rows, 2) by factors for each output's gradient and hessian in turn."""
    for output in range(len(gradients)):
        pairs, of_gradient, of_hessian = gradients[output].reshape(-1), factors[2 * output], factors[2 * output + 1]
        for row in range(gradients.shape[1]):
            pairs[uint64(2 * row)] *= of_gradient
            pairs[uint64(2 * row + 1)] *= of_hessian


@helper
def _arrays_of(shard: Any) -> tuple[np.ndarray, np.ndarray]:
    """Return a shard's order and a partition's ranges."""
    order = array_at(UINT32S, shard.order, (shard.n_outputs * shard.n_rows,))
    return order, array_at(INT64S, shard.ranges, (shard.n_nodes, 2))


@helper
def _copy(source: np.ndarray, target: np.ndarray) -> None:
    for i in range(len(target)):
        target[i] = source[i]


@helper
def _code(column: np.ndarray, row: int, stride: int, flip: int) -> np.uint64:
    return uint64(column[uint64(row) * uint64(stride)]) ^ uint64(flip)


@helper
def _divide(
    rows: np.ndarray, column: np.ndarray, stride: int, flip: int, split: Any, goes_right: np.ndarray, spare: np.ndarray
) -> int:
    """Move the rows that go left to the front, in order and without branching on them, and return their number.

    Row r has the code ``column[r * stride] ^ flip``. That is looked up in `goes_right`, or if that is empty, compared
    with the split's cut.
    """
    is_listed = len(goes_right) > 0
    # Subtracting 1 wraps the missing code, 0, around to the far right.
    shift = uint64(1 - split.missing_left)
    last_left = uint64(split.cut) - shift
    n_right, n_in_eights = 0, len(rows) // 8 * 8
    for start in range(0, n_in_eights, 8):
        sides = uint64(0)
        if is_listed:
            for i in range(7, -1, -1):
                sides += sides + uint64(goes_right[_code(column, rows[uint64(start + i)], stride, flip)])
        else:
            for i in range(7, -1, -1):
                sides += sides + uint64(_code(column, rows[uint64(start + i)], stride, flip) - shift > last_left)
        permute8(rows, start, _PERMUTATIONS[sides, 0], start - n_right, spare, n_right)
        n_right += _PERMUTATIONS[sides, 1]
    for i in range(n_in_eights, len(rows)):
        row = rows[uint64(i)]
        code = _code(column, row, stride, flip)
        rows[uint64(i - n_right)] = spare[uint64(n_right)] = row
        n_right += goes_right[code] != 0 if is_listed else code - shift > last_left
    _copy(spare, rows[len(rows) - n_right :])
    return len(rows) - n_right


@helper
def _list_joint_sides(split: Any, digit: Any, goes_right: np.ndarray, out: np.ndarray) -> None:
    """Write the side of each code of a bundle, for a split of one of its members."""
    joint = 0
    while joint < digit.n_joint:
        for code in range(digit.lowest, digit.lowest + digit.base):
            is_right = code > split.cut if code else split.missing_left == 0
            side = goes_right[code] != 0 if split.cut < 0 else is_right
            for _ in range(digit.unit):
                out[uint64(joint)] = side
                joint += 1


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


@subroutine
def _apply_splits(
    address: int,
    splits: Splits,
    code_type: np.ndarray,
    digits: np.ndarray | None,
    absent_codes: np.ndarray | None,
    scratch: PartitionScratch,
) -> None:
    """Take a partition's rows past the splits that they have not yet followed. It needs room for all their nodes.

    The three arguments of the `CodeFormat` come apart, so that only the branch of the format in use is compiled.
    """
    shard = view_at(address)
    (order, ranges), by_column = _arrays_of(shard), array_at(code_type, shard.by_column, (shard.n_codes,))
    for i in range(shard.n_applied, len(splits.table)):
        split = splits.table[i]
        start, stop = ranges[split.node, 0], ranges[split.node, 1]
        middle, feature = start, split.feature
        if feature >= 0 and start < stop:
            rows, right_codes = order[start:stop], splits.right_codes[split.codes_start :][: split.n_codes]
            goes_right = scratch.goes_right[: len(scratch.goes_right) * (split.cut < 0)]
            for code in right_codes:
                scratch.goes_right[code] = 1
            if digits is not None:
                digit = digits[feature]
                if digit.n_joint:
                    _list_joint_sides(split, digit, goes_right, scratch.joint_goes_right)
                    goes_right = scratch.joint_goes_right
                column = by_column[digit.bundle * shard.column_stride :]
                if shard.row_stride == 1:  # Spelled apart, to lose the multiplication.
                    middle += _divide(rows, column, np.int64(1), np.int64(0), split, goes_right, scratch.rows)
                else:
                    middle += _divide(rows, column, shard.row_stride, np.int64(0), split, goes_right, scratch.rows)
            if absent_codes is not None:
                starts = array_at(INT64S, shard.column_starts, (len(absent_codes) + 1,))
                entry_rows = array_at(UINT32S, shard.column_rows, (shard.n_codes,))[
                    starts[feature] : starts[feature + 1]
                ]
                entry_codes, flip = by_column[starts[feature] :], absent_codes[feature]
                _spread(entry_rows, entry_codes, rows, np.int64(0xFFFF), scratch.column)
                middle += _divide(rows, scratch.column, np.int64(1), flip, split, goes_right, scratch.rows)
                _spread(entry_rows, entry_codes, rows, np.int64(0), scratch.column)
            for code in right_codes:
                scratch.goes_right[code] = 0
        left = shard.n_outputs + 2 * i
        ranges[left, 0], ranges[left, 1] = start, middle
        ranges[left + 1, 0], ranges[left + 1, 1] = middle, stop
        shard.n_applied = i + 1


@helper
def prepare_rows(
    address: int, splits: Splits, code_format: CodeFormat, scale: FixedPoint, scratch: PartitionScratch
) -> None:
    """Make a partition ready to be summed: its gradients packed if the scale allows, and its rows in their nodes."""
    shard = view_at(address)
    if scale.packed_gradient_shift and not shard.is_packed:
        row_ids = array_at(UINT32S, shard.row_ids, (shard.n_rows * (shard.row_ids != 0),))
        pack_rows(array_at(INT64S, shard.gradients, (shard.n_outputs, shard.n_rows)), shard.first_row, row_ids, scale)
        shard.is_packed = 1
    _apply_splits(address, splits, code_format.code_type, code_format.digits, code_format.absent_codes, scratch)


@kernel
def add_to_leaves(
    address: int,
    splits: Splits,
    code_format: CodeFormat,
    scratch: PartitionScratch,
    leaves: np.ndarray,
    values: np.ndarray,
    margins: np.ndarray,
) -> None:
    """Add ``values[i]`` to the margins of the rows that the splits take to node ``leaves[i]``, unless that is -1."""
    _apply_splits(address, splits, code_format.code_type, code_format.digits, code_format.absent_codes, scratch)
    order, ranges = _arrays_of(view_at(address))
    for i in range(len(leaves)):
        if leaves[i] >= 0 and ranges[leaves[i], 0] < ranges[leaves[i], 1]:
            start, stop = ranges[leaves[i], 0], ranges[leaves[i], 1]
            target, value, rows = margins[start // margins.shape[1]], values[i], order[start:stop]
            for j in range(len(rows)):
                target[rows[j]] += value
