import numpy as np
import pytest

from daskboost.data.block import BinLayout, Block
from daskboost.growth.precision import FULL_PRECISION, UNITLESS, choose_scales
from daskboost.histograms.dense import ColumnSelection, build_dense, tile_of_thread
from daskboost.histograms.fixed_point import pack_rows
from daskboost.runtime.jit import kernel
from daskboost.shards.partition import SPLIT, Splits
from daskboost.shards.row_state import RowState, ShardLayout
from daskboost.shards.steps import GradientStats

pack = kernel(pack_rows.py_func)


@kernel
def build(shards, code_type, node, selection, scale, clear, tile, histogram):
    build_dense(shards, code_type, node, selection, scale, clear, tile, histogram)


FORMATS = {  # n_rows claimed, least denominator, bounded gradients, constant hessian
    "packed": (100_000, 2.0, True, False),
    "packed into wide": (2**30, 2.0, True, False),
    "count as hessian": (100_000, 2.0, False, True),
    "narrow": (100_000, 2.0, False, False),
    "wide": (2**26, 1e-9, False, False),
}


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
@pytest.mark.parametrize("columns", [np.arange(41), np.array([1, 4, 5, 17, 30, 40])])
@pytest.mark.parametrize("form", FORMATS)
@pytest.mark.parametrize("n_shards", [1, 3])  # The same rows each time, so that words fill up across shards.
def test_histograms_match_bincount(form, columns, dtype, n_shards):
    rng = np.random.default_rng(0)
    n_claimed, denominator, bounded, constant = FORMATS[form]
    n, sizes = 12_000, rng.integers(2, 257 if dtype == np.uint8 else 3000, 41)
    sizes[4] = 1  # Every row in one cell, with gradients at the bound below: packed words must not overflow.
    codes = rng.integers(0, sizes, (n, 41)).astype(dtype)
    gradients = np.stack([rng.uniform(-1, 1, n), np.full(n, 0.25) if constant else rng.uniform(0, 0.25, n)], 1)
    gradients[:5000] = -1.0, 0.25
    gradients = gradients.astype(np.float32)[None]
    [scale] = choose_scales(
        [GradientStats(1.0, 0.25, gradients[0, :, 1].min().item(), n_claimed)],
        denominator,
        UNITLESS if bounded else FULL_PRECISION,
        0.0,
    )
    ranges, places = np.array([[0, 4095], [4095, 11_950], [11_950, n], [n, n]]), np.cumsum([0, *sizes[columns]])
    lanes = len(scale.lanes)
    out = np.zeros((4, (places[-1] + 1) * lanes), np.int64)

    layout = BinLayout(np.cumsum([0, *sizes]), np.zeros(41, bool), np.ones(41, int))
    block, shard_layout = Block(0, codes, np.zeros(n), None, None, None), ShardLayout(layout, 1, 0)
    shard = RowState(shard_layout.arrays_of(block, True, True, has_room=False), 0, 0, shard_layout)
    shard.arrays.gradients[:] = gradients
    if scale.packed_gradient_shift:
        pack(shard.arrays.gradients.reshape(1, -1).view(np.int64), 0, np.empty(0, np.uint32), scale)
    shard.start_partitions(0)
    shard.partition.reserve(Splits(np.zeros(2, SPLIT), None))
    shard.partition.ranges[:4] = ranges
    shards, selection = np.full(n_shards, shard.partition.address), ColumnSelection.of(layout.offsets, columns)
    for node in range(4):
        build(shards, codes[0, :0], node, selection, scale, True, tile_of_thread(), out[node])
    out, remainders = divmod(out, n_shards)
    assert not remainders.any() and not tile_of_thread().words.any()

    cells = out.reshape(4, -1, lanes)
    hessians, counts = divmod(cells[..., 1], 2**scale.count_bits) if lanes == 2 else (cells[..., 1], cells[..., 2])
    for node, (start, stop) in enumerate(ranges):
        bins = np.column_stack([codes[start:stop, columns] + places[:-1], np.full(stop - start, places[-1])]).ravel()
        g, h = (np.repeat(gradients[0, start:stop, lane], len(columns) + 1) for lane in range(2))
        np.testing.assert_array_equal(counts[node], np.bincount(bins, minlength=places[-1] + 1))
        for found, values, factor in [(cells[node, :, 0], g, scale[0]), (hessians[node], h, scale[1])]:
            error = found / factor - np.bincount(bins, values, places[-1] + 1)
            assert np.all(np.abs(error) <= 3 * np.sqrt(counts[node]) / factor + 1e-9)
