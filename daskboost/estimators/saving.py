"""An estimator's file: strict JSON that holds its model's file, its parameters and its labels."""

import os
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

import numpy as np
import orjson

from daskboost.boosting.stopping import (
    ConsecutiveGeneralityLoss,
    GeneralityLoss,
    GeneralityToProgressRatio,
    LowProgress,
    Tolerant,
)
from daskboost.model.io.json_format import ESTIMATOR_FORMAT, decode, spell, unspell
from daskboost.model.model import Model

VERSION = 1
_LEFT_BEHIND = "client", "storage_options", "callbacks"
_FITTED = "best_score_", "interval_widening_"
_LABEL_KINDS = "biufUOmM"
_RULES = {
    rule.__name__: rule
    for rule in (
        Tolerant,
        GeneralityLoss,
        LowProgress,
        GeneralityToProgressRatio,
        ConsecutiveGeneralityLoss,
    )
}


def encode_estimator(kind: str, parameters: Mapping[str, Any], state: Mapping[str, Any]) -> bytes:
    """`kind` names the class, and `state` has the fitted attributes."""
    document = {
        "format": ESTIMATOR_FORMAT,
        "version": VERSION,
        "kind": kind,
        "parameters": {name: _to_json(value) for name, value in parameters.items() if name not in _LEFT_BEHIND},
        "fitted": {name: state[name] for name in _FITTED if name in state},
        "classes": _spell_classes(state["classes_"]) if "classes_" in state else None,
    }
    return orjson.dumps(spell(document) | {"model": orjson.Fragment(state["model_"].to_bytes())})


def decode_estimator(content: bytes, kind: str, source: str) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the parameters and the fitted attributes. `source` names the content in errors."""
    try:
        document = orjson.loads(content)
    except orjson.JSONDecodeError as error:
        raise ValueError(f"{source} is truncated or is not JSON: {error}.") from None
    if not isinstance(document, dict) or document.get("format") != ESTIMATOR_FORMAT:
        raise ValueError(f"{source} was not written by an estimator's save. For a model's file, use daskboost.load.")
    if document.get("version") != VERSION:
        raise ValueError(f"{source} has format version {document.get('version')!r}, not {VERSION}. Upgrade daskboost.")
    if document.get("kind") != kind:
        raise ValueError(f"{source} holds a {document.get('kind')!s:.40}, not a {kind}. Load it with that class.")
    model = Model(**decode(orjson.dumps(document.pop("model", None)), f"The model in {source}"))
    try:
        document = unspell(document)
        state = {name: value and float(value) for name, value in document["fitted"].items() if name in _FITTED}
        if kind == "DaskBoostClassifier":
            state["classes_"] = _parse_classes(document["classes"], model)
        return {name: _from_json(value) for name, value in document["parameters"].items()}, state | {"model_": model}
    except (KeyError, TypeError, ValueError, AttributeError, OverflowError, RecursionError) as error:
        raise ValueError(f"{source} is inconsistent: {type(error).__name__}: {error}") from None


def _to_json(value: Any) -> Any:
    """Keys and tuples keep their types. Code becomes text that a later `fit` refuses, rather than fit without it."""
    value = value.tolist() if isinstance(value, np.ndarray | np.generic) else value
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if type(value) in _RULES.values():
        return {"rule": type(value).__name__, "fields": asdict(value)}
    if hasattr(value, "items"):
        return {"items": [_to_json(list(pair)) for pair in value.items()]}
    if np.iterable(value):
        entries = list(map(_to_json, value))
        return {"tuple": entries} if isinstance(value, tuple) else entries
    return f"<{getattr(value, '__name__', type(value).__name__)}, which was not saved>"


def _from_json(value: Any) -> Any:
    match value:
        case {"rule": name, "fields": fields}:
            return _RULES[name](**fields)
        case {"items": pairs}:
            return dict(map(_from_json, pairs))
        case {"tuple": entries}:
            return tuple(map(_from_json, entries))
        case list():
            return list(map(_from_json, value))
    return value


def _spell_classes(classes: np.ndarray) -> dict[str, Any]:
    values = (classes.astype(np.int64) if classes.dtype.kind in "mM" else classes).tolist()
    is_plain = classes.dtype.kind != "O" or all(isinstance(label, str | int | float) for label in values)
    if classes.dtype.kind not in _LABEL_KINDS or not is_plain:
        raise ValueError(
            f"Only numbers, booleans, strings and NumPy times can be saved as classes, but one is {values[0]!r}. "
            "Convert the labels and fit again, or pickle the estimator."
        )
    return {"dtype": "U" if classes.dtype.kind == "U" else classes.dtype.str, "values": values}


def _parse_classes(stored: dict[str, Any], model: Model) -> np.ndarray:
    dtype = np.dtype(stored["dtype"])
    if dtype.kind not in _LABEL_KINDS or dtype.itemsize > 16:
        raise ValueError(f"the classes have the type {dtype}")
    classes = np.array(stored["values"], dtype)
    if classes.shape != (max(model.n_outputs, 2),):
        raise ValueError("the classes do not match the model's outputs")
    return classes
