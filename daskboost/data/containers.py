"""In-memory inputs, reduced to three containers: NumPy arrays, CSR arrays and pandas DataFrames.

pandas, SciPy and narwhals are imported only when the input calls for them.
"""

import copy
import os
import sys
from collections import Counter
from collections.abc import Mapping
from pathlib import PurePath
from typing import Any

import numpy as np

NUMERIC_KINDS = "biuf"
_BY_POSITION = "position in the array"  # The name of the columns' index in a frame that was made from an array.


def is_instance(value: Any, module: str, *names: str) -> bool:
    """Test `isinstance` without an import: nothing is an instance of a class whose module has not been loaded."""
    return any(isinstance(value, getattr(sys.modules.get(module), name, ())) for name in names)


def is_frame(X: Any) -> bool:
    return is_instance(X, "pandas", "DataFrame")


def is_cube(X: Any) -> bool:
    return is_instance(X, "xarray", "Dataset", "DataArray")


def is_data_array(value: Any) -> bool:
    return is_instance(value, "xarray", "DataArray")


def is_sparse(X: Any) -> bool:
    return hasattr(type(X), "tocsr")


def is_dict(X: Any) -> bool:
    return isinstance(X, dict) and not is_sparse(X)  # SciPy's DOK matrices are dicts too.


def as_container(X: Any) -> Any:
    """Return `X` as a numeric 2-D array, a CSR array or a DataFrame, without a copy if it is one already."""
    if is_frame(X):
        return X
    if is_sparse(X):
        check_matrix(X.shape, X.dtype)
        return as_csr(X)
    if is_instance(X, "zarr", "Group"):
        raise TypeError(_what_to_do_with(X))
    if not isinstance(X, np.ndarray | list | tuple) and (frame := foreign_frame(X)) is not None:
        return frame
    array = as_array(X, "X")
    if not array.ndim and not isinstance(X, np.ndarray | np.number | int | float):
        raise TypeError(_what_to_do_with(X))
    if not array.dtype.names:
        check_matrix(array.shape, array.dtype)
    if array.dtype.kind in NUMERIC_KINDS:
        return array
    import pandas as pd

    frame = pd.DataFrame(array)
    return frame if array.dtype.names else frame.rename_axis(columns=_BY_POSITION)


def _what_to_do_with(X: Any) -> str:
    if isinstance(X, str | os.PathLike):
        readers = {".zarr": "xarray.open_zarr", ".csv": "dask.dataframe.read_csv", ".nc": "xarray.open_dataset"}
        reader = readers.get(PurePath(X).suffix.lower(), "dask.dataframe.read_parquet")
        return (
            f"X is a path, not data. Open it first, as with `{reader}(path)`. "
            "A zarr array opens with `dask.array.from_zarr`, and a binned store with `daskboost.Dataset.open`."
        )
    if is_instance(X, "zarr", "Group"):
        return (
            "X is a zarr group. Open it with `xarray.open_zarr(group.store, group=group.path)`, or pass one of its "
            f"arrays: {sorted(X.array_keys())[:10]}."
        )
    if is_instance(X, "daskboost.data.dataset", "Dataset"):
        return (
            "X is a daskboost.Dataset, which holds only bins, and serves only for training. Pass the rows themselves. "
            "cv(dataset, return_predictions=True) gives its out-of-fold predictions."
        )
    if is_instance(X, "xgboost", "DMatrix") or is_instance(X, "lightgbm", "Dataset"):
        return f"X is another library's {type(X).__name__}. Pass X and y themselves, or daskboost.Dataset(X, y)."
    hint = " Make a table of it with `pandas.DataFrame(X)`." if isinstance(X, Mapping) else ""
    return (
        f"X is a {type(X).__module__.partition('.')[0]} {type(X).__name__}, which cannot be read as a table. Give an "
        f"array, a sparse matrix, a DataFrame or xarray data, in memory or in Dask.{hint}"
    ).replace("builtins ", "")


def has_labels(X: Any) -> bool:
    """Return whether a container's columns were labelled by the user, if only with their numbers."""
    return is_frame(X) and X.columns.name != _BY_POSITION


def as_array(values: Any, argument: str) -> np.ndarray:
    """Return a plain or masked array. Numbers in a list stay numbers beside strings."""
    if is_instance(values, "numpy.ma", "MaskedArray"):
        return np.ma.MaskedArray(np.asarray(values.data), values.mask)
    try:
        array = np.asarray(values)
    except ValueError as error:
        raise ValueError(f"{argument} cannot be read as an array: {error}") from error
    return np.asarray(values, object) if array.dtype.kind in "US" and array is not values else array


def check_matrix(shape: tuple[Any, ...], dtype: np.dtype) -> None:
    if len(shape) > 2:
        raise ValueError(
            f"X must be a table of shape (n_rows, n_columns), but has {len(shape)} axes: {shape}. Wrap X and y as "
            "xarray DataArrays to say which axis holds the columns, or flatten the others."
        )
    if len(shape) != 2:
        raise ValueError(
            f"X must be a table of shape (n_rows, n_columns), but has shape {shape}. Reshape your data with "
            "X.reshape(-1, 1) if it is one column, or X.reshape(1, -1) if it is one row."
        )
    if dtype.kind == "c":
        raise ValueError(f"Complex data not supported: X has dtype {dtype}.")


def as_csr(X: Any) -> Any:
    import scipy.sparse

    if hasattr(X, "check_format"):  # SciPy's conversions trust the indices, as our kernels do.
        try:
            copy.copy(X).check_format(full_check=True)
            if (np.diff(X.indptr) < 0).any():
                raise ValueError("indptr must not fall")
        except ValueError as error:
            raise ValueError(f"X is not a valid sparse matrix: {error}") from error
    return scipy.sparse.csr_array(X.tocsr() if is_sparse(X) else X)


def foreign_frame(X: Any) -> Any:
    """Return a Polars, Arrow or similar table as a DataFrame over the same buffers, and None for anything else."""
    import narwhals

    frame = narwhals.from_native(X, pass_through=True)
    if is_instance(X, "pyarrow", "RecordBatch"):
        frame = narwhals.from_arrow(X, backend="pyarrow")
    if isinstance(frame, narwhals.LazyFrame):
        raise TypeError(f"X is a {type(X).__name__}, which has no rows yet. Collect it, or use a Dask DataFrame.")
    if not isinstance(frame, narwhals.DataFrame):
        return None
    import pandas as pd

    return frame.to_arrow().to_pandas(types_mapper=pd.ArrowDtype, ignore_metadata=False)


def frame_column_names(X: Any, argument: str = "X") -> tuple[str, ...] | None:
    """Return a DataFrame's column names as text, or None for an array or a frame whose columns are just numbered."""
    if not is_frame(X):
        return None
    labels = X.columns.tolist()
    if labels == list(range(len(labels))):
        return None
    names = tuple(map(str, labels))
    if len(set(names)) < len(names):
        repeated = [name for name, count in Counter(names).items() if count > 1]
        raise ValueError(f"{argument} has duplicate column names: {repeated}. Rename or drop them.")
    return names


def integer_labels(X: Any) -> tuple[int, ...]:
    """Return the positions of the columns whose labels are integers.

    A frame whose columns are just numbered is treated as an array, except for its columns of dtype category: XGBoost
    reads those as codes in place of values, so an export must know them.
    """
    if not has_labels(X):
        return ()
    if frame_column_names(X) is None:
        return tuple(j for j, dtype in enumerate(X.dtypes) if dtype.name == "category")
    return tuple(j for j, label in enumerate(X.columns.tolist()) if is_integer(label))


def is_integer(value: Any) -> bool:
    return isinstance(value, int | np.integer) and not isinstance(value, bool)


def slice_rows(rows: Any, start: int, stop: int) -> Any:
    if start == 0 and stop == rows.shape[0]:
        return rows
    if is_sparse(rows):  # Several times faster than SciPy's own slicing.
        first, last = rows.indptr[start], rows.indptr[stop]
        arrays = rows.data[first:last], rows.indices[first:last], rows.indptr[start : stop + 1] - first
        return type(rows)(arrays, shape=(stop - start, rows.shape[1]))
    return getattr(rows, "iloc", rows)[start:stop]


def take_rows(rows: Any, positions: np.ndarray) -> Any:
    if len(positions) == rows.shape[0]:
        return rows
    if type(rows) is np.ndarray and rows.ndim == 2 and rows.flags.f_contiguous:  # It is several times as quick.
        return rows.T.take(positions, axis=1).T
    return getattr(rows, "iloc", rows)[positions]


def concatenate(chunks: list[Any], axis: int = 0) -> Any:
    """Join arrays, which may be masked or sparse."""
    if len(chunks) == 1:
        return chunks[0]
    if any(map(is_sparse, chunks)):
        import scipy.sparse

        stack = scipy.sparse.hstack if axis else scipy.sparse.vstack
        return stack(list(map(as_csr, chunks)), format="csr")
    is_masked = any(is_instance(chunk, "numpy.ma", "MaskedArray") for chunk in chunks)
    return np.ma.concatenate(chunks, axis) if is_masked else np.concatenate(chunks, axis)


def count_stored_values(X: Any) -> int:
    return X.nnz if is_sparse(X) else X.shape[0] * X.shape[1]


def float_type(dtype: Any) -> type:
    """Return float32 if it holds every value of `dtype`, and otherwise float64."""
    return np.float32 if isinstance(dtype, np.dtype) and np.can_cast(dtype, np.float32) else np.float64


def as_floats(array: np.ndarray, missing: float = np.nan) -> np.ndarray:
    """Return a numeric array as floats, with NaN for `missing` and for masked values. The input is never changed."""
    floats: np.ndarray = np.asarray(array, float_type(array.dtype))
    if missing == missing:
        with np.errstate(over="ignore"):  # Compared in the array's own precision, as `array == missing` is.
            floats = np.where(np.asarray(array) == missing, np.nan, floats)
    if is_instance(array, "numpy.ma", "MaskedArray"):
        floats = np.where(np.ma.getmaskarray(array), np.nan, floats)
    return floats
