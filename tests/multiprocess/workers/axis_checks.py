"""Sharded weights and split tokens against eager training. Arguments: a folder, and the checks."""

import re
import sys
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest
from paddle import nn

import transpiler
from tests.support import layers
from tests.support.block_training import (
    assert_merges_gradients,
    assert_resumes_under_each,
    stage,
    start,
    step,
)
from tests.support.blocks import AWKWARD, SPELLINGS, Model, fused, sliced, text
from tests.support.layers import adam, assert_same_weights, built, lamb, weights_of
from transpiler.runtime.pipeline import Pipeline

FOLDER, WORLD = Path(sys.argv[1]), transpiler.world()
WORLD.barrier()
paddle.set_device("cpu")  # for the eager reference; the ranks keep their devices
DEEP = partial(Model, blocks=2, project=sliced, attend=fused, keys=2, gated=True)
CONTEXT = {"context_degree": 2}


def trains(make=DEEP, optimizer=layers.sgd, batch=text, **options):
    options = {"pipeline_degree": 1, "tolerance": 5e-4, **options}
    return layers.assert_trains_as_eager(make, batch, optimizer, **options)


def calls_in(trainer, type):
    return [op for op in Pipeline.find(trainer).program.ops if op.type == type]


def spelling(make):
    trainer, reference = trains(make, **CONTEXT)
    assert calls_in(trainer, "reshard")
    for length in (7, 1):  # which leaves a rank no token
        batch = {"tokens": text(1)["tokens"][:, :length]}
        wanted = layers.eager_result(reference, batch).numpy()
        np.testing.assert_allclose(trainer.predict(batch), wanted, atol=2e-4)


def attention_is_split_by_heads():
    trainer, _ = trains(optimizer=adam, **CONTEXT)
    assert len(calls_in(trainer, "all_to_all")) == 2 * 2 * 4
    types = Pipeline.find(trainer).program.types
    gathered = [types[op.outputs[0]].shape for op in calls_in(trainer, "all_gather")]
    assert set(gathered) <= {(-1,), (-1, 1)}, gathered  # the tokens' losses


def wide_values_keep_only_their_shapes():
    """No other op of this model needs the number of tokens."""

    def make():
        return nn.Sequential(nn.Embedding(19, 512), nn.Tanh(), nn.Linear(512, 19))

    def loss(model, batch):
        table, squash, head = model
        x = table(batch["tokens"])
        return F.cross_entropy(head(squash(x * 2 + x)), batch["labels"])

    trains(make, loss=loss, steps=2, **CONTEXT)


def frozen_weights_are_sharded_too():
    def make():
        model = DEEP()
        model.table.weight.stop_gradient = model.blocks[0].up.weight.stop_gradient = True
        return model

    trainer, reference = trains(make, adam, **stage(3))
    held, whole = transpiler.layout(trainer).parameters, reference.state_dict()
    assert all(np.prod(shape) < 0.6 * whole[key].size for key, shape in held.items())


def replicas_evaluate_their_own_batches():
    trainer, reference = trains(steps=1, **stage(3))
    batch = layers.tokens(WORLD.rank, rows=1 + 2 * WORLD.rank, length=5 + WORLD.rank)
    assert trainer.evaluate(batch) == pytest.approx(
        float(layers.eager_loss(reference, batch)), 1e-4
    )
    with pytest.raises(transpiler.TranspileError):
        trainer.evaluate(layers.each(batch, lambda array: array[: WORLD.rank]))
    assert np.isfinite(step(trainer, 1))


def a_replica_without_rows():
    for number in (2, 3):
        trains(batch=lambda n: layers.tokens(n, rows=(8, 1, 3)[n], length=5), **stage(number))


def gradient_norm():
    reference = built(DEEP)[0]
    layers.eager_loss(reference, text(0)).backward()
    wanted = np.sqrt(sum(float(p.grad.square().sum()) for p in reference.parameters()))
    for options in (stage(3, sharding_degree=2), CONTEXT, CONTEXT | stage(1)):
        step(trainer := start(*built(DEEP), **options), 0)
        assert transpiler.last_step(trainer).grad_norm == pytest.approx(wanted, 1e-4)


def checkpoints():
    split = {"tensor_degree": 2}
    layouts = [stage(3), CONTEXT | stage(1), split | stage(3), CONTEXT, stage(2, sharding_degree=2)]
    assert_resumes_under_each(DEEP, layouts, FOLDER / "saved")


def weights():
    for options in (stage(3), CONTEXT | stage(3)):
        with paddle.LazyGuard():
            model = DEEP(tied=False)
        trainer = start(model, layers.sgd(model), **options)
        drawn = transpiler.state_dict(trainer)
        transpiler.save_weights(trainer, FOLDER / "weights", format="torch")
        step(trainer, 0)
        transpiler.load_weights(trainer, FOLDER / "weights")
        with trainer.gathered():
            assert_same_weights(weights_of(model), drawn, 0)


def dropout_differs_between_tokens():
    def loss(model, batch):
        return F.dropout(model.a(batch[0]), 0.5).sum(-1).sum(0).cumsum(0)[-1]

    model, batch = layers.Net(), (np.eye(4, dtype="float32")[None].repeat(8, 0),)
    model.a.weight.set_value(np.zeros((4, 4), "float32"))
    trainer = transpiler.parallelize(model, layers.sgd(model), batch, loss=loss, **CONTEXT)
    trainer.step(batch)
    first, second = np.split(transpiler.state_dict(trainer)["a.weight"], 2)
    assert first.any() and (first != second).any()


def composing(options):
    def in_batch_negatives(model, batch):
        means = model(batch["tokens"]).mean(1)
        return F.cross_entropy(means @ means.T, paddle.arange(means.shape[0])) / 10

    pipelined = {"pipeline_degree": WORLD.size // 2, "steps": 2, **options}
    for mode in ("F-then-B", "ZBH1", "ZBV", "auto"):
        trains(schedule_mode=mode, **pipelined)
    trains(optimizer=lamb, recompute=True, hardware="h100", **pipelined)
    trains(eager=["blocks.1.up"], **pipelined)
    trains(loss=in_batch_negatives, tolerance=2e-3, **pipelined)
    for is_pure in (False, True):
        configs = {"use_pure_bf16": True, "use_pure_fp16": is_pure}
        trains(amp=True, amp_configs=configs, tolerance=0.3, **pipelined | {"steps": 1})
    assert_merges_gradients(DEEP, **options)


def partial_gradients_are_added_before_they_travel():
    trainer, _ = trains(SPELLINGS["separate"], steps=1, tensor_degree=2)
    summed = {name for op in calls_in(trainer, "all_reduce") for name in op.outputs}
    assert calls_in(trainer, "reduce_scatter") and calls_in(trainer, "add_n")
    assert not [op for op in calls_in(trainer, "add_n") if len(summed & {*op.inputs}) > 1]


def within_budgets(**options):
    """The weights that stay gathered under the least memory that will do, and under plenty."""
    options = {"pipeline_degree": 1, "recompute": "auto", **options}
    with pytest.raises(transpiler.TranspileError, match="Nothing fits") as refusal:
        start(*built(DEEP, adam), memory_limit=1, **options)
    least = int(re.search(r"needs (\d+) bytes", str(refusal.value))[1])
    for limit in (least, 100 * least):
        trainer, _ = trains(DEEP, adam, memory_limit=limit, steps=2, **options)
        ops = Pipeline.find(trainer).program.ops
        assert any("@AGAIN" in name for op in ops for name in op.outputs) == (limit == least)
        yield sum(len(op.inputs) for op in calls_in(trainer, "all_gather") if op.section == "begin")


def one_budget():
    tight, ample = within_budgets(**stage(3))
    assert tight < ample


def one_budget_on_other_axes():
    tight, ample = within_budgets(**CONTEXT, **stage(3))
    assert tight < ample
    assert list(within_budgets(pipeline_degree=2)) == [0, 0]


def context_ranks_at_each_stage():
    for number, optimizer in ((1, adam), (1, lamb), (2, adam)):
        trains(optimizer=optimizer, steps=2, **CONTEXT, **stage(number))


def all_axes():
    trains(partial(DEEP, keys=4), layers.adamw, tensor_degree=2, **CONTEXT, **stage(3))


COMPOSING = {"stage-2": stage(2), "stage-3": stage(3), "context": CONTEXT}
warnings.simplefilter("error", transpiler.TranspileWarning)
for name in sys.argv[2:]:
    if make := (SPELLINGS | AWKWARD).get(name):
        spelling(make)
    else:
        composing(COMPOSING[name]) if name in COMPOSING else globals()[name]()
    print("passed", name)
