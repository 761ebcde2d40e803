"""One round of boosting, and the model that the rounds add up to."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from daskboost.boosting.evaluation import Evaluation, Measured, history_of, reducer
from daskboost.boosting.leaf_values import finish_leaves, search_line
from daskboost.boosting.optimizers import Optimizer
from daskboost.growth.builder import Builder
from daskboost.model.model import Model
from daskboost.model.tree import Round, has_split
from daskboost.options import ResolvedOptions
from daskboost.runners.base import Runner
from daskboost.runners.context import FitContext
from daskboost.shards.dispersion import stride_for, variance_before_trees
from daskboost.shards.journal import FinishedRound, InitialMargins, RoundStart
from daskboost.shards.row_state import TRAINING_SET
from daskboost.shards.steps import GradientStats, TakeGradients


class Record(NamedTuple):
    """All that is known of a finished round. Rounds are numbered within this fit, without those of an initial model."""

    round: Round
    start: RoundStart
    step_size: float | None  # None in checkpoints of release 0.1.0, until a round has had a split
    measured: Measured


class Booster:
    """The driver of one fit. It holds no rows: those are with the runner, and follow the journal."""

    def __init__(
        self,
        context: FitContext,
        runner: Runner,
        builder: Builder,
        optimizer: Optimizer,
        options: ResolvedOptions,
        initial: Model | None,
    ) -> None:
        self.context, self.runner, self.options, self.initial = context, runner, options, initial
        self.evaluation = Evaluation.of_fit(context, runner, options)
        self.records: list[Record] = []
        self._builder, self._optimizer, self._objective = builder, optimizer, context.config.objective
        self._rounds: list[Round] = []
        shrinks = options.split_shrinkage or (options.cat_split == "shrunk" and context.training_set.schema.categorical)
        self._stride = stride_for(context.training_set.summary.n_weighted_rows) if shrinks else 0
        self._first_variance = 0.0
        if options.split_shrinkage:
            self._first_variance = variance_before_trees(self._objective, reducer(runner, TRAINING_SET))
        self._base_margin = self._find_base_margin()
        # A given base_margin takes the place of the model's own, which rows scored by an initial model already have.
        is_given = np.array([[data.summary.base_margin_outputs > 0] for data in context.datasets])
        context.journal.append(InitialMargins((~is_given * 1.0 - (initial is not None)) * self._base_margin))

    def _find_base_margin(self) -> np.ndarray:
        if self.initial:
            return self.initial.base_margin
        if self.options.base_score is None and self.context.training_set.summary.base_margin_outputs:
            return np.zeros(self._objective.n_outputs)
        return self._objective.base_margin(reducer(self.runner, TRAINING_SET), self.options.base_score)

    def boost(self) -> Measured:
        """Add one round."""
        runner, options = self.runner, self.options
        start = self._optimizer.start(self._rounds, runner)
        if constant := self._objective.round_constant(reducer(runner, TRAINING_SET, start)):
            start = start._replace(loss_constant=constant)
        start = self._optimizer.direct(start, runner)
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
        dropped = tuple(number for number, _ in start.dropped)
        self._keep(Record(Round(grown.trees, start.momentum, dropped), start, step_size, self.evaluation.measure()))
        return self.records[-1].measured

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

    def restore(self, record: Record) -> None:
        """Take a round from a checkpoint as if it had just been boosted."""
        values = np.concatenate([np.empty(0), *(tree.nodes["value"] for tree in record.round.trees)])
        self.context.journal.append(FinishedRound(record.start, self._builder.resume(record.round), values))
        self._keep(record)

    def _keep(self, record: Record) -> None:
        self.records.append(record)
        self._rounds.append(record.round)

    @property
    def measured(self) -> list[Measured]:
        return [record.measured for record in self.records]

    def model(self, n_rounds: int | None = None, best_round: int | None = None) -> Model:
        """Return the initial model's rounds and the first `n_rounds` of this fit, with all of this fit's history."""
        earlier = self.initial.rounds if self.initial else []
        own = [
            replace(finished, dropped=tuple(len(earlier) + number for number in finished.dropped))
            for finished in self._rounds[:n_rounds]
        ]
        return Model(
            schema=self.context.training_set.schema,
            objective=self._objective.describe(),
            base_margin=self._base_margin,
            rounds=earlier + own,
            options=self.options.learning_options(self.context.training_set.schema.n_columns),
            history=history_of(self.measured),
            best_iteration=None if best_round is None else len(earlier) + best_round,
        )
