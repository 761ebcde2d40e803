"""Measuring the model on the evaluation sets after each round."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Self

from daskboost.boosting.stopping import stopping_rules
from daskboost.losses.base import Metric, Reduce, Rows
from daskboost.losses.metrics import make_metrics
from daskboost.options import Options
from daskboost.runners.base import Runner
from daskboost.runners.context import FitContext
from daskboost.shards.journal import RoundStart
from daskboost.shards.row_state import TRAINING_SET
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
    """Measures each metric on each of the named `sets`. The last metric on the last set decides when to stop.

    `training` gives the training rows, for a log to show even if they are not among the sets.
    """

    def __init__(self, metrics: list[Metric], sets: dict[str, Reduce], training: Reduce | None = None) -> None:
        self._metrics, self._sets, self._training = metrics, sets, training
        self._deciding = next((name for name in reversed(sets) if name != TRAIN), None)

    @classmethod
    def of_fit(cls, context: FitContext, runner: Runner, options: Options) -> Self:
        training = reducer(runner, TRAINING_SET)
        valid = {f"valid_{i - 1}": reducer(runner, i) for i in range(1, len(context.datasets))}
        wants_training = stops_on_training(options) or (options.eval_metric and not valid)
        sets = ({TRAIN: training} if wants_training else {}) | valid
        return cls(make_metrics(options.eval_metric, context.config.objective), sets, training)

    def measure(self) -> Measured:
        """Return what the history records of the finished rounds."""
        return {name: self._measure(reduce) for name, reduce in self._sets.items()}

    def with_training(self, measured: Measured) -> Measured:
        """Add the training metrics, for a log. They stay out of the history, since `verbose` must not change it."""
        if TRAIN in measured or self._training is None:
            return measured
        return {TRAIN: self._measure(self._training)} | measured

    def _measure(self, reduce: Reduce) -> dict[str, float]:
        return {metric.name: metric.evaluate(reduce) for metric in self._metrics}

    @property
    def has_validation(self) -> bool:
        return self._deciding is not None

    def higher_is_better(self) -> bool:
        """Return the direction of the deciding metric, which may have to be tried out on the validation rows."""
        assert self._deciding
        return self._metrics[-1].find_direction(self._sets[self._deciding])

    def deciding_values(self, measured: Measured) -> tuple[float, float | None]:
        """Return the deciding metric on the validation rows, and on the training rows if they were measured."""
        assert self._deciding
        name = self._metrics[-1].name
        return measured[self._deciding][name], measured.get(TRAIN, {}).get(name)


def stops_on_training(options: Options) -> bool:
    return any(rule.needs_training for rule in stopping_rules(options))
