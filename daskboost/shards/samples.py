"""The copied samples that one process holds. Like row state, each is only a cache: of its shards and the journal."""

import math
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from daskboost.runtime.threads import run_in_threads
from daskboost.shards.journal import Journal, RoundStart, up_to_draw
from daskboost.shards.paging import NARROW_ORDER_ROWS, Demand, Pager
from daskboost.shards.row_state import TRAINING_SET, ShardArrays
from daskboost.shards.sampling import draw_from, join_pieces
from daskboost.shards.shard import FitConfig, Shard

_SLACK = 1.08  # A sample's size is a little uncertain.
_ROW_BYTES = 8 + 8 + 4  # A sampled row's label, weight and index.

EachShard = Callable[[Callable[[Shard, int], None]], Any]  # It calls ``function(shard, thread)`` on each, paged in.


class _Sample(NamedTuple):
    drawn_in: int | None
    shards: list[Shard]


class Samples:
    """Calls that overlap in time must not share the shards that they draw from."""

    def __init__(self, config: FitConfig, pager: Pager, expected_rows: int, shard_bytes: int) -> None:
        """Samples are drawn from about `expected_rows`, into shards of at most `shard_bytes`."""
        self._config, self._pager, self._shard_bytes = config, pager, shard_bytes
        self._demand = Demand(round(_SLACK * expected_rows * config.subsample) if config.sample_gradients else 0)
        self._by_sources: dict[tuple[Shard, ...], _Sample] = {}
        self._lock = threading.Lock()

    def expected_bytes(self, code_bytes: float) -> int:
        """Return what a sample will take, if a row's codes take this much in all their forms."""
        state_bytes = self._config.for_samples.shard_layout.state_bytes_per_row(grows_trees=True)
        return round(
            self._demand.n_expected
            * (code_bytes + state_bytes + _ROW_BYTES + 8 * (self._config.objective.n_targets - 1))
        )

    def of(
        self, sources: Sequence[Shard], journal: Journal, start: RoundStart, each_shard: EachShard, n_threads: int
    ) -> list[Shard]:
        """Return the sample of these very shards that the round of `start` learns from, drawing it if need be."""
        sample = self._by_sources.get(tuple(sources))
        if sample is None or sample.drawn_in != start.drawn_in:
            self.drop(sources, unless_drawn_in=start.drawn_in)
            shards = self._draw(sources, *up_to_draw(journal, start), each_shard, min(n_threads, len(sources)))
            with self._lock:
                sample = self._by_sources[tuple(sources)] = _Sample(start.drawn_in, shards)
        return sample.shards

    def _draw(
        self, sources: Sequence[Shard], journal: Journal, start: RoundStart, each_shard: EachShard, n_threads: int
    ) -> list[Shard]:
        """Catch the sources up, draw from them and join what is drawn, all in one pass."""
        n_expected = self._config.subsample * sum(source.n_rows for source in sources)
        n_shards = n_threads * math.ceil(n_expected / (n_threads * NARROW_ORDER_ROWS))  # As many for each thread.
        most_rows = min(_SLACK * n_expected / n_shards, NARROW_ORDER_ROWS)
        waiting: list[list[ShardArrays]] = [[] for _ in range(n_threads)]
        last_sources: dict[int, Shard] = {}
        shards: list[Shard] = []

        def join(thread: int) -> None:
            if pieces := waiting[thread]:
                waiting[thread] = []
                shards.append(self._join(pieces, last_sources[thread]))

        def draw(source: Shard, thread: int) -> None:
            source.go_back_to(start.number)
            piece = draw_from(source, journal, start)
            n_rows = sum(len(some.row_ids) for some in [piece, *waiting[thread]])
            if n_rows > most_rows or 2 * n_rows * piece.n_bytes / len(piece.row_ids) > self._shard_bytes:
                join(thread)
            waiting[thread].append(piece)
            last_sources[thread] = source

        try:
            each_shard(draw)
            run_in_threads(join, range(n_threads), n_threads)
        except BaseException:
            self._release(shards)
            raise
        return shards

    def _join(self, pieces: list[ShardArrays], source: Shard) -> Shard:
        arrays, config = join_pieces(pieces), self._config.for_samples
        code_bytes = (arrays.codes if source.is_sparse else arrays.by_column).nbytes / len(arrays.row_ids)
        has_room = self.expected_bytes(2 * code_bytes) <= self._pager.row_bytes
        arrays = config.shard_layout.with_state(arrays, grows_trees=True, keeps_gradients=True, has_room=has_room)
        shard = Shard(arrays, source.first_row, TRAINING_SET, config, source=source)
        self._pager.place(shard, self._demand)
        return shard

    def drop(self, sources: Sequence[Shard], unless_drawn_in: int | None = None) -> None:
        """Drop the samples that any of these shards has a part in."""
        with self._lock:
            own, held = set(sources), self._by_sources
            old = [key for key in held if held[key].drawn_in != unless_drawn_in and not own.isdisjoint(key)]
            shards = [shard for key in old for shard in held.pop(key).shards]
        self._release(shards)

    def _release(self, shards: list[Shard]) -> None:
        for shard in shards:
            self._pager.release(shard)

    def close(self) -> None:
        self._by_sources = {}
