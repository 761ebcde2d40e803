"""A shard: one block of rows during a fit, which keeps its row state in step with the journal."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal

import numpy as np

from daskboost.data.block import BinLayout
from daskboost.losses.base import Rows
from daskboost.losses.objectives import Objective
from daskboost.runtime.randomness import ROW_SAMPLE, stream, uniforms
from daskboost.runtime.scratch import scratch_floats
from daskboost.runtime.threads import run_in_threads
from daskboost.shards.block_routing import BlockRoutings
from daskboost.shards.journal import BundleColumns, Entry, FinishedRound, InitialMargins, Journal, RareBins, RoundStart
from daskboost.shards.margin_updates import MarginUpdate
from daskboost.shards.partition import RowSampling, scale_rows
from daskboost.shards.rarity import rarities_of_rows
from daskboost.shards.row_state import TRAINING_SET, RowState, ShardArrays, ShardLayout

_RANDOM_START_RANGE = 10.0
_ROWS_WORTH_THREADS, _COST_OF_SAMPLING = 600_000, 15
_FOR_SUMS = frozenset(["codes", "by_column", "gradients", "order", "row_starts", "column_starts", "column_rows"])
_FOR_ROOTS = _FOR_SUMS | {"weights", "row_ids"}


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
    # Whether trees are grown on a copy of the sampled rows, and if so where its gradients come from: its own margins,
    # so that the other rows can lag until the next draw, or the shards that it was drawn from.
    sample_gradients: Literal["own", "copied"] | None = None
    is_gradient_based: bool = False

    @property
    def n_outputs(self) -> int:
        return self.objective.n_outputs

    @cached_property
    def shard_layout(self) -> ShardLayout:
        return ShardLayout(self.layout, self.n_outputs, self.margin_update.n_arrays)

    @cached_property
    def for_samples(self) -> FitConfig:
        return replace(self, margin_update=MarginUpdate(), subsample=1.0, sample_gradients=None)

    def grows_trees_on(self, data_set: int) -> bool:
        return data_set == TRAINING_SET and not self.sample_gradients


class Shard(RowState):
    """Its row state is only a cache of the journal, so a fresh shard is always valid.

    A round passes through `catch_up`, `take_gradients` and `init_roots`. Each does what the ones before it have not yet
    done, and does nothing when it is called again.
    """

    paged: Any = None  # Its `PagedArrays`, if a pager keeps them between steps.

    def __init__(
        self,
        arrays: ShardArrays,
        first_row: int,
        data_set: int,
        config: FitConfig,
        routings: BlockRoutings | None = None,
        source: Shard | None = None,
    ) -> None:
        """A sample goes on from the round that its `source` has reached. `routings` follow several rounds at once."""
        super().__init__(arrays, first_row, data_set, config.shard_layout, source.bundling if source else None)
        self.config, self._routings = config, routings
        has_zero_weights = arrays.weights is not None and not arrays.weights.all()
        self.takes_all_rows = config.subsample == 1 and not (
            config.filter_zero_gradients or has_zero_weights or self.has_gaps
        )
        self._n_replayed: int = source._n_replayed if source else 0
        self.finished_rounds: list[FinishedRound] = source.finished_rounds.copy() if source else []
        self._opened_round = -1
        self.differentiated_round: int = source.differentiated_round if source else -1

    def rows(self, start: RoundStart | None = None) -> Rows:
        """Return what a loss sees: the present margins, as the round of `start` is to see them."""
        arrays = self.arrays
        margins = arrays.margins
        if start and start.noise_key is not None:
            noise = uniforms(start.noise_key, self.first_row * len(margins), margins.size)
            margins = margins + _RANDOM_START_RANGE * noise.reshape(self.n_rows, -1).T
        return Rows(self.first_row, arrays.labels, arrays.weights, arrays.query_starts, margins, self.has_gaps)

    def is_behind(self, journal: Journal) -> bool:
        return self._n_replayed < len(journal)

    def catch_up(self, journal: Journal, start: RoundStart | None = None) -> None:
        """Replay what is new in the journal, and then open the round in progress, if there is one."""
        while self._n_replayed < len(journal):
            if self._routings and (routing := self._routings.of_next_rounds(journal, self._n_replayed, self)):
                routing.add_to(self.arrays.by_column, self.arrays.margins)
                self.finished_rounds += routing.rounds
                self._n_replayed += len(routing.rounds)
            else:
                self._replay(journal[self._n_replayed])
                self._n_replayed += 1
        if start:
            if start.number != len(self.finished_rounds):  # Dask ran a task again after the driver had moved on.
                raise RuntimeError(
                    f"A step of round {start.number} reached a shard at round {len(self.finished_rounds)}."
                )
            self._open(start)

    def go_back_to(self, number: int) -> None:
        """Start the replay afresh if it has passed the start of this round. The optimiser must keep no state."""
        if len(self.finished_rounds) > number:
            self.arrays.margins[:] = 0.0 if self.arrays.base_margin is None else self.arrays.base_margin + 0.0
            self._n_replayed -= len(self.finished_rounds) + 1  # To the initial margins.
            self.finished_rounds, self._opened_round = [], -1

    def take_gradients(self, journal: Journal, start: RoundStart) -> np.ndarray:
        """Return the round's gradients and hessians. If the shard keeps none, they lie in the thread's scratch."""
        self.catch_up(journal, start)
        if self.arrays.gradients is not None:
            self._differentiate(start)
            return self.arrays.gradients
        margins = self.arrays.margins
        gradients = scratch_floats("gradients", margins.size).view(np.float32).reshape(*margins.shape, 2)
        self.config.objective.gradients(self.rows(start), start.loss_constant, gradients)
        return gradients

    def arrays_to_sum(self, start: RoundStart, sums_weights: bool) -> Collection[str] | None:
        """Return the names of the arrays that histograms of this round still need, or None if it may be any."""
        if self.partitioned_round == start.number and self.partition.view["n_applied"] and not sums_weights:
            return _FOR_SUMS
        if self.differentiated_round != start.number:
            return None
        return _FOR_ROOTS | {"labels"} if self.has_gaps else _FOR_ROOTS

    def init_roots(self, journal: Journal, start: RoundStart) -> None:
        """Put the rows that this round learns from in the roots of its trees."""
        if self.partitioned_round != start.number:
            self.take_gradients(journal, start)
            self.start_partitions(start.number, None if self.takes_all_rows else self._sampling(start.number))
            if start.row_factors:
                scale_rows(self.arrays.gradients, np.array(start.row_factors))

    def _sampling(self, number: int) -> RowSampling:
        config = self.config
        return RowSampling(stream(config.seed, ROW_SAMPLE, number), config.subsample, config.filter_zero_gradients)

    def _replay(self, entry: Entry) -> None:
        if isinstance(entry, FinishedRound):
            self._open(entry.start)
            if self.config.margin_update.follows_gradients and self.data_set == TRAINING_SET:
                self._differentiate(entry.start)
            self.config.margin_update.finish(self, entry)
            self.finished_rounds.append(entry)
        elif isinstance(entry, InitialMargins):
            np.add(self.arrays.margins, entry.offsets[self.data_set, :, None], out=self.arrays.margins)
        elif self.data_set == TRAINING_SET and isinstance(entry, RareBins):
            self._reshape(self.arrays._replace(rarities=rarities_of_rows(self, self.config.layout, entry)), None)
        elif self.data_set == TRAINING_SET and isinstance(entry, BundleColumns):
            self.bundle(entry.bundling)

    def _open(self, start: RoundStart) -> None:
        if self._opened_round < start.number:
            self.config.margin_update.open(self, start, self.finished_rounds)
            self._opened_round = start.number

    def _differentiate(self, start: RoundStart) -> None:
        if self.differentiated_round < start.number:
            self.config.objective.gradients(self.rows(start), start.loss_constant, self.arrays.gradients)
            self.config.margin_update.redirect(self, start)
            self.differentiated_round = start.number


def init_all_roots(shards: Sequence[Shard], journal: Journal, start: RoundStart, n_threads: int) -> None:
    """Call `init_roots` on shards that are in memory, on several threads if that is worth it."""
    if due := [shard for shard in shards if shard.partitioned_round != start.number]:
        cost = sum(shard.n_rows * (1 if shard.takes_all_rows else _COST_OF_SAMPLING) for shard in due)
        n_threads = n_threads if cost * due[0].config.n_outputs > _ROWS_WORTH_THREADS else 1
        run_in_threads(lambda shard: shard.init_roots(journal, start), due, n_threads)
