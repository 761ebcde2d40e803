"""Line search, the optimisers, smoothing, dropout and the random start."""

import math

import numpy as np
import pytest
import scipy.optimize
import scipy.stats

import daskboost
from daskboost.boosting.leaf_values import PHI, minimize
from tests.boosting.support import classes_of, fit
from tests.reference import Learner, coarse_table

LEARNER = {"max_depth": 2, "min_child_samples": 20, "reg_lambda": 30.0}
OPTIMIZERS = [
    {},
    {"line_search": True, "line_search_steps": 3, "max_tree_output": 0.8},
    {"optimizer": "accelerated", "random_start": True},
    {"optimizer": "conjugate", "subsample": 0.7, "smoothing": 0.3},
    {"dropout_rate": 0.4, "subsample": 0.7},
    {"dropout_rate": 0.4, "line_search": True},
]


def fasttree_search(f, first, least=0.0, n_sections=0):
    """The published procedure, one size at a time."""
    low, middle = first / PHI, first
    if f(low) < f(middle):
        while f(low) < f(middle):
            high, middle, low = middle, low, low / PHI
            if high <= least:
                return least
    else:
        high = first * PHI
        while f(high) < f(middle):
            low, middle, high = middle, high, high * PHI
    right = low + (high - low) / PHI
    for _ in range(n_sections):
        if f(right) < f(middle):
            low, middle = middle, right
            right = low + (high - low) / PHI
        elif f(right) > f(middle):
            high, right = right, middle
            if high <= least:
                return least
            middle = high - (high - low) / PHI
    return max(least, right if n_sections and f(right) < f(middle) else middle)


def test_line_search_follows_the_published_procedure():
    rng = np.random.default_rng(0)
    for _ in range(300):
        best, first, n_sections = *np.exp(rng.normal(0, 2, 2)), rng.integers(6)
        least = rng.choice([0, first * rng.random()])

        def f(size, best=best):
            return size / best - math.log(size)

        found = minimize(lambda sizes: list(map(f, sizes)), first, least, n_sections)
        assert found == pytest.approx(fasttree_search(f, first, least, n_sections))


def test_line_search_measures_several_sizes_in_a_pass_and_always_ends():
    passes = []
    found = minimize(lambda sizes: passes.append(sizes) or [-size for size in sizes], 1.0, 0.0, 0)
    assert found == pytest.approx(PHI**64)
    assert len(passes) <= 23


def test_line_search_backs_away_from_an_infinite_loss():
    found = minimize(lambda sizes: [(s - 0.01) ** 2 if s < 0.02 else math.inf for s in sizes], 1.0, 0.0, 10)
    assert found == pytest.approx(0.01, rel=0.01)


@pytest.mark.parametrize("objective", ["reg:squarederror", "binary:logistic", "count:poisson"])
def test_line_search_minimises_the_weighted_loss_along_the_newton_tree(objective):
    X, y = coarse_table(0)
    weights = np.random.default_rng(0).uniform(0.1, 3, len(y))
    y, base, loss = {
        "reg:squarederror": (y, 0, lambda y, s: (s - y) ** 2),
        "binary:logistic": (y > 0, 0.5, lambda y, s: np.logaddexp(0, s) - y * s),
        "count:poisson": (np.abs(y).round(), 1, lambda y, s: np.exp(s) - y * s),
    }[objective]
    options = LEARNER | {"objective": objective, "base_score": base, "n_estimators": 1, "sample_weight": weights}
    newton = fit(X, y, **options, learning_rate=1).predict(X, output="margin")
    best = scipy.optimize.minimize_scalar(lambda size: weights @ loss(y, size * newton)).x

    searched = fit(X, y, **options, line_search=True, line_search_steps=30)
    np.testing.assert_allclose(searched.predict(X, output="margin"), best * newton, rtol=1e-3)
    floored = fit(X, y, **options, line_search=True, min_step_size=5 * best)
    np.testing.assert_allclose(floored.predict(X, output="margin"), 5 * best * newton)


def test_line_search_raises_ndcg():
    X, y = coarse_table(0)
    options = {"objective": "rank:ndcg", "qid": np.arange(400) // 20, "eval_metric": "ndcg", "min_child_weight": 0.01}
    model = fit(X, classes_of(y, 4), **options, line_search=True, line_search_steps=4, n_estimators=8)
    assert model.history["train"]["ndcg"][-1] > model.history["train"]["ndcg"][0] + 0.03


@pytest.mark.parametrize("optimizer", ["gradient", "accelerated", "conjugate"])
def test_optimizers_follow_their_recurrences(optimizer):
    X, y = coarse_table(1)
    weights = np.random.default_rng(0).uniform(0.5, 2, len(y))
    least = 2.0 * (optimizer == "conjugate")  # Under squared error, beta is positive only after an overshoot.
    options = {"optimizer": optimizer, "line_search": True, "line_search_steps": 1, "min_step_size": least}
    model = fit(X, y, sample_weight=weights, n_estimators=16, base_score=0, **LEARNER, **options)

    margins = ahead = direction = np.zeros(len(y))
    size, previous, betas, since_restart, n_restarts = max(1.0, least), None, [0], 0, 0
    for k in range(1, 17):
        gradients = weights * (ahead - y)
        if optimizer == "conjugate" and k > 1:
            betas.append(max(0, gradients @ (gradients - previous) / (previous @ previous)))
        direction, previous = gradients + betas[-1] * direction, gradients
        tree = Learner(learning_rate=1, **LEARNER).tree(X, direction, weights)
        size = fasttree_search(lambda a, s=ahead, t=tree: weights @ (s + a * t - y) ** 2, size, least, 1)
        moved = ahead + size * tree
        has_risen = weights @ (moved - y) ** 2 > weights @ (margins - y) ** 2
        since_restart, n_restarts = 1 if has_risen else since_restart + 1, n_restarts + has_risen
        momentum = (optimizer == "accelerated") * (since_restart - 1) / (since_restart + 2)
        margins, ahead = moved, moved + momentum * (moved - margins)
        np.testing.assert_allclose(model.predict(X, n_rounds=k), margins, atol=1e-5)
    assert (max(betas) > 0) == (optimizer == "conjugate")
    assert n_restarts or optimizer != "accelerated"


@pytest.mark.parametrize("objective", ["reg:squarederror", "binary:logistic", "multi:softprob"])
def test_accelerated_descent_keeps_descending(objective):
    X, y = coarse_table(1, n_rows=2000)
    y = y if objective == "reg:squarederror" else classes_of(y, 2 + (objective == "multi:softprob"))
    model = fit(X, y, objective=objective, optimizer="accelerated", max_depth=2, n_estimators=100, eval_set=[(X, y)])
    (losses,) = model.history["valid_0"].values()
    assert losses[-1] < min(losses[:50])


def test_uphill_rounds_do_not_end_learning():
    X, y = coarse_table(0)
    signs = iter([1, -1, -1, -1, 1])

    def wayward(y_true, margin):
        return next(signs) * (margin - y_true), np.ones(len(margin))

    model = fit(X, y, objective=wayward, eval_metric="rmse", line_search=True, n_estimators=5, n_jobs=1)
    losses = model.history["train"]["rmse"]
    assert losses[3] == pytest.approx(losses[0])
    assert losses[4] < 0.99 * losses[3]


def test_dropout_follows_dart():
    X, y = coarse_table(1)
    model = fit(X, y, **LEARNER, dropout_rate=0.4, base_score=0, n_estimators=8)
    trees = []
    for finished in model.rounds:
        k = len(finished.dropped)
        margins = sum((tree for i, tree in enumerate(trees) if i not in finished.dropped), np.zeros(len(y)))
        trees = [tree * k / (k + 1) if i in finished.dropped else tree for i, tree in enumerate(trees)]
        trees.append(Learner(**LEARNER).tree(X, margins - y, np.ones(len(y))) / (k + 1))
        np.testing.assert_allclose(model.predict(X, n_rounds=len(trees)), sum(trees), atol=1e-5)


def test_dropout_drops_at_its_rate_and_at_least_one_round():
    X, y = coarse_table(1, n_rows=100)
    often, rarely = (fit(X, y, dropout_rate=rate, max_depth=1, n_estimators=80).rounds for rate in (0.3, 1e-9))
    assert sum(len(finished.dropped) for finished in often) / sum(range(80)) == pytest.approx(0.3, abs=0.03)
    assert [len(finished.dropped) for finished in rarely] == [0] + [1] * 79
    assert np.mean([finished.dropped[0] / k for k, finished in enumerate(rarely) if k]) == pytest.approx(0.5, abs=0.12)


@pytest.mark.parametrize("smoothing", [0.3, 1.0])
def test_smoothing_blends_leaves_with_their_ancestors(smoothing):
    X, y = coarse_table(0)
    nodes = fit(X, y, n_estimators=1).rounds[0].trees[0].nodes

    def mean(index):
        left = nodes["left"][index]
        return nodes["value"][index] if left < 0 else np.average([mean(left), mean(left + 1)], weights=counts(left))

    def counts(left):
        return nodes["count"][left : left + 2]

    expected = {0: mean(0)}
    for parent in np.flatnonzero(nodes["left"] >= 0):
        for child in nodes["left"][parent] + np.arange(2):
            expected[child] = (1 - smoothing) * mean(child) + smoothing * expected[parent]
    model = fit(X, y, n_estimators=1, smoothing=smoothing)
    leaves = model.predict(X, output="leaf")[:, 0]
    np.testing.assert_allclose(model.predict(X), model.base_margin + [expected[leaf] for leaf in leaves], atol=1e-12)


def test_only_the_first_round_sees_the_random_start():
    X, y = coarse_table(0, n_rows=2000)
    seen = []

    def squared_error(y_true, margin):
        seen.append(margin)
        return margin - y_true, np.ones(len(margin))

    model = fit(X, y, objective=squared_error, random_start=True, n_estimators=2, n_jobs=1)
    assert scipy.stats.kstest(seen[0], "uniform", (0, 10)).pvalue > 0.001
    np.testing.assert_array_equal(seen[1], model.predict(X, n_rounds=1))


@pytest.mark.filterwarnings("ignore:.*found no split")
@pytest.mark.parametrize("case", ["regression", "multiclass", "continued", "empty rounds"])
@pytest.mark.parametrize("setting", OPTIMIZERS, ids=str)
def test_tracked_margins_are_the_predictions_of_the_model_cut_back_saved_and_loaded(setting, case, tmp_path):
    X, y = coarse_table(0, n_rows=600)
    options = {"n_estimators": 8} | setting
    if case == "multiclass":
        y, options["objective"] = classes_of(y, 3), "multi:softprob"
    if case == "continued":
        options["init_model"] = fit(X[:300], y[:300], **options)
    if case == "empty rounds":
        X[:, 3:], options["colsample_bytree"], options["n_estimators"] = 0, 0.2, 12
    seen = []

    def capture(y_true, y_pred):
        seen.append(y_pred)
        return 0.0

    sets = [(X[:400], y[:400]), (X[400:], y[400:])]
    fit(*sets[0], **options, eval_metric=capture)
    fit(*sets[0], **options, eval_metric=capture, eval_set=sets[1:]).save(tmp_path / "model.json")
    model, n_rounds = daskboost.load(tmp_path / "model.json"), options["n_estimators"]

    assert len(seen) == 2 * n_rounds
    assert (case == "empty rounds") <= any(len(finished.trees[0].nodes) == 1 for finished in model.rounds[1:])
    for position, tracked in enumerate(seen):
        kept = model.n_rounds - n_rounds + position % n_rounds + 1
        np.testing.assert_allclose(model.predict(sets[position // n_rounds][0], n_rounds=kept), tracked, atol=1e-11)


@pytest.mark.parametrize("setting", OPTIMIZERS, ids=str)
def test_a_pruned_model_is_the_one_that_was_measured(setting):
    X, y = coarse_table(0, n_rows=300)
    options = setting | {"max_depth": 8, "n_estimators": 40, "eval_set": [(X[150:], y[150:])]}
    y[:150] += np.random.default_rng(0).normal(0, 2, 150)  # So that every optimiser overfits.
    model = fit(X[:150], y[:150], **options, pruning="best")
    losses = model.history["valid_0"]["rmse"]
    assert model.n_rounds == np.argmin(losses) + 1 < 40
    assert np.sqrt(np.mean((model.predict(X[150:]) - y[150:]) ** 2)) == pytest.approx(min(losses), rel=1e-12)
