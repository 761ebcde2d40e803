"""Cross-validation folds as a function of each row's index and label, so that no list of rows is ever held."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np

from daskboost.data.block import Block
from daskboost.randomness import FOLDS, stream, uniforms

EachBlock = Callable[[Callable[[Block], Any]], list[Any]]

# By Hoeffding's inequality, a quantile of n uniform draws strays by sqrt(20 / n) with a chance below 1e-17.
_STRAY = 20.0


class Units(NamedTuple):
    """What is dealt to the folds: whole queries if there are any, else rows. Each has a class and a random draw."""

    key: int
    n_classes: int  # 1: the labels play no part

    def of(self, block: Block) -> tuple[np.ndarray, np.ndarray]:
        draws = uniforms(self.key, block.first_row, block.n_rows)
        if block.query_starts is not None:
            draws = draws[block.query_starts[:-1]]
        return block.labels.astype(np.intp) if self.n_classes > 1 else np.zeros(len(draws), np.intp), draws

    def with_weight(self, block: Block) -> tuple[np.ndarray, np.ndarray]:
        """Units of weight zero count for nothing, so they must not fill a fold's share."""
        classes, draws = self.of(block)
        if block.weights is None:
            return classes, draws
        has_weight = block.weights > 0
        if block.query_starts is not None:
            has_weight = np.logical_or.reduceat(has_weight, block.query_starts[:-1])
        return classes[has_weight], draws[has_weight]

    def class_counts(self, block: Block) -> np.ndarray:
        return np.bincount(self.with_weight(block)[0], minlength=self.n_classes)

    def sift(self, n_folds: int, counts: np.ndarray, block: Block) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """How many units surely go to each class and fold; and the classes and draws of the few near a boundary."""
        classes, draws = self.with_weight(block)
        places = draws * n_folds
        reach = n_folds * (np.sqrt(_STRAY / counts.clip(1)) + n_folds / counts.clip(1))
        is_near = np.abs(places - np.rint(places)) <= reach[classes]
        sure = (classes * n_folds + places.astype(np.intp))[~is_near]
        return np.bincount(sure, minlength=self.n_classes * n_folds), classes[is_near], draws[is_near]


@dataclass(frozen=True)
class Folds:
    """Within each class, the units with the least draws are in fold 0, the next in fold 1, and so on."""

    units: Units
    boundaries: np.ndarray  # float64 (n_folds + 1, n_classes): the least draw of each fold, then infinity

    @classmethod
    def deal(cls, each_block: EachBlock, n_folds: int, n_classes: int, seed: int) -> Self:
        """Folds whose sizes differ by at most one unit, in each class and in all. It takes two passes."""
        units = Units(int(stream(seed, FOLDS, 0)), n_classes)
        counts = np.sum(each_block(units.class_counts), axis=0)
        if counts.sum() < n_folds:
            raise ValueError(
                f"n_folds is {n_folds}, but the data has only {counts.sum()} rows (or with qid, queries) "
                "of positive weight. Every fold needs one."
            )
        sure, classes, draws = zip(*each_block(functools.partial(units.sift, n_folds, counts)), strict=True)
        near_shares = _shares(counts, n_folds) - np.sum(sure, axis=0).reshape(n_classes, n_folds)
        near_classes, near_draws = np.concatenate(classes), np.concatenate(draws)
        ordered = near_draws[np.lexsort((near_draws, near_classes))]
        boundaries = np.zeros((n_folds + 1, n_classes))
        for label, own in enumerate(np.split(ordered, near_shares.sum(axis=1).cumsum()[:-1])):
            boundaries[1:, label] = np.append(own, np.inf)[near_shares[label].cumsum()]
        return cls(units, boundaries)

    def holds_out(self, fold: int, block: Block) -> np.ndarray:
        """Whether each row is in `fold`."""
        classes, draws = self.units.of(block)
        is_in = (self.boundaries[fold][classes] <= draws) & (draws < self.boundaries[fold + 1][classes])
        return is_in if block.query_starts is None else np.repeat(is_in, np.diff(block.query_starts))

    def training_weights(self, fold: int, block: Block) -> np.ndarray:
        return np.where(self.holds_out(fold, block), 0.0, 1.0 if block.weights is None else block.weights)

    def held_out_weights(self, fold: int, block: Block) -> np.ndarray:
        return np.where(self.holds_out(fold, block), 1.0 if block.weights is None else block.weights, 0.0)


def _shares(counts: np.ndarray, n_folds: int) -> np.ndarray:
    """The size of each class in each fold, when the classes are dealt round the folds one after another, like cards."""
    dealt = (np.append(0, counts.cumsum())[:, None] + np.arange(n_folds)[::-1]) // n_folds
    return np.diff(dealt, axis=0)
