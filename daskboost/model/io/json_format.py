"""The model file: strict JSON, with the trees as columns of little-endian numbers in base64.

Decimal text would take several times as long to read, and JSON has no number for an infinite threshold.
"""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import orjson
import pybase64

from daskboost.data.columns.kinds import UNRECORDED
from daskboost.data.columns.schema import Schema
from daskboost.data.ragged import starts_of
from daskboost.losses.catalog import objective_from
from daskboost.model.forest import Forest, count_levels, require
from daskboost.model.thresholds import to_float32
from daskboost.model.tree import LEAF, NODE, Ensemble, Round

FORMAT, VERSION = "daskboost-model", 2
ESTIMATOR_FORMAT = "daskboost-estimator"

# A field is stored only for the nodes at which it means something.
_NODE_FIELDS = ("feature", "value", "cover", "count")
_SPLIT_FIELDS = ("left", "threshold", "gain", "missing_left", "is_categorical")
_CATEGORICAL_FIELDS = ("category_start", "category_stop")
_INTEGERS, _FLOATS = ("int8", "int16", "int32", "int64"), ("float32", "float64")
_CACHED_NODES = 4096  # Records are filled a run at a time, so that they stay in cache from field to field.


def encode(model: Ensemble) -> bytes:
    """Return the content of a model's file."""
    forest = Forest.of(model.rounds)
    document = {
        "format": FORMAT,
        "version": _version_of(model),
        "objective": spell(dict(sorted(model.objective.items()))),
        "options": spell(dict(sorted(model.options.items()))),
        "schema": model.schema.to_json(),
        "base_margin": model.base_margin.tolist(),
        "best_iteration": model.best_iteration,
        "history": spell(model.history),
        "rounds": {
            "n_trees": [len(this.trees) for this in model.rounds],
            "momentum": [float(this.momentum) for this in model.rounds],
            "dropped": [this.dropped for this in model.rounds],
        },
        "trees": {
            "output": forest.outputs,
            "n_nodes": np.diff(forest.node_starts),
            "n_categories": np.diff(forest.category_starts),
        },
        "categories": _to_text(forest.categories),
        "nodes": _encode_nodes(forest),
    }
    return orjson.dumps(document, option=orjson.OPT_SERIALIZE_NUMPY)


def _version_of(model: Ensemble) -> int:
    """Version 2 added the columns' types. A model without them keeps its bytes, on which checksums were taken."""
    return 1 if model.schema.types == UNRECORDED else VERSION


def decode(content: bytes, source: str) -> dict[str, Any]:
    """Return the checked arguments of `Model`. `source` names the content in errors."""
    try:
        document = orjson.loads(content)
    except orjson.JSONDecodeError as error:
        way_out = " For LightGBM's files, use daskboost.from_lightgbm." if content.startswith(b"tree") else ""
        raise ValueError(f"{source} is truncated or is not JSON: {error}.{way_out}") from None
    if isinstance(document, dict) and document.get("format") == ESTIMATOR_FORMAT:
        raise ValueError(f"{source} holds an estimator. Read it with {document.get('kind')!s:.40}.load.")
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise ValueError(f"{source} is not a daskboost model. For XGBoost's files, use daskboost.from_xgboost.")
    version = document.get("version")
    if type(version) is int and version > VERSION:
        raise ValueError(
            f"{source} has format version {version}, newer than the {VERSION} that this release reads. "
            "Upgrade daskboost."
        )
    try:
        require(version in (1, VERSION), f"its version is {version!r}")
        return _decode_model(document)
    except KeyError as error:
        raise ValueError(f"{source} is inconsistent: it lacks the entry {error}.") from None
    except (ValueError, TypeError, AttributeError, OverflowError, RecursionError) as error:
        raise ValueError(f"{source} is inconsistent: {str(error).rstrip('.')}.") from None


def _decode_model(document: dict[str, Any]) -> dict[str, Any]:
    schema = Schema.from_json(document["schema"])
    objective, options, history = (unspell(document[name]) for name in ("objective", "options", "history"))
    require(isinstance(options, dict) and isinstance(history, dict), "options and history must be objects")
    base_margin = _finite(document["base_margin"], "base_margin")
    loss = objective_from(objective)
    require(len(base_margin) == loss.n_outputs, "base_margin does not have one entry per output")
    require(len(schema.target_names or ()) in (0, loss.n_targets), "the targets' names do not match the objective")
    best = document["best_iteration"]
    require(best is None or (type(best) is int and best >= -1), "best_iteration is not a round")
    n_trees = _counts(document["rounds"]["n_trees"], "n_trees")
    forest = _decode_forest(document, n_trees)
    forest.check(count_levels(schema.levels), len(base_margin))
    return {
        "schema": schema,
        "objective": objective,
        "base_margin": base_margin,
        "rounds": _decode_rounds(document["rounds"], forest, n_trees),
        "options": options,
        "history": history,
        "best_iteration": best,
    }


def _decode_rounds(stored: dict[str, Any], forest: Forest, n_trees: np.ndarray) -> list[Round]:
    momenta, drops = _finite(stored["momentum"], "momentum").tolist(), stored["dropped"]
    require(len(momenta) == len(drops) == len(n_trees), "the lists that describe rounds differ in length")
    trees, starts = forest.trees(), starts_of(n_trees).tolist()
    rounds = []
    for index, (momentum, dropped) in enumerate(zip(momenta, drops, strict=True)):
        if dropped:
            earlier = _counts(dropped, "dropped")
            require(earlier.max() < index and len(set(dropped)) == len(dropped), "a dropped round is out of range")
        rounds.append(Round(tuple(trees[starts[index] : starts[index + 1]]), momentum, tuple(dropped)))
    return rounds


def _decode_forest(document: dict[str, Any], n_trees: np.ndarray) -> Forest:
    outputs, n_nodes, n_categories = (
        _counts(document["trees"][name], name) for name in ("output", "n_nodes", "n_categories")
    )
    require(
        n_trees.sum() == len(outputs) == len(n_nodes) == len(n_categories),
        "the rounds and the lists that describe trees disagree on the number of trees",
    )
    return Forest(
        nodes=_decode_nodes(document["nodes"], n_nodes.sum()),
        categories=_from_text(document, "categories", np.dtype(np.int32), n_categories.sum()).astype(np.int32),
        node_starts=starts_of(n_nodes),
        category_starts=starts_of(n_categories),
        outputs=outputs,
        rounds=np.repeat(np.arange(len(n_trees)), n_trees),
    )


def _encode_nodes(forest: Forest) -> dict[str, Any]:
    nodes, splits = forest.nodes, forest.splits
    categorical = splits[nodes["is_categorical"][splits]]
    groups: list[Any] = [(_NODE_FIELDS, slice(None)), (_SPLIT_FIELDS, splits), (_CATEGORICAL_FIELDS, categorical)]
    return {name: _to_text(nodes[name][where]) for names, where in groups for name in names}


def _decode_nodes(stored: dict[str, str], n_nodes: int) -> np.ndarray:
    def read(names: tuple[str, ...], length: int) -> dict[str, np.ndarray]:
        return {name: _from_text(stored, name, NODE[name], length) for name in names}

    of_nodes = read(_NODE_FIELDS, n_nodes)
    splits = np.flatnonzero(of_nodes["feature"] != LEAF)
    of_splits = read(_SPLIT_FIELDS, len(splits))
    categorical = splits[of_splits["is_categorical"]]
    require(np.isfinite(of_nodes["value"]), "a node's value is not finite")
    require(~np.isnan(of_splits["threshold"]) | of_splits["is_categorical"], "a threshold is NaN")

    nodes = np.zeros(n_nodes, NODE)
    for name, column in read(_CATEGORICAL_FIELDS, len(categorical)).items():
        nodes[name][categorical] = column
    for start in range(0, n_nodes, _CACHED_NODES):
        run = slice(start, start + _CACHED_NODES)
        run_of_splits = slice(*np.searchsorted(splits, (run.start, run.stop)))
        nodes["left"][run] = LEAF
        for name, column in of_nodes.items():
            nodes[name][run] = column[run]
        for name, column in of_splits.items():
            nodes[name][splits[run_of_splits]] = column[run_of_splits]
    return nodes


def _to_text(column: np.ndarray) -> dict[str, Any]:
    """Return the entry for a column, which is stored in the narrowest type that holds it exactly."""
    column = np.ascontiguousarray(column)
    if column.dtype.kind == "f":
        narrow = to_float32(column)
        name, column = ("float32", narrow) if np.array_equal(narrow, column) else ("float64", column)
    else:
        extent = max(int(column.max(initial=0)), -1 - int(column.min(initial=0)))
        name = next(name for name in _INTEGERS if extent <= np.iinfo(name).max)
    stored = column.astype(np.dtype(name).newbyteorder("<"), copy=False)
    return {"type": name, "base64": orjson.Fragment(b'"%b"' % pybase64.b64encode(stored.data))}


def _from_text(stored: dict[str, Any], name: str, dtype: np.dtype, length: int) -> np.ndarray:
    """Return the column ``stored[name]``. Its values all fit `dtype`, though it may be of a narrower type."""
    type_name, content = stored[name]["type"], pybase64.b64decode(stored[name]["base64"], validate=True)
    is_known = type_name in (_FLOATS if dtype.kind == "f" else _INTEGERS)
    require(is_known and np.dtype(type_name).itemsize <= dtype.itemsize, f"{name!r} has the type {type_name!r}")
    stored_type = np.dtype(type_name).newbyteorder("<")
    require(len(content) == length * stored_type.itemsize, f"{name!r} does not have the {length} entries it should")
    column = np.frombuffer(content, stored_type)
    return column != 0 if dtype.kind == "b" else column


def _counts(values: Any, name: str) -> np.ndarray:
    fits = isinstance(values, list) and all(type(value) is int and 0 <= value < 2**31 for value in values)
    require(fits, f"{name!r} is not a list of non-negative integers")
    return np.array(values, np.int64)


def _finite(values: Any, name: str) -> np.ndarray:
    require(all(type(value) in (int, float) for value in values), f"{name!r} is not a list of numbers")
    return np.array(values, np.float64)


def spell(value: Any) -> Any:
    """Return `value` with NaN and infinities, which JSON lacks, written as objects such as {"$float": "nan"}."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {str(key): spell(entry) for key, entry in value.items()}
    if isinstance(value, list | tuple):
        return [spell(entry) for entry in value]
    return {"$float": repr(value)} if isinstance(value, float) and not math.isfinite(value) else value


def unspell(value: Any) -> Any:
    """Undo `spell`."""
    if isinstance(value, dict):
        if value.keys() == {"$float"}:
            return float(value["$float"])
        return {key: unspell(entry) for key, entry in value.items()}
    return [unspell(entry) for entry in value] if isinstance(value, list) else value
