"""The values of the options that were left as None, some of which depend on the data."""

from dataclasses import replace
from typing import Any

from daskboost.data.dataset import Dataset
from daskboost.growth.constraints import interaction_groups, monotone_directions
from daskboost.losses.objectives import Objective
from daskboost.options import Options

_EXACT_DEFAULTS = {  # XGBoost's, whatever the data.
    "learning_rate": 0.3,
    "grow_policy": "depthwise",
    "max_depth": 6,
    "max_leaves": 0,
    "min_child_weight": 1.0,
    "min_child_samples": 1,
    "reg_lambda": 1.0,
}


def resolve(options: Options, data: Dataset, objective: Objective) -> Options:
    """Options with every learning default filled in, the data's own binning, and constraints as lists by index."""
    defaults: dict[str, Any] = {
        "learning_rate": 0.1,
        "grow_policy": "depthwise",
        "max_depth": 6,
        "max_leaves": 0,
        "min_child_weight": 1.0,
        "min_child_samples": 1,
        "reg_lambda": 1.0,
        "max_delta_step": objective.default_max_delta_step,
        "random_state": 0,
    }
    if options.tree_method == "exact":
        defaults |= _EXACT_DEFAULTS
    directions = monotone_directions(options.monotone_constraints, data.schema)
    return replace(
        options,
        **{name: value for name, value in defaults.items() if getattr(options, name) is None},
        **data.binning_options,
        monotone_constraints=directions.tolist() if directions.any() else None,
        interaction_constraints=interaction_groups(options.interaction_constraints, data.schema),
    )
