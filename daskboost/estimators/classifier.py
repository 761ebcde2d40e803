"""`DaskBoostClassifier`."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from sklearn.base import ClassifierMixin

from daskboost.boosting.checkpoints import began_without_metric
from daskboost.data.containers import is_cube
from daskboost.data.dataset import Dataset
from daskboost.data.inputs.chunks import is_lazy
from daskboost.data.inputs.execution import Executor, find_client
from daskboost.data.inputs.target_names import count_targets
from daskboost.data.inputs.targets import EncodedLabels
from daskboost.estimators.base import Arguments, Estimator, options_in, suggesting_names
from daskboost.estimators.labels import ClassCounts, ClassEncoder, class_weights
from daskboost.estimators.scoring import accuracy
from daskboost.losses.links import Link
from daskboost.model.model import Model
from daskboost.model.predict.labelled import predict_frame
from daskboost.options import AUTO, check_argument, integer, one_of
from daskboost.training import checked_options, evaluation_sets

_BINARY, _MULTICLASS = "binary:logistic", "multi:softprob"
_CLASSIFYING = one_of(_BINARY, _MULTICLASS, "multi:softmax")


@suggesting_names
@dataclass(kw_only=True, repr=False, eq=False)
class DaskBoostClassifier(ClassifierMixin, Estimator):
    """Gradient-boosted trees that predict a class: a whole number, a boolean or a string.

    Given several columns of 0 and 1 as y, it predicts each of those labels.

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
        The labels, in ascending order. `model_` knows them by their positions here. With several labels it has
        the number of each.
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
        X, y = arguments["X"], arguments["y"]
        n_labels = X.summary.n_targets if isinstance(X, Dataset) else count_targets(y, X)
        if continues and n_labels != (len(self.classes_) if self._has_several_labels else 1):
            raise ValueError(f"y has {n_labels} column(s), which is not as many as in the first fit.")
        if n_labels > 1:
            return self._fit_labels(arguments, continues, n_labels)
        if continues:
            if classes is not None and classes.tolist() != self.classes_.tolist():
                raise ValueError(f"classes={classes!r} is not the same as on the first call, {self.classes_!r}.")
            classes = self.classes_
        counts = self._count_classes(arguments)
        classes = counts.classes if classes is None else classes
        arguments = arguments | self._objective_for(len(classes)) | self._encoded(arguments, classes, counts)
        if not continues and self.base_score is None and len(counts.classes) < len(classes):
            arguments["base_score"] = 0.5  # A class that started as all but impossible could hardly be learnt later.
        super()._fit(self._with_metric(arguments), continues)
        self.classes_ = classes
        return self

    def _fit_labels(self, arguments: Arguments, continues: bool, n_labels: int) -> Self:
        if not (self.objective in (None, _BINARY) or callable(self.objective)):
            raise ValueError(f"y has {n_labels} columns, so objective must be {_BINARY!r}, None or a function.")
        if self.class_weight is not None:
            raise ValueError("class_weight takes one column of labels. For several, pass scale_pos_weight.")
        super()._fit(self._with_metric(arguments | {"objective": self.objective or _BINARY}), continues)
        dtype = getattr(arguments["y"], "dtype", None)
        is_plain = isinstance(dtype, np.dtype) and dtype.kind in "iuf" and dtype.itemsize > 1
        self.classes_ = np.arange(n_labels, dtype=dtype if is_plain else int)
        return self

    def _with_metric(self, arguments: Arguments) -> Arguments:
        """A custom objective's margins are log odds. Fits of release 0.1.0 did not measure them as such."""
        is_measured = arguments.get("eval_set") or self.n_estimators == AUTO
        if callable(self.objective) and self.eval_metric is None and is_measured and not began_without_metric(self):
            return arguments | {"eval_metric": "mlogloss" if arguments["num_class"] else "logloss"}
        return arguments

    @property
    def _has_several_labels(self) -> bool:
        return self._model.output_kind == "target"

    @property
    def _outcomes(self) -> np.ndarray:
        """What `predict` chooses from. With several labels it is [[0, 1]]."""
        return self.classes_[None, :2] if self._has_several_labels else self.classes_

    def _count_classes(self, arguments: Arguments) -> ClassCounts:
        """Count the classes in y. Options are checked first, as far as they can be, so a typo costs no reading."""
        if self.objective is not None and not callable(self.objective):
            check_argument("A classifier's objective", self.objective, _CLASSIFYING)
        objective = self.objective or (_MULTICLASS if self.num_class else _BINARY)
        options = checked_options(options_in(arguments) | {"objective": objective})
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

        eval_set = {}
        for name, (X, labels, *_) in evaluation_sets(arguments.get("eval_set"), {}).items():
            positions = encoded(X, labels)
            eval_set[name] = X if isinstance(X, Dataset) else (X, positions)
        weights = None if self.class_weight is None else class_weights(self.class_weight, classes, counts)
        return {
            "y": encoded(arguments["X"], arguments["y"], weights),
            "eval_set": eval_set if isinstance(arguments.get("eval_set"), Mapping) else list(eval_set.values()),
        }

    def predict(self, X: Any, *, n_rounds: int | None = None, base_margin: Any = None, where: Any = None) -> Any:
        """Predict each row's likeliest class: a lazy Dask array for Dask or zarr input, otherwise a NumPy array."""
        margins = self._predict(X, "margin", n_rounds, base_margin, where)
        return self._per_row(functools.partial(_likeliest, classes=self._outcomes), margins)

    def predict_frame(self, frame: Any, *, keep: Any = (), n_rounds: int | None = None, base_margin: Any = None) -> Any:
        """Return a DataFrame of the `keep` columns, the class as "prediction", and "probability_<class>" for each.

        Several labels get "prediction_<name>" and "probability_<name>".
        """
        columns_of = functools.partial(_class_columns, self._model, self._outcomes, n_rounds)
        return predict_frame(columns_of, self._model.schema, frame, keep, base_margin)

    def predict_proba(self, X: Any, *, n_rounds: int | None = None, base_margin: Any = None, where: Any = None) -> Any:
        """Predict the probability of each class, of shape (n, n_classes), in the order of `classes_`.

        With several labels it is that of a 1 in each, of shape (n, n_labels).
        """
        margins = self._predict(X, "margin", n_rounds, base_margin, where)
        if self._has_several_labels:
            return self._per_row(Link.LOGIT.response, margins)
        probabilities = self._per_row(_probabilities, margins)
        return probabilities.assign_coords({"class": self.classes_}) if is_cube(X) else probabilities

    def decision_function(
        self, X: Any, *, n_rounds: int | None = None, base_margin: Any = None, where: Any = None
    ) -> Any:
        """Return the log odds of the second of two classes, (n,), or else the margins of each class or label."""
        margins = self._predict(X, "margin", n_rounds, base_margin, where)
        return (
            margins[..., 1] - margins[..., 0]
            if self._model.n_outputs == 2 and not self._has_several_labels
            else margins
        )

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return the accuracy, computed chunk by chunk on Dask input. Of several labels, all must be right in a row."""
        predict, rows = self._predictor(X, "margin"), self._scored_rows(X=X, y=y, sample_weight=sample_weight)
        if self._has_several_labels:
            return accuracy(functools.partial(_predict_likeliest, predict, self._outcomes), None, rows)
        positions = np.arange(len(self.classes_))
        return accuracy(functools.partial(_predict_likeliest, predict, positions), self.classes_, rows)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = tags.classifier_tags.multi_label = True
        return tags


def _class_columns(model: Model, classes: np.ndarray, n_rounds: int | None, X: Any, base_margin: Any) -> dict[str, Any]:
    margins = model.predict(X, output="margin", n_rounds=n_rounds, base_margin=base_margin)
    if classes.ndim == 2:
        tables = {"prediction": _likeliest(margins, classes), "probability": Link.LOGIT.response(margins)}
        names = list(enumerate(model.output_names))
        return {f"{kind}_{name}": table[:, k] for kind, table in tables.items() for k, name in names}
    shares = {f"probability_{label}": own for label, own in zip(classes, _probabilities(margins).T, strict=True)}
    return {"prediction": _likeliest(margins, classes)} | shares


def _predict_likeliest(predict: Callable[[Any], np.ndarray], classes: np.ndarray, X: Any) -> np.ndarray:
    return _likeliest(predict(X), classes)


def _likeliest(margins: np.ndarray, classes: np.ndarray) -> np.ndarray:
    """`classes` are the classifier's `_outcomes`."""
    if classes.ndim == 2:
        return classes[0].take(margins > 0)
    return classes.take(margins > 0 if margins.ndim == 1 else margins.argmax(axis=1))


def _probabilities(margins: np.ndarray) -> np.ndarray:
    if margins.ndim == 2:
        return Link.SOFTMAX.response(margins)
    both = np.empty((len(margins), 2))
    both[:, 1] = Link.LOGIT.response(margins)
    np.subtract(1, both[:, 1], out=both[:, 0])
    return both
