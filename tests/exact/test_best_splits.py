"""The exact search against brute force, and against histograms that lose nothing."""

import numpy as np
import pandas as pd
import pytest
import scipy.sparse

import daskboost


def awkward_column(rng, n_rows, dtype):
    one, limits = dtype(1), np.finfo(dtype)
    pools = [
        rng.normal(size=n_rows),
        [-1, 0, -0.0, 2],
        [3],
        [np.nextafter(one, 0), one, np.nextafter(one, 2), np.nextafter(np.nextafter(one, 2), 2)],
        [-np.inf, limits.min, -1, limits.max, np.inf],
        [-np.inf, np.inf],
        [-np.inf],
        [np.inf],
        [-limits.smallest_subnormal, 0, limits.smallest_subnormal],
    ]
    column = rng.choice(np.array(pools[rng.integers(len(pools))], dtype), n_rows)
    column[rng.random(n_rows) < rng.choice([0, 0, 0.5])] = 0
    column[rng.random(n_rows) < rng.choice([0, 0, 0.2, 0.7, 1])] = rng.choice([np.nan, -np.nan])
    return column


def gains_of(is_left, gradients, hessians, options):
    """The gain of each row of `is_left`, or -inf."""

    def score(chosen):
        shrunk = np.maximum(np.abs(chosen @ gradients) - options["reg_alpha"], 0)
        return shrunk**2 / (chosen @ hessians + options["reg_lambda"] + 1e-300)

    def is_large(chosen):
        return (chosen @ hessians >= options["min_child_weight"]) & (chosen.sum(1) >= options["min_child_samples"])

    gains = score(is_left) + score(~is_left) - score(np.ones_like(is_left))
    return np.where(is_large(is_left) & is_large(~is_left), gains, -np.inf)


def check_node(nodes, index, depth, X, gradients, hessians, options):
    node = nodes[index]
    every_split = [column <= np.append(np.unique(column), np.nan)[:, None] for column in X.T]
    every_split += [is_left | np.isnan(column) for is_left, column in zip(every_split, X.T, strict=True)]
    best = gains_of(np.concatenate(every_split), gradients, hessians, options).max()
    assert node["count"] == len(X)
    if node["left"] < 0:
        assert depth == options["max_depth"] or best < 2e-6
        return
    column = X[:, node["feature"]]
    is_left = np.where(np.isnan(column), node["missing_left"], column <= node["threshold"])
    assert gains_of(is_left[None], gradients, hessians, options)[0] == pytest.approx(best, rel=1e-7, abs=1e-9)
    assert node["gain"] == pytest.approx(best, rel=1e-7, abs=1e-9)
    for child, rows in enumerate([is_left, ~is_left], start=node["left"]):
        check_node(nodes, child, depth + 1, X[rows], gradients[rows], hessians[rows], options)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("form", ["dense", "sparse", "sparse, zero is missing"])
def test_every_split_is_the_best_there_is(dtype, form):
    for seed in range(120):
        rng = np.random.default_rng(seed)
        n_rows = rng.choice([1, 2, 5, 20, 60, 300, 2500], p=[0.02, 0.05, 0.13, 0.3, 0.3, 0.17, 0.03])
        X = np.stack([awkward_column(rng, n_rows, dtype) for _ in range(3)], axis=1)
        gradients = rng.normal(size=n_rows).astype(np.float32).astype(float)
        hessians = rng.choice([-1, 0.25, 0.5, 1, 3], n_rows)
        options = {
            "max_depth": int(rng.integers(1, 6)),
            "reg_lambda": rng.choice([0, 1.0]),
            "reg_alpha": rng.choice([0, 0, 0.5]),
            "min_child_weight": rng.choice([0, 1.0, 4.0]),
            "min_child_samples": rng.choice([1, 1, 3]),
        }
        model = daskboost.train(
            X if form == "dense" else scipy.sparse.csr_matrix(X),
            np.arange(n_rows),
            objective=lambda rows, margin, g=gradients, h=hessians: (g[rows.astype(int)], h[rows.astype(int)]),
            tree_method="exact",
            n_estimators=1,
            missing=0 if "missing" in form else np.nan,
            **options,
        )
        values, counts = np.where((X == 0) & ("missing" in form), np.nan, X.astype(float)), hessians >= 0
        check_node(model.rounds[0].trees[0].nodes, 0, 0, values[counts], gradients[counts], hessians[counts], options)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"objective": "count:poisson"},
        {"objective": "multi:softprob"},
        {"subsample": 0.7, "colsample_bytree": 0.8, "colsample_bylevel": 0.7},
        {"monotone_constraints": {"a": 1, "b": -1}, "interaction_constraints": [["a", "b", "many"], ["c", "few"]]},
        {"cat_bundling": "aggregate"},
        {"optimizer": "accelerated"},
        {"optimizer": "conjugate"},
        {"dropout_rate": 0.3, "smoothing": 0.1},
        {"compress_ensemble": True, "max_compressed_trees": 3},
    ],
    ids=str,
)
def test_exact_predicts_as_hist_when_bins_lose_nothing(options):
    rng = np.random.default_rng(0)
    X = pd.DataFrame(rng.integers(-4, 5, size=(6000, 3)).astype(float), columns=list("abc"))
    few, many = rng.integers(3, size=len(X)), rng.integers(30, size=len(X))
    y = X["a"] - X["b"] * X["c"] / 4 + few + 2 * np.sin(many) + rng.normal(size=len(X))
    X = X.assign(few=pd.Categorical(few), many=pd.Categorical(many))
    X = X.mask(rng.random(X.shape) < [0.1, 0, 0, 0, 0.1])
    y = np.digitize(y, [-1, 2]) if "objective" in options else y
    shape = {"defaults": "plain", "max_depth": 3}
    options = {"n_estimators": 6, "reg_lambda": 1} | shape | options
    options |= {} if "optimizer" in options else {"learning_rate": 0.3}
    weights = rng.uniform(0.5, 2, len(X))
    exact, hist = (daskboost.train(X, y, sample_weight=weights, tree_method=m, **options) for m in ("exact", "hist"))
    np.testing.assert_allclose(exact.predict(X), hist.predict(X), rtol=1e-4, atol=1e-4)
