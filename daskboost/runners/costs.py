"""Estimates of a fit's time in one process and on a cluster, by which runner="auto" chooses.

docs/clusters.md explains them. The network's part in them is measured, and only the processor's is assumed.
"""

from daskboost.model.report import Link
from daskboost.options import Options
from daskboost.runners.context import FitContext

WIRE_BIN_BYTES = 5  # About what a bin takes once it is packed.
_SECONDS_PER_CODE = 0.25e-9  # For each byte of binned data, in one level, on one thread.
_SECONDS_PER_LEVEL = 5e-4  # The Python around an exchange.
_USUAL_DEPTH, _USUAL_LEAVES = 8, 31


def seconds_in_one_process(context: FitContext, options: Options, n_threads: float) -> float:
    work = context.training_set.binned_bytes * context.config.n_outputs * _SECONDS_PER_CODE
    return _n_levels(options) * work / n_threads


def seconds_on_workers(context: FitContext, options: Options, n_threads: float, link: Link) -> float:
    """Return the time with the rows spread over workers that have `n_threads` in all."""
    n_histograms = options.max_leaves or (2 ** min(options.max_depth - 1, 20) if options.max_depth else _USUAL_LEAVES)
    n_bins = min(n_histograms * int(context.config.layout.offsets[-1]), context.training_set.n_entries)
    sending = options.n_estimators * context.config.n_outputs * n_bins * WIRE_BIN_BYTES / link.bytes_per_second
    waiting = _n_levels(options) * (link.latency + _SECONDS_PER_LEVEL)
    return seconds_in_one_process(context, options, n_threads) + sending + waiting


def _n_levels(options: Options) -> int:
    return options.n_estimators * ((options.max_depth or _USUAL_DEPTH) + 1)
