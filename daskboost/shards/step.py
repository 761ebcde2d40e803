"""A step is one request from the driver to the shards. Its context is what it sees where it runs."""

import copy
import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any, Literal, NamedTuple, Protocol

from daskboost.runtime.threads import run_in_threads
from daskboost.shards.journal import Journal, RoundStart
from daskboost.shards.row_state import TRAINING_SET
from daskboost.shards.shard import Shard
from daskboost.shards.store import Buffers, RowRange, ShardStore, row_range_of, voter_of


class Rank(NamedTuple):
    """A process's place among those that take part in a fit."""

    number: int = 0
    n_processes: int = 1


Frames = Sequence[memoryview]  # Of bytes.
Needs = Callable[[Shard], Collection[str] | None]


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
        self._store, self._buffers = store, buffers
        self._take([store.shards[row_range] for row_range in row_ranges])

    def _take(self, shards: list[Shard]) -> None:
        self.shards, self.n_rows = shards, sum(shard.n_rows for shard in shards)

    def _with(self, shards: list[Shard]) -> StepContext:
        context = copy.copy(self)
        context._take(shards)
        return context

    @property
    def in_memory(self) -> list[Shard]:
        """The shards, if all of them can be used without `map`, and else none."""
        return [] if self._store.pager.n_paged and any(shard.paged for shard in self.shards) else self.shards

    def map(self, function: Callable[[Shard, int], Any], needs: Needs | None = None) -> list[Any]:
        """Call ``function(shard, thread)`` on each shard, paged in for the call, and return the results in any order.

        Calls at once differ in `thread`. `needs` may name the only arrays of a shard that the call will touch.
        """
        if self.in_memory and min(self.n_threads, len(self.shards)) <= 1:
            return [function(shard, 0) for shard in self.shards]

        def call(shard: Shard, thread: int) -> Any:
            with self._paged_in(shard, needs):
                return function(shard, thread)

        return self._map(call, self._in_file_order())

    def map_groups(self, function: Callable[[list[Shard], int], Any], needs: Needs) -> list[Any]:
        """Do as `map` does, but with as many shards in each call as a thread may have paged in."""
        most_bytes = self._store.budget.shard_bytes(self._store.n_threads)
        most_bytes = min(most_bytes, sum(shard.n_bytes for shard in self.shards) // (2 * self.n_threads))
        groups: list[list[Shard]] = []
        room = 0
        for shard in self._in_file_order():
            if shard.n_bytes > room:
                groups.append([])
                room = most_bytes
            groups[-1].append(shard)
            room -= shard.n_bytes

        def call(group: list[Shard], thread: int) -> Any:
            with ExitStack() as paged_in:
                for shard in group:
                    paged_in.enter_context(self._paged_in(shard, needs))
                return function(group, thread)

        return self._map(call, groups)

    def _paged_in(self, shard: Shard, needs: Needs | None) -> AbstractContextManager[None]:
        return self._store.pager.paged_in(shard, needs and needs(shard), shard.is_behind(self.journal))

    def _in_file_order(self) -> list[Shard]:
        """What the system reads ahead of one shard then belongs to the next."""
        return self.shards if self.in_memory else sorted(self.shards, key=lambda s: s.paged.serial if s.paged else 0)

    def _map(self, function: Callable[[Any, int], Any], items: Sequence[Any]) -> list[Any]:
        n_threads = min(self.n_threads, len(items))
        idle = list(reversed(range(n_threads)))
        self._store.pager.begin_pass()

        def call(item: Any) -> Any:
            thread = idle.pop()
            try:
                return function(item, thread)
            finally:
                idle.append(thread)

        return run_in_threads(call, items, n_threads)

    def by_voter(self) -> list[StepContext]:
        """Return a context for each voter that has rows here."""
        return [self._with(list(shards)) for _, shards in itertools.groupby(self.shards, self._voter_of)]

    def _voter_of(self, shard: Shard) -> int:
        return voter_of(row_range_of(shard), self._store.voter_edges)

    def of_round(self, start: RoundStart | None) -> StepContext:
        """Return the context of the rows that a round learns from. A sample is drawn when it is first needed."""
        if start is None or start.drawn_in is None or not self.shards[0].config.sample_gradients:
            return self
        samples, voters = self._store.samples, self.by_voter() if self._store.voter_edges else [self]
        drawn = (samples.of(voter.shards, self.journal, start, voter.map, self.n_threads) for voter in voters)
        return self._with(list(itertools.chain(*drawn)))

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
        voter = self._voter_of(self.shards[0])
        shards, cache = store.caches.pop(voter, (None, None))
        if shards != self.shards:
            del shards, cache  # The old sample and pool go before the new ones come.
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
