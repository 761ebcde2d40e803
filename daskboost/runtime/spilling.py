"""A scratch file for arrays that do not fit in memory. A Dataset's blocks and a fit's shards go to such files."""

import math
import mmap
import os
import tempfile
import threading
import weakref
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil

from daskboost.runtime.locations import PathLike, is_url

_ALIGNMENT = 64
_HELD_IN_RAM = "tmpfs", "ramfs", "devtmpfs"


class ScratchError(OSError):
    """The scratch file could not be made or written."""


class Page(NamedTuple):
    """Where one group of arrays lies in the file."""

    start: int
    size: int
    arrays: dict[str, tuple[int, tuple[int, ...], np.dtype]]  # Offset from the start, shape and type.


def _round_up(size: int, unit: int) -> int:
    return -(-size // unit) * unit


def absolute_folder(cache_dir: PathLike | None) -> str | None:
    """Return `cache_dir` as any process would find it. Links stay, since each machine may have its own target."""
    if cache_dir and is_url(cache_dir):
        raise ValueError(f"cache_dir must be the path of a folder on a local disk, but is the URL {cache_dir!r}.")
    return str(Path(cache_dir).expanduser().absolute()) if cache_dir else None


def default_folder(*preferred: str) -> str:
    """Return the first of `preferred` and the usual temporary folders that is on a disk, and not held in RAM."""
    kinds = {Path(mount.mountpoint): mount.fstype for mount in psutil.disk_partitions(all=True)}
    candidates = [*preferred, tempfile.gettempdir(), "/var/tmp", os.path.expanduser("~")]
    for folder in candidates:
        path = Path(os.path.realpath(folder))
        kind = next((kinds[mount] for mount in (path, *path.parents) if mount in kinds), None)
        if kind not in _HELD_IN_RAM and os.access(folder, os.W_OK | os.X_OK):
            return folder
    return candidates[0]


class SpillFile:
    """A scratch file without a name, which is private and vanishes even on SIGKILL. Any thread may use it."""

    def __init__(self, directory: PathLike | None) -> None:
        self._directory = absolute_folder(directory) or default_folder()
        self._lock = threading.Lock()
        self._end = self._n_used = 0
        self._unused: list[tuple[int, int]] = []
        try:
            os.makedirs(self._directory, mode=0o700, exist_ok=True)
            self._file = tempfile.TemporaryFile(prefix="daskboost-", dir=self._directory, buffering=0)  # noqa: SIM115
        except OSError as error:
            raise self._explained(error) from error
        weakref.finalize(self, self._file.close)

    @property
    def free_bytes(self) -> int:
        """What its disk has room for."""
        return psutil.disk_usage(self._directory).free

    def write(self, arrays: dict[str, np.ndarray]) -> Page:
        """Store arrays. Every byte is written now: a full disk is an error here, but a crash in a mapping."""
        places, size = {}, 0
        for name, array in arrays.items():
            places[name] = size, array.shape, array.dtype
            size += _round_up(array.nbytes, _ALIGNMENT)
        page = Page(*self._allocate(_round_up(size + 1, mmap.ALLOCATIONGRANULARITY)), places)
        self._write_at(page.start + page.size - 1, memoryview(b"\0"))
        self.overwrite(page, arrays)
        return page

    def overwrite(self, page: Page, arrays: dict[str, np.ndarray]) -> None:
        for name, array in arrays.items():
            self._write_at(page.start + page.arrays[name][0], array.reshape(-1).view(np.uint8).data)

    def map(self, page: Page) -> dict[str, np.ndarray]:
        """Map the page's arrays, writable in place. They count as this process's memory until the last is dropped."""
        with self._lock:
            mapping = mmap.mmap(self._file.fileno(), page.size, offset=page.start)
        return {
            name: np.frombuffer(mapping, dtype, math.prod(shape), offset).reshape(shape)
            for name, (offset, shape, dtype) in page.arrays.items()
        }

    def release(self, page: Page) -> None:
        with self._lock:
            self._unused.append((page.start, page.size))
            self._n_used -= 1
            if not self._n_used:  # The next pages need not fit the gaps.
                self._unused, self._end = [], 0

    def fetch(self, page: Page) -> None:
        """Have the system start reading a whole page, which is quicker than faulting it in bit by bit."""
        if hasattr(os, "posix_fadvise"):
            os.posix_fadvise(self._file.fileno(), page.start, page.size, os.POSIX_FADV_WILLNEED)

    def close(self) -> None:
        with self._lock:  # Or a write under way could land in the next file to get this descriptor.
            self._file.close()

    def _allocate(self, size: int) -> tuple[int, int]:
        with self._lock:
            self._n_used += 1
            for position, (_, available) in enumerate(self._unused):
                if size <= available:
                    return self._unused.pop(position)
            self._end += size
            return self._end - size, size

    def _write_at(self, position: int, data: memoryview) -> None:
        try:
            with self._lock:
                self._file.seek(position)
                while data:
                    data = data[self._file.write(data) :]
        except OSError as error:
            raise self._explained(error) from error

    def _explained(self, error: OSError) -> ScratchError:
        return ScratchError(
            error.errno,
            f"Rows past the memory limit could not be paged to {self._directory!r}: {error.strerror}. "
            "Free some space there, pass another cache_dir, or raise memory_limit.",
        )
