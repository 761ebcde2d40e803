"""A process-wide pool of threads, for steps so short that `concurrent.futures` would cost as much as the work."""

import os
import sys
import threading
from collections.abc import Callable, Sequence
from typing import Any

from dask.system import CPU_COUNT


def resolve_threads(n_jobs: int | None) -> int:
    """The threads to use in this process. Inside a Dask task that is one, since its neighbours have the others."""
    if n_jobs is not None and n_jobs > 0:
        return n_jobs
    worker = sys.modules.get("distributed.worker")
    return 1 if worker and hasattr(worker.thread_state, "execution_state") else CPU_COUNT


class _Assistant:
    """A thread that sleeps on a bare lock between jobs: a hand-over and back takes under 20 microseconds."""

    def __init__(self) -> None:
        self._started, self._finished = threading.Lock(), threading.Lock()
        self._started.acquire()
        self._finished.acquire()
        self._job: list[Callable[[], None]] = []
        threading.Thread(target=self._serve, name="daskboost", daemon=True).start()

    def _serve(self) -> None:
        while self._started.acquire():
            self._job.pop()()
            self._finished.release()

    def start(self, job: Callable[[], None]) -> None:
        self._job.append(job)
        self._started.release()

    def wait(self) -> None:
        if self._started.acquire(blocking=False):  # It has not woken yet, and the work is done: call it off.
            self._job.pop()
        else:
            self._finished.acquire()


_idle: list[_Assistant] = []
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_idle.clear)  # Threads do not survive a fork.


def _borrow() -> _Assistant:
    try:
        return _idle.pop()
    except IndexError:
        return _Assistant()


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

    assistants = [_borrow() for _ in range(n_threads - 1)]
    for assistant in assistants:
        assistant.start(work)
    work()
    for assistant in assistants:
        assistant.wait()
        _idle.append(assistant)
    if errors:
        raise errors[0]
    return results
