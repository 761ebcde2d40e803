"""Each column's entries grouped by node, so that a search reads them consecutively.

A *segment* is one open node's entries in one column, still in order of rank. Only nodes with entries have one, so the
work follows the entries however many nodes and columns there are.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy import uint64

from daskboost.growth.exact.columns import rank_of, row_of
from daskboost.runtime.jit import helper, kernel, subroutine

SEGMENT = np.dtype([("node", np.int32), ("stop", np.int32)])  # It starts where the one before stops.


class NodeEntries(NamedTuple):
    """The entries of the growing tree's open nodes. Those of a column start where they do in `SortedColumns`."""

    entries: np.ndarray  # int64
    segments: np.ndarray  # SEGMENT, by ascending node within a column
    first_segments: np.ndarray  # int64 (n_columns,)
    n_segments: np.ndarray  # int64 (n_columns,)

    @classmethod
    def of(cls, table: np.ndarray, n_entries: int, most_nodes: int) -> NodeEntries:
        room = np.clip(table["n_entries"], 1, most_nodes)
        return cls(
            np.empty(n_entries, np.int64), np.empty(room.sum(), SEGMENT), np.cumsum(room) - room, np.zeros_like(room)
        )


class GrownLayer(NamedTuple):
    """A growing tree whose nodes from `first_node` on have just been split, or left as leaves."""

    nodes: np.ndarray  # GROWING_NODE, without the new children
    best: np.ndarray  # CANDIDATE: each node's split
    right_codes: np.ndarray  # uint16: the categories that those send right
    first_node: int


@helper
def segment_range(grouped: NodeEntries, column: int) -> slice:
    """Return where a column's segments are in ``grouped.segments``."""
    first = grouped.first_segments[column]
    return slice(first, first + grouped.n_segments[column])


@subroutine
def divide(entries: np.ndarray, goes_right: np.ndarray, left: np.ndarray, right: np.ndarray) -> int:
    """Copy entries to two sides, in order and without branching, and count the left. `left` may be `entries`."""
    n_right = uint64(0)
    for i in range(len(entries)):
        entry = entries[i]
        left[uint64(i) - n_right] = right[n_right] = entry
        n_right += uint64(goes_right[row_of(entry)])
    return len(entries) - int(np.int64(n_right))


@helper
def regroup(
    source: np.ndarray,
    target: np.ndarray,
    segments: np.ndarray,
    nodes: np.ndarray,
    goes_right: np.ndarray,
    spare: np.ndarray,
    out: np.ndarray,
) -> int:
    """Take one column from its `segments` to those of their open children in `out`, and return their number."""
    start = end = n_out = 0
    for segment in segments:
        entries, start = source[start : segment.stop], segment.stop
        left = nodes[segment.node].left
        if left < 0 or not (nodes[left].is_open or nodes[left + 1].is_open):
            continue
        n_left = divide(entries, goes_right, target[end:], spare)
        if n_left and nodes[left].is_open:
            end += n_left
            out[n_out].node, out[n_out].stop = left, end
            n_out += 1
        if n_left < len(entries) and nodes[left + 1].is_open:
            right = target[end : end + len(entries) - n_left]
            for i in range(len(right)):
                right[i] = spare[i]
            end += len(right)
            out[n_out].node, out[n_out].stop = left + 1, end
            n_out += 1
    return n_out


@helper
def first_above(entries: np.ndarray, rank: int) -> int:
    """Return the position of the first entry of a higher rank."""
    low, high = 0, len(entries)
    if high == 0 or rank_of(entries[0]) > rank:
        return 0
    while low < high:
        middle = (low + high) >> 1
        is_above = rank_of(entries[uint64(middle)]) > rank
        low, high = (low, middle) if is_above else (middle + 1, high)
    return low


@helper
def _span_of(node: int, segments: np.ndarray) -> slice:
    """Return where a node's entries are within a column. The node must have a segment there."""
    low, high = 0, len(segments) - 1
    while low < high:
        middle = (low + high) >> 1
        low, high = (middle + 1, high) if segments[middle].node < node else (low, middle)
    return slice(segments[low - 1].stop if low else 0, segments[low].stop)


@helper
def _sends_right(split: Any, rank: int, is_listed: np.ndarray) -> bool:
    if split.cut < 0:
        return is_listed[uint64(rank)]
    return rank > split.cut if rank else not split.missing_left


@kernel
def follow_splits(
    table: np.ndarray,
    entries: np.ndarray,
    grouped: NodeEntries,
    layer: GrownLayer,
    is_listed: np.ndarray,
    successors: np.ndarray,
    next_ranks: np.ndarray,
    row_nodes: np.ndarray,
    goes_right: np.ndarray,
) -> None:
    """Move rows to the children of the layer's splits, and note each row's side.

    `next_ranks` gets each numeric split's least rank on the right, or 0 if only missing values are there.
    `successors` has room for every node, and `is_listed` for every category; the latter is left all False.
    """
    nodes, best, right_codes, first_node = layer
    for index in range(len(nodes)):
        successors[index] = index
    for stage in range(2):  # First all rows go where implicit ones do, and then those with entries are put right.
        for index in range(first_node, len(nodes)):
            node, split = nodes[index], best[index]
            if node.left < 0:
                continue
            column, listed = table[split.feature], right_codes[split.codes_start : split.codes_start + split.n_codes]
            for code in listed:
                is_listed[code] = True
            if stage == 0:
                successors[index] = node.left + _sends_right(split, column.implicit, is_listed)
            else:
                segments = grouped.segments[segment_range(grouped, split.feature)]
                own = entries[column.start :][_span_of(index, segments)]
                for entry in own:
                    row_nodes[row_of(entry)] = node.left + _sends_right(split, rank_of(entry), is_listed)
                position = first_above(own, split.cut)
                rank = rank_of(own[position]) if position < len(own) else 0
                if len(own) < node.count and column.implicit > split.cut and not 0 < rank < column.implicit:
                    rank = column.implicit
                next_ranks[index] = rank
            for code in listed:
                is_listed[code] = False
        for row in range(len(row_nodes) if stage == 0 else 0):
            row_nodes[row] = successors[row_nodes[row]]
    for row in range(len(row_nodes)):
        goes_right[row] = 1 - (row_nodes[row] & 1)  # Left children have odd numbers.
