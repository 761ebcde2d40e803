"""Choosing a fit's runner, and opening it."""

import logging
import math
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

from daskboost.data.dataset import Dataset
from daskboost.options import Options
from daskboost.runners.base import OnProgress, Runner
from daskboost.runners.context import FitContext
from daskboost.runners.threads import ThreadRunner
from daskboost.runtime.dask_internals import current_worker
from daskboost.shards.shard import FitConfig

logger = logging.getLogger("daskboost")

# The costs that "auto" weighs, as docs/clusters.md explains.
_SECONDS_PER_CODE = 0.25e-9  # For each byte of binned data, in one level, on one thread.
_SECONDS_PER_EXCHANGE = 2e-3
_FETCH_BYTES_PER_SECOND = 100e6
_MAX_FETCH_BYTES = 256 * 2**20


def open_runner(
    datasets: Sequence[Dataset], config: FitConfig, options: Options, client: Any, on_progress: OnProgress | None = None
) -> Runner:
    """Return a runner whose shards are loaded, for a `with` block. The first data set is for training."""
    context = FitContext.of(datasets, config, options)
    with ExitStack() as on_error:
        if client is None or _stays_here(context, options):
            runner = _local_runner(context, options)
        else:
            runner = _cluster_runner(context, options, client, on_error)
        on_error.enter_context(runner)
        logger.info("Training with the %s runner.", runner.name)
        runner.load(on_progress or (lambda n_rows: None))
        on_error.pop_all()
    return runner


def _stays_here(context: FitContext, options: Options) -> bool:
    """Return whether the cluster would have no part, however many workers it has."""
    if any(dataset.is_lazy for dataset in context.datasets) or options.parallelism == "voting":
        return False
    if options.runner == "auto":
        in_task = options.client is None and current_worker() is not None
        return in_task or _threads_are_quicker(context, options, math.inf)
    return options.runner == "threads"


def _local_runner(context: FitContext, options: Options) -> Runner:
    if options.runner == "resident":
        raise ValueError("runner='resident' needs a cluster. Start a distributed.Client, or use runner='auto'.")
    if options.runner == "graph":
        from daskboost.runners.cluster.graph import LocalGraphRunner

        return LocalGraphRunner(context, options)
    return ThreadRunner(context, options)


def _cluster_runner(context: FitContext, options: Options, client: Any, on_error: ExitStack) -> Runner:
    # These import distributed, which a fit without a cluster should not wait for.
    from daskboost.runners.cluster.graph import GraphRunner
    from daskboost.runners.cluster.runner import ResidentRunner
    from daskboost.runtime.monitor import ClusterMonitor

    monitor = ClusterMonitor(client, options.worker_timeout)
    on_error.callback(monitor.close)
    cluster_threads = sum(monitor.wait_for_workers().values())
    context = FitContext.of(context.datasets, context.config, options, len(monitor.workers))  # They are the voters.
    name = options.runner
    if name == "auto":
        name = "threads" if _threads_are_quicker(context, options, cluster_threads) else "resident"
    kinds: dict[str, Any] = {"threads": ThreadRunner, "graph": GraphRunner, "resident": ResidentRunner}
    return kinds[name](context, options, monitor)


def _threads_are_quicker(context: FitContext, options: Options, cluster_threads: float) -> bool:
    """Return whether the binned data fits in this process, and a level costs less here than on the cluster."""
    fetched = sum(dataset.binned_bytes for dataset in context.datasets if dataset.is_lazy)
    fits = fetched <= _MAX_FETCH_BYTES and context.held_bytes <= context.budget.row_bytes
    if not fits or options.parallelism != "data":
        return False
    work = context.training_set.binned_bytes * context.config.n_outputs * _SECONDS_PER_CODE
    n_levels = options.n_estimators * ((options.max_depth or 8) + 1)
    here = work / context.n_threads + fetched / _FETCH_BYTES_PER_SECOND / n_levels
    return here <= work / cluster_threads + _SECONDS_PER_EXCHANGE
