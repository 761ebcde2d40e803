"""Data, options and probes that the runner tests share. Worker processes import this too."""

import gc
import os
import resource
import signal
import threading
import time
from contextlib import contextmanager

import dask
import dask.array as da
import numpy as np
import psutil
from distributed import Client, LocalCluster, secede

import daskboost
from daskboost.growth import stages
from daskboost.runners import costs
from daskboost.runners.cluster import registry
from daskboost.runners.cluster.runner import Probe
from daskboost.runners.cluster.session import WorkerSession
from daskboost.shards.journal import FinishedRound

OPTIONS = {
    "objective": "binary:logistic",
    "n_estimators": 6,
    "defaults": "plain",
    "learning_rate": 0.3,
    "grow_policy": "depthwise",
    "max_depth": 4,
    "max_leaves": 0,
    "min_child_weight": 1.0,
    "min_child_samples": 1,
    "reg_lambda": 1.0,
}
RUNNERS = ["resident", "graph"]


def make_rows(n_rows=12_000, n_columns=6, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.standard_normal((n_rows, n_columns), dtype=np.float32)
    y = (X[:, 0] * X[:, 1] + X[:, 2] + rng.standard_normal(n_rows) > 0).astype(np.float32)
    X[rng.random(X.shape) < 0.02] = np.nan
    return X, y


def chunked(arrays, n_rows):
    return [da.from_array(array, chunks=(n_rows, *array.shape[1:])) for array in arrays]


def fit(X, y=None, **options):
    """The bytes of the model."""
    return daskboost.train(X, y, **OPTIONS | options).to_bytes()


def fit_here(X, y, **options):
    """The reference: one thread, on data in memory."""
    return fit(X, y, runner="threads", n_jobs=1, **options)


@contextmanager
def cluster_of(n_workers, **settings):
    """A client that is not the default one, so that tests with other clusters, or none, are not disturbed."""
    settings = {"threads_per_worker": 1, "dashboard_address": "127.0.0.1:0", "silence_logs": 50} | settings
    with (
        # Otherwise the cluster checks 15 s after a kill, and closes a nanny whose worker has just been killed again.
        dask.config.set({"distributed.deploy.lost-worker-timeout": "1h"}),
        LocalCluster(n_workers=n_workers, **settings) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        yield client


def in_round(number, action):
    """Callbacks that act once, after the given round."""
    return [lambda progress: action() and None if progress.round == number else None]


def wait_until(condition, state=str, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, f"the condition never held {state()}"
        time.sleep(0.05)


def _shards(dask_worker):
    sessions = [held for (worker, _), held in registry._sessions.items() if worker == dask_worker.id]
    return {row_range: id(shard) for held in sessions for row_range, shard in held.store.shards.items()}


def shards_by_worker(client):
    return client.run(_shards)


def rows_by_worker(client):
    return {
        address: sum(stop - start for _, start, stop in row_ranges)
        for address, row_ranges in shards_by_worker(client).items()
    }


def is_clean(client):
    return not any(client.run(lambda: len(registry._sessions)).values()) and not client.cluster.scheduler.tasks


def _drives(dask_worker):
    return any(held.mailbox for (worker, _), held in registry._sessions.items() if worker == dask_worker.id)


def worker_that(client, drives):
    """The address and the process id of the driver's worker, or of another."""
    address = min(address for address, has_driver in client.run(_drives).items() if has_driver == drives)
    return address, client.run(os.getpid, workers=[address])[address]


def kill_a_worker(client, drives=False):
    """SIGKILL a worker, and return its address. Its nanny starts another."""
    address, pid = worker_that(client, drives)
    os.kill(pid, signal.SIGKILL)
    return address


def first_time(path):
    """True once, across processes."""
    try:
        path.touch(exist_ok=False)
    except FileExistsError:
        return False
    return True


def die_once(marker):
    if first_time(marker):
        os.kill(os.getpid(), signal.SIGKILL)


def before_step(number, action):
    """On a worker: act just before its next step but `number`."""
    run, countdown = WorkerSession.run, iter(range(number, -1, -1))

    def disturbed(*arguments, **keywords):
        if next(countdown, None) == 0:
            WorkerSession.run = run
            action()
        return run(*arguments, **keywords)

    WorkerSession.run = disturbed


def disturb(client, number, action):
    client.run(before_step, number, action, workers=[min(client.nthreads())])


def set_cost_of_a_code(seconds):
    costs._SECONDS_PER_CODE = seconds


def delay_probes(seconds, run=Probe.run):
    """On a worker: answer the driver's measurements of the link as a distant one would."""
    Probe.run = lambda step, context: time.sleep(seconds) or run(step, context)


def while_binning(X, action):
    """The same array, but reading its chunks has a side effect once the survey is over."""

    def read(chunk):
        if registry._sessions:
            action()
        return chunk

    return X.map_blocks(read, meta=X._meta)


def fail():
    raise ConnectionError("an error of its own")  # Which must not be taken for a lost connection.


def footprint():
    gc.collect()
    process = psutil.Process()
    return np.array([process.memory_info().rss / 2**20, process.num_fds(), threading.active_count()])


def fit_in_task(seed, runner):
    return fit(*chunked(make_rows(4000, seed=seed), 1000), runner=runner, n_estimators=2)


def assert_no_sessions():
    assert not registry._sessions


def limit_file_size(n_bytes):
    previous, hard = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (n_bytes, hard))
    return previous


def count_tasks(dask_worker):
    return len(dask_worker.state.tasks) + len(dask_worker.data)


def freeze_once(marker):
    if first_time(marker):
        os.kill(os.getpid(), signal.SIGSTOP)


def freezing(marker, chunk):
    freeze_once(marker)
    return chunk


def outlast(started, released):
    started.set()
    secede()
    return released.wait(60)


def rounds_driven():
    return sum(isinstance(entry, FinishedRound) for held in registry._sessions.values() for entry in held._journal)


def count_kernels():
    """How many forms of the engine's kernel this process has."""
    return len(stages._run.signatures)


def once_warm(chunk):
    wait_until(count_kernels, seconds=120)
    return chunk
