"""What the three estimators share."""

import copy
import functools
import warnings
from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import Any, Self

import numpy as np
from dask.tokenize import normalize_token
from sklearn.base import BaseEstimator
from sklearn.exceptions import DataConversionWarning
from sklearn.utils.validation import check_is_fitted

from daskboost.data.containers import is_cube
from daskboost.data.dataset import BIN_LIMITS
from daskboost.data.inputs.chunks import is_lazy
from daskboost.data.inputs.execution import Executor, active_client
from daskboost.estimators.saving import decode_estimator, encode_estimator
from daskboost.estimators.scoring import ScoredRows
from daskboost.model.inspection import gain_shares
from daskboost.model.model import Model
from daskboost.model.predict.labelled import map_cells
from daskboost.options import FLAG, Options, check_argument, integer, is_default
from daskboost.runtime.locations import File, StorageOptions, name_of, read_file, write_file
from daskboost.training import EachSet, initial_model, train

Arguments = dict[str, Any]  # of `train`: the data and the options


def suggesting_names[Kind: type](kind: Kind) -> Kind:
    """Have a dataclass's constructor answer an unknown name as `train` does, with the nearest option."""
    construct, known = vars(kind)["__init__"], {field.name for field in fields(kind)}

    @functools.wraps(construct)
    def checked(self: Any, **given: Any) -> None:
        if unknown := given.keys() - known:
            Options.checked(dict.fromkeys(sorted(unknown)))
        construct(self, **given)

    kind.__init__ = checked  # type: ignore[misc]
    return kind


class _Secrets(dict):
    """Storage options, which scikit-learn would otherwise print with an estimator's other parameters."""

    def __repr__(self) -> str:
        return "{...}"


@dataclass(kw_only=True, repr=False, eq=False)
class Estimator(Options, BaseEstimator):
    """An estimator's parameters are the fields of `Options`, and those declared here."""

    warm_start: bool = False

    def fit(
        self,
        X: Any,
        y: Any = None,
        sample_weight: Any = None,
        *,
        base_margin: Any = None,
        qid: Any = None,
        eval_set: EachSet = None,
        sample_weight_eval_set: EachSet = None,
        base_margin_eval_set: EachSet = None,
        eval_qid: EachSet = None,
        init_model: Any = None,
        verbose: bool | int | None = None,
    ) -> Self:
        """Fit the trees. The arguments are those of `daskboost.train`; `verbose` overrides the option of that name.

        With `warm_start`, a fitted estimator keeps its rounds and adds more, up to `n_estimators` in all.
        """
        check_argument("warm_start", self.warm_start, FLAG)
        arguments = self._arguments(X, y, sample_weight, base_margin=base_margin, qid=qid, init_model=init_model)
        arguments.update(eval_set=eval_set, sample_weight_eval_set=sample_weight_eval_set, eval_qid=eval_qid)
        arguments.update(
            base_margin_eval_set=base_margin_eval_set, verbose=self.verbose if verbose is None else verbose
        )
        continues = self.warm_start and hasattr(self, "model_")
        if continues:
            check_argument("With warm_start, n_estimators", self.n_estimators, integer(self.model_.n_rounds))
            if init_model is not None:
                raise ValueError("init_model would be ignored: warm_start continues the estimator's own model.")
            arguments["n_estimators"] -= self.model_.n_rounds
            if not arguments["n_estimators"]:
                return self
        return self._fit(arguments, continues)

    def partial_fit(
        self, X: Any, y: Any = None, sample_weight: Any = None, *, base_margin: Any = None, qid: Any = None
    ) -> Self:
        """Add `n_estimators` rounds, fitted to these rows, to the rounds so far."""
        arguments = self._arguments(X, y, sample_weight, base_margin=base_margin, qid=qid)
        return self._fit(arguments, hasattr(self, "model_"))

    def _arguments(self, X: Any, y: Any, sample_weight: Any, **others: Any) -> Arguments:
        if getattr(y, "ndim", None) == 2 and y.shape[1] == 1 and not is_cube(y):
            message = "A column-vector y was passed when a 1d array was expected. It is read as one label per row."
            warnings.warn(message, DataConversionWarning, stacklevel=3)
        options = options_in(self.__dict__)
        if isinstance(self.random_state, np.random.RandomState | np.random.Generator):
            options["random_state"] = int.from_bytes(self.random_state.bytes(4))
        return options | {"X": X, "y": y, "sample_weight": sample_weight} | others

    def _fit(self, arguments: Arguments, continues: bool) -> Self:
        initial = self.model_ if continues else initial_model(arguments.get("init_model"), self.storage_options)
        arguments = arguments | {"init_model": initial}
        model = train(**arguments)
        self.best_score_: float | None = None
        if model.best_iteration is not None:  # The last metric on the last set has decided, over this fit's rounds.
            *_, values = [*model.history.values()][-1].values()
            self.best_score_ = values[model.best_iteration - (initial.n_rounds if initial else 0)]
        return self._take(model)

    def _take(self, model: Model) -> Self:
        self.model_ = model
        self.n_features_in_ = self.model_.schema.n_columns
        self.__dict__.pop("feature_names_in_", None)
        if self.model_.schema.names is not None:
            self.feature_names_in_ = np.array(self.model_.schema.names, object)
        return self

    @property
    def best_iteration_(self) -> int | None:
        """The round, counted from 0, that scored best, or None if the fit did not look for one."""
        return self._model.best_iteration

    @property
    def evals_result_(self) -> dict[str, dict[str, list[float]]]:
        """The value after each round, by evaluation set and then by metric."""
        return self._model.history

    def save(self, path: File, *, storage_options: StorageOptions = None) -> None:
        """Write the model, the labels and the parameters as JSON, as `Model.save` does. `load` reads them.

        Functions, the client and `storage_options` are not saved.
        """
        parameters = {field.name: getattr(self, field.name) for field in fields(self._own_class())}
        write_file(
            path,
            encode_estimator(self._own_class().__name__, parameters, vars(self) | {"model_": self._model}),
            storage_options,
        )

    @classmethod
    def load(cls, path: File, *, storage_options: StorageOptions = None) -> Self:
        """Return the fitted estimator that `save` wrote. No code is run."""
        content = read_file(path, storage_options)
        parameters, state = decode_estimator(content, cls._own_class().__name__, f"The file {name_of(path)}")
        estimator = cls(**parameters)
        estimator.__dict__.update(state)
        return estimator._take(state["model_"])

    @classmethod
    def _own_class(cls) -> type:
        """Return the one of daskboost's three classes that this is, or derives from."""
        return next(kind for kind in cls.__mro__ if Estimator in kind.__bases__)

    @property
    def _model(self) -> Model:
        if "model_" not in self.__dict__:  # scikit-learn's check takes longer than predicting a row.
            check_is_fitted(self, "model_")
        return self.model_

    def _threads_for(self, X: Any) -> int | None:
        return None if self.n_jobs is None or is_lazy(X) else self.n_jobs  # Dask supplies the threads for chunks.

    def _predict(
        self, X: Any, output: str, n_rounds: int | None = None, base_margin: Any = None, where: Any = None
    ) -> Any:
        arguments = {"n_rounds": n_rounds, "base_margin": base_margin, "where": where, "n_jobs": self._threads_for(X)}
        return self._model.predict(X, output=output, **arguments)

    def predict_frame(self, frame: Any, *, keep: Any = (), n_rounds: int | None = None, base_margin: Any = None) -> Any:
        """Return a DataFrame of the `keep` columns and "prediction". See `Model.predict_frame`."""
        return self._model.predict_frame(frame, keep=keep, n_rounds=n_rounds, base_margin=base_margin)

    def predict(self, X: Any, *, n_rounds: int | None = None, base_margin: Any = None, where: Any = None) -> Any:
        """Predict the response for each row: a lazy Dask array for Dask or zarr input, otherwise a NumPy array."""
        return self._predict(X, "response", n_rounds, base_margin, where)

    def apply(self, X: Any, *, n_rounds: int | None = None) -> Any:
        """Return the leaf that each row reaches in each tree, of shape (n, n_trees)."""
        return self._predict(X, "leaf", n_rounds)

    @property
    def feature_importances_(self) -> np.ndarray:
        """Each column's share of the gain of all splits."""
        return gain_shares(self._model)

    def _per_row(self, function: Callable[[np.ndarray], np.ndarray], predicted: Any, new_dim: str | None = None) -> Any:
        """Return a function of each row of predictions, lazily if they are lazy. `new_dim` names a cube's last axis."""
        if isinstance(predicted, np.ndarray):
            return function(predicted)
        if is_cube(predicted):
            return map_cells(function, predicted, self._model.output_kind, new_dim or self._model.output_kind)
        meta = function(np.empty((0, *predicted.shape[1:])))
        chunks = predicted.chunks[0], *((size,) for size in meta.shape[1:])
        axes = {"drop_axis": 1} if meta.ndim < predicted.ndim else {"new_axis": 1} if meta.ndim > predicted.ndim else {}
        return predicted.map_blocks(function, chunks=chunks, meta=meta, **axes)

    def _predictor(self, X: Any, output: str) -> Callable[[Any], np.ndarray]:
        """Return a function that predicts for X, or for its chunks if it is lazy."""
        return functools.partial(self._model.predict, output=output, n_jobs=self._threads_for(X))

    def _scored_rows(self, **arguments: Any) -> ScoredRows:
        client = self.client if self.client is not None and self.client.status == "running" else active_client()
        return ScoredRows(arguments, self._model.schema, Executor.of(self, client), self.missing_labels == "drop")

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.required = tags.input_tags.allow_nan = tags.input_tags.sparse = True
        return tags

    # A client is a live connection: copies share it, and a pickle leaves it behind, with any secrets.

    def __sklearn_clone__(self) -> Self:
        detached = copy.copy(self)
        detached.client = None
        clone = BaseEstimator.__sklearn_clone__(detached)
        clone.client = self.client
        return clone

    def __copy__(self) -> Self:
        twin = object.__new__(type(self))
        twin.__dict__.update(self.__dict__)
        return twin

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        twin = memo[id(self)] = copy.copy(self)
        twin.__dict__.update(copy.deepcopy(self.__dict__ | {"client": None}, memo), client=self.client)
        return twin

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"client": None, "storage_options": None}

    def __setattr__(self, name: str, value: Any) -> None:
        is_shown = name == "storage_options" and type(value) is dict
        super().__setattr__(name, _Secrets(value) if is_shown else value)


@normalize_token.register(Estimator)
def _token(estimator: Estimator) -> Any:
    """Return what Dask names tasks by. dask-ml's rule for estimators would hash the client, and fail."""
    return normalize_token((type(estimator), estimator.__getstate__()))


def options_in(values: dict[str, Any]) -> Arguments:
    """Pick out the options. Limits on bins are left out at their defaults, which must not contradict a Dataset's."""
    options = {field.name: values[field.name] for field in fields(Options) if field.name in values}
    return {name: value for name, value in options.items() if not (name in BIN_LIMITS and is_default(name, value))}
