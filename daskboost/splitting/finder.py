"""What both histogram formats search with: scoring one column of one node, and keeping the best split so far."""

import math
from typing import Any, NamedTuple, Self

import numpy as np

from daskboost.data.block import BinLayout
from daskboost.histograms.fixed_point import WIDE, FixedPoint, IntSums, minus
from daskboost.options import Options
from daskboost.runtime.heap import pop, push
from daskboost.runtime.jit import helper
from daskboost.runtime.randomness import SOFTMAX, mix, uniform
from daskboost.splitting.categorical import CategoricalWorkspace, categorical_gain, record_categorical
from daskboost.splitting.gain import SplitParams, score
from daskboost.splitting.numeric import WORKSPACE_ROWS, numeric_gain, record_numeric
from daskboost.splitting.records import (
    CANDIDATE,
    SplitCriteria,
    criteria_of,
    int_sums_of,
    outranks,
    real_sums,
    set_int_sums,
)

ROUNDING = 1e-13  # A gain below this share of the node's score is rounding error.


class SearchWorkspace(NamedTuple):
    """One thread's room to search one column."""

    histograms: np.ndarray  # int64 (2, most codes * lanes): for those of a node and its sibling.
    numeric: np.ndarray
    categorical: CategoricalWorkspace

    @classmethod
    def of(cls, layout: BinLayout, options: Options) -> Self:
        sizes = np.diff(layout.offsets)
        n_codes, n_category_codes = int(sizes.max()), int(sizes.max(where=layout.is_categorical, initial=0))
        return cls(
            np.empty((2, n_codes * len(WIDE)), np.int64),
            np.empty((WORKSPACE_ROWS, n_codes + 8), np.int64),
            CategoricalWorkspace.of(options, n_category_codes),
        )


class SplitCandidates(NamedTuple):
    """The best splits that each of several searchers has found for a batch of nodes, each among its own columns.

    Searchers are threads or workers. In the engine, task t has its built node at position 2t and its sibling after it.
    """

    nodes: np.ndarray  # int32 (n,): the node at each position, or -1.
    splits: np.ndarray  # CANDIDATE (n_searchers, n)
    right_codes: np.ndarray  # uint16 (n_searchers, n, any): the codes that each categorical split sends right.

    @classmethod
    def empty(cls, n_searchers: int, n: int, most_right_codes: int) -> Self:
        splits = np.empty((n_searchers, n), CANDIDATE)
        return cls(np.empty(n, np.int32), splits, np.empty((n_searchers, n, most_right_codes), np.uint16))


class TopColumns(NamedTuple):
    """The k columns that gain most, for each searcher and node of a batch, if anyone asks for them.

    Each is a heap of negatives, so that the worst is on top, with one spare place. Unfilled places have a gain of 0.
    """

    gains: np.ndarray  # float64 (n_searchers, n, k + 1), or (n_searchers, n, 0) if none are wanted.
    columns: np.ndarray  # int64, of the same shape.

    @classmethod
    def empty(cls, n_searchers: int, n: int, k: int) -> Self:
        shape = n_searchers, n, k and k + 1
        return cls(np.zeros(shape), np.zeros(shape, np.int64))


class SplitFinder(NamedTuple):
    """All that one thread needs to search a batch of nodes, apart from their histograms."""

    nodes: np.ndarray  # GROWING_NODE
    layout: BinLayout
    criteria: SplitCriteria
    is_allowed: np.ndarray  # uint8 (n, n_columns): 1 where the node at a position may split; (n, 0) for everywhere.
    candidates: SplitCandidates
    top_columns: TopColumns
    searcher: int  # This thread's index in the last two.
    workspace: SearchWorkspace


class Baseline(NamedTuple):
    """What a node's splits are measured against."""

    score: float
    noise: float  # The gain that rounding alone could give.
    least_gain: float  # The least that is significant, if there is a confidence level.


@helper
def baseline_of(node: Any, params: SplitParams, scale: FixedPoint) -> Baseline:
    total = real_sums(int_sums_of(node), scale, params)
    own_score = score(total, (node.lower, node.upper), params)
    dither = 8 * node.count / (scale.gradient_factor * scale.gradient_factor * (total[2] + params.reg_lambda))
    noise = ROUNDING * abs(own_score) + abs(dither)  # Never negative: a gain of 0 stands for no split at all.
    if params.confidence == 0:
        return Baseline(own_score, noise, 0.0)
    n = float(node.count)
    variance = (node.squares - total[0] * total[0] / n) / (n - 1) * n / total[2]
    return Baseline(own_score, noise, params.confidence * variance * n / (n - 1))


@helper
def take_total(nodes: np.ndarray, task: Any, total: IntSums) -> None:
    """Give a task's nodes the sums of the rows that were summed, of which `total` is the built node's.

    A root has none before, and a voter's differ from those that the split gave. Any other node's stay the same.
    """
    built = nodes[task.built]
    set_int_sums(built, total)
    if task.derived >= 0:
        set_int_sums(nodes[task.derived], minus(int_sums_of(nodes[built.parent]), total))


@helper
def score_column(
    histogram: np.ndarray, column: int, node: Any, baseline: Baseline, position: int, finder: SplitFinder
) -> bool:
    """Make the best split in a column's dense histogram the candidate at `position`, if it outranks what is there.

    Returns whether the node's descendants may be able to split on the column.
    """
    criteria, numeric = criteria_of(node, finder.criteria), finder.workspace.numeric
    shrunk, by_order, n_codes = finder.workspace.categorical
    params, scale, least_gain = criteria.params, criteria.scale, baseline.least_gain
    is_categorical, is_splittable = n_codes > 0 and finder.layout.is_categorical[column], True
    if is_categorical:
        found = categorical_gain(histogram, node, least_gain, params, scale, shrunk, by_order)
    else:
        found, is_splittable = numeric_gain(histogram, column, node, baseline.score, least_gain, criteria, numeric)

    gain = found.gain - criteria.penalties[column] if len(criteria.penalties) else found.gain
    if not (gain > baseline.noise and gain >= params.gamma and found.gain >= least_gain):
        return is_splittable
    if finder.top_columns.gains.shape[2]:
        gains = finder.top_columns.gains[finder.searcher, position]
        columns = finder.top_columns.columns[finder.searcher, position]
        pop(gains, columns, push(gains, columns, len(gains) - 1, -gain, -column))
    rank, best = gain, finder.candidates.splits[finder.searcher, position]
    if params.temperature > 0:  # The greatest of these is a draw with odds exp(gain / temperature).
        rank -= params.temperature * math.log(-math.log(uniform(mix(node.key, SOFTMAX), column)))
    if outranks(rank, column, best):
        best.gain, best.rank, best.feature = gain, rank, column
        if is_categorical:
            right_codes = finder.candidates.right_codes[finder.searcher, position]
            record_categorical(len(histogram) // len(scale.lanes), node, found, shrunk, by_order, best, right_codes)
        else:
            record_numeric(histogram, node, found, scale, numeric, best)
    return is_splittable
