"""Measuring the model on the evaluation sets after each round."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from daskboost.boosting.stopping import chosen_round, stopping_rules
from daskboost.losses.metrics import make_metrics
from daskboost.losses.rows import Reduce, Rows
from daskboost.options import Options
from daskboost.runners.runner import Runner
from daskboost.shards.journal import RoundStart
from daskboost.shards.step import TRAINING_SET
from daskboost.shards.steps import ReduceRows

TRAIN = "train"

Measured = dict[str, dict[str, float]]  # by data set, then by metric
History = dict[str, dict[str, list[float]]]


def reducer(runner: Runner, data_set: int, start: RoundStart | None = None) -> Reduce:
    return partial(_reduce, runner, data_set, start)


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


class Evaluation:
    """The last metric on the last evaluation set decides when to stop."""

    def __init__(self, runner: Runner, options: Options) -> None:
        self._runner, self._options, self._rules = runner, options, stopping_rules(options)
        self._metrics = make_metrics(options.eval_metric, runner.plan.objective)
        self._valid = {f"valid_{i - 1}": i for i in range(1, len(runner.datasets))}
        wants_training = any(rule.needs_training for rule in self._rules) or (options.eval_metric and not self._valid)
        self._recorded = ({TRAIN: TRAINING_SET} if wants_training else {}) | self._valid

    def measure(self) -> Measured:
        """What the history records of the finished rounds."""
        return {name: self._measure(data_set) for name, data_set in self._recorded.items()}

    def with_training(self, measured: Measured) -> Measured:
        """For a log. It stays out of the history, since `verbose` must not change the model's file."""
        return measured if TRAIN in measured else {TRAIN: self._measure(TRAINING_SET)} | measured

    def _measure(self, data_set: int) -> dict[str, float]:
        return {metric.name: metric.evaluate(reducer(self._runner, data_set)) for metric in self._metrics}

    def _series(self, rounds: Sequence[Measured], name: str) -> list[float]:
        return [measured[name][self._metrics[-1].name] for measured in rounds if name in measured]

    def _deciding(self, rounds: Sequence[Measured]) -> list[float]:
        return self._series(rounds, f"valid_{len(self._valid) - 1}")

    def should_stop(self, rounds: Sequence[Measured]) -> bool:
        if not (self._rules and rounds):
            return False
        values = self._deciding(rounds), self._series(rounds, TRAIN), self._metrics[-1].higher_is_better
        return any(rule.should_stop(*values) for rule in self._rules)

    def chosen_round(self, rounds: Sequence[Measured]) -> int | None:
        return chosen_round(self._deciding(rounds), self._metrics[-1].higher_is_better, self._options)
