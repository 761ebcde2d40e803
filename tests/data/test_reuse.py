"""Binning once and using it many times: `append`, `subset` and `with_targets`, and leaving unlabelled rows out."""

import shutil
from pathlib import Path

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import scipy.sparse

import daskboost
from daskboost import Dataset
from tests.data.helpers import rows_of
from tests.random_fits import small_cluster

rng = np.random.default_rng(0)
X = rng.normal(size=(900, 4)) * (rng.random((900, 4)) < 0.6)
Y, WEIGHTS, QID = X[:, 0] + rng.normal(size=900), rng.integers(3, size=900) * 1.0, np.arange(900) // 7
MASK = (rng.random(900) < 0.6) & (QID % 9 > 1) & (abs(QID - 60) > 25)
RELEASED = Path(__file__).parents[1] / "released" / "0.1.0"
OPTIONS = {"n_estimators": 2, "max_leaves": 5, "subsample": 0.8}


@pytest.fixture(scope="module")
def cluster():
    with small_cluster() as client:
        yield client


@pytest.fixture(params=["memory", "sparse", "spilled", "store", "cluster"])
def place(request, tmp_path):
    """What to make of an array, and the arguments that keep a Dataset somewhere."""
    if request.param == "cluster":
        return lambda values: da.from_array(values, 170), {"client": request.getfixturevalue("cluster")}
    if request.param == "sparse":
        return lambda values: scipy.sparse.csr_array(values) if values.ndim == 2 else values, {}
    return {
        "memory": (np.asarray, {}),
        "spilled": (lambda values: da.from_array(values, 170), {"memory_limit": "100kB", "n_jobs": 3}),
        "store": (np.asarray, {"store": tmp_path / "store"}),
    }[request.param]


def assert_same(found, expected):
    assert (found.summary, found.n_rows) == (expected.summary, expected.n_rows)
    np.testing.assert_equal(rows_of(found, n_slots=3), rows_of(expected))
    assert daskboost.train(found, **OPTIONS).to_bytes() == daskboost.train(expected, **OPTIONS).to_bytes()


def test_a_subset_has_the_rows_of_its_mask(place):
    hold, where = place
    data = Dataset(hold(X), Y, sample_weight=WEIGHTS, qid=QID, **where)
    subset = data.subset(hold(MASK))
    assert_same(subset, Dataset(X[MASK], Y[MASK], sample_weight=WEIGHTS[MASK], qid=QID[MASK], reference=data))
    assert len({data.fingerprint, subset.fingerprint, data.subset(~MASK).fingerprint}) == 3
    assert subset.fingerprint == Dataset(X, Y, sample_weight=WEIGHTS, qid=QID).subset(MASK).fingerprint


def test_other_targets_go_with_the_same_bins(place):
    hold, where = place
    data, labels = Dataset(hold(X), Y, base_margin=Y, **where), np.where(WEIGHTS > 0, -Y, np.nan)
    other = data.with_targets(hold(labels), sample_weight=WEIGHTS)
    assert_same(other, Dataset(X, labels, sample_weight=WEIGHTS, reference=data))
    np.testing.assert_array_equal(rows_of(data)["labels"], Y)


def test_appended_rows_are_binned_as_the_first_were(place):
    hold, where = place
    data, later = Dataset(hold(X[:490]), Y[:490], qid=QID[:490], **where), 3 * X[490:]
    before = data.subset(np.ones(490, bool))
    data.append(hold(later[:210]), Y[490:700], qid=QID[490:700])
    data.append(later[210:] if not data.is_sparse else hold(later[210:]), Y[700:], qid=QID[700:])
    expected = Dataset(np.vstack([X[:490], later]), Y, qid=QID, reference=data)
    assert_same(data, expected)
    assert_same(before, Dataset(X[:490], Y[:490], qid=QID[:490]))
    if "store" in where:
        assert_same(Dataset.open(where["store"]), expected)


def test_a_released_store_takes_an_append(tmp_path):
    store = shutil.copytree(RELEASED / "store.zarr", tmp_path / "store")
    data, frame = Dataset.open(store), pd.read_parquet(RELEASED / "rows.parquet")
    before, new = rows_of(data), frame[list(data.schema.names)][:50].assign(city="Atlantis")
    for _ in range(2):
        data.append(new, np.ones(50))
    found = rows_of(Dataset.open(store))
    np.testing.assert_array_equal(found["codes"][:-100], before["codes"])
    assert found["labels"][-100:].tolist() == [1] * 100
    assert set(found["codes"][-100:, data.schema.names.index("city")]) == {1}  # The code of an unseen level.


def test_an_append_that_does_not_fit_changes_nothing(tmp_path):
    data = Dataset(X, Y, store=tmp_path / "store")
    stale = Dataset.open(tmp_path / "store")
    with pytest.raises(ValueError, match="sample_weight, or neither"):
        data.append(X, Y, sample_weight=WEIGHTS)
    data.append(X[:5], Y[:5])
    with pytest.raises(ValueError, match="changed since it was opened"):
        stale.append(X, Y)
    data.subset(np.arange(905) < 9).append(X, Y)  # It is no part of the store.
    assert Dataset.open(tmp_path / "store").n_rows == 905


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda data: data.subset(np.arange(900)), "must be boolean"),
        (lambda data: data.subset(MASK[1:]), "inconsistent numbers"),
        (lambda data: data.subset(np.zeros(900, bool)), "No row of positive weight"),
        (lambda data: data.with_targets(Y * np.nan), "NaN"),
    ],
)
def test_a_view_that_makes_no_sense_is_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call(Dataset(X, Y))


def test_unlabelled_rows_are_left_out_as_if_they_were_not_there(place):
    hold, where = place
    labels, weights = np.where(MASK, Y, np.nan), np.where(MASK, WEIGHTS, np.nan)
    data = Dataset(hold(X), hold(labels), sample_weight=weights, qid=QID, missing_labels="drop", **where)
    expected = Dataset(X[MASK], Y[MASK], sample_weight=WEIGHTS[MASK], qid=QID[MASK])
    assert_same(data, expected)
    assert data.fingerprint == expected.fingerprint


@pytest.mark.parametrize("tree_method", ["hist", "exact"])
def test_a_classifier_leaves_out_null_labels_everywhere(tree_method):
    frame = pd.DataFrame(X, columns=list("abcd")).assign(y=pd.Series(np.where(Y > 0, "up", "down")).where(MASK))
    lazy, kept, options = (
        dd.from_pandas(frame, npartitions=9),
        frame[MASK],
        {"n_estimators": 2, "tree_method": tree_method},
    )
    found, expected = (
        daskboost.DaskBoostClassifier(**options, missing_labels="drop").fit(*rows, eval_set=[rows])
        for rows in ((lazy[list("abcd")], lazy.y), (kept[list("abcd")], kept.y))
    )
    assert found.model_.to_bytes() == expected.model_.to_bytes()
    assert found.score(lazy, lazy.y) == pytest.approx(np.mean(expected.predict(kept) == kept.y))
    with pytest.raises(ValueError, match="missing_labels='drop'"):
        daskboost.DaskBoostClassifier().fit(frame[list("abcd")], frame.y)


def test_feature_names_name_an_arrays_columns():
    options = OPTIONS | {"monotone_constraints": {"b": 1}}
    frame = pd.DataFrame(X, columns=list("abcd"))
    model = daskboost.train(da.from_array(X, 400), Y, feature_names=list("abcd"), **options)
    assert model.to_bytes() == daskboost.train(frame, Y, **options).to_bytes()
    for rows, names, message in (X, list("abc"), "distinct name"), (frame, list("wxyz"), "names of its own"):
        with pytest.raises(ValueError, match=message):
            daskboost.train(rows, Y, feature_names=names)


def test_a_checkpoint_takes_more_rounds_but_not_fewer(tmp_path):
    daskboost.train(X, Y, **OPTIONS, checkpoint_dir=tmp_path)
    longer, seen = OPTIONS | {"n_estimators": 4}, []
    model = daskboost.train(X, Y, **longer, checkpoint_dir=tmp_path, callbacks=[lambda p: seen.append(p.round)])
    assert model.to_bytes() == daskboost.train(X, Y, **longer).to_bytes() and seen == [3, 4]
    with pytest.raises(ValueError, match="n_estimators was 4"):
        daskboost.train(X, Y, **OPTIONS, checkpoint_dir=tmp_path)
