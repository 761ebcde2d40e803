"""Train from a zarr store under a memory limit, with the file cache kept cold. Each fit has a process of its own."""

import argparse
import contextlib
import multiprocessing
import os
import tempfile
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple

import dask.array as da
import numpy as np
import psutil
import zarr
from numba.core import event

from benchmarks import curves
from benchmarks.harness import high_water

N_COLUMNS, CHUNK_ROWS = 28, 250_000
HELD_OUT_CHUNK = 2**30
_EVICTION_SECONDS = 0.01
_DEPTH6 = {"defaults": "plain"}


def features(chunk):
    """Bell-shaped columns. Sums of uniform numbers are several times as quick to make as normal ones."""
    parts = np.random.default_rng(chunk).integers(2**16, size=(2, CHUNK_ROWS, N_COLUMNS), dtype=np.uint16)
    return np.subtract(*parts, dtype=np.float32) * np.float32(6**0.5 / 2**16)


def labels(X):
    signal = X[:, 0] * X[:, 1] + np.sin(2 * X[:, 2]) + X[:, 3:12].sum(axis=1) / 3
    return (signal + (1000 * X[:, -1] % 1 - 0.5) * 4 > 0).astype(np.float32)  # The last column's digits are the noise.


def generated(n_rows):
    chunks = da.arange(-(-n_rows // CHUNK_ROWS), chunks=1)
    X = chunks.map_blocks(
        lambda chunk: features(chunk[0]), new_axis=1, chunks=(CHUNK_ROWS, N_COLUMNS), meta=np.empty((0, 0), np.float32)
    )[:n_rows]
    return X, X.map_blocks(labels, drop_axis=1, meta=np.empty(0, np.float32))


def write_store(store, n_rows):
    X, y = generated(n_rows)
    da.compute(X.to_zarr(store / "X", compute=False), y.to_zarr(store / "y", compute=False))


class Job(NamedTuple):
    store: Path | None  # None: chunks are generated whenever they are read.
    n_rows: int
    n_trees: int
    scratch: str
    is_cold: bool


def fit_daskboost(job, X_test, on_round, **options):
    import daskboost

    X, y = [da.from_zarr(job.store / name)[: job.n_rows] for name in "Xy"] if job.store else generated(job.n_rows)
    options |= {"n_estimators": job.n_trees, "cache_dir": job.scratch, "callbacks": [lambda progress: on_round()]}
    model = daskboost.train(X, y, objective="binary:logistic", verbose=False, **options)
    return lambda n_rounds: model.predict(X_test(), n_rounds=n_rounds)


def fit_small_sample(job, X_test, on_round, **options):
    """A sample that stays in RAM under a small limit, however many rows there are."""
    sampling = {"sampling_method": "gradient_based", "subsample": 150 / job.n_rows**0.5, "colsample_bynode": 0.5}
    return fit_daskboost(job, X_test, on_round, max_leaves=63, **sampling, **options)


def fit_xgboost(job, X_test, on_round, **sampling):
    import xgboost

    from benchmarks.sampling import after_each_round, xgboost_parameters

    X, y = (zarr.open_array(job.store / name, mode="r") for name in "Xy")

    class Chunks(xgboost.DataIter):
        start = 0

        def next(self, input_data):
            if self.start >= job.n_rows:
                return False
            rows = slice(self.start, min(self.start + CHUNK_ROWS, job.n_rows))
            input_data(data=X[rows], label=y[rows])
            self.start = rows.stop
            return True

        def reset(self):
            self.start = 0

    data = xgboost.ExtMemQuantileDMatrix(Chunks(cache_prefix=f"{job.scratch}/xgboost"))
    callbacks = [after_each_round(xgboost.callback.TrainingCallback, on_round)]
    # Leaf-wise growth would read the whole cache for every split.
    parameters = xgboost_parameters(grow_policy="depthwise", max_depth=6, max_leaves=0, **sampling)
    model = xgboost.train(parameters, data, job.n_trees, callbacks=callbacks)
    return lambda n_rounds: model.inplace_predict(X_test(), iteration_range=(0, n_rounds))


def evict(path):
    with contextlib.suppress(OSError), open(path, "rb") as file:
        os.fdatasync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def keep_cold(scratch):
    """Write out and drop the cached pages of every scratch file, named or not, again and again."""
    while True:
        for link in Path("/proc/self/fd").iterdir():
            with contextlib.suppress(OSError):  # It has just been closed.
                if os.readlink(link).startswith(scratch) and os.readlink(link).endswith("(deleted)"):
                    evict(link)
        for path in Path(scratch).iterdir():
            evict(path)
        time.sleep(_EVICTION_SECONDS)


def disk_bytes():
    counters = psutil.Process().io_counters()
    return counters.read_bytes + counters.write_bytes


def measure(fit, job):
    """Return a row of the table, and the curve. A tree's figures are means over all rounds but the first."""
    if job.is_cold:
        for path in job.store.rglob("*") if job.store else ():
            evict(path)
        (evictor := threading.Thread(target=keep_cold, args=[job.scratch], daemon=True)).start()
    rounds = []

    def fit_and_note(on_round):
        def note():
            on_round()
            rounds.append((time.perf_counter(), disk_bytes(), high_water(os.getpid()) / 1e6))

        with event.install_recorder("numba:compile") as compilations:
            predict = fit(job, lambda: features(HELD_OUT_CHUNK), note)
        if compilations.buffer:
            print("The next row includes compiling kernels. Run it again.")
        return predict

    y_test = labels(features(HELD_OUT_CHUNK))
    curve = curves.curve_of(fit_and_note, lambda predictions: -np.log(np.abs(1 - y_test - predictions)).mean())
    assert not job.is_cold or evictor.is_alive()
    (seconds, n_bytes, _), total = np.diff(rounds, axis=0).mean(axis=0), curve.seconds[-1]
    cells = [f"{job.n_rows / 1e6:g}M", "cold" if job.is_cold else "warm", f"{total:.1f}"]
    cells += [f"{total - seconds * len(rounds):.1f}", f"{seconds:.3f}", f"{seconds / job.n_rows * 1e9:.1f}"]
    return [*cells, f"{n_bytes / job.n_rows:.0f}", f"{rounds[-1][2]:.0f}", f"{curve.losses[-1]:.4f}"], curve


def in_new_process(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


def contenders(memory_limit):
    return {
        "daskboost": partial(fit_daskboost, memory_limit=memory_limit),
        "daskboost-ram": fit_daskboost,
        "daskboost-depth6": partial(fit_daskboost, memory_limit=memory_limit, **_DEPTH6),
        "daskboost-small-sample": partial(fit_small_sample, memory_limit=memory_limit),
        "xgboost": partial(fit_xgboost, subsample=0.1, sampling_method="gradient_based"),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    add = parser.add_argument
    add("names", nargs="*", default=["daskboost", "xgboost"], help=f"some of {', '.join(contenders(None))}")
    add("--rows", type=int, nargs="+", default=[12_000_000])
    add("--trees", type=int, default=100)
    add("--peer-trees", type=int, default=100)
    add("--memory-limit", default="128MB")
    add("--cache", nargs="+", choices=["cold", "warm"], default=["cold"], help="whether scratch files are evicted")
    add("--generated", action="store_true", help="generate chunks when they are read, with no store")
    add("--store", type=Path, help="a folder in which to keep the store for later runs; it takes 100 bytes a row")
    add("--plot", type=Path, help="a file for the chart of loss against time, at the last number of rows")
    settings = parser.parse_args()
    fits = contenders(settings.memory_limit)

    with tempfile.TemporaryDirectory() as folder:
        store = None if settings.generated else settings.store or Path(folder, "store")
        if store and not store.exists():
            write_store(store, max(settings.rows))
        print("| Fit | Rows | Cache | Total, s | Preparing, s | A tree, s ", end="")
        print("| Row and tree: ns | Disk bytes | Peak, MB | Held-out loss |")
        print("| --- " * 3 + "| ---: " * 7 + "|")
        for n_rows in settings.rows:
            found = {}
            for name in settings.names:
                n_trees = settings.peer_trees if name == "xgboost" else settings.trees
                for cache in settings.cache:
                    job = Job(store, n_rows, n_trees, tempfile.mkdtemp(dir=folder), cache == "cold")
                    cells, found[name] = in_new_process(measure, fits[name], job)
                    print(f"| {name} | {' | '.join(cells)} |", flush=True)
    if settings.plot:
        curves.print_table(found)
        curves.plot(found, f"{n_rows:,} × {N_COLUMNS} from zarr, {cache} cache", settings.plot)


if __name__ == "__main__":
    main()
