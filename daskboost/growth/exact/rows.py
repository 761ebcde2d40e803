"""How the exact builder gets gradients from the shards, and how the shards learn the leaves of their rows."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from daskboost.growth.exact.data import RawDataset
from daskboost.histograms.fixed_point import FixedPoint, to_fixed
from daskboost.model.forest import Forest, count_levels
from daskboost.model.predict.predictor import Predictor
from daskboost.model.tree import Round
from daskboost.runtime.jit import kernel
from daskboost.shards.journal import Journal, RoundStart
from daskboost.shards.row_state import TRAINING_SET, RowState
from daskboost.shards.shard import Shard
from daskboost.shards.steps import ShardStep


@dataclass
class CollectGradients(ShardStep):
    """Write one output's gradients in fixed point, for the rows that its tree learns from, and return their sums.

    A float32 times a power of two, rounded to an integer, is still a float32: half the bytes for a search to gather.
    """

    start: RoundStart
    output: int
    scale: FixedPoint
    out: np.ndarray  # float32 (2 * n_rows,): each row's gradient and hessian
    is_left_out: np.ndarray  # uint8 (n_rows,)
    combine = staticmethod(np.add)

    def on_shard(self, shard: Shard, journal: Journal) -> np.ndarray:
        shard.init_roots(journal, self.start)
        first, last = shard.partition.ranges[self.output]
        sampled, gradients = shard.arrays.order[first:last], shard.arrays.gradients[self.output].reshape(-1)
        is_left_out = self.is_left_out[shard.first_row : shard.first_row + shard.n_rows]
        is_left_out[:] = 1
        return np.array(_collect(sampled, gradients, self.scale, self.out[2 * shard.first_row :], is_left_out))


@kernel
def _collect(
    rows: np.ndarray, gradients: np.ndarray, scale: FixedPoint, out: np.ndarray, is_left_out: np.ndarray
) -> tuple[int, int, int]:
    """Copy the sampled `rows` to `out` in fixed point, and return their gradient, hessian and count."""
    gradient_sum = hessian_sum = count = 0
    for row in rows:
        first, second = np.uint64(2 * row), np.uint64(2 * row + 1)
        if gradients[second] >= 0:
            gradient = to_fixed(gradients[first] * scale.gradient_factor)
            hessian = to_fixed(gradients[second] * scale.hessian_factor)
            out[first], out[second], is_left_out[row] = gradient, hessian, 0
            gradient_sum, hessian_sum, count = gradient_sum + gradient, hessian_sum + hessian, count + 1
    return gradient_sum, hessian_sum, count


class Router:
    """Finds the leaves of a fit's rows: where the builder left them, or else with the very kernels that predict."""

    def __init__(self, datasets: Sequence[RawDataset], n_outputs: int) -> None:
        self._datasets, schema = datasets, datasets[0].schema
        self._n_levels, self._absent_values = count_levels(schema.levels), np.array(schema.absent_values)
        self.leaves = np.empty((n_outputs, datasets[0].n_rows), np.int32)  # of the training rows, in `known_round`
        self.known_round = -1

    def leaves_of(self, shard: RowState, number: int, finished: Round) -> np.ndarray:
        """Return the node that each row reaches in each tree of round `number`, as (n_trees, n_rows)."""
        if shard.data_set == TRAINING_SET and number == self.known_round:
            return self.leaves[:, shard.first_row : shard.first_row + shard.n_rows]
        rows = self._datasets[shard.data_set].values_of(shard.first_row, shard.n_rows)
        predictor = Predictor(Forest.of([finished]), self._n_levels, self._absent_values, len(self.leaves))
        return predictor.leaves(rows, n_jobs=1).T


class RawRouting(NamedTuple):
    """Routes rows by their raw values, through trees as the model will hold them."""

    router: Router
    finished: Round

    def add_to(self, shard: RowState, number: int, values: np.ndarray, margins: np.ndarray) -> None:
        for tree, leaves in zip(self.finished.trees, self.router.leaves_of(shard, number, self.finished), strict=True):
            margins[tree.output] += values.take(leaves)
            values = values[len(tree.nodes) :]
