"""The caller's side of a fit on a cluster: it loads the rows, starts a driver on a worker, and follows that.

Only the caller has the graph that gives the rows, and only it can tell which workers the client may use.
"""

import logging
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

from daskboost.options import Options
from daskboost.runners.base import Job, OnProgress, RemoteRunner
from daskboost.runners.cluster.driver import poll_driver, start_driver
from daskboost.runners.cluster.loading import ShardLoader
from daskboost.runners.cluster.mailbox import Item, Poll, Repair, StepResult
from daskboost.runners.cluster.recovery import with_recovery
from daskboost.runners.cluster.runner import DriverSettings
from daskboost.runners.cluster.session import Inventory, SessionSettings
from daskboost.runners.cluster.transport import Reply, checked
from daskboost.runners.cluster.worker_group import WorkerGroup, can_send
from daskboost.runners.context import FitContext
from daskboost.runtime.errors import WorkerLost
from daskboost.runtime.monitor import ClusterMonitor
from daskboost.runtime.spilling import absolute_folder
from daskboost.shards.step import Step

logger = logging.getLogger("daskboost")

# Each poll takes a millisecond or two from the driver's worker. So a poll collects rounds for a share of the time so
# far, which is also the most that a stop comes too late.
_BATCH_SHARE, _MOST_BATCH_SECONDS = 0.05, 0.25
_LEAD_ROUND_TRIPS = 10  # The driver goes on for this many after a poll, so that it never waits for the network.


class ClusterCaller(RemoteRunner):
    name = "resident"  # The driver's report replaces it.

    def __init__(self, context: FitContext, options: Options, monitor: ClusterMonitor) -> None:
        super().__init__(context)
        has_all_rows = options.parallelism == "feature" or options.runner == "worker"
        settings = SessionSettings(
            config=context.config,
            memory_limit=options.memory_limit,
            n_jobs=options.n_jobs,
            cache_dir=absolute_folder(options.cache_dir),
            voter_edges=context.voter_edges,
            expected_rows=context.expected_rows // (1 if has_all_rows else max(1, len(monitor.workers))),
        )
        self._options, self._monitor, self._workers = options, monitor, WorkerGroup(monitor, settings)
        self._joined: dict[str, Inventory] = {}
        self._loader: ShardLoader | None = None
        self._make_job: Callable[[], Job] | None = None
        self._driver: str | None = None  # Its worker's address. None if one has to be started.
        self._epoch = self._earlier_exchanges = 0
        self._speeds: dict[str, float] = {}
        self._items: deque[Reply] = deque()
        self._due: Repair | None = None
        self._began = time.monotonic()

    def load(self, on_progress: OnProgress) -> None:
        def load() -> None:
            self._join()
            self._loader = self._loader or ShardLoader(self.context, self._workers, self._joined, on_progress)
            self._loader.load(list(self._loader.parts), self._joined, is_first_reading=True)

        with_recovery(load, self._note_loss)

    def can_send(self, value: Any) -> bool:
        return can_send(self._monitor, value)

    def show_round(self, number: int) -> None:
        self._workers.show_round(number)

    def start(self, make_job: Callable[[], Job], runs_ahead: bool) -> Any:
        self._make_job, self._runs_ahead = make_job, runs_ahead
        return with_recovery(self._next_item, self._drop_driver)

    def receive(self) -> Any:
        return self._with_driver(self._next_item)

    def run(self, step: Step) -> Any:
        def run() -> Any:
            result = self._poll(step=step)
            while result is None:
                result = self._poll()
            return checked(result).value

        return self._with_driver(run)

    def _with_driver(self, action: Callable[[], Any]) -> Any:
        def attempt() -> Any:
            if self._driver is None:
                self._next_item()
            return action()

        return with_recovery(attempt, self._drop_driver)

    def _next_item(self) -> Any:
        while not self._items:
            self._poll(wants_items=True)
        return checked(self._items.popleft()).value

    def _poll(self, wants_items: bool = False, step: Step | None = None) -> Reply | None:
        """Ask the driver once for its news, and deal with them. Return the result of a step, if that is among them."""
        repair, self._due = self._due, None
        if repair:  # It has waited for the rounds before it to be taken, since it may end the fit.
            self._repair(repair)
        elif self._monitor.workers.keys() - self._joined.keys():
            with suppress(WorkerLost):
                self._join()
        poll = Poll(self._members(), wants_items, *self._pace(wants_items), step, is_repaired=repair is not None)
        if self._driver is None:
            assert self._make_job is not None
            address = self._choose_driver(poll.workers)
            polled = self._workers.call(address, start_driver, poll, self._next_settings(), self._make_job())
            self._driver = address
        elif self._driver in poll.workers:
            polled = self._workers.call(self._driver, poll_driver, poll)
        else:  # A worker that is retiring still answers.
            raise WorkerLost.left(self._driver)
        if self._options.runner == "graph":
            self._monitor.require_running([address for address in poll.workers if address in self._monitor.workers])
        exchanges = self._earlier_exchanges + polled.report.exchanges
        self.report = replace(polled.report, exchanges=exchanges, recoveries=self.report.recoveries)
        self._speeds = polled.speeds
        self._items.extend(news.reply for news in polled.news if isinstance(news, Item))
        self._due = next((news for news in polled.news if isinstance(news, Repair)), None)
        return next((news.reply for news in polled.news if isinstance(news, StepResult)), None)

    def _pace(self, wants_items: bool) -> tuple[float, float]:
        """Return the seconds for which the job may go on after a poll, and for which the poll collects its items."""
        lead = _LEAD_ROUND_TRIPS * self._monitor.round_trip
        if not (wants_items and self._runs_ahead and lead):
            return 0.0, 0.0
        return lead, min(_BATCH_SHARE * (time.monotonic() - self._began), _MOST_BATCH_SECONDS)

    def _join(self) -> None:
        self._joined = self._workers.inventory()

    def _members(self) -> dict[str, int]:
        """Return the workers that have sessions, with their threads. One that has been away has to join again."""
        self._joined = {address: held for address, held in self._joined.items() if address in self._monitor.workers}
        return {address: held.n_threads for address, held in self._joined.items()}

    def _choose_driver(self, threads: dict[str, int]) -> str:
        """Return the fastest worker. Among equals it depends on the fit, so that concurrent fits use different ones."""
        if not threads:
            raise WorkerLost("every worker left the cluster")
        speeds = {address: n_threads * self._speeds.get(address, 1.0) for address, n_threads in threads.items()}
        fastest = sorted(address for address, speed in speeds.items() if speed == max(speeds.values()))
        return fastest[self._workers.number % len(fastest)]

    def _next_settings(self) -> DriverSettings:
        assert self._loader is not None
        self._epoch += 1
        context, parts = self.context.without_rows(), list(self._loader.parts)
        return DriverSettings(self._epoch, context, self._options.for_driver(), parts, self._speeds)

    def _repair(self, repair: Repair) -> None:
        assert self._loader is not None
        self._note_loss(repair.cause)
        with suppress(WorkerLost):  # The driver will find out, and ask again.
            self._join()
            self._loader.load(repair.missing, self._joined, is_first_reading=False)

    def _drop_driver(self, cause: str) -> None:
        self._note_loss(cause)
        self._driver, self._joined, self._earlier_exchanges = None, {}, self.report.exchanges
        self._items.clear()
        self._due = None
        with suppress(WorkerLost):
            self._join()

    def _note_loss(self, cause: str) -> None:
        if cause:
            logger.info("Recovering, because %s.", cause)
            self.report.recoveries += 1

    def close(self) -> None:
        self._loader = self._make_job = None  # Through these, a reference cycle would keep the user's futures alive.
        self.report.workers = self._workers.close()
