"""The caller's end of a fit's sessions: opening one on every worker, calling them, and closing them."""

import itertools
import os
import time
import uuid
from collections.abc import Callable
from concurrent.futures import wait
from contextlib import suppress
from typing import Any, Concatenate

import dask
from distributed import Future, span

from daskboost.model.report import WorkerReport
from daskboost.runners.cluster.recovery import with_recovery
from daskboost.runners.cluster.session import Inventory, SessionSettings, WorkerSession
from daskboost.runners.cluster.tasks import can_open, join_fit, keepalive, leave_fit
from daskboost.runners.cluster.transport import PROBE_BYTES, Payload, WorkerRPC, all_of, probe_rate
from daskboost.runtime.errors import TrainingInterrupted, WorkerLost
from daskboost.runtime.monitor import ClusterMonitor

_CLOSE_SECONDS = 3
_SHOWN_SECONDS = 0.2  # A task for every quick round would slow the fit.
_fit_numbers = itertools.count()


class WorkerGroup:
    """The workers that take part in one fit, which are all that the cluster has at any time."""

    def __init__(self, monitor: ClusterMonitor, settings: SessionSettings) -> None:
        self.monitor, self.client = monitor, monitor.client
        self.fit_id, self.settings = uuid.uuid4().hex, Payload.of(settings)
        self.rpc = WorkerRPC(self.fit_id, self.client, relays=True)
        self.number = next(_fit_numbers)
        self.serials = itertools.count()  # For the keys of tasks.
        self._keepalives: dict[str, Future] = {}
        self._next_shown = 0.0
        self._probes: dict[str, Any] = {}

    def inventory(self) -> dict[str, Inventory]:
        """Open a session on each worker that has none, and return the inventory of every worker."""

        async def join(address: str) -> Inventory:
            return await _run(self.client, address, join_fit, self.fit_id, self.settings)

        workers = sorted(self.monitor.wait_for_workers())
        self.register_workers()
        return dict(zip(workers, self.monitor.result(all_of(join, workers), workers), strict=True))

    def register_workers(self) -> None:
        """Tie the sessions on new workers to this client, and find out whether it can reach them directly."""
        self.monitor.check()  # A closed client raises an error of its own if it is given a task.
        workers = self.monitor.workers
        for address, future in list(self._keepalives.items()):
            if address not in workers or future.done():
                self._keepalives.pop(address).release()
        for address in workers.keys() - self._keepalives.keys():
            key = "daskboost-keepalive", self.fit_id, next(self.serials)
            with dask.annotate(span={}), span("daskboost", "keepalive"):  # It would prolong the span of its phase.
                self._keepalives[address] = self.client.submit(
                    keepalive, self.fit_id, self.settings, key=key, workers=[address], priority=100
                )
            if address not in self._probes and self.client.direct_to_workers is not False:
                self._probes[address] = self.monitor.start(self.rpc.probe(address))

    def show_round(self, number: int) -> None:
        """Run an empty task that is named for the round, unless the last one was a moment ago."""
        if time.monotonic() >= self._next_shown:
            self.monitor.check()
            self._next_shown = time.monotonic() + _SHOWN_SECONDS
            self.monitor.start(_hold(self.client.submit(int, number, key=("daskboost-round", self.fit_id, number))))

    def call[**P, T](
        self, address: str, method: Callable[Concatenate[WorkerSession, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        """Return the result of a function that is called with one worker's session."""
        return self.monitor.result(self.rpc.call(address, method, *args, **kwargs), [address])

    def close(self) -> dict[str, WorkerReport]:
        """Close the sessions, and return the reports of the workers that answer in time."""
        reports: dict[str, WorkerReport] = {}

        async def close_sessions() -> None:
            left = await self.client.run(leave_fit, self.fit_id, workers=list(self.monitor.workers), on_error="ignore")
            reports.update({address: report for address, report in sorted(left.items()) if report})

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
        return reports


async def _hold(future: Future) -> None:
    """Keep a future until its task has ended. An earlier release can overtake the task, which then stays for good."""
    with suppress(Exception):
        await future


def can_send(monitor: ClusterMonitor, value: Any) -> bool:
    """Return whether a value can be pickled, and whether a worker has the modules to rebuild it."""
    try:
        payload = Payload.of(value)
    except Exception:
        return False
    return with_recovery(lambda: _run_on_a_worker(monitor, can_open, payload), lambda cause: None)


def upload_rate(monitor: ClusterMonitor) -> float:
    """Return the bytes a second that the client can send to a worker."""

    def measure() -> float:
        began = time.perf_counter()
        _run_on_a_worker(monitor, len, os.urandom(PROBE_BYTES))  # Dask would compress anything more regular.
        return probe_rate(time.perf_counter() - began, monitor.round_trip)

    return with_recovery(measure, lambda cause: None)


def _run_on_a_worker[T](monitor: ClusterMonitor, function: Callable[[Any], T], argument: Any) -> T:
    address = min(monitor.wait_for_workers())
    return monitor.result(_run(monitor.client, address, function, argument), [address])


async def _run[T](client: Any, address: str, function: Callable[..., T], *arguments: Any) -> T:
    try:
        return (await client.run(function, *arguments, workers=[address]))[address]
    except OSError as error:
        raise WorkerLost.unreachable(address, error) from None
