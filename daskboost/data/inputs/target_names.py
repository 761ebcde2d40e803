"""The names of several targets, by which the columns of any later y are matched to those of the first."""

from typing import Any

from daskboost.data.containers import (
    as_array,
    foreign_frame,
    frame_column_names,
    is_cube,
    is_data_array,
    is_frame,
    is_instance,
)
from daskboost.data.inputs.chunks import Opened, is_dask_frame

TARGET_DIM = "target"


def target_names_of(y: Any) -> tuple[str, ...] | None:
    """Return the names of a y's columns or variables, if it has several."""
    if isinstance(y, Opened):
        names = y.names
    elif is_instance(y, "xarray", "Dataset"):
        names = tuple(map(str, y.data_vars))
    elif is_frame(y) or is_dask_frame(y):
        names = frame_column_names(getattr(y, "_meta", y), "y")
    else:
        names = frame_column_names(foreign_frame(y), "y") if hasattr(y, "columns") else None
    return names if names and len(names) > 1 else None


def count_targets(y: Any, X: Any) -> int:
    """Return the number of columns in y, without computing it."""
    y = _with_targets_as_variables(y, X)
    if is_cube(y):
        return 1 if is_data_array(y) else len(y.data_vars)
    shape = y._meta.shape if is_dask_frame(y) else y.shape if hasattr(y, "shape") else as_array(y, "y").shape
    return shape[1] if len(shape) == 2 else 1


def in_target_order(y: Any, X: Any, wanted: tuple[str, ...] | None) -> Any:
    """Return y with the `wanted` targets, in their order. A y whose columns have no names is taken as it is."""
    y = _with_targets_as_variables(y, X)
    names = target_names_of(y)
    if names is None or wanted is None or names == wanted:
        return y
    if absent := [name for name in wanted if name not in names]:
        raise ValueError(f"y lacks the target {absent[0]!r}. It has {list(names)!r:.200}.")
    if is_instance(y, "xarray", "Dataset") or is_frame(y) or is_dask_frame(y):
        labels = list(y.data_vars if is_instance(y, "xarray", "Dataset") else y.columns)
        return y[[labels[names.index(name)] for name in wanted]]
    return foreign_frame(y)[list(wanted)].to_numpy(float, na_value=float("nan"))


def _with_targets_as_variables(y: Any, X: Any) -> Any:
    """Turn a DataArray's dimension of targets into variables.

    That is one called "target", or one that X lacks and that has no numbers or dates for coordinates. Along those, as
    along time, X is repeated.
    """
    if not is_data_array(y) or y.ndim < 2:
        return y
    lacking = [dim for dim in y.dims if dim not in getattr(X, "dims", y.dims)]
    dims = [dim for dim in lacking if dim not in y.coords or y[dim].dtype.kind in "OUST"]
    dims = [TARGET_DIM] if TARGET_DIM in y.dims else dims
    if len(dims) > 1:
        raise ValueError(f"X lacks the dimensions {dims} of y. Name the one that holds the targets {TARGET_DIM!r}.")
    return y.to_dataset(dims[0]) if dims else y
