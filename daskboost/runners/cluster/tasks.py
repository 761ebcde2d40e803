"""What the caller and the driver have workers run through Dask itself, as tasks or by `Client.run`."""

import asyncio
import time
from typing import Any

from distributed import get_worker, secede

from daskboost.data.block import Block
from daskboost.model.report import WorkerReport
from daskboost.runners.cluster.registry import close_session, open_session
from daskboost.runners.cluster.session import Inventory
from daskboost.runners.cluster.transport import Payload
from daskboost.runtime.dask_internals import cancellation_check, is_closing
from daskboost.runtime.errors import WorkerLost

_DRIVER_END_SECONDS = 0.25  # One that is in the middle of a long step ends by itself afterwards.
_IDLE_SECONDS = 1.0  # A worker that was silent hears of its old task's end just as the caller takes it back.


def can_open(payload: Payload) -> bool:
    try:
        payload.open()
    except Exception:
        return False
    return True


def join_fit(fit_id: str, settings: Payload, dask_worker: Any) -> Inventory:
    return open_session(dask_worker, fit_id, settings).inventory()


async def leave_fit(fit_id: str, dask_worker: Any) -> WorkerReport | None:
    session = close_session(dask_worker, fit_id, for_good=True)
    if session and session.mailbox:  # The driver has connections to close, which the cluster may be about to drop.
        await asyncio.wait([asyncio.wrap_future(session.mailbox.driver_ended)], timeout=_DRIVER_END_SECONDS)
    return session.final_report if session else None


def keepalive(fit_id: str, settings: Payload) -> None:
    """Last as long as the fit, outside the task slots.

    An adaptive cluster spares a worker that runs such a task. And when a client dies the scheduler cancels its tasks,
    which is how the worker learns that it should free the shards.
    """
    worker = get_worker()
    try:
        session = open_session(worker, fit_id, settings)
    except WorkerLost:  # The fit ended before this task had its turn.
        return
    claim = session.claim = object()
    is_cancelled = cancellation_check(worker)
    secede()
    while not session.closed.wait(0.25) and session.claim is claim:
        is_idle = time.monotonic() - session.last_used > _IDLE_SECONDS
        if (is_cancelled() and is_idle) or is_closing(worker):
            close_session(worker, fit_id)


def keep_blocks(fit_id: str, settings: Payload, data_set: int, blocks: list[Block]) -> None:
    open_session(get_worker(), fit_id, settings).add(data_set, blocks)
