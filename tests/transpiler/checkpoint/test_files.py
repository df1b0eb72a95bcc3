"""The files of a checkpoint: damage, failed saves, export, and the format's first version."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import paddle
import pytest
from click.testing import CliRunner
from safetensors.numpy import load_file

from passes.errors import CheckpointError
from tests.support.checkpointing import after, assert_close, assert_equal, case, scope_of
from transpiler import load_checkpoint, save_checkpoint
from transpiler.checkpoint.manifest import _digest
from transpiler.cli.main import main as command

# Two steps of case() on two stages × two sharded replicas. It stays as it is for good.
VERSION_1 = Path(__file__).with_name("version_1")


@pytest.fixture
def folder(tmp_path):
    return Path(shutil.copytree(VERSION_1, tmp_path / "checkpoint"))


def export(*arguments):
    return CliRunner().invoke(command, ["export", *map(str, arguments)])


@pytest.mark.parametrize("saved", [VERSION_1, VERSION_1.with_name("version_2")], ids=["1", "2"])
def test_each_version_opens_whole(saved):
    with after(2, case(rows=(16,) * 4), rank=None) as plain:
        expected = {k: v for k, v in scope_of().items() if k.startswith("linear")}
        with after(0, plain.case) as run:
            assert tuple(load_checkpoint(saved, run.main)) == (2, {"epoch": 1, "name": "é"})
            assert_close({name: scope_of()[name] for name in expected}, expected)
            assert len(expected) == 6 * 5, "six parameters, each with four tensors of AdamW's"
            assert run.scheduler.state_dict() == plain.scheduler.state_dict()
            run.step(2)
            resumed = run.weights()
        plain.step(2)
        assert_close(resumed, plain.weights())


def tensor_file(folder):
    return max(folder.rglob("*.safetensors"))


def rewrite(path, change):
    path.write_bytes(change(path.read_bytes()))


def edit(folder, /, signed=False, **changes):
    content = json.loads((folder / "manifest.json").read_text()) | changes
    if signed:
        del content["sha256"]
        content["sha256"] = _digest(content)
    (folder / "manifest.json").write_text(json.dumps(content))


DAMAGE = {
    "short file": (lambda f: rewrite(tensor_file(f), lambda b: b[:-1]), "bytes, not the"),
    "flipped bit": (
        lambda f: rewrite(tensor_file(f), lambda b: b[:-1] + bytes([b[-1] ^ 1])),
        "altered",
    ),
    "lost file": (lambda f: tensor_file(f).unlink(), "is missing"),
    "short manifest": (lambda f: rewrite(f / "manifest.json", lambda b: b[:99]), "not whole JSON"),
    "binary manifest": (lambda f: rewrite(f / "manifest.json", lambda b: b"\x80\x04"), "JSON"),
    "altered step": (lambda f: edit(f, step=3), "altered"),
    "altered extra": (lambda f: edit(f, extra=None), "altered"),
    "newer": (lambda f: edit(f, version=3), "version 3, which is newer"),
    "foreign": (lambda f: (f / "manifest.json").write_text("[1]"), "not written by"),
    "outside": (lambda f: edit(f, signed=True, folder=".."), "outside the checkpoint"),
    "no ranks": (lambda f: edit(f, signed=True, ranks=0), "does not follow the format"),
}


@pytest.mark.parametrize("damage, message", DAMAGE.values(), ids=DAMAGE)
def test_damage_is_refused_and_changes_nothing(damage, message, folder):
    damage(folder)
    with after(0, case()) as run:
        before = scope_of()
        with pytest.raises(CheckpointError, match=message):
            load_checkpoint(folder, run.main, missing_ok=True)
        assert_equal(scope_of(), before)
        assert run.scheduler.last_epoch == 0
    result = export(folder, folder / "out.safetensors")
    assert result.exit_code == 2 and message in result.output
    assert not (folder / "out.safetensors").exists()


def test_manifest_may_be_reformatted(folder):
    rewrite(folder / "manifest.json", lambda b: b"\xef\xbb\xbf" + b.replace(b"\n", b"\r\n\t"))
    with after(0, case()) as run:
        assert load_checkpoint(folder, run.main).step == 2


def test_saving_replaces_only_our_files(folder):
    (old,) = folder.glob("save-*")
    unfinished = folder / f"save-{'0' * 16}"
    unfinished.mkdir()
    (unfinished / ".tmpAb12Cd").touch()
    (folder / "save-mine").mkdir()
    theirs = [folder / "notes.txt", old / "notes.txt", folder / "save-mine/rank-0-0.safetensors"]
    for path in theirs:
        path.write_text("mine")
    with after(1, case()) as run:
        save_checkpoint(folder, run.main)
        assert load_checkpoint(folder, run.main).step == 1
    assert all(path.read_text() == "mine" for path in theirs)
    assert not unfinished.exists() and list(old.iterdir()) == [old / "notes.txt"]
    (saved,) = set(folder.rglob("*.safetensors")) - set(theirs)
    assert saved.stat().st_mode == theirs[0].stat().st_mode


def test_someone_elses_file_is_not_overwritten(tmp_path):
    theirs = tmp_path / "manifest.json"
    theirs.write_text('{"name": "an app"}')
    with after(0, case()) as run:
        for target, message in [(tmp_path, "would be overwritten"), (theirs, "is a file")]:
            with pytest.raises(CheckpointError, match=message):
                save_checkpoint(target, run.main)
    assert list(tmp_path.iterdir()) == [theirs] and theirs.read_text() == '{"name": "an app"}'


def test_a_damaged_checkpoint_can_be_replaced(folder):
    (folder / "manifest.json").write_text("")
    with after(1, case()) as run:
        save_checkpoint(folder, run.main)
        assert load_checkpoint(folder, run.main).step == 1
    assert len(list(folder.iterdir())) == 2


def test_at_every_flush_the_folder_holds_a_whole_checkpoint(folder, tmp_path, monkeypatch):
    """A copy made in mid-save is what a kill at that moment would leave."""
    copies, flushed, fsync = [], [], os.fsync

    def copy_and_flush(descriptor):
        copies.append(shutil.copytree(folder, tmp_path / str(len(copies))))
        flushed.append(os.fstat(descriptor).st_ino)
        fsync(descriptor)

    with after(3, case()) as run:
        with monkeypatch.context() as patch:
            patch.setattr(os, "fsync", copy_and_flush)
            save_checkpoint(folder, run.main)
        steps = [load_checkpoint(copy, run.main).step for copy in copies]
    assert steps == [2] * (len(steps) - 1) + [3]
    assert {path.stat().st_ino for path in folder.rglob("*")} <= set(flushed[:-1])
    assert flushed[-1] == folder.stat().st_ino


def test_exports_load_in_plain_paddle(tmp_path):
    for name in ("model.pdparams", "model.safetensors"):
        result = export(VERSION_1, tmp_path / "new" / name)
        assert result.exit_code == 0 and "6 tensors from step 2" in result.output
    assert len(list((tmp_path / "new").iterdir())) == 2
    with after(2, case(rows=(16,) * 2), rank=None) as plain:
        expected = plain.weights()
    assert_close(load_file(tmp_path / "new/model.safetensors"), expected)
    loaded = paddle.load(str(tmp_path / "new/model.pdparams"), return_numpy=True)
    assert_close(loaded, expected)
    main = paddle.static.Program()
    with paddle.static.scope_guard(paddle.static.Scope()), paddle.utils.unique_name.guard():
        with paddle.static.program_guard(main, startup := paddle.static.Program()):
            case().build()
        paddle.static.Executor().run(startup)
        paddle.static.load(main, str(tmp_path / "new/model"))
        assert_equal({k: np.array(v) for k, v in main.state_dict().items()}, loaded)


def test_export_refuses_bad_arguments(folder):
    (folder / "taken.safetensors").mkdir()
    for arguments, message in [
        ([folder, folder / "model.bin"], ".pdparams or .safetensors"),
        ([folder / "absent", folder / "m.pdparams"], "no checkpoint"),
        ([folder / "manifest.json", folder / "m.pdparams"], "not a folder"),
        ([folder, folder / "m.pdparams", "--replica", 2], "no replica 2"),
        ([folder, folder / "taken.safetensors"], "Cannot export"),
    ]:
        result = export(*arguments)
        assert result.exit_code == 2 and message in result.output
    assert len(list(folder.iterdir())) == 3


def test_export_to_safetensors_does_not_import_paddle(tmp_path):
    code = "import sys; sys.modules['paddle'] = None; from transpiler.cli.main import main; main()"
    file = tmp_path / "model.safetensors"
    subprocess.run([sys.executable, "-c", code, "export", VERSION_1, file], check=True, timeout=60)
    assert len(load_file(file)) == 6
