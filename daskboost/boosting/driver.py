"""The driver: it takes each round through gradients, trees and leaf values, and keeps the journal."""

import functools
import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from daskboost.boosting.booster import Booster, Plan, Record
from daskboost.boosting.defaults import resolve
from daskboost.boosting.evaluation import reducer, training_rows
from daskboost.boosting.leaf_values import finish_leaves, search_line
from daskboost.boosting.optimizers import make_optimizer
from daskboost.boosting.sampling import Sampler
from daskboost.growth.builder import Builder, RoundTrees
from daskboost.growth.exact.builder import ExactBuilder
from daskboost.growth.grower import Grower
from daskboost.model.tree import Round, has_split
from daskboost.runners.base import Runner
from daskboost.shards.dispersion import stride_for, variances_before_trees
from daskboost.shards.journal import FinishedRound, InitialMargins, RoundStart
from daskboost.shards.row_state import TRAINING_SET
from daskboost.shards.steps import GradientStats, TakeGradients


class Driver(Booster):
    """Drives a fit in this process. The rows are with the runner, and follow the journal."""

    def __init__(self, runner: Runner, plan: Plan) -> None:
        super().__init__(runner, plan)
        context, initial = runner.context, plan.initial
        self.options = resolve(plan.options, context.training_set, training_rows(runner))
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
        for position in range(len(context.datasets)):
            argument = f"eval_set[{position - 1}]'s y" if position else "y"
            self._objective.check_rows(reducer(runner, position), argument)
        best_constant = functools.cache(lambda: self._objective.base_margin(training_rows(runner), None))
        self._first_variances = [0.0] * len(self._objective.parts)
        if options.split_shrinkage:
            self._first_variances = variances_before_trees(self._objective, best_constant(), training_rows(runner))
        self.base_margin = self._find_base_margin(best_constant)
        # A given base_margin takes the place of the model's own, which rows scored by an initial model already have.
        is_given = np.array([[data.summary.base_margin_outputs > 0] for data in context.datasets])
        context.journal.append(InitialMargins((~is_given * 1.0 - (initial is not None)) * self.base_margin))
        self._rounds: list[Round] = []  # As the journal has them, with one tree for each output.
        self._last_start: RoundStart | None = None
        for record in self.records:
            self._take_up(record)

    def _find_base_margin(self, best_constant: Callable[[], np.ndarray]) -> np.ndarray:
        if self.initial:
            return self.initial.base_margin
        if self.options.base_score is not None:
            return self._objective.base_margin(training_rows(self.runner), self.options.base_score)
        has_own = self.context.training_set.summary.base_margin_outputs
        return np.zeros(self._objective.n_outputs) if has_own else best_constant()

    def boost(self) -> Record:
        n_trees = self.options.num_parallel_tree
        starts, step_sizes = zip(*(self._add_trees() for _ in range(n_trees)), strict=True)
        whole = self._rounds[-1]
        if n_trees > 1:
            whole = replace(whole, trees=tuple(tree for layer in self._rounds[-n_trees:] for tree in layer.trees))
        return self._keep_and_measure(Record(whole, starts, step_sizes[-1], {}))

    def _add_trees(self) -> tuple[RoundStart, float]:
        """Grow one tree for each output, and put them in the journal. Return their start and their step size."""
        runner, options = self.runner, self.options
        runner.begin_round()
        start = self._sampler.carry_over(self._optimizer.start(self._rounds, runner), self._last_start)
        if constant := self._objective.round_constant(reducer(runner, TRAINING_SET, start)):
            start = start._replace(loss_constant=constant)
        start = self._sampler.draw_if_due(self._optimizer.direct(start, runner))
        grown = self._builder.grow(start, self._take_gradients(start))

        if not (options.allow_empty_trees or has_split(grown.trees)):
            raise ValueError(
                f"Round {len(self.records) + 1} found no split, and allow_empty_trees is False. "
                "Lower min_child_samples, min_child_weight or gamma, or train for fewer rounds."
            )
        step_size = self._step_size(start, grown)
        self.context.journal.append(FinishedRound(start, grown.routing, finish_leaves(grown, step_size, options)))
        self._rounds.append(Round(grown.trees, start.momentum, tuple(number for number, _ in start.dropped)))
        self._last_start = start
        return start, step_size

    def _step_size(self, start: RoundStart, grown: RoundTrees) -> float:
        options, rate = self.options, self.options.learning_rate
        if options.searches_line:
            trial = FinishedRound(start, grown.routing, grown.nodes["value"].copy())
            previous = self.records[-1].step_size if self.records else None
            return search_line(self.runner, self._objective, trial, previous, options)
        if options.schedules_rate:
            rate = rate[len(self.records) + (self.initial.n_rounds if self.initial else 0)]
        return rate / options.num_parallel_tree

    def _take_gradients(self, start: RoundStart) -> list[GradientStats]:
        each = self.runner.run(TakeGradients(start, self._stride))
        if not all(math.isfinite(stats.largest_gradient + stats.largest_hessian) for stats in each):
            raise ValueError(
                f"The gradients of round {len(self.records) + 1} overflow float32. Scale y or sample_weight down, "
                "or if training has diverged, lower learning_rate or set max_delta_step."
            )
        return [
            stats._replace(unexplained=min(stats.moments.variance / first, 1.0)) if first > 0 else stats
            for stats, first in zip(each, self._first_variances, strict=True)
        ]

    def _take_up(self, record: Record) -> None:
        """Put an earlier round in the journal, as if it had just been boosted."""
        n_outputs = self._objective.n_outputs
        for position, start in enumerate(record.starts):
            finished = replace(record.round, trees=record.round.trees[position * n_outputs :][:n_outputs])
            values = np.concatenate([np.empty(0), *(tree.nodes["value"] for tree in finished.trees)])
            self.context.journal.append(FinishedRound(start, self._builder.resume(finished), values))
            self._rounds.append(finished)
            self._last_start = start
