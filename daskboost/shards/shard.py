"""A shard: one block of rows during a fit, which keeps its row state in step with the journal."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from daskboost.data.block import BinLayout, Block
from daskboost.losses.base import Rows
from daskboost.losses.objectives import Objective
from daskboost.runtime.randomness import ROW_SAMPLE, stream, uniforms
from daskboost.runtime.threads import run_in_threads
from daskboost.shards.journal import BundleColumns, FinishedRound, InitialMargins, Journal, RoundStart
from daskboost.shards.margin_updates import MarginUpdate
from daskboost.shards.partition import RowSampling
from daskboost.shards.row_state import TRAINING_SET, RowState, ShardLayout

_RANDOM_START_RANGE = 10.0
_ROWS_WORTH_THREADS, _COST_OF_SAMPLING = 600_000, 15


@dataclass(frozen=True)
class FitConfig:
    """What every shard needs to know about a fit. It is small, can be pickled, and never changes."""

    layout: BinLayout
    is_sparse: bool  # Of the training set.
    objective: Objective
    margin_update: MarginUpdate
    seed: int
    subsample: float
    filter_zero_gradients: bool
    empty_columns: tuple[int, ...]  # Those that column sampling passes over.

    @property
    def n_outputs(self) -> int:
        return self.objective.n_outputs

    @cached_property
    def shard_layout(self) -> ShardLayout:
        return ShardLayout(self.layout, self.n_outputs, self.margin_update.n_arrays)


class Shard(RowState):
    """Its row state is only a cache of the journal, so a fresh shard is always valid.

    A round passes through `catch_up`, `take_gradients` and `init_roots`. Each does what the ones before it have not yet
    done, and does nothing when it is called again.
    """

    def __init__(self, block: Block, data_set: int, config: FitConfig, is_tight: bool) -> None:
        super().__init__(block, data_set, config.shard_layout, is_tight)
        self.config = config
        has_zero_weights = block.weights is not None and not block.weights.all()
        self.takes_all_rows = config.subsample == 1 and not config.filter_zero_gradients and not has_zero_weights
        self._n_replayed = 0
        self.finished_rounds: list[FinishedRound] = []
        self._opened_round = self._differentiated_round = -1

    def rows(self, start: RoundStart | None = None) -> Rows:
        """Return what a loss sees: the present margins, as the round of `start` is to see them."""
        arrays = self.arrays
        margins = arrays.margins
        if start and start.noise_key is not None:
            noise = uniforms(start.noise_key, self.first_row * len(margins), margins.size)
            margins = margins + _RANDOM_START_RANGE * noise.reshape(self.n_rows, -1).T
        return Rows(self.first_row, arrays.labels, arrays.weights, arrays.query_starts, margins)

    def catch_up(self, journal: Journal, start: RoundStart | None = None) -> None:
        """Replay what is new in the journal, and then open the round in progress, if there is one."""
        while self._n_replayed < len(journal):
            self._replay(journal[self._n_replayed])
            self._n_replayed += 1
        if start:
            if start.number != len(self.finished_rounds):  # Dask ran a task again after the driver had moved on.
                raise RuntimeError(
                    f"A step of round {start.number} reached a shard at round {len(self.finished_rounds)}."
                )
            self._open(start)

    def take_gradients(self, journal: Journal, start: RoundStart) -> None:
        self.catch_up(journal, start)
        self._differentiate(start)

    def init_roots(self, journal: Journal, start: RoundStart) -> None:
        """Put the rows that this round learns from in the roots of its trees."""
        if self.partitioned_round != start.number:
            self.take_gradients(journal, start)
            self.start_partitions(start.number, None if self.takes_all_rows else self._sampling(start.number))

    def _sampling(self, number: int) -> RowSampling:
        config = self.config
        return RowSampling(stream(config.seed, ROW_SAMPLE, number), config.subsample, config.filter_zero_gradients)

    def _replay(self, entry: BundleColumns | InitialMargins | FinishedRound) -> None:
        if isinstance(entry, FinishedRound):
            self._open(entry.start)
            if self.config.margin_update.follows_gradients and self.data_set == TRAINING_SET:
                self._differentiate(entry.start)
            self.config.margin_update.finish(self, entry)
            self.finished_rounds.append(entry)
        elif isinstance(entry, InitialMargins):
            np.add(self.arrays.margins, entry.offsets[self.data_set, :, None], out=self.arrays.margins)
        elif self.data_set == TRAINING_SET:
            self.bundle(entry.bundling)

    def _open(self, start: RoundStart) -> None:
        if self._opened_round < start.number:
            self.config.margin_update.open(self, start, self.finished_rounds)
            self._opened_round = start.number

    def _differentiate(self, start: RoundStart) -> None:
        if self._differentiated_round < start.number:
            self.config.objective.gradients(self.rows(start), start.loss_constant, self.arrays.gradients)
            self.config.margin_update.redirect(self, start)
            self._differentiated_round = start.number


def init_all_roots(shards: Sequence[Shard], journal: Journal, start: RoundStart, n_threads: int) -> None:
    """Call `init_roots` on shards that are in memory, on several threads if that is worth it."""
    if due := [shard for shard in shards if shard.partitioned_round != start.number]:
        cost = sum(shard.n_rows * (1 if shard.takes_all_rows else _COST_OF_SAMPLING) for shard in due)
        n_threads = n_threads if cost * due[0].config.n_outputs > _ROWS_WORTH_THREADS else 1
        run_in_threads(lambda shard: shard.init_roots(journal, start), due, n_threads)
