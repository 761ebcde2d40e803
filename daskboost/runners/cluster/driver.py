"""The thread on a worker that drives a fit, and the two calls by which the caller starts and follows it."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

from daskboost.runners.base import Job
from daskboost.runners.cluster.graph import GraphRunner
from daskboost.runners.cluster.mailbox import Dismissed, Item, Mailbox, Poll, Polled, StepResult
from daskboost.runners.cluster.runner import ClusterRunner, DriverSettings, ResidentRunner
from daskboost.runners.cluster.session import WorkerSession
from daskboost.runners.cluster.transport import Reply
from daskboost.runtime.errors import WorkerLost


def start_driver(session: WorkerSession, poll: Poll, settings: DriverSettings, job: Job) -> Polled:
    """Start a driver, and answer its first poll, which saves a distant caller a round trip."""
    context = replace(settings.context, budget=session.store.budget, n_threads=session.store.n_threads)
    mailbox = Mailbox(poll.workers, lambda: session.has_ended or session.serial.epoch > settings.epoch)
    kind = GraphRunner if settings.options.runner == "graph" else ResidentRunner
    session.mailbox = mailbox
    mailbox.driver_ended = session.threads.submit(_drive, kind(context, settings, session, mailbox), job)
    return poll_driver(session, poll)


def poll_driver(session: WorkerSession, poll: Poll) -> Polled:
    if session.mailbox is None:  # The session has been closed and opened again.
        raise WorkerLost.emptied(session.worker.address)
    polled = session.mailbox.poll(poll)
    session.check_open()
    return polled


def _drive(runner: ClusterRunner, job: Job) -> None:
    """Do the job, and between its items the caller's steps, which may still come after it has ended or failed."""

    def load_and_work() -> Iterator[Any]:
        runner.load(lambda n_rows: None)
        yield from job(runner)

    mailbox, items = runner.mailbox, load_and_work()
    with runner, suppress(Dismissed):
        while True:
            step = mailbox.next_order()
            try:
                reply = Reply(runner.run(step) if step else next(items))
            except StopIteration:
                mailbox.end_job()
                continue
            except Dismissed:
                raise
            except BaseException as error:  # The caller would wait for ever if a user's function ended this thread.
                reply = runner.session.error_reply(error)
            mailbox.post(StepResult(reply) if step else Item(reply))
