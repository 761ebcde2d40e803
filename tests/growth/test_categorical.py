"""Categorical splits, against small implementations in plain NumPy."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest

import daskboost

# With these, one tree's leaves are the mean labels of its two sides.
STUMP = {"n_estimators": 1, "learning_rate": 1, "max_depth": 1, "reg_lambda": 0, "min_child_weight": 0, "base_score": 0}
STUMP |= {"defaults": "plain"}


def levels_and_labels(seed, n_rows, n_levels, effect_size=1.0):
    """Levels of very different sizes, of which -1 is missing, and labels that float32 holds exactly."""
    rng = np.random.default_rng(seed)
    levels = rng.choice(n_levels, n_rows, p=rng.dirichlet(np.full(n_levels, 0.8))) - 1
    y = effect_size * rng.normal(size=n_levels)[levels] + rng.normal(size=n_rows)
    return levels, y.astype(np.float32).astype(np.float64)


def as_table(levels):
    return np.where(levels < 0, np.nan, levels)[:, None]


def fit(levels, y, **options):
    return daskboost.train(as_table(levels), y, categorical_features=[0], **STUMP | options)


def gain(y, right):
    return y[right].sum() ** 2 / right.sum() + y[~right].sum() ** 2 / (~right).sum() - y.sum() ** 2 / len(y)


def bundles(counts, bundling, least):
    """Lists of levels, in the order in which they are complete."""
    large, small = [[level] for level in counts if counts[level] >= least], [k for k in counts if counts[k] < least]
    if bundling != "adjacent":
        return large + ([small] if bundling == "aggregate" and small else [])
    units, pending = [], []
    for level, count in counts.items():
        if count >= least:
            units.append([level])
            units[max(len(units) - 2, 0)] += pending
            pending = []
        else:
            pending.append(level)
            if sum(map(counts.get, pending)) >= least:
                units, pending = [*units, pending], []
    return units


def fasttree_candidates(
    levels,
    y,
    min_child_samples=1,
    max_cat_threshold=64,
    max_cat_to_onehot=4,
    max_cat_groups=64,
    cat_bias=0,
    cat_bundling="none",
    min_cat_samples=100,
    min_cat_fraction=0.001,
):
    """The sets of levels that FastTree tries, from both ends of the order."""
    counts = dict(zip(*np.unique(levels, return_counts=True), strict=True))
    if len(y) <= 100 or len(counts.keys() - {-1}) < max_cat_to_onehot:
        yield from ([level] for level in counts)
        return
    least = min_child_samples if cat_bundling == "none" else max(min_cat_samples, min_cat_fraction * len(y))
    units = bundles(counts, cat_bundling, least)
    units.sort(key=lambda unit: y[np.isin(levels, unit)].sum() / (np.isin(levels, unit).sum() + cat_bias))
    for order in units, units[::-1]:
        moved, quota, groups_left, n_tried = [], len(y) // max_cat_groups, max_cat_groups - 1, 0
        for unit in order:
            if len(moved) >= max_cat_threshold:
                break
            moved = moved + unit
            n_right = sum(map(counts.get, moved))
            if cat_bundling == "none":
                if n_right < min_child_samples or n_right - n_tried < quota:
                    continue
                n_tried, quota = n_right, (len(y) - n_right) // (groups_left - 1) if groups_left > 1 else 0
                groups_left -= 1
            yield moved


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"max_cat_threshold": 3},
        {"max_cat_groups": 4},
        {"max_cat_groups": 1000, "max_cat_threshold": 1000},
        {"max_cat_to_onehot": 1000},
        {"cat_bias": 30, "max_cat_threshold": 10},
        {"min_child_samples": 25},
        {"cat_bundling": "aggregate", "min_cat_samples": 20},
        {"cat_bundling": "aggregate", "min_cat_samples": 0, "min_cat_fraction": 0.01, "max_cat_threshold": 8},
        {"cat_bundling": "adjacent", "min_cat_samples": 40},
        {"cat_bundling": "adjacent", "min_cat_samples": 15, "max_cat_threshold": 12, "cat_bias": 5},
    ],
    ids=str,
)
def test_sorted_splits_are_those_of_fasttree(options):
    for seed, (n_rows, n_levels) in enumerate([(3000, 200), (2000, 30), (1500, 90), (600, 4), (100, 3)]):
        levels, y = levels_and_labels(seed, n_rows, n_levels)
        sides = [np.isin(levels, moved) for moved in fasttree_candidates(levels, y, **options)]
        allowed = [right for right in sides if min(right.sum(), (~right).sum()) >= options.get("min_child_samples", 1)]
        right = max(allowed, key=lambda right: gain(y, right))
        predictions = fit(levels, y, cat_split="sorted", **options).predict(as_table(levels))
        np.testing.assert_allclose(predictions, np.where(right, y[right].mean(), y[~right].mean()), atol=1e-5)


def likeliest_effects(levels, y):
    """Each level's weight and effect in a random-effects model of y, whose variance stands for the noise."""
    counts, sums = np.bincount(levels), np.bincount(levels, y - y.mean())
    weights = counts * (1 - counts / len(y))
    importance = 1 / (weights + 5)
    of_lone_rows = ((sums[counts == 1] ** 2).sum() + 5 * y.var()) / (weights[counts == 1].sum() + 5)
    spread, noise = importance @ sums**2, max(y.var(), of_lone_rows) * (importance @ weights) * (1 - 5 / len(counts))
    variance = (spread - noise) / (importance @ weights**2)
    return weights, sums / (weights + noise / (importance @ weights) / variance)


@pytest.mark.parametrize("seed", range(4))
def test_shrunk_splits_follow_the_likeliest_effects(seed):
    levels, y = levels_and_labels(seed, 6000, 600, effect_size=0.6)
    codes = np.unique(levels, return_inverse=True)[1]
    weights, effects = likeliest_effects(codes, y)

    def reliability(is_high):
        expected = weights * effects
        rows = is_high[codes]
        return (expected[is_high].sum() - rows.mean() * expected.sum()) / (y - y.mean())[rows].sum()

    def expected_gain(is_high):
        return gain(y, is_high[codes]) * min(reliability(is_high), 1) ** 2

    predictions = fit(levels, y).predict(as_table(levels))
    rows = predictions > y.mean()
    is_high = np.bincount(codes, rows) > 0
    assert effects[is_high].min() > effects[~is_high].max()
    assert expected_gain(is_high) > 0.99 * max(expected_gain(effects >= least) for least in np.unique(effects)[1:])
    steps = np.where(rows, y[rows].mean(), y[~rows].mean()) - y.mean()
    np.testing.assert_allclose(predictions, y.mean() + reliability(is_high) * steps, atol=1e-5)


@pytest.mark.parametrize("seed", range(4))
def test_a_few_levels_get_the_best_of_all_sets_and_a_full_step(seed):
    levels, y = levels_and_labels(seed, 2000, 5)
    right = max(((subset >> (levels + 1)) & 1 == 1 for subset in range(1, 16)), key=lambda right: gain(y, right))
    predictions = fit(levels, y).predict(as_table(levels))
    np.testing.assert_allclose(predictions, np.where(right, y[right].mean(), y[~right].mean()), atol=1e-5)


def test_a_shrunk_step_is_as_long_as_new_rows_bear_out():
    levels, y = levels_and_labels(0, 40_000, 4000, effect_size=0.4)
    slopes = {}
    for method, options in {"shrunk": {}, "sorted": {"max_cat_threshold": 4000}}.items():
        model = fit(levels[:20_000], y[:20_000], **options)
        assert model.options["cat_split"] == method
        slopes[method] = np.polyfit(model.predict(as_table(levels[20_000:])), y[20_000:], 1)[0]
    assert slopes["shrunk"] == pytest.approx(1, abs=0.15)
    assert slopes["sorted"] < 0.6


@pytest.mark.parametrize("objective", ["reg:squarederror", "binary:logistic"])
def test_a_column_of_noise_with_thousands_of_levels_costs_almost_nothing(objective):
    rng = np.random.default_rng(0)
    X = pd.DataFrame(rng.normal(size=(30_000, 3)), columns=list("abc"))
    y = (X["a"] + X["b"] * X["c"] + rng.logistic(size=len(X)) > 0).to_numpy(float)

    def held_out_loss(X):
        model = daskboost.train(X[:15_000], y[:15_000], objective=objective)
        return np.mean((model.predict(X[15_000:]) - y[15_000:]) ** 2)

    assert held_out_loss(X.assign(noise=pd.Categorical(rng.integers(3000, size=len(X))))) < 1.005 * held_out_loss(X)


def test_a_column_of_noise_is_not_mistaken_for_signal_where_labels_are_noisier():
    rng = np.random.default_rng(0)
    X = np.column_stack([rng.normal(size=30_000), rng.integers(3000, size=30_000)])
    y = 3 * X[:, 0] + np.exp(0.7 * X[:, 0]) * rng.normal(size=len(X))

    def held_out_loss(X, **options):
        return np.mean((daskboost.train(X[:15_000], y[:15_000], **options).predict(X[15_000:]) - y[15_000:]) ** 2)

    assert held_out_loss(X, categorical_features=[1]) < 1.02 * held_out_loss(X[:, :1])


def test_labels_that_depend_on_a_thousand_levels_alone_are_learnt_from_any_start():
    rng = np.random.default_rng(0)
    levels, effects = rng.integers(1000, size=8000), rng.normal(size=1000)
    y = 1000 + effects[levels]
    model = daskboost.train(as_table(levels), y, categorical_features=[0], base_score=0, reg_lambda=0)
    assert np.sqrt(np.mean((model.predict(as_table(levels)) - y) ** 2)) < 0.02


def test_an_unseen_level_goes_with_those_of_least_effect():
    levels = np.repeat(np.arange(10), 50)
    for sign in 1, -1:
        model = fit(levels, sign * 10.0 * (levels < 2))
        assert model.predict(np.array([[99.0]])) == pytest.approx(model.predict(np.array([[5.0]])))


def test_options_of_sorted_splits_are_refused_with_shrunk_ones():
    with pytest.raises(ValueError, match="max_cat_threshold=64 would be ignored"):
        fit(*levels_and_labels(0, 100, 5), cat_split="shrunk", max_cat_threshold=64)


def test_deep_trees_on_many_levels_keep_to_the_budget():
    rng = np.random.default_rng(0)
    X = np.column_stack([rng.integers(8000, size=60_000), rng.normal(size=(60_000, 2))])
    y = rng.normal(size=8000)[X[:, 0].astype(int)] * X[:, 1] + rng.normal(size=len(X))
    data, options = (
        daskboost.Dataset(X, y, categorical_features=[0]),
        {"defaults": "plain", "max_depth": 18, "n_estimators": 1},
    )
    expected = daskboost.train(data, **options)
    tracemalloc.start()
    try:
        model = daskboost.train(data, **options, memory_limit="32MB")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert len(model.rounds[0].trees[0].nodes) > 5000  # Room for every code in each would take 80 MB.
    assert peak < 32e6 and model.to_bytes() == expected.to_bytes()
