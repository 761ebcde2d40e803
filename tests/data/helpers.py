import dask
import numpy as np

from daskboost.data.block import SparseCodes, join_blocks
from daskboost.data.dataset import Dataset
from daskboost.options import Options


def streamed(X, y=None, *, client=None, **arguments):
    names = ("sample_weight", "base_margin", "qid", "reference", "initial", "on_progress")
    data = {name: arguments.pop(name) for name in names if name in arguments}
    y = np.zeros(np.shape(X)[0]) if y is None else y
    return Dataset.streamed(X, y, options=Options.checked(arguments), client=client, **data)


def blocks_of(dataset, n_slots=2, max_block_bytes=2**30):
    parts = dataset.parts(n_slots, max_block_bytes)
    loads = [part.load for part in parts]
    loaded = dask.compute(*loads, scheduler=dataset.client) if dataset.is_lazy else [load() for load in loads]
    row = 0
    for part, blocks in zip(parts, loaded, strict=True):
        assert part.first_row == row
        for block in blocks:
            assert block.first_row == row and block.n_rows > 0
            assert all(array.flags.c_contiguous for array in block.to_arrays().values())
            row += block.n_rows
        assert part.first_row + part.n_rows == row
    assert row == dataset.n_rows
    return [block for blocks in loaded for block in blocks]


def rows_of(dataset, **layout):
    """Every array of a dataset, with dense codes."""
    block = join_blocks(blocks_of(dataset, **layout))
    arrays = block.to_arrays()
    if isinstance(block.codes, SparseCodes):
        starts, bins = arrays.pop("starts"), arrays.pop("bins")
        offsets, _, absent_codes = dataset.binning.layout
        codes = np.tile(absent_codes, (block.n_rows, 1))
        columns = np.searchsorted(offsets, bins, "right") - 1
        assert (bins - offsets[columns] != absent_codes[columns]).all()
        codes[np.repeat(np.arange(block.n_rows), np.diff(starts)), columns] = bins - offsets[columns]
        arrays["codes"] = codes
    return arrays


def codes_of(X, **options):
    return rows_of(streamed(X, **options))["codes"]


def assert_same(actual, expected, **layout):
    assert actual.schema == expected.schema
    assert actual.summary == expected.summary
    np.testing.assert_array_equal(actual.binning.cuts.starts, expected.binning.cuts.starts)
    np.testing.assert_array_equal(actual.binning.cuts.values, expected.binning.cuts.values)
    np.testing.assert_equal(rows_of(actual, **layout), rows_of(expected))
    assert actual.fingerprint == expected.fingerprint


def awkward_table(n_rows, seed=0):
    """float32 columns of every distribution that binning treats differently."""
    rng = np.random.default_rng(seed)
    normal = rng.normal(size=n_rows)
    columns = [
        normal,
        np.arange(n_rows),
        rng.lognormal(0, 6, n_rows),
        rng.integers(-3, 4, n_rows),
        np.where(rng.random(n_rows) < 0.9, 0, normal),
        np.where(rng.random(n_rows) < 0.998, 0, normal),
        np.where(rng.random(n_rows) < 0.99, np.nan, normal),
        np.minimum(rng.geometric(0.03, n_rows), 254) - 1,
        rng.choice([-np.inf, -0.0, 0.0, 1, np.inf, np.nan], n_rows),
        np.arange(n_rows) == n_rows - 2,
        np.full(n_rows, 7),
        np.full(n_rows, np.nan),
        np.zeros(n_rows),
    ]
    return np.column_stack(columns).astype(np.float32)
