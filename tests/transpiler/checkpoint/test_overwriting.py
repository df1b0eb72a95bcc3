"""No call that writes loses what it cannot give back, widens permissions or leaves orphans."""

import json
import os
import pickle
import shutil
import stat

import numpy as np
import paddle
import pytest
from paddle import nn
from safetensors.numpy import load_file, save_file

import transpiler
from passes.errors import CheckpointError, TranspileError, TranspileWarning
from tests.support import layers
from tests.support.layers import Net, built, vectors
from transpiler import save_checkpoint, save_weights
from transpiler.checkpoint.exporting import export_weights
from transpiler.checkpoint.weight_folder import new_files

SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"


def masked():
    net = Net()
    net.twin = net.b
    net.register_buffer("mask", paddle.to_tensor([0.0, -np.inf]))
    return net


def adam(model):
    return paddle.optimizer.Adam(0.01, parameters=model.parameters())


def started(make=masked, optimizer=adam):
    paddle.disable_static()
    return transpiler.parallelize(*built(make, optimizer), vectors(0))


@pytest.fixture(scope="module")
def shared():
    trainer = started()
    return trainer, transpiler.state_dict(trainer)


@pytest.fixture
def trainer(shared):
    transpiler.set_state_dict(*shared)
    return shared[0]


@pytest.fixture
def weights(shared):
    return dict(shared[1])


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def assert_refused(words, folder, call, *arguments, **keywords):
    before = contents(folder)
    with pytest.raises(TranspileError, match=words):
        call(*arguments, **keywords)
    assert contents(folder) == before


def modes(folder):
    return {stat.S_IMODE(path.stat().st_mode) for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"vision.weight": np.ones(2)}, "`vision.weight`, which this model does not have"),
        ({"c.bias": np.ones(2)}, r"another model: its `c.bias` has shape \[2\]"),
        ({"c.bias": None}, "another model: it lacks `c.bias`"),
        ({"twin.bias": np.ones(4)}, "`twin.bias` .* differ, but are one tied weight"),
    ],
)
def test_other_weights_stay(trainer, weights, tmp_path, change, words):
    save_file({k: v for k, v in (weights | change).items() if v is not None}, tmp_path / SINGLE)
    assert_refused(words, tmp_path, save_weights, trainer, tmp_path)


def test_what_the_index_does_not_show_stays(trainer, weights, tmp_path):
    save_file(weights | {"unlisted": np.ones(1)}, tmp_path / "part.safetensors")
    index = {"weight_map": dict.fromkeys(weights, "part.safetensors")}
    (tmp_path / INDEX).write_text(json.dumps(index))
    assert_refused("`unlisted`", tmp_path, save_weights, trainer, tmp_path)
    for name in ("part.safetensors", INDEX):
        (tmp_path / name).write_text("damaged")
        assert_refused(f"Cannot tell .*{name}", tmp_path, save_weights, trainer, tmp_path)


def test_a_part_that_the_model_loaded_may_be_replaced(trainer, weights, tmp_path):
    save_file({"a.bias": weights["a.bias"]}, tmp_path / SINGLE)
    for name in ("model.pdparams", "pytorch_model.bin", "adapter.safetensors"):
        (tmp_path / name).write_text("stays")
    transpiler.load_weights(trainer, tmp_path, strict=False)
    for format in ("torch", "paddle"):
        save_weights(trainer, tmp_path, format=format)
    assert transpiler.load_weights(trainer, tmp_path).missing == []
    assert list(contents(tmp_path).values()).count(b"stays") == 3 and len(contents(tmp_path)) == 5


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_finite_weights_stay(trainer, tmp_path, value):
    for _ in range(2):  # the mask's infinity is no fault
        save_weights(trainer, tmp_path / "weights", dtype="bfloat16")
        save_checkpoint(tmp_path / "good", trainer)
        for name in ("m.safetensors", "m.pdparams"):
            export_weights(tmp_path / "good", tmp_path / name)
    transpiler.set_state_dict(trainer, {"c.bias": [value]}, strict=False)
    words = "`c.bias`.* NaN or infinite"
    assert_refused(words, tmp_path, save_weights, trainer, tmp_path / "weights")
    assert_refused(words, tmp_path, save_checkpoint, tmp_path / "good", trainer)
    transpiler.set_state_dict(trainer, {"a.bias": [np.nan] * 4}, strict=False)
    with pytest.warns(TranspileWarning, match="`a.bias`"):
        save_weights(trainer, tmp_path / "new")
    with pytest.warns(TranspileWarning, match="`a.bias`"):
        save_checkpoint(tmp_path / "bad", trainer)
    for name in ("m.safetensors", "m.pdparams"):
        assert_refused(words, tmp_path, export_weights, tmp_path / "bad", tmp_path / name)


def test_nan_in_a_tensor_that_training_never_writes_keeps_the_checkpoint(trainer, tmp_path):
    save_checkpoint(tmp_path, trainer)
    transpiler.set_state_dict(trainer, {"mask": [np.nan, 0.0]}, strict=False)
    assert_refused("`mask`", tmp_path, save_checkpoint, tmp_path, trainer)


def test_another_checkpoint_stays(trainer, tmp_path):
    plain, with_sgd = started(Net), started(optimizer=layers.sgd)
    save_checkpoint(tmp_path, trainer)
    assert_refused("`mask`, which this model", tmp_path, save_checkpoint, tmp_path, plain)
    assert_refused("another optimizer.*moment", tmp_path, save_checkpoint, tmp_path, with_sgd)
    manifest = json.loads((tmp_path / "manifest.json").read_text())
    (tmp_path / "manifest.json").write_text(json.dumps(manifest | {"version": 99}))
    assert_refused("version 99", tmp_path, save_checkpoint, tmp_path, trainer)
    save_checkpoint(small := tmp_path / "small", plain)
    larger = started(lambda: Net(lambda net, h: net.d(net.b(h)), d=nn.Linear(4, 4)))
    assert_refused("it lacks `d.bias`", small, save_checkpoint, small, larger)


def test_permissions_stay(trainer, weights, tmp_path):
    trainer.step(vectors(0))
    save_file(weights, tmp_path / SINGLE)

    def write_all():
        save_checkpoint(tmp_path / "checkpoint", trainer)
        for name in ("m.safetensors", "m.pdparams"):
            export_weights(tmp_path / "checkpoint", tmp_path / name)
        for name in ("step.json", "step.svg"):
            transpiler.save_trace(trainer, tmp_path / name)

    write_all()
    for path in tmp_path.rglob("*"):
        path.chmod(0o750 if path.is_dir() else 0o640)
    write_all()
    save_weights(trainer, tmp_path)
    assert modes(tmp_path) == {0o640}
    assert {stat.S_IMODE(each.stat().st_mode) for each in tmp_path.glob("*/save-*")} == {0o750}


def test_links_to_weights_are_replaced_but_a_hubs_cache_is_not(trainer, weights, tmp_path):
    snapshot, own = tmp_path / "snapshots/0abc", tmp_path / "own"
    for folder in (snapshot, own, tmp_path / "blobs"):
        folder.mkdir(parents=True)
    del weights["twin.weight"], weights["twin.bias"]
    save_file(weights, blob := tmp_path / "blobs/1def")
    before = blob.read_bytes()
    for folder in (snapshot, own):
        (folder / SINGLE).symlink_to(blob)
    save_checkpoint(tmp_path / "checkpoint", trainer)
    assert_refused("cache", tmp_path, save_weights, trainer, snapshot)
    assert_refused("cache", tmp_path, export_weights, tmp_path / "checkpoint", snapshot / SINGLE)
    export_weights(tmp_path / "checkpoint", own / SINGLE)
    save_weights(trainer, own)
    assert blob.read_bytes() == before and len(os.listdir(own)) == 2


@pytest.mark.parametrize("first", ["nothing", "one file", "a save"])
def test_a_kill_leaves_whole_weights_and_the_next_save_no_orphans(
    trainer, weights, tmp_path, monkeypatch, first
):
    """A copy made in mid-save is what a kill at that moment would leave."""
    (folder := tmp_path / "weights").mkdir()
    if first == "one file":
        save_file(weights, folder / SINGLE)
    if first == "a save":
        save_weights(trainer, folder)
    copies, fsync = [], os.fsync

    def copy_and_flush(descriptor):
        copies.append(shutil.copytree(folder, tmp_path / str(len(copies))))
        fsync(descriptor)

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", copy_and_flush)
        save_weights(trainer, folder)
    assert len(copies) > 3
    for copy in copies:
        if first != "nothing":
            assert transpiler.load_weights(trainer, copy).missing == []
        save_weights(trainer, copy)
        named = set(json.loads((copy / INDEX).read_text())["weight_map"].values())
        assert set(os.listdir(copy)) == {INDEX, *named}


def test_an_export_replaces_only_the_same_models_weights(trainer, weights, tmp_path):
    save_checkpoint(checkpoint := tmp_path / "checkpoint", trainer)
    save_file({"other": np.ones(1)}, tmp_path / "a.safetensors")
    paddle.save(nn.Linear(2, 2).state_dict(), str(tmp_path / "b.pdparams"))
    (tmp_path / "c.pdparams").write_bytes(pickle.dumps({"code": print}))
    (tmp_path / "d.safetensors").write_text("notes")
    for file, words in [
        (tmp_path / "a.safetensors", "`other`"),
        (tmp_path / "b.pdparams", "`weight`"),
        (tmp_path / "c.pdparams", "holds a print"),
        (tmp_path / "d.safetensors", "Cannot tell"),
        (next(checkpoint.glob("*/*.safetensors")), "a checkpoint's own files"),
    ]:
        assert_refused(words, tmp_path, export_weights, checkpoint, file)
    paddle.save(Net().state_dict(), str(tmp_path / "same.pdparams"))
    export_weights(checkpoint, tmp_path / "same.pdparams")
    export_weights(checkpoint, tmp_path / "new.safetensors")
    for found in (
        paddle.load(str(tmp_path / "same.pdparams")),
        load_file(tmp_path / "new.safetensors"),
    ):
        assert np.array_equal(found["a.weight"], weights["a.weight"])


def test_a_trace_replaces_only_a_trace(trainer, tmp_path):
    trainer.step(vectors(0))
    for name, text in (("config.json", "{}"), ("logo.svg", "<svg></svg>")):
        (tmp_path / name).write_text(text)
        assert_refused(
            "did not write it", tmp_path, transpiler.save_trace, trainer, tmp_path / name
        )


def test_two_jobs_do_not_save_weights_to_one_folder_at_once(trainer, tmp_path):
    with new_files(tmp_path, 1), pytest.raises(CheckpointError, match="Another job"):
        save_weights(trainer, tmp_path)
