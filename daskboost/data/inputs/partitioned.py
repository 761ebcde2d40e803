"""The lazy result for a Dask DataFrame, which combines with the arrays that Dask makes of that frame's columns."""

import itertools
import math
from collections.abc import Callable
from typing import Any

import dask.array as da
import numpy as np
from dask.core import flatten
from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import List, Task, TaskRef

from daskboost.data.inputs.chunks import Graph, check_shuffled_alike, find_shuffles, new_name

_OPERATORS = "add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor"
_SPECIAL = "eq", "ne", "lt", "le", "gt", "ge", "neg", "abs", "invert", "getitem", "array_ufunc", "array_function"
_METHODS = "argmax", "argmin", "astype", "clip", "map_blocks", "max", "min", "round", "sum"


class PartitionedArray(da.Array):
    """A Dask array with a chunk for each partition of a frame, as ``frame.assign`` requires.

    When Dask reads one column of a Parquet data set it joins neighbouring partitions, so ``frame.y.values`` has fewer
    chunks than the frame, and Dask cannot combine chunks of unknown size. In an operation with such an array, this one
    joins its own chunks in the same way. It refuses an array whose rows were shuffled apart from its own.
    """

    __slots__ = ()

    def _joined(self, n_chunks: int) -> PartitionedArray:
        keys, name = list(flatten(self.__dask_keys__())), new_name("join")
        edges = [*(int(i * (len(keys) / n_chunks)) for i in range(n_chunks)), len(keys)]  # as Dask's `repartition`
        layer: Graph = {}
        for i, (start, stop) in enumerate(itertools.pairwise(edges)):
            key = (name, i, *(0 for _ in self.shape[1:]))
            layer[key] = Task(key, np.concatenate, List(*map(TaskRef, keys[start:stop])))
        graph = HighLevelGraph.from_collections(name, layer, dependencies=[self])  # type: ignore[list-item]
        return PartitionedArray(graph, name, ((math.nan,) * n_chunks, *self.chunks[1:]), meta=self._meta)


def _has_whole_rows(value: Any) -> bool:
    return isinstance(value, da.Array) and value.ndim > 0 and value.npartitions == value.numblocks[0]


def _lined_up(operand: Any, n_chunks: int) -> Any:
    """Join the chunks of each `PartitionedArray` in an operand until it has `n_chunks`."""
    if type(operand) in (tuple, list):
        return type(operand)(_lined_up(each, n_chunks) for each in operand)
    if not (isinstance(operand, PartitionedArray) and _has_whole_rows(operand)) or operand.npartitions < n_chunks:
        return operand
    return operand if operand.npartitions == n_chunks and math.isnan(operand.shape[0]) else operand._joined(n_chunks)


def _lining_up(method: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a method of `dask.array.Array`, so that its operands are cut alike and its result lines up in turn."""

    def lined_up(*operands: Any, **options: Any) -> Any:
        arrays = list(filter(_has_whole_rows, flatten(operands, (tuple, list))))
        for other in arrays[1:]:
            pair = {"The predictions": arrays[0], "the array that they are combined with": other}
            check_shuffled_alike({name: find_shuffles(array.dask) for name, array in pair.items()})
        if unknown := [array.npartitions for array in arrays if math.isnan(array.shape[0])]:
            operands = _lined_up(operands, min(unknown))
        result = method(*operands, **options)
        if _has_whole_rows(result):
            return PartitionedArray(result.dask, result.name, result.chunks, meta=result._meta)
        return result

    return lined_up


for _name in (*_METHODS, *(f"__{name}__" for name in (*_SPECIAL, *_OPERATORS, *(f"r{name}" for name in _OPERATORS)))):
    setattr(PartitionedArray, _name, _lining_up(getattr(da.Array, _name)))
