import json

import numpy as np
import pytest

import daskboost
from tests.boosting.support import STATEFUL, VARIANTS, fit, variant
from tests.reference import coarse_table

X, Y = coarse_table(0, n_rows=600)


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
