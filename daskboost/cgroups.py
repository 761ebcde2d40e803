"""The memory limits that Linux control groups put on this process, as containers and batch systems set them."""

import contextlib
import functools
import os
from collections.abc import Iterator
from pathlib import Path

_PROCESS = Path("/proc/self")
# By the type of file system: cgroup v2, and then v1.
_LIMIT_FILES = {"cgroup2": ("memory.max", "memory.high"), "cgroup": ("memory.limit_in_bytes",)}
_TAKEN = "anon", "total_rss"  # The entry of memory.stat, in v2 or v1, that leaves out the file cache.


def cgroup_limits(below: int) -> Iterator[tuple[int, int]]:
    """Each limit under `below` bytes on this process's group or one around it, and what its processes have taken."""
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
