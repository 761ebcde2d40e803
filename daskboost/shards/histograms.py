"""The step that builds histograms, and how its result travels."""

import itertools
import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from daskboost.data.block import BinLayout
from daskboost.histograms.dense import build_dense
from daskboost.histograms.fixed_point import FixedPointScale
from daskboost.jit import as_writable_contiguous
from daskboost.shards.journal import RoundStart
from daskboost.shards.partition import Splits
from daskboost.shards.scratch import scratch
from daskboost.shards.shard import Shard
from daskboost.shards.step import Step
from daskboost.shards.store import StepContext


class Selection(NamedTuple):
    """The columns that a histogram holds. Column ``columns[j]`` starts at cell ``places[j]``; the total comes last."""

    columns: np.ndarray  # int64, ascending
    places: np.ndarray  # int64 (len(columns) + 1,)

    @classmethod
    def of(cls, layout: BinLayout, columns: np.ndarray | None) -> "Selection":
        if columns is None:
            return cls(np.arange(len(layout.absent_codes)), layout.offsets)
        return cls(columns, np.concatenate([[0], np.cumsum(layout.offsets[columns + 1] - layout.offsets[columns])]))

    @property
    def n_cells(self) -> int:
        return int(self.places[-1]) + 1

    def take(self, cells: np.ndarray, starts: np.ndarray) -> np.ndarray:
        """These columns' cells, which begin at `starts` in a larger histogram of shape (n_cells, lanes)."""
        places = self.places
        return cells.take(np.repeat(starts - places[:-1], np.diff(places)) + np.arange(places[-1]), axis=0)


class _Nonzero(NamedTuple):
    """Histograms without their empty cells, for the wire."""

    shape: tuple[int, ...]
    is_present: np.ndarray  # bits, one for each cell
    cells: np.ndarray  # (n_present, lanes)


class HistogramStep(Step):
    """A step whose result is histograms, and how they travel."""

    scale: FixedPointScale

    def export(self, result: np.ndarray) -> Any:
        total = result if len(result) == 1 else result.sum(axis=0, keepdims=True)
        cells = total.reshape(-1, len(self.scale.lanes))
        counts = cells[:, len(self.scale.lanes) // 2]  # The lane that holds the count.
        sample = counts[::61]
        if 2 * np.count_nonzero(sample) > len(sample):
            return total
        is_present = counts != 0
        return _Nonzero(total.shape, np.packbits(is_present), cells.compress(is_present, axis=0))

    def merge(self, results: list[Any]) -> Any:
        total = self.as_parts(results[0]).copy() if len(results) == 1 else None
        for result in results[1:]:
            total = np.add(self.as_parts(results[0]) if total is None else total, self.as_parts(result), out=total)
        assert total is not None
        return self.export(total) if any(isinstance(result, _Nonzero) for result in results) else total

    def as_parts(self, result: Any) -> np.ndarray:
        """The result as int64 (n_parts, n_nodes, n_cells * lanes). The parts add up to the histograms."""
        if not isinstance(result, _Nonzero):
            return as_writable_contiguous(result)
        parts = np.zeros(result.shape, np.int64)
        cells = parts.reshape(-1, len(self.scale.lanes))
        cells[np.unpackbits(result.is_present, count=len(cells)).view(bool).nonzero()[0]] = result.cells
        return parts


@dataclass
class BuildHistograms(HistogramStep):
    """Apply the splits that shards have not seen, and in the same pass sum the rows of `nodes`.

    `as_parts` reads the result.
    """

    start: RoundStart
    splits: Splits
    nodes: np.ndarray  # int32
    columns: np.ndarray | None  # None for all
    scale: FixedPointScale

    def run(self, context: StepContext) -> np.ndarray:
        """Each thread sums whole shards into its own part."""
        selection = Selection.of(context.config.layout, self.columns)
        shape = min(context.n_threads, context.n_shards), len(self.nodes), selection.n_cells * len(self.scale.lanes)
        parts = context.buffer("histograms", 8 * math.prod(shape)).view(np.int64).reshape(shape)
        part_of: dict[int, int] = {}
        unused = itertools.count()

        def add(shard: Shard, thread: int) -> None:
            is_first = thread not in part_of
            if is_first:
                part_of[thread] = next(unused)
            shard.grow(context.journal, self.start, self.splits, self.scale)
            rows = shard.addresses(), shard.arrays["codes"], self.nodes
            build_dense(*rows, *selection, self.scale, is_first, scratch.tile, parts[part_of[thread]])

        context.map(add)
        return parts[: len(part_of)]
