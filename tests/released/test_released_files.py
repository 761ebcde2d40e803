"""What a release has stored opens whole in this one. `write.py` made the files."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import daskboost

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/model.json"))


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
