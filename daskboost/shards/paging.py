"""Keeping shards within the budget, array by array, and paging the rest.

The arrays that a tree moves most, for their size, stay in RAM first. Each kind of the others has a scratch file of its
own, so that reading or writing one never drags another along, and codes are never written again. An array is mapped
only while a thread works on it.
"""

import itertools
import threading
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from daskboost.runtime.locations import PathLike
from daskboost.runtime.memory import Budget, blocks_read
from daskboost.runtime.spilling import Page, SpillFile
from daskboost.shards.row_state import ShardArrays
from daskboost.shards.shard import Shard

NARROW_ORDER_ROWS = 2**16  # The row order of a paged shard of no more rows takes two bytes a row.

_FIRST_IN_RAM = "order", "gradients", "margins", "optimizer_state", "labels", "weights", "rarities", "row_ids"
_PRIORITY = *_FIRST_IN_RAM, *(name for name in ShardArrays._fields if name not in _FIRST_IN_RAM)
_WIDE_TYPES = {"order": np.uint32, "labels": np.float64, "weights": np.float64, "inverse_chances": np.float64}
_MOST_QUIET_PASSES = 2


@dataclass
class Demand:
    """Rows of one kind that arrive a shard at a time, and share the RAM that is not reserved for others."""

    n_expected: int
    reserved_bytes: int = 0
    n_placed: int = 0


class PagedArrays(NamedTuple):
    """Where a paged shard's arrays are between steps, some of them in narrower types."""

    in_ram: dict[str, np.ndarray]
    pages: dict[str, Page]
    serial: int  # It rises with their places in the files.


class _Placement(NamedTuple):
    demand: Demand
    ram_bytes: int


class Pager:
    """Any thread may use it, on shards that no other is using."""

    def __init__(self, budget: Budget, cache_dir: PathLike | None) -> None:
        self._budget, self.row_bytes, self._cache_dir = budget, budget.row_bytes, cache_dir
        self._lock, self._serials = threading.Lock(), itertools.count(1)
        self._files: dict[str, SpillFile] = {}
        self._placements: dict[Shard, _Placement] = {}
        self._ram_bytes = self._blocks_read = self._n_quiet_passes = 0
        self.n_paged = self.paged_bytes = 0
        self._is_closed = False

    def place(self, shard: Shard, demand: Demand, stored: dict[str, Page] | None = None) -> None:
        """Leave a shard its arrays if there is room, and else take them. Some may be `stored` in the files already."""
        arrays, stored = shard.arrays.present(), stored or {}
        if self._claim(shard, demand, [shard.n_bytes], is_whole=True):
            if stored:
                shard.attach(ShardArrays(**arrays | {name: arrays[name].copy() for name in stored}))
            self._release_pages(stored)
            return
        narrow = {name: _narrowed(name, arrays[name], shard.n_rows) for name in _PRIORITY if name in arrays}
        n_kept = self._claim(shard, demand, [array.nbytes for array in narrow.values()], is_whole=False)
        in_ram = {name: narrow[name].copy() if name in stored else narrow[name] for name in list(narrow)[:n_kept]}
        self._release_pages({name: page for name, page in stored.items() if name in in_ram})
        pages = {name: stored.get(name) or self._write(name, narrow[name]) for name in list(narrow)[n_kept:]}
        shard.detach()
        shard.paged = PagedArrays(in_ram, pages, next(self._serials))
        with self._lock:
            self.n_paged += 1

    def _claim(self, shard: Shard, demand: Demand, sizes: list[int], is_whole: bool) -> int:
        """Take RAM for the first few sizes, and return how many. The rows to come keep room for as much as these get.

        Unless the shard `is_whole`, it may get one array more than there will be room for in all of them.
        """
        with self._lock:
            self._unclaim(shard)
            demand.n_placed += shard.n_rows
            to_come = max(demand.n_expected - demand.n_placed, 0) / shard.n_rows
            room = self.row_bytes - demand.reserved_bytes - self._ram_bytes
            totals = [0, *itertools.accumulate(sizes)]
            n_kept = sum(
                total + to_come * (total if is_whole else less) <= room for less, total in itertools.pairwise(totals)
            )
            if n_kept and not self._budget.process_has_room(totals[n_kept]):
                n_kept = 0
            self._placements[shard] = _Placement(demand, totals[n_kept])
            self._ram_bytes += totals[n_kept]
            return n_kept

    def _unclaim(self, shard: Shard) -> None:
        if placement := self._placements.pop(shard, None):
            placement.demand.n_placed -= shard.n_rows
            self._ram_bytes -= placement.ram_bytes

    def _write(self, name: str, array: np.ndarray) -> Page:
        with self._lock:
            if name not in self._files:
                self._files[name] = SpillFile(self._cache_dir)
                if self._is_closed:  # Writing then fails, as it does in the other files.
                    self._files[name].close()
        page = self._files[name].write({name: array})
        with self._lock:
            self.paged_bytes += page.size
        return page

    def _release_pages(self, pages: dict[str, Page]) -> None:
        for name, page in pages.items():
            self._files[name].release(page)
            with self._lock:
                self.paged_bytes -= page.size

    def release(self, shard: Shard) -> None:
        paged, shard.paged = shard.paged, None
        with self._lock:
            self._unclaim(shard)
            self.n_paged -= bool(paged)
        self._release_pages(paged.pages if paged else {})

    @contextmanager
    def paged_in(self, shard: Shard, names: Collection[str] | None = None, is_behind: bool = False) -> Iterator[None]:
        """Give a shard its arrays for a while, or only the named ones. It may replace some, or gain one.

        A shard that `is_behind` the journal will read nearly all of them, but has no more use for its gradients.
        """
        paged: PagedArrays | None = shard.paged
        if paged:
            stored = self._open(paged, names, is_behind)
            wide = {name: stored[name].astype(_WIDE_TYPES[name], copy=False) for name in _WIDE_TYPES.keys() & stored}
            shard.attach(ShardArrays(**stored | wide))
            order_version, differentiated_round = shard.order_version, shard.differentiated_round
        before = shard.arrays
        try:
            yield
        finally:
            if paged and before.order is not stored.get("order") and shard.order_version != order_version:
                if shard.partitioned_round < len(shard.finished_rounds):  # Its order is seldom wanted again.
                    shard.partitioned_round = -1
                else:
                    stored["order"][:] = before.order
            if paged and is_behind and "gradients" in paged.pages and shard.differentiated_round > differentiated_round:
                self._files["gradients"].overwrite(paged.pages["gradients"], {"gradients": before.gradients})
            if shard.arrays is not before:
                self._place_again(shard, before)
            elif paged:
                shard.detach()

    def _open(self, paged: PagedArrays, names: Collection[str] | None, is_behind: bool) -> dict[str, np.ndarray]:
        """Return the arrays in the types that they are stored in."""
        stored = {name: array for name, array in paged.in_ram.items() if names is None or name in names}
        pages = {name: page for name, page in paged.pages.items() if names is None or name in names}
        if is_behind and "gradients" in pages:  # Writing to a mapping would read the old ones first.
            stored["gradients"] = np.empty(*pages.pop("gradients").arrays["gradients"][1:])
        if (names or is_behind) and self._n_quiet_passes < _MOST_QUIET_PASSES:
            for name, page in pages.items():
                self._files[name].fetch(page)
        return stored | {name: self._files[name].map(page)[name] for name, page in pages.items()}

    def _place_again(self, shard: Shard, before: ShardArrays) -> None:
        """Bundling makes a shard smaller, which may leave room for it in RAM."""
        paged, shard.paged = shard.paged, None
        pages = paged.pages if paged else {}
        same = {name: page for name, page in pages.items() if getattr(shard.arrays, name) is getattr(before, name)}
        with self._lock:
            self.n_paged -= bool(paged)
        self._release_pages({name: page for name, page in pages.items() if name not in same})
        self.place(shard, self._placements[shard].demand, same)

    def begin_pass(self) -> None:
        """Asking for pages ahead costs a tenth of a round even if they are cached, so it stops if the disk is idle."""
        if self.n_paged:
            n_blocks = blocks_read()
            self._n_quiet_passes = self._n_quiet_passes + 1 if n_blocks == self._blocks_read else 0
            self._blocks_read = n_blocks

    def close(self) -> None:
        with self._lock:
            self._is_closed, self._placements = True, {}
            for file in self._files.values():
                file.close()


def _narrowed(name: str, array: np.ndarray, n_rows: int) -> np.ndarray:
    """Return an array in the narrowest type that keeps its values."""
    if name == "order":
        return array.astype(np.uint16) if n_rows <= NARROW_ORDER_ROWS else array
    for dtype in (np.uint8, np.float32) if name in _WIDE_TYPES else ():
        with np.errstate(invalid="ignore", over="ignore"):
            narrow = array.astype(dtype)
        if np.array_equal(narrow.astype(array.dtype).view(np.int64), array.view(np.int64)):
            return narrow
    return array
