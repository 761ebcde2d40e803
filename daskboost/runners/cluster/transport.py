"""What the driver and the workers send each other, over Dask's own connections."""

import asyncio
import pickle
import traceback
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, Concatenate, NamedTuple, ParamSpec, Self, TypeVar

import cloudpickle
import numpy as np
from dask.sizeof import sizeof
from distributed.protocol import dask_deserialize, dask_serialize, to_serialize

from daskboost.runtime.dask_internals import call_handler, event_loop, relay_to_handler
from daskboost.runtime.errors import WorkerLost
from daskboost.shards.step import Step

CALL, CONNECT = "daskboost_call", "daskboost_connect"  # The two handlers that a worker gains.
FAN_IN = 4  # The most results that arrive at one place for one merge.

# Smaller arrays are copied into the pickle, since a frame of their own costs more than the copy.
LEAST_FRAME_BYTES = 2**16

P = ParamSpec("P")
T = TypeVar("T")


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


class Request(NamedTuple):
    """A step, with the journal entries that some worker has yet to see."""

    serial: int  # Rises with every attempt, so that a worker can refuse one that was given up.
    step: Step
    journal_start: int
    entries: list[Any]


class Reply(NamedTuple):
    value: Any = None
    bytes_moved: int = 0  # Between workers, to make the value.
    error: BaseException | None = None


def error_reply(error: Exception, address: str) -> Payload:
    """Return a reply that raises the error where it is opened, with the worker's traceback as a note."""
    note = f"On the worker at {address}:\n{''.join(traceback.format_exception(error))}"
    try:
        copy = Payload.of(error).open()
    except Exception:  # Not every exception survives pickling.
        copy = RuntimeError(repr(error))
    copy.add_note(note)
    return Payload.of(Reply(error=copy))


def open_reply(payload: Payload) -> Reply:
    reply = payload.open()
    if reply.error is not None:
        raise reply.error
    return reply


def merge_replies(step: Step, replies: Sequence[Payload], bytes_moved: int) -> Reply:
    """Return one reply from several, which took `bytes_moved` to bring together."""
    opened = [open_reply(reply) for reply in replies]
    values = [reply.value for reply in opened]
    value = step.merge(values) if len(values) > 1 else values[0]
    return Reply(value, bytes_moved + sum(reply.bytes_moved for reply in opened))


class WorkerRPC:
    """Calls one fit's sessions on other workers. `node`, the client or a worker, keeps the connections open."""

    def __init__(self, fit_id: str, node: Any, relays: bool = False) -> None:
        """A client that `relays` calls through its scheduler, except to workers that `probe` has reached."""
        self.fit_id, self.node, self._relays = fit_id, node, relays
        self._direct: set[str] = set()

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

    async def call(
        self, address: str, method: Callable[Concatenate[Any, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        """Return the result of a method of `WorkerSession`, called on the worker's session."""
        payload = to_serialize(Payload.of((method, args, kwargs)))
        send = call_handler if self.reaches(address) else relay_to_handler
        try:
            reply = await send(self.node, address, CALL, fit_id=self.fit_id, payload=payload)
        except OSError as error:
            raise WorkerLost.unreachable(address, error) from None
        if reply is None:
            raise WorkerLost.emptied(address)
        return open_reply(reply["payload"]).value


async def all_of(function: Callable[[Any], Awaitable[Any]], items: Any) -> list[Any]:
    """Await `function(item)` for all items at once. If one fails, the others are cancelled."""
    tasks = [asyncio.ensure_future(function(item)) for item in items]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
