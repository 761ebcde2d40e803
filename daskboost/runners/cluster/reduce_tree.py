"""How a step travels down a tree of workers, and its results back up."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress

from daskboost.runners.base import FAN_IN
from daskboost.runners.cluster.sockets import Check, FramedSocket, has_socket
from daskboost.runners.cluster.transport import Payload, Reply, WorkerRPC
from daskboost.runtime.errors import WorkerLost
from daskboost.runtime.monitor import wait_for


def subtrees[S: (range, Sequence[str])](members: S) -> list[S]:
    """Divide some workers into at most FAN_IN even runs."""
    n_runs = min(FAN_IN, len(members))
    return [members[len(members) * k // n_runs : len(members) * (k + 1) // n_runs] for k in range(n_runs)]


def serve(socket: FramedSocket, answer: Callable[[Payload, list[str]], Payload], check: Check) -> None:
    """Answer the requests of the parent in the tree, until it hangs up."""
    with suppress(WorkerLost):
        while True:
            descendants, *frames = socket.read(check)
            socket.write(answer(Payload(frames), str(descendants, "utf-8").splitlines()).frames)
            socket.flush([socket], check)


class ChildConnections:
    """One process's connections to its at most FAN_IN children, each of which passes a step on to its own."""

    def __init__(self, rpc: WorkerRPC, answer: Callable[..., Payload], keeps_sockets: bool = True) -> None:
        """`answer` is the session's method to call on a child to which there is no socket."""
        self._rpc, self._answer, self._keeps_sockets = rpc, answer, keeps_sockets
        self._sockets: dict[str, FramedSocket] = {}

    def exchange(
        self, request: Payload, addresses: Sequence[str], check: Check, own_work: Callable[[], Reply] | None
    ) -> list[Reply]:
        """Return the reply of each child, after that of `own_work`, which is done while they work."""
        pending: list[FramedSocket | Future] = []
        try:
            for child, *descendants in subtrees(addresses):
                pending.append(self._send(request, child, descendants, check))
            FramedSocket.flush(self._sockets.values(), check)
            replies = [own_work()] if own_work else []
            for waiting in pending:
                reply = Payload(waiting.read(check)) if isinstance(waiting, FramedSocket) else wait_for(waiting, check)
                replies.append(reply.open())
            return replies
        except BaseException:
            for waiting in pending:
                if isinstance(waiting, Future):
                    waiting.cancel()
            self.close()  # A reply that is still on its way would be taken for the next one.
            raise

    def _send(self, request: Payload, address: str, descendants: Sequence[str], check: Check) -> FramedSocket | Future:
        if address not in self._sockets:
            if not (self._keeps_sockets and has_socket(address)):
                return self._rpc.start(self._rpc.call(address, self._answer, request, descendants))
            self._sockets[address] = FramedSocket.connect(self._rpc, address, check)
        self._sockets[address].write([memoryview("\n".join(descendants).encode()), *request.frames])
        return self._sockets[address]

    def close(self) -> None:
        while self._sockets:
            self._sockets.popitem()[1].close()
