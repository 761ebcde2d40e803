"""What one round costs on two workers, and paged from the file cache, beside two threads in one process."""

import statistics
import time

import numpy as np

import daskboost
from benchmarks.problems import Source, dense, untuned
from benchmarks.training import chunked, local_cluster
from benchmarks.workloads import COMMON, TREES

_OPTIONS = COMMON | TREES["depth6"] | {"n_estimators": 30, "min_child_samples": 0, "verbose": False}
_PAGING_LIMIT = "64MB"  # It keeps 24 MB of shards in RAM, which is under a seventh of either table's.
_REPEATS = 5


def seconds_per_round(data, **options):
    """The mean over all rounds but the first, which also loads the shards."""
    ends = []
    daskboost.train(data, **_OPTIONS, **options, callbacks=[lambda _: ends.append(time.perf_counter())])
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


def main():
    print("| Table | Threads, ms | Resident, ms | Paged, ms | Resident / threads | Paged / threads |")
    print("| --- | ---: | ---: | ---: | ---: | ---: |")
    with local_cluster(2, 1) as client:
        compare("2M × 28", dense(Source(), 2_000_000, 28), client)
        compare("1.5M × 120 flags", untuned(Source(), 1_500_000, 120, "flags"), client)


if __name__ == "__main__":
    main()
