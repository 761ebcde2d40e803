"""The ranking objectives, which differ in the weight that they give to a pair of rows."""

import functools
import itertools
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from daskboost.losses.base import Metric, Reduce, Rows
from daskboost.losses.lambdamart import BY_NDCG, BY_PRECISION, EQUALLY, PairWeights, lambda_gradients
from daskboost.losses.links import Labels, indices
from daskboost.losses.metrics import metric_named
from daskboost.losses.ndcg import BINARY_GAINS, BINARY_LABELS, DEFAULT_GAINS
from daskboost.losses.objectives import Objective
from daskboost.options import NON_NEGATIVE, Options


@dataclass(frozen=True, kw_only=True)
class Pairwise(Objective):
    """RankNet's logistic loss on each pair of rows in a query whose labels differ."""

    name = "rank:pairwise"
    default_metric = "ndcg"
    distance_weight: bool = False
    normalize_lambdas: bool = False

    @property
    def gains(self) -> tuple[float, ...]:
        return DEFAULT_GAINS

    @property
    def labels(self) -> Labels:
        return Labels(f"integers from 0 to {len(self.gains) - 1}", 0, len(self.gains) - 1, integers=True)

    @property
    def _pair_weights(self) -> PairWeights:
        return PairWeights(EQUALLY, 0, self.distance_weight, self.normalize_lambdas)

    def check_labels(self, summary: Any, argument: str) -> None:
        if not summary.has_queries:
            raise ValueError(f"objective {self.name!r} needs qid, the query of each row, to go with {argument}.")
        super().check_labels(summary, argument)

    def _estimate_margin(self, reduce: Reduce) -> float:
        return 0.0

    def gradients(self, rows: Rows, constant: float, out: np.ndarray) -> None:
        lambda_gradients(rows, out.reshape(-1), self.gains, self._pair_weights)


@dataclass(frozen=True, kw_only=True)
class LambdaMap(Pairwise):
    """A pair weighs what swapping its rows would change the query's average precision by."""

    name = "rank:map"
    default_metric = "map"
    gains = BINARY_GAINS
    labels = BINARY_LABELS

    @property
    def _pair_weights(self) -> PairWeights:
        return super()._pair_weights._replace(kind=BY_PRECISION)


@dataclass(frozen=True, kw_only=True)
class LambdaMart(Pairwise):
    """A pair weighs what swapping its rows would change the query's NDCG by."""

    name = "rank:ndcg"
    label_gain: Any = None
    ndcg_truncation: int = Options.ndcg_truncation
    use_dcg: bool = False

    @classmethod
    def from_options(cls, options: Options) -> Self:
        objective = super().from_options(options)
        if options.label_gain is None:
            return objective
        gains = list(options.label_gain)
        are_numbers = all(NON_NEGATIVE.accepts(gain) and gain <= 1e30 for gain in gains)
        if len(gains) < 5 or not are_numbers or any(a > b for a, b in itertools.pairwise(gains)):
            raise ValueError(
                f"label_gain must list at least 5 numbers from 0 to 1e30 that never fall, but is {gains!r:.200}."
            )
        return replace(objective, label_gain=[float(gain) for gain in gains])

    @functools.cached_property
    def gains(self) -> tuple[float, ...]:
        return tuple(self.label_gain or DEFAULT_GAINS)

    @property
    def labels(self) -> Labels:
        return indices(len(self.gains), "label_gain")

    @property
    def line_search_loss(self) -> Metric:
        return metric_named(f"ndcg@{self.ndcg_truncation}", self)

    @property
    def _pair_weights(self) -> PairWeights:
        return super()._pair_weights._replace(kind=BY_NDCG, truncation=0 if self.use_dcg else self.ndcg_truncation)
