"""What the graph and resident runners share: shards on workers, and the one way to load, move and recover them."""

import asyncio
import itertools
import logging
import math
import time
import uuid
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import wait
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import dask
from distributed import Future

from daskboost.options import Options
from daskboost.runners.base import OnProgress, Runner, TrainingInterrupted, WorkerLost
from daskboost.runners.cluster.monitor import ClusterMonitor
from daskboost.runners.cluster.placement import balance_rows, balance_voters, tiling
from daskboost.runners.cluster.transport import FAN_IN, Payload, Reply, Request, WorkerRPC, all_of
from daskboost.runners.cluster.worker import (
    Inventory,
    SessionSettings,
    close_session,
    keep_blocks,
    keepalive,
    open_session,
)
from daskboost.runners.context import FitContext
from daskboost.runtime.spilling import ScratchError, absolute_folder
from daskboost.runtime.threads import run_in_threads
from daskboost.shards.row_state import TRAINING_SET
from daskboost.shards.step import Rank, Step
from daskboost.shards.store import RowRange

logger = logging.getLogger("daskboost")

_MAX_ATTEMPTS = 10  # At one step. A step that kills every worker it meets must not be tried for ever.
_CLOSE_SECONDS = 3


@dataclass
class Traffic:
    """What the steps of a fit have sent between processes. Loading and moving shards is not counted."""

    exchanges: int = 0
    bytes_to_driver: int = 0
    bytes_in_all: int = 0


class ClusterRunner(Runner):
    """Subclasses say how a request travels. Whenever the workers change, `_rebalance` puts the shards right again."""

    is_local = False

    def __init__(self, context: FitContext, options: Options, monitor: ClusterMonitor) -> None:
        super().__init__(context)
        self.traffic = Traffic()
        self.monitor, self.client = monitor, monitor.client
        self.fit_id = uuid.uuid4().hex
        self.rpc = WorkerRPC(self.fit_id, self.client, self.client.scheduler)
        self.owned: dict[str, list[RowRange]] = {}  # The shards that each worker works on, in row order.
        self._is_replicated = options.parallelism == "feature"
        self._keeps_voters_whole = options.parallelism == "voting"
        expected_bytes = context.held_bytes // (1 if self._is_replicated else max(1, len(monitor.workers)))
        cache_dir = absolute_folder(options.cache_dir)
        self._settings = Payload.of(
            SessionSettings(
                context.config, options.memory_limit, options.n_jobs, cache_dir, context.voter_edges, expected_bytes
            )
        )
        self._serials = itertools.count()
        self._members: dict[str, int] = {}  # The workers when the shards were last settled; empty if they are not.
        self._keepalives: dict[str, Future] = {}
        self._probes: dict[str, Any] = {}
        self._parts: dict[RowRange, Any] = {}  # How to load each range of rows.
        self._unreported: set[RowRange] = set()
        self._on_progress: OnProgress = lambda n_rows: None
        self._journal_seen: dict[str, int] = {}
        self._owners_by_set: dict[int, list[str]] = {}

    @abstractmethod
    def _exchange(self, step: Step, request: Payload, addresses: list[str], serial: int) -> Reply:
        """Carry a request to the given workers and merge their replies, or raise WorkerLost."""

    def load(self, on_progress: OnProgress) -> None:
        self._on_progress = on_progress
        self._with_recovery(lambda: None)

    def run(self, step: Step) -> Any:
        return self._with_recovery(partial(self._attempt, step))

    def _attempt(self, step: Step) -> Any:
        addresses = list(self.owned) if step.scope == "all" else self._owners_by_set[step.data_set]
        start, serial = min(self._journal_seen[address] for address in addresses), next(self._serials)
        request = Payload.of(Request(serial, step, start, self.context.journal[start:]))
        reply = self._exchange(step, request, addresses, serial)
        self._journal_seen.update(dict.fromkeys(addresses, len(self.context.journal)))
        self.traffic.exchanges += 1
        self.traffic.bytes_in_all += reply.bytes_moved
        return reply.value

    def _with_recovery(self, action: Callable[[], Any]) -> Any:
        for attempt in range(_MAX_ATTEMPTS):
            try:
                if not self._members or self._members != self.monitor.workers:
                    self._rebalance()
                return action()
            except WorkerLost as error:
                cause, self._members = str(error), {}
                logger.info("Recovering, because %s.", cause)
                time.sleep(0.1 * attempt)
            except ScratchError as error:
                raise TrainingInterrupted(str(error)) from error
        raise TrainingInterrupted(
            f"A step failed {_MAX_ATTEMPTS} times in a row, the last time because {cause}. "
            "If workers are dying for lack of memory, lower memory_limit."
        )

    def _rebalance(self) -> None:
        """Bring the cluster from any state to one where each row has one owner, and each worker a fair share."""
        workers, inventories = self._inventory()
        if not self._parts:
            self._divide(inventories)
        holders, row_ranges, missing = self._find_shards(inventories)
        if missing:
            self._load(missing, inventories)
            workers, inventories = self._inventory()
            holders, row_ranges, missing = self._find_shards(inventories)
        if missing:
            raise WorkerLost("a worker was lost while rows were being binned")
        threads = {address: inventory.n_threads for address, inventory in inventories.items()}
        owners: dict[RowRange, str] = {}
        for _, group in itertools.groupby(row_ranges, lambda row_range: row_range.data_set):
            owners |= self._balance({row_range: holders[row_range][0] for row_range in group}, threads, holders)
        self._move(owners, holders, list(workers))
        n_copies = math.ceil(self.context.n_voters / len(workers))
        self.request_bytes = min(
            self.context.budget.request_bytes(FAN_IN + 1),
            *(held.budget.request_bytes(held.n_threads * n_copies + FAN_IN + 2) for held in inventories.values()),
        )
        self._members, self.n_processes = workers, len(workers)

    def _inventory(self) -> tuple[dict[str, int], dict[str, Inventory]]:
        async def open_on(address: str) -> Inventory:
            try:
                return (await self.client.run(open_session, self.fit_id, self._settings, workers=[address]))[address]
            except OSError as error:
                raise WorkerLost.unreachable(address, error) from None

        workers = dict(sorted(self.monitor.wait_for_workers().items()))
        self._register_workers()
        return workers, dict(zip(workers, self.monitor.result(all_of(open_on, workers), workers), strict=True))

    def _register_workers(self) -> None:
        """Tie the hosts on new workers to this client, and find out whether it can reach them directly."""
        workers = self.monitor.workers
        for address, future in list(self._keepalives.items()):
            if address not in workers or future.done():
                self._keepalives.pop(address).release()
        for address in workers.keys() - self._keepalives.keys():
            key = "daskboost-keepalive", self.fit_id, next(self._serials)
            self._keepalives[address] = self.client.submit(
                keepalive, self.fit_id, self._settings, key=key, workers=[address], priority=100
            )
            if address not in self._probes and self.client.direct_to_workers is not False:
                self._probes[address] = self.monitor.start(self._probe(address))

    async def _probe(self, address: str) -> None:
        # Seen from outside the cluster, the address may lead nowhere or to something else.
        with suppress(Exception):
            async with asyncio.timeout(10):
                direct = await self.client.rpc(address).identity()
                relayed = await self.client.scheduler.proxy(worker=address, msg={"op": "identity"})
            if direct["id"] == relayed["id"]:
                self.rpc.direct.add(address)

    def _divide(self, inventories: dict[str, Inventory]) -> None:
        n_slots = sum(held.n_threads for held in inventories.values())
        shard_bytes = min(held.budget.shard_bytes(held.n_threads) for held in inventories.values())
        for data_set, dataset in enumerate(self.context.datasets):
            for part in self._parts_of(dataset, n_slots, shard_bytes):
                self._parts[RowRange(data_set, part.first_row, part.first_row + part.n_rows)] = part.load
        self._unreported = set(self._parts)

    def _find_shards(
        self, inventories: dict[str, Inventory]
    ) -> tuple[dict[RowRange, list[str]], list[RowRange], list[RowRange]]:
        """Who holds each shard, its present owner first; the shards to use; and the parts that lack some."""
        owned = {(row_range, address) for address, row_ranges in self.owned.items() for row_range in row_ranges}
        holders: dict[RowRange, list[str]] = defaultdict(list)
        current = set()
        for address, inventory in inventories.items():
            for row_range in inventory.row_ranges:
                if (row_range, address) in owned:
                    holders[row_range].insert(0, address)
                    current.add(row_range)
                else:
                    holders[row_range].append(address)
        held = sorted(holders)
        tilings = {part: tiling(part, held, current) for part in self._parts}
        row_ranges = [row_range for tiles in tilings.values() for row_range in tiles or ()]
        return holders, row_ranges, [part for part, tiles in tilings.items() if tiles is None]

    def _load(self, parts: list[RowRange], inventories: dict[str, Inventory]) -> None:
        logger.debug("Binning %d of %d parts.", len(parts), len(self._parts))
        try:
            self._bin_on_workers([part for part in parts if self.context.datasets[part.data_set].is_lazy])
            self._bin_here([part for part in parts if not self.context.datasets[part.data_set].is_lazy], inventories)
        except (WorkerLost, TrainingInterrupted, ScratchError):
            raise
        except Exception as error:
            if not self.owned:  # The first reading: this is an error in the input.
                raise
            raise TrainingInterrupted(f"The rows of a lost worker could not be read again: {error!r}") from error

    def _bin_on_workers(self, parts: list[RowRange]) -> None:
        # One graph, so that shared inputs are computed once and the scheduler holds chunks back until there is room.
        # The tasks return nothing: a raw chunk and its blocks leave Dask's memory as soon as the shards exist.
        tasks = [
            dask.delayed(partial(keep_blocks, self.fit_id, self._settings, part.data_set))(
                self._parts[part], dask_key_name=("daskboost-keep", self.fit_id, next(self._serials))
            )
            for part in parts
        ]
        for position, _ in self.monitor.finished(self.client.compute(tasks), self._register_workers):
            self._report(parts[position])

    def _bin_here(self, parts: list[RowRange], inventories: dict[str, Inventory]) -> None:
        """Data in this process is binned in it, since codes are a fraction of the size to send."""
        rows = {
            address: sum(row_range.n_rows for row_range in held.row_ranges) for address, held in inventories.items()
        }
        homes = {}
        for part in parts:
            homes[part] = min(rows, key=lambda address: rows[address] / inventories[address].n_threads)
            rows[homes[part]] += part.n_rows

        def send(part: RowRange) -> None:
            self._call(homes[part], "add", part.data_set, self._parts[part]())
            self._report(part)

        run_in_threads(send, parts, self.context.n_threads)

    def _report(self, part: RowRange) -> None:
        if part in self._unreported:
            self._unreported.remove(part)
            self._on_progress(part.n_rows)

    def _balance(
        self, owners: dict[RowRange, str], threads: dict[str, int], holders: dict[RowRange, list[str]]
    ) -> dict[RowRange, str]:
        def cut(row_range: RowRange, row: int) -> list[RowRange]:
            address = holders[row_range][0]
            pieces = self._call(address, "cut", row_range, row)
            holders.update({piece: [address] for piece in pieces if piece != row_range})
            return pieces

        if self._keeps_voters_whole and next(iter(owners)).data_set == TRAINING_SET:
            return balance_voters(owners, threads, self.context.voter_edges)
        return balance_rows(owners, threads, cut)

    def _move(self, owners: dict[RowRange, str], holders: dict[RowRange, list[str]], addresses: list[str]) -> None:
        owned: dict[str, list[RowRange]] = {address: [] for address in addresses}
        for row_range in sorted(owners):
            owned[owners[row_range]].append(row_range)
        everywhere = [row_range for row_range in owners if self._is_replicated and row_range.data_set == TRAINING_SET]
        kept = {address: sorted({*row_ranges, *everywhere}) for address, row_ranges in owned.items()}
        serial = next(self._serials)

        async def pull(address: str) -> None:
            if sources := {
                row_range: holders[row_range][0] for row_range in kept[address] if address not in holders[row_range]
            }:
                await self.rpc.call(address, "pull", sources)

        async def assign(address: str) -> None:
            rank = Rank(addresses.index(address), len(addresses))
            await self.rpc.call(address, "assign", serial, self.context.journal, owned[address], kept[address], rank)

        self.monitor.result(all_of(pull, addresses), addresses)
        self.monitor.result(all_of(assign, addresses), addresses)
        self.owned, self._journal_seen = owned, dict.fromkeys(addresses, len(self.context.journal))
        self._owners_by_set = {
            data_set: sorted({address for row_range, address in owners.items() if row_range.data_set == data_set})
            for data_set in range(len(self.context.datasets))
        }

    def _call(self, address: str, method: str, *arguments: Any) -> Any:
        return self.monitor.result(self.rpc.call(address, method, *arguments), [address])

    def close(self) -> None:
        async def close_sessions() -> None:
            await self.client.run(close_session, self.fit_id, workers=list(self.monitor.workers), on_error="ignore")

        logger.info("Sent between processes: %s.", self.traffic, extra={"traffic": self.traffic})
        try:
            # A worker that does not answer in time frees its shards when its `keepalive` task is cancelled.
            with suppress(TrainingInterrupted):
                closing = self.monitor.start(close_sessions())
                wait([closing], _CLOSE_SECONDS)
                closing.cancel()
        finally:
            for probe in self._probes.values():
                probe.cancel()
            for future in self._keepalives.values():
                future.release()
            self._parts.clear()
            self.monitor.close()
