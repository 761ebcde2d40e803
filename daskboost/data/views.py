"""Views of a Dataset: some of its rows, or the same rows under other targets. No row is binned again, or copied.

A view's blocks are made from its parent's whenever they are loaded. One pass beforehand measures them.
"""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from dask.task_spec import DataNode, Task, TaskRef

from daskboost.data.binning.hashing import hash_targets
from daskboost.data.binning.sketch import check_same_reading
from daskboost.data.block import Block
from daskboost.data.info import DatasetInfo
from daskboost.data.inputs.chunks import Graph, new_name
from daskboost.data.inputs.execution import Executor, add_tasks
from daskboost.data.inputs.source import RawRows, Source
from daskboost.data.inputs.targets import Summary, Targets
from daskboost.data.providers import CachedBlocks
from daskboost.data.ragged import starts_of
from daskboost.runtime.threads import run_in_threads

BlockFunction = Callable[[Block], Any]
Select = Callable[[Block], np.ndarray]  # It returns a mask of the rows to keep.


@dataclasses.dataclass(frozen=True)
class ByMask:
    """Selects the rows of a mask, which it holds at a bit for each."""

    bits: np.ndarray

    @classmethod
    def of(cls, mask: np.ndarray) -> Self:
        return cls(np.packbits(mask))

    def __call__(self, block: Block) -> np.ndarray:
        first, skipped = divmod(block.first_row, 8)
        return np.unpackbits(self.bits[first:], count=skipped + block.n_rows)[skipped:].view(bool)


def _retargeted(block: Block, beside: RawRows | None) -> tuple[Block, np.ndarray]:
    """Return a block under the targets `beside` it, if there are any, and a hash of each row's targets and place."""
    if beside is not None:
        start = block.first_row - beside.first_row
        block = dataclasses.replace(block, **beside.take(start, start + block.n_rows).targets()._asdict())
    return block, hash_targets(block.first_row, _targets_of(block))


def _selected(block: Block, hashes: np.ndarray, select: Select | None) -> tuple[Block, int]:
    """Return the selected rows, and the sum of their hashes."""
    if select is None:
        return block, int(hashes.sum())
    rows = np.flatnonzero(select(block))
    return block.take(rows), int(hashes.take(rows).sum())


def _targets_of(block: Block) -> Targets:
    return Targets(block.labels, block.weights, block.base_margin)


class _Measures(NamedTuple):
    """What some consecutive blocks of a view hold."""

    n_rows: int
    n_entries: int
    summary: Summary
    query_lengths: np.ndarray
    checksum: int

    @classmethod
    def of(cls, block: Block, checksum: int) -> Self:
        has_queries = block.query_starts is not None
        lengths = np.diff(block.query_starts if block.query_starts is not None else np.zeros(1, np.int64))
        return cls(block.n_rows, block.n_entries, Summary.of(_targets_of(block), has_queries), lengths, checksum)

    @classmethod
    def merge(cls, parts: Sequence[Self]) -> Self:
        n_rows, n_entries, summaries, lengths, checksums = zip(*parts, strict=True)
        summary = Summary.merge(summaries)
        return cls(sum(n_rows), sum(n_entries), summary, np.concatenate(lengths), sum(checksums) % 2**64)


class Ranges(NamedTuple):
    """A Dataset's rows in consecutive ranges, each perhaps with other targets beside it."""

    info: DatasetInfo
    edges: np.ndarray
    graph: Graph | None  # What the tasks refer to. None if they can simply be called.
    blocks: list[Task]  # Each gives a list of blocks.
    executor: Executor
    targets: Source | None = None

    def with_targets(self, targets: Source) -> Self:
        info = self.info._replace(schema=dataclasses.replace(self.info.schema, target_names=targets.target_names))
        graph = (self.graph or {}) | targets.graph if targets.is_lazy else self.graph
        return self._replace(info=info, targets=targets, graph=graph)

    def _tasks(self, function: Callable[..., Any], shared: Any, *each: Sequence[Any]) -> tuple[Any, list[Task]]:
        """Return a graph, and for each range the task ``function(shared, blocks, targets, *its own)``."""
        graph = self.graph
        if graph is not None:
            key = new_name("shared")
            graph, shared = graph | {key: DataNode(key, shared)}, TaskRef(key)
        beside = [self.targets and self.targets.take(*ends) for ends in itertools.pairwise(self.edges.tolist())]
        return graph, [Task(None, function, shared, *own) for own in zip(self.blocks, beside, *each, strict=True)]

    def _compute(self, function: Callable[..., Any], shared: Any) -> list[Any]:
        graph, tasks = self._tasks(function, shared)
        if graph is None:
            return run_in_threads(Task.__call__, tasks, self.executor.n_threads)
        return self.executor.compute_all(graph, "scan", tasks)

    def each_block(self, function: BlockFunction) -> list[Any]:
        """Return the results of `function` on every block, in row order. It runs where the blocks are."""
        return [result for results in self._compute(_each_block, function) for result in results]

    def map_rows(self, function: BlockFunction, shape: tuple[int, ...]) -> Any:
        """Return floats of this `shape` for each row, from a function of blocks: a Dask array if the rows are lazy."""
        if self.graph is None:
            return np.concatenate(self.each_block(function))
        import dask.array as da

        (graph, tasks), name = self._tasks(_each_block, function), new_name("map")
        keys = [(name, i, *(0 for _ in shape)) for i in range(len(tasks))]
        graph |= {key: Task(key, np.concatenate, task) for key, task in zip(keys, tasks, strict=True)}
        return da.Array(graph, name, (tuple(np.diff(self.edges).tolist()), *((n,) for n in shape)), np.float64)

    def views(self, selections: Sequence[Select | None]) -> list[tuple[DatasetInfo, CachedBlocks, int]]:
        """Return the info, the blocks and the checksum of each selection, or for None of all rows, in one pass."""
        measured = zip(*self._compute(_measure, selections), strict=True)
        return [self._view(select, ranges) for select, ranges in zip(selections, measured, strict=True)]

    def _view(self, select: Select | None, ranges: Sequence[_Measures]) -> tuple[DatasetInfo, CachedBlocks, int]:
        total, edges = _Measures.merge(ranges), starts_of([measures.n_rows for measures in ranges])
        summary = total.summary
        if not summary.n_weighted_rows:
            raise ValueError("No row of positive weight is selected. A subset, and each side of a fold, needs one.")
        if not self.targets:  # The blocks may also have an initial model's margins, which the user did not give.
            summary = summary._replace(base_margin_outputs=self.info.summary.base_margin_outputs)
        queries = starts_of(total.query_lengths) if summary.has_queries else None
        info = self.info._replace(n_rows=total.n_rows, n_entries=total.n_entries, summary=summary, query_starts=queries)
        graph, tasks = self._tasks(_load, (select, summary), edges[:-1].tolist(), [each.checksum for each in ranges])
        sources: list[Any] = [task for task, measures in zip(tasks, ranges, strict=True) if measures.n_rows]
        if graph is not None:  # As tasks of their own, they run where the parent's blocks are.
            sources = list(map(TaskRef, add_tasks(graph, "view", sources)))
        return info, CachedBlocks(sources, np.unique(edges), queries, graph), total.checksum


def _each_block(function: BlockFunction, blocks: list[Block], _: RawRows | None) -> list[Any]:
    return list(map(function, blocks))


def _measure(selections: Sequence[Select | None], blocks: list[Block], beside: RawRows | None) -> list[_Measures]:
    hashed = [_retargeted(block, beside) for block in blocks]
    return [_Measures.merge([_Measures.of(*_selected(*each, select)) for each in hashed]) for select in selections]


def _load(
    shared: tuple[Select | None, Summary], blocks: list[Block], beside: RawRows | None, first_row: int, expected: int
) -> list[Block]:
    select, summary = shared
    changed, checksums = zip(*(_selected(*_retargeted(block, beside), select) for block in blocks), strict=True)
    check_same_reading(sum(checksums), expected, blocks[0].first_row, sum(block.n_rows for block in blocks))
    loaded = []
    for block in changed:
        if block.n_rows:
            targets = _targets_of(block).filled(summary)._asdict()
            loaded.append(dataclasses.replace(block, first_row=first_row, **targets))
            first_row += block.n_rows
    return loaded
