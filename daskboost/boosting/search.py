"""n_estimators="auto": quick trials on held-out rows choose the trees, the rate and the rounds of a fit to all rows.

Rate times rounds is about the same at the best round for any low rate. So trials take long steps, and the final fit
covers the same distance in short ones.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any, NamedTuple

from daskboost.boosting.checkpoints import Checkpoint
from daskboost.boosting.defaults import search_candidates, with_unset
from daskboost.boosting.fit import fit, prepare
from daskboost.boosting.progress import Display
from daskboost.boosting.stopping import chooses_round
from daskboost.data.dataset import Dataset
from daskboost.data.folds import Folds, count_classes
from daskboost.losses.objectives import Objective, Softprob
from daskboost.model.model import Model
from daskboost.options import Options

_N_FOLDS = 5
_ENOUGH_HELD_OUT, _MOST_HELD_OUT, _MOST_SPLITS = 1500, 200_000, 3  # Rows in all splits, and in one.
_MOST_TRIAL_ROUNDS, _PATIENCE = 1000, 15
_HASTE, _MOST_SLOWING = 1.5, 8  # A trial's rate is this many times the default, and the final one this much below it.
_FURTHER = 1.1  # Short steps overfit a little later than long ones.
_AS_A_TRIAL: dict[str, Any] = {
    "early_stopping_rounds": _PATIENCE,
    "early_stopping_min_delta": 0.0,
    "allow_empty_trees": True,
    "keep_last_ensemble": False,
    "verbose": False,
} | dict.fromkeys(["stopping_rule", "pruning", "callbacks"])


class _Trial(NamedTuple):
    """What the deciding metric showed on one split."""

    n_rounds: int  # Up to the best.
    best: float
    higher_is_better: bool  # False also if the metric never moved.

    @classmethod
    def of(cls, model: Model, n_earlier: int) -> _Trial:
        assert model.best_iteration is not None
        *_, values = model.history["held_out"].values()
        best = model.best_iteration - n_earlier
        return cls(best + 1, values[best], values[best] > min(values))


def search(
    datasets: Sequence[Dataset], options: Options, client: Any, initial: Model | None, display: Display
) -> Options:
    """Return `options` with a number for `n_estimators`, and what else the trials chose for those that were unset."""
    if callable(options.objective) and options.eval_metric is None:
        raise ValueError("n_estimators='auto' needs a loss, which a function does not supply. Pass eval_metric too.")
    data, has_validation = datasets[0], len(datasets) > 1
    objective, filled = prepare(datasets, options, initial)
    splits = [(data, datasets[-1])] if has_validation else _hold_out(data, objective, options, client)
    candidates = [with_unset(options, values) for values in search_candidates(options, filled, data)]
    display.begin("Searching", "trial", len(candidates) * len(splits))
    numbers, haste = itertools.count(1), _HASTE if options.learning_rate is None and not options.searches_line else 1

    def run(candidate: Options, split: Sequence[Dataset], most_rounds: int) -> _Trial:
        trial = prepare(datasets, candidate, initial)[1]  # The defaults, and the classes, are those of all rows.
        trial = replace(trial, **_AS_A_TRIAL, n_estimators=most_rounds, learning_rate=haste * trial.learning_rate)
        trial = replace(trial, num_class=objective.n_outputs) if isinstance(objective, Softprob) else trial
        checkpoint = Checkpoint(split, trial, initial, next(numbers)) if trial.checkpoint_dir else None
        with Display(False, client) as quiet:
            model = fit(split, trial, checkpoint, client, initial, quiet, ["held_out"], is_trial=True)
        display.advance(1)
        return _Trial.of(model, initial.n_rounds if initial else 0)

    results = [[run(candidates[0], split, _MOST_TRIAL_ROUNDS) for split in splits]]
    # Smaller trees that are still behind after twice the rounds seldom catch up.
    most_rounds = min(2 * max(trial.n_rounds for trial in results[0]) + _PATIENCE, _MOST_TRIAL_ROUNDS)
    results += [[run(candidate, split, most_rounds) for split in splits] for candidate in candidates[1:]]
    sign = -1 if any(trial.higher_is_better for trials in results for trial in trials) else 1
    chosen, trials = min(zip(candidates, results, strict=True), key=lambda pair: sign * fmean(t.best for t in pair[1]))

    n_rounds = _FURTHER * haste * fmean(trial.n_rounds for trial in trials) * data.n_rows / splits[0][0].n_rows
    if haste > 1:
        slowing = min(max(_final_rounds(data.summary.n_weighted_rows) / n_rounds, 1), _MOST_SLOWING)
        chosen = replace(chosen, learning_rate=float(f"{filled.learning_rate / slowing:.2g}"))
        n_rounds *= filled.learning_rate / chosen.learning_rate
    if has_validation:  # It can then tell the final fit when to stop.
        patience = None if chooses_round(options) else max(_PATIENCE, round(n_rounds / 5))
        chosen, n_rounds = with_unset(chosen, {"early_stopping_rounds": patience}), 2 * n_rounds
    return replace(chosen, n_estimators=math.ceil(n_rounds))


def _final_rounds(n_rows: int) -> float:
    """Return the rounds to aim for. Those of a small table gain as much, but each costs far more for its size."""
    return min(max(4.5 * math.sqrt(n_rows), 250), 1000)


def _hold_out(data: Dataset, objective: Objective, options: Options, client: Any) -> list[tuple[Dataset, Dataset]]:
    """Return pairs of training and held-out rows: several for a small table, where one would be mostly noise."""
    n_rows, ranges = data.summary.n_weighted_rows, data.ranges(options, client)
    n_splits = min(math.ceil(_ENOUGH_HELD_OUT * _N_FOLDS / n_rows), _MOST_SPLITS)
    if n_rows > _N_FOLDS * _MOST_HELD_OUT and data.query_starts is None:
        folds = Folds.holdout(_MOST_HELD_OUT / n_rows, options.seed)
    else:
        folds = Folds.deal(ranges.each_block, _N_FOLDS, count_classes(data.summary, objective.n_classes), options.seed)
    views = data.views(ranges, folds.selections(n_splits))
    return list(zip(views[::2], views[1::2], strict=True))
