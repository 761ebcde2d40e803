import itertools
import tracemalloc

import numpy as np
import pytest
from scipy.special import expit
from sklearn.metrics import average_precision_score, ndcg_score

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


def average_precision(y_by_rank, k=None):
    precisions = (np.cumsum(y_by_rank) / np.arange(1, len(y_by_rank) + 1) * y_by_rank)[:k]
    return precisions.sum() / min(y_by_rank.sum(), k or np.inf)


@pytest.mark.parametrize("kind", MARGINS)
def test_pairwise_gradients_are_those_of_the_logistic_loss_on_every_pair(kind):
    y, s = queries(kind)
    actual = gradients_of(objective_for(y, objective="rank:pairwise"), divide(y, s, starts=STARTS, n_blocks=3))
    for a, b in itertools.pairwise(STARTS):
        steps = np.array([-1e-3, 0, 1e-3])[:, None, None]
        leads, signs = s[a:b, None] - s[a:b] + steps, np.sign(y[a:b, None] - y[a:b])
        below, at, above = (abs(signs) * np.logaddexp(0, -signs * leads)).sum(axis=2)
        np.testing.assert_allclose(
            actual[:, a:b], [(above - below) / 2e-3, (above - 2 * at + below) / 1e-6], 1e-4, 1e-4
        )


@pytest.mark.parametrize("kind", MARGINS)
def test_map_weighs_a_pair_by_what_a_swap_changes(kind):
    y, s = queries(kind)
    y = (y > 2) * 1
    actual = gradients_of(objective_for(y, objective="rank:map"), divide(y, s, starts=STARTS, n_blocks=3))
    for a, b in itertools.pairwise(STARTS):
        order, expected = a + np.lexsort((y[a:b], -s[a:b])), np.zeros(len(y))
        for high, low in itertools.product(np.flatnonzero(y[order]), np.flatnonzero(1 - y[order])):
            swapped = y[order]
            swapped[[high, low]] = 0, 1
            change = abs(average_precision(swapped) - average_precision(y[order]))
            expected[order[[high, low]]] += np.array([-1, 1]) * change * expit(s[order[low]] - s[order[high]])
        np.testing.assert_allclose(actual[0, a:b], expected[a:b], atol=1e-6)


@pytest.mark.parametrize("objective", ["rank:pairwise", "rank:map"])
def test_other_weights_hold_for_the_sampled_pairs_of_a_long_query(objective):
    rng = np.random.default_rng(0)
    y = (rng.random(10_001) < 0.2) * 1
    s, loss = y / 2 + rng.normal(size=len(y)), objective_for(y, objective=objective)
    sampled, every_pair = (gradients_of(loss, divide(y[:n], s[:n], starts=[0, n])) for n in (10_001, 10_000))
    np.testing.assert_allclose(np.bincount(y, sampled[0]), np.bincount(y[:-1], every_pair[0]), rtol=0.05)


def test_map_matches_scikit_learn_and_averages_over_the_orders_of_ties():
    y, s = queries("spread")
    y, objective = (y > 2) * 1, objective_for([0, 1], objective="rank:map")
    scores = [average_precision_score(y[a:b], s[a:b]) for a, b in itertools.pairwise(STARTS) if y[a:b].any()]
    assert measure("map-", objective, divide(y, s, starts=STARTS, n_blocks=4)) == pytest.approx(sum(scores) / 10)
    y, s = np.array([1, 0, 0, 1, 1, 0, 1]), np.array([3, 2, 2, 2, 2, 1, 1.0])
    orders = [list(p) for p in itertools.permutations(range(7)) if (np.diff(s[list(p)]) <= 0).all()]
    for k in 2, 3, 7:
        expected = np.mean([average_precision(y[order], k) for order in orders])
        assert measure(f"map@{k}", objective, divide(y, s, starts=[0, 7])) == pytest.approx(expected)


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
