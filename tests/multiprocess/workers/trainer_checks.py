"""Trainers on real ranks against eager training. Arguments: a folder, and the checks to run."""

import json
import sys
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import paddle
import pytest
from paddle import nn

import transpiler
from passes.errors import CheckpointError, FeedError
from tests.support import layers
from tests.support.layers import LanguageModel, Net, assert_trains_as_eager, built, tokens, vectors

FOLDER, WORLD = Path(sys.argv[1]), transpiler.world()
WORLD.barrier()
paddle.set_device("cpu")  # for the eager reference; the ranks keep their devices


def tied_model_with_other_lengths():
    trainer, reference = assert_trains_as_eager(
        LanguageModel, tokens, layers.adamw, cuts=["blocks.1"]
    )
    held, stages = transpiler.layout(trainer).parameters, transpiler.layout(trainer).stages
    assert {name.split(".")[1] for name in held} == {"weight", str(stages[0])}
    batch = {"tokens": tokens(0)["tokens"]}
    wanted = layers.eager_result(reference, batch)["logits"].numpy()
    np.testing.assert_allclose(trainer.predict(batch)["logits"], wanted, atol=1e-4)
    assert transpiler.last_step(trainer).grad_norm > 0
    transpiler.save_trace(trainer, FOLDER / "trace.json")
    events = json.loads((FOLDER / "trace.json").read_text())["traceEvents"]
    assert "table to blocks.0" in {event["args"].get("sublayers") for event in events}

    transpiler.save_weights(trainer, FOLDER / "weights", format="torch")
    paddle.seed(WORLD.rank)
    with paddle.LazyGuard():
        lazy = LanguageModel()
    server = transpiler.parallelize(lazy, None, batch, pipeline_degree=2, accumulate_steps=2)
    drawn = WORLD.all_gather(transpiler.state_dict(server)["table.weight"].tolist())
    assert all(each == drawn[0] for each in drawn)
    transpiler.load_weights(server, FOLDER / "weights", format="torch")
    np.testing.assert_allclose(server.predict(batch)["logits"], wanted, atol=1e-4)
    WORLD.barrier()
    if WORLD.is_primary:
        (FOLDER / "weights" / "model-00002-of-00002.safetensors").unlink()
    WORLD.barrier()
    with pytest.raises(CheckpointError, match=r"00002.safetensors is missing.*`blocks.1"):
        transpiler.load_weights(server, FOLDER / "weights", format="torch")


def weight_that_only_evaluation_uses():
    def middle(net, h):
        return net.b(h) if net.training else net.other(net.b(h))

    assert_trains_as_eager(lambda: Net(middle, other=nn.Linear(4, 4)), cuts=["b"])


def ranks_that_differ():
    paddle.seed(WORLD.rank)
    model = LanguageModel()
    trainer = transpiler.parallelize(model, layers.sgd(model), tokens(0), pipeline_degree=2)
    with pytest.raises(FeedError, match=r"one pipeline, but gave trainer.step different shapes"):
        trainer.step(tokens(0, rows=4 + WORLD.rank))
    with pytest.raises(FeedError, match="Rank 1: The batch is a str"):
        trainer.step("text" if WORLD.rank == 1 else tokens(0))
    trainer.step(tokens(0))
    copies = WORLD.all_gather(trainer._first.here.read("table.weight").tolist())
    assert all(each == copies[0] for each in copies)


def replicas_with_their_own_lengths():
    parts = [tokens(rank, rows=4, length=3 + rank) for rank in range(WORLD.size)]

    def loss(model, batch):
        return model(**batch)[1].square().mean([1, 2]).mean()

    reference, optimizer = built(LanguageModel)
    trainer = transpiler.parallelize(*built(LanguageModel), parts[WORLD.rank], loss=loss)
    trainer.step(parts[WORLD.rank])
    (sum(layers.eager_loss(reference, part, loss) for part in parts) / len(parts)).backward()
    optimizer.step()
    layers.assert_same_weights(transpiler.state_dict(trainer), layers.weights_of(reference))


def resumed_optimizer(model):
    optimizer = layers.adamw(model)
    layers.eager_step(model, optimizer, tokens(5))
    return optimizer


def schedules_and_strategies():
    deep = partial(LanguageModel, 4)
    for mode in ("F-then-B", "ZBH1", "ZBV", "auto"):
        assert_trains_as_eager(deep, tokens, schedule_mode=mode, steps=2)
    assert_trains_as_eager(deep, tokens, chunks=2, recompute=True, checkpoints=["blocks.1"])
    assert_trains_as_eager(LanguageModel, tokens, resumed_optimizer, sharding=True)
    amp = {"amp": True, "amp_configs": {"use_pure_bf16": True}}
    trainer, reference = assert_trains_as_eager(Net, tolerance=0.05, **amp)
    assert trainer.evaluate(vectors(0)) != pytest.approx(
        float(layers.eager_loss(reference, vectors(0))), 1e-6
    )


warnings.simplefilter("error", transpiler.TranspileWarning)
for name in sys.argv[2:]:
    globals()[name]()
    print(name, "passed")
