"""The training matrix by column, each sorted once.

A value is known by its *rank*: 0 if it is missing, else its place from 1 among the column's distinct values. A
category's rank is its code. An *entry* is an int64 with a rank above a row. Each column has one *implicit* rank whose
rows have no entries: that of a sparse matrix's absent cells, or else the commonest.
"""

import itertools
from typing import Any, NamedTuple

import numpy as np

from daskboost.data.block import FIRST_LEVEL_CODE
from daskboost.data.columns.schema import Schema
from daskboost.data.ragged import starts_of
from daskboost.runtime.jit import helper, kernel
from daskboost.runtime.threads import run_in_threads

MAX_ROWS = 2**31 - 3
_GROUP_ENTRIES = 2**16  # Short columns are sorted in groups of about this size.
_EVERY_ROW = np.empty(0, np.int32)

COLUMN = np.dtype(
    [
        ("start", np.int64),  # of its entries
        ("values_start", np.int64),  # where the value of rank 0 would be
        ("n_entries", np.int64),
        ("n_missing", np.int64),
        ("n_ranks", np.int64),  # rank 0 included
        ("implicit", np.int64),
        ("is_categorical", np.bool_),
    ],
    align=True,
)


class SortedColumns(NamedTuple):
    """The sorted columns, which are never written to once made. Both arrays have unused room between columns."""

    table: np.ndarray  # COLUMN (n_columns,)
    entries: np.ndarray  # int64, ascending in rank within a column
    values: np.ndarray  # the distinct values of each numeric column, in the type of the matrix


@helper
def rank_of(entry: int) -> int:
    return entry >> 32


@helper
def row_of(entry: int) -> np.uint64:
    return np.uint64(entry & 0xFFFFFFFF)


def sort_columns(matrix: Any, schema: Schema, n_threads: int) -> SortedColumns:
    """Sort each column of the dense or CSR `matrix` that `schema.encode` gave."""
    n_rows, n_columns = matrix.shape
    by_column = None if isinstance(matrix, np.ndarray) else matrix.tocsc()
    starts = np.arange(n_columns + 1) * n_rows if by_column is None else starts_of(np.diff(by_column.indptr))
    table = np.zeros(n_columns, COLUMN)
    table["start"], table["values_start"] = starts[:-1], starts[:-1] + 2 * np.arange(n_columns)
    for column in schema.categorical:
        table["is_categorical"][column] = True
        table["n_ranks"][column] = FIRST_LEVEL_CODE + len(schema.levels[column] or ())
    columns = SortedColumns(table, np.empty(starts[-1], np.int64), np.empty(starts[-1] + 2 * n_columns, matrix.dtype))
    absent_values = np.array(schema.absent_values)

    def sort_group(group: tuple[int, int]) -> None:
        first, last = group
        if by_column is None:
            values, rows = matrix[:, first:last].T.flatten(), _EVERY_ROW
        else:
            stored = slice(starts[first], starts[last])
            values, rows = by_column.data[stored], by_column.indices[stored].astype(np.int32)
        edges = starts[first : last + 1] - starts[first]
        own = columns._replace(table=table[first:last])
        _write_columns(values, rows, _order(values, edges), edges, absent_values[first:last], n_rows, own)

    firsts = np.flatnonzero(np.diff(starts[:-1] // _GROUP_ENTRIES, prepend=-1)).tolist()
    run_in_threads(sort_group, list(itertools.pairwise([*firsts, n_columns])), n_threads)
    return columns


def _order(values: np.ndarray, edges: np.ndarray) -> np.ndarray:
    """Return int64 whose low halves sort each stretch of `values`, NaN last, as positions within the stretch."""
    order = np.zeros(len(values), np.int64)
    stretches = [slice(start, stop) for start, stop in itertools.pairwise(edges.tolist()) if stop - start > 1]
    if values.dtype == np.float32:  # A key and a position fit in one word, and those sort faster than by argsort.
        _write_keys(values.view(np.int32), edges, order)
        for stretch in stretches:
            order[stretch].sort()
    else:
        for stretch in stretches:
            order[stretch] = values[stretch].argsort()
    return order


@kernel
def _write_keys(bits: np.ndarray, edges: np.ndarray, out: np.ndarray) -> None:
    """Write for each float32, given as `bits`, a word that sorts as it does, with its position in the low half."""
    for column in range(len(edges) - 1):
        source, target = bits[edges[column] : edges[column + 1]], out[edges[column] :]
        for i in range(len(source)):
            magnitude = source[i] & 0x7FFFFFFF
            is_negative = (source[i] < 0) & (magnitude <= 0x7F800000)
            target[i] = (-magnitude if is_negative else magnitude) << 32 | i


@kernel
def _write_columns(
    values: np.ndarray,
    rows: np.ndarray,
    order: np.ndarray,
    edges: np.ndarray,
    absent_values: np.ndarray,
    n_rows: int,
    out: SortedColumns,
) -> None:
    """Fill `out` for the columns whose `values` lie between `edges`, given what `_order` returned for them.

    `rows` has the row of each value, or is empty if every column has every row.
    """
    for j in range(len(out.table)):
        column, ranked = out.table[j], order[edges[j] : edges[j + 1]]
        n_absent, distinct = n_rows - len(ranked), out.values[column.values_start :]
        n_present = _rank(values[edges[j] :], ranked, absent_values[j] if n_absent else np.nan, distinct, column)
        if n_absent == 0:
            column.implicit = _commonest_rank(ranked)
        column.n_missing = len(ranked) - n_present + (n_absent if column.implicit == 0 else 0)

        target, own_rows, n_entries = out.entries[column.start :], rows[edges[j] :], np.uint64(0)
        for i in range(len(ranked)):
            entry = ranked[i + n_present - len(ranked)]  # From a negative index, since missing values come first.
            if rank_of(entry) != column.implicit:
                target[n_entries] = rank_of(entry) << 32 | own_rows[row_of(entry)] if len(rows) else entry
                n_entries += np.uint64(1)
        column.n_entries = n_entries


@helper
def _rank(values: np.ndarray, order: np.ndarray, absent: float, distinct: np.ndarray, column: Any) -> int:
    """Put ranks in the high halves of `order`, make that of `absent` implicit, and count the present values."""
    rank, n_present, last = 0, 0, np.nan
    is_pending = not np.isnan(absent)
    for i in range(len(order)):
        position = order[i] & 0xFFFFFFFF
        value = values[np.uint64(position)]
        order[i] = position
        if np.isnan(value):
            continue
        if column.is_categorical:
            rank = int(value) + FIRST_LEVEL_CODE
        else:
            if is_pending and value >= absent:
                rank, last, is_pending = rank + 1, absent, False
                column.implicit, distinct[rank] = rank, absent
            rank += value != last
            distinct[np.uint64(rank)] = last = value + 0.0  # Both zeros are one value.
        order[i] |= rank << 32
        n_present += 1
    if not column.is_categorical:
        if is_pending:
            column.implicit, distinct[rank + 1] = rank + 1, absent
        column.n_ranks = rank + is_pending + 1
    elif is_pending:
        column.implicit = int(absent) + FIRST_LEVEL_CODE
    return n_present


@helper
def _commonest_rank(entries: np.ndarray) -> int:
    commonest, longest, length, last = 0, 0, 0, -1
    for entry in entries:
        length = length + 1 if rank_of(entry) == last else 1
        last = rank_of(entry)
        if length > longest:
            commonest, longest = last, length
    return commonest
