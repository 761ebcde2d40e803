"""Drawing a sample of a shard's rows, and copying them together so that a tree costs in proportion to their number.

A gradient-based draw is minimal variance sampling (Ibragimov and Gusev, 2019). A row's chance is

    rarity * sqrt(sum over outputs of (a * gradient)^2 + (b * hessian)^2)

within some bounds, and its weight is divided by that, so every sum is unbiased. The driver chooses each a and b.
"""

import numpy as np
from numpy import uint64

from daskboost.data.block import join_starts
from daskboost.data.ragged import starts_of
from daskboost.runtime.intrinsics import bits_of_float64
from daskboost.runtime.jit import kernel
from daskboost.runtime.randomness import ROW_SAMPLE, stream, uniform
from daskboost.runtime.scratch import scratch_floats
from daskboost.shards.journal import Journal, RoundStart
from daskboost.shards.row_state import ShardArrays
from daskboost.shards.shard import Shard

LEAST_CHANCE = 1 / 16  # Of the average. A row's gradient may grow while its sample is still in use.
SCORE_BITS, LEAST_SCORE_EXPONENT, N_SCORE_BUCKETS = 4, -96, 2048  # Each power of two has 2**SCORE_BITS buckets.
WEIGHT_UNIT = 256

_NOTHING, _NO_RARITIES = np.empty(0), np.empty(0, np.uint8)
_AXES = {"labels": -1, "margins": 1, "by_column": 1, "gradients": 1}  # Along which the rows lie, if not the first.


def inverse_chances(shard: Shard) -> np.ndarray:
    """Return what a gradient-based draw has multiplied each row's weight by, or an empty array if none has."""
    arrays = shard.arrays
    if arrays.row_ids is None or not shard.config.is_gradient_based:
        return _NOTHING
    return arrays.weights if arrays.inverse_chances is None else arrays.inverse_chances


def n_stand_ins(sample: Shard) -> int:
    """Return how many of a sample's rows were not drawn, and only keep its shard from being empty."""
    return 0 if sample.takes_all_rows else int(np.count_nonzero(sample.weights == 0))


def scores_of(shard: Shard, gradients: np.ndarray, factors: tuple[float, ...]) -> np.ndarray:
    """Return each row's chance before it is bounded, in this thread's scratch."""
    scores, rarities = scratch_floats("scores", shard.n_rows), shard.arrays.rarities
    pairs = gradients.reshape(len(gradients), -1)
    _find_scores(pairs, np.array(factors), _NO_RARITIES if rarities is None else rarities, scores)
    return scores


@kernel
def _find_scores(pairs: np.ndarray, factors: np.ndarray, rarities: np.ndarray, out: np.ndarray) -> None:
    for row in range(len(out)):
        out[row] = 0.0
    for output in range(len(pairs)):
        own, a, b = pairs[output], factors[2 * output], factors[2 * output + 1]
        for row in range(len(out)):
            gradient, hessian = a * own[uint64(2 * row)], b * own[uint64(2 * row + 1)]
            out[row] += gradient * gradient + hessian * hessian
    for row in range(len(out)):
        out[row] = np.sqrt(out[row])
    for row in range(len(rarities)):
        out[row] *= rarities[row]


@kernel
def count_scores(scores: np.ndarray, weights: np.ndarray, inverse_chances: np.ndarray, counts: np.ndarray) -> None:
    """Add to a histogram, in WEIGHT_UNIT, the rows that these stand for, by the score that they have without weights.

    Rows of weight zero are left out. `weights` and `inverse_chances` may be empty.
    """
    for row in range(len(scores)):
        if not len(weights) or weights[row] != 0:
            factor = inverse_chances[row] if len(inverse_chances) else 1.0
            place = bits_of_float64(scores[row] / factor) >> (52 - SCORE_BITS)
            bucket = place - ((1023 + LEAST_SCORE_EXPONENT) << SCORE_BITS)
            counts[uint64(min(max(bucket, 0), N_SCORE_BUCKETS - 1))] += np.int64(factor * WEIGHT_UNIT)


def draw_from(shard: Shard, journal: Journal, start: RoundStart) -> ShardArrays:
    """Return copies of the rows that the round of `start` draws. Dense codes come by column.

    If there are none, one row of weight zero stands in, since no shard is empty.
    """
    config, chances = shard.config, _NOTHING
    copies_gradients = config.sample_gradients == "copied"
    shard.catch_up(journal, start)
    if start.chance_factors or copies_gradients:
        gradients = shard.take_gradients(journal, start)
    if start.chance_factors:
        chances = scores_of(shard, gradients, start.chance_factors)
    rows = scratch_floats("drawn", shard.n_rows).view(np.int64)
    key, least = stream(config.seed, ROW_SAMPLE, start.number), config.subsample * (LEAST_CHANCE if len(chances) else 1)
    n_drawn = _draw(key, shard.first_row, chances, least, shard.weights, rows)
    rows, arrays = rows[: max(n_drawn, 1)], shard.arrays

    piece = ShardArrays(
        labels=arrays.labels.take(rows, axis=-1),
        margins=arrays.margins.take(rows, axis=1),
        gradients=gradients.take(rows, axis=1) if copies_gradients else None,
        weights=None if arrays.weights is None else arrays.weights.take(rows),
        rarities=None if arrays.rarities is None else arrays.rarities.take(rows),
        row_ids=(rows + shard.first_row).astype(np.uint32),
    )
    if len(chances) or not n_drawn:
        # Rounded to float32, they take less room if they are paged.
        factors = (1 / chances.take(rows)).astype(np.float32).astype(np.float64) if n_drawn else np.zeros(1)
        if copies_gradients:
            piece.gradients[:] = piece.gradients * factors[:, None] if n_drawn else 0
        if piece.weights is None:
            piece = piece._replace(weights=factors)
        else:
            piece = piece._replace(weights=piece.weights * factors, inverse_chances=factors if len(chances) else None)
    if shard.is_sparse:
        lengths = arrays.row_starts[rows + 1] - arrays.row_starts[rows]
        starts = starts_of(lengths)
        entries = np.repeat(arrays.row_starts[rows] - starts[:-1], lengths) + np.arange(starts[-1])
        return piece._replace(codes=arrays.codes.take(entries), row_starts=starts)
    by_column = np.empty((len(arrays.by_column), len(rows)), arrays.by_column.dtype)
    _take_columns(arrays.by_column, rows, by_column)
    return piece._replace(by_column=by_column)


@kernel
def _draw(
    key: int, first_row: int, chances: np.ndarray, least: float, weights: np.ndarray, out: np.ndarray
) -> np.int64:
    """List the rows that are drawn, and return their number. `chances` are bounded in place; if empty, all are `least`.

    A chance that is not a number becomes 1, so that the round meets the gradient that caused it.
    """
    for row in range(len(chances)):
        chance = chances[row] if chances[row] < 1.0 else 1.0
        chances[row] = chance if chance > least else least
    n = uint64(0)
    for row in range(len(out)):
        is_drawn = uniform(key, first_row + row) < (chances[row] if len(chances) else least)
        if len(weights):
            is_drawn &= weights[row] != 0
        out[n] = row
        n += uint64(is_drawn)
    return np.int64(n)


@kernel
def _take_columns(by_column: np.ndarray, rows: np.ndarray, out: np.ndarray) -> None:
    for column in range(len(by_column)):
        source, target = by_column[column], out[column]
        for i in range(len(rows)):
            target[i] = source[uint64(rows[i])]


def join_pieces(pieces: list[ShardArrays]) -> ShardArrays:
    """Join what `draw_from` has returned for several shards."""
    if any(piece.weights is not None for piece in pieces):  # Some may have them only for a row that stands in.
        pieces = [p._replace(weights=np.ones(len(p.row_ids))) if p.weights is None else p for p in pieces]
    joined = {}
    for name in pieces[0].present():
        arrays = [getattr(piece, name) for piece in pieces]
        joined[name] = join_starts(arrays) if name == "row_starts" else np.concatenate(arrays, _AXES.get(name, 0))
    return ShardArrays(**joined)
