"""The columns of a pandas DataFrame as numbers or as categories. Imported on demand, since pandas is slow to load."""

import itertools
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from daskboost.data.containers import NUMERIC_KINDS, as_floats, float_type
from daskboost.data.levels import Factors, level_of

_TICKS_PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}
_ARROW_TEXT = (pa.string(), pa.large_string(), pa.string_view(), pa.binary(), pa.large_binary(), pa.binary_view())
_OBJECT_TEXT = ("string", "bytes", "mixed", "mixed-integer", "interval")


def _is_plain(dtype: Any) -> bool:
    return isinstance(dtype, np.dtype) and dtype.kind in NUMERIC_KINDS


def is_text(column: pd.Series) -> bool:
    dtype = column.dtype
    if isinstance(dtype, pd.ArrowDtype):
        return pa.types.is_dictionary(dtype.pyarrow_dtype) or dtype.pyarrow_dtype in _ARROW_TEXT
    if dtype == np.dtype(object):
        kind = pd.api.types.infer_dtype(column)
        if kind.startswith("mixed"):  # Also said of booleans beside numbers.
            return kind in _OBJECT_TEXT and any(isinstance(value, str | bytes) for value in column.to_numpy())
        return kind in _OBJECT_TEXT
    return isinstance(dtype, pd.CategoricalDtype | pd.StringDtype | pd.IntervalDtype) or dtype.kind == "S"


def read_frame(
    frame: pd.DataFrame, categorical: tuple[int, ...], missing: float
) -> tuple[np.ndarray, dict[int, Factors]]:
    """The numeric columns in a matrix that has room for all, and the categorical ones apart."""
    dtypes = frame.dtypes.tolist()
    if not categorical and len(set(dtypes)) == 1 and _is_plain(dtypes[0]):
        return as_floats(frame.to_numpy(), missing), {}
    wanted, categories = set(categorical), {}
    is_narrow = all(j in wanted or float_type(dtype) is np.float32 for j, dtype in enumerate(dtypes))
    values = np.empty(frame.shape, np.float32 if is_narrow else np.float64, order="F")
    for j, (name, column) in enumerate(frame.items()):
        if j in wanted:
            categories[j] = factorize(column, missing, f"Column {name!r}")
        elif _is_plain(dtypes[j]) and missing != missing:
            values[:, j] = column.to_numpy()
        else:
            values[:, j] = as_floats(numbers(column, f"Column {name!r}"), missing)
    return values, categories


def factorize(column: Any, missing: float, subject: str) -> Factors:
    """The levels that occur in a Series or a 1-D array, and each row's."""
    if isinstance(column.dtype, pd.CategoricalDtype):
        codes, uniques = _used_categories(column.array)
    elif isinstance(column.dtype, pd.ArrowDtype):
        codes, uniques = pd.factorize(pd.arrays.ArrowExtensionArray(_to_arrow(column)))
    else:
        try:
            codes, uniques = pd.factorize(column)
        except TypeError as error:
            raise _unusable(subject, f"values that are not single ones ({error})") from error
    if isinstance(uniques.dtype, pd.StringDtype):
        return Factors(codes, uniques.to_numpy(object).tolist())
    levels = list(map(level_of, uniques.tolist()))
    is_kept = np.array([level == level and level != missing for level in levels], bool)
    return Factors(_renumber(codes, is_kept), list(itertools.compress(levels, is_kept)))


def _renumber(codes: np.ndarray, is_kept: np.ndarray) -> np.ndarray:
    """Positions among the levels that are kept; -1 for the others."""
    return codes if is_kept.all() else np.append(np.where(is_kept, np.cumsum(is_kept) - 1, -1), -1).take(codes)


def _used_categories(column: pd.Categorical) -> tuple[np.ndarray, pd.Index]:
    codes = column.codes.astype(np.intp)
    if len(codes) == 1 and codes[0] >= 0:  # One row is served without a pass over all the categories.
        return np.zeros(1, np.intp), column.categories[codes[0] : codes[0] + 1]
    is_used = np.zeros(len(column.categories) + 1, bool)  # The last place takes the missing values' -1.
    is_used[codes] = True
    return _renumber(codes, is_used[:-1]), column.categories[is_used[:-1]]


def numbers(column: Any, subject: str) -> np.ndarray:
    """A column as a numeric array, with NaN for nulls. Dates, times and durations are in seconds."""
    column = column if isinstance(column, pd.Series) else pd.Series(column)
    if isinstance(column.dtype, pd.SparseDtype):
        column = column.sparse.to_dense()
    if isinstance(column.dtype, pd.PeriodDtype):
        column = column.dt.to_timestamp()
    if _is_plain(column.dtype):
        return column.to_numpy()
    if column.dtype.kind == "c":
        raise ValueError(f"Complex data not supported: {subject} has dtype {column.dtype}.")
    try:
        array = _to_arrow(column)
    except (pa.ArrowException, OverflowError):  # Python objects of several types.
        return _mixed_numbers(column, subject)
    return _arrow_numbers(array, subject)


def _mixed_numbers(column: pd.Series, subject: str) -> np.ndarray:
    values = column.to_numpy(object, na_value=np.nan)
    if is_text(column):
        raise _not_numeric(subject, next(value for value in values if isinstance(value, str | bytes)))
    try:
        return values.astype(np.float64)
    except (TypeError, ValueError) as error:
        raise _unusable(subject, f"values that are not numbers ({error})") from error


def _to_arrow(column: pd.Series) -> Any:
    array = pa.array(column, from_pandas=True)
    if pa.types.is_dictionary(array.type):
        array = array.cast(array.type.value_type)
    return array


def _arrow_numbers(array: Any, subject: str) -> np.ndarray:
    if array.null_count == len(array):
        return np.full(len(array), np.nan)
    kind = array.type
    if kind in _ARROW_TEXT:
        raise _not_numeric(subject, array.drop_null()[0].as_py())
    if pa.types.is_date(kind):
        return _seconds(array.cast(pa.timestamp("ms")))
    if pa.types.is_time(kind):
        return _seconds(array.cast(pa.time64("ns")))
    if pa.types.is_timestamp(kind) or pa.types.is_duration(kind):
        return _seconds(array)
    if pa.types.is_decimal(kind):  # Arrow's direct cast is not correctly rounded.
        array = array.cast(pa.string())
    elif not pa.types.is_primitive(kind) or pa.types.is_interval(kind):
        raise _unusable(subject, f"values of type {kind}")
    return (array if kind == pa.float32() else array.cast(pa.float64(), safe=False)).to_numpy(zero_copy_only=False)


def _seconds(array: Any) -> np.ndarray:
    """Whole seconds and the fraction are converted apart, so that every unit gives the same float."""
    per_second = _TICKS_PER_SECOND[array.type.unit]
    whole, ticks = np.divmod(array.cast(pa.int64()).fill_null(0).to_numpy(), per_second)
    return np.where(array.is_null().to_numpy(zero_copy_only=False), np.nan, whole + ticks / per_second)


def _not_numeric(subject: str, example: Any) -> Exception:
    return ValueError(f"{subject} must be numeric, but holds text such as {example!r}.")


def _unusable(subject: str, what: str) -> Exception:
    return TypeError(
        f"{subject} holds {what}. Each value of the argument must be a string, a number, a boolean, a date or a time: "
        "drop the column or expand it into several."
    )
