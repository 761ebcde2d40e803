"""Fit with LightGBM's and XGBoost's own parameters, there and translated, and import the models that they make."""

import argparse
import warnings
from functools import partial
from pathlib import Path

import lightgbm
import numpy as np
import pandas as pd
import xgboost
from sklearn import metrics
from sklearn.model_selection import GroupKFold

import daskboost
from benchmarks.problems import REAL_DATA, Source, agaricus
from benchmarks.task_accuracy import held_out_loss

_MOST_ROWS = 500_000
_BINARY = {"objective": "binary"}, {"objective": "binary:logistic"}, metrics.log_loss
# The table, LightGBM's objective, XGBoost's, and the loss.
CASES = [
    *(
        (name, *_BINARY)
        for name in ("adult", "higgs_sample", "fasttree_reference", "flights", "flights_3m", "agaricus")
    ),
    ("california_housing", {}, {}, metrics.root_mean_squared_error),
    ("california_housing", {"objective": "l1"}, {"objective": "reg:absoluteerror"}, metrics.mean_absolute_error),
    (
        "california_housing",
        {"objective": "quantile", "alpha": 0.9},
        {"objective": "reg:quantileerror", "quantile_alpha": 0.9},
        partial(metrics.mean_pinball_loss, alpha=0.9),
    ),
    (
        "letter",
        {"objective": "multiclass", "num_class": 26},
        {"objective": "multi:softprob", "num_class": 26},
        lambda y, shares: -np.log(shares[np.arange(len(y)), y]).mean(),
    ),
    ("insurance_counts", {"objective": "poisson"}, {"objective": "count:poisson"}, metrics.mean_poisson_deviance),
    (
        "insurance_amounts",
        {"objective": "tweedie"},
        {"objective": "reg:tweedie"},
        partial(metrics.mean_tweedie_deviance, power=1.5),
    ),
    (
        "rank_sample",
        {"objective": "lambdarank"},
        {"objective": "rank:ndcg"},
        lambda y, scores: -metrics.ndcg_score([2.0**y - 1], [scores], k=10),
    ),
]
SETTINGS = {
    "lightgbm": [
        {},
        {"num_leaves": 63, "learning_rate": 0.05, "feature_fraction": 0.8, "bagging_fraction": 0.8, "bagging_freq": 1}
        | {"lambda_l1": 0.1, "lambda_l2": 1, "min_data_in_leaf": 50},
    ],
    "xgboost": [{}, {"eta": 0.1, "max_depth": 5, "subsample": 0.8, "colsample_bytree": 0.8, "min_child_weight": 5}],
}


def _read(name, folder):
    """Return X, y and the queries."""
    if name == "agaricus":
        problem = agaricus(Source(folder=folder))
        return pd.DataFrame(problem.X.toarray()), problem.y, None
    frame = pd.read_parquet(folder / f"{name}.parquet").drop(columns="fasttree_score", errors="ignore")
    frame = frame.sample(_MOST_ROWS, random_state=0) if len(frame) > _MOST_ROWS else frame
    y, qid = frame.pop("target").to_numpy(), frame.pop("query").to_numpy() if "query" in frame else None
    return frame, y, qid


def _fit_theirs(library, parameters, X, y, qid):
    """Return the booster, and its predict function."""
    if library == "xgboost":
        booster = xgboost.train(parameters, xgboost.DMatrix(X, y, qid=qid, enable_categorical=True), 100)
        return booster, booster.inplace_predict
    sizes = None if qid is None else np.unique(qid, return_counts=True)[1]
    booster = lightgbm.train(parameters | {"verbose": -1}, lightgbm.Dataset(X, y, group=sizes), 100)
    return booster, booster.predict


def compare(library, parameters, X, y, qid, loss):
    """Return the excess of our held-out loss over four folds, and an imported model's largest relative error."""
    losses, error, groups = [], 0.0, np.arange(len(y)) if qid is None else qid
    for train, test in GroupKFold(4, shuffle=True, random_state=0).split(X, groups=groups):
        (training, new), queries = (
            (X.iloc[train], X.iloc[test]),
            [qid if qid is None else qid[r] for r in (train, test)],
        )
        booster, predict = _fit_theirs(library, parameters, training, y[train], queries[0])
        ours = daskboost.train(training, y[train], qid=queries[0], **daskboost.translate_options(parameters, library))
        theirs, imported = predict(new), getattr(daskboost, f"from_{library}")(booster).predict(new)
        error = max(error, np.abs(imported - theirs).max() / np.abs(theirs).max())
        losses.append([held_out_loss(loss, y[test], own, queries[1]) for own in (ours.predict(new), theirs)])
    own, theirs = np.mean(losses, axis=0)
    return (own - theirs) / abs(theirs), error


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help="Take the tables whose names contain any of these.")
    parser.add_argument("--data", type=Path, default=REAL_DATA, help="The folder of Parquet files.")
    settings = parser.parse_args()
    warnings.simplefilter("ignore")
    print("| Table | LightGBM, defaults | tuned | XGBoost, defaults | tuned | Error of imports |")
    for name, *objectives, loss in CASES:
        if settings.words and not any(word in name for word in settings.words):
            continue
        rows = _read(name, settings.data)
        results = [
            compare(library, objective | own, *rows, loss)
            for (library, listed), objective in zip(SETTINGS.items(), objectives, strict=True)
            for own in listed
        ]
        cells = " | ".join(f"{excess:+.1%}" for excess, _ in results)
        error = max(error for _, error in results)
        print(f"| {name}, {objectives[0].get('objective', 'l2')} | {cells} | {error:.0e} |", flush=True)


if __name__ == "__main__":
    main()
