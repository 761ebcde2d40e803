"""What the estimators' `score` methods return. Lazy rows are summed up where they are."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from daskboost.data.block import Block
from daskboost.data.dataset import Dataset
from daskboost.data.inputs import is_lazy, map_rows
from daskboost.data.targets import as_column, read_numbers
from daskboost.losses.metrics import metric_named
from daskboost.losses.objectives import objective_from
from daskboost.losses.rows import Rows
from daskboost.model.model import Model
from daskboost.options import Options
from daskboost.validation import each_block_of


def accuracy(predicted: Any, y: Any, sample_weight: Any, client: Any) -> float:
    """The weighted share of rows where two columns of class positions agree."""
    weights, hits = _summaries(_count_hits, predicted, y, sample_weight, client)
    return float(hits.sum() / weights.sum())


def r_squared(predicted: Any, y: Any, sample_weight: Any, client: Any) -> float:
    """The coefficient of determination. For a constant y it is 1 or 0, as in scikit-learn."""
    weights, means, spreads, errors = _summaries(_sum_squares, predicted, y, sample_weight, client)
    spread = spreads.sum() + weights @ (means - np.average(means, weights=weights)) ** 2
    return float(1 - errors.sum() / spread if spread else not errors.sum())


def _count_hits(predicted: np.ndarray, labels: np.ndarray, weights: np.ndarray) -> list[float]:
    return [weights.sum(), (weights * (predicted == labels)).sum()]


def _sum_squares(predicted: np.ndarray, labels: np.ndarray, weights: np.ndarray) -> list[float]:
    """Squares are taken about the chunk's own mean, which keeps them accurate for labels far from zero."""
    mean = np.average(labels, weights=weights) if weights.any() else 0.0
    return [weights.sum(), mean, (weights * (labels - mean) ** 2).sum(), (weights * (labels - predicted) ** 2).sum()]


def _summaries(summarise: Callable[..., list], predicted: Any, y: Any, sample_weight: Any, client: Any) -> np.ndarray:
    """A column for each chunk, of ``summarise(predicted, labels, weights)``, which gives the total weight first."""
    if is_lazy(predicted):
        table = map_rows(predicted[:, None], _side_by_side, None, y, sample_weight, shape=(3,), dtype=np.float64)
        chunks = (1,) * table.numblocks[0], (len(summarise(*np.empty((3, 0)))),)
        each = table.map_blocks(_summarise_chunk, summarise, chunks=chunks, meta=np.empty((0, 0)))
        summaries = each.compute(scheduler=client)
    else:
        summaries = _summarise_chunk(_side_by_side(None, predicted, y, sample_weight), summarise)
    if not summaries[:, 0].any():
        raise ValueError("There is nothing to score: X has no rows, or sample_weight is zero for all of them.")
    return summaries.T


def _side_by_side(_: None, predicted: np.ndarray, y: Any, sample_weight: Any) -> np.ndarray:
    columns = [predicted.ravel()]
    for name, values in (
        ("y", y),
        ("sample_weight", np.ones(len(predicted)) if sample_weight is None else sample_weight),
    ):
        columns.append(read_numbers(as_column(values, name), name, 0))
        if len(columns[-1]) != len(predicted):
            raise ValueError(f"X has {len(predicted)} rows, but {name} has {len(columns[-1])}.")
    return np.array(columns).T


def _summarise_chunk(table: np.ndarray, summarise: Callable[..., list]) -> np.ndarray:
    return np.array([summarise(*table.T)])


def ndcg(model: Model, margins: Any, y: Any, qid: Any, sample_weight: Any, k: int | None, client: Any) -> float:
    """The mean NDCG over queries. A Dataset of the margins alone brings each query's rows together."""
    if qid is None:
        raise ValueError("A ranker's score needs qid, the query of each row.")
    objective = objective_from(model.objective)
    metric, options = metric_named("ndcg" if k is None else f"ndcg@{k}", objective), Options(max_bin=2)
    data = Dataset.streamed(
        margins[:, None], y, options=options, client=client, sample_weight=sample_weight, base_margin=margins, qid=qid
    )
    objective.check_labels(data.summary, "y")
    each_block = each_block_of(data, options, client)

    def reduce(per_block: Callable[[Rows], Any], combine: Callable[[Any, Any], Any]) -> Any:
        return functools.reduce(combine, each_block(functools.partial(_on_rows, per_block)))

    return metric.evaluate(reduce)


def _on_rows(per_block: Callable[[Rows], Any], block: Block) -> Any:
    assert block.base_margin is not None
    return per_block(Rows(block.first_row, block.labels, block.weights, block.query_starts, block.base_margin))
