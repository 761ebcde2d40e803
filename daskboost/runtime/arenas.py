"""Giving back the memory that glibc holds after raw chunks have been freed. No setting of the allocator changes.

Each thread has an arena, whose top keeps up to 64 MB that `malloc_trim` passes over. A new thread takes over the arena
of one that has ended, so chunks are read on threads that end with their pass.
"""

import ctypes
import platform
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np

_BLOCK_BYTES, _N_BLOCKS = 2**20, 128


def reading_threads(n_threads: int) -> ThreadPoolExecutor:
    """Return a pool for one pass. After an error Dask leaves its other tasks running, and closing waits for those."""
    return ThreadPoolExecutor(n_threads, "daskboost")


def give_back_freed_memory(n_threads: int) -> None:
    """Trim the arenas that this many reading threads have left."""
    if platform.libc_ver()[0] != "glibc":
        return
    all_started = threading.Barrier(n_threads)

    def pin_the_top(_: int) -> np.ndarray | None:
        """Return a block that lies above all that was freed. The blocks are never touched, so they take no memory."""
        with suppress(MemoryError, threading.BrokenBarrierError):
            all_started.wait(1)
            return [np.empty(_BLOCK_BYTES, np.uint8) for _ in range(_N_BLOCKS)].pop()
        return None

    with reading_threads(n_threads) as pool:
        pins = list(pool.map(pin_the_top, range(n_threads)))
    ctypes.CDLL(None).malloc_trim(0)
    del pins
