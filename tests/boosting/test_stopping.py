"""Stopping rules, pruning, and the options that cannot go together."""

import itertools

import dask.array as da
import numpy as np
import pytest

import daskboost
from daskboost import ConsecutiveGeneralityLoss, GeneralityLoss, GeneralityToProgressRatio, LowProgress, Tolerant
from tests.boosting.support import fit
from tests.reference import coarse_table

X, Y = coarse_table(0, n_rows=150)


def scripted(valid, train=None, higher=False, **options):
    """A fit whose metric takes the given values in turn."""
    values = {50: iter(valid), 100: iter(valid if train is None else train)}

    def metric(y_true, y_pred):
        return next(values[len(y_true)])

    options |= {
        "eval_metric": (daskboost.maximize if higher else daskboost.minimize)(metric),
        "n_estimators": len(valid),
    }
    return fit(X[:100], Y[:100], eval_set=[(X[100:], Y[100:])], max_depth=1, learning_rate=0.01, **options)


def fires(rule, valid, train, higher):
    """FastTree's table."""
    best_of, window, theta = max if higher else min, getattr(rule, "window", 1), getattr(rule, "threshold", 0)
    v, b, a, c = valid[-1], best_of(valid), np.mean(train[-window:]), best_of(train[-window:])
    steps = list(itertools.pairwise(valid))[-window:]
    lower, upper = {
        Tolerant: (v - b > theta, b - v > theta),
        GeneralityLoss: (v > (1 + theta) * b, v < (1 - theta) * b),
        LowProgress: (a <= (1 + theta) * c, a >= (1 - theta) * c),
        GeneralityToProgressRatio: (v * c >= (1 + theta) * b * a, v * c <= (1 - theta) * b * a),
        ConsecutiveGeneralityLoss: (all(new >= old for old, new in steps), all(new < old for old, new in steps)),
    }[type(rule)]
    return len(valid) > window and (upper if higher else lower)


@pytest.mark.parametrize("higher", [False, True])
@pytest.mark.parametrize(
    "rule",
    [
        Tolerant(0.3),
        GeneralityLoss(0.1),
        LowProgress(0.02, 3),
        GeneralityToProgressRatio(0.04, 3),
        ConsecutiveGeneralityLoss(3),
    ],
    ids=repr,
)
def test_rules_stop_where_their_formulas_say_and_keep_the_earliest_best_round(rule, higher):
    lengths = set()
    for seed in range(10):
        steps = np.random.default_rng(seed).normal(-0.02 if higher else 0.02, 0.05, (2, 25)) * -1
        valid, train = (3 * np.exp(steps.cumsum(axis=1))).round(1).tolist()  # Rounded, to make ties.
        n_run = next((k for k in range(1, 26) if fires(rule, valid[:k], train[:k], higher)), 25)
        model = scripted(valid, train, higher, stopping_rule=rule)
        assert model.history["valid_0"]["metric"] == valid[:n_run]
        assert model.n_rounds - 1 == model.best_iteration == (np.argmax if higher else np.argmin)(valid[:n_run])
        lengths.add(n_run)
    assert len(lengths) > 2


@pytest.mark.parametrize("rule", [GeneralityLoss(), LowProgress(), GeneralityToProgressRatio()], ids=repr)
def test_ratio_rules_refuse_a_negative_metric(rule):
    with pytest.raises(ValueError, match="negative metric"):
        scripted([-1.0, -2.0], stopping_rule=rule)


FALLING = [5.0, 4.0, 3.0, 2.01, 2.0, 2.0, 1.99, 2.5, 1.99, 3.0]


@pytest.mark.parametrize(
    ("options", "n_run", "n_kept", "best"),
    [
        ({}, 10, 10, None),
        ({"early_stopping_rounds": 1}, 6, 5, 4),
        ({"early_stopping_rounds": 3}, 10, 7, 6),
        ({"early_stopping_rounds": 3, "stopping_rule": Tolerant()}, 8, 7, 6),
        ({"pruning": "best"}, 10, 7, 6),
        ({"pruning": "best", "keep_last_ensemble": True}, 10, 10, 6),
        ({"stopping_rule": Tolerant(), "keep_last_ensemble": True}, 8, 8, 6),
        ({"pruning": "tolerant", "pruning_window": 3}, 10, 5, 4),  # Rounds 4 to 6 are near enough to 5 to 7.
        ({"pruning": "tolerant", "pruning_window": 3, "pruning_threshold": 0}, 10, 6, 5),
        ({"pruning": "tolerant", "pruning_window": 4, "pruning_threshold": 0.2}, 10, 4, 3),
        ({"pruning": "tolerant", "pruning_window": 1, "pruning_threshold": 0.02}, 10, 4, 3),
        ({"pruning": "tolerant", "pruning_window": 11}, 10, 7, 6),
        ({"pruning": "tolerant", "pruning_window": 3, "stopping_rule": Tolerant(9)}, 10, 7, 6),
    ],
    ids=str,
)
@pytest.mark.parametrize("higher", [False, True])
def test_which_rounds_are_kept(options, n_run, n_kept, best, higher):
    model = scripted([-value if higher else value for value in FALLING], higher=higher, **options)
    assert (len(model.history["valid_0"]["metric"]), model.n_rounds, model.best_iteration) == (n_run, n_kept, best)


def test_nan_is_never_the_best_value():
    assert scripted([np.nan, 2.0, np.nan, 3.0], pruning="best").best_iteration == 1


def unreadable(chunk):
    raise AssertionError("data was read")


NEGATIVE = [
    *("feature_first_use_penalty", "feature_reuse_penalty", "softmax_temperature", "cat_bias", "max_tree_output"),
    *("pruning_threshold", "line_search_steps", "min_step_size", "max_cat_threshold", "max_cat_groups"),
    *("min_cat_samples", "min_cat_fraction", "gain_confidence_level"),
]
FRACTIONS = ["entropy_coefficient", "colsample_bytree", "colsample_bynode", "smoothing", "dropout_rate"]


@pytest.mark.parametrize(
    "options",
    [
        {"compress_ensemble": True, "keep_last_ensemble": True},
        {"pruning": "best"},
        {"pruning": "tolerant"},
        {"stopping_rule": Tolerant()},
        {"early_stopping_rounds": 3},
        {"pruning_window": 3},
        {"histogram_pool_size": 8, "max_leaves": 8},
        {"histogram_pool_size": 1},
        {"optimizer": "adam"},
        {"max_leaves": 1},
        {"n_estimators": 0},
        {"learning_rate": 0},
        {"pruning_window": 0, "pruning": "tolerant"},
        {"gain_confidence_level": 1},
        {"tweedie_variance_power": 2.5, "objective": "reg:tweedie"},
        {"ndcg_truncation": 0, "objective": "rank:ndcg"},
        {"max_cat_groups": 0},
        {"max_tree_output": 0},
        {"dropout_rate": 0.1, "optimizer": "accelerated"},
        {"dropout_rate": 0.1, "optimizer": "conjugate"},
        {"learning_rate": 0.1, "optimizer": "conjugate"},
        {"top_k": 5},
        {"max_compressed_trees": 5},
        *({name: -1} for name in NEGATIVE),
        *({name: value} for name in FRACTIONS for value in (-0.1, 1.1)),
    ],
    ids=str,
)
def test_bad_options_are_refused_by_name_before_any_data_is_read(options):
    lazy = da.zeros((10, 2)).map_blocks(unreadable, meta=np.empty((0, 0)))
    with pytest.raises(ValueError, match=next(iter(options))):
        daskboost.train(lazy, lazy[:, 0], **options)


def test_a_rule_must_be_an_instance_with_sensible_values():
    with pytest.raises(ValueError, match="stopping_rule must be"):
        scripted([1.0], stopping_rule=Tolerant)
    for make in (lambda: Tolerant(-1), lambda: GeneralityLoss(2), lambda: LowProgress(window=0)):
        with pytest.raises(ValueError, match="must be"):
            make()
