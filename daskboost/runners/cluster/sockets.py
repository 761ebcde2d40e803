"""Dask's connections, used by the threads that do the work.

With two workers on one machine, a tiny step takes 3 ms through Dask's event loops and serialisers, and 0.5 ms here.
Dask makes and secures a TCP or TLS connection, and each end then takes its socket away from the event loop.
"""

import selectors
import socket
import ssl
import struct
import weakref
from collections import deque
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from typing import Any, Self

import numpy as np

from daskboost.runners.cluster.transport import CONNECT, LEAST_FRAME_BYTES, Traffic, WorkerRPC
from daskboost.runtime.dask_internals import connect_to_handler, take_socket
from daskboost.runtime.errors import WorkerLost
from daskboost.runtime.monitor import POLL_SECONDS, wait_for

Check = Callable[[], Any]  # Called now and then during a wait, which it can end by raising.


def has_socket(address: str) -> bool:
    return address.startswith(("tcp://", "tls://"))


class FramedSocket:
    """The socket of a Dask connection, which carries lists of frames: their number, their sizes, their bytes.

    Writing never blocks, so that two ends can write to each other at once. What did not fit is sent during `read` and
    `flush`.
    """

    def __init__(self, comm: Any, traffic: Traffic) -> None:
        """Call this on the connection's event loop, which stops watching it."""
        self._socket, self._close = take_socket(comm)
        if hasattr(socket, "TCP_USER_TIMEOUT"):
            # Dask has the system drop a connection whose data lies unread for 30 s, as it does while a worker lags.
            self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 0)
        self.closed: Future[None] = Future()
        self._traffic = traffic
        self._unsent: deque[memoryview] = deque()
        self._buffer = memoryview(b"")
        self._lent: Callable[[], np.ndarray | None] = lambda: None

    @classmethod
    def connect(cls, rpc: WorkerRPC, address: str, check: Check, peer: Any = None) -> Self:
        """Connect to a worker's session, as its parent in the tree or else as the `peer` of this name."""

        async def connect() -> Self:
            try:
                comm, has_session = await connect_to_handler(rpc.node, address, CONNECT, fit_id=rpc.fit_id, peer=peer)
                if has_session:
                    return cls(comm, rpc.traffic)
            except OSError as error:
                raise WorkerLost.unreachable(address, error) from None
            comm.abort()
            raise WorkerLost.emptied(address)

        return wait_for(rpc.start(connect()), check)

    def write(self, frames: Sequence[memoryview]) -> None:
        """Start sending frames of bytes, which must not change until they have been flushed."""
        header = struct.pack(f"={1 + len(frames)}Q", len(frames), *(frame.nbytes for frame in frames))
        n_small = next((n for n, frame in enumerate(frames) if frame.nbytes >= LEAST_FRAME_BYTES), len(frames))
        self._unsent.append(memoryview(b"".join([header, *frames[:n_small]])))
        self._unsent.extend(filter(None, frames[n_small:]))
        self._push()

    def _push(self) -> None:
        while self._unsent and (n_sent := self._transfer(self._socket.send, self._unsent[0])):
            self._traffic.sent += n_sent
            if rest := self._unsent.popleft()[n_sent:]:
                self._unsent.appendleft(rest)

    def read(self, check: Check, writers: Collection[FramedSocket] = ()) -> list[memoryview]:
        """Return the next frames. While it waits, `writers` go on sending."""
        [n_frames] = self._read(8, check, writers).cast("Q")
        return [self._read(size, check, writers) for size in self._read(8 * n_frames, check, writers).cast("Q")]

    def _read(self, n_bytes: int, check: Check, writers: Collection[FramedSocket]) -> memoryview:
        frame = (self._large_buffer(n_bytes) if n_bytes >= LEAST_FRAME_BYTES else np.empty(n_bytes, np.uint8)).data
        rest = frame
        while rest:
            if n_read := self._transfer(self._socket.recv_into, rest):
                rest = rest[n_read:]
            else:
                self._wait(self, writers, check)
        self._traffic.received += n_bytes
        return frame

    def _large_buffer(self, n_bytes: int) -> np.ndarray:
        """Return the last one again, unless it is still in use: faulting in fresh pages costs more than the read."""
        if len(self._buffer) < n_bytes or self._lent() is not None:
            self._buffer = np.empty(n_bytes, np.uint8).data
        lent = np.frombuffer(self._buffer, np.uint8, n_bytes)
        self._lent = weakref.ref(lent)
        return lent

    @classmethod
    def flush(cls, writers: Collection[FramedSocket], check: Check) -> None:
        """Wait until the system has taken all that these sockets have to send."""
        while any(writer._unsent for writer in writers):
            cls._wait(None, writers, check)

    @staticmethod
    def _wait(reader: FramedSocket | None, writers: Collection[FramedSocket], check: Check) -> None:
        events = {writer._socket: selectors.EVENT_WRITE for writer in writers if writer._unsent}
        if reader:
            events[reader._socket] = events.get(reader._socket, 0) | selectors.EVENT_READ
        with selectors.DefaultSelector() as selector:
            try:
                for watched, mask in events.items():
                    selector.register(watched, mask)
            except OSError, ValueError:
                raise WorkerLost("a connection to a worker was closed") from None
            if not selector.select(POLL_SECONDS):
                check()
        for writer in writers:
            writer._push()

    @staticmethod
    def _transfer(move: Callable[[memoryview], int], data: memoryview) -> int:
        """Return the number of bytes that could be moved without waiting."""
        try:
            n_moved = move(data)
        except BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError:
            return 0
        except OSError as error:
            raise WorkerLost(f"a connection to a worker broke ({error})") from None
        if not n_moved:
            raise WorkerLost("a worker closed its connection")
        return n_moved

    def close(self) -> None:
        with suppress(RuntimeError):  # The loop has ended, and closed its connections.
            self._close()
        with suppress(InvalidStateError):
            self.closed.set_result(None)
