import dask.array as da
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from distributed import Client
from sklearn.metrics import log_loss, mean_absolute_error, ndcg_score, roc_auc_score, root_mean_squared_error
from sklearn.model_selection import GroupKFold, PredefinedSplit, ShuffleSplit, TimeSeriesSplit

from daskboost import Dataset, LowProgress, cv, train
from daskboost.data.block import Block
from daskboost.data.folds import Folds

rng = np.random.default_rng(0)
X = rng.integers(12, size=(1500, 4)).astype(float)  # Few values, so that any subset of the rows is binned alike.
Y = X[:, 0] - X[:, 1] + 3 * rng.normal(size=len(X))
WEIGHTS = rng.integers(4, size=len(X)).astype(float)
QID = np.arange(len(X)) // 10
SHALLOW = {"n_estimators": 4, "learning_rate": 0.3, "max_depth": 2, "defaults": "plain"}


def fold_of_each_row(labels, n_folds, n_classes=1, weights=None, query_starts=None, edges=(), seed=0):
    whole = Block(0, np.zeros((len(labels), 1), np.uint8), np.asarray(labels, float), weights, None, query_starts)
    blocks = [whole.slice(*ends) for ends in zip([0, *edges], [*edges, len(labels)], strict=True)]
    folds = Folds.deal(lambda function: list(map(function, blocks)), n_folds, n_classes, seed)
    masks = np.array([folds.holds_out(fold, whole) for fold in range(n_folds)])
    assert (masks.sum(axis=0) == 1).all()
    return masks.argmax(axis=0)


@pytest.mark.parametrize("seed", range(12))
def test_every_class_is_spread_to_within_a_row_however_rows_are_divided(seed):
    rng = np.random.default_rng(seed)
    n_folds, counts = int(rng.choice([2, 3, 5, 10, 37])), [200_000, *rng.integers(3000, size=3), 0, *range(1, 12)]
    labels = np.repeat(np.arange(len(counts)), counts)
    labels = rng.permutation(labels) if seed % 2 else labels
    weights = rng.integers(3, size=len(labels)).astype(float) if seed % 3 == 0 else None
    folds = fold_of_each_row(labels, n_folds, len(counts), weights, seed=seed)
    counted = slice(None) if weights is None else weights > 0
    table = pd.crosstab(labels[counted], folds[counted]).to_numpy()
    assert np.ptp(table, axis=1).max() <= 1 and np.ptp(table.sum(axis=0)) <= 1
    cut = fold_of_each_row(labels, n_folds, len(counts), weights, edges=[1, 77, 150_001], seed=seed)
    np.testing.assert_array_equal(cut, folds)


def test_queries_stay_whole_and_the_seed_changes_the_folds():
    starts = np.append(0, rng.integers(1, 30, size=100).cumsum())
    folds, other = (fold_of_each_row(np.zeros(starts[-1]), 5, query_starts=starts, seed=seed) for seed in (0, 1))
    np.testing.assert_array_equal(folds, np.repeat(folds[starts[:-1]], np.diff(starts)))
    assert np.bincount(folds[starts[:-1]]).tolist() == [20] * 5 and (folds != other).mean() > 0.5


@pytest.mark.parametrize("weights", [None, WEIGHTS], ids=["plain", "weighted"])
@pytest.mark.parametrize(
    ("y", "n_classes", "options", "metrics"),
    [
        (Y, 1, {"tree_method": "exact"}, {"rmse": root_mean_squared_error}),
        (Y, 1, {}, {"rmse": root_mean_squared_error, "mae": mean_absolute_error}),
        (Y, 1, {"optimizer": "accelerated", "learning_rate": None}, {"rmse": root_mean_squared_error}),
        (Y > 4, 2, {"objective": "binary:logistic"}, {"logloss": log_loss, "auc": roc_auc_score}),
        (np.digitize(Y, [0, 5]), 3, {"objective": "multi:softprob"}, {"mlogloss": log_loss}),
    ],
)
def test_the_result_is_that_of_training_on_each_fold_apart(y, n_classes, options, metrics, weights):
    options = SHALLOW | options
    result = cv(X, y, n_folds=3, sample_weight=weights, eval_metric=list(metrics), return_train_score=True, **options)
    folds, weights = fold_of_each_row(y, 3, n_classes, weights), np.ones(len(y)) if weights is None else weights
    masks = [folds == fold for fold in range(3)]
    models = [train(X[~mask], y[~mask], sample_weight=weights[~mask], **options) for mask in masks]
    assert result.index.tolist() == [1, 2, 3, 4]
    for name, measured in ("test", masks), ("train", np.logical_not(masks)):
        for metric, function in metrics.items():
            values = [
                function(y[rows], model.predict(X[rows], n_rounds=3), sample_weight=weights[rows])
                for model, rows in zip(models, measured, strict=True)
            ]
            found = result.loc[3, [f"{name}-{metric}-mean", f"{name}-{metric}-std"]]
            np.testing.assert_allclose(found, [np.mean(values), np.std(values)], atol=1e-4)


def test_ranking_is_measured_on_whole_held_out_queries():
    y, options = np.digitize(Y, [-6, 0, 5]), SHALLOW | {"objective": "rank:ndcg"}
    folds, values = fold_of_each_row(y, 3, query_starts=np.arange(0, 1501, 10)), []
    for mask in (folds == fold for fold in range(3)):
        scores = train(X[~mask], y[~mask], qid=QID[~mask], **options).predict(X[mask])
        values.append(ndcg_score(2.0 ** y[mask].reshape(-1, 10) - 1, scores.reshape(-1, 10)))
    assert cv(X, y, qid=QID, n_folds=3, **options)["test-ndcg-mean"].iloc[-1] == pytest.approx(np.mean(values))


def test_a_function_as_metric_sees_each_row_held_out_once():
    seen = []
    cv(X, Y, n_estimators=1, eval_metric=lambda y_true, y_pred: seen.extend(y_true) or 0.0)
    assert sorted(seen) == sorted(Y)


def test_stopping_and_callbacks_go_by_the_mean():
    options, means = {"learning_rate": 0.5, "max_depth": 5, "defaults": "plain", "n_estimators": 30}, []
    whole = cv(X, Y, **options)
    best = whole["test-rmse-mean"].idxmin()
    options["callbacks"] = [lambda progress: means.append(progress.metrics["test"]["rmse"])]
    pd.testing.assert_frame_equal(cv(X, Y, early_stopping_rounds=4, **options), whole.loc[:best])
    assert means == pytest.approx(whole["test-rmse-mean"].loc[: best + 4].tolist()) and best + 4 < 30
    assert len(cv(X, Y, early_stopping_rounds=4, keep_last_ensemble=True, **options)) == best + 4
    assert len(cv(X, Y, pruning="best", **options)) == best
    assert "train-rmse-mean" in cv(X, Y, stopping_rule=LowProgress(0.5), **options)
    assert len(cv(X, Y, callbacks=[lambda progress: progress.round == 2])) == 2


@pytest.mark.parametrize("weights", [None, WEIGHTS], ids=["plain", "weighted"])
def test_the_result_does_not_depend_on_layout_or_memory(tmp_path, weights):
    y, options = Y > 4, SHALLOW | {"objective": "binary:logistic", "subsample": 0.8, "eval_metric": ["auc", "logloss"]}
    expected = cv(X, y, sample_weight=weights, **options)
    Dataset(X, y, sample_weight=weights, store=tmp_path / "binned.zarr")
    for result in [
        cv(da.from_array(X, (97, 3)), da.from_array(y, 400), sample_weight=weights, n_jobs=3, **options),
        cv(scipy.sparse.csr_array(X), y, sample_weight=weights, **options),
        cv(X, y, sample_weight=weights, memory_limit="300kB", cache_dir=tmp_path / "cache", **options),
        cv(Dataset.open(tmp_path / "binned.zarr"), **options),
    ]:
        pd.testing.assert_frame_equal(result, expected, check_exact=True)


def test_a_cluster_gives_the_same_result_with_each_runner():
    y, options = Y > 4, SHALLOW | {"objective": "binary:logistic", "n_folds": 3, "n_estimators": 2}
    expected = cv(X, y, **options)
    with Client(n_workers=2, threads_per_worker=1, dashboard_address=":0") as client:
        lazy = da.from_array(X, 400), da.from_array(y, 300)
        results = [cv(*lazy, runner=runner, **options) for runner in ("auto", "graph", "resident")]
        results.append(client.submit(cv, X, y, **options).result())
    for result in results:
        pd.testing.assert_frame_equal(result, expected, check_exact=True)


def test_as_many_folds_as_rows_leaves_one_out():
    with_no_split = {"n_estimators": 1, "gamma": 1e9, "eval_metric": "mae", "n_jobs": 2}
    errors = [abs(Y[i] - np.delete(Y[:8], i).mean()) for i in range(8)]
    assert cv(X[:8], Y[:8], n_folds=8, **with_no_split)["test-mae-mean"].item() == pytest.approx(np.mean(errors))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"n_folds": 1}, "n_folds must be"),
        ({"groups": QID // 50}, "only 3 groups"),
        ({"folds": QID}, "Did you mean groups"),
        ({"folds": QID % 2, "n_folds": 2}, "n_folds would be ignored"),
        ({"folds": ShuffleSplit(test_size=0.5), "return_predictions": True}, "overlap"),
        ({"nfold": 3}, "Unknown option 'nfold'"),
        ({"qid": QID // 50}, "only 3 rows .or with qid, queries"),
        ({"checkpoint_dir": "folder"}, "checkpoint_dir would be ignored"),
        ({"compress_ensemble": True}, "compress_ensemble would be ignored"),
        ({"objective": "binary:logistic"}, "needs labels"),
    ],
)
def test_what_cannot_be_honoured_is_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        cv(X, Y, **arguments)


GROUPS = rng.integers(40, size=len(X)) ** 2 // 40


@pytest.mark.parametrize(
    "options", [{}, {"tree_method": "exact"}, {"base_margin": X[:, 2]}], ids=["hist", "exact", "margin"]
)
@pytest.mark.parametrize(
    ("arguments", "splitter", "groups"),
    [
        ({"folds": GROUPS % 3 - 1}, PredefinedSplit(GROUPS % 3 - 1), None),
        ({"folds": TimeSeriesSplit(3, gap=50)}, TimeSeriesSplit(3, gap=50), None),
        ({"folds": GroupKFold(2), "groups": GROUPS}, GroupKFold(2), GROUPS),
    ],
    ids=["array", "time", "groups"],
)
def test_given_folds_score_and_predict_as_separate_fits_do(arguments, splitter, groups, options):
    table, predictions = cv(X, Y, return_fold_scores=True, return_predictions=True, **SHALLOW | arguments | options)
    expected = np.full(len(Y), np.nan)
    for fold, (training, held_out) in enumerate(splitter.split(X, Y, groups)):
        margins = [{"base_margin": X[rows, 2]} if "base_margin" in options else {} for rows in (training, held_out)]
        model = train(X[training], Y[training], **SHALLOW | options | margins[0])
        expected[held_out] = model.predict(X[held_out], **margins[1])
        score = root_mean_squared_error(Y[held_out], expected[held_out])
        assert table[f"test-rmse-fold{fold}"].iloc[-1] == pytest.approx(score)
    np.testing.assert_allclose(predictions, expected, atol=1e-5)


def test_groups_stay_whole_in_even_folds_whatever_their_type():
    seen, options = [], {"n_estimators": 1, "n_folds": 4, "n_jobs": 1}
    cv(X, GROUPS, groups=GROUPS, eval_metric=lambda y_true, y_pred: seen.append(y_true.copy()) or 0.0, **options)
    assert sum(len(set(fold)) for fold in seen) == len(set(GROUPS)) and np.ptp(list(map(len, seen))) < 60
    expected = cv(X, Y, groups=GROUPS, **options)
    assert cv(Dataset(X, Y), groups=da.from_array(GROUPS * 1.0, 400), **options).equals(expected)
    assert not cv(X, Y, groups=GROUPS, random_state=1, **options).equals(expected)


def test_predictions_of_a_store_are_lazy(tmp_path):
    y, options = np.digitize(Y, [0, 5]), SHALLOW | {"objective": "multi:softprob", "return_predictions": True}
    table, lazy = cv(Dataset(X, y, store=tmp_path / "store"), n_folds=3, memory_limit="2MB", **options)
    assert isinstance(lazy, da.Array) and lazy.shape == (len(y), 3)
    assert log_loss(y, lazy.compute()) == pytest.approx(table["test-mlogloss-mean"].iloc[-1])
