"""Histograms are packed for the wire without loss, and into few bytes."""

import copy
import pickle

import numpy as np
import pytest
import scipy.sparse

import daskboost
from daskboost.growth.parallel.histogram_steps import BuildDense, BuildSparse
from daskboost.histograms.fixed_point import NARROW, WIDE, FixedPoint
from daskboost.histograms.packing import add_packed, pack_bins, pack_gaps, unpack_gaps
from daskboost.runners.context import FitContext
from daskboost.runners.threads import ThreadRunner
from daskboost.shards.step import StepContext


def scale_of(lanes, count_bits=21):
    return FixedPoint(1.0, 1.0, 0.0, count_bits, 0, lanes)


def bins_of(gradient, hessian, count, weight, scale):
    """Return int64 (..., lanes), with zeros where the count is."""
    narrow = gradient, (hessian << scale.count_bits) + count
    return (
        np.stack(narrow if scale.lanes == NARROW else (gradient, hessian, count, weight), -1) * (count != 0)[..., None]
    )


def random_bins(rng, shape, scale):
    def signed(most_bits):
        limit = 2 ** int(
            rng.choice([rng.integers(12), rng.integers(most_bits + 1), most_bits]).clip(0, most_bits).item()
        )
        if rng.random() < 0.2:
            return rng.choice([-limit, 0, limit - 1], shape)
        return rng.integers(-limit, limit, shape) * (rng.random() < 0.9)

    is_narrow = scale.lanes == NARROW
    count = signed(scale.count_bits - 1 if is_narrow else 62) % 2 ** (scale.count_bits if is_narrow else 62)
    count = rng.choice([count, abs(signed(scale.count_bits - 1))]) * (rng.random(shape) < rng.choice([0.02, 0.7, 1, 1]))
    return bins_of(signed(63), signed(63 - scale.count_bits if is_narrow else 63), count, signed(63), scale)


@pytest.mark.parametrize("lanes", [NARROW, WIDE])
def test_any_bins_are_added_exactly_to_any_place(lanes):
    rng = np.random.default_rng(0)
    for _ in range(1500):
        scale = scale_of(lanes, int(rng.integers(1, 32)))
        n_nodes, n_bins = int(rng.integers(4)), int(rng.choice([0, 1, 63, 64, 65, rng.integers(300)]))
        start, place, spare = rng.integers(70, size=3).tolist()
        sent = random_bins(rng, (n_nodes, start + n_bins + spare), scale)
        target = rng.integers(-(2**62), 2**62, (n_nodes, place + n_bins + spare, len(lanes)))
        expected = target.copy()
        expected[:, place : place + n_bins] += sent[:, start : start + n_bins]

        packed = pack_bins(sent.reshape(n_nodes, sent.shape[1] * len(lanes)), start, start + n_bins, scale)
        unaligned = np.concatenate([np.zeros(spare, np.uint8), packed])[spare:]
        add_packed(unaligned, target.reshape(n_nodes, target.shape[1] * len(lanes)), place, place + n_bins, scale)
        np.testing.assert_array_equal(target, expected)


@pytest.mark.parametrize("lanes", [NARROW, WIDE])
def test_large_histograms_give_the_same_bytes_and_sums_on_any_threads(lanes):
    rng, scale = np.random.default_rng(1), scale_of(lanes)
    sent = np.stack([random_bins(rng, (60_001,), scale).reshape(-1) for _ in range(7)])
    packed = pack_bins(sent, 0, 60_001, scale, n_threads=3)
    np.testing.assert_array_equal(packed, pack_bins(sent, 0, 60_001, scale))
    total = np.zeros_like(sent)
    add_packed(packed, total, 0, 60_001, scale, n_threads=2)
    np.testing.assert_array_equal(total, sent)


@pytest.mark.parametrize("lanes", [NARROW, WIDE])
@pytest.mark.parametrize(
    ("n_rows", "has_constant_hessian", "most_bytes"), [(20_000, False, 5.5), (20_000, True, 3.3), (10, False, 0.5)]
)
def test_a_bin_takes_the_bytes_that_its_count_needs(lanes, n_rows, has_constant_hessian, most_bytes):
    rng, scale = np.random.default_rng(2), scale_of(lanes)
    chances = rng.beta(2, 2, n_rows)
    gradients = np.rint((chances - (rng.random(n_rows) < chances)) * 2**14)
    hessians = np.ones(n_rows) if has_constant_hessian else np.rint(chances * (1 - chances) * 2**15)
    codes = rng.integers(256, size=(20, n_rows)) + 256 * np.arange(20)[:, None]
    sums = [
        np.bincount(codes.ravel(), np.tile(values, 20), 20 * 256).astype(np.int64)
        for values in (gradients, hessians, np.ones(n_rows), np.zeros(n_rows))
    ]
    assert len(pack_bins(bins_of(*sums, scale).reshape(1, -1), 0, 20 * 256, scale)) <= most_bytes * 20 * 256


def test_bin_numbers_are_restored_and_close_ones_take_a_byte():
    rng = np.random.default_rng(3)
    close = np.cumsum(rng.integers(1, 128, 1000)).astype(np.uint32)
    assert len(pack_gaps(close)) == len(close)
    for bins in (close[:0], np.tile(close, 3), rng.integers(2**32, size=1000, dtype=np.uint32)):
        restored = np.empty_like(bins)
        unpack_gaps(pack_gaps(bins), restored)
        np.testing.assert_array_equal(restored, bins)


@pytest.mark.parametrize("is_sparse", [False, True])
def test_merging_takes_exported_and_unexported_results_alike(is_sparse, monkeypatch):
    rng = np.random.default_rng(4)
    X = rng.random((3000, 30)) * (rng.random((3000, 30)) < 0.1)
    y = X[:, :10].sum(axis=1) + rng.normal(0, 0.1, len(X))
    X = scipy.sparse.csr_array(X) if is_sparse else X
    expected = daskboost.train(X, y, n_estimators=3).to_bytes()
    run_whole, merged = ThreadRunner.run, []

    def exported(step, result):
        return pickle.loads(pickle.dumps(step.export(step.export(result)))) if rng.random() < 0.5 else result

    def run(runner, step):
        if not isinstance(step, BuildDense | BuildSparse):
            return run_whole(runner, step)
        contexts = [StepContext(runner.store, [rows], runner.context.journal, {}, 1) for rows in runner.store.shards]
        results = [exported(step, step.run(context)) for context in contexts]
        before = copy.deepcopy(results)
        total = step.merge(results)
        np.testing.assert_equal(results, before)
        merged.append(len(results))
        return exported(step, total)

    monkeypatch.setattr(ThreadRunner, "run", run)
    monkeypatch.setattr(ThreadRunner, "in_memory_shards", lambda runner, start: [])
    monkeypatch.setattr(FitContext, "useful_slots", lambda *_: 3)
    assert daskboost.train(X, y, n_estimators=3, n_jobs=3).to_bytes() == expected
    assert min(merged) > 1
