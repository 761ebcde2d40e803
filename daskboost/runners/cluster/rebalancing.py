"""Finding the shards that the workers hold, and moving them until each worker has its share."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

from daskboost.runners.cluster.placement import balance_rows, balance_voters, tiling
from daskboost.runners.cluster.session import Assignment, Inventory, WorkerSession
from daskboost.runners.cluster.transport import Serial, WorkerRPC, all_of
from daskboost.runners.context import FitContext
from daskboost.runtime.monitor import wait_for
from daskboost.shards.row_state import TRAINING_SET
from daskboost.shards.step import Rank
from daskboost.shards.store import RowRange

Owned = dict[str, list[RowRange]]  # The shards that each worker works on, in row order.


class Sessions(NamedTuple):
    """The driver's way to the sessions of some workers."""

    rpc: WorkerRPC
    addresses: list[str]
    check: Callable[[Collection[str]], None]  # It raises if one of the given workers is gone.
    serials: Iterator[Serial]

    def call[T](self, method: Callable[..., T], arguments: Mapping[str, Any]) -> dict[str, T]:
        """Call a method with one argument on the sessions of these addresses, all at once."""
        calls = all_of(lambda address: self.rpc.call(address, method, arguments[address]), arguments)
        return dict(zip(arguments, wait_for(self.rpc.start(calls), partial(self.check, self.addresses)), strict=True))


class Rebalancing:
    """One look at where the shards are. If no parts are `missing`, `run` gives each shard its owner."""

    def __init__(self, sessions: Sessions, parts: Iterable[RowRange], owned: Owned) -> None:
        self._sessions = sessions
        serial = next(sessions.serials)
        self.inventories = sessions.call(WorkerSession.interrupt, dict.fromkeys(sessions.addresses, serial))
        owners = {row_range: address for address, row_ranges in owned.items() for row_range in row_ranges}
        self._holders: dict[RowRange, list[str]] = defaultdict(list)  # A shard's present owner comes first.
        still_owned = set()
        for address, inventory in self.inventories.items():
            for row_range in inventory.row_ranges:
                if owners.get(row_range) == address:
                    self._holders[row_range].insert(0, address)
                    still_owned.add(row_range)
                else:
                    self._holders[row_range].append(address)
        held = sorted(self._holders)
        tilings = {part: tiling(part, held, still_owned) for part in parts}
        self._row_ranges = [row_range for tiles in tilings.values() for row_range in tiles or ()]
        self.missing = [part for part, tiles in tilings.items() if tiles is None]

    def run(
        self, context: FitContext, parallelism: str, weights: Mapping[str, float], connects_peers: bool
    ) -> tuple[Owned, list[Inventory]]:
        """Give the workers of `weights` their shares of the rows, and return those and their new inventories.

        Under feature parallelism each of them also keeps a copy of all training rows.
        """
        owned = self._divide(context, parallelism, weights)
        training = {
            address: [row_range for row_range in own if row_range.data_set == TRAINING_SET]
            for address, own in owned.items()
        }
        replicated = list(itertools.chain(*training.values())) if parallelism == "feature" else []
        kept = {address: sorted({*own, *replicated}) for address, own in owned.items()}
        self._pull(kept)

        serial, peers = next(self._sessions.serials), [a for a in owned if training[a] and connects_peers]
        assignments = dict.fromkeys(self.inventories, Assignment(serial, [], [], [], Rank(), []))
        for number, address in enumerate(owned):
            rank = Rank(number, len(owned))
            assignments[address] = Assignment(serial, context.journal, owned[address], kept[address], rank, peers)
        inventories = self._sessions.call(WorkerSession.assign, assignments)
        return owned, [inventories[address] for address in owned]

    def _divide(self, context: FitContext, parallelism: str, weights: Mapping[str, float]) -> Owned:
        owners: dict[RowRange, str] = {}
        for data_set, group in itertools.groupby(self._row_ranges, lambda row_range: row_range.data_set):
            takers = itertools.cycle(weights)  # Of the shards on workers that are to have none.
            holders = {row_range: self._holders[row_range][0] for row_range in group}
            present = {shard: holder if holder in weights else next(takers) for shard, holder in holders.items()}
            if parallelism == "voting" and data_set == TRAINING_SET:
                owners |= balance_voters(present, weights, context.voter_edges)
            else:
                owners |= balance_rows(present, weights, self._cut)
        owned: Owned = {address: [] for address in weights}
        for row_range in sorted(owners):
            owned[owners[row_range]].append(row_range)
        return owned

    def _cut(self, row_range: RowRange, row: int) -> list[RowRange]:
        address = self._holders[row_range][0]
        pieces = self._sessions.call(partial(WorkerSession.cut, row=row), {address: row_range})[address]
        self._holders.update({piece: [address] for piece in pieces if piece != row_range})
        return pieces

    def _pull(self, kept: Owned) -> None:
        holders = self._holders
        sources = {
            address: {row_range: holders[row_range][0] for row_range in row_ranges if address not in holders[row_range]}
            for address, row_ranges in kept.items()
        }
        self._sessions.call(WorkerSession.pull, {address: absent for address, absent in sources.items() if absent})
