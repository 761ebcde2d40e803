"""The driver's end of a fit's sessions: opening one on every worker, calling them, and closing them."""

import itertools
import uuid
from collections.abc import Callable
from concurrent.futures import wait
from contextlib import suppress
from typing import Any, Concatenate

from distributed import Future

from daskboost.runners.cluster.session import Inventory, SessionSettings, WorkerSession
from daskboost.runners.cluster.tasks import join_fit, keepalive, leave_fit
from daskboost.runners.cluster.transport import P, Payload, T, WorkerRPC, all_of
from daskboost.runtime.errors import TrainingInterrupted, WorkerLost
from daskboost.runtime.monitor import ClusterMonitor

_CLOSE_SECONDS = 3


class WorkerGroup:
    """The workers that take part in one fit, which are all that the cluster has at any time."""

    def __init__(self, monitor: ClusterMonitor, settings: SessionSettings) -> None:
        self.monitor, self.client = monitor, monitor.client
        self.fit_id, self.settings = uuid.uuid4().hex, Payload.of(settings)
        self.rpc = WorkerRPC(self.fit_id, self.client, relays=True)
        self.serials = itertools.count()  # For requests, and for the keys of tasks.
        self._keepalives: dict[str, Future] = {}
        self._probes: dict[str, Any] = {}

    def inventory(self) -> tuple[dict[str, int], dict[str, Inventory]]:
        """Open a session on each worker that has none. Return the task threads and the inventory of every worker."""

        async def join(address: str) -> Inventory:
            try:
                return (await self.client.run(join_fit, self.fit_id, self.settings, workers=[address]))[address]
            except OSError as error:
                raise WorkerLost.unreachable(address, error) from None

        workers = dict(sorted(self.monitor.wait_for_workers().items()))
        self.register_workers()
        return workers, dict(zip(workers, self.monitor.result(all_of(join, workers), workers), strict=True))

    def register_workers(self) -> None:
        """Tie the sessions on new workers to this client, and find out whether it can reach them directly."""
        workers = self.monitor.workers
        for address, future in list(self._keepalives.items()):
            if address not in workers or future.done():
                self._keepalives.pop(address).release()
        for address in workers.keys() - self._keepalives.keys():
            key = "daskboost-keepalive", self.fit_id, next(self.serials)
            self._keepalives[address] = self.client.submit(
                keepalive, self.fit_id, self.settings, key=key, workers=[address], priority=100
            )
            if address not in self._probes and self.client.direct_to_workers is not False:
                self._probes[address] = self.monitor.start(self.rpc.probe(address))

    def call(
        self, address: str, method: Callable[Concatenate[WorkerSession, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        """Return the result of a method of one worker's session."""
        return self.monitor.result(self.rpc.call(address, method, *args, **kwargs), [address])

    def close(self) -> None:
        async def close_sessions() -> None:
            await self.client.run(leave_fit, self.fit_id, workers=list(self.monitor.workers), on_error="ignore")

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
            self.monitor.close()
