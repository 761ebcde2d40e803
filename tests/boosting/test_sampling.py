"""Trees from a copied sample: its size, its lack of bias, and that nothing but the seed decides it."""

import numpy as np
import pytest
from scipy.special import expit
from sklearn.metrics import log_loss

import daskboost
from daskboost.boosting import sampling

WEIGHTED = {"sampling_method": "gradient_based"}
BINARY = {"objective": "binary:logistic"}


def table(n_rows, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n_rows, 6))
    return X, X[:, 0] * X[:, 1] + np.sin(2 * X[:, 2]), rng


def roots(model, field):
    return np.array([finished.trees[0].nodes[field][0] for finished in model.rounds])


def trees_of(model):
    return [tree.nodes.tolist() for finished in model.rounds for tree in finished.trees]


@pytest.mark.parametrize("subsample", [0.02, 0.3, 0.9])
@pytest.mark.parametrize("noise", ["normal", "standard_cauchy"])
def test_a_sample_has_the_share_of_rows_that_was_asked_for(subsample, noise):
    X, signal, rng = table(50_000)
    weights = rng.integers(3, size=len(X))
    options = {"sample_weight": weights, "subsample": subsample, "subsample_freq": 3, "n_estimators": 9}
    counts = roots(daskboost.train(X, signal + getattr(rng, noise)(size=len(X)), **WEIGHTED, **options), "count")
    np.testing.assert_allclose(counts, subsample * np.count_nonzero(weights), rtol=0.15)
    assert [len(set(shared)) for shared in counts.reshape(3, 3)] == [1, 1, 1]
    assert len(set(counts)) == 3


def test_sums_are_unbiased_and_vary_less_than_under_uniform_sampling():
    rng = np.random.default_rng(0)
    X, y = rng.integers(2, size=(20_000, 1)), rng.lognormal(sigma=1.5, size=20_000)
    y += 3 * X[:, 0]
    stump = {
        "defaults": "plain",
        "max_depth": 1,
        "n_estimators": 1,
        "learning_rate": 1,
        "reg_lambda": 0,
        "subsample": 0.05,
    }

    def estimates(**options):
        models = [daskboost.train(X, y, **stump, **options, random_state=seed) for seed in range(60)]
        return np.array([[*model.predict([[0], [1]]), roots(model, "cover")[0]] for model in models])

    weighted, truth = estimates(**WEIGHTED), [y[X[:, 0] == 0].mean(), y[X[:, 0] == 1].mean(), len(y)]
    assert (abs(weighted.mean(axis=0) - truth) < 3.5 * weighted.std(axis=0) / 60**0.5).all()
    assert (weighted.std(axis=0)[:2] < 0.6 * estimates().std(axis=0)[:2]).all()


def test_a_copied_uniform_sample_gives_the_trees_of_one_that_is_marked_in_place(monkeypatch):
    X, signal, _ = table(9000)
    options = {"defaults": "plain", "subsample": 0.2, "max_depth": 5, "n_estimators": 5}
    in_place = daskboost.train(X, signal, **options)
    monkeypatch.setattr(sampling, "_LEAST_COPIED_FROM", 0)
    copied = daskboost.train(X, signal, **options)
    assert (roots(copied, "count") == roots(in_place, "count")).all()
    np.testing.assert_allclose(copied.predict(X), in_place.predict(X), atol=1e-6)


@pytest.mark.parametrize("max_leaves", [2, 256, 300])
def test_rows_that_lag_catch_up_to_the_models_predictions(max_leaves):
    X, signal, rng = table(20_000)
    X[:, 3], X[:, 4:] = rng.integers(40, size=len(X)), X[:, 4:] > 0  # Categories, and flags that are bundled.
    X[rng.random(X.shape) < 0.05] = np.nan
    y = signal + np.nan_to_num(np.cos(X[:, 3]) + X[:, 4] * X[:, 5], nan=-1)
    options = {"subsample": 0.3, "subsample_freq": 4, "n_estimators": 9, "max_leaves": max_leaves, "learning_rate": 0.5}
    options |= WEIGHTED | {"categorical_features": [3]}
    watched = daskboost.train(X, y, **options, eval_metric="rmse")  # Its rows catch up after every round.
    errors = [np.sqrt(np.mean((watched.predict(X, n_rounds=n) - y) ** 2)) for n in range(1, 10)]
    np.testing.assert_allclose(watched.history["train"]["rmse"], errors, rtol=1e-9)
    assert trees_of(daskboost.train(X, y, **options)) == trees_of(watched)


def squared(y, margin):
    return margin - y, np.ones(len(y))


POSITIVE, CLASSES = lambda signal: np.exp(signal / 2), lambda signal: np.digitize(signal, [-1, 0, 1])
LOSSES = [
    *(({"objective": f"reg:{name}error"}, np.asarray) for name in ("squared", "absolute", "quantile", "pseudohuber")),
    *(({"objective": name}, POSITIVE) for name in ("count:poisson", "reg:gamma", "reg:tweedie")),
    ({"objective": squared}, np.asarray),
    (BINARY, lambda signal: signal > 0),
    ({"objective": "multi:softprob"}, CLASSES),
    ({"objective": "rank:ndcg", "qid": np.arange(8000) // 20, "eval_metric": "rmse"}, CLASSES),
    ({"optimizer": "conjugate"}, np.asarray),
    ({"optimizer": "accelerated"}, np.asarray),
    ({"dropout_rate": 0.1}, np.asarray),
    ({"gain": "first_order"}, np.asarray),
]


@pytest.mark.parametrize(("options", "labels_of"), LOSSES)
def test_every_loss_learns_what_it_does_from_all_rows_under_any_budget(options, labels_of):
    X, signal, _ = table(8000)
    y, options = (
        labels_of(signal),
        options | {"defaults": "plain", "n_estimators": 12, "max_leaves": 24, "verbose": False},
    )
    sampled = daskboost.train(X, y, **options, **WEIGHTED, subsample=0.4, n_jobs=1)
    paged = daskboost.train(X, y, **options, **WEIGHTED, subsample=0.4, n_jobs=3, memory_limit="800kB")
    assert paged.to_bytes() == sampled.to_bytes()
    margins = [model.predict(X, output="margin") for model in (sampled, daskboost.train(X, y, **options))]
    assert np.std(margins[0] - margins[1]) < 0.45 * np.std(margins[1])


def test_rounds_cannot_share_a_sample_if_each_needs_all_rows():
    X, signal, _ = table(100)
    with pytest.raises(ValueError, match=r"line search.*subsample_freq=1"):
        daskboost.train(X, signal, subsample=0.5, subsample_freq=2, line_search=True)
    with pytest.raises(ValueError, match="subsample_freq=2 would be ignored"):
        daskboost.train(X, signal, subsample_freq=2)


@pytest.mark.parametrize("options", [WEIGHTED, {"subsample_freq": 2}])
def test_a_sample_may_be_empty(options):
    X, signal, _ = table(300)
    with pytest.warns(UserWarning, match="found no split"):
        model = daskboost.train(X, signal, **options, subsample=1e-9, n_estimators=3)
    np.testing.assert_allclose(model.predict(X), signal.mean())


def test_a_checkpoint_resumes_within_a_shared_sample(tmp_path):
    X, signal, _ = table(5000)
    options = WEIGHTED | {"subsample": 0.3, "subsample_freq": 4, "n_estimators": 10, "objective": "reg:absoluteerror"}
    daskboost.train(X, signal, **options, checkpoint_dir=tmp_path, callbacks=[lambda progress: progress.round == 6])
    resumed = daskboost.train(X, signal, **options, checkpoint_dir=tmp_path)
    assert resumed.to_bytes() == daskboost.train(X, signal, **options).to_bytes()


def test_large_data_is_sampled_by_default():
    X = np.random.default_rng(0).integers(2, size=(5_000_000, 1), dtype=np.uint8)

    def used(n_rows, **options):
        model = daskboost.train(X[:n_rows], X[:n_rows, 0], n_estimators=1, **BINARY | options)
        return model.options["sampling_method"], model.options["subsample"], round(roots(model, "count")[0] / n_rows, 2)

    assert used(5_000_000) == used(5_000_000, max_depth=2) == ("gradient_based", 0.3, 0.3)
    assert used(5_000_000, subsample=1) == used(5_000_000, defaults="plain") == used(4_400_000) == ("uniform", 1, 1)
    assert used(5_000_000, objective="reg:squarederror") == ("uniform", 1, 1)


class TestWhatIsRareDoesNotSuffer:
    """Sampling as large data gets it by default, on a fifth of these rows, is held against all of them."""

    @staticmethod
    def fits(X, y, **options):
        sampled = WEIGHTED | {"subsample": 0.2, "subsample_freq": 10}
        return [daskboost.train(X, y, n_estimators=30, **options, **rows) for rows in (sampled, {"subsample": 1})]

    def test_a_rare_class(self):
        (X, signal, rng), (X_new, signal_new, _) = table(300_000), table(100_000, seed=1)
        truth = expit(signal_new - 7)
        models = self.fits(X, rng.random(len(X)) < expit(signal - 7), **BINARY)
        labels, weights = np.repeat([1, 0], len(truth)), np.concatenate([truth, 1 - truth])
        sampled, whole = (log_loss(labels, np.tile(m.predict(X_new), 2), sample_weight=weights) for m in models)
        assert sampled < 1.01 * whole

    def test_one_rare_class_among_noisy_ones(self):
        X, _, rng = table(300_000)
        y = np.where(X[:, 0] > 3.2, 3, rng.integers(3, size=len(X)))
        X_new = table(2000, seed=1)[0]
        X_new[:, 0] = 3.5
        sampled, whole = (
            m.predict(X_new)[:, 3].mean() for m in self.fits(X, y, objective="multi:softprob", max_bin=4096)
        )
        assert sampled > 0.95 * whole > 0.5

    def test_rare_categories(self):
        X, signal, rng = table(300_000)
        X[:, 5] = np.where(rng.random(len(X)) < 0.01, rng.integers(3, 23, len(X)), rng.integers(3, size=len(X)))
        effects, is_rare = rng.normal(size=23)[X[:, 5].astype(int)], X[:, 5] >= 3
        models = self.fits(X, signal + effects + rng.normal(size=len(X)), categorical_features=[5])
        sampled, whole = (1 + np.mean((m.predict(X) - signal - effects)[is_rare] ** 2) for m in models)
        assert sampled < 1.02 * whole

    def test_heavy_tails(self):
        (X, signal, rng), (X_new, signal_new, _) = table(300_000), table(100_000, seed=1)
        models = self.fits(X, np.exp(signal / 2) * rng.lognormal(-2, 2, len(X)))
        sampled, whole = (np.mean((m.predict(X_new) - np.exp(signal_new / 2)) ** 2) for m in models)
        assert sampled < 1.1 * whole
