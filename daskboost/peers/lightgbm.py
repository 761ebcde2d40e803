"""LightGBM 4's names, with those of its scikit-learn interface."""

import math
from typing import Any

from daskboost.peers.dialect import Dialect, Translation, adapted, as_list, by_each_name, dropped, lacking, renamed

_CALLABLES = "A function must take and return what docs/objectives.md describes; pass it to `train` yourself."
_DROPOUT = "dropout_rate drops earlier rounds too, but in every round, and each with the same chance."
_QUANTILE_STRIDE = 5.0  # LightGBM moves a leaf to its residuals' quantile. Our Newton step goes about a fifth as far.

PARAMETERS = [
    adapted("objective objective_type app application loss", "objective"),
    renamed("num_class num_classes"),
    adapted("alpha", "quantile_alpha", 0.9),
    renamed("tweedie_variance_power"),
    renamed("scale_pos_weight"),
    adapted("poisson_max_delta_step", "learning_rate", 0.7, "It only shortens the steps."),
    adapted("boost_from_average", "base_score", True),
    renamed("label_gain"),
    renamed("lambdarank_truncation_level", "ndcg_truncation", 30, "It truncates the ideal DCG, and drops no pairs."),
    adapted("lambdarank_norm", "normalize_lambdas", True, "It sets distance_weight too."),
    adapted("boosting boosting_type boost", "num_parallel_tree", "gbdt", "'rf' is one round of parallel trees."),
    renamed(
        "num_iterations num_iteration n_iter num_tree num_trees num_round num_rounds nrounds num_boost_round "
        "n_estimators max_iter",
        "n_estimators",
        100,
    ),
    renamed("learning_rate shrinkage_rate eta", default=0.1, note="It is rescaled where the hessians differ."),
    renamed("num_leaves num_leaf max_leaves max_leaf max_leaf_nodes", "max_leaves", 31),
    adapted("max_depth", "max_depth", -1, "No limit is 0."),
    renamed("min_data_in_leaf min_data_per_leaf min_data min_child_samples min_samples_leaf", "min_child_samples", 20),
    renamed(
        "min_sum_hessian_in_leaf min_sum_hessian_per_leaf min_sum_hessian min_hessian min_child_weight",
        "min_child_weight",
        1e-3,
    ),
    renamed("min_gain_to_split min_split_gain", "gamma", 0.0),
    renamed("lambda_l1 reg_alpha l1_regularization", "reg_alpha"),
    renamed("lambda_l2 reg_lambda lambda l2_regularization", "reg_lambda", 0.0),
    adapted("max_delta_step max_tree_output max_leaf_output", "max_delta_step", 0.0),
    renamed("monotone_constraints mc monotone_constraint monotonic_cst"),
    renamed("interaction_constraints"),
    adapted("bagging_fraction sub_row subsample bagging", "subsample", 1.0, "As there, it needs a bagging_freq."),
    adapted("bagging_freq subsample_freq", "subsample_freq", 0),
    adapted("data_sample_strategy", "sampling_method", "bagging", "'goss' becomes 'gradient_based'."),
    adapted("top_rate", "subsample", 0.2, "Under 'goss' it is added to other_rate."),
    adapted("other_rate", "subsample", 0.1),
    renamed("feature_fraction sub_feature colsample_bytree", "colsample_bytree"),
    renamed("feature_fraction_bynode sub_feature_bynode colsample_bynode", "colsample_bynode"),
    adapted("extra_trees extra_tree", "max_thresholds", False, "True is 1."),
    adapted("seed random_seed random_state", "random_state"),
    adapted("max_bin max_bins", "max_bin", 255, "LightGBM's 255 is our 256."),
    adapted("zero_as_missing", "missing", False, "True is missing=0."),
    adapted(
        "categorical_feature cat_feature categorical_column cat_column categorical_features", "categorical_features"
    ),
    adapted(
        "max_cat_threshold", "max_cat_threshold", 32, "Any of these three at another value selects cat_split='sorted'."
    ),
    adapted("max_cat_to_onehot", "max_cat_to_onehot", 4),
    adapted("cat_smooth", "cat_bias", 10.0),
    adapted("metric metrics metric_types", "eval_metric"),
    adapted("eval_at ndcg_eval_at ndcg_at map_eval_at map_at", "eval_metric", (1, 2, 3, 4, 5), "As in 'ndcg@5'."),
    adapted("first_metric_only", "eval_metric", False, "The first metric goes last, where it decides."),
    adapted("early_stopping_round early_stopping_rounds early_stopping n_iter_no_change", "early_stopping_rounds", 0),
    adapted("early_stopping_min_delta", "early_stopping_min_delta", 0.0),
    adapted("tree_learner tree tree_type tree_learner_type", "parallelism", "serial"),
    renamed("top_k topk"),
    adapted("num_threads num_thread nthread nthreads n_jobs", "n_jobs", 0),
    *dropped(
        "verbosity verbose, silent, deterministic, force_col_wise, force_row_wise, histogram_pool_size hist_pool_size, "
        "is_enable_sparse is_sparse enable_sparse sparse, enable_bundle is_enable_bundle bundle, feature_pre_filter, "
        "pre_partition is_pre_partition, two_round two_round_loading use_two_round_loading, precise_float_parser, "
        "save_binary is_save_binary is_save_binary_file, metric_freq output_freq, importance_type, "
        "is_provide_training_metric training_metric is_training_metric train_metric, saved_feature_importance_type, "
        "bagging_seed bagging_fraction_seed, feature_fraction_seed, extra_seed, drop_seed, objective_seed, "
        "data_random_seed data_seed, num_machines num_machine, local_listen_port local_port port, time_out, "
        "machines workers nodes, machine_list_filename machine_list_file machine_list mlist, gpu_platform_id, "
        "gpu_device_id, gpu_device_id_list, gpu_use_dp, num_gpu, "
        # These bear only on settings that are refused.
        "drop_rate rate_drop, max_drop, skip_drop, uniform_drop, xgboost_dart_mode, fair_c, linear_lambda, "
        "num_grad_quant_bins, quant_train_renew_leaf, stochastic_rounding"
    ),
    lacking("device_type device", "cpu", "Training runs on CPUs."),
    lacking("task task_type", "train"),
    lacking(
        "is_unbalance unbalance unbalanced_sets", False, "Set scale_pos_weight to the negative rows over the positive."
    ),
    lacking("class_weight", None, "Pass it to DaskBoostClassifier."),
    lacking("sigmoid", 1.0),
    lacking("reg_sqrt", False, "Transform y yourself."),
    lacking("linear_tree linear_trees", False),
    lacking("path_smooth", 0.0, "split_shrinkage also draws small leaves towards their parents."),
    lacking("pos_bagging_fraction pos_sub_row pos_subsample pos_bagging", 1.0, "See sampling_method='gradient_based'."),
    lacking("neg_bagging_fraction neg_sub_row neg_subsample neg_bagging", 1.0, "See sampling_method='gradient_based'."),
    lacking("bagging_by_query", False),
    lacking("cat_l2", 10.0, "The default cat_split='shrunk' sets its own penalty."),
    lacking("min_data_per_group", 100, "See cat_bundling and min_cat_samples."),
    lacking("monotone_constraints_method monotone_constraining_method mc_method", "basic"),
    lacking("monotone_penalty monotone_splits_penalty ms_penalty mc_penalty", 0.0),
    lacking("feature_contri feature_contrib fc fp feature_penalty", None, "See feature_weights."),
    lacking("forcedsplits_filename fs forced_splits_filename forced_splits_file forced_splits", ""),
    lacking("forcedbins_filename", ""),
    lacking("cegb_tradeoff", 1.0),
    lacking("cegb_penalty_split", 0.0),
    lacking("cegb_penalty_feature_lazy"),
    lacking("cegb_penalty_feature_coupled", None, "See feature_first_use_penalty."),
    lacking("use_quantized_grad", False, "Leave it out: gradients are always summed as integers."),
    lacking("use_missing", True),
    lacking("max_bin_by_feature"),
    lacking("min_data_in_bin", 3),
    lacking("bin_construct_sample_cnt subsample_for_bin", 200_000, "The sample's size follows from max_bin."),
    lacking("multi_error_top_k", 1),
    lacking("lambdarank_position_bias_regularization", 0.0),
    lacking("input_model model_input model_in", "", "Pass init_model=daskboost.from_lightgbm(path) to `train`."),
]

_SQUARED = "regression regression_l2 l2 mean_squared_error mse l2_root root_mean_squared_error rmse"
_ABSOLUTE = "regression_l1 l1 mean_absolute_error mae"
OBJECTIVES = by_each_name(
    {
        _SQUARED: "reg:squarederror",
        _ABSOLUTE: "reg:absoluteerror",
        "quantile": "reg:quantileerror",
        "poisson": "count:poisson",
        "gamma": "reg:gamma",
        "tweedie": "reg:tweedie",
        "binary": "binary:logistic",
        "cross_entropy xentropy": "reg:logistic",
        "multiclass softmax": "multi:softprob",
        "lambdarank": "rank:ndcg",
    }
)
METRICS = by_each_name(
    {
        _SQUARED: "rmse",
        _ABSOLUTE: "mae",
        "quantile": "quantile",
        "poisson": "poisson-nloglik",
        "gamma": "gamma-nloglik",
        "gamma_deviance": "gamma-deviance",
        "tweedie": "tweedie-nloglik",
        "binary_logloss binary cross_entropy xentropy": "logloss",
        "binary_error": "error",
        "auc": "auc",
        "average_precision": "aucpr",
        "multi_logloss multiclass softmax": "mlogloss",
        "multi_error": "merror",
        "ndcg lambdarank": "ndcg",
        "map mean_average_precision": "map",
    }
)
_LEARNERS = by_each_name(
    {"serial data data_parallel": "data", "feature feature_parallel": "feature", "voting voting_parallel": "voting"}
)
_AT_ZERO = {"binary:logistic": 0.5, "reg:logistic": 0.5, "count:poisson": 1.0, "reg:gamma": 1.0, "reg:tweedie": 1.0}


def _adapt(translation: Translation) -> None:
    values, options = translation.values, translation.options
    options |= {"grow_policy": "lossguide", "max_depth": max(values["max_depth"], 0)}
    options |= {"max_delta_step": max(values["max_delta_step"], 0.0), "n_jobs": values["num_threads"] or None}
    options |= {
        "max_thresholds": int(values["extra_trees"]),
        "parallelism": translation.choose("tree_learner", _LEARNERS),
    }
    options |= {"max_bin": 256 if values["max_bin"] == 255 else values["max_bin"]}
    options |= {"missing": 0.0} if values["zero_as_missing"] else {}
    options |= {"random_state": values["seed"] and values["seed"] % 2**63}
    if isinstance(options.get("interaction_constraints"), str):
        options["interaction_constraints"] = f"[{options['interaction_constraints']}]"
    for name in {"label_gain", "monotone_constraints"} & options.keys():
        options[name] = list(map(float, as_list(options[name])))
    _adapt_categories(translation)
    _adapt_boosting(translation)
    _adapt_objective(translation)
    _adapt_metrics(translation)


def _adapt_categories(translation: Translation) -> None:
    values, options, columns = translation.values, translation.options, translation.values["categorical_feature"]
    if isinstance(columns, str) and columns != "auto":
        is_named, listed = columns.startswith("name:"), as_list(columns.removeprefix("name:"))
        options["categorical_features"] = listed if is_named else list(map(int, listed))
    elif columns is not None and not isinstance(columns, str):
        options["categorical_features"] = as_list(columns)
    limits = values["max_cat_threshold"], values["max_cat_to_onehot"], values["cat_smooth"]
    if limits != (32, 4, 10):
        options |= dict(zip(("max_cat_threshold", "max_cat_to_onehot", "cat_bias"), limits, strict=True))


def _adapt_boosting(translation: Translation) -> None:
    values, options = translation.values, translation.options
    kinds = by_each_name({"gbdt gbrt": "gbdt", "rf random_forest": "rf", "goss": "goss"})
    kind = translation.choose("boosting", kinds, _DROPOUT)
    if translation.choose("data_sample_strategy", {"bagging": False, "goss": True}) or kind == "goss":
        options |= {"sampling_method": "gradient_based", "subsample_freq": 1}
        options["subsample"] = round(values["top_rate"] + values["other_rate"], 12)
    elif values["bagging_freq"] > 0 and values["bagging_fraction"] < 1:
        # Ranking and forests take every row through each round, so a sample that lasts would save them nothing.
        draws_anew = kind == "rf" or values["objective"] == "lambdarank"
        options |= {
            "subsample": values["bagging_fraction"],
            "subsample_freq": 1 if draws_anew else values["bagging_freq"],
        }
    if kind == "rf":
        options |= {"num_parallel_tree": options["n_estimators"], "n_estimators": 1, "learning_rate": 1.0}


def _adapt_objective(translation: Translation) -> None:
    values, options = translation.values, translation.options
    if values["objective"] is None:  # `train` then takes squared error as LightGBM does, and an estimator its own.
        return
    way_out = _CALLABLES if callable(values["objective"]) else "docs/objectives.md lists the objectives."
    objective = options["objective"] = translation.choose("objective", OBJECTIVES, way_out)
    if not values["boost_from_average"]:
        options["base_score"] = _AT_ZERO.get(objective, 0.0)
    if objective == "reg:quantileerror":
        options |= {"quantile_alpha": values["alpha"], "learning_rate": _QUANTILE_STRIDE * options["learning_rate"]}
    elif objective == "rank:ndcg":
        options |= dict.fromkeys(["normalize_lambdas", "distance_weight"], bool(values["lambdarank_norm"]))
    elif objective == "count:poisson":
        _rescale_for_hessians(options, math.exp(-values["poisson_max_delta_step"]))
    elif objective == "multi:softprob" and (n_classes := options.get("num_class", 1)) > 1:
        _rescale_for_hessians(options, 2 * (n_classes - 1) / n_classes)
    elif objective == "multi:softprob":
        translation.refusals.append("objective='multiclass' needs num_class, on which the length of its steps depends.")


def _rescale_for_hessians(options: dict[str, Any], ratio: float) -> None:
    """Give the same trees where our hessians are `ratio` times LightGBM's."""
    options |= {name: options[name] * ratio for name in ("learning_rate", "reg_lambda", "min_child_weight")}
    options |= {name: options[name] / ratio for name in ("gamma", "max_delta_step")}


def _adapt_metrics(translation: Translation) -> None:
    values, options = translation.values, translation.options
    given = [name for name in as_list(values["metric"] or ()) if name not in ("None", "none", "na", "null", "custom")]
    metrics = []
    for name in dict.fromkeys(translation.choose("metric", METRICS, value=name) for name in given):
        metrics += [f"{name}@{k}" for k in as_list(values["eval_at"])] if name in ("ndcg", "map") else [name]
    if values["early_stopping_round"] > 0:
        options |= {"early_stopping_rounds": values["early_stopping_round"]}
        options |= {"early_stopping_min_delta": values["early_stopping_min_delta"]}
        if len(metrics) > 1 and not values["first_metric_only"]:
            translation.refuse("first_metric_only", "One metric decides when to stop: pass True, or give one metric.")
    options["eval_metric"] = (metrics[1:] + metrics[:1] if values["first_metric_only"] else metrics) or None


LIGHTGBM = Dialect("LightGBM", PARAMETERS, OBJECTIVES, METRICS, _adapt)
