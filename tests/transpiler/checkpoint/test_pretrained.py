"""Hugging Face folders, which the safetensors library reads and writes on the other side."""

import json

import ml_dtypes
import numpy as np
import paddle
import pytest
from paddle import nn
from safetensors.numpy import load_file, save_file

import transpiler
from passes.errors import CheckpointError
from tests.support import layers, scripting
from tests.support.layers import Net, built, vectors
from transpiler.checkpoint import weight_files

INDEX = "model.safetensors.index.json"


def tied_net():
    net = Net()
    net.twin = net.b
    return net


@pytest.fixture(scope="module")
def trainer():
    paddle.disable_static()
    return transpiler.parallelize(*built(tied_net), vectors(0), pipeline_degree=2)


@pytest.fixture
def weights(trainer):
    """As PyTorch has them, with a tied weight once."""
    rng, own = np.random.default_rng(0), transpiler.state_dict(trainer)
    drawn = {key: rng.normal(size=array.T.shape).astype("float32") for key, array in own.items()}
    return {key: array for key, array in drawn.items() if not key.startswith("twin")}


def sharded(folder, weights):
    names = {key: f"part-{key[0]}.safetensors" for key in weights}
    for name in set(names.values()):
        save_file({key: weights[key] for key in weights if names[key] == name}, folder / name)
    (folder / INDEX).write_text(json.dumps({"weight_map": names}), encoding="utf-8-sig")
    return names


def saved_in(folder):
    names = json.loads((folder / INDEX).read_text())["weight_map"]
    assert {path.name for path in folder.glob("*.safetensors")} == set(names.values())
    return {key: load_file(folder / name)[key] for key, name in names.items()}


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, np.float16, np.float32, np.float64])
def test_weights_come_back_in_any_float_type(trainer, weights, tmp_path, dtype, monkeypatch):
    monkeypatch.setattr(weight_files, "_PIECE", 5)
    weights = {key: array.astype(dtype) for key, array in weights.items()}
    sharded(tmp_path, {**weights, "extra": np.zeros(2)})
    assert tuple(transpiler.load_weights(trainer, tmp_path, format="torch")) == ([], ["extra"])
    own = transpiler.state_dict(trainer)
    for key, array in weights.items():
        assert np.array_equal(own[key], array.T.astype("float32"))
    assert np.array_equal(own["twin.weight"], own["b.weight"])
    (tmp_path / "part-e.safetensors").unlink()  # which has `extra`
    for _ in range(2):  # each replaces what is there
        transpiler.save_weights(trainer, tmp_path, format="torch", dtype=dtype)
    again = saved_in(tmp_path)
    assert again.keys() == weights.keys()
    assert all(again[k].dtype == dtype and np.array_equal(again[k], weights[k]) for k in weights)


def test_a_part_of_the_weights_under_other_keys(trainer, tmp_path):
    before, bias = transpiler.state_dict(trainer), np.arange(4, dtype="float32")
    save_file({"old.bias": bias}, tmp_path / "any.safetensors")
    rename = {"old.bias": "a.bias"}
    with pytest.raises(CheckpointError, match=r"lacks `a.weight`.*strict=False"):
        transpiler.load_weights(trainer, tmp_path, rename=rename)
    missing, _ = transpiler.load_weights(trainer, tmp_path, strict=False, rename=rename.get)
    assert set(missing) == before.keys() - {"a.bias"}
    transpiler.set_state_dict(trainer, {"c.bias": [3.0]}, strict=False)
    layers.assert_same_weights(
        transpiler.state_dict(trainer), before | {"a.bias": bias, "c.bias": 3}
    )


def cut_short(folder, names):
    path = folder / names["c.weight"]
    path.write_bytes(path.read_bytes()[:-3])


def pointing_out(folder, names):
    (folder / INDEX).write_text(json.dumps({"weight_map": names | {"c.bias": "../x.safetensors"}}))


@pytest.mark.parametrize(
    ("change", "spoil", "words"),
    [
        (
            {},
            lambda folder, names: (folder / names["c.bias"]).unlink(),
            "part-c.*missing.*`c.weight`",
        ),
        ({}, cut_short, "part-c.safetensors is cut short, in `c.weight`"),
        (
            {},
            lambda f, names: (f / names["c.bias"]).write_text("version https"),
            "part-c.*`c.weight`",
        ),
        ({}, pointing_out, "index.json puts `c.bias` in ../x.safetensors, which is outside"),
        ({}, lambda folder, _: (folder / INDEX).write_text("[]"), "not JSON with a weight_map"),
        ({}, lambda folder, _: (folder / INDEX).unlink(), "3 .safetensors files and no"),
        ({"c.bias": np.zeros(2, "float32")}, None, r"`c.bias` in .*part-c.* has shape \[2\]"),
        ({"c.weight": np.zeros((4, 1), "float32")}, None, "It is transposed"),
        ({"c.bias": np.zeros(1, "int64")}, None, "`c.bias` in .* is I64"),
        ({"twin.bias": np.ones(4, "float32")}, None, "`b.bias` in .* and `twin.bias` in .* differ"),
    ],
)
def test_a_fault_is_named_and_changes_nothing(trainer, weights, tmp_path, change, spoil, words):
    names, before = sharded(tmp_path, weights | change), transpiler.state_dict(trainer)
    if spoil:
        spoil(tmp_path, names)
    with pytest.raises(CheckpointError, match=words):
        transpiler.load_weights(trainer, tmp_path, format="torch")
    layers.assert_same_weights(transpiler.state_dict(trainer), before, 0)


def test_a_failed_save_leaves_the_folder_as_it_was(trainer, weights, tmp_path):
    save_file(weights, tmp_path / "model.safetensors")
    transpiler.set_state_dict(trainer, {"c.bias": [1e6]}, strict=False)
    with pytest.raises(CheckpointError, match=r"`c.bias` has values too large for float16"):
        transpiler.save_weights(trainer, tmp_path, dtype="float16")
    assert [path.name for path in tmp_path.iterdir()] == ["model.safetensors"]
    transpiler.save_weights(trainer, tmp_path)
    assert saved_in(tmp_path)["c.bias"] == 1e6


class Reordered(Net):
    def __init__(self):
        nn.Layer.__init__(self)
        self.b, self.a, self.c = nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 1)
        self.middle = lambda net, h: net.b(h)


def adam(model=None):
    return paddle.optimizer.Adam(0.05, parameters=model and model.parameters())


def test_a_checkpoint_goes_by_keys_through_both_doors(tmp_path):
    paddle.disable_static()
    reference, optimizer = built(Net, adam)
    trainer = transpiler.parallelize(*built(Net, adam), vectors(0))
    trainer.step(vectors(0))
    transpiler.save_checkpoint(tmp_path, trainer)
    with scripting.fresh_programs() as (main, _):
        model = Reordered()
        loss = model(paddle.static.data("x", [-1, 4]), paddle.static.data("y", [-1, 1]))
        scripting.pipelined(adam()).minimize(loss)
        scripting.start()
        with pytest.raises(CheckpointError, match=r"another model.*layer="):
            transpiler.load_checkpoint(tmp_path, main)
        transpiler.load_checkpoint(tmp_path, main, layer=model)
        scripting.run(main, dict(zip("xy", vectors(1))))
        transpiler.save_checkpoint(tmp_path, main, layer=model)
        transpiler.save_checkpoint(tmp_path / "by name", main)
        assert transpiler.load_checkpoint(tmp_path / "by name", main, layer=model).step == 2
    trainer = transpiler.parallelize(*built(Reordered, adam), vectors(0))
    assert transpiler.load_checkpoint(tmp_path, trainer).step == 2
    trainer.step(vectors(2))
    for step in range(3):
        layers.eager_step(reference, optimizer, vectors(step))
    layers.assert_same_weights(transpiler.state_dict(trainer), layers.weights_of(reference), 1e-3)
