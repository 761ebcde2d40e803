"""The histograms that are kept, so that a node's larger child can be had by subtraction.

Its size changes the work and never the sums: a node whose parent is gone is built from its rows.
"""

from typing import Any, NamedTuple

import numpy as np

from daskboost.jit import helper, kernel
from daskboost.splitting.dense import BUILT, BUILT_SLOT, DERIVED, KEEPS_DERIVED, PARENT_SLOT, TASK_FIELDS, Kept

FREE = -1


class Keeping(NamedTuple):
    """Which node has each slot, and which are worth one."""

    owners: np.ndarray  # int32
    max_depth: int
    least_rows: int


class Pool:
    def __init__(
        self, n_bins: int, n_columns: int, max_bytes: int, max_slots: int, max_depth: int, least_rows: int = 0
    ) -> None:
        self._n_bins, self._n_columns = n_bins, n_columns
        self.keeping = Keeping(np.empty(0, np.int32), max_depth, least_rows)
        self._max_bytes, self._max_slots = max_bytes, max_slots
        self._lanes = 0

    def empty(self, lanes: int) -> None:
        """Forget all histograms, and make room for cells of this width. Slots take memory only once they are used."""
        if lanes != self._lanes:
            n_slots = min(self._max_slots, self._max_bytes // (8 * lanes * self._n_bins + self._n_columns))
            self.kept = Kept(
                np.empty((n_slots, lanes * self._n_bins), np.int64), np.empty((n_slots, self._n_columns), np.bool_)
            )
            self._lanes, self.keeping = lanes, self.keeping._replace(owners=np.empty(n_slots, np.int32))
        self.keeping.owners.fill(FREE)

    def assign(self, nodes: np.ndarray, best: np.ndarray, pairs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The tasks that search these siblings, and whether any of them may be able to split each column."""
        tasks, is_wanted = np.empty((2 * len(pairs), TASK_FIELDS), np.int32), np.zeros(self._n_columns, np.bool_)
        n_tasks = assign_slots(nodes, best, pairs, self.keeping, self.kept.is_splittable, tasks, is_wanted)
        return tasks[:n_tasks], is_wanted

    def cells_of(self, nodes: np.ndarray, node: int) -> np.ndarray | None:
        """The histogram of a node that was worth keeping, as (n_bins, lanes), unless it has no slot."""
        slot = self.slot_of(nodes, node)
        return self.kept.cells[slot].reshape(-1, self._lanes) if slot >= 0 else None

    def slot_of(self, nodes: np.ndarray, node: int) -> int:
        slot = nodes["slot"][node]
        return slot if slot >= 0 and self.keeping.owners[slot] == node else -1


@helper
def _least_recent(nodes: np.ndarray, owners: np.ndarray, first_new: int) -> int:
    """The slot of the oldest leaf that is still waiting to be split, or -1. Parents of this batch are not waiting."""
    slot = -1
    for other in range(len(owners)):
        if owners[other] < first_new and nodes[owners[other]].left < 0 and (slot < 0 or owners[other] < owners[slot]):
            slot = other
    return slot


@helper
def _is_worth_keeping(node: Any, keeping: Keeping) -> bool:
    """Whether its children will be searched, and are better had by subtraction. A root has no count yet."""
    return node.is_open and node.depth + 1 < keeping.max_depth and (node.parent < 0 or node.count >= keeping.least_rows)


@kernel
def assign_slots(
    nodes: np.ndarray,
    best: np.ndarray,
    pairs: np.ndarray,
    keeping: Keeping,
    is_splittable: np.ndarray,
    tasks: np.ndarray,
    is_wanted: np.ndarray,
) -> int:
    """Fill `tasks`, and return their number."""
    owners = keeping.owners
    first_new = pairs[0, 0] if pairs[0, 1] < 0 else min(pairs[0, 0], pairs[0, 1])
    for slot in range(len(owners)):
        owner = owners[slot]
        if owner != FREE and (best[owner].feature < 0 or 0 <= nodes[owner].left < first_new):
            owners[slot] = FREE
    n_tasks, next_free, may_evict = 0, 0, True
    for pair in range(len(pairs)):
        parent, parent_slot = nodes[pairs[pair, 0]].parent, -1
        if parent >= 0 and nodes[parent].slot >= 0 and owners[nodes[parent].slot] == parent:
            parent_slot = nodes[parent].slot
        keeps_derived = parent_slot >= 0 and _is_worth_keeping(nodes[pairs[pair, 1]], keeping)
        for side in range(1 if parent_slot >= 0 else 2):
            built = pairs[pair, side]
            if parent_slot < 0 and (built < 0 or not nodes[built].is_open):
                continue
            slot = -1
            if _is_worth_keeping(nodes[built], keeping):
                while next_free < len(owners) and owners[next_free] != FREE:
                    next_free += 1
                if next_free < len(owners):
                    slot = next_free
                elif may_evict:
                    slot = _least_recent(nodes, owners, first_new)
                    may_evict = slot >= 0
            task = tasks[n_tasks]
            n_tasks += 1
            task[BUILT], task[DERIVED] = built, pairs[pair, 1] if parent_slot >= 0 else -1
            task[BUILT_SLOT], task[PARENT_SLOT], task[KEEPS_DERIVED] = slot, parent_slot, keeps_derived
            for column in range(len(is_wanted)):
                inherited = parent_slot < 0 or is_splittable[parent_slot, column]
                is_wanted[column] |= inherited
                if slot >= 0:
                    is_splittable[slot, column] = inherited
            if slot >= 0:
                owners[slot], nodes[built].slot = built, slot
            if parent_slot >= 0:
                nodes[parent].slot = -1  # The search uses it up, which matters if this step is run again.
            if keeps_derived:
                owners[parent_slot], nodes[pairs[pair, 1]].slot = pairs[pair, 1], parent_slot
    return n_tasks
