import numpy as np
import pytest

import daskboost
from tests.reference import PLAIN


def cases(n, rng):
    noise = rng.normal(size=n)
    outlier = noise.copy()
    outlier[7] = 1e6
    return {
        "near 1e9": (1e9 + 100 * noise, None),
        "scale 1e-9": (1e-9 * noise, None),
        "outlier": (outlier, None),
        "weights": (noise, 10 ** rng.uniform(-3, 3, n)),
        "weights by region": (noise, np.where(np.arange(n) < n // 2, 1e-3, 1e3)),
    }


@pytest.mark.parametrize("n", [2_000, 300_000])
@pytest.mark.parametrize("case", list(cases(10, np.random.default_rng(0))))
def test_leaf_values_match_float64_sums(case, n):
    rng = np.random.default_rng(1)
    y, weights = cases(n, rng)[case]
    X = np.column_stack([np.arange(n), rng.normal(size=n)])
    y = y + np.median(np.abs(y - np.median(y))) * 3 * np.sign(X[:, 1])
    options = PLAIN | {"learning_rate": 1.0, "reg_lambda": 0.0, "min_child_weight": 0.0, "max_depth": 5}
    model = daskboost.train(X, y, sample_weight=weights, n_estimators=1, **options)

    leaves = model.predict(X, output="leaf")[:, 0]
    w = np.ones(n) if weights is None else weights
    used = np.unique(leaves)
    expected = np.bincount(leaves, w * (y - np.average(y, weights=w)))[used] / np.bincount(leaves, w)[used]
    assert len(used) > 4
    np.testing.assert_allclose(model.rounds[0].trees[0].nodes["value"][used], expected, rtol=1e-3)


@pytest.mark.parametrize("penalty", [1, 0])
@pytest.mark.parametrize("positive_share", [0.5, 0.002])
def test_packed_sums_keep_leaf_values_of_large_classification_fits(positive_share, penalty):
    rng = np.random.default_rng(2)
    X = rng.normal(size=(200_000, 6))
    score = X[:, 0] * X[:, 1] + X[:, 2] + rng.logistic(size=len(X))
    y = score > np.quantile(score, 1 - positive_share)
    options = PLAIN | {"reg_lambda": penalty, "min_child_weight": penalty or 1e-3}
    model = daskboost.train(X, y, objective="binary:logistic", n_estimators=8, **options)

    p, leaves = model.predict(X, n_rounds=7), model.predict(X, output="leaf")[:, -1]
    used = np.unique(leaves)
    denominators = np.bincount(leaves, p * (1 - p))[used] + penalty
    expected = -0.3 * np.bincount(leaves, p - y)[used] / denominators
    errors = np.abs(model.rounds[-1].trees[0].nodes["value"][used] - expected)
    standard_errors = 0.3 / np.sqrt(denominators)  # What drawing other rows would do to a leaf.
    assert np.all(errors < 0.01 * standard_errors)


@pytest.mark.parametrize("unit", [1e-9, 1e9])
def test_packed_sums_keep_leaf_values_of_large_median_fits_in_any_unit(unit):
    rng = np.random.default_rng(2)
    X = rng.normal(size=(200_000, 6))
    y = unit * (X[:, 0] * X[:, 1] + X[:, 2] + rng.standard_t(1.5, size=len(X)))
    model = daskboost.train(X, y, objective="reg:absoluteerror", n_estimators=8, **PLAIN)

    residuals, leaves = model.predict(X, n_rounds=7) - y, model.predict(X, output="leaf")[:, -1]
    typical, used = np.mean(np.sqrt(np.abs(residuals))) ** 2, np.unique(leaves)
    denominators = np.bincount(leaves, typical / np.hypot(typical, residuals))[used] + 1
    expected = (
        -0.3 * np.bincount(leaves, typical * residuals / np.hypot(0.04 * typical, residuals))[used] / denominators
    )
    errors = np.abs(model.rounds[-1].trees[0].nodes["value"][used] - expected)
    assert np.all(errors < 0.01 * 0.3 * typical / np.sqrt(denominators))


def test_gradients_beyond_float32_are_refused():
    X = np.arange(20.0)[:, None]
    with pytest.raises(ValueError, match="overflow float32"):
        daskboost.train(X, X[:, 0] * 1e60)


def test_rows_too_light_to_split_off_the_root_are_split_off_a_descendant_whatever_is_cached():
    rng = np.random.default_rng(0)
    X = np.column_stack([rng.normal(size=10_000), np.arange(10_000) < 10])
    X[:10, 0] = 0.1
    y, weights = np.where(X[:, 1], 1e9, np.tanh(X[:, 0])), np.where(X[:, 1], 1e-13, 1.0)
    options = {
        "defaults": "plain",
        "max_depth": 8,
        "min_child_weight": 0,
        "reg_lambda": 0,
        "n_estimators": 1,
        "sample_weight": weights,
    }
    cached, rebuilt = (daskboost.train(X, y, **options, histogram_pool_size=size) for size in (None, 2))
    assert 1 in cached.rounds[0].trees[0].nodes["feature"]
    assert cached.to_bytes() == rebuilt.to_bytes()
