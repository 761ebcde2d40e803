"""Count what each worker sends on clusters of several sizes, beside the cost model of docs/clusters.md.

The workers share this process and talk over TCP, so the bytes are those of a real cluster. Times would not be, so
the driver's is processor time: all that its thread does in a round at default options, but for its own worker's share.
"""

import argparse
import math
import statistics
import time
from unittest.mock import patch

import numpy as np
from distributed import Client, LocalCluster

import daskboost
from benchmarks.problems import BINARY, Source, untuned
from daskboost.boosting.driver import Driver
from daskboost.runners.base import FAN_IN
from daskboost.runners.cluster.session import WorkerSession

BINS = 256


def packed_bytes(rows_per_bin):
    """The bytes of a bin with gradients of 14 bits and hessians of 13, whose sums spread as the root of its rows."""
    return (27 + 1.5 * math.log2(max(rows_per_bin, 1))) / 8 * min(1, rows_per_bin)


def predicted(n_workers, settings):
    """The bytes that a worker sends for one tree. In each stage it keeps a share, and has summed more workers' rows."""
    total, n_summed = 0.0, 1
    while n_summed < n_workers:
        n_groups = min(FAN_IN, n_workers // n_summed)
        rows_per_bin = settings.rows * n_summed / n_workers / BINS
        # The root, and then the smaller of each pair of siblings, which has about a third of its parent's rows.
        sizes = [packed_bytes(rows_per_bin)]
        sizes += [2**level * packed_bytes(rows_per_bin / 2**level / 3) for level in range(settings.depth - 1)]
        total += sum(sizes) * settings.columns * BINS * (1 - 1 / n_groups) / n_summed
        n_summed *= n_groups
    return total


def counted(client, runner, data, settings):
    """What each worker sends and receives for one tree. Two fits differ by some trees, and not by what comes before."""
    options = {
        "objective": BINARY,
        "defaults": "plain",
        "max_depth": settings.depth,
        "client": client,
        "runner": runner,
        "verbose": False,
    }
    traffic = []
    for n_trees in 1, 1 + settings.trees:
        report = daskboost.train(data, n_estimators=n_trees, **options).report
        workers = sorted(report.workers.items(), key=lambda item: (item[0] != report.driver, item[0]))
        traffic.append(np.array([(worker.bytes_sent, worker.bytes_received) for _, worker in workers]))
    return (traffic[1] - traffic[0]) / settings.trees


def driver_seconds(client, data):
    """The median for a round."""
    rounds, boost, reply_to = [], Driver.boost, WorkerSession.reply_to

    def timed_boost(driver):
        rounds.append(-time.thread_time())
        record = boost(driver)
        rounds[-1] += time.thread_time()
        return record

    def untimed_reply(session, request, check=None):
        began, reply = time.thread_time(), reply_to(session, request, check)
        if check:  # Only the driver passes one.
            rounds[-1:] = [seconds - (time.thread_time() - began) for seconds in rounds[-1:]]
        return reply

    with patch.object(Driver, "boost", timed_boost), patch.object(WorkerSession, "reply_to", untimed_reply):
        daskboost.train(data, objective=BINARY, n_estimators=7, client=client, runner="resident", verbose=False)
    return statistics.median(rounds)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, nargs="+", default=[2, 4, 8, 16], help="powers of two")
    for name, default in [("rows", 1_024_000), ("columns", 32), ("depth", 6), ("trees", 5)]:
        parser.add_argument(f"--{name}", type=int, default=default)
    settings = parser.parse_args()
    problem = untuned(Source(), settings.rows, settings.columns, "normal")
    data = daskboost.Dataset(problem.X, problem.y)

    print("MB for each tree:\n")
    print("| Workers | Predicted | Sent, mean | Sent, most | Received, most | Graph: sent, most ", end="")
    print("| Received, most | Driver, ms |")
    print("| ---: " * 8 + "|")
    local = {"processes": False, "protocol": "tcp://", "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    for n_workers in settings.workers:
        with (
            LocalCluster(n_workers=n_workers, threads_per_worker=1, memory_limit=0, **local) as cluster,
            Client(cluster) as client,
        ):
            resident, graph = (counted(client, runner, data, settings) for runner in ("resident", "graph"))
            serial = driver_seconds(client, data)
        sizes = predicted(n_workers, settings), resident[:, 0].mean(), *resident.max(axis=0), *graph.max(axis=0)
        print(
            f"| {n_workers} | {' | '.join(f'{size / 1e6:.2f}' for size in sizes)} | {1000 * serial:.1f} |", flush=True
        )


if __name__ == "__main__":
    main()
