"""The best split of every open node at one depth, with the columns shared among threads."""

from typing import Any, NamedTuple

import numpy as np

from daskboost.growth.exact.columns import SortedColumns, rank_of
from daskboost.growth.exact.scan import (
    BLOCK,
    LEAST_BLOCK,
    MISSING_ALONE,
    MISSING_LEFT,
    MISSING_RIGHT,
    NumericColumn,
    int_gradients_of,
    search_numeric,
)
from daskboost.growth.exact.segments import SEGMENT, NodeEntries, divide, regroup, segment_range
from daskboost.histograms.fixed_point import WIDE, FixedPoint, add_to_bin, minus, plus
from daskboost.options import Options
from daskboost.runtime.jit import helper, kernel
from daskboost.runtime.threads import run_in_threads
from daskboost.splitting.categorical import CategoricalWorkspace, categorical_gain, record_categorical
from daskboost.splitting.finder import ROUNDING, SplitCandidates
from daskboost.splitting.gain import score
from daskboost.splitting.records import CANDIDATE, SplitCriteria, clear_candidate, int_sums_of, real_sums

_LEAST_SHARE = 10_000  # Fewer entries are searched before another thread has woken.


class Layer(NamedTuple):
    """The nodes at one depth of one tree, from `first_node` on, with all that their search reads."""

    nodes: np.ndarray  # GROWING_NODE: the whole tree so far
    first_node: int
    is_allowed: np.ndarray  # uint8 (the layer's nodes, n_columns), or of no columns for all
    source: np.ndarray  # the entries as the layer above left them
    gradients: np.ndarray  # float32 (2 * n_rows,): gradient and hessian, in fixed point
    goes_right: np.ndarray  # uint8 (n_rows,): each row's side of its last split; at the root, whether it is left out
    least_gain: float
    leaves_rows_out: bool


class _Workspace(NamedTuple):
    """One thread's scratch arrays."""

    entries: np.ndarray
    segments: np.ndarray
    blocks: np.ndarray
    histogram: np.ndarray
    categorical: CategoricalWorkspace


class LayerSearch:
    """Owns the entries as they are grouped for the growing tree, and each thread's workspace."""

    def __init__(self, columns: SortedColumns, n_rows: int, options: Options, n_threads: int) -> None:
        table = self._table = columns.table
        most_nodes, longest = min(2 ** min(options.max_depth - 1, 31), n_rows), int(table["n_entries"].max())
        self.grouped = NodeEntries.of(table, len(columns.entries), most_nodes)
        self.n_codes = int(table["n_ranks"].max(where=table["is_categorical"], initial=0))
        self._sides = _sides_of(columns, n_rows, options)
        self._spaces = [
            _Workspace(
                entries=np.empty(longest + 1, np.int64),
                segments=np.empty(most_nodes, SEGMENT),
                blocks=np.empty(longest // LEAST_BLOCK + 4, BLOCK),
                histogram=np.empty(self.n_codes * len(WIDE), np.int64),
                categorical=CategoricalWorkspace.of(options, self.n_codes),
            )
            for _ in range(max(1, min(n_threads, len(table), int(table["n_entries"].sum()) // _LEAST_SHARE)))
        ]
        self._most_right_codes = self._spaces[0].categorical.most_right_codes()

    def share_columns(self, columns: np.ndarray) -> list[np.ndarray]:
        """Return the columns for each thread. They go back and forth from the longest, to even out the work."""
        lengths, n_shares = self._table["n_entries"][columns], len(self._spaces)
        longest_first = columns[np.argsort(-lengths, kind="stable")[: np.count_nonzero(lengths)]]
        places = np.arange(len(longest_first)) % (2 * n_shares)
        return [longest_first[np.minimum(places, 2 * n_shares - 1 - places) == share] for share in range(n_shares)]

    def __call__(
        self, layer: Layer, layer_nodes: np.ndarray, shares: list[np.ndarray], criteria: SplitCriteria
    ) -> SplitCandidates:
        """Regroup the entries for this layer, and search its nodes."""
        splits = np.zeros((len(shares), len(layer_nodes)), CANDIDATE)
        right_codes = np.empty((*splits.shape, self._most_right_codes), np.uint16)

        def search(share: int) -> None:
            space, own, own_codes = self._spaces[share], splits[share], right_codes[share]
            _search(shares[share], self._table, self._sides, self.grouped, layer, criteria, space, own, own_codes)

        run_in_threads(search, range(len(shares)), len(shares))
        return SplitCandidates(layer_nodes, splits, right_codes)


def _sides_of(columns: SortedColumns, n_rows: int, options: Options) -> np.ndarray:
    """Return for each column the sides to which a split may send missing values."""
    table = columns.table
    # No threshold lies below -inf, so in such a column missing values can be alone only on the right.
    has_no_floor = (table["n_ranks"] > 1) & (columns.values[table["values_start"] + 1] == -np.inf)
    is_indicator = (table["n_ranks"] == 2) & ~has_no_floor
    learns = ((n_rows - table["n_missing"]) / n_rows < options.opt_dense_col) & ~is_indicator
    may_go_right = {"learn": learns, "left": False, "right": True}[options.default_direction]
    may_go_left = options.default_direction != "right"
    return (MISSING_RIGHT * may_go_right + MISSING_LEFT * may_go_left + MISSING_ALONE * ~has_no_floor).astype(np.int64)


@helper
def _group(column: Any, feature: int, grouped: NodeEntries, layer: Layer, space: _Workspace) -> None:
    """Bring one column's entries and segments to this layer. A root with all rows needs no copy of the entries."""
    source, target = layer.source[column.start : column.start + column.n_entries], grouped.entries[column.start :]
    segments = grouped.segments[grouped.first_segments[feature] :]
    if layer.first_node == 0:
        n_entries = divide(source, layer.goes_right, target, space.entries) if layer.leaves_rows_out else len(source)
        segments[0].node, segments[0].stop, grouped.n_segments[feature] = 0, n_entries, n_entries > 0
        return
    above = grouped.segments[segment_range(grouped, feature)]
    n_segments = regroup(source, target, above, layer.nodes, layer.goes_right, space.entries, space.segments)
    for i in range(n_segments):
        segments[i] = space.segments[i]
    grouped.n_segments[feature] = n_segments


@helper
def _sum_categories(
    entries: np.ndarray, gradients: np.ndarray, implicit: int, node: Any, scale: FixedPoint, histogram: np.ndarray
) -> None:
    """Fill `histogram` with a node's sums for each code of a categorical column."""
    for i in range(len(histogram)):
        histogram[i] = 0
    rest = int_sums_of(node)
    sums = nothing = (np.int64(0), np.int64(0), np.int64(0), np.int64(0))
    for i in range(len(entries)):
        gradient, hessian = int_gradients_of(entries[i], gradients)
        sums = plus(sums, (gradient, hessian, np.int64(1), np.int64(0)))
        if i + 1 == len(entries) or rank_of(entries[np.uint64(i + 1)]) != rank_of(entries[i]):
            add_to_bin(histogram, rank_of(entries[i]), sums, scale)
            rest, sums = minus(rest, sums), nothing
    add_to_bin(histogram, implicit, rest, scale)


@kernel
def _search(
    features: np.ndarray,
    table: np.ndarray,
    sides: np.ndarray,
    grouped: NodeEntries,
    layer: Layer,
    criteria: SplitCriteria,
    space: _Workspace,
    candidates: np.ndarray,
    right_codes: np.ndarray,
) -> None:
    """Write each node's best split among `features`. Each is searched as it is regrouped, while it is in cache."""
    params, scale, nodes = criteria.params, criteria.scale, layer.nodes[layer.first_node :]
    all_entries = grouped.entries if layer.first_node or layer.leaves_rows_out else layer.source
    for slot in range(len(candidates)):
        clear_candidate(candidates[slot])
    for feature in features:
        column, start = table[feature], 0
        _group(column, feature, grouped, layer, space)
        for segment in grouped.segments[segment_range(grouped, feature)]:
            entries, start = all_entries[column.start + start : column.start + segment.stop], segment.stop
            slot = segment.node - layer.first_node
            if layer.is_allowed.shape[1] and not layer.is_allowed[slot, feature]:
                continue
            node, best = nodes[slot], candidates[slot]
            parent_score = score(real_sums(int_sums_of(node), scale, params), (node.lower, node.upper), params)
            if best.feature < 0:
                best.gain = max(layer.least_gain, ROUNDING * abs(parent_score))
            if not column.is_categorical:
                direction: Any = np.int64(criteria.monotone[feature])
                numeric = NumericColumn(feature, column.implicit, sides[feature], direction)
                search_numeric(entries, layer.gradients, numeric, node, parent_score, params, scale, space.blocks, best)
            else:
                histogram = space.histogram[: column.n_ranks * len(scale.lanes)]
                shrunk, by_order = space.categorical.shrunk, space.categorical.by_order
                _sum_categories(entries, layer.gradients, column.implicit, node, scale, histogram)
                found = categorical_gain(histogram, node, 0.0, params, scale, shrunk, by_order)
                if found.gain > best.gain or (found.gain == best.gain and feature < best.feature):
                    best.gain, best.rank, best.feature = found.gain, found.gain, feature
                    record_categorical(column.n_ranks, node, found, shrunk, by_order, best, right_codes[slot])
