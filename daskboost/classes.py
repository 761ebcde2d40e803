"""A classifier's labels: finding the classes, and turning labels into numbers, without gathering a lazy y."""

from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import dask.array as da
import numpy as np
import pandas as pd
from dask.task_spec import Task

from daskboost.data.chunks import is_dask_frame, open_chunks
from daskboost.data.execution import Executor, add_tasks, reduce_in_tree
from daskboost.data.inputs import is_lazy, map_rows
from daskboost.data.targets import as_column, read_numbers
from daskboost.options import NON_NEGATIVE, Options, check_argument

_CLASS_COUNTS = Options.__dataclass_fields__["num_class"].metadata["range"]


class Census(NamedTuple):
    """The classes that occur, in ascending order, and the rows of each."""

    classes: np.ndarray
    counts: np.ndarray

    @classmethod
    def take(cls, y: Any, executor: Executor) -> Self:
        if not is_lazy(y):
            return cls.of(y)
        graph, chunks = open_chunks({"y": y})
        tasks = [Task(None, cls.of, chunks["y"].chunk(i)) for i in range(len(chunks["y"].keys))]
        return executor.compute(graph, reduce_in_tree(graph, add_tasks(graph, "classes", tasks), cls.merge))

    @classmethod
    def of(cls, labels: Any) -> Self:
        codes, distinct = factorize(labels, "y")
        if distinct.dtype.kind == "f" and (fractions := distinct[distinct != np.rint(distinct)]).size:
            raise ValueError(
                f"Unknown label type: y is continuous, with values such as {fractions[0]}. "
                "Give whole numbers, booleans or strings as classes, or use DaskBoostRegressor."
            )
        return cls.merge([cls(distinct, np.bincount(codes, minlength=len(distinct)))])

    @classmethod
    def merge(cls, censuses: list[Self]) -> Self:
        filled = [census for census in censuses if len(census.classes)] or censuses  # Empty chunks have any dtype.
        try:
            classes, positions = np.unique(np.concatenate([c.classes for c in filled]), return_inverse=True)
        except TypeError as error:
            raise ValueError(f"Unknown label type: y mixes types that cannot be ordered ({error}).") from error
        if len(classes) > 1:
            check_argument("The number of classes in y", len(classes), _CLASS_COUNTS)
        return cls(classes, np.bincount(positions, np.concatenate([c.counts for c in filled])))


def factorize(labels: Any, argument: str) -> tuple[np.ndarray, np.ndarray]:
    """Each row's position among the distinct labels, and those labels, in a NumPy type."""
    column = as_column(labels, argument)
    codes, uniques = pd.factorize(column)
    distinct = np.asarray(uniques)
    if distinct.dtype == object:
        distinct = np.asarray(pd.Series(distinct, dtype=object).infer_objects())
    if distinct.dtype.kind == "c":
        raise ValueError(f"Complex data not supported: {argument} has dtype {distinct.dtype}.")
    if codes.min(initial=0) < 0 or np.ma.is_masked(column) or (distinct.dtype.kind == "f" and np.isinf(distinct).any()):
        raise ValueError(f"Input {argument} contains NaN, infinity or nulls. Drop such rows or give them a class.")
    return codes, distinct


class Lookup(NamedTuple):
    """A number for each class: its position, or its weight."""

    numbers: dict[Any, float]
    argument: str = "y"
    unknown: float | None = None  # the number for any other label; None refuses it

    @classmethod
    def positions(cls, classes: np.ndarray, argument: str = "y", unknown: float | None = None) -> Self:
        return cls({label: position for position, label in enumerate(classes.tolist())}, argument, unknown)

    def apply(self, y: Any) -> Any:
        """The number of each row's label, lazily if `y` is lazy."""
        if is_dask_frame(y):  # It stays a frame, so that what it shares with X is computed once.
            return y.map_partitions(_look_up_partition, self.look_up, meta=("y", np.float64))
        if not is_lazy(y):
            return self.look_up(y)
        return map_rows(_as_table(y), Lookup.look_up, self, shape=(), dtype=np.float64)

    def look_up(self, labels: Any) -> np.ndarray:
        codes, distinct = factorize(labels, self.argument)
        numbers = [self.numbers.get(label, self.unknown) for label in distinct.tolist()]
        if None in numbers:
            raise ValueError(
                f"{self.argument} has the label {distinct.tolist()[numbers.index(None)]!r}, which is not among the "
                f"classes {list(self.numbers)!r:.200}. Training must meet every class: in y, or in the `classes` of "
                "the first partial_fit."
            )
        return np.array(numbers, np.float64).take(codes)


def _look_up_partition(labels: Any, look_up: Any) -> pd.Series:
    return pd.Series(look_up(labels), labels.index, name="y")


def _as_table(column: Any) -> Any:
    """A lazy column with two axes, as `map_rows` wants it."""
    if is_dask_frame(column):
        return column.to_frame() if column.ndim == 1 else column
    array = column if isinstance(column, da.Array) else da.from_zarr(column)
    return array[:, None] if array.ndim == 1 else array


def class_weights(class_weight: Any, classes: np.ndarray, census: Census) -> Lookup:
    """The weights that the option `class_weight` asks for."""
    if isinstance(class_weight, str) and class_weight == "balanced":
        weights = census.counts.sum() / (len(census.counts) * census.counts)
        return Lookup(dict(zip(census.classes.tolist(), weights.tolist(), strict=True)))
    if not isinstance(class_weight, Mapping):
        raise ValueError(f"class_weight must be None, 'balanced' or a dict by label, but is {class_weight!r}.")
    labels = classes.tolist()
    # As in scikit-learn, a spare key is fine once every class has one: a fold may lack a rare class.
    if (spare := class_weight.keys() - labels) and not class_weight.keys() >= set(labels):
        raise ValueError(f"class_weight names {list(spare)!r:.200}, but the classes are {labels!r:.200}.")
    for label, weight in class_weight.items():
        check_argument(f"class_weight[{label!r}]", weight, NON_NEGATIVE)
    return Lookup({label: class_weight.get(label, 1.0) for label in labels})


def weigh_rows(y: Any, weights: Lookup, sample_weight: Any) -> Any:
    """Each row's class weight times its `sample_weight`, lazily if either is lazy."""
    by_class = weights.apply(y)
    if sample_weight is None:
        return by_class
    first, second = (by_class, sample_weight) if is_lazy(by_class) else (sample_weight, by_class)
    if is_lazy(first):
        return map_rows(_as_table(first), _product, None, second, shape=(), dtype=np.float64)
    return _product(None, first, second)


def _product(_: None, *columns: Any) -> np.ndarray:
    first, second = (read_numbers(as_column(column, "sample_weight"), "sample_weight", 0) for column in columns)
    if len(first) != len(second):
        raise ValueError(f"sample_weight and y have inconsistent numbers of samples: {len(first)} and {len(second)}.")
    return first * second
