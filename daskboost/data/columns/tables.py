"""Some rows of any container, read into the one form that sketching and encoding share."""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import numpy as np

from daskboost.data.columns.kinds import DURATION, INSTANT, NUMBER, ColumnTypes, other_kind
from daskboost.data.columns.levels import Factorized, level_of
from daskboost.data.containers import as_floats, is_frame, is_sparse


class Table(NamedTuple):
    """The numbers and categories of some rows."""

    values: Any  # float32 or float64, dense or canonical CSR, NaN for missing; undefined in categorical columns
    categories: dict[int, Factorized]
    is_copy: bool = False  # If not, `values` may be the user's own memory.

    def writable(self) -> Self:
        """Return this table with values that may be written to."""
        return self if self.is_copy else self._replace(values=self.values.copy(), is_copy=True)


def read_table(
    X: Any, categorical: tuple[int, ...], missing: float, types: ColumnTypes, label: Callable[[int], str]
) -> Table:
    """Read what `as_container` gave. `label` gives a column's name for messages."""
    if not is_frame(X):
        _check_no_times(X, categorical, types, label)
        if not categorical:
            return Table(_read_sparse(X, missing) if is_sparse(X) else as_floats(X, missing), {})
    if is_frame(X):
        from daskboost.data.columns.frames import read_frame

        return Table(*read_frame(X, categorical, missing, types, label), is_copy=bool(categorical))
    if is_sparse(X):
        values = _read_sparse(X, missing)
        by_column = values[:, list(categorical)].tocsc()
        columns: Any = (by_column[:, [i]].toarray().ravel() for i in range(len(categorical)))
    else:
        values = as_floats(X, missing)
        is_exact = type(X) is np.ndarray and X.dtype.kind in "iu"  # Floats would merge identifiers past 2^53.
        columns = (X[:, j].astype(X.dtype.type) if is_exact else values[:, j] for j in categorical)
    return Table(values, {j: _factorize(column, missing) for j, column in zip(categorical, columns, strict=True)})


def _factorize(column: np.ndarray, missing: float) -> Factorized:
    """Find the levels in a vector of numbers, without pandas. The usual small codes are counted rather than sorted."""
    with np.errstate(invalid="ignore"):
        small = column.astype(np.uint16)
    is_known = (column == column) & (column != missing)
    if ((small == column) | ~is_known).all():
        counts = np.bincount(small[is_known], minlength=1)
        uniques, codes = np.flatnonzero(counts), (np.cumsum(counts > 0) - 1).take(small, mode="clip")
    else:
        uniques = np.unique(column[is_known])
        codes = uniques.searchsorted(column)
    return Factorized(np.where(is_known, codes, -1), list(map(level_of, uniques.tolist())))


def _check_no_times(X: Any, categorical: tuple[int, ...], types: ColumnTypes, label: Callable[[int], str]) -> None:
    """Refuse numbers where training had times: they might count seconds, nanoseconds or a spreadsheet's days."""
    for j, column in types.others.items():
        if column.kind in (INSTANT, DURATION) and j not in categorical:
            values = as_floats(X[:, [j]].toarray() if is_sparse(X) else X[:, j])
            if len(present := values[~np.isnan(values)]):
                raise other_kind(f"Column {label(j)}", column.kind, NUMBER, present[0].item())


def _read_sparse(X: Any, missing: float) -> Any:
    if not X.has_canonical_format:
        X = X.copy()
        X.sum_duplicates()
    return type(X)((as_floats(X.data, missing), X.indices, X.indptr), shape=X.shape)


def read_only(array: np.ndarray, dtype: Any = None) -> np.ndarray:
    """Return a contiguous, read-only view, so that writable inputs do not make kernels compile a second time."""
    array = np.asarray(array, dtype, "C")
    view = array.view() if array.flags.aligned else array.copy()
    view.setflags(write=False)
    return view


class CsrArrays(NamedTuple):
    """A CSR matrix in the types that kernels are compiled for."""

    row_starts: np.ndarray  # int64 (n_rows + 1,)
    columns: np.ndarray  # int32 (n_entries,)
    values: np.ndarray  # float32 or float64 (n_entries,)


def csr_arrays(matrix: Any) -> CsrArrays:
    return CsrArrays(read_only(matrix.indptr, np.int64), read_only(matrix.indices, np.int32), read_only(matrix.data))


class FlatMatrix(NamedTuple):
    """A dense matrix whose entry (i, j) is ``flat[i * row_step + j * column_step]``."""

    flat: np.ndarray
    row_step: int
    column_step: int


def flatten(matrix: np.ndarray) -> FlatMatrix:
    """Return a flat view of a matrix in any memory order, so that one compiled kernel serves every order."""
    if matrix.flags.c_contiguous or not matrix.flags.aligned or min(matrix.strides) <= 0:
        return FlatMatrix(read_only(matrix).ravel(), matrix.shape[1], 1)
    row_step, column_step = (stride // matrix.itemsize for stride in matrix.strides)
    length = (matrix.shape[0] - 1) * row_step + (matrix.shape[1] - 1) * column_step + 1
    flat = np.lib.stride_tricks.as_strided(matrix, (length,), (matrix.itemsize,), writeable=False)
    return FlatMatrix(flat, row_step, column_step)
