"""The work queue, with many more threads than cores, so that any of them is descheduled at any point."""

import os

import numpy as np
import pytest

from daskboost.runtime.intrinsics import atomic_add
from daskboost.runtime.jit import kernel
from daskboost.runtime.threads import run_in_threads
from daskboost.runtime.work_queue import (
    abandon,
    claim,
    close,
    finish_item,
    new_queue,
    publish,
    wait_for_items,
    wait_for_phase,
)

MANY = 16 * os.cpu_count()


@kernel
def work(thread, n_threads, queue, sizes, current, done, seen_by_leader, failing_item):
    """Each item adds its phase's number to its own counter, and the leader sums the counters after each phase."""
    phase = n_seen = 0
    while True:
        item, n_seen = claim(queue, thread, n_threads, n_seen)
        if item >= 0:
            if item == failing_item and thread:
                raise ValueError("an item failed")
            for _ in range(300):
                atomic_add(current, 1, 1)
            done[item] += current[0]
            finish_item(queue)
            continue
        n_seen = 0
        if thread:
            phase = wait_for_phase(queue, phase)
            if phase < 0:
                return
            continue
        if not wait_for_items(queue):
            return
        for item in range(len(done)):
            seen_by_leader[current[0]] += done[item]
            done[item] = 0
        if current[0] == len(sizes):
            close(queue)
            return
        current[0] += 1
        publish(queue, sizes[current[0] - 1])


def run(sizes, n_threads, n_present, failing_item=-1):
    queue, current, done = new_queue(sizes.max()), np.zeros(2, np.int64), np.zeros(sizes.max(), np.int64)
    seen_by_leader = np.zeros(len(sizes) + 1, np.int64)

    def join(thread):
        try:
            work(thread, n_threads, queue, sizes, current, done, seen_by_leader, failing_item)
        except ValueError:
            abandon(queue)
            raise

    run_in_threads(join, range(n_present), n_present)
    return seen_by_leader[1:], current[1]


@pytest.mark.parametrize(("n_threads", "n_present"), [(1, 1), (2, 2), (MANY, MANY), (MANY, 1), (MANY, 3)])
def test_each_item_is_done_once_in_its_own_phase_whoever_turns_up(n_threads, n_present):
    sizes = np.random.default_rng(n_threads).choice([0, 1, 2, 7, 100], 3000)
    seen_by_leader, n_additions = run(sizes, n_threads, n_present)
    np.testing.assert_array_equal(seen_by_leader, sizes * np.arange(1, len(sizes) + 1))
    assert n_additions == 300 * sizes.sum()


def test_an_error_in_one_thread_ends_them_all():
    with pytest.raises(ValueError, match="an item failed"):
        run(np.full(100_000, 50), MANY, MANY, failing_item=25)
