"""The journal: all that the driver has decided, from which any shard can rebuild its row state.

It is a list of entries. `RareBins` and `BundleColumns`, if there are any, and `InitialMargins` come before the finished
rounds, in that order.
"""

from typing import Any, NamedTuple, Protocol, cast

import numpy as np

from daskboost.histograms.bundling import Bundling
from daskboost.shards.partition import Splits
from daskboost.shards.row_state import RowState


class RoundStart(NamedTuple):
    """What the driver chose before a round's trees were grown.

    To the shards, each of a forest's parallel trees is a round of its own.
    """

    number: int  # From 0.
    momentum: float = 0.0
    dropped: tuple[tuple[int, float], ...] = ()  # The number and the present multiplier of each round that is left out.
    beta: float = 0.0  # Of conjugate descent.
    loss_constant: Any = 0.0  # The objective's `round_constant`.
    noise_key: int | None = None  # Of a random start.
    drawn_in: int | None = None  # The round that drew the sample which this one uses, if samples are copied.
    chance_factors: tuple[float, ...] = ()  # Of a gradient-based draw: for each output's gradient and hessian in turn.
    # If outputs have scales of their own: the fixed-point factors of each one's gradient and hessian in turn. They are
    # known only once the gradients are, so the journal has none.
    row_factors: tuple[float, ...] = ()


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


class RareBins(NamedTuple):
    """A training row's chance of being drawn is to be multiplied by the largest of its bins' rarities."""

    rarities: np.ndarray  # uint8 (n_bins,)
    columns: np.ndarray  # int64: those that have any above 1.


class BundleColumns(NamedTuple):
    """The training shards are to bundle their columns like this."""

    bundling: Bundling


class InitialMargins(NamedTuple):
    offsets: np.ndarray  # float64 (n_data_sets, n_outputs): added to the margins that blocks bring, if any.


class FinishedRound(NamedTuple):
    start: RoundStart
    routing: Routing
    values: np.ndarray  # float64: one for each node, before any dropout.


Entry = RareBins | BundleColumns | InitialMargins | FinishedRound
Journal = list[Entry]


def bundling_in(journal: Journal) -> Bundling | None:
    return next((entry.bundling for entry in journal[:2] if isinstance(entry, BundleColumns)), None)


def up_to_draw(journal: Journal, start: RoundStart) -> tuple[Journal, RoundStart]:
    """Return the journal and the start as they were in the round that drew the sample of `start`."""
    if start.drawn_in == start.number:
        return journal, start
    assert start.drawn_in is not None
    n_entries = sum(not isinstance(entry, FinishedRound) for entry in journal[:3]) + start.drawn_in
    return journal[:n_entries], cast(FinishedRound, journal[n_entries]).start
