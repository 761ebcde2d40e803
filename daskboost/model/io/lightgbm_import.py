"""Reading a model in LightGBM's text format.

A tree lists its splits and its leaves apart, and a child of ~i is leaf i. A categorical split lists the codes that go
left, and sends all others right with the missing values, so its children change places here.
"""

import json
import math
from dataclasses import replace
from typing import Any, NamedTuple, Self

import numpy as np

from daskboost.data.columns.kinds import UNRECORDED
from daskboost.data.columns.levels import level_of
from daskboost.data.columns.schema import Schema
from daskboost.data.containers import frame_column_names, is_frame
from daskboost.losses.catalog import objective_from
from daskboost.model.forest import Forest, count_levels, require
from daskboost.model.io.foreign_trees import assemble_tree
from daskboost.model.io.xgboost_terms import type_of_categories
from daskboost.model.model import Model
from daskboost.model.tree import Round, Tree
from daskboost.peers.lightgbm import OBJECTIVES
from daskboost.runtime.locations import StorageOptions, check_storage_options, name_of, read_file

# Objectives that we lack, with the nearest of ours that turns margins into the same predictions.
_PREDICTING_ALIKE = {
    "huber": "reg:pseudohubererror",
    "fair": "reg:absoluteerror",
    "mape": "reg:absoluteerror",
    "rank_xendcg": "rank:ndcg",
    "multiclassova": "binary:logistic",
    "custom": "custom",
}
_PARAMETERS = {"quantile_alpha": "alpha", "huber_slope": "alpha", "tweedie_variance_power": "tweedie_variance_power"}
_IS_CATEGORICAL, _DEFAULTS_LEFT = 1, 2  # The low bits of a split's decision_type. The next two say what is missing.
_NOTHING_IS_MISSING, _ZERO_IS_MISSING = 0, 1

Section = dict[str, str]


def from_lightgbm(path: Any, *, like: Any = None, storage_options: StorageOptions = None) -> Model:
    """Read a LightGBM `Booster` or estimator, or the text that it saved at a path, at a URL or in an open file.

    The file lists a DataFrame's categories, but not which columns have them. If that cannot be told, as with ordered
    categories, give as `like` a DataFrame with the dtypes of training, with or without rows. What daskboost cannot
    express raises ValueError.
    """
    booster = getattr(path, "booster_", path)
    if hasattr(booster, "model_to_string"):
        check_storage_options(storage_options)
        text = booster.model_to_string()
    else:
        text = read_file(path, storage_options).decode(errors="replace")
    trees, ending, footer = text.replace("\r\n", "\n").partition("\nend of trees")
    if not (trees.startswith("tree\n") and ending):
        raise ValueError(
            f"The file {name_of(path)} is truncated or is not a LightGBM model. Write it with "
            "booster.save_model('model.txt'), or pass the Booster itself."
        )
    try:
        header, *sections = map(_read_section, trees.split("\nTree="))
        return _read_model(header, list(map(_Splits.of, sections)), footer, like)
    except KeyError as error:
        raise ValueError(f"The LightGBM model {name_of(path)} lacks the entry {error}.") from None
    except (ValueError, TypeError, IndexError, OverflowError) as error:
        raise ValueError(f"The LightGBM model {name_of(path)} cannot be read: {str(error).rstrip('.')}.") from None


def _read_section(text: str) -> Section:
    return {key: value for key, _, value in (line.partition("=") for line in text.split("\n"))}


def _numbers(section: Section, key: str, dtype: type = float) -> np.ndarray:
    return np.array(section[key].split(), dtype)


class _Splits(NamedTuple):
    """One tree as the file has it."""

    section: Section
    features: np.ndarray
    thresholds: np.ndarray
    kinds: np.ndarray  # The decision_type of each split.
    left_codes: dict[int, np.ndarray]  # By the number of each categorical split.

    @classmethod
    def of(cls, section: Section) -> Self:
        require(section.get("is_linear", "0") == "0", "its leaves are linear models, and daskboost's are numbers")
        features, kinds = _numbers(section, "split_feature", int), _numbers(section, "decision_type", int)
        thresholds, left_codes = _numbers(section, "threshold"), {}
        if len(categorical := np.flatnonzero(kinds & _IS_CATEGORICAL)):
            starts, words = _numbers(section, "cat_boundaries", int), _numbers(section, "cat_threshold", int)
            for split, place in zip(categorical.tolist(), thresholds[categorical].astype(int), strict=True):
                bits = words[starts[place] : starts[place + 1]].astype("<u4").view(np.uint8)
                left_codes[split] = np.flatnonzero(np.unpackbits(bits, bitorder="little"))
        return cls(section, features, thresholds, kinds, left_codes)

    @property
    def missing_types(self) -> np.ndarray:
        return self.kinds >> 2 & 3


def _read_model(header: Section, trees: list[_Splits], footer: str, like: Any) -> Model:
    settings = dict(line[1:-1].partition(": ")[::2] for line in footer.split("\n") if line.startswith("["))
    n_outputs = int(header["num_tree_per_iteration"])
    objective, factor = _read_objective(header.get("objective", "custom"), settings, n_outputs)
    require(len(trees) % n_outputs == 0, "its rounds do not match its trees")
    schema, numbered = _read_schema(header, trees, settings, footer, like)
    is_forest = "average_output" in header
    factor /= max(len(trees) // n_outputs, 1) if is_forest else 1
    converted = [_read_tree(tree, i % n_outputs, factor, schema, numbered) for i, tree in enumerate(trees)]
    size = max(len(trees), 1) if is_forest else n_outputs
    rounds = [Round(tuple(converted[start : start + size])) for start in range(0, len(trees), size)]
    Forest.of(rounds).check(count_levels(schema.levels), n_outputs)
    return Model(schema=schema, objective=objective, base_margin=np.zeros(n_outputs), rounds=rounds)


def _read_objective(line: str, settings: Section, n_outputs: int) -> tuple[dict[str, Any], float]:
    """Return our description of the objective, and the factor that LightGBM puts on margins before its sigmoid."""
    theirs, *words = line.split()
    name = (OBJECTIVES | _PREDICTING_ALIKE).get(theirs)
    require(name and "sqrt" not in words, f"daskboost has no counterpart of its objective {line!r}")
    description = objective_from({"name": name}).describe()
    description |= {
        ours: float(settings[key]) for ours, key in _PARAMETERS.items() if ours in description and key in settings
    }
    if n_outputs > 1:
        description["num_target" if theirs == "multiclassova" else "num_class"] = n_outputs
    factor = float(dict(word.partition(":")[::2] for word in words).get("sigmoid", 1))
    return objective_from(description).describe(), factor


def _read_schema(
    header: Section, trees: list[_Splits], settings: Section, footer: str, like: Any
) -> tuple[Schema, dict[int, np.ndarray]]:
    """Return the schema, and the codes that stand for the levels of each categorical column."""
    names: Any = header["feature_names"].split(" ")
    n_columns, infos = int(header["max_feature_idx"]) + 1, header["feature_infos"].split(" ")
    require(len(names) == len(infos) == n_columns, "its lists of columns differ in length")
    codes = {j: set(map(int, info.split(":"))) - {-1} for j, info in enumerate(infos) if info[:1] not in ("[", "n")}
    for tree in trees:
        for split, sent_left in tree.left_codes.items():
            codes[int(tree.features[split])].update(sent_left.tolist())
    codes |= {
        int(j): set()
        for j in settings.get("categorical_feature", "").split(",")
        if j.isdecimal() and int(j) not in codes
    }
    listed = json.loads(footer.partition("\npandas_categorical:")[2] or "null") or []
    categories = dict(zip(_columns_with_categories(listed, codes, n_columns, like), listed, strict=True))

    levels: list[Any] = [None] * n_columns
    numbered, types = {}, {}
    for j, own in codes.items():
        numbered[j] = np.arange(len(categories[j])) if j in categories else np.array(sorted(own), int)
        require(own <= set(numbered[j].tolist()), f"column {names[j]!r} has more codes than categories")
        levels[j] = categories.get(j, numbered[j].tolist())
        types[j] = type_of_categories(levels[j])
    for j in categories.keys() - codes.keys():  # LightGBM splits the codes of ordered categories as numbers.
        types[j] = type_of_categories(categories[j])._replace(order=tuple(map(level_of, categories[j])))
    has_no_names = names in ([f"Column_{j}" for j in range(n_columns)], list(map(str, range(n_columns))))
    names = frame_column_names(like) if like is not None else None if has_no_names else names
    is_zero_missing = any((tree.missing_types == _ZERO_IS_MISSING).any() for tree in trees)
    schema = Schema.of(n_columns, names, levels, 0.0 if is_zero_missing else math.nan)
    return replace(schema, types=UNRECORDED._replace(others=types)), numbered


def _columns_with_categories(
    listed: list[list[Any]], codes: dict[int, set[int]], n_columns: int, like: Any
) -> list[int]:
    """Return the columns of dtype category, to which the `listed` categories belong in turn."""
    if like is not None:
        require(is_frame(like) and like.shape[1] == n_columns, f"like must be a DataFrame of {n_columns} columns")
        columns = [j for j, dtype in enumerate(like.dtypes) if dtype.name == "category"]
        require(
            len(columns) == len(listed), f"it had {len(listed)} columns of dtype category, and like has {len(columns)}"
        )
        return columns
    columns = sorted(codes) if listed else []
    are_theirs = len(columns) == len(listed) and all(
        max(codes[j], default=-1) < len(own) for j, own in zip(columns, listed, strict=True)
    )
    require(are_theirs, "it does not say which columns had the dtype category. Give a frame like training's as like=")
    return columns


def _read_tree(tree: _Splits, output: int, factor: float, schema: Schema, numbered: dict[int, np.ndarray]) -> Tree:
    """Leaves are numbered after the splits. Covers are counts of rows, by which LightGBM weighs its contributions."""
    section, n_splits = tree.section, len(tree.features)
    values = factor * np.append(_numbers(section, "internal_value"), _numbers(section, "leaf_value"))
    counts = np.append(_numbers(section, "internal_count", int), _numbers(section, "leaf_count", int)[: n_splits + 1])
    require(len(values) == 2 * n_splits + 1, "a tree does not have one leaf more than it has splits")
    is_categorical = (tree.kinds & _IS_CATEGORICAL).astype(bool)
    first, second = (_numbers(section, key, int) for key in ("left_child", "right_child"))
    sides = np.where(is_categorical, [second, first], [first, second])
    lefts, rights = (np.where(own < 0, n_splits + ~own, own).tolist() + [-1] * (n_splits + 1) for own in sides)
    of_splits = {
        "feature": tree.features,
        "threshold": tree.thresholds,
        "gain": factor * factor * _numbers(section, "split_gain"),
        "missing_left": _missing_left(tree, schema, numbered),
        "is_categorical": is_categorical,
    }
    fields = {name: np.pad(own, (0, n_splits + 1)) for name, own in of_splits.items()}
    counts = np.pad(counts, (0, len(values) - len(counts)))
    levels = {split: numbered[tree.features[split]].searchsorted(own) for split, own in tree.left_codes.items()}
    return assemble_tree(lefts, rights, fields | {"value": values, "cover": counts, "count": counts}, levels, output)


def _missing_left(tree: _Splits, schema: Schema, numbered: dict[int, np.ndarray]) -> np.ndarray:
    """Where a split knows no missing values, LightGBM reads NaN as zero."""
    kinds, zero_left = tree.missing_types, tree.thresholds >= 0
    missing_left = np.where(kinds == _NOTHING_IS_MISSING, zero_left, (tree.kinds & _DEFAULTS_LEFT) != 0)
    zero_left = np.where(kinds == _ZERO_IS_MISSING, missing_left, zero_left)
    for split, codes in tree.left_codes.items():
        column = tree.features[split]
        levels: Any = schema.levels[column]
        missing_left[split] = True
        zero_left[split] = schema.missing != 0 or 0 not in levels or numbered[column][levels.index(0)] not in codes
    require(
        schema.missing != 0 or (zero_left == missing_left).all(),
        "zero is missing in some of its columns and a value in others, such as a category 0, and daskboost has one "
        "rule for all",
    )
    return missing_left
