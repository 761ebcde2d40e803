"""A model packed for prediction on encoded rows. It chooses the kernel, and shares the rows among threads.

Sparse rows reach the same kernels through a small dense window, at a cost that follows their stored entries.
"""

from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any

import numpy as np

from daskboost.model.forest import Forest
from daskboost.model.predict.by_block import BlockPredictor, block_cycles
from daskboost.model.predict.by_row import RowPredictor, row_cycles
from daskboost.model.predict.packed_nodes import PackedNodes, pack_nodes
from daskboost.model.predict.shap import Explainer
from daskboost.model.predict.simd import BLOCK_ROWS
from daskboost.runtime.jit import kernel
from daskboost.runtime.threads import resolve_threads, run_in_threads

_EXPLAIN_CYCLES_PER_NODE = 4.0
_THREAD_CYCLES = 150_000  # The least work that is worth waking a thread for.
_TASK_CYCLES = 30_000_000  # Work is handed out in pieces of this size, so that threads end together and Ctrl-C is felt.
_WINDOW_BYTES = 2**20


class Predictor:
    """Predicts for rows that `Schema.encode` returned. Each kernel's form of the forest is made on first use."""

    def __init__(self, forest: Forest, n_levels: np.ndarray, absent_values: np.ndarray, n_outputs: int) -> None:
        self._forest, self._n_levels, self._absent_values, self._n_outputs = forest, n_levels, absent_values, n_outputs
        # The kernels give the same bits, so the choice between them is a matter of speed alone.
        self._row_cycles, self._full_block_cycles = row_cycles(forest), block_cycles(forest)

    def add_margins(self, X: Any, out: np.ndarray, n_jobs: int | None) -> None:
        """Add every tree's value to `out` (n_rows, n_outputs)."""
        if not isinstance(X, np.ndarray):
            self._run(self._narrow._add_dense_margins, X, out, self._row_cycles, n_jobs)
        elif len(X) == 1:
            self._by_row.add_margins(X, out)
        else:
            cycles = min(self._block_cycles(len(X)), self._row_cycles)
            self._run(self._add_dense_margins, X, out, cycles, n_jobs)

    def leaves(self, X: Any, n_jobs: int | None) -> np.ndarray:
        """Return the node that each row reaches in each tree, as int32 (n_rows, n_trees)."""
        out = np.empty((X.shape[0], self._forest.n_trees), np.int32)
        by_row = self._by_row if isinstance(X, np.ndarray) else self._narrow._by_row
        self._run(by_row.write_leaves, X, out, self._row_cycles, n_jobs)
        return out

    def contributions(self, X: Any, n_jobs: int | None, in_pairs: bool = False) -> np.ndarray:
        """Return Shapley values (n_rows, n_outputs, n_columns + 1). The last column has the trees' expected sum.

        `in_pairs` gives their interaction values, along one more axis of the same length.
        """
        out = np.zeros((X.shape[0], self._n_outputs, *[X.shape[1] + 1] * (1 + in_pairs)))
        if not self._forest.n_trees:
            return out
        explainer, columns = self._narrow._explainer, self._narrowed[1]
        used = columns if isinstance(X, np.ndarray) else slice(None)
        write = explainer.write_interactions if in_pairs else explainer.write_contributions
        cycles = _EXPLAIN_CYCLES_PER_NODE * len(self._forest.nodes) * (1 + 2 * in_pairs)
        self._run(lambda rows, part: write(rows[:, used], columns, part), X, out, cycles, n_jobs)
        bias_of(out)[:] = explainer.expected
        return out

    def _add_dense_margins(self, X: np.ndarray, out: np.ndarray) -> None:
        uses_blocks = self._block_cycles(len(X)) < self._row_cycles
        (self._by_block if uses_blocks else self._by_row).add_margins(X, out)

    def _block_cycles(self, n_rows: int) -> float:
        """Estimate the cycles for each of `n_rows` by block. A few rows cost as much as a whole block."""
        return self._full_block_cycles * max(BLOCK_ROWS / max(n_rows, 1), 1.0)

    def _run(
        self, write: Callable[[Any, Any], None], X: Any, out: np.ndarray, cycles_per_row: float, n_jobs: int | None
    ) -> None:
        """Call ``write(dense rows, their part of out)`` for all rows. Sparse rows arrive with the used columns only."""
        n_rows, cycles = len(out), max(cycles_per_row, 1.0)
        n_threads = max(min(resolve_threads(n_jobs), int(n_rows * cycles / _THREAD_CYCLES)), 1)
        size = max(min(-(-n_rows // n_threads), int(_TASK_CYCLES / cycles)), 1)
        if n_rows > BLOCK_ROWS:
            size += -size % BLOCK_ROWS

        def work(start: int) -> None:
            for first, rows in self._dense_rows(X, start, min(start + size, n_rows)):
                write(rows, out[first : first + len(rows)])

        run_in_threads(work, range(0, n_rows, size), n_threads)

    def _dense_rows(self, X: Any, start: int, stop: int) -> Iterator[tuple[int, np.ndarray]]:
        if isinstance(X, np.ndarray):
            yield start, X[start:stop]
        else:
            yield from _dense_windows(X, start, stop, self._places, self._narrow._absent_values)

    @cached_property
    def _packed(self) -> PackedNodes:
        return pack_nodes(self._forest, self._n_levels)

    @cached_property
    def _by_row(self) -> RowPredictor:
        return RowPredictor(self._forest, self._packed)

    @cached_property
    def _by_block(self) -> BlockPredictor:
        return BlockPredictor(self._forest, self._packed)

    @cached_property
    def _explainer(self) -> Explainer:
        return Explainer(self._forest, self._packed, self._n_outputs)

    @cached_property
    def _narrowed(self) -> tuple[Forest, np.ndarray]:
        return self._forest.narrowed()

    @cached_property
    def _narrow(self) -> Predictor:
        """The same model for rows that hold only the columns that it uses."""
        forest, columns = self._narrowed
        return Predictor(forest, self._n_levels[columns], self._absent_values[columns], self._n_outputs)

    @cached_property
    def _places(self) -> np.ndarray:
        """The position of each column among the used ones; -1 if unused."""
        columns, places = self._narrowed[1], np.full(len(self._n_levels), -1, np.int32)
        places[columns] = np.arange(len(columns))
        return places


def bias_of(contributions: np.ndarray) -> np.ndarray:
    """Return the (n_rows, n_outputs) view of the biases in what `Predictor.contributions` gave."""
    return contributions[:, :, -1] if contributions.ndim == 3 else contributions[:, :, -1, -1]


def _dense_windows(
    X: Any, start: int, stop: int, places: np.ndarray, absent_values: np.ndarray
) -> Iterator[tuple[int, np.ndarray]]:
    """Yield (first row, dense rows) for the CSR rows ``X[start:stop]``. Each is valid until the next is asked for.

    Column j of X becomes column ``places[j]``, or is left out if that is -1.
    """
    n_rows = _WINDOW_BYTES // (X.dtype.itemsize * max(len(absent_values), 1))
    n_rows = n_rows - n_rows % BLOCK_ROWS or max(n_rows, 8)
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
    """Write the stored entries of CSR rows to the dense `rows`, or with `erase`, put the absent values back."""
    for row in range(len(rows)):
        for entry in range(np.uint64(row_starts[row]), np.uint64(row_starts[row + 1])):
            place = places[np.uint64(columns[entry])]
            if place >= 0:
                rows[row, place] = absent_values[place] if erase else values[entry]
