"""What sampling by default costs in loss, and how soon daskboost and its peers reach one loss in memory."""

import argparse
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

import hessboost
import lightgbm
import numpy as np
import xgboost

import daskboost
from benchmarks import curves
from benchmarks.problems import BINARY, REAL_DATA, Source, dense, real, untuned

N_LEAVES, LEARNING_RATE = 255, 0.2  # Those of daskboost's defaults on large data, which the peers are given.
TABLES = {
    "flights_3m": partial(real, name="flights_3m", objective=BINARY),
    "Mixed columns, 5M × 28": partial(dense, n_rows=5_000_000, n_columns=28),
    "Regression, 9M × 12": partial(dense, n_rows=9_000_000, n_columns=12, objective="reg:squarederror"),
    "Normal columns, 6M × 12": partial(untuned, n_rows=6_000_000, n_columns=12, kind="normal", n_test=400_000),
    "Flags, 5M × 40": partial(untuned, n_rows=5_000_000, n_columns=40, kind="flags", n_test=400_000),
    "Three classes, 5M × 6": partial(untuned, n_rows=5_000_000, n_columns=6, kind="holes", n_classes=3, n_test=400_000),
}


def fit_daskboost(problem, on_round, **options):
    callbacks = [lambda progress: on_round()]
    model = daskboost.train(problem.X, problem.y, objective=problem.objective, callbacks=callbacks, **options)
    return lambda n_rounds: model.predict(problem.X_test, n_rounds=n_rounds)


def fit_lightgbm(problem, on_round, n_estimators, **sampling):
    parameters = {"objective": "binary", "num_leaves": N_LEAVES, "learning_rate": LEARNING_RATE, "verbose": -1}
    data, callbacks = lightgbm.Dataset(problem.X, problem.y), [lambda state: on_round()]
    model = lightgbm.train(parameters | sampling, data, n_estimators, keep_training_booster=True, callbacks=callbacks)
    return lambda n_rounds: model.predict(problem.X_test, num_iteration=n_rounds)


def after_each_round(base, on_round):
    """A callback for XGBoost or hessboost."""
    return type("Callback", (base,), {"after_iteration": lambda *_: bool(on_round())})()


def xgboost_parameters(**sampling):
    trees = {"grow_policy": "lossguide", "max_depth": 0, "max_leaves": N_LEAVES, "learning_rate": LEARNING_RATE}
    return {"objective": BINARY, "tree_method": "hist"} | trees | sampling


def fit_xgboost(problem, on_round, n_estimators, **sampling):
    data = xgboost.QuantileDMatrix(problem.X, problem.y)
    callbacks = [after_each_round(xgboost.callback.TrainingCallback, on_round)]
    model = xgboost.train(xgboost_parameters(**sampling), data, n_estimators, callbacks=callbacks)
    return lambda n_rounds: model.inplace_predict(problem.X_test, iteration_range=(0, n_rounds))


def fit_hessboost(problem, on_round, n_estimators, **sampling):
    data, callbacks = hessboost.DMatrix(problem.X, problem.y), [after_each_round(hessboost.TrainingCallback, on_round)]
    model = hessboost.train(xgboost_parameters(**sampling), data, n_estimators, callbacks=callbacks)
    return lambda n_rounds: model.predict(problem.X_test, iteration_range=(0, n_rounds))


_GOSS = {"data_sample_strategy": "goss", "top_rate": 0.1, "other_rate": 0.1}
CONTENDERS = {
    "daskboost, defaults": fit_daskboost,
    "LightGBM, bagging 0.3": partial(fit_lightgbm, bagging_fraction=0.3, bagging_freq=5, use_quantized_grad=True),
    "hessboost, uniform 0.3": partial(fit_hessboost, subsample=0.3, use_quantized_grad=True),
    "LightGBM, GOSS": partial(fit_lightgbm, **_GOSS),
    "XGBoost, gradient-based 0.15": partial(fit_xgboost, subsample=0.15, sampling_method="gradient_based"),
}


def compare_with_peers(source, settings):
    problem = dense(source, 10_000_000, 28)
    small = replace(problem.head(4_600_000), X_test=problem.X_test[:10])
    found = {}
    for name, fit in CONTENDERS.items():
        is_ours = name.startswith("daskboost")
        if not (is_ours or any(word in name for word in settings.tables)):
            continue
        fit(small if is_ours else small.head(50_000), lambda: None, n_estimators=12)
        fit_all = partial(fit, problem, n_estimators=100 if is_ours else settings.peer_rounds)
        found[name] = curve = curves.curve_of(fit_all, problem.loss)
        print(f"{name}: {curve.seconds[-1]:.1f} s, loss {curve.losses[-1]:.4f}", flush=True)
    curves.print_table(found)
    if settings.plot:
        curves.plot(found, "{:,} × {} in memory".format(*problem.X.shape), settings.plot)


def compare_with_every_row(source, words):
    print("| Table | `subsample` | Loss | With every row | Change | Seconds | With every row |")
    print("| --- " + "| ---: " * 6 + "|")
    for name, make in TABLES.items():
        if not any(word in name for word in words):
            continue
        problem, results = make(source), []
        for options in {}, {"subsample": 1}:
            options |= {"objective": problem.objective}
            daskboost.train(problem.X, problem.y, **options, n_estimators=3)  # It compiles, or loads, the kernels.
            start = time.perf_counter()
            model = daskboost.train(problem.X, problem.y, **options)
            results.append((time.perf_counter() - start, problem.loss(model.predict(problem.X_test)), model.options))
        (seconds, all_seconds), (loss, all_loss), (used, _) = zip(*results, strict=True)
        cells = f"{loss:.4f} | {all_loss:.4f} | {loss / all_loss - 1:+.2%} | {seconds:.1f} | {all_seconds:.1f}"
        print(f"| {name} | {used['subsample']} | {cells} |", flush=True)


def time_uniform_samples(source):
    problem = untuned(source, 4_000_000, 28, "normal")
    data = daskboost.Dataset(problem.X, problem.y)

    def seconds(**options):
        ends = []
        options |= {"max_leaves": 63, "colsample_bynode": 0.5}
        daskboost.train(data, objective=BINARY, **options, callbacks=[lambda _: ends.append(time.perf_counter())])
        return np.diff(ends[1:]).mean()

    whole = seconds(subsample=1, n_estimators=12)
    print(
        "| `subsample` | Time of a tree, over that with every row | With `subsample_freq=10` |\n| --- | ---: | ---: |"
    )
    for n in 4, 8, 32:
        shares = [seconds(subsample=1 / n, subsample_freq=k, n_estimators=22) / whole for k in (1, 10)]
        print(f"| 1/{n} | {shares[0]:.2f} | {shares[1]:.2f} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["loss", "peers", "uniform"])
    parser.add_argument("tables", nargs="*", default=[""], help="parts of the names of the tables, or of the peers")
    parser.add_argument("--plot", type=Path, help="a file for the chart of loss against time")
    parser.add_argument("--peer-rounds", type=int, default=110, help="daskboost takes 100")
    parser.add_argument("--seed", type=int, default=1, help="the default rule was chosen on seed 0")
    parser.add_argument("--scale", type=float, default=1.0, help="a factor on the number of rows")
    parser.add_argument("--data", type=Path, default=REAL_DATA, help="the folder of real data sets")
    settings = parser.parse_args()
    source = Source(settings.seed, settings.scale, settings.data)
    if settings.part == "loss":
        compare_with_every_row(source, settings.tables)
    elif settings.part == "uniform":
        time_uniform_samples(source)
    else:
        compare_with_peers(source, settings)


if __name__ == "__main__":
    main()
