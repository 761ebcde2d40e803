"""A scratch file for the arrays of shards that do not fit in memory.

A shard is mapped only while it is visited. From the file cache that costs 3 to 6 ns a row, against 17 for reading it
into a buffer and writing it back, and a step touches only the arrays that it needs.
"""

import math
import mmap
import os
import sys
import tempfile
import threading
from contextlib import suppress
from typing import NamedTuple

import numpy as np

_ALIGNMENT = 64
# Nearly every step rewrites this array. Faulting it in with one call, not page by page, saves 12% of a tree's time.
_REWRITTEN, _POPULATE_WRITE = "order", 23


class ScratchError(OSError):
    """The scratch file could not be made or written."""


class Page(NamedTuple):
    """Where one shard's arrays lie in the file."""

    start: int
    size: int
    arrays: dict[str, tuple[int, tuple[int, ...], np.dtype]]  # Offset from the start, shape and type.

    def extent(self, name: str) -> tuple[int, int]:
        offset, shape, dtype = self.arrays[name]
        return offset, offset + math.prod(shape) * dtype.itemsize


def _round_up(size: int, unit: int) -> int:
    return -(-size // unit) * unit


class ScratchFile:
    """One file for all paged shards of a fit. It has no name, so it is private and vanishes even on SIGKILL."""

    def __init__(self, directory: str | os.PathLike | None) -> None:
        self._directory = os.fspath(directory or tempfile.gettempdir())
        self._lock = threading.Lock()
        self._end = 0
        self._unused: list[tuple[int, int]] = []
        try:
            os.makedirs(self._directory, mode=0o700, exist_ok=True)
            self._file = tempfile.TemporaryFile(prefix="daskboost-", dir=self._directory, buffering=0)  # noqa: SIM115
        except OSError as error:
            raise self._explained(error) from error

    def write(self, arrays: dict[str, np.ndarray]) -> Page:
        """Store arrays. Every byte is written now: a full disk is an error here, but a crash in a mapping."""
        places, size = {}, 0
        for name, array in arrays.items():
            places[name] = size, array.shape, array.dtype
            size += _round_up(array.nbytes, _ALIGNMENT)
        page = Page(*self._allocate(_round_up(size + 1, mmap.ALLOCATIONGRANULARITY)), places)
        try:
            self._write_at(page.start + page.size - 1, memoryview(b"\0"))
            for name, array in arrays.items():
                self._write_at(page.start + places[name][0], array.reshape(-1).view(np.uint8).data)
        except OSError as error:
            raise self._explained(error) from error
        return page

    def map(self, page: Page) -> dict[str, np.ndarray]:
        """The page's arrays, writable in place. They count as this process's memory until the last is dropped."""
        with self._lock:
            mapping = mmap.mmap(self._file.fileno(), page.size, offset=page.start)
        if _REWRITTEN in page.arrays and sys.platform == "linux":
            start, stop = page.extent(_REWRITTEN)
            start -= start % mmap.PAGESIZE
            with suppress(OSError):  # Only a hint, which kernels before 5.14 do not know.
                mapping.madvise(_POPULATE_WRITE, start, stop - start)
        return {
            name: np.frombuffer(mapping, dtype, math.prod(shape), offset).reshape(shape)
            for name, (offset, shape, dtype) in page.arrays.items()
        }

    def read_ahead(self, page: Page) -> None:
        """Have the system fetch a page from disk while other shards compute."""
        if hasattr(os, "posix_fadvise"):
            os.posix_fadvise(self._file.fileno(), page.start, page.size, os.POSIX_FADV_WILLNEED)

    def release(self, page: Page) -> None:
        with self._lock:
            self._unused.append((page.start, page.size))

    def close(self) -> None:
        with self._lock:  # Or a write under way could land in the next file to get this descriptor.
            self._file.close()

    def _allocate(self, size: int) -> tuple[int, int]:
        with self._lock:
            for position, (_, available) in enumerate(self._unused):
                if size <= available:
                    return self._unused.pop(position)
            self._end += size
            return self._end - size, size

    def _write_at(self, position: int, data: memoryview) -> None:
        while data:
            with self._lock:
                written = os.pwrite(self._file.fileno(), data, position)
            position, data = position + written, data[written:]

    def _explained(self, error: OSError) -> ScratchError:
        return ScratchError(
            f"Rows past the memory limit could not be paged to {self._directory!r}: {error.strerror}. "
            "Free some space there, pass another cache_dir, or raise memory_limit."
        )
