"""How a batch of nodes gets its best splits, and the usual way: by summing all workers' histograms."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from daskboost.growth.constraints import ColumnSampler
from daskboost.growth.frontier import Frontier
from daskboost.histograms.fixed_point import FixedPointScale
from daskboost.histograms.pool import Pool
from daskboost.options import Options
from daskboost.runners.runner import Runner
from daskboost.shards.histograms import BuildHistograms, Selection
from daskboost.shards.journal import RoundStart
from daskboost.shards.partition import Splits
from daskboost.shards.plan import FitConfig
from daskboost.splitting.dense import BUILT, Found, SplitSearch
from daskboost.splitting.scoring import SplitCriteria

_CACHED_BYTES = 8 * 2**20  # A result of this size is still in the processor's cache when it is searched.
WORTH_LISTING = 0.7  # Reading a list of columns costs a third more for each than reading them all.

# Is given tasks, gains of shape (n_tasks, 2, any), and the columns that they belong to, which broadcast to that.
OnGains = Callable[[np.ndarray, np.ndarray, np.ndarray], None]


class Growing(NamedTuple):
    """The round in progress."""

    start: RoundStart
    columns: np.ndarray  # those that its trees may use
    criteria: SplitCriteria


class RequestLimits(NamedTuple):
    """The bytes of histograms to ask for at once."""

    most: int
    preferred: int
    row_bytes: int  # of the binned data, on average

    @classmethod
    def of(cls, runner: Runner, is_local: bool) -> "RequestLimits":
        """Where they are searched as they are built, more requests cost little, unless they pass over larger data."""
        most, data = runner.request_bytes, runner.datasets[0]
        preferred = min(most, max(_CACHED_BYTES, data.binned_bytes // 4)) if is_local else most
        return cls(most, preferred, data.binned_bytes // data.n_rows)


class Strategy(ABC):
    """What the grower calls. Whatever the strategy, the sums in a candidate are those of all rows."""

    def __init__(self, runner: Runner, options: Options, frontier: Frontier, sampler: ColumnSampler) -> None:
        self.runner, self.options, self.frontier, self.sampler = runner, options, frontier, sampler

    @abstractmethod
    def advance(self, growing: Growing, pairs: np.ndarray) -> np.ndarray:
        """Search these siblings and split some nodes, once or more. Returns the next siblings, as `Frontier.expand`."""

    def _pool_slots(self) -> int:
        # A tree that guesses ahead can have more leaves at once than it ends with.
        shape, n_rows = self.frontier.shape, self.runner.datasets[0].n_rows
        most_leaves = min(2 * shape.max_splits, 2 ** min(shape.max_depth - 1, 30), n_rows, 2**14)
        return self.options.histogram_pool_size or self.frontier.n_trees * most_leaves


class Stepwise(Strategy):
    """A strategy that asks the shards about one batch at a time."""

    def advance(self, growing: Growing, pairs: np.ndarray) -> np.ndarray:
        for found in self.search(growing, pairs):
            self.frontier.accept(found)
        return self.frontier.expand(growing.criteria)

    @abstractmethod
    def search(self, growing: Growing, pairs: np.ndarray) -> Iterator[Found]:
        """Candidates for the open nodes among these siblings. It also gives roots their sums."""

    def _batch(self, growing: Growing, pairs: np.ndarray) -> "Batch":
        frontier, n_nodes = self.frontier, self.frontier.n_nodes
        return Batch(growing, frontier.splits, frontier.nodes[:n_nodes], frontier.best[:n_nodes], pairs)


class Batch(NamedTuple):
    """Siblings to search, and the round so far."""

    growing: Growing
    splits: Splits
    nodes: np.ndarray
    best: np.ndarray
    pairs: np.ndarray


class Searcher:
    """Has a batch's histograms built, a request at a time, and searches them. It serves the driver or a worker."""

    def __init__(self, config: FitConfig, options: Options, sampler: ColumnSampler, pool: Pool, n_threads: int) -> None:
        self._layout, self._sampler, self.pool = config.layout, sampler, pool
        self._search = SplitSearch(self._layout, options, n_threads)
        self._everything = Selection.of(self._layout, None)

    def search(
        self,
        batch: Batch,
        columns: np.ndarray,
        run: Callable[[BuildHistograms], Any],
        limits: RequestLimits,
        on_gains: OnGains | None = None,
    ) -> Iterator[Found]:
        """Search `columns`, which are some of the round's."""
        growing, nodes, scale = batch.growing, batch.nodes, batch.growing.criteria.scale
        tasks, is_wanted = self.pool.assign(nodes, batch.best, batch.pairs)
        cell_bytes = 8 * len(scale.lanes)
        for group, selection in self._column_groups(columns[is_wanted[columns]], limits.most // cell_bytes):
            listed = None if selection is self._everything else selection.columns
            places = selection.places[group] if listed is None else selection.places
            n_at_once = max(1, limits.preferred // (cell_bytes * selection.n_cells))
            for first in range(0, len(tasks), n_at_once):
                some = tasks[first : first + n_at_once]
                step = BuildHistograms(growing.start, batch.splits, some[:, BUILT].copy(), listed, scale)
                parts = step.as_parts(run(step))
                is_allowed = self._sampler.of_nodes(growing.start.number, growing.columns, nodes, some)
                given = nodes, some, parts, group, places, growing.criteria, is_allowed, self.pool.kept
                if on_gains is None:
                    yield self._search(*given)
                else:
                    gains = np.zeros((len(some), 2, len(is_wanted)))
                    yield self._search(*given, gains)
                    on_gains(some, gains, self._everything.columns)

    def add_columns(
        self, nodes: np.ndarray, node: int, selection: Selection, scale: FixedPointScale, out: np.ndarray
    ) -> bool:
        """Add a node's histogram to one of some columns, if it has been kept."""
        kept = self.pool.cells_of(nodes, node)
        if kept is not None:
            own = selection.take(kept, self._layout.offsets[selection.columns])
            out[:-1] += own
            out[-1] += own[: selection.places[1]].sum(axis=0)  # Any one column holds every row.
        return kept is not None

    def _column_groups(self, columns: np.ndarray, max_cells: int) -> list[tuple[np.ndarray, Selection]]:
        """The columns to search and those to build, in as many groups as it takes for one node's to fit a request."""
        fits = self._everything.n_cells <= max_cells
        if fits and len(columns) > WORTH_LISTING * len(self._everything.columns):
            return [(columns, self._everything)]
        group_of = Selection.of(self._layout, columns).places[1:] // max(max_cells, 1)
        edges = [0, *(np.flatnonzero(np.diff(group_of)) + 1), len(columns)]
        groups = [columns[start:stop] for start, stop in itertools.pairwise(edges) if start < stop]
        return [(group, Selection.of(self._layout, group)) for group in groups]


class DataParallel(Stepwise):
    """Each participant sums its rows, and the driver searches the merged histograms. One process is one of them."""

    def __init__(self, runner: Runner, options: Options, frontier: Frontier, sampler: ColumnSampler) -> None:
        super().__init__(runner, options, frontier, sampler)
        offsets = runner.config.layout.offsets
        n_bins, n_columns = int(offsets[-1]) + 1, len(offsets) - 1
        pool = Pool(n_bins, n_columns, runner.histogram_bytes, self._pool_slots(), frontier.shape.max_depth)
        self._searcher = Searcher(runner.config, options, sampler, pool, runner.n_threads)

    def search(self, growing: Growing, pairs: np.ndarray) -> Iterator[Found]:
        if pairs[0, 1] < 0:
            self._searcher.pool.empty(len(growing.criteria.scale.lanes))
        limits = RequestLimits.of(self.runner, self.runner.is_local)
        return self._searcher.search(self._batch(growing, pairs), growing.columns, self.runner.run, limits)
