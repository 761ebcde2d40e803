"""Reading and writing a model's file at the path or URL that a user gave."""

import os

from daskboost.runtime.locations import PathLike, locate

__all__ = ["PathLike", "read_bytes", "write_atomically"]


def write_atomically(path: PathLike, content: bytes) -> None:
    """Write `content` at a local path or an fsspec URL, creating its folder. A failure leaves what was there."""
    location = locate(path)
    if os.fspath(path).endswith(("/", os.sep)) or location.is_folder():
        raise IsADirectoryError(f"{os.fspath(path)} is a folder. Give the path of a file.")
    location.write(content)


def read_bytes(path: PathLike) -> bytes:
    return locate(path).read()
