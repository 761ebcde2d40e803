"""Writing a model in XGBoost's JSON format."""

import math
import os
import warnings
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import orjson

from daskboost.data.containers import is_frame
from daskboost.data.levels import extend_levels, level_of
from daskboost.data.ragged import starts_of
from daskboost.data.schema import Schema
from daskboost.losses.objectives import objective_from
from daskboost.model.atomic import PathLike, write_atomically
from daskboost.model.float32 import to_float32
from daskboost.model.forest import Forest
from daskboost.model.tree import LEAF, NODE, Round, Tree
from daskboost.model.xgboost_terms import base_score_of, margin_of, write_categories, write_objective

if TYPE_CHECKING:
    from daskboost.model.model import Model

_VERSION = [3, 1, 0]  # The first with category names and a base score for each output.
_NO_PARENT = 2**31 - 1
_MAX_CODE = 2**24 - 1  # XGBoost holds a category in a float32.
_NEGLIGIBLE_MARGIN = 1e-6


def export_to_xgboost(model: "Model", path: PathLike, like: Any) -> None:
    if os.fspath(path).lower().endswith(".ubj"):
        raise ValueError(f"XGBoost would read {os.fspath(path)} as binary, but the export is JSON. End it in .json.")
    schema = model.schema if like is None else _with_levels_of(like, model.schema)
    write_atomically(path, orjson.dumps(_document(model, schema), option=orjson.OPT_SERIALIZE_NUMPY))
    if not math.isnan(model.schema.missing):
        warnings.warn(
            f"XGBoost's file cannot record missing={model.schema.missing}: give XGBoost that argument with the data.",
            stacklevel=3,
        )
    if model.objective["name"] == "custom":
        warnings.warn(
            "XGBoost's file cannot hold a custom objective, so it names reg:squarederror. Predictions are the same.",
            stacklevel=3,
        )


def _with_levels_of(frame: Any, schema: Schema) -> Schema:
    if schema.names is None or not is_frame(frame):
        raise ValueError("like must be a pandas DataFrame, and needs a model that was trained on named columns.")
    frame, levels = schema.select(frame), {}
    for j in schema.categorical:
        listed = frame.iloc[:, j].astype("category").cat.categories
        levels[j] = extend_levels(schema.levels[j] or (), map(level_of, listed), _MAX_CODE)
    return schema.with_levels(levels)


def _document(model: "Model", schema: Schema) -> dict[str, Any]:
    n_outputs = model.n_outputs
    objective = write_objective(model.objective)
    forest = Forest.scaled(_with_every_output(model.rounds, n_outputs))
    base_score = _settle_base_score(model, forest)
    _check_expressible(forest, base_score, schema)
    codes = {j: _category_codes(schema, j) for j in schema.categorical}
    booster = {
        "gbtree_model_param": {"num_trees": str(forest.n_trees), "num_parallel_tree": "1"},
        "iteration_indptr": np.arange(0, forest.n_trees + 1, n_outputs),
        "tree_info": forest.outputs,
        "trees": [_tree(tree, index, codes, schema.n_columns) for index, tree in enumerate(forest.trees())],
    }
    if schema.names is not None and codes:
        booster["cats"] = write_categories([levels or () for levels in schema.levels])
    is_multiclass = objective["name"].startswith("multi:")
    learner = {
        "attributes": {},
        "feature_names": schema.names or [],
        "feature_types": ["float" if levels is None else "c" for levels in schema.levels] if codes else [],
        "gradient_booster": {"name": "gbtree", "model": booster},
        "learner_model_param": {
            "base_score": orjson.dumps(base_score, option=orjson.OPT_SERIALIZE_NUMPY).decode(),
            "boost_from_average": "0",
            "num_class": str(n_outputs if is_multiclass else 0),
            "num_feature": str(schema.n_columns),
            "num_target": str(1 if is_multiclass else n_outputs),
        },
        "objective": objective,
    }
    return {"learner": learner, "version": _VERSION}


def _with_every_output(rounds: list[Round], n_outputs: int) -> list[Round]:
    """At least one round, each with a tree for each output in order, as the readers of XGBoost's files expect."""
    leaf = np.zeros(1, NODE)
    leaf["feature"], leaf["left"], leaf["cover"] = LEAF, LEAF, 1.0
    blanks = {output: Tree(leaf, np.empty(0, np.int32), output) for output in range(n_outputs)}
    return [
        replace(this, trees=tuple((blanks | {tree.output: tree for tree in this.trees}).values()))
        for this in rounds or [Round(())]
    ]


def _settle_base_score(model: "Model", forest: Forest) -> np.ndarray:
    """The base score. What it cannot hold of the margin, as with a probability near 1, goes to the first trees."""
    link = objective_from(model.objective).link
    base_score = base_score_of(model.base_margin, link)
    for output, lost in enumerate(model.base_margin - margin_of(base_score, link)):
        if abs(lost) > _NEGLIGIBLE_MARGIN * max(abs(model.base_margin[output]), 1.0):
            forest.nodes["value"][forest.node_starts[output] : forest.node_starts[output + 1]] += lost
    return base_score


def _check_expressible(forest: Forest, base_score: np.ndarray, schema: Schema) -> None:
    if not (np.isfinite(base_score).all() and np.isfinite(to_float32(forest.nodes["value"])).all()):
        raise ValueError("The model's values overflow XGBoost's float32. Rescale y and train again.")
    splits = forest.nodes[forest.splits]
    thresholds = splits["threshold"]
    is_lost = to_float32(thresholds) == _limits(thresholds)
    columns = np.unique(splits["feature"][is_lost & np.isfinite(thresholds) & ~splits["is_categorical"]]).tolist()
    if columns:
        raise ValueError(
            f"XGBoost rounds features to float32, which cannot tell apart values that this model separates in "
            f"column {', '.join(map(schema.label, columns[:10]))}. Shift such a column towards zero, or cast it to "
            "float32, and train again."
        )


def _limits(thresholds: np.ndarray) -> np.ndarray:
    """XGBoost's form of each threshold: the float32 to which the least value that goes right is rounded."""
    with np.errstate(over="ignore"):
        limits = to_float32(np.nextafter(thresholds, np.inf))
    return np.where(thresholds == -np.inf, np.finfo(np.float32).min, limits)


def _category_codes(schema: Schema, column: int) -> np.ndarray:
    """XGBoost's code for each level. It recodes a DataFrame by name, but takes an array's values for the codes."""
    levels: Any = schema.levels[column]
    are_integers = all(isinstance(level, int) and level < 2**63 for level in levels)
    if schema.names is None and are_integers and all(0 <= level <= _MAX_CODE for level in levels):
        return np.array(levels, np.int64)
    if schema.names is not None and (are_integers or all(isinstance(level, str) for level in levels)):
        return np.arange(len(levels))
    accepted = "all strings or all integers" if schema.names else f"integers from 0 to {_MAX_CODE:,}"
    raise ValueError(
        f"XGBoost cannot express the categories of column {schema.label(column)}, such as {list(levels[:3])}: "
        f"they must be {accepted}. Convert the column and train again."
    )


def _tree(tree: Tree, index: int, codes: dict[int, np.ndarray], n_columns: int) -> dict[str, Any]:
    nodes = tree.nodes
    is_split = nodes["feature"] != LEAF
    lefts = np.where(is_split, nodes["left"], -1)
    parents = np.full(len(nodes), _NO_PARENT)
    parents[lefts[is_split]] = parents[lefts[is_split] + 1] = np.flatnonzero(is_split)
    # XGBoost has no empty set of categories. "Below infinity" sends the same rows left.
    has_set = is_split & nodes["is_categorical"] & (nodes["category_stop"] > nodes["category_start"])
    limits = _limits(np.where(nodes["is_categorical"], np.where(has_set, 0.0, np.inf), nodes["threshold"]))
    sets = [
        np.sort(codes[node["feature"]][tree.categories[node["category_start"] : node["category_stop"]]])
        for node in nodes[has_set]
    ]
    return {
        "base_weights": _floats(nodes["value"]),
        "categories": np.concatenate([np.empty(0, np.int64), *sets]),
        "categories_nodes": np.flatnonzero(has_set),
        "categories_segments": starts_of([len(members) for members in sets])[:-1],
        "categories_sizes": [len(members) for members in sets],
        "default_left": (nodes["missing_left"] & is_split).astype(np.int32),
        "id": index,
        "left_children": lefts,
        "loss_changes": _floats(nodes["gain"]),
        "parents": parents,
        "right_children": lefts + is_split,
        "split_conditions": _floats(np.where(is_split, limits, nodes["value"])),
        "split_indices": np.where(is_split, nodes["feature"], 0),
        "split_type": has_set.astype(np.int32),
        "sum_hessian": _floats(nodes["cover"]),
        "tree_param": {
            "num_deleted": "0",
            "num_feature": str(n_columns),
            "num_nodes": str(len(nodes)),
            "size_leaf_vector": "1",
        },
    }


def _floats(values: np.ndarray) -> orjson.Fragment:
    """A list of float32. JSON has no infinity, so that is written as a number that overflows to it."""
    return orjson.Fragment(
        orjson.dumps(to_float32(values), option=orjson.OPT_SERIALIZE_NUMPY).replace(b"null", b"1e39")
    )
