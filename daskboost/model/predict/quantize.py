"""Quantized columns: one byte for each row of a block, on which a split is a single vector comparison.

A numeric quantized column holds each value's rank among 255 of its feature's thresholds, with missing values at one
end. A categorical one holds each row's byte from one table of `PackedNodes`. One feature may need several.
"""

from typing import Any, NamedTuple

import numpy as np

from daskboost.data.ragged import starts_of
from daskboost.model.predict.packed_nodes import table_entry
from daskboost.model.predict.simd import BLOCK_ROWS, FAN_OUT, count_below
from daskboost.model.thresholds import round_down
from daskboost.runtime.jit import helper, kernel
from daskboost.runtime.scratch import aligned, thread_scratch

_RANKS_PER_COLUMN = 255
_LOWEST, _HIGHEST = -128, 127  # Vector units compare signed bytes.
_MISSING_RANK = -1

# A used column of X, with its ranges of search tiers and of quantized columns. A categorical one has no tiers.
_FEATURE = np.dtype(
    [(name, np.int64) for name in ("index", "first_tier", "stop_tier", "first_column", "stop_column")], align=True
)
# A quantized column. It starts at a rank if it is numeric, and else at a place in the tables.
_COLUMN = np.dtype([("start", np.int64), ("missing_code", np.int64)], align=True)


class Quantizer(NamedTuple):
    """What `quantize` reads and writes, for one thread and one type of X."""

    features: np.ndarray  # _FEATURE
    columns: np.ndarray  # _COLUMN
    tier_starts: np.ndarray  # int64: where each tier starts in `keys`
    keys: np.ndarray  # every feature's search tree over its thresholds, in the type of X
    values: np.ndarray  # (BLOCK_ROWS,) in the type of X: scratch for one feature
    ranks: np.ndarray  # int32 (BLOCK_ROWS,): scratch for the same
    codes: np.ndarray  # int8 (n_columns * BLOCK_ROWS,): the quantized columns, end to end


class QuantizedColumns:
    """The columns that some packed splits need. Split i sends a row right if ``code & masks[i] > limits[i]``.

    That code is the row's byte in column ``of_split[i]``.
    """

    def __init__(self, splits: np.ndarray) -> None:
        self.of_split = np.empty(len(splits), np.int64)
        self.masks = np.where(splits["bit"], splits["bit"], 0xFF)
        self.limits = np.zeros(len(splits), np.int64)
        self._listed: list[tuple[int, int]] = []  # The fields of each _COLUMN so far.
        self._tiers: list[np.ndarray] = []
        order = np.argsort(splits["feature"], kind="stable")
        used, starts = np.unique(splits["feature"][order], return_index=True)
        features = []
        for feature, members in zip(used, np.split(order, starts[1:]), strict=False):
            first_tier, first_column = len(self._tiers), len(self._listed)
            add = self._add_categorical if splits["bit"][members[0]] else self._add_numeric
            add(splits, members)
            features.append((feature, first_tier, len(self._tiers), first_column, len(self._listed)))
        self._features, self._columns = np.array(features, _FEATURE), np.array(self._listed, _COLUMN)
        self._tier_starts = starts_of([len(tier) for tier in self._tiers])
        keys = np.concatenate([np.empty(0), *self._tiers])
        self._keys = {np.dtype(np.float64): keys, np.dtype(np.float32): round_down(keys)}

    def _add_numeric(self, splits: np.ndarray, members: np.ndarray) -> None:
        """Add a column for each run of one feature's thresholds and each side to which its missing values go."""
        thresholds, ranks = np.unique(splits["threshold"][members], return_inverse=True)
        runs, places = np.divmod(ranks, _RANKS_PER_COLUMN)
        kinds, columns = np.unique(2 * runs + splits["missing_right"][members], return_inverse=True)
        self.of_split[members], self.limits[members] = len(self._listed) + columns, places + _LOWEST
        self._listed += [(kind // 2 * _RANKS_PER_COLUMN, _HIGHEST if kind % 2 else _LOWEST) for kind in kinds.tolist()]
        self._tiers += _search_tiers(thresholds)

    def _add_categorical(self, splits: np.ndarray, members: np.ndarray) -> None:
        """Add a column for each of one feature's tables."""
        tables, columns = np.unique(splits["table"][members], return_inverse=True)
        self.of_split[members] = len(self._listed) + columns
        # The top bit is stored inverted: a signed comparison can then tell it, too, from its absence.
        self.limits[members] = np.where(splits["bit"][members] == 0x80, _LOWEST, 0)
        self._listed += [(table, 0) for table in tables.tolist()]

    def quantizer(self, dtype: np.dtype) -> Quantizer:
        """Return a quantizer for rows of this type, which is valid until this thread asks for another."""
        values, ranks = np.empty(BLOCK_ROWS, dtype), np.empty(BLOCK_ROWS, np.int32)
        n_codes = len(self._columns) * BLOCK_ROWS
        codes = thread_scratch("quantized", n_codes, lambda length: aligned(np.empty, (length,), np.int8))[:n_codes]
        return Quantizer(self._features, self._columns, self._tier_starts, self._keys[dtype], values, ranks, codes)


def _search_tiers(keys: np.ndarray) -> list[np.ndarray]:
    """Return a search tree over sorted keys, root first. A tier lists the last key of each group in the tier below."""
    padded = np.concatenate([keys, np.full(FAN_OUT - len(keys) % FAN_OUT, np.inf)])
    return [padded] if len(padded) == FAN_OUT else [*_search_tiers(keys[FAN_OUT - 1 :: FAN_OUT]), padded]


@helper
def _rank(values: Any, tier_starts: Any, keys: Any, ranks: Any) -> None:
    """Write to `ranks` how many of one feature's thresholds are below each value, or _MISSING_RANK for NaN."""
    for i in range(BLOCK_ROWS):
        ranks[i] = 0
    for tier in range(len(tier_starts)):
        start = tier_starts[tier]
        for i in range(BLOCK_ROWS):
            group = FAN_OUT * ranks[i]
            ranks[i] = group + count_below(keys, start + group, values[i])
    for i in range(BLOCK_ROWS):
        ranks[i] |= _MISSING_RANK * np.int32(values[i] != values[i])  # A conditional store would be far slower.


@kernel
def quantize(X: Any, first_row: int, n_rows: int, tables: Any, quantizer: Quantizer) -> None:
    """Fill ``quantizer.codes`` from up to BLOCK_ROWS rows of the flattened X. Places past the last get any bytes."""
    cells, row_step, column_step = X
    columns, values, ranks, codes = quantizer.columns, quantizer.values, quantizer.ranks, quantizer.codes
    for feature in quantizer.features:
        start = first_row * row_step + feature.index * column_step
        for i in range(n_rows):
            values[i] = cells[np.uint64(start + i * row_step)]
        if tables is not None and feature.first_tier == feature.stop_tier:
            for i in range(n_rows):
                ranks[i] = table_entry(values[i])
            for column in range(feature.first_column, feature.stop_column):
                table, out = tables[columns[column].start :], codes[column * BLOCK_ROWS :]
                for i in range(n_rows):
                    out[i] = table[np.uint32(ranks[i])] ^ 0x80
            continue
        _rank(values, quantizer.tier_starts[feature.first_tier : feature.stop_tier], quantizer.keys, ranks)
        for column in range(feature.first_column, feature.stop_column):
            shift, missing = np.int32(_LOWEST - columns[column].start), np.int8(columns[column].missing_code)
            out = codes[column * BLOCK_ROWS :]
            for i in range(BLOCK_ROWS):
                code = min(max(np.int32(ranks[i] + shift), np.int32(_LOWEST)), np.int32(_HIGHEST))
                out[i] = missing if ranks[i] == _MISSING_RANK else np.int8(code)
