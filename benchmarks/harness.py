"""Time contenders against each other, each run in a fresh fork of this process. Linux only.

A fork inherits the imports and the data, so it starts at once, can be stopped at any moment, and has its own peak
memory. OpenMP and TBB do not survive a fork: import the peers here, but run them only inside a contender.
"""

import contextlib
import ctypes
import gc
import math
import multiprocessing
import re
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import psutil
from numba.core import event

LOSS_TOLERANCE = 0.005
_PREPARATION_SECONDS = 600
_COMPILED = "it compiled a kernel"


@dataclass
class Contender:
    """`prepare()` is a context manager, not timed, that gives `job`.

    ``job()`` is timed. It returns None, or a function, not timed, that gives a dict with the "loss" and, if wanted, a
    "note".
    """

    name: str
    prepare: Callable
    is_ours: bool = False
    once: bool = False


@dataclass
class Outcome:
    """One contender's runs. A stopped run has no time, only `slower_than`, its limit, and the peak so far."""

    is_ours: bool = False
    seconds: list = field(default_factory=list)
    peak_bytes: int | None = None
    loss: float | None = None
    note: str = ""
    slower_than: float | None = None
    error: str = ""

    @property
    def median(self):
        return statistics.median(self.seconds)

    def __str__(self):
        if self.seconds:
            loss = "" if self.loss is None else f"loss {self.loss:.5g}"
            return f"{self.median:8.3f} s {self.peak_bytes / 1e6:7.0f} MB  {loss}  {self.note}".rstrip()
        return f"failed: {self.error}" if self.error else f"stopped after {self.slower_than:.3g} s"


def is_as_accurate(loss, reference):
    return loss is None or reference is None or loss <= reference + LOSS_TOLERANCE * abs(reference)


def best_loss(outcomes):
    """The least loss among the peers, or None."""
    return min((own.loss for own in outcomes.values() if own.loss is not None and not own.is_ours), default=None)


def fastest_peer(outcomes):
    """The name of the fastest peer whose loss is within the tolerance of the best peer's, or None."""
    finished = {name: outcome for name, outcome in outcomes.items() if outcome.seconds and not outcome.is_ours}
    best = best_loss(outcomes)
    eligible = [name for name, outcome in finished.items() if is_as_accurate(outcome.loss, best)]
    return min(eligible, key=lambda name: finished[name].median, default=None)


def race(contenders, repeats=3, margin=1.2, measure=None):
    """Run the contenders in turn, likeliest winner first, and return each one's Outcome by name.

    A peer is stopped, and not repeated, once it has taken `margin` times the fastest accurate peer's time.
    ``measure(contender, limit)`` makes one run, by default in a fork.
    """
    outcomes, measure = {}, measure or measure_in_fork

    def fastest():
        name = fastest_peer(outcomes)
        return outcomes[name].median if name else math.inf

    def run(contender, limit=math.inf):
        outcome = measure(contender, limit)
        print(f"  {contender.name:28} {outcome}", flush=True)
        return outcome

    waiting = list(contenders)
    while waiting:
        contender = waiting.pop(0)
        outcomes[contender.name] = run(contender, math.inf if contender.is_ours else margin * fastest())
        if not waiting:  # A more accurate peer may have put out the one whose time stopped others.
            waiting = [c for c in contenders if (outcomes[c.name].slower_than or math.inf) < fastest()]
    finished = [c for c in contenders if outcomes[c.name].seconds and not c.once]
    close = [c for c in finished if c.is_ours or outcomes[c.name].median <= margin * fastest()]
    for contender in close * (repeats - 1):
        outcomes[contender.name].seconds += run(contender).seconds
    return outcomes


def measure_in_fork(contender, limit=math.inf):
    """One run, stopped if its timed part takes more than `limit` seconds."""
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    child = context.Process(target=_run, args=(contender, sender))
    child.start()
    sender.close()
    try:
        outcome = _await_outcome(receiver, child.pid, limit, contender.is_ours)
    except EOFError:
        return Outcome(contender.is_ours, error="the process died")
    finally:
        for process in _family(child.pid):
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        child.join()
        receiver.close()
    # The warm-up missed a kernel. Another fork finds it in the cache, and is otherwise as cold as a peer's.
    return measure_in_fork(contender, limit) if outcome.error == _COMPILED else outcome


def _await_outcome(receiver, pid, limit, is_ours):
    """The child sends its memory as the timed part starts, a word as it ends, and then its Outcome; or that early."""
    before = None
    for seconds in _PREPARATION_SECONDS, limit, _PREPARATION_SECONDS:
        if not receiver.poll(None if seconds == math.inf else seconds):
            break
        if isinstance(message := receiver.recv(), Outcome):
            return message
        before = None if message == "finished" else message
    if before is None:
        return Outcome(is_ours, error="it hung outside the timed part")
    return Outcome(slower_than=limit, peak_bytes=peak_growth(before, pid))


def _run(contender, sender):
    gc.freeze()  # Else collections would copy every inherited page that holds an object.
    try:
        with contender.prepare() as job:
            before = reset_peaks()
            with event.install_recorder("numba:compile") as compilations:
                sender.send(before)
                start = time.perf_counter()
                score = job()
                seconds = time.perf_counter() - start
                sender.send("finished")
            outcome = Outcome(contender.is_ours, [seconds], peak_growth(before), **(score() if score else {}))
            outcome.error = _COMPILED if compilations.buffer else ""
    except Exception as error:
        outcome = Outcome(contender.is_ours, error=describe_error(error))
    sender.send(outcome)


def describe_error(error):
    return " ".join(f"{type(error).__name__}: {error}".split())[:300]


def reset_peaks():
    """Start measuring the peak memory of this process and its descendants. Pass the result to `peak_growth`."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)  # Else memory that was freed but kept would hide growth.
    family = _family()
    for process in family:
        Path(f"/proc/{process.pid}/clear_refs").write_text("5")
    return {process.pid: high_water(process.pid) for process in family}


def peak_growth(before, pid=None):
    """The bytes by which each process has grown at most, added up."""
    return sum(high_water(process.pid) - before.get(process.pid, 0) for process in _family(pid))


def _family(pid=None):
    root = psutil.Process(pid)
    return [root, *root.children(recursive=True)]


def high_water(pid):
    """A process's peak resident bytes. Unlike ru_maxrss, it does not start from its parent's peak."""
    found = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())
    return int(found[1]) * 1024 if found else 0
