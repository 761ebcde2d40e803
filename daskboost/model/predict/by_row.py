"""Prediction by row: each row follows its own path down each tree.

This suits few rows, wide rows and large trees, and it is how leaf numbers are found.
"""

from typing import Any

import numpy as np

from daskboost.data.columns.tables import flatten
from daskboost.model.forest import Forest
from daskboost.model.predict.packed_nodes import PackedNodes, goes_right
from daskboost.runtime.intrinsics import prefetch
from daskboost.runtime.jit import helper, kernel

_GROUP = 8  # Trees that a row descends in step, so that their loads overlap. Their positions stay in registers.
# A block of rows visits one group after another. Wide rows are taken a few at a time, to stay in cache meanwhile.
_FEWEST_ROWS, _MOST_ROWS, _BLOCK_BYTES = 4, 128, 2**15
_LINE_BYTES = 64
_LINES_PER_VISIT = 32  # Of a row to a group. Fetching more ahead would cost more than the loads that it speeds up.
_NO_LINES = np.empty(0, np.int64)


def row_cycles(forest: Forest) -> float:
    """Estimate the processor cycles that one row takes."""
    return 5.0 * float(np.sum(np.log2(forest.n_leaves) + 1))


class RowPredictor:
    """Takes each row down a group of trees at a time."""

    def __init__(self, forest: Forest, packed: PackedNodes) -> None:
        # The last group is filled up with the last tree, whose repeats are traversed and then ignored.
        members = np.minimum(np.arange(forest.n_trees + -forest.n_trees % _GROUP), forest.n_trees - 1)
        members = members.reshape(-1, _GROUP)
        roots, depths = forest.node_starts[members].astype(np.uint64), forest.tree_depths[members].max(axis=1)
        self._trees = packed.nodes, roots, depths, forest.outputs.astype(np.uint32)
        self._tables = packed.tables
        self._values = np.ascontiguousarray(forest.nodes["value"])
        self._columns = np.unique(forest.nodes["feature"][forest.splits]).astype(np.int64)
        self._lines_per_row = _LINES_PER_VISIT * len(members)
        # The item size and steps of the last large X, and the cache lines to prefetch for rows of that form.
        self._last_lines: tuple[tuple[int, ...], np.ndarray] = (), _NO_LINES

    def add_margins(self, X: np.ndarray, out: np.ndarray) -> None:
        """Add every tree's value to `out` (n_rows, n_outputs)."""
        self._run(X, self._values, out)

    def write_leaves(self, X: np.ndarray, out: np.ndarray) -> None:
        """Write to `out` (n_rows, n_trees) the node that each row reaches in each tree."""
        self._run(X, None, out)

    def _run(self, X: np.ndarray, values: np.ndarray | None, out: np.ndarray) -> None:
        cells, row_step, column_step = flatten(X)
        # Both tuples are plain because Numba takes a microsecond to recognise a named one, which one row would feel.
        rows, trees = (cells, row_step, column_step), self._trees
        n_rows, lines = _FEWEST_ROWS, _NO_LINES
        if len(X) > _FEWEST_ROWS:
            n_rows = min(max(_BLOCK_BYTES // max(row_step * X.itemsize, 1), _FEWEST_ROWS), _MOST_ROWS)
        if len(X) > _MOST_ROWS:
            known, lines = self._last_lines
            form = X.itemsize, row_step, column_step
            if known != form:
                lines = self._next_lines(X.itemsize, row_step, column_step, n_rows)
                self._last_lines = form, lines
        _traverse(rows, lines, trees, self._tables, values, np.empty((n_rows, _GROUP), np.uint64), out)

    def _next_lines(self, itemsize: int, row_step: int, column_step: int, n_rows: int) -> np.ndarray:
        """Return a cell in each cache line that the next block may read, counted from this block's first cell."""
        per_line = _LINE_BYTES // itemsize
        columns = self._columns * column_step
        columns = columns[np.unique(columns // per_line, return_index=True)[1]]
        rows_per_line = max(per_line // max(row_step, 1), 1)
        rows = np.arange(n_rows + rows_per_line - 1, 2 * n_rows, rows_per_line)
        return np.add.outer(rows * row_step, columns).ravel()[: n_rows * self._lines_per_row]


@helper
def _step(row: Any, nodes: Any, tables: Any, position: Any) -> Any:
    """Return the position of the child to which a row goes. A leaf is its own child."""
    cells, start, column_step = row
    node = nodes[position]
    return np.uint64(node.left) + np.uint64(goes_right(node, cells[start + node.feature * column_step], tables))


@helper
def _descend(row: Any, nodes: Any, tables: Any, roots: Any, depth: int, leaves: Any) -> None:
    """Write the row's leaf in each tree of a group. It stays at a leaf until it has reached them all."""
    a, b, c, d, e, f, g, h = roots[0], roots[1], roots[2], roots[3], roots[4], roots[5], roots[6], roots[7]
    before = np.uint64(0)
    for _ in range(depth):
        a, b = _step(row, nodes, tables, a), _step(row, nodes, tables, b)
        c, d = _step(row, nodes, tables, c), _step(row, nodes, tables, d)
        e, f = _step(row, nodes, tables, e), _step(row, nodes, tables, f)
        g, h = _step(row, nodes, tables, g), _step(row, nodes, tables, h)
        total = a + b + c + d + e + f + g + h  # Children come after their parents, so any move raises it.
        if total == before:
            break
        before = total
    leaves[0], leaves[1], leaves[2], leaves[3], leaves[4], leaves[5], leaves[6], leaves[7] = a, b, c, d, e, f, g, h


@kernel
def _traverse(X: Any, lines: Any, trees: Any, tables: Any, values: Any, leaves: Any, out: Any) -> None:
    """Add the leaves' `values` to `out`, or write the leaves' numbers there if `values` is None.

    X is flattened, `lines` is what `_next_lines` gave, and `leaves` (rows in a block, _GROUP) is scratch.
    """
    cells, row_step, column_step = X
    nodes, roots, depths, outputs = trees  # Their shapes are (n_nodes,), (n_groups, _GROUP), (n_groups,), (n_trees,).
    # The processor cannot foresee these loads, so each visit asks for its share of the next block's lines.
    n_rows = len(leaves)
    share = len(lines) // max(n_rows * len(roots), 1) + 1
    for first_row in range(0, len(out), n_rows):
        block, start, line = out[first_row : first_row + n_rows], first_row * row_step, 0
        for group in range(len(roots)):
            for i in range(len(block)):
                for position in range(line, min(line + share, len(lines))):
                    prefetch(cells, start + lines[np.uint64(position)])
                line += share
                row = cells, np.uint64(start + i * row_step), np.uint64(column_step)
                _descend(row, nodes, tables, roots[group], depths[group], leaves[i])
            for member in range(min(_GROUP, len(outputs) - group * _GROUP)):
                tree = np.uint64(group * _GROUP + member)
                output = outputs[tree]
                for i in range(len(block)):
                    if values is None:
                        block[i, tree] = leaves[i, member] - roots[group, member]
                    else:
                        block[i, output] += values[leaves[i, member]]
