"""`cv`: cross-validation over one binned Dataset, with all folds boosted in step."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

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
from daskboost.boosting.progress import Display
from daskboost.boosting.rounds import run_rounds
from daskboost.boosting.stopping import chooses_round
from daskboost.data.dataset import Dataset
from daskboost.data.folds import Folds, count_classes, split_by
from daskboost.data.inputs.execution import Executor
from daskboost.losses.base import Reduce
from daskboost.losses.metrics import make_metrics
from daskboost.losses.objectives import Objective
from daskboost.options import AUTO, FLAG, Options, check_argument, integer
from daskboost.runners.base import Runner
from daskboost.runtime.threads import resolve_threads, run_in_threads
from daskboost.training import Given, as_dataset, checked_options, client_for, with_shared_memory

if TYPE_CHECKING:
    import pandas as pd

TEST = "test"
_MOST_FOLDS = 100  # Each is a fit of its own, and all are open at once.


def cv(
    X: Any,
    y: Any = None,
    *,
    n_folds: int = 5,
    sample_weight: Any = None,
    base_margin: Any = None,
    qid: Any = None,
    return_train_score: bool = False,
    **options: Any,
) -> "pd.DataFrame":
    """Cross-validate: measure each round of boosting on rows that it has not seen.

    Parameters
    ----------
    X, y, sample_weight, base_margin, qid
        As for `train`. X may be a `Dataset`; anything else is binned once, for all folds.
    n_folds : int
        Rows are dealt to this many folds at random, by `random_state`: each class evenly, and queries whole.
    return_train_score : bool
        Measure the rows that each fold trains on, too.
    **options
        As for `train`. Stopping, pruning and callbacks go by the mean over the folds.

    Returns
    -------
    DataFrame
        A row for each round, numbered from 1, with columns such as "test-rmse-mean" and "test-rmse-std".
        After early stopping or pruning, it ends at the chosen round.

    Examples
    --------
    >>> X = np.random.default_rng(0).normal(size=(1000, 5))
    >>> list(cv(X, X[:, 0] > 0, objective="binary:logistic", n_estimators=10, eval_metric="auc"))
    ['test-auc-mean', 'test-auc-std']
    """
    checked = checked_options(options, X)
    check_argument("n_folds", n_folds, integer(2, _MOST_FOLDS))
    check_argument("return_train_score", return_train_score, FLAG)
    for name in ("checkpoint_dir", "compress_ensemble"):
        if getattr(checked, name):
            raise ValueError(f"{name} would be ignored: cv keeps no model. Pass it to train instead.")
    if checked.n_estimators == AUTO:
        raise ValueError("cv measures a given number of rounds. Give n_estimators, with early_stopping_rounds.")
    given = Given(X, y, sample_weight, base_margin, qid)
    client = client_for([given], checked)
    checked = with_shared_memory(checked, client, n_folds + (not isinstance(X, Dataset)))
    watching = Executor.of(checked, client).watching(given.is_lazy)
    with watching, Display(checked.verbose, client) as display, contextlib.ExitStack() as open_folds:
        data = as_dataset(given, None, checked, client, None, display).persisted(checked, client)
        objective, checked = prepare([data], checked, None)
        ranges = data.ranges(checked, client)
        folds = Folds.deal(ranges.each_block, n_folds, count_classes(data.summary, objective.n_outputs), checked.seed)
        sets = data.views(ranges, [change for fold in range(n_folds) for change in split_by(folds.fold_of, fold)])
        evaluation = _fold_evaluation(checked, objective, return_train_score)
        display.begin("Loading folds", "row", sum(each.n_rows for each in sets))
        n_at_once, checked = _with_shared_threads(checked, client, n_folds)
        plan = Plan(checked, evaluation, None, [])
        boosters = [
            open_folds.enter_context(open_booster(sets[2 * fold : 2 * fold + 2], objective, plan, client, display))
            for fold in range(n_folds)
        ]
        rounds = _chosen_rounds(boosters, n_at_once, display)
    final_report(boosters[0], display)
    return _table(rounds)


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

    best = run_rounds(boost, boosters[0], display)
    return rounds if best is None or options.keep_last_ensemble else rounds[: best + 1]


def _means(folds: Sequence[Measured]) -> Measured:
    return {
        name: {metric: float(np.mean(values)) for metric, values in metrics.items()}
        for name, metrics in history_of(folds).items()
    }


def _table(rounds: list[list[Measured]]) -> "pd.DataFrame":
    import pandas as pd

    columns: dict[str, np.ndarray] = {}
    for name, metrics in rounds[0][0].items():
        for metric in metrics:
            values = np.array([[fold[name][metric] for fold in folds] for folds in rounds])
            columns |= {f"{name}-{metric}-mean": values.mean(axis=1), f"{name}-{metric}-std": values.std(axis=1)}
    return pd.DataFrame(columns, pd.RangeIndex(1, len(rounds) + 1, name="round"))
