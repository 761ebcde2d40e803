import json
import pickle

import numpy as np
import pytest
from scipy.special import logsumexp

from daskboost.losses.catalog import objective_from
from tests.losses.blocks import divide, gradients_of, measure, objective_for, reducer

N = 1203
CASES = {
    "reg:squarederror": {},
    "reg:squaredlogerror": {},
    "reg:absoluteerror": {},
    "reg:pseudohubererror": {"huber_slope": 2},
    "reg:quantileerror": {"quantile_alpha": 0.8},
    "binary:logistic": {"scale_pos_weight": 3},
    "reg:logistic": {},
    "multi:softprob": {},
    "multi:softmax": {},
    "count:poisson": {"max_delta_step": 0},
    "reg:gamma": {},
    "reg:tweedie": {"tweedie_variance_power": 1.3},
    "rank:ndcg": {"label_gain": np.arange(6), "normalize_lambdas": True},
    "rank:pairwise": {"distance_weight": True},
}
LOSSES = {
    "reg:squarederror": lambda y, s: (s - y) ** 2 / 2,
    "reg:pseudohubererror": lambda y, s: 4 * np.sqrt(1 + (s - y) ** 2 / 4),
    "binary:logistic": lambda y, s: (np.logaddexp(0, s) - y * s) * np.where(y == 1, 3, 1),
    "reg:logistic": lambda y, s: np.logaddexp(0, s) - y * s,
    "count:poisson": lambda y, s: np.exp(s) - y * s,
    "reg:gamma": lambda y, s: y * np.exp(-s) + s,
    "reg:tweedie": lambda y, s: y * np.exp(-0.3 * s) / 0.3 + np.exp(0.7 * s) / 0.7,
}


def problem(name):
    rng = np.random.default_rng(0)
    labels = rng.integers(4, size=N) * 1.0
    if "logistic" in name:
        labels /= 3
    elif name.startswith("reg"):
        labels = rng.gamma(2, size=N)
    objective = objective_for(labels, objective=name, **CASES[name])
    return objective, labels, rng.normal(0, 2, size=(N, objective.n_outputs)).squeeze(), rng.uniform(0.1, 3, size=N)


def differences(loss, step=1e-3):
    below, at, above = loss(-step), loss(0), loss(step)
    return (above - below) / (2 * step), (above - 2 * at + below) / step**2


@pytest.mark.parametrize("name", LOSSES)
def test_gradients_match_finite_differences(name):
    objective, y, s, w = problem(name)
    expected = differences(lambda step: w * LOSSES[name](y, s + step))
    np.testing.assert_allclose(gradients_of(objective, divide(y, s, w)), expected, rtol=1e-5, atol=3e-6)


def test_squared_log_gradients_match_finite_differences_and_pull_back_from_the_pole():
    objective, y, s, w = problem("reg:squaredlogerror")
    gradients, hessians = gradients_of(objective, divide(y, abs(s), w))
    expected, _ = differences(lambda step: w * (np.log1p(abs(s) + step) - np.log1p(y)) ** 2 / 2, 1e-5)
    np.testing.assert_allclose(gradients, expected, rtol=1e-5, atol=1e-7)
    np.testing.assert_allclose(hessians, w / (1 + abs(s)) ** 2, rtol=1e-6)
    gradients, hessians = gradients_of(objective, divide(y, np.full(N, -5.0)))
    assert (-5 - gradients / hessians > -0.9).all()


def test_softmax_gradients_match_finite_differences_with_a_doubled_hessian():
    objective, y, s, w = problem("multi:softprob")
    gradients, hessians = gradients_of(objective, divide(y, s + 1e6, w))
    for k, unit in enumerate(np.eye(4)):
        first, second = differences(lambda step: w * (logsumexp(s + step * unit, axis=1) - step * (y == k)))  # noqa: B023
        np.testing.assert_allclose([gradients[:, k], hessians[:, k]], [first, 2 * second], atol=3e-6)


def test_the_quantile_loss_is_smoothed_as_in_xgboost():
    objective, y, s, w = problem("reg:quantileerror")
    scale = np.average(np.sqrt(abs(s - y)), weights=w) ** 2
    x = (s - y) / (0.04 * scale)
    expected = w * scale / 2 * (np.tanh(x) + 1 - 1.6), w * 12.5 * np.maximum(np.tanh(x) / x, 3e-4)
    np.testing.assert_allclose(gradients_of(objective, divide(y, s, w)), expected, rtol=1e-6)


@pytest.mark.parametrize(("offset", "scale"), [(0, 1), (1e9, 1), (0, 1e-9)])
@pytest.mark.parametrize("level", [None, 0.05, 0.5, 0.9])
def test_newton_steps_reach_the_level_on_skewed_noise(level, offset, scale):
    y = offset + scale * np.random.default_rng(0).lognormal(0, 1.5, size=5000)
    options = (
        {"objective": "reg:quantileerror", "quantile_alpha": level} if level else {"objective": "reg:absoluteerror"}
    )
    objective, margin = objective_for(y, **options), y.mean()
    for _ in range(200):
        gradients, hessians = gradients_of(objective, divide(y, np.full(len(y), margin))).astype(float)
        margin -= 0.3 * gradients.sum() / hessians.sum()
    assert (y <= margin).mean() == pytest.approx(level or 0.5, abs=0.02)


@pytest.mark.parametrize("name", CASES)
def test_nothing_depends_on_how_rows_are_divided_or_on_rows_without_weight(name):
    objective, y, s, w = problem(name)
    starts = np.append(np.arange(0, N, 13), N)
    kept = np.arange(N) // 13 % 3 > 0

    def results(blocks, rows=slice(None)):
        base, loss = objective.base_margin(reducer(blocks), None), objective.line_search_loss.evaluate(reducer(blocks))
        return base.tolist(), loss, gradients_of(objective, blocks)[:, rows].tobytes()

    assert results(divide(y, s, None, starts)) == results(divide(y, s, None, starts, n_blocks=40))
    s[~kept] = np.nan
    masked = divide(y, s, w * kept, starts, n_blocks=40)
    assert results(masked, kept) == results(divide(y[kept], s[kept], w[kept], np.unique(np.cumsum([0, *kept])[starts])))
    assert not gradients_of(objective, masked)[:, ~kept].any()


@pytest.mark.parametrize("name", CASES)
def test_a_description_survives_json(name):
    objective = problem(name)[0]
    assert objective_from(json.loads(json.dumps(objective.describe()))) == objective
    assert pickle.loads(pickle.dumps(objective)) == objective
    has_columns = objective.n_outputs > 1 and objective.name != "multi:softmax"
    assert objective.response(np.zeros((3, objective.n_outputs))).shape == (3, *[objective.n_outputs] * has_columns)


@pytest.mark.parametrize(
    "description", [{}, {"name": "other"}, {"name": "reg:gamma", "gamma": 1}, {"name": "custom", "num_class": -1}]
)
def test_a_damaged_description_is_refused(description):
    with pytest.raises(ValueError, match=r"objective|num_class"):
        objective_from(description)


@pytest.mark.parametrize("name", ["reg:squarederror", "reg:logistic", "count:poisson", "reg:gamma", "reg:tweedie"])
def test_boosting_starts_from_the_weighted_mean(name):
    objective, y, _, w = problem(name)
    base = objective.base_margin(reducer(divide(y * 1e-9, weights=w)), None)
    assert objective.response(base[None]) == pytest.approx(np.average(y, weights=w) * 1e-9, rel=1e-12, abs=0)
    assert objective.response(objective.base_margin(None, 0.25)[None]) == pytest.approx(0.25)


@pytest.mark.parametrize("weighted", [False, True])
def test_quantile_boosting_starts_from_the_exact_quantile(weighted):
    objective, y, _, w = problem("reg:quantileerror")
    y[0] = 1e30
    w = w if weighted else None
    expected = np.quantile(y, 0.8, weights=w, method="inverted_cdf")
    assert objective.base_margin(reducer(divide(y, weights=w, n_blocks=5)), None) == expected


@pytest.mark.parametrize(
    ("name", "label"),
    [(name, 0) for name in CASES if name != "reg:gamma"] + [("reg:logistic", 1), ("multi:softprob", 3)],
)
def test_constant_labels_give_finite_results(name, label):
    y = np.full(20, label)
    objective = objective_for(y, objective=name)
    blocks = divide(y, np.tile(objective.base_margin(reducer(divide(y)), None), (20, 1)), starts=[0, 20])
    assert np.isfinite(gradients_of(objective, blocks)).all()
    assert np.isfinite(measure(None, objective, blocks))


@pytest.mark.parametrize(
    ("labels", "options", "message"),
    [
        ([-1, 1], {"objective": "binary:logistic"}, r"in \[0, 1\], but y has labels from -1 to 1"),
        ([0, 1.5], {"objective": "multi:softprob"}, "not all of them integers"),
        ([0, 3], {"objective": "multi:softprob", "num_class": 3}, "num_class"),
        ([0, 1e12], {"objective": "multi:softprob"}, "0 to 9999"),
        ([0, 1], {"objective": "reg:gamma"}, "above 0"),
        ([-1, 1], {"objective": "reg:tweedie"}, "at least 0"),
        ([0, 32], {"objective": "rank:ndcg"}, "label_gain"),
        ([0, 1], {"objective": "rank:ndcg", "label_gain": [0, 1]}, "at least 5"),
        ([0, 1], {"objective": "rank:ndcg", "has_queries": False}, "qid"),
        ([0, 1], {"objective": "binary:logistc"}, "Did you mean 'binary:logistic'"),
        ([0, 1], {"objective": np.subtract, "line_search": True}, "eval_metric"),
    ],
)
def test_unsuitable_labels_and_options_are_refused(labels, options, message):
    with pytest.raises(ValueError, match=message):
        objective_for(labels, **options)


def test_a_base_score_that_no_margin_gives_is_refused():
    with pytest.raises(ValueError, match="base_score"):
        problem("binary:logistic")[0].base_margin(None, 1.0)


@pytest.mark.parametrize("n_outputs", [1, 3])
def test_a_custom_objective_is_weighted_and_cannot_damage_the_rows(n_outputs):
    def squared(labels, margins):
        margins.T[:] -= labels
        labels[:] = -1
        return margins, np.ones_like(margins)

    _, y, _, w = problem("reg:squarederror")
    s = np.random.default_rng(1).normal(size=(N, n_outputs)).squeeze()
    w[:400] = 0
    objective = objective_for(y, objective=squared, num_class=n_outputs if n_outputs > 1 else None)
    for weights in (None, w):
        blocks, factor = divide(y, s, weights, n_blocks=9), np.ones(N) if weights is None else w
        for _ in range(2):
            gradients, hessians = gradients_of(objective, blocks)
            np.testing.assert_allclose(gradients.T, (s.T - y) * factor, rtol=1e-6)
            np.testing.assert_allclose(hessians.T, np.ones_like(s.T) * factor, rtol=1e-6)
    np.testing.assert_array_equal(objective_from(objective.describe()).response(s.reshape(N, -1)), s)


@pytest.mark.parametrize(
    "function",
    [lambda y, s: s, lambda y, s: (s, 1), lambda y, s: (s[1:], s[1:]), lambda y, s: (s * np.nan, s), lambda y, s: None],
)
def test_a_custom_objective_with_a_bad_result_is_named(function):
    with pytest.raises(ValueError, match="objective"):
        gradients_of(objective_for([0, 1], objective=function), divide([0, 1]))
