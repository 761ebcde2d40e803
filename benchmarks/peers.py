"""The other libraries, at options that mean the same as ours.

Each trainer is ``f(problem, options, threads) -> predict``, and builds the library's own data structure from the
raw input. What the options do not cover stays at the library's default.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import catboost
import daal4py
import hessboost
import lightgbm
import numpy as np
import pandas as pd
import scipy.sparse
import xgboost
import xgboost.dask
from distributed.comm import get_address_host
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from threadpoolctl import threadpool_limits

from benchmarks.problems import BINARY, MULTICLASS, RANKING
from benchmarks.workloads import N_FOLDS

# For libraries with no minimum on hessians: about the rows that make a hessian of 1 in classification.
_LEAF_ROWS = 5


def _categorical_columns(X):
    return list(X.select_dtypes("category")) if isinstance(X, pd.DataFrame) else []


def _with_hessian_scale(options, scale):
    """The options that give XGBoost's trees in a library whose hessians are `scale` times XGBoost's."""
    return options | {name: options[name] * scale for name in ("learning_rate", "reg_lambda", "min_child_weight")}


def _xgboost_parameters(problem, options, threads):
    parameters = {"tree_method": "hist", "objective": problem.objective, "nthread": threads} | options
    del parameters["n_estimators"]
    parameters.pop("missing", None)  # Only sparse workloads set it, to the reading that XGBoost has anyway.
    if isinstance(problem.X, np.ndarray) and "interaction_constraints" in options:
        parameters["interaction_constraints"] = str(options["interaction_constraints"])
    return parameters | ({"num_class": problem.n_classes} if problem.objective == MULTICLASS else {})


def train_xgboost(problem, options, threads):
    # QuantileDMatrix is what XGBoost's own estimators use: it never copies the raw values.
    binned = partial(xgboost.QuantileDMatrix, max_bin=options.get("max_bin"))
    matrix = xgboost.DMatrix if options.get("tree_method") == "exact" else binned
    matrix = partial(matrix, enable_categorical=True, nthread=threads)
    data = matrix(problem.X, problem.y, weight=problem.weights, qid=problem.qid)
    evals = [(xgboost.DMatrix(problem.X_test, problem.y_test), "test")] if "eval_metric" in options else []
    rounds = options["n_estimators"]
    parameters = _xgboost_parameters(problem, options, threads)
    return xgboost.train(parameters, data, rounds, evals=evals, verbose_eval=False).inplace_predict


def cv_xgboost(problem, options, threads):
    parameters, data = _xgboost_parameters(problem, options, threads), xgboost.DMatrix(problem.X, problem.y)
    return xgboost.cv(parameters, data, options["n_estimators"], nfold=N_FOLDS)["test-logloss-mean"].iloc[-1]


def train_xgboost_dask(problem, options, threads, client):
    matrix = partial(xgboost.dask.DaskQuantileDMatrix, client, enable_categorical=True)
    data = matrix(problem.X, problem.y)
    evals = [(matrix(problem.X_test, problem.y_test, ref=data), "test")] if "eval_metric" in options else []
    parameters = _xgboost_parameters(problem, options, threads)
    tracker = xgboost.collective.Config(tracker_host_ip=get_address_host(client.scheduler.address))
    rounds = options["n_estimators"]
    result = xgboost.dask.train(client, parameters, data, rounds, evals=evals, verbose_eval=False, coll_cfg=tracker)
    return result["booster"].inplace_predict


def _hessboost_inputs(problem, options, threads, extra):
    X = problem.X
    borrows = isinstance(X, np.ndarray) and X.dtype == np.float32
    if borrows:  # It reads a read-only float32 array in place.
        X.flags.writeable = X.base.flags.writeable = False
    parameters = _xgboost_parameters(problem, options, threads) | extra
    parameters |= {name: options[name] for name in ["interaction_constraints"] if name in options}
    return parameters, hessboost.DMatrix(X, problem.y, weight=problem.weights, qid=problem.qid, copy=not borrows)


def train_hessboost(problem, options, threads, **extra):
    evals = [(hessboost.DMatrix(problem.X_test, problem.y_test), "test")] if "eval_metric" in options else []
    rounds = options["n_estimators"]
    inputs = _hessboost_inputs(problem, options, threads, extra)
    return hessboost.train(*inputs, rounds, evals=evals, verbose_eval=False).predict


def cv_hessboost(problem, options, threads, **extra):
    inputs = _hessboost_inputs(problem, options, threads, extra)
    return hessboost.cv(*inputs, options["n_estimators"], nfold=N_FOLDS)["test-logloss-mean"][-1]


_LIGHTGBM_OBJECTIVES = {
    BINARY: "binary",
    MULTICLASS: "multiclass",
    RANKING: "lambdarank",
    "reg:squarederror": "regression",
    "count:poisson": "poisson",
    "reg:tweedie": "tweedie",
}


def _lightgbm_parameters(problem, options, threads, extra):
    """Most of XGBoost's names are aliases in LightGBM."""
    if problem.objective == MULTICLASS:
        classes = problem.n_classes
        options = _with_hessian_scale(options, classes / (classes - 1) / 2) | {"num_class": classes}
    own = ("n_estimators", "grow_policy", "max_leaves", "eval_metric")
    return {name: value for name, value in options.items() if name not in own} | {
        "objective": _LIGHTGBM_OBJECTIVES[problem.objective],
        "num_leaves": options["max_leaves"] or 2 ** options["max_depth"],
        "min_child_samples": 1,
        "subsample_freq": int("subsample" in options),
        "metric": options.get("eval_metric", "None"),
        "n_jobs": threads,
        "verbose": -1,
        **extra,
    }


def train_lightgbm(problem, options, threads, **extra):
    group = None if problem.qid is None else np.bincount(problem.qid)
    data = lightgbm.Dataset(problem.X, problem.y, weight=problem.weights, group=group)
    valid_sets = [data.create_valid(problem.X_test, problem.y_test)] if "eval_metric" in options else None
    rounds = options["n_estimators"]
    parameters = _lightgbm_parameters(problem, options, threads, extra)
    # Unless it keeps the training booster, LightGBM writes the model out as text and reads it back.
    return lightgbm.train(parameters, data, rounds, valid_sets, keep_training_booster=True).predict


def cv_lightgbm(problem, options, threads, **extra):
    parameters = _lightgbm_parameters(problem, options, threads, extra) | {"metric": "binary_logloss"}
    history = lightgbm.cv(parameters, lightgbm.Dataset(problem.X, problem.y), options["n_estimators"], nfold=N_FOLDS)
    return history["valid binary_logloss-mean"][-1]


def train_lightgbm_dask(problem, options, threads, client):
    parameters = _lightgbm_parameters(problem, options, threads, {"n_estimators": options["n_estimators"]})
    held_out = {"eval_X": problem.X_test, "eval_y": problem.y_test} if "eval_metric" in options else {}
    model = lightgbm.DaskLGBMClassifier(client=client, **parameters).fit(problem.X, problem.y, **held_out)
    return model.booster_.predict


_CATBOOST_LOSSES = {
    BINARY: ("Logloss", "Probability"),
    MULTICLASS: ("MultiClass", "Probability"),
    RANKING: ("LambdaMart", "RawFormulaVal"),
    "reg:squarederror": ("RMSE", "RawFormulaVal"),
    "count:poisson": ("Poisson", "Exponent"),
    "reg:tweedie": ("Tweedie:variance_power=1.5", "Exponent"),
}


def _catboost_parameters(problem, options, threads):
    """Ordinary trees, one Newton step a leaf and no randomness, where CatBoost's defaults differ in all three."""
    parameters = {
        "loss_function": _CATBOOST_LOSSES[problem.objective][0],
        "iterations": options["n_estimators"],
        "learning_rate": options["learning_rate"],
        "l2_leaf_reg": options["reg_lambda"],
        "grow_policy": options["grow_policy"].capitalize(),
        "depth": options["max_depth"] or 16,
        "min_data_in_leaf": _LEAF_ROWS,
        "leaf_estimation_iterations": 1,
        "random_strength": 0,
        "boost_from_average": problem.objective in (BINARY, "reg:squarederror"),
        "bootstrap_type": "Bernoulli" if "subsample" in options else "No",
        "thread_count": threads,
        "logging_level": "Silent",
        "allow_writing_files": False,
    }
    parameters |= {name: options[name] for name in ("max_leaves", "subsample") if options.get(name)}
    parameters |= {"border_count": options["max_bin"] - 1} if "max_bin" in options else {}
    return parameters | ({"eval_metric": "AUC", "use_best_model": False} if "eval_metric" in options else {})


def _catboost_pool(X, y=None, **keywords):
    columns = _categorical_columns(X)
    if columns:  # It refuses missing categories.
        X = X.assign(**{name: X[name].cat.codes for name in columns})
    return catboost.Pool(X, y, cat_features=columns, **keywords)


def train_catboost(problem, options, threads):
    prediction_type = _CATBOOST_LOSSES[problem.objective][1]
    mean = problem.y.mean() if prediction_type == "Exponent" else 1  # It cannot start these from the mean by itself.
    data = _catboost_pool(problem.X, problem.y, weight=problem.weights, group_id=problem.qid, thread_count=threads)
    if mean != 1:
        data.set_baseline(np.full(len(problem.y), np.log(mean)))
    eval_set = _catboost_pool(problem.X_test, problem.y_test) if "eval_metric" in options else None
    model = catboost.CatBoost(_catboost_parameters(problem, options, threads))
    model.fit(data, eval_set=eval_set)

    def predict(X):
        predictions = mean * model.predict(_catboost_pool(X), prediction_type)
        return predictions[:, 1] if problem.objective == BINARY else predictions

    return predict


def cv_catboost(problem, options, threads):
    data, parameters = _catboost_pool(problem.X, problem.y), _catboost_parameters(problem, options, threads)
    return catboost.cv(data, parameters, fold_count=N_FOLDS)["test-Logloss-mean"].iloc[-1]


def train_scikit_learn(problem, options, threads):
    options = _with_hessian_scale(options, {MULTICLASS: 0.5, "count:poisson": math.exp(-0.7)}.get(problem.objective, 1))
    loss = {"reg:squarederror": "squared_error", "count:poisson": "poisson"}.get(problem.objective, "log_loss")
    evaluates = "eval_metric" in options
    model = (HistGradientBoostingClassifier if loss == "log_loss" else HistGradientBoostingRegressor)(
        loss=loss,
        max_iter=options["n_estimators"],
        learning_rate=options["learning_rate"],
        l2_regularization=options["reg_lambda"],
        max_depth=options["max_depth"] or None,
        max_leaf_nodes=options["max_leaves"] or None,
        min_samples_leaf=_LEAF_ROWS,
        monotonic_cst=options.get("monotone_constraints"),
        interaction_cst=options.get("interaction_constraints"),
        early_stopping=evaluates,
        scoring="roc_auc" if evaluates else "loss",
        n_iter_no_change=options["n_estimators"],
        random_state=0,
    )
    held_out = {"X_val": problem.X_test, "y_val": problem.y_test} if evaluates else {}
    model.fit(problem.X, problem.y, sample_weight=problem.weights, **held_out)
    if problem.objective == BINARY:
        return lambda X: model.predict_proba(X)[:, 1]
    return model.predict_proba if problem.objective == MULTICLASS else model.predict


def train_onedal(problem, options, threads):
    settings = {
        "fptype": "float",
        "splitMethod": "exact" if options.get("tree_method") == "exact" else "inexact",
        "maxIterations": options["n_estimators"],
        "maxTreeDepth": options["max_depth"],
        "shrinkage": options["learning_rate"],
        "lambda_": options["reg_lambda"],
        "observationsPerTreeFraction": options.get("subsample", 1.0),
        "maxBins": options.get("max_bin", 256),
        "minObservationsInLeafNode": _LEAF_ROWS,
    }
    table = partial(np.ascontiguousarray, dtype=np.float32)
    inputs = table(problem.X), table(problem.y[:, None])
    if problem.objective == "reg:squarederror":
        model = daal4py.gbt_regression_training(**settings).compute(*inputs).model
        return lambda X: daal4py.gbt_regression_prediction(fptype="float").compute(table(X), model).prediction[:, 0]
    model = daal4py.gbt_classification_training(problem.n_classes, **settings).compute(*inputs).model
    predictor = daal4py.gbt_classification_prediction(
        problem.n_classes, fptype="float", resultsToEvaluate="computeClassProbabilities"
    )
    columns = 1 if problem.objective == BINARY else slice(None)
    return lambda X: predictor.compute(table(X), model).probabilities[:, columns]


def limit_threads(threads):
    """For the libraries that take no thread count. It starts their pools, so call it only after forking."""
    threadpool_limits(threads)
    daal4py.daalinit(threads)


class Peer(NamedTuple):
    name: str
    train: Callable
    cv: Callable | None = None
    lacks: str = ""  # Words from `needs`.


_QUANTIZED = {"use_quantized_grad": True}
# oneDAL accepts weights but ignores them, and it mispredicts on NaN, which tables with categories have here too.
_NOT_IN_ONEDAL = (
    "max_leaves categories sparse weights colsample_bytree monotone_constraints interaction_constraints eval_metric "
    "holes rank:ndcg count:poisson reg:tweedie"
)

# The likeliest winners come first, since their times limit the others'.
PEERS = [
    Peer("hessboost", train_hessboost, cv_hessboost),
    Peer("hessboost quantized", partial(train_hessboost, **_QUANTIZED), partial(cv_hessboost, **_QUANTIZED), "exact"),
    Peer("LightGBM quantized", partial(train_lightgbm, **_QUANTIZED), partial(cv_lightgbm, **_QUANTIZED), "exact"),
    Peer("oneDAL", train_onedal, None, _NOT_IN_ONEDAL),
    Peer("LightGBM", train_lightgbm, cv_lightgbm, "exact"),
    Peer("XGBoost", train_xgboost, cv_xgboost),
    Peer("scikit-learn", train_scikit_learn, None, "exact sparse many_levels max_bin subsample rank:ndcg reg:tweedie"),
    Peer(
        "CatBoost", train_catboost, cv_catboost, "exact colsample_bytree monotone_constraints interaction_constraints"
    ),
]
DASK_PEERS = [Peer("lightgbm.dask", train_lightgbm_dask), Peer("xgboost.dask", train_xgboost_dask)]


def needs(problem, options):
    """Words for what a workload asks of a library."""
    levels = [len(problem.X[name].cat.categories) for name in _categorical_columns(problem.X)]
    facts = {
        "exact": options.get("tree_method") == "exact",
        "sparse": scipy.sparse.issparse(problem.X),
        "weights": problem.weights is not None,
        "categories": levels,
        "many_levels": max(levels, default=0) > 255,
    }
    facts["holes"] = isinstance(problem.X, np.ndarray) and np.isnan(problem.X[:1000]).any()
    return {problem.objective} | {word for word, holds in (options | facts).items() if holds}


def peers_for(workload, problem):
    if workload.cluster:
        return DASK_PEERS
    wanted = needs(problem, workload.options)
    able = [peer for peer in PEERS if not wanted & set(peer.lacks.split()) and (peer.cv or not workload.is_cv)]
    return sorted(able, key=lambda peer: "sparse" in wanted and "LightGBM" not in peer.name)  # There it is likeliest.
