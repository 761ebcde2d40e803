"""Waiting on a cluster without ever waiting for a worker that is gone or frozen.

This imports distributed, so other modules import it only once there is a client.
"""

import asyncio
import concurrent.futures
import queue
import time
from collections.abc import Callable, Collection, Coroutine, Generator
from concurrent.futures import CancelledError
from contextlib import ExitStack, suppress
from functools import partial
from types import NoneType
from typing import Any, Self

from distributed import Client, Future, KilledWorker, rejoin, secede

from daskboost.runtime.dask_internals import event_loop, fetch_results
from daskboost.runtime.errors import NoWorkers, TrainingInterrupted, WorkerLost
from daskboost.runtime.worker_watch import watching

POLL_SECONDS = 0.1  # How often a wait checks whether it is in vain.


def wait_for(future: concurrent.futures.Future, check: Callable[[], Any]) -> Any:
    """Return the result of a coroutine on an event loop, which is cancelled if `check` raises meanwhile."""
    try:
        while concurrent.futures.wait([future], POLL_SECONDS).not_done and not future.cancelled():
            check()
        return future.result()
    finally:
        future.cancel()


class ClusterMonitor:
    """Waits for coroutines, tasks and workers, and raises when the wait is in vain.

    Inside a task, the task gives up its slot until `close`, since the work that it waits for may need it.
    """

    def __init__(self, client: Client, timeout: float) -> None:
        self.client, self._timeout = client, timeout
        self._cleanup = ExitStack()
        self.watch = self._cleanup.enter_context(watching(client, timeout))
        self._loop = event_loop(client)
        self._is_stale = False  # Whether a worker has failed that the watch may still list.
        with suppress(ValueError, KeyError, AttributeError):  # Not in a task, or in one that has seceded already.
            secede()
            self._cleanup.callback(rejoin)

    @property
    def workers(self) -> dict[str, int]:
        """The threads of each worker that is neither silent nor on its way out."""
        return self.watch.workers

    @property
    def round_trip(self) -> float:
        """The least seconds that a call to the scheduler has taken. It is known after `wait_for_workers`."""
        return self.watch.round_trip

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
            self._is_stale = True
            self.check()  # A closed client is the better explanation.
            raise

    def finished(
        self, futures: list[Future], on_poll: Callable[[], Any] = lambda: None, persists: bool = False
    ) -> Generator[tuple[int, Any]]:
        """Yield the position and result of each task as it ends, and release it. Dask reruns those on lost workers.

        If it `persists`, the results stay on the workers, and the futures are yielded in their place. Tasks that are
        free to run anywhere should come from `rerouting.compute`, which also gets round silent workers.
        """
        ended: queue.SimpleQueue[tuple[int, BaseException | None]] = queue.SimpleQueue()
        pending, began = dict(enumerate(futures)), time.monotonic()

        async def report(position: int) -> None:
            ended.put((position, await _error_of(futures[position])))

        async def report_all(positions: Collection[int], delay: float = 0) -> None:
            await asyncio.sleep(delay)
            await asyncio.gather(*map(report, positions))

        def poll() -> None:
            on_poll()
            self._require_workers(began)

        try:
            self.start(report_all(range(len(futures))))  # Releasing the futures ends this.
            while pending:
                batch = {position: futures[position] for position in self._next_ended(ended, poll)}
                results = batch if persists else self._fetch(batch, poll)
                if lost := batch.keys() - results.keys():
                    self.start(report_all(lost, POLL_SECONDS))
                for position in list(results):
                    del pending[position]
                    if not persists:
                        futures[position].release()
                    yield position, results.pop(position)
        finally:
            for future in pending.values():
                future.release()

    def _next_ended(self, ended: queue.SimpleQueue, poll: Callable[[], None]) -> list[int]:
        """Wait for a task to end. Return the positions of all that have, or raise the error of one."""
        reports: list[tuple[int, BaseException | None]] = []
        while not reports:
            poll()
            with suppress(queue.Empty):
                reports.append(ended.get(timeout=POLL_SECONDS))
        reports += [ended.get() for _ in range(ended.qsize())]
        for _, error in reports:
            if error is not None:
                self.check()
                raise _explained(error)
        return [position for position, _ in reports]

    def _fetch(self, futures: dict[int, Future], poll: Callable[[], None]) -> dict[int, Any]:
        """Return the results, but for those that have been lost with a worker since they were made."""
        # The scheduler announces each result's type, so a None takes no round trip.
        results = {future.key: None for future in futures.values() if future.type is NoneType}
        if keys := [future.key for future in futures.values() if future.key not in results]:
            try:
                results |= wait_for(self.start(fetch_results(self.client, keys)), poll)
            except OSError as error:
                self.check()
                raise _unanswered(error) from error
        return {position: results[future.key] for position, future in futures.items() if future.key in results}

    def wait_for_workers(self) -> dict[str, int]:
        """Wait until there is a worker, and return the threads of each. The answer may be half a second old."""
        while not self.watch.is_ready.wait(POLL_SECONDS):
            self.check()
        if self._is_stale:
            self._is_stale = False
            self.result(self.watch.refresh())
        if workers := self.workers:
            return workers
        began = time.monotonic()
        demand = self.client.submit(bool, pure=False)  # A task is what makes an adaptive cluster start a worker.
        try:
            while not (workers := self.workers):
                self._require_workers(began)
                time.sleep(POLL_SECONDS)
                self.result(self.watch.refresh())
        finally:
            demand.release()
        return workers

    def require_running(self, addresses: Collection[str]) -> None:
        """Raise unless these workers are still there, and run tasks or may soon again."""
        self.check(addresses)
        if paused := self.watch.long_paused.intersection(addresses):
            raise TrainingInterrupted(
                f"The worker at {min(paused)} has been paused for {self._timeout:g} s, for lack of memory. "
                "Lower memory_limit, or use runner='resident', which needs no tasks."
            )

    def _require_workers(self, began: float) -> None:
        """Raise if no worker could run tasks for the timeout, in a wait that `began` at the given time."""
        self.check()
        # This goes by the scheduler's answers, so that a busy scheduler is not taken for a lack of workers.
        if self.watch.last_refresh - max(began, self.watch.last_running) > self._timeout:
            raise NoWorkers(
                f"No worker could run tasks for {self._timeout:g} s: the cluster has no workers, or all are silent, or "
                "paused for lack of memory. Add workers, or raise worker_timeout to wait longer."
            )

    def check(self, needs: Collection[str] = ()) -> None:
        """Raise if the client, the scheduler or one of the given workers is gone."""
        if self.client.status in ("closing", "closed"):
            raise TrainingInterrupted("The client was closed, or lost its scheduler, while its cluster was at work.")
        if (error := self.watch.error) is not None:
            raise _unanswered(error) from error
        for address in needs:
            if address not in self.workers:
                cause = "fell silent" if address in self.watch.silent else "left the cluster"
                raise WorkerLost(f"the worker at {address} {cause}")


async def _error_of(future: Future) -> BaseException | None:
    """Wait for a task to end, and return what it raised, with the worker's traceback."""
    try:
        await future.exception()
        if future.status in ("error", "cancelled"):
            await future
    except (Exception, CancelledError) as error:
        return error
    return None


def _unanswered(error: Exception) -> TrainingInterrupted:
    return TrainingInterrupted(f"The scheduler does not answer: {error!r}.")


def _explained(error: BaseException) -> BaseException:
    if isinstance(error, CancelledError):
        explained = TrainingInterrupted(
            f"Dask cannot compute the rows again ({error}). Scattered data is lost with its worker: "
            "read the data from storage instead."
        )
    elif isinstance(error, KilledWorker):
        explained = TrainingInterrupted(f"Workers keep dying, perhaps of chunks too large for their memory: {error}")
    else:
        return error
    explained.__cause__ = error
    return explained
