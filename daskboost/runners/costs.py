"""Estimates of a fit's time, by which runner="auto" chooses where it runs, and leaf-wise growth how far to speculate.

docs/clusters.md explains them. The network's part in them is measured, and only the processor's is assumed.
"""

import math

from daskboost.model.report import Link
from daskboost.options import Options
from daskboost.runners.base import FAN_IN
from daskboost.runners.context import FitContext

WIRE_BIN_BYTES = 5  # About what a bin takes once it is packed.
_SECONDS_PER_CODE = 0.25e-9  # For each byte of binned data, in one level, on one thread.
_SECONDS_PER_BIN = 10e-9  # To pack, add and search it, on one thread.
_SECONDS_PER_EXCHANGE = 5e-4  # The Python around it.
_USUAL_DEPTH, _USUAL_LEAVES = 8, 31


def suits_one_process(context: FitContext, options: Options) -> bool:
    """Return whether the driver's process could hold all rows in RAM, and the options allow that."""
    return context.held_bytes <= context.budget.row_bytes and options.parallelism == "data"


def seconds_in_one_process(context: FitContext, options: Options, n_threads: float) -> float:
    return _n_levels(options) * _level_seconds(context) / n_threads


def seconds_on_workers(context: FitContext, options: Options, n_threads: float, link: Link) -> float:
    """Return the time with the rows spread over workers that have `n_threads` in all."""
    n_histograms = options.max_leaves or (2 ** min(options.max_depth - 1, 20) if options.max_depth else _USUAL_LEAVES)
    sending = options.n_estimators * _n_bins(context, n_histograms) * WIRE_BIN_BYTES / link.bytes_per_second
    waiting = _n_levels(options) * (link.latency + _SECONDS_PER_EXCHANGE)
    return seconds_in_one_process(context, options, n_threads) + sending + waiting


def speculation_for(context: FitContext, n_leaves: int, n_workers: int, link: Link) -> float:
    """Return the share of a tree's remaining splits to guess at in each expansion.

    More guesses save exchanges, and wrong ones waste histograms. Counted on trees of 63 to 1,023 leaves, the best share
    is about the cube root of three times what an exchange costs over what a whole tree's small histograms do.
    """
    exchange = math.ceil(math.log(n_workers, FAN_IN)) * link.latency + _SECONDS_PER_EXCHANGE
    sending = WIRE_BIN_BYTES / link.bytes_per_second * (1 - 1 / n_workers)
    histograms = _n_bins(context, n_leaves) * (sending + _SECONDS_PER_BIN / context.n_threads)
    histograms += _level_seconds(context) / (2 * n_workers * context.n_threads)
    return min(1.0, math.cbrt(3 * exchange / histograms))


def _n_levels(options: Options) -> int:
    return options.n_estimators * ((options.max_depth or _USUAL_DEPTH) + 1)


def _level_seconds(context: FitContext) -> float:
    return context.training_set.binned_bytes * context.copied_share * context.config.n_outputs * _SECONDS_PER_CODE


def _n_bins(context: FitContext, n_histograms: int) -> int:
    """Return the bins that have rows in this many histograms for each output, at most."""
    n_bins = min(n_histograms * int(context.config.layout.offsets[-1]), context.training_set.n_entries)
    return context.config.n_outputs * n_bins
