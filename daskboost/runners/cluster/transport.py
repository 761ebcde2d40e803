"""What the driver and the workers send each other, over Dask's own connections."""

import asyncio
import pickle
import traceback
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Concatenate, NamedTuple, Self

import cloudpickle
import numpy as np
from dask.sizeof import sizeof
from distributed.protocol import dask_deserialize, dask_serialize, to_serialize

from daskboost.runtime.dask_internals import call_handler, event_loop, relay_to_handler
from daskboost.runtime.errors import WorkerLost
from daskboost.shards.step import Step

CALL, CONNECT = "daskboost_call", "daskboost_connect"  # The two handlers that a worker gains.
PROBE_BYTES = 2**20  # What bandwidth is measured with. Less would pass a rate limiter in one burst.

# Smaller arrays are copied into the pickle, since a frame of their own costs more than the copy.
LEAST_FRAME_BYTES = 2**16


def probe_rate(seconds: float, latency: float) -> float:
    """Return the bytes a second of a link that took this long for `PROBE_BYTES`. The bound guards against noise."""
    return PROBE_BYTES / max(seconds - latency, seconds / 4)


class Payload:
    """A pickled value, which is passed on unopened and whose large arrays are never copied."""

    def __init__(self, frames: Sequence[Any]) -> None:
        self.frames = [memoryview(frame) for frame in frames]
        self.nbytes = sum(frame.nbytes for frame in self.frames)

    @classmethod
    def of(cls, value: Any, has_functions: bool = True) -> Self:
        buffers: list[memoryview] = []

        def copies(buffer: pickle.PickleBuffer) -> bool:
            if buffer.raw().nbytes < LEAST_FRAME_BYTES:
                return True
            buffers.append(buffer.raw())
            return False

        dumps = cloudpickle.dumps if has_functions else pickle.dumps
        # Dask reads the first mutable frame into one buffer with its headers. If that is this one, arrays stay aligned.
        return cls([bytearray(dumps(value, 5, buffer_callback=copies)), *buffers])

    def open(self) -> Any:
        return pickle.loads(self.frames[0], buffers=self.frames[1:])

    def __reduce__(self) -> tuple:
        # Before Python 3.13 the garbage collector can crash on a cycle that holds a PickleBuffer of a memoryview.
        arrays: list[Any] = [np.frombuffer(frame, np.uint8) for frame in self.frames]
        return Payload, ([pickle.PickleBuffer(array) for array in arrays],)


dask_serialize.register(Payload)(lambda payload: ({}, list(payload.frames)))
dask_deserialize.register(Payload)(lambda header, frames: Payload(frames))
sizeof.register(Payload)(lambda payload: payload.nbytes)


class Serial(NamedTuple):
    """It rises with every attempt at a step and with every driver, so that a worker can refuse what was given up."""

    epoch: int
    number: int


class Request(NamedTuple):
    """A step, with the journal entries that some worker has yet to see."""

    serial: Serial
    step: Step
    journal_start: int
    entries: list[Any]


class Reply(NamedTuple):
    value: Any = None
    busy: tuple[tuple[str, float], ...] = ()  # The address of each worker that made the value, and its seconds.
    error: BaseException | None = None


def error_reply(error: BaseException, address: str) -> Reply:
    """Return a reply that holds a copy of the error, with the worker's traceback as a note."""
    note = f"On the worker at {address}:\n{''.join(traceback.format_exception(error))}"
    try:
        copy = Payload.of(error).open()
    except Exception:  # Not every exception survives pickling.
        copy = RuntimeError(repr(error))
    copy.add_note(note)
    return Reply(error=copy)


def checked(reply: Reply) -> Reply:
    if reply.error is not None:
        raise reply.error
    return reply


def merge_replies(step: Step, replies: Sequence[Reply]) -> Reply:
    """Return one reply from several, or raise their error. A worker that fails makes its peers think it lost."""
    values = [checked(reply).value for reply in sorted(replies, key=lambda reply: isinstance(reply.error, WorkerLost))]
    return Reply(step.merge(values) if len(values) > 1 else values[0], sum((reply.busy for reply in replies), ()))


def exported(step: Step, reply: Reply) -> Payload:
    """Return a reply in the form in which it travels. It may still lie in the step's buffers."""
    return Payload.of(Reply(step.export(reply.value), reply.busy), step.carries_functions)


@dataclass
class Traffic:
    """The bytes of one fit that have left a process, and those that have reached it."""

    sent: int = 0
    received: int = 0


class WorkerRPC:
    """Calls one fit's sessions on other workers. `node`, the client or a worker, keeps the connections open."""

    def __init__(self, fit_id: str, node: Any, relays: bool = False) -> None:
        """A client that `relays` calls through its scheduler, except to workers that `probe` has reached."""
        self.fit_id, self.node, self._relays = fit_id, node, relays
        self._direct: set[str] = set()
        self.traffic = Traffic()

    def reaches(self, address: str) -> bool:
        return not self._relays or address in self._direct

    async def probe(self, address: str) -> None:
        """Find out whether the client can call a worker directly."""
        # Seen from outside the cluster, the address may lead nowhere or to something else.
        with suppress(Exception):
            async with asyncio.timeout(10):
                direct = await call_handler(self.node, address, "identity")
                relayed = await relay_to_handler(self.node, address, "identity")
            if direct["id"] == relayed["id"]:
                self._direct.add(address)

    def start(self, coroutine: Coroutine) -> Future:
        return asyncio.run_coroutine_threadsafe(coroutine, event_loop(self.node))

    async def call[**P, T](
        self, address: str, method: Callable[Concatenate[Any, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        """Return the result of a function that is called with the worker's session, and then these arguments."""
        payload = Payload.of((method, args, kwargs))
        send = call_handler if self.reaches(address) else relay_to_handler
        try:
            reply = await send(self.node, address, CALL, fit_id=self.fit_id, payload=to_serialize(payload))
        except OSError as error:
            raise WorkerLost.unreachable(address, error) from None
        if reply is None:
            raise WorkerLost.emptied(address)
        self.traffic.sent += payload.nbytes
        self.traffic.received += reply["payload"].nbytes
        return checked(reply["payload"].open()).value


async def all_of(function: Callable[[Any], Awaitable[Any]], items: Any) -> list[Any]:
    """Await `function(item)` for all items at once. If one fails, the others are cancelled."""
    tasks = [asyncio.ensure_future(function(item)) for item in items]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
