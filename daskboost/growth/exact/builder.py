"""The exact method's tree builder."""

from typing import cast

import numpy as np

from daskboost.data.columns.tables import read_only
from daskboost.growth.builder import RoundTrees, split_params_of, split_params_of_round
from daskboost.growth.column_sampling import ColumnSampler
from daskboost.growth.exact.data import RawDataset
from daskboost.growth.exact.rows import CollectGradients, RawRouting, Router
from daskboost.growth.exact.scan import MOST_ENTRY_BITS
from daskboost.growth.exact.search import Layer, LayerSearch
from daskboost.growth.exact.segments import GrownLayer, follow_splits
from daskboost.growth.finalize import Thresholds, finalize_trees
from daskboost.growth.frontier import UNLIMITED, Frontier, GrowthPolicy
from daskboost.growth.precision import factor, row_bits
from daskboost.histograms.fixed_point import WIDE, FixedPoint
from daskboost.model.thresholds import thresholds_between
from daskboost.model.tree import NODE, Round, Tree
from daskboost.options import ResolvedOptions
from daskboost.runners.base import Runner
from daskboost.runners.context import FitContext
from daskboost.runtime.jit import kernel
from daskboost.shards.journal import BinnedRouting, RoundStart, Routing
from daskboost.shards.steps import GradientStats
from daskboost.splitting.gain import SplitParams
from daskboost.splitting.records import SplitCriteria

_LEAST_GAIN = 1e-6  # XGBoost's. It is lowered for labels that span less than 1, whose gains are all small.


class ExactBuilder:
    """Grows one tree at a time, one depth at a time, in this process."""

    def __init__(self, context: FitContext, runner: Runner, options: ResolvedOptions) -> None:
        datasets = cast(list[RawDataset], context.datasets)
        data, n_columns = datasets[0], datasets[0].schema.n_columns
        self._runner, self._options, self._columns = runner, options, data.columns
        self._n_outputs = context.config.n_outputs
        self._params = split_params_of(options)
        ranges = data.summary.target_ranges
        if len(ranges) != self._n_outputs:
            ranges = ((data.summary.label_min, data.summary.label_max),) * self._n_outputs
        self._least_gains = [_LEAST_GAIN * min(high - low or 1.0, 1.0) ** 2 for low, high in ranges]
        self._monotone = np.array(options.monotone_constraints or np.zeros(n_columns), np.int8)
        self._sampler = ColumnSampler(options, n_columns, context.config.empty_columns)
        self._frontier = Frontier(1, GrowthPolicy(False, min(options.max_depth, UNLIMITED), UNLIMITED, 1.0))
        self._search = LayerSearch(data.columns, data.n_rows, options, context.n_threads)
        self._router = Router(datasets, context.config.n_outputs)
        self._features, self._shares = np.empty(0, np.int64), self._search.share_columns(np.empty(0, np.int64))
        self._gradients = np.empty(2 * data.n_rows, np.float32)
        self._row_nodes, self._goes_right = np.empty(data.n_rows, np.uint32), np.empty(data.n_rows, np.uint8)
        self._is_listed = np.zeros(self._search.n_codes, np.bool_)
        # With these, `finalize_trees` takes a split's cut for a place in one list of thresholds for all columns.
        self._starts, self._stops = read_only(np.zeros(n_columns, np.int64)), read_only(np.full(n_columns, UNLIMITED))

    def _criteria(self, stats: GradientStats) -> SplitCriteria:
        bits = min(row_bits(len(self._row_nodes)), MOST_ENTRY_BITS)
        scale = FixedPoint(factor(stats.largest_gradient, bits), factor(stats.largest_hessian, bits), 0.0, 0, 0, WIDE)
        return SplitCriteria(split_params_of_round(self._params, stats), scale, self._monotone, np.empty(0), True)

    def grow(self, start: RoundStart, stats: list[GradientStats]) -> RoundTrees:
        criteria = list(map(self._criteria, stats)) * (self._n_outputs // len(stats))
        features = self._sampler.of_round(start.number)
        if features is not self._features:
            self._features, self._shares = features, self._search.share_columns(features)
        self._router.known_round = start.number
        grown = [self._grow_tree(start, output, own) for output, own in enumerate(criteria)]
        nodes = np.concatenate([tree.nodes for tree in grown], dtype=NODE)
        views = np.split(nodes, np.cumsum([len(tree.nodes) for tree in grown[:-1]], dtype=np.int64))
        trees = tuple(Tree(views[output], tree.categories, output) for output, tree in enumerate(grown))
        return RoundTrees(nodes, trees, self.resume(Round(trees)))

    def resume(self, finished: Round) -> Routing:
        return RawRouting(self._router, finished)

    def _grow_tree(self, start: RoundStart, output: int, criteria: SplitCriteria) -> Tree:
        frontier, entries = self._frontier, self._columns.entries
        self._init_root(start, output, criteria)
        layer_nodes = np.zeros(1, np.int32)
        leaves_rows_out = bool(frontier.nodes["count"][0] < len(self._row_nodes))
        if leaves_rows_out:  # Those have no entries to follow.
            self._router.known_round = -1
        next_ranks = []
        while True:
            first, nodes = int(layer_nodes[0]), frontier.nodes[: frontier.n_nodes]
            is_allowed = self._sampler.of_nodes(start.number, nodes, layer_nodes)
            layer = Layer(
                nodes,
                first,
                is_allowed,
                entries,
                self._gradients,
                self._goes_right,
                self._least_gains[output],
                leaves_rows_out,
            )
            frontier.accept(self._search(layer, layer_nodes, self._shares, criteria))
            frontier.expand(criteria)
            if first or leaves_rows_out:  # A root with all rows is searched where the entries were sorted.
                entries = self._search.grouped.entries
            next_ranks.append(self._follow_splits(entries, first, len(nodes)))
            if frontier.is_complete:
                return self._finalize(np.concatenate(next_ranks), criteria, self._router.leaves[output])
            layer_nodes = np.arange(len(nodes), frontier.n_nodes, dtype=np.int32)

    def _init_root(self, start: RoundStart, output: int, criteria: SplitCriteria) -> None:
        self._frontier.init_roots(self._options.seed, start.number, criteria)
        root = self._frontier.nodes[0]
        sums = self._runner.run(CollectGradients(start, output, criteria.scale, self._gradients, self._goes_right))
        root["gradient"], root["hessian"], root["count"] = sums
        self._row_nodes[:] = 0

    def _follow_splits(self, entries: np.ndarray, first: int, stop: int) -> np.ndarray:
        """Take the rows past the nodes from `first` to `stop`, and return the least rank right of each split."""
        frontier, next_ranks = self._frontier, np.zeros(stop, np.int64)
        layer = GrownLayer(frontier.nodes[:stop], frontier.best, frontier.splits.right_codes, first)
        table, grouped, successors = self._columns.table, self._search.grouped, np.empty(stop, np.uint32)
        follow_splits(
            table, entries, grouped, layer, self._is_listed, successors, next_ranks, self._row_nodes, self._goes_right
        )
        return next_ranks[first:]

    def _finalize(self, next_ranks: np.ndarray, criteria: SplitCriteria, leaves: np.ndarray) -> Tree:
        """Return the pruned tree. `leaves` gets each row's place in it."""
        frontier = self._frontier
        nodes, best = frontier.nodes[: frontier.n_nodes], frontier.best
        _prune(nodes, best, criteria.params)
        numeric = np.flatnonzero(nodes["is_kept"] & (best["cut"][: len(nodes)] >= 0))
        ranks = np.stack([best["cut"][numeric], next_ranks[numeric]])
        places = self._columns.table["values_start"][best["feature"][numeric]] + ranks
        thresholds = thresholds_between(*np.where(ranks > 0, self._columns.values[places], np.nan))
        best["cut"][numeric] = np.arange(len(numeric)) + 1
        grown = finalize_trees(frontier, criteria, Thresholds(read_only(thresholds), self._starts, self._stops))
        origins = cast(BinnedRouting, grown.routing).leaves
        _find_leaves(nodes, origins, self._row_nodes, np.zeros(len(nodes), np.int32), leaves)
        return grown.trees[0]


@kernel
def _prune(nodes: np.ndarray, best: np.ndarray, params: SplitParams) -> None:
    """From the leaves up, drop splits that gain less than gamma and have none below."""
    for index in range(len(nodes) - 1, -1, -1):
        node = nodes[index]
        node.is_kept = node.left >= 0 and (
            best[index].gain >= params.gamma or nodes[node.left].is_kept or nodes[node.left + 1].is_kept
        )


@kernel
def _find_leaves(
    nodes: np.ndarray, origins: np.ndarray, row_nodes: np.ndarray, places: np.ndarray, out: np.ndarray
) -> None:
    """Turn growing nodes into the finished leaves that they are, or were pruned into."""
    for place in range(len(origins)):
        if origins[place] >= 0:
            places[origins[place]] = place
    for index in range(1, len(nodes)):
        if not nodes[nodes[index].parent].is_kept:
            places[index] = places[nodes[index].parent]
    for row in range(len(out)):
        out[row] = places[row_nodes[row]]
