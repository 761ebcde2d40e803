"""Waiting on a cluster without ever waiting for a worker that is gone or frozen.

This imports distributed, so other modules import it only once there is a client.
"""

import asyncio
import concurrent.futures
import logging
import math
import queue
import time
from collections.abc import Awaitable, Callable, Collection, Coroutine, Generator, Iterator
from concurrent.futures import CancelledError
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any, Self

from distributed import Client, Future, KilledWorker, rejoin, secede

from daskboost.runtime.dask_internals import event_loop, heartbeat_seconds, list_workers, remove_worker
from daskboost.runtime.errors import NoWorkers, TrainingInterrupted, WorkerLost

logger = logging.getLogger("daskboost")

POLL_SECONDS = 0.1  # How often a wait checks whether it is in vain.
_REFRESH_SECONDS = 0.5  # How often the scheduler is asked for its workers.


def wait_for(future: concurrent.futures.Future, check: Callable[[], Any]) -> Any:
    """Return the result of a coroutine on an event loop, which is cancelled if `check` raises meanwhile."""
    try:
        while concurrent.futures.wait([future], POLL_SECONDS).not_done and not future.cancelled():
            check()
        return future.result()
    finally:
        future.cancel()


class ClusterMonitor:
    """Follows the scheduler's list of workers in the background, and has it drop those that fall silent.

    Silence is judged by heartbeats, which go on during a slow step. Inside a task, the task gives up its slot
    until `close`, since the work that it waits for may need it.
    """

    def __init__(self, client: Client, timeout: float) -> None:
        if client.asynchronous:
            raise ValueError(
                "This call waits for the cluster, so it cannot use an asynchronous client on that client's event loop. "
                "Pass a synchronous client, or make the call in a thread: `await asyncio.to_thread(...)`."
            )
        self.client, self._timeout = client, timeout
        self.workers: dict[str, int] = {}  # The threads of each worker that is not on its way out.
        self.round_trip = math.inf  # The least seconds that a call to the scheduler took. See `wait_for_workers`.
        self._loop = event_loop(client)
        self._silences: dict[str, tuple[float, float]] = {}  # Its last heartbeat, and the seconds watched since.
        self._last_refresh = self._last_running = time.monotonic()
        self._paused_since: dict[str, float] = {}
        self._error: TrainingInterrupted | None = None
        self._cleanup = ExitStack()
        with suppress(ValueError, KeyError, AttributeError):  # Not in a task, or in one that has seceded already.
            secede()
            self._cleanup.callback(rejoin)
        self._cleanup.callback(self.start(self._follow()).cancel)

    def close(self) -> None:
        self._cleanup.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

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

    def finished(
        self, futures: list[Future], on_poll: Callable[[], Any] = lambda: None
    ) -> Generator[tuple[int, Any], None, None]:
        """Yield the position and result of each task as it ends, and release it. Dask reruns those on lost workers."""

        async def fetch(future: Future) -> Any:
            try:
                return await future
            finally:
                future.release()

        try:
            yield from self._as_completed(futures, fetch, on_poll)
        finally:
            for future in futures:
                future.release()

    def wait(self, futures: list[Future]) -> None:
        """Wait until all tasks have ended, or one has failed. Their results stay on the workers."""

        async def raise_if_failed(future: Future) -> None:
            await future.exception()
            if future.status != "finished":
                await future

        list(self._as_completed(futures, raise_if_failed, lambda: None))

    def _as_completed(
        self, futures: list[Future], outcome: Callable[[Future], Awaitable[Any]], on_poll: Callable[[], Any]
    ) -> Iterator[tuple[int, Any]]:
        ended: queue.SimpleQueue[tuple[int, Any, BaseException | None]] = queue.SimpleQueue()

        async def collect(position: int) -> None:
            try:
                ended.put((position, await outcome(futures[position]), None))
            except (Exception, CancelledError) as error:
                ended.put((position, None, error))

        async def collect_all() -> None:
            await asyncio.gather(*map(collect, range(len(futures))))

        # Releasing the futures ends this. Cancelling it could cancel a gather that other users of the client share.
        self.start(collect_all())
        self._last_running = time.monotonic()
        for _ in futures:
            position, result, error = self._next(ended, on_poll)
            if error is not None:
                self.check()
                raise _explained(error)
            yield position, result

    def _next(self, ended: queue.SimpleQueue, on_poll: Callable[[], Any]) -> Any:
        while True:
            on_poll()
            with suppress(queue.Empty):
                return ended.get(timeout=POLL_SECONDS)
            self.check()
            # This goes by the scheduler's answers, so that a busy scheduler is not taken for a lack of workers.
            if self._last_refresh - self._last_running > self._timeout:
                raise NoWorkers(
                    f"No worker could run tasks for {self._timeout:g} s: the cluster has no workers, or all are paused "
                    "for lack of memory. Add workers, or raise worker_timeout to wait longer."
                )

    def wait_for_workers(self) -> dict[str, int]:
        """Wait until there is a worker, and return the threads of each. From then on `round_trip` is known."""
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
            raise TrainingInterrupted("The client was closed, or lost its scheduler, while its cluster was at work.")
        if self._error is not None:
            raise self._error
        for address in needs:
            if address not in self.workers:
                raise WorkerLost(f"the worker at {address} left the cluster")

    async def _refresh(self) -> dict[str, Any]:
        asked = time.monotonic()
        try:
            async with asyncio.timeout(max(self._timeout, 10)):
                workers = await list_workers(self.client)
        except OSError as error:
            raise TrainingInterrupted(f"The scheduler does not answer: {error!r}.") from error
        self.round_trip = min(self.round_trip, time.monotonic() - asked)
        staying = ("init", "running", "paused")
        self.workers = {address: info["nthreads"] for address, info in workers.items() if info["status"] in staying}
        paused = [address for address, info in workers.items() if info["status"] == "paused"]
        self._paused_since = {address: self._paused_since.get(address, time.monotonic()) for address in paused}
        if any(info["status"] == "running" for info in workers.values()):
            self._last_running = time.monotonic()
        self._last_refresh = time.monotonic()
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
            if seconds >= max(self._timeout, 3 * heartbeat_seconds(len(workers))):
                # Dask does the same after its worker-ttl. Until then, tasks and data on the worker would be stuck.
                logger.warning("Removing the worker at %s, which has been silent for %g s.", address, seconds)
                await remove_worker(self.client, address)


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
