"""The values of the options that were left as None, some of which depend on the data. The manual gives the rules."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from daskboost.boosting.sampling import can_learn_alone
from daskboost.data.columns.constraints import column_weights, interaction_groups, monotone_directions
from daskboost.data.dataset import Dataset
from daskboost.losses.base import Reduce, Rows
from daskboost.losses.links import Link
from daskboost.losses.objectives import Objective, Poisson, PseudoHuber, QuantileError, SquaredLogError, Tweedie
from daskboost.losses.score_histogram import label_quantile
from daskboost.losses.sums import add_totals, ratio, total_to_float, weighted_totals
from daskboost.options import Options, ResolvedOptions

# XGBoost's. They keep a fit free of anything that was not asked for.
_PLAIN = {
    "defaults": "plain",
    "grow_policy": "depthwise",
    "max_depth": 6,
    "max_leaves": 0,
    "min_child_weight": 1.0,
    "min_child_samples": 1,
    "reg_lambda": 1.0,
    "split_shrinkage": 0.0,
    "colsample_bynode": 1.0,
    "max_thresholds": 0,
}
_EVERY_ROW = {"subsample": 1.0, "sampling_method": "uniform", "subsample_freq": 1}
_SORTED_CATEGORIES = {
    "max_cat_threshold": 64,
    "max_cat_to_onehot": 4,
    "max_cat_groups": 64,
    "cat_bias": 0.0,
    "cat_bundling": "none",
}
WEIGHTED_DEFAULTS = "max_leaves", "reg_lambda"  # Under unequal weights, these are known only once the rows are loaded.
_LEAST_SAMPLED_COLUMNS = 6  # With fewer, a node too often draws none that it can split.
_MOST_SAMPLED_COLUMNS = 1000  # With more, drawing them would cost more than the search of sparse data does.
_LEAST_SHRUNK_ROWS = 100  # In fewer, no split stands out from noise.
_LEAST_TAIL_ROWS = 15  # of a leaf, beyond its quantile. With fewer it covers too few new rows.
_WIDEST_EXACT_HUBER = 100  # In slopes. Over labels that span more, the exact hessian is all but 0 for many rows.
_LEAST_SAMPLE, _SAMPLE_PER_ROOT, _SAMPLE_PER_LEVEL, _MOST_DEFAULT_SHARE = 1_500_000, 400, 4000, 1 / 3
_SAMPLE_PER_ROUND, _MOST_SHARING = 50_000, 10
_SMALL_LEAVES, _ROWS_PER_LEAF, _GROWN_ROWS = 63, 4000, 1_000_000
_MOST_SEARCHED_ROWS = 250_000  # Past this, neither small trees nor random thresholds are worth their rounds.
_FOREST_SHARE = 0.632  # Of the rows, as many as a bootstrap sample has distinct ones.
_TYPICAL_WEIGHTS = 0.999  # Weights are clipped at this quantile, so that a few rows cannot set the defaults.


def fill_defaults(options: Options, data: Dataset, objective: Objective) -> Options:
    """Return `options` with their defaults filled in, the data's own binning, and constraints as lists by index.

    Under unequal weights, automatic `max_leaves` and `reg_lambda` may stay None until `resolve`.
    """
    # Several outputs share the defaults of one. Of quantiles, the furthest out needs the largest leaves.
    objective = max(objective.parts, key=lambda part: abs(getattr(part, "quantile_alpha", 0.5) - 0.5))
    defaults: dict[str, Any] = {"max_delta_step": objective.default_max_delta_step, "random_state": 0}
    if isinstance(objective, PseudoHuber):
        is_narrow = data.summary.label_max - data.summary.label_min <= _WIDEST_EXACT_HUBER * objective.huber_slope
        defaults |= {"huber_hessian": "exact" if is_narrow else "scaled"}
    n_rows, summary = data.summary.n_weighted_rows, data.summary
    # A tiny table's weights are read as repeats of its rows, as scikit-learn expects.
    are_repeats = n_rows < _LEAST_SHRUNK_ROWS or summary.min_weight == summary.max_weight
    row_weight = _weight_nearest_one(data) if are_repeats else None
    defaults |= _tree_defaults(options, data, objective, n_rows, row_weight) | _category_defaults(options)
    defaults |= _sampling_defaults(options, data, objective)
    if _is_automatic(options):
        defaults |= _grown_with_data(defaults, n_rows)
        defaults |= _for_draws(options)
    directions = monotone_directions(options.monotone_constraints, data.schema)
    filled = replace(
        with_unset(options, defaults),
        **data.binning_options,
        monotone_constraints=directions.tolist() if directions.any() else None,
        interaction_constraints=interaction_groups(options.interaction_constraints, data.schema),
        feature_weights=column_weights(options.feature_weights, data.schema),
    )
    draws_columns = min(filled.colsample_bytree, filled.colsample_bylevel, filled.colsample_bynode) < 1
    if not draws_columns and len(set(filled.feature_weights or ()) - {0}) > 1:
        raise ValueError("feature_weights would be ignored: it needs a colsample_by... option below 1.")
    return filled


def with_first_release_defaults(options: Options, data: Dataset, objective: Objective) -> Options:
    """Return `options` with the defaults that release 0.1.0 chose, whose checkpoints do not say which were given."""
    if _any_given(options, "grow_policy", "max_depth", "max_leaves"):
        options = with_unset(options, {"defaults": "plain"})
    defaults = _tree_defaults(options, data, objective, data.n_rows, _weight_nearest_one(data))
    defaults |= {"huber_hessian": "exact"} if isinstance(objective, PseudoHuber) else {}
    defaults |= {"max_leaves": min(defaults["max_leaves"], _SMALL_LEAVES)}
    if isinstance(objective, QuantileError) and _is_automatic(options) and data.n_rows >= _LEAST_SHRUNK_ROWS:
        defaults |= {"min_child_samples": _rows_for_quantile(objective, data.n_rows, spares_median=False)}
    return with_unset(options, defaults | {"max_delta_step": objective.default_max_delta_step} | _EVERY_ROW)


def awaits_weights(options: Options) -> bool:
    """Return whether `fill_defaults` has left some that take a look at the loaded rows."""
    return any(getattr(options, name) is None for name in WEIGHTED_DEFAULTS)


def resolve(options: Options, data: Dataset, reduce: Reduce) -> ResolvedOptions:
    """Finish what `fill_defaults` began, now that `reduce` can reach the training rows."""
    return ResolvedOptions(**vars(_fill_from_weights(options, data, reduce) if awaits_weights(options) else options))


def _fill_from_weights(options: Options, data: Dataset, reduce: Reduce) -> Options:
    """Fill in the defaults that unequal weights bear on, which takes a few passes over the loaded rows.

    Such rows hold only as much evidence as (Σ w)² / Σ w² rows would that all had the weight Σ w² / Σ w.
    """

    def reduce_weights(per_block: Callable[[Rows], Any], combine: Callable[[Any, Any], Any]) -> Any:
        return reduce(partial(_on_weights, per_block), combine)

    limit = label_quantile(reduce_weights, _TYPICAL_WEIGHTS)
    squares, total = reduce_weights(partial(_relative_totals, limit), add_totals)
    n_effective = round(total_to_float(total) * ratio(total, squares))
    return with_unset(
        options, {"max_leaves": _leaves_for(n_effective, data), "reg_lambda": limit * ratio(squares, total)}
    )


def with_unset(options: Options, defaults: dict[str, Any]) -> Options:
    """Return `options` with these values for those that are None."""
    return replace(options, **{name: value for name, value in defaults.items() if getattr(options, name) is None})


def _on_weights(per_block: Callable[[Rows], Any], rows: Rows) -> Any:
    """Call `per_block` with the weights for labels. Each row of positive weight counts once."""
    assert rows.weights is not None
    return per_block(rows._replace(labels=rows.weights, weights=np.sign(rows.weights)))


def _relative_totals(limit: float, rows: Rows) -> tuple[int, int]:
    """Return the totals of the squared labels and of the labels, clipped at `limit` and in units of it."""
    shares = np.minimum(rows.labels, limit) / limit
    return weighted_totals(shares, shares)


def _leaves_for(n_rows: int, data: Dataset) -> int:
    """Each leaf costs a cluster a histogram. Only many levels, whose groups take many splits, pay for over 255."""
    most = min(max(_count_levels(data), 255), 1023)
    return min(max(n_rows // 16, 8), max(n_rows // _ROWS_PER_LEAF, _SMALL_LEAVES), most)


def _count_levels(data: Dataset) -> int:
    return sum(len(data.schema.levels[j] or ()) for j in data.schema.categorical)


def _any_given(options: Options, *names: str) -> bool:
    return any(getattr(options, name) is not None for name in names)


def _weight_nearest_one(data: Dataset) -> float:
    return min(max(1.0, data.summary.min_weight), data.summary.max_weight)


def _is_automatic(options: Options) -> bool:
    return options.allows_automatic_defaults and options.defaults != "plain"


def _sampling_defaults(options: Options, data: Dataset, objective: Objective) -> dict[str, Any]:
    """The loss that a sample costs goes by its size, and not by its share of the rows."""
    n_rows, n_levels = data.summary.n_weighted_rows, _count_levels(data)
    share = max(_LEAST_SAMPLE, _SAMPLE_PER_ROOT * math.sqrt(n_rows), _SAMPLE_PER_LEVEL * n_levels) / n_rows
    share *= 1 if objective.link in (Link.LOGIT, Link.SOFTMAX) else 2  # Regression lost about twice as much.
    may_share = can_learn_alone(options, objective)
    is_left_to_us = not _any_given(options, "subsample", "sampling_method") and _is_automatic(options) and may_share
    if not (options.sampling_method == "gradient_based" or (is_left_to_us and share <= _MOST_DEFAULT_SHARE)):
        return _EVERY_ROW
    subsample = options.subsample or min(float(f"{share:.2g}"), 0.5)
    # Rounds would learn a small sample by heart.
    n_sharing = min(round(subsample * n_rows / _SAMPLE_PER_ROUND), _MOST_SHARING) if may_share and subsample < 1 else 1
    return {"subsample": subsample, "sampling_method": "gradient_based", "subsample_freq": max(n_sharing, 1)}


def _tree_defaults(
    options: Options, data: Dataset, objective: Objective, n_rows: int, row_weight: float | None
) -> dict[str, Any]:
    """Return the defaults for `n_rows` that each count as `row_weight`. With None, those that it bears on are None."""
    if options.tree_method == "exact":
        return _PLAIN | {"learning_rate": 0.3}
    if _is_automatic(options):
        return _automatic(options, data, objective, n_rows, row_weight)
    defaults: dict[str, Any] = _PLAIN | {"learning_rate": 0.1}
    if options.max_leaves and not _any_given(options, "grow_policy", "max_depth"):
        return defaults | {"grow_policy": "lossguide", "max_depth": 0}
    return defaults


def _automatic(
    options: Options, data: Dataset, objective: Objective, n_rows: int, row_weight: float | None
) -> dict[str, Any]:
    """Large trees, whose weak splits are shrunk. Hessians get no minimum, since their scale varies with the data."""
    is_tiny = n_rows < _LEAST_SHRUNK_ROWS
    # The hessians of these overstate the loss's curvature, as in XGBoost, which about halves their steps.
    steps_are_halved = objective.link is Link.SOFTMAX or isinstance(objective, Poisson)
    hessians_scale_with_y = isinstance(objective, Poisson | Tweedie | SquaredLogError)
    defaults = {
        "defaults": "auto",
        "max_thresholds": 0,
        "grow_policy": "lossguide",
        "max_depth": 0,
        "max_leaves": row_weight and _leaves_for(n_rows, data),
        "learning_rate": (0.1 if is_tiny else 0.2) * (2 if steps_are_halved else 1),
        "split_shrinkage": 0 if is_tiny else min(35, n_rows // 7),
        "min_child_samples": 1 if is_tiny else 4,
        "min_child_weight": 0.0,
        "reg_lambda": 0.0 if hessians_scale_with_y else row_weight,
        "max_delta_step": objective.safe_max_delta_step,
        "colsample_bynode": 0.5 if _suits_sampling(options, data) else 1.0,
    }
    if isinstance(objective, PseudoHuber):
        return defaults | {"huber_hessian": "scaled"}
    if isinstance(objective, QuantileError) and not is_tiny and np.size(options.quantile_alpha) > 1:
        # Calibration restores their coverage, so these can be fitted more closely than a lone quantile.
        least_rows = _rows_for_quantile(objective, n_rows, tail_rows=_LEAST_TAIL_ROWS // 2)
        return defaults | {"learning_rate": 0.8, "min_child_samples": least_rows}
    if isinstance(objective, QuantileError) and not is_tiny:  # Its steps are short too.
        return defaults | {"learning_rate": 0.3, "min_child_samples": _rows_for_quantile(objective, n_rows)}
    return defaults


def _rows_for_quantile(
    objective: QuantileError, n_rows: int, spares_median: bool = True, tail_rows: int = _LEAST_TAIL_ROWS
) -> int:
    """A small leaf's quantile is drawn towards its median, so a tail needs more rows."""
    tail = min(objective.quantile_alpha, 1 - objective.quantile_alpha)
    for_tail = round(tail_rows / tail * (1 - spares_median * (2 * tail) ** 4))
    return max(min(n_rows // 100, 40), min(for_tail, n_rows // 20))


def _grown_with_data(small: dict[str, Any], n_rows: int) -> dict[str, Any]:
    """Return what changes in the defaults of a `small` table as the rows go from a quarter of a million to a million.

    Large data is short of steps rather than of evidence. But rounds that share a sample share its noise, so they keep
    the short step.
    """
    growth = min(max(n_rows / _GROWN_ROWS - 0.25, 0.0) / 0.75, 1.0)
    if not growth:
        return {}
    columns = {"colsample_bynode": round(max(small["colsample_bynode"], 0.5 + growth / 2), 2)}
    if small["subsample_freq"] > 1:
        return columns
    rate = round(small["learning_rate"] * (1 + growth / 4), 2)
    return columns | {"learning_rate": rate, "split_shrinkage": round(35 - 10 * growth)}


def _for_draws(options: Options) -> dict[str, Any]:
    """Return the defaults that a forest or `feature_weights` needs, since neither does anything without draws."""
    is_forest, defaults = options.num_parallel_tree > 1, {}
    if (
        is_forest or options.feature_weights is not None
    ) and options.colsample_bytree == options.colsample_bylevel == 1:
        defaults["colsample_bynode"] = 0.5
    if is_forest and options.sampling_method != "gradient_based":
        defaults["subsample"] = _FOREST_SHARE
    # No later round completes a random forest's step, and the mean of its trees needs no shrinking.
    return defaults | ({"learning_rate": 1.0, "split_shrinkage": 0} if is_forest and options.n_estimators == 1 else {})


def search_candidates(options: Options, filled: Options, data: Dataset) -> list[dict[str, Any]]:
    """Return the sets of defaults that n_estimators="auto" tries. `filled` has the usual ones."""
    if not _is_automatic(options) or data.summary.n_weighted_rows > _MOST_SEARCHED_ROWS:
        return [{}]
    large = {"max_thresholds": 4}
    if _any_given(options, "max_leaves", "max_depth"):
        return [large]
    return [large, large | {"max_leaves": 8, "split_shrinkage": filled.split_shrinkage / 2, "subsample": 0.7}]


def _suits_sampling(options: Options, data: Dataset) -> bool:
    if min(options.colsample_bytree, options.colsample_bylevel) < 1 or _any_given(options, "interaction_constraints"):
        return False
    n_varying = int(np.count_nonzero(np.diff(data.binning.layout.offsets) > 2))  # A constant, and the missing code.
    return n_varying >= _LEAST_SAMPLED_COLUMNS and data.schema.n_columns <= _MOST_SAMPLED_COLUMNS


def _category_defaults(options: Options) -> dict[str, Any]:
    if options.cat_split == "sorted" or _any_given(options, *_SORTED_CATEGORIES):
        return _SORTED_CATEGORIES | {"cat_split": "sorted"}
    return {"cat_split": "shrunk"}
