"""A classifier's labels: finding the classes, and turning labels into numbers, without gathering a lazy y."""

import numbers
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd

from daskboost.data.inputs.chunks import is_lazy
from daskboost.data.inputs.cubes import open_cubes
from daskboost.data.inputs.execution import Executor
from daskboost.data.inputs.map_rows import summarise_rows
from daskboost.data.inputs.order import has_index
from daskboost.data.inputs.targets import DROP_UNLABELLED, as_column, counted_rows, is_missing, read_target
from daskboost.options import NON_NEGATIVE, Options, check_argument

_CLASS_COUNTS = Options.__dataclass_fields__["num_class"].metadata["range"]


class ClassCounts(NamedTuple):
    """The classes that occur in rows of positive weight, in ascending order, and the number of such rows in each."""

    classes: np.ndarray
    counts: np.ndarray

    @classmethod
    def take(cls, y: Any, sample_weight: Any, executor: Executor, drops: bool) -> Self:
        """Count the classes of a y that may be lazy, chunk by chunk. Missing labels raise unless it `drops` them."""
        y, sample_weight = open_cubes({"y": y, "sample_weight": sample_weight}).values()
        if has_index(sample_weight) and not is_lazy(y) and not is_lazy(sample_weight):
            sample_weight = sample_weight.to_numpy()  # Training compares the indexes, and has X to judge them by.
        parts = summarise_rows(executor, _count_chunk, drops, {"y": y, "sample_weight": sample_weight})
        counts = cls.merge(parts or [cls.of([])])
        if parts and not len(counts.classes) and sample_weight is not None:
            raise ValueError("sample_weight is zero in every row. At least one weight must be positive.")
        return counts

    @classmethod
    def of(cls, labels: Any) -> Self:
        codes, distinct = factorize_labels(as_column(labels, "y"))
        _check_labels(codes, distinct, "y")
        return cls.merge([cls(distinct, np.bincount(codes, minlength=len(distinct)))])

    @classmethod
    def merge(cls, parts: list[Self]) -> Self:
        filled = [counts for counts in parts if len(counts.classes)] or parts  # Empty chunks have any dtype.
        try:
            classes, positions = np.unique(np.concatenate([c.classes for c in filled]), return_inverse=True)
        except TypeError as error:
            raise ValueError(f"Unknown label type: y mixes types that cannot be ordered ({error}).") from error
        if len(classes) > 1:
            check_argument("The number of classes in y", len(classes), _CLASS_COUNTS)
        return cls(classes, np.bincount(positions, np.concatenate([c.counts for c in filled])))


def _count_chunk(drops: bool, y: Any, sample_weight: Any = None) -> ClassCounts:
    counted = None if sample_weight is None else counted_rows(read_target(sample_weight, "sample_weight", 0))
    y = y if counted is None else y[counted]
    return ClassCounts.of(y[~is_missing(y)] if drops else y)


def factorize_labels(column: Any) -> tuple[np.ndarray, np.ndarray]:
    """Return each row's position among the distinct labels, or -1 if it has none, and those labels as an array."""
    if isinstance(column.dtype, np.dtype) and not column.dtype.isnative:  # pandas cannot hash these.
        column = column.astype(column.dtype.newbyteorder("="))
    codes, uniques = pd.factorize(column)
    distinct = np.asarray(uniques)
    if distinct.dtype == object:
        distinct = np.asarray(pd.Series(distinct, dtype=object).infer_objects())
    return np.where(np.ma.getmaskarray(column), -1, codes) if np.ma.is_masked(column) else codes, distinct


def _check_labels(codes: np.ndarray, distinct: np.ndarray, argument: str) -> None:
    """Refuse labels that cannot be classes."""
    if distinct.dtype.kind == "c":
        raise ValueError(f"Complex data not supported: {argument} has dtype {distinct.dtype}.")
    if codes.min(initial=0) < 0 or (distinct.dtype.kind == "f" and np.isinf(distinct).any()):
        raise ValueError(f"Input {argument} contains NaN, infinity or nulls. {DROP_UNLABELLED}")
    if distinct.dtype.kind == "f" and (fractions := distinct[distinct != np.rint(distinct)]).size:
        raise ValueError(
            f"Unknown label type: {argument} is continuous, with values such as {fractions[0]}. "
            "Give whole numbers, booleans or strings as classes, or use DaskBoostRegressor."
        )


class ClassEncoder(NamedTuple):
    """The step from each label to its position among the classes, and to its class's weight."""

    classes: np.ndarray
    class_weights: np.ndarray | None = None
    allows_new: bool = False  # whether a label of the right type may be of no class. Its position is then NaN.

    def encode(self, column: Any, weights: np.ndarray | None) -> tuple[np.ndarray, np.ndarray | None]:
        """Return positions and weights, as a `LabelEncoder`. At weight zero, a label of no class gives NaN."""
        positions = self._positions(column)
        is_unknown = positions < 0 if weights is None else (positions < 0) & (weights > 0)
        if is_unknown.any():
            self._check_unknown(column[is_unknown])
        if self.class_weights is not None:
            weights = self.class_weights.take(positions) * (1.0 if weights is None else weights)
        return np.where(positions < 0, np.nan, positions), weights

    def _positions(self, column: Any) -> np.ndarray:
        """Return each label's position among the classes, or -1."""
        if type(column) is np.ndarray and column.dtype.kind == self.classes.dtype.kind == "U":
            # pandas would make a Python string of every row, which takes several times as long.
            positions = self.classes[:-1].searchsorted(column)
            return np.where(self.classes.take(positions) == column, positions, -1)
        codes, distinct = factorize_labels(column)
        known = {label: position for position, label in enumerate(self.classes.tolist())}
        return np.array([*(known.get(label, -1) for label in distinct.tolist()), -1]).take(codes)

    def _check_unknown(self, column: Any) -> None:
        codes, distinct = factorize_labels(column)
        _check_labels(codes, distinct, "y")
        classes, labels = self.classes.tolist(), distinct.tolist()
        if strangers := [label for label in labels if _type_of(label) is not _type_of(classes[0])]:
            raise ValueError(
                f"y has the label {strangers[0]!r}, which is of another type than the classes {classes!r:.200}. "
                "Give the labels in the type that they had in training."
            )
        if not self.allows_new:
            raise ValueError(
                f"y has the label {labels[0]!r}, which is not among the classes {classes!r:.200}. Training must meet "
                "every class: in a row of positive weight, or in the `classes` of the first partial_fit."
            )


def _type_of(label: Any) -> type:
    """Return a label's type. Numbers and booleans compare with one another, so they count as one."""
    return numbers.Number if isinstance(label, numbers.Number | np.bool_) else type(label)


def class_weights(class_weight: Any, classes: np.ndarray, counts: ClassCounts) -> np.ndarray:
    """Return the weight of each of `classes` that the option `class_weight` asks for."""
    labels = classes.tolist()
    if isinstance(class_weight, str) and class_weight == "balanced":
        weights = counts.counts.sum() / (len(counts.counts) * counts.counts)
        class_weight = dict(zip(counts.classes.tolist(), weights.tolist(), strict=True))
    elif not isinstance(class_weight, Mapping):
        raise ValueError(f"class_weight must be None, 'balanced' or a dict by label, but is {class_weight!r}.")
    # As in scikit-learn, a spare key is fine once every class has one: a fold may lack a rare class.
    elif (spare := class_weight.keys() - labels) and not class_weight.keys() >= set(labels):
        raise ValueError(f"class_weight names {list(spare)!r:.200}, but the classes are {labels!r:.200}.")
    for label, weight in class_weight.items():
        check_argument(f"class_weight[{label!r}]", weight, NON_NEGATIVE)
    return np.array([class_weight.get(label, 1.0) for label in labels], np.float64)
