"""The peak memory of small workers with several threads, on sources of 3 GB."""

import argparse
import os
import tempfile
from pathlib import Path

import dask.array as da
import distributed

import daskboost
from benchmarks.harness import high_water

_CHUNK = 110_000, 32  # 28 MB


def measure(X, limit):
    """Return the larger peak of two new workers, whether Dask paused either, and the seconds that a tree takes."""
    y = X[:, 0] + X[:, 1] if isinstance(X, da.Array) else X["x0"] + X["x1"]
    workers = {"n_workers": 2, "threads_per_worker": 4, "memory_limit": limit * 10**6}
    with distributed.Client(host="127.0.0.1", dashboard_address=None, **workers) as client:
        report = daskboost.train(X, y, n_estimators=1, verbose=False).report
        pids = client.run(os.getpid)
        is_paused = any(event.get("status") == "paused" for own in pids for _, event in client.get_events(own))
        return max(map(high_water, pids.values())) / 1e6, is_paused, report.seconds["boosting"]


def main():
    import dask.dataframe as dd  # Workers import this module, and those that read arrays should not pay for frames.

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--chunks", type=int, default=107)
    shape = parser.parse_args().chunks * _CHUNK[0], _CHUNK[1]
    array = da.random.default_rng(0).random(shape, chunks=_CHUNK)
    frame = dd.from_dask_array(array, columns=[f"x{j}" for j in range(shape[1])])
    with tempfile.TemporaryDirectory() as name:
        array.to_zarr(store := Path(name, "store"))
        frame.to_parquet(table := Path(name, "table"), write_index=False)
        sources = [
            ("Generated Dask array", array, 1000),
            ("Generated Dask array", array, 500),
            ("Compressed zarr", da.from_zarr(store), 500),
            ("DataFrame from a generated array", frame, 500),
            ("Parquet", dd.read_parquet(table), 800),
        ]
        measure(array, 1000)  # This compiles the kernels, which takes memory of its own.
        print("| Source | Each worker's limit, MB | Peak, MB | A tree, s |\n| --- | ---: | ---: | ---: |")
        for source, X, limit in sources:
            peak, is_paused, seconds = measure(X, limit)
            print(f"| {source} | {limit} | {peak:.0f}{', and paused' * is_paused} | {seconds:.1f} |", flush=True)


if __name__ == "__main__":
    main()
