"""Seeded random fits: a table, learning options, and a way to run them.

``python -m tests.random_fits 300`` prints the digests of that many models. A change that is not meant to alter any
model must print the same lines.
"""

import hashlib
import sys
import warnings

import dask.array as da
import numpy as np
import scipy.sparse
from distributed import Client

import daskboost

SHAPES = [
    {},
    {"defaults": "plain", "max_depth": 5},
    {"defaults": "plain", "max_depth": 9, "min_child_weight": 0.1},
    {"defaults": "plain", "max_leaves": 24},
    {"defaults": "plain", "grow_policy": "depthwise", "max_depth": 7, "max_leaves": 40},
]
EXTRAS = [
    {"subsample": 0.6},
    {"colsample_bytree": 0.3},
    {"colsample_bytree": 0.8, "colsample_bylevel": 0.7},
    {"reg_alpha": 0.5, "max_delta_step": 0.8},
    {"gamma": 0.3, "min_child_samples": 12},
    {"monotone_constraints": {0: 1, 3: -1}},
    {"interaction_constraints": [[0, 1, 2, 3], [2, 4, 5]]},
    {"gain": "first_order"},
    {"softmax_temperature": 1.0, "max_thresholds": 3},
    {"entropy_coefficient": 0.5, "gain_confidence_level": 0.7},
    {"feature_first_use_penalty": 1.0, "feature_reuse_penalty": 0.2},
    {"filter_zero_gradients": True},
    {"dropout_rate": 0.4},
    {"line_search": True},
    {"max_bin": 16, "max_thresholds": 1},
    {"parallelism": "feature"},
    {"parallelism": "voting", "n_voters": 3, "top_k": 3},
]
RARER_KERNELS = [{"max_bin": 700}, {"cat_split": "sorted"}, {"tree_method": "exact"}]
EXECUTIONS = [  # A memory limit is given as a multiple of the size of the rows and their state.
    {"n_jobs": 2},
    {"n_jobs": 5, "histogram_pool_size": 3},
    {"n_jobs": 1, "memory_limit": 1},
    {"n_jobs": 3, "memory_limit": 3},
    {"n_jobs": 2, "runner": "graph"},
    {"runner": "resident"},
    {"runner": "resident", "n_jobs": 2, "memory_limit": 2},
]
_EXACT_TAKES = {"subsample", "colsample_bytree", "colsample_bylevel", "reg_alpha", "gamma", "monotone_constraints"}


def random_table(rng):
    """Measurements, flags and counts, with gaps and zeros. Column 2 can stand for categories."""
    n_rows, n_columns = rng.choice([300, 3000, 20_000], p=[0.3, 0.5, 0.2]), rng.choice([6, 20, 70])
    X = rng.normal(size=(n_rows, n_columns))
    X[:, 1::3] = X[:, 1::3] > 0.5
    X[:, 2::3] = rng.integers(rng.choice([4, 30]), size=X[:, 2::3].shape)
    X[:, 3::4][rng.random(X[:, 3::4].shape) < 0.1] = np.nan
    if is_sparse := rng.random() < 0.3:
        X[rng.random(X.shape) > np.geomspace(0.3, 0.005, n_columns)] = 0
    signal = np.sin(np.nan_to_num(X, nan=2.0)) @ rng.normal(size=n_columns) + rng.normal(size=n_rows)
    return scipy.sparse.csr_array(X) if is_sparse else X, signal


def random_fit(seed, rarer_kernels=True):
    """X, y, the learning options, and the options of one execution."""
    rng = np.random.default_rng(seed)
    X, signal = random_table(rng)
    objective, y = [
        ("reg:squarederror", signal),
        ("binary:logistic", signal > np.median(signal)),
        ("multi:softprob", np.digitize(signal, np.quantile(signal, [0.3, 0.6]))),
    ][rng.integers(3)]
    options = {"objective": objective, "n_estimators": 3, "random_state": seed} | SHAPES[rng.integers(len(SHAPES))]
    for extra in rng.choice(EXTRAS, rng.integers(4), replace=False):
        options |= extra
    if options.get("parallelism") == "feature":
        options = {name: value for name, value in options.items() if name not in ("n_voters", "top_k")}
    if rng.random() < 0.3:
        options["categorical_features"] = [2]
    if rng.random() < 0.3:
        options["sample_weight"] = rng.integers(4, size=len(y)) * 0.7
    execution = EXECUTIONS[rng.integers(len(EXECUTIONS))]
    if "memory_limit" in execution:
        execution = execution | {"memory_limit": max(100_000, execution["memory_limit"] * len(y) * (X.shape[1] + 70))}
    if rng.random() < 0.2 and rarer_kernels:
        options |= RARER_KERNELS[rng.integers(len(RARER_KERNELS))]
    if "tree_method" in options:
        general = {"objective", "n_estimators", "tree_method", "categorical_features", "sample_weight"}
        options, execution = {name: options[name] for name in options.keys() & (general | _EXACT_TAKES)}, {"n_jobs": 2}
    return X, y, options, execution


def model_bytes(X, y, options, execution, client):
    """On a cluster, dense rows come as a Dask array."""
    if execution.get("runner") == "resident":
        execution = execution | {"client": client}
        X = X if scipy.sparse.issparse(X) else da.from_array(X, chunks=(len(X) // 3 + 1, -1))
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # Some rounds find no split.
        return daskboost.train(X, y, **options, **execution).to_bytes()


def small_cluster():
    where = {"processes": False, "protocol": "tcp://", "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    return Client(n_workers=3, threads_per_worker=1, set_as_default=False, **where)


if __name__ == "__main__":
    with small_cluster() as client:
        for seed in range(int(sys.argv[1])):
            print(seed, hashlib.sha256(model_bytes(*random_fit(seed), client)).hexdigest()[:16], flush=True)
