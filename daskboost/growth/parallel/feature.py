"""Feature parallelism: each process holds all rows and searches its own columns, so only splits are reduced."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from daskboost.growth.batch import EXPAND
from daskboost.growth.engine import RoundContext
from daskboost.growth.parallel.worker import SearchRequest, WorkerSearch, worker_finder
from daskboost.histograms.dense import ColumnSelection
from daskboost.runtime.jit import as_writable_contiguous
from daskboost.shards.step import Rank, Step, StepContext
from daskboost.splitting.finder import SplitCandidates
from daskboost.splitting.records import SUM_FIELDS


class FeatureParallel(WorkerSearch):
    """Sums are exact, so the model is the data-parallel one however the columns are shared."""

    def search(self, current: RoundContext) -> None:
        request = self._request(self._worker_config(), current.start, current.criteria)
        found, roots = self.runner.run(SearchOwnColumns(request))
        for name in SUM_FIELDS:
            self.frontier.nodes[name][: len(roots)] = roots[name]
        for candidates in found:
            self.frontier.accept(SplitCandidates._make(map(as_writable_contiguous, candidates)))


class _Searched(NamedTuple):
    found: list[SplitCandidates]
    roots: np.ndarray  # GROWING_NODE, with their sums. It is empty unless they were searched.


@dataclass
class SearchOwnColumns(Step):
    """Find the best splits among each process's share of the round's columns."""

    scope = "all"
    request: SearchRequest

    def run(self, context: StepContext) -> _Searched:
        request, siblings = self.request, self.request.frontier.siblings
        context = context.of_round(request.start)
        with worker_finder(context, request.config) as finder:
            if finder.is_current(context, request.start):
                columns = finder.engine.round.columns
            else:
                columns = finder.engine.sampler.of_round(request.start.number)
                columns = share_of(columns, context.config.layout.offsets, context.rank)
            if not len(columns):
                return _Searched([], request.frontier.nodes[:0])
            finder.load(context, request, columns)
            finder.run(context, stop=EXPAND)
            found = finder.frontier.best_of(siblings[siblings >= 0])
            roots = finder.frontier.nodes[: np.count_nonzero(siblings[:, 1] < 0)].copy()
        return _Searched([found], roots)

    def merge(self, results: list[_Searched]) -> _Searched:
        found = [candidates for result in results for candidates in result.found]
        return _Searched(found, max((result.roots for result in results), key=len))


def share_of(columns: np.ndarray, offsets: np.ndarray, rank: Rank) -> np.ndarray:
    """Return one process's run of the columns. It is a run since neighbours share cache lines.

    Building costs by the column and searching by the bin, so runs are even in the two together.
    """
    starts = ColumnSelection.of(offsets, columns).starts
    cost_before = starts[:-1] * len(columns) + starts[-1] * np.arange(len(columns))
    return columns[cost_before * rank.n_processes // (2 * starts[-1] * len(columns)) == rank.number]
