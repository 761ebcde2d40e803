"""The sessions that are open in a worker's process: opening them, routing messages to them, and closing them."""

import asyncio
import threading
import time
from collections import deque
from typing import Any

from distributed.protocol import to_serialize

from daskboost.runners.cluster.session import WorkerSession
from daskboost.runners.cluster.sockets import FramedSocket
from daskboost.runners.cluster.transport import CALL, CONNECT, Payload, Reply
from daskboost.runtime.dask_internals import add_handlers, event_loop, no_reply
from daskboost.runtime.errors import WorkerLost

_UNCLAIMED_SECONDS = 60  # How long an unused session waits for the `keepalive` task that ties it to its client.

_sessions: dict[tuple[str, str], WorkerSession] = {}  # By worker and fit: workers may share a process.
_finished: deque[tuple[str, str]] = deque(maxlen=256)  # So that a late task does not bring a fit back.
_lock = threading.Lock()


def find_session(worker: Any, fit_id: str) -> WorkerSession:
    session = _sessions.get((worker.id, fit_id))
    if session is None:
        raise WorkerLost.emptied(worker.address)
    session.last_used = time.monotonic()
    return session


def open_session(worker: Any, fit_id: str, settings: Payload) -> WorkerSession:
    """Return the fit's session on a worker, which is made if the fit is new to it."""
    key = worker.id, fit_id
    with _lock:
        if key not in _sessions and key not in _finished:
            _sessions[key] = WorkerSession(worker, fit_id, settings.open())
            _add_handlers(worker)
            event_loop(worker).call_soon_threadsafe(_close_if_abandoned, worker, fit_id)
    return find_session(worker, fit_id)


def close_session(worker: Any, fit_id: str, for_good: bool = False) -> WorkerSession | None:
    """Free the fit's shards on a worker. Unless that is `for_good`, the caller may open the session again."""
    with _lock:
        if for_good:
            _finished.append((worker.id, fit_id))
        session = _sessions.pop((worker.id, fit_id), None)
    if session:
        session.close()
    return session


def _close_if_abandoned(worker: Any, fit_id: str) -> None:
    session = _sessions.get((worker.id, fit_id))
    if session is None or session.claim:
        return
    if time.monotonic() - session.last_used > _UNCLAIMED_SECONDS:
        close_session(worker, fit_id)
    else:
        event_loop(worker).call_later(5, _close_if_abandoned, worker, fit_id)


def _add_handlers(worker: Any) -> None:
    """Both answer None for a fit that is not here. They run on the event loop, so they hand all work to threads."""

    async def call(fit_id: str, payload: Payload) -> dict | None:
        def work() -> Payload:
            method, args, kwargs = payload.open()
            return Payload.of(Reply(method(session, *args, **kwargs)))

        if (worker.id, fit_id) not in _sessions:
            return None
        session = find_session(worker, fit_id)
        try:
            reply = await asyncio.wrap_future(session.threads.submit(work))
        except Exception as error:
            reply = Payload.of(session.error_reply(error))
        session.rpc.traffic.received += payload.nbytes
        session.rpc.traffic.sent += reply.nbytes
        return {"payload": to_serialize(reply)}

    async def connect(comm: Any, fit_id: str, peer: tuple[int, ...] | None) -> Any:
        if (session := _sessions.get((worker.id, fit_id))) is None:
            return None
        await comm.write(True)
        try:
            socket = FramedSocket(comm, session.rpc.traffic)
            if peer is None:
                await asyncio.wrap_future(session.threads.submit(session.serve, socket))
            elif (arrival := session.arrival(tuple(peer))).set_running_or_notify_cancel():
                arrival.set_result(socket)
                await asyncio.wrap_future(socket.closed)
        finally:
            comm.abort()
        return no_reply()

    add_handlers(worker, {CALL: call, CONNECT: connect})
