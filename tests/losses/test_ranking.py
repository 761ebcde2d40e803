import itertools
import tracemalloc

import numpy as np
import pytest
from scipy.special import expit
from sklearn.metrics import ndcg_score

import daskboost
from tests.losses.blocks import divide, gradients_of, measure, objective_for

STARTS = np.cumsum([0, 1, 2, 7, 8, 9, 16, 17, 33, 150, 5])
MARGINS = {
    "spread": lambda s: s,
    "equal": np.zeros_like,
    "tied": np.round,
    "wide": lambda s: s + 500 * np.round(s),
    "tied in float32": lambda s: np.round(s) + 1e-11 * s,
}


def queries(kind):
    rng = np.random.default_rng(0)
    labels = rng.integers(5, size=STARTS[-1])
    labels[-5:] = 0
    return labels, MARGINS[kind](rng.normal(size=len(labels)))


def pair_by_pair(y, s, label_gain=None, ndcg_truncation=100, use_dcg=0, distance_weight=0, normalize_lambdas=0):
    gains = np.array(label_gain or 2.0 ** np.arange(5) - 1)[y]
    by_position = 1 / np.log(np.arange(len(y)) + 2)
    discounts = by_position[np.argsort(np.lexsort((y, -s)))]
    ideal = 1 if use_dcg else (np.sort(gains)[::-1] * by_position)[:ndcg_truncation].sum()
    change = (y[:, None] > y) * (gains[:, None] - gains) * abs(discounts[:, None] - discounts) / (ideal or 1)
    if distance_weight and np.ptp(s):
        change /= 0.01 + abs(s[:, None] - s)
    pulls = expit(s - s[:, None]) * change
    curvatures, total = pulls * expit(s[:, None] - s), 4 * pulls.sum()
    factor = 2 * np.log1p(total) / total if normalize_lambdas and total else 1
    return factor * np.array([pulls.sum(0) - pulls.sum(1), curvatures.sum(0) + curvatures.sum(1)])


@pytest.mark.parametrize("kind", MARGINS)
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"label_gain": [0, 1, 1, 5, 40]},
        {"ndcg_truncation": 3},
        {"use_dcg": True},
        {"distance_weight": True},
        {"normalize_lambdas": True},
    ],
)
def test_lambdas_match_a_sum_over_pairs(kind, options):
    y, s = queries(kind)
    actual = gradients_of(objective_for(y, objective="rank:ndcg", **options), divide(y, s, starts=STARTS, n_blocks=3))
    for a, b in itertools.pairwise(STARTS):
        expected = pair_by_pair(y[a:b], s[a:b], **options)
        np.testing.assert_allclose(actual[:, a:b], expected, atol=1e-15 + 2e-5 * abs(expected).max())


def test_a_row_without_weight_is_left_out_of_its_query():
    y, s = queries("spread")
    kept = np.arange(len(y)) % 3 > 0
    objective = objective_for(y, objective="rank:ndcg")
    masked, removed = divide(y, s, kept, [0, len(y)]), divide(y[kept], s[kept], starts=[0, kept.sum()])
    np.testing.assert_array_equal(gradients_of(objective, masked)[:, kept], gradients_of(objective, removed))
    assert measure("ndcg@9", objective, masked) == measure("ndcg@9", objective, removed)


@pytest.mark.parametrize("kind", MARGINS)
@pytest.mark.parametrize(("name", "k"), [("ndcg", None), ("ndcg@1", 1), ("ndcg@10", 10), ("ndcg@10-", 10)])
def test_ndcg_matches_scikit_learn(kind, name, k):
    y, s = queries(kind)
    weights = np.arange(1.0, len(STARTS))
    expected = [
        ndcg_score([[*2.0 ** y[a:b] - 1, 0]], [[*s[a:b], -1e9]], k=k) if y[a:b].any() else not name.endswith("-")
        for a, b in itertools.pairwise(STARTS)
    ]
    blocks = divide(y, s, np.repeat(weights, np.diff(STARTS)), STARTS, n_blocks=4)
    actual = measure(name, objective_for(y, objective="rank:ndcg"), blocks)
    assert actual == pytest.approx(np.average(expected, weights=weights), rel=1e-12)


def test_a_long_query_needs_memory_for_its_rows_only():
    rng = np.random.default_rng(0)
    y = rng.integers(3, size=50_000)
    objective = objective_for(y, objective="rank:ndcg")
    gradients_of(objective, divide([0, 1], starts=[0, 2]))
    tracemalloc.start()
    gradients, _ = gradients_of(objective, divide(y, rng.normal(size=len(y)), starts=[0, len(y)]))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 20e6
    assert (gradients[y == 2] < 0).all()
    assert (gradients[y == 0] > 0).all()


@pytest.mark.parametrize("kind", MARGINS)
@pytest.mark.parametrize("options", [{}, {"distance_weight": True, "normalize_lambdas": True}], ids=str)
def test_the_sampled_pairs_of_a_long_query_stand_for_all_of_them(kind, options):
    rng = np.random.default_rng(0)
    y = rng.choice(5, 10_001, p=[0.6, 0.2, 0.1, 0.07, 0.03])
    s, objective = MARGINS[kind](y / 2 + rng.normal(size=len(y))), objective_for(y, objective="rank:ndcg", **options)
    y[-1], s[-1] = 0, s.min()
    sampled = gradients_of(objective, divide(y, s, starts=[0, len(y)]))[:, :-1]
    every_pair = gradients_of(objective, divide(y[:-1], s[:-1], starts=[0, len(y) - 1]))
    for actual, expected in zip(sampled, every_pair, strict=True):
        assert np.linalg.norm(actual - expected) < 0.3 * np.linalg.norm(expected)  # Rows are noisy; sums are not.
        np.testing.assert_allclose(np.bincount(y[:-1], actual), np.bincount(y[:-1], expected), rtol=0.1)


@pytest.mark.parametrize("kind", MARGINS)
def test_ndcg_of_a_long_query_matches_scikit_learn(kind):
    rng = np.random.default_rng(0)
    y, s = rng.integers(5, size=5001), MARGINS[kind](rng.normal(size=5001))
    actual = measure("ndcg", objective_for(y, objective="rank:ndcg"), divide(y, s, starts=[0, len(y)]))
    assert actual == pytest.approx(ndcg_score([2.0**y - 1], [s]), rel=1e-12)


def test_one_query_of_all_rows_is_learnt():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(40_000, 3))
    y = np.digitize(X[:, 0] + rng.normal(size=len(X)) / 3, [1, 2, 3])
    model = daskboost.train(X[:20_000], y[:20_000], qid=np.zeros(20_000, int), objective="rank:ndcg", n_estimators=20)
    assert ndcg_score([2.0 ** y[20_000:] - 1], [model.predict(X[20_000:])], k=1000) > 0.8
