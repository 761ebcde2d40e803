"""The rules of the defaults, and `split_shrinkage`."""

import dask.array as da
import numpy as np
import pytest

import daskboost
from daskboost.shards.dispersion import Moments, stride_for
from tests.reference import PLAIN

NEUTRAL = {"split_shrinkage": 0, "colsample_bynode": 1}


def table(n_rows=2000, n_columns=8, noise=1.0):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(n_rows, n_columns))
    X[:, -1] = rng.integers(40, size=n_rows)
    return X, X[:, 0] + np.sin(2 * X[:, 1]) + np.cos(X[:, -1]) + noise * rng.normal(size=n_rows)


@pytest.mark.parametrize(
    ("given", "resolved"),
    [
        ({}, {"grow_policy": "lossguide", "max_leaves": 63, "split_shrinkage": 35, "colsample_bynode": 0.5}),
        ({"learning_rate": 0.05, "reg_lambda": 7}, {"learning_rate": 0.05, "reg_lambda": 7, "split_shrinkage": 35}),
        ({"colsample_bytree": 0.8}, {"colsample_bynode": 1}),
        ({"interaction_constraints": [[0, 1]]}, {"colsample_bynode": 1}),
        ({"defaults": "plain", "max_depth": 9}, PLAIN | NEUTRAL | {"max_depth": 9, "learning_rate": 0.1}),
        ({"defaults": "plain", "max_leaves": 200}, NEUTRAL | {"grow_policy": "lossguide", "max_depth": 0}),
        ({"defaults": "plain", "max_leaves": 20, "max_depth": 5}, NEUTRAL | {"grow_policy": "depthwise"}),
        ({"defaults": "plain", "grow_policy": "lossguide"}, NEUTRAL | {"max_depth": 6, "max_leaves": 0}),
        ({"gain": "first_order"}, {"max_depth": 6, "colsample_bynode": 1}),
        ({"tree_method": "exact"}, PLAIN | NEUTRAL),
        ({"tree_method": "exact", "colsample_bynode": 1}, NEUTRAL),
        ({"cat_bias": 0}, {"cat_split": "sorted", "max_cat_threshold": 64}),
    ],
    ids=str,
)
def test_the_model_shows_the_resolved_options_and_they_give_it_again(given, resolved):
    X, y = table()
    model = daskboost.train(X, y, n_estimators=3, categorical_features=[7], **given)
    assert {name: model.options[name] for name in resolved} == resolved
    again = daskboost.train(X, y, categorical_features=[7], **model.options)
    np.testing.assert_array_equal(again.predict(X), model.predict(X))


@pytest.mark.parametrize(
    ("n_rows", "n_levels", "expected"),
    [
        (250_000, 2, (63, 0.2, 35, 0.5)),
        (625_000, 2, (156, 0.23, 30, 0.75)),
        (2_000_000, 2, (255, 0.25, 25, 1)),
        (2_000_000, 400, (400, 0.25, 25, 1)),
    ],
)
def test_the_defaults_grow_with_the_data(n_rows, n_levels, expected):
    X = np.random.default_rng(0).integers([n_levels, *[3] * 6], size=(n_rows, 7), dtype=np.uint16)
    options = daskboost.train(X, X[:, 1], n_estimators=1, categorical_features=[0]).options
    names = "max_leaves", "learning_rate", "split_shrinkage", "colsample_bynode"
    assert tuple(options[name] for name in names) == expected


@pytest.mark.parametrize("given", [{"max_depth": 4}, {"max_leaves": 200}, {"grow_policy": "depthwise"}], ids=str)
def test_setting_one_option_changes_that_option(given):
    X, y = table()
    assert (
        daskboost.train(X, y, n_estimators=1, **given).options == daskboost.train(X, y, n_estimators=1).options | given
    )


@pytest.mark.parametrize("tree_method", ["hist", "exact"])
def test_split_shrinkage_follows_its_formula(tree_method):
    rng = np.random.default_rng(0)
    X = rng.integers(2, size=(400, 2)).astype(float)
    y = X @ [2, 0.5] + rng.normal(size=len(X))
    options = {"defaults": "plain", "max_depth": 2, "reg_lambda": 0, "learning_rate": 0.5, "tree_method": tree_method}
    model = daskboost.train(X, y, n_estimators=2, split_shrinkage=20, **options)

    def add_steps(residuals, rows, shrinkage, depth, out):
        def gain(side):
            parts = residuals[rows & side], residuals[rows & ~side]
            return sum(len(part) * (part.mean() - residuals[rows].mean()) ** 2 for part in parts)

        best = max((x > 0 for x in X.T if np.ptp(x[rows])), key=gain)
        trust = gain(best) / (gain(best) + shrinkage * residuals.var()) * rows.sum() / (rows.sum() + 3 * shrinkage)
        for side in rows & best, rows & ~best:
            out[side] += trust * (residuals[side].mean() - residuals[rows].mean())
            if depth > 1:
                add_steps(residuals, side, shrinkage, depth - 1, out)

    expected = np.full(len(y), y.mean())
    for _ in range(2):
        residuals = y - expected
        steps = np.full(len(y), residuals.mean())
        add_steps(residuals, np.ones(len(y), bool), 20 * residuals.std() / y.std(), 2, steps)
        expected += 0.5 * steps
    np.testing.assert_allclose(model.predict(X), expected, atol=1e-5)


def test_shrunk_trees_keep_to_monotone_constraints_and_max_delta_step():
    X, y = table()
    model = daskboost.train(X, y, monotone_constraints={1: 1, 2: -1}, max_delta_step=0.3, n_estimators=40)
    assert model.options["split_shrinkage"] > 0
    for column, sign in (1, 1), (2, -1):
        grid = np.repeat(X[:100], 200, axis=0)
        grid[:, column] = np.tile(np.linspace(-4, 4, 200), 100)
        assert (sign * np.diff(model.predict(grid).reshape(100, 200)) >= -1e-6).all()
    assert np.abs(model.predict(X, n_rounds=1) - y.mean()).max() <= 0.3 * model.options["learning_rate"] + 1e-6


def test_the_first_rounds_do_not_depend_on_how_many_follow():
    X, y = table()
    short, long = (daskboost.train(X, y, n_estimators=n) for n in (5, 50))
    np.testing.assert_array_equal(long.predict(X, n_rounds=5), short.predict(X))


def test_the_sample_of_gradients_does_not_depend_on_the_layout():
    X, y = table(300_000, 3)
    options = {"n_estimators": 4, "categorical_features": [2]}
    whole = daskboost.train(X, y, n_jobs=1, **options)
    chunked = daskboost.train(da.from_array(X, (41_111, 3)), y, n_jobs=2, memory_limit="40MB", **options)
    np.testing.assert_array_equal(chunked.predict(X[:5000]), whole.predict(X[:5000]))


def test_a_resumed_fit_shrinks_as_an_unbroken_one(tmp_path):
    X, y = table()
    daskboost.train(X, y, n_estimators=10, checkpoint_dir=tmp_path, callbacks=[lambda progress: progress.round == 4])
    resumed = daskboost.train(X, y, n_estimators=10, checkpoint_dir=tmp_path)
    np.testing.assert_array_equal(resumed.predict(X), daskboost.train(X, y, n_estimators=10).predict(X))


@pytest.mark.parametrize("objective", ["reg:squarederror", "reg:absoluteerror", "reg:quantileerror", "reg:tweedie"])
@pytest.mark.parametrize("factor", [2.0**-20, 2.0**20])
def test_predictions_scale_with_the_labels(objective, factor):
    X, y = table()
    y = np.exp(y / 2)
    options = {"objective": objective, "n_estimators": 5, "categorical_features": [7]}
    scaled = daskboost.train(X, y * factor, **options).predict(X) / factor
    assert np.median(np.abs(scaled / daskboost.train(X, y, **options).predict(X) - 1)) < 1e-4


@pytest.mark.parametrize("level", [0.05, 0.1, 0.5, 0.9])
@pytest.mark.parametrize("n_rows", [3000, 15_000])
def test_quantiles_cover_their_level_on_new_rows(n_rows, level):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(n_rows + 50_000, 8))
    y = X[:, 0] * X[:, 1] + np.sin(2 * X[:, 2]) + np.exp(X[:, 3] / 3) * rng.exponential(size=len(X))
    model = daskboost.train(X[:n_rows], y[:n_rows], objective="reg:quantileerror", quantile_alpha=level)
    assert abs(np.mean(y[n_rows:] <= model.predict(X[n_rows:])) - level) < 0.02


@pytest.mark.parametrize("weight", [2.0**-20, 2.0**20])
def test_equal_weights_of_any_size_change_nothing(weight):
    X, y = table()
    options = {"objective": "binary:logistic", "n_estimators": 5, "categorical_features": [7]}
    weighted = daskboost.train(X, y > 0, sample_weight=np.full(len(y), weight), **options)
    assert np.median(np.abs(weighted.predict(X) - daskboost.train(X, y > 0, **options).predict(X))) < 1e-4


@pytest.mark.parametrize("n_rows", [10, 100, 300])
@pytest.mark.parametrize("objective", ["reg:squarederror", "binary:logistic"])
def test_a_few_rows_are_learnt(n_rows, objective):
    X = np.arange(n_rows, dtype=float)[:, None]
    y = X[:, 0] >= 0.8 * n_rows
    assert np.abs(daskboost.train(X, y, objective=objective).predict(X) - y).max() < 0.3


def test_labels_of_pure_noise_are_hardly_fitted():
    X, _ = table(4000)
    y = np.random.default_rng(1).normal(size=len(X))
    assert daskboost.train(X[:2000], y[:2000]).predict(X[2000:]).std() < 0.25


@pytest.mark.parametrize("period", [2, 3, 4, 5, 6])
def test_the_noise_is_measured_whatever_pattern_the_rows_have(period):
    n_rows, rng = 20_000 * period, np.random.default_rng(0)
    pairs = np.ones((1, n_rows, 2), np.float32)
    pairs[0, :, 0] = rng.normal(size=n_rows) * (np.arange(n_rows) % period == 0)
    assert stride_for(n_rows) == period
    for key in range(period):
        whole = Moments.of(pairs, 0, period, key)
        assert whole.dispersion == pytest.approx(pairs[0, :, 0].var(), rel=0.1)
        parts = Moments.of(pairs[:, :1001], 0, period, key), Moments.of(pairs[:, 1001:], 1001, period, key)
        assert Moments.plus(*parts) == whole


def test_the_recorded_gain_is_that_of_the_step_taken():
    X, y = table(400)
    model = daskboost.train(X, y, n_estimators=1, max_depth=3, split_shrinkage=20, reg_lambda=0, learning_rate=1)
    nodes = model.rounds[0].trees[0].nodes
    for split in nodes[nodes["left"] >= 0]:
        children = nodes[split["left"] : split["left"] + 2]
        assert split["gain"] == pytest.approx(children["cover"] @ (children["value"] - split["value"]) ** 2)


def test_columns_of_noise_get_no_more_of_the_gain_than_of_the_contributions():
    X, y = table()
    model = daskboost.train(X, y)
    gains, effects = model.feature_importance("gain"), np.abs(model.predict(X[:200], output="contributions")[:, :-1])
    assert gains[2:7].sum() / gains.sum() < effects[:, 2:7].sum() / effects.sum()
