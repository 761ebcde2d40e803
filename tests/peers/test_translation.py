"""Other libraries' parameters: translated, and named in errors."""

import inspect
import pydoc
from dataclasses import fields

import lightgbm
import numpy as np
import pytest
import scipy.sparse
import xgboost
from sklearn.metrics import log_loss, mean_poisson_deviance, root_mean_squared_error

import daskboost
from daskboost import translate_options
from daskboost.options import Options
from daskboost.peers.hints import DIALECTS

RNG = np.random.default_rng(0)
X = RNG.integers(30, size=(4000, 6)) * 1.0  # Every library finds the same bins.
SIGNAL = np.sin(X[:, 0] / 4) + X[:, 1] * X[:, 2] / 500 + RNG.normal(size=4000) / 2
LABELS = {
    "regression": SIGNAL,
    "binary": SIGNAL > 0.5,
    "multiclass": np.digitize(SIGNAL, [0, 1]),
    "poisson": RNG.poisson(np.exp(SIGNAL)),
    "tweedie": RNG.poisson(np.exp(SIGNAL)),
}


@pytest.mark.parametrize(
    "params",
    [
        {},
        {"objective": "l2", "eta": 0.3, "num_leaf": 9, "min_data": 50, "lambda_l1": 2, "lambda": 5, "verbose": -1},
        {"objective": "regression", "max_depth": 3, "min_gain_to_split": 1.5, "boost_from_average": False},
        {"objective": "regression", "max_delta_step": 0.2, "interaction_constraints": "[0],[1,2,3]"},
        {"application": "binary", "min_hessian": "10", "device": "cpu", "bagging_fraction": 0.5, "num_threads": 2},
        {"objective": "multiclass", "num_class": 3, "min_child_weight": 8},
        # Below a node where a column's best split fell short, LightGBM skips the column. Stumps leave no room for that.
        {"objective": "multiclass", "num_class": 3, "reg_lambda": 300, "min_split_gain": 100, "num_leaves": 2},
        {"objective": "poisson", "lambda_l2": 10, "num_leaves": 8},
        {"objective": "tweedie", "tweedie_variance_power": 1.2, "num_leaves": 8, "alpha": 0.3, "scale_pos_weight": 1},
    ],
    ids=str,
)
def test_translated_options_grow_lightgbms_trees(params):
    y, params = LABELS.get(params.get("objective") or params.get("application"), SIGNAL), params | {"n_iter": 8}
    theirs = lightgbm.train(params | {"verbosity": -1}, lightgbm.Dataset(X, y)).predict(X)
    ours = daskboost.train(X, y, **translate_options(params, "lightgbm")).predict(X)
    # LightGBM estimates a leaf's rows from its hessians, so a few small leaves differ.
    assert np.abs(ours - theirs).mean() < 0.01 * theirs.std()


@pytest.mark.parametrize(
    "params",
    [
        {},
        {"eta": 0.1, "max_depth": 3, "lambda": 5, "alpha": 1, "min_split_loss": 1, "verbosity": 0, "device": "cpu"},
        # With scale_pos_weight, XGBoost's releases start from different margins.
        {
            "objective": "binary:logistic",
            "scale_pos_weight": 3,
            "base_score": 0.7,
            "grow_policy": "lossguide",
            "max_leaves": 9,
        },
        {"objective": "reg:linear", "tree_method": "exact", "max_bin": 64, "max_depth": 4, "nthread": -1},
        {"max_leaves": 11, "monotone_constraints": "(0,1,1,0,0,0)", "tweedie_variance_power": 1.2},
    ],
    ids=str,
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_translated_options_grow_xgboosts_trees(params):
    y = LABELS["binary"] if "binary" in params.get("objective", "") else SIGNAL
    theirs = xgboost.train(params, xgboost.DMatrix(X, y), 5).inplace_predict(X)
    ours = daskboost.train(X, y, n_estimators=5, **translate_options(params, "XGBoost")).predict(X)
    assert np.abs(ours - theirs).mean() < 0.01 * theirs.std()


def test_an_estimators_parameters_translate():
    for theirs, library in (
        (lightgbm.LGBMClassifier(n_jobs=-2), "lightgbm"),
        (xgboost.XGBClassifier(n_jobs=-2), "xgboost"),
    ):
        ours = daskboost.DaskBoostClassifier(**translate_options(theirs.get_params(), library))
        assert (ours.n_jobs, ours.fit(X, LABELS["binary"]).model_.n_rounds) == (-2, 100)


@pytest.mark.parametrize(
    ("params", "expected"),
    [
        ({"boosting": "rf", "bagging_freq": 2, "bagging": 0.6}, {"num_parallel_tree": 100, "n_estimators": 1}),
        ({"boosting": "goss"}, {"sampling_method": "gradient_based", "subsample": 0.3}),
        ({"metric": "auc,binary_logloss", "first_metric_only": "true"}, {"eval_metric": ["logloss", "auc"]}),
        ({"objective": "lambdarank", "metric": ["ndcg"], "eval_at": [3, 10]}, {"eval_metric": ["ndcg@3", "ndcg@10"]}),
        ({"categorical_feature": "name:a,b", "cat_smooth": 1}, {"categorical_features": ["a", "b"], "cat_bias": 1}),
        ({"cat_feature": "0,2", "zero_as_missing": True}, {"categorical_features": [0, 2], "missing": 0}),
        ({"tree_learner": "voting", "top_k": 5, "seed": -1}, {"parallelism": "voting", "top_k": 5}),
        (
            {"n_iter_no_change": 5, "metric": "None", "mc": "1,0"},
            {"early_stopping_rounds": 5, "monotone_constraints": [1, 0]},
        ),
    ],
    ids=str,
)
def test_settings_that_change_their_form(params, expected):
    options = translate_options(params, "lightgbm")
    assert {name: options[name] for name in expected} == expected


def test_all_that_cannot_be_translated_is_named_at_once():
    params = {
        "objective": "huber",
        "linear_tree": True,
        "boosting": "dart",
        "num_leavs": 5,
        "eta": 0.1,
        "learning_rate": 0.2,
    }
    params |= {"metric": ["auc", "fair"], "early_stopping": 5, "device": "gpu"}
    with pytest.raises(ValueError, match="cannot be translated") as caught:
        translate_options(params, "lightgbm")
    for part in "'huber'", "linear_tree", "'dart'", "'num_leaves'?", "eta and", "'fair'", "first_metric_only", "'gpu'":
        assert part in str(caught.value)
    with pytest.raises(ValueError, match=r"(?s)gblinear.*binary:hinge.*'pre'"):
        translate_options({"booster": "gblinear", "objective": "binary:hinge", "eval_metric": "pre@3"}, "xgboost")
    with pytest.raises(ValueError, match="wrong type"):
        translate_options({"max_depth": "deep"}, "lightgbm")


def test_the_table_has_lightgbms_own_aliases_and_our_own_options():
    theirs, ours = lightgbm.basic._ConfigAliases._get_all_param_aliases(), {option.name for option in fields(Options)}
    for parameter in DIALECTS["lightgbm"].parameters:
        assert set(parameter.names) == set(theirs.get(parameter.names[0], parameter.names))
    assert {p.option for dialect in DIALECTS.values() for p in dialect.parameters} <= ours | {""}


def test_unknown_names_are_all_reported_with_what_they_mean():
    given = {
        "lambda_l1": 1,
        "feature_fraction": 0.5,
        "num_threads": 2,
        "max_dept": 3,
        "colour": 1,
        "force_col_wise": True,
    }
    for call in (lambda **options: daskboost.train(X, SIGNAL, **options)), daskboost.DaskBoostRegressor:
        with pytest.raises(ValueError, match="translate_options") as caught:
            call(**given)
        lines = {line.split("'")[1]: line for line in str(caught.value).splitlines()}
        for name, meant in zip(given, ["reg_alpha", "colsample_bytree", "n_jobs", "max_depth"], strict=False):
            assert f"Did you mean {meant!r}" in lines[name]
        assert lines["colour"] == "Unknown option 'colour'."
        assert "not needed" in lines["force_col_wise"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"objective": "regression"}, "Did you mean 'reg:squarederror'"),
        ({"objective": "binary"}, "Did you mean 'binary:logistic'"),
        ({"objective": "survival:cox"}, r"cox'\. Known"),
        ({"eval_metric": "l1"}, "Did you mean 'mae'"),
    ],
)
def test_objectives_and_metrics_get_hints_from_the_same_table(options, message):
    with pytest.raises(ValueError, match=message):
        daskboost.train(X, SIGNAL, **options)


def test_the_peers_ways_of_calling_get_their_own_messages():
    data = daskboost.Dataset(X, SIGNAL)
    for call in daskboost.train, daskboost.cv:
        with pytest.raises(TypeError, match=r"train\(X, y, \*\*options\)"):
            call({"objective": "binary"}, data)
    with pytest.raises(TypeError, match=r"Dataset, which holds only bins"):
        daskboost.train(data, n_estimators=1).predict(data)
    keyed = scipy.sparse.dok_array(X[:99])  # It is a dict, but neither of parameters nor of one row.
    assert daskboost.train(keyed, SIGNAL[:99], n_estimators=1).predict(keyed).shape == (99,)
    with pytest.raises(TypeError, match="another library's DMatrix"):
        daskboost.train(xgboost.DMatrix(X), SIGNAL)


def test_help_and_signatures_show_every_option():
    text = pydoc.render_doc(daskboost.train)
    for option in fields(Options):
        assert f"{option.name} : " in text
        assert all(option.name in inspect.signature(own).parameters for own in (daskboost.train, daskboost.cv))
    for name in daskboost.__all__:
        public = getattr(daskboost, name)
        methods = [own for key, own in inspect.getmembers(public, inspect.isfunction) if key[0] != "_"]
        assert all(map(inspect.signature, methods))  # An annotation that names an unimported class would raise.


REAL = {
    "adult": ("binary", "binary:logistic", log_loss),
    "california_housing": ("regression", "reg:squarederror", root_mean_squared_error),
    "insurance_counts": ("poisson", "count:poisson", mean_poisson_deviance),
}


@pytest.mark.parametrize("name", REAL)
def test_translated_fits_and_imported_models_match_on_real_data(name, real_data):
    (features, y), (*objectives, loss) = real_data(name), REAL[name]
    features = features.astype(dict.fromkeys(features.select_dtypes(exclude="number"), "category"))
    estimators = {
        "lightgbm": lightgbm.LGBMRegressor(objective=objectives[0], colsample_bytree=0.8, reg_lambda=1, verbose=-1),
        "xgboost": xgboost.XGBRegressor(objective=objectives[1], learning_rate=0.1, enable_categorical=True),
    }
    for library, theirs in estimators.items():
        ratios = []
        for is_new in np.arange(len(y)) % 4 == np.arange(4)[:, None]:
            expected = theirs.fit(features[~is_new], y[~is_new]).predict(features[is_new])
            imported = getattr(daskboost, f"from_{library}")(theirs)
            np.testing.assert_allclose(imported.predict(features[is_new]), expected, 1e-4)
            ours = daskboost.train(features[~is_new], y[~is_new], **translate_options(theirs.get_params(), library))
            ratios.append(loss(y[is_new], ours.predict(features[is_new])) / loss(y[is_new], expected))
        assert np.mean(ratios) < 1.01
