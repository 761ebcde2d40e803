"""A path means one place, whatever its characters, and writing there harms nothing."""

import contextlib
import os
import stat
import sys
import tempfile
from pathlib import Path

import dask.array as da
import fsspec
import numpy as np
import psutil
import pytest
from fsspec.implementations.local import LocalFileSystem
from fsspec.implementations.memory import MemoryFileSystem

import daskboost
from daskboost.runtime.spilling import default_folder

X = np.random.default_rng(0).normal(size=(4000, 3))
Y = X[:, 0] + X[:, 1]
NAMES = ["#2", "a?b=1", "run[6]", "run*", "100%25 done", " é ", "a::b", "{x}"]
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's limits and devices")


@pytest.fixture(scope="module")
def model():
    return daskboost.train(X, Y, n_estimators=3)


def use_every_kind_of_file(folder, model):
    for _ in range(2):  # The second time, each is replaced or resumed.
        daskboost.Dataset(X[:99], Y[:99], store=f"{folder}/bins", overwrite=True)
        daskboost.Dataset(X, Y, store=f"{folder}/bins", overwrite=True)
        fitted = daskboost.train(daskboost.Dataset.open(f"{folder}/bins"), n_estimators=3, checkpoint_dir=folder)
        fitted.save(f"{folder}/model.json")
        fitted.to_xgboost(f"{folder}/export.json")
    assert daskboost.load(f"{folder}/model.json").to_bytes() == model.to_bytes()
    np.testing.assert_allclose(daskboost.from_xgboost(f"{folder}/export.json").predict(X), model.predict(X), atol=1e-5)


@pytest.mark.parametrize(
    ("prefix", "name"), [*(("", name) for name in NAMES), *((url, "#?run[6]") for url in ("file://", "memory://"))]
)
def test_any_characters_are_taken_literally(prefix, name, model, tmp_path):
    files = fsspec.filesystem(prefix[:-3] or "file")
    neighbours = {f"{tmp_path}/{other}/model.json" for other in ("run6", "#?run6", "a")}
    for path in neighbours:
        files.makedirs(os.path.dirname(path))
        files.pipe_file(path, b"mine")
    use_every_kind_of_file(f"{prefix}{tmp_path}/{name}", model)
    for folder in (f"{tmp_path}/{name}", f"{tmp_path}/new/"):
        with pytest.raises(IsADirectoryError, match="is a folder"):
            model.save(prefix + folder)
    written = set(files.find(str(tmp_path))) - neighbours
    assert {Path(path).relative_to(tmp_path / name).parts[0] for path in written} == {
        *("bins", "checkpoint.json", "model.json", "export.json")
    }
    assert all(files.cat_file(path) == b"mine" for path in neighbours)


def test_a_tilde_is_the_home_folder(model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    use_every_kind_of_file("~/work", model)
    daskboost.train(X, Y, n_estimators=1, memory_limit="100kB", cache_dir="~/fit")
    daskboost.Dataset(X, Y, memory_limit="100kB", cache_dir="~/dataset")
    assert os.listdir(tmp_path) == ["home"]
    assert sorted(os.listdir(tmp_path / "home")) == ["dataset", "fit", "work"]


def test_a_change_of_folder_or_of_a_link_does_not_move_what_is_in_use(model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("first", "second"):
        os.mkdir(name)
    os.symlink("first", "latest")
    data = daskboost.Dataset(X, Y, store="latest")
    os.remove("latest")
    os.symlink("second", "latest")
    callbacks = [lambda progress: os.chdir(tmp_path / "second")]
    assert (
        daskboost.train(data, n_estimators=3, checkpoint_dir="kept", callbacks=callbacks).to_bytes() == model.to_bytes()
    )
    assert not os.listdir(tmp_path / "second")


@on_linux
def test_saving_keeps_links_permissions_and_pipes(model, tmp_path):
    file, link, pipe = tmp_path / "file", tmp_path / "link", tmp_path / "pipe"
    file.touch()
    link.symlink_to(file)
    for mode in (0o600, 0o664):
        file.chmod(mode)
        os.utime(file, (0, 0))
        model.save(link)
        assert link.is_symlink() and stat.S_IMODE(file.stat().st_mode) == mode and file.stat().st_mtime > 0
    os.mkfifo(pipe)
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        model.save(pipe)
        assert reader.read() == file.read_bytes() == model.to_bytes()


@on_linux
def test_a_file_is_synced_before_it_gets_its_name_and_its_folders_after(model, tmp_path, monkeypatch):
    path, synced, fsync = tmp_path / "new" / "model.json", [], os.fsync

    def watch(descriptor):
        synced.append((os.fstat(descriptor).st_ino, path.exists()))
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", watch)
    model.save(path)
    assert synced == [(path.stat().st_ino, False), (path.parent.stat().st_ino, True), (tmp_path.stat().st_ino, True)]


@contextlib.contextmanager
def room_for(n_bytes):
    import resource

    previous = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (n_bytes, previous[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, previous)


@on_linux
def test_a_disk_that_takes_no_more_is_named_and_loses_nothing(model, tmp_path):
    def contents():
        return {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}

    use_every_kind_of_file(tmp_path, model)
    before = contents()
    for write in [
        lambda: model.save(tmp_path / "model.json"),
        lambda: model.to_xgboost(tmp_path / "export.json"),
        lambda: daskboost.Dataset(X, -Y, store=tmp_path / "bins", overwrite=True, n_jobs=1),
        lambda: daskboost.Dataset(da.from_array(X, 500), -Y, store=tmp_path / "bins", overwrite=True, n_jobs=2),
        lambda: daskboost.Dataset(X, Y, memory_limit="100kB", cache_dir=tmp_path),
        lambda: daskboost.train(X, Y, n_estimators=3, checkpoint_dir=tmp_path / "other"),
    ]:
        with pytest.raises(OSError, match=str(tmp_path)) as caught, room_for(1000):
            write()
        assert ".partial" not in str(caught.value)
    assert contents() == before


class Buckets(MemoryFileSystem):
    """Like s3fs, it takes a folder at the top for a bucket, which `makedirs` creates."""

    protocol = "buckets"

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.removeprefix("buckets://"))

    def pipe_file(self, path, value, **kwargs):
        if "/" + path.split("/")[1] not in self.pseudo_dirs:
            raise FileNotFoundError("The specified bucket does not exist")
        super().pipe_file(path, value, **kwargs)


class Share(fsspec.AbstractFileSystem):
    """Like SFTP, it has real folders and its own way to rename."""

    protocol, root_marker = "share", "/"
    ls, info, _open, makedirs, rmdir, rm_file, mv = (
        getattr(LocalFileSystem(), name) for name in ("ls", "info", "_open", "makedirs", "rmdir", "rm_file", "mv")
    )


def test_no_bucket_is_created(model):
    fsspec.register_implementation("buckets", Buckets, clobber=True)
    for write in (model.save, lambda url: daskboost.Dataset(X, Y, store=url)):
        with pytest.raises(FileNotFoundError, match=r"buckets://misspelt/x.*does not exist"):
            write("buckets://misspelt/x")
    assert not Buckets().exists("/misspelt")


def test_a_remote_file_system_with_real_folders_gets_them(model, tmp_path):
    fsspec.register_implementation("share", Share, clobber=True)
    use_every_kind_of_file(f"share://{tmp_path}/run[6]", model)
    assert len(list(tmp_path.glob("*/bins/bins-*"))) == 1


def test_the_default_scratch_folder_is_not_in_ram(monkeypatch):
    kinds = {mount.mountpoint: mount.fstype for mount in psutil.disk_partitions(all=True)}
    if kinds.get("/dev/shm") != "tmpfs":
        pytest.skip("needs a folder in RAM")
    monkeypatch.setattr(tempfile, "tempdir", "/dev/shm")
    assert os.stat(default_folder("/dev/shm")).st_dev != os.stat("/dev/shm").st_dev
    data = daskboost.Dataset(X, Y, memory_limit="100kB")
    links = [os.path.realpath(link) for link in Path("/proc/self/fd").iterdir()]
    assert any(link.startswith(f"{os.path.realpath(default_folder())}/") for link in links) and data.n_rows
