"""`Model`, the fitted ensemble as users see it, and `load`."""

import hashlib
import math
import threading
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np

from daskboost.data.columns.schema import Encoded, Schema
from daskboost.data.columns.single_row import RowEncoder
from daskboost.data.containers import as_container, is_cube, is_dict, is_frame, is_instance
from daskboost.data.inputs.map_rows import is_lazy, map_rows, rows_beside
from daskboost.losses.catalog import objective_from
from daskboost.model.explanation import as_explanation
from daskboost.model.forest import Forest, count_levels
from daskboost.model.inspection import display_names, feature_importance, node_frame, summary
from daskboost.model.io.json_format import decode, encode
from daskboost.model.io.xgboost_export import encode_for_xgboost
from daskboost.model.notebook import as_html
from daskboost.model.plots import plot_history, plot_importance, plot_tree
from daskboost.model.predict.labelled import predict_cube, predict_frame
from daskboost.model.predict.predictor import Predictor, bias_of
from daskboost.model.report import Report
from daskboost.model.tree import Ensemble
from daskboost.options import THREADS, check_argument, integer, one_of
from daskboost.runtime.locations import File, StorageOptions, name_of, read_file, write_file

if TYPE_CHECKING:
    import pandas as pd

_OUTPUTS = one_of("response", "margin", "leaf", "contributions", "interactions")
_SHAP_AXES = {"contributions": ["feature"], "interactions": ["feature", "other_feature"]}
_MOST_CHUNK_BYTES = 2**27


class _Request(NamedTuple):
    """The checked arguments of `Model.predict`, which travel with each chunk's task."""

    output: str
    n_rounds: int
    n_jobs: int | None


class Model(Ensemble):
    """A fitted ensemble, as `daskboost.train`, `daskboost.load` and `daskboost.from_xgboost` return it.

    It is plain data: it pickles, and predicts without a cluster. Treat it as read-only.

    Attributes
    ----------
    schema : Schema
        The columns: their number, names and categories.
    objective : dict
        The loss's name and parameters.
    base_margin : float64 array of shape (n_outputs,)
        The margin before any tree.
    output_names : list
        For each output, its target's name, its quantile, or else its number.
    rounds : list of Round
    options : dict
        The learning options, with defaults resolved.
    history : dict
        ``history[evaluation set][metric]`` lists a value for each round.
    best_iteration : int or None
        The round, counted from 0, that scored best, if training looked for one.
    report : Report or None
        What the fit did: its runner, workers, traffic and times. It is not saved, so a loaded model has None.
    """

    report: Report | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self._predictors: dict[int, Predictor] = {}
        self._packing = threading.Lock()

    def predict(
        self,
        X: Any,
        *,
        output: str = "response",
        n_rounds: int | None = None,
        base_margin: Any = None,
        where: Any = None,
        n_jobs: int | None = None,
    ) -> Any:
        """Predict for each row of X: a lazy Dask array for Dask or zarr input, otherwise a NumPy array.

        For xarray input it is a DataArray over the cells, which is lazy if the input is.

        Parameters
        ----------
        X : array, DataFrame, sparse matrix, xarray object or dict
            A DataFrame's columns are matched by name, and its categories by value. A dict is one row, by column name.
        output : {"response", "margin", "leaf", "contributions", "interactions"}
            Responses and margins have shape (n,), or (n, k) for k outputs. "leaf" gives (n, n_trees) node numbers, as
            in `to_frame`. "contributions" gives exact SHAP values that sum to the margin: (n, n_columns + 1), or
            (n, k, n_columns + 1), with the bias last. "interactions" divides each among pairs of columns, along one
            more axis of that length.
        n_rounds : int, optional
            Predict as the model did after this many rounds. By default, all.
        base_margin : array of shape (n,) or (n, k), optional
            Each row's margin before any tree, in place of the model's own.
        where : boolean DataArray, optional
            For xarray input, the cells to predict. The others are missing, as are those whose varying inputs all are.
        n_jobs : int, optional
            Threads. By default every core, or one inside a Dask task.
        """
        request = self._checked_request(output, n_rounds, base_margin, n_jobs)
        is_plain = type(X) in (np.ndarray, dict)
        if not is_plain and is_cube(X):
            return predict_cube(
                partial(_predict_rows, (self, request)), self.schema, X, self._axes(request), base_margin, where
            )
        if where is not None:
            raise ValueError("where would be ignored: it is for xarray input. Select the rows of X instead.")
        if is_plain or not is_lazy(X):
            if base_margin is not None:
                base_margin = rows_beside(X, {"base_margin": base_margin})["base_margin"]
            return _predict_rows((self, request), X, base_margin)
        _check_lazy_columns(self.schema, X)
        # An empty prediction says what the chunks will look like.
        empty = self._predict_encoded(np.empty((0, self.schema.n_columns)), None, request)
        if output == "interactions":
            X = _in_small_chunks(X, _MOST_CHUNK_BYTES // (8 * math.prod(empty.shape[1:])))
        return map_rows(
            X, _predict_rows, (self, request), {"base_margin": base_margin}, shape=empty.shape[1:], dtype=empty.dtype
        )

    def predict_frame(
        self,
        frame: Any,
        *,
        keep: Any = (),
        output: str = "response",
        n_rounds: int | None = None,
        base_margin: Any = None,
    ) -> Any:
        """Return a DataFrame of the `keep` columns and "prediction", on the frame's own index. It is lazy for Dask.

        Each partition is predicted where it is made, so ids stay with their rows after any filter, join or shuffle.
        Several outputs are "prediction_" and their `output_names`. `output` is "response", "margin" or "leaf", and
        `base_margin` names a column.
        """
        check_argument("output", output, one_of("response", "margin", "leaf"))
        request = self._checked_request(output, n_rounds, base_margin, None)
        return predict_frame(partial(_named_outputs, (self, request)), self.schema, frame, keep, base_margin)

    def explain(self, X: Any, *, n_rounds: int | None = None, base_margin: Any = None) -> Any:
        """Return the contributions of a table in memory as a `shap.Explanation`, which shap's plots take."""
        if is_lazy(X) or is_cube(X):
            raise TypeError(
                "An Explanation is held in memory, so explain takes a table that is too. Compute a sample of the rows, "
                "or call predict(X, output='contributions'), which is lazy."
            )
        X = as_container(X)
        return as_explanation(
            self, X, self.predict(X, output="contributions", n_rounds=n_rounds, base_margin=base_margin)
        )

    def _axes(self, request: _Request) -> dict[str, list[Any]]:
        """Return the dimensions of one cell's prediction, with their coordinates."""
        shape = self._predict_encoded(np.empty((0, self.schema.n_columns)), None, request).shape[1:]
        if request.output == "leaf":
            return {"tree": list(range(shape[0]))}
        features = {dim: [*display_names(self.schema), "bias"] for dim in _SHAP_AXES.get(request.output, ())}
        return ({self.output_kind: self.output_names} if len(shape) > len(features) else {}) | features

    def _checked_request(self, output: str, n_rounds: int | None, base_margin: Any, n_jobs: int | None) -> _Request:
        check_argument("output", output, _OUTPUTS)
        if output == "leaf" and base_margin is not None:
            raise ValueError("base_margin would be ignored: it has no effect on output='leaf'.")
        if n_jobs is not None:
            check_argument("n_jobs", n_jobs, THREADS)
        if n_rounds is None:
            return _Request(output, len(self.rounds), n_jobs)
        check_argument("n_rounds", n_rounds, integer(0, self.n_rounds))
        return _Request(output, int(n_rounds), n_jobs)

    def _predict_encoded(self, X: Any, base_margin: Any, request: _Request) -> np.ndarray:
        """Predict for rows that the schema has encoded, as a dense array or a CSR matrix."""
        predictor = self._predictors.get(request.n_rounds) or self._pack(request.n_rounds)
        if request.output == "leaf":
            return predictor.leaves(X, request.n_jobs)
        margins = np.empty((X.shape[0], len(self.base_margin)))
        margins[:] = self.base_margin if base_margin is None else _checked_margins(base_margin, margins.shape)
        if request.output in _SHAP_AXES:
            result = predictor.contributions(X, request.n_jobs, in_pairs=request.output == "interactions")
            bias_of(result)[:] += margins
        else:
            predictor.add_margins(X, margins, request.n_jobs)
            if request.output == "response":
                return self._response(margins)
            result = margins
        return result[:, 0] if len(self.base_margin) == 1 else result

    def _pack(self, n_rounds: int) -> Predictor:
        """Return the predictor for `n_rounds`. That of the whole model is kept, and so is the latest other one."""
        with self._packing:
            if n_rounds not in self._predictors:
                forest, n_levels = Forest.scaled(self.rounds[:n_rounds]), count_levels(self.schema.levels)
                forest.check(n_levels, self.n_outputs)
                kept = {n: predictor for n, predictor in self._predictors.items() if n == self.n_rounds}
                absent_values = np.array(self.schema.absent_values, np.float64)
                self._predictors = {**kept, n_rounds: Predictor(forest, n_levels, absent_values, self.n_outputs)}
            return self._predictors[n_rounds]

    @cached_property
    def _response(self) -> Any:
        return objective_from(self.objective).response

    @cached_property
    def _row_encoder(self) -> RowEncoder:
        return RowEncoder(self.schema)

    def thresholds(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the column and the threshold of every numeric split, as two arrays."""
        forest = Forest.of(self.rounds)
        numeric = forest.splits[~forest.nodes["is_categorical"][forest.splits]]
        return forest.nodes["feature"][numeric], forest.nodes["threshold"][numeric]

    def feature_importance(self, kind: str = "gain", *, output: Any = None) -> np.ndarray:
        """Return for each column, in order, the total "gain" or "cover" of the splits on it, or their "count".

        With `output`, one of `output_names`, only that output's trees count. Gains are in the units of each target.
        """
        return feature_importance(self, kind, output)

    def to_frame(self) -> "pd.DataFrame":
        """Return a DataFrame with one row for each node of each tree."""
        return node_frame(self)

    def plot_importance(self, kind: str = "gain", *, output: Any = None, max_features: int = 20, ax: Any = None) -> Any:
        """Draw `feature_importance` for the leading columns. Returns the matplotlib axes."""
        return plot_importance(self, kind, output, max_features, ax)

    def plot_history(self, metric: str | None = None, *, ax: Any = None) -> Any:
        """Draw one metric, by default the last, against rounds for each evaluation set. Returns the matplotlib axes."""
        return plot_history(self, metric, ax)

    def plot_tree(self, tree: int = 0, *, max_depth: int = 4, ax: Any = None) -> Any:
        """Draw one tree, numbered as in `to_frame`, down to `max_depth`. Returns the matplotlib axes."""
        return plot_tree(self, tree, max_depth, ax)

    def save(self, path: File, *, storage_options: StorageOptions = None) -> None:
        """Write the model as JSON, to an open file or atomically at a path or an fsspec URL. `load` reads it."""
        write_file(path, self.to_bytes(), storage_options)

    def to_xgboost(
        self, path: File, *, like: "pd.DataFrame | None" = None, storage_options: StorageOptions = None
    ) -> None:
        """Write the model in XGBoost's JSON format. What that cannot express raises ValueError.

        XGBoost refuses a DataFrame whose dtypes list categories that the file does not. It lists those of the training
        frame, unless the model has been saved since. Pass another as `like`, with or without rows, to list its own.
        They go where unseen categories go.
        """
        if name_of(path).lower().endswith(".ubj"):
            raise ValueError(f"XGBoost would read {name_of(path)} as binary, but the export is JSON. End it in .json.")
        write_file(path, encode_for_xgboost(self, like), storage_options)

    def to_bytes(self) -> bytes:
        """Return what `save` writes. Equal models give equal bytes."""
        return encode(self)

    @classmethod
    def from_bytes(cls, content: bytes) -> Self:
        """Return the model that `to_bytes` described, checked as `daskboost.load` checks a file."""
        return cls(**decode(content, "The model"))

    def __getstate__(self) -> dict[str, bytes]:
        return {"file": self.to_bytes()}

    def __setstate__(self, state: dict[str, bytes]) -> None:
        Model.__init__(self, **decode(state["file"], "The model"))

    def __dask_tokenize__(self) -> str:
        return hashlib.sha256(self.to_bytes()).hexdigest()

    def __sizeof__(self) -> int:
        return sum(tree.nodes.nbytes + tree.categories.nbytes for this in self.rounds for tree in this.trees)

    def __repr__(self) -> str:
        return summary(self)

    def _repr_html_(self) -> str:
        return as_html(self, self.report)


def load(path: File, *, storage_options: StorageOptions = None) -> Model:
    """Read the model that `Model.save` wrote at a local path or an fsspec URL, or in an open file.

    No code is run. A file that is truncated, inconsistent or from a newer release raises ValueError.
    """
    return Model(**decode(read_file(path, storage_options), f"The model file {name_of(path)}"))


def _named_outputs(shared: tuple[Model, _Request], X: Any, base_margin: Any) -> dict[str, np.ndarray]:
    predicted = _predict_rows(shared, X, base_margin)
    if predicted.ndim == 1:
        return {"prediction": predicted}
    names = range(predicted.shape[1]) if shared[1].output == "leaf" else shared[0].output_names
    return {f"prediction_{name}": own for name, own in zip(names, predicted.T, strict=True)}


def _predict_rows(shared: tuple[Model, _Request], X: Any, base_margin: Any = None) -> np.ndarray:
    """Encode rows that are in memory, and predict for them. Each chunk of lazy input runs this as its task."""
    model, request = shared
    if isinstance(X, np.ndarray | Encoded):
        return model._predict_encoded(model.schema.encode(X), base_margin, request)
    if is_dict(X):
        return model._predict_encoded(model._row_encoder.of_mapping(X), base_margin, request)
    if is_frame(X) and len(X) == 1:
        return model._predict_encoded(model._row_encoder.of_frame(X), base_margin, request)
    # A DataFrame stays column-major: the kernels read any order, and transposing would take as long as they do.
    return model._predict_encoded(model.schema.encode_table(model.schema.read(as_container(X))), base_margin, request)


def _in_small_chunks(X: Any, most_rows: int) -> Any:
    """Cut an array's chunks down to this many rows. Those of a DataFrame have no known size."""
    import dask.array as da

    X = da.from_zarr(X) if is_instance(X, "zarr", "Array") else X
    is_large = isinstance(X, da.Array) and max(X.chunks[0]) > most_rows
    return X.rechunk({0: max(most_rows, 1)}) if is_large else X


def _check_lazy_columns(schema: Schema, X: Any) -> None:
    """Refuse the wrong columns now, not when the result is computed."""
    if hasattr(X, "columns"):
        schema.select(X._meta)
    elif X.ndim == 2 and not np.isnan(X.shape[1]):
        schema.check_width(X.shape[1])


def _checked_margins(base_margin: Any, shape: tuple[int, ...]) -> np.ndarray:
    margins = np.asarray(base_margin, np.float64)
    expected = shape[:1] if shape[1] == 1 else shape
    if margins.shape not in (shape, expected):
        raise ValueError(f"base_margin must have shape {expected}, but has {margins.shape}.")
    if not np.isfinite(margins).all():
        raise ValueError("base_margin holds NaN or infinity. Give every row a finite margin.")
    return margins.reshape(shape)
