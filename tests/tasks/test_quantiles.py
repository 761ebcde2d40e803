"""Several quantiles in one model, and the intervals that are calibrated from them."""

import dask.array as da
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from sklearn.exceptions import NotFittedError
from sklearn.metrics import mean_pinball_loss, r2_score

import daskboost
from daskboost import DaskBoostRegressor

ALPHAS = [0.05, 0.45, 0.5, 0.95]
OPTIONS = {"objective": "reg:quantileerror", "quantile_alpha": ALPHAS, "n_estimators": 30}


def draw(n_rows, seed):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n_rows, 4))
    return X, X[:, 0] + np.exp(X[:, 1] / 2) * rng.standard_t(4, n_rows)


@pytest.fixture
def estimator():
    return DaskBoostRegressor(**OPTIONS).fit(*draw(3000, 0))


def test_quantiles_are_those_of_separate_fits_in_rising_order():
    (X, y), (X_new, y_new), options = (
        draw(3000, 0),
        draw(3000, 1),
        OPTIONS | {"min_child_samples": 20, "learning_rate": 0.3},
    )
    model = daskboost.train(X, y, eval_set=[(X_new, y_new)], **options)
    apart = np.stack([daskboost.train(X, y, **options | {"quantile_alpha": a}).predict(X_new) for a in ALPHAS], 1)
    assert (np.diff(apart) < 0).any()
    np.testing.assert_allclose(model.predict(X_new, output="margin"), apart, atol=1e-5)
    predicted = daskboost.Model.from_bytes(model.to_bytes()).predict(X_new)
    assert (np.diff(predicted) >= 0).all()
    losses = [mean_pinball_loss(y_new, own, alpha=alpha) for own, alpha in zip(predicted.T, ALPHAS, strict=True)]
    assert model.history["valid_0"]["quantile"][-1] == pytest.approx(np.mean(losses))
    np.testing.assert_allclose(model.base_margin, np.quantile(y, ALPHAS, method="inverted_cdf"))
    assert list(model.predict_frame(pd.DataFrame(X_new))) == [f"prediction_{alpha}" for alpha in ALPHAS]
    _, held_out = daskboost.cv(X, y, n_folds=2, return_predictions=True, **OPTIONS)
    assert (np.diff(held_out) >= 0).all()


@pytest.mark.parametrize("alphas", [[], [0.9, 0.1], [0.5, 0.5], [0, 0.5], "0.5", [[0.1, 0.2]]], ids=str)
def test_quantiles_must_rise(alphas):
    with pytest.raises(ValueError, match=r"quantile_alpha must be.*rising list"):
        daskboost.train(*draw(100, 0), **OPTIONS | {"quantile_alpha": alphas})


def test_a_list_of_one_quantile_is_that_quantile():
    X, y = draw(500, 0)
    models = [daskboost.train(X, y, **OPTIONS | {"quantile_alpha": alpha}) for alpha in (np.array([0.3]), 0.3)]
    np.testing.assert_array_equal(models[0].predict(X), models[1].predict(X))


@pytest.mark.parametrize(("coverage", "rank"), [(None, 1800), (0.5, 1000), (0.99, 1980)])
def test_calibration_takes_the_conformal_order_statistic_on_any_chunks(estimator, coverage, rank):
    (X, y), (X_new, y_new) = draw(1999, 1), draw(20_000, 2)
    quantiles = estimator.predict(X)
    expected = np.sort(np.maximum(quantiles[:, 0] - y, y - quantiles[:, -1]))[rank - 1]
    for given in (X, y), (da.from_array(X, (90, 4)), da.from_array(y, 333)):
        assert estimator.calibrate(*given, coverage=coverage).interval_widening_ == expected
    lower, upper = estimator.predict_interval(X_new).T
    assert (lower <= upper).all()
    assert ((lower <= y_new) & (y_new <= upper)).mean() == pytest.approx(coverage or 0.9, abs=0.025)


def test_intervals_are_lazy_and_labelled_where_the_input_is(estimator):
    X, y = draw(1000, 1)
    expected = estimator.calibrate(X, y).predict_interval(X)
    np.testing.assert_array_equal(estimator.predict_interval(da.from_array(X, (300, 4))).compute(), expected)
    cube = xr.DataArray(X.reshape(10, 100, 4), dims=("a", "b", "column")).chunk(a=3)
    np.testing.assert_array_equal(estimator.predict_interval(cube).sel(bound="upper").values.ravel(), expected[:, 1])
    assert estimator.predict(cube)["quantile"].values.tolist() == ALPHAS
    assert estimator.score(X, y) == pytest.approx(r2_score(y, estimator.predict(X)[:, 2]))


def test_rows_without_weight_or_label_do_not_calibrate(estimator):
    X, y = draw(1000, 1)
    expected, kept = estimator.calibrate(X[::2], y[::2]).interval_widening_, np.arange(1000) % 2 == 0
    assert estimator.calibrate(X, y, 3.0 * kept).interval_widening_ == expected
    estimator.set_params(missing_labels="drop")
    assert estimator.calibrate(X, np.where(kept, y, np.nan)).interval_widening_ == expected


def test_intervals_say_what_they_lack(estimator):
    X, y = draw(200, 1)
    with pytest.raises(ValueError, match="at least 9 held-out rows, but there are 8"):
        estimator.calibrate(X[:8], y[:8])
    with pytest.raises(NotFittedError, match="calibrate"):
        estimator.calibrate(X[:9], y[:9]).fit(X, y).predict_interval(X)
    with pytest.raises(ValueError, match="two quantiles"):
        DaskBoostRegressor(n_estimators=2).fit(X, y).predict_interval(X)
