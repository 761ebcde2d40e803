"""How XGBoost's JSON format spells objectives and base scores, in both directions."""

import json
from typing import Any

import numpy as np

from daskboost.losses.links import Link
from daskboost.losses.objectives import OBJECTIVES, objective_from
from daskboost.model.float32 import to_float32

# For each objective: the object that holds its parameter, the parameter, and the value written if we have none.
_LOSS = ("reg_loss_param", "scale_pos_weight", 1)
_CLASSES = ("softmax_multiclass_param", "num_class", None)
_PARAMETERS: dict[str, tuple[str, str, Any] | None] = {
    "reg:squarederror": _LOSS,
    "reg:absoluteerror": None,
    "reg:pseudohubererror": ("pseudo_huber_param", "huber_slope", None),
    "reg:quantileerror": ("quantile_loss_param", "quantile_alpha", None),
    "reg:gamma": _LOSS,
    "reg:tweedie": ("tweedie_regression_param", "tweedie_variance_power", None),
    "reg:logistic": _LOSS,
    "binary:logistic": _LOSS,
    "count:poisson": ("poisson_regression_param", "max_delta_step", None),
    "multi:softprob": _CLASSES,
    "multi:softmax": _CLASSES,
    "rank:ndcg": ("lambdarank_param", "lambdarank_pair_method", "topk"),
}
_BEFORE_2_0 = {"lambda_rank_param": {"num_pairsample": "1", "fix_list_weight": "0"}}  # 1.7 loads no ranker without it.
_LEAST_PROBABILITY = np.float32(1e-6)


def write_objective(description: dict[str, Any]) -> dict[str, Any]:
    """A custom objective becomes squared error, whose response is the margin too, as in XGBoost's own files."""
    name = "reg:squarederror" if description["name"] == "custom" else description["name"]
    if name not in _PARAMETERS:
        raise ValueError(f"XGBoost has no counterpart of the objective {name!r}.")
    if (entry := _PARAMETERS[name]) is None:
        return {"name": name}
    group, parameter, fallback = entry
    value = objective_from(description).describe().get(parameter, fallback)
    written = {"name": name, group: {parameter: f"[{value}]" if parameter == "quantile_alpha" else str(value)}}
    return written | _BEFORE_2_0 if name == "rank:ndcg" else written


def read_objective(stored: dict[str, Any]) -> dict[str, Any]:
    name = stored["name"]
    if name not in _PARAMETERS:
        raise ValueError(f"daskboost has no counterpart of its objective {name!r}. It reads {', '.join(_PARAMETERS)}")
    description = OBJECTIVES[name]().describe()
    if (entry := _PARAMETERS[name]) and entry[1] in description and entry[0] in stored:
        group, parameter, _ = entry
        (value,) = read_numbers(stored[group][parameter])
        description[parameter] = int(value) if parameter == "num_class" else float(str(value))
    if name == "reg:logistic":  # Here that name takes no weight for positive rows, and the other predicts alike.
        description["name"] = name if description["scale_pos_weight"] == 1 else "binary:logistic"
    return objective_from(description).describe()


def read_numbers(text: str) -> np.ndarray:
    """XGBoost writes a parameter as a string that holds a float32, or a bracketed list of them."""
    return to_float32(np.array(json.loads(text), np.float64, ndmin=1))


def base_score_of(margins: np.ndarray, link: Link) -> np.ndarray:
    """The nearest float32 base score that XGBoost accepts."""
    if link is Link.LOGIT:
        return to_float32(link.response(margins)).clip(_LEAST_PROBABILITY, 1 - _LEAST_PROBABILITY)
    if link is Link.LOG:
        return to_float32(link.response(margins)).clip(np.finfo(np.float32).tiny)
    return to_float32(margins)


def margin_of(base_score: np.ndarray, link: Link) -> np.ndarray:
    """The initial margin, rounded as XGBoost rounds it: that matters for probabilities near 1."""
    with np.errstate(divide="ignore", invalid="ignore"):
        if link is Link.LOGIT:
            odds_against = 1 / base_score.clip(_LEAST_PROBABILITY, 1 - _LEAST_PROBABILITY) - 1
            return -np.log(odds_against.astype(np.float64))
        return np.log(base_score.astype(np.float64)) if link is Link.LOG else base_score.astype(np.float64)
