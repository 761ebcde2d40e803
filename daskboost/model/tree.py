"""A fitted ensemble as plain data: its nodes, trees and rounds, and the factors on them from momentum and dropout."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from daskboost.data.columns.schema import Schema

LEAF = -1

NODE = np.dtype(
    [
        ("feature", np.int32),  # LEAF at a leaf
        ("left", np.int32),  # the right child is left + 1; LEAF at a leaf
        ("threshold", np.float64),  # x <= threshold goes left; +inf parts present values from missing ones
        ("value", np.float64),  # what the node adds to the margin as a leaf, the learning rate included
        ("gain", np.float64),  # 0 at a leaf
        ("cover", np.float64),  # the sum of hessians
        ("count", np.int64),  # training rows; 0 if unknown
        ("category_start", np.int32),  # the levels categories[start:stop] go right; all others, unseen too, go left
        ("category_stop", np.int32),
        ("is_categorical", np.bool_),  # the list of levels may be empty, when only missing values go right
        ("missing_left", np.bool_),
    ],
    align=True,
)


@dataclass(frozen=True, eq=False)
class Tree:
    """One tree. Nodes are numbered breadth first from the root, 0."""

    nodes: np.ndarray  # NODE (n_nodes,)
    categories: np.ndarray  # int32: positions in the schema's list of a column's levels, ascending within a node
    output: int  # the margin that this tree adds to


@dataclass(frozen=True, eq=False)
class Round:
    """What one boosting round did to the margins x, given those of the two rounds before:

        x[k] = x[k-1] + momentum * (x[k-1] - x[k-2]) + trees

    With d > 0 earlier rounds dropped, those are scaled by d / (d + 1) for good, and `trees` by 1 / (d + 1).
    """

    trees: tuple[Tree, ...]  # one for each output, and that again for each further parallel tree; may have fewer
    momentum: float = 0.0
    dropped: tuple[int, ...] = ()


@dataclass(kw_only=True, eq=False, repr=False)
class Ensemble:
    """The data of a `Model`, which is all that files, tables and plots read. `Model` documents the attributes."""

    schema: Schema
    objective: dict[str, Any]
    base_margin: Any  # Whatever is given becomes float64 (n_outputs,).
    rounds: list[Round]
    options: dict[str, Any] = field(default_factory=dict)
    history: dict[str, Any] = field(default_factory=dict)
    best_iteration: int | None = None

    def __post_init__(self) -> None:
        self.base_margin, self.rounds = np.array(self.base_margin, np.float64, ndmin=1), list(self.rounds)
        self.options, self.history = self.schema.with_column_keys(self.options or {}), self.history or {}

    @property
    def n_rounds(self) -> int:
        return len(self.rounds)

    @property
    def n_trees(self) -> int:
        return sum(len(this.trees) for this in self.rounds)

    @property
    def n_outputs(self) -> int:
        return len(self.base_margin)

    @property
    def output_kind(self) -> str:
        """What several outputs stand for: "target", "quantile" or "class"."""
        if "num_target" in self.objective:
            return "target"
        return "quantile" if "quantile_alpha" in self.objective else "class"

    @property
    def output_names(self) -> list[Any]:
        """The name of each output: that of its target, its quantile, or else its number."""
        names = {"target": self.schema.target_names, "quantile": self.objective.get("quantile_alpha")}
        return np.ravel(names.get(self.output_kind) or range(self.n_outputs)).tolist()


def has_split(trees: Iterable[Tree]) -> bool:
    return any(len(tree.nodes) > 1 for tree in trees)


class Multipliers:
    """The factor on each round's trees, kept up to date as rounds are added. A round touches only those it changes."""

    def __init__(self) -> None:
        self._current, self._previous = np.zeros(0), np.zeros(0)
        self._n_rounds = 0
        self._first_changed = 0  # The last round left the factors before this one as they were.

    def of(self, rounds: Sequence[Round]) -> np.ndarray:
        """Return the factors once all of `rounds` are done. They must begin with the rounds of the previous call."""
        if len(rounds) > len(self._current):
            spare = np.zeros(len(rounds))
            self._current, self._previous = np.append(self._current, spare), np.append(self._previous, spare)
        for this in rounds[self._n_rounds :]:
            self._add(this)
        return self._current[: self._n_rounds]

    def _add(self, this: Round) -> None:
        current, index = self._current, self._n_rounds
        moving = slice(self._first_changed, index)
        change = current[moving] - self._previous[moving] if this.momentum else None
        self._previous[moving] = current[moving]
        if change is None:
            self._first_changed = index
        else:
            current[moving] += this.momentum * change
        n_dropped = len(this.dropped)
        if n_dropped:
            current[list(this.dropped)] *= n_dropped / (n_dropped + 1)
            self._first_changed = min(self._first_changed, *this.dropped)
        current[index] = 1 / (n_dropped + 1)
        self._n_rounds += 1


def round_multipliers(rounds: Sequence[Round]) -> np.ndarray:
    """Return the factor on each round's trees once all of `rounds` are done, as float64 (n_rounds,).

    Later rounds change the factors of earlier ones, so a model cut back needs those of its own rounds.
    """
    return Multipliers().of(rounds)
