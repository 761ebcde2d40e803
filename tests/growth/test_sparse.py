"""Sparse data has histograms and a search of its own, which must give the dense form's model."""

import tracemalloc

import numpy as np
import pytest
import scipy.sparse

import daskboost
from tests.reference import PLAIN

pytestmark = pytest.mark.usefixtures("eager_threads")

SETTINGS = {
    "plain": {},
    "missing is zero": {"missing": 0},
    "no minimums": {"min_child_weight": 0.0, "reg_lambda": 0.0, "max_depth": 9},
    "minimums": {"min_child_weight": 6.0, "min_child_samples": 9, "gamma": 0.5},
    "shrunk": {"reg_alpha": 2.0, "max_delta_step": 0.3},
    "leaves": {"grow_policy": "lossguide", "max_depth": 0, "max_leaves": 60},
    "sampled": {"subsample": 0.6, "colsample_bytree": 0.7, "colsample_bylevel": 0.8, "colsample_bynode": 0.5},
    "constrained": {"monotone_constraints": {0: 1, 3: -1}, "interaction_constraints": [range(25), range(15, 40)]},
    "first order": {"gain": "first_order"},
    "softmax": {"softmax_temperature": 2.0},
    "bonus": {"entropy_coefficient": 1.0, "gain_confidence_level": 0.8},
    "penalties": {"feature_first_use_penalty": 3.0, "feature_reuse_penalty": 1.0},
    "categories": {"categorical_features": [1, 5, 9], "min_child_weight": 0.1},
    "classes": {"objective": "multi:softprob"},
    "negative hessians": {"objective": lambda y, margins: (margins - y, np.where(y == 0, -0.2, 1.0))},
    "election": {"parallelism": "voting", "n_voters": 3, "top_k": 3},
    "election with softmax": {"parallelism": "voting", "n_voters": 2, "top_k": 4, "softmax_temperature": 1.0},
    "own columns": {"parallelism": "feature"},
}
EXECUTIONS = [
    {"n_jobs": 1},
    {"n_jobs": 5},
    {"n_jobs": 3, "histogram_pool_size": 3},
    {"n_jobs": 1, "memory_limit": "150kB"},  # Many paged shards, and few lists fit.
    {"n_jobs": 2, "memory_limit": "1MB"},
    {"n_jobs": 2, "runner": "graph"},
]


def table(seed, n_rows=4000, n_columns=40):
    """Columns from full to nearly empty: signed, whole, flags and positive, some with NaN and two alike."""
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n_rows, n_columns))
    X[:, 1::4], X[:, 2::4], X[:, 3::4] = rng.integers(9, size=X[:, 1::4].shape), 1, np.exp(X[:, 3::4])
    X[:, ::3][rng.random(X[:, ::3].shape) < 0.2] = np.nan
    X[rng.random(X.shape) > np.geomspace(1, 0.001, n_columns)] = 0
    X[:, 20] = X[:, 4]
    signal = np.nan_to_num(X, nan=2.0) @ rng.normal(size=n_columns) + rng.normal(size=n_rows)
    return X, np.digitize(signal, np.quantile(signal, [0.3, 0.6])).astype(float)


@pytest.mark.parametrize("seed, name", list(enumerate(SETTINGS)))
def test_the_sparse_form_gives_the_dense_model_however_it_is_run(seed, name):
    X, y = table(seed)
    options = PLAIN | {"n_estimators": 4, "max_depth": 6} | SETTINGS[name]
    expected = daskboost.train(X, y, **options).to_bytes()
    for execution in EXECUTIONS:
        assert daskboost.train(scipy.sparse.csr_array(X), y, **options, **execution).to_bytes() == expected, execution


@pytest.mark.parametrize("options", [{}, {"gain": "first_order"}])
def test_packed_and_weighted_sums_give_the_dense_model(options):
    X, y = table(0, n_rows=60_000, n_columns=24)
    weights = np.random.default_rng(0).integers(3, size=len(y)).astype(float)
    options = options | {"objective": "binary:logistic", "n_estimators": 3, "sample_weight": weights}
    models = [daskboost.train(form, y > 0, **options) for form in (X, scipy.sparse.csr_array(X))]
    assert models[0].to_bytes() == models[1].to_bytes()


@pytest.mark.parametrize("pool_bytes", [20_000, 200_000, 10**7])
def test_an_arena_that_has_to_be_compacted_or_to_drop_histograms_gives_the_dense_model(pool_bytes, monkeypatch):
    X, y = table(0)
    options = PLAIN | {"n_estimators": 3, "max_depth": 9, "objective": "multi:softprob", "min_child_weight": 0.1}
    expected = daskboost.train(X, y, **options).to_bytes()
    monkeypatch.setattr("daskboost.histograms.sparse_pool._LEAST_COMPACTED_BINS", 100)
    monkeypatch.setattr("daskboost.runtime.memory.Budget.pool_bytes", pool_bytes)
    for n_jobs in (1, 2, 5):
        assert daskboost.train(scipy.sparse.csr_array(X), y, **options, n_jobs=n_jobs).to_bytes() == expected


def test_a_matrix_without_entries_gives_no_tree():
    with pytest.warns(UserWarning, match="found no split"):
        model = daskboost.train(scipy.sparse.csr_array((50, 7)), np.arange(50.0), n_estimators=2)
    np.testing.assert_allclose(model.predict(np.ones((1, 7))), 24.5)


@pytest.mark.parametrize(
    "options", [{}, {"missing": 0}, {"colsample_bynode": 0.9}, {"parallelism": "voting", "n_voters": 2, "top_k": 40}]
)
def test_a_million_columns_take_bounded_memory_and_predict_as_the_used_ones_do(options):
    X, y = table(0)
    used = np.sort(np.random.default_rng(0).choice(2**20, X.shape[1], replace=False))
    narrow = scipy.sparse.csr_array(X)
    wide = scipy.sparse.csr_array((narrow.data, used[narrow.indices], narrow.indptr), (len(X), 2**20))
    common = PLAIN | {"n_estimators": 1, "max_depth": 9, "n_jobs": 1, "memory_limit": "200MB"}
    alike = {name: value for name, value in options.items() if name == "missing"}
    expected = daskboost.train(X, y, **common, **alike).predict(X)
    daskboost.train(wide, y, **common, **options)  # So that compiling is not counted.
    tracemalloc.start()
    try:
        model = daskboost.train(wide, y, **common, **options)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 250e6  # One dense histogram would take 34 MB, and a level has a hundred.
    if options == alike:
        np.testing.assert_array_equal(model.predict(wide), expected)
    else:  # Draws and spare places in an election go by the columns' numbers.
        assert np.var(model.predict(wide) - y) < 1.1 * np.var(expected - y)


@pytest.mark.parametrize("how", [{"parallelism": "feature"}, {"parallelism": "voting", "n_voters": 2, "top_k": 40}])
def test_workers_that_search_keep_to_monotone_constraints(how):
    X, y = table(1)
    options = PLAIN | {"n_estimators": 3, "max_depth": 6, "monotone_constraints": {0: 1, 3: -1}}
    expected = daskboost.train(X, y, **options).to_bytes()
    assert daskboost.train(scipy.sparse.csr_array(X), y, **options, **how).to_bytes() == expected
