"""What every shard needs to know about a fit."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from daskboost.data.block import BinLayout
from daskboost.losses.objectives import Objective

if TYPE_CHECKING:
    from daskboost.shards.descent import MarginUpdate


@dataclass(frozen=True)
class FitConfig:
    """Small, picklable and fixed for a fit."""

    layout: BinLayout
    is_sparse: bool  # of the training set
    objective: Objective
    margin_update: "MarginUpdate"
    seed: int
    subsample: float
    filter_zero_gradients: bool

    @property
    def n_outputs(self) -> int:
        return self.objective.n_outputs

    @property
    def bytes_per_row(self) -> int:
        """Of row state in a training shard: margins, gradients, the row order and the optimiser's own arrays."""
        return (8 + 8 + 4 + 8 * len(self.margin_update.state)) * self.n_outputs
