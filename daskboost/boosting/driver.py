"""The driver: it takes each round through gradients, trees and leaf values, and keeps the journal."""

import math
from dataclasses import replace

import numpy as np

from daskboost.boosting.booster import Booster, Plan, Record
from daskboost.boosting.defaults import resolve
from daskboost.boosting.evaluation import reducer
from daskboost.boosting.leaf_values import finish_leaves, search_line
from daskboost.boosting.optimizers import make_optimizer
from daskboost.boosting.sampling import Sampler
from daskboost.growth.builder import Builder
from daskboost.growth.exact.builder import ExactBuilder
from daskboost.growth.grower import Grower
from daskboost.model.tree import Round, has_split
from daskboost.runners.base import Runner
from daskboost.shards.dispersion import stride_for, variance_before_trees
from daskboost.shards.journal import FinishedRound, InitialMargins, RoundStart
from daskboost.shards.row_state import TRAINING_SET
from daskboost.shards.steps import GradientStats, TakeGradients


class Driver(Booster):
    """Drives a fit in this process. The rows are with the runner, and follow the journal."""

    def __init__(self, runner: Runner, plan: Plan) -> None:
        super().__init__(runner, plan)
        context, initial = runner.context, plan.initial
        self.options = resolve(plan.options, context.training_set, reducer(runner, TRAINING_SET))
        options, self._objective = replace(self.options, random_state=context.config.seed), context.config.objective
        self._optimizer = make_optimizer(options, self._objective)
        self._sampler = Sampler(runner, options)
        self._builder: Builder
        if options.tree_method == "exact":
            self._builder = ExactBuilder(context, runner, options)
        else:
            self._builder = Grower(context, runner, options, initial.rounds if initial else [])
        shrinks = options.split_shrinkage or (options.cat_split == "shrunk" and context.training_set.schema.categorical)
        self._stride = (
            stride_for(round(context.training_set.summary.n_weighted_rows * context.copied_share)) if shrinks else 0
        )
        self._first_variance = 0.0
        if options.split_shrinkage:
            self._first_variance = variance_before_trees(self._objective, reducer(runner, TRAINING_SET))
        self.base_margin = self._find_base_margin()
        # A given base_margin takes the place of the model's own, which rows scored by an initial model already have.
        is_given = np.array([[data.summary.base_margin_outputs > 0] for data in context.datasets])
        context.journal.append(InitialMargins((~is_given * 1.0 - (initial is not None)) * self.base_margin))
        self._rounds = [record.round for record in self.records]
        for record in self.records:
            self._take_up(record)

    def _find_base_margin(self) -> np.ndarray:
        if self.initial:
            return self.initial.base_margin
        if self.options.base_score is None and self.context.training_set.summary.base_margin_outputs:
            return np.zeros(self._objective.n_outputs)
        return self._objective.base_margin(reducer(self.runner, TRAINING_SET), self.options.base_score)

    def boost(self) -> Record:
        runner, options = self.runner, self.options
        runner.begin_round()
        start = self._optimizer.start(self._rounds, runner)
        start = self._sampler.carry_over(start, self.records[-1].start if self.records else None)
        if constant := self._objective.round_constant(reducer(runner, TRAINING_SET, start)):
            start = start._replace(loss_constant=constant)
        start = self._sampler.draw_if_due(self._optimizer.direct(start, runner))
        grown = self._builder.grow(start, self._take_gradients(start))

        if not (options.allow_empty_trees or has_split(grown.trees)):
            raise ValueError(
                f"Round {start.number + 1} found no split, and allow_empty_trees is False. "
                "Lower min_child_samples, min_child_weight or gamma, or train for fewer rounds."
            )
        step_size = options.learning_rate
        if options.searches_line:
            trial = FinishedRound(start, grown.routing, grown.nodes["value"].copy())
            previous = self.records[-1].step_size if self.records else None
            step_size = search_line(runner, self._objective, trial, previous, options)
        self.context.journal.append(FinishedRound(start, grown.routing, finish_leaves(grown, step_size, options)))
        self._rounds.append(Round(grown.trees, start.momentum, tuple(number for number, _ in start.dropped)))
        return self._keep_and_measure(Record(self._rounds[-1], start, step_size, {}))

    def _take_gradients(self, start: RoundStart) -> GradientStats:
        stats = self.runner.run(TakeGradients(start, self._stride))
        if not math.isfinite(stats.largest_gradient + stats.largest_hessian):
            raise ValueError(
                f"The gradients of round {start.number + 1} overflow float32. Scale y or sample_weight down, "
                "or if training has diverged, lower learning_rate or set max_delta_step."
            )
        if self._first_variance and self._first_variance > stats.moments.variance:
            return stats._replace(unexplained=stats.moments.variance / self._first_variance)
        return stats

    def _take_up(self, record: Record) -> None:
        """Put an earlier round in the journal, as if it had just been boosted."""
        values = np.concatenate([np.empty(0), *(tree.nodes["value"] for tree in record.round.trees)])
        self.context.journal.append(FinishedRound(record.start, self._builder.resume(record.round), values))
