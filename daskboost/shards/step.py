"""A step is one request from the driver to the shards. Its context is what it sees where it runs."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, Literal, NamedTuple, Protocol

from daskboost.runtime.threads import run_in_threads
from daskboost.shards.journal import Journal
from daskboost.shards.row_state import TRAINING_SET
from daskboost.shards.shard import Shard
from daskboost.shards.store import Buffers, RowRange, ShardStore, row_range_of, voter_of


class Rank(NamedTuple):
    """A process's place among those that take part in a fit."""

    number: int = 0
    n_processes: int = 1


Frames = Sequence[memoryview]  # Of bytes.


class Peers(Protocol):
    """The workers that run a step together. All of them must make the same calls in the same order."""

    rank: Rank

    def reduce_scatter(self, pack: Callable[[range], Frames], add: Callable[[range, Frames], None]) -> None:
        """Leave each worker with the sum over all workers of the share of some data that has its rank.

        `pack` gives this worker's sums so far of a run of shares, and `add` adds to them what another has packed.
        """

    def all_reduce(self, pack: Callable[[], Frames], add: Callable[[Frames], None]) -> None:
        """Have each worker `add` what all others `pack`, which includes all that they have added so far."""

    def overlap(self, work: Callable[[], Any], transfer: Callable[[], Any]) -> None:
        """Do some work while another thread makes one of the calls above."""


class StepContext:
    """Some shards of one data set, in row order, with threads and buffers to work on them."""

    def __init__(
        self,
        store: ShardStore,
        row_ranges: Sequence[RowRange],
        journal: Journal,
        buffers: Buffers,
        n_threads: int,
        rank: Rank = Rank(),  # noqa: B008
        peers: Peers | None = None,
    ) -> None:
        self.config, self.journal, self.n_threads, self.rank = store.config, journal, n_threads, rank
        self.peers = peers
        self.n_rows = sum(row_range.n_rows for row_range in row_ranges)
        self.shards = [store.shards[row_range] for row_range in row_ranges]
        self._store, self._row_ranges, self._buffers = store, row_ranges, buffers

    @property
    def in_memory(self) -> list[Shard]:
        """The shards, if all of them can be used without `map`, and else none."""
        pages = self._store.pages
        return [] if pages and any(row_range in pages for row_range in self._row_ranges) else self.shards

    def map(self, function: Callable[[Shard, int], Any]) -> list[Any]:
        """Call ``function(shard, thread)`` on each shard, paged in for the call. Calls at once differ in `thread`."""
        if self.in_memory and min(self.n_threads, len(self.shards)) <= 1:
            return [function(shard, 0) for shard in self.shards]
        return self._map(lambda group, thread: function(group[0], thread), [[shard] for shard in self.shards])

    def map_groups(self, function: Callable[[list[Shard], int], Any]) -> list[Any]:
        """Do as `map` does, but with as many shards in each call as a thread may have paged in."""
        groups: list[list[Shard]] = []
        room = 0
        for shard in self.shards:
            if shard.n_bytes > room:
                groups.append([])
                room = self._store.budget.shard_bytes(self._store.n_threads)
            groups[-1].append(shard)
            room -= shard.n_bytes
        return self._map(function, groups)

    def _map(self, function: Callable[[list[Shard], int], Any], groups: list[list[Shard]]) -> list[Any]:
        n_threads, in_memory = min(self.n_threads, len(groups)), self.in_memory
        idle = list(reversed(range(n_threads)))

        def call(position: int) -> Any:
            thread = idle.pop()
            try:
                if in_memory:
                    return function(groups[position], thread)
                for shard in groups[(position + n_threads) % len(groups)]:
                    self._read_ahead(shard)
                with ExitStack() as paged_in:
                    for shard in groups[position]:
                        paged_in.enter_context(self._store.paged_in(shard))
                    return function(groups[position], thread)
            finally:
                idle.append(thread)

        return run_in_threads(call, range(len(groups)), n_threads)

    def _read_ahead(self, shard: Shard) -> None:
        if page := self._store.pages.get(row_range_of(shard)):
            self._store.scratch.read_ahead(page)

    def by_voter(self) -> list["StepContext"]:
        """Return a context for each voter that has rows here."""
        voters = itertools.groupby(self._row_ranges, lambda row_range: voter_of(row_range, self._store.voter_edges))
        return [
            StepContext(self._store, list(row_ranges), self.journal, self._buffers, self.n_threads, self.rank)
            for _, row_ranges in voters
        ]

    def buffer(self, name: Any, make: Callable[[], Any]) -> Any:
        """Return the scratch object that an earlier step left under this name, or else ``make()``."""
        if name not in self._buffers:
            self._buffers[name] = make()
        return self._buffers[name]

    @contextmanager
    def cached(self, make: Callable[[int], Any]) -> Iterator[Any]:
        """Lend what earlier steps kept about these very shards, or else ``make(the bytes that it may hold)``.

        It is forgotten after an error, or when a shard leaves the store.
        """
        store = self._store
        voter = voter_of(self._row_ranges[0], store.voter_edges)
        shards, cache = store.caches.pop(voter, (None, None))
        if shards != self.shards:
            training = [row_range for row_range in list(store.shards) if row_range.data_set == TRAINING_SET]
            cache = make(store.budget.pool_bytes // len({voter_of(some, store.voter_edges) for some in training}))
        yield cache
        store.caches[voter] = self.shards, cache


class Step(ABC):
    """A step is small, can be pickled, and is safe to run twice.

    Row state is a cache: a shard brings itself up to date from the journal and the step, whatever it last saw.
    """

    data_set: int = TRAINING_SET
    carries_functions = True  # Without any, it and its result can be pickled several times as fast.

    # Which shards one call of `run` must see together:
    # "any": whichever suit the runner, each shard once.
    # "voter": all shards of one or more voters, each voter once.
    # "all": every shard, once in each process, which takes its own share of the work by the context's rank.
    # "peers": all that a worker owns, on all workers at once, which may then use the context's `peers`.
    scope: Literal["any", "voter", "all", "peers"] = "any"

    @abstractmethod
    def run(self, context: StepContext) -> Any:
        """Return the result for the context's shards. It may lie in the context's buffers, until the next step."""

    def export(self, result: Any) -> Any:
        """Make a result compact, for sending. It may still use the buffers. The driver takes either form."""
        return result

    @abstractmethod
    def merge(self, results: list[Any]) -> Any:
        """Combine results, exported or not, into another, in any order and grouping, without changing them."""
