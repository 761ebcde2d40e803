"""The journal: all that the driver has decided, from which any shard can rebuild its row state.

It is a list of entries. `BundleColumns`, if there is one, and `InitialMargins` come before the finished rounds.
"""

from typing import NamedTuple, Protocol

import numpy as np

from daskboost.histograms.bundling import Bundling
from daskboost.shards.partition import Splits
from daskboost.shards.row_state import RowState


class RoundStart(NamedTuple):
    """What the driver chose before a round's trees were grown."""

    number: int  # From 0.
    momentum: float = 0.0
    dropped: tuple[tuple[int, float], ...] = ()  # The number and the present multiplier of each round that is left out.
    beta: float = 0.0  # Of conjugate descent.
    loss_constant: float = 0.0
    noise_key: int | None = None  # Of a random start.


class Routing(Protocol):
    """The structure of a round's trees, in a form that a shard's rows can follow."""

    def add_to(self, shard: RowState, number: int, values: np.ndarray, margins: np.ndarray) -> None:
        """Add to `margins` the value of each row's leaves in round `number`. `values` has one for each node."""


class BinnedRouting(NamedTuple):
    """Trees as splits of codes."""

    splits: Splits
    leaves: np.ndarray  # int32: for each node of the finished trees, its number under `splits` if a leaf, else -1.

    def add_to(self, shard: RowState, number: int, values: np.ndarray, margins: np.ndarray) -> None:
        shard.add_leaf_values(number, self.splits, self.leaves, values, margins)


class BundleColumns(NamedTuple):
    """The training shards are to bundle their columns like this."""

    bundling: Bundling


class InitialMargins(NamedTuple):
    offsets: np.ndarray  # float64 (n_data_sets, n_outputs): added to the margins that blocks bring, if any.


class FinishedRound(NamedTuple):
    start: RoundStart
    routing: Routing
    values: np.ndarray  # float64: one for each node, before any dropout.


Journal = list[BundleColumns | InitialMargins | FinishedRound]


def bundling_in(journal: Journal) -> Bundling | None:
    return journal[0].bundling if journal and isinstance(journal[0], BundleColumns) else None
