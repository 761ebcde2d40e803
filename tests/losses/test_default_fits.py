"""At default options, every objective learns, whatever the scale and shape of the labels and weights."""

import numpy as np
import pytest
from scipy.special import expit, logsumexp, xlogy
from sklearn.metrics import ndcg_score

import daskboost
from daskboost.losses.catalog import OBJECTIVES

N_ROWS, QUERY = 4000, 20
SCALES = [1e-6, 1e-3, 1, 1e3, 1e6, 1e9]

# Each is 0 at a perfect margin m.
LOSSES = {
    "reg:squarederror": lambda y, m: (y - m) ** 2,
    "reg:squaredlogerror": lambda y, m: (np.log1p(y) - np.log1p(np.maximum(m, 0))) ** 2,
    "reg:absoluteerror": lambda y, m: abs(y - m),
    "reg:pseudohubererror": lambda y, m: (y - m) ** 2 / (1 + np.hypot(1, y - m)),
    "reg:quantileerror": lambda y, m: np.maximum(0.8 * (y - m), 0.2 * (m - y)),
    "count:poisson": lambda y, m: xlogy(y, y) - y * m - y + np.exp(m),
    "reg:gamma": lambda y, m: y * np.exp(-m) - np.log(y) + m - 1,
    "reg:tweedie": lambda y, m: (np.sqrt(y) - np.exp(m / 2)) ** 2 / np.exp(m / 2),
    "binary:logistic": lambda y, m: np.logaddexp(0, m) - y * m,
    "reg:logistic": lambda y, m: np.logaddexp(0, m) - y * m + xlogy(y, y) + xlogy(1 - y, 1 - y),
    "multi:softprob": lambda y, m: logsumexp(m, axis=1) - m[np.arange(len(y)), y],
    "multi:softmax": lambda y, m: logsumexp(m, axis=1) - m[np.arange(len(y)), y],
    "rank:ndcg": lambda y, m: 1 - ndcg_score(2.0 ** y.reshape(-1, QUERY) - 1, m.reshape(-1, QUERY)),
    "survival:aft": lambda y, m: (np.log(y[:, 0]) - m) ** 2,
}
LOSSES |= dict.fromkeys(["rank:map", "rank:pairwise"], LOSSES["rank:ndcg"])
SIGNALS = {
    "smooth": lambda X: X[:, 0] + X[:, 1] * X[:, 2] / 2 + np.sin(2 * X[:, 3]),
    "groups far apart": lambda X: np.where(X[:, 0] > 0, 3, -6) + X[:, 1] / 3,
    "a rare group": lambda X: np.where(X[:, 0] > 2, 3, -4) + X[:, 1] / 3,
}


def draw_labels(objective, signal, scale, rng):
    n = len(signal)
    if objective == "count:poisson":
        return scale * rng.poisson(np.exp(signal))
    if objective == "survival:aft":
        return np.repeat(scale * np.exp(signal + rng.normal(size=n))[:, None], 2, axis=1)
    if objective == "reg:squaredlogerror":
        return scale * np.exp(signal + rng.normal(size=n) / 2)
    if objective in ("reg:gamma", "reg:tweedie"):
        return scale * np.exp(signal) * rng.gamma(1, size=n) * (rng.random(n) < 0.4 if "tweedie" in objective else 1)
    if "logistic" in objective:
        margins = signal - 3 + rng.logistic(size=n)
        return (margins > 0) * 1.0 if objective == "binary:logistic" else expit(margins)
    if objective.startswith("multi:"):
        return (np.outer(signal, [0, 1, -0.3, 1.5]) + rng.gumbel([2, 0, 0, -4], size=(n, 4))).argmax(axis=1)
    if objective.startswith("rank:"):
        return np.digitize(signal + rng.normal(size=n), [1] if objective == "rank:map" else [0, 2, 4])
    return scale * (100 + 3 * signal + rng.standard_t(3 if objective == "reg:squarederror" else 1.5, n))


@pytest.mark.parametrize("case", range(len(SCALES)))
@pytest.mark.parametrize("objective", OBJECTIVES)
def test_a_default_fit_beats_the_constant_on_new_rows(objective, case):
    rng = np.random.default_rng([case, len(objective)])
    X = rng.normal(size=(2 * N_ROWS, 4)).round(1)  # So that training sees both sides of each edge.
    y = draw_labels(objective, list(SIGNALS.values())[case % 3](X), SCALES[case], rng)
    weights = rng.choice(SCALES) * rng.lognormal(0, [2, 0, 1, 1, 2, 0][case], N_ROWS)
    options = {"reg:quantileerror": {"quantile_alpha": 0.8}}
    options |= {objective: {"qid": np.arange(N_ROWS) // QUERY}} if objective.startswith("rank:") else {}
    model = daskboost.train(
        X[:N_ROWS], y[:N_ROWS], sample_weight=weights, objective=objective, **options.get(objective, {})
    )
    margins, loss = model.predict(X[N_ROWS:], output="margin"), LOSSES[objective]
    constant = np.broadcast_to(model.base_margin, margins.shape)
    assert np.mean(loss(y[N_ROWS:], margins)) < 0.99 * np.mean(loss(y[N_ROWS:], constant))


@pytest.mark.parametrize("objective", ["binary:logistic", "multi:softprob"])
def test_a_rare_class_that_gathers_in_one_place_is_not_overshot(objective):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(100_000, 1)).round(1)
    y = rng.random(len(x)) < np.where(x[:, 0] > 3, 0.7, 1e-4)
    model = daskboost.train(x, y, objective=objective, n_estimators=30)
    assert np.ravel(model.predict(np.array([[3.3]])))[-1] == pytest.approx(0.7, abs=0.15)
    assert np.abs(model.predict(x, output="margin")).max() < 15


@pytest.mark.parametrize(
    "options", [{}, {"huber_slope": 1000}, {"defaults": "plain"}, {"tree_method": "exact"}], ids=str
)
def test_pseudo_huber_finds_the_minimum_of_its_own_loss_far_beyond_the_slope(options):
    rng = np.random.default_rng(0)
    groups = rng.integers(3, size=3000)
    y = 1e5 * groups + rng.exponential(1e4, len(groups))
    model = daskboost.train(groups[:, None], y, objective="reg:pseudohubererror", n_estimators=300, **options)
    residuals = model.predict(groups[:, None]) - y
    slopes = residuals / np.hypot(options.get("huber_slope", 1), residuals)
    np.testing.assert_allclose(np.bincount(groups, slopes) / np.bincount(groups), 0, atol=0.01)


def test_defaults_go_by_the_effective_rows_whatever_the_unit_of_the_weights(tmp_path):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(1500, 3))
    y, weights = X[:, 0] > rng.logistic(size=1500), np.r_[1e12, np.zeros(199), rng.lognormal(8, 1, 1300)]
    options = {"objective": "binary:logistic", "n_estimators": 6}
    model = daskboost.train(X, y, sample_weight=weights, **options)
    positive = weights[weights > 0]
    clipped = np.minimum(positive, np.quantile(positive, 0.999, method="inverted_cdf"))
    assert model.options["reg_lambda"] == pytest.approx(clipped @ clipped / clipped.sum())
    assert model.options["max_leaves"] == round(clipped.sum() ** 2 / (clipped @ clipped)) // 16 < 63
    rescaled = daskboost.train(X, y, sample_weight=weights * 2.0**-40, **options)
    np.testing.assert_allclose(rescaled.predict(X), model.predict(X), rtol=1e-6)

    options |= {"sample_weight": weights, "checkpoint_dir": tmp_path}
    daskboost.train(X, y, **options, callbacks=[lambda progress: progress.round == 3])
    assert daskboost.train(X, y, **options).to_bytes() == model.to_bytes()
