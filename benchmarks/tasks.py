"""The time of several targets, several quantiles, survival and a forest, beside every peer that has the task."""

import argparse
import contextlib
from functools import partial
from typing import Any, NamedTuple

import catboost
import hessboost
import lightgbm
import numpy as np
import xgboost
from scipy import stats

import daskboost
from benchmarks.harness import Contender, best_loss, fastest_peer, race
from benchmarks.problems import synthetic_table

ALPHAS = [0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9]
_BOOSTED = {"n_estimators": 100, "max_depth": 6, "learning_rate": 0.1}
_FOREST = {"n_estimators": 1, "num_parallel_tree": 100, "learning_rate": 1.0, "max_depth": 8}
# LightGBM and CatBoost move a leaf to its residuals' quantile. A Newton step goes about a fifth as far.
_QUANTILES = {"objective": "reg:quantileerror", "quantile_alpha": ALPHAS, "learning_rate": 0.5}
_QUANTILE_LEAF_RATE = _BOOSTED["learning_rate"]
_HELD_OUT, _COLUMNS, _THREADS = 50_000, 28, 2


def rmse(y, predicted):
    return np.sqrt(np.mean((predicted - y) ** 2))


def pinball(y, predicted, alphas=ALPHAS):
    misses = y[:, None] - np.sort(predicted)
    return np.maximum(misses * alphas, misses * np.subtract(alphas, 1)).mean()


def aft_loss(y, predicted, noise=stats.norm):
    """The negative log-likelihood of times that are exact or right-censored, at a scale of 1."""
    z = np.log(y[:, 0] / predicted)
    return -np.where(y[:, 1] < np.inf, noise.logpdf(z) - np.log(y[:, 0]), noise.logsf(z)).mean()


def _targets(X, signal, rng):
    """Half of each target's signal is shared, which is what trees with vector leaves are for."""
    own = np.sin(stats.zscore(np.nan_to_num(X[:, :10])) * 2)
    return (signal[:, None] * rng.choice([-1, 1], 10) + own + rng.normal(0, 0.7, own.shape)).astype(np.float32)


def _noisy(X, signal, rng):
    return (signal + rng.normal(0, 0.7, len(signal))).astype(np.float32)


def _times(X, signal, rng):
    times, ends = np.exp(signal + rng.normal(size=len(signal))), np.exp(rng.normal(0.5, 1, len(signal)))
    return np.column_stack([np.minimum(times, ends), np.where(times < ends, times, np.inf)])


class Task(NamedTuple):
    n_rows: int
    labels: Any
    loss: Any
    options: dict


TASKS = {
    "10 targets": Task(300_000, _targets, rmse, _BOOSTED | {"objective": "reg:squarederror"}),
    "9 quantiles": Task(300_000, _noisy, pinball, _BOOSTED | _QUANTILES),
    "survival": Task(1_000_000, _times, aft_loss, _BOOSTED | {"objective": "survival:aft"}),
    "forest": Task(
        1_000_000, _noisy, rmse, _FOREST | {"objective": "reg:squarederror", "subsample": 0.8, "colsample_bynode": 0.8}
    ),
}


def ours(X, y, options, **arguments):
    return daskboost.train(X, y, defaults="plain", n_jobs=_THREADS, **options, **arguments).predict


def with_xgboost(X, y, options, library=xgboost, qid=None, **extra):
    """hessboost has the same interface."""
    parameters = options | extra | {"nthread": _THREADS}
    is_survival, n_rounds = options["objective"] == "survival:aft", parameters.pop("n_estimators")
    labels = {"label_lower_bound": y[:, 0], "label_upper_bound": y[:, 1]} if is_survival else {"label": y}
    labels |= {"feature_weights": parameters.pop("feature_weights")} if "feature_weights" in options else {}
    if library is hessboost:
        return hessboost.train(parameters, hessboost.DMatrix(X, **labels, copy=False), n_rounds).predict
    data = xgboost.QuantileDMatrix(X, **labels, qid=qid, nthread=_THREADS, enable_categorical=True)
    return xgboost.train(parameters, data, n_rounds).inplace_predict


def with_lightgbm(X, y, options, **extra):
    """It takes a fit for each output, and bins the rows once for all of them."""
    parameters = {"max_depth": options["max_depth"], "num_leaves": 2 ** options["max_depth"], "reg_lambda": 1} | extra
    parameters |= {"learning_rate": options["learning_rate"], "min_data_in_leaf": 1, "num_threads": _THREADS}
    if "num_parallel_tree" in options:
        parameters |= {"boosting": "rf", "bagging_freq": 1} | {k: options[k] for k in ("subsample", "colsample_bynode")}
    fits = [(own, {}) for own in np.atleast_2d(y.T)]
    quantile = {"objective": "quantile", "learning_rate": _QUANTILE_LEAF_RATE}
    fits = [(y, quantile | {"alpha": alpha}) for alpha in options.get("quantile_alpha", ())] or fits
    data = lightgbm.Dataset(X, fits[0][0], params={"verbose": -1, "feature_pre_filter": False})
    n_trees = options["n_estimators"] * options.get("num_parallel_tree", 1)
    models = [
        lightgbm.train(parameters | own | {"verbose": -1}, data.set_label(np.ascontiguousarray(labels)), n_trees)
        for labels, own in fits
    ]
    return lambda X: np.stack([model.predict(X) for model in models], axis=1).squeeze()


def with_catboost(X, y, options):
    """Its trees are symmetric, with a vector in each leaf."""
    alphas = ",".join(map(str, options.get("quantile_alpha", ())))
    settings = {name: options[name] for name in _BOOSTED} | {"thread_count": _THREADS, "allow_writing_files": False}
    settings |= {"learning_rate": _QUANTILE_LEAF_RATE} if alphas else {}
    loss = f"MultiQuantile:alpha={alphas}" if alphas else "MultiRMSE"
    return catboost.CatBoostRegressor(loss_function=loss, verbose=False, **settings).fit(X, y).predict


def libraries_for(name):
    libraries = {
        "daskboost": ours,
        "hessboost, quantized": partial(with_xgboost, library=hessboost, use_quantized_grad=True),
        "hessboost": partial(with_xgboost, library=hessboost),
        "XGBoost": with_xgboost,
    }
    if name != "survival":
        libraries |= {"LightGBM": with_lightgbm, "LightGBM, quantized": partial(with_lightgbm, use_quantized_grad=True)}
    if name in ("10 targets", "9 quantiles"):
        vectors = partial(with_xgboost, multi_strategy="multi_output_tree")
        libraries |= {
            "XGBoost, vector leaves": vectors,
            "hessboost, vector leaves": partial(vectors, library=hessboost),
        }
        libraries |= {"CatBoost": with_catboost}
    return libraries


@contextlib.contextmanager
def _prepared(train, task, X, y):
    """Every library first takes a small fit."""
    small = {name: min(task.options[name], 2) for name in ("n_estimators", "num_parallel_tree") if name in task.options}
    train(X[:20_000], y[:20_000], task.options | small)

    def job():
        predict = train(X[:-_HELD_OUT], y[:-_HELD_OUT], task.options)
        return lambda: {"loss": float(task.loss(y[-_HELD_OUT:], predict(X[-_HELD_OUT:])))}

    yield job


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help="Time the tasks whose names contain any of these.")
    parser.add_argument("--only", default="", help="Time only the libraries whose names contain this.")
    parser.add_argument("--scale", type=float, default=1.0, help="A factor on the rows.")
    parser.add_argument("--seed", type=int, default=0)
    settings = parser.parse_args()
    for name, task in TASKS.items():
        if settings.words and not any(word in name for word in settings.words):
            continue
        X, signal = synthetic_table(round(task.n_rows * settings.scale) + _HELD_OUT, _COLUMNS, settings.seed)
        y, X.flags.writeable = task.labels(X, signal, np.random.default_rng([settings.seed, 5])), False
        print(f"{name}: {len(X) - _HELD_OUT:,} x {_COLUMNS}", flush=True)
        contenders = [
            Contender(library, partial(_prepared, train, task, X, y), is_ours=train is ours)
            for library, train in libraries_for(name).items()
            if settings.only in library
        ]
        outcomes = race(contenders)
        if (peer := fastest_peer(outcomes)) and "daskboost" in outcomes:
            own = outcomes["daskboost"]
            excess = f"with a loss {own.loss / best_loss(outcomes) - 1:+.2%} of the best peer's"
            print(f"  {outcomes[peer].median / own.median:.2f} times as fast as {peer}, {excess}", flush=True)


if __name__ == "__main__":
    main()
