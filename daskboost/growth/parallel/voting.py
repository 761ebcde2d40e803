"""Voting-parallel training (PV-Tree): voters nominate columns, and only the elected ones' histograms are summed.

A voter is a fixed range of rows, wherever they are held, so the model depends on the number of voters and on
nothing else about the cluster.
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from daskboost.data.block import BinLayout
from daskboost.growth.constraints import ColumnSampler
from daskboost.growth.frontier import UNLIMITED, Frontier
from daskboost.growth.parallel.worker import LocalStrategy, Setup, local_search
from daskboost.growth.sparse.strategy import add_from_rows
from daskboost.growth.strategy import Batch, Growing
from daskboost.histograms.fixed_point import FixedPointScale
from daskboost.options import Options
from daskboost.runners.runner import Runner
from daskboost.shards.histograms import BuildHistograms, HistogramStep, Selection
from daskboost.shards.journal import RoundStart
from daskboost.shards.partition import Splits
from daskboost.shards.sparse_histograms import BuildCellLists, bins_spanned
from daskboost.shards.step import Step
from daskboost.shards.store import StepContext
from daskboost.splitting.dense import BUILT, TASK_FIELDS, Found, SplitSearch
from daskboost.splitting.scoring import SplitCriteria

NOMINATION = np.dtype([("node", np.int32), ("column", np.int32), ("worth", np.float64)])

_ALL_ALLOWED = np.empty((0, 0, 0), np.bool_)

Elected = list[tuple[int, np.ndarray]]  # nodes, each with some columns in ascending order


class Voting(LocalStrategy):
    """Two exchanges for each batch: nominations, then the elected histograms."""

    def __init__(self, runner: Runner, options: Options, frontier: Frontier, sampler: ColumnSampler) -> None:
        super().__init__(runner, options, frontier, sampler)
        self._layout = runner.config.layout
        self._search = SplitSearch(self._layout, options, runner.n_threads)

    def search(self, growing: Growing, pairs: np.ndarray) -> Iterator[Found]:
        voters_view = growing._replace(criteria=_for_voters(growing.criteria, self.runner.n_voters))
        # Voters keep the deepest nodes too, since any of their columns may be elected.
        setup, batch = self._request(self._batch(voters_view, pairs), UNLIMITED)
        winners = self.runner.run(Nominate(setup, batch, self.options.top_k))
        scale, nodes = growing.criteria.scale, self.frontier.nodes
        for elected in self._requests(self._elected(growing, pairs, winners), 8 * len(scale.lanes)):
            step = SumElected(setup, growing.start, batch.splits, scale, elected)
            cells = step.as_parts(self.runner.run(step)).reshape(-1, len(scale.lanes))
            for (node, _), (selection, histogram) in zip(elected, step.divide(cells, self._layout), strict=True):
                task = np.full((1, TASK_FIELDS), -1, np.int32)
                task[0, BUILT] = node
                yield self._search(nodes, task, histogram.reshape(1, 1, -1), *selection, growing.criteria, _ALL_ALLOWED)

    def _elected(self, growing: Growing, pairs: np.ndarray, winners: np.ndarray) -> Elected:
        """Each open node's winners. Spare places go to the first columns that it may use."""
        nodes, top_k, elected = self.frontier.nodes, self.options.top_k, []
        for position, pair in enumerate(pairs.tolist()):
            is_allowed = self.sampler.of_nodes(growing.start.number, growing.columns, nodes, pairs[position:][:1])
            for side, node in enumerate(pair):
                if node >= 0 and nodes["is_open"][node]:
                    first, last = winners["node"].searchsorted([node, node + 1])
                    columns = winners["column"][first:last].astype(np.int64)
                    if len(columns) < top_k:
                        eligible = np.flatnonzero(is_allowed[0, side]) if len(is_allowed) else growing.columns
                        columns = np.append(columns, np.setdiff1d(eligible[:top_k], columns)[: top_k - len(columns)])
                    elected.append((node, np.sort(columns)))
        return elected

    def _requests(self, elected: Elected, cell_bytes: int) -> Iterator[Elected]:
        """The same nodes and columns, in as many parts as it takes for each to fit a request."""
        max_cells = max(1, self.runner.request_bytes // cell_bytes)
        parts: dict[int, Elected] = {}
        n_cells = 0
        for node, columns in elected:
            places = n_cells + Selection.of(self._layout, columns).places
            part_of = places[1:] // max_cells
            for part in np.unique(part_of).tolist():
                parts.setdefault(part, []).append((node, columns[part_of == part]))
            n_cells = places[-1] + 1
        return iter(parts.values())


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
    """Each node's `top_k` columns by their best nomination, then by lowest index. Nodes come in ascending order."""
    every = np.concatenate([np.empty(0, NOMINATION), *nominations])
    every = every[np.lexsort((every["column"], -every["worth"], every["node"]))]
    firsts = np.unique(every["node"].astype(np.int64) << 32 | every["column"], return_index=True)[1]
    distinct = every[np.sort(firsts)]
    return distinct[np.arange(len(distinct)) - distinct["node"].searchsorted(distinct["node"]) < top_k]


@dataclass
class Nominate(Step):
    """The winners among all voters' nominations. Any group of voters can hold its own election first."""

    scope = "voter"
    setup: Setup
    batch: Batch
    top_k: int

    def run(self, context: StepContext) -> np.ndarray:
        return self.merge([self._of_voter(voter) for voter in context.voters().values()])

    def _of_voter(self, voter: StepContext) -> np.ndarray:
        nominations, growing = [], self.batch.growing

        def nominate(tasks: np.ndarray, gains: np.ndarray, columns: np.ndarray) -> None:
            place = max(0, gains.shape[2] - self.top_k)
            chosen = np.nonzero((gains > 0) & (gains >= np.partition(gains, place)[:, :, place, None]))
            some = np.empty(len(chosen[0]), NOMINATION)
            some["node"], some["worth"] = tasks[chosen[:2]], gains[chosen]
            some["column"] = np.broadcast_to(columns, gains.shape)[chosen]
            nominations.append(some)

        with local_search(voter, self.setup, growing.start.number, len(growing.criteria.scale.lanes)) as search:
            search.search(voter, self.batch, search.columns, self.setup.limits, nominate)
            own = leading(nominations, self.top_k)
            own["worth"] *= search.nodes["count"][own["node"]]
        return own

    def merge(self, results: list[np.ndarray]) -> np.ndarray:
        return leading(results, self.top_k)


@dataclass
class SumElected(HistogramStep):
    """Histograms of each node's own columns, one after another. They travel as one node's would."""

    scope = "voter"
    setup: Setup
    start: RoundStart
    splits: Splits
    scale: FixedPointScale
    elected: Elected

    def divide(self, cells: np.ndarray, layout: BinLayout) -> list[tuple[Selection, np.ndarray]]:
        """Each node's part of the result, given as (n_cells, lanes)."""
        selections = [Selection.of(layout, columns) for _, columns in self.elected]
        ends = list(itertools.accumulate(selection.n_cells for selection in selections))
        return list(zip(selections, np.split(cells, ends[:-1]), strict=True))

    def run(self, context: StepContext) -> np.ndarray:
        layout, lanes = context.config.layout, len(self.scale.lanes)
        cells = np.zeros((sum(Selection.of(layout, columns).n_cells for _, columns in self.elected), lanes), np.int64)
        wanted = [(node, *part) for (node, _), part in zip(self.elected, self.divide(cells, layout), strict=True)]
        for voter in context.voters().values():
            with local_search(voter, self.setup, self.start.number, lanes) as search:
                missing = [one for one in wanted if not search.add_columns(one[0], one[1], self.scale, one[2])]
            if voter.config.is_sparse:
                for node, selection, out in missing:
                    span = bins_spanned(layout, selection.columns)
                    step = BuildCellLists(self.start, self.splits, np.array([node], np.int32), span, self.scale)
                    add_from_rows(step, voter, selection, out)
            elif missing:
                self._add_from_rows(voter, missing)
        return cells.reshape(1, 1, -1)

    def _add_from_rows(self, voter: StepContext, wanted: list[tuple[int, Selection, np.ndarray]]) -> None:
        """For nodes that the voter had no room to keep, or searched on another worker."""
        layout, lanes = voter.config.layout, len(self.scale.lanes)

        def columns_for(some: list[tuple[int, Selection, np.ndarray]]) -> np.ndarray:
            return np.unique(np.concatenate([s.columns for _, s, _ in some]))

        n_at_once = max(
            1, self.setup.limits.preferred // (8 * lanes * Selection.of(layout, columns_for(wanted)).n_cells)
        )
        for first in range(0, len(wanted), n_at_once):
            some = wanted[first : first + n_at_once]
            nodes, columns = np.array([node for node, _, _ in some], np.int32), columns_for(some)
            built = Selection.of(layout, columns)
            for part in BuildHistograms(self.start, self.splits, nodes, columns, self.scale).run(voter):
                for cells, (_, selection, out) in zip(part.reshape(len(some), -1, lanes), some, strict=True):
                    out[:-1] += selection.take(cells, built.places[built.columns.searchsorted(selection.columns)])
                    out[-1] += cells[-1]
