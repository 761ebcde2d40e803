"""The cell lists that are kept for subtraction. Slots are given out as for dense histograms, but differ in size."""

from typing import NamedTuple

import numpy as np

from daskboost.histograms.fixed_point import FixedPointScale
from daskboost.histograms.pool import FREE, Pool
from daskboost.histograms.sparse import copy_run
from daskboost.jit import helper, kernel
from daskboost.splitting.dense import BUILT_SLOT

TOP, _REACH, _MOST_CELLS = range(3)  # Where the next lists go; how far they may before a tidying; and be kept.
_LEAST_TIDIED_CELLS = 2**18
_SLACK = 1.25  # Lists are slid together when they reach this far beyond the most that has been needed.


class Store(NamedTuple):
    """A slot's list is one run for each share of the columns, so that threads can each shorten their own."""

    bins: np.ndarray
    cells: np.ndarray
    runs: np.ndarray  # int64 (n_slots + 1, n_shares, 2): start and stop. The last row serves a slot of -1.
    edges: np.ndarray  # int64 (n_shares + 1,): the bins at which the shares meet
    marks: np.ndarray  # int64: TOP and the other two


class ListPool:
    def __init__(self, n_shares: int, max_bytes: int, max_slots: int, max_depth: int) -> None:
        self.slots = Pool(1, 0, max_bytes, max_slots, max_depth)
        self.n_shares, self._max_bytes, self._lanes = n_shares, max_bytes, 0

    def empty(self, lanes: int) -> None:
        """Forget all lists, and make room for cells of this width. The room takes memory only once it is used."""
        self.slots.empty(lanes)
        if lanes != self._lanes:
            self._lanes, most_cells = lanes, self._max_bytes // (8 * lanes + 4)
            runs = np.zeros((len(self.slots.keeping.owners) + 1, self.n_shares, 2), np.int64)
            marks = np.array([0, min(most_cells, _LEAST_TIDIED_CELLS), most_cells])
            edges = np.zeros(self.n_shares + 1, np.int64)
            self.store = Store(np.empty(0, np.uint32), np.empty(0, np.int64), runs, edges, marks)
        self.store.marks[TOP] = 0

    def assign(self, nodes: np.ndarray, best: np.ndarray, pairs: np.ndarray) -> np.ndarray:
        """The tasks that search these siblings."""
        tasks = self.slots.assign(nodes, best, pairs)[0]
        self.store.runs[tasks[:, BUILT_SLOT]] = 0
        return tasks

    def make_room(self, n_cells: int, scale: FixedPointScale) -> None:
        """See that this many cells fit at the top, if only until `settle`."""
        store = self.store
        top, reach, most_cells = store.marks.tolist()
        if top + n_cells > reach:
            used = np.flatnonzero(self.slots.keeping.owners != FREE)
            top = top and _slide(store, used[store.runs[used, 0, 0].argsort()], scale)
            reach = max(min(most_cells, max(reach, int(_SLACK * (top + n_cells)))), top + n_cells)
            store.marks[TOP], store.marks[_REACH] = top, reach
        if reach > len(store.bins):
            room = max(most_cells, reach)
            self.store = store._replace(bins=np.empty(room, np.uint32), cells=np.empty(room * self._lanes, np.int64))
            self.store.bins[:top] = store.bins[:top]
            self.store.cells[: top * self._lanes] = store.cells[: top * self._lanes]

    def runs_of(self, nodes: np.ndarray, node: int) -> np.ndarray | None:
        """Where a node's list is, if it has been kept."""
        slot = self.slots.slot_of(nodes, node)
        return None if slot < 0 else self.store.runs[slot]


@helper
def is_within_reach(store: Store, n_cells: int) -> bool:
    return store.marks[TOP] + n_cells <= store.marks[_REACH]


@kernel
def settle(store: Store, owners: np.ndarray, tasks: np.ndarray, n_cells: int) -> None:
    """Keep the lists that these tasks have built at the top, if they are within the limit."""
    top = store.marks[TOP] + n_cells
    for t in range(len(tasks)):
        if tasks[t, BUILT_SLOT] >= 0 and top > store.marks[_MOST_CELLS]:
            owners[tasks[t, BUILT_SLOT]] = FREE
        elif tasks[t, BUILT_SLOT] >= 0:
            store.marks[TOP] = top


@kernel
def _slide(store: Store, slots: np.ndarray, scale: FixedPointScale) -> int:
    """Close the gaps between the runs of `slots`, which are in the order that they lie in. Returns their end."""
    end = 0
    for slot in slots:
        for share in range(store.runs.shape[1]):
            run = store.runs[slot, share]
            run[0], run[1] = end, copy_run(store.bins, store.cells, run[0], run[1], scale, store.bins, store.cells, end)
            end = run[1]
    return end
