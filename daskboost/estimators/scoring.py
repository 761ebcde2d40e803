"""What the estimators' `score` methods return. Lazy X and y are computed together, and summed in place."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from daskboost.data.columns.schema import Schema
from daskboost.data.inputs.cubes import open_cubes
from daskboost.data.inputs.execution import Executor
from daskboost.data.inputs.map_rows import summarise_rows
from daskboost.data.inputs.targets import (
    LabelEncoder,
    QueryRuns,
    Summary,
    Targets,
    counted_rows,
    find_query_starts,
    is_missing,
    read_targets,
)
from daskboost.estimators.labels import ClassEncoder
from daskboost.losses.base import Rows
from daskboost.losses.metrics import metric_named
from daskboost.losses.objectives import Objective, objective_from

Predict = Callable[[Any], np.ndarray]  # of rows in memory. It is sent to the workers.
Arguments = dict[str, Any]  # X, y, sample_weight and qid
EachChunk = Callable[[Callable[..., Any], Any], list[Any]]  # It lists ``function(shared, **chunks)``.


def accuracy(predict: Predict, classes: np.ndarray, each_chunk: EachChunk) -> float:
    """Return the weighted share of rows whose class is predicted. `predict` gives positions in `classes`."""
    encoder = ClassEncoder(classes, allows_new=True).encode
    weights, hits = _sums(_count_hits, predict, encoder, each_chunk)
    return float(hits.sum() / weights.sum())


def r_squared(predict: Predict, each_chunk: EachChunk) -> float:
    """Return the coefficient of determination. For a constant y it is 1 or 0, as in scikit-learn."""
    weights, means, spreads, errors = _sums(_sum_squares, predict, None, each_chunk)
    spread = spreads.sum() + weights @ (means - np.average(means, weights=weights)) ** 2
    return float(1 - errors.sum() / spread if spread else not errors.sum())


def _count_hits(predicted: np.ndarray, labels: np.ndarray, weights: np.ndarray) -> list[float]:
    return [weights.sum(), (weights * (predicted == labels)).sum()]


def _sum_squares(predicted: np.ndarray, labels: np.ndarray, weights: np.ndarray) -> list[float]:
    """Return a chunk's weight, mean, spread and error. Its own mean keeps the spread accurate far from zero."""
    mean = np.average(labels, weights=weights) if weights.any() else 0.0
    return [weights.sum(), mean, (weights * (labels - mean) ** 2).sum(), (weights * (labels - predicted) ** 2).sum()]


def _sums(
    summarise: Callable[..., list],
    predict: Predict,
    encoder: LabelEncoder | None,
    each_chunk: EachChunk,
) -> np.ndarray:
    """Return ``summarise(predicted, labels, weights)`` of each chunk as (n_sums, n_chunks). Sum 0 is the weight."""
    sums = each_chunk(_sum_chunk, (summarise, predict, encoder))
    _check_weight(sum(each[0] for each in sums))
    return np.array(sums).T


def each_chunk_of(arguments: Arguments, schema: Schema, executor: Executor, drops: bool) -> EachChunk:
    """Return what visits the chunks of a score's arguments. If it `drops` missing labels, they get weight zero."""
    if arguments["y"] is None:
        raise ValueError("score requires y to be passed, but the target y is None.")
    arguments = open_cubes(arguments, schema)
    return lambda function, shared: summarise_rows(
        executor, functools.partial(_without_unlabelled, function) if drops else function, shared, arguments
    )


def _without_unlabelled(function: Callable[..., Any], shared: Any, sample_weight: Any = 1.0, **chunks: Any) -> Any:
    return function(shared, **chunks, sample_weight=np.where(is_missing(chunks["y"]), 0.0, sample_weight))


def _check_weight(total: float) -> None:
    if not total:
        raise ValueError("There is nothing to score: X has no rows, or sample_weight is zero for all of them.")


def _sum_chunk(shared: tuple[Callable[..., list], Predict, LabelEncoder | None], X: Any, **columns: Any) -> list:
    summarise, predict, encoder = shared
    labels, weights, _ = read_targets(columns, 0, encoder)
    table = predict(X), labels, np.ones(len(labels)) if weights is None else weights
    counted = counted_rows(weights)
    return summarise(*(column if counted is None else column[counted] for column in table))


def ndcg(predict: Predict, objective: dict[str, Any], k: int | None, each_chunk: EachChunk) -> float:
    """Return the mean NDCG over queries. `predict` gives margins, and `objective` is the model's."""
    loss = objective_from(objective)

    def reduce(per_block: Callable[[Rows], Any], combine: Callable[[Any, Any], Any]) -> Any:
        chunks: list[_RankedChunk] = each_chunk(_rank_chunk, (predict, loss, per_block))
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
    shared: tuple[Predict, Objective, Callable[[Rows], Any]], X: Any, qid: Any, **columns: Any
) -> _RankedChunk:
    predict, objective, per_block = shared
    labels, weights, _ = read_targets(columns, 0)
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
