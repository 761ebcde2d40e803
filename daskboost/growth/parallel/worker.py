"""Searching splits where the rows are, for the kinds of parallelism that send the driver no whole histograms."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from daskboost.data.block import BinLayout
from daskboost.growth.engine import EngineLimits, RoundContext, TreeEngine
from daskboost.growth.frontier import Frontier, FrontierSnapshot, GrowthPolicy
from daskboost.growth.parallel.data import Parallelism, run_with_reduction
from daskboost.options import ResolvedOptions
from daskboost.runtime.jit import as_writable_contiguous
from daskboost.shards.journal import RoundStart
from daskboost.shards.step import StepContext
from daskboost.splitting.records import SUM_FIELDS, SplitCriteria


class WorkerSearchConfig(NamedTuple):
    """What a worker needs to start searching. Every step carries it, since any step may be a worker's first."""

    options: dict[str, Any]  # The arguments of `ResolvedOptions`.
    policy: GrowthPolicy
    limits: EngineLimits
    top_k: int = 0


class SearchRequest(NamedTuple):
    """The siblings to search, and the round so far. Workers draw its columns, which is cheaper than sending them."""

    config: WorkerSearchConfig
    start: RoundStart
    criteria: SplitCriteria
    frontier: FrontierSnapshot


class WorkerSearch(Parallelism):
    """The driver's side of a kind of parallelism in which workers search."""

    def _request(self, config: WorkerSearchConfig, start: RoundStart, criteria: SplitCriteria) -> SearchRequest:
        return SearchRequest(config, start, self._criteria_to_send(criteria), self.frontier.snapshot())

    def _criteria_to_send(self, criteria: SplitCriteria) -> SplitCriteria:
        """Leave `monotone` out if there are no constraints, since sparse data would make it long."""
        return criteria if self.options.monotone_constraints else criteria._replace(monotone=criteria.monotone[:0])

    def _worker_config(self) -> WorkerSearchConfig:
        return WorkerSearchConfig(self._options_to_send, self.frontier.policy, self._limits(prefers_small_batches=True))

    @cached_property
    def _options_to_send(self) -> dict[str, Any]:
        return self.options.for_search(self.context.training_set.schema.n_columns)


def received_criteria(criteria: SplitCriteria, layout: BinLayout) -> SplitCriteria:
    """Return criteria that have been sent to this worker as its kernels take them."""
    monotone = criteria.monotone if len(criteria.monotone) else np.zeros(len(layout.absent_codes), np.int8)
    return criteria._replace(
        monotone=as_writable_contiguous(monotone),
        penalties=as_writable_contiguous(criteria.penalties),
        trees=as_writable_contiguous(criteria.trees),
    )


class WorkerSplitFinder:
    """A worker's engine and its copy of the driver's frontier. A fresh one would find the same splits."""

    def __init__(self, context: StepContext, config: WorkerSearchConfig, pool_bytes: int) -> None:
        fit, limits = context.config, config.limits._replace(pool=config.limits.pool._replace(most_bytes=pool_bytes))
        self.frontier = Frontier(fit.n_outputs, config.policy)
        self.engine = TreeEngine(
            config=fit,
            options=ResolvedOptions(**config.options),
            frontier=self.frontier,
            journal=context.journal,
            shards=context.in_memory,
            limits=limits,
            n_threads=context.n_threads,
            top_k=config.top_k,
        )
        self.cached_for: tuple = ()  # The round and the rank that the cached histograms belong to.

    def is_current(self, context: StepContext, start: RoundStart) -> bool:
        return self.cached_for == (start.number, context.rank)

    def load(self, context: StepContext, request: SearchRequest, columns: np.ndarray) -> None:
        """Take the driver's frontier, to search `columns` of its siblings."""
        criteria, frontier = received_criteria(request.criteria, self.engine.layout), self.frontier
        self.engine.round = RoundContext(request.start, columns, criteria)
        if self.is_current(context, request.start):
            known = frontier.nodes[: frontier.n_nodes].copy()
        else:
            self.engine.begin_round(context.journal, self.engine.round)
            self.cached_for, known = (request.start.number, context.rank), frontier.nodes[:0]
        frontier.restore(request.frontier)
        for name in (*SUM_FIELDS, "slot"):  # These are the worker's own.
            frontier.nodes[name][: len(known)] = known[name]
        self.engine.begin_siblings()

    def run(self, context: StepContext, stop: int) -> None:
        run_with_reduction(self.engine, lambda step: step.run(context), stop)


@contextmanager
def worker_finder(context: StepContext, config: WorkerSearchConfig) -> Iterator[WorkerSplitFinder]:
    """Lend the finder that belongs to the context's rows."""
    with context.cached(lambda pool_bytes: WorkerSplitFinder(context, config, pool_bytes)) as finder:
        yield finder
