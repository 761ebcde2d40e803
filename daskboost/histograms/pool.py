"""The histograms that are cached, so that a node's larger child can be had by subtraction.

The pool's size changes the work and never the sums: a node whose parent is gone is built from its rows.
"""

from typing import Any, NamedTuple

import numpy as np

from daskboost.runtime.jit import helper, subroutine

FREE = -1

# A task builds one node's histogram from its rows, and may derive its sibling's. Nodes and slots are -1 for none.
TASK = np.dtype(
    [
        ("n_rows", np.int64),  # Of the built node, in all shards.
        ("built", np.int32),
        ("derived", np.int32),
        ("built_slot", np.int32),
        ("parent_slot", np.int32),
        ("keeps_derived", np.int32),  # Whether the derived histogram takes the parent's slot.
        ("part_index", np.int32),  # The built node's place in each thread's part, or -1 if it is not summed by shard.
    ]
)

_CURSORS = np.dtype([("next_free", np.int64), ("next_evicted", np.int64)])  # A slot, and a node.


class PoolLimits(NamedTuple):
    most_bytes: int
    most_slots: int
    max_depth: int  # Nodes whose children would be this deep are not cached.


class PoolSlots(NamedTuple):
    """Which node has each slot, and which nodes are worth one."""

    owners: np.ndarray  # int32 (n_slots,)
    is_splittable: np.ndarray  # bool (n_slots, n_columns): whether the owner's descendants may split on each column.
    cursors: np.ndarray  # _CURSORS (1,): where the searches for a slot go on.
    max_depth: int
    least_rows: int

    @classmethod
    def of(cls, limits: PoolLimits, slot_bytes: int, n_columns: int = 0, least_rows: int = 0) -> PoolSlots:
        n_slots = min(limits.most_slots, limits.most_bytes // slot_bytes)
        is_splittable = np.empty((n_slots, n_columns), np.bool_)
        return cls(np.empty(n_slots, np.int32), is_splittable, np.zeros(1, _CURSORS), limits.max_depth, least_rows)

    def clear(self) -> None:
        self.owners.fill(FREE)
        self.cursors[0] = 0, 0

    def slot_of(self, nodes: np.ndarray, node: int) -> int:
        """Return the slot that has a node's histogram, or -1."""
        return int(_slot_of.py_func(nodes, node, self.owners))


class BatchLimit(NamedTuple):
    """How many histograms may be built at once. A node's is taken to have ``min(row_bins * rows, node_bins)`` bins."""

    most_bins: float
    node_bins: float
    row_bins: float
    root_rows: int


@helper
def _slot_of(nodes: np.ndarray, node: int, owners: np.ndarray) -> int:
    slot = nodes[node]["slot"] if node >= 0 else -1
    return slot if slot >= 0 and owners[slot] == node else -1


@helper
def _is_worth_caching(node: Any, pool: PoolSlots) -> bool:
    """Say whether its children will be searched, and are better had by subtraction. A root has no count yet."""
    return node.is_open and node.depth + 1 < pool.max_depth and (node.parent < 0 or node.count >= pool.least_rows)


@helper
def _take_slot(nodes: np.ndarray, pool: PoolSlots, first_new: int) -> int:
    """Return a free slot, or else that of the oldest leaf that is still waiting to be split, or else -1."""
    owners, cursors = pool.owners, pool.cursors[0]
    while cursors.next_free < len(owners):
        cursors.next_free += 1
        if owners[cursors.next_free - 1] == FREE:
            return cursors.next_free - 1
    while cursors.next_evicted < first_new:
        node = cursors.next_evicted
        cursors.next_evicted += 1
        if nodes[node].left < 0 and _slot_of(nodes, node, owners) >= 0:
            return nodes[node].slot
    return -1


@subroutine
def plan_tasks(
    nodes: np.ndarray,
    best: np.ndarray,
    siblings: np.ndarray,
    n_planned: int,
    pool: PoolSlots,
    limit: BatchLimit,
    tasks: np.ndarray,
) -> tuple[int, int]:
    """Fill `tasks` for the next of the `siblings`, which are int32 (n, 2), and give out slots for their histograms.

    It takes as many pairs as `tasks` and `limit` allow, and at least one. Returns the new `n_planned`, and the number
    of tasks.
    """
    owners, is_splittable = pool.owners, pool.is_splittable
    first_new = siblings[0, 0] if siblings[0, 1] < 0 else min(siblings[0, 0], siblings[0, 1])
    for slot in range(len(owners) if n_planned == 0 else 0):  # Free the nodes that have no split, or an earlier one.
        owner = owners[slot]
        if owner != FREE and (best[owner].feature < 0 or 0 <= nodes[owner].left < first_new):
            owners[slot] = FREE
    pool.cursors[0].next_free *= n_planned > 0
    n_tasks, n_bins = 0, 0.0
    while n_planned < len(siblings) and n_tasks + 2 <= len(tasks):
        pair = siblings[n_planned]
        parent = np.int64(nodes[pair[0]].parent)
        parent_slot = _slot_of(nodes, parent, owners)
        n_sides = 2 if parent >= 0 and parent_slot < 0 else 1
        for side in range(n_sides):
            n_bins += min(limit.row_bins * (nodes[pair[side]].count if parent >= 0 else np.inf), limit.node_bins)
        if n_tasks and n_bins > limit.most_bins:
            break
        n_planned += 1
        for side in range(n_sides):
            built, task = nodes[pair[side]], tasks[n_tasks]
            if parent_slot < 0 and not built.is_open:
                continue
            n_tasks += 1
            task.built, task.derived = pair[side], pair[1] if parent_slot >= 0 else -1
            task.n_rows, task.parent_slot = built.count if parent >= 0 else limit.root_rows, parent_slot
            task.keeps_derived = parent_slot >= 0 and _is_worth_caching(nodes[pair[1]], pool)
            task.built_slot = slot = _take_slot(nodes, pool, first_new) if _is_worth_caching(built, pool) else -1
            if slot >= 0:
                owners[slot], built.slot = task.built, slot
                for column in range(is_splittable.shape[1]):
                    is_splittable[slot, column] = parent_slot < 0 or is_splittable[parent_slot, column]
            if parent_slot >= 0:
                nodes[parent].slot = -1  # The search uses it up, which matters if this step is run again.
            if task.keeps_derived:
                owners[parent_slot], nodes[task.derived].slot = task.derived, parent_slot
    return n_planned, n_tasks
