"""Several outputs, survival and forests: on each runner, paged, through a killed worker and from a checkpoint."""

import numpy as np
import pytest
from runner_support import OPTIONS, chunked, fit, fit_here, in_round, kill_a_worker

import daskboost


@pytest.fixture(params=["targets", "quantiles", "survival", "forest"])
def task(request, rows):
    X, rng = rows[0], np.random.default_rng(0)
    signal = np.nan_to_num(X[:, :3]) + rng.normal(size=(len(X), 3))
    y, options = {
        "targets": (
            np.where(rng.random(signal.shape) < 0.3, np.nan, signal * [1e-6, 1, 1e6]),
            {"objective": "reg:absoluteerror", "missing_labels": "drop", "defaults": "auto"},
        ),
        "quantiles": (
            signal[:, 0],
            {"objective": "reg:quantileerror", "quantile_alpha": [0.1, 0.9], "learning_rate": lambda n: 1 / (n + 2)},
        ),
        "survival": (
            np.exp(signal[:, :1]) * np.where(signal[:, 1:2] > 0, [1, np.inf], 1),
            {"objective": "survival:aft", "eval_metric": ["aft-nloglik", "concordance"]},
        ),
        "forest": (
            rows[1],
            {"num_parallel_tree": 3, "subsample": 0.5, "colsample_bytree": 0.5, "feature_weights": [3, 3, 1, 1, 1, 0]},
        ),
    }[request.param]
    options |= {"eval_set": {"some": (X[:2000], y[:2000])}}
    return X, y, options, fit_here(X, y, **options)


def test_every_runner_and_paging_give_the_same_bytes(client, task):
    X, y, options, expected = task
    for runner in "worker", "resident", "graph":
        assert fit(*chunked((X, y), 2500), client=client, runner=runner, **options) == expected
    paged = daskboost.train(*chunked((X, y), 1100), runner="threads", memory_limit="300kB", **OPTIONS | options)
    assert paged.to_bytes() == expected
    assert paged.report.bytes_paged


@pytest.mark.usefixtures("lockstep")
def test_a_fit_outlives_its_driver_and_resumes_from_a_checkpoint(client, task, tmp_path):
    X, y, options, expected = task
    fit_here(X, y, checkpoint_dir=tmp_path, callbacks=[lambda progress: progress.round == 2], **options)
    seen = []
    callbacks = [seen.append, *in_round(4, lambda: kill_a_worker(client, drives=True))]
    where = {"client": client, "runner": "resident", "checkpoint_dir": tmp_path, "callbacks": callbacks}
    assert fit(*chunked((X, y), 2500), **where, **options) == expected
    assert [progress.model.n_rounds for progress in seen] == [3, 4, 5, 6]


def test_intervals_are_calibrated_on_the_workers(client, rows):
    X, y = rows[0], np.nan_to_num(rows[0][:, 0]) ** 3
    options = OPTIONS | {"objective": "reg:quantileerror", "quantile_alpha": [0.1, 0.9]}
    estimator = daskboost.DaskBoostRegressor(**options).fit(X[:2000], y[:2000])
    expected = estimator.calibrate(X, y).interval_widening_
    assert estimator.set_params(client=client).calibrate(*chunked((X, y), 1000)).interval_widening_ == expected


def test_cv_by_given_folds_predicts_the_same_on_a_cluster(client, rows):
    X, folds = rows[0], np.arange(len(rows[0])) % 2
    y, options = np.column_stack([rows[1], X[:, 0] > 0]), OPTIONS | {"return_predictions": True}
    table, predicted = daskboost.cv(X, y, folds=folds, runner="threads", **options)
    *lazy, lazy_folds = chunked((X, y, folds), 2500)
    remote_table, remote = daskboost.cv(*lazy, folds=lazy_folds, client=client, runner="resident", **options)
    assert remote_table.equals(table)
    np.testing.assert_array_equal(client.compute(remote).result(), predicted)
