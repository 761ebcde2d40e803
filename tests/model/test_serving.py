"""One row at a time, what serving imports, and the way to other runtimes."""

import datetime
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import xgboost

import daskboost

N = 1000


@pytest.fixture(scope="module")
def frame():
    rng = np.random.default_rng(0)
    X = pd.DataFrame(
        {
            "size": np.where(rng.random(N) < 0.1, np.nan, rng.normal(size=N)).astype(np.float32),
            "town": pd.Categorical(rng.choice(["Oslo", "Lima", "Kyiv", None], N), ["Bern", "Oslo", "Lima", "Kyiv"]),
            "shop": pd.Categorical(rng.integers(5, size=N) * 10, range(0, 70, 10)),
            "is_new": rng.random(N) < 0.5,
            "rooms": rng.integers(9, size=N),
        }
    )
    return X, X["size"].fillna(2) + 2 * (X["town"] == "Lima") + (X["shop"] == 10) + X["is_new"] + X["rooms"] / 3


@pytest.mark.parametrize("extra", [None, "date", "missing"])
def test_one_row_in_any_form_gives_what_its_table_does(frame, extra):
    X, y = frame
    X = X.assign(day=pd.Timestamp("2024-01-01") + pd.to_timedelta(y.round(), "D")) if extra == "date" else X
    model = daskboost.train(X, y, n_estimators=10, **({"missing": 3} if extra == "missing" else {}))
    odd = X[:40].astype(object)
    odd.iloc[:6, 1], odd.iloc[:3, 2], odd.iloc[:3, 4] = (
        ["Paris", " lima", pd.NA, "", np.nan, "NA"],
        [10.0, 99, None],
        "7",
    )
    for table in X[:40], odd, X[X.columns[::-1]][:10].assign(other="x"):
        expected = model.predict(table)
        np.testing.assert_array_equal([model.predict(table[i : i + 1])[0] for i in range(len(table))], expected)
        np.testing.assert_array_equal([model.predict(row)[0] for row in table.to_dict("records")], expected)


def test_a_bad_row_gets_the_errors_of_a_table(frame):
    X, y = frame
    estimator, row = daskboost.DaskBoostClassifier(n_estimators=3).fit(X, y > 3), X.to_dict("records")[0]
    assert estimator.predict_proba(row).tolist() == estimator.predict_proba(X)[:1].tolist()
    with pytest.raises(ValueError, match=r"lacks columns.*'rooms'"):
        estimator.predict({name: value for name, value in row.items() if name != "rooms"})
    with pytest.raises(ValueError, match="held numbers"):
        estimator.predict(row | {"size": datetime.date(2024, 1, 1)})
    with pytest.raises(TypeError, match=r"pandas\.DataFrame"):
        estimator.predict(X.to_dict("list"))
    with pytest.raises(ValueError, match="2 features"):
        daskboost.train(X[["size"]].to_numpy(), y, n_estimators=1).predict(pd.DataFrame([[1.0, 2.0]]))


def test_loading_and_predicting_import_no_heavy_library(frame, tmp_path):
    X, y = frame
    daskboost.train(X, y, n_estimators=3).save(tmp_path / "frame.json")
    daskboost.train(X[["rooms", "size"]].to_numpy(), y, n_estimators=3, categorical_features=[0]).save(
        tmp_path / "array.json"
    )
    code = """
import sys, daskboost, numpy
for town in "Oslo", "Paris", None:
    daskboost.load("frame.json").predict({"size": 1.0, "town": town, "shop": 10, "is_new": True, "rooms": 3})
daskboost.load("array.json").predict(numpy.array([[1, 0.5], [77, 0.5], [numpy.nan, 1]]))
print(*sys.modules)
"""
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True, cwd=tmp_path).split()
    assert not {"distributed", "zarr", "pandas", "sklearn"} & set(loaded)


def test_an_export_takes_its_own_training_frame_with_unused_levels(frame, tmp_path):
    X, y = frame
    model = daskboost.train(X, y, n_estimators=5)
    model.to_xgboost(tmp_path / "model.json")
    booster, new = xgboost.Booster(model_file=tmp_path / "model.json"), X.copy()
    new.loc[:9, ["town", "shop"]] = "Bern", 60
    for rows in X, new:
        np.testing.assert_allclose(booster.inplace_predict(rows), model.predict(rows), atol=1e-5)


@pytest.mark.parametrize("objective", ["reg:squarederror", "binary:logistic", "multi:softprob"])
def test_treelite_and_onnx_predict_the_same_through_the_export(objective, frame, tmp_path):
    treelite, onnxmltools, onnxruntime = map(pytest.importorskip, ["treelite", "onnxmltools", "onnxruntime"])
    X = frame[0][["size", "is_new", "rooms"]].to_numpy(np.float32)
    y = np.digitize(frame[1], [3] if "binary" in objective else [2, 4])
    model, path = daskboost.train(X, y, objective=objective, n_estimators=10), tmp_path / "model.json"
    model.to_xgboost(path)
    expected = model.predict(X)
    np.testing.assert_allclose(
        treelite.gtil.predict(treelite.frontend.load_xgboost_model(path), X).squeeze(), expected, atol=1e-5
    )
    inputs = [("rows", onnxmltools.convert.common.data_types.FloatTensorType([None, 3]))]
    finite = bytearray(path.read_bytes().replace(b"1e39", b"3.4e38"))  # The converter cannot read infinity.
    graph = onnxmltools.convert_xgboost(xgboost.Booster(model_file=finite), initial_types=inputs)
    actual = onnxruntime.InferenceSession(graph.SerializeToString()).run(None, {"rows": X})[-1]
    np.testing.assert_allclose(actual if expected.ndim == 2 else actual[:, -1], expected, atol=1e-5)


def test_treelite_takes_categories_as_their_codes(frame, tmp_path):
    treelite, (X, y) = pytest.importorskip("treelite"), frame
    model = daskboost.train(X, y, n_estimators=10)
    model.to_xgboost(tmp_path / "model.json", like=X)
    codes = X.assign(**{name: X[name].cat.codes.replace(-1, np.nan) for name in ("town", "shop")}).to_numpy(np.float32)
    actual = treelite.gtil.predict(treelite.frontend.load_xgboost_model(tmp_path / "model.json"), codes)
    np.testing.assert_allclose(actual.squeeze(), model.predict(X), atol=1e-5)
