"""Voting parallelism (PV-Tree): voters nominate columns, and only the elected ones' histograms are reduced.

A voter is a fixed range of rows, wherever they are held, so the model depends on the number of voters and on
nothing else about the cluster.
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from daskboost.data.block import BinLayout
from daskboost.growth.batch import ACCEPT
from daskboost.growth.column_sampling import ColumnSampler
from daskboost.growth.dense import DenseBuffers
from daskboost.growth.engine import RoundContext, TreeEngine
from daskboost.growth.frontier import UNLIMITED, Frontier
from daskboost.growth.parallel.histogram_steps import BuildDense, BuildSparse, DenseHistogramStep, HistogramRequest
from daskboost.growth.parallel.worker import SearchRequest, WorkerSearch, WorkerSearchConfig, worker_finder
from daskboost.growth.sparse import bins_spanned
from daskboost.histograms.dense import ColumnSelection, PartialHistogram
from daskboost.histograms.fixed_point import FixedPoint, add_to_bin, read_bin
from daskboost.histograms.pool import TASK
from daskboost.histograms.sparse import ListedBins, first_from
from daskboost.options import ResolvedOptions
from daskboost.runners.base import Runner
from daskboost.runners.context import FitContext
from daskboost.runtime.jit import kernel
from daskboost.shards.step import Step, StepContext
from daskboost.splitting.dense import CachedHistograms, search_dense
from daskboost.splitting.finder import SearchWorkspace, SplitCandidates, SplitFinder, TopColumns
from daskboost.splitting.records import SplitCriteria, clear_candidate, int_sums_of
from daskboost.splitting.sparse import spread_column

NOMINATION = np.dtype([("node", np.int32), ("column", np.int32), ("worth", np.float64)])

_NOTHING_CACHED = CachedHistograms(np.empty((0, 0), np.int64), np.empty((0, 0), np.bool_))

Elected = list[tuple[int, np.ndarray]]  # Nodes, each with some columns in ascending order.


class Voting(WorkerSearch):
    """The siblings take two exchanges: one for nominations, and one for the elected histograms."""

    def __init__(self, context: FitContext, runner: Runner, options: ResolvedOptions, frontier: Frontier) -> None:
        super().__init__(context, runner, options, frontier)
        self._layout = context.config.layout
        self._sampler = ColumnSampler(options, len(self._layout.absent_codes), context.config.empty_columns)
        self._workspace = SearchWorkspace.of(self._layout, options)

    def search(self, current: RoundContext) -> None:
        config, scale = self._voter_config(), current.criteria.scale
        nominate = Nominate(self._request(config, current.start, _for_voters(current.criteria, self.context.n_voters)))
        winners = self.runner.run(nominate)
        for elected in self._requests(self._elected(current, winners), 8 * len(scale.lanes)):
            tasks = _tasks_for([node for node, _ in elected], self.frontier.nodes, config.limits.n_rows)
            request = HistogramRequest(current.start, self.frontier.splits, scale, tasks, config.limits.n_rows)
            step = SumElected(config, request, [columns for _, columns in elected])
            for wanted in step.divide(step.read(self.runner.run(step)), self._layout):
                self._search_elected(wanted, current.criteria)

    def _voter_config(self) -> WorkerSearchConfig:
        """Voters cache the deepest nodes too, since any of their columns may be elected."""
        config = self._worker_config()
        limits = config.limits._replace(pool=config.limits.pool._replace(max_depth=UNLIMITED))
        return config._replace(limits=limits, top_k=min(self.options.top_k, len(self._layout.absent_codes)))

    def _elected(self, current: RoundContext, winners: np.ndarray) -> Elected:
        """Return each open node's winners. Spare places go to the first columns that it may use."""
        nodes, top_k, elected = self.frontier.nodes, self.options.top_k, []
        for node in self.frontier.siblings.reshape(-1).tolist():
            if node >= 0 and nodes["is_open"][node]:
                first, last = winners["node"].searchsorted([node, node + 1])
                columns = winners["column"][first:last].astype(np.int64)
                if len(columns) < top_k:
                    [mask] = self._sampler.of_nodes(current.start.number, nodes, np.array([node], np.int32))
                    eligible = np.flatnonzero(mask) if len(mask) else current.columns
                    columns = np.append(columns, np.setdiff1d(eligible[:top_k], columns)[: top_k - len(columns)])
                elected.append((node, np.sort(columns)))
        return elected

    def _requests(self, elected: Elected, bin_bytes: int) -> Iterator[Elected]:
        """Return the same nodes and columns, in as many groups as it takes for each to fit a request."""
        most_bins = max(1, self.runner.request_bytes // bin_bytes)
        groups: dict[int, Elected] = {}
        n_bins = 0
        for node, columns in elected:
            starts = n_bins + ColumnSelection.of(self._layout.offsets, columns).starts
            group_of = starts[1:] // most_bins
            for group in np.unique(group_of).tolist():
                groups.setdefault(group, []).append((node, columns[group_of == group]))
            n_bins = starts[-1] + 1
        return iter(groups.values())

    def _search_elected(self, wanted: _Wanted, criteria: SplitCriteria) -> None:
        candidates = SplitCandidates.empty(1, 1, self._workspace.categorical.most_right_codes())
        candidates.nodes[0] = wanted.task["built"][0]
        finder = SplitFinder(
            nodes=self.frontier.nodes,
            layout=self._layout,
            criteria=criteria,
            is_allowed=np.empty((1, 0), np.uint8),
            candidates=candidates,
            top_columns=TopColumns.empty(1, 1, 0),
            searcher=0,
            workspace=self._workspace,
        )
        columns, starts = wanted.selection
        _search_alone(
            PartialHistogram(wanted.out.reshape(1, 1, -1), 0, columns, starts), wanted.task, _NOTHING_CACHED, finder
        )
        self.frontier.accept(candidates)


@kernel
def _search_alone(
    histogram: PartialHistogram, tasks: np.ndarray, cached: CachedHistograms, finder: SplitFinder
) -> None:
    clear_candidate(finder.candidates.splits[0, 0])
    search_dense(histogram, True, tasks[0], np.int64(0), cached, finder)


def _tasks_for(built: list[int], nodes: np.ndarray, root_rows: int) -> np.ndarray:
    """Return tasks that build these nodes from their rows, and use no pool."""
    tasks = np.full(len(built), -1, TASK)
    tasks["built"], tasks["n_rows"] = built, np.where(nodes["parent"][built] < 0, root_rows, nodes["count"][built])
    return tasks


def _for_voters(criteria: SplitCriteria, n_voters: int) -> SplitCriteria:
    """A voter has its share of the rows, and so of the minimums and penalties. The tests of a gain come later."""
    params = criteria.params._replace(
        min_child_samples=max(1, criteria.params.min_child_samples // n_voters),
        min_child_weight=criteria.params.min_child_weight / n_voters,
        gamma=0.0,
        confidence=0.0,
    )
    # A column that a voter cannot split may be elected by the others, so none may be skipped.
    return criteria._replace(params=params, penalties=criteria.penalties / n_voters, may_skip_columns=False)


def leading(nominations: list[np.ndarray], top_k: int) -> np.ndarray:
    """Return each node's `top_k` columns by their best nomination, and then by lowest index. Nodes ascend."""
    every = np.concatenate([np.empty(0, NOMINATION), *nominations])
    every = every[np.lexsort((every["column"], -every["worth"], every["node"]))]
    firsts = np.unique(every["node"].astype(np.int64) << 32 | every["column"], return_index=True)[1]
    distinct = every[np.sort(firsts)]
    return distinct[np.arange(len(distinct)) - distinct["node"].searchsorted(distinct["node"]) < top_k]


@dataclass
class Nominate(Step):
    """Find the winners among all voters' nominations. Any group of voters can hold its own election first."""

    scope = "voter"
    request: SearchRequest

    def run(self, context: StepContext) -> np.ndarray:
        return self.merge([self._of_voter(voter.of_round(self.request.start)) for voter in context.by_voter()])

    def _of_voter(self, voter: StepContext) -> np.ndarray:
        request, nominations, goes_on = self.request, [], True
        with worker_finder(voter, request.config) as finder:
            engine, is_current = finder.engine, finder.is_current(voter, request.start)
            finder.load(
                voter, request, engine.round.columns if is_current else engine.sampler.of_round(request.start.number)
            )
            while goes_on:
                finder.run(voter, stop=ACCEPT)
                nominations.append(_nominations_of(engine))
                goes_on = engine.skip_accepting()
            own = self.merge(nominations)
            own["worth"] *= finder.frontier.nodes["count"][own["node"]]
        return own

    def merge(self, results: list[np.ndarray]) -> np.ndarray:
        return leading(results, self.request.config.top_k)


def _nominations_of(engine: TreeEngine) -> np.ndarray:
    """Return the top columns of the batch that the engine has just searched, each worth its gain."""
    gains, columns = (-heaps[:, : 2 * len(engine.tasks), :-1] for heaps in engine.top_columns)
    chosen = np.nonzero(gains > 0)
    nominations = np.empty(len(chosen[0]), NOMINATION)
    nominations["node"] = engine.candidates.nodes[chosen[1]]
    nominations["column"], nominations["worth"] = columns[chosen], gains[chosen]
    return nominations


class _Wanted(NamedTuple):
    """One node's part of an election's histograms."""

    task: np.ndarray  # TASK (1,)
    selection: ColumnSelection
    out: np.ndarray  # int64 (n_bins, lanes)


@dataclass
class SumElected(DenseHistogramStep):
    """Sum each node's histogram of its own columns. They lie one after another, and travel as one node's would."""

    scope = "voter"
    config: WorkerSearchConfig
    request: HistogramRequest
    columns: list[np.ndarray]  # For each of the request's tasks.

    def divide(self, histograms: np.ndarray, layout: BinLayout) -> list[_Wanted]:
        """Return each node's part of a result."""
        selections = [ColumnSelection.of(layout.offsets, columns) for columns in self.columns]
        ends = list(itertools.accumulate(selection.n_bins for selection in selections))
        parts = np.split(histograms.reshape(-1, self.n_lanes), ends[:-1])
        return [_Wanted(self.request.tasks[t:][:1], selections[t], part) for t, part in enumerate(parts)]

    def run(self, context: StepContext) -> np.ndarray:
        layout = context.config.layout
        n_bins = sum(ColumnSelection.of(layout.offsets, columns).n_bins for columns in self.columns)
        histograms = np.zeros((1, 1, n_bins * self.n_lanes), np.int64)
        every = self.divide(histograms, layout)
        for voter in (whole.of_round(self.request.start) for whole in context.by_voter()):
            with worker_finder(voter, self.config) as finder:
                is_current = finder.is_current(voter, self.request.start)
                missing = [wanted for wanted in every if not (is_current and _add_cached(finder.engine, wanted))]
            # The voter had no room to cache these, or searched them on another worker.
            if voter.config.is_sparse:
                self._add_sparse_rows(voter, missing)
            elif missing:
                self._add_dense_rows(voter, missing)
        return histograms

    def _add_sparse_rows(self, voter: StepContext, missing: list[_Wanted]) -> None:
        layout, scale = voter.config.layout, self.request.scale
        for task, selection, out in missing:
            step = BuildSparse(self.request._replace(tasks=task), bins_spanned(layout, selection.columns))
            starts, listed, totals = step.run(voter)
            _spread_columns(listed, starts, totals[0, 0], layout, selection, scale, out.reshape(-1))

    def _add_dense_rows(self, voter: StepContext, missing: list[_Wanted]) -> None:
        def union(some: list[_Wanted]) -> ColumnSelection:
            columns = np.unique(np.concatenate([wanted.selection.columns for wanted in some]))
            return ColumnSelection.of(voter.config.layout.offsets, columns)

        n_at_once = max(1, self.config.limits.batch_bytes // (8 * self.n_lanes * union(missing).n_bins))
        for first in range(0, len(missing), n_at_once):
            some = missing[first : first + n_at_once]
            built, tasks = union(some), np.concatenate([wanted.task for wanted in some])
            histograms = BuildDense(self.request._replace(tasks=tasks), built.columns).run(voter)
            for histogram, (_, selection, out) in zip(
                histograms.reshape(len(some), -1, self.n_lanes), some, strict=True
            ):
                out[:-1] += selection.take(histogram, built.starts[built.columns.searchsorted(selection.columns)])
                out[-1] += histogram[-1]


def _add_cached(engine: TreeEngine, wanted: _Wanted) -> bool:
    """Add a node's cached histogram to what is wanted of it, and say whether there was one."""
    (task, selection, out), nodes, scale = wanted, engine.frontier.nodes, engine.round.criteria.scale
    node = int(task["built"][0])
    slot = engine.pool.slot_of(nodes, node) if node < engine.frontier.n_nodes else -1
    if slot < 0:
        return False
    if isinstance(engine.format.buffers, DenseBuffers):
        histogram = engine.format.buffers.cached.histograms[slot].reshape(-1, len(scale.lanes))
        own = selection.take(histogram, engine.layout.offsets[selection.columns])
        out[:-1] += own
        out[-1] += own[: selection.starts[1]].sum(axis=0)  # Any one column holds every row.
    else:
        arena, total = engine.format.buffers.search.arena, np.zeros(len(scale.lanes), np.int64)
        _bin_of(nodes, node, scale, total)
        _spread_columns(arena.listed, arena.runs[slot], total, engine.layout, selection, scale, out.reshape(-1))
    return True


@kernel
def _bin_of(nodes: np.ndarray, node: int, scale: FixedPoint, out: np.ndarray) -> None:
    add_to_bin(out, 0, int_sums_of(nodes[node]), scale)


@kernel
def _spread_columns(
    listed: ListedBins,
    runs: np.ndarray,
    total_bin: np.ndarray,
    layout: BinLayout,
    selection: ColumnSelection,
    scale: FixedPoint,
    out: np.ndarray,
) -> None:
    """Add a node's sparse histogram, which lies in `runs` of shape (n, 2), to a dense one of some columns."""
    total, (columns, starts) = read_bin(total_bin, 0, scale), selection
    for j in range(len(columns)):
        column, first, stop = columns[j], 0, 0
        for run in runs:
            if first == stop:
                first = first_from(listed.bins, run[0], run[1], layout.offsets[column])
                stop = first_from(listed.bins, first, run[1], layout.offsets[column + 1])
        spread_column(listed, (first, stop), layout, column, total, scale, out[starts[j] * len(scale.lanes) :])
    add_to_bin(out, starts[len(columns)], total, scale)
