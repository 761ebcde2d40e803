"""Predictions that keep their rows' labels: a DataArray with its coordinates, or a DataFrame with its ids."""

import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import dask
import numpy as np

from daskboost.data.columns.schema import Encoded, Schema
from daskboost.data.containers import NUMERIC_KINDS, as_container, is_cube, is_data_array, is_frame
from daskboost.data.inputs.chunks import is_dask_frame
from daskboost.data.inputs.cubes import aligned, as_table, as_variables, in_order_of, margin_columns

Predict = Callable[[Any, Any], np.ndarray]  # Of rows in memory, and their base margin or None.


def predict_cube(
    predict: Predict, schema: Schema, X: Any, axes: Mapping[str, Sequence[Any]], base_margin: Any, where: Any
) -> Any:
    """Return a DataArray over the cells of X, and the `axes` of one row's prediction. It is lazy if X is."""
    import xarray as xr

    columns = _columns_of(X, schema)
    lead = max(columns, key=lambda column: (column.ndim, column.chunks is not None))
    cells = xr.broadcast(lead, *columns)[0] if any(set(c.dims) - set(lead.dims) for c in columns) else lead
    for name, value in ("base_margin", base_margin), ("where", where):
        if value is not None and not is_data_array(value):
            raise TypeError(f"With xarray input, {name} must be a DataArray, but is a {type(value).__name__}.")
    if where is not None and where.dtype != bool:
        raise ValueError(f"where must be boolean, but has dtype {where.dtype}. Give a comparison, such as `mask == 1`.")
    margins = [] if base_margin is None else margin_columns(base_margin, cells)
    inputs = [aligned(xr.DataArray(True) if where is None else where, cells, "where")]
    inputs += [
        *(aligned(column, cells, "X") for column in columns),
        *(aligned(m, cells, "base_margin") for m in margins),
    ]
    varying = [j for j, column in enumerate(columns) if column.ndim == cells.ndim] or list(range(len(columns)))
    shared: Any = np.array(functools.partial(_predict_cells, predict, schema, varying))
    variables = [each.variable for each in inputs]
    if chunked := [each for each in (cells, *inputs) if each.chunks]:
        import dask.array as da

        sizes = {dim: own for each in reversed(chunked) for dim, own in each.chunksizes.items()}
        variables = [each.chunk({dim: sizes.get(dim, -1) for dim in each.dims}) for each in variables]
        shared = da.from_delayed(dask.delayed(shared, traverse=False), (), object)  # The model is in the graph once.
    result = xr.apply_ufunc(
        _call,
        xr.Variable((), shared),
        *variables,
        dask="parallelized",
        output_core_dims=[list(axes)],
        output_dtypes=[predict(Encoded(np.empty((0, schema.n_columns))), None).dtype],
        dask_gufunc_kwargs={"output_sizes": {dim: len(labels) for dim, labels in axes.items()}},
    )
    return xr.DataArray(result.transpose(*cells.dims, *axes), cells.coords, name="prediction").assign_coords(axes)


def _columns_of(X: Any, schema: Schema) -> list[Any]:
    """Return a model's columns of an xarray Dataset, or of a DataArray along whichever dimension holds them."""
    cell_dims: list[Hashable] = list(X.dims)
    if is_data_array(X):
        named = [dim for dim in X.indexes if set(schema.names or [None]) <= set(map(str, X.indexes[dim]))]
        sized = named or [dim for dim in X.dims if X.sizes[dim] == schema.n_columns]
        if not sized or (len(sized) > 1 and X.ndim > 2):
            raise ValueError(
                f"Exactly one dimension of X must hold the model's {schema.n_columns} columns, but X has the sizes "
                f"{dict(X.sizes)}. Name the columns in its coordinate, or pass `X.to_dataset(dim)`."
            )
        cell_dims.remove(sized[-1])
    return in_order_of(schema, *as_variables(X, cell_dims))[0]


def _call(function: np.ndarray, *arrays: np.ndarray) -> np.ndarray:
    return np.asarray(function).item()(*arrays)


def _predict_cells(predict: Predict, schema: Schema, varying: list[int], *arrays: np.ndarray) -> np.ndarray:
    """Predict for one chunk. `arrays` are `where`, the columns and any base margins, and broadcast together."""
    where, *inputs = map(np.asarray, arrays)
    shape = np.broadcast_shapes(*map(np.shape, arrays))
    values = schema.encode_table(schema.read(as_table(inputs[: schema.n_columns], shape, schema.names)))
    is_known = functools.reduce(np.logical_or, (~np.isnan(values[:, j]) for j in varying))
    is_wanted = np.broadcast_to(where, shape).reshape(-1) & is_known
    rows = slice(None) if is_wanted.all() else np.flatnonzero(is_wanted)
    margins = as_table(inputs[schema.n_columns :], shape, None)[rows] if inputs[schema.n_columns :] else None
    predicted = predict(Encoded(values[rows]), margins)
    result = np.full(
        (len(values), *predicted.shape[1:]), np.nan if predicted.dtype.kind == "f" else -1, predicted.dtype
    )
    result[rows] = predicted
    return result.reshape(*shape, *predicted.shape[1:])


def map_cells(function: Callable[[np.ndarray], np.ndarray], margins: Any, dim: str, new_dim: str) -> Any:
    """Apply a function of rows of margins to a DataArray of them. Missing cells stay so: NaN, or None among text.

    Several margins lie along `dim`, and several results along `new_dim`.
    """
    import xarray as xr

    has_several = margins.dims[-1] == dim
    empty = function(np.empty((0, *margins.shape[-1:] * has_several)))
    dtype = np.dtype(np.float64 if empty.dtype.kind in NUMERIC_KINDS else object)
    return xr.apply_ufunc(
        functools.partial(_map_known, function, has_several, dtype),
        margins,
        dask="parallelized",
        input_core_dims=[[dim] * has_several],
        output_core_dims=[[new_dim] * (empty.ndim - 1)],
        output_dtypes=[dtype],
        dask_gufunc_kwargs={"output_sizes": dict(zip([new_dim], empty.shape[1:], strict=False))},
    )


def _map_known(function: Callable[..., np.ndarray], has_several: bool, dtype: np.dtype, margins: np.ndarray) -> Any:
    is_known = ~np.isnan(margins[..., 0] if has_several else margins)
    mapped = function(margins[is_known])
    result = np.full((*is_known.shape, *mapped.shape[1:]), None if dtype.hasobject else np.nan, dtype)
    result[is_known] = mapped
    return result


Columns = Callable[[Any, Any], dict[str, Any]]  # As `Predict`, but it gives named columns.


def predict_frame(columns_of: Columns, schema: Schema, frame: Any, keep: Any, base_margin: Hashable | None) -> Any:
    """Return the `keep` columns of a pandas or Dask DataFrame beside the predicted ones, on the frame's own index."""
    if is_cube(frame) or not hasattr(frame, "columns"):
        raise TypeError(f"predict_frame takes a DataFrame, but was given a {type(frame).__name__}. Call predict.")
    frame = frame if is_dask_frame(frame) or is_frame(frame) else as_container(frame)
    empty = frame._meta if is_dask_frame(frame) else frame.iloc[:0]
    keep, others = [keep] if isinstance(keep, str) else list(keep), [] if base_margin is None else [base_margin]
    if absent := [name for name in keep + others if name not in empty.columns]:
        raise ValueError(f"The frame has no column {absent[0]!r}. Its index is kept in any case.")
    # A model without names takes all other columns, in order.
    features = list(schema.select(empty if schema.names else empty.drop(columns=keep + others)).columns)
    predicted = columns_of(Encoded(np.empty((0, schema.n_columns))), None)
    if taken := [name for name in keep if name in predicted]:
        raise ValueError(f"keep has the column {taken[0]!r}, which the predictions would replace. Rename it.")
    function = functools.partial(_predict_partition, columns_of, features, keep, base_margin)
    if not is_dask_frame(frame):
        return function(frame)
    needed = frame[list(dict.fromkeys(keep + others + features))]
    return needed.map_partitions(_apply, dask.delayed(function, pure=False), meta=empty[keep].assign(**predicted))


def _apply(partition: Any, function: Callable[[Any], Any]) -> Any:
    return function(partition)


def _predict_partition(columns_of: Columns, features: list[Any], keep: list[Any], margin: Any, frame: Any) -> Any:
    return frame[keep].assign(**columns_of(frame[features], None if margin is None else frame[margin].to_numpy()))
