import pickle

import numpy as np
import pytest
from scipy import stats
from scipy.special import expit, softmax
from sklearn import metrics as reference

from daskboost.losses.custom import maximize
from daskboost.losses.metrics import METRIC_NAMES, make_metrics
from tests.losses.blocks import divide, measure, objective_for


def mean_of(loss):
    return lambda y, p, sample_weight: np.average(loss(y, p), weights=sample_weight)


def given(function, **parameters):
    return lambda y, p, sample_weight: function(y, p, sample_weight=sample_weight, **parameters)


CASES = [
    ("reg:squarederror", "rmse", reference.root_mean_squared_error),
    ("reg:squarederror", "mae", reference.mean_absolute_error),
    ("reg:squarederror", "quantile@0.9", given(reference.mean_pinball_loss, alpha=0.9)),
    ("reg:pseudohubererror", "mphe", mean_of(lambda y, p: np.sqrt(1 + (y - p) ** 2) - 1)),
    ("binary:logistic", "logloss", reference.log_loss),
    ("binary:logistic", "rmse", reference.root_mean_squared_error),
    ("binary:logistic", "error", mean_of(lambda y, p: (p > 0.5) != y)),
    ("binary:logistic", "error@0.7", mean_of(lambda y, p: (p > 0.7) != y)),
    ("multi:softprob", "mlogloss", reference.log_loss),
    ("multi:softprob", "merror", mean_of(lambda y, p: p.argmax(axis=1) != y)),
    ("count:poisson", "poisson-nloglik", mean_of(lambda y, p: -stats.poisson.logpmf(y, p))),
    ("count:poisson", "poisson-deviance", reference.mean_poisson_deviance),
    ("count:poisson", "rmsle", reference.root_mean_squared_log_error),
    ("reg:gamma", "mape", reference.mean_absolute_percentage_error),
    ("reg:gamma", "gamma-deviance", reference.mean_gamma_deviance),
    ("reg:gamma", "gamma-nloglik", mean_of(lambda y, p: -stats.expon.logpdf(y, scale=p))),
    ("reg:tweedie", "tweedie-deviance@1.2", given(reference.mean_tweedie_deviance, power=1.2)),
    ("reg:tweedie", "tweedie-nloglik", mean_of(lambda y, p: 2 * y / np.sqrt(p) + 2 * np.sqrt(p))),
]


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize(("name", "metric", "expected"), CASES, ids=[f"{case[0]} {case[1]}" for case in CASES])
def test_metrics_match_a_reference_on_the_gathered_rows(name, metric, expected, weighted):
    rng = np.random.default_rng(0)
    y = np.sort(rng.integers(2 if name == "binary:logistic" else 5, size=3000)) + (name == "reg:gamma")
    objective = objective_for(y, objective=name)
    s, w = rng.normal(0, 2, size=(len(y), objective.n_outputs)), rng.random(len(y)) if weighted else None
    value = measure(metric, objective, divide(y, s, w))
    assert value == pytest.approx(expected(y, objective.response(s), sample_weight=w), rel=1e-11)
    assert value == measure(metric, objective, divide(y, s, w, n_blocks=30))


def test_a_metric_reads_margins_by_the_objective_link_or_else_by_its_own():
    y, p = np.array([0, 1, 1, 0]), np.array([0.2, 0.4, 0.9, 0.3])
    assert measure("logloss", objective_for(y), divide(y, p)) == pytest.approx(reference.log_loss(y, p))
    assert measure("error", objective_for(y), divide(y, p)) == 0.25
    custom = objective_for(y, objective=np.subtract)
    assert measure("logloss", custom, divide(y, p)) == pytest.approx(reference.log_loss(y, expit(p)))
    assert measure("error", custom, divide(y, p)) == 0.5


SCORES = {
    "spread": lambda s: s,
    "few values": np.round,
    "one value": np.zeros_like,
    "tight": lambda s: 3 + 1e-12 * s,
    "tight with outliers": lambda s: np.where(abs(s) > 3.5, 1e6 * s, 1e-9 * s),
    "many tight clusters": lambda s: np.arange(len(s)) % 500 + 1e-10 * s,
    "over many magnitudes": lambda s: np.exp(40 * s),
}


@pytest.mark.parametrize("kind", SCORES)
@pytest.mark.parametrize(("positives", "weighted"), [(0.4, False), (0.001, False), (0.1, True)])
def test_curve_areas_are_within_1e_4_with_small_messages(kind, positives, weighted):
    rng = np.random.default_rng(0)
    y = np.sort(rng.random(60_000) < positives)  # Sorted, so that most blocks hold one class.
    s = SCORES[kind](rng.normal(size=len(y)) + y)
    w = 10 ** rng.uniform(-3, 3, size=len(y)) * rng.integers(2, size=len(y)) if weighted else None
    objective, sizes = objective_for(y, objective="binary:logistic"), []
    for metric, expected in [("auc", reference.roc_auc_score), ("aucpr", reference.average_precision_score)]:
        value = measure(metric, objective, divide(y, s, w), sizes)
        assert value == pytest.approx(expected(y, s, sample_weight=w), abs=1e-4)
        assert value == measure(metric, objective, divide(y, s, w, n_blocks=4))
    assert max(sizes) < 600_000


def test_multiclass_auc_weighs_each_class_against_the_rest():
    rng = np.random.default_rng(0)
    y = rng.choice(11, size=3000, p=np.arange(1, 12) / 66)
    s = rng.normal(size=(len(y), 11)) + np.eye(11)[y]
    expected = reference.roc_auc_score(y, softmax(s, axis=1), multi_class="ovr", average="weighted")
    with_absent_class = np.column_stack([s, np.full(len(y), -50)])
    objective = objective_for(y, objective="multi:softprob", num_class=12)
    assert measure("auc", objective, divide(y, with_absent_class, n_blocks=3)) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(("y", "s"), [([1, 1], [0, 1]), ([0, 0], [0, 1]), ([0, 1], [0, np.nan]), ([0, 1], [0, np.inf])])
def test_an_undefined_auc_is_nan(y, s):
    assert np.isnan(measure("auc", objective_for(y, objective="binary:logistic"), divide(y, s)))


@pytest.mark.parametrize(
    "metric", ["rsme", "rmse@2", "error@2", "ndcg@x", "ndcg@0", "mlogloss", [], [3], "auc", "logloss", "ndcg", np.add]
)
def test_an_unusable_metric_is_named(metric):
    with pytest.raises(ValueError, match="eval_metric"):
        measure(metric, objective_for([0, 5]), divide([0, 5]))


def test_a_custom_metric_sees_all_weighted_rows_in_order():
    rng = np.random.default_rng(0)
    y, s, w = rng.integers(2, size=100), rng.normal(size=100), rng.integers(3, size=100)

    def last_loss(y_true, y_pred, sample_weight=None):
        np.testing.assert_allclose([y_true, y_pred, sample_weight], [y[w > 0], expit(s[w > 0]), w[w > 0]])
        return y_pred[-1]

    objective, blocks = objective_for(y, objective="binary:logistic"), divide(y, s, w, n_blocks=9)
    assert measure(last_loss, objective, blocks) == pytest.approx(expit(s[w > 0][-1]))
    assert measure(lambda y_true, y_pred: len(y_true), objective, blocks) == (w > 0).sum()


def test_custom_metrics_have_distinct_names_and_a_direction():
    functions = [reference.log_loss, reference.roc_auc_score, lambda y, p: 0, maximize(lambda y, p: 0)]
    found = [(metric.name, metric.higher_is_better) for metric in make_metrics(functions, objective_for([0]))]
    assert found == [("log_loss", False), ("roc_auc_score", True), ("lambda", False), ("lambda_3", True)]


@pytest.mark.parametrize("name", METRIC_NAMES)
def test_a_pickled_metric_holds_no_copy_of_a_kernel(name):
    """Every worker would compile such a copy again."""
    objective = objective_for([0.0], objective="multi:softprob" if name in ("mlogloss", "merror") else "reg:logistic")
    if name in ("aft-nloglik", "concordance"):
        objective = objective_for([[1.0, 2.0]], objective="survival:aft")
    (metric,) = make_metrics(name, objective)
    assert pickle.loads(pickle.dumps(metric)) == metric
    assert b"numba" not in pickle.dumps(metric)
