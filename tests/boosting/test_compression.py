import numpy as np
import pytest

from daskboost.boosting.compression import lasso
from tests.boosting.support import classes_of, fit
from tests.reference import coarse_table


def glmnet(columns, budget):
    """FastTree's path of coordinate descents, run to a finer tolerance."""
    centred = columns - columns.mean(axis=0)
    norms, target = np.linalg.norm(centred, axis=0), centred.sum(axis=1)
    x, t = centred / norms, target / np.linalg.norm(target)
    gram, products, b, fit_before = x.T @ x, x.T @ t, np.zeros(len(norms)), 0
    for step, penalty in enumerate(np.abs(products).max() * np.geomspace(1, 1e-4, 100), 1):
        before, last = b.copy(), b + 1
        while np.abs(b - last).max() > 1e-6:
            last = b.copy()
            for j in range(len(b)):
                u = b[j] + products[j] - gram[j] @ b
                b[j] = np.sign(u) * max(abs(u) - penalty, 0)
        if np.count_nonzero(b) > budget:
            b = before
            break
        r2 = 1 - np.sum((t - x @ b) ** 2)
        if step >= 5 and (r2 > 0.999 or r2 - fit_before < 1e-5 * r2):
            break
        fit_before = r2
    weights = b * np.linalg.norm(target) / norms
    return weights, columns.mean(axis=0) @ (1 - weights)


@pytest.mark.parametrize("budget", [None, 6])
@pytest.mark.parametrize("setting", [{}, {"optimizer": "accelerated"}], ids=str)
def test_compression_is_a_lasso_of_the_trees_on_their_own_sum(setting, budget):
    X, y = coarse_table(0)
    options = {"n_estimators": 14, "max_depth": 4, "base_score": 0} | setting
    whole = fit(X, y, **options)
    leaves = whole.predict(X, output="leaf")
    trees = np.transpose([r.trees[0].nodes["value"][leaf] for r, leaf in zip(whole.rounds, leaves.T, strict=True)])
    columns = trees * np.linalg.lstsq(trees, whole.predict(X))[0]  # The multipliers of momentum.
    weights, intercept = glmnet(columns, budget or 14)

    model = fit(X, y, **options, compress_ensemble=True, max_compressed_trees=budget)
    assert model.n_trees == np.count_nonzero(weights) <= (budget or 14)
    np.testing.assert_allclose(model.predict(X), columns @ weights + intercept, atol=0.002)


@pytest.mark.parametrize("dropout_rate", [0, 0.2])
def test_each_class_is_compressed_by_itself(dropout_rate):
    X, y = coarse_table(0)
    options = {"objective": "multi:softprob", "n_estimators": 40, "max_depth": 1, "learning_rate": 0.05}
    options["dropout_rate"] = dropout_rate
    whole, model = (fit(X, classes_of(y, 3), **options, compress_ensemble=on) for on in (False, True))
    before, after = whole.predict(X, output="margin"), model.predict(X, output="margin")
    assert model.n_trees < 0.7 * whole.n_trees
    assert np.all(np.mean((after - before) ** 2, axis=0) < 0.001 * before.var(axis=0))


def test_compression_leaves_an_initial_model_alone_and_stops_at_the_chosen_round():
    X, y = coarse_table(0, n_rows=600)
    first = fit(X[:300], y[:300], optimizer="accelerated", max_depth=1)
    options = {"init_model": first, "n_estimators": 60, "eval_set": [(X[300:], y[300:])], "pruning": "best"}
    pruned, model = (fit(X[:300], y[:300], **options, compress_ensemble=on) for on in (False, True))
    np.testing.assert_array_equal(model.predict(X, n_rounds=3), first.predict(X))
    assert model.n_rounds <= pruned.n_rounds < 63
    assert np.mean((model.predict(X[:300]) - pruned.predict(X[:300])) ** 2) < 0.001 * y.var()


def test_compression_keeps_a_model_monotone():
    X, y = coarse_table(0, missing=0)
    model = fit(X, y, n_estimators=40, monotone_constraints={2: 1}, compress_ensemble=True)
    along = [model.predict(np.where(np.arange(5) == 2, value, X)) for value in range(-9, 10)]
    assert np.diff(along, axis=0).min() >= -1e-12


def test_the_intercept_survives_when_no_tree_fits_the_budget():
    X = np.tile([[0.0, 0.0], [0.0, 1.0], [1.0, 0.0], [1.0, 1.0]], (25, 1))
    options = {"n_estimators": 2, "max_depth": 1, "learning_rate": 1, "reg_lambda": 0, "base_score": 0}
    model = fit(X, 10 + X.sum(axis=1), **options, compress_ensemble=True, max_compressed_trees=1)
    assert model.n_trees <= 1
    assert model.predict(X).mean() == pytest.approx(11)


def test_trees_that_cancel_or_are_constant_become_the_intercept():
    x = np.arange(8.0)
    columns = np.c_[x, 1 - x, np.full(8, 2.0)]
    weights, intercept = lasso(columns.copy(), None, False)
    np.testing.assert_allclose(columns @ weights + intercept, 3)


def test_the_sample_of_rows_does_not_depend_on_the_layout():
    X, y = coarse_table(0, n_rows=6000)
    options = {"n_estimators": 10, "compress_ensemble": True, "max_compressed_trees": 6}
    assert fit(X, y, **options, n_jobs=1).to_bytes() == fit(X, y, **options, memory_limit="200kB").to_bytes()
