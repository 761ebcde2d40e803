"""`cv`: cross-validation over one binned Dataset, with all folds boosted in step.

A row's fold is a function of its index and its label, so no list of rows is ever held.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple, Self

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
from daskboost.data.block import Block
from daskboost.data.dataset import Dataset
from daskboost.data.inputs.execution import Executor
from daskboost.data.providers import for_each_block
from daskboost.losses.base import Reduce, Rows
from daskboost.losses.metrics import make_metrics
from daskboost.losses.objectives import Objective
from daskboost.options import FLAG, LEAST_MEMORY_LIMIT, Options, check_argument, integer
from daskboost.runners.base import Runner
from daskboost.runtime.memory import Budget
from daskboost.runtime.randomness import FOLDS, stream, uniforms
from daskboost.runtime.threads import resolve_threads, run_in_threads
from daskboost.shards.row_state import TRAINING_SET
from daskboost.training import Given, as_dataset, checked_options, client_for

if TYPE_CHECKING:
    import pandas as pd

TEST = "test"
_MOST_FOLDS = 100  # Each is a fit of its own, and all are open at once.
_DATASET_OPTIONS = "max_bin", "missing", "categorical_features", "max_categories", "n_jobs", "cache_dir"

EachBlock = Callable[[Callable[[Block], Any]], list[Any]]

# By Hoeffding's inequality, a quantile of n uniform draws strays by sqrt(20 / n) with a chance below 1e-17.
_STRAY = 20.0


class FoldDraws(NamedTuple):
    """Gives a class and a random draw to each unit that is dealt to the folds: a whole query, or else a row."""

    key: int
    n_classes: int  # 1: the labels play no part

    def of(self, block: Block) -> tuple[np.ndarray, np.ndarray]:
        draws = uniforms(self.key, block.first_row, block.n_rows)
        if block.query_starts is not None:
            draws = draws[block.query_starts[:-1]]
        return block.labels.astype(np.intp) if self.n_classes > 1 else np.zeros(len(draws), np.intp), draws

    def with_weight(self, block: Block) -> tuple[np.ndarray, np.ndarray]:
        """Leave out the units of weight zero, which count for nothing and so must not fill a fold's share."""
        classes, draws = self.of(block)
        if block.weights is None:
            return classes, draws
        has_weight = block.weights > 0
        if block.query_starts is not None:
            has_weight = np.logical_or.reduceat(has_weight, block.query_starts[:-1])
        return classes[has_weight], draws[has_weight]

    def class_counts(self, block: Block) -> np.ndarray:
        return np.bincount(self.with_weight(block)[0], minlength=self.n_classes)

    def sift(self, n_folds: int, counts: np.ndarray, block: Block) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Count the units that surely go to each class and fold. Return the classes and draws of the rest too."""
        classes, draws = self.with_weight(block)
        places = draws * n_folds
        reach = n_folds * (np.sqrt(_STRAY / counts.clip(1)) + n_folds / counts.clip(1))
        is_near = np.abs(places - np.rint(places)) <= reach[classes]
        sure = (classes * n_folds + places.astype(np.intp))[~is_near]
        return np.bincount(sure, minlength=self.n_classes * n_folds), classes[is_near], draws[is_near]


@dataclass(frozen=True)
class Folds:
    """Within each class, the units with the least draws are in fold 0, the next in fold 1, and so on."""

    units: FoldDraws
    boundaries: np.ndarray  # float64 (n_folds + 1, n_classes): the least draw of each fold, then infinity

    @classmethod
    def deal(cls, each_block: EachBlock, n_folds: int, n_classes: int, seed: int) -> Self:
        """Return folds whose sizes differ by at most one unit, in each class and in all. It takes two passes."""
        units = FoldDraws(int(stream(seed, FOLDS, 0)), n_classes)
        counts = np.sum(each_block(units.class_counts), axis=0)
        if counts.sum() < n_folds:
            raise ValueError(
                f"n_folds is {n_folds}, but the data has only {counts.sum()} rows (or with qid, queries) "
                "of positive weight. Every fold needs one."
            )
        sure, classes, draws = zip(*each_block(functools.partial(units.sift, n_folds, counts)), strict=True)
        near_shares = _shares(counts, n_folds) - np.sum(sure, axis=0).reshape(n_classes, n_folds)
        near_classes, near_draws = np.concatenate(classes), np.concatenate(draws)
        ordered = near_draws[np.lexsort((near_draws, near_classes))]
        boundaries = np.zeros((n_folds + 1, n_classes))
        for label, own in enumerate(np.split(ordered, near_shares.sum(axis=1).cumsum()[:-1])):
            boundaries[1:, label] = np.append(own, np.inf)[near_shares[label].cumsum()]
        return cls(units, boundaries)

    def holds_out(self, fold: int, block: Block) -> np.ndarray:
        """Return whether each row is in `fold`."""
        classes, draws = self.units.of(block)
        is_in = (self.boundaries[fold][classes] <= draws) & (draws < self.boundaries[fold + 1][classes])
        return is_in if block.query_starts is None else np.repeat(is_in, np.diff(block.query_starts))

    def training_weights(self, fold: int, block: Block) -> np.ndarray:
        return np.where(self.holds_out(fold, block), 0.0, 1.0 if block.weights is None else block.weights)

    def held_out_weights(self, fold: int, block: Block) -> np.ndarray:
        return np.where(self.holds_out(fold, block), 1.0 if block.weights is None else block.weights, 0.0)


def _shares(counts: np.ndarray, n_folds: int) -> np.ndarray:
    """Return the sizes, (n_classes, n_folds), when the classes are dealt round the folds in turn, like cards."""
    dealt = (np.append(0, counts.cumsum())[:, None] + np.arange(n_folds)[::-1]) // n_folds
    return np.diff(dealt, axis=0)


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
    given = Given(X, y, sample_weight, base_margin, qid)
    client = client_for([given], checked)
    checked = _with_shared_memory(checked, client, n_folds + (not isinstance(X, Dataset)))
    watching = Executor.of(checked, client).watching(given.is_lazy)
    with watching, Display(checked.verbose, client) as display, contextlib.ExitStack() as open_folds:
        data = _binned(given, checked, client, display)
        objective, checked = prepare([data], checked, None)
        each_block = each_block_of(data, checked, client)
        folds = Folds.deal(each_block, n_folds, _count_classes(data, objective), checked.seed)
        evaluation = _fold_evaluation(checked, objective, return_train_score)
        display.begin("Loading folds", "row", n_folds * data.n_rows * (1 + data.summary.has_weights))
        n_at_once, checked = _with_shared_threads(checked, client, n_folds)
        plan = Plan(checked, evaluation, None, [])
        boosters = [
            open_folds.enter_context(open_booster(_datasets_of(data, folds, fold), objective, plan, client, display))
            for fold in range(n_folds)
        ]
        rounds = _chosen_rounds(boosters, n_at_once, display)
    final_report(boosters[0], display)
    return _table(rounds)


def _with_shared_memory(options: Options, client: Any, n_shares: int) -> Options:
    """Return the options of one of several fits. A default limit stays on a cluster, where workers check it."""
    if options.memory_limit is None and client is not None:
        return options
    return replace(options, memory_limit=max(Budget.of(options.memory_limit).total // n_shares, LEAST_MEMORY_LIMIT))


def _with_shared_threads(options: Options, client: Any, n_folds: int) -> tuple[int, Options]:
    """Return how many folds to boost at once in this process, and the options of each.

    A thread for each fold never waits for another within a round: up to 100,000 rows, it saved a fifth of the time.
    """
    if client is not None:
        return 1, options
    n_threads = resolve_threads(options.n_jobs)
    n_at_once = max(n for n in range(1, n_folds + 1) if n_threads % n == 0)
    return n_at_once, replace(options, n_jobs=n_threads // n_at_once)


def _binned(given: Given, options: Options, client: Any, display: Display) -> Dataset:
    if isinstance(given.X, Dataset) or options.tree_method == "exact":
        return as_dataset(given, None, options, client, None, display)
    settings = {name: getattr(options, name) for name in (*_DATASET_OPTIONS, "memory_limit", "worker_timeout")}
    return Dataset(**given._asdict(), **settings, client=client)


def each_block_of(data: Dataset, options: Options, client: Any) -> EachBlock:
    """Return a function that applies another to every block, where the blocks are, and lists the results."""
    executor = Executor.of(options, client)
    parts = data.parts(executor.n_threads, Budget.of(options.memory_limit).shard_bytes(executor.n_threads))
    return lambda function: for_each_block(parts, function, executor)


def _count_classes(data: Dataset, objective: Objective) -> int:
    """Return the number of classes to spread evenly, or 1 if the labels are not classes or queries must stay whole."""
    summary, n_classes = data.summary, max(objective.n_outputs, 2)
    are_classes = summary.labels_are_integers and summary.label_min >= 0 and summary.label_max < n_classes
    return n_classes if are_classes and not summary.has_queries else 1


def _datasets_of(data: Dataset, folds: Folds, fold: int) -> list[Dataset]:
    """Training scores its rows of weight zero too, so a second set is needed only to keep their own weights."""
    masks = [folds.training_weights, folds.held_out_weights] if data.summary.has_weights else [folds.training_weights]
    return [data.reweighted(functools.partial(mask, fold)) for mask in masks]


def _fold_evaluation(options: Options, objective: Objective, with_training: bool) -> Evaluation:
    sets: dict[str, Callable[[Runner], Reduce]] = {}
    if with_training or stops_on_training(options):
        sets[TRAIN] = training_rows
    sets[TEST] = _held_out_rows
    return Evaluation(make_metrics(options.eval_metric, objective), sets, chooses_round(options))


def _held_out_rows(runner: Runner) -> Reduce:
    """Return what visits the held-out rows of one fold, in the last of its data sets."""
    last = len(runner.context.datasets) - 1

    def held_out(per_block: Callable[[Rows], Any], combine: Callable[[Any, Any], Any]) -> Any:
        return reducer(runner, last)(functools.partial(_on_held_out, per_block, last == TRAINING_SET), combine)

    return held_out


def _on_held_out(per_block: Callable[[Rows], Any], is_training_set: bool, rows: Rows) -> Any:
    """Call `per_block` on the held-out rows alone, so that a metric spends no time on the others."""
    assert rows.weights is not None
    kept = np.flatnonzero(rows.weights == 0 if is_training_set else rows.weights > 0)
    if not len(kept):  # Metrics expect at least one row.
        return per_block(rows._replace(weights=np.zeros_like(rows.weights)))
    weights = None if is_training_set else rows.weights.take(kept)
    queries = None if rows.query_starts is None else np.unique(kept.searchsorted(rows.query_starts))
    return per_block(Rows(rows.first_row, rows.labels.take(kept), weights, queries, rows.margins.take(kept, axis=1)))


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
