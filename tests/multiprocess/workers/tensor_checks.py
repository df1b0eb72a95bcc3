"""Tensor ranks against eager training. Arguments: a folder, and the checks or models to run."""

import sys
import traceback
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest
from paddle import nn
from safetensors.numpy import load_file

import transpiler
from passes.errors import CheckpointError, PeerError
from tests.support import layers
from tests.support.block_training import (
    assert_merges_gradients,
    assert_resumes_under_each,
    start,
    step,
)
from tests.support.blocks import AWKWARD, SPELLINGS, Model, sliced, text
from tests.support.layers import assert_same_weights, built, lamb
from transpiler.checkpoint.exporting import export_weights
from transpiler.runtime.pipeline import Pipeline

FOLDER, WORLD = Path(sys.argv[1]), transpiler.world()
WORLD.barrier()
paddle.set_device("cpu")  # for the eager reference; the ranks keep their devices
FUSED = partial(Model, project=sliced, keys=2, gated=True)


def trains(make, optimizer=layers.sgd, batch=text, **options):
    options = {"tensor_degree": 2, "pipeline_degree": 1, "tolerance": 5e-4, **options}
    trainer, reference = layers.assert_trains_as_eager(make, batch, optimizer, **options)
    pipeline = Pipeline.find(trainer)
    here, splits = pipeline.here, pipeline.program.shards_on("tensor")
    own = {name: here.read(name).tobytes().hex() for name in here.held if name not in splits}
    copies = WORLD.all_gather(own)
    assert all(copies[rank] == own for rank in pipeline.mesh.along(here.rank, "tensor"))
    return trainer, reference


def spelling(make):
    trainer, reference = trains(make)
    batch = {"tokens": text(1)["tokens"]}
    wanted = layers.eager_result(reference, batch).numpy()
    np.testing.assert_allclose(trainer.predict(batch), wanted, atol=2e-4)


def momentum(model):
    clip = nn.ClipGradByNorm(0.05)
    return paddle.optimizer.Momentum(0.1, 0.9, model.parameters(), weight_decay=0.1, grad_clip=clip)


def optimizers():
    for optimizer in (layers.adamw, lamb, momentum):
        trains(FUSED, optimizer, sharding=WORLD.size > 2)


def gradient_norm():
    reference, trainer = built(FUSED)[0], start(*built(FUSED), tensor_degree=2)
    step(trainer, 0)
    layers.eager_loss(reference, text(0)).backward()
    wanted = np.sqrt(sum(float(p.grad.square().sum()) for p in reference.parameters()))
    assert transpiler.last_step(trainer).grad_norm == pytest.approx(wanted, 1e-4)


def checkpoints():
    make = partial(FUSED, blocks=2, vocabulary=101)
    sharded = {"tensor_degree": 2, "sharding": True}
    layouts = [sharded, {"pipeline_degree": 2}, {"tensor_degree": WORLD.size}, sharded]
    trainer = assert_resumes_under_each(make, layouts, FOLDER / "saved")
    file = FOLDER / f"exported{WORLD.rank}.safetensors"
    export_weights(FOLDER / "saved", file)
    assert_same_weights(load_file(file), transpiler.state_dict(trainer), 0)


def weights():
    def lazy(**options):
        paddle.seed(3)
        with paddle.LazyGuard():
            model = FUSED(vocabulary=601, tied=False)
            model.blocks[0].out = nn.Linear(16, 16, nn.initializer.Orthogonal())
        return start(model, layers.sgd(model), **options)

    split, whole = lazy(tensor_degree=2), lazy()
    drawn = transpiler.state_dict(whole)
    assert_same_weights(transpiler.state_dict(split), drawn, 0)
    held = transpiler.layout(split).parameters
    assert held["table.weight"] == (301 - WORLD.rank % 2, 16)
    assert held["blocks.0.qkv.0.weight"] == (16, 16)
    step(split, 0)
    trained = transpiler.state_dict(split)
    for format in ("torch", "paddle"):
        transpiler.save_weights(split, FOLDER / format, format=format)
        transpiler.set_state_dict(whole, drawn)
        transpiler.load_weights(whole, FOLDER / format, format=format)
        assert_same_weights(transpiler.state_dict(whole), trained, 0)
        transpiler.set_state_dict(split, drawn)
        assert_same_weights(transpiler.state_dict(split), drawn, 0)
        transpiler.load_weights(split, FOLDER / format, format=format)
        assert_same_weights(transpiler.state_dict(split), trained, 0)
    transpiler.set_state_dict(split, {"table.weight": drawn["table.weight"] + 1e6}, strict=False)
    with pytest.raises(CheckpointError, match=r"table.weight. has values too large"):
        transpiler.save_weights(split, FOLDER / "half", dtype="float16")
    assert np.isfinite(step(split, 1))


class Noisy(nn.Layer):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(4, 64), nn.Linear(64, 32)

    def forward(self, x):
        return F.dropout(self.down(F.dropout(self.up(x), 0.5)), 0.5).sum()


def dropout():
    """Ranks are seeded differently. A bias stays 1 where dropout has dropped it in both rows."""
    for recompute in (False, True):
        paddle.seed(WORLD.rank)
        model, batch = Noisy(), (np.zeros((2, 4), "float32"),)
        model.down.weight.set_value(np.ones((64, 32), "float32"))
        model.up.bias.set_value(np.ones(64, "float32"))
        trainer = transpiler.parallelize(
            model, layers.sgd(model), batch, tensor_degree=2, recompute=recompute
        )
        losses = WORLD.all_gather(trainer.step(batch))
        assert losses[0] == losses[1]
        first, second = np.split(transpiler.state_dict(trainer)["up.bias"] == 1, 2)
        assert first.any() and (first != second).any()


def words_out_of_range():
    model = Model()
    trainer = start(model, layers.sgd(model), tensor_degree=2)
    with pytest.raises((ValueError, PeerError), match=r"expected >= 0|should be less"):
        trainer.step({**text(0), "labels": text(0)["labels"] * 0 + 19})


def nothing_to_split():
    def make():
        return layers.Net(
            lambda net, h: net.b(h.reshape([-1, 4, 1])).flatten(1),
            b=nn.Conv1D(4, 4, 99, padding=49),
        )

    with pytest.warns(transpiler.TranspileWarning, match=r"splits only \d%.*`b.weight` is whole"):
        trains(make, batch=layers.vectors)


def strategies():
    deep = partial(FUSED, blocks=2)
    pipelined = {"pipeline_degree": WORLD.size // 2}
    for mode in ("F-then-B", "ZBH1", "ZBV", "auto"):
        trains(deep, schedule_mode=mode, steps=2, **pipelined)
    trains(deep, recompute=True, **pipelined)
    trains(SPELLINGS["one-key-tiled"], layers.adamw, schedule_mode="ZBH1", recompute=True)
    trains(deep, amp=True, amp_configs={"use_pure_bf16": True}, tolerance=0.3, steps=1, **pipelined)

    def in_batch_negatives(model, batch):
        means = model(batch["tokens"]).mean(1)
        return F.cross_entropy(means @ means.T, paddle.arange(means.shape[0])) / 10

    trains(deep, loss=in_batch_negatives, whole_batch=True, tolerance=2e-3, **pipelined)


def gradient_merge():
    assert_merges_gradients(FUSED, tensor_degree=2, sharding=True)


def three_axes():
    trains(partial(FUSED, blocks=2), layers.adamw, pipeline_degree=2, sharding=True, steps=2)


warnings.simplefilter("error", transpiler.TranspileWarning)
failed = []
for name in sys.argv[2:]:
    try:
        spelling(make) if (make := (SPELLINGS | AWKWARD).get(name)) else globals()[name]()
        print(name, "passed")
    except Exception:
        traceback.print_exc()
        failed.append(name)
sys.exit(f"failed: {failed}" if failed else 0)
