"""Train from a zarr store on a local cluster, and print the score on held-out rows."""

import tempfile

import dask.array as da
import zarr
from distributed import Client, LocalCluster

import daskboost

N_ROWS, N_COLUMNS, CHUNK_ROWS = 500_000, 20, 50_000
N_TRAINING = 400_000


def write_store(path):
    """Made-up rows, standing in for a store of your own."""
    rng = da.random.default_rng(0)
    X = rng.standard_normal((N_ROWS, N_COLUMNS), chunks=(CHUNK_ROWS, N_COLUMNS), dtype="float32")
    noise = rng.standard_normal(N_ROWS, chunks=CHUNK_ROWS)
    X.to_zarr(path, component="X")
    (X[:, 0] * X[:, 1] + da.sin(2 * X[:, 2]) + X[:, 3] + noise / 2 > 0).to_zarr(path, component="y")


def main():
    with (
        tempfile.TemporaryDirectory() as path,
        LocalCluster(n_workers=2, threads_per_worker=1, dashboard_address="127.0.0.1:0") as cluster,
        Client(cluster),
    ):
        write_store(path)
        store = zarr.open_group(path, mode="r")
        X, y = da.from_zarr(store["X"]), da.from_zarr(store["y"])

        print(f"Training on {N_TRAINING:,} rows. The first run also compiles the kernels.")
        model = daskboost.train(X[:N_TRAINING], y[:N_TRAINING], objective="binary:logistic")
        print(model)

        probabilities = model.predict(X[N_TRAINING:])  # a lazy Dask array
        accuracy = ((probabilities > 0.5) == y[N_TRAINING:]).mean().compute()
        print(f"Held-out accuracy: {accuracy:.3f}")


if __name__ == "__main__":  # Worker processes import this file.
    main()
