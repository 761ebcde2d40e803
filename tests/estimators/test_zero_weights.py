"""A fit with rows of weight zero predicts what the fit without them does, whatever those rows hold."""

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest

import daskboost
from daskboost import DaskBoostClassifier, DaskBoostRanker, DaskBoostRegressor
from daskboost.data.binning.cuts import sampled_rows

N = 900
rng = np.random.default_rng(0)
is_kept = (rng.random(N) < 0.6) & (np.arange(N) >= 320)  # Whole chunks have no weight.
weights = is_kept * rng.uniform(0.5, 2, N)
X = pd.DataFrame({"a": rng.normal(size=N), "b": rng.normal(size=N), "shop": rng.choice(list("pqrs"), N)})
signal = (2 * X.a + X.b + (X.shop == "q") + 0.3 * rng.normal(size=N)).to_numpy()
X.loc[~is_kept, ["a", "shop"]] = 1e6, "closed"
grades, qid = np.digitize(signal, [-1, 1]), np.arange(N) // 20
FEW = {"n_estimators": 6}


def spoilt(values, filler):
    return pd.Series(values).where(is_kept, filler)


@pytest.mark.parametrize("filler", [np.nan, -999.5, "?"])
@pytest.mark.parametrize(
    ("labels", "options"),
    [
        (signal, {}),
        (signal, {"tree_method": "exact"}),
        (signal, {"objective": "reg:quantileerror", "quantile_alpha": 0.8}),
        (signal, {"objective": "reg:absoluteerror"}),
        (np.exp(signal / 2), {"objective": "reg:gamma"}),
        (grades, {"objective": "count:poisson"}),
        (grades // 2, {"objective": "binary:logistic", "eval_metric": ["auc", "logloss"]}),
        (grades, {"objective": "multi:softprob"}),
        (grades, {"objective": "rank:ndcg"}),
    ],
)
def test_rows_of_weight_zero_are_as_good_as_absent(labels, options, filler):
    def fit(y, rows):
        data = X[rows], y[rows]
        extras = {"qid": qid[rows], "eval_qid": [qid[rows]]} if options.get("objective") == "rank:ndcg" else {}
        extras |= {"sample_weight": weights[rows], "sample_weight_eval_set": [weights[rows]]}
        return daskboost.train(*data, eval_set=[data], **extras, **FEW, **options)

    model = fit(spoilt(labels.astype(object if filler == "?" else float), filler), slice(None))
    expected = fit(labels, is_kept)
    assert model.options == expected.options and model.schema == expected.schema
    np.testing.assert_allclose(model.predict(X), expected.predict(X), rtol=1e-5, atol=1e-5)
    for metric, values in expected.history["valid_0"].items():
        np.testing.assert_allclose(model.history["valid_0"][metric], values, rtol=1e-5)


@pytest.mark.parametrize("tree_method", ["hist", "exact"])
def test_lazy_rows_and_margins_may_hold_nan_at_weight_zero(tree_method):
    options = FEW | {"tree_method": tree_method}
    expected = daskboost.train(X, signal, sample_weight=weights, base_margin=X.b, **options)
    rows = {"sample_weight": da.from_array(weights, 100), "base_margin": spoilt(X.b, np.nan)}
    model = daskboost.train(dd.from_pandas(X, 3), spoilt(signal, np.nan), **rows, **options)
    assert model.to_bytes() == expected.to_bytes()
    with pytest.raises(ValueError, match="y contains NaN in row 7"):
        daskboost.train(X, spoilt(signal, np.nan), sample_weight=weights + (np.arange(N) == 7))


def test_a_store_and_cv_take_them_too(tmp_path):
    daskboost.Dataset(X, spoilt(grades, np.nan), sample_weight=weights, store=tmp_path / "rows")
    stored, options = daskboost.Dataset.open(tmp_path / "rows"), FEW | {"objective": "multi:softprob"}
    assert stored.summary.n_weighted_rows == is_kept.sum()
    expected = daskboost.train(X, grades, sample_weight=weights, **options)
    assert daskboost.train(stored, **options).to_bytes() == expected.to_bytes()
    assert daskboost.cv(stored, **options).equals(daskboost.cv(X, grades, sample_weight=weights, **options))


@pytest.mark.parametrize("is_lazy", [False, True])
@pytest.mark.parametrize(
    ("labels", "filler"),
    [(grades, 255), (grades, np.nan), (grades, 0.5), (grades.astype(str), None), (grades > 0, "?")],
)
def test_classes_and_their_weights_come_from_the_other_rows(labels, filler, is_lazy):
    if is_lazy and filler == "?":
        labels = labels.astype(str)
    y = spoilt(labels, filler)
    rows = (dd.from_pandas(X, 3), dd.from_pandas(y, 3), da.from_array(weights, 200)) if is_lazy else (X, y, weights)
    kept = X[is_kept], labels[is_kept], weights[is_kept]
    fitted, expected = (DaskBoostClassifier(class_weight="balanced", **FEW).fit(*data) for data in (rows, kept))
    assert fitted.classes_.tolist() == np.unique(labels).tolist()
    np.testing.assert_allclose(fitted.predict_proba(X), expected.predict_proba(X), atol=1e-5)
    assert fitted.score(*rows) == pytest.approx(expected.score(*kept))


def test_scores_leave_them_out():
    regressor, ranker = DaskBoostRegressor(**FEW).fit(X, signal), DaskBoostRanker(**FEW).fit(X, grades, qid=qid)
    r2 = regressor.score(X[is_kept], signal[is_kept], weights[is_kept])
    ndcg = ranker.score(X[is_kept], grades[is_kept], weights[is_kept], qid=qid[is_kept])
    for rows in X, dd.from_pandas(X, 7):
        assert regressor.score(rows, spoilt(signal, np.nan), weights) == pytest.approx(r2)
        assert ranker.score(rows, spoilt(grades, -1), weights, qid=qid) == pytest.approx(ndcg)


@pytest.mark.parametrize("period", [2, 7, 24, 168])
def test_the_sample_for_cuts_meets_every_phase_of_a_pattern_in_the_rows(period):
    n_sampled = 2**16
    rows = sampled_rows(period * n_sampled, n_sampled, 0, period * n_sampled)
    np.testing.assert_allclose(np.bincount(rows % period), n_sampled / period, atol=5 * np.sqrt(n_sampled / period))
