"""Held-out loss with no tuning, beside CatBoost and ChimeraBoost at their defaults and a tuned LightGBM.

Run as ``python -m benchmarks.accuracy [NAME ...]``. The peers' results are stored, and computed only once.
"""

import argparse
import importlib.metadata
import json
import time
from functools import partial
from pathlib import Path
from statistics import fmean, geometric_mean, median

import numpy as np

import daskboost
from benchmarks.accuracy_data import POISSON, SQUARED, TUNING, TWEEDIE, UNSEEN, splits
from benchmarks.problems import BINARY, MULTICLASS, REAL_DATA

_STORED = Path(__file__).with_name("results-accuracy.json")
_TRIALS = 30


def fit_daskboost(problem, **options):
    return daskboost.train(problem.X, problem.y, objective=problem.objective, n_jobs=1, **options).predict


def fit_lightgbm(problem):
    """Optuna searches with early stopping on a fifth of the rows. The best trial is then fitted to all of them."""
    import lightgbm
    import optuna

    names = {BINARY: "binary", MULTICLASS: "multiclass", SQUARED: "l2", POISSON: "poisson", TWEEDIE: "tweedie"}
    fixed = {"objective": names[problem.objective], "n_jobs": 1, "verbose": -1, "feature_pre_filter": False}
    fixed |= {"bagging_freq": 1} | ({"num_class": problem.n_classes} if problem.objective == MULTICLASS else {})
    data = lightgbm.Dataset(problem.X, problem.y, params=fixed, free_raw_data=False).construct()
    rows = np.split(np.random.default_rng(0).permutation(len(problem.y)), [len(problem.y) // 5])
    valid, training = (data.subset(np.sort(part).tolist()) for part in rows)

    def loss_of(trial):
        tried = {
            "learning_rate": trial.suggest_float("learning_rate", 0.02, 0.2, log=True),
            "num_leaves": trial.suggest_int("num_leaves", 4, 256, log=True),
            "min_data_in_leaf": trial.suggest_int("min_data_in_leaf", 2, 100, log=True),
            "feature_fraction": trial.suggest_float("feature_fraction", 0.4, 1),
            "bagging_fraction": trial.suggest_float("bagging_fraction", 0.5, 1),
            "lambda_l2": trial.suggest_float("lambda_l2", 1e-3, 100, log=True),
            "cat_smooth": trial.suggest_float("cat_smooth", 1, 100, log=True),
        }
        stopping = lightgbm.early_stopping(50, verbose=False)
        model = lightgbm.train(fixed | tried, training, 2000, [valid], callbacks=[stopping])
        trial.set_user_attr("rounds", model.best_iteration)
        return next(iter(model.best_score["valid_0"].values()))

    optuna.logging.set_verbosity(optuna.logging.WARNING)
    study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=0))
    study.optimize(loss_of, _TRIALS)
    return lightgbm.train(fixed | study.best_params, data, study.best_trial.user_attrs["rounds"]).predict


def with_codes(X):
    """Return the frame with its levels as numbers, since CatBoost refuses missing ones, and their columns."""
    columns = list(X.select_dtypes("category"))
    return X.assign(**{name: X[name].cat.codes for name in columns}), columns


def fit_catboost(problem):
    import catboost

    def pool(X, y=None):
        coded, columns = with_codes(X)
        return catboost.Pool(coded, y, cat_features=columns)

    loss, output = {
        BINARY: ("Logloss", "Probability"),
        MULTICLASS: ("MultiClass", "Probability"),
        SQUARED: ("RMSE", "RawFormulaVal"),
        POISSON: ("Poisson", "Exponent"),
        TWEEDIE: ("Tweedie:variance_power=1.5", "Exponent"),
    }[problem.objective]
    start = problem.y.mean() if output == "Exponent" else 1.0  # It cannot start these from the mean by itself.
    quiet = {"logging_level": "Silent", "allow_writing_files": False}
    model = catboost.CatBoost({"loss_function": loss, "thread_count": 1} | quiet)
    model.fit(pool(problem.X, problem.y / start))

    def predict(X):
        predictions = start * model.predict(pool(X), output)
        return predictions[:, 1] if problem.objective == BINARY else predictions

    return predict


def fit_chimeraboost(problem):
    import chimeraboost

    coded, columns = with_codes(problem.X)
    settings = {"thread_count": 1, "random_state": 0, "cat_features": columns or None}
    if problem.objective in (BINARY, MULTICLASS):
        classifier = chimeraboost.ChimeraBoostClassifier(**settings).fit(coded, problem.y)
        outputs = 1 if problem.objective == BINARY else slice(None)
        return lambda X: classifier.predict_proba(with_codes(X)[0])[:, outputs]
    loss = {SQUARED: "RMSE", POISSON: "Poisson", TWEEDIE: "Tweedie"}[problem.objective]
    regressor = chimeraboost.ChimeraBoostRegressor(loss=loss, **settings).fit(coded, problem.y)
    return lambda X: regressor.predict(with_codes(X)[0])


PEERS = {"CatBoost": fit_catboost, "ChimeraBoost": fit_chimeraboost, "LightGBM": fit_lightgbm}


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
    key = f"{name} | {len(problems)} splits | {peer} {importlib.metadata.version(peer.lower())}"
    stored = json.loads(path.read_text()) if path.exists() else {}
    if key not in stored:
        stored[key] = measure(PEERS[peer], problems)
        path.write_text(json.dumps(stored, indent=1))
    return stored[key]


def compare(name, table, arguments):
    """Print one row. Returns the losses of 100 rounds and of "auto" over the best peer's, and the two times."""
    problems = list(splits(table, arguments.data))
    peers = {peer: measure_peer(peer, name, problems, arguments.results) for peer in PEERS}
    (fixed_loss, _), (loss, seconds) = (
        measure(partial(fit_daskboost, n_estimators=n), problems) for n in (100, "auto")
    )
    losses = [peer_loss for peer_loss, _ in peers.values()]
    ratios = fixed_loss / min(losses), loss / min(losses), seconds / peers["CatBoost"][1]
    cells = [f"{value:,.0f}" if value >= 1000 else f"{value:#.4g}" for value in [*losses, loss]]
    print(f"| {name} | {len(problems[0].y):,} | {' | '.join(cells)} | {ratio_cells(ratios)} |", flush=True)
    return ratios


def ratio_cells(ratios):
    fixed, automatic, seconds = ratios
    return f"{automatic:.3f} | {seconds:.2f} | {fixed:.3f}"


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.accuracy", description=__doc__)
    parser.add_argument("names", nargs="*", default=[""], help="parts of the tables' names")
    parser.add_argument("--tuning", action="store_true", help="the tables on which the rules were chosen")
    parser.add_argument("--data", type=Path, default=REAL_DATA, help="the folder of Parquet files")
    parser.add_argument("--results", type=Path, default=_STORED, help="where the peers' results are stored")
    arguments = parser.parse_args()
    titles = "Table", "Rows", *PEERS, '`"auto"`', "Loss ÷ best peer's", "Time ÷ CatBoost's", "100 rounds ÷ best peer"
    print(f"| {' | '.join(titles)} |\n| --- |" + " ---: |" * 8)
    tables = (TUNING if arguments.tuning else UNSEEN).items()
    rows = [compare(name, table, arguments) for name, table in tables if any(part in name for part in arguments.names)]
    for title, average in ("Geometric mean", geometric_mean), ("Median", median):
        print(f"| **{title}** | | | | | | {ratio_cells([average(column) for column in zip(*rows, strict=True)])} |")
    print(f'"auto" has the least loss on {sum(row[1] < 1 for row in rows)} of {len(rows)} tables.')


if __name__ == "__main__":
    main()
