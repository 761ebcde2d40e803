"""How much memory training may hold in this process, under the limits of its machine, cgroup, ulimit and worker."""

import contextlib
import functools
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import psutil
from dask.utils import parse_bytes

from daskboost.runtime.dask_internals import current_worker, worker_memory_limit

_LIBRARY_BYTES = 300 * 2**20  # The interpreter, the libraries and Numba's compiler, once all are loaded.
_LEAST_BUDGET = 16 * 2**20
_BUDGET_PER_THREAD = 32 * 10**6
_USABLE_SHARE = 0.65  # Dask workers start to spill at 70% of their limit.

_PROCESS = Path("/proc/self")
# By the type of file system: cgroup v2, and then v1.
_LIMIT_FILES = {"cgroup2": ("memory.max", "memory.high"), "cgroup": ("memory.limit_in_bytes",)}
_TAKEN = "anon", "total_rss"  # The entry of memory.stat, in v2 or v1, that leaves out the file cache.


class Budget(NamedTuple):
    """One fit's memory in one process, and its division."""

    total: int
    ceiling: int | None  # The size of the whole process past which no more rows stay in RAM. None: no such check.
    favours_rows: bool = False  # Paging a sample would cost far more than the histograms that give way to it.

    @classmethod
    def of(cls, memory_limit: int | str | None, worker: Any = None, favours_rows: bool = False) -> Budget:
        """Return the stated limit, or else half of what the worker, job, container or machine has free.

        The other half is for raw chunks on their way to be binned, and for other fits.
        """
        if memory_limit is not None:
            return cls(parse_bytes(memory_limit), None, favours_rows)
        used = _process_bytes()
        limit = _process_limit(worker or current_worker(), used)
        return cls(max(_LEAST_BUDGET, free_bytes_under(limit, used) // 2), int(_USABLE_SHARE * limit), favours_rows)

    @property
    def row_bytes(self) -> int:
        """The bytes for shards that stay in RAM."""
        return (3 + self.favours_rows) * self.total // 8

    @property
    def pool_bytes(self) -> int:
        """The bytes for the histograms that this process caches."""
        return (2 - self.favours_rows) * self.total // 8

    def useful_threads(self, n_threads: int) -> int:
        """Return how many of these threads to boost with. Two are always allowed, so one can work while a disk is read.

        Each thread takes a share of the room for shards and for histograms. Smaller shares mean both more shards and
        more passes over them, so the work would grow with the square of the threads.
        """
        return min(n_threads, max(2, self.total // _BUDGET_PER_THREAD))

    def shard_bytes(self, n_threads: int) -> int:
        """Return the largest shard, given that each thread has one paged in."""
        return self.total // (8 * n_threads)

    def request_bytes(self, n_copies: int) -> int:
        """Return the largest result of a step, of which `n_copies` exist at once."""
        return self.total // (4 * n_copies)

    def process_has_room(self, n_bytes: int) -> bool:
        """Fits that start together count on the same free memory, so a default budget is checked as it is spent."""
        return self.ceiling is None or _process_bytes() + n_bytes <= self.ceiling


def memory_budget(memory_limit: int | str | None) -> int:
    """Return the bytes that training may hold in this process."""
    return Budget.of(memory_limit).total


def free_bytes() -> int:
    """Return how much more this process may hold now."""
    used = _process_bytes()
    return free_bytes_under(_process_limit(current_worker(), used), used)


def free_bytes_under(limit: int, used: int) -> int:
    """Return how much more a process of this limit and size may hold. It is negative if that is too much already."""
    return int(_USABLE_SHARE * limit) - max(used, _LIBRARY_BYTES)


def blocks_read() -> int:
    """Return how much this process has read from disks, on Linux, in a tenth of the time that psutil takes."""
    if sys.platform != "linux":
        return 0
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_inblock


def _process_bytes() -> int:
    return psutil.Process().memory_info().rss


def _resource_limits() -> list[int]:
    """Return the resident size at which each of `ulimit`'s -v, -d and -m would be reached, on Linux."""
    if sys.platform != "linux":
        return []
    import resource

    kinds = {"vms": resource.RLIMIT_AS, "data": resource.RLIMIT_DATA, "rss": resource.RLIMIT_RSS}
    limits = {name: limit for name, kind in kinds.items() if (limit := resource.getrlimit(kind)[0]) > 0}
    if not limits:
        return []
    size = psutil.Process().memory_info()
    return [size.rss + limit - getattr(size, name) for name, limit in limits.items()]


def _process_limit(worker: Any, used: int) -> int:
    """Return the size to which this process, which now takes `used` bytes, may grow."""
    # distributed.system knows some of these, but not a job's own cgroup, and takes longer to import than a small fit.
    machine = psutil.virtual_memory()
    limits = [used + machine.available, *_resource_limits()]
    limits += [min(limit, used + limit - taken) for limit, taken in cgroup_limits(below=machine.total)]
    if worker is not None and (stated := worker_memory_limit(worker)):
        limits.append(stated)
    return min(limits)


def cgroup_limits(below: int) -> Iterator[tuple[int, int]]:
    """Yield each limit under `below` bytes on this process's group or one around it, and how much of it is taken."""
    for file in _limit_files(_PROCESS, _read(_PROCESS / "cgroup")):
        stated = _read(file).strip()
        if stated.isdecimal() and int(stated) < below:
            counts = dict(line.split() for line in _read(file.with_name("memory.stat")).splitlines())
            yield int(stated), max(int(counts.get(name, 0)) for name in _TAKEN)


def _read(file: Path) -> str:
    # Other systems have no such files, and a sandbox may hide them.
    with contextlib.suppress(OSError), open(file, "rb", buffering=0) as opened:
        return os.fsdecode(opened.read())
    return ""


@functools.lru_cache(1)
def _limit_files(process: Path, memberships: str) -> list[Path]:
    groups = {}
    for line in memberships.splitlines():
        _, controllers, group = line.split(":", 2)
        if not controllers or "memory" in controllers.split(","):
            groups["cgroup" if controllers else "cgroup2"] = Path(group)
    files = []
    for line in _read(process / "mountinfo").splitlines():
        mount, _, filesystem = (part.split() for part in line.partition(" - "))
        (root, folder), kind = mount[3:5], filesystem[0]
        if kind in groups and (kind == "cgroup2" or "memory" in filesystem[-1].split(",")):
            # A container mounts only the part of the hierarchy from `root` down.
            own = groups[kind].relative_to(root) if groups[kind].is_relative_to(root) else Path()
            files += [Path(folder, level, name) for level in (own, *own.parents) for name in _LIMIT_FILES[kind]]
    return [file for file in files if _read(file)]
