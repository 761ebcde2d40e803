"""Searching splits where the rows are, for the strategies that do not send whole histograms to the driver."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from daskboost.growth.constraints import ColumnSampler
from daskboost.growth.sparse.strategy import SparseSearcher
from daskboost.growth.strategy import Batch, OnGains, RequestLimits, Searcher, Stepwise
from daskboost.histograms.fixed_point import FixedPointScale
from daskboost.histograms.pool import Pool
from daskboost.histograms.sparse_pool import ListPool
from daskboost.jit import as_writable_contiguous
from daskboost.options import Options, is_default
from daskboost.shards.histograms import Selection
from daskboost.shards.store import StepContext
from daskboost.splitting.dense import Found
from daskboost.splitting.records import GROWING_NODE, SUM_FIELDS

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

    def __init__(self, context: StepContext, setup: Setup, n_bytes: int) -> None:
        options, layout = Options(**setup.options), context.config.layout
        self._sampler = ColumnSampler(options, len(layout.absent_codes))
        self._unconstrained = np.zeros(len(layout.absent_codes), np.int8)  # It is not sent, being long if sparse.
        limits = n_bytes, setup.pool_slots, setup.pool_depth
        self._searcher: Searcher | SparseSearcher
        if context.config.is_sparse:
            self._searcher = SparseSearcher(
                context.config, options, self._sampler, ListPool(context.n_threads, *limits)
            )
        else:
            pool = Pool(int(layout.offsets[-1]), len(layout.absent_codes), *limits)
            self._searcher = Searcher(context.config, options, self._sampler, pool, context.n_threads)
        self._occasion: tuple[int, ...] = ()
        self.columns = _NO_COLUMNS  # the round's
        self.share: np.ndarray | None = None  # of those, if one has been worked out for this participant
        self.nodes = np.zeros(0, GROWING_NODE)  # the driver's, with the sums and slots of this participant

    def begin(self, context: StepContext, number: int, lanes: int) -> None:
        """Forget the histograms of another round, or of another share of the work."""
        occasion = number, context.participant, context.n_participants
        if occasion != self._occasion:
            self._searcher.pool.empty(lanes)
            columns = self._sampler.of_round(number)
            if columns is not self.columns or occasion[1:] != self._occasion[1:]:
                self.share = None
            self._occasion, self.columns, self.nodes = occasion, columns, self.nodes[:0]

    def search(
        self,
        context: StepContext,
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
        monotone = as_writable_contiguous(criteria.monotone) if len(criteria.monotone) else self._unconstrained
        criteria = criteria._replace(monotone=monotone, penalties=as_writable_contiguous(criteria.penalties))
        growing = batch.growing._replace(columns=self.columns, criteria=criteria)
        batch = Batch(
            growing, batch.splits, self.nodes, as_writable_contiguous(batch.best), as_writable_contiguous(batch.pairs)
        )
        return list(self._searcher.search(batch, columns, lambda step: step.run(context), limits, on_gains))

    def add_columns(self, node: int, selection: Selection, scale: FixedPointScale, out: np.ndarray) -> bool:
        """Add a searched node's histogram to one of some columns, if it is still here."""
        return node < len(self.nodes) and self._searcher.add_columns(self.nodes, node, selection, scale, out)


@contextmanager
def local_search(context: StepContext, setup: Setup, number: int, lanes: int) -> Iterator[LocalSearch]:
    """The search that belongs to the visited rows, ready for round `number`."""
    with context.cached(lambda n_bytes: LocalSearch(context, setup, n_bytes)) as search:
        search.begin(context, number, lanes)
        yield search
