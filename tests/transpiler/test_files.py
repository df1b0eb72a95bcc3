"""The one way in which files are written."""

import os
import stat
import subprocess
import sys

import pytest

from transpiler import files


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.mark.parametrize("old", [0o600, 0o640, 0o666])
def test_a_file_is_never_more_readable_than_the_one_that_it_replaces(tmp_path, old):
    (path := tmp_path / "file").write_text("old")
    path.chmod(old)
    with files.replacing(path) as file:
        assert {mode(each) for each in tmp_path.iterdir()} == {old}
        file.write(b"new")
    assert (path.read_text(), mode(path)) == ("new", old)


def test_a_new_file_follows_the_umask(tmp_path):
    before = os.umask(0o027)
    try:
        files.write_text(tmp_path / "file", "é")
    finally:
        os.umask(before)
    assert mode(tmp_path / "file") == 0o640 and (tmp_path / "file").read_bytes() == "é".encode()


def test_a_write_protected_file_stays(tmp_path, monkeypatch):
    (path := tmp_path / "file").write_text("old")
    path.chmod(0o400)
    if os.geteuid() == 0:  # who may write anything
        monkeypatch.setattr(os, "access", lambda *_: False)
    with pytest.raises(PermissionError, match="write-protected"):
        files.write_text(path, "new")
    assert path.read_text() == "old"


def test_a_failed_write_leaves_the_old_file_alone(tmp_path):
    (path := tmp_path / "file").write_text("old")
    with pytest.raises(KeyboardInterrupt), files.replacing(path) as file:
        file.write(b"half")
        raise KeyboardInterrupt
    assert list(tmp_path.iterdir()) == [path] and path.read_text() == "old"


def test_the_next_write_sweeps_a_killed_one_but_not_a_running_one(tmp_path):
    (path := tmp_path / "file").write_text("old")
    code = "import os, pathlib, sys; from transpiler import files\n"
    code += "with files.replacing(pathlib.Path(sys.argv[1])): os.kill(os.getpid(), 9)"
    assert subprocess.run([sys.executable, "-c", code, path]).returncode == -9
    assert len(os.listdir(tmp_path)) == 2 and path.read_text() == "old"
    with files.replacing(tmp_path / "running"):
        files.write_text(tmp_path / "other", "text")
    assert sorted(os.listdir(tmp_path)) == ["file", "other", "running"]


def test_text_goes_through_a_link(tmp_path):
    (tmp_path / "latest").symlink_to("file")
    files.write_text(tmp_path / "latest", "text")
    assert (tmp_path / "latest").is_symlink() and (tmp_path / "file").read_text() == "text"
