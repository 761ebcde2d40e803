"""The storage of cached sparse histograms. Slots are given out as for dense ones, but differ in size."""

from typing import NamedTuple

import numpy as np

from daskboost.histograms.fixed_point import FixedPoint
from daskboost.histograms.pool import FREE
from daskboost.histograms.sparse import ListedBins, copy_run
from daskboost.runtime.jit import helper, kernel

_LEAST_COMPACTED_BINS = 2**18
_SLACK = 1.25  # The arena is compacted when it reaches this far beyond the most that has been needed.

_EXTENT = np.dtype(
    [
        ("top", np.int64),  # Where the next histograms are written.
        ("reach", np.int64),  # How far they may go before the arena has to be compacted.
        ("most_bins", np.int64),  # Histograms that end beyond this are searched, but not cached.
    ]
)


class SparseArena(NamedTuple):
    """A slot's histogram is one run for each share of the columns, so that threads can each shorten their own."""

    listed: ListedBins
    runs: np.ndarray  # int64 (n_slots + 1, n_shares, 2): starts and stops. The last row serves a slot of -1.
    edges: np.ndarray  # int64 (n_shares + 1,): the bins at which the shares meet.
    extent: np.ndarray  # _EXTENT (1,)

    @classmethod
    def of(cls, n_slots: int, n_shares: int, most_bytes: int, lanes: int) -> SparseArena:
        extent = np.array([(0, 0, most_bytes // (8 * lanes + 4))], _EXTENT)
        runs, edges = np.zeros((n_slots + 1, n_shares, 2), np.int64), np.zeros(n_shares + 1, np.int64)
        return cls(ListedBins.empty(0, lanes), runs, edges, extent)

    def with_room(self, n_bins: int, batch_bins: int, owners: np.ndarray, scale: FixedPoint) -> SparseArena:
        """Return the arena with room for this many bins at its top.

        It is allocated with room for a full cache and then `batch_bins`, which takes memory only once it is used.
        """
        (top, reach, most_bins), lanes = self.extent[0].item(), len(scale.lanes)
        if top + n_bins <= reach:
            return self
        used = np.flatnonzero(owners != FREE)
        top = top and _compact(self, used[self.runs[used, 0, 0].argsort()], scale)
        wanted = max(reach, _LEAST_COMPACTED_BINS, int(_SLACK * (top + n_bins)))
        reach = max(min(most_bins, wanted), top + n_bins)
        self.extent[0] = top, reach, most_bins
        if reach <= len(self.listed.bins):
            return self
        listed = ListedBins.empty(max(most_bins + batch_bins, reach), lanes)
        listed.bins[:top], listed.sums[: top * lanes] = self.listed.bins[:top], self.listed.sums[: top * lanes]
        return self._replace(listed=listed)


@helper
def commit(arena: SparseArena, owners: np.ndarray, tasks: np.ndarray, n_bins: int) -> None:
    """Cache the histograms that these tasks have written at the top, or free their slots if they pass the limit."""
    extent = arena.extent[0]
    top = extent.top + n_bins
    for task in tasks:
        if task.built_slot >= 0 and top > extent.most_bins:
            owners[task.built_slot] = FREE
        elif task.built_slot >= 0:
            extent.top = top


@kernel
def _compact(arena: SparseArena, slots: np.ndarray, scale: FixedPoint) -> int:
    """Close the gaps between the runs of `slots`, which are given in the order that they lie in. Returns their end."""
    end = 0
    for slot in slots:
        for run in arena.runs[slot]:
            run[0], run[1] = end, copy_run(arena.listed, (run[0], run[1]), scale, arena.listed, end)
            end = run[1]
    return end
