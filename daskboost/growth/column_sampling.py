"""Which columns a node may split on, by column sampling and by interaction constraints."""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from daskboost.options import ResolvedOptions
from daskboost.runtime.heap import pop, push
from daskboost.runtime.jit import helper, kernel, subroutine
from daskboost.runtime.math import log
from daskboost.runtime.randomness import LEVEL_COLUMNS, NODE_COLUMNS, TREE_COLUMNS, mix, stream, uniform


class ColumnOdds(NamedTuple):
    """The weights of the columns, and a heap to draw by them. All are empty if every column has the same odds."""

    weights: np.ndarray  # float64 (n_columns,)
    heap_keys: np.ndarray
    heap_items: np.ndarray


class NodeColumnSampler(NamedTuple):
    """What narrows a round's columns further, node by node."""

    columns: np.ndarray  # int64: the round's.
    level_key: int
    by_level: float
    by_node: float
    groups: np.ndarray  # bool (n_groups, n_columns): the interaction constraints.
    odds: ColumnOdds


class ColumnSampler:
    """Sampling is by round, so the trees of a multiclass round share their columns and their histograms' layout."""

    def __init__(self, options: ResolvedOptions, n_columns: int, empty: tuple[int, ...]) -> None:
        """The `empty` columns take no place in a sample, so that a CSV's trailing separator changes nothing."""
        self._seed, self._is_filled = options.seed, np.ones(n_columns, np.uint8)
        self._is_filled[list(empty)] = len(empty) == n_columns
        weights = np.array(options.feature_weights or (), np.float64)
        self._is_filled[np.flatnonzero(weights == 0)] = False
        self._odds = ColumnOdds(weights, np.empty(len(weights)), np.empty(len(weights), np.int64))
        self._by_tree = float(options.colsample_bytree)
        self._by_level, self._by_node = float(options.colsample_bylevel), float(options.colsample_bynode)
        groups = options.interaction_constraints or []
        self._groups = np.zeros((len(groups), n_columns), np.bool_)
        for membership, group in zip(self._groups, groups, strict=True):
            membership[group] = True
        self.restricts_nodes = bool(groups) or min(self._by_level, self._by_node) < 1

    @cached_property
    def _filled(self) -> np.ndarray:
        return self._is_filled.nonzero()[0]

    def of_round(self, number: int) -> np.ndarray:
        """Return the columns that this round's trees may use, in ascending order."""
        if self._by_tree == 1:
            return self._filled
        is_chosen = self._is_filled.copy()
        _thin(is_chosen, self._by_tree, stream(self._seed, TREE_COLUMNS, number), self._odds)
        return is_chosen.nonzero()[0]

    def for_nodes(self, number: int) -> NodeColumnSampler:
        """Return what draws each node's columns from the round's."""
        key = stream(self._seed, LEVEL_COLUMNS, number)
        return NodeColumnSampler(self.of_round(number), key, self._by_level, self._by_node, self._groups, self._odds)

    def of_nodes(self, number: int, nodes: np.ndarray, wanted: np.ndarray) -> np.ndarray:
        """Return which columns each of the `wanted` nodes may use: uint8 (n, n_columns), or (n, 0) for the round's."""
        is_allowed = np.zeros((len(wanted), len(self._is_filled) * self.restricts_nodes), np.uint8)
        if self.restricts_nodes:
            allow_columns(nodes, wanted, self.for_nodes(number), is_allowed)
        return is_allowed


@subroutine
def _thin_by_weight(is_chosen: np.ndarray, n_wanted: int, key: int, odds: ColumnOdds) -> None:
    """Keep those whose exponential waiting times end first, which is a weighted draw without replacement."""
    size = np.int64(0)
    for column in range(len(is_chosen)):
        if is_chosen[column]:
            wait = -log(1 - uniform(key, column)) / odds.weights[column]
            size = push(odds.heap_keys, odds.heap_items, size, wait, column)
            if size > n_wanted:
                is_chosen[pop(odds.heap_keys, odds.heap_items, size)] = False
                size -= 1


@kernel
def _thin(is_chosen: np.ndarray, fraction: float, key: int, odds: ColumnOdds) -> None:
    """Keep exactly max(1, floor(fraction * n)) of the n chosen. Without weights, all sets are equally likely."""
    if fraction == 1:
        return
    n_left = 0
    for column in range(len(is_chosen)):
        n_left += is_chosen[column]
    n_wanted = max(1, int(fraction * n_left + 1e-9))
    if len(odds.weights):
        _thin_by_weight(is_chosen, n_wanted, key, odds)
        return
    for column in range(len(is_chosen)):
        if is_chosen[column]:
            is_chosen[column] = uniform(key, column) * n_left < n_wanted
            n_wanted, n_left = n_wanted - is_chosen[column], n_left - 1


@helper
def _keep_interacting(nodes: np.ndarray, index: int, groups: np.ndarray, is_allowed: np.ndarray) -> None:
    """Below the root a node may use the columns on its path, and those of every group that holds them all."""
    marks = is_allowed  # Meanwhile bit 0 says sampled, and bit 1 that the constraints agree.
    for group in range(len(groups)):
        holds_path, node = True, nodes[index]
        while node.parent >= 0:
            holds_path &= groups[group, node.parent_feature]
            marks[node.parent_feature] |= 2
            node = nodes[node.parent]
        for column in range(len(marks) if holds_path else 0):
            marks[column] |= 2 * groups[group, column]
    for column in range(len(marks)):
        marks[column] = marks[column] == 3


@kernel
def allow_columns(nodes: np.ndarray, wanted: np.ndarray, sampler: NodeColumnSampler, out: np.ndarray) -> None:
    """Mark in ``out[i]`` the columns that node ``wanted[i]`` may use, unless that is -1."""
    for position in range(len(wanted)):
        index, is_allowed = wanted[position], out[position]
        if index < 0:
            continue
        for column in range(len(is_allowed)):
            is_allowed[column] = False
        for column in sampler.columns:
            is_allowed[column] = True
        _thin(is_allowed, sampler.by_level, mix(sampler.level_key, nodes[index].depth), sampler.odds)
        _thin(is_allowed, sampler.by_node, mix(nodes[index].key, NODE_COLUMNS), sampler.odds)
        if len(sampler.groups) and nodes[index].parent >= 0:
            _keep_interacting(nodes, index, sampler.groups, is_allowed)
