"""FastTree's penalties on the first use and the reuse of a column."""

import numpy as np

from daskboost.model.tree import LEAF, Round
from daskboost.options import ResolvedOptions


class Penalties:
    """Uses are counted over the whole ensemble. `values` changes in place, and is empty when both are off."""

    def __init__(self, options: ResolvedOptions, n_columns: int) -> None:
        self._first_use, self._reuse = options.feature_first_use_penalty, options.feature_reuse_penalty
        self.are_on = bool(self._first_use or self._reuse)
        self._uses = np.zeros(n_columns if self.are_on else 0, np.int64)
        self.values = np.full(len(self._uses), float(self._first_use))

    def count_splits(self, table: np.ndarray) -> None:
        if self.are_on:
            self._count(table["feature"])

    def count_round(self, finished: Round) -> None:
        for tree in finished.trees if self.are_on else ():
            self._count(tree.nodes["feature"][tree.nodes["left"] != LEAF])

    def _count(self, columns: np.ndarray) -> None:
        np.add.at(self._uses, columns, 1)
        self.values[columns] = self._reuse * np.log(self._uses[columns] + 1)
