"""Rates by round, the model in callbacks, named evaluation sets, and the least improvement."""

import gc
import weakref

import numpy as np
import pytest

import daskboost

PLAIN = {"defaults": "plain", "max_depth": 3}


@pytest.fixture(scope="module")
def rows():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(1500, 4))
    return X, X[:, 0] + X[:, 1] ** 2 + rng.normal(size=1500)


def decaying(number):
    return 0.5 / (1 + number)


def test_a_schedule_gives_each_round_its_rate(rows):
    X, y = rows
    model, stepwise = daskboost.train(X, y, n_estimators=4, learning_rate=decaying, **PLAIN), None
    for number in range(4):
        stepwise = daskboost.train(X, y, n_estimators=1, learning_rate=decaying(number), init_model=stepwise, **PLAIN)
    np.testing.assert_allclose(model.predict(X), stepwise.predict(X), atol=1e-6)
    assert daskboost.train(X, y, **model.options).to_bytes() == model.to_bytes()
    warm = daskboost.DaskBoostRegressor(n_estimators=2, learning_rate=decaying, warm_start=True, **PLAIN).fit(X, y)
    np.testing.assert_allclose(warm.set_params(n_estimators=4).fit(X, y).predict(X), model.predict(X), atol=1e-6)


def test_a_checkpoint_takes_more_rounds_of_its_schedule_and_no_other(rows, tmp_path):
    daskboost.train(*rows, n_estimators=3, learning_rate=decaying, checkpoint_dir=tmp_path)
    with pytest.raises(ValueError, match="learning_rate was"):
        daskboost.train(*rows, n_estimators=5, learning_rate=lambda _: 0.5, checkpoint_dir=tmp_path)
    resumed = daskboost.train(*rows, n_estimators=5, learning_rate=decaying, checkpoint_dir=tmp_path)
    assert resumed.to_bytes() == daskboost.train(*rows, n_estimators=5, learning_rate=decaying).to_bytes()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"learning_rate": lambda number: 0.25 - number / 10}, r"learning_rate\(3\) must be"),
        ({"learning_rate": lambda number: None}, r"learning_rate\(0\)"),
        ({"learning_rate": [0.1, 0.2]}, "lists 2 rates"),
        ({"learning_rate": decaying, "n_estimators": "auto"}, "one learning_rate"),
        ({"learning_rate": decaying, "n_estimators": 10**9}, "n_estimators must be"),
        ({"learning_rate": decaying, "line_search": True}, "ignored"),
        ({"early_stopping_min_delta": 0.1}, "needs early_stopping_rounds"),
    ],
)
def test_bad_settings_are_refused(rows, options, message):
    with pytest.raises(ValueError, match=message):
        daskboost.train(*rows, **options)


def test_callbacks_see_the_model_so_far_and_keep_no_rows_alive(rows):
    (X, y), seen = rows, []
    data = daskboost.Dataset(X, y)
    model = daskboost.train(data, n_estimators=4, dropout_rate=0.5, eval_metric="mae", callbacks=[seen.append])
    alive = weakref.ref(data)
    del data
    gc.collect()
    assert alive() is None
    for progress in seen:
        number, _, metrics = progress
        np.testing.assert_array_equal(progress.model.predict(X), model.predict(X, n_rounds=number))
        assert progress.model.history["train"]["mae"][-1] == metrics["train"]["mae"]
    daskboost.cv(X, y, n_folds=3, n_estimators=2, callbacks=[seen.append])
    assert [fold.n_rounds for fold in seen[-2].model] == [1, 1, 1]


def test_evaluation_sets_have_names(rows, tmp_path):
    (X, y), weights = rows, np.arange(500) % 3
    sets = {"train": (X[:1000], y[:1000] > 1), "later": (X[1000:], y[1000:] > 1)}
    classifier = daskboost.DaskBoostClassifier(stopping_rule=daskboost.LowProgress(), n_estimators=20)
    named = classifier.fit(*sets["train"], eval_set=sets, sample_weight_eval_set={"later": weights}).model_
    listed = classifier.fit(*sets["train"], eval_set=[sets["later"]], sample_weight_eval_set=[weights]).model_
    assert named.history == {"train": listed.history["train"], "later": listed.history["valid_0"]}
    daskboost.train(X, y, eval_set={"a": rows}, n_estimators=2, checkpoint_dir=tmp_path)
    for arguments, message in [
        ({"eval_set": {"b": rows}, "checkpoint_dir": tmp_path}, r"measured the sets \['a'\]"),
        ({"eval_set": {"b": (X[:, :2], y)}}, r"eval_set\['b'\]"),
        ({"eval_set": {"b": rows}, "eval_qid": {"c": y}}, "names the set 'c'"),
        ({"eval_set": {1: rows}}, "must be a string"),
    ]:
        with pytest.raises(ValueError, match=message):
            daskboost.train(X, y, n_estimators=2, **arguments)


@pytest.mark.parametrize(("metric", "sign"), [("logloss", 1), ("auc", -1)])
def test_a_small_improvement_does_not_count(rows, metric, sign):
    X, y = rows[0], rows[1] > 1
    options = PLAIN | {"objective": "binary:logistic", "eval_set": [(X, y)], "eval_metric": metric}
    losses, best = sign * np.array(daskboost.train(X, y, **options).history["valid_0"][metric]), 0
    for number, loss in enumerate(losses):
        best = number if loss < losses[best] - 0.01 else best
        if number - best == 3:
            break
    model = daskboost.train(X, y, early_stopping_rounds=3, early_stopping_min_delta=0.01, **options)
    assert (model.best_iteration, len(model.history["valid_0"][metric])) == (best, best + 4)
    assert losses[best + 3] < losses[best]
