"""Sharing work items among threads that stay inside one kernel, at well under a microsecond an item.

A leader publishes a phase of items, and any thread may claim any of them. Nobody waits for a thread, only for items
that have been claimed, so the work ends whether the other threads come late, are descheduled or never come at all.
"""

import numpy as np

from daskboost.runtime.intrinsics import atomic_add, atomic_load, atomic_swap, pause, yield_processor
from daskboost.runtime.jit import helper

# Places in the queue, on separate cache lines. One flag for each item follows them.
_PHASE, _N_ITEMS, _N_UNFINISHED, _FLAGS = 0, 1, 16, 32
_CLOSED = -1
_SPINS_BEFORE_YIELDING, _SPINS_BEFORE_LEAVING = 500, 280_000  # A pause takes some 20 ns, and a yield some 300.


def new_queue(most_items: int) -> np.ndarray:
    return np.zeros(_FLAGS + most_items, np.int64)


def reopen(queue: np.ndarray) -> None:
    queue[_PHASE] = 0


def is_open(queue: np.ndarray) -> bool:
    return queue[_PHASE] != _CLOSED


def abandon(queue: np.ndarray) -> None:
    """Have all threads leave, since one has raised an error and its item will never be finished."""
    queue[_PHASE] = _CLOSED


@helper
def close(queue: np.ndarray) -> None:
    atomic_swap(queue, _PHASE, _CLOSED)


@helper
def publish(queue: np.ndarray, n_items: int) -> None:
    """Start a phase. Whatever describes its items must be written first, and read only after `claim`."""
    atomic_swap(queue, _N_ITEMS, n_items)
    atomic_swap(queue, _N_UNFINISHED, n_items)
    for item in range(n_items):
        atomic_swap(queue, _FLAGS + item, 1)
    atomic_add(queue, _PHASE, 1)


@helper
def claim(queue: np.ndarray, thread: int, n_threads: int, n_seen: int) -> tuple[int, int]:
    """Return an item or -1, and the next value of `n_seen`, which starts at 0 in each phase.

    Each thread starts in its own part of the items, so that it meets the same data as in earlier phases.
    """
    n_items = atomic_load(queue, _N_ITEMS)
    while n_seen < n_items:
        item = (n_items * thread // n_threads + n_seen) % n_items
        n_seen += 1
        if atomic_load(queue, _FLAGS + item) and atomic_swap(queue, _FLAGS + item, 0):
            return item, n_seen
    return -1, n_seen


@helper
def finish_item(queue: np.ndarray) -> None:
    atomic_add(queue, _N_UNFINISHED, -1)


@helper
def _spin(n_spins: int) -> None:
    if n_spins < _SPINS_BEFORE_YIELDING:
        pause()
    else:
        yield_processor()


@helper
def wait_for_items(queue: np.ndarray) -> bool:
    """Wait until the phase's items are finished. Returns False if the queue is abandoned first."""
    n_spins = np.int64(0)
    while atomic_load(queue, _N_UNFINISHED):
        if atomic_load(queue, _PHASE) == _CLOSED:
            return False
        _spin(n_spins)
        n_spins += 1
    return True


@helper
def wait_for_phase(queue: np.ndarray, seen: int) -> int:
    """Return the number of a phase after `seen`. It is negative if the queue is closed, or nothing comes for long."""
    for n_spins in range(_SPINS_BEFORE_LEAVING):
        phase = atomic_load(queue, _PHASE)
        if phase != seen:
            return phase
        _spin(n_spins)
    return _CLOSED
