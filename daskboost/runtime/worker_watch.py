"""Following the scheduler's list of workers, and noticing those that fall silent."""

import asyncio
import contextlib
import logging
import math
import threading
import time
from collections import Counter
from collections.abc import Iterator
from typing import Any

from daskboost.runtime.dask_internals import event_loop, heartbeat_seconds, list_workers

logger = logging.getLogger("daskboost")

_REFRESH_SECONDS = 0.5  # How often the scheduler is asked for its workers.


class WorkerWatch:
    """The state of a cluster's workers, which a task on the client's event loop keeps up to date.

    A worker is silent once it has sent no heartbeat for `timeout` seconds, and until it sends one. Heartbeats go on
    during a slow step. A silent worker is only avoided: whether it stays in the cluster is up to Dask.
    """

    def __init__(self, client: Any, timeout: float) -> None:
        self._client, self._timeout = client, timeout
        self.workers: dict[str, int] = {}  # The threads of each worker that is neither silent nor on its way out.
        self.silent: set[str] = set()
        self.long_paused: set[str] = set()  # Those that have been paused for `timeout` seconds.
        self.round_trip = math.inf  # The least seconds that a call to the scheduler has taken.
        self.last_refresh = self.last_running = time.monotonic()
        self.error: Exception | None = None  # Why the scheduler could not be asked.
        self.is_ready = threading.Event()  # It is set by the scheduler's first answer.
        self._silences: dict[str, tuple[float, float]] = {}  # Each worker's last heartbeat, and the seconds since.
        self._paused_since: dict[str, float] = {}
        self._following = asyncio.run_coroutine_threadsafe(self._follow(), event_loop(client))

    def close(self) -> None:
        self._following.cancel()

    async def _follow(self) -> None:
        while self.error is None:
            await asyncio.shield(self.refresh())  # Cancelling a call would cost the client a pooled connection.
            await asyncio.sleep(_REFRESH_SECONDS)

    async def refresh(self) -> None:
        """Ask the scheduler. A failure goes to `error`, since the watch may have been closed meanwhile."""
        asked = time.monotonic()
        try:
            async with asyncio.timeout(max(self._timeout, 10)):
                listed = await list_workers(self._client)
        except (OSError, RuntimeError) as error:  # The second is what a closed pool of connections raises.
            self.error = error
            return
        now = time.monotonic()
        self.round_trip = min(self.round_trip, now - asked)
        # The step is bounded, so that a pause of this process or of the scheduler is not blamed on the workers.
        self._find_silent(listed, min(now - self.last_refresh, 2 * _REFRESH_SECONDS))
        statuses = {address: info["status"] for address, info in listed.items() if address not in self.silent}
        staying = [address for address, status in statuses.items() if status in ("init", "running", "paused")]
        self.workers = {address: listed[address]["nthreads"] for address in staying}
        paused = [address for address in staying if statuses[address] == "paused"]
        self._paused_since = {address: self._paused_since.get(address, now) for address in paused}
        self.long_paused = {address for address in paused if now - self._paused_since[address] > self._timeout}
        if "running" in statuses.values():
            self.last_running = now
        self.last_refresh = now
        self.is_ready.set()

    def _find_silent(self, listed: dict[str, Any], step: float) -> None:
        # The latest heartbeat stands in for the scheduler's clock, which dates a silence that began before this watch.
        latest = max((info["last_seen"] for info in listed.values()), default=0.0)
        before, self._silences = self._silences, {}
        for address, info in listed.items():
            heartbeat, seconds = before.get(address, (info["last_seen"], latest - info["last_seen"] - step))
            self._silences[address] = info["last_seen"], seconds + step if heartbeat == info["last_seen"] else 0.0
        limit = max(self._timeout, 3 * heartbeat_seconds(len(listed)))
        silent = {address for address, (_, seconds) in self._silences.items() if seconds >= limit}
        for address in silent - self.silent:
            logger.warning("Avoiding the worker at %s, which has been silent for %g s or more.", address, limit)
        self.silent = silent


_watches: dict[tuple[str, float], WorkerWatch] = {}  # By the client's id and the timeout.
_n_users: Counter[tuple[str, float]] = Counter()
_lock = threading.Lock()


@contextlib.contextmanager
def watching(client: Any, timeout: float) -> Iterator[WorkerWatch]:
    """Give a watch that overlapping blocks share, so that an inner one need not wait for the scheduler's answer."""
    if client.asynchronous:
        raise ValueError(
            "This call waits for the cluster, so it cannot use an asynchronous client on that client's event loop. "
            "Pass a synchronous client, or make the call in a thread: `await asyncio.to_thread(...)`."
        )
    key = client.id, timeout
    with _lock:
        if key not in _watches:
            _watches[key] = WorkerWatch(client, timeout)
        _n_users[key] += 1
    try:
        yield _watches[key]
    finally:
        with _lock:
            _n_users[key] -= 1
            if not _n_users[key]:
                del _n_users[key]
                _watches.pop(key).close()
