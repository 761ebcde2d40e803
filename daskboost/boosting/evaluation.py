"""Measuring the model on the evaluation sets after each round."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

from daskboost.boosting.stopping import chooses_round, stopping_rules
from daskboost.losses.base import Metric, Reduce, Rows
from daskboost.losses.metrics import make_metrics
from daskboost.losses.objectives import Objective
from daskboost.options import Options
from daskboost.runners.base import Runner
from daskboost.shards.journal import RoundStart
from daskboost.shards.row_state import TRAINING_SET
from daskboost.shards.steps import ReduceRows

TRAIN = "train"

Measured = dict[str, dict[str, float]]  # by data set, then by metric
History = dict[str, dict[str, list[float]]]


def reducer(runner: Runner, data_set: int, start: RoundStart | None = None) -> Reduce:
    return partial(_reduce, runner, data_set, start)


def training_rows(runner: Runner) -> Reduce:
    return reducer(runner, TRAINING_SET)


def _reduce(
    runner: Runner,
    data_set: int,
    start: RoundStart | None,
    per_block: Callable[[Rows], Any],
    combine: Callable[[Any, Any], Any],
) -> Any:
    return runner.run(ReduceRows(per_block, combine, data_set, start))


def history_of(rounds: Sequence[Measured]) -> History:
    return {
        name: {metric: [measured[name][metric] for measured in rounds] for metric in values}
        for name, values in (rounds[0] if rounds else {}).items()
    }


@dataclass
class Evaluation:
    """Measures each metric on each of the named `sets`. The last metric on the last set decides when to stop."""

    metrics: list[Metric]
    sets: dict[str, Callable[[Runner], Reduce]]
    is_watched: bool = False  # Whether anything asks which round is best.
    logs_training: bool = False  # Whether a log shows the training rows even if they are not among the sets.

    @classmethod
    def of_fit(cls, options: Options, objective: Objective, names: Sequence[str]) -> Self:
        """An evaluation set that the user has named "train" stands for the training rows."""
        sets: dict[str, Callable[[Runner], Reduce]] = {}
        if TRAIN not in names and (stops_on_training(options) or (options.eval_metric and not names)):
            sets[TRAIN] = training_rows
        sets |= {name: partial(reducer, data_set=position) for position, name in enumerate(names, 1)}
        is_watched = chooses_round(options) and bool(names)
        return cls(make_metrics(options.eval_metric, objective), sets, is_watched, logs_training=True)

    def measure(self, runner: Runner) -> Measured:
        """Return what the history records of the finished rounds."""
        return {name: self._measure(rows_of(runner)) for name, rows_of in self.sets.items()}

    def with_training(self, runner: Runner, measured: Measured) -> Measured:
        """Add the training metrics, for a log. They stay out of the history, since `verbose` must not change it."""
        if TRAIN in measured or not self.logs_training:
            return measured
        return {TRAIN: self._measure(training_rows(runner))} | measured

    def _measure(self, reduce: Reduce) -> dict[str, float]:
        return {metric.name: metric.evaluate(reduce) for metric in self.metrics}

    def higher_is_better(self, runner: Runner) -> bool:
        """Return the direction of the deciding metric, which may have to be tried out on the validation rows."""
        return self.is_watched and self.metrics[-1].find_direction(self.sets[next(reversed(self.sets))](runner))

    def deciding_values(self, measured: Measured) -> tuple[float, float | None]:
        """Return the deciding metric on the validation rows, and on the training rows if they were measured."""
        name = self.metrics[-1].name
        return measured[next(reversed(self.sets))][name], measured.get(TRAIN, {}).get(name)


def usual_set_names(n_sets: int) -> list[str]:
    return [f"valid_{i}" for i in range(n_sets)]


def stops_on_training(options: Options) -> bool:
    return any(rule.needs_training for rule in stopping_rules(options))
