"""n_estimators="auto", and the random thresholds that it uses."""

import dask.array as da
import numpy as np
import pytest
import scipy.sparse
from sklearn.metrics import root_mean_squared_error as rmse

import daskboost
from daskboost.boosting import search
from tests.random_fits import small_cluster

rng = np.random.default_rng(0)
X = rng.normal(size=(5600, 6))
SIGNAL, NOISE = X[:, 0] * X[:, 1] + np.sin(2 * X[:, 2]), rng.normal(size=len(X))
Y, TRAIN, TEST = SIGNAL + NOISE, slice(600), slice(600, None)


@pytest.fixture
def short(monkeypatch):
    """Few rounds, for tests of what does not depend on their number."""
    monkeypatch.setattr(search, "_MOST_TRIAL_ROUNDS", 4)
    monkeypatch.setattr(search, "_MOST_SLOWING", 1)


def auto(*data, **options):
    return daskboost.train(*data, n_estimators="auto", **options)


def test_the_rounds_follow_the_signal():
    distances = []
    for y in NOISE, SIGNAL + 0.1 * NOISE:
        model, fixed = auto(X[TRAIN], y[TRAIN]), daskboost.train(X[TRAIN], y[TRAIN])
        assert rmse(y[TEST], model.predict(X[TEST])) < 0.995 * rmse(y[TEST], fixed.predict(X[TEST]))
        distances.append(model.n_rounds * model.options["learning_rate"])
    assert 10 * distances[0] < distances[1]


def test_the_model_is_the_fit_to_all_rows_that_its_options_describe(short):
    seen = []
    model = auto(X[TRAIN], Y[TRAIN], reg_lambda=3, callbacks=[lambda progress: seen.append(progress.round)])
    assert model.to_bytes() == daskboost.train(X[TRAIN], Y[TRAIN], **model.options).to_bytes()
    assert model.options["reg_lambda"] == 3 and seen == list(range(1, model.n_rounds + 1))
    assert auto(X[TRAIN], Y[TRAIN], learning_rate=0.3).options["learning_rate"] == 0.3


def test_an_evaluation_set_decides_by_its_last_metric():
    options = {"objective": "binary:logistic", "eval_metric": ["logloss", "auc"], "max_leaves": 4}
    agreeing, opposed = (
        auto(X[TRAIN], Y[TRAIN] > 0, eval_set=[(X[600:900], sign * Y[600:900] > 0)], **options) for sign in (1, -1)
    )
    assert agreeing.n_rounds == np.argmax(agreeing.history["valid_0"]["auc"]) + 1 > 3 * opposed.n_rounds


def test_queries_are_held_out_whole(short, monkeypatch):
    splits, hold_out = [], search._hold_out
    monkeypatch.setattr(search, "_hold_out", lambda *arguments: splits.extend(hold_out(*arguments)) or splits)
    auto(X[TRAIN], Y[TRAIN] > 1, qid=np.arange(600) // 12, objective="rank:ndcg")
    assert [np.diff(part.query_starts).tolist() for part in splits[0]] == [[12] * 40, [12] * 10]


@pytest.mark.parametrize("most_held_out", [200_000, 100])  # The second takes the path of a large table.
def test_any_layout_gives_the_same_bytes(short, monkeypatch, tmp_path, most_held_out):
    monkeypatch.setattr(search, "_MOST_HELD_OUT", most_held_out)
    options, y = {"objective": "binary:logistic", "max_leaves": 4, "max_bin": 32}, Y > 0
    expected, lazy = auto(X, y, n_jobs=1, **options).to_bytes(), (da.from_array(X, 900), da.from_array(y, 1300))
    paged = auto(*lazy, memory_limit="300kB", **options)
    assert paged.to_bytes() == expected and paged.report.bytes_paged
    assert auto(daskboost.Dataset(X, y, max_bin=32, store=tmp_path / "store"), **options).to_bytes() == expected
    assert auto(scipy.sparse.csr_array(X), y, **options).to_bytes() == expected
    with small_cluster() as client:
        for runner in ("resident", "graph") if most_held_out == 100 else ("worker",):
            assert auto(*lazy, client=client, runner=runner, **options).to_bytes() == expected


def test_a_checkpoint_resumes_a_search_and_then_skips_it(short, monkeypatch, tmp_path):
    expected, fit, resumed = auto(X[TRAIN], Y[TRAIN]), search.fit, []

    def fit_until_the_third(split, options, checkpoint, *arguments, **keywords):
        resumed.append(len(checkpoint.records))
        if len(resumed) == 3:
            raise KeyboardInterrupt
        return fit(split, options, checkpoint, *arguments, **keywords)

    monkeypatch.setattr(search, "fit", fit_until_the_third)
    with pytest.raises(KeyboardInterrupt):
        auto(X[TRAIN], Y[TRAIN], checkpoint_dir=tmp_path)
    auto(X[TRAIN], Y[TRAIN], checkpoint_dir=tmp_path, callbacks=[lambda progress: progress.round == 2])
    assert auto(X[TRAIN], Y[TRAIN], checkpoint_dir=tmp_path).to_bytes() == expected.to_bytes()
    assert resumed == [0, 0, 0, 4, 4, 0, 0, 0, 0] and [path.name for path in tmp_path.iterdir()] == ["checkpoint.json"]

    daskboost.train(X[TRAIN], Y[TRAIN], n_estimators=2, checkpoint_dir=tmp_path / "fixed")
    with pytest.raises(ValueError, match="was a number and is now 'auto'"):
        auto(X[TRAIN], Y[TRAIN], checkpoint_dir=tmp_path / "fixed")


@pytest.mark.parametrize(
    "options",
    [
        {"tree_method": "exact"},
        {"line_search": True},
        {"sample_weight": np.arange(600) % 3},
        {"objective": lambda y, margin: (margin - y, np.ones(len(y))), "eval_metric": "rmse"},
    ],
    ids=lambda options: next(iter(options)),
)
def test_other_kinds_of_fit_are_searched_and_continued(short, options):
    first = auto(X[TRAIN], Y[TRAIN], **options)
    second = auto(X[TRAIN], Y[TRAIN], init_model=first, **options)
    errors = [rmse(Y[TRAIN], model.predict(X[TRAIN])) for model in (second, first)]
    assert errors[0] < errors[1] < Y[TRAIN].std()
    np.testing.assert_array_equal(second.predict(X, n_rounds=first.n_rounds), first.predict(X))


def test_a_classifier_keeps_a_class_of_one_row(short):
    labels = np.where(Y[TRAIN] > 0, "high", "low")
    labels[0] = "rare"
    classifier = daskboost.DaskBoostClassifier(n_estimators="auto").fit(X[TRAIN], labels)
    assert classifier.predict_proba(X[:2]).shape == (2, 3) and classifier.n_estimators == "auto"


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: auto(X[:3], Y[:3]), "only 3 rows"),
        (lambda: auto(X, Y, objective=lambda y, margin: (margin - y, y * 0 + 1)), "Pass eval_metric"),
        (lambda: daskboost.cv(X, Y, n_estimators="auto"), "Give n_estimators"),
        (lambda: daskboost.train(X, Y, defaults="auto", tree_method="exact"), "would be ignored"),
    ],
)
def test_what_cannot_be_honoured_is_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize("n_tried", [1, 4])
def test_a_split_is_the_best_of_evenly_spaced_thresholds_from_a_random_start(n_tried):
    x = np.repeat(np.arange(101.0), 2)[:, None]
    stump = {"defaults": "plain", "max_depth": 1, "n_estimators": 1, "max_thresholds": n_tried}
    found = [daskboost.train(x, x[:, 0], random_state=seed, **stump).thresholds()[1].item() for seed in range(60)]
    reach = 50 / n_tried  # The best threshold is in the middle, and the nearest that is tried wins.
    assert 0.8 * reach < np.abs(np.subtract(found, 50)).max() <= reach + 0.5 and abs(np.mean(found) - 50) < 0.3 * reach
