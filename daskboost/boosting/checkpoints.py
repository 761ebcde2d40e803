"""Saving a fit as it goes, and resuming it. docs/checkpoints.md describes the file."""

import hashlib
import os
import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import orjson

from daskboost.boosting.booster import Booster, Record
from daskboost.boosting.evaluation import history_of
from daskboost.data.dataset import Dataset
from daskboost.model.atomic import read_bytes, write_atomically
from daskboost.model.model import Model
from daskboost.options import Options
from daskboost.shards.journal import RoundStart

FORMAT, VERSION = "daskboost-checkpoint", 1
_TRAINING_PER_SAVING = 10  # A save waits until training has run this many times as long as the last one took.


def _digest(model: bytes, rounds: list[dict[str, Any]], n_voters: int) -> str:
    """One wrong digit would otherwise resume without a word, to another model."""
    return hashlib.sha256(model + orjson.dumps([rounds, n_voters])).hexdigest()


class Checkpoint:
    """One file in `checkpoint_dir`: the rounds so far, what the optimiser chose for each, and what they belong to."""

    def __init__(self, datasets: Sequence[Dataset], options: Options, initial: Model | None, n_outputs: int) -> None:
        """Read what is there, refusing it if it belongs to another fit."""
        self._path = f"{os.fspath(options.checkpoint_dir).rstrip('/')}/checkpoint.json"
        self._schema = datasets[0].schema
        self._identity = {
            "data": [format(data.fingerprint, "x") for data in datasets],
            "init_model": initial and hashlib.sha256(initial.to_bytes()).hexdigest(),
            **options.learning_options(self._schema.n_columns),
        }
        self._n_saved, self._next_save = 0, 0.0
        self.records: list[Record] = []
        self.options = options
        try:
            content = read_bytes(self._path)
        except FileNotFoundError:
            return
        try:
            self._resume(orjson.loads(content), n_outputs)
        except (KeyError, TypeError, AttributeError, orjson.JSONDecodeError) as error:
            raise self._refusal(f"is damaged ({type(error).__name__}: {error})") from error

    def _refusal(self, reason: str) -> ValueError:
        return ValueError(f"The checkpoint {self._path} {reason}. Give another checkpoint_dir, or delete the file.")

    def _resume(self, document: dict[str, Any], n_outputs: int) -> None:
        if document.get("format") != FORMAT:
            raise self._refusal("is not a daskboost checkpoint")
        if document["version"] != VERSION:
            raise self._refusal(f"has format version {document['version']}, and this release reads version {VERSION}")
        stored, identity = document["identity"], orjson.loads(orjson.dumps(self._identity))
        for name in identity | stored:
            if stored.get(name) != identity.get(name):
                change = f"{name} was {stored.get(name)!r} and is now {identity.get(name)!r}"
                raise self._refusal("was made from other data" if name == "data" else f"has other options: {change}")
        try:
            model = Model.from_bytes(orjson.dumps(document["model"]))
        except ValueError as error:
            raise self._refusal(f"is damaged ({error})") from error
        if document["sha256"] != _digest(model.to_bytes(), document["rounds"], document["n_voters"]):
            raise self._refusal("is damaged: its checksum does not match")
        if model.schema != self._schema:
            raise self._refusal("was made from other data")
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
        objective = booster.runner.plan.objective
        own = Model(
            schema=self._schema,
            objective=objective.describe(),
            base_margin=[0.0] * objective.n_outputs,
            rounds=[record.round for record in records],
            history=history_of(booster.measured),
        )
        model, n_voters = own.to_bytes(), booster.runner.n_voters
        rounds = [{"start": record.start._asdict(), "step_size": record.step_size} for record in records]
        document = {
            "format": FORMAT,
            "version": VERSION,
            "identity": self._identity,
            "sha256": _digest(model, rounds, n_voters),
            "n_voters": n_voters,
            "rounds": rounds,
            "model": orjson.Fragment(model),
        }
        write_atomically(self._path, orjson.dumps(document))
        self._n_saved = len(records)
        self._next_save = began + (1 + _TRAINING_PER_SAVING) * (time.monotonic() - began)
