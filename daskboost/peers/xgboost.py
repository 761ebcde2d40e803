"""XGBoost 3's names, with those of its scikit-learn interface. Most are ours too."""

import json
import math

from daskboost.peers.dialect import Dialect, Translation, adapted, as_list, by_each_name, dropped, lacking, renamed

_DROPOUT = "dropout_rate drops earlier rounds too, but weighs the new one differently."
_SAME = (
    "base_score num_class scale_pos_weight huber_slope tweedie_variance_power aft_loss_distribution "
    "aft_loss_distribution_scale num_parallel_tree max_leaves min_child_weight max_delta_step monotone_constraints "
    "interaction_constraints default_direction opt_dense_col subsample colsample_bytree colsample_bylevel "
    "colsample_bynode feature_weights max_bin missing max_cat_threshold early_stopping_rounds"
)

PARAMETERS = [
    adapted("objective", "objective", note="Multiclass ones get softmax_hessian='error', as from 3.5 on."),
    adapted("quantile_alpha", "quantile_alpha"),
    renamed("n_estimators num_boost_round num_round", note="Without it there are 100 rounds."),
    renamed("eta learning_rate", "learning_rate", 0.3),
    renamed("max_depth", default=6),
    renamed("grow_policy", default="depthwise"),
    renamed("gamma min_split_loss"),
    renamed("lambda reg_lambda", "reg_lambda"),
    renamed("alpha reg_alpha", "reg_alpha"),
    renamed("seed random_state", "random_state"),
    renamed("max_cat_to_onehot", default=2**16, note="Without it each level is split off alone. Before 3.5 it was 4."),
    *map(renamed, _SAME.split()),
    adapted("sampling_method", "sampling_method", "uniform"),
    adapted("tree_method", "tree_method", "auto", "'auto' and 'approx' are 'hist'."),
    adapted("eval_metric", "eval_metric"),
    adapted("nthread n_jobs", "n_jobs", 0),
    adapted("lambdarank_num_pair_per_sample", "ndcg_truncation", 32, "It truncates the ideal DCG, and drops no pairs."),
    adapted("lambdarank_normalization", "normalize_lambdas", True),
    adapted("lambdarank_score_normalization", "distance_weight", True),
    adapted("ndcg_exp_gain", "label_gain", True, "False makes each label its own gain."),
    *dropped(
        "verbosity, silent, validate_parameters, disable_default_eval_metric, enable_categorical, importance_type, "
        "use_label_encoder, use_rmm, predictor, gpu_id, max_cached_hist_node, seed_per_iteration, refresh_leaf, "
        "sample_type, normalize_type, lambdarank_bias_norm"
    ),
    lacking("booster", "gbtree", f"There is no linear booster. {_DROPOUT}"),
    lacking("rate_drop", 0.0, _DROPOUT),
    lacking("skip_drop", 0.0),
    lacking("one_drop", False),
    lacking("device", "cpu", "Training runs on CPUs."),
    lacking("updater", None, "Choose a tree_method."),
    lacking("process_type", "default"),
    lacking("multi_strategy", "one_output_per_tree", "Each output has its own trees."),
    lacking("feature_types", None, "List the categorical columns in categorical_features."),
    lacking("callbacks", None, "A callback here is a function of `progress`; pass it to `train` yourself."),
    lacking("lambdarank_pair_method", "topk", "Every pair is used."),
    lacking("lambdarank_unbiased", False),
]

_OWN_OBJECTIVES = (
    "reg:squarederror reg:squaredlogerror reg:absoluteerror reg:pseudohubererror reg:quantileerror reg:gamma "
    "reg:tweedie reg:logistic binary:logistic count:poisson multi:softprob multi:softmax rank:ndcg rank:map "
    "rank:pairwise survival:aft"
)
_OWN_METRICS = (
    "rmse rmsle mae mape mphe quantile logloss error mlogloss merror auc aucpr ndcg map poisson-nloglik gamma-nloglik "
    "gamma-deviance tweedie-nloglik aft-nloglik"
)
OBJECTIVES = {name: name for name in _OWN_OBJECTIVES.split()} | {"reg:linear": "reg:squarederror"}
METRICS = {name: name for name in _OWN_METRICS.split()}


def _adapt(translation: Translation) -> None:
    values, options = translation.values, translation.options
    methods = by_each_name({"auto hist approx": "hist", "exact": "exact"})
    options |= {"tree_method": translation.choose("tree_method", methods), "n_jobs": values["nthread"] or None}
    options |= {"cat_split": "sorted"}
    if values["sampling_method"] != "uniform" and options.get("subsample", 1) < 1:
        options |= {"sampling_method": values["sampling_method"], "subsample_freq": 1}
    if values["objective"] is not None:
        options["objective"] = translation.choose("objective", OBJECTIVES, "docs/objectives.md lists the objectives.")
    if options.get("objective") == "reg:logistic" and options.get("scale_pos_weight", 1) != 1:
        options["objective"] = "binary:logistic"  # It predicts alike, and takes that weight.
    if str(options.get("objective")).startswith("multi:"):
        options["softmax_hessian"] = "error"
    alpha = values["quantile_alpha"]
    options["quantile_alpha"] = json.loads(alpha) if isinstance(alpha, str) else alpha
    options |= {"ndcg_truncation": values["lambdarank_num_pair_per_sample"]}
    options |= {"normalize_lambdas": bool(values["lambdarank_normalization"])}
    options |= {"distance_weight": bool(values["lambdarank_score_normalization"])}
    options |= {} if values["ndcg_exp_gain"] else {"label_gain": list(range(32))}
    if math.isnan(options.get("missing", 0)):
        del options["missing"]
    options["eval_metric"] = as_list(values["eval_metric"] or ()) or None
    for metric in options["eval_metric"] or ():
        family = metric.removesuffix("-").partition("@")[0] if isinstance(metric, str) else metric
        translation.choose("eval_metric", METRICS, "docs/objectives.md lists the metrics.", family)


XGBOOST = Dialect("XGBoost", PARAMETERS, OBJECTIVES, METRICS, _adapt)
