"""The cell lists that are kept for subtraction. Slots are given out as for dense histograms, but differ in size."""

from typing import NamedTuple

import numpy as np

from daskboost.growth.pool import FREE, Pool
from daskboost.growth.search import BUILT_SLOT
from daskboost.jit import kernel
from daskboost.shards.cell_lists import copy_run
from daskboost.shards.cells import Scale

_LEAST_TIDIED_CELLS = 2**18
_SLACK = 1.25  # Lists are slid together when they reach this far beyond the most that has been needed.


class Store(NamedTuple):
    """A slot's list is one run for each share of the columns, so that threads can each shorten their own."""

    bins: np.ndarray
    cells: np.ndarray
    runs: np.ndarray  # int64 (n_slots + 1, n_shares, 2): start and stop. The last row serves a slot of -1.


class ListPool:
    def __init__(self, n_shares: int, max_bytes: int, max_slots: int, max_depth: int) -> None:
        self._slots = Pool(1, 0, max_bytes, max_slots, max_depth)
        self.n_shares, self._max_bytes, self._lanes = n_shares, max_bytes, 0
        self.top = 0  # Where the next lists go.

    def empty(self, lanes: int) -> None:
        """Forget all lists, and make room for cells of this width. The room takes memory only once it is used."""
        self._slots.empty(lanes)
        if lanes != self._lanes:
            self._lanes, self._most_cells = lanes, self._max_bytes // (8 * lanes + 4)
            self._reach = min(self._most_cells, _LEAST_TIDIED_CELLS)
            runs = np.zeros((len(self._slots.keeping.owners) + 1, self.n_shares, 2), np.int64)
            self.store = Store(np.empty(0, np.uint32), np.empty(0, np.int64), runs)
        self.top = 0

    def assign(self, nodes: np.ndarray, best: np.ndarray, pairs: np.ndarray) -> np.ndarray:
        """The tasks that search these siblings."""
        tasks = self._slots.assign(nodes, best, pairs)[0]
        self.store.runs[tasks[:, BUILT_SLOT]] = 0
        return tasks

    def make_room(self, n_cells: int, scale: Scale) -> None:
        """See that this many cells fit at `top`, if only until `settle`."""
        if self.top + n_cells > self._reach:
            used = np.flatnonzero(self._slots.keeping.owners != FREE)
            self.top = self.top and _slide(self.store, used[self.store.runs[used, 0, 0].argsort()], scale)
            self._reach = min(self._most_cells, max(self._reach, int(_SLACK * (self.top + n_cells))))
        if self.top + n_cells > len(self.store.bins):
            room, (bins, cells, runs) = max(self._most_cells, self.top + n_cells), self.store
            self.store = Store(np.empty(room, np.uint32), np.empty(room * self._lanes, np.int64), runs)
            self.store.bins[: self.top] = bins[: self.top]
            self.store.cells[: self.top * self._lanes] = cells[: self.top * self._lanes]

    def settle(self, tasks: np.ndarray, n_cells: int) -> None:
        """Keep the lists that these tasks have built in the room that was made, if they are within the limit."""
        slots = tasks[:, BUILT_SLOT]
        if self.top + n_cells > self._most_cells:
            self._slots.keeping.owners[slots[slots >= 0]] = FREE
        elif slots.max() >= 0:
            self.top += n_cells

    def runs_of(self, nodes: np.ndarray, node: int) -> np.ndarray | None:
        """Where a node's list is, if it has been kept."""
        slot = self._slots.slot_of(nodes, node)
        return None if slot < 0 else self.store.runs[slot]


@kernel
def _slide(store: Store, slots: np.ndarray, scale: Scale) -> int:
    """Close the gaps between the runs of `slots`, which are in the order that they lie in. Returns their end."""
    end = 0
    for slot in slots:
        for share in range(store.runs.shape[1]):
            run = store.runs[slot, share]
            run[0], run[1] = end, copy_run(store.bins, store.cells, run[0], run[1], scale, store.bins, store.cells, end)
            end = run[1]
    return end
