"""Finding the cluster, and choosing how to run steps on it."""

import sys
from collections.abc import Sequence
from typing import Any

from daskboost.data.dataset import Dataset
from daskboost.options import Options
from daskboost.runners.local import ThreadRunner
from daskboost.runners.runner import OnProgress, Runner
from daskboost.shards.plan import Plan


def find_client(options: Options) -> Any:
    """The `distributed.Client` that was passed or is active, or None."""
    if options.client is not None or "distributed" not in sys.modules:
        return options.client
    from distributed import get_client

    try:
        return get_client()
    except ValueError:
        return None


def open_runner(
    datasets: Sequence[Dataset], plan: Plan, options: Options, client: Any, on_progress: OnProgress | None = None
) -> Runner:
    """A runner with its shards loaded, to be used as a context manager. The first data set is for training."""
    runner = ThreadRunner(datasets, plan, options)
    try:
        runner.load(on_progress or (lambda n_rows: None))
    except BaseException:
        runner.close()
        raise
    return runner
