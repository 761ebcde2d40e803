"""Catching margins up on several rounds at once, by testing every split on a block of rows as prediction does.

A tree of 63 leaves then costs about 3 ns a row, so the rows outside a sample cost little.
"""

import itertools
import threading
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy import uint64

from daskboost.data.block import BinLayout
from daskboost.model.predict.simd import BLOCK_ROWS, SPLIT_TEST, route_block
from daskboost.runtime.jit import kernel
from daskboost.runtime.scratch import scratch_floats
from daskboost.shards.journal import BinnedRouting, FinishedRound, Journal
from daskboost.shards.row_state import RowState

_MOST_LEAVES = 256  # A row's leaf is a byte.
_MOST_ROUNDS, _MOST_TREES = 32, 64  # Past these, a block's tests and features would leave the cache.
_SPLITS_PER_TABLE = 7  # One for each bit of a signed byte.
_EACH_BYTE = 0x01010101

# What splits test is a byte that is made from one bundle's code: the code less `shift`, or what a table gives for it.
_FEATURE = np.dtype([("bundle", np.int64), ("shift", np.int64), ("table_start", np.int64)])
_TREE = np.dtype([(name, np.int64) for name in ("output", "first_test", "stop_test", "first_leaf")])


class _Arrays(NamedTuple):
    features: np.ndarray  # _FEATURE, with a `table_start` of -1 for none.
    tables: np.ndarray  # uint8
    tests: np.ndarray  # SPLIT_TEST
    trees: np.ndarray  # _TREE
    values: np.ndarray  # float64: each tree's leaves from left to right.


class BlockRouting:
    """Consecutive rounds, for dense shards that are bundled alike. It gives the bits that partitions would."""

    def __init__(self, rounds: list[FinishedRound], layout: BinLayout, digits: np.ndarray, n_outputs: int) -> None:
        self.rounds, self._n_codes, self._digits = rounds, np.diff(layout.offsets), digits
        self._features: list[tuple[int, int, int]] = []
        self._tables: list[np.ndarray] = []
        self._shifted: dict[tuple[int, int], int] = {}  # Features by column and shift.
        self._tabled: dict[int, tuple[int, np.ndarray, int]] = {}  # By bundle: its last feature, table and used bits.
        self._known: dict[tuple, tuple[int, int, int]] = {}
        tests: list[tuple[int, ...]] = []
        trees, values = [], list[float]()
        for finished in rounds:
            for output, own_tests, own_values in self._trees_of(finished, n_outputs):
                trees.append((output, len(tests), len(tests) + len(own_tests), len(values)))
                tests += own_tests
                values += own_values
        self._arrays = _Arrays(
            np.array(self._features, _FEATURE),
            np.concatenate([np.empty(0, np.uint8), *self._tables]),
            np.array(tests, SPLIT_TEST),
            np.array(trees, _TREE),
            np.array(values, np.float64),
        )

    def _trees_of(self, finished: FinishedRound, n_outputs: int) -> Iterator[tuple[int, list[tuple], list[float]]]:
        """Yield each tree's output, its tests with parents first, and its leaves' values."""
        assert isinstance(finished.routing, BinnedRouting)
        (table, right_codes), leaves = finished.routing
        value_of = dict(zip(leaves.tolist(), finished.values.tolist(), strict=True))
        split_of = {row[0]: (n_outputs + 2 * i, row[1:]) for i, row in enumerate(table.tolist()) if row[1] >= 0}

        def visit(node: int, tests: list, values: list[float]) -> None:
            if node not in split_of:
                values.append(value_of[node])
                return
            left, (column, cut, missing_left, codes_start, n_codes) = split_of[node]
            feature, mask, limit = self._test_of(column, cut, missing_left, right_codes[codes_start:][:n_codes])
            position, first_leaf = len(tests), len(values)
            tests.append(None)
            visit(left, tests, values)
            tests[position] = feature * BLOCK_ROWS, *(_EACH_BYTE * b for b in (mask, limit, first_leaf, len(values)))
            visit(left + 1, tests, values)

        for output in range(n_outputs if value_of else 0):  # Checkpoints of release 0.1.0 can have empty rounds.
            tree: tuple[list, list[float]] = [], []
            visit(output, *tree)
            yield output, *tree

    def _test_of(self, column: int, cut: int, missing_left: int, right_codes: np.ndarray) -> tuple[int, int, int]:
        """Return a feature, a mask and a limit. A row goes right if its masked byte, as a signed one, is above that."""
        bundle, unit, base, lowest, n_joint = self._digits[column].item()
        if cut >= 0 and not n_joint and self._n_codes[column] <= 256:
            shift = 1 - missing_left  # It wraps the missing code, 0, around to the far right.
            if (column, shift) not in self._shifted:
                self._shifted[column, shift] = len(self._features)
                self._features.append((bundle, shift + 128, -1))
            return self._shifted[column, shift], 255, (cut - shift + 128) % 256
        split = column, cut, missing_left, right_codes.tobytes() if cut < 0 else b""
        if split not in self._known:
            goes_right = np.zeros(self._n_codes[column], np.uint8)
            if cut < 0:
                goes_right[right_codes] = 1
            else:
                goes_right[0], goes_right[cut + 1 :] = 1 - missing_left, 1
            joint = goes_right[np.arange(n_joint) // unit % base + lowest] if n_joint else goes_right
            self._known[split] = self._add_to_table(bundle, joint)
        return self._known[split]

    def _add_to_table(self, bundle: int, goes_right: np.ndarray) -> tuple[int, int, int]:
        feature, table, n_used = self._tabled.get(bundle, (-1, goes_right, _SPLITS_PER_TABLE))
        if n_used == _SPLITS_PER_TABLE:
            feature, table, n_used = len(self._features), np.zeros_like(goes_right), 0
            self._features.append((bundle, 0, sum(map(len, self._tables))))
            self._tables.append(table)
        table |= goes_right << n_used
        self._tabled[bundle] = feature, table, n_used + 1
        return feature, 1 << n_used, 0

    def add_to(self, by_column: np.ndarray, margins: np.ndarray) -> None:
        """Add the rounds to the margins of rows whose codes are (n_bundles, n_rows)."""
        scratch = scratch_floats("routing", (len(self._features) + 1) * BLOCK_ROWS // 8).view(np.uint8)
        _add_trees(
            by_column,
            self._arrays,
            self._arrays.tables if self._tables else None,
            scratch[BLOCK_ROWS:],
            scratch[:BLOCK_ROWS],
            margins,
        )


@kernel
def _add_trees(
    by_column: np.ndarray, routing: _Arrays, masks: Any, block: np.ndarray, leaves: np.ndarray, out: np.ndarray
) -> None:
    """`block`, uint8 (n_features * BLOCK_ROWS,), and `leaves`, uint8 (BLOCK_ROWS,), are scratch.

    `masks` is None if no test has one, which compiles them away.
    """
    for first in range(0, out.shape[1], BLOCK_ROWS):
        for position, feature in enumerate(routing.features):
            codes, target = by_column[feature.bundle, first : first + BLOCK_ROWS], block[position * BLOCK_ROWS :]
            if feature.table_start < 0:
                shift = np.uint8(feature.shift)
                for i in range(len(codes)):
                    target[i] = codes[i] - shift
            else:
                table = routing.tables[feature.table_start :]
                for i in range(len(codes)):
                    target[i] = table[uint64(codes[i])]
        for tree in routing.trees:
            route_block(block, routing.tests[tree.first_test : tree.stop_test], masks, leaves)
            margins, values = out[tree.output, first : first + BLOCK_ROWS], routing.values[tree.first_leaf :]
            for i in range(len(margins)):
                margins[i] += values[uint64(leaves[i])]


class BlockRoutings:
    """Makes routings for one process's shards, and keeps the last few, since all shards want the same ones."""

    def __init__(self, layout: BinLayout, n_outputs: int) -> None:
        self._layout, self._n_outputs = layout, n_outputs
        self._most_rounds = min(max(_MOST_TREES // n_outputs, 1), _MOST_ROUNDS)
        self._lock = threading.Lock()
        self._kept: dict[tuple[int, int, bool], BlockRouting | None] = {}

    def of_next_rounds(self, journal: Journal, position: int, shard: RowState) -> BlockRouting | None:
        """Return a routing of some entries from `position` on, or None unless the first is a round of small trees."""
        entries, digits = journal[position : position + self._most_rounds], shard.code_format.digits
        if digits is None or not isinstance(entries[0], FinishedRound):
            return None
        key = position, len(entries), shard.bundling is None
        with self._lock:
            if key not in self._kept:
                rounds: list = list(itertools.takewhile(self._has_small_trees, entries))
                routing = BlockRouting(rounds, self._layout, digits, self._n_outputs) if rounds else None
                self._kept = dict([*list(self._kept.items())[-3:], (key, routing)])
            return self._kept[key]

    def forget(self) -> None:
        """The next shards may follow another driver's journal, and be bundled in another way."""
        self._kept = {}

    def _has_small_trees(self, finished: Any) -> bool:
        roots, n_splits = list(range(self._n_outputs)), [0] * self._n_outputs
        for node, column in finished.routing.splits.table[["node", "feature"]].tolist():
            roots += [roots[node]] * 2
            n_splits[roots[node]] += column >= 0
        return max(n_splits) < _MOST_LEAVES
