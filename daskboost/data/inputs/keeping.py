"""Keeping the raw chunks that a pass has read, while they fit the budget, so that later passes need not read them."""

from collections.abc import Iterable
from typing import Any

from dask.sizeof import sizeof
from dask.task_spec import DataNode
from dask.utils import parse_bytes

from daskboost.data.inputs.chunks import Graph

_LEAST_KEPT_SHARE = 1 / 4  # Of the source. Keeping less saves little time, and scatters the heap.


class KeptChunks:
    """They take the half of the budget that histograms will need later, so they have to be released before boosting."""

    def __init__(self, memory_limit: int | str | None) -> None:
        self._memory_limit = memory_limit
        self._wanted: set[Any] = set()
        self._room = self._kept_bytes = self._seen_bytes = 0
        self._nodes: Graph = {}
        self._futures: list[Any] = []

    def want(self, keys: Iterable[Any], free_bytes: int) -> None:
        """Name the chunks, given what the processes that read them have free. A default budget is half of that."""
        self._wanted, self._room = set(keys), free_bytes // 4
        if self._memory_limit is not None:
            self._room = min(self._room, parse_bytes(self._memory_limit) // 2)

    def offer(self, key: Any, chunk: Any) -> None:
        """Take note of a result that this process has computed."""
        if key in self._wanted:
            self._wanted.remove(key)
            self._seen_bytes += (n_bytes := sizeof(chunk))
            if self.is_pointless_for(self._seen_bytes):
                self.release()
            elif self._kept_bytes + n_bytes <= self._room:
                self._nodes[key], self._kept_bytes = DataNode(key, chunk), self._kept_bytes + n_bytes

    def in_place_in(self, graph: Graph) -> Graph:
        """Return a graph in which the chunks that this process has kept take the place of their tasks."""
        return graph | self._nodes if self._nodes else graph

    def is_pointless_for(self, n_bytes: float) -> bool:
        return _LEAST_KEPT_SHARE * n_bytes > self._room

    def has_room_for(self, n_bytes: float) -> bool:
        return n_bytes <= self._room

    def hold_on(self, client: Any, graph: Graph) -> None:
        """Have a cluster keep all chunks. Its scheduler then passes over their tasks in any graph."""
        self._futures = client.get(graph, list(self._wanted), sync=False)

    def release(self) -> None:
        for future in self._futures:
            future.release()
        self._wanted, self._nodes, self._futures = set(), {}, []
