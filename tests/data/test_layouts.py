"""The same values give the same bins, blocks and fingerprint, however they are held and cut."""

import pickle

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import zarr

from daskboost.data.block import MAX_BLOCK_ROWS
from daskboost.data.inputs.chunks import is_lazy
from daskboost.data.inputs.map_rows import map_rows
from tests.data.helpers import assert_same, awkward_table, blocks_of, rows_of, streamed

N = 70_001  # More than are sampled.
X = awkward_table(N)
y = np.random.default_rng(1).normal(size=N)
weights = np.random.default_rng(2).integers(0, 4, N)
qid = np.sort(np.random.default_rng(3).integers(0, 300, N))


@pytest.fixture(autouse=True)
def small_tasks(monkeypatch):
    """Several pieces per task and several levels of merging, without the data that would take."""
    monkeypatch.setattr("daskboost.data.binning.sketch._TASK_ENTRIES", 2**15)
    monkeypatch.setattr("daskboost.data.inputs.source._PIECE_ENTRIES", 2**16)


@pytest.fixture(scope="module")
def expected():
    return streamed(X, y, sample_weight=weights, n_jobs=1)


def unknown_sizes(array):
    lazy = da.from_array(array, chunks=9000)
    return lazy[da.ones(N, dtype=bool, chunks=9000)]


def in_zarr(**layout):
    return zarr.create_array({}, data=X, **layout)


def in_memmap(folder):
    np.save(folder / "X.npy", X)
    return np.load(folder / "X.npy", mmap_mode="r")


FORMS = {
    "float64": lambda _: X.astype(np.float64) + 0.0,
    "fortran": lambda _: np.asfortranarray(X),
    "strided": lambda _: np.repeat(X, 2, axis=1)[:, ::2],
    "reversed": lambda _: X[::-1].copy()[::-1],
    "big-endian": lambda _: X.astype(">f4"),
    "list": lambda _: X.tolist(),
    "object": lambda _: X.astype(object),
    "masked": lambda _: np.ma.masked_equal(np.where(np.isnan(X), 1e9, X), 1e9),
    "matrix": lambda _: X.view(np.matrix),
    "memmap": in_memmap,
    "frame": lambda _: pd.DataFrame(X),
    "coo": lambda _: scipy.sparse.coo_matrix(X),
    "csc": lambda _: scipy.sparse.csc_array(X),
    "one chunk": lambda _: da.from_array(X, chunks=-1),
    "tiny chunks": lambda _: da.from_array(X, chunks=(333, -1)),
    "column chunks": lambda _: da.from_array(X, chunks=(20_000, 4)),
    "empty chunks": lambda _: da.from_array(X, chunks=((0, 5, 0, 0, N - 5, 0), -1)),
    "unknown sizes": lambda _: unknown_sizes(X),
    "masked chunks": lambda _: da.ma.masked_equal(da.from_array(np.where(np.isnan(X), 1e9, X), chunks=900), 1e9),
    "sparse chunks": lambda _: da.from_array(X, chunks=(7000, 5)).map_blocks(scipy.sparse.csr_matrix),
    "dask frame": lambda _: dd.from_pandas(pd.DataFrame(X), npartitions=7),
    "zarr v2": lambda _: in_zarr(chunks=(9000, 3), zarr_format=2),
    "zarr v3": lambda _: in_zarr(),
    "zarr shards": lambda _: in_zarr(chunks=(5000, 13), shards=(20_000, 13)),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_x_gives_the_same(form, expected, tmp_path):
    assert_same(streamed(FORMS[form](tmp_path), y, sample_weight=weights, n_jobs=3), expected, n_slots=3)


@pytest.mark.parametrize("lazy_x", [False, True])
@pytest.mark.parametrize(
    "form",
    [
        lambda v: v[:, None],
        lambda v: v.tolist(),
        lambda v: pd.DataFrame({"v": v}).convert_dtypes(dtype_backend="pyarrow"),
        lambda v: da.from_array(v[:, None], chunks=1234),
        lambda v: dd.from_pandas(pd.Series(v), npartitions=3),
        lambda v: zarr.create_array({}, data=v),
        unknown_sizes,
    ],
)
def test_every_form_of_the_other_arguments_gives_the_same(form, lazy_x):
    others = {"sample_weight": weights, "base_margin": -y, "qid": qid}
    features = da.from_array(X[:, :2], chunks=8000) if lazy_x else X[:, :2]
    actual = streamed(features, form(y), **{name: form(values) for name, values in others.items()})
    assert_same(actual, streamed(X[:, :2], y, **others))


@pytest.mark.parametrize("dtype", [bool, np.uint8, np.int16, np.int64, np.uint64, np.float16, np.longdouble])
def test_every_dtype_gives_the_same(dtype):
    values = np.random.default_rng(0).integers(0, 100, (500, 3)).astype(dtype)
    assert_same(streamed(values), streamed(values.astype(np.float64)))


def test_repeated_and_unsorted_sparse_entries_are_summed_without_changing_the_input():
    matrix = scipy.sparse.csr_array(([1.0, 2, 3, 0], [1, 0, 1, 0], [0, 3, 4]), shape=(2, 2))
    assert_same(streamed(matrix), streamed(np.array([[2, 4], [0, 0]])))
    assert matrix.indices.tolist() == [1, 0, 1, 0]


def test_blocks_hold_the_targets_as_given():
    margin = np.column_stack([y, -y, 2 * y])
    dataset = streamed(da.from_array(X, chunks=5000), y, sample_weight=weights, base_margin=margin, qid=qid)
    rows = rows_of(dataset)
    np.testing.assert_equal([rows["weights"], rows["base_margin"]], [weights, margin.T])
    counted = y[weights > 0]
    np.testing.assert_array_equal(rows["labels"][weights > 0], counted)
    np.testing.assert_array_equal(rows["query_starts"], [*np.unique(qid, return_index=True)[1], N])
    assert dataset.summary == (counted.min(), counted.max(), False, 1, 3, True, True, 3, len(counted), (), False)


def test_the_fingerprint_notices_any_change():
    given = {"X": X[:99], "y": y[:99], "sample_weight": weights[:99] + 1.0, "base_margin": y[:99], "qid": np.arange(99)}
    fingerprints = {streamed(**given).fingerprint, streamed(**{name: v[::-1] for name, v in given.items()}).fingerprint}
    for name, values in given.items():
        changed = values.copy()
        changed.flat[0] = changed.flat[1] if name == "qid" else 1000
        fingerprints.add(streamed(**given | {name: changed}).fingerprint)
    assert len(fingerprints) == 7


@pytest.mark.parametrize("chunks", [None, -1, 100, 30_000])
@pytest.mark.parametrize("n_slots", [1, 7])
def test_parts_are_even_and_blocks_within_the_limit(chunks, n_slots):
    dataset = streamed(X if chunks is None else da.from_array(X, chunks=(chunks, -1)), y)
    sizes = [part.n_rows for part in dataset.parts(n_slots, 100_000)]
    assert len(sizes) >= n_slots and max(sizes) <= 1.25 * N / n_slots
    assert chunks is not None or len(sizes) % n_slots == 0
    blocks = blocks_of(dataset, n_slots, 100_000)
    assert max(block.nbytes for block in blocks) <= 100_000
    assert len(blocks) <= 2 * dataset.binned_bytes / 100_000 + n_slots


def test_only_a_single_query_makes_a_block_too_long():
    lengths = [10, MAX_BLOCK_ROWS + 1, *[1000] * 300]
    ids = np.repeat(np.arange(len(lengths)), lengths)
    blocks = blocks_of(streamed(da.zeros((len(ids), 1), chunks=50_000), qid=ids))
    assert all(block.n_rows <= MAX_BLOCK_ROWS or len(block.query_starts) == 2 for block in blocks)
    assert np.concatenate([np.diff(block.query_starts) for block in blocks]).tolist() == lengths


def test_a_part_carries_only_its_own_rows():
    part = streamed(X, y).parts(10, 2**30)[3]
    pickled = pickle.dumps(part.load)
    assert len(pickled) < X.nbytes / 6
    assert pickle.loads(pickled)()[0].checksum == part.load()[0].checksum


def counting(array, reads):
    return da.from_array(array, chunks=(10_000, -1)).map_blocks(lambda c: reads.append(1) or c, meta=array[:0])


@pytest.mark.usefixtures("reads_twice")
def test_the_source_is_read_twice_and_progress_counts_every_row():
    reads, progress = [], []
    data = counting(np.column_stack([X, y]), reads)
    blocks_of(streamed(data[:, :-1], data[:, -1], on_progress=progress.append))
    assert len(reads) == 2 * data.npartitions
    assert sum(progress) == N


@pytest.mark.usefixtures("reads_twice")
def test_a_source_that_changes_is_refused():
    noise = da.zeros((1000, 2), chunks=300).map_blocks(lambda chunk: np.random.default_rng().random(chunk.shape))
    with pytest.raises(ValueError, match="changed between two readings"):
        blocks_of(streamed(noise))


@pytest.mark.parametrize("form", ["column chunks", "empty chunks", "unknown sizes", "dask frame", "zarr v3"])
@pytest.mark.parametrize("other", [None, y, da.from_array(y, chunks=777), unknown_sizes(y)])
def test_map_rows_sees_whole_rows_beside_their_other_values(form, other):
    def add(scale, X, more=None):
        return scale * np.asarray(X)[:, [0, 3]] + (0 if more is None else more[:, None])

    lazy = FORMS[form](None)
    assert is_lazy(lazy) and not is_lazy(X)
    np.testing.assert_array_equal(
        map_rows(lazy, add, 2, {"more": other}, shape=(2,), dtype=float).compute(),
        add(2, X, None if other is None else y),
    )


def test_map_rows_computes_nothing_until_asked():
    reads = []
    map_rows(counting(X, reads), lambda _, X, y: y, None, {"y": y}, shape=(), dtype=float)
    assert not reads
