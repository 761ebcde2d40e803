"""Writing a model in XGBoost's JSON format."""

import math
import warnings
from collections import Counter
from dataclasses import replace
from typing import Any

import numpy as np
import orjson

from daskboost.data.columns.schema import Schema
from daskboost.data.ragged import starts_of
from daskboost.losses.catalog import objective_from
from daskboost.losses.links import Link
from daskboost.model.forest import Forest
from daskboost.model.io.xgboost_terms import (
    Coding,
    base_score_of,
    codings_of,
    feature_names,
    margin_of,
    write_categories,
    write_objective,
)
from daskboost.model.thresholds import to_float32
from daskboost.model.tree import LEAF, NODE, Ensemble, Round, Tree

_VERSION = [3, 1, 0]  # The first with category names. Earlier ones read all the rest.
_NO_PARENT = 2**31 - 1
_NEGLIGIBLE_MARGIN = 1e-6


def encode_for_xgboost(model: Ensemble, like: Any) -> bytes:
    """Return the content of the file, and warn of what it cannot record. See `Model.to_xgboost`."""
    content = orjson.dumps(_document(model, like), option=orjson.OPT_SERIALIZE_NUMPY)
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
    return content


def _document(model: Ensemble, like: Any) -> dict[str, Any]:
    schema, n_outputs = model.schema, model.n_outputs
    objective = write_objective(model.objective)
    rounds = _with_every_output(model.rounds, n_outputs)
    forest, n_parallel = Forest.scaled(rounds), len(rounds[0].trees) // n_outputs
    base_score = _choose_base_score(model, forest, n_parallel)
    _check_expressible(forest, base_score, schema)
    codings = codings_of(schema, like)
    booster = {
        "gbtree_model_param": {"num_trees": str(forest.n_trees), "num_parallel_tree": str(n_parallel)},
        "iteration_indptr": np.arange(0, forest.n_trees + 1, n_outputs * n_parallel),
        "tree_info": forest.outputs,
        "trees": [_tree(tree, index, codings, schema.n_columns) for index, tree in enumerate(forest.trees())],
    }
    if codings:
        booster["cats"] = write_categories([codings[j].names if j in codings else () for j in range(schema.n_columns)])
    is_multiclass = objective["name"].startswith("multi:")
    learner = {
        "attributes": {},
        "feature_names": feature_names(schema),
        "feature_types": ["c" if j in codings else "float" for j in range(schema.n_columns)] if codings else [],
        "gradient_booster": {"name": "gbtree", "model": booster},
        "learner_model_param": {
            "base_score": orjson.dumps(base_score[0], option=orjson.OPT_SERIALIZE_NUMPY).decode(),
            "boost_from_average": "0",
            "num_class": str(n_outputs if is_multiclass else 0),
            "num_feature": str(schema.n_columns),
            "num_target": str(1 if is_multiclass else n_outputs),
        },
        "objective": objective,
    }
    return {"learner": learner, "version": _VERSION}


def _with_every_output(rounds: list[Round], n_outputs: int) -> list[Round]:
    """Return at least one round, each with as many trees for each output in order, as XGBoost's readers expect."""
    leaf = np.zeros(1, NODE)
    leaf["feature"], leaf["left"], leaf["cover"] = LEAF, LEAF, 1.0
    counts = [Counter(tree.output for tree in this.trees) for this in rounds]
    n_parallel = max((count for own in counts for count in own.values()), default=1)
    filled = []
    for this, own in zip(rounds or [Round(())], counts or [Counter()], strict=True):
        blanks = [Tree(leaf, np.empty(0, np.int32), k) for k in range(n_outputs) for _ in range(n_parallel - own[k])]
        filled.append(replace(this, trees=tuple(sorted([*this.trees, *blanks], key=lambda tree: tree.output))))
    return filled


def _choose_base_score(model: Ensemble, forest: Forest, n_parallel: int) -> np.ndarray:
    """Return the base score, of shape (1,), and add what it cannot hold of the margins to the first trees.

    That is a probability's distance from 1, and the margins of several outputs: before 3.1 XGBoost has one score for
    all of them, and it ignores a list without a word.
    """
    link = objective_from(model.objective).link
    base_score = base_score_of(model.base_margin if model.n_outputs == 1 else np.zeros(1), link)
    for output, lost in enumerate(model.base_margin - margin_of(base_score, link)):
        if abs(lost) > _NEGLIGIBLE_MARGIN * max(abs(model.base_margin[output]), float(link is not Link.IDENTITY)):
            first = output * n_parallel
            forest.nodes["value"][forest.node_starts[first] : forest.node_starts[first + 1]] += lost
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
    """Return XGBoost's form of each threshold: the float32 to which the least value that goes right is rounded."""
    with np.errstate(over="ignore"):
        limits = to_float32(np.nextafter(thresholds, np.inf))
    return np.where(thresholds == -np.inf, np.finfo(np.float32).min, limits)


def _tree(tree: Tree, index: int, codings: dict[int, Coding], n_columns: int) -> dict[str, Any]:
    nodes = tree.nodes
    is_split = nodes["feature"] != LEAF
    lefts = np.where(is_split, nodes["left"], -1)
    parents = np.full(len(nodes), _NO_PARENT)
    parents[lefts[is_split]] = parents[lefts[is_split] + 1] = np.flatnonzero(is_split)
    # XGBoost has no empty set of categories. "Below infinity" sends the same rows left.
    is_coded = np.isin(nodes["feature"], list(codings))
    found = {i: codings[nodes["feature"][i]].sent_right(nodes[i], tree.categories) for i in np.flatnonzero(is_coded)}
    sets = [members for members in found.values() if len(members)]
    has_set = np.isin(np.arange(len(nodes)), [i for i, members in found.items() if len(members)])
    limits = _limits(np.where(is_coded, np.where(has_set, 0.0, np.inf), nodes["threshold"]))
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
    """Return a JSON list of float32. JSON has no infinity, so that is written as a number that overflows to it."""
    return orjson.Fragment(
        orjson.dumps(to_float32(values), option=orjson.OPT_SERIALIZE_NUMPY).replace(b"null", b"1e39")
    )
