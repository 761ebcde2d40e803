"""Between the builder and the shards: gradients come out of them, and leaves go back in."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from daskboost.growth.exact.data import RawDataset
from daskboost.jit import kernel
from daskboost.model.forest import Forest, count_levels
from daskboost.model.predictor import Predictor
from daskboost.model.tree import Round
from daskboost.shards.journal import RoundStart
from daskboost.shards.partition import SPLIT_FIELDS, Splits
from daskboost.shards.shard import Shard
from daskboost.shards.steps import ShardStep

_NO_SPLITS = Splits(np.empty((0, SPLIT_FIELDS), np.int32), np.empty(0, np.uint16))


@dataclass
class CollectPairs(ShardStep):
    """Write one output's gradients in whole units, for the rows that its tree learns from. Returns their sums.

    A power of two scales a float32 exactly, and so does rounding: the units need no more room than the gradients.
    """

    start: RoundStart
    output: int
    factors: tuple[float, float]
    pairs: np.ndarray  # float32 (2 * n_rows,)
    is_left_out: np.ndarray  # uint8 (n_rows,)
    combine = staticmethod(np.add)

    def on_shard(self, shard: Shard, journal: list) -> np.ndarray:
        first, last = shard.grow(journal, self.start, _NO_SPLITS).ranges[self.output]
        sampled, gradients = shard.arrays["order"][first:last], shard.arrays["gradients"][self.output].reshape(-1)
        is_left_out, sums = self.is_left_out[shard.first_row : shard.first_row + shard.n_rows], np.zeros(3, np.int64)
        is_left_out[:] = 1
        _collect(sampled, gradients, *self.factors, self.pairs[2 * shard.first_row :], is_left_out, sums)
        return sums


@kernel
def _collect(
    rows: np.ndarray,
    gradients: np.ndarray,
    gradient_factor: float,
    hessian_factor: float,
    pairs: np.ndarray,
    is_left_out: np.ndarray,
    sums: np.ndarray,
) -> None:
    gradient_sum = hessian_sum = count = 0
    for row in rows:
        first, second = np.uint64(2 * row), np.uint64(2 * row + 1)
        if gradients[second] >= 0:
            gradient, hessian = np.rint(gradients[first] * gradient_factor), np.rint(gradients[second] * hessian_factor)
            pairs[first], pairs[second], is_left_out[row] = gradient, hessian, 0
            gradient_sum, hessian_sum = gradient_sum + np.int64(gradient), hessian_sum + np.int64(hessian)
            count += 1
    sums[0], sums[1], sums[2] = gradient_sum, hessian_sum, count


class Router:
    """Takes the raw rows of a fit's data sets down trees, with the very kernels that predict."""

    def __init__(self, datasets: Sequence[RawDataset], n_outputs: int) -> None:
        schema = datasets[0].schema
        self._datasets, self._about = datasets, (count_levels(schema.levels), np.array(schema.absent_values), n_outputs)

    def add_to(self, shard: Shard, finished: Round, values: np.ndarray, margins: np.ndarray) -> None:
        forest = Forest.of([finished])
        rows = self._datasets[shard.data_set].values_of(shard.first_row, shard.n_rows)
        leaves = Predictor(forest, *self._about).leaves(rows, n_jobs=1)
        for tree, output in enumerate(forest.outputs):
            margins[output] += values[forest.node_starts[tree] :].take(leaves[:, tree])


class RawRouting(NamedTuple):
    """Trees as the model will hold them."""

    router: Router
    finished: Round

    def add_to(self, shard: Shard, number: int, values: np.ndarray, margins: np.ndarray) -> None:
        self.router.add_to(shard, self.finished, values, margins)
