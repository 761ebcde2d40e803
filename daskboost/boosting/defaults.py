"""The values of the options that were left as None, some of which depend on the data. The manual gives the rules."""

from dataclasses import replace
from typing import Any

import numpy as np

from daskboost.data.dataset import Dataset
from daskboost.growth.constraints import interaction_groups, monotone_directions
from daskboost.losses.links import Link
from daskboost.losses.objectives import Objective, Poisson, QuantileError, Tweedie
from daskboost.options import Options

# XGBoost's. They keep a fit whose trees the user has shaped free of anything that was not asked for.
_PLAIN = {
    "grow_policy": "depthwise",
    "max_depth": 6,
    "max_leaves": 0,
    "min_child_weight": 1.0,
    "min_child_samples": 1,
    "reg_lambda": 1.0,
    "split_shrinkage": 0.0,
    "colsample_bynode": 1.0,
}
_SORTED_CATEGORIES = {
    "max_cat_threshold": 64,
    "max_cat_to_onehot": 4,
    "max_cat_groups": 64,
    "cat_bias": 0.0,
    "cat_bundling": "none",
}
_LEAST_SAMPLED_COLUMNS = 6  # With fewer, a node too often draws none that it can split.
_MOST_SAMPLED_COLUMNS = 1000  # With more, drawing them would cost more than the search of sparse data does.
_LEAST_SHRUNK_ROWS = 100  # In fewer, no split stands out from noise.
_LEAST_TAIL_ROWS = 15  # of a leaf, beyond its quantile. With fewer it covers too few new rows.


def resolve(options: Options, data: Dataset, objective: Objective) -> Options:
    """Options with every learning default filled in, the data's own binning, and constraints as lists by index."""
    defaults = _tree_defaults(options, data, objective) | _category_defaults(options)
    defaults |= {"max_delta_step": objective.default_max_delta_step, "random_state": 0}
    directions = monotone_directions(options.monotone_constraints, data.schema)
    return replace(
        options,
        **{name: value for name, value in defaults.items() if getattr(options, name) is None},
        **data.binning_options,
        monotone_constraints=directions.tolist() if directions.any() else None,
        interaction_constraints=interaction_groups(options.interaction_constraints, data.schema),
    )


def _any_given(options: Options, *names: str) -> bool:
    return any(getattr(options, name) is not None for name in names)


def _tree_defaults(options: Options, data: Dataset, objective: Objective) -> dict[str, Any]:
    if options.tree_method == "exact":
        return _PLAIN | {"learning_rate": 0.3}
    if options.gain == "newton" and not _any_given(options, "grow_policy", "max_depth", "max_leaves"):
        return _automatic(options, data, objective)
    defaults: dict[str, Any] = _PLAIN | {"learning_rate": 0.1}
    if options.max_leaves and not _any_given(options, "grow_policy", "max_depth"):
        return defaults | {"grow_policy": "lossguide", "max_depth": 0}
    return defaults


def _automatic(options: Options, data: Dataset, objective: Objective) -> dict[str, Any]:
    """Large trees, whose weak splits are shrunk. Hessians get no minimum, since their scale varies with the data."""
    is_tiny = data.n_rows < _LEAST_SHRUNK_ROWS
    # The hessians of these overstate the loss's curvature, as in XGBoost, which about halves their steps.
    steps_are_halved = objective.link is Link.SOFTMAX or isinstance(objective, Poisson)
    hessians_scale_with_y = isinstance(objective, Poisson | Tweedie)
    weight_nearest_one = min(max(1.0, data.summary.min_weight), data.summary.max_weight)
    defaults = {
        "grow_policy": "lossguide",
        "max_depth": 0,
        "max_leaves": min(max(data.n_rows // 16, 8), 63),
        "learning_rate": (0.1 if is_tiny else 0.2) * (2 if steps_are_halved else 1),
        "split_shrinkage": 0 if is_tiny else min(35, data.n_rows // 7),
        "min_child_samples": 1 if is_tiny else 4,
        "min_child_weight": 0.0,
        "reg_lambda": 0.0 if hessians_scale_with_y else weight_nearest_one,
        "colsample_bynode": 0.5 if _suits_sampling(options, data) else 1.0,
    }
    if isinstance(objective, QuantileError) and not is_tiny:  # Its steps are short too, and a tail needs more rows.
        tail = min(objective.quantile_alpha, 1 - objective.quantile_alpha)
        for_tail = min(round(_LEAST_TAIL_ROWS / tail), data.n_rows // 20)
        return defaults | {"learning_rate": 0.3, "min_child_samples": max(min(data.n_rows // 100, 40), for_tail)}
    return defaults


def _suits_sampling(options: Options, data: Dataset) -> bool:
    if min(options.colsample_bytree, options.colsample_bylevel) < 1 or _any_given(options, "interaction_constraints"):
        return False
    n_varying = int(np.count_nonzero(np.diff(data.binning.layout.offsets) > 2))  # A constant, and the missing code.
    return n_varying >= _LEAST_SAMPLED_COLUMNS and data.schema.n_columns <= _MOST_SAMPLED_COLUMNS


def _category_defaults(options: Options) -> dict[str, Any]:
    if options.cat_split == "sorted" or _any_given(options, *_SORTED_CATEGORIES):
        return _SORTED_CATEGORIES | {"cat_split": "sorted"}
    return {"cat_split": "shrunk"}
