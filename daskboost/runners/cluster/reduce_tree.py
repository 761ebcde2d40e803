"""How a step travels down a tree of workers, and its results back up.

With two workers on one machine, a tiny step takes 3 ms through Dask's event loops and serialisers, and 0.5 ms here.
Where a connection is TCP or TLS, Dask makes and secures it, and the two threads that do the work then use its socket
themselves. Any other connection, and a relay through the scheduler, goes by ordinary calls.
"""

import struct
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from typing import Any

import numpy as np

from daskboost.runners.cluster.transport import (
    CONNECT,
    FAN_IN,
    LEAST_FRAME_BYTES,
    Payload,
    WorkerRPC,
)
from daskboost.runtime.dask_internals import connect_to_handler, take_socket
from daskboost.runtime.errors import WorkerLost
from daskboost.runtime.monitor import POLL_SECONDS, wait_for

Check = Callable[[], Any]  # Called now and then during a wait, which it can end by raising.


class FramedSocket:
    """The socket of a Dask connection, which carries lists of frames: their number, their sizes, their bytes."""

    def __init__(self, comm: Any) -> None:
        """Call this on the connection's event loop, which stops watching it."""
        self._socket, self._close = take_socket(comm)
        self._socket.settimeout(POLL_SECONDS)
        self._buffer = memoryview(b"")
        self._lent: Callable[[], np.ndarray | None] = lambda: None

    def write(self, frames: Sequence[memoryview], check: Check) -> None:
        header = struct.pack(f"={1 + len(frames)}Q", len(frames), *(frame.nbytes for frame in frames))
        n_small = next((n for n, frame in enumerate(frames) if frame.nbytes >= LEAST_FRAME_BYTES), len(frames))
        for data in [memoryview(b"".join([header, *frames[:n_small]])), *frames[n_small:]]:
            self._transfer(self._socket.send, data, check)

    def read(self, check: Check) -> list[memoryview]:
        [n_frames] = self._read(8, check).cast("Q")
        return [self._read(size, check) for size in self._read(8 * n_frames, check).cast("Q")]

    def _read(self, n_bytes: int, check: Check) -> memoryview:
        frame = (self._large_buffer(n_bytes) if n_bytes >= LEAST_FRAME_BYTES else np.empty(n_bytes, np.uint8)).data
        self._transfer(self._socket.recv_into, frame, check)
        return frame

    def _large_buffer(self, n_bytes: int) -> np.ndarray:
        """Return the last one again, unless it is still in use: faulting in fresh pages costs more than the read."""
        if len(self._buffer) < n_bytes or self._lent() is not None:
            self._buffer = np.empty(n_bytes, np.uint8).data
        lent = np.frombuffer(self._buffer, np.uint8, n_bytes)
        self._lent = weakref.ref(lent)
        return lent

    def _transfer(self, move: Callable[[memoryview], int], rest: memoryview, check: Check) -> None:
        while rest:
            try:
                n_moved = move(rest)
            except OSError as error:
                if not isinstance(error, TimeoutError) or error.errno is not None:
                    raise WorkerLost(f"a connection to a worker broke ({error})") from None
                check()
                continue
            if not n_moved:
                raise WorkerLost("a worker closed its connection")
            rest = rest[n_moved:]

    def close(self) -> None:
        with suppress(RuntimeError):  # The loop has ended, and closed its connections.
            self._close()


def serve(socket: FramedSocket, answer: Callable[[Payload, list[str]], Payload], check: Check) -> None:
    """Answer the requests of the parent in the tree, until it hangs up."""
    with suppress(WorkerLost):
        while True:
            descendants, *frames = socket.read(check)
            socket.write(answer(Payload(frames), str(descendants, "utf-8").splitlines()).frames, check)


class ChildConnections:
    """One process's connections to its at most FAN_IN children, each of which passes a step on to its own."""

    def __init__(self, rpc: WorkerRPC, answer: Callable[..., Payload], keeps_sockets: bool = True) -> None:
        """`answer` is the session's method to call on a child to which there is no socket."""
        self._rpc, self._answer, self._keeps_sockets = rpc, answer, keeps_sockets
        self._sockets: dict[str, FramedSocket] = {}

    def exchange(
        self, request: Payload, addresses: Sequence[str], check: Check, own_work: Callable[[], Payload] | None = None
    ) -> list[Payload]:
        """Return the reply of each child, after that of `own_work`, which is done while they work."""
        n_children = min(FAN_IN, len(addresses))
        pending: list[FramedSocket | Future] = []
        try:
            for child in range(n_children):
                start, stop = (len(addresses) * edge // n_children for edge in (child, child + 1))
                pending.append(self._send(request, addresses[start], addresses[start + 1 : stop], check))
            replies = [own_work()] if own_work else []
            for connection in pending:
                replies.append(
                    Payload(connection.read(check))
                    if isinstance(connection, FramedSocket)
                    else wait_for(connection, check)
                )
            return replies
        except BaseException:
            for connection in pending:
                if isinstance(connection, Future):
                    connection.cancel()
            self.close()  # A reply that is still on its way would be taken for the next one.
            raise

    def _send(self, request: Payload, address: str, descendants: Sequence[str], check: Check) -> FramedSocket | Future:
        rpc = self._rpc
        if address not in self._sockets:
            if not (self._keeps_sockets and rpc.reaches(address) and address.startswith(("tcp://", "tls://"))):
                return rpc.start(rpc.call(address, self._answer, request, descendants))
            self._sockets[address] = wait_for(rpc.start(self._connect(address)), check)
        self._sockets[address].write([memoryview("\n".join(descendants).encode()), *request.frames], check)
        return self._sockets[address]

    async def _connect(self, address: str) -> FramedSocket:
        try:
            comm, has_session = await connect_to_handler(self._rpc.node, address, CONNECT, fit_id=self._rpc.fit_id)
            if has_session:
                return FramedSocket(comm)
        except OSError as error:
            raise WorkerLost.unreachable(address, error) from None
        comm.abort()
        raise WorkerLost.emptied(address)

    def close(self) -> None:
        while self._sockets:
            self._sockets.popitem()[1].close()
