"""Turning a block of rows into planes: one byte per row, on which a split is a single vector comparison.

A numeric plane holds each value's rank among 255 of its column's thresholds, with missing values at one end.
A categorical plane holds the row's byte from one table of `rules`.
"""

from typing import Any

import numpy as np

from daskboost.data.ragged import starts_of
from daskboost.jit import helper, kernel
from daskboost.model.float32 import round_down
from daskboost.model.rules import table_entry
from daskboost.model.vectors import BLOCK, FAN_OUT, count_below

_RANKS_PER_PLANE = 255
_LOWEST, _HIGHEST = -128, 127  # Vector units compare signed bytes.
_MISSING_RANK = -1

# The columns of the table that describes each used column of X.
_FEATURE, _FIRST_TIER, _STOP_TIER, _FIRST_PLANE, _STOP_PLANE = range(5)


class Planes:
    """The planes that some splits need. Split i goes right if ``plane[of_split[i]] & masks[i] > limits[i]``."""

    def __init__(self, splits: np.ndarray) -> None:
        self.of_split = np.empty(len(splits), np.int64)
        self.masks = np.where(splits["bit"], splits["bit"], 0xFF)
        self.limits = np.zeros(len(splits), np.int64)
        self._planes: list[tuple[int, int]] = []  # (first rank or table start, the byte of a missing value)
        self._tiers: list[np.ndarray] = []
        order = np.argsort(splits["feature"], kind="stable")
        features, starts = np.unique(splits["feature"][order], return_index=True)
        columns = []
        for feature, members in zip(features, np.split(order, starts[1:]), strict=False):
            first_tier, first_plane = len(self._tiers), len(self._planes)
            add = self._add_categorical if splits["bit"][members[0]] else self._add_numeric
            add(splits, members)
            columns.append((feature, first_tier, len(self._tiers), first_plane, len(self._planes)))
        self.n_planes = len(self._planes)
        self._columns = np.array(columns, np.int64).reshape(-1, 5)
        self._plane_table = np.array(self._planes, np.int64).reshape(-1, 2)
        self._tier_starts = starts_of([len(tier) for tier in self._tiers])
        keys = np.concatenate([np.empty(0), *self._tiers])
        self._keys = {np.dtype(np.float64): keys, np.dtype(np.float32): round_down(keys)}

    def _add_numeric(self, splits: np.ndarray, members: np.ndarray) -> None:
        thresholds, ranks = np.unique(splits["threshold"][members], return_inverse=True)
        pages, places = np.divmod(ranks, _RANKS_PER_PLANE)
        kinds, planes = np.unique(2 * pages + splits["missing_right"][members], return_inverse=True)
        self.of_split[members], self.limits[members] = len(self._planes) + planes, places + _LOWEST
        self._planes += [(kind // 2 * _RANKS_PER_PLANE, _HIGHEST if kind % 2 else _LOWEST) for kind in kinds.tolist()]
        self._tiers += _search_tiers(thresholds)

    def _add_categorical(self, splits: np.ndarray, members: np.ndarray) -> None:
        tables, planes = np.unique(splits["table"][members], return_inverse=True)
        self.of_split[members] = len(self._planes) + planes
        # The top bit is stored inverted: a signed comparison can then tell it, too, from its absence.
        self.limits[members] = np.where(splits["bit"][members] == 0x80, _LOWEST, 0)
        self._planes += [(table, 0) for table in tables.tolist()]

    def arguments(self, dtype: np.dtype) -> tuple[Any, ...]:
        """What `fill_planes` needs for rows of this type, fresh scratch included."""
        scratch = np.empty(BLOCK, dtype), np.empty(BLOCK, np.int32)
        return self._columns, self._plane_table, self._tier_starts, self._keys[dtype], *scratch


def _search_tiers(keys: np.ndarray) -> list[np.ndarray]:
    """A search tree over sorted keys, root first. A tier lists the last key of each group in the tier below."""
    padded = np.concatenate([keys, np.full(FAN_OUT - len(keys) % FAN_OUT, np.inf)])
    return [padded] if len(padded) == FAN_OUT else [*_search_tiers(keys[FAN_OUT - 1 :: FAN_OUT]), padded]


@helper
def _rank(values: Any, tier_starts: Any, keys: Any, ranks: Any) -> None:
    for i in range(BLOCK):
        ranks[i] = 0
    for tier in range(len(tier_starts)):
        start = tier_starts[tier]
        for i in range(BLOCK):
            group = FAN_OUT * ranks[i]
            ranks[i] = group + count_below(keys, start + group, values[i])
    for i in range(BLOCK):
        ranks[i] |= _MISSING_RANK * np.int32(values[i] != values[i])  # A conditional store would be far slower.


@kernel
def fill_planes(X: Any, first_row: int, n_rows: int, tables: Any, arguments: Any, planes: Any) -> None:
    """Fill int8 `planes`, laid end to end, from up to BLOCK flattened rows. Lanes past the last get any bytes."""
    cells, row_step, column_step = X
    columns, plane_table, tier_starts, keys, values, ranks = arguments
    for column in range(len(columns)):
        start = first_row * row_step + columns[column, _FEATURE] * column_step
        for i in range(n_rows):
            values[i] = cells[np.uint64(start + i * row_step)]
        first_tier, stop_tier = columns[column, _FIRST_TIER], columns[column, _STOP_TIER]
        first_plane, stop_plane = columns[column, _FIRST_PLANE], columns[column, _STOP_PLANE]
        if tables is not None and first_tier == stop_tier:
            for i in range(n_rows):
                ranks[i] = table_entry(values[i])
            for plane in range(first_plane, stop_plane):
                table, out = tables[plane_table[plane, 0] :], planes[plane * BLOCK :]
                for i in range(n_rows):
                    out[i] = table[np.uint32(ranks[i])] ^ 0x80
            continue
        _rank(values, tier_starts[first_tier:stop_tier], keys, ranks)
        for plane in range(first_plane, stop_plane):
            shift, missing, out = (
                np.int32(_LOWEST - plane_table[plane, 0]),
                np.int8(plane_table[plane, 1]),
                planes[plane * BLOCK :],
            )
            for i in range(BLOCK):
                code = min(max(np.int32(ranks[i] + shift), np.int32(_LOWEST)), np.int32(_HIGHEST))
                out[i] = missing if ranks[i] == _MISSING_RANK else np.int8(code)
