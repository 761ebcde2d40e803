"""Reading CSR rows through a small dense window, at a cost that follows the stored entries."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from daskboost.jit import kernel
from daskboost.model.vectors import BLOCK

_WINDOW_BYTES = 2**20


def dense_blocks(
    X: Any, start: int, stop: int, places: np.ndarray, absent_values: np.ndarray
) -> Iterator[tuple[int, np.ndarray]]:
    """Yield (first row, dense rows) for ``X[start:stop]``. Each block is valid until the next is asked for.

    Column j of X becomes column ``places[j]``, or is left out if that is -1.
    """
    n_rows = _WINDOW_BYTES // (X.dtype.itemsize * max(len(absent_values), 1))
    n_rows = n_rows - n_rows % BLOCK or max(n_rows, 8)
    window = np.empty((min(n_rows, stop - start), len(absent_values)), X.dtype)
    window[:] = absent_values
    for first in range(start, stop, n_rows):
        rows = window[: stop - first]
        _write_entries(X.indptr[first:], X.indices, X.data, places, absent_values, False, rows)
        yield first, rows
        _write_entries(X.indptr[first:], X.indices, X.data, places, absent_values, True, rows)


@kernel
def _write_entries(
    row_starts: Any, columns: Any, values: Any, places: Any, absent_values: Any, erase: bool, rows: Any
) -> None:
    for row in range(len(rows)):
        for entry in range(np.uint64(row_starts[row]), np.uint64(row_starts[row + 1])):
            place = places[np.uint64(columns[entry])]
            if place >= 0:
                rows[row, place] = absent_values[place] if erase else values[entry]
