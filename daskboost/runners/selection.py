"""Choosing a fit's runner, and opening it."""

import math
from collections.abc import Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

from daskboost.data.dataset import Dataset
from daskboost.model.report import Link
from daskboost.options import Options
from daskboost.runners.base import OnProgress, Runner
from daskboost.runners.context import FitContext
from daskboost.runners.costs import seconds_in_one_process, seconds_on_workers, suits_one_process
from daskboost.runners.graph import LocalGraphRunner
from daskboost.runners.threads import ThreadRunner
from daskboost.runtime.arenas import give_back_freed_memory
from daskboost.runtime.dask_internals import current_worker
from daskboost.shards.shard import FitConfig

if TYPE_CHECKING:
    from daskboost.runtime.monitor import ClusterMonitor

_PERFECT_LINK = Link(0.0, math.inf)
_ENTRIES_WORTH_TRIMMING = 2**24


def open_runner(
    datasets: Sequence[Dataset], config: FitConfig, options: Options, client: Any, on_progress: OnProgress | None = None
) -> Runner:
    """Return a runner whose shards are loaded, for a `with` block. The first data set is for training."""
    context = FitContext.of(datasets, config, options)
    with ExitStack() as on_error:
        if client is None or _needs_no_cluster(context, options):
            runner = _local_runner(context, options)
        else:
            runner = _cluster_runner(context, options, client, on_error)
        on_error.enter_context(runner)
        try:
            runner.load(on_progress or (lambda n_rows: None))
        finally:
            datasets[0].release_chunks()
        if client is None and context.is_lazy and context.training_set.n_entries > _ENTRIES_WORTH_TRIMMING:
            give_back_freed_memory(context.n_threads)
        on_error.pop_all()
    return runner


def _needs_no_cluster(context: FitContext, options: Options) -> bool:
    """Return whether the cluster would have no part, however many workers it has and however near they are."""
    if context.is_lazy or options.parallelism == "voting":
        return False
    if options.runner == "auto":
        in_task = options.client is None and current_worker() is not None
        return in_task or (suits_one_process(context, options) and _is_quicker_here(context, options, math.inf))
    return options.runner == "threads"


def _local_runner(context: FitContext, options: Options) -> Runner:
    if options.runner in ("resident", "worker"):
        raise ValueError(
            f"runner={options.runner!r} needs a cluster. Start a distributed.Client, or use runner='auto'."
        )
    if options.runner == "graph":
        return LocalGraphRunner(context, options)
    return ThreadRunner(context, options)


def _cluster_runner(context: FitContext, options: Options, client: Any, on_error: ExitStack) -> Runner:
    # These import distributed, which a fit without a cluster should not wait for.
    from daskboost.runners.cluster.caller import ClusterCaller
    from daskboost.runtime.monitor import ClusterMonitor

    monitor = ClusterMonitor(client, options.worker_timeout)
    on_error.callback(monitor.close)
    n_workers = len(monitor.wait_for_workers())
    context = FitContext.of(context.datasets, context.config, options, n_workers)  # They are the voters.
    if options.runner == "threads" or (options.runner == "auto" and _should_run_here(context, options, monitor)):
        return ThreadRunner(context, options, monitor)
    return ClusterCaller(context, options, monitor)


def _should_run_here(context: FitContext, options: Options, monitor: ClusterMonitor) -> bool:
    """Rows on the cluster are fetched only for an objective that cannot go to them. Rows in this process may stay."""
    from daskboost.runners.cluster.worker_group import can_send, upload_rate

    if not suits_one_process(context, options):
        return False
    if callable(options.objective) and not can_send(monitor, options.objective):
        return True
    if context.training_set.is_lazy:
        return False
    n_threads, n_bytes = sum(monitor.workers.values()), context.training_set.binned_bytes
    return _is_quicker_here(context, options, n_threads) or _is_quicker_here(
        context, options, n_threads, n_bytes / upload_rate(monitor)
    )


def _is_quicker_here(context: FitContext, options: Options, cluster_threads: float, upload_seconds: float = 0) -> bool:
    there = upload_seconds + seconds_on_workers(context, options, cluster_threads, _PERFECT_LINK)
    return seconds_in_one_process(context, options, context.n_threads) <= there
