"""Train from a zarr store under a memory limit, beside XGBoost's external memory. Each fit has a process of its own.

python benchmarks/out_of_core.py                               # 5M and 20M rows; the store takes 2.2 GB of disk
python benchmarks/out_of_core.py --generated --rows 200000000  # from a generated Dask array, without XGBoost
"""

import argparse
import multiprocessing
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import dask.array as da
import numpy as np
import zarr

N_COLUMNS, CHUNK_ROWS, DEPTH, LEARNING_RATE = 28, 250_000, 6, 0.1
HELD_OUT_CHUNK = 2**30


def features(chunk):
    return np.random.default_rng(chunk).standard_normal((CHUNK_ROWS, N_COLUMNS), dtype=np.float32)


def labels(X):
    signal = X[:, 0] * X[:, 1] + np.sin(2 * X[:, 2]) + X[:, 3:12].sum(axis=1) / 3
    return (signal + (1000 * X[:, -1] % 1 - 0.5) * 4 > 0).astype(np.float32)  # The last column's digits are the noise.


def generated(n_rows):
    chunks = da.arange(-(-n_rows // CHUNK_ROWS), chunks=1)
    X = chunks.map_blocks(
        lambda chunk: features(chunk[0]), new_axis=1, chunks=(CHUNK_ROWS, N_COLUMNS), meta=np.empty((0, 0), np.float32)
    )[:n_rows]
    return X, X.map_blocks(labels, drop_axis=1, meta=np.empty(0, np.float32))


def fit_daskboost(store, n_rows, settings, on_round):
    import daskboost

    X, y = [da.from_zarr(store / name)[:n_rows] for name in "Xy"] if store else generated(n_rows)
    model = daskboost.train(
        X,
        y,
        objective="binary:logistic",
        n_estimators=settings.trees,
        learning_rate=LEARNING_RATE,
        grow_policy="depthwise",
        max_depth=DEPTH,
        max_leaves=0,
        min_child_weight=1.0,
        min_child_samples=0,
        reg_lambda=1.0,
        memory_limit=settings.memory_limit,
        cache_dir=settings.directory,
        callbacks=[lambda progress: on_round()],
        verbose=False,
    )
    return model.predict


def fit_xgboost(store, n_rows, settings, on_round):
    import xgboost

    X, y = (zarr.open_array(store / name, mode="r") for name in "Xy")

    class Chunks(xgboost.DataIter):
        start = 0

        def next(self, input_data):
            if self.start >= n_rows:
                return False
            rows = slice(self.start, min(self.start + CHUNK_ROWS, n_rows))
            input_data(data=X[rows], label=y[rows])
            self.start = rows.stop
            return True

        def reset(self):
            self.start = 0

    class Clock(xgboost.callback.TrainingCallback):
        def after_iteration(self, model, epoch, evals_log):
            on_round()

    data = xgboost.ExtMemQuantileDMatrix(Chunks(cache_prefix=str(store / "xgboost")))
    parameters = {"objective": "binary:logistic", "max_depth": DEPTH, "learning_rate": LEARNING_RATE}
    return xgboost.train(parameters, data, settings.trees, callbacks=[Clock()]).inplace_predict


def peak_megabytes():
    # Not ru_maxrss, which starts from the parent's peak.
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return int(status["VmHWM"].split()[0]) * 1024 / 1e6


def measure(fit, store, n_rows, settings):
    start, ends = time.perf_counter(), []
    predict = fit(store, n_rows, settings, lambda: ends.append(time.perf_counter()))
    total, per_tree, peak = time.perf_counter() - start, np.diff(ends).mean(), peak_megabytes()
    X = features(HELD_OUT_CHUNK)
    loss = -np.log(np.abs(1 - labels(X) - predict(X))).mean()
    return (
        f"| {fit.__name__.removeprefix('fit_')} | {n_rows:,} | {total:.1f} | {total - per_tree * len(ends):.1f} "
        f"| {per_tree:.2f} | {per_tree / n_rows * 1e9:.0f} | {peak:.0f} | {loss:.4f} |"
    )


def in_new_process(*arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(measure, *arguments).result()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rows", type=int, nargs="+", default=[5_000_000, 20_000_000])
    parser.add_argument("--trees", type=int, default=20)
    parser.add_argument("--memory-limit", default="128MB")
    parser.add_argument("--generated", action="store_true", help="generate chunks when they are read, with no store")
    parser.add_argument("--no-peer", action="store_true", help="leave XGBoost out")
    parser.add_argument("--directory", help="for the store and scratch files; the default is the temporary one")
    settings = parser.parse_args()

    with tempfile.TemporaryDirectory(dir=settings.directory) as directory:
        store = None if settings.generated else Path(directory)
        if store:
            X, y = generated(max(settings.rows))
            da.compute(X.to_zarr(store / "X", compute=False), y.to_zarr(store / "y", compute=False))
        # Paged rows, and the wider sums of many rows, have kernels of their own: fill the compile cache with both.
        briefly = argparse.Namespace(**vars(settings) | {"trees": 2})
        for n_rows in settings.rows:
            in_new_process(fit_daskboost, None, min(n_rows, 20_000_000), briefly)
        print("| Library | Rows | Total, s | Preparing, s | A tree, s | Row and tree, ns | Peak, MB | Held-out loss |")
        print("| --- " * 8 + "|")
        for n_rows in settings.rows:
            for fit in [fit_daskboost] if settings.generated or settings.no_peer else [fit_daskboost, fit_xgboost]:
                print(in_new_process(fit, store, n_rows, settings), flush=True)


if __name__ == "__main__":
    main()
