"""Finding the shards that the workers hold, and moving them until each worker has its share."""

import itertools
from collections import defaultdict
from collections.abc import Iterable

from daskboost.runners.cluster.placement import balance_rows, balance_voters, tiling
from daskboost.runners.cluster.session import Inventory, WorkerSession
from daskboost.runners.cluster.transport import all_of
from daskboost.runners.cluster.worker_group import WorkerGroup
from daskboost.runners.context import FitContext
from daskboost.shards.row_state import TRAINING_SET
from daskboost.shards.step import Rank
from daskboost.shards.store import RowRange

Owned = dict[str, list[RowRange]]  # The shards that each worker works on, in row order.


class Rebalancing:
    """One look at where the shards are. If no parts are `missing`, `run` gives each shard its owner."""

    def __init__(
        self, workers: WorkerGroup, inventories: dict[str, Inventory], parts: Iterable[RowRange], owned: Owned
    ) -> None:
        self._workers = workers
        self._threads = {address: inventory.n_threads for address, inventory in inventories.items()}
        owners = {row_range: address for address, row_ranges in owned.items() for row_range in row_ranges}
        self._holders: dict[RowRange, list[str]] = defaultdict(list)  # A shard's present owner comes first.
        still_owned = set()
        for address, inventory in inventories.items():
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

    def run(self, context: FitContext, parallelism: str) -> Owned:
        """Move the shards, and tell each worker which are its own. Under feature parallelism all keep a copy."""
        owners: dict[RowRange, str] = {}
        for data_set, group in itertools.groupby(self._row_ranges, lambda row_range: row_range.data_set):
            present = {row_range: self._holders[row_range][0] for row_range in group}
            if parallelism == "voting" and data_set == TRAINING_SET:
                owners |= balance_voters(present, self._threads, context.voter_edges)
            else:
                owners |= balance_rows(present, self._threads, self._cut)
        owned: Owned = {address: [] for address in self._threads}
        for row_range in sorted(owners):
            owned[owners[row_range]].append(row_range)
        training = [row_range for row_range in owners if row_range.data_set == TRAINING_SET]
        self._move(owned, training if parallelism == "feature" else [], context)
        return owned

    def _cut(self, row_range: RowRange, row: int) -> list[RowRange]:
        address = self._holders[row_range][0]
        pieces = self._workers.call(address, WorkerSession.cut, row_range, row)
        self._holders.update({piece: [address] for piece in pieces if piece != row_range})
        return pieces

    def _move(self, owned: Owned, replicated: list[RowRange], context: FitContext) -> None:
        workers, holders, addresses = self._workers, self._holders, list(owned)
        kept = {address: sorted({*row_ranges, *replicated}) for address, row_ranges in owned.items()}
        serial = next(workers.serials)

        async def pull(address: str) -> None:
            if absent := [row_range for row_range in kept[address] if address not in holders[row_range]]:
                sources = {row_range: holders[row_range][0] for row_range in absent}
                await workers.rpc.call(address, WorkerSession.pull, sources)

        async def assign(address: str) -> None:
            rank = Rank(addresses.index(address), len(addresses))
            await workers.rpc.call(
                address, WorkerSession.assign, serial, context.journal, owned[address], kept[address], rank
            )

        workers.monitor.result(all_of(pull, addresses), addresses)
        workers.monitor.result(all_of(assign, addresses), addresses)
