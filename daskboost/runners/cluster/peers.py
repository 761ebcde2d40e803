"""Reducing among workers during a step, so that what each sends and receives does not grow with their number.

The workers are divided into up to FAN_IN groups, and so are the shares of the data. Each worker sends every other
group's shares to one member of that group. Each group then goes on by itself, until a worker is left with its own
share, summed over all workers. It has sent less than one copy of the data. Gathering takes the same stages backwards.
"""

import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from daskboost.runners.cluster.reduce_tree import subtrees
from daskboost.runners.cluster.sockets import Check, FramedSocket
from daskboost.runtime.threads import run_in_threads
from daskboost.shards.step import Frames, Peers, Rank


class Stage(NamedTuple):
    """One worker's part in one division of its group. Workers and shares go by rank."""

    kept: range  # The shares that it receives.
    targets: dict[int, range]  # The shares that it sends to each of these.
    sources: list[int]


def stages_of(rank: Rank) -> list[Stage]:
    stages, group = [], range(rank.n_processes)
    while len(group) > 1:
        parts = subtrees(group)
        own = next(k for k, part in enumerate(parts) if rank.number in part)
        # Each starts with the group after its own, so that no worker is sent to by all at once.
        group, others = parts[own], parts[own + 1 :] + parts[:own]
        place = group.index(rank.number)
        targets = {part[place % len(part)]: part for part in others}
        sources = [source for part in reversed(others) for source in part[place :: len(group)]]
        stages.append(Stage(group, targets, sources))
    return stages


def partners_of(rank: Rank) -> set[int]:
    return {partner for stage in stages_of(rank) for partner in (*stage.targets, *stage.sources)}


class PeerConnections(Peers):
    """One worker's sockets to its partners. Closing them ends the step on all workers, one after another."""

    def __init__(self, rank: Rank, sockets: dict[int, FramedSocket]) -> None:
        self.rank, self._stages, self._sockets = rank, stages_of(rank), sockets
        self.check: Check = lambda: None  # That of the step in progress.
        self.waited = 0.0  # The seconds that this worker has spent waiting for others.

    def reduce_scatter(self, pack: Callable[[range], Frames], add: Callable[[range, Frames], None]) -> None:
        for kept, targets, sources in self._stages:
            for frames in self._swap({target: pack(shares) for target, shares in targets.items()}, sources):
                add(kept, frames)

    def all_reduce(self, pack: Callable[[], Frames], add: Callable[[Frames], None]) -> None:
        for _, targets, sources in reversed(self._stages):
            for frames in self._swap(dict.fromkeys(sources, pack()), list(targets)):
                add(frames)

    def overlap(self, work: Callable[[], Any], transfer: Callable[[], Any]) -> None:
        def end_of(call: Callable[[], Any]) -> float:
            call()
            return time.perf_counter()

        waited = self.waited
        worked, transferred = run_in_threads(end_of, [work, transfer], 2)
        self.waited = waited + max(0.0, transferred - worked)

    def _swap(self, outgoing: Mapping[int, Frames], sources: Sequence[int]) -> Sequence[Frames]:
        began, writers = time.perf_counter(), [self._sockets[target] for target in outgoing]
        for writer, frames in zip(writers, outgoing.values(), strict=True):
            writer.write(frames)
        incoming = [self._sockets[source].read(self.check, writers) for source in sources]
        FramedSocket.flush(writers, self.check)
        self.waited += time.perf_counter() - began
        return incoming

    def close(self) -> None:
        for socket in self._sockets.values():
            socket.close()
