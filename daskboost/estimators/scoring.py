"""What the estimators' `score` methods return. Lazy X and y are computed together, and summed in place."""

import functools
import zlib
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from daskboost.data.columns.schema import Schema
from daskboost.data.inputs.chunks import is_lazy
from daskboost.data.inputs.cubes import open_cubes
from daskboost.data.inputs.execution import Executor
from daskboost.data.inputs.map_rows import summarise_rows
from daskboost.data.inputs.target_names import in_target_order
from daskboost.data.inputs.targets import (
    LabelEncoder,
    QueryRuns,
    Summary,
    Targets,
    counted_rows,
    find_query_starts,
    is_unlabelled,
    read_targets,
)
from daskboost.estimators.labels import ClassEncoder
from daskboost.losses.base import Reduce, Rows
from daskboost.losses.catalog import objective_from
from daskboost.losses.metrics import metric_named
from daskboost.losses.objectives import Objective

Predict = Callable[[Any], np.ndarray]  # of rows in memory. It is sent to the workers.
Arguments = dict[str, Any]  # X, y, sample_weight and qid


class ScoredRows:
    """The arguments of a score, chunk by chunk."""

    def __init__(self, arguments: Arguments, schema: Schema, executor: Executor, drops: bool) -> None:
        """If it `drops` missing labels, they get weight zero."""
        if arguments["y"] is None:
            raise ValueError("score requires y to be passed, but the target y is None.")
        y = in_target_order(arguments["y"], arguments["X"], schema.target_names)
        self._arguments, self._executor, self._drops = open_cubes(arguments | {"y": y}, schema), executor, drops

    def each_chunk(
        self, function: Callable[..., Any], encoder: LabelEncoder | None = None, combine: Any = None
    ) -> list[Any]:
        """List ``function(X, targets)`` for each chunk. It is also given any `qid`."""
        return summarise_rows(self._executor, _on_chunk, (function, encoder, self._drops), self._arguments, combine)

    def reducer(self, rows_of: Callable[[Any, Targets], Rows]) -> Reduce:
        """Return what visits ``rows_of(X, targets)`` of each chunk. Lazy rows are read again in each visit."""
        if not is_lazy(self._arguments["X"]):
            chunks = self.each_chunk(rows_of)
            _check_weight(len(chunks))
            return lambda per_block, combine: per_block(chunks[0])

        def reduce(per_block: Callable[[Rows], Any], combine: Callable[[Any, Any], Any]) -> Any:
            results = self.each_chunk(functools.partial(_on_rows, rows_of, per_block), combine=combine)
            _check_weight(len(results))
            return results[0]

        return reduce


def _on_chunk(shared: tuple[Callable[..., Any], LabelEncoder | None, bool], X: Any, **columns: Any) -> Any:
    function, encoder, drops = shared
    if drops:
        columns["sample_weight"] = np.where(is_unlabelled(columns["y"]), 0.0, columns.get("sample_weight", 1.0))
    targets = read_targets(columns, 0, encoder, allows_gaps=drops)
    return function(X, targets, columns["qid"]) if "qid" in columns else function(X, targets)


def _on_rows(
    rows_of: Callable[[Any, Targets], Rows], per_block: Callable[[Rows], Any], X: Any, targets: Targets
) -> Any:
    return per_block(rows_of(X, targets))


def _check_weight(total: Any) -> None:
    if not np.all(total):
        raise ValueError("There is nothing to score: X has no rows, or sample_weight is zero for all of them.")


def accuracy(predict: Predict, classes: np.ndarray | None, rows: ScoredRows) -> float:
    """Return the weighted share of rows whose class, or without `classes` each of whose labels, is predicted.

    `predict` gives positions in `classes`.
    """
    encoder = None if classes is None else ClassEncoder(classes, allows_new=True).encode
    weights, hits = _sums(_count_hits, predict, encoder, rows)
    return float(hits.sum() / weights.sum())


def r_squared(predict: Predict, rows: ScoredRows) -> float:
    """Return R², averaged over targets. For a constant y it is 1 or 0, as in scikit-learn."""
    weights, means, spreads, errors = _sums(_sum_squares, predict, None, rows)
    spread = (spreads + weights * (means - np.average(means, 0, weights)) ** 2).sum(axis=0)
    return float(np.mean([1 - e / s if s else not e for e, s in zip(errors.sum(axis=0), spread, strict=True)]))


def _count_hits(predicted: np.ndarray, labels: np.ndarray, weights: np.ndarray) -> list[Any]:
    return [
        weights.sum(),
        (weights * ((predicted == labels) | (np.isnan(labels) & (len(labels) > 1))).all(axis=0)).sum(),
    ]


def _sum_squares(predicted: np.ndarray, labels: np.ndarray, weights: np.ndarray) -> list[Any]:
    """Return each target's weight, mean, spread and error. The chunk's own mean keeps the spread accurate."""
    weights, labels = np.where(np.isnan(labels), 0.0, weights), np.where(np.isnan(labels), 0.0, labels)
    totals = weights.sum(axis=1)
    means = (weights * labels).sum(axis=1) / np.where(totals > 0, totals, 1.0)
    return [totals, means, *((weights * (labels - own) ** 2).sum(axis=1) for own in (means[:, None], predicted))]


def _sums(
    summarise: Callable[..., list], predict: Predict, encoder: LabelEncoder | None, rows: ScoredRows
) -> np.ndarray:
    """Return ``summarise(predicted, labels, weights)`` as (n_sums, n_chunks, ...). Sum 0 is the weight."""
    sums = rows.each_chunk(functools.partial(_sum_chunk, summarise, predict), encoder)
    _check_weight(sum(each[0] for each in sums))
    return np.array(sums).swapaxes(0, 1)


def _sum_chunk(summarise: Callable[..., list], predict: Predict, X: Any, targets: Targets) -> list:
    """Predictions and labels are passed on as (n_targets, n_rows)."""
    predicted, labels = np.atleast_2d(predict(X).T), np.atleast_2d(targets.labels)
    check_columns(labels, len(predicted))
    table = predicted, labels, np.ones(labels.shape[1]) if targets.weights is None else targets.weights
    counted = counted_rows(targets.weights)
    return summarise(*(column if counted is None else column[..., counted] for column in table))


def check_columns(labels: np.ndarray, n_targets: int) -> None:
    if (n_columns := len(np.atleast_2d(labels))) != n_targets:
        raise ValueError(f"y has {n_columns} column(s), but the estimator was fitted to {n_targets}.")


def concordance(predict: Predict, objective: dict[str, Any], rows: ScoredRows) -> float:
    """Return Harrell's index. `predict` gives margins, and `objective` is the model's."""
    loss = objective_from(objective)
    return metric_named("concordance", loss).evaluate(rows.reducer(functools.partial(_survival_rows, predict, loss)))


def _survival_rows(predict: Predict, objective: Objective, X: Any, targets: Targets) -> Rows:
    objective.check_labels(Summary.of(targets, has_queries=False), "y")
    rows = Rows(0, targets.labels, targets.weights, None, predict(X)[None])
    objective.check_rows(lambda per_block, combine: per_block(rows), "A chunk of y")
    # A chunk does not know its place, so its contents key the draw of the rows that are compared.
    return rows._replace(first_row=zlib.crc32(rows.margins.tobytes()) << 24)


def ndcg(predict: Predict, objective: dict[str, Any], k: int | None, rows: ScoredRows) -> float:
    """Return the mean NDCG over queries. `predict` gives margins, and `objective` is the model's."""
    loss = objective_from(objective)

    def reduce(per_block: Callable[[Rows], Any], combine: Callable[[Any, Any], Any]) -> Any:
        chunks: list[_RankedChunk] = rows.each_chunk(functools.partial(_rank_chunk, predict, loss, per_block))
        _check_weight(sum(chunk.n_weighted_rows for chunk in chunks))
        find_query_starts([chunk.runs for chunk in chunks])  # It refuses a query that comes back.
        starts = find_query_starts([chunk.outer_runs for chunk in chunks])
        outer = _measure(per_block, loss, np.concatenate([chunk.outer for chunk in chunks], axis=1), starts)
        return functools.reduce(combine, [*outer, *(each for chunk in chunks for each in chunk.inner)])

    return metric_named("ndcg" if k is None else f"ndcg@{k}", loss).evaluate(reduce)


class _RankedChunk(NamedTuple):
    """One chunk's share of the NDCG. Its first and last query may go on in its neighbours, so their rows are kept."""

    n_weighted_rows: int
    runs: QueryRuns
    inner: list[Any]  # what `_measure` gave for the other queries
    outer_runs: QueryRuns
    outer: np.ndarray  # float64 (3, n_rows): labels, weights and margins


def _rank_chunk(
    predict: Predict, objective: Objective, per_block: Callable[[Rows], Any], X: Any, targets: Targets, qid: Any
) -> _RankedChunk:
    labels, weights, _ = targets
    check_columns(labels, 1)
    table = np.array([labels, np.ones(len(labels)) if weights is None else weights, predict(X)])
    runs = QueryRuns.of(qid)
    is_outer = np.zeros(len(runs.ids), bool)
    is_outer[[0, -1]] = True
    outer_rows = is_outer.repeat(runs.lengths)
    inner = _measure(per_block, objective, table[:, ~outer_rows], np.append(0, runs.lengths[~is_outer].cumsum()))
    outer_runs = QueryRuns(runs.ids[is_outer], runs.lengths[is_outer])
    return _RankedChunk(int(np.count_nonzero(table[1])), runs, inner, outer_runs, table[:, outer_rows])


def _measure(per_block: Callable[[Rows], Any], objective: Objective, table: np.ndarray, starts: np.ndarray) -> list:
    """Return ``[per_block(rows)]`` for some whole queries, or an empty list if they have no weight."""
    labels, weights, margins = np.ascontiguousarray(table)
    if not weights.any():
        return []
    targets = Targets(labels, weights, None)
    summary = Summary.of(targets, has_queries=True)
    objective.check_labels(summary, "y")
    return [per_block(Rows(0, targets.filled(summary).labels, weights, starts, margins[None]))]
