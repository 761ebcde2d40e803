"""The defaults on large tables, beside LightGBM with 255 leaves at rate 0.2 on every row. Both take 100 rounds."""

import argparse
import time
from functools import partial
from pathlib import Path

import lightgbm
import numpy as np
from scipy.special import expit

import daskboost
from benchmarks.problems import BINARY, REAL_DATA, Problem, Source, real, synthetic_table

_N_TEST = 400_000


def generated(source, n_rows, strength):
    """The held-out rows come first, so that they are the same for any number of others."""
    X, signal = synthetic_table(_N_TEST + 10_000_000, 16, source.seed)
    y = (np.random.default_rng(source.seed).random(len(signal)) < expit(strength * signal - 0.5)).astype(np.float32)
    return Problem(BINARY, X[_N_TEST:][:n_rows], y[_N_TEST:][:n_rows], X[:_N_TEST], y[:_N_TEST])


TABLES = {"flights_3m": partial(real, name="flights_3m", objective=BINARY)} | {
    f"{name} signal, {n_rows / 1e6:g}M": partial(generated, n_rows=n_rows, strength=strength)
    for name, strength in (("Strong", 3), ("Weak", 0.25))
    for n_rows in (100_000, 1_000_000, 10_000_000)
}


def fit_daskboost(problem, n_rounds):
    return daskboost.train(problem.X, problem.y, objective=BINARY, n_estimators=n_rounds)


def fit_lightgbm(problem, n_rounds):
    parameters = {"objective": "binary", "num_leaves": 255, "learning_rate": 0.2, "verbose": -1}
    return lightgbm.train(parameters, lightgbm.Dataset(problem.X, problem.y), n_rounds)


def measure(fit, problem):
    start = time.perf_counter()
    model = fit(problem, 100)
    return time.perf_counter() - start, problem.loss(model.predict(problem.X_test))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=[""], help="parts of the tables' names")
    parser.add_argument("--seed", type=int, default=1, help="the rules were chosen on seed 0")
    parser.add_argument("--data", type=Path, default=REAL_DATA, help="the folder of real data sets")
    parser.add_argument("--without-peer", action="store_true")
    settings = parser.parse_args()
    print("| Table | Loss | Seconds | LightGBM's loss | Its seconds |\n| --- " + "| ---: " * 4 + "|")
    for name, make in TABLES.items():
        if any(part in name for part in settings.names):
            problem = make(Source(settings.seed, folder=settings.data))
            fit_daskboost(problem, 2)  # It compiles, or loads, the kernels.
            results = [measure(fit, problem) for fit in [fit_daskboost, fit_lightgbm][: 2 - settings.without_peer]]
            print(f"| {name} |", *(f"{loss:.4f} | {seconds:.1f} |" for seconds, loss in results), flush=True)


if __name__ == "__main__":
    main()
