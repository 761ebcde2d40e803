"""Prediction by walking each row down each tree: for few rows, wide rows, large trees and leaf indices."""

from typing import Any

import numpy as np

from daskboost.jit import helper, kernel
from daskboost.model.forest import Forest
from daskboost.model.rules import Rules, goes_right

_BLOCK = 64


class Walker:
    def __init__(self, forest: Forest, rules: Rules) -> None:
        self._rules = rules.nodes
        self._tables = rules.tables if len(rules.tables) else None
        self._roots = forest.node_starts[:-1].astype(np.uint32)
        self._outputs = forest.outputs
        self._values = np.ascontiguousarray(forest.nodes["value"])

    def add_margins(self, X: np.ndarray, out: np.ndarray) -> None:
        scratch = np.empty(_BLOCK, np.uint32)
        _add_margins(X, self._rules, self._tables, self._roots, self._outputs, self._values, scratch, out)

    def write_leaves(self, X: np.ndarray, out: np.ndarray) -> None:
        _write_leaves(X, self._rules, self._tables, self._roots, np.empty(_BLOCK, np.uint32), out)


@helper
def _descend(X: Any, first: int, n_rows: int, rules: Any, tables: Any, root: Any, positions: Any) -> None:
    for i in range(n_rows):
        position = root
        while rules[position].is_split:
            rule = rules[position]
            position = np.uint32(rule.left + goes_right(rule, X[first + i, rule.feature], tables))
        positions[i] = position


@kernel
def _add_margins(
    X: Any, rules: Any, tables: Any, roots: Any, outputs: Any, values: Any, positions: Any, out: Any
) -> None:
    for first in range(0, len(X), _BLOCK):
        n_rows = min(_BLOCK, len(X) - first)
        for tree in range(len(roots)):
            _descend(X, first, n_rows, rules, tables, roots[tree], positions)
            for i in range(n_rows):
                out[np.uint64(first + i), np.uint64(outputs[tree])] += values[positions[i]]


@kernel
def _write_leaves(X: Any, rules: Any, tables: Any, roots: Any, positions: Any, out: Any) -> None:
    for first in range(0, len(X), _BLOCK):
        n_rows = min(_BLOCK, len(X) - first)
        for tree in range(len(roots)):
            _descend(X, first, n_rows, rules, tables, roots[tree], positions)
            for i in range(n_rows):
                out[first + i, tree] = positions[i] - roots[tree]
