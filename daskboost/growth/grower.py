"""The histogram method's tree builder."""

import numpy as np

from daskboost.growth.builder import RoundTrees, split_params_of, split_params_of_round
from daskboost.growth.constraints import ColumnSampler
from daskboost.growth.crew.dense import DenseCrew
from daskboost.growth.crew.sparse import SparseCrew, suits_sparse_crew
from daskboost.growth.finalize import finalize_trees, routing_of
from daskboost.growth.frontier import UNLIMITED, Frontier, GrowthPolicy
from daskboost.growth.parallel.feature import FeatureParallel
from daskboost.growth.parallel.voting import Voting
from daskboost.growth.penalties import Penalties
from daskboost.growth.precision import allows_coarse_rows, choose_scale, factor, row_bits
from daskboost.growth.sparse.strategy import SparseDataParallel
from daskboost.growth.strategy import DataParallel, Growing, Strategy
from daskboost.histograms.fixed_point import FixedPointScale
from daskboost.model.tree import Round
from daskboost.options import Options
from daskboost.randomness import NODE_COLUMNS, stream
from daskboost.runners.runner import Runner
from daskboost.shards.journal import RoundStart, Routing
from daskboost.shards.steps import GradientStats, SquaredGradients
from daskboost.splitting.scoring import SplitCriteria

# A wrong guess wastes a pass over a node's rows. A right one saves a step, which costs more on a cluster or on disk.
_RESIDENT_FORESIGHT, _DISTANT_FORESIGHT = 0.15, 0.6


class Grower:
    """Grows a round's trees, one for each output, together: a batch holds nodes of them all."""

    def __init__(self, runner: Runner, options: Options, earlier: list[Round]) -> None:
        """`options` must be resolved. `earlier` are the rounds of the model that is being continued."""
        self._runner, self._options, self._data = runner, options, runner.datasets[0]
        n_columns = self._data.schema.n_columns
        self._params = split_params_of(options)
        self._may_be_coarse = allows_coarse_rows(runner.config.objective, self._data.n_rows, n_columns)
        self._monotone = np.array(options.monotone_constraints or np.zeros(n_columns), np.int8)
        self._thresholds = self._data.binning.representatives()
        self._sampler = ColumnSampler(options, n_columns)
        self._penalties = Penalties(options, n_columns)
        for finished in earlier:
            self._penalties.count_round(finished)
        self._frontier = Frontier(runner.config.n_outputs, self._shape())
        self._strategy = self._choose_strategy()

    def _choose_strategy(self) -> Strategy:
        given = self._runner, self._options, self._frontier, self._sampler
        if self._options.parallelism == "feature":
            return FeatureParallel(*given)
        if self._runner.n_voters > 1:  # A lone voter has nobody to outvote.
            return Voting(*given)
        pauses = self._penalties.are_on or self._params.confidence > 0
        if self._data.is_sparse:
            suits_crew = suits_sparse_crew(self._runner, self._frontier, self._sampler)
            return SparseCrew(*given, pauses) if suits_crew else SparseDataParallel(*given)
        if self._runner.resident:
            return DenseCrew(*given, pauses)
        return DataParallel(*given)

    def _shape(self) -> GrowthPolicy:
        options = self._options
        by_gain = options.grow_policy == "lossguide"
        speculation = 1.0
        if self._penalties.are_on:  # Each split changes the gains of the next.
            speculation = 0.0
        elif by_gain and options.max_leaves:
            speculation = _RESIDENT_FORESIGHT if self._runner.resident else _DISTANT_FORESIGHT
        max_depth, max_leaves = min(options.max_depth or UNLIMITED, UNLIMITED), options.max_leaves or UNLIMITED
        return GrowthPolicy(by_gain, max_depth, max_leaves - 1, speculation)

    def grow(self, start: RoundStart, stats: GradientStats) -> RoundTrees:
        frontier, criteria = self._frontier, self._criteria(stats)
        growing = Growing(start, self._sampler.of_round(start.number), criteria)
        pairs = frontier.plant(stream(self._options.seed, NODE_COLUMNS, start.number))
        while len(pairs):
            if self._params.confidence:
                self._sum_squares(start, pairs[pairs >= 0], criteria.scale, stats)
            n_splits = frontier.n_splits
            pairs = self._strategy.advance(growing, pairs)
            self._penalties.count_splits(frontier.trees.table[n_splits : frontier.n_splits])
        return finalize_trees(frontier, criteria, self._runner.config.layout, self._thresholds)

    def resume(self, finished: Round) -> Routing:
        self._penalties.count_round(finished)
        return routing_of(finished, self._runner.config.layout, self._thresholds)

    def _criteria(self, stats: GradientStats) -> SplitCriteria:
        params, summary = split_params_of_round(self._params, stats), self._data.summary
        scale = choose_scale(
            stats,
            self._data.n_rows,
            least_denominator=params.reg_lambda + params.min_child_weight,
            may_be_coarse=self._may_be_coarse,
            summed_weight=summary.max_weight if params.first_order and summary.has_weights else 0.0,
        )
        return SplitCriteria(params, scale, self._monotone, self._penalties.values, stats.least_hessian >= 0)

    def _sum_squares(self, start: RoundStart, nodes: np.ndarray, scale: FixedPointScale, stats: GradientStats) -> None:
        units = factor(stats.largest_gradient**2, row_bits(self._data.n_rows))
        sums = self._runner.run(SquaredGradients(start, self._frontier.splits, nodes, scale, units))
        self._frontier.nodes["squares"][nodes] = sums / units
