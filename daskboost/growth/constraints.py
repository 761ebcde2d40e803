"""Which columns a node may split on, and in which direction: column sampling and both kinds of constraint."""

from typing import Any, NamedTuple

import numpy as np

from daskboost.data.inference import given_directions, parse_constraints
from daskboost.data.schema import Schema
from daskboost.jit import helper, kernel
from daskboost.options import Options
from daskboost.randomness import LEVEL_COLUMNS, NODE_COLUMNS, TREE_COLUMNS, mix, stream, uniform

_UNRESTRICTED = np.empty((0, 0, 0), np.bool_)


def monotone_directions(given: Any, schema: Schema) -> np.ndarray:
    """int8 (n_columns,): 1 for rising, -1 for falling and 0 for free."""
    directions = np.zeros(schema.n_columns, np.int8)
    for column, direction in given_directions(given, schema).items():
        if direction and schema.levels[column] is not None:
            raise ValueError(
                f"monotone_constraints names column {schema.label(column)}, which is read as unordered categories. To "
                "constrain it, give it an ordered category dtype, leave it out of categorical_features, and pass X "
                "and y themselves: a Dataset or an init_model that was made without the constraint keeps no order."
            )
        directions[column] = direction
    return directions


def interaction_groups(given: Any, schema: Schema) -> list[list[int]] | None:
    if given is None:
        return None
    groups = parse_constraints(given, "interaction_constraints")
    if any(isinstance(group, str) or not np.iterable(group) for group in groups):
        raise ValueError(f"interaction_constraints must be a list of lists of columns, but is {given!r}.")
    return [
        sorted({schema.column_index(name, "interaction_constraints") for name in group}) for group in groups
    ] or None


class NodeColumnSampler(NamedTuple):
    """What narrows a round's columns further, node by node."""

    columns: np.ndarray
    level_key: int
    by_level: float
    by_node: float
    groups: np.ndarray  # bool (n_groups, n_columns)


class ColumnSampler:
    """Sampling is by round, so the trees of a multiclass round share their columns and their histograms' layout."""

    def __init__(self, options: Options, n_columns: int) -> None:
        """`options` must be resolved, with its constraints by index."""
        self._seed, self._all = options.seed, np.arange(n_columns)
        self._by_tree = float(options.colsample_bytree)
        self._fractions = float(options.colsample_bylevel), float(options.colsample_bynode)
        groups = options.interaction_constraints or []
        self._groups = np.zeros((len(groups), n_columns), np.bool_)
        for membership, group in zip(self._groups, groups, strict=True):
            membership[group] = True
        self.restricts_nodes = bool(groups) or min(self._fractions) < 1

    def of_round(self, number: int) -> np.ndarray:
        """The columns that this round's trees may use, ascending."""
        if self._by_tree == 1:
            return self._all
        is_chosen = np.ones(len(self._all), np.bool_)
        _thin(is_chosen, self._by_tree, stream(self._seed, TREE_COLUMNS, number))
        return is_chosen.nonzero()[0]

    def for_nodes(self, number: int, columns: np.ndarray) -> NodeColumnSampler | None:
        if not self.restricts_nodes:
            return None
        return NodeColumnSampler(columns, stream(self._seed, LEVEL_COLUMNS, number), *self._fractions, self._groups)

    def of_nodes(self, number: int, columns: np.ndarray, nodes: np.ndarray, pairs: np.ndarray) -> np.ndarray:
        """bool (n_pairs, 2, n_columns): what each of `pairs[:, :2]` may use of the round's `columns`. Empty for all."""
        if not self.restricts_nodes:
            return _UNRESTRICTED
        is_allowed = np.zeros((len(pairs), 2, len(self._all)), np.bool_)
        allow_columns(nodes, pairs, self.for_nodes(number, columns), is_allowed)
        return is_allowed


@kernel
def _thin(is_chosen: np.ndarray, fraction: float, key: int) -> None:
    """Keep exactly max(1, floor(fraction * n)) of the n chosen, all sets being equally likely."""
    if fraction == 1:
        return
    n_left = 0
    for column in range(len(is_chosen)):
        n_left += is_chosen[column]
    n_wanted = max(1, int(fraction * n_left + 1e-9))
    for column in range(len(is_chosen)):
        if is_chosen[column]:
            is_chosen[column] = uniform(key, column) * n_left < n_wanted
            n_wanted, n_left = n_wanted - is_chosen[column], n_left - 1


@helper
def _keep_interacting(nodes: np.ndarray, index: int, groups: np.ndarray, is_allowed: np.ndarray) -> None:
    """Below the root a node may use the columns on its path, and those of every group that holds them all."""
    marks = is_allowed.view(np.uint8)  # Bit 0 says sampled, and bit 1 that the constraints agree.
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
def allow_columns(nodes: np.ndarray, pairs: np.ndarray, sampler: NodeColumnSampler, out: np.ndarray) -> None:
    columns, level_key, by_level, by_node, groups = sampler
    for pair in range(len(pairs)):
        for side in range(2):
            index = pairs[pair, side]
            if index < 0:
                continue
            sampled = out[pair, side]
            for column in range(len(sampled)):
                sampled[column] = False
            for column in columns:
                sampled[column] = True
            _thin(sampled, by_level, mix(level_key, nodes[index].depth))
            _thin(sampled, by_node, mix(nodes[index].key, NODE_COLUMNS))
            if len(groups) and nodes[index].parent >= 0:
                _keep_interacting(nodes, index, groups, sampled)
