"""Count what a fit sends on clusters of several sizes, beside the cost model of docs/clusters.md.

The workers share this process and talk over TCP, so the bytes are those of a real cluster, but times would not be.
"""

import argparse
import logging

import dask.array as da
from distributed import Client, LocalCluster

import daskboost
from daskboost.runners.cluster.transport import FAN_IN

BINS, CELL_BYTES = 256, 16


class TrafficLog(logging.Handler):
    """Keeps the `Traffic` that a fit on a cluster logs when it ends."""

    def emit(self, record):
        self.traffic = getattr(record, "traffic", None)


def predicted(runner, n_workers, settings):
    """Exchanges, bytes to the driver and bytes in all, for one tree."""
    n_histograms = 2 ** (settings.depth - 1)  # The root, and then one of each pair of siblings.
    result = n_histograms * settings.columns * BINS * CELL_BYTES
    return settings.depth + 1, result * (min(n_workers, FAN_IN) if runner == "resident" else 1), result * n_workers


def counted(client, runner, n_chunks, settings, log):
    size = settings.rows, settings.columns
    X = da.random.default_rng(0).random(size, chunks=(settings.rows // n_chunks, -1), dtype="float32")
    shape = {"grow_policy": "depthwise", "max_depth": settings.depth, "max_leaves": 0}
    daskboost.train(X, X.sum(axis=1), client=client, runner=runner, n_estimators=settings.trees, verbose=False, **shape)
    traffic = log.traffic
    return [total / settings.trees for total in (traffic.exchanges, traffic.bytes_to_driver, traffic.bytes_in_all)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, nargs="+", default=[2, 4, 8, 16])
    parser.add_argument("--chunks", type=int, nargs="+", default=[16, 128])
    for name, default in [("rows", 1_024_000), ("columns", 28), ("depth", 6), ("trees", 3)]:
        parser.add_argument(f"--{name}", type=int, default=default)
    settings = parser.parse_args()
    log, logger = TrafficLog(), logging.getLogger("daskboost")
    logger.addHandler(log)
    logger.setLevel(logging.INFO)

    print("For each tree, counted (and predicted):\n")
    print("| Runner | Workers | Chunks | Exchanges | To the driver, MB | In all, MB |\n" + "| --- " * 6 + "|")
    local = {"processes": False, "protocol": "tcp://", "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    for n_workers in settings.workers:
        with (
            LocalCluster(n_workers=n_workers, threads_per_worker=1, memory_limit=0, **local) as cluster,
            Client(cluster) as client,
        ):
            for runner in "resident", "graph":
                for n_chunks in settings.chunks:
                    exchanges, *sizes = zip(
                        counted(client, runner, n_chunks, settings, log),
                        predicted(runner, n_workers, settings),
                        strict=True,
                    )
                    cells = ["{:.1f} ({})".format(*exchanges), *(f"{a / 1e6:.1f} ({b / 1e6:.1f})" for a, b in sizes)]
                    print(f"| {runner} | {n_workers} | {n_chunks} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
