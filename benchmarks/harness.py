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


@dataclass
class Contender:
    """`prepare()` is a context manager, not timed, that gives `job`.

    ``job(tick)`` is timed. It may call ``tick(share_done)`` after each round, so that a hopeless run ends early. It
    returns None, or a function, not timed, that gives a dict with the "loss" and, if wanted, a "note".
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
        return f"failed: {self.error}" if self.error else f"stopped: on course to take over {self.slower_than:.3g} s"


def is_as_accurate(loss, reference):
    return loss is None or reference is None or loss <= reference + LOSS_TOLERANCE * abs(reference)


def fastest_peer(outcomes):
    """The name of the fastest peer whose loss is within the tolerance of the best peer's, or None."""
    finished = {name: outcome for name, outcome in outcomes.items() if outcome.seconds and not outcome.is_ours}
    best = min((outcome.loss for outcome in finished.values() if outcome.loss is not None), default=None)
    eligible = [name for name, outcome in finished.items() if is_as_accurate(outcome.loss, best)]
    return min(eligible, key=lambda name: finished[name].median, default=None)


def race(contenders, repeats=3, margin=1.5, repeat_seconds=20, measure=None):
    """Run the contenders in turn, likeliest winner first, and return each one's Outcome by name.

    A peer is stopped, and not repeated, when it needs more than `margin` times the fastest accurate peer's time.
    No repeat starts that would take the repeats past `repeat_seconds` in all.
    ``measure(contender, limit)`` makes one run, by default in a fork.
    """
    outcomes, costs, measure = {}, {}, measure or measure_in_fork

    def fastest():
        name = fastest_peer(outcomes)
        return outcomes[name].median if name else math.inf

    def run(contender, limit=math.inf):
        start = time.perf_counter()
        outcome = measure(contender, limit)
        costs[contender.name] = time.perf_counter() - start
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
    affordable = repeat_seconds / max(sum(costs[c.name] for c in close), 1e-3)
    for contender in close * int(min(repeats - 1, affordable)):
        outcomes[contender.name].seconds += run(contender).seconds
    return outcomes


def measure_in_fork(contender, limit=math.inf):
    """One run, stopped if its timed part takes more than `limit` seconds."""
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    child = context.Process(target=_run, args=(contender, limit, sender))
    child.start()
    sender.close()
    try:
        return _await_outcome(receiver, child.pid, limit, contender.is_ours)
    except EOFError:
        return Outcome(contender.is_ours, error="the process died")
    finally:
        for process in _family(child.pid):
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        child.join()
        receiver.close()


def _await_outcome(receiver, pid, limit, is_ours):
    while receiver.poll(_PREPARATION_SECONDS):
        message = receiver.recv()
        if isinstance(message, Outcome):
            return message
        before = message  # The timed part has started.
        ending = receiver.recv() if receiver.poll(None if limit == math.inf else limit) else "too slow"
        if ending == "too slow":
            return Outcome(slower_than=limit, peak_bytes=peak_growth(before, pid))
        if isinstance(ending, Outcome):
            return ending
    return Outcome(is_ours, error="it hung outside the timed part")


def _run(contender, limit, sender):
    gc.freeze()  # Else collections would copy every inherited page that holds an object.
    try:
        with contender.prepare() as job:
            while True:
                before = reset_peaks()
                with event.install_recorder("numba:compile") as compilations:
                    sender.send(before)
                    start = time.perf_counter()
                    score = job(_pace_keeper(start, limit, sender))
                    seconds = time.perf_counter() - start
                    sender.send("finished")
                if not compilations.buffer:  # Else the warm-up missed a kernel, and the time includes compiling it.
                    break
            outcome = Outcome(contender.is_ours, [seconds], peak_growth(before), **(score() if score else {}))
    except Exception as error:
        outcome = Outcome(contender.is_ours, error=describe_error(error))
    sender.send(outcome)


def describe_error(error):
    return " ".join(f"{type(error).__name__}: {error}".split())[:300]


def _pace_keeper(start, limit, sender):
    """A `tick` that gives up once a tenth of the work is done and the latest pace cannot meet the limit."""
    history = []

    def tick(share_done):
        elapsed = time.perf_counter() - start
        history.append((elapsed, share_done))
        if elapsed > 1 and share_done >= 0.1 and len(history) > 4:
            earlier, earlier_share = history[-5]
            if elapsed + (1 - share_done) * (elapsed - earlier) / (share_done - earlier_share) > limit:
                sender.send("too slow")

    return tick


def reset_peaks():
    """Start measuring the peak memory of this process and its descendants. Pass the result to `peak_growth`."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)  # Else memory that was freed but kept would hide growth.
    family = _family()
    for process in family:
        Path(f"/proc/{process.pid}/clear_refs").write_text("5")
    return {process.pid: _high_water(process.pid) for process in family}


def peak_growth(before, pid=None):
    """The bytes by which each process has grown at most, added up."""
    return sum(_high_water(process.pid) - before.get(process.pid, 0) for process in _family(pid))


def _family(pid=None):
    root = psutil.Process(pid)
    return [root, *root.children(recursive=True)]


def _high_water(pid):
    found = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())
    return int(found[1]) * 1024 if found else 0
