"""Mixtures of experts against eager training. Arguments: a folder, and the checks."""

import sys
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import paddle
import pytest

import transpiler
from tests.support import layers, mixtures, own_steps
from tests.support.block_training import (
    assert_merges_gradients,
    assert_resumes_under_each,
    stage,
    start,
    step,
)
from tests.support.blocks import WIDTH, text
from tests.support.layers import adam, adamw, assert_same_weights, built, weights_of
from tests.support.mixtures import LOOKALIKES, LOOPS, MixtureModel, Stacked
from transpiler.runtime.pipeline import Pipeline

FOLDER, WORLD = Path(sys.argv[1]), transpiler.world()
WORLD.barrier()
paddle.set_device("cpu")  # for the eager reference; the ranks keep their devices
STAGES = {"pipeline_degree": 2}
DEALT = {"pipeline_degree": 1, "expert_degree": 2}
ONE = partial(MixtureModel, blocks=1)
BOTH = (ONE, partial(ONE, loop=mixtures.by_sorting, experts=Stacked))


def trains(make=ONE, optimizer=layers.sgd, batch=text, **options):
    return layers.assert_trains_as_eager(make, batch, optimizer, **{"tolerance": 5e-4, **options})


def assert_is_pipelined(trainer):
    program = Pipeline.find(trainer).program
    assert {op.section for op in program.ops if op.type == "expert_matmul"} == {"F"}
    assert not [op for op in program.ops if op.type == "eager_region"]


def loop(make):
    assert_is_pipelined(trains(make, **STAGES)[0])
    trainer, reference = trains(partial(make, blocks=1), adam, **DEALT)
    held, whole = transpiler.layout(trainer).parameters, reference.state_dict()
    keys = [key for key in whole if ".experts." in key]
    assert 2 * sum(np.prod(held.get(key, 0)) for key in keys) == sum(whole[k].size for k in keys)


def idle_experts_keep_still():
    """Those of the second replica get no token in two steps, and none again in the last."""

    def between(model, optimizer, number):
        mixture = model.blocks[0].mixture
        if number == 1:
            mixture.wake()
        if number == 2:
            mixture.bias.set_value(np.array([0, 0, -9, -9], "float32"))

    for options in (STAGES, DEALT):
        trains(partial(ONE, idle=[2, 3]), adamw, between=between, steps=4, **options)


def idle_experts_in_other_loops():
    for name, make in LOOPS.items():
        print(name, flush=True)
        trains(partial(make, blocks=1, idle=[0, 3]), adamw, steps=2, **DEALT)


def idle_experts_keep_their_masters():
    """Weight decay would move them, and the next update would then write them to the weights."""
    model, optimizer = built(partial(ONE, idle=[2, 3]), adamw)
    model.to(dtype="bfloat16")
    before = model.blocks[0].mixture.experts[3][0].weight.astype("float32").numpy()
    step(trainer := start(model, optimizer, **DEALT), 0)
    with trainer.gathered():
        masters = optimizer.state_dict()["master_weights"]
        found = masters[model.blocks[0].mixture.experts[3][0].weight.name].numpy()
    np.testing.assert_array_equal(found, before)


def a_cut_between_experts():
    trainer, _ = trains(partial(ONE, idle=[3]), adamw, cuts=["blocks.0.mixture.experts.2"])
    held = transpiler.layout(trainer).parameters
    assert [f"blocks.0.mixture.experts.{n}.0.weight" in held for n in (2, 1)][WORLD.rank] is False


def a_mixture_after_an_op_that_mixes_rows():
    def make():
        model = ONE(idle=[3])
        model.blocks[0].norms[1] = paddle.nn.BatchNorm1D(WIDTH, data_format="NLC")
        return model

    for degree in (1, 2):
        trains(make, adamw, pipeline_degree=degree, tolerance=5e-3)
    with pytest.raises(transpiler.TranspileError, match="after an op that mixes them"):
        start(*built(make), **DEALT)


def statistics():
    for kinds in (["balance", "z"], ["injected"], ["bias"]):
        for options in (STAGES, DEALT):
            trainer, _ = trains(partial(MixtureModel, statistics=kinds), **options)
            assert not transpiler.layout(trainer).whole_batch, kinds


def a_replica_without_rows():
    for make in BOTH:
        trains(make, batch=lambda n: layers.tokens(n, rows=(8, 1, 3)[n], length=5), **DEALT)


def a_replica_without_labels():
    def batch(number):
        found = text(number)
        found["labels"][-5:] = -100
        return found

    trains(batch=batch, **DEALT)


def replicas_evaluate_their_own_batches():
    for make in BOTH:
        trainer, reference = trains(make, steps=1, **DEALT)
        batch = layers.tokens(WORLD.rank, rows=1 + 2 * WORLD.rank, length=5 + WORLD.rank)
        wanted = layers.eager_result(reference, {"tokens": batch["tokens"]}).numpy()
        np.testing.assert_allclose(trainer.predict({"tokens": batch["tokens"]}), wanted, atol=2e-4)


def gradient_norm():
    for make in BOTH:
        reference = built(make)[0]
        layers.eager_loss(reference, text(0)).backward()
        wanted = np.sqrt(sum(float(p.grad.square().sum()) for p in reference.parameters()))
        step(trainer := start(*built(make), **DEALT), 0)
        assert transpiler.last_step(trainer).grad_norm == pytest.approx(wanted, 1e-4)


def checkpoints():
    layouts = [DEALT, {"expert_degree": WORLD.size, "sharding": True}, STAGES, DEALT]
    for number, make in enumerate(BOTH):
        assert_resumes_under_each(make, layouts, FOLDER / f"saved{number}")


def weights():
    for number, make in enumerate(BOTH):
        with paddle.LazyGuard():
            model = make()
        model.blocks[0].mixture.bias = paddle.zeros([4])
        trainer, folder = start(model, adam(model), **DEALT), FOLDER / f"weights{number}"
        drawn = transpiler.state_dict(trainer)
        transpiler.save_weights(trainer, folder, format="torch")
        step(trainer, 0)
        transpiler.load_weights(trainer, folder)
        with trainer.gathered():
            assert_same_weights(weights_of(model), drawn, 0)
        assert np.isfinite(step(trainer, 1))


def degrees_that_do_not_fit():
    for make, degree, words in [
        (ONE, 3, "does not divide the job's 2 replicas.* 1 or 2"),
        (partial(ONE, count=3), 2, "has 3 experts.* 1 or 3"),
        (LOOKALIKES["capacity"], 2, "no mixture whose experts can be dealt"),
    ]:
        with pytest.raises(transpiler.TranspileError, match=words):
            start(*built(make), expert_degree=degree)


def an_optimizer_with_its_own_step():
    trains(optimizer=own_steps.OPTIMIZERS["lion"], **DEALT)


def sixteen_bits(is_pure):
    configs = {"use_pure_bf16": True, "use_pure_fp16": is_pure}
    return {"amp": True, "amp_configs": configs, "tolerance": 0.3, "steps": 1}


OPTIONS = {
    **{mode: {"schedule_mode": mode} for mode in ("1F1B", "F-then-B", "ZBH1", "ZBV")},
    **{f"stage-{number}": stage(number) | {"optimizer": adam} for number in (1, 2, 3)},
    "lamb": {"optimizer": layers.lamb},
    "recompute": {"recompute": True, "hardware": "h100"},
    "offload": {"sharding": True, "sharding_configs": {"offload": True}, "optimizer": adam},
    "region": {"eager": ["blocks.0.out"]},
    "amp": sixteen_bits(False),
    "pure-amp": sixteen_bits(True),
    "tensors": {"tensor_degree": 2, "pipeline_degree": 1, "optimizer": adam},
    "context": {"context_degree": 2, "pipeline_degree": 1, "optimizer": adam},
    "groups": {"pipeline_degree": 1, "optimizer": adam},
}


def composing(options):
    for make in BOTH:
        top = 4 if "amp" in options else 2  # rounding must not change the choice
        layout = {"pipeline_degree": WORLD.size // 2, "expert_degree": 2, "steps": 2}
        trains(partial(make, blocks=2, top=top), **layout | options)


def gradient_merge():
    for make in BOTH:
        assert_merges_gradients(make, **DEALT)


warnings.simplefilter("error", transpiler.TranspileWarning)
for name in sys.argv[2:]:
    if name in LOOPS:
        loop(LOOPS[name])
    elif name in LOOKALIKES:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", transpiler.TranspileWarning)
            trains(LOOKALIKES[name], adamw, **STAGES)
    else:
        composing(OPTIONS[name]) if name in OPTIONS else globals()[name]()
    print("passed", name)
