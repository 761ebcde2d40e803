import itertools
from collections import Counter

import numpy as np
import pytest

from daskboost.runners.cluster.peers import stages_of
from daskboost.runners.cluster.placement import balance_rows, balance_voters, tiling
from daskboost.shards.step import Rank
from daskboost.shards.store import RowRange, voter_of


def cut(row_range, row):
    assert row_range.start < row < row_range.stop
    return [row_range._replace(stop=row), row_range._replace(start=row)]


def random_layout(seed):
    rng = np.random.default_rng(seed)
    threads = {f"w{i}": int(rng.integers(1, 5)) for i in range(rng.integers(1, 9))}
    ends = np.cumsum([0, *rng.integers(1000, 200_000, rng.integers(1, 30))]).tolist()
    holders = list(threads)[: rng.integers(1, len(threads) + 1)]
    return {RowRange(0, *pair): str(rng.choice(holders)) for pair in itertools.pairwise(ends)}, threads, ends


@pytest.mark.parametrize("seed", range(40))
def test_rows_are_shared_by_threads_and_then_stay_put(seed):
    owners, threads, ends = random_layout(seed)
    balanced = balance_rows(owners, threads, cut)

    row_ranges = sorted(balanced)
    assert [row_range.start for row_range in row_ranges] + [ends[-1]] == [0] + [
        row_range.stop for row_range in row_ranges
    ]
    for address, n_threads in threads.items():
        n_rows = sum(row_range.n_rows for row_range in row_ranges if balanced[row_range] == address)
        assert 0 < n_rows / n_threads <= 1.05 * ends[-1] / sum(threads.values())
    assert balance_rows(balanced, threads, cut) == balanced


def test_a_shard_that_cannot_be_cut_stays_whole():
    owners = {RowRange(0, 0, 1000): "a"}
    assert balance_rows(owners, {"a": 1, "b": 1}, lambda row_range, row: [row_range]) == owners


@pytest.mark.parametrize("seed", range(20))
def test_each_voter_has_one_worker_and_each_worker_its_share(seed):
    owners, threads, ends = random_layout(seed)
    edges = ends[2:-1:2]
    homes = {
        (voter_of(row_range, edges), address) for row_range, address in balance_voters(owners, threads, edges).items()
    }

    assert sorted(voter for voter, _ in homes) == list(range(len(edges) + 1))
    for address, n_voters in Counter(address for _, address in homes).items():
        assert n_voters <= len(homes) * threads[address] / sum(threads.values()) + threads[address]


def test_overlapping_shards_cover_a_part_once_and_keep_their_state():
    whole, head, tail = RowRange(0, 10, 30), RowRange(0, 10, 20), RowRange(0, 20, 30)
    held = sorted([RowRange(0, 0, 10), whole, head, tail, RowRange(1, 10, 30)])
    assert tiling(whole, held, {head}) == [head, tail]
    assert tiling(whole, held, {whole}) == [whole]
    assert tiling(whole, [head, whole], {head}) == [whole]
    assert tiling(whole, [head], {head}) is None


@pytest.mark.parametrize("n_workers", [1, 2, 3, 5, 7, 16, 21, 64, 100])
def test_the_stages_of_a_reduce_scatter_count_each_worker_once_and_send_less_than_one_copy(n_workers):
    plans = [stages_of(Rank(number, n_workers)) for number in range(n_workers)]
    sums = np.eye(n_workers, dtype=int)[:, None, :].repeat(n_workers, axis=1)  # By holder, share and contributor.
    sent, received = np.zeros((2, n_workers), int)
    for depth in range(max(map(len, plans))):
        stages = {number: plan[depth] for number, plan in enumerate(plans) if depth < len(plan)}
        pairs = [(number, target) for number, stage in stages.items() for target in stage.targets]
        assert sorted(pairs) == sorted((source, number) for number, stage in stages.items() for source in stage.sources)
        for number, target in pairs:
            shares = stages[number].targets[target]
            assert shares == stages[target].kept
            sums[target, shares] += sums[number, shares]
            sent[number], received[target] = sent[number] + len(shares), received[target] + len(shares)
    assert (sums[range(n_workers), range(n_workers)] == 1).all()
    assert (sent == n_workers - 1).all()
    assert received.max() <= 1.5 * n_workers
