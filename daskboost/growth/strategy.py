"""How a batch of nodes gets its best splits, and the usual way: by summing all workers' histograms."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from daskboost.growth.constraints import ColumnChoice
from daskboost.growth.frontier import Frontier
from daskboost.growth.pool import Pool
from daskboost.growth.search import BUILT, Criteria, Found, SplitSearch
from daskboost.options import Options
from daskboost.runners.runner import Runner
from daskboost.shards.histograms import BuildHistograms, Selection
from daskboost.shards.journal import RoundStart

_CACHED_BYTES = 8 * 2**20  # A result of this size is still in the processor's cache when it is searched.
_WORTH_LISTING = 0.7  # Reading a list of columns costs more for each than reading them all.


class Growing(NamedTuple):
    """The round in progress."""

    start: RoundStart
    columns: np.ndarray  # those that its trees may use
    criteria: Criteria


class Strategy(ABC):
    """What the grower calls. Whatever the strategy, the sums in a candidate are those of all rows."""

    def __init__(self, runner: Runner, options: Options, frontier: Frontier, choice: ColumnChoice) -> None:
        self.runner, self.options, self.frontier, self.choice = runner, options, frontier, choice

    @abstractmethod
    def search(self, growing: Growing, pairs: np.ndarray) -> Iterator[Found]:
        """Candidates for the open nodes among these siblings. It also gives roots their sums."""


class DataParallel(Strategy):
    """Each participant sums its rows, and the driver searches the merged histograms. One process is one of them."""

    def __init__(self, runner: Runner, options: Options, frontier: Frontier, choice: ColumnChoice) -> None:
        super().__init__(runner, options, frontier, choice)
        self._layout, self._is_sparse = runner.plan.layout, runner.plan.is_sparse
        self._search = SplitSearch(self._layout, self._is_sparse, options, runner.n_threads)
        self._everything = Selection.of(self._layout, None)
        shape, data = frontier.shape, runner.datasets[0]
        # A tree that guesses ahead can have more leaves at once than it ends with.
        most_leaves = min(2 * shape.max_splits, 2 ** min(shape.max_depth - 1, 30), data.n_rows, 2**14)
        max_slots = options.histogram_pool_size or frontier.n_trees * most_leaves
        n_bins, n_columns = self._everything.n_cells, len(self._everything.columns)
        self._pool = Pool(n_bins, n_columns, runner.histogram_bytes, max_slots, shape.max_depth)
        self._request_bytes = runner.request_bytes
        if runner.is_local:  # More requests cost little here, unless they are passes over much larger data.
            self._request_bytes = min(runner.request_bytes, max(_CACHED_BYTES, data.binned_bytes // 4))

    def search(self, growing: Growing, pairs: np.ndarray) -> Iterator[Found]:
        nodes, scale = self.frontier.nodes, growing.criteria.scale
        if pairs[0, 1] < 0:
            self._pool.empty(len(scale.lanes))
        tasks, is_wanted = self._pool.assign(nodes, self.frontier.best, pairs)
        wanted = growing.columns[is_wanted[growing.columns]]
        cell_bytes = 8 * len(scale.lanes)
        for columns, selection in self._column_groups(wanted, cell_bytes):
            listed = None if selection is self._everything else selection.columns
            places = selection.places[columns] if listed is None else selection.places
            n_at_once = max(1, self._request_bytes // (cell_bytes * selection.n_cells))
            for first in range(0, len(tasks), n_at_once):
                some = tasks[first : first + n_at_once]
                step = BuildHistograms(growing.start, self.frontier.splits, some[:, BUILT].copy(), listed, scale)
                parts = step.as_parts(self.runner.run(step))
                is_allowed = self.choice.of_nodes(growing.start.number, growing.columns, nodes, some)
                yield self._search(nodes, some, parts, columns, places, growing.criteria, is_allowed, self._pool.kept)

    def _column_groups(self, columns: np.ndarray, cell_bytes: int) -> list[tuple[np.ndarray, Selection]]:
        """The columns to search and those to build, in as many groups as it takes for one node's to fit a request."""
        max_cells = self.runner.request_bytes // cell_bytes
        fits = self._everything.n_cells <= max_cells
        if self._is_sparse or (fits and len(columns) > _WORTH_LISTING * len(self._everything.columns)):
            return [(columns, self._everything)]
        group_of = Selection.of(self._layout, columns).places[1:] // max(max_cells, 1)
        edges = [0, *(np.flatnonzero(np.diff(group_of)) + 1), len(columns)]
        groups = [columns[start:stop] for start, stop in itertools.pairwise(edges) if start < stop]
        return [(group, Selection.of(self._layout, group)) for group in groups]
