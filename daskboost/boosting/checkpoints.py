"""Saving a fit as it goes, and resuming it. docs/checkpoints.md describes the file."""

import contextlib
import hashlib
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import Field, fields, replace
from typing import Any

import numpy as np
import orjson

from daskboost.boosting.booster import Booster, Record
from daskboost.boosting.code_digests import digest_code, unchanged
from daskboost.boosting.evaluation import history_of
from daskboost.boosting.stopping import (
    ConsecutiveGeneralityLoss,
    GeneralityLoss,
    GeneralityToProgressRatio,
    LowProgress,
    Tolerant,
)
from daskboost.data.dataset import Dataset
from daskboost.losses.metrics import listed_metrics
from daskboost.losses.objectives import objective_from
from daskboost.model.model import Model
from daskboost.options import Options, check_argument, is_default
from daskboost.runtime.locations import Location, PathLike, locate
from daskboost.shards.journal import RoundStart

FORMAT, VERSION = "daskboost-checkpoint", 2
_FILE_NAME = "checkpoint.json"
_TEXT_COLUMNS = "text_as_categories"  # An entry of the identity, in fits that began with version 1.
_TRAINING_PER_SAVING = 10  # A save waits until training has run this many times as long as the last one took.
_RULES = {
    rule.__name__: rule
    for rule in (Tolerant, GeneralityLoss, LowProgress, GeneralityToProgressRatio, ConsecutiveGeneralityLoss)
}


def _digest(model: bytes, document: dict[str, Any]) -> str:
    """One wrong digit would otherwise resume without a word, to another model."""
    covered = ["rounds", "n_voters"] if document["version"] == 1 else ["rounds", "n_voters", "identity"]
    return hashlib.sha256(model + orjson.dumps([document[key] for key in covered])).hexdigest()


def _refusal(file: Location, reason: str) -> ValueError:
    return ValueError(f"The checkpoint {file} {reason}. Give another checkpoint_dir, or delete the file.")


def _other_option(file: Location, name: str, recorded: Any, given: Any) -> ValueError:
    return _refusal(file, f"has other options: {name} was {recorded!r} and is now {given!r}")


@contextlib.contextmanager
def _refusing_damage(file: Location) -> Iterator[None]:
    try:
        yield
    except (LookupError, TypeError, AttributeError, orjson.JSONDecodeError) as error:
        raise _refusal(file, f"is damaged ({type(error).__name__}: {error})") from error


def _read(file: Location) -> dict[str, Any] | None:
    """The file's contents, once they match their checksum, or None if there is no file."""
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
        document["identity"][_TEXT_COLUMNS] = [schema["names"][j] if schema["names"] else j for j in texts]
    return document


def has_checkpoint(checkpoint_dir: PathLike | None) -> bool:
    return bool(checkpoint_dir and (locate(checkpoint_dir) / _FILE_NAME).is_file())


def with_recorded_options(options: Options, given: Mapping[str, Any]) -> Options:
    """`options`, where each that the user left unset has the value that the checkpoint records, if there is one.

    `given` holds the user's keyword arguments. This comes before the data is read, since options govern that too.
    """
    if not options.checkpoint_dir:
        return options
    file = locate(options.checkpoint_dir) / _FILE_NAME
    with _refusing_damage(file):
        if (document := _read(file)) is None:
            return options
        identity = document["identity"]
        unset = [option for option in fields(Options) if option.name in identity and given.get(option.name) is None]
        options = replace(options, **{option.name: _restore(file, option, identity[option.name]) for option in unset})
        if texts := identity.get(_TEXT_COLUMNS):
            marked = () if options.categorical_features is None else options.categorical_features
            options = replace(options, categorical_features=[*marked, *texts])
        for name, value in options.learning_options(0).items():
            if name not in identity and not is_default(name, getattr(options, name)):  # It is newer than the file.
                raise _other_option(file, name, None, value)
    return options


def _restore(file: Location, option: Field, recorded: Any) -> Any:
    """An option's value from its JSON. The file holds no code, so the user's own functions must be passed again."""
    if recorded is None and option.default is None:
        return None
    try:
        if option.name == "stopping_rule":
            return _RULES[recorded["name"]](**{key: value for key, value in recorded.items() if key != "name"})
        check_argument(option.name, recorded, option.metadata["range"])
        if option.name == "objective":
            objective_from({"name": recorded})
        if option.name == "eval_metric":
            listed_metrics(recorded)
    except (ValueError, KeyError, TypeError):
        raise _other_option(file, option.name, recorded, None) from None
    return recorded


def _functions_in(options: Options) -> dict[str, Any]:
    """The custom objective and metrics, by the name that messages give them."""
    metrics = [] if options.eval_metric is None else listed_metrics(options.eval_metric)
    named = {"objective": options.objective} | {f"eval_metric[{i}]": metric for i, metric in enumerate(metrics)}
    return {name: value for name, value in named.items() if callable(value)}


def _without_fields(described: Any) -> Any:
    """The names in an option. A callable dataclass is described with its fields, some of which may be counters."""
    if isinstance(described, list):
        return [_without_fields(item) for item in described]
    return described["name"] if isinstance(described, dict) else described


def _digest_of_cuts(data: Dataset) -> str:
    cuts = data.binning.cuts
    return hashlib.sha256(cuts.starts.tobytes() + (cuts.values + 0.0).tobytes()).hexdigest()  # -0.0 becomes 0.0.


def _splits_at_cuts(model: Model, data: Dataset) -> bool:
    features, thresholds = model.thresholds()
    return all(
        np.isin(thresholds[features == column], [*data.binning.cuts[column], np.inf]).all()
        for column in np.unique(features).tolist()
    )


class Checkpoint:
    """One file in `checkpoint_dir`: the rounds so far, what the optimiser chose for each, and what they belong to."""

    def __init__(self, datasets: Sequence[Dataset], options: Options, initial: Model | None, n_outputs: int) -> None:
        """Read what is there, refusing it if it belongs to another fit."""
        self._file = locate(options.checkpoint_dir) / _FILE_NAME
        self._schema, self._functions = datasets[0].schema, _functions_in(options)
        self._learning_options = options.learning_options(self._schema.n_columns)
        self._identity = {
            "data": [format(data.fingerprint, "x") for data in datasets],
            "cuts": _digest_of_cuts(datasets[0]),
            "init_model": initial and hashlib.sha256(initial.to_bytes()).hexdigest(),
            **self._learning_options,
            **{name: _without_fields(self._learning_options[name]) for name in ("objective", "eval_metric")},
            "code": digest_code(self._functions),
        }
        self._n_saved, self._next_save = 0, 0.0
        self.records: list[Record] = []
        self.options = options
        with _refusing_damage(self._file):
            if (document := _read(self._file)) is not None:
                self._check_identity(document)
                self._resume(document, datasets[0], n_outputs)
                self._identity[_TEXT_COLUMNS] = document["identity"].get(_TEXT_COLUMNS)

    def _refusal(self, reason: str) -> ValueError:
        return _refusal(self._file, reason)

    def _check_identity(self, document: dict[str, Any]) -> None:
        """Only what the file records is compared. Version 1 has no cuts or code, and every release has new options."""
        current = self._identity | (self._learning_options if document["version"] == 1 else {})
        stored = {"parallelism": None} | document["identity"]  # It is left out unless it changes the model.
        current = {"parallelism": None} | orjson.loads(orjson.dumps(current))
        if stored["data"] != current["data"]:
            raise self._refusal("was made from other data")
        for name in stored:
            if name in current and name not in ("cuts", "code") and stored[name] != current[name]:
                raise _other_option(self._file, name, stored[name], current[name])
        if stored.get("cuts", current["cuts"]) != current["cuts"]:
            raise self._refusal("was made from the same rows in other bins")
        if "code" in stored:
            others = [path for path, digest in stored["code"].items() if current["code"].get(path) != digest]
            if others := others + [name for name in self._functions if name not in stored["code"]]:
                raise self._refusal(f"was made with other code, or another version of Python: {others[0]} has changed")

    def _resume(self, document: dict[str, Any], data: Dataset, n_outputs: int) -> None:
        try:
            model = Model.from_bytes(orjson.dumps(document["model"]))
        except ValueError as error:
            raise self._refusal(f"is damaged ({error})") from error
        if model.schema != self._schema:
            raise self._refusal("was made from other data")
        if (
            "cuts" not in document["identity"]
            and self.options.tree_method == "hist"
            and not _splits_at_cuts(model, data)
        ):
            raise self._refusal("was made from the same rows in other bins")
        outputs = {tuple(tree.output for tree in finished.trees) for finished in model.rounds}
        if len(document["rounds"]) != model.n_rounds or outputs - {(), tuple(range(n_outputs))}:
            raise self._refusal("is damaged: its rounds do not match its trees")
        for number, (finished, chosen) in enumerate(zip(model.rounds, document["rounds"], strict=True)):
            start = RoundStart(**chosen["start"])
            start = start._replace(dropped=tuple((earlier, factor) for earlier, factor in start.dropped))
            measured = {name: {key: v[number] for key, v in values.items()} for name, values in model.history.items()}
            self.records.append(Record(finished, start, chosen["step_size"], measured))
        self._n_saved = len(self.records)
        if self.options.parallelism == "voting":  # The same voters, however many workers there are now.
            self.options = replace(self.options, n_voters=document["n_voters"])

    def save(self, booster: Booster, only_if_due: bool = False) -> None:
        began, records = time.monotonic(), booster.records
        if len(records) <= self._n_saved or (only_if_due and began < self._next_save):
            return
        objective = booster.context.config.objective
        own = Model(
            schema=self._schema,
            objective=objective.describe(),
            base_margin=[0.0] * objective.n_outputs,
            rounds=[record.round for record in records],
            history=history_of(booster.measured),
        )
        model = own.to_bytes()
        self._identity["code"] = unchanged(self._identity["code"], digest_code(self._functions))
        rounds = [{"start": record.start._asdict(), "step_size": record.step_size} for record in records]
        document = {
            "format": FORMAT,
            "version": VERSION,
            "identity": self._identity,
            "n_voters": booster.context.n_voters,
            "rounds": rounds,
        }
        self._file.write(orjson.dumps(document | {"sha256": _digest(model, document), "model": orjson.Fragment(model)}))
        self._n_saved = len(records)
        self._next_save = began + (1 + _TRAINING_PER_SAVING) * (time.monotonic() - began)
