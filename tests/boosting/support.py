"""Data and options that the boosting tests share."""

import numpy as np
import scipy.sparse

import daskboost
from tests.reference import PLAIN, coarse_table

LEAF_WISE = {"grow_policy": "lossguide", "max_leaves": 12, "max_depth": 0}

VARIANTS = {
    "plain": {},
    "leaf-wise": LEAF_WISE,
    "sparse": {},
    "categories": {"categorical_features": [0, 2], "cat_bundling": "aggregate", "min_cat_samples": 20},
    "constraints": {"monotone_constraints": {0: 1, 2: -1}, "interaction_constraints": [[0, 1], [2, 3, 4]]},
    "sampling": {"subsample": 0.7, "colsample_bytree": 0.7, "colsample_bylevel": 0.8, "colsample_bynode": 0.8},
    "multiclass": {"objective": "multi:softprob", **LEAF_WISE},
    "ranking": {"objective": "rank:ndcg", "min_child_weight": 0.01, "qid": np.arange(1500) // 37},
    "weights": {"gain": "first_order", "sample_weight": np.arange(1500) % 4, "min_child_samples": 30},
    "split scoring": {
        "feature_first_use_penalty": 2.0,
        "feature_reuse_penalty": 0.5,
        "softmax_temperature": 3.0,
        "gain_confidence_level": 0.8,
        "entropy_coefficient": 1.0,
        "gamma": 1.0,
    },
}

# Each of these carries something from one round to the next.
STATEFUL = {
    "line search": {"line_search": True, "line_search_steps": 2, "random_start": True},
    "accelerated": {"optimizer": "accelerated", "smoothing": 0.2},
    "conjugate": {"optimizer": "conjugate", "subsample": 0.8},
    "dropout": {"dropout_rate": 0.3, "subsample": 0.8},
    "penalties": {"feature_first_use_penalty": 3.0, "feature_reuse_penalty": 1.5, **LEAF_WISE},
    "compression": {"compress_ensemble": True, "max_compressed_trees": 5},
    "voting": {"parallelism": "voting", "n_voters": 3, "top_k": 2},
    "feature": {"parallelism": "feature"},
}


def fit(X, y=None, **options):
    """Train with every learning option fixed. Line search takes no learning rate."""
    fixed = PLAIN | {"n_estimators": 3, "max_depth": 4}
    if options.get("line_search") or options.get("optimizer", "gradient") != "gradient":
        del fixed["learning_rate"]
    return daskboost.train(X, y, **fixed | options)


def classes_of(y, n_classes):
    return np.digitize(y, np.quantile(y, np.arange(1, n_classes) / n_classes))


def variant(name):
    """Features, labels and options."""
    X, y = coarse_table(3, n_rows=1500, n_columns=9)
    if name == "sparse":
        X = scipy.sparse.csr_array(np.where(np.abs(X) < 3, 0, X))
    if name == "categories":
        X = np.abs(X)
    return X, classes_of(y, 3) if name in ("multiclass", "ranking") else y, VARIANTS[name]
