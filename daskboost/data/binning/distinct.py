"""The first few distinct values of each column, in row order.

They are all of a column's values when it has few, so a flag that the sample misses still gets its bin. The scan of a
column ends once its list is full, which a continuous column's is within a few hundred rows.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from daskboost.data.columns.tables import flatten, read_only
from daskboost.data.ragged import Ragged, RaggedArrays, starts_of
from daskboost.runtime.intrinsics import bits_of_float64
from daskboost.runtime.jit import kernel

_VACANT = -(2**63)  # The bits of -0.0, which is never looked up.
_GROUP, _TILE = 16, 512  # Columns and rows that are scanned together, while their cache lines are at hand.


class DistinctValues(NamedTuple):
    """Each column's first distinct values. Zero is noted apart, since a sparse matrix does not store it in place."""

    nonzero: Ragged
    has_zero: np.ndarray  # bool (n_columns,); only meaningful where the list is not full

    @classmethod
    def of(cls, values: Any, wanted: np.ndarray, limit: int, absent_is_zero: bool) -> Self:
        """Scan the `wanted` columns of a dense or CSR matrix for up to `limit` values each."""
        n_rows, n_columns = values.shape
        if isinstance(values, np.ndarray):
            flat, row_step, column_step = flatten(values)
            return cls._scan(flat, np.arange(n_columns) * column_step, wanted * n_rows, row_step, limit)
        by_column = values.tocsc()
        lengths = np.diff(by_column.indptr)
        found = cls._scan(by_column.data, by_column.indptr[:-1], wanted * lengths, 1, limit)
        return cls(found.nonzero, found.has_zero | ((lengths < n_rows) & absent_is_zero))

    @classmethod
    def merge(cls, parts: Sequence[Self], limit: int) -> Self:
        """Return what one scan over the rows of all `parts`, in order, would have found."""
        has_zero = np.any([part.has_zero for part in parts], axis=0)
        lists = [part.nonzero for part in parts if len(part.nonzero.values)] or [parts[0].nonzero]
        if len(lists) == 1 or (lists[0].lengths == limit).all():
            return cls(lists[0], has_zero)
        joined = Ragged.interleave(lists)
        return cls(cls._scan(joined.values, joined.starts[:-1], joined.lengths, 1, limit).nonzero, has_zero)

    @classmethod
    def _scan(cls, flat: np.ndarray, firsts: np.ndarray, lengths: np.ndarray, step: int, limit: int) -> Self:
        room = np.minimum(lengths, limit, dtype=np.int64)
        starts = starts_of(room)
        found, n_found, has_zero = np.empty(starts[-1]), np.zeros(len(room), np.int64), np.zeros(len(room), bool)
        tables = np.empty((_GROUP, 8 * (int(room.max()) + 2)), np.int64)
        columns = _Columns(read_only(flat), read_only(firsts, np.int64), read_only(lengths, np.int64), step)
        _find_distinct(columns, tables, RaggedArrays(starts, found), n_found, has_zero)
        return cls(Ragged(starts, found[: starts[-1]].copy()), has_zero)


class _Columns(NamedTuple):
    """Column j holds ``flat[firsts[j] + i * step]``, for i below ``lengths[j]``."""

    flat: np.ndarray
    firsts: np.ndarray
    lengths: np.ndarray
    step: int


@kernel
def _find_distinct(
    columns: _Columns, tables: np.ndarray, out: RaggedArrays, n_found: np.ndarray, has_zero: np.ndarray
) -> None:
    """List the distinct nonzero values of each column. `tables` has a hash table for each column of a group.

    On entry `out.starts` gives each column its room; on exit the lists are packed and it bounds them.
    """
    flat, firsts, lengths, step = columns
    starts, found = out
    for group in range(0, len(firsts), _GROUP):
        tile, is_open = 0, True
        while is_open:
            is_open = False
            for column in range(group, min(group + _GROUP, len(firsts))):
                room, count = starts[column + 1] - starts[column], n_found[column]
                if count == room or tile >= lengths[column]:
                    continue
                is_open = True
                table, size, shift = tables[column - group], 4, 62
                while size < 4 * (room + 2):  # Mostly vacant, so that the first probe is well predicted.
                    size, shift = 2 * size, shift - 1
                if tile == 0:
                    for i in range(size):
                        table[i] = _VACANT
                for i in range(tile, min(tile + _TILE, lengths[column])):
                    value = np.float64(flat[np.uint64(firsts[column] + i * step)]) + 0.0
                    key = bits_of_float64(value if value == value else np.nan)
                    slot = (np.uint64(key ^ (key >> 32)) * np.uint64(0x9E3779B97F4A7C15)) >> np.uint64(shift)
                    if table[slot] == key:
                        continue
                    while table[slot] != key and table[slot] != _VACANT:
                        slot = (slot + np.uint64(1)) & np.uint64(size - 1)
                    if table[slot] == _VACANT:
                        table[slot] = key
                        if value == 0:
                            has_zero[column] = True
                        elif value == value:
                            found[starts[column] + count] = value
                            count += 1
                            if count == room:
                                break
                n_found[column] = count
            tile += _TILE
    packed = 0
    for column in range(len(firsts)):
        for i in range(n_found[column]):
            found[packed + i] = found[starts[column] + i]
        starts[column] = packed
        packed += n_found[column]
    starts[len(firsts)] = packed
