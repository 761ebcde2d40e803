"""Time reading and binning from zarr, Parquet and NumPy, beside only reading the source. The file cache is warm."""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

import dask
import dask.array as da
import dask.dataframe as dd

import daskboost
from benchmarks.out_of_core import generated, write_store


def seconds_of(action, repeats):
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        action()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def seconds_to_prepare(X, y, repeats, **options):
    def prepare():
        report = daskboost.train(X, y, objective="binary:logistic", n_estimators=1, verbose=False, **options).report
        return report.seconds["reading"] + report.seconds["binning"]

    return statistics.median(prepare() for _ in range(repeats))


def read_once(*collections):
    chunks = [collection.to_delayed() for collection in collections]
    dask.compute([dask.delayed(len)(chunk) for some in chunks for chunk in getattr(some, "flat", some)])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=5_000_000)
    parser.add_argument("--repeats", type=int, default=3)
    settings = parser.parse_args()
    X, y = dask.compute(*generated(settings.rows))
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_store(folder, settings.rows)
        table = dd.from_dask_array(da.from_zarr(folder / "X"), columns=[f"x{j}" for j in range(X.shape[1])])
        table.assign(y=dd.from_dask_array(da.from_zarr(folder / "y"))).to_parquet(folder / "table", write_index=False)
        frame, stored = dd.read_parquet(folder / "table"), [da.from_zarr(folder / part) for part in "Xy"]
        sources = {
            "NumPy": (X, y, X.sum),
            "zarr": (*stored, lambda: read_once(*stored)),
            "Parquet": (frame.drop(columns="y"), frame["y"], lambda: read_once(frame)),
        }
        print("| Source | Only reading, s | Reading and binning, s | Under 128 MB, s |\n| --- | ---: | ---: | ---: |")
        for source, (features, labels, read) in sources.items():
            limits = {}, {"memory_limit": "128MB"}
            times = [seconds_to_prepare(features, labels, settings.repeats, **limit) for limit in limits]
            print(f"| {source} | {' | '.join(f'{t:.2f}' for t in [seconds_of(read, settings.repeats), *times])} |")


if __name__ == "__main__":
    main()
