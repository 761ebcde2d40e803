import datetime
import decimal
import json

import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import scipy.sparse

from daskboost.data.columns.schema import Schema
from tests.data.helpers import assert_same, rows_of, streamed

nan = np.nan
DAY = 86_400
MOMENTS = pd.Series(pd.to_datetime(["1970-01-02 00:00:01.5", None]))


def partitions(*frames):
    return dd.from_map(frames.__getitem__, range(len(frames)), meta=frames[0][:0], enforce_metadata=False)


@pytest.mark.parametrize(
    ("column", "first"),
    [
        (pd.Series([3, None], dtype="Int64"), 3),
        (pd.Series([1.5, None], dtype="Float32"), 1.5),
        (pd.Series([True, None], dtype="boolean"), 1),
        (pd.Series([True, None]), 1),
        (pd.Series([2**53, None], dtype="uint64[pyarrow]"), 2**53),
        (pd.Series([True, None], dtype="bool[pyarrow]"), 1),
        (pd.Series([2, pd.NA], dtype=object), 2),
        (pd.Series([2.0, nan], dtype="Sparse[float]"), 2),
        (pd.Series([decimal.Decimal("0.1"), None]), 0.1),
        (MOMENTS.dt.as_unit("ms"), DAY + 1.5),
        (MOMENTS.dt.as_unit("ns"), DAY + 1.5),
        (MOMENTS.astype("timestamp[us][pyarrow]"), DAY + 1.5),
        (MOMENTS.dt.tz_localize("UTC").dt.tz_convert("Asia/Tokyo"), DAY + 1.5),
        (MOMENTS.dt.to_period("D"), DAY),
        (MOMENTS.dt.date, DAY),
        (MOMENTS - pd.Timestamp(0), DAY + 1.5),
        (pd.Series([datetime.time(1, 0, 1), None]), 3601),
    ],
)
def test_numbers_dates_and_times_are_numeric(column, first):
    frame = pd.DataFrame({"a": column, "b": [1, 2]})
    schema = streamed(frame).schema
    assert schema.levels == (None, None)
    np.testing.assert_array_equal(schema.encode(frame), [[first, 1], [nan, 2]])


@pytest.mark.parametrize(
    "dtype",
    [
        object,
        "string[python]",
        "string[pyarrow]",
        "category",
        pd.CategoricalDtype(["unused", "c", "b", "a"], ordered=True),
        pd.ArrowDtype(pa.large_string()),
        pd.ArrowDtype(pa.dictionary(pa.int8(), pa.string())),
    ],
)
def test_categories_are_identified_by_value(dtype):
    dataset = streamed(pd.DataFrame({"x": pd.Series(["c", None, "a", "c", "b"], dtype=dtype)}))
    assert dataset.schema.levels == (("a", "b", "c"),)
    assert rows_of(dataset)["codes"].ravel().tolist() == [4, 0, 2, 4, 3]
    later = pd.DataFrame({"extra": 0, "x": pd.Categorical(["b", "new", None], ["new", "b"])})
    np.testing.assert_array_equal(dataset.schema.encode(later).ravel(), [1, -1, nan])


def test_partitions_may_differ_in_categories_and_types():
    first = pd.DataFrame({"c": pd.Categorical(["x", "y"], ["y", "x"]), "n": [1, 2], "id": [7, 8]})
    second = pd.DataFrame({"c": pd.Categorical(["z", "x"]), "n": [nan, 2.5], "id": [7.0, nan]})
    whole = pd.DataFrame({"c": list("xyzx"), "n": [1, 2, nan, 2.5], "id": [7, 8, 7, nan]})
    lazy = streamed(partitions(first, first[:0], second), np.zeros(4), categorical_features=["id"])
    assert_same(lazy, streamed(whole, categorical_features=[2]))
    assert json.dumps(lazy.schema.levels) == '[["x", "y", "z"], null, [7, 8]]'


@pytest.fixture(scope="module")
def table():
    rng = np.random.default_rng(0)
    n = 3000
    return pd.DataFrame(
        {
            "number": rng.normal(size=n).round(2),
            "count": pd.Series(rng.integers(0, 9, n), dtype="Int64").mask(rng.random(n) < 0.1),
            "flag": rng.random(n) < 0.5,
            "time": pd.to_datetime(rng.integers(0, 10**9, n), unit="s", utc=True),
            "text": pd.Series(rng.choice(["é", "b", "c c"], n)).mask(np.arange(n) < 1500),
            "kind": pd.Categorical(np.sort(rng.choice(list("pqrs"), n))),
        }
    )


@pytest.mark.parametrize("convert", [pl.from_pandas, pa.Table.from_pandas, pa.RecordBatch.from_pandas])
def test_polars_and_arrow_tables_give_the_same(table, convert):
    converted = convert(table)
    assert_same(streamed(converted, converted["number"]), streamed(table, table["number"]))


@pytest.mark.parametrize("backend", [{}, {"dtype_backend": "pyarrow"}])
def test_files_are_read_as_they_are(table, tmp_path, backend):
    dd.from_pandas(table, npartitions=5).to_parquet(tmp_path / "parquet")
    table.to_csv(tmp_path / "table.csv", index=False)
    types = {"dtype": {"text": "string", "count": "float64"}, "parse_dates": ["time"]}
    for lazy in (
        dd.read_parquet(tmp_path / "parquet", **backend),
        dd.read_csv(tmp_path / "table.csv", blocksize=30_000, **types, **backend),
    ):
        lazy, kept = lazy[lazy["number"] > -1], table[table["number"] > -1]
        assert_same(
            streamed(lazy.drop(columns="flag"), lazy["flag"]), streamed(kept.drop(columns="flag"), kept["flag"])
        )


def test_parquet_dates_are_numeric_in_dask_too(tmp_path):
    frame = pd.DataFrame({"day": [datetime.date(2020, 1, day) for day in (1, 2, 9)]})
    frame.to_parquet(tmp_path / "days.parquet")
    assert_same(streamed(dd.read_parquet(tmp_path / "days.parquet"), np.zeros(3)), streamed(frame))


def test_flights_give_the_same_from_dask(real_data, real_data_dir):
    lazy = dd.read_parquet(real_data_dir / "flights.parquet").repartition(npartitions=9)
    dataset = streamed(lazy.drop(columns="target"), lazy["target"])
    assert_same(dataset, streamed(*real_data("flights")))
    assert max(len(levels or ()) for levels in dataset.schema.levels) == 4037


def test_past_the_limit_frequent_levels_are_kept_on_any_layout(monkeypatch):
    monkeypatch.setattr("daskboost.data.binning.sketch._TASK_ENTRIES", 2**13)
    rng = np.random.default_rng(0)
    ids = np.arange(90_000)
    frame = pd.DataFrame({"id": ids.astype(str), "mixed": np.where(ids % 2, ids + 100, rng.integers(0, 50, len(ids)))})
    options = {"categorical_features": ["mixed"], "max_categories": 60}
    dataset = streamed(frame, **options)
    assert dataset.schema.levels == ((), tuple(range(50)))
    np.testing.assert_array_equal(rows_of(dataset)["codes"][1::2], 1)
    assert_same(streamed(dd.from_pandas(frame, npartitions=23), ids * 0, **options), dataset)


def test_large_integer_identifiers_stay_apart():
    ids = 2**60 + np.array([[2], [0], [1]])
    assert rows_of(streamed(ids, categorical_features=[0]))["codes"].ravel().tolist() == [4, 2, 3]


def test_a_list_may_mix_strings_and_numbers():
    assert streamed([["a", 1], ["b", 2.5]], [0, 1]).schema.levels == (("a", "b"), None)


def test_a_schema_survives_json():
    schema = Schema.of(3, ["a", "b", "c"], [None, [-np.inf, 1, 2.5, "1"], []], missing=-1)
    restored = Schema.from_json(json.loads(json.dumps(schema.to_json(), allow_nan=False)))
    assert (restored.names, restored.levels, restored.missing) == (schema.names, schema.levels, -1)


@pytest.mark.parametrize(
    "change",
    [{"n_columns": 10**12}, {"names": ["a", "a"]}, {"levels": {"2": []}}, {"levels": {"0": [1, 1]}}, {"missing": None}],
)
def test_a_bad_schema_is_refused(change):
    with pytest.raises(ValueError, match="schema is not valid"):
        Schema.from_json(Schema.of(2).to_json() | change)


def test_encoding_copies_nothing_that_is_encoded_and_changes_no_input():
    X = np.array([[5, 0], [0, 1]], np.float32)
    assert Schema.of(2).encode(X) is X
    schema = Schema.of(2, levels=[[5, 0], None])
    assert schema.encode(X).tolist() == [[0, 0], [1, 1]] and X[0, 0] == 5
    assert schema.encode(scipy.sparse.csc_array(X)).data.tolist() == [0, 1]
    assert schema.absent_values.tolist() == [1, 0]
