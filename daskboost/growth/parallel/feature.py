"""Feature-parallel training: each participant holds all rows, and searches its own columns."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from daskboost.data.block import BinLayout
from daskboost.growth.parallel.worker import LocalStrategy, Setup, local_search
from daskboost.growth.strategy import Batch, Growing
from daskboost.jit import as_writable_contiguous
from daskboost.shards.histograms import Selection
from daskboost.shards.step import Step
from daskboost.shards.store import StepContext
from daskboost.splitting.dense import Found
from daskboost.splitting.records import SUM_FIELDS


class FeatureParallel(LocalStrategy):
    """Only splits travel. Sums are exact, so the model is the data-parallel one however the columns are shared."""

    def search(self, growing: Growing, pairs: np.ndarray) -> Iterator[Found]:
        step = SearchOwnColumns(*self._request(self._batch(growing, pairs), self.frontier.shape.max_depth))
        found, roots = self.runner.run(step)
        for name in SUM_FIELDS:
            self.frontier.nodes[name][: len(roots)] = roots[name]
        return (Found(*map(as_writable_contiguous, some)) for some in found)


class _Searched(NamedTuple):
    found: list[Found]
    roots: np.ndarray  # with their sums; empty unless they were searched


@dataclass
class SearchOwnColumns(Step):
    """The best splits among each participant's share of the round's columns."""

    scope = "all"
    setup: Setup
    batch: Batch

    def run(self, context: StepContext) -> _Searched:
        growing, pairs = self.batch.growing, self.batch.pairs
        with local_search(context, self.setup, growing.start.number, len(growing.criteria.scale.lanes)) as search:
            if search.share is None:
                search.share = share_of(
                    search.columns, context.config.layout, context.participant, context.n_participants
                )
            if not len(search.share):
                return _Searched([], search.nodes[:0])
            found = search.search(context, self.batch, search.share, self.setup.limits)
            return _Searched(found, search.nodes[: np.count_nonzero(pairs[:, 1] < 0)])

    def merge(self, results: list[_Searched]) -> _Searched:
        found = [some for result in results for some in result.found]
        return _Searched(found, max((result.roots for result in results), key=len))


def share_of(columns: np.ndarray, layout: BinLayout, participant: int, n_participants: int) -> np.ndarray:
    """A run of the columns, since neighbours share cache lines.

    Building costs by the column and searching by the bin, so runs are even in the two together.
    """
    places = Selection.of(layout, columns).places
    cost_before = places[:-1] * len(columns) + places[-1] * np.arange(len(columns))
    return columns[cost_before * n_participants // (2 * places[-1] * len(columns)) == participant]
