"""Files and folders at a local path or an fsspec URL.

A user's path is interpreted once, by `locate`. Everything afterwards uses the result literally, so no character in a
name is taken for a pattern, a query or a fragment, and every process means the same place.
"""

import contextlib
import io
import os
import re
import shutil
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import IO, Any, Self

import fsspec
from fsspec.implementations.local import LocalFileSystem

PathLike = str | os.PathLike[str]
File = PathLike | IO[Any]
StorageOptions = Mapping[str, Any] | None  # For fsspec's file system.
DRAFT_NAME = re.compile(r"\.[0-9a-f]{32}\.partial")  # of a file being written, which a killed process leaves behind
_URL = re.compile(r"([\w+.-]+::)*[\w+.-]{2,}://")


def is_url(path: Any) -> bool:
    return isinstance(path, str | os.PathLike) and bool(_URL.match(os.fspath(path)))


def locate(path: PathLike, storage_options: StorageOptions = None) -> Location:
    """Return the place that a path or URL names now, whatever later happens to the working directory or to links."""
    check_storage_options(storage_options, path)
    text = os.fspath(path)
    if is_url(text):
        filesystem, inner = fsspec.url_to_fs(text, **storage_options or {})
        if not isinstance(filesystem, LocalFileSystem):
            return RemoteLocation(inner, text, text, dict(storage_options or {}))
        text = inner
    resolved = os.path.realpath(os.path.expanduser(text))
    return LocalLocation(resolved, resolved)


def check_storage_options(storage_options: StorageOptions, *paths: Any) -> None:
    """Refuse options that are for none of these paths. No message shows them, since they hold secrets."""
    if storage_options is not None and not isinstance(storage_options, Mapping):
        raise ValueError(f"storage_options must be a dict, but is a {type(storage_options).__name__}.")
    if storage_options and not any(map(is_url, paths)):
        raise ValueError("storage_options would be ignored: it is for a URL, such as 's3://bucket/key'.")


def name_of(file: File) -> str:
    """Return what messages call a path, a URL or an open file."""
    return os.fspath(file) if isinstance(file, str | os.PathLike) else str(getattr(file, "name", "that was passed"))


def read_file(file: File, storage_options: StorageOptions = None) -> bytes:
    if isinstance(file, str | os.PathLike):
        return locate(file, storage_options).read()
    check_storage_options(storage_options)
    content = file.read()
    return content.encode() if isinstance(content, str) else content


def write_file(file: File, content: bytes, storage_options: StorageOptions = None) -> None:
    """Write to an open file, or atomically at a path or URL, creating its folder. A failure leaves what was there."""
    if not isinstance(file, str | os.PathLike):
        check_storage_options(storage_options)
        file.write(content.decode() if isinstance(file, io.TextIOBase) else content)
        return
    location = locate(file, storage_options)
    if os.fspath(file).endswith(("/", os.sep)) or location.is_folder():
        raise IsADirectoryError(f"{os.fspath(file)} is a folder. Give the path of a file.")
    location.write(content)


@dataclass(frozen=True)
class Location(ABC):
    """A file or folder, which need not exist. It can be sent to a worker. ``location / name`` lies within it."""

    path: str  # as its file system spells it
    label: str  # as messages spell it

    def __truediv__(self, name: str) -> Self:
        return replace(self, path=f"{self.path.rstrip('/')}/{name}", label=f"{self.label.rstrip('/')}/{name}")

    def __str__(self) -> str:
        return self.label

    def write(self, content: bytes) -> None:
        """Write the file durably, creating its folder. Readers, and any failure, see the old content or the new."""
        try:
            self._write(content)
        except OSError as error:  # A full disk's error names no file, and others name the draft.
            if error.errno is None:
                raise type(error)(f"{self} could not be written: {error}") from error
            raise OSError(error.errno, error.strerror, self.label) from error

    @abstractmethod
    def _write(self, content: bytes) -> None: ...

    @abstractmethod
    def read(self) -> bytes: ...

    @abstractmethod
    def is_file(self) -> bool: ...

    @abstractmethod
    def is_folder(self) -> bool: ...

    @abstractmethod
    def children(self) -> set[str]:
        """Return the names in this folder. There are none if it does not exist."""

    @abstractmethod
    def remove(self) -> None:
        """Remove this file, or this folder and all that it holds."""


class LocalLocation(Location):
    def read(self) -> bytes:
        return Path(self.path).read_bytes()

    def is_file(self) -> bool:
        return os.path.exists(self.path) and not self.is_folder()

    def is_folder(self) -> bool:
        return os.path.isdir(self.path)

    def children(self) -> set[str]:
        return set(os.listdir(self.path)) if self.is_folder() else set()

    def remove(self) -> None:
        (os.remove if self.is_file() else shutil.rmtree)(self.path)

    def _write(self, content: bytes) -> None:
        target = Path(os.path.realpath(self.path))  # Write through a link, as open() would.
        if target.exists() and not target.is_file():  # A device or a pipe must not be replaced.
            target.write_bytes(content)
            return
        new_folders = [folder for folder in target.parents if not folder.exists()]
        target.parent.mkdir(parents=True, exist_ok=True)
        with _replacing(target) as draft:
            draft.write(content)
        for entry in (target, *new_folders):
            _sync_folder(entry.parent)


def _draft_name() -> str:
    return f".{uuid.uuid4().hex}.partial"


@contextlib.contextmanager
def _replacing(target: Path) -> Iterator[Any]:
    """Open a file that takes the place of `target`, with its owner and permissions, once it is all on the disk."""
    draft, old = target.with_name(_draft_name()), target.stat() if target.exists() else None
    try:
        with open(draft, "xb", opener=lambda path, flags: os.open(path, flags, 0o600 if old else 0o666)) as file:
            if old:
                _copy_permissions(target, old, draft)
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(draft, target)
    except BaseException:
        with contextlib.suppress(OSError):
            draft.unlink()
        raise


def _copy_permissions(source: Path, status: os.stat_result, draft: Path) -> None:
    """Give the draft the source's owner and permissions where that is allowed. Otherwise it stays private."""
    if hasattr(os, "chown"):
        for owner, group in ((-1, status.st_gid), (status.st_uid, -1)):
            with contextlib.suppress(OSError):
                os.chown(draft, owner, group)
    with contextlib.suppress(OSError):
        shutil.copystat(source, draft)  # Unlike chmod, this carries access control lists.


def _sync_folder(folder: Path) -> None:
    """Make the folder's entries survive a power cut. Windows and some network file systems cannot be asked to."""
    with contextlib.suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


@dataclass(frozen=True)
class RemoteLocation(Location):
    """A place on an fsspec file system. fsspec's `rm`, `cat` and generic `mv` are avoided: they expand patterns."""

    url: str = field(repr=False)  # These two make the file system.
    storage_options: dict[str, Any] = field(repr=False, compare=False)

    @property
    def _filesystem(self) -> Any:
        """The file system, looked up each time, since a parent process's instance fails after a fork."""
        filesystem = fsspec.url_to_fs(self.url, **self.storage_options)[0]
        filesystem.invalidate_cache()  # Other processes write here too.
        return filesystem

    def read(self) -> bytes:
        return self._filesystem.cat_file(self.path, start=0)  # Without a start, s3fs first asks for the size.

    def is_file(self) -> bool:
        return self._filesystem.isfile(self.path)

    def is_folder(self) -> bool:
        return self._filesystem.isdir(self.path)

    def children(self) -> set[str]:
        try:
            paths = {path.rstrip("/") for path in self._filesystem.ls(self.path, detail=False)}
        except FileNotFoundError:
            return set()
        return {path.rpartition("/")[2] for path in paths - {self.path.rstrip("/")}}

    def remove(self) -> None:
        filesystem = self._filesystem
        for path, about in sorted(filesystem.find(self.path, withdirs=True, detail=True).items(), reverse=True):
            if about["type"] != "directory":
                filesystem.rm_file(path)
            elif _has_folders(filesystem):
                filesystem.rmdir(path)

    def _write(self, content: bytes) -> None:
        filesystem = self._filesystem
        if not _has_folders(filesystem):
            # An object appears whole or not at all, and makedirs would create a bucket whose name is misspelt.
            filesystem.pipe_file(self.path, content)
            return
        folder = filesystem._parent(self.path)
        filesystem.makedirs(folder, exist_ok=True)
        draft = f"{folder}/{_draft_name()}"
        try:
            filesystem.pipe_file(draft, content)
            filesystem.mv(draft, self.path)
        except BaseException:
            with contextlib.suppress(OSError):
                filesystem.rm_file(draft)
            raise


def _has_folders(filesystem: Any) -> bool:
    """Return whether a file system has real folders and renames, as SFTP and HDFS do and object stores do not."""
    return not filesystem.async_impl and type(filesystem).mv is not fsspec.AbstractFileSystem.mv
