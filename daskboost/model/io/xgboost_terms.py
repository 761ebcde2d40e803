"""How XGBoost's JSON format spells objectives, base scores, columns and categories, for both export and import.

Its trees list category codes. An array holds the codes themselves. For a DataFrame, XGBoost 3.1 and later look each
value up in the file's `cats`, and earlier releases take its position in the column's dtype.
"""

import ast
import itertools
import json
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from daskboost.data.columns.kinds import CODE, NUMBER, TEXT, ColumnType
from daskboost.data.columns.levels import Level, level_of
from daskboost.data.columns.schema import Schema
from daskboost.data.containers import is_frame
from daskboost.data.ragged import starts_of
from daskboost.losses.catalog import OBJECTIVES, objective_from
from daskboost.losses.links import Link
from daskboost.model.thresholds import to_float32

# For each objective: the object that holds its parameters, and each of those with the value written if we have none.
_LOSS = ("reg_loss_param", {"scale_pos_weight": 1})
_CLASSES = ("softmax_multiclass_param", {"num_class": None})
_PAIRS = ("lambdarank_param", {"lambdarank_pair_method": "topk"})
_PARAMETERS: dict[str, tuple[str, dict[str, Any]]] = {
    "reg:squarederror": _LOSS,
    "reg:squaredlogerror": _LOSS,
    "reg:absoluteerror": ("", {}),
    "reg:pseudohubererror": ("pseudo_huber_param", {"huber_slope": None}),
    "reg:quantileerror": ("quantile_loss_param", {"quantile_alpha": None}),
    "reg:gamma": _LOSS,
    "reg:tweedie": ("tweedie_regression_param", {"tweedie_variance_power": None}),
    "reg:logistic": _LOSS,
    "binary:logistic": _LOSS,
    "count:poisson": ("poisson_regression_param", {"max_delta_step": None}),
    "multi:softprob": _CLASSES,
    "multi:softmax": _CLASSES,
    "rank:ndcg": _PAIRS,
    "rank:map": _PAIRS,
    "rank:pairwise": _PAIRS,
    "survival:aft": ("aft_loss_param", {"aft_loss_distribution": None, "aft_loss_distribution_scale": None}),
}
_BEFORE_2_0 = {"lambda_rank_param": {"num_pairsample": "1", "fix_list_weight": "0"}}  # 1.7 loads no ranker without it.
_LEAST_PROBABILITY = np.float32(1e-6)
_MAX_CODE = 2**24 - 1  # XGBoost holds a category in a float32.
_INT64 = 15  # XGBoost's code for the type of a list of integer categories.


def write_objective(description: dict[str, Any]) -> dict[str, Any]:
    """Return XGBoost's entry for an objective.

    A custom objective becomes squared error, whose response is the margin too, as in XGBoost's own files.
    """
    name = "reg:squarederror" if description["name"] == "custom" else description["name"]
    if name not in _PARAMETERS:
        raise ValueError(f"XGBoost has no counterpart of the objective {name!r}.")
    group, fallbacks = _PARAMETERS[name]
    values = fallbacks | objective_from(description).describe()
    if "quantile_alpha" in values:
        values["quantile_alpha"] = np.ravel(values["quantile_alpha"]).tolist()
    written = {"name": name} | ({group: {key: str(values[key]) for key in fallbacks}} if group else {})
    return written | _BEFORE_2_0 if name.startswith("rank:") else written


def read_objective(stored: dict[str, Any], n_targets: int) -> dict[str, Any]:
    """Return our description of the objective in XGBoost's entry. XGBoost counts quantiles as targets."""
    name = stored["name"]
    if name not in _PARAMETERS:
        raise ValueError(f"daskboost has no counterpart of its objective {name!r}. It reads {', '.join(_PARAMETERS)}")
    description, (group, parameters) = OBJECTIVES[name]().describe(), _PARAMETERS[name]
    for key in parameters.keys() & description.keys() if group in stored else ():
        kind, text = type(description[key]), stored[group][key]
        values = [text] if kind is str else [kind(float(str(value))) for value in read_parameter(text)]
        description[key] = values if len(values) > 1 else values[0]
    if not isinstance(description.get("quantile_alpha"), list):
        description["num_target"] = n_targets
    if name == "reg:logistic":  # Here that name takes no weight for positive rows, and the other predicts alike.
        description["name"] = name if description["scale_pos_weight"] == 1 else "binary:logistic"
    return objective_from(description).describe()


def read_parameter(text: str) -> np.ndarray:
    """Return the numbers in a parameter, which XGBoost writes as a string with a float32 or a list of them."""
    return to_float32(np.array(json.loads(text), np.float64, ndmin=1))


def base_score_of(margins: np.ndarray, link: Link) -> np.ndarray:
    """Return the nearest float32 base score that XGBoost accepts."""
    if link is Link.LOGIT:
        return to_float32(link.response(margins)).clip(_LEAST_PROBABILITY, 1 - _LEAST_PROBABILITY)
    if link is Link.LOG:
        return to_float32(link.response(margins)).clip(np.finfo(np.float32).tiny)
    return to_float32(margins)


def margin_of(base_score: np.ndarray, link: Link) -> np.ndarray:
    """Return the initial margin, rounded as XGBoost rounds it. That matters for probabilities near 1."""
    with np.errstate(divide="ignore", invalid="ignore"):
        if link is Link.LOGIT:
            odds_against = 1 / base_score.clip(_LEAST_PROBABILITY, 1 - _LEAST_PROBABILITY) - 1
            return -np.log(odds_against.astype(np.float64))
        return np.log(base_score.astype(np.float64)) if link is Link.LOG else base_score.astype(np.float64)


class Coding(NamedTuple):
    """One column's categories in the order of XGBoost's codes."""

    names: Sequence[Level]
    positions: np.ndarray  # of each among our levels or ranks: -1 if it is unseen, NaN if it counts as missing

    def sent_right(self, node: Any, categories: np.ndarray) -> np.ndarray:
        """Return the codes that a split sends right. An ordered column is split by a threshold on the ranks."""
        if node["is_categorical"]:
            goes_right = np.isin(self.positions, categories[node["category_start"] : node["category_stop"]])
        else:
            goes_right = self.positions > node["threshold"]
        return np.flatnonzero(np.where(np.isnan(self.positions), not node["missing_left"], goes_right))


def codings_of(schema: Schema, like: Any) -> dict[int, Coding]:
    """Return the coding of each categorical or ordered column. With `like`, the codes are those of its dtypes."""
    listed = {} if like is None else categories_like(like, schema, (*schema.categorical, *schema.orders))
    codings = {}
    for j in (*schema.categorical, *schema.orders):
        levels = schema.orders.get(j) or schema.levels[j] or ()
        if like is None:  # XGBoost would refuse the training frame over a level that its dtype lists but no row had.
            known, kinds = set(levels), set(map(type, levels))
            levels = (
                *levels,
                *(own for own in schema.listed_levels.get(j, ()) if own not in known and type(own) in kinds),
            )
        names = _code_names(schema, j, levels, listed.get(j))
        positions = np.array(schema.find_levels(j, names, any(isinstance(name, str) for name in names)), float)
        codings[j] = Coding(names, np.where(positions < 0, np.nan, positions) if j in schema.orders else positions)
    return codings


def _code_names(schema: Schema, column: int, levels: Any, listed: list[Level] | None) -> Sequence[Level]:
    """Return the category that each code of a column stands for, beginning with any that are `listed`."""
    if listed is not None:
        if schema.kind(column) == CODE:
            raise ValueError(f"Column {schema.label(column)} has only category codes. Give like to from_xgboost first.")
        found = set(schema.find_levels(column, listed, any(isinstance(name, str) for name in listed)))
        levels = [*listed, *(level for position, level in enumerate(levels) if position not in found)]
    are_strings = all(isinstance(level, str) for level in levels)
    is_from_frame = listed is not None or schema.names is not None or column in schema.integer_labels
    is_from_frame &= schema.kind(column) != CODE
    if are_strings or (is_from_frame and all(isinstance(level, int) and level < 2**63 for level in levels)):
        return levels
    if not is_from_frame and all(isinstance(level, int) and 0 <= level <= _MAX_CODE for level in levels):
        return range(max(levels) + 1)  # Each value is its own code, whether it comes in an array or in a frame.
    accepted = "integers" if is_from_frame else f"integers from 0 to {_MAX_CODE:,}"
    raise ValueError(
        f"XGBoost cannot express the categories of column {schema.label(column)}, such as {list(levels[:3])}: "
        f"they must be all strings or all {accepted}. Convert the column and train again."
    )


def categories_like(like: Any, schema: Schema, columns: Sequence[int]) -> dict[int, list[Level]]:
    """Return the categories of some of a frame's columns, in the order of their codes."""
    if not is_frame(like):
        raise ValueError(f"like must be a pandas DataFrame, but is {type(like).__name__}.")
    frame = schema.select(like)
    return {j: list(map(level_of, frame.iloc[:, j].astype("category").cat.categories.tolist())) for j in columns}


def feature_names(schema: Schema) -> list[str]:
    """Return the columns' names as XGBoost has them. It joins the parts of a MultiIndex's labels with spaces."""
    names = list(schema.names or ())
    if not all(name.startswith("(") for name in names):
        return names
    try:
        labels = list(map(ast.literal_eval, names))
    except ValueError, SyntaxError:
        return names
    return [" ".join(map(str, label)) for label in labels] if all(type(x) is tuple for x in labels) else names


def write_categories(columns: Sequence[Sequence[Any]]) -> dict[str, Any]:
    """Return the `cats` object, by which XGBoost recodes a DataFrame.

    Each column has only strings, only integers, or no categories.
    """
    encodings, orders = [], []
    for levels in columns:
        if levels and isinstance(levels[0], int):
            keys = list(levels)
            encodings.append({"type": _INT64, "values": keys})
        else:
            # XGBoost searches these in the order of signed bytes.
            keys = [np.frombuffer(level.encode(), np.int8).tolist() for level in levels]
            offsets = starts_of([len(key) for key in keys]).tolist() if keys else []
            encodings.append({"offsets": offsets, "values": list(itertools.chain(*keys))})
        orders += sorted(range(len(keys)), key=keys.__getitem__)
    return {"enc": encodings, "feature_segments": starts_of([len(c) for c in columns]), "sorted_idx": orders}


def read_categories(encoding: dict[str, Any]) -> list[Any]:
    """Return one column's levels, from its entry in `cats`."""
    if "offsets" not in encoding:
        return encoding["values"]
    stored = encoding["utf8_bytes" if "utf8_bytes" in encoding else "values"]  # XGBoost 3.5 renamed it.
    text = bytes(value % 256 for value in stored)
    return [text[start:stop].decode() for start, stop in itertools.pairwise(encoding["offsets"])]


def type_of_categories(names: Sequence[Level]) -> ColumnType:
    return ColumnType(TEXT if any(isinstance(name, str) for name in names) else NUMBER)
