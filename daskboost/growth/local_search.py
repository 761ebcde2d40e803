"""Searching splits where the rows are, for the strategies that do not send whole histograms to the driver."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from daskboost.growth.constraints import ColumnChoice
from daskboost.growth.nodes import GROWING_NODE, SUM_FIELDS
from daskboost.growth.pool import Pool
from daskboost.growth.search import Found
from daskboost.growth.sparse.pool import ListPool
from daskboost.growth.sparse.strategy import SparseSearcher
from daskboost.growth.strategy import Batch, OnGains, RequestLimits, Searcher, Stepwise
from daskboost.jit import usable
from daskboost.options import Options, is_default
from daskboost.shards.cells import Scale
from daskboost.shards.histograms import Selection
from daskboost.shards.site import Visit

_NO_COLUMNS = np.empty(0, np.int64)


class Setup(NamedTuple):
    """What a worker needs to start searching. Every step carries it, since any step may be a worker's first."""

    options: dict[str, Any]  # the learning options that are not at their defaults
    pool_slots: int
    pool_depth: int  # Nodes whose children would be this deep are not kept.
    limits: RequestLimits


class LocalStrategy(Stepwise):
    """The driver's side of a strategy whose participants search."""

    def _request(self, batch: Batch, pool_depth: int) -> tuple[Setup, Batch]:
        """A step's arguments. Workers draw the round's columns themselves, which is cheaper than sending them."""
        setup = Setup(self._options_to_send, self._pool_slots(), pool_depth, RequestLimits.of(self.runner, True))
        criteria = batch.growing.criteria
        if not self.options.monotone_constraints:
            criteria = criteria._replace(monotone=criteria.monotone[:0])
        return setup, batch._replace(growing=batch.growing._replace(columns=_NO_COLUMNS, criteria=criteria))

    @cached_property
    def _options_to_send(self) -> dict[str, Any]:
        learning = self.options.learning_options(self.runner.datasets[0].schema.n_columns)
        del learning["monotone_constraints"]  # The criteria hold them.
        return {name: value for name, value in learning.items() if not is_default(name, value)}


class LocalSearch:
    """A participant's histograms of the round in progress. They are only a cache: a fresh one finds the same splits."""

    def __init__(self, visit: Visit, setup: Setup, n_bytes: int) -> None:
        options, layout = Options(**setup.options), visit.plan.layout
        self._choice = ColumnChoice(options, len(layout.absent_codes))
        self._unconstrained = np.zeros(len(layout.absent_codes), np.int8)  # It is not sent, being long if sparse.
        limits = n_bytes, setup.pool_slots, setup.pool_depth
        self._searcher: Searcher | SparseSearcher
        if visit.plan.is_sparse:
            self._searcher = SparseSearcher(visit.plan, options, self._choice, ListPool(visit.n_threads, *limits))
        else:
            pool = Pool(int(layout.offsets[-1]), len(layout.absent_codes), *limits)
            self._searcher = Searcher(visit.plan, options, self._choice, pool, visit.n_threads)
        self._occasion: tuple[int, ...] = ()
        self.columns = _NO_COLUMNS  # the round's
        self.share: np.ndarray | None = None  # of those, if one has been worked out for this participant
        self.nodes = np.zeros(0, GROWING_NODE)  # the driver's, with the sums and slots of this participant

    def begin(self, visit: Visit, number: int, lanes: int) -> None:
        """Forget the histograms of another round, or of another share of the work."""
        occasion = number, visit.participant, visit.n_participants
        if occasion != self._occasion:
            self._searcher.pool.empty(lanes)
            columns = self._choice.of_round(number)
            if columns is not self.columns or occasion[1:] != self._occasion[1:]:
                self.share = None
            self._occasion, self.columns, self.nodes = occasion, columns, self.nodes[:0]

    def search(
        self,
        visit: Visit,
        batch: Batch,
        columns: np.ndarray,
        limits: RequestLimits,
        on_gains: OnGains | None = None,
    ) -> list[Found]:
        """As `Searcher.search`, over the visited rows."""
        known, self.nodes = self.nodes, batch.nodes.copy()
        for name in (*SUM_FIELDS, "slot"):
            self.nodes[name][: len(known)] = known[name]
        criteria = batch.growing.criteria
        monotone = usable(criteria.monotone) if len(criteria.monotone) else self._unconstrained
        criteria = criteria._replace(monotone=monotone, penalties=usable(criteria.penalties))
        growing = batch.growing._replace(columns=self.columns, criteria=criteria)
        batch = Batch(growing, batch.splits, self.nodes, usable(batch.best), usable(batch.pairs))
        return list(self._searcher.search(batch, columns, lambda step: step.run(visit), limits, on_gains))

    def add_columns(self, node: int, selection: Selection, scale: Scale, out: np.ndarray) -> bool:
        """Add a searched node's histogram to one of some columns, if it is still here."""
        return node < len(self.nodes) and self._searcher.add_columns(self.nodes, node, selection, scale, out)


@contextmanager
def local_search(visit: Visit, setup: Setup, number: int, lanes: int) -> Iterator[LocalSearch]:
    """The search that belongs to the visited rows, ready for round `number`."""
    with visit.cached(lambda n_bytes: LocalSearch(visit, setup, n_bytes)) as search:
        search.begin(visit, number, lanes)
        yield search
