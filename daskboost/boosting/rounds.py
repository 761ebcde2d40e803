"""The round loop of `train` and `cv`: take rounds, report each, and stop when a rule or a callback says so."""

from collections.abc import Callable

import numpy as np

from daskboost.boosting.booster import Booster, Record
from daskboost.boosting.evaluation import Measured
from daskboost.boosting.progress import Display, ModelAfter, Progress, is_logged
from daskboost.boosting.stopping import Curve, chosen_round, stopping_rules
from daskboost.options import Options


def run_rounds(
    boost: Callable[[], Record], booster: Booster, display: Display, models: Callable[[], ModelAfter]
) -> int | None:
    """Call `boost` for each round that `booster` lacks. Returns the best round, from 0, if anything asks for it.

    `models` is called if there are callbacks, for what shows them the model.
    """
    options, evaluation, resumed = booster.options, booster.evaluation, booster.measured
    rules, n_done, is_watched = stopping_rules(options), len(resumed), evaluation.is_watched
    valid, train = Curve(booster.higher_is_better(), min_delta=options.early_stopping_min_delta), list[float]()
    model_after = models() if options.callbacks else None

    def watch(measured: Measured) -> None:
        if is_watched:
            valid_value, train_value = evaluation.deciding_values(measured)
            valid.append(valid_value)
            if train_value is not None:
                train.append(train_value)

    for measured in resumed:
        watch(measured)
    display.begin("Boosting", "round", options.n_estimators, n_done)
    while n_done < options.n_estimators and not (n_done and any(rule.should_stop(valid, train) for rule in rules)):
        record, n_done = boost(), n_done + 1
        watch(record.measured)
        progress = Progress(n_done, options.n_estimators, record.shown or record.measured)
        progress.model_after = model_after
        if _report(progress, options, display):
            break
    return chosen_round(valid, options) if is_watched else None


def _report(progress: Progress, options: Options, display: Display) -> bool:
    """Show a round and tell every callback of it. Returns whether one of them asks to stop."""
    display.show(progress, is_logged(options, progress.round))
    answers = [callback(progress) for callback in options.callbacks or ()]
    return any(isinstance(answer, bool | np.bool_) and answer for answer in answers)
