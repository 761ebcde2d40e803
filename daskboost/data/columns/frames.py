"""The columns of a pandas DataFrame as numbers or as categories. Imported on demand, since pandas is slow to load."""

import datetime
import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from daskboost.data.columns.kinds import (
    CODE,
    DURATION,
    EMPTY,
    INSTANT,
    NUMBER,
    TEXT,
    ColumnType,
    ColumnTypes,
    other_kind,
)
from daskboost.data.columns.levels import Factorized, Level, level_of
from daskboost.data.columns.notation import as_texts, read_texts, seconds, trimmed
from daskboost.data.containers import NUMERIC_KINDS, as_floats, float_type

_ARROW_TEXT = (pa.string(), pa.large_string(), pa.string_view(), pa.binary(), pa.large_binary(), pa.binary_view())
_CLASSES = {
    TEXT: (str, bytes, pd.Interval),
    INSTANT: (datetime.date, np.datetime64, pd.Period),
    DURATION: (datetime.time, datetime.timedelta, np.timedelta64),
}


def is_plain(dtype: Any) -> bool:
    return isinstance(dtype, np.dtype) and dtype.kind in NUMERIC_KINDS


def _is_dictionary(dtype: Any) -> bool:
    return isinstance(dtype, pd.ArrowDtype) and pa.types.is_dictionary(dtype.pyarrow_dtype)


def is_categorical_dtype(dtype: Any) -> bool:
    return isinstance(dtype, pd.CategoricalDtype | pd.IntervalDtype) or _is_dictionary(dtype)


def category_order(column: pd.Series) -> tuple[Level, ...] | None:
    """Return the categories of an ordered column from the lowest, and None for any other column."""
    dtype = column.dtype
    if _is_dictionary(dtype) and dtype.pyarrow_dtype.ordered:
        dtype = pa.array(column).to_pandas().dtype
    is_ordered = isinstance(dtype, pd.CategoricalDtype) and dtype.ordered
    return tuple(map(level_of, dtype.categories.tolist())) if is_ordered else None


def dense(column: Any) -> Any:
    return column.sparse.to_dense() if isinstance(column.dtype, pd.SparseDtype) else column


def kinds_in(column: pd.Series) -> frozenset[str]:
    """Return the kinds of a dense column's values, if it has any. What is of no other kind counts as a number."""
    if pd.isna(column.array[:1]).all() and pd.isna(column.array).all():
        return frozenset()
    return _kinds_of(column.dtype.categories if isinstance(column.dtype, pd.CategoricalDtype) else column)


def _kinds_of(values: Any) -> frozenset[str]:
    """Return the kinds in a Series or an Index, judging by its dtype unless that is object."""
    dtype = values.dtype
    if dtype == np.dtype(object):
        if pd.api.types.infer_dtype(values) == "string":
            return frozenset([TEXT])
        return frozenset(map(_kind_of_class, _classes_in(values)))
    if _is_dictionary(dtype):
        dtype = pd.ArrowDtype(dtype.pyarrow_dtype.value_type)
    try:
        return frozenset([_kind_of_class(dtype.type)])
    except NotImplementedError:  # pandas has no class for some of Arrow's types.
        return frozenset([TEXT if dtype.pyarrow_dtype in _ARROW_TEXT else NUMBER])


def _classes_in(values: Any) -> set[type]:
    objects = np.asarray(values)
    return set(map(type, objects[pd.notna(objects)]))


def _kind_of_class(cls: type) -> str:
    return next((kind for kind, classes in _CLASSES.items() if issubclass(cls, classes)), NUMBER)


def read_frame(
    frame: pd.DataFrame, categorical: tuple[int, ...], missing: float, types: ColumnTypes, label: Callable[[int], str]
) -> tuple[np.ndarray, dict[int, Factorized]]:
    """Return a matrix (n_rows, n_columns) with the numeric columns filled in, and the categorical ones apart."""
    dtypes = frame.dtypes.tolist()
    if not categorical and not types.others and len(set(dtypes)) == 1 and is_plain(dtypes[0]):
        return as_floats(frame.to_numpy(), missing), {}
    wanted, categories = set(categorical), {}
    is_narrow = all(j in wanted or float_type(dtype) is np.float32 for j, dtype in enumerate(dtypes))
    values = np.empty(frame.shape, np.float32 if is_narrow else np.float64, order="F")
    for j, (_, column) in enumerate(frame.items()):
        expected = types.of(j)
        if j in wanted:
            if expected.kind == CODE:
                _check_codes(column, f"Column {label(j)}")
            categories[j] = factorize(column, missing, f"Column {label(j)}")
        elif is_plain(dtypes[j]) and missing != missing and expected.kind not in (INSTANT, DURATION):
            values[:, j] = column.to_numpy()
        else:
            values[:, j] = as_floats(_measurements(dense(column), expected, f"Column {label(j)}"), missing)
    return values, categories


def _check_codes(column: pd.Series, subject: str) -> None:
    """Refuse categories where the model knows only XGBoost's codes, since their dtype may differ from training's."""
    dtype = column.dtype
    are_codes = isinstance(dtype, pd.CategoricalDtype) and dtype.categories.tolist() == [*range(len(dtype.categories))]
    if not are_codes and (is_categorical_dtype(dtype) or kinds_in(dense(column)) - {NUMBER}):
        raise ValueError(
            f"{subject} holds categories, but XGBoost's file has only their codes, as all files before 3.1 do. Import "
            "it with from_xgboost(path, like=frame), where frame has the dtypes of training, or give the codes."
        )


def _measurements(column: pd.Series, expected: ColumnType, subject: str) -> np.ndarray:
    """Read a numeric column, which must hold the kind of value that it held in training, or text that spells it."""
    if expected.kind is None:
        return numbers(column, subject)
    kinds = kinds_in(column)
    if not kinds or (expected.kind == EMPTY and TEXT in kinds):
        return np.full(len(column), np.nan)
    if expected.kind != EMPTY and (others := kinds - {expected.kind, TEXT}):
        found, values = min(others), column.dropna().tolist()
        example = next((value for value in values if _kind_of_class(type(value)) == found), values[0])
        if found == NUMBER:
            numbers(pd.Series([example]), subject)  # A list or the like has its own error.
        raise other_kind(subject, expected.kind, found, example)
    if TEXT not in kinds:
        return numbers(column, subject)
    if is_arrow_text(column.dtype):  # Its values need not become Python objects.
        codes, uniques = pd.factorize(column)
        texts = trimmed(pa.array(uniques.array))
    else:
        codes, levels, _ = factorize(column, np.nan, subject)
        texts = as_texts(levels)
    return np.append(read_texts(texts, expected, subject), np.nan).take(codes)


def is_arrow_text(dtype: Any) -> bool:
    return isinstance(dtype, pd.StringDtype) and dtype.storage != "python"


def factorize(column: Any, missing: float, subject: str) -> Factorized:
    """Return the levels that occur in a Series or a 1-D array, and each row's position among them."""
    if isinstance(column.dtype, pd.CategoricalDtype):
        codes, uniques = _used_categories(column.array)
    elif isinstance(column.dtype, pd.ArrowDtype):
        codes, uniques = pd.factorize(pd.arrays.ArrowExtensionArray(_to_arrow(column)))
    else:
        try:
            codes, uniques = pd.factorize(np.asarray(column) if isinstance(column.dtype, pd.SparseDtype) else column)
        except TypeError as error:
            raise _unusable(subject, f"values that are not single ones ({error})") from error
    if isinstance(uniques.dtype, pd.StringDtype):
        return Factorized(codes, uniques.to_numpy(object).tolist(), True)
    levels = list(map(level_of, uniques.tolist()))
    is_kept = np.array([level == level and level != missing for level in levels], bool)
    return Factorized(_renumber(codes, is_kept), list(itertools.compress(levels, is_kept)), TEXT in _kinds_of(uniques))


def _renumber(codes: np.ndarray, is_kept: np.ndarray) -> np.ndarray:
    """Return the codes as positions among the levels that are kept, with -1 for the others."""
    return codes if is_kept.all() else np.append(np.where(is_kept, np.cumsum(is_kept) - 1, -1), -1).take(codes)


def _used_categories(column: pd.Categorical) -> tuple[np.ndarray, pd.Index]:
    codes = column.codes.astype(np.intp)
    if len(codes) == 1 and codes[0] >= 0:  # One row is served without a pass over all the categories.
        return np.zeros(1, np.intp), column.categories[codes[0] : codes[0] + 1]
    is_used = np.zeros(len(column.categories) + 1, bool)  # The last place takes the missing values' -1.
    is_used[codes] = True
    return _renumber(codes, is_used[:-1]), column.categories[is_used[:-1]]


def numbers(column: Any, subject: str) -> np.ndarray:
    """Return a column as a numeric array, with NaN for nulls. Dates, times and durations are in seconds."""
    column = dense(column if isinstance(column, pd.Series) else pd.Series(column))
    if column.dtype == np.dtype(object) and _kinds_of(column) == {INSTANT} and _classes_in(column) != {datetime.date}:
        # Arrow would cut every value to a date if the first is one.
        column = pd.to_datetime(column.map(lambda value: getattr(value, "start_time", value)), utc=True)
    if isinstance(column.dtype, pd.PeriodDtype):
        column = column.dt.to_timestamp()
    if is_plain(column.dtype):
        return column.to_numpy()
    if column.dtype.kind == "c":
        raise ValueError(f"Complex data not supported: {subject} has dtype {column.dtype}.")
    try:
        array = _to_arrow(column)
    except pa.ArrowException, OverflowError:  # Python objects of several types.
        return _mixed_numbers(column, subject)
    return _arrow_numbers(array, subject)


def _mixed_numbers(column: pd.Series, subject: str) -> np.ndarray:
    values = column.to_numpy(object, na_value=np.nan)
    if (text := next((value for value in values if isinstance(value, str | bytes)), None)) is not None:
        raise _not_numeric(subject, text)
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
        return seconds(array.cast(pa.timestamp("ms")))
    if pa.types.is_time(kind):
        return seconds(array.cast(pa.time64("ns")))
    if pa.types.is_timestamp(kind) or pa.types.is_duration(kind):
        return seconds(array)
    if pa.types.is_decimal(kind):  # Arrow's direct cast is not correctly rounded.
        array = array.cast(pa.string())
    elif not pa.types.is_primitive(kind) or pa.types.is_interval(kind):
        raise _unusable(subject, f"values of type {kind}")
    return (array if kind == pa.float32() else array.cast(pa.float64(), safe=False)).to_numpy(zero_copy_only=False)


def _not_numeric(subject: str, example: Any) -> Exception:
    return ValueError(f"{subject} must be numeric, but holds text such as {example!r}.")


def _unusable(subject: str, what: str) -> Exception:
    return TypeError(
        f"{subject} holds {what}. Each value of the argument must be a string, a number, a boolean, a date or a time: "
        "drop the column or expand it into several."
    )
