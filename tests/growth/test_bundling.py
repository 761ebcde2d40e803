"""Bundled columns must give each member's own histogram and partition, and so the model that unbundled ones give."""

import time

import numpy as np
import pytest

import daskboost
from daskboost.data.block import BinLayout
from daskboost.histograms.bundling import Bundling, bundle_codes, unbundle, unbundle_codes
from daskboost.histograms.fixed_point import NARROW, WIDE, FixedPoint
from daskboost.runtime.jit import kernel
from daskboost.runtime.spilling import SpillFile
from daskboost.shards.row_state import RowState
from daskboost.shards.transposing import transposed
from tests.reference import PLAIN
from tests.runners.runner_support import cluster_of, in_round, rows_by_worker

unbundle_histogram = kernel(unbundle.py_func)


@pytest.mark.parametrize("seed", range(12))
def test_members_get_their_own_codes_and_sums_back(seed):
    rng = np.random.default_rng(seed)
    sizes = rng.choice([2, 2, 3, 3, 4, 7, 17, 60, 129, 256], 40)
    lowest = np.minimum(rng.integers(3, size=40), sizes - 1)
    by_column = rng.integers(lowest[:, None], sizes[:, None], (40, 1000)).astype([np.uint8, np.uint16][seed % 2])
    layout = BinLayout(np.cumsum([0, *sizes]), np.zeros(40, bool), np.ones(40, int))
    most_codes, lanes = rng.choice([6, 50, 256]), [NARROW, WIDE][seed // 6]
    bundling, values = Bundling.of(layout, lowest, most_codes), rng.integers(-(2**30), 2**30, (1000, len(lanes)))
    assert bundling.n_bundles < 40 and sorted(bundling.members) == list(range(40))
    joint = bundle_codes(by_column, bundling)
    np.testing.assert_array_equal(unbundle_codes(transposed(joint), bundling), by_column.T)

    def sums(codes, n_codes):
        histogram = np.zeros((n_codes, len(lanes)), np.int64)
        np.add.at(histogram, codes, values)
        return histogram.ravel()

    for bundle, codes in enumerate(joint):
        members = bundling.members[bundling.starts[bundle] : bundling.starts[bundle + 1]]
        n_codes, found = np.diff(bundling.offsets)[bundle], np.full(sizes[members].sum() * len(lanes), -1)
        assert len(members) == 1 or n_codes <= most_codes
        scale, starts = FixedPoint(1.0, 1.0, 0.0, 0, 0, lanes), np.empty(len(members) + 1, np.int64)
        unbundle_histogram(sums(codes, n_codes), members, bundling.digits, scale, found, starts)
        np.testing.assert_array_equal(found, np.concatenate([sums(by_column[j], sizes[j]) for j in members]))
        np.testing.assert_array_equal(np.diff(starts), sizes[members])


SETTINGS = {
    "plain": {},
    "packed": {"objective": "binary:logistic"},
    "leaves": {"grow_policy": "lossguide", "max_depth": 0, "max_leaves": 40},
    "few columns": {"colsample_bytree": 0.2, "subsample": 0.7},
    "most columns": {"colsample_bytree": 0.8, "colsample_bynode": 0.5},
    "categories": {"categorical_features": [2, 7, 12]},
    "two-byte codes": {"max_bin": 1000},
}
EXECUTIONS = [{"n_jobs": 1}, {"n_jobs": 3}, {"runner": "graph"}, {"memory_limit": "6MB"}, {"memory_limit": "9MB"}]


@pytest.mark.parametrize("name", SETTINGS)
def test_bundling_changes_no_tree(name, monkeypatch):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(30_000, 70))
    X[:, 1::5], X[:, 2::5], X[:, 3::5] = X[:, 1::5] > 1, np.round(X[:, 2::5]), np.round(4 * X[:, 3::5])
    X[:, 4::10] = 3
    X[:, 1::15][rng.random(X[:, 1::15].shape) < 0.1] = np.nan
    X[-1, 6] = np.nan  # In the last shard alone.
    y = np.nan_to_num(X, nan=2.0) @ (rng.normal(size=70) / (np.nanstd(X, axis=0) + 1)) + rng.normal(size=len(X))
    y, options = (y > np.median(y)).astype(float), PLAIN | {"n_estimators": 3} | SETTINGS[name]
    with monkeypatch.context() as patch:
        patch.setattr("daskboost.growth.grower._WORTH_BUNDLING", np.inf)
        expected = daskboost.train(X, y, **options).to_bytes()

    widths, bundle = [], RowState.bundle
    monkeypatch.setattr(RowState, "bundle", lambda shard, how: widths.append(how.n_bundles) or bundle(shard, how))
    for execution in EXECUTIONS:
        widths.clear()
        assert daskboost.train(X, y, **options, **execution).to_bytes() == expected
        assert widths and max(widths) < 60


def flags(n_rows=40_000):
    rng = np.random.default_rng(0)
    X = (rng.random((n_rows, 96)) < 0.3).astype(np.float32)
    return X, X[:, :40] @ rng.normal(size=40) + rng.normal(size=n_rows)


def test_paged_shards_return_to_memory_once_bundling_has_made_room(monkeypatch):
    (X, y), options = flags(), PLAIN | {"n_estimators": 2, "max_depth": 3}
    expected, written, write = daskboost.train(X, y, **options).to_bytes(), [], SpillFile.write
    monkeypatch.setattr(SpillFile, "write", lambda file, arrays: written.append(file) or write(file, arrays))
    model = daskboost.train(X, y, **options, memory_limit="8MB")
    assert model.to_bytes() == expected
    assert written and not model.report.bytes_paged


@pytest.mark.usefixtures("lockstep")
def test_bundled_shards_move_to_a_worker_that_joins():
    (X, y), options = flags(), PLAIN | {"n_estimators": 4, "max_depth": 3}
    with cluster_of(1, processes=False) as client:

        def add_worker():
            client.cluster.scale(2)
            client.wait_for_workers(2)
            time.sleep(1)  # The fit looks at the workers twice a second.

        rows = []
        callbacks = in_round(1, add_worker) + in_round(4, lambda: rows.extend(rows_by_worker(client).values()))
        model = daskboost.train(X, y, **options, client=client, runner="resident", callbacks=callbacks)
    assert len(rows) == 2 and min(rows) > 15_000
    assert model.to_bytes() == daskboost.train(X, y, **options).to_bytes()
