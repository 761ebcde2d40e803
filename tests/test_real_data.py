"""On real tables, at matched options, held-out loss is within 1% of the better of XGBoost's and LightGBM's."""

import gzip
import itertools

import lightgbm
import numpy as np
import pytest
import xgboost
from sklearn import metrics
from sklearn.datasets import load_svmlight_file

import daskboost

MATCHED = {"max_depth": 5, "learning_rate": 0.2, "reg_lambda": 1.0, "min_child_weight": 1.0}
N_ROUNDS, MOST_ROWS = 40, 100_000

LIGHTGBM_NAMES = {
    "binary:logistic": "binary",
    "multi:softprob": "multiclass",
    "reg:squarederror": "l2",
    "count:poisson": "poisson",
    "reg:tweedie": "tweedie",
    "rank:ndcg": "lambdarank",
}
# XGBoost's defaults from 3.5 on, which we take as options on the tables where they make it the better peer.
AS_IN_XGBOOST = {"letter": {"softmax_hessian": "error"}, "insurance_amounts": {"max_cat_to_onehot": 2**16}}
LOSSES = {
    "binary:logistic": metrics.log_loss,
    "multi:softprob": lambda y, shares: -np.log(shares[np.arange(len(y)), y]).mean(),
    "reg:squarederror": metrics.root_mean_squared_error,
    "count:poisson": metrics.mean_poisson_deviance,
    "reg:tweedie": lambda y, means: metrics.mean_tweedie_deviance(y, means, power=1.5),
}


def predictions_of_all(objective, X, y, held_out, qid=None, **own):
    """Ours, XGBoost's and LightGBM's."""
    options = MATCHED | {"objective": objective, "n_jobs": 1}
    ours = daskboost.train(X, y, qid=qid, n_estimators=N_ROUNDS, defaults="plain", **options | own)
    if objective == "multi:softprob":
        options["num_class"] = int(y.max()) + 1
    first = xgboost.train(options, xgboost.QuantileDMatrix(X, y, qid=qid, enable_categorical=True, nthread=1), N_ROUNDS)

    options |= {"objective": LIGHTGBM_NAMES[objective], "num_leaves": 32, "min_child_samples": 1, "verbose": -1}
    if n_classes := options.get("num_class"):  # LightGBM's hessians are this multiple of 2p(1 - p).
        scale = n_classes / (n_classes - 1) / 2
        options |= {name: options[name] * scale for name in ("learning_rate", "reg_lambda", "min_child_weight")}
    group = None if qid is None else np.unique(qid, return_counts=True)[1]
    second = lightgbm.train(options, lightgbm.Dataset(X, y, group=group), N_ROUNDS)
    return ours.predict(held_out), first.inplace_predict(held_out), second.predict(held_out)


def assert_near_the_best(losses):
    ours, *peers = np.mean(losses, axis=0)
    assert ours <= min(peers) + 0.01 * abs(min(peers)), (ours, peers)


@pytest.mark.parametrize(
    ("name", "objective", "n_splits"),
    [
        ("flights", "binary:logistic", 1),
        ("adult", "binary:logistic", 2),
        ("higgs_sample", "binary:logistic", 3),
        ("fasttree_reference", "binary:logistic", 30),
        ("california_housing", "reg:squarederror", 3),
        ("letter", "multi:softprob", 3),
        ("insurance_counts", "count:poisson", 1),
        ("insurance_amounts", "reg:tweedie", 1),
    ],
)
@pytest.mark.filterwarnings("ignore:.*found no split")
def test_held_out_loss_is_near_the_better_peer(real_data, name, objective, n_splits):
    X, y = real_data(name)
    X, y, losses = X.drop(columns="fasttree_score", errors="ignore"), y.to_numpy(), []
    for seed in range(n_splits):
        rows = np.random.default_rng(seed).permutation(len(y))
        held_out, training = rows[: len(y) // 5], rows[len(y) // 5 :][:MOST_ROWS]
        own = AS_IN_XGBOOST.get(name, {})
        predictions = predictions_of_all(objective, X.iloc[training], y[training], X.iloc[held_out], **own)
        losses.append([LOSSES[objective](y[held_out], each) for each in predictions])
    assert_near_the_best(losses)


@pytest.mark.filterwarnings("ignore:.*found no split")
def test_sparse_loss_is_near_the_better_peer(real_data_dir):
    def read(part):
        with gzip.open(real_data_dir / f"agaricus.{part}.libsvm.gz") as file:
            return load_svmlight_file(file, n_features=126)

    (X, y), (held_out, truth) = read("train"), read("test")
    predictions = predictions_of_all("binary:logistic", X, y, held_out)
    assert_near_the_best([[metrics.log_loss(truth, each) for each in predictions]])


def dcg(gains, scores):
    top = gains[np.argsort(-scores, kind="stable")[:10]]
    return (top / np.log2(np.arange(len(top)) + 2)).sum()


def test_ndcg_is_near_the_better_peer(real_data):
    X, y = real_data("rank_sample")
    qid, X, y, losses = X["query"].to_numpy(), X.drop(columns="query").to_numpy(), y.to_numpy(), []
    lambdas = {"ndcg_truncation": 30, "distance_weight": True, "normalize_lambdas": True}  # The peers' defaults.
    for stride, fold in itertools.product([1, 4], range(4)):  # Two ways to deal the queries to four folds.
        is_held_out = qid // stride % 4 == fold
        training = X[~is_held_out], y[~is_held_out]
        predictions = predictions_of_all("rank:ndcg", *training, X[is_held_out], qid[~is_held_out], **lambdas)
        for query in np.unique(qid[is_held_out]):
            rows = qid[is_held_out] == query
            gains = 2.0 ** y[is_held_out][rows] - 1
            if gains.any():
                losses.append([-dcg(gains, each[rows]) / dcg(gains, gains) for each in predictions])
    assert_near_the_best(losses)
