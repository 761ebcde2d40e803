"""The journal: all that the driver has decided, from which any shard can rebuild its row state."""

from typing import TYPE_CHECKING, NamedTuple, Protocol

import numpy as np

from daskboost.shards.partition import Partition, Splits, add_to_leaves, whole_partition

if TYPE_CHECKING:
    from daskboost.shards.shard import Shard


class RoundStart(NamedTuple):
    """What the driver chose before a round's trees were grown."""

    number: int  # from 0; its journal entry will be at number + 1
    momentum: float = 0.0
    dropped: tuple[tuple[int, float], ...] = ()  # the number and the present multiplier of each round left out
    beta: float = 0.0  # of conjugate descent
    loss_constant: float = 0.0
    noise_key: int | None = None  # of a random start


class Routing(Protocol):
    """The structure of a round's trees, in a form that a shard's rows can follow."""

    def add_to(self, shard: "Shard", number: int, values: np.ndarray, margins: np.ndarray) -> None:
        """Add to `margins` the value of each row's leaves in round `number`. `values` has one for each node."""


class BinnedRouting(NamedTuple):
    """Trees as splits of codes."""

    splits: Splits
    leaves: np.ndarray  # int32: for each node of the finished trees, its number under `splits` if a leaf, else -1

    def add_to(self, shard: "Shard", number: int, values: np.ndarray, margins: np.ndarray) -> None:
        order = shard.arrays["order"]
        partitions: list[Partition] = shard.partitions_of(number) or [whole_partition(order, len(margins))]
        for partition in partitions:
            shard.split(partition, self.splits)
            add_to_leaves(order, partition.ranges, self.leaves, values, margins)


class InitialMargins(NamedTuple):
    """The journal's first entry."""

    offsets: np.ndarray  # float64 (n_data_sets, n_outputs): added to the margins that blocks bring, if any

    def replay(self, shard: "Shard", journal: list) -> None:
        shard.arrays["margins"] += self.offsets[shard.data_set, :, None]


class FinishedRound(NamedTuple):
    """Every later entry."""

    start: RoundStart
    routing: Routing
    values: np.ndarray  # float64, one for each node, before any dropout

    def replay(self, shard: "Shard", journal: list) -> None:
        shard.open_round(self.start, journal)
        shard.config.margin_update.finish(shard, self)
