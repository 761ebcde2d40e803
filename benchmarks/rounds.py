"""What one round costs on two workers, and paged from the file cache, beside two threads; and as a Dask graph."""

import argparse
import statistics
import time

import numpy as np

import daskboost
from benchmarks.problems import Source, dense, untuned
from benchmarks.training import chunked, local_cluster
from benchmarks.workloads import COMMON, TREES

_OPTIONS = COMMON | TREES["depth6"] | {"n_estimators": 30, "defaults": "plain", "verbose": False}
_PAGING_LIMIT = "64MB"  # It keeps 24 MB of shards in RAM, which is under a seventh of either table's.
_REPEATS = 5


def seconds_per_round(data, **options):
    """The mean over all rounds but the first, which also loads the shards."""
    ends = []
    daskboost.train(data, **_OPTIONS | options, callbacks=[lambda _: ends.append(time.perf_counter())])
    return np.diff(ends).mean()


def compare(label, problem, client):
    """Print the median time of each way, and the median ratios. The ways take turns."""
    here = daskboost.Dataset(problem.X, problem.y)
    there = daskboost.Dataset(chunked(problem.X, 4, client), chunked(problem.y, 4, client))
    in_threads = {"objective": problem.objective, "runner": "threads", "n_jobs": 2}
    runs = [
        (
            seconds_per_round(here, **in_threads),
            seconds_per_round(there, objective=problem.objective, runner="resident"),
            seconds_per_round(here, **in_threads, memory_limit=_PAGING_LIMIT),
        )
        for _ in range(1 + _REPEATS)
    ][1:]
    times = [f"{1000 * statistics.median(way):.1f}" for way in zip(*runs, strict=True)]
    ratios = [f"{statistics.median(run[way] / run[0] for run in runs):.2f}" for way in (1, 2)]
    print(f"| {label} | {' | '.join(times + ratios)} |", flush=True)


def compare_graph(n_rows, client):
    problem = dense(Source(), n_rows, 28)
    data = daskboost.Dataset(chunked(problem.X, 8, client), chunked(problem.y, 8, client))
    options = {"objective": problem.objective, "n_estimators": 8}
    runs = [[seconds_per_round(data, **options, runner=name) for name in ("resident", "graph")] for _ in range(3)]
    times = [f"{1000 * statistics.median(way):.0f}" for way in zip(*runs, strict=True)]
    print(f"| {n_rows:,} | {' | '.join(times)} | {statistics.median(b / a for a, b in runs):.2f} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--graph", type=int, nargs="+", metavar="ROWS", help="time the graph runner on these, instead")
    sizes = parser.parse_args().graph
    with local_cluster(2, 1) as client:
        if sizes:
            print("| Rows | Resident, ms | Graph, ms | Graph / resident |\n| ---: | ---: | ---: | ---: |")
            for n_rows in sizes:
                compare_graph(n_rows, client)
            return
        print("| Table | Threads, ms | Resident, ms | Paged, ms | Resident / threads | Paged / threads |")
        print("| --- | ---: | ---: | ---: | ---: | ---: |")
        compare("2M × 28", dense(Source(), 2_000_000, 28), client)
        compare("1.5M × 120 flags", untuned(Source(), 1_500_000, 120, "flags"), client)


if __name__ == "__main__":
    main()
