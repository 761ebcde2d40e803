"""A cube in zarr beside the same rows as a 2-D array, and Parquet to predictions beside ids against xgboost.dask."""

import argparse
import os
import statistics
import tempfile
import time
from pathlib import Path

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import xarray as xr
from distributed import Client

import daskboost
from benchmarks.harness import high_water
from benchmarks.out_of_core import in_new_process
from benchmarks.problems import BINARY, Source, dense

DIMS, SIDE, N_VARYING, N_STATIC = ("time", "y", "x"), 1000, 6, 2
_MATCHED = {"objective": BINARY, "max_depth": 6, "learning_rate": 0.1}


def write_cube(folder, n_times):
    rng, chunks = da.random.default_rng(0), (1, SIDE // 2, SIDE // 2)
    varying = {f"v{j}": (DIMS, rng.random((n_times, SIDE, SIDE), np.float32, chunks=chunks)) for j in range(N_VARYING)}
    static = {f"s{j}": (DIMS[1:], rng.random((SIDE, SIDE), np.float32, chunks=chunks[1:])) for j in range(N_STATIC)}
    cube = xr.Dataset(varying | static)
    cube.assign(target=cube.v0 * cube.s0 + np.sin(6 * cube.v1) + cube.v2).to_zarr(folder / "cube", consolidated=False)
    *columns, y = (
        each.transpose(*DIMS).data.reshape(-1)
        for each in xr.broadcast(*read_cube(folder)[0].values(), read_cube(folder)[1])
    )
    da.stack(columns, axis=1).rechunk((SIDE**2 // 2, -1)).to_zarr(folder / "X")
    y.rechunk(SIDE**2 // 2).to_zarr(folder / "y")


def read_cube(folder):
    cube = xr.open_zarr(folder / "cube", consolidated=False)
    return cube[sorted(set(cube) - {"target"}, key=lambda name: (name[0] == "s", name))], cube.target


def read_table(folder):
    return da.from_zarr(folder / "X"), da.from_zarr(folder / "y")


def fit(read, folder, options):
    """Return the seconds, the peak and the first tree's values. Both sides have imported the same libraries."""
    X, y = read(folder)
    start = time.perf_counter()
    model = daskboost.train(X, y, **options)
    return time.perf_counter() - start, high_water(os.getpid()) / 1e6, model.rounds[0].trees[0].nodes["value"]


def compare_cube(folder, settings):
    write_cube(folder, settings.times)
    options = {"n_estimators": settings.rounds, "memory_limit": settings.memory_limit}
    for read in read_table, read_cube:  # This compiles the kernels.
        in_new_process(fit, read, folder, options | {"n_estimators": 2})
    for _ in range(settings.repeats):
        table, cube = (in_new_process(fit, read, folder, options) for read in (read_table, read_cube))
        assert np.array_equal(table[2], cube[2])
        print(f"Table {table[0]:.1f} s, {table[1]:.0f} MB; cube {cube[0]:.1f} s, {cube[1]:.0f} MB", flush=True)


def ours(frame, features, n_rounds, client):
    model = daskboost.train(frame[features], frame.target, n_estimators=n_rounds, defaults="plain", **_MATCHED)
    return model.predict_frame(frame, keep=["id"])


def theirs(frame, features, n_rounds, client):
    import xgboost.dask

    frame = frame.persist()
    data = xgboost.dask.DaskQuantileDMatrix(client, frame[features], frame.target)
    booster = xgboost.dask.train(client, _MATCHED, data, n_rounds)["booster"]
    return frame[["id"]].assign(prediction=xgboost.dask.inplace_predict(client, booster, frame[features]))


def compare_pipeline(folder, settings):
    problem = dense(Source(seed=2), 2_000_000, 28)
    features = [f"f{j}" for j in range(28)]
    table = pd.DataFrame(problem.X, columns=features).assign(target=problem.y, id=np.arange(len(problem.y)))
    dd.from_pandas(table, npartitions=8).to_parquet(folder / "rows")
    seconds = {ours: [], theirs: []}
    with Client(n_workers=2, threads_per_worker=1, dashboard_address="127.0.0.1:0") as client:
        for n_rounds in 2, *[settings.rounds] * settings.repeats:  # The first loads code on the workers.
            for run, times in seconds.items():
                start, target = time.perf_counter(), folder / run.__name__
                run(dd.read_parquet(folder / "rows"), features, n_rounds, client).to_parquet(target, overwrite=True)
                times.append(time.perf_counter() - start)
                loss = -np.log(abs(1 - problem.y - pd.read_parquet(target).sort_values("id").prediction)).mean()
                print(f"{run.__name__}, {n_rounds} rounds: {times[-1]:.1f} s, training loss {loss:.4f}", flush=True)
    print(f"Speed-up: {statistics.median(np.divide(seconds[theirs], seconds[ours])[1:]):.2f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["cube", "pipeline"])
    parser.add_argument("--times", type=int, default=20, help="steps of a million cells")
    parser.add_argument("--rounds", type=int, default=100)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--memory-limit", default="1GB")
    settings = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        (compare_cube if settings.part == "cube" else compare_pipeline)(Path(folder), settings)


if __name__ == "__main__":
    main()
