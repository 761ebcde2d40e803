"""A process-wide pool of threads, for steps so short that `concurrent.futures` would cost as much as the work."""

import _thread
import contextlib
import functools
import os
import sys
import threading
from collections.abc import Callable, Sequence
from typing import Any

import dask.config
import psutil
from dask.system import CPU_COUNT

from daskboost.runtime.dask_internals import current_worker, forget_thread_pools


def resolve_threads(n_jobs: int | None, n_available: int = 0) -> int:
    """Return the threads to use in this process. A negative `n_jobs` counts back from those that are available.

    By default those are the cores, or one in a Dask task, since other tasks have the rest.
    """
    if n_jobs is not None and n_jobs > 0:
        return n_jobs
    if not n_available:
        n_available = 1 if current_worker() is not None else min(CPU_COUNT, _openmp_limit() or CPU_COUNT)
    return max(n_available + 1 + (n_jobs or -1), 1)


def _openmp_limit() -> int:
    """OMP_NUM_THREADS, by which joblib and batch systems give a process its share of the cores. 0 if it is not set."""
    stated = os.environ.get("OMP_NUM_THREADS", "")
    if stated and "distributed.nanny" in sys.modules:
        # A LocalCluster sets these variables for its workers, and leaves them set in the process that started it.
        for_workers = dask.config.get("distributed.nanny.pre-spawn-environ", {})
        if all(os.environ.get(name) == str(value) for name, value in for_workers.items() if value is not None):
            stated = _environment_at_start().get("OMP_NUM_THREADS", "")
    outermost = stated.partition(",")[0].strip()  # It may list a number for each level of nesting.
    return int(outermost) if outermost.isdecimal() else 0


@functools.cache
def _environment_at_start() -> dict[str, str]:
    return psutil.Process().environ()


class _PoolThread:
    """A thread that sleeps on a bare lock between jobs: a hand-over and back takes under 20 microseconds."""

    def __init__(self) -> None:
        self._started, self._finished = threading.Lock(), threading.Lock()
        self._started.acquire()
        self._finished.acquire()
        self._job: list[Callable[[], None]] = []
        self._is_new, self._is_dismissed = True, False
        self._thread = threading.Thread(target=self._serve, name="daskboost", daemon=True)

    def _serve(self) -> None:
        while not self._is_dismissed and self._started.acquire() and not self._is_dismissed:
            self._job.pop()()
            self._finished.release()

    def start(self, job: Callable[[], None]) -> None:
        self._job.append(job)
        self._started.release()
        if self._is_new:
            self._is_new = False
            # An interrupt inside Thread.start can corrupt its locks, and only the main thread is ever interrupted.
            _thread.start_new_thread(self._thread.start, ())

    def wait(self) -> None:
        if self._started.acquire(blocking=False):  # It has not woken yet, and the work is done: call it off.
            self._job.pop()
        else:
            self._finished.acquire()

    def dismiss(self) -> None:
        """Have the thread end after its present job. This is safe wherever `start` or `wait` was interrupted."""
        self._is_dismissed = True
        with contextlib.suppress(RuntimeError):  # It is released already.
            self._started.release()

    def join(self) -> None:
        if self._thread.is_alive():
            self._thread.join()


_idle: list[_PoolThread] = []


def _forget_threads() -> None:
    """Threads do not survive a fork. zarr and fsspec renew theirs, but Dask does not."""
    _idle.clear()
    forget_thread_pools()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_threads)


def _borrow(borrowed: list[_PoolThread], count: int) -> None:
    """Fill a list. Idle threads move to it within one call, so that an interrupt cannot lose one on the way."""
    try:
        borrowed.extend(map(_idle.pop, [-1] * count))
    except IndexError:
        borrowed.extend(_PoolThread() for _ in range(count - len(borrowed)))


def run_in_threads(function: Callable[[Any], Any], items: Sequence[Any], n_threads: int) -> list[Any]:
    """``[function(item) for item in items]`` on up to `n_threads` threads, the caller's among them.

    Items start in order. After an error no more are started, and it is raised once the others have ended.
    """
    n_threads = min(n_threads, len(items))
    if n_threads <= 1:
        return [function(item) for item in items]
    results: list[Any] = [None] * len(items)
    errors: list[BaseException] = []
    positions = iter(range(len(items)))

    def work() -> None:
        try:
            for position in positions:
                if errors:
                    break
                results[position] = function(items[position])
        except BaseException as error:
            errors.append(error)

    borrowed: list[_PoolThread] = []
    try:
        _borrow(borrowed, n_threads - 1)
        for thread in borrowed:
            thread.start(work)
        work()
        for thread in borrowed:
            thread.wait()
    except BaseException as error:  # Ctrl-C, at a point that leaves their locks in an unknown state.
        errors.append(error)
        for thread in borrowed:
            thread.dismiss()
        for thread in borrowed:
            thread.join()
        raise
    _idle.extend(borrowed)
    if errors:
        raise errors[0]
    return results
