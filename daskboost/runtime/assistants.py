"""Processes that compile on a fit's other cores, since Numba compiles on one thread.

They only fill the cache on disk, whose locks keep two processes from compiling the same thing. Nothing depends on them:
a fit compiles for itself whatever it does not find there.
"""

import contextlib
import os
import pickle
import queue
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numba

_SERVE = f"from {__name__} import serve; serve()"

Job = Callable[[], Any]  # It can be pickled.


class _Assistants:
    """Processes that take jobs in turn. One is started for each job, until there are ``most()``."""

    def __init__(self, most: Callable[[], int]) -> None:
        self._most = most
        self._jobs: queue.SimpleQueue[Job | None] = queue.SimpleQueue()
        self._started: list[tuple[subprocess.Popen, threading.Thread]] = []
        self._lock = threading.Lock()

    def take(self, job: Job) -> None:
        self._jobs.put(job)
        with self._lock, contextlib.suppress(OSError):  # There may be no room for another process.
            if len(self._started) < self._most():
                process = _start()
                feeder = threading.Thread(target=self._feed, args=(process,), name="daskboost-assistant", daemon=True)
                self._started.append((process, feeder))
                feeder.start()

    def _feed(self, process: Any) -> None:
        """Pass on a job whenever the assistant says that it is idle."""
        with contextlib.suppress(OSError), process:  # It may end at any time.
            while process.stdout.read(1) and (job := self._jobs.get()):
                process.stdin.write(pickle.dumps(job))
                process.stdin.flush()

    def dismiss(self) -> None:
        with self._lock:
            self._most = lambda: 0
        for process, _ in self._started:
            process.kill()
            self._jobs.put(None)
        for _, feeder in self._started:
            feeder.join()


_on_call: list[_Assistants] = []  # Those of each fit in progress. Only the first are used.


@contextlib.contextmanager
def assistants(most: Callable[[], int]) -> Iterator[None]:
    """Allow assistants until the block ends. `most` is asked how many only when there is something to compile."""
    _on_call.append(own := _Assistants(most))
    try:
        yield
    finally:
        _on_call.remove(own)
        own.dismiss()


def offer(job: Job) -> None:
    """Have an assistant run a job, if any is allowed."""
    # In a frozen or embedding application, sys.executable would start that application again.
    if Path(sys.executable or "").name.lower().startswith("python") and not getattr(sys, "frozen", False):
        for first in _on_call[:1]:
            first.take(job)


def _start() -> subprocess.Popen:
    cache = numba.config.CACHE_DIR  # type: ignore[attr-defined]
    return subprocess.Popen(
        [sys.executable, "-P", "-c", _SERVE],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path)), "NUMBA_CACHE_DIR": cache},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
    )


def serve() -> None:
    """Be an assistant, until it is killed or its input ends."""
    sys.stdout = sys.stderr
    while os.write(1, b"."):
        pickle.load(sys.stdin.buffer)()
