"""The round loop of `train` and `cv`: take rounds, report each, and stop when a rule or a callback says so."""

from collections.abc import Callable, Sequence

import numpy as np

from daskboost.boosting.evaluation import Evaluation, Measured
from daskboost.boosting.progress import Display, Progress
from daskboost.boosting.stopping import Curve, chooses_round, chosen_round, stopping_rules
from daskboost.options import Options


def run_rounds(
    boost: Callable[[], Measured],
    evaluation: Evaluation,
    options: Options,
    display: Display,
    resumed: Sequence[Measured] = (),
) -> int | None:
    """Call `boost` for each round after the `resumed` ones. Returns the best round, from 0, if anything asks for it."""
    rules, n_done = stopping_rules(options), len(resumed)
    is_watched = chooses_round(options) and evaluation.has_validation
    valid, train = Curve(is_watched and evaluation.higher_is_better()), list[float]()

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
        measured, n_done = boost(), n_done + 1
        watch(measured)
        if display.logs(n_done, options.n_estimators):
            measured = evaluation.with_training(measured)
        if _report(Progress(n_done, options.n_estimators, measured), options, display):
            break
    return chosen_round(valid, options) if is_watched else None


def _report(progress: Progress, options: Options, display: Display) -> bool:
    """Show a round and tell every callback of it. Returns whether one of them asks to stop."""
    display.show(progress)
    answers = [callback(progress) for callback in options.callbacks or ()]
    return any(isinstance(answer, bool | np.bool_) and answer for answer in answers)
