"""The step that builds histograms: how its work is divided among threads, and how its result travels."""

import itertools
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from daskboost.data.block import BinLayout
from daskboost.shards.cells import Scale
from daskboost.shards.histogram_kernels import build_dense
from daskboost.shards.journal import RoundStart
from daskboost.shards.partition import Splits
from daskboost.shards.scratch import scratch
from daskboost.shards.shard import Shard
from daskboost.shards.site import Visit
from daskboost.shards.step import Step
from daskboost.threads import run_in_threads

_ROWS_PER_BIN = 30  # With more of a level's rows than this to each bin, a copy for each thread costs next to nothing.
_LEAST_SHARED_UPDATES = 200_000  # Less work than this is done before another thread has woken.
_LEAST_SHARED_ROWS = 60_000
_LEAST_COLUMNS = 8  # Fewer columns than this do not repay reading the rows again.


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

    scale: Scale

    def export(self, result: np.ndarray) -> Any:
        total = result[:1].copy() if len(result) == 1 else result.sum(axis=0, keepdims=True)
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
            return result if result.flags.writeable and result.flags.aligned else result.copy()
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
    scale: Scale

    def run(self, visit: Visit) -> np.ndarray:
        selection = Selection.of(visit.plan.layout, self.columns)
        n_updates = visit.n_rows * visit.plan.n_outputs * len(selection.columns)
        rows_dominate = n_updates > _ROWS_PER_BIN * selection.n_cells * len(self.nodes)
        if visit.resident is None or visit.n_threads == 1 or (rows_dominate and visit.n_shards >= visit.n_threads):
            return self._divided_by_shard(visit, selection)
        n_threads = visit.n_threads if n_updates + selection.n_cells * len(self.nodes) > _LEAST_SHARED_UPDATES else 1
        return self._divided_by_histogram(visit, visit.resident, selection, n_threads)

    def _buffer(self, visit: Visit, n_parts: int, selection: Selection) -> np.ndarray:
        shape = (n_parts, len(self.nodes), selection.n_cells * len(self.scale.lanes))
        return visit.buffer("histograms", 8 * shape[0] * shape[1] * shape[2]).view(np.int64).reshape(shape)

    def _divided_by_shard(self, visit: Visit, selection: Selection) -> np.ndarray:
        """Each thread sums whole shards into its own part."""
        parts = self._buffer(visit, min(visit.n_threads, visit.n_shards), selection)
        part_of: dict[int, int] = {}
        unused = itertools.count()

        def add(shard: Shard, thread: int) -> None:
            is_first = thread not in part_of
            if is_first:
                part_of[thread] = next(unused)
            ranges = shard.grow(visit.journal, self.start, self.splits, self.scale).ranges
            self._add(shard, ranges, self.nodes, selection, is_first, parts[part_of[thread]])

        visit.map(add)
        return parts[: len(part_of)]

    def _divided_by_histogram(
        self, visit: Visit, shards: list[Shard], selection: Selection, n_threads: int
    ) -> np.ndarray:
        """Each thread sums all shards into its own nodes or columns of one part."""
        parts = self._buffer(visit, 1, selection)
        all_ranges = run_in_threads(
            lambda shard: shard.grow(visit.journal, self.start, self.splits, self.scale).ranges,
            shards,
            n_threads if visit.n_rows * visit.plan.n_outputs > _LEAST_SHARED_ROWS else 1,
        )

        def add(piece: tuple[slice, Selection]) -> None:
            nodes, columns = piece
            for position, (shard, ranges) in enumerate(zip(shards, all_ranges, strict=True)):
                self._add(shard, ranges, self.nodes[nodes], columns, position == 0, parts[0, nodes])

        run_in_threads(add, self._pieces(selection, n_threads), n_threads)
        return parts

    def _pieces(self, selection: Selection, n_threads: int) -> list[tuple[slice, Selection]]:
        n_columns, n_nodes = len(selection.columns), len(self.nodes)
        n_column_sets = max(1, min(n_threads, n_columns // _LEAST_COLUMNS))
        n_node_sets = min(n_nodes, -(-n_threads // n_column_sets))
        column_edges = [n_columns * i // n_column_sets // 4 * 4 for i in range(n_column_sets)] + [n_columns]
        return [
            (
                slice(n_nodes * i // n_node_sets, n_nodes * (i + 1) // n_node_sets),
                Selection(selection.columns[start:stop], selection.places[start : stop + 1]),
            )
            for i in range(n_node_sets)
            for start, stop in itertools.pairwise(column_edges)
        ]

    def _add(
        self, shard: Shard, ranges: np.ndarray, nodes: np.ndarray, selection: Selection, clear: bool, out: np.ndarray
    ) -> None:
        arrays = shard.arrays
        rows = shard.pairs, shard.weights, arrays["order"], ranges, nodes
        build_dense(arrays["codes"], *rows, *selection, self.scale, clear, scratch.words, out)
