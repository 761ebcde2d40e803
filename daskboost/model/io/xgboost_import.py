"""Reading an XGBoost model, by way of its JSON format."""

import importlib.util
import itertools
import json
import math
import re
import subprocess
import sys
from dataclasses import replace
from typing import Any

import numpy as np

from daskboost.data.columns.kinds import CODE, UNRECORDED, ColumnType
from daskboost.data.columns.schema import Schema
from daskboost.losses.catalog import objective_from
from daskboost.model.forest import Forest, count_levels, require
from daskboost.model.io.foreign_trees import assemble_tree
from daskboost.model.io.xgboost_terms import (
    categories_like,
    margin_of,
    read_categories,
    read_objective,
    read_parameter,
    type_of_categories,
)
from daskboost.model.model import Model
from daskboost.model.thresholds import largest_below, to_float32
from daskboost.model.tree import Round, Tree
from daskboost.runtime.locations import StorageOptions, check_storage_options, name_of, read_file

_SAVE = "Write the model with booster.save_model('model.json')."
_BINARY_START = re.compile(rb"\{[LlIiU]")  # In UBJSON a key starts with the type of its length.
_CONVERT = """
import sys, xgboost
xgboost.set_config(verbosity=0)
sys.stdout.buffer.write(xgboost.Booster(model_file=bytearray(sys.stdin.buffer.read())).save_raw("json"))
"""


def from_xgboost(
    path: Any, *, missing: float = math.nan, like: Any = None, storage_options: StorageOptions = None
) -> Model:
    """Read an XGBoost `Booster` or estimator, or the file that it saved at a path, at a URL or in an open file.

    JSON needs no XGBoost, but the binary .ubj does. A file does not record the value that meant missing, so give it as
    `missing`; 0 reads a sparse matrix's absent entries as XGBoost does. Before 3.1 it does not record what the category
    codes stand for either: give as `like` a DataFrame with the dtypes of training, with or without rows. What daskboost
    cannot express raises ValueError.
    """
    is_estimator = hasattr(path, "get_booster")
    if is_estimator or hasattr(path, "save_raw"):
        check_storage_options(storage_options)
        content = bytes((path.get_booster() if is_estimator else path).save_raw("json"))
        missing = path.missing if is_estimator and math.isnan(missing) else missing
    else:
        content = read_file(path, storage_options)
        content = _converted_to_json(content, name_of(path)) if _BINARY_START.match(content) else content
    try:
        document = json.loads(content)  # Not orjson: XGBoost writes NaN and Infinity.
    except (ValueError, RecursionError) as error:
        raise ValueError(
            f"{name_of(path)} is truncated or is not JSON ({error}). It may be a text dump. {_SAVE}"
        ) from None
    if isinstance(document, list) or (isinstance(document, dict) and "nodeid" in document):
        raise ValueError(f"{name_of(path)} is a dump of the trees, which lacks the base score and objective. {_SAVE}")
    try:
        document["learner"]["attributes"] |= {"scikit_learn": ""} if is_estimator else {}  # Saving it would add this.
        return _read_model(document["learner"], missing, like)
    except KeyError as error:
        raise ValueError(f"{name_of(path)} is not an XGBoost model: it lacks the entry {error}. {_SAVE}") from None
    except (ValueError, TypeError, IndexError, AttributeError, OverflowError) as error:
        raise ValueError(f"The XGBoost model {name_of(path)} cannot be read: {str(error).rstrip('.')}.") from None


def _converted_to_json(content: bytes, name: str) -> bytes:
    """XGBoost converts it in a process of its own, since a damaged file can crash its reader."""
    if importlib.util.find_spec("xgboost") is None:
        raise ValueError(
            f"{name} is in XGBoost's binary format, which takes XGBoost to read. Install it. Or else: {_SAVE}"
        )
    result = subprocess.run([sys.executable, "-P", "-c", _CONVERT], input=content, capture_output=True)
    if result.returncode:
        raise ValueError(f"XGBoost cannot read the binary model {name}. It is truncated or damaged.")
    return result.stdout


def _read_model(learner: dict[str, Any], missing: float, like: Any) -> Model:
    parameters = learner["learner_model_param"]
    objective = objective_from(read_objective(learner["objective"], int(parameters.get("num_target", 1))))
    base_margin = margin_of(read_parameter(parameters["base_score"]), objective.link)
    require(np.isfinite(base_margin), "its base_score is outside the objective's range")
    booster, multipliers = _unwrap_booster(learner["gradient_booster"])
    schema = _read_schema(learner, booster, missing, like)
    positions = {j: np.array(schema.levels[j]) for j in schema.categorical if schema.kind(j) == CODE} or None
    trees = [
        _read_tree(stored, int(output), multiplier, schema, positions)
        for stored, output, multiplier in zip(booster["trees"], booster["tree_info"], multipliers, strict=True)
    ]
    iterations = [_as_round(trees[start:stop]) for start, stop in _iteration_ranges(booster, objective.n_outputs)]
    rounds, best_iteration = _rounds_in_use(iterations, learner["attributes"])
    Forest.of(rounds).check(count_levels(schema.levels), objective.n_outputs)
    return Model(
        schema=schema,
        objective=objective.describe(),
        base_margin=np.broadcast_to(base_margin, objective.n_outputs),
        rounds=rounds,
        best_iteration=best_iteration,
    )


def _unwrap_booster(stored: dict[str, Any]) -> tuple[dict[str, Any], list[float]]:
    """Return the object that holds the trees, and dropout's factor on each. Releases put these in different places."""
    require(stored["name"] in ("gbtree", "dart"), f"its booster is {stored['name']!r}, and daskboost has only trees")
    booster = stored.get("gbtree", stored)["model"]
    multipliers = stored.get("weight_drop") or booster.get("weight_drop") or [1.0] * len(booster["trees"])
    return booster, to_float32(np.array(multipliers, np.float64)).tolist()


def _names_categories(booster: dict[str, Any]) -> bool:
    return bool(booster.get("cats", {}).get("enc"))


def _read_schema(learner: dict[str, Any], booster: dict[str, Any], missing: float, like: Any) -> Schema:
    schema = Schema.of(int(learner["learner_model_param"]["num_feature"]), learner.get("feature_names") or None)
    codes: dict[int, set[int]] = {j: set() for j, kind in enumerate(learner.get("feature_types", ())) if kind == "c"}
    for tree in booster["trees"]:
        for node, members in _category_sets(tree).items():
            codes.setdefault(tree["split_indices"][node], set()).update(members)
    if _names_categories(booster):
        require(like is None, "it names its categories itself, so like would be ignored")
        named = {j: read_categories(booster["cats"]["enc"][j]) for j in codes}
    else:
        named = {} if like is None else categories_like(like, schema, list(codes))
    for j, names in named.items():
        n_used = max(codes[j], default=-1) + 1
        require(n_used <= len(names), f"column {schema.label(j)} had at least {n_used} categories, not {len(names)}")
    # Without names, the codes are the levels; one that no split lists behaves as an unseen one does.
    levels = [named.get(j, sorted(codes[j])) if j in codes else None for j in range(schema.n_columns)]
    types = {j: type_of_categories(named[j]) if j in named else ColumnType(CODE) for j in codes}
    return replace(Schema.of(schema.n_columns, schema.names, levels, missing), types=UNRECORDED._replace(others=types))


def _category_sets(tree: dict[str, Any]) -> dict[int, list[int]]:
    """Return the codes that each categorical split sends right, by the number of its node."""
    lists = (tree.get(f"categories_{name}", ()) for name in ("nodes", "segments", "sizes"))
    return {node: tree["categories"][start : start + size] for node, start, size in zip(*lists, strict=True)}


def _read_tree(
    stored: dict[str, Any], output: int, multiplier: float, schema: Schema, codes: dict[int, np.ndarray] | None
) -> Tree:
    """Convert one tree.

    `codes` lists XGBoost's code for each level of each categorical column. It is None if the codes are the levels'
    positions.
    """
    width = int(stored["tree_param"].get("size_leaf_vector", 1))
    require(width <= 1, "its leaves are vectors (multi_strategy='multi_output_tree'), and daskboost's are numbers")
    lefts, features = stored["left_children"], np.array(stored["split_indices"], np.int32)
    require(len(features) == len(lefts), "a tree does not have one feature index for each node")
    is_split, conditions = np.array(lefts) != -1, to_float32(np.array(stored["split_conditions"], np.float64))
    is_categorical, sets, levels = is_split & np.isin(features, schema.categorical), _category_sets(stored), {}
    # Nodes that pruning deleted are leaves, so only real splits are looked at.
    for node in np.flatnonzero(is_categorical).tolist():
        feature, members = features[node], np.unique(sets.get(node, [])).astype(np.int64)
        is_set_or_presence = len(members) or conditions[node] == np.inf
        require(is_set_or_presence, f"it splits the categorical column {schema.label(feature)} by a threshold")
        levels[node] = members if codes is None else np.searchsorted(codes[feature], members)
    fields = {
        "feature": features,
        "is_categorical": is_categorical,
        "threshold": largest_below(conditions),
        "missing_left": np.array(stored["default_left"], np.bool_),
        "gain": to_float32(np.array(stored["loss_changes"], np.float64)),
        "cover": to_float32(np.array(stored["sum_hessian"], np.float64)),
        "value": np.where(is_split, 0.0, conditions.astype(np.float64) * multiplier),
    }
    return assemble_tree(lefts, stored["right_children"], fields, levels, output)


def _iteration_ranges(booster: dict[str, Any], n_outputs: int) -> list[tuple[int, int]]:
    n_trees, size = len(booster["trees"]), n_outputs * int(booster["gbtree_model_param"].get("num_parallel_tree", 1))
    starts = booster.get("iteration_indptr") or list(range(0, n_trees + 1, size))
    require(starts == sorted(starts) and (starts[0], starts[-1]) == (0, n_trees), "its rounds do not match its trees")
    return list(itertools.pairwise(starts))


def _as_round(trees: list[Tree]) -> Round:
    """XGBoost lists an iteration's trees output by output, and a round has one for each output in turn."""
    by_output: dict[int, list[Tree]] = {}
    for tree in trees:
        by_output.setdefault(tree.output, []).append(tree)
    return Round(tuple(tree for layer in itertools.zip_longest(*by_output.values()) for tree in layer if tree))


def _rounds_in_use(rounds: list[Round], attributes: dict[str, str]) -> tuple[list[Round], int | None]:
    """Return the rounds with which XGBoost would predict, and the number of the best one if it is recorded.

    After early stopping, XGBoost's estimators predict with the best iteration, and its Booster with all.
    """
    if "best_iteration" not in attributes:
        return rounds, None
    best = rounds[: int(attributes["best_iteration"]) + 1]
    return best if "scikit_learn" in attributes else rounds, len(best) - 1
