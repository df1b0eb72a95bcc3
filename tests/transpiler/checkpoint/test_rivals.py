"""Other jobs in the same folder, and paths that only look like a fresh start."""

import contextlib
import errno
import fcntl
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pytest

from passes.errors import CheckpointError
from tests.support.checkpointing import after, case
from transpiler import load_checkpoint, save_checkpoint
from transpiler.checkpoint import folder as files
from transpiler.checkpoint.exporting import export_weights
from transpiler.checkpoint.manifest import read_manifest
from transpiler.checkpoint.reader import Reader

VERSION_1 = Path(__file__).with_name("version_1")


@pytest.fixture
def folder(tmp_path):
    return Path(shutil.copytree(VERSION_1, tmp_path / "run/checkpoint"))


@pytest.fixture(scope="module")
def main():
    with after(1, case()) as run:
        yield run.main


def rival_saves(directory, step=7):
    """What another job's first rank does to the folder."""
    manifest = read_manifest(VERSION_1)
    with files.new_save(directory) as name:
        for file in (VERSION_1 / manifest.folder).iterdir():
            shutil.copy(file, directory / name)
        files.commit(directory, replace(manifest, folder=name, step=step))


def once_before(monkeypatch, owner, name, action):
    plain = getattr(owner, name)

    def interrupted(*arguments):
        monkeypatch.setattr(owner, name, plain)
        action()
        return plain(*arguments)

    monkeypatch.setattr(owner, name, interrupted)


def without_locks(monkeypatch):
    def flock(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "flock", flock)


@pytest.mark.parametrize("moment", ["write_tensors", "commit"])
def test_a_save_survives_a_rivals(moment, folder, main, monkeypatch):
    once_before(monkeypatch, files, moment, lambda: rival_saves(folder))
    save_checkpoint(folder, main, "ours")
    assert load_checkpoint(folder, main).extra == "ours"
    assert len(list(folder.iterdir())) == 2


@pytest.mark.parametrize("moment", ["write_tensors", "commit"])
def test_without_locks_one_of_two_saves_is_refused(moment, folder, main, monkeypatch):
    without_locks(monkeypatch)
    once_before(monkeypatch, files, moment, lambda: rival_saves(folder))
    with pytest.raises(CheckpointError, match="no other job saves to"):
        save_checkpoint(folder, main)
    assert load_checkpoint(folder, main).step == 7


def test_loads_and_exports_finish_the_save_that_they_began_on(folder, main, monkeypatch):
    once_before(monkeypatch, Reader, "check", lambda: rival_saves(folder, 7))
    assert load_checkpoint(folder, main).step == 2
    once_before(monkeypatch, Reader, "check", lambda: rival_saves(folder, 8))
    assert export_weights(folder, folder.parent / "model.safetensors") == (7, 6)
    once_before(monkeypatch, files, "_locked", lambda: rival_saves(folder, 9))
    assert load_checkpoint(folder, main).step == 9


@pytest.mark.parametrize("has_locks", [True, False])
def test_three_savers_never_leave_the_folder_without_a_checkpoint(has_locks, folder, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda _: None)
    refusals = ()
    if not has_locks:
        without_locks(monkeypatch)
        refusals = (CheckpointError, OSError)

    def job(_):
        for _ in range(25):
            with contextlib.suppress(*refusals):
                rival_saves(folder)
            with files.pinned(folder) as manifest:
                try:
                    Reader(folder, manifest).check(manifest.files)
                except refusals:
                    assert read_manifest(folder).folder != manifest.folder

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(job, range(3)))


def test_a_path_that_just_misses_a_checkpoint_is_no_fresh_start(folder, main, tmp_path):
    (save,) = folder.glob("save-*")
    (tmp_path / "latest").symlink_to("unmounted")
    for path, message in [
        (tmp_path, f"There is one in {folder}"),
        (folder.parent, f"There is one in {folder}"),
        (save, f"a part of the checkpoint in {folder}"),
        (tmp_path / "latest", "is a link to unmounted"),
        (tmp_path / "latest/checkpoint", "is a link to unmounted"),
    ]:
        with pytest.raises(CheckpointError, match=message):
            load_checkpoint(path, main, missing_ok=True)
    (tmp_path / "other/app").mkdir(parents=True)
    (tmp_path / "other/app/manifest.json").write_text("{}")
    for path in (tmp_path / "other", tmp_path / "new", folder / "best"):
        assert tuple(load_checkpoint(path, main, missing_ok=True)) == (0, None)


def test_files_without_their_manifest_stay_until_a_save_succeeds(folder, main, monkeypatch):
    (folder / "manifest.json").unlink()
    before = sorted(folder.rglob("*"))
    once_before(monkeypatch, files, "commit", lambda: 1 / 0)
    with pytest.raises(CheckpointError, match="ZeroDivisionError"):
        save_checkpoint(folder, main)
    assert sorted(folder.rglob("*")) == before
    with pytest.raises(CheckpointError, match="the manifest was lost"):
        load_checkpoint(folder, main, missing_ok=True)
    save_checkpoint(folder, main)
    assert len(list(folder.iterdir())) == 2


def test_a_killed_first_save_is_a_fresh_start(main, tmp_path, monkeypatch):
    """So is a kill while the next save clears that away."""
    copies = [tmp_path / "while writing", tmp_path / "while tidying"]
    once_before(monkeypatch, files, "commit", lambda: shutil.copytree(tmp_path / "a", copies[0]))
    save_checkpoint(tmp_path / "a", main)
    shutil.copytree(copies[0], tmp_path / "b")
    once_before(monkeypatch, Path, "unlink", lambda: shutil.copytree(tmp_path / "b", copies[1]))
    save_checkpoint(tmp_path / "b", main)
    for copy in copies:
        assert list(copy.rglob("*.safetensors"))
        assert tuple(load_checkpoint(copy, main, missing_ok=True)) == (0, None)


def test_a_tilde_means_home(main, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    save_checkpoint("~/new", main, "at home")
    assert read_manifest(tmp_path / "home/new").extra == "at home"
    assert load_checkpoint("~/new", main).extra == "at home"
    shutil.copytree(VERSION_1, tmp_path / "~/old")  # where the first release put it
    with pytest.raises(CheckpointError, match=f"there is one in {tmp_path}/~/old"):
        load_checkpoint("~/old", main, missing_ok=True)
