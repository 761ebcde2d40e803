"""Prediction by walking each row down each tree: for few rows, wide rows, large trees and leaf indices."""

from typing import Any

import numpy as np

from daskboost.data.tables import flatten
from daskboost.jit import helper, kernel
from daskboost.model.forest import Forest
from daskboost.model.rules import Rules, goes_right

_LANES = 128
_CACHED_CELLS = 2**16  # Wide rows are taken a few at a time, so that they stay in cache from tree to tree.


def walk_cycles(forest: Forest) -> float:
    """Roughly the processor cycles that a row takes to walk."""
    return 6.5 * float(np.sum(np.log2(forest.n_leaves) + 1))


class Walker:
    def __init__(self, forest: Forest, rules: Rules) -> None:
        self._rules, self._tables = rules
        self._roots = forest.node_starts[:-1].astype(np.uint32)
        self._outputs = forest.outputs.astype(np.uint32)
        self._values = np.ascontiguousarray(forest.nodes["value"])

    def add_margins(self, X: np.ndarray, out: np.ndarray) -> None:
        """Add to `out` (n_rows, n_outputs)."""
        scratch = np.empty((4, _LANES), np.uint64)
        rows = flatten(X)
        n_rows = min(_CACHED_CELLS // max(rows[1], 1) + 1, _LANES)
        _add_margins(rows, n_rows, self._rules, self._tables, self._roots, self._outputs, self._values, scratch, out)

    def write_leaves(self, X: np.ndarray, out: np.ndarray) -> None:
        """Fill `out` (n_rows, n_trees)."""
        _write_leaves(flatten(X), self._rules, self._tables, self._roots, np.empty((4, _LANES), np.uint64), out)


@helper
def _descend(X: Any, first_row: int, n_rows: int, rules: Any, tables: Any, roots: Any, scratch: Any) -> None:
    """Put the leaf of each row in each tree in ``scratch[0]``, tree after tree.

    Each pair is a lane. Lanes take their steps in turn, so that their loads overlap. Those at a leaf mark time until
    they are half of all: dropping each at once would make every step wait for the one before.
    """
    cells, row_step, column_step = X
    leaves, lanes, positions, row_starts = scratch[0], scratch[1], scratch[2], scratch[3]
    n_lanes = np.uint64(0)
    for root in roots:
        for row in range(first_row, first_row + n_rows):
            lanes[n_lanes], positions[n_lanes], row_starts[n_lanes] = n_lanes, root, row * row_step
            n_lanes += np.uint64(1)
    while n_lanes:
        n_moving = np.uint64(0)
        for i in range(n_lanes):
            rule = rules[positions[i]]
            value = cells[row_starts[i] + np.uint64(rule.feature * column_step)]
            position = np.uint64(rule.left + goes_right(rule, value, tables))
            positions[i] = position
            n_moving += np.uint64(rules[position].is_split)
        if n_moving + n_moving > n_lanes:
            continue
        for i in range(n_lanes):
            leaves[lanes[i]] = positions[i]
        if not n_moving:
            break
        n_kept = np.uint64(0)
        for i in range(n_lanes):
            position = positions[i]
            lanes[n_kept], positions[n_kept], row_starts[n_kept] = lanes[i], position, row_starts[i]
            n_kept += np.uint64(rules[position].is_split)
        n_lanes = n_kept


@kernel
def _add_margins(
    X: Any, n_rows: int, rules: Any, tables: Any, roots: Any, outputs: Any, values: Any, scratch: Any, out: Any
) -> None:
    for first_row in range(0, len(out), n_rows):
        block = out[first_row : first_row + n_rows]
        n_trees = _LANES // len(block)
        for first in range(0, len(roots), n_trees):
            _descend(X, first_row, len(block), rules, tables, roots[first : first + n_trees], scratch)
            for tree in range(first, min(first + n_trees, len(roots))):
                leaves = scratch[0, (tree - first) * len(block) :]
                for i in range(len(block)):
                    block[i, outputs[tree]] += values[leaves[i]]


@kernel
def _write_leaves(X: Any, rules: Any, tables: Any, roots: Any, scratch: Any, out: Any) -> None:
    for first_row in range(0, len(out), _LANES):
        block = out[first_row : first_row + _LANES]
        for tree in range(len(roots)):
            _descend(X, first_row, len(block), rules, tables, roots[tree : tree + 1], scratch)
            for i in range(len(block)):
                block[i, tree] = scratch[0, i] - roots[tree]
