"""Frames that are filtered, joined and shuffled, and sets that are cut from one source."""

import collections
import contextlib

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import zarr

import daskboost
from tests.random_fits import small_cluster

rng = np.random.default_rng(0)
TABLE = pd.DataFrame({"id": range(1200), "a": rng.integers(9, size=1200), "shop": rng.integers(12, size=1200)})
SHOPS = pd.DataFrame({"shop": range(12), "b": rng.integers(5, size=12)})
TABLE["y"] = TABLE.a * SHOPS.b[TABLE.shop].to_numpy() + rng.integers(2, size=1200)
JOINED, COLUMNS = TABLE.merge(SHOPS), ["a", "b"]
OPTIONS = {"n_estimators": 3, "defaults": "plain", "max_depth": 3}  # Nothing is drawn, so the order does not matter.
computed = collections.Counter()


def counted(chunk, block_id):
    computed[block_id] += 1
    return chunk


def joined(method):
    shops = dd.from_pandas(SHOPS, npartitions=2)
    return dd.from_pandas(TABLE, npartitions=4).merge(shops, broadcast=False, shuffle_method=method)


@pytest.fixture(params=["threads", "spilled", "cluster"])
def where(request):
    with small_cluster() if request.param == "cluster" else contextlib.nullcontext() as client:
        yield {"client": client} | ({"memory_limit": "100kB"} if request.param == "spilled" else {})


@pytest.mark.usefixtures("reads_twice")
def test_sets_that_are_masked_from_one_array_compute_it_once(where):
    values = JOINED[[*COLUMNS, "y"]].to_numpy(float)
    source = da.from_array(values, (300, 3)).map_blocks(counted, meta=values[:0])
    computed.clear()
    models = []
    for rows, place in (source, where), (values, {}):
        training, valid = ((rows[mask, :2], rows[mask, 2]) for mask in (rows[:, 0] > 2, rows[:, 0] <= 2))
        models.append(daskboost.train(*training, eval_set=[valid], **OPTIONS, **place).to_bytes())
    assert models[0] == models[1] and list(computed.values()) == [1] * 4


@pytest.mark.usefixtures("reads_twice")
def test_a_joined_frame_trains_as_it_is(where):
    frame = joined("p2p" if where["client"] else "disk")
    training, valid = frame[frame.id % 3 > 0], frame[frame.id % 3 == 0]
    model = daskboost.train(training[COLUMNS], training.y, eval_set=[(valid[COLUMNS], valid.y)], **OPTIONS, **where)
    training, valid = JOINED[JOINED.id % 3 > 0], JOINED[JOINED.id % 3 == 0]
    expected = daskboost.train(training[COLUMNS], training.y, eval_set=[(valid[COLUMNS], valid.y)], **OPTIONS)
    assert model.to_bytes() == expected.to_bytes()


def test_groups_follow_their_rows_through_a_shuffle():
    frame, options = joined("disk"), OPTIONS | {"n_folds": 3}
    found = daskboost.cv(frame[COLUMNS], frame.y, groups=frame.shop, **options)
    pd.testing.assert_frame_equal(found, daskboost.cv(JOINED[COLUMNS], JOINED.y, groups=JOINED.shop, **options))


def test_predictions_stay_beside_their_ids():
    model, frame = daskboost.train(JOINED[COLUMNS], JOINED.y, **OPTIONS), joined("disk")
    with dask.config.set(scheduler=lambda *_, **__: pytest.fail("It is not lazy.")):
        lazy = model.predict_frame(frame[frame.a > 2], keep=["id"])
    expected = JOINED.assign(prediction=model.predict(JOINED))[JOINED.a > 2][["id", "prediction"]]
    pd.testing.assert_frame_equal(lazy.compute().sort_values("id", ignore_index=True), expected.reset_index(drop=True))
    pd.testing.assert_frame_equal(model.predict_frame(JOINED[JOINED.a > 2], keep="id"), expected)
    shifted = model.predict_frame(JOINED, base_margin="y").prediction
    np.testing.assert_allclose(shifted, model.predict(JOINED, base_margin=JOINED.y))
    with pytest.raises(ValueError, match="no column 'ID'"):
        model.predict_frame(frame, keep=["ID"])


def test_a_classifier_gives_its_classes_and_their_probabilities_beside_ids():
    labels = np.array(["low", "mid", "top"])[np.digitize(JOINED.y, [3, 12])]
    classifier = daskboost.DaskBoostClassifier(**OPTIONS).fit(JOINED[COLUMNS], labels)
    found = classifier.predict_frame(dd.from_pandas(JOINED, npartitions=3), keep=["id"]).compute()
    assert found.prediction.tolist() == classifier.predict(JOINED).tolist()
    np.testing.assert_array_equal(found.probability_mid, classifier.predict_proba(JOINED)[:, 1])
    assert list(classifier.model_.predict_frame(JOINED)) == ["prediction_0", "prediction_1", "prediction_2"]


@pytest.mark.parametrize(
    ("X", "message"),
    [
        ("rows.parquet", "read_parquet"),
        ("cube.zarr", "open_zarr"),
        (zarr.group(), "X is a zarr group"),
        ({"a": [1, 2]}, "X is a dict"),
        (dask.delayed(np.ones)((2, 2)), "X is a dask Delayed"),
        (np.ones((2, 2, 2)), "has 3 axes"),
        (da.ones((2, 2, 2)), "has 3 axes"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_input_that_cannot_be_read_is_called_what_it_is(X, message):
    model = daskboost.train(JOINED[COLUMNS], JOINED.y, n_estimators=1)
    for call in lambda: daskboost.train(X, [0, 1]), lambda: model.predict(X):
        with pytest.raises((TypeError, ValueError), match=message):
            call()
