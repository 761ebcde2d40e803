"""A `Location` inside a zarr store object."""

from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from typing import Any

from zarr.buffer import default_buffer_prototype
from zarr.core.sync import sync

from daskboost.runtime.locations import Location


async def _listed(names: AsyncIterator[str]) -> set[str]:
    return {name async for name in names}


@dataclass(frozen=True)
class ZarrLocation(Location):
    """A key or a prefix in a store. The store's own calls decide how durable and atomic a write is."""

    store: Any = field(repr=False, compare=False)

    @property
    def _key(self) -> str:
        return self.path.strip("/")

    def read(self) -> bytes:
        if (content := sync(self.store.get(self._key, default_buffer_prototype()))) is None:
            raise FileNotFoundError(str(self))
        return content.to_bytes()

    def _write(self, content: bytes) -> None:
        sync(self.store.set(self._key, default_buffer_prototype().buffer.from_bytes(content)))

    def is_file(self) -> bool:
        # An fsspec store says that a folder exists too.
        return bool(self._key) and sync(self.store.get(self._key, default_buffer_prototype())) is not None

    def is_folder(self) -> bool:
        return not self.is_file() and bool(self.children())

    def children(self) -> set[str]:
        return sync(_listed(self.store.list_dir(self._key)))

    def remove(self) -> None:
        sync(self.store.delete_dir(self._key) if self.is_folder() else self.store.delete(self._key))
