"""Boosting with the driver on a worker, beside the rows. The caller receives only the finished rounds."""

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from daskboost.boosting.booster import Booster, Plan, Record
from daskboost.boosting.defaults import WEIGHTED_DEFAULTS
from daskboost.boosting.driver import Driver
from daskboost.boosting.evaluation import Evaluation
from daskboost.losses.custom import CustomMetric
from daskboost.options import ResolvedOptions
from daskboost.runners.base import Job, RemoteRunner, Runner


class _Ready(NamedTuple):
    """What a driver has found out from the rows before its first round."""

    weighted_defaults: dict[str, Any]
    base_margin: np.ndarray
    higher_is_better: bool


def _drive(plan: Plan, runner: Runner) -> Iterator[_Ready | Record]:
    driver = Driver(runner, plan)
    defaults = {name: getattr(driver.options, name) for name in WEIGHTED_DEFAULTS}
    yield _Ready(defaults, driver.base_margin, driver.higher_is_better())
    while len(driver.records) < driver.options.n_estimators:
        yield driver.boost()


class RemoteBooster(Booster):
    """The driver may be some rounds ahead. Those that `boost` has not returned are no part of the fit."""

    runner: RemoteRunner

    def __init__(self, runner: RemoteRunner, plan: Plan) -> None:
        super().__init__(runner, plan)
        # A metric that cannot go to the rows has them brought here, and the driver then has to wait for it.
        custom = [metric for metric in self.evaluation.metrics if isinstance(metric, CustomMetric)]
        self._measures_here = bool(custom) and not runner.can_send(custom)
        evaluation = Evaluation([], {}) if self._measures_here else plan.evaluation
        self._plan = plan._replace(options=plan.options.for_driver(), evaluation=evaluation)
        self._ready: _Ready = runner.start(self._job, runs_ahead=not self._measures_here)
        self.options = ResolvedOptions(**vars(plan.options) | self._ready.weighted_defaults)
        self.base_margin = self._ready.base_margin

    def _job(self) -> Job:
        return partial(_drive, self._plan._replace(records=self.records))

    def boost(self) -> Record:
        self.runner.show_round(len(self.records) + 1)
        record = self.runner.receive()
        if self._measures_here:
            return self._keep_and_measure(record)
        self.records.append(record)
        return record

    def higher_is_better(self) -> bool:
        return super().higher_is_better() if self._measures_here else self._ready.higher_is_better
