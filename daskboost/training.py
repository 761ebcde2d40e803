"""`train`: from a user's arguments to data sets, and from those to a model."""

import itertools
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, Unpack

import numpy as np

from daskboost.boosting.checkpoints import Checkpoint, reading_options
from daskboost.boosting.evaluation import usual_set_names
from daskboost.boosting.fit import fit, prepare
from daskboost.boosting.progress import Display
from daskboost.boosting.search import search
from daskboost.boosting.stopping import check_validation
from daskboost.boosting.warming import assisted, compile_while_reading
from daskboost.data.containers import is_cube, is_dict, is_instance
from daskboost.data.dataset import Dataset
from daskboost.data.inputs.execution import Executor, find_client
from daskboost.data.inputs.map_rows import is_lazy
from daskboost.data.inputs.opening import prepared
from daskboost.data.inputs.targets import EncodedLabels
from daskboost.growth.exact.data import load_raw_dataset
from daskboost.losses.catalog import objective_from
from daskboost.losses.metrics import listed_metrics
from daskboost.model.model import Model, load
from daskboost.option_types import OptionTypes
from daskboost.options import AUTO, LEAST_MEMORY_LIMIT, Options, check_argument, instance, shows_options
from daskboost.runtime.locations import StorageOptions, check_storage_options, is_url
from daskboost.runtime.memory import Budget

EachSet = Sequence[Any] | Mapping[str, Any] | None  # An entry for each evaluation set, in their order or by name.


class Given(NamedTuple):
    """One data set as the user passed it."""

    X: Any
    y: Any
    sample_weight: Any = None
    base_margin: Any = None
    qid: Any = None
    groups: Any = None  # These two are for `cv`. They are read with X, so that they follow its rows.
    folds: Any = None

    @property
    def is_lazy(self) -> bool:
        """Whether Dask has to compute any of the arguments."""
        if isinstance(self.X, Dataset):
            return self.X.is_lazy
        return is_cube(self.X) or any(is_lazy(value.y if isinstance(value, EncodedLabels) else value) for value in self)


@shows_options
def train(
    X: Any,
    y: Any = None,
    *,
    sample_weight: Any = None,
    base_margin: Any = None,
    qid: Any = None,
    eval_set: EachSet = None,
    sample_weight_eval_set: EachSet = None,
    base_margin_eval_set: EachSet = None,
    eval_qid: EachSet = None,
    init_model: Model | str | os.PathLike | None = None,
    **options: Unpack[OptionTypes],
) -> Model:
    """Fit gradient-boosted trees, on the active Dask cluster if there is one and otherwise in this process.

    Parameters
    ----------
    X : Dask array or DataFrame, zarr or NumPy array, DataFrame, SciPy sparse matrix, xarray object or Dataset
        The features, of shape (n, n_columns). A `Dataset` brings its own labels, weights, margins and queries.
    y : array of shape (n,) or (n, n_targets)
        The labels, or for survival the two bounds of each time. This and the other row arguments may be chunked
        differently from X, or be in memory.
    sample_weight : array of shape (n,), optional
    base_margin : array of shape (n,) or (n, n_outputs), optional
        Each row's margin before any tree, in place of `base_score`.
    qid : array of shape (n,), optional
        Each row's query, for ranking. A query's rows must be consecutive.
    eval_set : list or dict of (X, y) pairs or Datasets, optional
        Measured after each round, under the dict's keys or as "valid_0", "valid_1" and so on. The last one decides
        early stopping.
    sample_weight_eval_set, base_margin_eval_set, eval_qid : lists or dicts, optional
        An array, or None, for each evaluation set.
    init_model : Model, path or open file, optional
        Add `n_estimators` rounds to this model.
    **options
        They are listed below, and on the options page of the manual.

    Examples
    --------
    >>> import dask.array as da, daskboost
    >>> X = da.random.default_rng(0).random((10_000, 5), chunks=(2_500, 5))
    >>> model = daskboost.train(X, X[:, 0] > 0.5, objective="binary:logistic", n_estimators=20)
    >>> model.predict(X).compute().shape
    (10000,)
    """
    checked = checked_options(options, X)
    extras = {
        "sample_weight_eval_set": sample_weight_eval_set,
        "base_margin_eval_set": base_margin_eval_set,
        "eval_qid": eval_qid,
    }
    evaluated = evaluation_sets(eval_set, extras)
    sets = [Given(X, y, sample_weight, base_margin, qid), *evaluated.values()]
    check_validation(checked, has_validation=len(sets) > 1)
    check_storage_options(checked.storage_options, checked.checkpoint_dir, init_model)
    initial = initial_model(init_model, checked.storage_options)
    client = client_for(sets, checked)
    is_searched = checked.n_estimators == AUTO
    if is_searched and not isinstance(X, Dataset):  # The binned rows are kept beside each fit's own.
        checked = with_shared_memory(checked, client, 2)
    watching = Executor.of(checked, client).watching(any(given.is_lazy for given in sets))
    with watching, assisted(X, checked), Display(checked.verbose, client) as display:
        sets = prepared_sets(sets, checked, client, initial, display)
        with reading_options(checked) as for_reading:
            datasets = [as_dataset(sets[0], None, for_reading, client, initial, display)]
        if is_searched:
            datasets[0] = datasets[0].persisted(checked, client)
        for key, given in zip(eval_set if isinstance(eval_set, Mapping) else itertools.count(), sets[1:], strict=False):
            try:
                datasets.append(as_dataset(given, datasets[0], checked, client, initial, display))
            except ValueError as error:
                raise ValueError(f"In eval_set[{key!r}]: {error}") from error
        named = [name for name, value in options.items() if value is not None]
        checkpoint = Checkpoint(datasets, checked, initial) if checked.checkpoint_dir else None
        if checkpoint:
            checked = checkpoint.with_recorded_defaults(checked, named, prepare(datasets, checked, initial)[0])
        if checked.n_estimators == AUTO:
            checked = search(datasets, checked, client, initial, display)
        model = fit(datasets, checked, checkpoint, client, initial, display, list(evaluated))
    if checkpoint and is_searched:
        checkpoint.remove_trials()
    return model


def checked_options(options: Mapping[str, Any], X: Any = None) -> Options:
    """Misspelt names of objectives and metrics are refused here too, before any data is read."""
    is_params = is_dict(X) and (not X or any(map(np.isscalar, X.values())))
    if is_params or is_instance(X, "distributed", "Client"):
        raise TypeError(
            "The data comes first, and the options are keywords: train(X, y, **options), on the active Client. "
            "translate_options(params, 'lightgbm' or 'xgboost') gives the options for another library's parameters."
        )
    checked = Options.checked(options)
    if not callable(checked.objective):
        objective_from({"name": checked.objective})
    if checked.eval_metric is not None:
        listed_metrics(checked.eval_metric)
    if isinstance(X, Dataset):
        X.check_options(checked, named=options)
    return checked


def client_for(sets: Sequence[Given], options: Options) -> Any:
    """Return the client, or None. By default it is the one that keeps a Dataset, since no other can read that."""
    keepers = [given.X.client for given in sets if isinstance(given.X, Dataset) and given.X.client is not None]
    if any(keeper.status in ("closing", "closed") for keeper in keepers):
        raise ValueError(
            "The Dataset's rows were kept on a cluster, and are gone since its client was closed. "
            "Make the Dataset again; with store=path it outlives the cluster."
        )
    if keepers and options.client is None:
        options = replace(options, client=keepers[0])
    return find_client(options, any(given.is_lazy for given in sets))


def with_shared_memory(options: Options, client: Any, n_shares: int) -> Options:
    """Return the options of one of several fits. A default limit stays on a cluster, where workers check it."""
    if options.memory_limit is None and client is not None:
        return options
    return replace(options, memory_limit=max(Budget.of(options.memory_limit).total // n_shares, LEAST_MEMORY_LIMIT))


def evaluation_sets(eval_set: EachSet, extras: dict[str, EachSet]) -> dict[str, Given]:
    """Return the evaluation sets by name."""
    entries: Any = list(eval_set.values()) if isinstance(eval_set, Mapping) else [] if eval_set is None else eval_set
    if not isinstance(entries, list | tuple) or not all(
        isinstance(entry, Dataset) or (isinstance(entry, list | tuple) and len(entry) == 2) for entry in entries
    ):
        raise ValueError(
            "eval_set must be a list of (X, y) pairs or Datasets, such as [(X_valid, y_valid)], or a dict of them."
        )
    names = list(eval_set) if isinstance(eval_set, Mapping) else usual_set_names(len(entries))
    for name in names:
        check_argument("The name of an evaluation set", name, instance("a string", str))
    listed = [_for_each_set(argument, values, names) for argument, values in extras.items()]
    return {
        name: Given(*((entry, None) if isinstance(entry, Dataset) else entry), *own)
        for name, entry, *own in zip(names, entries, *listed, strict=True)
    }


def _for_each_set(argument: str, values: Any, names: list[str]) -> Sequence[Any]:
    values = {} if values is None else values
    if isinstance(values, Mapping):
        if unknown := [name for name in values if name not in names]:
            raise ValueError(f"{argument} names the set {unknown[0]!r}, but the evaluation sets are {names}.")
        return [values.get(name) for name in names]
    if not (isinstance(values, list | tuple) and len(values) == len(names)):
        raise ValueError(f"{argument} must be a list with an entry for each of the {len(names)} evaluation sets.")
    return values


def initial_model(init_model: Any, storage_options: StorageOptions) -> Model | None:
    if isinstance(init_model, str | os.PathLike) or hasattr(init_model, "read"):
        return load(init_model, storage_options=storage_options if is_url(init_model) else None)
    if init_model is not None and not isinstance(init_model, Model):
        raise ValueError(
            f"init_model must be a daskboost.Model or the path of one, but is {type(init_model).__name__}."
        )
    return init_model


def prepared_sets(
    sets: list[Given], options: Options, client: Any, initial: Model | None, display: Display
) -> list[Given]:
    """Return the sets as `as_dataset` takes them. Those that share a source may be computed now, together."""
    display.begin("Reading", "row")
    raw = [i for i, given in enumerate(sets) if not isinstance(given.X, Dataset)]
    known = sets[0].X if isinstance(sets[0].X, Dataset) else initial
    opened = prepared(
        [sets[i]._asdict() for i in raw], Executor.of(options, client), options, known.schema if known else None
    )
    replaced = {i: Given(**arguments) for i, arguments in zip(raw, opened, strict=True)}
    return [replaced.get(i, given) for i, given in enumerate(sets)]


def as_dataset(
    given: Given, reference: Dataset | None, options: Options, client: Any, initial: Model | None, display: Display
) -> Dataset:
    """Return the training set or, with that as `reference`, an evaluation set."""
    if isinstance(given.X, Dataset):
        return _checked_dataset(given, reference, options, initial)
    if given.y is None:
        raise ValueError("Training requires y to be passed, but the target y is None.")
    display.begin("Reading", "row")
    arguments = {"options": options, "client": client, "reference": reference, "initial": initial}
    arguments["on_progress"] = display.advance if display.has_bar else None  # On a cluster, progress takes tasks.
    read = load_raw_dataset if options.tree_method == "exact" else Dataset.streamed

    def on_total(n_rows: int) -> None:
        display.set_total(n_rows)
        if reference is None:
            compile_while_reading(client if given.is_lazy else None, given.X, options, n_rows)

    return read(**given._asdict(), **arguments, on_total=on_total)


def _checked_dataset(given: Given, reference: Dataset | None, options: Options, initial: Model | None) -> Dataset:
    if options.tree_method == "exact":
        raise ValueError(
            "tree_method='exact' needs the raw values, but a Dataset holds only their bins. "
            "Pass X and y themselves, or use tree_method='hist'."
        )
    for name in "y", "sample_weight", "base_margin", "qid":
        if getattr(given, name) is not None:
            raise ValueError(f"A Dataset brings its own {name}. Pass it to Dataset(...) instead.")
    given.X.check_options(options)
    data = given.X.continued(initial) if initial else given.X
    if reference is not None and not (
        data.schema == reference.schema
        and all(map(np.array_equal, data.binning.layout, reference.binning.layout, strict=True))
        and np.array_equal(data.binning.cuts.values, reference.binning.cuts.values)
    ):
        raise ValueError("It is binned differently from the training data. Make it with reference=training_set.")
    return data
