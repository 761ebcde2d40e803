import dataclasses
import json
import shutil
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import daskboost
from tests.boosting.support import STATEFUL, VARIANTS, fit, variant
from tests.reference import coarse_table
from tests.released.write import calls

X, Y = coarse_table(0, n_rows=600)
RELEASE = Path(__file__).parents[1] / "released" / "0.1.0"


def interrupted_then_resumed(X, y, folder, after, **options):
    """The model, and the rounds that the second call trained."""

    def interrupt(progress):
        if progress.round == after:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        fit(X, y, **options, checkpoint_dir=folder, callbacks=[interrupt])
    trained = []
    model = fit(X, y, **options, checkpoint_dir=folder, callbacks=[lambda progress: trained.append(progress.round)])
    return model, trained


@pytest.mark.filterwarnings("ignore:.*found no split")
@pytest.mark.parametrize(
    "setting",
    [
        *STATEFUL.values(),
        {"objective": "reg:absoluteerror", "optimizer": "conjugate"},
        {"stopping_rule": daskboost.LowProgress(0.2, 5)},
        {"pruning": "tolerant", "pruning_window": 2},
        {"eval_metric": lambda y_true, y_pred: np.nan},
        {"dropout_rate": 0.3, "colsample_bytree": 0.2, "gamma": 20},
        {"optimizer": "accelerated", "colsample_bytree": 0.2, "gamma": 20},
    ],
    ids=lambda setting: " ".join(setting),
)
def test_a_resumed_fit_ends_with_the_same_bytes(setting, tmp_path):
    options = {"n_estimators": 9, "eval_set": [(X[400:], Y[400:])]} | setting
    model, trained = interrupted_then_resumed(X[:400], Y[:400], tmp_path, 4, **options)
    assert trained[0] == 5
    assert model.to_bytes() == fit(X[:400], Y[:400], **options).to_bytes()


@pytest.mark.parametrize("name", VARIANTS)
def test_any_kind_of_tree_is_resumed_on_top_of_an_initial_model(name, tmp_path):
    X, y, options = variant(name)
    options = options | {"init_model": fit(X, y, **options), "n_estimators": 5, "dropout_rate": 0.3}
    assert interrupted_then_resumed(X, y, tmp_path, 3, **options)[0].to_bytes() == fit(X, y, **options).to_bytes()


def test_a_finished_fit_is_returned_without_training_on_any_runner(tmp_path):
    first, trained = fit(X, Y, checkpoint_dir=tmp_path / "new" / "folder"), []
    again = fit(X, Y, checkpoint_dir=tmp_path / "new" / "folder", runner="graph", callbacks=[trained.append])
    assert (again.to_bytes(), trained) == (first.to_bytes(), [])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"X": X + (np.arange(X.size).reshape(X.shape) == 10)}, "other data"),
        ({"y": Y[::-1]}, "other data"),
        ({"sample_weight": np.full(600, 2.0)}, "other data"),
        ({"eval_set": [(X, Y)]}, "other data"),
        ({"categorical_features": [0]}, "other data"),
        ({"max_depth": 3}, "max_depth was 4 and is now 3"),
        ({"max_bin": 8}, "max_bin"),
        ({"random_state": 1}, "random_state"),
        ({"parallelism": "voting", "top_k": 1, "n_voters": 2}, "other options"),
    ],
)
def test_the_checkpoint_of_another_fit_is_refused_and_kept(change, message, tmp_path):
    fit(X, Y, checkpoint_dir=tmp_path)
    saved = (tmp_path / "checkpoint.json").read_bytes()
    with pytest.raises(ValueError, match=message):
        fit(**{"X": X, "y": Y} | change, checkpoint_dir=tmp_path)
    assert (tmp_path / "checkpoint.json").read_bytes() == saved


def test_another_initial_model_is_refused(tmp_path):
    fit(X, Y, checkpoint_dir=tmp_path, init_model=fit(X, Y))
    with pytest.raises(ValueError, match="other"):
        fit(X, Y, checkpoint_dir=tmp_path, init_model=fit(X, Y, n_estimators=2))


def test_a_newer_or_foreign_file_is_refused(tmp_path):
    fit(X, Y, checkpoint_dir=tmp_path)
    path = tmp_path / "checkpoint.json"
    newer = json.dumps(json.loads(path.read_text()) | {"version": 99})
    for text, message in [
        (newer, "version 99"),
        ("{}", "not a daskboost checkpoint"),
        ("[]", "damaged"),
        ("", "damaged"),
    ]:
        path.write_text(text)
        with pytest.raises(ValueError, match=message):
            fit(X, Y, checkpoint_dir=tmp_path)


def test_a_damaged_checkpoint_is_refused_or_gives_the_right_model(tmp_path):
    options = {"dropout_rate": 0.5, "line_search": True, "max_depth": 2, "n_estimators": 4, "checkpoint_dir": tmp_path}
    expected = fit(X, Y, **options | {"checkpoint_dir": None}).to_bytes()
    fit(X, Y, **options, callbacks=[lambda progress: progress.round == 3])
    path, rng = tmp_path / "checkpoint.json", np.random.default_rng(0)
    saved = path.read_bytes()
    for place in rng.integers(len(saved), size=200):
        path.write_bytes(saved[:place] + rng.choice([b"", b"7", b"-"]) + saved[place + 1 :])
        try:
            assert fit(X, Y, **options).to_bytes() == expected
        except ValueError as error:
            assert "checkpoint_dir" in str(error)


def stop_at(number):
    return [lambda progress: progress.round == number]


def test_the_same_rows_in_other_bins_are_refused(tmp_path):
    X = np.random.default_rng(0).normal(size=(600, 3))
    borrowed = daskboost.Dataset(X, Y, reference=daskboost.Dataset(X[:50], Y[:50], max_bin=16))
    daskboost.train(borrowed, checkpoint_dir=tmp_path, callbacks=stop_at(2))
    with pytest.raises(ValueError, match="other bins"):
        daskboost.train(daskboost.Dataset(X, Y, max_bin=16), checkpoint_dir=tmp_path)


@dataclasses.dataclass
class Pull:
    strength: float
    n_calls: int = 0

    def __call__(self, y_true, margin):
        self.n_calls += 1
        return self.strength * (margin - y_true), np.ones_like(margin)


def power_error(power):
    return lambda y_true, y_pred: np.mean(np.abs(y_true - y_pred) ** power)


def test_custom_code_must_be_the_same_and_be_passed_again(tmp_path):
    options = {"objective": Pull(1.0), "eval_metric": ["rmse", power_error(3)]}
    model, trained = interrupted_then_resumed(X, Y, tmp_path, 2, **options)
    assert trained[0] == 3
    assert [len(finished.trees) for finished in model.rounds] == [1] * model.n_rounds
    np.testing.assert_array_equal(model.predict(X), fit(X, Y, **options).predict(X))
    for change, message in [
        ({"objective": Pull(2.0)}, "objective/strength has changed"),
        ({"eval_metric": ["rmse", power_error(4)]}, r"eval_metric\[1\]/power has changed"),
        ({"eval_metric": None}, "eval_metric was"),
    ]:
        with pytest.raises(ValueError, match=message):
            fit(X, Y, **options | change, checkpoint_dir=tmp_path)
    with pytest.raises(ValueError, match="objective was 'Pull'"):
        fit(X, Y, checkpoint_dir=tmp_path)


@pytest.mark.parametrize(
    "options",
    [
        {"objective": "reg:quantileerror", "quantile_alpha": 0.9},
        {"max_bin": 8},
        {"subsample": 0.5, "random_state": 3},
        {"max_depth": 6},
        {"tree_method": "exact", "max_depth": 2},
        {"eval_metric": "mae", "stopping_rule": daskboost.LowProgress(0.2, 2)},
        {"monotone_constraints": {0: 1}},
        {"parallelism": "voting", "n_voters": 2, "top_k": 1},
    ],
    ids=" ".join,
)
def test_an_option_that_was_given_cannot_be_dropped(options, tmp_path):
    data = {"X": X[:400], "y": Y[:400], "eval_set": [(X[400:], Y[400:])], "n_estimators": 5}
    daskboost.train(**data, **options, checkpoint_dir=tmp_path, callbacks=stop_at(2))
    name = list(options)[-1]
    with pytest.raises(ValueError, match="parallelism was" if name == "top_k" else f"{name} was"):
        daskboost.train(**data, **{key: options[key] for key in options if key != name}, checkpoint_dir=tmp_path)
    resumed = daskboost.train(**data, **options, checkpoint_dir=tmp_path)
    assert resumed.to_bytes() == daskboost.train(**data, **options).to_bytes()


@pytest.mark.parametrize("weights", [None, 1.0 + np.arange(600) % 7], ids=["plain", "weighted"])
def test_defaults_stay_as_they_were_when_the_fit_began(weights, tmp_path, monkeypatch):
    train = partial(daskboost.train, X, Y, sample_weight=weights, n_estimators=5)
    expected = train().to_bytes()
    train(random_state=0, checkpoint_dir=tmp_path / "seeded", callbacks=stop_at(2))
    assert train(checkpoint_dir=tmp_path / "seeded").to_bytes() == expected  # What was dropped is the default anyway.
    train(checkpoint_dir=tmp_path, callbacks=stop_at(2))
    monkeypatch.setattr("daskboost.boosting.defaults._leaves_for", lambda *_: 3)  # As an upgrade might.
    assert train().to_bytes() != expected
    train(checkpoint_dir=tmp_path, callbacks=stop_at(3))
    assert train(checkpoint_dir=tmp_path).to_bytes() == expected


def test_other_data_is_reported_before_other_options(tmp_path):
    fit(X, Y, objective=Pull(1.0), monotone_constraints={3: 1}, checkpoint_dir=tmp_path)
    with pytest.raises(ValueError, match="other data"):
        daskboost.train(X[:, :2], Y, checkpoint_dir=tmp_path)


def test_a_checkpoint_of_the_first_release_takes_only_that_releases_defaults(tmp_path):
    call = calls(RELEASE)["text_dates"]
    (rows, labels), options = call.args, {"n_estimators": 4, "checkpoint_dir": tmp_path}
    shutil.copy(RELEASE / "checkpoints" / "text_dates" / "checkpoint.json", tmp_path)
    with pytest.raises(ValueError, match="max_depth was 2"):
        daskboost.train(rows, labels, **options)
    with pytest.raises(ValueError, match="other data"):
        daskboost.train(rows[["amount", "price"]], labels, **options)
    mask = rows.columns == "city"
    assert daskboost.train(rows, labels, **options, max_depth=2, categorical_features=mask).n_rounds == 4


def test_an_option_that_is_given_at_its_default_is_not_unset(tmp_path):
    fit(X, Y, subsample=0.5, checkpoint_dir=tmp_path)
    with pytest.raises(ValueError, match=r"subsample was 0\.5 and is now 1"):
        fit(X, Y, subsample=1.0, checkpoint_dir=tmp_path)


def test_an_option_that_the_file_does_not_know_may_only_be_left_alone(tmp_path):
    document = json.loads((RELEASE / "checkpoint.json").read_text())
    del document["identity"]["subsample"], document["identity"]["reg_lambda"]
    (tmp_path / "checkpoint.json").write_text(json.dumps(document))
    rows = pd.read_parquet(RELEASE / "rows.parquet")
    labels = rows.pop("label")
    options = {"objective": "multi:softprob", "n_estimators": 8, "checkpoint_dir": tmp_path}
    with pytest.raises(ValueError, match="subsample"):
        daskboost.train(rows, labels, subsample=0.5, **options)
    assert daskboost.train(rows, labels, **options).n_rounds == 8
