"""What the caller and a driver on a worker tell each other.

A worker cannot call a client, so the caller polls. Each poll brings the driver the workers that it may use, and takes
away what it has posted. The driver does not wait for the caller to deal with a round, but stays only a little ahead.
"""

import threading
import time
from collections.abc import Callable, Collection
from concurrent.futures import Future
from typing import Any, NamedTuple

from daskboost.model.report import Report
from daskboost.runners.cluster.transport import Reply
from daskboost.runtime.errors import WorkerLost
from daskboost.runtime.monitor import POLL_SECONDS
from daskboost.shards.step import Step
from daskboost.shards.store import RowRange

_LONGEST_POLL_SECONDS = 0.5  # So that the driver soon hears of a worker that has come or gone.


class Poll(NamedTuple):
    workers: dict[str, int]  # The threads of each worker that has a session.
    wants_items: bool  # Whether the caller waits for the job's next item.
    lead_seconds: float  # How long after this poll the job may go on; 0 if not at all.
    batch_seconds: float  # How long the poll waits for more items after the first.
    step: Step | None  # To be run between two of the job's items.
    is_repaired: bool  # Whether the caller has done what the last `Repair` asked for.


class Item(NamedTuple):
    """What the job has yielded or raised."""

    reply: Reply


class StepResult(NamedTuple):
    reply: Reply


class Repair(NamedTuple):
    """The driver waits until the caller has looked at the cluster afresh, and has loaded these parts on it."""

    missing: list[RowRange]
    cause: str = ""  # If a worker has been lost.


News = Item | StepResult | Repair


class Polled(NamedTuple):
    """The answer to a poll."""

    news: list[News]
    report: Report  # As far as the driver knows it.
    speeds: dict[str, float]  # The factors of the workers that have proved slow.


class Dismissed(Exception):
    """The driver has to end, since the fit is over or has another driver."""


class Mailbox:
    """The driver's thread and the caller's polls meet here."""

    def __init__(self, workers: dict[str, int], is_dismissed: Callable[[], bool]) -> None:
        self.workers, self._is_dismissed = workers, is_dismissed
        self.report, self.speeds = Report(""), dict[str, float]()  # The driver's runner puts its own here.
        self.driver_ended: Future[None] = Future()
        self._changed = threading.Condition()
        self._news: list[News] = []
        self._step: Step | None = None
        self._is_repaired = self._is_awaited = self._job_has_ended = False
        self._lead_seconds = self._polled_at = 0.0

    def poll(self, poll: Poll) -> Polled:
        """Take the caller's word, and return what has been posted, which may be nothing if it takes long."""
        began = time.monotonic()
        with self._changed:
            self.workers, self._lead_seconds, self._is_awaited = poll.workers, poll.lead_seconds, poll.wants_items
            self._step, self._is_repaired = poll.step or self._step, poll.is_repaired or self._is_repaired
            self._changed.notify_all()
            self._changed.wait_for(self._is_urgent, poll.batch_seconds)
            self._changed.wait_for(lambda: self._news, began + _LONGEST_POLL_SECONDS - time.monotonic())
            news, self._news = self._news, []
            self._is_awaited, self._polled_at = False, time.monotonic()
            self._changed.notify_all()
        return Polled(news, self.report, self.speeds)

    def _is_urgent(self) -> bool:
        return bool(self._news) and (self._job_has_ended or not isinstance(self._news[-1], Item))

    def post(self, news: News) -> None:
        with self._changed:
            self._news.append(news)
            self._changed.notify_all()

    def wake(self) -> None:
        """Have a waiting driver see at once that it has been dismissed."""
        with self._changed:
            self._changed.notify_all()

    def end_job(self) -> None:
        with self._changed:
            self._job_has_ended = True
            self._changed.notify_all()

    def next_order(self) -> Step | None:
        """Wait until there is a step of the caller's to run, and return it, or until the job may go on."""
        with self._changed:
            self._wait(lambda: self._step or self._job_may_go_on())
            step, self._step = self._step, None
        return step

    def _job_may_go_on(self) -> bool:
        if self._job_has_ended:
            return False
        if not self._lead_seconds:
            return self._is_awaited and not self._news
        return self._is_awaited or not self._news or time.monotonic() < self._polled_at + self._lead_seconds

    def ask(self, repair: Repair) -> None:
        with self._changed:
            self._is_repaired = False
            self.post(repair)
            self._wait(lambda: self._is_repaired)

    def _wait(self, condition: Callable[[], Any]) -> None:
        self.check()
        while not condition():
            self._changed.wait(POLL_SECONDS)
            self.check()

    def check(self, needs: Collection[str] = ()) -> None:
        """Raise if the driver has to end, or one of the given workers is gone."""
        if self._is_dismissed():
            raise Dismissed
        for address in needs:
            if address not in self.workers:
                raise WorkerLost.left(address)
