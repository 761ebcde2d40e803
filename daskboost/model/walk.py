"""Prediction by walking each row down each tree: for few rows, wide rows, large trees and leaf indices."""

from typing import Any

import numpy as np

from daskboost.data.tables import flatten
from daskboost.jit import helper, kernel
from daskboost.model.forest import Forest
from daskboost.model.rules import Rules, goes_right

_BLOCK = 128


class Walker:
    def __init__(self, forest: Forest, rules: Rules) -> None:
        self._rules, self._tables = rules
        self._roots = forest.node_starts[:-1].astype(np.uint32)
        self._outputs = forest.outputs.astype(np.uint32)
        self._values = np.ascontiguousarray(forest.nodes["value"])

    def add_margins(self, X: np.ndarray, out: np.ndarray) -> None:
        """Add to `out` (n_rows, n_outputs)."""
        scratch = np.empty((2, _BLOCK), np.uint32)
        _add_margins(flatten(X), self._rules, self._tables, self._roots, self._outputs, self._values, scratch, out)

    def write_leaves(self, X: np.ndarray, out: np.ndarray) -> None:
        """Fill `out` (n_rows, n_trees)."""
        _write_leaves(flatten(X), self._rules, self._tables, self._roots, np.empty((2, _BLOCK), np.uint32), out)


@helper
def _descend(X: Any, first_row: int, n_rows: int, rules: Any, tables: Any, root: Any, scratch: Any) -> None:
    """Put each row's leaf in ``scratch[0]``. Rows take their steps in turn, so that their loads overlap."""
    cells, row_step, column_step = X
    positions, moving = scratch[0], scratch[1]
    for i in range(n_rows):
        positions[i], moving[i] = root, i
    n_moving = np.uint64(n_rows)
    while n_moving:
        n_left = np.uint64(0)
        for j in range(n_moving):
            i = moving[j]
            rule = rules[positions[i]]
            value = cells[np.uint64((first_row + i) * row_step + rule.feature * column_step)]
            position = np.uint32(rule.left + goes_right(rule, value, tables))
            positions[i], moving[n_left] = position, i
            n_left += np.uint64(rules[position].is_split)
        n_moving = n_left


@kernel
def _add_margins(
    X: Any, rules: Any, tables: Any, roots: Any, outputs: Any, values: Any, scratch: Any, out: Any
) -> None:
    for first_row in range(0, len(out), _BLOCK):
        block = out[first_row : first_row + _BLOCK]
        for tree in range(len(roots)):
            _descend(X, first_row, len(block), rules, tables, roots[tree], scratch)
            for i in range(len(block)):
                block[i, outputs[tree]] += values[scratch[0, i]]


@kernel
def _write_leaves(X: Any, rules: Any, tables: Any, roots: Any, scratch: Any, out: Any) -> None:
    for first_row in range(0, len(out), _BLOCK):
        block = out[first_row : first_row + _BLOCK]
        for tree in range(len(roots)):
            _descend(X, first_row, len(block), rules, tables, roots[tree], scratch)
            for i in range(len(block)):
                block[i, tree] = scratch[0, i] - roots[tree]
