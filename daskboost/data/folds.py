"""Dividing a Dataset's rows into folds: at random, by group, or as the user says.

A random fold is a function of a row's index and label, so no list of rows is held. The others take a bit for each row.
"""

import functools
import heapq
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np

from daskboost.data.block import Block
from daskboost.data.inputs.order import hash_labels
from daskboost.data.inputs.targets import Summary, is_missing
from daskboost.data.views import BlockFunction, ByMask, Select
from daskboost.runtime.randomness import FOLDS, stream, uniforms

EachBlock = Callable[[BlockFunction], list[Any]]

# By Hoeffding's inequality, a quantile of n uniform draws strays by sqrt(20 / n) with a chance below 1e-17.
_STRAY = 20.0
_N_BUCKETS = 2**16


def count_classes(summary: Summary, n_classes: int) -> int:
    """Return the number of classes to spread evenly, or 1 if the labels are not classes or queries must stay whole."""
    n_classes = max(n_classes, 2)
    are_classes = summary.labels_are_integers and summary.label_min >= 0 and summary.label_max < n_classes
    return n_classes if are_classes and summary.n_targets == 1 and not summary.has_queries else 1


class FoldDraws(NamedTuple):
    """Gives a class and a random draw to each unit that is dealt to the folds: a whole query, or else a row."""

    key: int
    n_classes: int  # 1: the labels play no part

    def of(self, block: Block) -> tuple[np.ndarray, np.ndarray]:
        draws = uniforms(self.key, block.first_row, block.n_rows)
        if block.query_starts is not None:
            draws = draws[block.query_starts[:-1]]
        return block.labels.astype(np.intp) if self.n_classes > 1 else np.zeros(len(draws), np.intp), draws

    def with_weight(self, block: Block) -> tuple[np.ndarray, np.ndarray]:
        """Leave out the units of weight zero, which count for nothing and so must not fill a fold's share."""
        classes, draws = self.of(block)
        if block.weights is None:
            return classes, draws
        has_weight = block.weights > 0
        if block.query_starts is not None:
            has_weight = np.logical_or.reduceat(has_weight, block.query_starts[:-1])
        return classes[has_weight], draws[has_weight]

    def class_counts(self, block: Block) -> np.ndarray:
        return np.bincount(self.with_weight(block)[0], minlength=self.n_classes)

    def sift(self, n_folds: int, counts: np.ndarray, block: Block) -> tuple[np.ndarray, ...]:
        """Count the units that surely go to each class and fold. Return the classes and draws of the rest too."""
        classes, draws = self.with_weight(block)
        places = draws * n_folds
        reach = n_folds * (np.sqrt(_STRAY / counts.clip(1)) + n_folds / counts.clip(1))
        is_near = np.abs(places - np.rint(places)) <= reach[classes]
        sure = (classes * n_folds + places.astype(np.intp))[~is_near]
        return np.bincount(sure, minlength=self.n_classes * n_folds), classes[is_near], draws[is_near]


@dataclass(frozen=True)
class Folds:
    """Within each class, the units with the least draws are in fold 0, the next in fold 1, and so on."""

    units: FoldDraws
    boundaries: np.ndarray  # float64 (n_folds + 1, n_classes): the least draw of each fold, then infinity

    @classmethod
    def deal(cls, each_block: EachBlock, n_folds: int, n_classes: int, seed: int) -> Self:
        """Return folds whose sizes differ by at most one unit, in each class and in all. It takes two passes."""
        units = FoldDraws(int(stream(seed, FOLDS, 0)), n_classes)
        counts = np.sum(each_block(units.class_counts), axis=0)
        if counts.sum() < n_folds:
            raise ValueError(
                f"The data has only {counts.sum()} rows (or with qid, queries) of positive weight, but each of "
                f"{n_folds} folds needs one. Lower n_folds, or give a number for n_estimators if it is 'auto'."
            )
        sure, classes, draws = zip(*each_block(functools.partial(units.sift, n_folds, counts)), strict=True)
        near_shares = _shares(counts, n_folds) - np.sum(sure, axis=0).reshape(n_classes, n_folds)
        near_classes, near_draws = np.concatenate(classes), np.concatenate(draws)
        ordered = near_draws[np.lexsort((near_draws, near_classes))]
        boundaries = np.zeros((n_folds + 1, n_classes))
        for label, own in enumerate(np.split(ordered, near_shares.sum(axis=1).cumsum()[:-1])):
            boundaries[1:, label] = np.append(own, np.inf)[near_shares[label].cumsum()]
        return cls(units, boundaries)

    @classmethod
    def holdout(cls, share: float, seed: int) -> Self:
        """Return two folds, of which the first has about this share of the units. It takes no pass."""
        return cls(FoldDraws(int(stream(seed, FOLDS, 0)), 1), np.array([[0.0], [share], [np.inf]]))

    def selections(self, n_folds: int) -> list[Select]:
        """Return what selects the training rows and then the held-out rows of each of the first folds, in turn."""
        return [functools.partial(self._is_in, fold, wanted) for fold in range(n_folds) for wanted in (False, True)]

    def _is_in(self, fold: int, wanted: bool, block: Block) -> np.ndarray:
        return self.holds_out(fold, block) == wanted

    def holds_out(self, fold: int, block: Block) -> np.ndarray:
        """Return whether each row is in `fold`."""
        classes, draws = self.units.of(block)
        is_in = (self.boundaries[fold][classes] <= draws) & (draws < self.boundaries[fold + 1][classes])
        return is_in if block.query_starts is None else np.repeat(is_in, np.diff(block.query_starts))


def _shares(counts: np.ndarray, n_folds: int) -> np.ndarray:
    """Return the sizes, (n_classes, n_folds), when the classes are dealt round the folds in turn, like cards."""
    dealt = (np.append(0, counts.cumsum())[:, None] + np.arange(n_folds)[::-1]) // n_folds
    return np.diff(dealt, axis=0)


def group_buckets(groups: Any) -> np.ndarray:
    """Return a uint16 hash of each row's group, the same for equal values in any type. Whole buckets go to folds."""
    if is_missing(groups).any():
        raise ValueError("groups contains missing values. Every row needs its group.")
    import pandas as pd

    return (hash_labels(pd.Index(groups)) >> np.uint64(48)).astype(np.uint16)


def deal_groups(buckets: np.ndarray, n_folds: int, seed: int) -> np.ndarray:
    """Return each row's fold. Each group goes to the smallest fold so far.

    Larger groups go first, and those within a factor of two in a random order.
    """
    sizes = sum(np.bincount(part, minlength=_N_BUCKETS) for part in np.array_split(buckets, len(buckets) // 2**20 + 1))
    filled = np.flatnonzero(sizes)
    if len(filled) < n_folds:
        raise ValueError(f"n_folds is {n_folds}, but there are only {len(filled)} groups. Every fold needs one.")
    order = np.lexsort((uniforms(stream(seed, FOLDS, 1), 0, len(filled)), -np.frexp(np.take(sizes, filled))[1]))
    folds, heap = np.zeros(_N_BUCKETS, np.int8), [(0, fold) for fold in range(n_folds)]
    for bucket in filled[order].tolist():
        n_rows, folds[bucket] = heap[0]
        heapq.heapreplace(heap, (n_rows + np.take(sizes, bucket), heap[0][1]))
    return folds[buckets]


def numbered_selections(numbers: np.ndarray, most_folds: int) -> list[Select]:
    """Return the selections, as `Folds` does, given each row's fold. Rows of fold -1 are never held out."""
    if numbers.dtype.kind not in "iub" and (numbers.dtype.kind != "f" or (np.rint(numbers) != numbers).any()):
        raise ValueError("folds must give a whole number for each row, or -1 for a row that is never held out.")
    folds = np.setdiff1d(numbers, [-1])
    if not 0 < len(folds) <= most_folds:
        raise ValueError(
            f"folds has {len(folds):,} distinct folds, but 1 to {most_folds} are allowed. Did you mean groups?"
        )
    return [ByMask.of(test(numbers, fold)) for fold in folds for test in (np.not_equal, np.equal)]


def listed_selections(splits: Iterable[tuple[Any, Any]], n_rows: int, most_folds: int) -> list[Select]:
    """Return the selections, as `Folds` does, given the positions of each fold's training and held-out rows."""
    selections: list[Select] = []
    for sides in splits:
        if len(selections) == 2 * most_folds:
            raise ValueError(f"folds makes more than {most_folds} splits, and all are fitted at once. Use fewer.")
        for rows in sides:
            mask = np.zeros(n_rows, bool)
            mask[rows] = True
            selections.append(ByMask.of(mask))
    if not selections:
        raise ValueError("folds makes no split.")
    return selections
