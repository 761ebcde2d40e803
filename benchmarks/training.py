"""From a workload to the contenders that the harness times."""

import contextlib
import logging
import logging.handlers
import os
import re
import subprocess
import sys
import tempfile
import uuid
from dataclasses import replace
from functools import partial

import dask.array
import dask.dataframe
import distributed
import numpy as np
import pandas as pd

import daskboost
from benchmarks.harness import Contender
from benchmarks.peers import limit_threads, needs, peers_for
from benchmarks.problems import BINARY, RANKING
from benchmarks.workloads import N_FOLDS

WARM_UP = {"n_estimators": 2}
_WARM_UP_CELLS = 2_000_000
_PEERS_LAMBDAS = {"ndcg_truncation": 30, "distance_weight": True, "normalize_lambdas": True}  # As the peers' defaults.


@contextlib.contextmanager
def local_cluster(n_workers, threads):
    settings = {"host": "127.0.0.1", "dashboard_address": None, "silence_logs": logging.CRITICAL}
    with (
        distributed.LocalCluster(n_workers=n_workers, threads_per_worker=threads, **settings) as cluster,
        distributed.Client(cluster) as client,
    ):
        yield client


def chunked(array, n_chunks, client=None):
    """A Dask array. With a client, its chunks lie in the workers' memory, in equal consecutive shares.

    With a client, `array` may also be a pandas frame or series, which gives Dask's kind of the same.
    """
    positions = np.array_split(np.arange(len(array)), min(n_chunks, len(array)))
    parts = [array[rows[0] : rows[-1] + 1] for rows in positions]
    chunks = (tuple(map(len, parts)), *((size,) for size in array.shape[1:]))
    if client is None:
        return dask.array.from_array(array, chunks, name=False)
    name, workers = f"input-{uuid.uuid4().hex}", sorted(client.nthreads())
    futures = {}
    for worker, share in zip(workers, np.array_split(range(len(parts)), len(workers)), strict=True):
        keyed = {(name, int(i), *[0] * (array.ndim - 1)): parts[i] for i in share}
        futures |= client.scatter(keyed, workers=[worker], direct=True)
    if isinstance(array, pd.DataFrame | pd.Series):
        return dask.dataframe.from_delayed([futures[key] for key in sorted(futures)], array[:0], verify_meta=False)
    return dask.array.Array(futures, name, chunks, meta=array[:0])


def _in_chunks(problem, n_chunks, client):
    if not n_chunks:
        return problem
    return replace(problem, X=chunked(problem.X, n_chunks, client), y=chunked(problem.y, n_chunks, client))


def _small(problem):
    """The rows on which every library warms up. On a cluster it takes them all, since our runner goes by the size."""
    return problem.head(max(_WARM_UP_CELLS // problem.X.shape[1], 2000))


def _cluster_of(workload):
    return local_cluster(*workload.cluster) if workload.cluster else contextlib.nullcontext()


def _scorer(problem, result, **notes):
    """`result` is a predict function, or the loss that cross-validation found."""
    return lambda: {"loss": float(problem.loss(result(problem.X_test)) if callable(result) else result), **notes}


def fit_daskboost(workload, problem, threads, estimator=False, **changes):
    options = workload.options | {"objective": problem.objective, "defaults": "plain", "verbose": False} | changes
    if not workload.cluster:
        options["n_jobs"] = threads
    if problem.objective == RANKING:
        options |= _PEERS_LAMBDAS
    if workload.is_cv:
        data = daskboost.Dataset(problem.X, problem.y, n_jobs=threads)
        return daskboost.cv(data, n_folds=N_FOLDS, **options).filter(regex="^(?!train).*mean").iloc[-1, -1]
    if estimator:
        assert problem.objective == BINARY
        classifier = daskboost.DaskBoostClassifier(**options).fit(problem.X, problem.y)
        return lambda X: classifier.predict_proba(X)[:, 1]
    if "eval_metric" in options:
        options["eval_set"] = [(problem.X_test, problem.y_test)]
    return daskboost.train(problem.X, problem.y, sample_weight=problem.weights, qid=problem.qid, **options).predict


@contextlib.contextmanager
def _prepare_ours(workload, problem, threads, n_chunks=None, **changes):
    log, logger = logging.handlers.BufferingHandler(10_000), logging.getLogger("daskboost")
    logger.addHandler(log)
    logger.setLevel(logging.INFO)
    has_categories = "categories" in needs(problem, {})

    def job():
        log.flush()
        result = fit_daskboost(workload, data, threads, **changes)
        runners = re.findall(r"the (\w+) runner", " ".join(record.getMessage() for record in log.buffer))
        notes = [f"auto chose {runners[0]}"] if workload.cluster and "runner" not in changes else []
        if has_categories and (model := getattr(result, "__self__", None)):
            notes.append(f"{model.options['cat_split']} categories")
        return _scorer(problem, result, note=", ".join(notes))

    with _cluster_of(workload) as client:
        data = _in_chunks(problem, n_chunks or workload.n_chunks, client)
        fit_daskboost(workload, data if client else _small(problem), threads, **changes | WARM_UP)
        yield job


@contextlib.contextmanager
def _prepare_peer(peer, workload, problem, threads):
    def fit(data, options):
        if client:
            return peer.train(data, options, workload.cluster[1], client)
        return peer.cv(data, options, threads) if workload.is_cv else peer.train(data, options, threads)

    limit_threads(threads)
    with _cluster_of(workload) as client:
        data = _in_chunks(problem, workload.n_chunks, client)
        fit(data if client else _small(problem), workload.options | WARM_UP)
        yield lambda: _scorer(problem, fit(data, workload.options))


def contenders_for(workload, problem, threads):
    ours = partial(_prepare_ours, workload, problem, threads)
    variants = [
        Contender(f"daskboost, {name}", partial(ours, **changes), is_ours=True)
        for name, changes in workload.variants.items()
    ]
    peers = [
        Contender(peer.name, partial(_prepare_peer, peer, workload, problem, threads))
        for peer in peers_for(workload, problem)
    ]
    return [Contender("daskboost", ours, is_ours=True), *variants, *peers]


def load_kernels(workload, problem, threads):
    """Load our compiled code before forking, to save each run a second."""
    with contextlib.suppress(Exception):  # The timed run will meet the same error, and record it.
        fit_daskboost(replace(workload, cluster=None), _small(problem), threads, **WARM_UP)


_FIRST_FIT = """
import numpy, daskboost
X = numpy.random.default_rng(0).normal(size=(1000, 10))
daskboost.train(X, X[:, 0] > 0, objective="binary:logistic", n_estimators=10).predict(X)
"""


def start_up_contenders():
    """A new process imports daskboost and fits and predicts once: with an empty compile cache, then a warm one."""
    cache = tempfile.TemporaryDirectory()

    def job():
        subprocess.run([sys.executable, "-c", _FIRST_FIT], env=os.environ | {"NUMBA_CACHE_DIR": cache.name}, check=True)

    prepare = partial(contextlib.nullcontext, job)
    return [
        Contender("daskboost, empty cache", prepare, is_ours=True, once=True),
        Contender("daskboost, warm cache", prepare, is_ours=True),
    ]
