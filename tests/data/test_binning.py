import tracemalloc

import numpy as np
import pytest
import scipy.sparse

from daskboost.data.ragged import Ragged, starts_of
from tests.data.helpers import assert_same, awkward_table, codes_of, rows_of, streamed


def searched(dataset, X):
    columns = [np.searchsorted(cuts, column) + 1 for cuts, column in zip(dataset.binning.cuts, X.T, strict=True)]
    return np.where(np.isnan(X), 0, np.column_stack(columns))


@pytest.mark.parametrize("n_rows", [1, 2, 300, 80_000])
@pytest.mark.parametrize("max_bin", [2, 16, 256, 257, 65_535])
def test_codes_agree_with_numpy_and_every_bin_is_used(n_rows, max_bin):
    X = awkward_table(n_rows)
    dataset = streamed(X, max_bin=max_bin)
    codes = rows_of(dataset)["codes"]
    np.testing.assert_array_equal(codes, searched(dataset, X))
    assert codes.dtype == (np.uint8 if codes.max() < 256 else np.uint16)
    n_bins = 255 if max_bin == 256 else max_bin
    for cuts, column, coded in zip(dataset.binning.cuts, X.T, codes.T, strict=True):
        n_values = len(np.unique(column[~np.isnan(column)]))
        assert np.isfinite(cuts).all()
        assert len(cuts) + 1 == max(min(n_values, n_bins), 1)
        assert len(np.unique(coded[coded > 0])) == min(n_values, n_bins)


@pytest.mark.parametrize("seed", range(30))
def test_any_counts_give_exactly_the_bins_allowed(seed):
    rng = np.random.default_rng(seed)
    max_bin = int(rng.integers(2, 40))
    counts = np.ceil(rng.lognormal(0, rng.uniform(0, 3), rng.integers(max_bin, 4 * max_bin))).clip(max=500)
    X = np.repeat(np.arange(len(counts)), counts.astype(int))[:, None]
    assert np.unique(codes_of(X, max_bin=max_bin)).tolist() == list(range(1, max_bin + 1))


def test_bins_are_even():
    X = np.random.default_rng(0).lognormal(size=(400_000, 2))
    for column in codes_of(X).T:
        assert np.abs(np.bincount(column)[1:] / (len(X) / 255) - 1).max() < 0.25


def test_heavy_values_get_their_own_bins_and_the_rest_share_the_others():
    rng = np.random.default_rng(0)
    x = np.concatenate([rng.normal(size=10_000), np.zeros(30_000), np.full(5000, 0.5), np.full(200, -1)])
    codes = codes_of(x[:, None]).ravel()
    for value in (0, 0.5, -1):
        assert (x[codes == codes[x == value][0]] == value).all()
    assert np.sort(np.bincount(codes))[-4] <= 1.1 * 10_000 / 252


def test_a_rare_flag_is_never_missed():
    rng = np.random.default_rng(0)
    X = np.zeros((1_000_000, 3), np.float32)
    rows = rng.choice(len(X), 10, replace=False)
    X[:, 1], X[:, 2] = 1, np.nan
    X[rows] = np.column_stack([np.ones(10), np.zeros(10), np.arange(10)])
    assert streamed(X).binning.cuts.lengths.tolist() == [1, 1, 9]


def test_cuts_lie_where_float32_rounding_changes_near_the_midpoint():
    rng = np.random.default_rng(0)
    values = np.unique(np.append(rng.normal(size=100) * 10.0 ** rng.integers(-30, 30, 100), [0, 1, 2]))
    cuts = streamed(values[:, None]).binning.cuts[0]
    assert (cuts.astype(np.float32) < np.nextafter(cuts, np.inf).astype(np.float32)).all()
    np.testing.assert_allclose(cuts, (values[1:] + values[:-1]) / 2, rtol=3e-7)


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_adjacent_and_extreme_values_are_separated(dtype):
    info = np.finfo(dtype)
    positive = np.array([info.smallest_subnormal, 1, 1 + info.eps, 1 + 2 * info.eps, info.max / 2, np.inf], dtype)
    values = np.unique([*positive, *-positive, dtype(0), *([info.max, info.min] if dtype != np.float64 else [])])
    assert codes_of(values[:, None]).ravel().tolist() == list(range(1, len(values) + 1))


def test_epoch_seconds_one_apart_are_separated():
    assert codes_of(1_700_000_000 + np.arange(200)[:, None]).ravel().tolist() == list(range(1, 201))


def test_the_missing_value_counts_as_nan():
    X = awkward_table(500)
    marked = np.where(np.isnan(X), np.float32(-999.9), X)
    np.testing.assert_array_equal(codes_of(marked, missing=-999.9), codes_of(X))
    assert not np.isnan(marked).any()


@pytest.mark.parametrize("n_rows", [500, 80_000])
@pytest.mark.parametrize("options", [{}, {"missing": 0}, {"missing": 1}, {"categorical_features": [3, 7]}])
def test_sparse_and_dense_forms_give_the_same(n_rows, options):
    X = awkward_table(n_rows)
    sparse = streamed(scipy.sparse.csr_array(X), **options)
    assert sparse.is_sparse
    assert_same(sparse, streamed(X, **options))


def test_a_million_sparse_columns_stay_sparse():
    X = scipy.sparse.random_array((20_000, 2**20), density=5 / 2**20, format="csr", rng=0)
    dataset = streamed(X)
    assert dataset.binning.layout.offsets[-1] == 2 * 2**20 + X.nnz
    assert dataset.binned_bytes < 10 * X.nnz


def test_rows_of_weight_zero_leave_no_mark_on_the_bins():
    X = awkward_table(400)
    weights = np.arange(400) % 3
    weighted = streamed(X, sample_weight=weights, categorical_features=[1])
    dropped = streamed(X[weights > 0], categorical_features=[1])
    assert weighted.schema == dropped.schema
    np.testing.assert_array_equal(weighted.binning.cuts.values, dropped.binning.cuts.values)


@pytest.mark.parametrize("categorical_features", [None, [5, 29_000]])
def test_the_cuts_of_a_wide_table_are_held_only_once(categorical_features):
    X = np.random.default_rng(0).random((300, 30_000), np.float32)
    streamed(X[:, :9], categorical_features=[5])  # Compiling and importing are not to be measured.
    tracemalloc.start()
    try:
        cuts = streamed(X, categorical_features=categorical_features, n_jobs=2).binning.cuts
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 1.5 * cuts.values.nbytes
    for j in (0, 6, 15_000, 29_999):
        np.testing.assert_array_equal(cuts[j], streamed(X[:, [j]]).binning.cuts[0])


def test_counting_below_a_limit_agrees_with_numpy():
    rng = np.random.default_rng(0)
    lists = [np.sort(rng.integers(-9, 9, n)).astype(float) for n in [*rng.integers(0, 20, 99), 300_000, 0, 9, 100_000]]
    limits = rng.choice([np.nan, -20, -1, 0, 0.5, 20], len(lists))
    counts = Ragged(starts_of(list(map(len, lists))), np.concatenate(lists)).count_below(limits)
    assert counts.tolist() == [(values < limit).sum() for values, limit in zip(lists, limits, strict=True)]
