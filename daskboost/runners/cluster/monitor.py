"""Waiting on a cluster without ever waiting for a worker that is gone or frozen."""

import asyncio
import logging
import math
import queue
import time
from collections.abc import Callable, Collection, Coroutine, Iterator
from concurrent.futures import CancelledError
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any, cast

from distributed import Client, Future, KilledWorker, rejoin, secede
from distributed.scheduler import heartbeat_interval

from daskboost.runners.base import TrainingInterrupted, WorkerLost
from daskboost.runners.cluster.transport import POLL_SECONDS, wait_for

logger = logging.getLogger("daskboost")

_REFRESH_SECONDS = 0.5


class ClusterMonitor:
    """Follows the scheduler's list of workers in the background, and has it drop those that fall silent.

    Silence is judged by heartbeats, which go on during a slow step. Inside a task, the task gives up its slot
    until `close`, since the work that it waits for may need it.
    """

    def __init__(self, client: Client, timeout: float) -> None:
        self.client, self._timeout = client, timeout
        self.workers: dict[str, int] = {}  # The threads of each worker that is not on its way out.
        self._loop = cast(Any, client.loop).asyncio_loop
        self._silences: dict[str, tuple[float, float]] = {}  # Its last heartbeat, and the seconds watched since.
        self._last_running = time.monotonic()
        self._paused_since: dict[str, float] = {}
        self._error: TrainingInterrupted | None = None
        self._cleanup = ExitStack()
        with suppress(ValueError, KeyError, AttributeError):  # Not in a task, or in one that has seceded already.
            secede()
            self._cleanup.callback(rejoin)
        self._cleanup.callback(self.start(self._follow()).cancel)

    def close(self) -> None:
        self._cleanup.close()

    def start(self, coroutine: Coroutine) -> Any:
        """Run a coroutine on the client's event loop, without waiting."""
        if self.client.status in ("closing", "closed"):
            coroutine.close()
            self.check()
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop)

    def result(self, coroutine: Coroutine, needs: Collection[str] = ()) -> Any:
        """Wait for a coroutine, unless one of the workers that it `needs` is lost."""
        try:
            return wait_for(self.start(coroutine), partial(self.check, needs))
        except Exception:
            self.check()  # A closed client is the better explanation.
            raise

    def finished(self, futures: list[Future], on_poll: Callable[[], Any] = lambda: None) -> Iterator[tuple[int, Any]]:
        """The position and result of each task as it ends, which releases it. Dask reruns those on lost workers."""
        ended: queue.SimpleQueue[tuple[int, Any, BaseException | None]] = queue.SimpleQueue()

        async def collect(position: int) -> None:
            try:
                ended.put((position, await futures[position], None))
            except (Exception, CancelledError) as error:
                ended.put((position, None, error))
            futures[position].release()

        async def collect_all() -> None:
            await asyncio.gather(*map(collect, range(len(futures))))

        # Releasing the futures ends this. Cancelling it could cancel a gather that other users of the client share.
        self.start(collect_all())
        self._last_running = time.monotonic()
        try:
            for _ in futures:
                position, result, error = self._next(ended, on_poll)
                if error is not None:
                    self.check()
                    raise _explained(error)
                yield position, result
        finally:
            for future in futures:
                future.release()

    def _next(self, ended: queue.SimpleQueue, on_poll: Callable[[], Any]) -> Any:
        while True:
            on_poll()
            with suppress(queue.Empty):
                return ended.get(timeout=POLL_SECONDS)
            self.check()
            if time.monotonic() - self._last_running > self._timeout + _REFRESH_SECONDS:
                raise TrainingInterrupted(
                    f"No worker could run tasks for {self._timeout:g} s: all are gone, or paused for lack of memory. "
                    "Add workers, or raise worker_timeout to wait longer."
                )

    def wait_for_workers(self) -> dict[str, int]:
        """The workers as of now, of which there is at least one."""
        self.result(self._refresh())
        while not (workers := self.workers):
            # A task is what makes an adaptive cluster start a worker.
            list(self.finished([self.client.submit(bool, pure=False)]))
            self.result(self._refresh())
        return workers

    def require_running(self, addresses: Collection[str]) -> None:
        """Raise unless these workers are still there, and run tasks or may soon again."""
        self.check(addresses)
        for address in addresses:
            if time.monotonic() - self._paused_since.get(address, math.inf) > self._timeout:
                raise TrainingInterrupted(
                    f"The worker at {address} has been paused for {self._timeout:g} s, for lack of memory. "
                    "Lower memory_limit, or use runner='resident', which needs no tasks."
                )

    def check(self, needs: Collection[str] = ()) -> None:
        """Raise if the client, the scheduler or one of the given workers is gone."""
        if self.client.status in ("closing", "closed"):
            raise TrainingInterrupted("The client was closed, or lost its scheduler, during training.")
        if self._error is not None:
            raise self._error
        for address in needs:
            if address not in self.workers:
                raise WorkerLost(f"the worker at {address} left the cluster")

    async def _refresh(self) -> dict[str, Any]:
        try:
            async with asyncio.timeout(max(self._timeout, 10)):
                workers = (await self.client.scheduler.identity(n_workers=-1))["workers"]
        except OSError as error:
            raise TrainingInterrupted(f"The scheduler does not answer: {error!r}.") from error
        staying = ("init", "running", "paused")
        self.workers = {address: info["nthreads"] for address, info in workers.items() if info["status"] in staying}
        paused = [address for address, info in workers.items() if info["status"] == "paused"]
        self._paused_since = {address: self._paused_since.get(address, time.monotonic()) for address in paused}
        if any(info["status"] == "running" for info in workers.values()):
            self._last_running = time.monotonic()
        return workers

    async def _follow(self) -> None:
        try:
            while True:
                await self._drop_silent(await self._refresh())
                await asyncio.sleep(_REFRESH_SECONDS)
        except TrainingInterrupted as error:
            self._error = error

    async def _drop_silent(self, workers: dict[str, Any]) -> None:
        # Seconds are counted in polls, so that a pause of this process is not blamed on the workers.
        before, self._silences = self._silences, {}
        for address, info in workers.items():
            heartbeat, seconds = before.get(address, (None, 0.0))
            seconds = seconds + _REFRESH_SECONDS if heartbeat == info["last_seen"] else 0.0
            self._silences[address] = info["last_seen"], seconds
            if seconds >= max(self._timeout, 3 * heartbeat_interval(len(workers))):
                # Dask does the same after its worker-ttl. Until then, tasks and data on the worker would be stuck.
                logger.warning("Removing the worker at %s, which has been silent for %g s.", address, seconds)
                await self.client.scheduler.unregister(address=address, stimulus_id=f"daskboost-silent-{time.time()}")


def _explained(error: BaseException) -> BaseException:
    if isinstance(error, CancelledError):
        explained = TrainingInterrupted(
            f"Dask cannot compute the rows again ({error}). Scattered data is lost with its worker: "
            "read the data from storage instead, or scatter it with broadcast=True."
        )
    elif isinstance(error, KilledWorker):
        explained = TrainingInterrupted(f"Workers keep dying, perhaps of chunks too large for their memory: {error}")
    else:
        return error
    explained.__cause__ = error
    return explained
