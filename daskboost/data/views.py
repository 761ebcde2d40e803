"""Views of a Dataset: some of its rows, or the same rows under other targets. No row is binned again, or copied.

A view's blocks are made from its parent's whenever they are loaded. One pass beforehand measures them.
"""

import dataclasses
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
from daskboost.data.inputs.source import RawRows
from daskboost.data.inputs.targets import Summary, Targets
from daskboost.data.providers import CachedBlocks
from daskboost.data.ragged import starts_of
from daskboost.runtime.threads import run_in_threads

Columns = dict[str, Any]  # A block's rows of the arguments that were given beside its Dataset, by name.
BlockFunction = Callable[[Block, Columns], Any]


class Change(NamedTuple):
    """What makes a view. Either function may be None."""

    select: BlockFunction | None = None  # It returns a mask of the rows to keep.
    retarget: BlockFunction | None = None  # It returns their new `Targets`.

    def apply(self, block: Block, columns: Columns) -> tuple[Block, int]:
        """Return the changed block, and a hash of its targets and of the places that its rows had."""
        if self.retarget:
            block = dataclasses.replace(block, **self.retarget(block, columns)._asdict())
        hashes = hash_targets(block.first_row, _targets_of(block))
        if self.select is None:
            return block, int(hashes.sum())
        rows = np.flatnonzero(self.select(block, columns))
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
    """A Dataset's rows in consecutive ranges, each with the same rows of other arguments."""

    info: DatasetInfo
    graph: Graph | None  # What the tasks refer to. None if they can simply be called.
    blocks: list[Task]  # Each gives a list of blocks.
    beside: list[Any]  # `RawRows`, a task that gives them, or None.
    executor: Executor

    def tasks(self, function: Callable[..., Any], shared: Any, *each: Sequence[Any]) -> tuple[Any, list[Task]]:
        """Return a graph, and for each range the task ``function(shared, pairs of block and columns, *its own)``."""
        graph = self.graph
        if graph is not None:
            key = new_name("shared")
            graph, shared = graph | {key: DataNode(key, shared)}, TaskRef(key)
        return graph, [
            Task(None, function, shared, Task(None, _paired, blocks, beside), *own)
            for blocks, beside, *own in zip(self.blocks, self.beside, *each, strict=True)
        ]

    def _compute(self, function: Callable[..., Any], shared: Any) -> list[Any]:
        graph, tasks = self.tasks(function, shared)
        if graph is None:
            return run_in_threads(Task.__call__, tasks, self.executor.n_threads)
        return self.executor.compute_all(graph, "scan", tasks)

    def each_block(self, function: BlockFunction) -> list[Any]:
        """Return the results of `function` on every block, in row order. It runs where the blocks are."""
        return [result for results in self._compute(_each_block, function) for result in results]

    def views(self, changes: Sequence[Change]) -> list[tuple[DatasetInfo, CachedBlocks, int]]:
        """Return the info, the blocks and the checksum of each change's view. One pass measures them all."""
        measured = zip(*self._compute(_measure, changes), strict=True)
        return [self._view(change, ranges) for change, ranges in zip(changes, measured, strict=True)]

    def _view(self, change: Change, ranges: Sequence[_Measures]) -> tuple[DatasetInfo, CachedBlocks, int]:
        total, edges = _Measures.merge(ranges), starts_of([measures.n_rows for measures in ranges])
        summary = total.summary
        if not summary.n_weighted_rows:
            raise ValueError("No row of positive weight is left. Select at least one, or give one a weight.")
        if not change.retarget:  # The blocks may also have an initial model's margins, which the user did not give.
            summary = summary._replace(base_margin_outputs=self.info.summary.base_margin_outputs)
        queries = starts_of(total.query_lengths) if summary.has_queries else None
        info = self.info._replace(n_rows=total.n_rows, n_entries=total.n_entries, summary=summary, query_starts=queries)
        graph, tasks = self.tasks(_load, (change, summary), edges[:-1].tolist(), [each.checksum for each in ranges])
        sources: list[Any] = [task for task, measures in zip(tasks, ranges, strict=True) if measures.n_rows]
        if graph is not None:  # As tasks of their own, they run where the parent's blocks are.
            sources = list(map(TaskRef, add_tasks(graph, "view", sources)))
        return info, CachedBlocks(sources, np.unique(edges), queries, graph), total.checksum


Pairs = list[tuple[Block, Columns]]


def _paired(blocks: list[Block], beside: RawRows | None) -> Pairs:
    if beside is None:
        return [(block, {}) for block in blocks]
    starts = [block.first_row - beside.first_row for block in blocks]
    return [(b, beside.take(start, start + b.n_rows).columns()) for b, start in zip(blocks, starts, strict=True)]


def _each_block(function: BlockFunction, pairs: Pairs) -> list[Any]:
    return [function(*pair) for pair in pairs]


def _measure(changes: Sequence[Change], pairs: Pairs) -> list[_Measures]:
    return [_Measures.merge([_Measures.of(*change.apply(*pair)) for pair in pairs]) for change in changes]


def _load(shared: tuple[Change, Summary], pairs: Pairs, first_row: int, expected: int) -> list[Block]:
    change, summary = shared
    changed, checksums = zip(*(change.apply(*pair) for pair in pairs), strict=True)
    check_same_reading(sum(checksums), expected, pairs[0][0].first_row, sum(block.n_rows for block, _ in pairs))
    blocks = []
    for block in changed:
        if block.n_rows:
            targets = _targets_of(block).filled(summary)._asdict()
            blocks.append(dataclasses.replace(block, first_row=first_row, **targets))
            first_row += block.n_rows
    return blocks
