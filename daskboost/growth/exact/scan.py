"""The best threshold of one numeric column in one node.

Gains are not worked out for most entries. A first pass only adds up blocks of them, noting how far the running
gradient strays within each. A score is convex in the gradient and falls with the hessian, so those extremes bound
every gain in the block, and a second pass reads only the blocks that could beat the node's best split so far.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy import uint64

from daskboost.growth.exact.columns import rank_of, row_of
from daskboost.growth.exact.segments import first_above
from daskboost.histograms.fixed_point import FixedPoint
from daskboost.runtime.jit import helper, subroutine
from daskboost.splitting.gain import SplitParams, score, split_gain
from daskboost.splitting.records import int_sums_of, real_sums, set_int_sums

# Which sides missing values may take, and whether they may be alone on the left.
MISSING_RIGHT, MISSING_LEFT, MISSING_ALONE = 1, 2, 4

LEAST_BLOCK, _LONG_BLOCK, _LONG_SEGMENT = 16, 64, 2048
MOST_ENTRY_BITS = 46  # The sum of a long block is then exact as a float64, which is quicker to take than an integer.
_SLACK = 1e-11  # Bounds are raised by this share, far more than rounding can take from them.

BLOCK = np.dtype(
    [
        ("start", np.int64),  # of its entries; the implicit rows are a block with none
        ("stop", np.int64),
        ("gradient", np.int64),  # with the next two, the sums of its own rows
        ("hessian", np.int64),
        ("count", np.int64),
        ("least", np.int64),  # the extremes of its running gradient
        ("greatest", np.int64),
        ("gradient_before", np.int64),  # with the next two, the sums of the blocks that go left with it
        ("hessian_before", np.int64),
        ("count_before", np.int64),
        ("bound", np.float64),  # on the two children's scores
    ]
)


class NumericColumn(NamedTuple):
    feature: int
    implicit: int  # the rank whose rows have no entries
    sides: int  # MISSING_RIGHT, MISSING_LEFT and MISSING_ALONE, as far as they are allowed
    direction: int  # of its monotone constraint


@helper
def _floats_of(entry: int, gradients: np.ndarray) -> tuple[float, float]:
    place = row_of(entry) * uint64(2)
    return np.float64(gradients[place]), np.float64(gradients[place + uint64(1)])


@helper
def int_gradients_of(entry: int, gradients: np.ndarray) -> tuple[int, int]:
    """Return the gradient and hessian of an entry's row, in fixed point."""
    gradient, hessian = _floats_of(entry, gradients)
    return int(gradient), int(hessian)


@helper
def _sum_block(entries: np.ndarray, start: int, stop: int, gradients: np.ndarray) -> tuple[int, int, int, int]:
    """Return the gradient and hessian of some entries, and the least and greatest running gradient.

    Taking two entries at a time halves the chain of additions.
    """
    gradient, hessian, least, greatest = 0.0, 0.0, np.inf, -np.inf
    if (stop - start) & 1:
        gradient, hessian = _floats_of(entries[uint64(start)], gradients)
        least, greatest, start = gradient, gradient, start + 1
    while start < stop:
        gradient_a, hessian_a = _floats_of(entries[uint64(start)], gradients)
        gradient_b, hessian_b = _floats_of(entries[uint64(start + 1)], gradients)
        between, gradient = gradient + gradient_a, gradient + (gradient_a + gradient_b)
        hessian, start = hessian + (hessian_a + hessian_b), start + 2
        low, high = between if between < gradient else gradient, between if between > gradient else gradient
        least, greatest = low if low < least else least, high if high > greatest else greatest
    return int(gradient), int(hessian), int(least), int(greatest)


@subroutine
def _sum_blocks(
    entries: np.ndarray, gradients: np.ndarray, implicit: int, node: Any, blocks: np.ndarray
) -> tuple[int, int]:
    """Fill `blocks` in order of rank, missing values first. Return how many hold those, and how many there are."""
    size = _LONG_BLOCK if len(entries) >= _LONG_SEGMENT else LEAST_BLOCK
    ends = first_above(entries, 0), first_above(entries, implicit), len(entries)
    rest_gradient, rest_hessian = node.gradient, node.hessian
    start = n_blocks = n_missing = implicit_block = 0
    for stretch in range(3):
        while start < ends[stretch]:
            stop = min(start + size, ends[stretch])
            gradient, hessian, least, greatest = _sum_block(entries, start, stop, gradients)
            block = blocks[uint64(n_blocks)]
            block.start, block.stop, block.count = start, stop, stop - start
            block.gradient, block.hessian, block.least, block.greatest = gradient, hessian, least, greatest
            rest_gradient, rest_hessian = rest_gradient - gradient, rest_hessian - hessian
            start, n_blocks = stop, n_blocks + 1
        if stretch == 0:
            n_missing = n_blocks + (implicit == 0 and len(entries) < node.count)
        elif stretch == 1:
            implicit_block, n_blocks = n_blocks, n_blocks + (len(entries) < node.count)
    if len(entries) < node.count:
        block = blocks[implicit_block]
        block.start = block.stop = 0
        block.gradient = block.least = block.greatest = rest_gradient
        block.hessian, block.count = rest_hessian, node.count - len(entries)
    return n_missing, n_blocks


@subroutine
def _bound_blocks(blocks: np.ndarray, node: Any, params: SplitParams, scale: FixedPoint) -> int:
    """Give the blocks their bounds and the sums before them, and return the one with the highest bound."""
    gradient_unit, hessian_unit = 1 / scale.gradient_factor, 1 / scale.hessian_factor
    lightest, bounds = max(params.min_child_weight, hessian_unit), (node.lower, node.upper)
    gradient = hessian = count = top = 0
    highest = -np.inf
    for index in range(len(blocks)):
        block = blocks[index]
        block.gradient_before, block.hessian_before, block.count_before = gradient, hessian, count
        left_weight = max(hessian * hessian_unit, lightest)
        right_weight = max((node.hessian - hessian - block.hessian) * hessian_unit, lightest)
        bound = -np.inf
        for extreme in (gradient + block.least, gradient + block.greatest):
            left, right = extreme * gradient_unit, (node.gradient - extreme) * gradient_unit
            if params.is_plain:
                scores = left * left * (1 / (left_weight + params.reg_lambda))
                scores += right * right * (1 / (right_weight + params.reg_lambda))
            else:
                scores = score((left, left_weight, left_weight), bounds, params)
                scores += score((right, right_weight, right_weight), bounds, params)
            bound = max(bound, scores)
        block.bound = bound
        if bound > highest:
            top, highest = index, bound
        gradient, hessian, count = gradient + block.gradient, hessian + block.hessian, count + block.count
    return top


@helper
def _gain_of(
    gradient: int,
    hessian: int,
    node: Any,
    parent_score: float,
    direction: int,
    params: SplitParams,
    scale: FixedPoint,
) -> float:
    """Return the gain with these sums on the left. It starts from the lighter side, so mirrored splits tie exactly."""
    if (2 * hessian, 2 * gradient) > (node.hessian, node.gradient):
        gradient, hessian, direction = node.gradient - gradient, node.hessian - hessian, -direction
    side, total = real_sums((gradient, hessian, 0, 0), scale, params), real_sums(int_sums_of(node), scale, params)
    return split_gain(side, total, parent_score, (node.lower, node.upper), direction, params, params.is_plain)


@helper
def search_numeric(
    entries: np.ndarray,
    gradients: np.ndarray,
    column: NumericColumn,
    node: Any,
    parent_score: float,
    params: SplitParams,
    scale: FixedPoint,
    space: np.ndarray,
    best: Any,
) -> None:
    """Replace the candidate `best` with any better split. Its cut is the highest rank on the left.

    `entries` are the node's in this column, and `space` is scratch for their blocks.
    """
    feature, implicit, sides, direction = column
    n_missing, n_blocks = _sum_blocks(entries, gradients, implicit, node, space)
    for missing_left in range(2):
        if not sides & (MISSING_LEFT if missing_left else MISSING_RIGHT):
            continue
        if missing_left and sides & MISSING_RIGHT and n_missing == 0:  # These are the same splits again.
            continue
        blocks = space[0 if missing_left else n_missing : n_blocks]
        top = _bound_blocks(blocks, node, params, scale)
        for turn in range(-1 if len(blocks) else 0, len(blocks)):  # The likeliest goes first, to rule others out.
            block = blocks[uint64(top if turn < 0 else turn)]
            if block.bound - parent_score + _SLACK * (abs(block.bound) + abs(parent_score)) < best.gain:
                if turn < 0:
                    break
                continue
            if turn == top:
                continue
            gradient, hessian, count = block.gradient_before, block.hessian_before, block.count_before
            for i in range(block.start, max(block.stop, 1)):
                if block.stop:
                    row_gradient, row_hessian = int_gradients_of(entries[uint64(i)], gradients)
                    cut = rank_of(entries[uint64(i)])
                    gradient, hessian, count = gradient + row_gradient, hessian + row_hessian, count + 1
                    if i + 1 < len(entries) and rank_of(entries[uint64(i + 1)]) == cut:
                        continue
                else:
                    cut = implicit
                    gradient, hessian, count = gradient + block.gradient, hessian + block.hessian, count + block.count
                gain = _gain_of(gradient, hessian, node, parent_score, direction, params, scale)
                if gain < best.gain or min(count, node.count - count) < params.min_child_samples:
                    continue
                if (cut or sides & MISSING_ALONE) and (gain > best.gain or _wins_tie(feature, missing_left, cut, best)):
                    set_int_sums(best, (gradient, hessian, count, 0))
                    best.gain = best.rank = gain
                    best.feature, best.cut, best.missing_left, best.n_codes = feature, cut, missing_left, 0


@helper
def _wins_tie(feature: int, missing_left: int, cut: int, best: Any) -> bool:
    """Break a tie as XGBoost does.

    The lower feature wins. Within one, missing values on the right win with the lowest cut, or else the highest cut
    does.
    """
    if feature != best.feature:
        return feature < best.feature
    return missing_left == best.missing_left and (cut > best.cut) == missing_left
