"""Saving a fit as it goes, and resuming it. docs/checkpoints.md describes the file."""

import contextlib
import hashlib
import re
import time
from collections.abc import Collection, Iterator, Sequence
from dataclasses import fields, replace
from typing import Any

import numpy as np
import orjson

from daskboost.boosting.booster import Booster, Record
from daskboost.boosting.code_digests import digest_code, unchanged
from daskboost.boosting.defaults import WEIGHTED_DEFAULTS, with_first_release_defaults
from daskboost.boosting.evaluation import history_of
from daskboost.data.dataset import Dataset
from daskboost.losses.metrics import listed_metrics
from daskboost.losses.objectives import Objective
from daskboost.model.model import Model
from daskboost.options import AUTO, Options, is_default
from daskboost.runtime.locations import Location, is_url, locate
from daskboost.shards.journal import RoundStart

FORMAT, VERSION = "daskboost-checkpoint", 2
_FILE_NAME = "checkpoint.json"
_TRIAL_NAME = re.compile(r"checkpoint-trial-\d+\.json")
_TEXT_COLUMNS = "text_as_categories"  # An entry of the identity, in fits that began with version 1.
_TRAINING_PER_SAVING = 10  # A save waits until training has run this many times as long as the last one took.


def _digest(model: bytes, document: dict[str, Any]) -> str:
    """Return the file's checksum. One wrong digit would otherwise resume without a word, to another model."""
    covered = ["rounds", "n_voters"] if document["version"] == 1 else ["rounds", "n_voters", "identity", "given"]
    return hashlib.sha256(model + orjson.dumps([document[key] for key in covered])).hexdigest()


def _refusal(file: Location, reason: str) -> ValueError:
    return ValueError(f"The checkpoint {file} {reason}. Give another checkpoint_dir, or delete the file.")


@contextlib.contextmanager
def _refusing_damage(file: Location) -> Iterator[None]:
    try:
        yield
    except (LookupError, TypeError, AttributeError, orjson.JSONDecodeError) as error:
        raise _refusal(file, f"is damaged ({type(error).__name__}: {error})") from error


def _column_keys(document: dict[str, Any], positions: list[int]) -> list[Any]:
    names = document["model"]["schema"]["names"]
    return [names[j] if names else j for j in positions]


def _read(file: Location) -> dict[str, Any] | None:
    """Return the file's contents, once they match their checksum, or None if there is no file."""
    try:
        document = orjson.loads(file.read())
    except FileNotFoundError:
        return None
    if document.get("format") != FORMAT:
        raise _refusal(file, "is not a daskboost checkpoint")
    if document["version"] not in range(1, VERSION + 1):
        raise _refusal(file, f"has format version {document['version']}, and this release reads up to {VERSION}")
    if document["sha256"] != _digest(orjson.dumps(document["model"]), document):
        raise _refusal(file, "is damaged: its checksum does not match")
    if document["version"] == 1:  # Its release took all text for categories, even dates and amounts.
        schema = document["model"]["schema"]
        texts = [int(j) for j, levels in schema["levels"].items() if any(isinstance(level, str) for level in levels)]
        document["identity"][_TEXT_COLUMNS] = _column_keys(document, texts)
    return document


def _folder_of(options: Options) -> Location:
    return locate(options.checkpoint_dir, options.storage_options if is_url(options.checkpoint_dir) else None)


def began_without_metric(options: Options) -> bool:
    """Return whether there is a checkpoint whose fit had no `eval_metric`."""
    if not options.checkpoint_dir:
        return False
    file = _folder_of(options) / _FILE_NAME
    with _refusing_damage(file):
        document = _read(file)
        return document is not None and document["identity"].get("eval_metric") is None


@contextlib.contextmanager
def reading_options(options: Options) -> Iterator[Options]:
    """Lend the options under which to read the training rows: what a checkpoint took for categories stays so."""
    texts = None
    if options.checkpoint_dir:
        file = _folder_of(options) / _FILE_NAME
        with _refusing_damage(file):
            document = _read(file) or {"identity": {}}
            texts = document["identity"].get(_TEXT_COLUMNS)
    if not texts:
        yield options
        return
    marked = [] if options.categorical_features is None else list(options.categorical_features)
    if all(isinstance(flag, bool | np.bool_) for flag in marked):  # It is a mask.
        n_columns = document["model"]["schema"]["n_columns"]
        marked = _column_keys(document, np.flatnonzero(marked).tolist()) if len(marked) == n_columns else marked
    try:
        yield replace(options, categorical_features=[*marked, *texts])
    except ValueError as error:
        if "categorical_features" not in str(error):
            raise
        raise _refusal(file, f"was made from other data, with the text columns {texts} ({error})") from error


def _functions_in(options: Options) -> dict[str, Any]:
    """Return the custom objective and metrics, by the name that messages give them."""
    metrics = [] if options.eval_metric is None else listed_metrics(options.eval_metric)
    named = {"objective": options.objective} | {f"eval_metric[{i}]": metric for i, metric in enumerate(metrics)}
    return {name: value for name, value in named.items() if callable(value)}


def _without_fields(described: Any) -> Any:
    """Return only the names in an option, since some fields of a callable dataclass may be counters."""
    if isinstance(described, list):
        return [_without_fields(item) for item in described]
    return described["name"] if isinstance(described, dict) else described


def _digest_of_cuts(data: Dataset) -> str:
    cuts = data.binning.cuts
    digest = hashlib.sha256(cuts.starts.tobytes())
    for start in range(0, len(cuts.values), 2**17):  # In pieces, since wide data has hundreds of megabytes of cuts.
        digest.update(cuts.values[start : start + 2**17] + 0.0)  # -0.0 becomes 0.0.
    return digest.hexdigest()


def _splits_at_cuts(model: Model, data: Dataset) -> bool:
    features, thresholds = model.thresholds()
    return all(
        np.isin(thresholds[features == column], [*data.binning.cuts[column], np.inf]).all()
        for column in np.unique(features).tolist()
    )


def _choices_of(record: Record) -> dict[str, Any]:
    first, *others = (start._asdict() for start in record.starts)
    return {"start": first, "step_size": record.step_size} | ({"parallel": others} if others else {})


def _read_start(stored: dict[str, Any]) -> RoundStart:
    start = RoundStart(**stored)
    dropped = tuple((earlier, factor) for earlier, factor in start.dropped)
    return start._replace(dropped=dropped, chance_factors=tuple(start.chance_factors), row_factors=())


class Checkpoint:
    """One file in `checkpoint_dir`: the rounds so far, what the optimiser chose for each, and what they belong to."""

    def __init__(self, datasets: Sequence[Dataset], options: Options, initial: Model | None, trial: int = 0) -> None:
        """Read what is there, and refuse it if it was made from other data. `options` are as the user gave them.

        Each `trial` of a search, counted from 1, has a file of its own.
        """
        self._folder = _folder_of(options)
        self._file = self._folder / (f"checkpoint-trial-{trial}.json" if trial else _FILE_NAME)
        self._data, self._functions = datasets[0], _functions_in(options)
        self._given = [name for name, value in vars(options).items() if not is_default(name, value)]
        self._identity: dict[str, Any] = {
            "data": [format(data.fingerprint, "x") for data in datasets],
            "cuts": _digest_of_cuts(self._data),
            "init_model": initial and hashlib.sha256(initial.to_bytes()).hexdigest(),
            "code": digest_code(self._functions),
            "is_searched": options.n_estimators == AUTO,
        }
        self._n_saved, self._next_save = 0, 0.0
        self.records: list[Record] = []
        with _refusing_damage(self._file):
            self._document = _read(self._file) or {}
            if self._document:
                self._model = self._read_model()
                if (
                    self._document["identity"]["data"] != self._identity["data"]
                    or self._model.schema != self._data.schema
                ):
                    raise self._refusal("was made from other data")
                self._identity[_TEXT_COLUMNS] = self._document["identity"].get(_TEXT_COLUMNS)
                self._read_records()

    def _refusal(self, reason: str) -> ValueError:
        return _refusal(self._file, reason)

    def _read_model(self) -> Model:
        try:
            return Model.from_bytes(orjson.dumps(self._document["model"]))
        except ValueError as error:
            raise self._refusal(f"is damaged ({error})") from error

    def _read_records(self) -> None:
        model, rounds = self._model, self._document["rounds"]
        outputs = {tuple(tree.output for tree in finished.trees) for finished in model.rounds}
        n_parallel = self._document["identity"].get("num_parallel_tree", 1)
        if len(rounds) != model.n_rounds or outputs - {(), tuple(range(model.n_outputs)) * n_parallel}:
            raise self._refusal("is damaged: its rounds do not match its trees")
        for number, (finished, chosen) in enumerate(zip(model.rounds, rounds, strict=True)):
            starts = tuple(map(_read_start, [chosen["start"], *chosen.get("parallel", ())]))
            measured = {name: {key: v[number] for key, v in values.items()} for name, values in model.history.items()}
            self.records.append(Record(finished, starts, chosen["step_size"], measured))
        self._n_saved = len(self.records)

    def with_recorded_defaults(self, options: Options, named: Collection[str], objective: Objective) -> Options:
        """Return `options`, where each that was a default when the fit began, and is still unset, is as it was then.

        `named` are the keyword arguments of this call that are not None.
        """
        if not self._document:
            return options
        if options.n_estimators == AUTO and not self._document["identity"].get("is_searched"):
            raise self._refusal(f"has other options: n_estimators was a number and is now {AUTO!r}")
        if self._document["version"] == 1:
            return with_first_release_defaults(options, self._data, objective)
        recorded, given_then = self._document["identity"], self._document["given"]
        # The recorded defaults followed from the given options, so they do not hold once one of those is dropped.
        if any(name in recorded and name not in named for name in given_then):
            return options
        self._given = sorted({*given_then, *(name for name in self._given if name not in recorded)})
        unset = [option.name for option in fields(Options) if option.name in recorded and option.name not in named]
        unset += ["n_estimators"] * (options.n_estimators == AUTO)
        return replace(options, **{name: recorded[name] for name in unset})

    def check_options(self, options: Options) -> None:
        """Refuse filled-in options, code or bins other than the file's, and take note of them for saving."""
        learning = options.learning_options(self._data.schema.n_columns)
        self._identity |= learning | {name: _without_fields(learning[name]) for name in ("objective", "eval_metric")}
        if not self._document:
            return
        with _refusing_damage(self._file):
            stored = self._document["identity"]
            # Version 1 has no digests of cuts or code, and describes a callable dataclass with its fields.
            current = orjson.loads(orjson.dumps(self._identity | (learning if self._document["version"] == 1 else {})))
            # An option that is newer than the file may only be left alone. `parallelism` is recorded if it matters.
            names = [name for name in current if name in stored or name in self._given] + ["parallelism"]
            skipped = {"cuts", "code", "is_searched", "defaults"}  # What the last two led to is compared.
            skipped |= {name for name in WEIGHTED_DEFAULTS if getattr(options, name) is None}
            skipped |= {"n_estimators"} if current["n_estimators"] > stored["n_estimators"] else set()
            if isinstance(stored.get("learning_rate"), list) and isinstance(current.get("learning_rate"), list):
                del current["learning_rate"][len(stored["learning_rate"]) :]  # More rounds bring more rates.
            if changes := [
                f"{name} was {stored.get(name)!r:.200} and is now {current.get(name)!r:.200}"
                for name in dict.fromkeys(names)
                if name not in skipped and stored.get(name) != current.get(name)
            ]:
                raise self._refusal(f"has other options: {'; '.join(changes)}")
            if "cuts" in stored:
                has_same_bins = stored["cuts"] == current["cuts"]
            else:
                has_same_bins = options.tree_method == "exact" or _splits_at_cuts(self._model, self._data)
            if not has_same_bins:
                raise self._refusal("was made from the same rows in other bins")
            if "code" in stored:
                self._check_code(stored["code"], current["code"])

    def _check_code(self, stored: dict[str, str], current: dict[str, str]) -> None:
        others = [path for path, digest in stored.items() if current.get(path) != digest]
        if others := others + [name for name in self._functions if name not in stored]:
            raise self._refusal(f"was made with other code, or another version of Python: {others[0]} has changed")

    def check_set_names(self, names: Collection[str]) -> None:
        """Refuse other names for the evaluation sets than the history has."""
        if self.records and list(self.records[0].measured) != list(names):
            raise self._refusal(f"measured the sets {list(self.records[0].measured)}, which are now {list(names)}")

    def with_recorded_voters(self, options: Options) -> Options:
        """Return `options` with the voters that the fit began with, however many workers there are now."""
        is_voting = self._document and options.parallelism == "voting"
        return replace(options, n_voters=self._document["n_voters"]) if is_voting else options

    def remove_trials(self) -> None:
        """Remove the files of a search, once this one records what the search chose."""
        for name in filter(_TRIAL_NAME.fullmatch, self._folder.children()):
            (self._folder / name).remove()

    def save(self, booster: Booster, only_if_due: bool = False) -> None:
        began, records = time.monotonic(), booster.records
        if len(records) <= self._n_saved or (only_if_due and began < self._next_save):
            return
        objective = booster.context.config.objective
        own = Model(
            schema=self._data.schema,
            objective=objective.describe(),
            base_margin=[0.0] * objective.n_outputs,
            rounds=[record.round for record in records],
            history=history_of(booster.measured),
        )
        model = own.to_bytes()
        self._identity["code"] = unchanged(self._identity["code"], digest_code(self._functions))
        rounds = list(map(_choices_of, records))
        document = {
            "format": FORMAT,
            "version": VERSION,
            "identity": self._identity,
            "given": self._given,
            "n_voters": booster.context.n_voters,
            "rounds": rounds,
        }
        self._file.write(orjson.dumps(document | {"sha256": _digest(model, document), "model": orjson.Fragment(model)}))
        self._n_saved = len(records)
        self._next_save = began + (1 + _TRAINING_PER_SAVING) * (time.monotonic() - began)
