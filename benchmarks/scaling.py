"""How our time follows the rows, columns, chunks and sampling, and what a cluster adds to a large fit."""

import statistics
import time
from functools import partial

import daskboost
from benchmarks.problems import Source, dense
from benchmarks.training import chunked, local_cluster
from benchmarks.workloads import COMMON, TREES

_OPTIONS = COMMON | TREES["depth6"] | {"n_estimators": 20, "defaults": "plain", "verbose": False}
_REPEATS = 3


def fit_of(n_rows, n_columns, n_chunks=None, client=None, **changes):
    problem = dense(Source(), n_rows, n_columns)
    X, y = (chunked(part, n_chunks, client) if n_chunks else part for part in (problem.X, problem.y))
    return partial(daskboost.train, X, y, objective=problem.objective, **_OPTIONS | changes)


def compare(label, first, second):
    """Print both median times, and the median ratio. The fits take turns."""
    times = [], []
    for repeat in range(-1, _REPEATS):
        for fit, runs in zip((first, second), times, strict=True):
            start = time.perf_counter()
            fit(**{"n_estimators": 2} if repeat < 0 else {})
            runs += [time.perf_counter() - start] * (repeat >= 0)
    ratio = statistics.median(b / a for a, b in zip(*times, strict=True))
    print(f"| {label} | {' | '.join(f'{statistics.median(runs):.3g}' for runs in times)} | {ratio:.2f} |", flush=True)


def main():
    print("| From, and to | Seconds before | Seconds after | Ratio |\n| --- | --- | --- | --- |")
    compare("100k to 1M rows", fit_of(100_000, 28), fit_of(1_000_000, 28))
    compare("1M to 10M rows", fit_of(1_000_000, 28), fit_of(10_000_000, 28))
    compare("20 to 200 columns", fit_of(100_000, 20), fit_of(100_000, 200))
    compare("200 to 2,000 columns", fit_of(50_000, 200), fit_of(50_000, 2_000))
    compare("200 to 2,000 chunks", fit_of(2_000_000, 28, 200), fit_of(2_000_000, 28, 2_000))
    for name in ("subsample", "colsample_bytree"):
        for share in (0.5, 0.25):
            whole = fit_of(300_000, 100, n_estimators=60)
            compare(f"`{name}` of 1 to {share}, 300k × 100", whole, partial(whole, **{name: share}))
    with local_cluster(2, 1) as client:
        here, there = fit_of(10_000_000, 28, runner="threads"), fit_of(10_000_000, 28, 4, client)
        compare("Threads to two workers, 10M rows", here, there)


if __name__ == "__main__":
    main()
