"""The histogram method's tree builder."""

import itertools
import math

import numpy as np

from daskboost.growth.builder import RoundTrees, split_params_of, split_params_of_round
from daskboost.growth.column_sampling import ColumnSampler
from daskboost.growth.engine import RoundContext
from daskboost.growth.finalize import Thresholds, finalize_trees, routing_of
from daskboost.growth.frontier import UNLIMITED, Frontier, GrowthPolicy
from daskboost.growth.parallel.data import DataParallel, Parallelism
from daskboost.growth.parallel.feature import FeatureParallel
from daskboost.growth.parallel.reduce_scatter import ReduceScatter
from daskboost.growth.parallel.voting import Voting
from daskboost.growth.precision import choose_scales, coarseness_for, factor, row_bits
from daskboost.histograms.bundling import MOST_JOINT_CODES, Bundling
from daskboost.histograms.fixed_point import WIDE
from daskboost.model.tree import LEAF, Round
from daskboost.options import ResolvedOptions
from daskboost.runners.base import Runner
from daskboost.runners.context import FitContext
from daskboost.runners.costs import speculation_for
from daskboost.shards.journal import BundleColumns, RoundStart, Routing
from daskboost.shards.sampling import LEAST_CHANCE
from daskboost.shards.shard import Shard
from daskboost.shards.steps import CatchUp, GradientStats, LowestCodes, SquaredGradients
from daskboost.splitting.records import TREE_SCALE, SplitCriteria

# A wrong guess wastes a pass over a node's rows. A right one saves a step, which costs more on disk.
_IN_MEMORY_SPECULATION, _PAGED_SPECULATION = 0.15, 1.0
_WORTH_BUNDLING = 9  # With this many rows for each joint bin, the updates that are saved are worth twice its cost.


class Penalties:
    """FastTree's penalties on the first use and the reuse of a column, counted over the whole ensemble.

    `values`, float64 (n_columns,), changes in place. It is empty when both penalties are off.
    """

    def __init__(self, options: ResolvedOptions, n_columns: int) -> None:
        self._first_use, self._reuse = options.feature_first_use_penalty, options.feature_reuse_penalty
        self.are_on = bool(self._first_use or self._reuse)
        self._uses = np.zeros(n_columns if self.are_on else 0, np.int64)
        self.values = np.full(len(self._uses), float(self._first_use))

    def count_splits(self, table: np.ndarray) -> None:
        if self.are_on:
            self._count(table["feature"])

    def count_round(self, finished: Round) -> None:
        for tree in finished.trees if self.are_on else ():
            self._count(tree.nodes["feature"][tree.nodes["left"] != LEAF])

    def _count(self, columns: np.ndarray) -> None:
        np.add.at(self._uses, columns, 1)
        self.values[columns] = self._reuse * np.log(self._uses[columns] + 1)


class Grower:
    """Grows a round's trees, one for each output, together: a batch holds nodes of them all."""

    def __init__(self, context: FitContext, runner: Runner, options: ResolvedOptions, earlier: list[Round]) -> None:
        """`earlier` are the rounds of the model that is being continued. The journal must have no margins yet."""
        self._context, self._runner, self._options, self._data = context, runner, options, context.training_set
        n_columns = self._data.schema.n_columns
        self._params = split_params_of(options)
        self._coarseness = coarseness_for(context.config.objective, self._data.n_rows, n_columns)
        self._monotone = np.array(options.monotone_constraints or np.zeros(n_columns), np.int8)
        self._thresholds = Thresholds.of(self._data.binning.cuts)
        self._sampler = ColumnSampler(options, n_columns, context.config.empty_columns)
        self._penalties = Penalties(options, n_columns)
        for finished in earlier:
            self._penalties.count_round(finished)
        if bundling := self._bundling():
            context.journal.append(BundleColumns(bundling))
            runner.run(CatchUp())  # Bundled shards are smaller, so paged ones may now all be in memory.
        # The runner's placement for which the frontier and the parallelism were made, and whether it was in memory.
        self._made_for = -1, False

    def _policy(self, is_in_memory: bool) -> GrowthPolicy:
        options = self._options
        by_gain = options.grow_policy == "lossguide"
        speculation = 1.0
        if self._penalties.are_on:  # Each split changes the gains of the next.
            speculation = 0.0
        elif by_gain and options.max_leaves:
            speculation = _IN_MEMORY_SPECULATION if is_in_memory else self._speculation()
        max_depth, max_leaves = min(options.max_depth or UNLIMITED, UNLIMITED), options.max_leaves or UNLIMITED
        return GrowthPolicy(by_gain, max_depth, max_leaves - 1, speculation)

    def _speculation(self) -> float:
        runner, link = self._runner, self._runner.report.link
        if link is None or runner.is_local:
            return _PAGED_SPECULATION
        speculation = speculation_for(self._context, self._options.max_leaves, runner.n_processes, link)
        return max(speculation, _PAGED_SPECULATION if runner.is_paged else _IN_MEMORY_SPECULATION)

    def _bundling(self) -> Bundling | None:
        """Bundle columns as far as an average node has the rows, in each process, to pay for their joint bins."""
        runner, layout, n_leaves = self._runner, self._context.config.layout, self._policy(True).most_leaves
        n_rows = self._data.n_rows * self._options.subsample / max(runner.n_processes, self._context.n_voters)
        fitting = runner.request_bytes // (8 * len(WIDE) * len(layout.absent_codes))
        most_codes = int(min(n_rows * math.log2(n_leaves) / n_leaves / _WORTH_BUNDLING, fitting, MOST_JOINT_CODES))
        # The rows are asked only if it would pay with no missing values and no unlisted levels.
        likeliest = 1 + (layout.is_categorical & (np.diff(layout.offsets) > 2))
        if self._data.is_sparse or not Bundling.of(layout, likeliest, most_codes):
            return None
        return Bundling.of(layout, runner.run(LowestCodes()).astype(np.int64), most_codes)

    def _choose_parallelism(self, shards: list[Shard]) -> Parallelism:
        context, runner, options, frontier = self._context, self._runner, self._options, self._frontier
        if options.parallelism == "feature":
            return FeatureParallel(context, runner, options, frontier)
        if context.n_voters > 1:  # A lone voter has nobody to outvote.
            return Voting(context, runner, options, frontier)
        pauses = self._penalties.are_on or self._params.confidence > 0
        if not pauses and ReduceScatter.suits(runner):
            return ReduceScatter(context, runner, options, frontier)
        return DataParallel(context, runner, options, frontier, pauses, shards)

    def grow(self, start: RoundStart, stats: list[GradientStats]) -> RoundTrees:
        shards = self._runner.in_memory_shards(start)
        if self._made_for != (self._runner.placement, bool(shards)):
            self._made_for = self._runner.placement, bool(shards)
            self._frontier = Frontier(self._context.config.n_outputs, self._policy(bool(shards)))
            self._parallelism = self._choose_parallelism(shards)
        elif shards and start.drawn_in == start.number:
            self._parallelism.take_sample(shards)
        frontier, criteria = self._frontier, self._criteria(stats)
        if len(criteria.trees):
            factors = criteria.trees[["gradient_factor", "hessian_factor"]].tolist()
            start = start._replace(row_factors=tuple(itertools.chain(*factors)))
        current = RoundContext(start, self._sampler.of_round(start.number), criteria)
        frontier.init_roots(self._options.seed, start.number, criteria)
        while not frontier.is_complete:
            if self._params.confidence:
                self._sum_squares(start, frontier.siblings[frontier.siblings >= 0], criteria, stats)
            self._parallelism.search(current)
            if not frontier.is_complete:
                n_splits = frontier.n_splits
                frontier.expand(criteria)
                self._penalties.count_splits(frontier.splits.table[n_splits:])
        return finalize_trees(frontier, criteria, self._thresholds)

    def resume(self, finished: Round) -> Routing:
        self._penalties.count_round(finished)
        return routing_of(finished, self._thresholds)

    def _criteria(self, stats: list[GradientStats]) -> SplitCriteria:
        params, summary = self._params, self._data.summary
        is_weighted = self._context.config.is_gradient_based
        # A weighted sample's noise grows with its rows' average weight, and so may its rounding.
        row_weight = 1 / self._options.subsample if is_weighted else 1.0
        most_weight = summary.max_weight * (1.001 * row_weight / LEAST_CHANCE if is_weighted else 1.0)
        scales = choose_scales(
            stats,
            least_denominator=(params.reg_lambda + params.min_child_weight) * row_weight,
            coarseness=self._coarseness,
            summed_weight=most_weight if params.first_order and (summary.has_weights or is_weighted) else 0.0,
        )
        each = [split_params_of_round(params, own) for own in stats]
        are_positive = all(own.least_hessian >= 0 for own in stats)
        if len(stats) == 1:
            return SplitCriteria(each[0], scales[0], self._monotone, self._penalties.values, are_positive)
        # The shards multiply each output's rows by its factors beforehand, so that one kernel sums them all.
        scale = scales[0]._replace(gradient_factor=1.0, hessian_factor=1.0)
        trees = [
            (own.gradient_factor, own.hessian_factor, shrunk.split_shrinkage, shrunk.dispersion)
            for own, shrunk in zip(scales, each, strict=True)
        ]
        return SplitCriteria(
            params, scale, self._monotone, self._penalties.values, are_positive, trees=np.array(trees, TREE_SCALE)
        )

    def _sum_squares(
        self, start: RoundStart, nodes: np.ndarray, criteria: SplitCriteria, stats: list[GradientStats]
    ) -> None:
        factors = criteria.trees["gradient_factor"] if len(criteria.trees) else np.ones(self._frontier.n_trees)
        largest = max(factors * [own.largest_gradient for own in stats])
        units = factor(largest**2, row_bits(self._data.n_rows))
        sums = self._runner.run(SquaredGradients(start, self._frontier.splits, nodes, criteria.scale, units))
        self._frontier.nodes["squares"][nodes] = sums / units / factors[self._frontier.nodes["tree"][nodes]] ** 2
