"""Writing a file so that readers see the old one or the new one, never a part."""

import contextlib
import os
import uuid

import fsspec
from fsspec.implementations.local import LocalFileSystem

PathLike = str | os.PathLike[str]


def write_atomically(path: PathLike, content: bytes) -> None:
    """Write `content` at a local path or an fsspec URL, creating its folder. A failure leaves what was there."""
    filesystem, target = fsspec.url_to_fs(os.fspath(path))
    if filesystem.isdir(target):
        raise IsADirectoryError(f"{os.fspath(path)} is a folder. Give the path of a file.")
    is_local = isinstance(filesystem, LocalFileSystem)
    if is_local:
        target = os.path.realpath(target)  # Write through a link, as open() would.
    folder = filesystem._parent(target)
    filesystem.makedirs(folder, exist_ok=True)
    draft = f"{folder}/.{uuid.uuid4().hex}.partial"
    try:
        with filesystem.open(draft, "wb") as file:
            file.write(content)
        if is_local:
            os.replace(draft, target)
        else:
            filesystem.mv(draft, target)
    except BaseException:
        with contextlib.suppress(OSError):
            filesystem.rm_file(draft)
        raise


def read_bytes(path: PathLike) -> bytes:
    filesystem, source = fsspec.url_to_fs(os.fspath(path))
    return filesystem.cat_file(source)
