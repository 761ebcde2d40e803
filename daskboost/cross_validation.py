"""`cv`: cross-validation over one binned Dataset, with all folds boosted in step."""

import functools
import operator
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Unpack

import numpy as np

from daskboost.boosting.booster import Booster, Plan, Record
from daskboost.boosting.evaluation import (
    TRAIN,
    Evaluation,
    Measured,
    history_of,
    reducer,
    stops_on_training,
    training_rows,
)
from daskboost.boosting.fit import final_report, open_booster, prepare
from daskboost.boosting.progress import Display, ModelAfter
from daskboost.boosting.rounds import run_rounds
from daskboost.boosting.stopping import chooses_round
from daskboost.boosting.warming import assisted
from daskboost.data.block import Block
from daskboost.data.dataset import Dataset
from daskboost.data.folds import (
    Folds,
    count_classes,
    deal_groups,
    group_buckets,
    listed_selections,
    numbered_selections,
)
from daskboost.data.inputs.execution import Executor
from daskboost.data.views import Ranges, Select
from daskboost.losses.base import Reduce
from daskboost.losses.catalog import objective_from
from daskboost.losses.metrics import make_metrics
from daskboost.losses.objectives import Objective
from daskboost.model.model import Model
from daskboost.option_types import OptionTypes
from daskboost.options import AUTO, FLAG, Options, check_argument, integer, shows_options
from daskboost.runners.base import Runner
from daskboost.runtime.threads import resolve_threads, run_in_threads
from daskboost.training import Given, as_dataset, checked_options, client_for, prepared_sets, with_shared_memory

if TYPE_CHECKING:
    import pandas as pd

TEST = "test"
_USUAL_FOLDS = 5
_MOST_FOLDS = 100  # Each is a fit of its own, and all are open at once.


@shows_options
def cv(
    X: Any,
    y: Any = None,
    *,
    n_folds: int | None = None,
    groups: Any = None,
    folds: Any = None,
    sample_weight: Any = None,
    base_margin: Any = None,
    qid: Any = None,
    return_train_score: bool = False,
    return_fold_scores: bool = False,
    return_predictions: bool = False,
    **options: Unpack[OptionTypes],
) -> Any:
    """Cross-validate: measure each round of boosting on rows that it has not seen.

    Parameters
    ----------
    X, y, sample_weight, base_margin, qid
        As for `train`. X may be a `Dataset`; anything else is binned once, for all folds.
    n_folds : int, optional
        Rows are dealt to this many folds at random, by `random_state`: each class evenly, and queries whole. None: 5.
    groups : array of shape (n,), optional
        Rows with equal values, in any order, stay in one fold.
    folds : array of shape (n,) or scikit-learn splitter, optional
        Each row's fold, or -1 if it is never held out. A splitter is given the labels and `groups`.
    return_train_score : bool
        Measure the rows that each fold trains on, too.
    return_fold_scores : bool
        Add a column for each fold, such as "test-rmse-fold0".
    return_predictions : bool
        Return each row's prediction by the fold that held it out, too.
    **options
        As for `train`. Stopping, pruning and callbacks go by the mean over the folds.

    Returns
    -------
    DataFrame
        A row for each round, numbered from 1, with columns such as "test-rmse-mean" and "test-rmse-std".
        After early stopping or pruning, it ends at the chosen round.
    array, with `return_predictions`
        The responses at that round, and NaN for rows that are never held out. It is lazy if the binned rows are.

    Examples
    --------
    >>> X = np.random.default_rng(0).normal(size=(1000, 5))
    >>> list(cv(X, X[:, 0] > 0, objective="binary:logistic", n_estimators=10, eval_metric="auc"))
    ['test-auc-mean', 'test-auc-std']
    """
    checked = checked_options(options, X)
    flags = {"train_score": return_train_score, "fold_scores": return_fold_scores, "predictions": return_predictions}
    for name, flag in flags.items():
        check_argument(f"return_{name}", flag, FLAG)
    splitter = folds if hasattr(folds, "split") and not isinstance(folds, str) else None
    _check_arguments(checked, n_folds, groups, folds, splitter)
    n_folds = n_folds or _USUAL_FOLDS
    given = Given(X, y, sample_weight, base_margin, qid, groups, None if splitter else folds)
    client = client_for([given], checked)
    executor = Executor.of(checked, client)
    with (
        executor.watching(given.is_lazy),
        assisted(X, checked),
        Display(checked.verbose, client) as display,
        ExitStack() as open_folds,
    ):
        # One share is for the binned rows. How many folds an array has is not known yet.
        reading = with_shared_memory(checked, client, n_folds + 1)
        (given,) = prepared_sets([given], reading, client, None, display)
        data = as_dataset(given, None, reading, client, None, display)
        numbers = _gather_folds(data, given, splitter, n_folds, checked.seed, executor)
        data = data.persisted(reading, client)
        objective, checked = prepare([data], checked, None)
        ranges = data.ranges(reading, client)
        selections = _selections(ranges, objective, numbers, splitter, n_folds, checked.seed)
        sets, n_folds = data.views(ranges, selections), len(selections) // 2
        if return_predictions and max(ranges.each_block(functools.partial(_most_held_out, selections[1::2]))) > 1:
            raise ValueError("return_predictions needs folds that hold each row out once at most, but these overlap.")
        display.begin("Loading folds", "row", sum(each.n_rows for each in sets))
        checked = with_shared_memory(checked, client, n_folds + (not isinstance(X, Dataset)))
        n_at_once, checked = _with_shared_threads(checked, client, n_folds)
        plan = Plan(checked, _fold_evaluation(checked, objective, return_train_score), None, [])
        boosters = [
            open_folds.enter_context(open_booster(pair, objective, plan, client, display))
            for pair in zip(sets[::2], sets[1::2], strict=True)
        ]
        rounds = _chosen_rounds(boosters, n_at_once, display)
    final_report(boosters[0], display)
    table = _table(rounds, return_fold_scores)
    if not return_predictions:
        return table
    models = [booster.model(len(rounds)) for booster in boosters]
    return table, _out_of_fold(data, ranges, models, selections[1::2])


def _check_arguments(options: Options, n_folds: int | None, groups: Any, folds: Any, splitter: Any) -> None:
    if n_folds is not None:
        check_argument("n_folds", n_folds, integer(2, _MOST_FOLDS))
    if folds is not None and (n_folds is not None or (groups is not None and splitter is None)):
        raise ValueError(
            f"{'n_folds' if n_folds else 'groups'} would be ignored: folds already says what the folds are."
        )
    for name in ("checkpoint_dir", "storage_options", "compress_ensemble"):
        if getattr(options, name):
            raise ValueError(f"{name} would be ignored: cv keeps no model. Pass it to train instead.")
    if options.n_estimators == AUTO:
        raise ValueError("cv measures a given number of rounds. Give n_estimators, with early_stopping_rounds.")


def _gather_folds(data: Dataset, given: Given, splitter: Any, n_folds: int, seed: int, executor: Executor) -> Any:
    """Return each row's fold, or for a splitter its group, or None if neither was given."""
    if given.folds is not None:
        return data.gather("folds", given.folds, executor)
    if given.groups is None:
        return None
    if splitter:
        return data.gather("groups", given.groups, executor)
    return deal_groups(data.gather("groups", given.groups, executor, group_buckets), n_folds, seed)


def _selections(
    ranges: Ranges, objective: Objective, numbers: Any, splitter: Any, n_folds: int, seed: int
) -> list[Select]:
    """Return what selects the training rows and then the held-out rows of each fold, in turn."""
    info = ranges.info
    if splitter:
        labels = np.concatenate(ranges.each_block(operator.attrgetter("labels.T")))
        return listed_selections(splitter.split(np.empty((info.n_rows, 0)), labels, numbers), info.n_rows, _MOST_FOLDS)
    if numbers is not None:
        return numbered_selections(numbers, _MOST_FOLDS)
    n_classes = count_classes(info.summary, objective.n_classes)
    return Folds.deal(ranges.each_block, n_folds, n_classes, seed).selections(n_folds)


def _most_held_out(held_out: list[Select], block: Block) -> int:
    return int(np.sum([select(block) for select in held_out], axis=0).max())


def _out_of_fold(data: Dataset, ranges: Ranges, models: list[Model], held_out: list[Select]) -> Any:
    objective = objective_from(models[0].objective)
    has_margin = bool(data.summary.base_margin_outputs)  # It takes the place of each model's own.
    folds = [(data.margins_by(m), has_margin * m.base_margin, own) for m, own in zip(models, held_out, strict=True)]
    shape = objective.response(np.empty((0, objective.n_outputs))).shape[1:]
    return ranges.map_rows(functools.partial(_predict_held_out, objective, folds, shape), shape)


def _predict_held_out(objective: Objective, folds: list[Any], shape: tuple[int, ...], block: Block) -> np.ndarray:
    responses = np.full((block.n_rows, *shape), np.nan)
    for margins_of, own_margin, select in folds:
        if len(rows := np.flatnonzero(select(block))):
            responses[rows] = objective.response(margins_of(block, rows).T - own_margin)
    return responses


def _with_shared_threads(options: Options, client: Any, n_folds: int) -> tuple[int, Options]:
    """Return how many folds to boost at once in this process, and the options of each.

    A thread for each fold never waits for another within a round: up to 100,000 rows, it saved a fifth of the time.
    """
    if client is not None:
        return 1, options
    n_threads = resolve_threads(options.n_jobs)
    n_at_once = max(n for n in range(1, n_folds + 1) if n_threads % n == 0)
    return n_at_once, replace(options, n_jobs=n_threads // n_at_once)


def _fold_evaluation(options: Options, objective: Objective, with_training: bool) -> Evaluation:
    sets: dict[str, Callable[[Runner], Reduce]] = {}
    if with_training or stops_on_training(options):
        sets[TRAIN] = training_rows
    sets[TEST] = functools.partial(reducer, data_set=1)
    return Evaluation(make_metrics(options.eval_metric, objective), sets, chooses_round(options))


def _boost_in_step(boosters: list[Booster], n_at_once: int) -> Iterator[list[Measured]]:
    """Yield what the folds measure in each round. Taking `n_at_once` rounds together gives threads equal work."""
    n_rounds, locks = boosters[0].options.n_estimators, [threading.Lock() for _ in boosters]

    def boost(fold: int) -> None:
        with locks[fold]:
            boosters[fold].boost()

    for first in range(0, n_rounds, n_at_once):
        numbers = range(first, min(first + n_at_once, n_rounds))
        run_in_threads(boost, list(range(len(boosters))) * len(numbers), n_at_once)
        yield from ([booster.records[number].measured for booster in boosters] for number in numbers)


def _chosen_rounds(boosters: list[Booster], n_at_once: int, display: Display) -> list[list[Measured]]:
    """Take rounds until their mean says to stop, and keep those up to the best."""
    options, boosted = boosters[0].options, _boost_in_step(boosters, n_at_once)
    rounds: list[list[Measured]] = []

    def boost() -> Record:
        rounds.append(next(boosted))
        return boosters[0].records[len(rounds) - 1]._replace(measured=_means(rounds[-1]), shown=None)

    def models() -> ModelAfter:
        return functools.partial(_fold_models, [booster.model_after() for booster in boosters])

    best = run_rounds(boost, boosters[0], display, models)
    return rounds if best is None or options.keep_last_ensemble else rounds[: best + 1]


def _fold_models(folds: list[ModelAfter], n_rounds: int) -> list[Model]:
    return [model_after(n_rounds) for model_after in folds]


def _means(folds: Sequence[Measured]) -> Measured:
    return {
        name: {metric: float(np.mean(values)) for metric, values in metrics.items()}
        for name, metrics in history_of(folds).items()
    }


def _table(rounds: list[list[Measured]], with_folds: bool) -> pd.DataFrame:
    import pandas as pd

    columns: dict[str, np.ndarray] = {}
    for name, metrics in rounds[0][0].items():
        for metric in metrics:
            values = np.array([[fold[name][metric] for fold in folds] for folds in rounds])
            columns |= {f"{name}-{metric}-mean": values.mean(axis=1), f"{name}-{metric}-std": values.std(axis=1)}
            columns |= {f"{name}-{metric}-fold{fold}": own for fold, own in enumerate(values.T) if with_folds}
    return pd.DataFrame(columns, pd.RangeIndex(1, len(rounds) + 1, name="round"))
