"""Data parallelism among workers that can talk to each other, as in LightGBM and FastTree.

Every worker grows the same trees. Each sums its own rows in all columns, is sent the others' sums of its share of the
columns, and searches those. They then agree on the best splits. So a round's trees take one step of the driver's, and
neither a worker's traffic nor its searching grows with the number of workers.
"""

import itertools
from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from daskboost.growth.batch import BUILD, EXPAND
from daskboost.growth.dense import DenseFormat
from daskboost.growth.engine import RoundContext, TreeEngine
from daskboost.growth.frontier import Frontier, FrontierSnapshot
from daskboost.growth.parallel.histogram_steps import BuildDense, HistogramRequest
from daskboost.growth.parallel.worker import WorkerSearch, WorkerSearchConfig, received_criteria
from daskboost.histograms.fixed_point import WIDE, FixedPoint
from daskboost.histograms.packing import add_packed, pack_bins
from daskboost.options import ResolvedOptions
from daskboost.runners.base import Runner
from daskboost.runners.costs import WIRE_BIN_BYTES
from daskboost.runtime.scratch import aligned_zeros
from daskboost.shards.journal import RoundStart
from daskboost.shards.step import Frames, Peers, Step, StepContext
from daskboost.splitting.finder import SplitCandidates
from daskboost.splitting.records import CANDIDATE, SplitCriteria

# A batch is built in pieces, so that one travels while the next is built. A piece costs about 0.3 ms of Python.
_LEAST_PIECE_SECONDS, _MOST_PIECES = 1e-3, 4


class _PeerConfig(NamedTuple):
    """It is the same on all workers, so that they plan the same batches."""

    search: WorkerSearchConfig
    n_threads: int  # For searching.
    piece_bins: float  # As many as are worth sending while others are being built.


class ReduceScatter(WorkerSearch):
    @staticmethod
    def suits(runner: Runner) -> bool:
        """Return whether the workers are connected, and the histograms dense and small enough to be sent whole."""
        config = runner.context.config
        is_small = 2 * 8 * len(WIDE) * int(config.layout.offsets[-1]) < runner.request_bytes
        return runner.peer_limits is not None and not config.is_sparse and is_small

    def search(self, current: RoundContext) -> None:
        grown = self.runner.run(GrowTrees(self._config, current.start, self._criteria_to_send(current.criteria)))
        self.frontier.restore(grown)

    @cached_property
    def _config(self) -> _PeerConfig:
        link, shared = self.runner.report.link, self.runner.peer_limits
        assert link is not None
        assert shared is not None
        limits = self._limits(prefers_small_batches=False)
        limits = limits._replace(pool=limits.pool._replace(most_bytes=shared.pool_bytes))
        n_workers = self.runner.n_processes
        piece_bins = _LEAST_PIECE_SECONDS * link.bytes_per_second / WIRE_BIN_BYTES * n_workers / (n_workers - 1)
        search = WorkerSearchConfig(self._options_to_send, self.frontier.policy, limits)
        # For paged shards every piece would be another pass over the disk.
        return _PeerConfig(search, shared.n_threads, np.inf if self.runner.is_paged else piece_bins)


@dataclass
class GrowTrees(Step):
    """Grow a round's trees to the end. The first worker returns them."""

    scope, carries_functions = "peers", False
    config: _PeerConfig
    start: RoundStart
    criteria: SplitCriteria

    def run(self, context: StepContext) -> FrontierSnapshot | None:
        assert context.peers is not None
        kept = context.buffer("peer", dict)
        if kept.get("config") != self.config:
            kept.clear()  # The old pool goes before the new one comes.
            kept.update(config=self.config, peer=_Peer(context, self.config))
        frontier = kept["peer"].grow(context, context.peers, self.start, self.criteria)
        return None if context.peers.rank.number else frontier.snapshot()

    def merge(self, results: list[FrontierSnapshot | None]) -> FrontierSnapshot | None:
        return next((result for result in results if result is not None), None)


class _Share(NamedTuple):
    """The columns of one round, and how they are divided among the workers."""

    columns: np.ndarray  # int64
    n_bins: int  # With the total.
    edges: list[int]  # The bin at which each worker's columns start, and then where the last ends.


class _Peer:
    """One worker's copy of the trees, and its engine, which searches the histograms that `BuildDense` has summed."""

    def __init__(self, context: StepContext, config: _PeerConfig) -> None:
        fit, (options, policy, limits, _) = context.config, config.search
        self._piece_bins, self._frontier = config.piece_bins, Frontier(fit.n_outputs, policy)
        self._engine = TreeEngine(
            fit, ResolvedOptions(**options), self._frontier, context.journal, (), limits, config.n_threads
        )
        self._histograms = np.empty(0, np.int64)

    def grow(self, context: StepContext, peers: Peers, start: RoundStart, criteria: SplitCriteria) -> Frontier:
        engine, frontier = self._engine, self._frontier
        columns = engine.sampler.of_round(start.number)
        frontier.init_roots(context.config.seed, start.number, criteria)
        engine.begin_round(context.journal, RoundContext(start, columns, received_criteria(criteria, engine.layout)))
        share = self._divide(columns, peers)
        engine.begin_siblings()
        stage = engine.run(stop=EXPAND)
        while not frontier.is_complete:
            if stage == BUILD:
                engine.receive(self._reduced(context, peers, share)[None])
                stage = engine.run(stop=EXPAND)
            else:
                self._agree(peers)
                stage = engine.expand()
        return frontier

    def _divide(self, columns: np.ndarray, peers: Peers) -> _Share:
        """Give each worker a run of the columns with about as many bins, and have the engine search only this one's."""
        dense, (number, n_workers) = self._engine.format, peers.rank
        assert isinstance(dense, DenseFormat)
        selection = dense.select(columns, may_widen=False)
        starts = selection.starts
        middles = (starts[:-1] + starts[1:]) / 2
        firsts = middles.searchsorted(starts[-1] * np.arange(n_workers + 1) / n_workers)
        dense.search_only(firsts[number], firsts[number + 1])
        return _Share(columns, selection.n_bins, starts[firsts].tolist())

    def _reduced(self, context: StepContext, peers: Peers, share: _Share) -> np.ndarray:
        """Return the batch's histograms, int64 (n_tasks, n_bins * lanes). This worker's share is of all rows."""
        engine, tasks = self._engine, self._engine.tasks
        start, _, criteria = engine.round
        size = len(tasks) * share.n_bins * len(criteria.scale.lanes)
        if len(self._histograms) < size:
            self._histograms = aligned_zeros(size)
        histograms = self._histograms[:size].reshape(len(tasks), -1)
        request = HistogramRequest(start, self._frontier.splits, criteria.scale, tasks, engine.limits.n_rows)

        def build(piece: slice) -> None:
            BuildDense(request._replace(tasks=tasks[piece]), share.columns).run(context, histograms[piece])

        def reduce(piece: slice) -> None:
            _reduce_scatter(peers, histograms[piece], share.edges, criteria.scale, context.n_threads)

        n_pieces = max(1, min(int(len(tasks) * share.n_bins / self._piece_bins), len(tasks), _MOST_PIECES))
        pieces = [slice(len(tasks) * k // n_pieces, len(tasks) * (k + 1) // n_pieces) for k in range(n_pieces)]
        build(pieces[0])
        for built, following in itertools.pairwise(pieces):
            peers.overlap(partial(build, following), partial(reduce, built))
        reduce(pieces[-1])
        return histograms

    def _agree(self, peers: Peers) -> None:
        """Give each of the siblings that have been searched the best of all workers' splits."""
        frontier = self._frontier
        nodes = frontier.siblings[frontier.siblings >= 0]

        def pack() -> Frames:
            _, best, right_codes = frontier.best_of(nodes)
            return [best.reshape(-1).view(np.uint8).data, right_codes.reshape(-1).view(np.uint8).data]

        def add(frames: Frames) -> None:
            best, right_codes = np.frombuffer(frames[0], CANDIDATE), np.frombuffer(frames[1], np.uint16)
            shape = 1, len(nodes), len(right_codes) // len(nodes)
            frontier.accept(SplitCandidates(nodes, best[None], right_codes.reshape(shape)))

        peers.all_reduce(pack, add)


def _reduce_scatter(peers: Peers, histograms: np.ndarray, edges: list[int], scale: FixedPoint, n_threads: int) -> None:
    """Add the other workers' sums to this one's share of the bins, and to the totals, which everyone needs."""
    totals = histograms[:, -len(scale.lanes) :]

    def pack(shares: range) -> Frames:
        packed = pack_bins(histograms, edges[shares.start], edges[shares.stop], scale, n_threads)
        return [memoryview(totals.tobytes()), packed.data]

    def add(shares: range, frames: Frames) -> None:
        np.add(totals, np.frombuffer(frames[0], np.int64).reshape(totals.shape), out=totals)
        packed = np.frombuffer(frames[1], np.uint8)
        add_packed(packed, histograms, edges[shares.start], edges[shares.stop], scale, n_threads)

    peers.reduce_scatter(pack, add)
