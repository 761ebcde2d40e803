"""FastTree's ways of scoring a split, against a direct transcription of their formulas."""

from collections import Counter
from dataclasses import dataclass, field

import numpy as np
import pytest
import scipy.special
import scipy.stats

import daskboost
from tests.boosting.support import LEAF_WISE, classes_of, fit
from tests.reference import coarse_table


@dataclass
class FastTree:
    """Leaf-wise logistic boosting with no missing values, 12 leaves of at least 10 rows and reg_lambda=1."""

    gain: str = "newton"
    entropy_coefficient: float = 0.0
    feature_first_use_penalty: float = 0.0
    feature_reuse_penalty: float = 0.0
    gain_confidence_level: float = 0.0
    max_tree_output: float = np.inf
    uses: Counter = field(default_factory=Counter)

    def best_split(self, X, g, h, w):
        d, n, best = w if self.gain == "first_order" else h, len(g), (0.0, None, None)
        z = scipy.stats.norm.ppf((1 + self.gain_confidence_level) / 2)
        least = z**2 * g.var(ddof=1) * n / d.sum() * n / (n - 1)
        for column, x in enumerate(X.T):
            uses = self.uses[column]
            penalty = self.feature_reuse_penalty * np.log(uses + 1) if uses else self.feature_first_use_penalty
            for left in x <= np.unique(x)[::-1, None]:
                sizes = np.array([left.sum(), n - left.sum()])
                gain = sum(g[side].sum() ** 2 / (d[side].sum() + 1) for side in (left, ~left))
                gain -= g.sum() ** 2 / (d.sum() + 1)
                if sizes.min() >= 10 and (gain >= least or not z):
                    gain += self.entropy_coefficient * 1e-6 * (n * np.log(n) - sizes @ np.log(sizes)) - penalty
                    best = max(best, (gain, column, left), key=lambda split: split[0])
        return best

    def margins(self, X, y, w, n_rounds):
        margins = np.zeros(len(y))
        for _ in range(n_rounds):
            p = 1 / (1 + np.exp(-margins))
            columns = X, w * (p - y), w * p * (1 - p), w
            leaves = [(*self.best_split(*columns), np.arange(len(y)))]
            while len(leaves) < 12 and any(leaf[0] for leaf in leaves):
                _, column, left, rows = leaves.pop(np.argmax([leaf[0] for leaf in leaves]))
                self.uses[column] += 1
                leaves += [(*self.best_split(*(c[side] for c in columns)), side) for side in (rows[left], rows[~left])]
            for *_, rows in leaves:
                value = -0.3 * columns[1][rows].sum() / (columns[2][rows].sum() + 1)
                margins[rows] += np.clip(value, -self.max_tree_output, self.max_tree_output)
        return margins


@pytest.mark.filterwarnings("ignore:.*found no split")
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize(
    "setting",
    [
        {"gain": "first_order"},
        {"entropy_coefficient": 1.0},
        {"feature_first_use_penalty": 1.5},
        {"feature_reuse_penalty": 0.3},
        {"feature_first_use_penalty": 0.5, "feature_reuse_penalty": 0.2},
        {"gain_confidence_level": 0.98},
        {"gain_confidence_level": 0.98, "gain": "first_order"},
        {"gain_confidence_level": 0.9, "entropy_coefficient": 1.0},
        {"max_tree_output": 0.1},
    ],
    ids=str,
)
def test_split_options_follow_their_formulas(setting, weighted):
    X, y = coarse_table(2, missing=0)
    y = 1 / (1 + np.exp(-y))
    if "entropy_coefficient" in setting:  # The bonus is counted in millionths, so only small gains feel it.
        y = 0.5 + (y - 0.5) / 300
    weights = np.random.default_rng(0).uniform(0.5, 2, len(y)) if weighted else np.ones(len(y))
    options = LEAF_WISE | {"min_child_samples": 10, "min_child_weight": 0, "base_score": 0.5} | setting
    model = fit(X, y, sample_weight=weights if weighted else None, objective="binary:logistic", **options)

    expected = FastTree(**setting).margins(X, y, weights, 3)
    np.testing.assert_allclose(model.predict(X, output="margin"), expected, atol=1e-7)
    assert np.abs(expected - FastTree().margins(X, y, weights, 3)).max() > 1e-4


def test_first_order_trees_give_the_scores_that_ml_net_publishes(real_data):
    X, y = real_data("fasttree_reference")
    published = X.pop("fasttree_score")
    shape = {"grow_policy": "lossguide", "max_leaves": 5, "max_depth": 0, "min_child_samples": 5}
    steps = {"min_child_weight": 0, "reg_lambda": 0, "base_score": 0.5, "learning_rate": 0.25, "n_estimators": 20}
    model = daskboost.train(X, y, objective="binary:logistic", gain="first_order", **shape, **steps)
    np.testing.assert_allclose(model.predict(X, output="margin") / 0.5, published, atol=1e-3, rtol=0)


def test_a_temperature_draws_columns_with_softmax_odds():
    X, y = coarse_table(0, n_columns=4, missing=0)
    X[:, 3] = 1  # It has no split, so it is never drawn.
    stumps = {"max_depth": 1, "learning_rate": 1e-12}
    gains = [fit(x[:, None], y, **stumps).rounds[0].trees[0].nodes["gain"][0] for x in X.T[:3]]
    temperature = np.ptp(gains) / 2
    model = fit(X, y, **stumps, n_estimators=1500, softmax_temperature=temperature)

    roots = np.array([finished.trees[0].nodes[0] for finished in model.rounds])
    expected = 1500 * scipy.special.softmax(np.array(gains) / temperature)
    assert scipy.stats.chisquare(np.bincount(roots["feature"]), expected).pvalue > 0.001
    np.testing.assert_allclose(roots["gain"], np.take(gains, roots["feature"]), rtol=1e-6)


def test_filtered_rows_are_left_out_of_the_tree_but_still_scored():
    X, y = coarse_table(0)
    y[::3] = 0
    options = {"base_score": 0, "n_estimators": 1, "min_child_samples": 10}
    model = fit(X, y, **options, filter_zero_gradients=True, eval_metric="rmse")
    without = fit(X, y, **options, sample_weight=1.0 * (y != 0))

    assert model.rounds[0].trees[0].nodes["count"][0] == np.count_nonzero(y)
    np.testing.assert_allclose(model.predict(X), without.predict(X), atol=1e-9)
    assert model.history["train"]["rmse"][0] == pytest.approx(np.sqrt(np.mean((model.predict(X) - y) ** 2)))


def test_best_step_trees_score_half_of_what_fasttree_does():
    X, y = coarse_table(0, missing=0)
    limit = 0.15
    options = {"base_score": 0, "max_depth": 1, "reg_lambda": 0, "learning_rate": 1, "max_delta_step": limit}
    root, *leaves = fit(X, y, **options).rounds[0].trees[0].nodes
    left = X[:, root["feature"]] <= root["threshold"]

    def score(targets):
        total, weight = abs(targets.sum()), len(targets) / 2
        return total**2 / weight if total < 2 * weight * limit else 4 * limit * (total - limit * weight)

    assert 2 * root["gain"] == pytest.approx(score(y[left]) + score(y[~left]) - score(y), rel=1e-6)
    assert max(abs(leaf["value"]) for leaf in leaves) == limit


def test_rounds_with_no_split_warn_once_or_raise():
    X, y = coarse_table(0)
    with pytest.warns(UserWarning, match="3 of 3 rounds found no split") as caught:
        model = fit(X, y, gamma=1e9)
    assert (len(caught), model.n_rounds, model.n_trees) == (1, 3, 3)
    with pytest.raises(ValueError, match="allow_empty_trees"):
        fit(X, y, gamma=1e9, allow_empty_trees=False)


def test_classes_share_their_count_of_uses():
    X = np.random.default_rng(0).random((900, 2))
    y = classes_of(X[:, 0], 3)
    options = {"objective": "multi:softprob", "max_depth": 1, "n_estimators": 2}
    plain, penalised = fit(X, y, **options), fit(X, y, **options, feature_reuse_penalty=2.0)
    for a, b in zip(plain.rounds[1].trees, penalised.rounds[1].trees, strict=True):
        assert a.nodes["gain"][0] - b.nodes["gain"][0] == pytest.approx(2 * np.log(3 + 1))


def test_uses_are_counted_in_an_initial_model_too():
    X, y = coarse_table(0)
    options = {"feature_first_use_penalty": 3.0, "feature_reuse_penalty": 2.0, **LEAF_WISE}
    continued = fit(X, y, **options, init_model=fit(X, y, **options))
    np.testing.assert_allclose(continued.predict(X), fit(X, y, **options, n_estimators=6).predict(X), atol=1e-9)
