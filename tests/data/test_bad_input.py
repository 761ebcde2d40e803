import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pytest
import scipy.sparse

from daskboost.data.columns.schema import Schema
from daskboost.data.dataset import Dataset

X, y = np.arange(12.0).reshape(6, 2), np.arange(6.0)


def with_fourth(value):
    return np.where(np.arange(6) == 4, value, y)


CASES = [
    ({"X": X[:0], "y": y[:0]}, r"no rows: 0 sample\(s\)"),
    ({"X": X[:, :0]}, r"0 feature\(s\) \(shape=\(6, 0\)\) while a minimum of 1 is required"),
    ({"X": y}, "Reshape your data"),
    ({"X": X[:, :, None]}, "shape"),
    ({"X": X + 1j}, "Complex data not supported"),
    ({"y": y + 1j}, "Complex data not supported"),
    ({"y": None}, "requires y to be passed"),
    ({"y": y[:5]}, "X has 6 rows, but the length of y is 5"),
    ({"sample_weight": X}, "sample_weight should be a 1d array"),
    ({"y": with_fourth(np.nan)}, "y contains NaN in row 4"),
    ({"y": with_fourth(np.inf)}, "y contains infinity in row 4"),
    ({"y": np.array(list("abcdef"))}, "y must be numeric"),
    ({"sample_weight": with_fourth(-1)}, "sample_weight contains a negative value"),
    ({"sample_weight": 0 * y}, "sample_weight is zero in every row"),
    ({"sample_weight": y[:2]}, "length of sample_weight"),
    ({"base_margin": with_fourth(np.nan)}, "base_margin contains NaN"),
    ({"qid": np.array([1, 1, 2, 2, 1, 3])}, "qid 1 comes back in row 4"),
    ({"qid": with_fourth(np.nan)}, "qid contains missing"),
    ({"categorical_features": [2]}, "categorical_features"),
    ({"categorical_features": ["a"]}, "no column names"),
    ({"max_bin": 1}, "max_bin"),
]


@pytest.mark.parametrize("is_lazy", [False, True])
@pytest.mark.parametrize(("arguments", "message"), CASES)
def test_bad_arrays_are_named(arguments, message, is_lazy):
    arguments = {"X": X, "y": y} | arguments
    if is_lazy:
        arguments = {k: da.from_array(v, chunks=3) if isinstance(v, np.ndarray) else v for k, v in arguments.items()}
    with pytest.raises(ValueError, match=message):
        Dataset(**arguments)


@pytest.mark.parametrize(
    ("features", "message"),
    [
        (pd.DataFrame(X, columns=["a", "a"]), r"duplicate column names: \['a'\]"),
        (pd.DataFrame({"tags": [[1], [2, 3]] * 3}), "Column 'tags' holds"),
        (pd.DataFrame({"tags": ["a", [2, 3]] * 3}), "Column 'tags' holds"),
        (pl.DataFrame({"tags": [["a"], ["b"]] * 3}), "Column 'tags' holds"),
        (pl.LazyFrame({"a": y}), "Collect it"),
        (np.array([[{"a": 1}], *[[1.0]] * 5]), "argument must be .* string.* number"),
        ([[1, 2], [3]] * 3, "X cannot be read as an array"),
        ("data.csv", "X is a path"),
        (scipy.sparse.csr_array(([1.0], [9], [0, 1, 1, 1, 1, 1, 1]), shape=(6, 2)), "not a valid sparse matrix"),
        (dd.from_pandas(pd.DataFrame(X), npartitions=2).query("index < 0"), "no rows"),
        (dd.from_pandas(pd.Series(y), npartitions=2), "Reshape your data"),
        (da.from_array(X, chunks=3).map_blocks(lambda chunk: chunk[:2]), "2 rows where 3 were expected"),
    ],
)
def test_bad_tables_are_named(features, message):
    with pytest.raises((ValueError, TypeError), match=message):
        Dataset(features, y)


@pytest.mark.parametrize(
    ("features", "message"),
    [
        (np.zeros((1, 3)), "X has 3 features, but daskboost is expecting 2 features as input"),
        (pd.DataFrame({"size": [1]}), r"lacks columns .*\['kind'\]"),
        (pd.DataFrame({"size": ["big"], "kind": ["a"]}), "Column 'size' must be numeric"),
        (np.zeros((1, 2)), "Column 'kind' held categories such as 'a'"),
    ],
)
def test_other_columns_than_in_training_are_named(features, message):
    with pytest.raises(ValueError, match=message):
        Schema.of(2, ["size", "kind"], [None, ["a", "b"]]).encode(features)


def test_options_that_a_reference_would_ignore_are_refused():
    reference = Dataset(X, y, max_bin=16)
    for options in ({"max_bin": 8}, {"missing": 0}, {"categorical_features": [0]}):
        with pytest.raises(ValueError, match=next(iter(options))):
            Dataset(X, y, reference=reference, **options)
