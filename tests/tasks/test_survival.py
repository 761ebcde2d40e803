"""survival:aft, and its two metrics."""

import dask.array as da
import mpmath
import numpy as np
import pandas as pd
import pytest
import scipy.optimize

import daskboost
from daskboost import DaskBoostRegressor
from tests.losses.blocks import divide, gradients_of, measure, objective_for, reducer

AFT, SCALE = {"objective": "survival:aft"}, 0.7
# The chance of being below z and of being above it, and the density.
DISTRIBUTIONS = {
    "normal": (mpmath.ncdf, lambda z: mpmath.ncdf(-z), mpmath.npdf),
    "logistic": (mpmath.sigmoid, lambda z: mpmath.sigmoid(-z), lambda z: mpmath.sigmoid(z) * mpmath.sigmoid(-z)),
    "extreme": (
        lambda z: -mpmath.expm1(-mpmath.exp(z)),
        lambda z: mpmath.exp(-mpmath.exp(z)),
        lambda z: mpmath.exp(z - mpmath.exp(z)),
    ),
}
BOUNDS = [(2, 2), (2, np.inf), (0, 2), (2, 5), (2, 2.001), (2, 2 + 1e-9), (1e-3, 1e3)]


def exact_loss(distribution, lower, upper, margin):
    below, above, density = DISTRIBUTIONS[distribution]
    low, high = ((mpmath.log(bound) - margin) / SCALE for bound in (lower, upper))
    if lower == upper:
        return -mpmath.log(density(low) / (SCALE * mpmath.mpf(lower)))
    if lower == 0 or upper == np.inf:
        return -mpmath.log(below(high) if lower == 0 else above(low))
    return -mpmath.log(above(low) - above(high) if low > 0 else below(high) - below(low))


def draw(n_rows, seed=0):
    """Times that are observed, or censored in each of the three ways."""
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n_rows, 4))
    times = 100 * np.exp(X[:, 0] + (X[:, 1] > 0) + rng.normal(size=n_rows))
    visits = np.sort(100 * np.exp(1.5 * rng.normal(size=(n_rows, 2))))
    edges = np.column_stack([np.zeros(n_rows), visits, np.full(n_rows, np.inf)])
    between = np.take_along_axis(edges, (times[:, None] > visits).sum(axis=1)[:, None] + [0, 1], 1)
    return X, np.where(rng.random((n_rows, 1)) < 0.4, times[:, None], between)


@pytest.mark.parametrize("distribution", DISTRIBUTIONS)
@pytest.mark.parametrize("bounds", BOUNDS, ids=str)
def test_the_loss_and_its_derivatives_hold_far_into_the_tails(distribution, bounds):
    deviations = [-300, -40, -8, -3, -0.5, 0, 1, 3, 8, 30, *([] if distribution == "extreme" else [300])]
    margins, labels = np.log(2) - SCALE * np.array(deviations), [bounds] * len(deviations)
    objective = objective_for(labels, **AFT, aft_loss_distribution=distribution, aft_loss_distribution_scale=SCALE)
    derivatives = gradients_of(objective, divide(labels, margins)).T
    with mpmath.workdps(80):
        for margin, actual in zip(margins, derivatives, strict=True):
            step = mpmath.mpf(10) ** -20
            below, at, above = (exact_loss(distribution, *bounds, float(margin) + k * step) for k in (-1, 0, 1))
            expected = [float((above - below) / (2 * step)), float((above - 2 * at + below) / step**2)]
            np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-7)
            assert measure(None, objective, divide([bounds], [margin])) == pytest.approx(float(at), 1e-6, 1e-9)


@pytest.mark.parametrize("distribution", DISTRIBUTIONS)
@pytest.mark.parametrize("scale", [0.05, 1.0])
def test_boosting_starts_from_the_best_constant(distribution, scale):
    y = draw(500)[1]
    objective = objective_for(y, **AFT, aft_loss_distribution=distribution, aft_loss_distribution_scale=scale)
    best = scipy.optimize.minimize_scalar(
        lambda margin: np.log(measure(None, objective, divide(y, np.full(500, margin)))), bounds=(0, 12)
    )
    assert objective.base_margin(reducer(divide(y, n_blocks=5)), None) == pytest.approx(best.x, abs=2e-3)


def pair_by_pair(y, margins, weights):
    lower, upper = y.T
    is_earlier = (upper[:, None] < lower) | ((upper[:, None] == lower) & (lower < upper))
    pairs = is_earlier * np.outer(weights, weights)
    return (pairs * (1 + np.sign(margins - margins[:, None])) / 2).sum() / pairs.sum()


def test_concordance_matches_a_sum_over_pairs():
    X, y = draw(1500)
    y, margins, weights = np.ceil(y / 50), X[:, 0].round(1), np.arange(1500) % 4 * 0.3
    actual = {measure("concordance", objective_for(y, **AFT), divide(y, margins, weights, n_blocks=n)) for n in (1, 9)}
    assert len(actual) == 1
    assert actual.pop() == pytest.approx(pair_by_pair(y, margins, weights))


def test_concordance_of_many_rows_moves_a_bounded_sample(monkeypatch):
    X, y = draw(400_000)
    objective, sizes = objective_for(y, **AFT), []
    sampled = {measure("concordance", objective, divide(y, X[:, 0], n_blocks=n), sizes) for n in (1, 7)}
    monkeypatch.setattr("daskboost.losses.concordance.MOST_COMPARED_ROWS", len(y))
    assert len(sampled) == 1
    assert sampled.pop() == pytest.approx(measure("concordance", objective, divide(y, X[:, 0])), abs=0.004)
    assert max(sizes) < 3.5e6


def test_every_interface_takes_bounds(tmp_path):
    (X, y), (X_new, y_new) = draw(3000), draw(1000, 1)
    options = AFT | {"n_estimators": 20, "eval_metric": ["aft-nloglik", "concordance"]}
    estimator = DaskBoostRegressor(**options).fit(X, y, eval_set=[(X_new, y_new)])
    predicted = estimator.predict(X_new)
    assert np.std(np.log(predicted / 100) - X_new[:, 0] - (X_new[:, 1] > 0)) < 0.35
    expected = pair_by_pair(y_new, predicted, np.ones(1000))
    assert estimator.model_.history["valid_0"]["concordance"][-1] == pytest.approx(expected)
    assert estimator.score(da.from_array(X_new, (70, 4)), y_new) == pytest.approx(expected)
    daskboost.Dataset(X, pd.DataFrame(y, columns=["from", "to"]), store=tmp_path / "store")
    stored = daskboost.Dataset.open(tmp_path / "store")
    np.testing.assert_array_equal(daskboost.train(stored, **options).predict(X_new), predicted)
    assert daskboost.cv(stored, n_folds=2, **options)["test-concordance-mean"].iloc[-1] > 0.75
    assert DaskBoostRegressor(tree_method="exact", max_depth=3, **options).fit(X, y).score(X_new, y_new) > 0.75


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ((5, 2), "bounds 5 and 2 in row 70"),
        ((5, 1), "infinity as the upper"),  # A time and a flag for the event.
        ((0, 0), "no positive time"),
        ((-1, 2), "at least 0"),
        ((np.inf, np.inf), "infinity in row 70"),
        ((3, np.nan), "NaN in one bound"),
    ],
)
def test_bounds_that_hold_no_time_are_refused(fault, message):
    (X, y), options = draw(100), AFT | {"missing_labels": "drop", "n_estimators": 1}
    bad = y.copy()
    bad[70] = fault
    with pytest.raises(ValueError, match=message):
        daskboost.train(X, bad, **options)
    with pytest.raises(ValueError, match=message):
        daskboost.train(X, y, eval_set=[(X, bad)], **options)
    assert daskboost.train(X, bad, sample_weight=np.arange(100) != 70, **options).n_rounds == 1


def test_labels_and_metrics_must_be_those_of_survival():
    X, y = draw(100)
    with pytest.raises(ValueError, match=r"1 column.*shape \(n, 2\)"):
        daskboost.train(X, y[:, 0], **AFT)
    with pytest.raises(ValueError, match="Use 'aft-nloglik' or 'concordance'"):
        daskboost.train(X, y, eval_metric="rmse", **AFT)
    with pytest.raises(ValueError, match="needs objective='survival:aft'"):
        daskboost.train(X, y[:, 0], eval_metric="concordance")
