"""Models that LightGBM and XGBoost themselves have trained."""

import io

import lightgbm
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import xgboost

import daskboost
from daskboost import from_lightgbm, from_xgboost

N = 2000


def draw(seed):
    """Columns with gaps, with zeros, with both, with neither, and of codes."""
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(N, 5))
    X[:, 4] = rng.integers(1, 40 + 5 * seed, N)
    X[:, 1:3][rng.random((N, 2)) < 0.3] = 0
    signal = X[:, :4].sum(axis=1) + 2 * (X[:, 1] == 0) + np.sin(X[:, 4]) + rng.normal(size=N)
    X[:, :2][rng.random((N, 2)) < 0.2] = np.nan
    if seed:  # New rows have gaps, and codes, that training did not.
        X[rng.random(X.shape) < 0.1] = np.nan
        X[::50, 4], X[1::50, 4] = -3, 0
    return X, signal


def train(params, X, y, **data):
    return lightgbm.train({"verbose": -1, "min_data_per_group": 10} | params, lightgbm.Dataset(X, y, **data), 6)


CASES = {
    "regression": ({}, lambda s: s),
    "zero as missing": ({"zero_as_missing": True}, lambda s: s),
    "nothing missing": ({"use_missing": False}, lambda s: s),
    "no split": ({"min_data_in_leaf": N, "feature_pre_filter": False}, lambda s: s),
    "binary": ({"objective": "binary", "sigmoid": 0.5}, lambda s: s > 0),
    "classes": ({"objective": "multiclass", "num_class": 3}, lambda s: np.digitize(s, [0, 2])),
    "one against all": ({"objective": "multiclassova", "num_class": 3}, lambda s: np.digitize(s, [0, 2])),
    "forest": ({"objective": "binary", "boosting": "rf", "bagging_freq": 1, "bagging_fraction": 0.6}, lambda s: s > 0),
    "dart": ({"boosting": "dart", "skip_drop": 0, "drop_rate": 0.5}, lambda s: s),
    "custom": ({"objective": lambda margin, data: (margin - data.get_label(), np.ones(N))}, lambda s: s),
    "lambdarank": ({"objective": "lambdarank"}, lambda s: np.digitize(s, [0, 2])),
    "cross_entropy": ({"objective": "cross_entropy"}, lambda s: 1 / (1 + np.exp(-s))),
} | {
    name: ({"objective": name}, lambda s: np.exp(s / 3))
    for name in ["poisson", "gamma", "tweedie", "quantile", "huber", "l1", "fair"]
}


@pytest.mark.parametrize("case", CASES)
def test_a_lightgbm_model_predicts_and_explains_the_same(case, tmp_path):
    (X, signal), X_new, (params, labels_of) = draw(0), draw(1)[0], CASES[case]
    booster = train(params, X, labels_of(signal), categorical_feature=[4], group=[20] * (N // 20))
    booster.save_model(tmp_path / "model.txt")
    model = daskboost.Model.from_bytes(from_lightgbm(tmp_path / "model.txt").to_bytes())
    assert from_lightgbm(booster).to_bytes() == model.to_bytes()
    for rows in X, X_new, X_new.astype(np.float32), scipy.sparse.csr_matrix(X_new):
        np.testing.assert_allclose(model.predict(rows), booster.predict(rows), rtol=1e-9, atol=1e-12)
    if "sigmoid" not in params and case != "forest":
        contributions = model.predict(X_new[:99], output="contributions").reshape(99, -1)
        np.testing.assert_allclose(contributions, booster.predict(X_new[:99], pred_contrib=True), atol=1e-9)
    np.testing.assert_array_equal(model.feature_importance("count"), booster.feature_importance())


def frame_of(seed):
    X, signal = draw(seed)
    rng = np.random.default_rng(seed)
    towns = rng.choice(["Oslo", "Lima", "Kyiv", None, *(["Bern"] if seed else [])], N)
    frame = pd.DataFrame({"floor area": X[:, 0], "town": pd.Categorical(towns), "x": X[:, 2]})
    frame["shop"] = pd.Categorical(10 * rng.integers(6, size=N))
    return frame, signal + 3 * (towns == "Lima") + (frame["shop"] == 0) * 2


def test_a_frames_categories_are_matched_by_value_and_the_model_can_be_trained_further():
    (frame, y), new = frame_of(0), frame_of(1)[0]
    theirs = lightgbm.LGBMRegressor(n_estimators=5, verbose=-1).fit(frame, y)
    model = from_lightgbm(theirs)
    for rows in new, new.astype({"town": object, "shop": float})[new.columns[::-1]]:
        np.testing.assert_allclose(model.predict(rows), theirs.predict(new), atol=1e-12)
    longer = daskboost.train(frame, y, init_model=model, n_estimators=10, defaults="plain")
    np.testing.assert_array_equal(longer.predict(new, n_rounds=5), model.predict(new))
    rest = daskboost.train(frame, y, base_margin=theirs.predict(frame), n_estimators=10, defaults="plain")
    np.testing.assert_allclose(longer.predict(frame), rest.predict(frame, base_margin=theirs.predict(frame)), atol=1e-4)


def test_ordered_categories_need_a_frame_to_say_which_they_are():
    frame, y = frame_of(0)
    frame["town"] = frame["town"].cat.as_ordered()
    booster = train({}, frame, y)
    with pytest.raises(ValueError, match="like="):
        from_lightgbm(booster)
    np.testing.assert_allclose(
        from_lightgbm(booster, like=frame[:0]).predict(frame), booster.predict(frame), atol=1e-12
    )


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"linear_tree": True}, "linear"),
        ({"reg_sqrt": True}, "sqrt"),
        ({"objective": "xentlambda"}, "cross_entropy_lambda"),
    ],
)
def test_what_cannot_be_expressed_is_refused(params, message):
    X, signal = draw(0)
    with pytest.raises(ValueError, match=message):
        from_lightgbm(train(params, X, signal > 0))


def test_damaged_text_is_refused_or_still_a_valid_model():
    (X, y), rng = draw(0), np.random.default_rng(0)
    text, n_refused = train({"num_leaves": 6}, X, y, categorical_feature=[4]).model_to_string(), 0
    for place in rng.integers(text.index("end of trees"), size=300):
        damaged = (
            text[:place]
            + rng.choice(["", "9", "-", " 7 ", "\n", "99999999999"])
            + text[place + rng.choice([1, 40, N]) :]
        )
        try:
            model = from_lightgbm(io.StringIO(damaged))
        except ValueError:
            n_refused += 1
        else:
            assert np.isfinite(model.predict(X[:20])).all()
    assert n_refused > 100
    with pytest.raises(ValueError, match="from_lightgbm"):
        daskboost.load(io.StringIO(text))


def test_xgboost_is_read_from_a_booster_an_estimator_and_a_binary_file(tmp_path):
    X, y = draw(0)
    theirs = xgboost.XGBRegressor(early_stopping_rounds=3, missing=0.0)
    theirs.fit(np.nan_to_num(X[:500]), y[:500], eval_set=[(np.nan_to_num(X[500:]), y[500:])], verbose=False)
    theirs.save_model(tmp_path / "model.ubj")
    for model in from_xgboost(theirs), from_xgboost(tmp_path / "model.ubj", missing=0):
        np.testing.assert_allclose(model.predict(X), theirs.predict(X), atol=1e-5)
    booster = theirs.get_booster()
    np.testing.assert_allclose(from_xgboost(booster).predict(X), booster.inplace_predict(X), atol=1e-5)
    with pytest.raises(ValueError, match="truncated or damaged"):
        from_xgboost(io.BytesIO((tmp_path / "model.ubj").read_bytes()[:3000]))
