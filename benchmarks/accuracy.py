"""Held-out loss with only the objective given and 100 rounds, beside XGBoost, LightGBM and CatBoost.

Run as ``python -m benchmarks.accuracy [NAME ...]``. The peers' results are stored, and computed only once.
"""

import argparse
import importlib.metadata
import json
import time
from pathlib import Path
from statistics import fmean, geometric_mean

import daskboost
from benchmarks.accuracy_data import CHECKING, POISSON, SQUARED, TUNING, TWEEDIE, splits
from benchmarks.problems import BINARY, MULTICLASS, REAL_DATA

_ROUNDS = 100
_STORED = Path(__file__).with_name("results-accuracy.json")


def fit_daskboost(problem):
    options = {"objective": problem.objective, "n_estimators": _ROUNDS, "n_jobs": 1, "verbose": False}
    return daskboost.train(problem.X, problem.y, **options).predict


def fit_xgboost(problem):
    import xgboost

    classes = {"num_class": problem.n_classes} if problem.objective == MULTICLASS else {}
    data = xgboost.QuantileDMatrix(problem.X, problem.y, enable_categorical=True, nthread=1)
    return xgboost.train({"objective": problem.objective, "nthread": 1} | classes, data, _ROUNDS).inplace_predict


def fit_lightgbm(problem):
    import lightgbm

    names = {BINARY: "binary", MULTICLASS: "multiclass", SQUARED: "l2", POISSON: "poisson", TWEEDIE: "tweedie"}
    classes = {"num_class": problem.n_classes} if problem.objective == MULTICLASS else {}
    parameters = {"objective": names[problem.objective], "n_jobs": 1, "verbose": -1} | classes
    return lightgbm.train(parameters, lightgbm.Dataset(problem.X, problem.y), _ROUNDS).predict


def fit_catboost(problem):
    import catboost

    def pool(X, y=None):  # It refuses missing categories.
        columns = list(X.select_dtypes("category"))
        return catboost.Pool(X.assign(**{name: X[name].cat.codes for name in columns}), y, cat_features=columns)

    loss, output = {
        BINARY: ("Logloss", "Probability"),
        MULTICLASS: ("MultiClass", "Probability"),
        SQUARED: ("RMSE", "RawFormulaVal"),
        POISSON: ("Poisson", "Exponent"),
        TWEEDIE: ("Tweedie:variance_power=1.5", "Exponent"),
    }[problem.objective]
    data = pool(problem.X, problem.y)
    start = 1.0
    if output == "Exponent":  # It cannot start these from the mean by itself, and 100 trees would not get there.
        start = problem.y.mean()
        data = pool(problem.X, problem.y / start)
    quiet = {"logging_level": "Silent", "allow_writing_files": False}
    model = catboost.CatBoost({"loss_function": loss, "iterations": _ROUNDS, "thread_count": 1} | quiet).fit(data)

    def predict(X):
        predictions = start * model.predict(pool(X), output)
        return predictions[:, 1] if problem.objective == BINARY else predictions

    return predict


PEERS = {"XGBoost": fit_xgboost, "LightGBM": fit_lightgbm, "CatBoost": fit_catboost}


def measure(fit, problems):
    """The mean loss, and the least processor seconds of a fit, which leaves out loading and compiling."""
    losses, seconds = [], []
    for problem in problems:
        start = time.process_time()
        predict = fit(problem)
        seconds.append(time.process_time() - start)
        losses.append(problem.loss(predict(problem.X_test)))
    return fmean(losses), min(seconds)


def measure_peer(peer, name, problems, path):
    package = importlib.metadata.packages_distributions()[peer.lower()][0]
    key = f"{name} | {peer} {importlib.metadata.version(package)}"
    stored = json.loads(path.read_text()) if path.exists() else {}
    if key not in stored:
        stored[key] = measure(PEERS[peer], problems)
        path.write_text(json.dumps(stored, indent=1))
    return stored[key]


def compare(name, table, arguments):
    """Print one row. Returns our loss over the best peer's, and our time over LightGBM's."""
    problems = list(splits(table, arguments.data))
    peers = {peer: measure_peer(peer, name, problems, arguments.results) for peer in PEERS}
    fit_daskboost(problems[0].head(60_000))  # Loads the kernels.
    loss, seconds = measure(fit_daskboost, problems)
    ratios = loss / min(peer_loss for peer_loss, _ in peers.values()), seconds / peers["LightGBM"][1]
    losses = [f"{value:,.0f}" if value >= 1000 else f"{value:#.4g}" for value, _ in [*peers.values(), (loss, 0)]]
    print(f"| {name} | {len(problems[0].y):,} | {' | '.join(losses)} | {ratios[0]:.3f} | {ratios[1]:.2f} |", flush=True)
    return ratios


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.accuracy", description=__doc__)
    parser.add_argument("names", nargs="*", help="parts of the tables' names; all tables if none is given")
    parser.add_argument("--data", type=Path, default=REAL_DATA, help="the folder of Parquet files")
    parser.add_argument("--results", type=Path, default=_STORED, help="where the peers' results are stored")
    arguments = parser.parse_args()
    for title, tables in ("Tuning sets", TUNING), ("Checking sets", CHECKING):
        print(f"\n| {title} | Rows | {' | '.join(PEERS)} | daskboost | Loss ÷ best peer's | Time ÷ LightGBM's |")
        print("| --- |" + " ---: |" * 7)
        ratios = []
        for name, table in tables.items():
            if not arguments.names or any(part in name for part in arguments.names):
                try:
                    ratios.append(compare(name, table, arguments))
                except FileNotFoundError as error:
                    print(f"| {name} | skipped: {error} |")
        if ratios:
            loss, seconds = map(geometric_mean, zip(*ratios, strict=True))
            print(f"| **Geometric mean** | | | | | | **{loss:.3f}** | **{seconds:.2f}** |")


if __name__ == "__main__":
    main()
