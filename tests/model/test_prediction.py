import pickle
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import scipy.special
import zarr
from distributed import Client
from numpy.testing import assert_allclose, assert_array_equal

MIXED = (None, (0, 3, 7), None, tuple(range(10, 50)), ())
SHAPES = {
    "small": {},
    "no rounds": {"n_leaves": ()},
    "empty rounds and single leaves": {"n_leaves": (0, 1, 0)},
    "a byte of leaves": {"n_leaves": (256, 255, 3)},
    "more than a byte of leaves": {"n_leaves": (257, 900, 1, 40)},
    "hundreds of thresholds in a column": {"n_leaves": (200,) * 6, "levels": (None,)},
    "hundreds of levels deep": {"n_leaves": (250, 400), "chain": True},
    "categories": {"n_leaves": (60, 0, 30, 9, 9), "levels": MIXED},
    "categories in large trees": {"n_leaves": (600, 30), "levels": MIXED},
    "wide rows": {"n_leaves": (30, 2, 9) * 7, "levels": (None,) * 700},
    "classes": {"n_outputs": 3, "n_leaves": (9,) * 7},
}


@pytest.mark.parametrize("shape", SHAPES)
def test_margins_equal_a_plain_walk_to_the_bit_whatever_the_batch(shape, random_model, random_rows, plain):
    model = random_model(**SHAPES[shape])
    X = random_rows(model, 300)
    expected = plain.margins(model, X)
    assert_array_equal(model.predict(np.tile(X, (40, 1)), output="margin", n_jobs=3)[-300:], expected)
    for n_rows in (0, 1, 3, 130, 300):
        assert_array_equal(model.predict(X[:n_rows], output="margin"), expected[:n_rows])


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_values_at_and_beside_thresholds_go_the_right_way(dtype, random_model, plain):
    thresholds = np.array([-np.inf, -1e300, -0.0, 1e-320, 0.1, 1.0, 1.7e9 + 0.5, 3.4e38, 1e300, np.inf])
    model = random_model((4,) * 40, levels=(None,), thresholds=thresholds)
    with np.errstate(over="ignore"):
        at = thresholds.astype(dtype)
        X = np.concatenate([at, np.nextafter(at, -np.inf), np.nextafter(at, np.inf), [np.nan]], dtype=dtype)[:, None]
    expected = plain.margins(model, X)
    assert_array_equal([model.predict(row[None])[0] for row in X], expected)
    assert_array_equal(model.predict(np.tile(X, (20, 1))), np.tile(expected, 20))


def test_leaves_are_node_numbers_in_tree_order(random_model, random_rows, plain):
    model = random_model(levels=MIXED, n_outputs=3)
    X = random_rows(model, 150)
    expected = [[plain.leaf(model, tree, row) for this in model.rounds for tree in this.trees] for row in X]
    assert_array_equal(model.predict(X, output="leaf"), expected)


def test_response_is_the_link_of_the_margin(random_model, random_rows):
    binary, multiclass = random_model(objective={"name": "binary:logistic"}), random_model(n_outputs=3)
    X = random_rows(binary, 20)
    assert_allclose(binary.predict(X), scipy.special.expit(binary.predict(X, output="margin")))
    assert_allclose(multiclass.predict(X), scipy.special.softmax(multiclass.predict(X, output="margin"), axis=1))


@pytest.mark.parametrize("changes", ["momentum", "dropped"])
def test_fewer_rounds_predict_as_the_model_did_then(changes, random_model, random_rows, plain):
    unscaled = random_model((5, 5, 0, 5, 5, 5))
    X = random_rows(unscaled, 20)
    steps = [plain.margins(random_model(rounds=[this], base_margin=[0.0]), X) for this in unscaled.rounds]
    rounds, terms, stages = [], [], [np.zeros(20), np.zeros(20)]
    for k, (this, step) in enumerate(zip(unscaled.rounds, steps, strict=True)):
        if changes == "momentum":
            rounds.append(replace(this, momentum=k / (k + 3)))
            stages.append(stages[-1] + k / (k + 3) * (stages[-1] - stages[-2]) + step)
        else:
            rounds.append(replace(this, dropped=tuple(range(0, k, 2))))
            d = len(rounds[-1].dropped)
            terms = [term * (1 if j % 2 else d / (d + 1)) for j, term in enumerate(terms)] + [step / (d + 1)]
            stages.append(sum(terms))
    model = pickle.loads(pickle.dumps(random_model(rounds=rounds, base_margin=[0.0])))
    for n_rounds, expected in enumerate(stages[1:]):
        assert_allclose(model.predict(X, n_rounds=n_rounds), expected, atol=1e-12)


def test_base_margin_replaces_the_models_own(random_model, random_rows):
    model = random_model(n_outputs=3)
    X, given = random_rows(model, 10), np.arange(30.0).reshape(10, 3)
    expected = model.predict(X, output="margin") - model.base_margin + given
    assert_allclose(model.predict(X, output="margin", base_margin=given), expected)
    assert_allclose(model.predict(X, output="contributions", base_margin=given).sum(axis=2), expected)
    assert_array_equal(given.ravel(), np.arange(30.0))


@pytest.mark.parametrize("output", ["margin", "leaf", "contributions"])
@pytest.mark.parametrize("missing", [np.nan, 0.0])
@pytest.mark.parametrize("n_leaves", [(9, 30, 2), (1,), ()])
def test_sparse_rows_predict_as_dense_ones(output, missing, n_leaves, random_model, random_rows):
    model = random_model(n_leaves, levels=(*MIXED, *[None] * 20), missing=missing)
    X = random_rows(model, 600)
    X[np.random.default_rng(2).random(X.shape) < 0.6] = 0
    assert_array_equal(model.predict(scipy.sparse.csr_array(X), output=output), model.predict(X, output=output))


def test_a_million_sparse_columns_are_not_made_dense(random_model, plain):
    model = random_model((300,) * 4, levels=(None,) * 2**20)
    used = np.unique(model.thresholds()[0])
    rng = np.random.default_rng(0)
    entries = rng.normal(size=2_000_000), (np.repeat(np.arange(20_000), 100), rng.choice(used, 2_000_000))
    X = scipy.sparse.csr_array(entries, shape=(20_000, 2**20))
    assert_array_equal(model.predict(X)[-3:], plain.margins(model, X[-3:].toarray()))


def test_frames_are_matched_by_name_and_categories_by_value(random_model, random_rows):
    numbered = random_model((20,) * 5, levels=(None, (0, 1, 2), None))
    model = random_model((20,) * 5, levels=(None, ("x", "y", "z"), None), names="abc")
    X = random_rows(numbered, 1000)
    words = pd.Series(X[:, 1]).map({0: "x", 1: "y", 2: "z", 999: "new"})
    frame = pd.DataFrame({"c": X[:, 2], "b": pd.Categorical(words, ["z", "new", "x", "y"]), "a": X[:, 0]})
    assert_array_equal(model.predict(frame), numbered.predict(X))
    assert_array_equal([model.predict(frame[i : i + 1])[0] for i in range(40)], numbered.predict(X[:40]))
    assert_array_equal(model.predict(dd.from_pandas(frame, npartitions=3)).compute(), numbered.predict(X))


@pytest.mark.parametrize("shape", ["small", "wide rows"])
def test_memory_order_does_not_matter(shape, random_model, random_rows):
    model = random_model(**SHAPES[shape])
    X = random_rows(model, 1000)
    for other in (np.asfortranarray(X), X[::-1].copy()[::-1], pd.DataFrame(X), pd.DataFrame(X.repeat(2, 0))[::2]):
        assert_array_equal(model.predict(other), model.predict(X))


def test_threads_may_share_a_fresh_model(random_model, random_rows):
    X = random_rows(random_model(), 700)
    expected, model = [random_model().predict(X, n_rounds=k % 6) for k in range(24)], random_model()
    with ThreadPoolExecutor(4) as pool:
        assert_array_equal(list(pool.map(lambda k: model.predict(X, n_rounds=k % 6), range(24))), expected)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"output": "proba"}, "output must be"),
        ({"n_rounds": 6}, "n_rounds must be an integer from 0 to 5"),
        ({"n_rounds": -1}, "n_rounds"),
        ({"n_jobs": 0}, "n_jobs"),
        ({"base_margin": np.zeros(4)}, r"base_margin must have shape \(3,\)"),
        ({"base_margin": np.full(3, np.nan)}, "base_margin holds NaN"),
        ({"base_margin": np.zeros(3), "output": "leaf"}, "would be ignored"),
    ],
)
def test_bad_arguments_are_named(arguments, message, random_model):
    with pytest.raises(ValueError, match=message):
        random_model().predict(np.zeros((3, 4)), **arguments)


@pytest.mark.parametrize("make", [np.zeros, da.zeros, scipy.sparse.csr_array])
def test_the_wrong_number_of_columns_is_refused_at_once(make, random_model):
    with pytest.raises(ValueError, match="3 features"):
        random_model().predict(make((5, 3)))


def test_a_lazy_frame_that_lacks_a_column_is_refused_at_once(random_model):
    frame = dd.from_pandas(pd.DataFrame(np.zeros((5, 3)), columns=list("abc")), npartitions=2)
    with pytest.raises(ValueError, match="'d'"):
        random_model(names="abcd").predict(frame)


@pytest.mark.parametrize("output", ["response", "margin", "leaf", "contributions"])
@pytest.mark.parametrize("n_outputs", [1, 3])
def test_dask_input_gives_the_same_result_lazily(output, n_outputs, random_model, random_rows):
    model = random_model(n_outputs=n_outputs)
    X, reads = random_rows(model, 100), []
    lazy = da.from_array(X, chunks=((30, 0, 70), 3)).map_blocks(lambda x: reads.append(1) or x, meta=X[:0])
    result, expected = model.predict(lazy, output=output), model.predict(X, output=output)
    assert not reads
    assert (result.shape, result.dtype) == (expected.shape, expected.dtype)
    assert_array_equal(result.compute(), expected)


def test_a_lazy_base_margin_may_be_chunked_differently(random_model, random_rows):
    model = random_model()
    X, margins = random_rows(model, 100), np.arange(100.0)
    result = model.predict(da.from_array(X, chunks=(30, 4)), base_margin=da.from_array(margins, chunks=17))
    assert_array_equal(result.compute(), model.predict(X, base_margin=margins))


def test_the_graph_holds_the_model_once(random_model):
    model = random_model((200,) * 100)
    graph = dict(model.predict(da.zeros((200, 4), chunks=(1, 4))).dask)
    assert sum(len(pickle.dumps(task)) for task in graph.values()) < 1.5 * len(model.to_bytes())


def test_zarr_streams_to_zarr_on_a_cluster(random_model, random_rows, tmp_path):
    model = random_model(n_outputs=3)
    X = random_rows(model, 10_001)
    source = zarr.create_array(tmp_path / "X.zarr", data=X, chunks=(700, 3))
    with Client(n_workers=2, threads_per_worker=2, dashboard_address=":0"):
        model.predict(source).to_zarr(tmp_path / "out.zarr")
    assert_array_equal(zarr.open_array(tmp_path / "out.zarr")[:], model.predict(X))
