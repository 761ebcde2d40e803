"""Time prediction, contributions and model files beside other libraries, which get the very same trees."""

import argparse
import statistics
import tempfile
import time
from functools import partial
from pathlib import Path

import daal4py
import dask.array
import lightgbm
import numpy as np
import pandas as pd
import xgboost

import daskboost
from benchmarks.problems import BINARY, MULTICLASS, Source, dense, real, sparse
from benchmarks.workloads import COMMON, TREES

_DENSE = partial(dense, n_rows=100_000, n_columns=28)
MODELS = {
    **{name: (_DENSE, options) for name, options in TREES.items()},
    "flights": (partial(real, name="flights", objective=BINARY), TREES["depth6"]),
    "letter": (partial(real, name="letter", objective=MULTICLASS), TREES["depth6"]),
    "wide": (partial(dense, n_rows=5_000, n_columns=2_000), TREES["depth6"]),
    "sparse": (partial(sparse, n_rows=100_000, n_columns=10_000, draws_per_row=50), TREES["depth6"]),
}
_MOST_ROWS = {"letter": 50_000, "wide": 20_000, "sparse": 100_000}
_FILE_TREES = 5_000


def compare(label, jobs, seconds=0.7):
    """Print each job's median time, ours first. Jobs take turns, for about `seconds` in all after a first round."""
    times, end = {name: [] for name in jobs}, None
    while end is None or len(times["daskboost"]) < 2 or time.perf_counter() < end:
        for name, job in jobs.items():
            # In bursts, so that a short job does not pay for the threads that the last library left spinning.
            burst_end = time.perf_counter() + 0.05
            while (start := time.perf_counter()) < burst_end:
                job()
                times[name].append(time.perf_counter() - start)
        end = end or time.perf_counter() + seconds
    medians = {name: statistics.median(runs) for name, runs in times.items()}
    ours = medians.pop("daskboost")
    peers = "; ".join(f"{name} {median * 1e3:.4g} ms ({median / ours:.1f}x)" for name, median in medians.items())
    print(f"{label:36} {ours * 1e3:8.4g} ms   {peers}", flush=True)


def rows_of(X, n_rows):
    positions = np.arange(n_rows) % X.shape[0]
    return X.iloc[positions] if isinstance(X, pd.DataFrame) else X[positions]


def fit(name, folder):
    make_problem, options = MODELS[name]
    problem = make_problem(Source())
    reading = {"missing": 0} if name == "sparse" else {}
    model = daskboost.train(
        problem.X, problem.y, objective=problem.objective, defaults="plain", **COMMON | options | reading
    )
    model.to_xgboost(folder / "peer.json", like=problem.X if model.schema.categorical else None)
    return model, xgboost.Booster(model_file=folder / "peer.json"), problem.X_test


def time_prediction(name, folder):
    model, booster, X = fit(name, folder)
    predictors = {"daskboost": model.predict, "XGBoost": booster.inplace_predict}
    if not model.schema.categorical and name != "sparse":
        predictors["oneDAL"] = daal4py.mb.convert_model(booster).predict_proba
        X = np.ascontiguousarray(X, np.float32)
        booster.feature_names = None
    inputs = {f"{n:,} row{'s' * (n > 1)}": rows_of(X, n) for n in (1, 1_000, _MOST_ROWS.get(name, 1_000_000))}
    if name == "depth6":
        inputs["1,000,000 rows, DataFrame"] = pd.DataFrame(inputs["1,000,000 rows"])
    for label, rows in inputs.items():
        model.predict(rows)
        compare(f"{name}, {label}", {who: partial(predict, rows) for who, predict in predictors.items()})
    if name == "depth6":
        time_lazy_prediction(model, booster, dask.array.from_array(inputs["1,000,000 rows"], (125_000, -1), name=False))
    if name == "flights":
        row = rows_of(X, 1)
        jobs = {"daskboost": partial(model.predict, row.to_dict("records")[0])}
        compare("flights, 1 row as a dict", jobs | {"XGBoost, as a frame": partial(booster.inplace_predict, row)})
    time_explaining(name, model, booster, rows_of(X, 2_048 if name in ("depth6", "flights") else 256), "contributions")
    if X.shape[1] < 100:
        time_explaining(name, model, booster, rows_of(X, 32), "interactions")


def time_explaining(name, model, booster, rows, output):
    flag = {"contributions": "pred_contribs", "interactions": "pred_interactions"}[output]
    jobs = {
        "daskboost": partial(model.predict, rows, output=output),
        "XGBoost": partial(booster.predict, xgboost.DMatrix(rows, enable_categorical=True), **{flag: True}),
    }
    jobs["daskboost"]()
    compare(f"{name}, {output}, {rows.shape[0]:,} rows", jobs)


def time_lazy_prediction(model, booster, X):
    serial = booster.copy()
    serial.set_param({"nthread": 1})
    jobs = {
        "daskboost": lambda: model.predict(X).compute(),
        "XGBoost": lambda: X.map_blocks(serial.inplace_predict, drop_axis=1, meta=np.empty(0, np.float32)).compute(),
    }
    jobs["daskboost"]()  # The first lazy call imports more of Dask.
    compare("depth6, 1,000,000 rows, Dask", jobs)


def time_files(folder):
    problem = dense(Source(), 2_000, 28, "reg:squarederror")
    options = {"n_estimators": _FILE_TREES, "learning_rate": 0.001, "max_bin": 16, "min_child_samples": 1}
    model = daskboost.train(problem.X, problem.y, defaults="plain", **COMMON | TREES["depth6"] | options)
    model.to_xgboost(folder / "peer.json")
    booster = xgboost.Booster(model_file=folder / "peer.json")
    parameters = options | {"max_depth": 6, "num_leaves": 64, "verbose": -1}
    light = lightgbm.train(parameters, lightgbm.Dataset(problem.X, problem.y))
    formats = {
        "daskboost": ("model.json", model.save, daskboost.load),
        "XGBoost JSON": ("peer.json", booster.save_model, lambda path: xgboost.Booster(model_file=path)),
        "XGBoost binary": ("peer.ubj", booster.save_model, lambda path: xgboost.Booster(model_file=path)),
        "LightGBM": ("peer.txt", light.save_model, lambda path: lightgbm.Booster(model_file=path)),
    }
    compare(f"save {_FILE_TREES:,} trees", {who: partial(f, folder / name) for who, (name, f, _) in formats.items()}, 2)
    compare(f"load {_FILE_TREES:,} trees", {who: partial(f, folder / name) for who, (name, _, f) in formats.items()}, 2)


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.prediction", description=__doc__)
    parser.add_argument("rows", nargs="*", help=f"some of: {', '.join(MODELS)}, files")
    with tempfile.TemporaryDirectory() as folder:
        for name in parser.parse_args().rows or [*MODELS, "files"]:
            try:
                time_files(Path(folder)) if name == "files" else time_prediction(name, Path(folder))
            except FileNotFoundError as error:
                print(f"{name} skipped: {error}")


if __name__ == "__main__":
    main()
