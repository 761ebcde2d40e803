"""xarray objects as tables. A row is a cell of the label, in the order of its dimensions, and a column is a variable.

The rows come in bands: runs of consecutive cells that form a box. A band is put together from the pieces of the chunks
that it meets, so nothing is stacked or rechunked. xarray is imported only once there is such an object.
"""

import itertools
import math
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
from dask.core import flatten
from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import List, Task, TaskRef

from daskboost.data.columns.schema import Schema
from daskboost.data.containers import NUMERIC_KINDS, float_type, is_cube, is_data_array, is_instance
from daskboost.data.inputs.chunks import Chunks, Graph, Opened, new_name
from daskboost.data.inputs.target_names import target_names_of

_LEAST_BAND_BYTES, _MOST_BAND_BYTES = 2**24, 2**26


def as_variables(X: Any, cell_dims: Sequence[Hashable]) -> tuple[list[Any], tuple[str, ...] | None]:
    """Return the columns of an xarray Dataset or DataArray, each a DataArray, and their names if they have any."""
    if is_instance(X, "xarray", "Dataset"):
        for name, variable in X.data_vars.items():
            if extra := [dim for dim in variable.dims if dim not in cell_dims]:
                raise ValueError(
                    f"The variable {name!r} has the dimension {extra[0]!r}, which y lacks. Select or average along it, "
                    f"or make a variable of each entry with `to_dataset({extra[0]!r})`."
                )
        return list(X.data_vars.values()), tuple(map(str, X.data_vars))
    extra = [dim for dim in X.dims if dim not in cell_dims]
    if len(extra) != 1:
        raise ValueError(
            f"A DataArray as X needs exactly one dimension that y lacks, for its columns, but X has {X.dims} and y has "
            f"{tuple(cell_dims)}. For one column, pass `X.to_dataset(name=...)`."
        )
    labels = X[extra[0]].values.tolist()
    columns = [X.isel({extra[0]: j}, drop=True) for j in range(len(labels))]
    return columns, None if labels == list(range(len(labels))) else tuple(map(str, labels))


def margin_columns(margin: Any, cells: Any) -> list[Any]:
    """Return a base margin as a DataArray for each output. It has several along a dimension that the cells lack."""
    return as_variables(margin, cells.dims)[0] if set(margin.dims) - set(cells.dims) else [margin]


def in_order_of(schema: Schema, columns: list[Any], names: tuple[str, ...] | None) -> tuple[list[Any], Any]:
    """Return the columns that a schema has, and their names, matched as a DataFrame's would be."""
    import pandas as pd

    places = schema.locate(pd.DataFrame(columns=names) if names else np.empty((0, len(columns))))
    return (columns, names) if places is None else ([columns[j] for j in places], schema.names)


def aligned(variable: Any, cells: Any, argument: str) -> Any:
    """Return a DataArray at the coordinates of `cells`, with its dimensions in their order."""
    for dim in variable.dims:
        if dim not in cells.dims:
            raise ValueError(f"{argument} has the dimension {dim!r}, which the cells lack: they have {cells.dims}.")
        if dim in variable.indexes and dim in cells.indexes and not variable.indexes[dim].equals(cells.indexes[dim]):
            own, wanted = variable.indexes[dim], cells.indexes[dim]
            if not own.is_unique or (places := own.get_indexer(wanted)).min(initial=0) < 0:
                raise ValueError(
                    f"{argument} does not have each {dim!r} of the cells exactly once. Select the cells that both have "
                    f"with `xarray.align`, or regrid with `reindex_like(..., method='nearest')`."
                )
            variable = variable.isel({dim: places})
        elif variable.sizes[dim] != cells.sizes[dim]:
            raise ValueError(
                f"{argument} has {variable.sizes[dim]} entries along {dim!r}, but the cells have {cells.sizes[dim]}."
            )
    return variable.transpose(*cells.dims, missing_dims="ignore")


def as_table(columns: Sequence[np.ndarray], shape: tuple[int, ...], names: tuple[str, ...] | None) -> Any:
    """Return arrays that broadcast to `shape` as the columns of a matrix, or of a DataFrame unless all are numbers."""
    if all(column.dtype.kind in NUMERIC_KINDS for column in columns):
        table = np.empty((len(columns), *shape), np.result_type(*(float_type(column.dtype) for column in columns)))
        for target, column in zip(table, columns, strict=True):
            target[...] = column
        return table.reshape(len(columns), -1).T
    import pandas as pd

    flat = (np.broadcast_to(column, shape).reshape(-1) for column in columns)
    return pd.DataFrame(dict(zip(names or range(len(columns)), flat, strict=True)))


def open_cubes(arguments: Mapping[str, Any], schema: Schema | None = None) -> dict[str, Any]:
    """Return the row arguments, with those from xarray as lazy rows. X gets the columns of any `schema`."""
    X: Any = arguments.get("X")
    y: Any = arguments.get("y")
    if not (is_cube(X) or (X is None and is_cube(y))):
        # Beside an X of another kind, a DataArray is matched by position as any array is.
        if is_instance(y, "xarray", "Dataset"):
            raise ValueError("y is an xarray Dataset, but X is not from xarray. Pass y.to_dataframe().")
        return {name: value.data if is_data_array(value) else value for name, value in arguments.items()}
    variables = {name: [value] for name, value in arguments.items() if name != "X" and is_cube(value)}
    if is_instance(y, "xarray", "Dataset"):
        if not y.data_vars:
            raise ValueError("y is a Dataset with no variables.")
        variables["y"] = list(y.data_vars.values())
    cells = max(variables["y"], key=lambda target: target.ndim) if is_cube(y) else _rows_of(X)
    names = None
    if X is not None:
        if schema and schema.names and is_instance(X, "xarray", "Dataset"):  # The others may have any dimensions.
            X = X[[name for name in X.data_vars if str(name) in schema.names]]
        columns, names = as_variables(X, cells.dims)
        variables["X"], names = in_order_of(schema, columns, names) if schema else (columns, names)
        if not columns or not cells.size:
            raise ValueError(f"X is empty: it has {len(columns)} variables over {cells.size} cells.")
    if "base_margin" in variables:
        variables["base_margin"] = margin_columns(arguments["base_margin"], cells)
    variables = {name: [aligned(each, cells, name) for each in listed] for name, listed in variables.items()}
    return {**arguments, **_Bands(cells.sizes, variables).open({"X": names, "y": target_names_of(y)})}


def _rows_of(X: Any) -> Any:
    """Return the cells of an X whose labels are not from xarray, which is unambiguous only for a table."""
    if len(X.dims) != (2 if is_data_array(X) else 1):
        raise ValueError(f"X has the dimensions {tuple(X.dims)}, so y must be a DataArray, to say which are the cells.")
    return X[next(iter(X.dims))]


class _Bands:
    """A division of the cells into boxes of a bounded size, which follows the chunks as far as that allows."""

    def __init__(self, sizes: Mapping[Hashable, int], variables: dict[str, list[Any]]) -> None:
        self._sizes, self._variables, dims = sizes, variables, list(sizes)
        every = list(itertools.chain.from_iterable(variables.values()))
        row_bytes = sum(max(variable.dtype.itemsize, 4) for variable in every)
        step_bytes = [row_bytes * math.prod(sizes[dim] for dim in dims[axis + 1 :]) for axis in range(len(dims))]
        axis = next((axis for axis, n in enumerate(step_bytes) if n <= _MOST_BAND_BYTES), len(dims) - 1)
        depths = [max((max(v.chunksizes[dim]) for v in every if dim in v.dims and v.chunks), default=1) for dim in dims]
        least, most = (max(n // step_bytes[axis], 1) for n in (_LEAST_BAND_BYTES, _MOST_BAND_BYTES))
        step = depths[axis] * max(least // depths[axis], 1)
        step = math.ceil(step / math.ceil(step / most))
        self._steps = dict.fromkeys(dims[:axis], 1) | {dims[axis]: step} | {dim: sizes[dim] for dim in dims[axis + 1 :]}
        cuts = [[slice(i, min(i + n, sizes[dim])) for i in range(0, sizes[dim], n)] for dim, n in self._steps.items()]
        self._boxes = [dict(zip(dims, box, strict=True)) for box in itertools.product(*cuts)]
        # All chunks at one depth are held until the last band that meets them is done.
        self._is_deep = any(
            n > 1 and n * size > 2 * _MOST_BAND_BYTES for n, size in zip(depths, step_bytes, strict=True)
        )

    def open(self, names: Mapping[str, tuple[str, ...] | None]) -> dict[str, Opened]:
        """Return each argument's rows. `names` has those of the columns, by argument."""
        import dask.array as da

        pieces = {name: [self._pieces(variable) for variable in listed] for name, listed in self._variables.items()}
        arrays = [array for listed in pieces.values() for each in listed for array in each]
        keys = list(dict.fromkeys(flatten([array.__dask_keys__() for array in arrays])))
        graph = dict(da.optimize(HighLevelGraph.merge(*(array.__dask_graph__() for array in arrays)), keys))
        chunks = {name: self._add_tasks(graph, name, listed, names.get(name)) for name, listed in pieces.items()}
        return {
            name: Opened(graph, own, names.get(name), keys if self._is_deep else None) for name, own in chunks.items()
        }

    def _pieces(self, variable: Any) -> list[Any]:
        """Return a Dask array of the variable in each box, with length 1 along the dimensions that it lacks."""
        import dask.array as da

        chunked = variable if variable.chunks else variable.chunk({dim: self._steps[dim] for dim in variable.dims})
        data = da.asarray(chunked.data)
        return [data[tuple(box[dim] if dim in variable.dims else None for dim in box)] for box in self._boxes]

    def _add_tasks(self, graph: Graph, argument: str, pieces: list[list[Any]], names: Any) -> Chunks:
        is_table = argument == "X" or len(pieces) > 1
        name, lengths = new_name("band"), []
        for i, (box, *arrays) in enumerate(zip(self._boxes, *pieces, strict=True)):
            shape, key = tuple(part.stop - part.start for part in box.values()), (name, i)
            nested = List(*(_references(array.__dask_keys__()) for array in arrays))
            graph[key] = Task(key, _join_band, nested, shape, names, is_table)
            lengths.append(math.prod(shape))
        meta = _join_band([[np.empty(0, each[0].dtype)] for each in pieces], (0,), names, is_table)
        n_rows = sum(lengths) if isinstance(meta, np.ndarray) else math.nan  # A frame has to be looked at in any case.
        return Chunks([[(name, i)] for i in range(len(lengths))], lengths, meta, (n_rows, *meta.shape[1:]))


def _references(keys: Any) -> Any:
    return List(*map(_references, keys)) if isinstance(keys, list) else TaskRef(keys)


def _join_band(nested: list[Any], shape: tuple[int, ...], names: tuple[str, ...] | None, is_table: bool) -> Any:
    """Return the rows of one box, given each column's pieces as nested lists."""
    columns = [flat[0] if len(flat := list(flatten(pieces))) == 1 else np.block(pieces) for pieces in nested]
    return as_table(columns, shape, names) if is_table else np.broadcast_to(columns[0], shape).reshape(-1)
