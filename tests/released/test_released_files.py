"""What a release has stored opens whole in this one. `write.py` made the files."""

import json
import pickle
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import daskboost
from tests.released.write import calls, last_leaves

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/model.json"))
GROWN_DIFFERENTLY = {"no_splits"}  # A round without a split now takes a step at the root.


@pytest.fixture(params=RELEASES, ids=lambda path: path.name)
def release(request, tmp_path):
    return shutil.copytree(request.param, tmp_path / "release")


def read_rows(release):
    X = pd.read_parquet(release / "rows.parquet")
    return X, X.pop("label")


def expected(release, name):
    with np.load(release / "expected.npz") as arrays:
        return arrays[name]


def test_model_predicts_and_explains_as_it_did(release):
    X, _ = read_rows(release)
    model = daskboost.load(release / "model.json")
    model.save(release / "again.json")
    for opened in (model, daskboost.load(release / "again.json")):
        np.testing.assert_array_equal(opened.predict(X), expected(release, "probabilities"))
        contributions = opened.predict(X[:20], output="contributions")
        np.testing.assert_allclose(contributions, expected(release, "contributions"), atol=1e-6)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.InconsistentVersionWarning")
def test_pickled_classifier_predicts_as_it_did_and_can_be_fitted_again(release):
    X, y = read_rows(release)
    classifier, classes, probabilities = pickle.loads((release / "classifier.pickle").read_bytes())
    assert classifier.predict(X[:20]).tolist() == classes
    np.testing.assert_array_equal(classifier.predict_proba(X[:20]), probabilities)
    assert classifier.get_params()["stopping_rule"] == daskboost.GeneralityLoss(0.02)
    assert classifier.fit(X[:300], y[:300], eval_set=[(X[300:], y[300:])]).classes_.tolist() == [0, 1, 2]


def test_store_trains_the_model_that_its_rows_did(release):
    X, _ = read_rows(release)
    data = daskboost.Dataset.open(release / "store.zarr")
    np.testing.assert_array_equal(data.binning.cuts[0], expected(release, "amount_cuts"))
    model = daskboost.train(data, **daskboost.load(release / "model.json").options)
    np.testing.assert_array_equal(model.predict(X), expected(release, "probabilities"))


def test_checkpoint_resumes_to_the_uninterrupted_model(release):
    X, y = read_rows(release)
    recorded = json.loads((release / "checkpoint.json").read_text())["identity"]
    rounds = []
    model = daskboost.train(
        X, y, objective="multi:softprob", n_estimators=8, checkpoint_dir=release, callbacks=[rounds.append]
    )
    assert [progress.round for progress in rounds] == [5, 6, 7, 8]
    assert all(model.options[name] == recorded[name] for name in ("learning_rate", "max_leaves", "split_shrinkage"))
    np.testing.assert_array_equal(model.predict(X), expected(release, "probabilities"))


def test_store_stays_whole_until_it_is_replaced(release):
    X, y = read_rows(release)
    store = release / "store.zarr"
    with pytest.raises(FileExistsError, match="overwrite=True"):
        daskboost.Dataset(X[:99], y[:99], store=store)
    assert daskboost.Dataset(X, y, store=store).n_rows == len(X)  # The release's own call, run again.
    assert not (store / "cuts").exists() and not (store / "blocks" / "0").exists()


@pytest.mark.filterwarnings("ignore:.*found no split")
@pytest.mark.parametrize("name", calls(RELEASES[0]))
def test_checkpoint_resumes_with_its_own_options_whatever_the_defaults_are_now(release, name):
    folder, rounds = release / "checkpoints" / name, []
    recorded = json.loads((folder / "checkpoint.json").read_text())["identity"]
    call = calls(release)[name]
    call(checkpoint_dir=folder, callbacks=[lambda progress: rounds.append(progress.round) or True])
    model = call(
        checkpoint_dir=folder, callbacks=[lambda progress: rounds.append(progress.round)]
    )  # Now in our format.
    assert rounds == [3, 4]
    assert all(model.options[option] == recorded[option] for option in recorded.keys() - {"data", "init_model"})
    n_same = 2 if name in GROWN_DIFFERENTLY else 4
    with np.load(release / "checkpoints" / "leaves.npz") as leaves:
        for number, values in enumerate(last_leaves(model)[:n_same]):
            np.testing.assert_allclose(values, leaves[f"{name}_{number}"], rtol=1e-5)
