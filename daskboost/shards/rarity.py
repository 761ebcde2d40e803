"""How rare a row's categories are, which raises its chance of being drawn.

The noise that sampling adds to a leaf is least if rows are drawn in inverse proportion to the root of the leaf's size.
A rare level makes a small leaf, whatever its gradients are.
"""

import numpy as np

from daskboost.data.block import BinLayout
from daskboost.shards.journal import RareBins
from daskboost.shards.row_state import RowState

_MOST_FLAG_CODES = 4  # Two values, with the missing code. One-hot columns are categories too.
_RARE_SHARE = 1 / 256  # Numeric bins have this share of the rows.
_LEAST_ROWS = 100  # Little can be learnt from a level with fewer, so those are no more urgent.


def watched_columns(layout: BinLayout) -> np.ndarray:
    return np.flatnonzero(layout.is_categorical | (np.diff(layout.offsets) <= _MOST_FLAG_CODES))


def count_bins(shard: RowState, layout: BinLayout) -> np.ndarray:
    """Return the rows of positive weight in each bin, at least for the watched columns. They must not be bundled."""
    arrays, offsets = shard.arrays, layout.offsets
    counted = slice(None) if arrays.weights is None else arrays.weights > 0
    if shard.is_sparse:
        entries = counted if arrays.weights is None else np.repeat(arrays.weights > 0, np.diff(arrays.row_starts))
        return np.bincount(arrays.codes[entries], minlength=offsets[-1])
    counts = np.zeros(offsets[-1], np.int64)
    for column in watched_columns(layout).tolist():
        own = counts[offsets[column] : offsets[column + 1]]
        own[:] = np.bincount(arrays.by_column[column, counted], minlength=len(own))
    return counts


def rare_bins(counts: np.ndarray, n_rows: int, layout: BinLayout) -> RareBins | None:
    """Return the rarity of each bin, or None if none is rare. That of zeros never is, since sparse rows lack it."""
    is_watched = np.zeros(len(layout.absent_codes), np.bool_)
    is_watched[watched_columns(layout)] = True
    may_be_rare = np.repeat(is_watched, np.diff(layout.offsets)) & (counts > 0)
    may_be_rare[layout.offsets[:-1] + layout.absent_codes] = False
    rarities = np.sqrt(_RARE_SHARE * n_rows / np.maximum(counts, _LEAST_ROWS))
    rarities = np.where(may_be_rare, rarities.round().clip(1, 255), 1).astype(np.uint8)
    columns = np.flatnonzero(np.maximum.reduceat(rarities, layout.offsets[:-1]) > 1)
    return RareBins(rarities, columns) if len(columns) else None


def rarities_of_rows(shard: RowState, layout: BinLayout, rare: RareBins) -> np.ndarray:
    arrays, rarities = shard.arrays, np.ones(shard.n_rows, np.uint8)
    if shard.is_sparse:
        rows = np.flatnonzero(np.diff(arrays.row_starts))
        rarities[rows] = np.maximum.reduceat(rare.rarities.take(arrays.codes), arrays.row_starts[rows])
        return rarities
    for column in rare.columns.tolist():
        np.maximum(rarities, rare.rarities[layout.offsets[column] :].take(arrays.by_column[column]), out=rarities)
    return rarities
