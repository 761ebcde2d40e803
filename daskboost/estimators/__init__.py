"""The scikit-learn estimators: thin layers over `train` and `Model.predict`."""

import copy
import functools
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from typing import Any, Self

import numpy as np
from dask.tokenize import normalize_token
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.exceptions import DataConversionWarning
from sklearn.utils.validation import check_is_fitted

from daskboost.boosting.checkpoints import began_without_metric
from daskboost.data.containers import is_cube
from daskboost.data.dataset import BIN_LIMITS, Dataset
from daskboost.data.inputs.chunks import is_lazy
from daskboost.data.inputs.execution import Executor, active_client, find_client
from daskboost.data.inputs.targets import EncodedLabels
from daskboost.estimators.labels import ClassCounts, ClassEncoder, class_weights
from daskboost.estimators.scoring import EachChunk, accuracy, each_chunk_of, ndcg, r_squared
from daskboost.losses.links import Link
from daskboost.model.model import Model
from daskboost.model.predict.labelled import map_cells, predict_frame
from daskboost.options import AUTO, FLAG, Options, check_argument, integer, is_default, one_of
from daskboost.training import checked_options, evaluation_sets, train

_BINARY, _MULTICLASS = "binary:logistic", "multi:softprob"
_CLASSIFYING = one_of(_BINARY, _MULTICLASS, "multi:softmax")

Arguments = dict[str, Any]  # of `train`: the data and the options
EachSet = Sequence[Any] | None  # an entry for each evaluation set


def _suggesting_names[Kind: type](kind: Kind) -> Kind:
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
class _Estimator(Options, BaseEstimator):
    """What the three estimators share. Their parameters are the fields of `Options`, and those declared here."""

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
        options = _options_in(self.__dict__)
        if isinstance(self.random_state, np.random.RandomState | np.random.Generator):
            options["random_state"] = int.from_bytes(self.random_state.bytes(4))
        return options | {"X": X, "y": y, "sample_weight": sample_weight} | others

    def _fit(self, arguments: Arguments, continues: bool) -> Self:
        if continues:
            arguments = arguments | {"init_model": self.model_}
        self.model_: Model = train(**arguments)
        self.n_features_in_ = self.model_.schema.n_columns
        self.__dict__.pop("feature_names_in_", None)
        if self.model_.schema.names is not None:
            self.feature_names_in_ = np.array(self.model_.schema.names, object)
        return self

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
        gains = self._model.feature_importance("gain")
        return gains / (gains.sum() or 1.0)

    def _predictor(self, X: Any, output: str) -> Callable[[Any], np.ndarray]:
        """Return a function that predicts for X, or for its chunks if it is lazy."""
        return functools.partial(self._model.predict, output=output, n_jobs=self._threads_for(X))

    def _each_chunk(self, **arguments: Any) -> EachChunk:
        client = self.client if self.client is not None and self.client.status == "running" else active_client()
        return each_chunk_of(arguments, self._model.schema, Executor.of(self, client), self.missing_labels == "drop")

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


@normalize_token.register(_Estimator)
def _token(estimator: _Estimator) -> Any:
    """Return what Dask names tasks by. dask-ml's rule for estimators would hash the client, and fail."""
    return normalize_token((type(estimator), estimator.__getstate__()))


def _options_in(values: dict[str, Any]) -> Arguments:
    """Pick out the options. Limits on bins are left out at their defaults, which must not contradict a Dataset's."""
    options = {field.name: values[field.name] for field in fields(Options) if field.name in values}
    return {name: value for name, value in options.items() if not (name in BIN_LIMITS and is_default(name, value))}


@_suggesting_names
@dataclass(kw_only=True, repr=False, eq=False)
class DaskBoostRegressor(RegressorMixin, _Estimator):
    """Gradient-boosted trees that predict a number.

    Parameters
    ----------
    warm_start : bool
        Have `fit` keep the rounds so far, and add more up to `n_estimators`.
    **options
        See `daskboost.options.Options`, or the options page of the manual.

    Attributes
    ----------
    model_ : Model
        The trees, with their `history` and `best_iteration`.
    n_features_in_, feature_names_in_, feature_importances_
        As in scikit-learn.

    Examples
    --------
    >>> X = np.random.default_rng(0).normal(size=(1000, 5))
    >>> DaskBoostRegressor().fit(X, 2 * X[:, 0]).score(X, 2 * X[:, 0]) > 0.9
    True
    """

    def _fit(self, arguments: Arguments, continues: bool) -> Self:
        if isinstance(self.objective, str) and self.objective.startswith("multi:"):
            raise ValueError(f"objective={self.objective!r} predicts classes. Use DaskBoostClassifier.")
        return super()._fit(arguments, continues)

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return R², computed chunk by chunk on Dask input."""
        return r_squared(self._predictor(X, "response"), self._each_chunk(X=X, y=y, sample_weight=sample_weight))


@_suggesting_names
@dataclass(kw_only=True, repr=False, eq=False)
class DaskBoostRanker(_Estimator):
    """Gradient-boosted trees that order the rows of each query, by LambdaMART.

    The parameters and attributes are those of `DaskBoostRegressor`. `fit` needs `qid`.

    Examples
    --------
    >>> X, qid = np.random.default_rng(0).normal(size=(1000, 5)), np.arange(1000) // 10
    >>> DaskBoostRanker().fit(X, X[:, 0] > 1, qid=qid).score(X, X[:, 0] > 1, qid=qid) > 0.9
    True
    """

    objective: Any = "rank:ndcg"

    def score(self, X: Any, y: Any, sample_weight: Any = None, *, qid: Any = None, k: int | None = None) -> float:
        """Return the mean NDCG of the queries, over all rows or the top `k`; chunk by chunk on Dask input."""
        if qid is None:
            raise ValueError("A ranker's score needs qid, the query of each row.")
        each_chunk = self._each_chunk(X=X, y=y, sample_weight=sample_weight, qid=qid)
        return ndcg(self._predictor(X, "margin"), self._model.objective, k, each_chunk)


@_suggesting_names
@dataclass(kw_only=True, repr=False, eq=False)
class DaskBoostClassifier(ClassifierMixin, _Estimator):
    """Gradient-boosted trees that predict a class: a whole number, a boolean or a string.

    Parameters
    ----------
    objective : str or function, optional
        By default "binary:logistic" for two classes, and "multi:softprob" for more.
    class_weight : dict or "balanced", optional
        A factor on `sample_weight` for each label. "balanced" is inverse to the class's number of rows
        of positive weight.
    warm_start, **options
        As for `DaskBoostRegressor`.

    Attributes
    ----------
    classes_ : array
        The labels, in ascending order. `model_` knows them by their positions here.
    model_, n_features_in_, feature_names_in_, feature_importances_
        As for `DaskBoostRegressor`.

    Examples
    --------
    >>> X = np.random.default_rng(0).normal(size=(1000, 2))
    >>> DaskBoostClassifier().fit(X, np.where(X[:, 0] > 0, "up", "down")).predict([[1.0, 0.0]]).tolist()
    ['up']
    """

    objective: Any = None
    class_weight: Any = None

    def partial_fit(  # type: ignore[override]
        self, X: Any, y: Any = None, classes: Any = None, sample_weight: Any = None, *, base_margin: Any = None
    ) -> Self:
        """Add `n_estimators` rounds, fitted to these rows. The first call needs `classes` if its y lacks some."""
        if isinstance(self.class_weight, str):
            raise ValueError("partial_fit needs class_weight as a dict, since one batch cannot tell what is balanced.")
        arguments = self._arguments(X, y, sample_weight, base_margin=base_margin)
        listed = None if classes is None else ClassCounts.of(classes).classes
        return self._fit(arguments, hasattr(self, "model_"), listed)

    def _fit(self, arguments: Arguments, continues: bool, classes: np.ndarray | None = None) -> Self:
        self.classes_: np.ndarray
        if continues:
            if classes is not None and classes.tolist() != self.classes_.tolist():
                raise ValueError(f"classes={classes!r} is not the same as on the first call, {self.classes_!r}.")
            classes = self.classes_
        counts = self._count_classes(arguments)
        classes = counts.classes if classes is None else classes
        arguments = arguments | self._objective_for(len(classes)) | self._encoded(arguments, classes, counts)
        is_measured = arguments["eval_set"] or self.n_estimators == AUTO
        needs_metric = callable(self.objective) and self.eval_metric is None and is_measured
        if needs_metric and not began_without_metric(self):  # As fits of release 0.1.0 did.
            arguments["eval_metric"] = "mlogloss" if arguments["num_class"] else "logloss"  # The margins are log odds.
        if not continues and self.base_score is None and len(counts.classes) < len(classes):
            arguments["base_score"] = 0.5  # A class that started as all but impossible could hardly be learnt later.
        super()._fit(arguments, continues)
        self.classes_ = classes
        return self

    def _count_classes(self, arguments: Arguments) -> ClassCounts:
        """Count the classes in y. Options are checked first, as far as they can be, so a typo costs no reading."""
        if self.objective is not None and not callable(self.objective):
            check_argument("A classifier's objective", self.objective, _CLASSIFYING)
        objective = self.objective or (_MULTICLASS if self.num_class else _BINARY)
        options = checked_options(_options_in(arguments) | {"objective": objective})
        X, y = arguments["X"], arguments["y"]
        if isinstance(X, Dataset):
            if self.class_weight is not None:
                raise ValueError("class_weight cannot reweight a Dataset. Pass sample_weight to Dataset(...) instead.")
            check_argument("The Dataset's largest label", int(X.summary.label_max), integer(0, 9_999))
            return ClassCounts.of(np.arange(int(X.summary.label_max) + 1))
        if y is None:
            raise ValueError("DaskBoostClassifier requires y to be passed, but the target y is None.")
        client = find_client(options, is_lazy(y) or is_cube(y) or is_lazy(arguments["sample_weight"]))
        executor, drops = Executor.of(options, client), options.missing_labels == "drop"
        return ClassCounts.take(y, arguments["sample_weight"], executor, drops)

    def _objective_for(self, n_classes: int) -> Arguments:
        if n_classes < 2:
            raise ValueError(f"A classifier needs at least two classes, but y has {n_classes} class(es).")
        if self.num_class not in (None, n_classes):
            raise ValueError(f"num_class is {self.num_class}, but there are {n_classes} classes. Leave it as None.")
        if self.objective == _BINARY and n_classes > 2:
            raise ValueError(f"objective={_BINARY!r} takes two classes, but there are {n_classes}. Leave it as None.")
        is_multiclass = n_classes > 2 or self.num_class or str(self.objective).startswith("multi:")
        objective = self.objective or (_MULTICLASS if is_multiclass else _BINARY)
        return {"objective": objective, "num_class": n_classes if is_multiclass else None}

    def _encoded(self, arguments: Arguments, classes: np.ndarray, counts: ClassCounts) -> Arguments:
        """Return `y` and `eval_set` with labels that are read as positions in `classes`, with their class's weight."""

        def encoded(X: Any, y: Any, weights: np.ndarray | None = None) -> Any:
            if isinstance(X, Dataset) and classes.tolist() != list(range(len(classes))):
                raise ValueError(f"A Dataset's labels are 0, 1, ..., but the classes are {classes!r}. Pass (X, y).")
            return None if y is None else EncodedLabels(y, ClassEncoder(classes, weights).encode)

        eval_set = []
        for X, labels, *_ in evaluation_sets(arguments.get("eval_set"), {}):
            positions = encoded(X, labels)
            eval_set.append(X if isinstance(X, Dataset) else (X, positions))
        weights = None if self.class_weight is None else class_weights(self.class_weight, classes, counts)
        return {"y": encoded(arguments["X"], arguments["y"], weights), "eval_set": eval_set}

    def predict(self, X: Any, *, n_rounds: int | None = None, base_margin: Any = None, where: Any = None) -> Any:
        """Predict each row's likeliest class: a lazy Dask array for Dask or zarr input, otherwise a NumPy array."""
        return _per_row(_likeliest, self._predict(X, "margin", n_rounds, base_margin, where), self.classes_)

    def predict_frame(self, frame: Any, *, keep: Any = (), n_rounds: int | None = None, base_margin: Any = None) -> Any:
        """Return a DataFrame of the `keep` columns, the class as "prediction", and "probability_<class>" for each."""
        columns_of = functools.partial(_class_columns, self._model, self.classes_, n_rounds)
        return predict_frame(columns_of, self._model.schema, frame, keep, base_margin)

    def predict_proba(self, X: Any, *, n_rounds: int | None = None, base_margin: Any = None, where: Any = None) -> Any:
        """Predict the probability of each class, of shape (n, n_classes), in the order of `classes_`."""
        probabilities = _per_row(_probabilities, self._predict(X, "margin", n_rounds, base_margin, where))
        return probabilities.assign_coords({"class": self.classes_}) if is_cube(X) else probabilities

    def decision_function(
        self, X: Any, *, n_rounds: int | None = None, base_margin: Any = None, where: Any = None
    ) -> Any:
        """Return the log odds of the second of two classes, (n,), or the margins of more, (n, n_classes)."""
        margins = self._predict(X, "margin", n_rounds, base_margin, where)
        return margins[..., 1] - margins[..., 0] if self._model.n_outputs == 2 else margins

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return the accuracy, computed chunk by chunk on Dask input."""
        predict = functools.partial(_likeliest_positions, self._predictor(X, "margin"), len(self.classes_))
        return accuracy(predict, self.classes_, self._each_chunk(X=X, y=y, sample_weight=sample_weight))


def _class_columns(model: Model, classes: np.ndarray, n_rounds: int | None, X: Any, base_margin: Any) -> dict[str, Any]:
    margins = model.predict(X, output="margin", n_rounds=n_rounds, base_margin=base_margin)
    shares = {f"probability_{label}": own for label, own in zip(classes, _probabilities(margins).T, strict=True)}
    return {"prediction": _likeliest(margins, classes)} | shares


def _likeliest_positions(predict: Callable[[Any], np.ndarray], n_classes: int, X: Any) -> np.ndarray:
    return _likeliest(predict(X), np.arange(n_classes))


def _likeliest(margins: np.ndarray, classes: np.ndarray) -> np.ndarray:
    return classes.take(margins > 0 if margins.ndim == 1 else margins.argmax(axis=1))


def _probabilities(margins: np.ndarray) -> np.ndarray:
    if margins.ndim == 2:
        return Link.SOFTMAX.response(margins)
    both = np.empty((len(margins), 2))
    both[:, 1] = Link.LOGIT.response(margins)
    np.subtract(1, both[:, 1], out=both[:, 0])
    return both


def _with_arguments(function: Callable[..., np.ndarray], arguments: tuple[Any, ...], margins: np.ndarray) -> np.ndarray:
    return function(margins, *arguments)


def _per_row(function: Callable[..., np.ndarray], margins: Any, *arguments: Any) -> Any:
    """Return ``function(margins, *arguments)``, lazily if the margins are lazy."""
    if isinstance(margins, np.ndarray):
        return function(margins, *arguments)
    if is_cube(margins):
        return map_cells(functools.partial(_with_arguments, function, arguments), margins)
    meta = function(np.empty((0, *margins.shape[1:])), *arguments)
    chunks = margins.chunks[0], *((size,) for size in meta.shape[1:])
    axes = {"drop_axis": 1} if meta.ndim < margins.ndim else {"new_axis": 1} if meta.ndim > margins.ndim else {}
    return margins.map_blocks(function, *arguments, chunks=chunks, meta=meta, **axes)
