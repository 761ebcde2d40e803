"""The rounds of a fit so far, and the model that they add up to."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from daskboost.boosting.evaluation import Evaluation, Measured, history_of
from daskboost.boosting.progress import is_logged
from daskboost.model.model import Model
from daskboost.model.tree import Ensemble, Round
from daskboost.options import Options, ResolvedOptions
from daskboost.runners.base import Runner
from daskboost.shards.journal import RoundStart


class Record(NamedTuple):
    """All that is known of a finished round. Rounds are numbered within this fit, without those of an initial model."""

    round: Round
    starts: tuple[RoundStart, ...]  # One for each of its parallel trees.
    step_size: float | None  # None in checkpoints of release 0.1.0, until a round has had a split
    measured: Measured
    shown: Measured | None = None  # In a round that is logged, the same with the training metrics.


class Plan(NamedTuple):
    """What a booster is asked to do."""

    options: Options  # With the defaults that need no look at the rows.
    evaluation: Evaluation
    initial: Model | None
    records: list[Record]  # The rounds to take up, from a checkpoint or a lost driver.


class Booster(ABC):
    """Adds rounds to a fit, by driving it or by following a driver on a worker. It holds no rows."""

    options: ResolvedOptions
    base_margin: np.ndarray

    def __init__(self, runner: Runner, plan: Plan) -> None:
        self.runner, self.context, self.evaluation, self.initial = runner, runner.context, plan.evaluation, plan.initial
        self.records = list(plan.records)

    @abstractmethod
    def boost(self) -> Record:
        """Add one round."""

    def higher_is_better(self) -> bool:
        """Return the direction of the metric that decides which round is best, or False if none does."""
        return self.evaluation.higher_is_better(self.runner)

    def _keep_and_measure(self, record: Record) -> Record:
        """Add a round that the shards have been told of. It counts only if it can be measured."""
        self.records.append(record)
        try:
            measured = self.evaluation.measure(self.runner)
            logs = is_logged(self.options, len(self.records))
            shown = self.evaluation.with_training(self.runner, measured) if logs else None
        except BaseException:
            self.records.pop()
            raise
        self.records[-1] = record._replace(measured=measured, shown=shown)
        return self.records[-1]

    @property
    def measured(self) -> list[Measured]:
        return [record.measured for record in self.records]

    def model(self, n_rounds: int | None = None, best_round: int | None = None) -> Model:
        """Return the initial model's rounds and the first `n_rounds` of this fit, with all of this fit's history."""
        return _extended(self._before_rounds(), self.records, n_rounds, best_round)

    def model_after(self) -> Callable[[int], Model]:
        """Return what gives the model as it was after some of this fit's rounds. It keeps no rows or runner alive."""
        return partial(_after, self._before_rounds(), self.records)

    def _before_rounds(self) -> Ensemble:
        schema = self.context.training_set.schema
        return Ensemble(
            schema=schema,
            objective=self.context.config.objective.describe(),
            base_margin=self.base_margin,
            rounds=self.initial.rounds if self.initial else [],
            options=self.options.learning_options(schema.n_columns),
        )


def _after(before: Ensemble, records: list[Record], n_rounds: int) -> Model:
    return _extended(before, records[:n_rounds])


def _extended(before: Ensemble, records: list[Record], n_rounds: int | None = None, best: int | None = None) -> Model:
    own = [
        replace(record.round, dropped=tuple(before.n_rounds + number for number in record.round.dropped))
        for record in records[:n_rounds]
    ]
    history = history_of([record.measured for record in records])
    best_iteration = None if best is None else before.n_rounds + best
    return Model(**vars(replace(before, rounds=before.rounds + own, history=history, best_iteration=best_iteration)))
