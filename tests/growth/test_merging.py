"""Merged columns must give each member's own histogram, and so the model that the graph runner gets without them."""

import numpy as np
import pytest

import daskboost
from daskboost.data.block import BinLayout
from daskboost.histograms.bundling import Bundling, bundled_codes, unbundle
from daskboost.histograms.fixed_point import NARROW, WIDE, FixedPointScale
from daskboost.jit import kernel
from daskboost.shards import shard
from tests.reference import PLAIN

separate_group = kernel(unbundle.py_func)


@pytest.mark.parametrize("seed", range(12))
def test_members_get_their_own_sums_back(seed):
    rng = np.random.default_rng(seed)
    sizes = rng.choice([2, 2, 3, 3, 4, 7, 17, 60, 129, 256], 40)
    lowest = np.minimum(rng.integers(3, size=40), sizes - 1)
    by_column = rng.integers(lowest[:, None], sizes[:, None], (40, 1000)).astype([np.uint8, np.uint16][seed % 2])
    layout = BinLayout(np.cumsum([0, *sizes]), np.zeros(40, bool), np.ones(40, int))
    most_codes, lanes = rng.choice([6, 50, 256]), [NARROW, WIDE][seed // 6]
    bundling, values = Bundling.of(layout, lowest, most_codes), rng.integers(-(2**30), 2**30, (1000, len(lanes)))
    assert bundling.merges and sorted(bundling.members) == list(range(40))

    def sums(codes, n_codes):
        cells = np.zeros((n_codes, len(lanes)), np.int64)
        np.add.at(cells, codes, values)
        return cells.ravel()

    for group, codes in enumerate(bundled_codes(by_column, bundling).T):
        members = bundling.members[bundling.starts[group] : bundling.starts[group + 1]]
        n_codes, found = np.diff(bundling.offsets)[group], np.full(sizes[members].sum() * len(lanes), -1)
        assert len(members) == 1 or n_codes <= most_codes
        separate_group(sums(codes, n_codes), bundling, group, FixedPointScale(1.0, 1.0, 0.0, 0, 0, lanes), found)
        np.testing.assert_array_equal(found, np.concatenate([sums(by_column[j], sizes[j]) for j in members]))


SETTINGS = {
    "plain": {},
    "packed": {"objective": "binary:logistic"},
    "leaves": {"grow_policy": "lossguide", "max_depth": 0, "max_leaves": 40},
    "few columns": {"colsample_bytree": 0.2, "subsample": 0.7},
    "most columns": {"colsample_bytree": 0.8, "colsample_bynode": 0.5},
    "categories": {"categorical_features": [2, 7, 12]},
    "two-byte codes": {"max_bin": 1000},
}


@pytest.mark.parametrize("name", SETTINGS)
def test_merging_changes_no_tree(name, monkeypatch):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(30_000, 70))
    X[:, 1::5], X[:, 2::5], X[:, 3::5] = X[:, 1::5] > 1, np.round(X[:, 2::5]), np.round(4 * X[:, 3::5])
    X[:, 4::10] = 3
    X[:, 1::15][rng.random(X[:, 1::15].shape) < 0.1] = np.nan
    X[-1, 6] = np.nan  # In the last shard alone.
    y = np.nan_to_num(X, nan=2.0) @ (rng.normal(size=70) / (np.nanstd(X, axis=0) + 1)) + rng.normal(size=len(X))
    y, options = (y > np.median(y)).astype(float), PLAIN | {"n_estimators": 3} | SETTINGS[name]
    expected = daskboost.train(X, y, **options, runner="graph").to_bytes()

    widths = []
    monkeypatch.setattr(
        shard, "merged_codes", lambda *given: widths.append(len(given[1].starts)) or bundled_codes(*given)
    )
    for n_jobs in (1, 3):
        assert daskboost.train(X, y, **options, n_jobs=n_jobs).to_bytes() == expected
    assert widths and max(widths) < 60
