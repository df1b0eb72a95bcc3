"""What only CUDA's graphs show, on the simulated H100. The arguments name the cases."""

import os
import sys
from functools import partial

import numpy as np
import paddle
import pytest

import transpiler
from passes.ops.inserted import OFFLOADING
from tests.support import layers
from tests.support.harness import on_ladder
from tests.support.layers import default_dtype
from tests.support.simulated_device import decoder, h100
from tests.support.simulated_device.decoder import Decoder, packed
from tests.support.simulated_device.following import assert_follows_eager, momentum
from transpiler.bindings import tensors
from transpiler.runtime.pipeline import Pipeline

O2 = {"amp": True, "amp_configs": {"use_pure_fp16": True, "use_pure_bf16": True}}
STAGES, TENSORS = {"cuts": ["blocks.1"]}, {"tensor_degree": 2}
RANK = int(os.environ["PADDLE_TRAINER_ID"])


def follow(attend=decoder.sparse_mask, dtype="bfloat16", batch=packed, **options):
    plain = partial(Decoder, attend if attend is decoder.causal else decoder.single_ops, False)
    run = assert_follows_eager(partial(Decoder, attend), plain, batch, dtype, **options)
    assert not transpiler.layout(run.trainer).eager
    return run


def dtypes_of(kernel, run):
    return {dtype for name, dtype in run.traffic if name == kernel}


def layers_are_built_on_the_ranks_own_device():
    assert paddle.nn.Linear(2, 2).weight.place.custom_device_id() == RANK


def stages_and_tensor_ranks():
    run = follow(**STAGES, **TENSORS)
    assert run.waits[1:] == [{}, {}], run.waits
    assert dtypes_of("flashmask_attention_v2", run) == {"bfloat16"}
    shapes = transpiler.layout(run.trainer).parameters
    block = f"blocks.{RANK // 2}"
    assert [shapes[f"{block}.{name}.weight"] for name in ("q", "o", "gate_up", "down")] == [
        (32, 16),
        (16, 32),
        (32, 48),
        (24, 32),
    ]
    assert os.environ["NCCL_MAX_P2P_NCHANNELS"] == "4"


def no_axis_waits_for_the_device():
    """Also where a cut falls between the reading of a size and its use."""
    for options in ({"cuts": ["blocks.0.o"]}, TENSORS | {"sharding": True}, {"sharding": True}):
        run = follow(**{"pipeline_degree": None if "cuts" in options else 1} | options)
        assert run.waits[1:] == [{}, {}], (options, run.waits)


def sharded_weights_and_split_tokens():
    stage_3 = {"sharding": True, "sharding_configs": {"stage": 3}}
    for options in (stage_3, {"context_degree": 2}, TENSORS | stage_3):
        run = follow(pipeline_degree=1, **options)
        assert run.waits[1:] == [{}, {}], (options, run.waits)


def the_optimizers_state_stays_on_the_host():
    offload = {"sharding": True, "sharding_configs": {"offload": True}}
    for ranks in (2, 1):
        options = {"pipeline_degree": ranks, "fuse_grad_size_in_MB": 0, **offload}
        trainer, _ = layers.assert_trains_as_eager(layers.Net, optimizer=layers.adamw, **options)
        here, folder = Pipeline.find(trainer).here, os.environ["SAVE_TO"] + str(ranks)
        batch = layers.share_of(layers.vectors(0), *transpiler.layout(trainer)[::2])
        transpiler.save_checkpoint(folder, trainer)
        losses = [trainer.step(batch) for _ in range(3)]
        transpiler.load_checkpoint(folder, trainer)
        held = filter(None, (tensors.find(here.scope, name) for name in here.offloaded))
        assert all(each._place().is_cpu_place() for each in held)
        assert [trainer.step(batch) for _ in range(3)] == losses
        held = [x for name in here.offloaded if (x := tensors.find(here.scope, name))]
        assert held and all(each._place().is_cpu_place() for each in held)


def offload_beside_other_options():
    for configs in ({}, {"stage": 3}):
        offload = {"sharding": True, "sharding_configs": {"offload": True, **configs}}
        run = follow(pipeline_degree=1, **offload)  # with masters for its 16-bit weights
        assert Pipeline.find(run.trainer).here.offloaded
        assert run.waits[1:] == [{}, {}], (configs, run.waits)
        layers.assert_trains_as_eager(
            layers.Net, optimizer=layers.lamb, pipeline_degree=1, **offload
        )


def copies_in(run):
    return {op.type for op in Pipeline.find(run.trainer).program.ops} & set(OFFLOADING)


def offloaded_activations_need_no_wait():
    with on_ladder(1.5, 0.5):
        run = follow(recompute="auto", hardware="h100", **STAGES)
    assert copies_in(run) == {"offload", "prefetch", "reload"}
    assert run.waits[1:] == [{}, {}], run.waits


def offloaded_activations_leave_the_device():
    def make():
        body = paddle.nn.Sequential(*(paddle.nn.Linear(256, 256) for _ in range(32)))
        return layers.Net(lambda net, h: net.b(net.body(h.tile([1, 64]))[:, :4]), body=body)

    def peak(**options):
        batch = layers.vectors(0, 1024)
        trainer = transpiler.parallelize(*layers.built(make), batch, pipeline_degree=1, **options)
        trainer.step(batch)
        paddle.device.reset_peak_memory_stats()
        before = transpiler.accelerator().memory().allocated
        trainer.step(batch)
        return transpiler.accelerator().memory().peak_allocated - before

    with on_ladder(0, 1.0):
        offloading = peak(recompute="auto", hardware="h100")
    assert offloading < 0.7 * peak(), offloading


def automatic_recompute_needs_a_budget():
    with pytest.raises(transpiler.TranspileError, match="Give memory_limit"):
        transpiler.parallelize(*layers.built(layers.Net), layers.vectors(0), recompute="auto")
    follow(recompute="auto", hardware="h100", **STAGES)


def varying_lengths():
    def batch(step):
        return packed(step, length=(6, 9, 5)[step])

    run = follow(decoder.dense_mask, batch=batch, **STAGES, **TENSORS)
    assert dtypes_of("flash_attn", run) == {"bfloat16"}
    assert run.waits[-1].keys() == {"_meet"}, run.waits


def level_o2_gets_flash_attention():
    kernels = {
        decoder.single_ops: "matmul",
        decoder.dense_mask: "flash_attn",
        decoder.causal: "flash_attn_v3",
        decoder.sparse_mask: "flashmask_attention_v2",
    }
    for attend, kernel in kernels.items():
        run = follow(attend, "float32", **STAGES, **O2)
        assert dtypes_of(kernel, run) == {"bfloat16"}, (attend, sorted(run.traffic))
        assert dtypes_of("fused_rms_norm_ext", run) == {"bfloat16"}
        assert not dtypes_of("memory_efficient_attention", run)


def a_micro_batch_moves_ten_bytes_to_add_a_gradient():
    def added(micro_batches):
        with default_dtype("bfloat16"):
            model, optimizer = layers.built(
                lambda: paddle.nn.Linear(256, 256, None, False), momentum
            )
        batch = (np.ones((micro_batches, 256), "float32"),)
        trainer = transpiler.parallelize(
            model,
            optimizer,
            batch,
            loss=lambda model, batch: model(batch[0].astype("bfloat16")).astype("float32").mean(),
            accumulate_steps=micro_batches,
            pipeline_degree=1,
        )
        h100.take_traffic()
        trainer.step(batch)
        return sum(n for (name, _), n in h100.take_traffic().items() if "matmul" not in name)

    assert 10 <= (added(3) - added(2)) / 256**2 < 10.5


def a_constant_is_no_stage_mark():
    class Scaled(layers.Net):
        def forward(self, x, y):
            return super().forward(x * paddle.to_tensor([1.0, 2.0, 3.0, 4.0]), y)

    layers.assert_trains_as_eager(Scaled)


def a_buffer_may_be_on_the_host():
    def make():
        model = layers.Net(lambda net, h: net.b(h) * net.factor)
        model.register_buffer("factor", paddle.to_tensor([1.0, 2, 3, 4], place="cpu"), False)
        return model

    layers.assert_trains_as_eager(make)


def auto_cast_sets_amp_or_is_refused():
    model, optimizer = layers.built(layers.Net)
    with paddle.amp.auto_cast(dtype="bfloat16"):
        trainer = transpiler.parallelize(model, optimizer, layers.vectors(0), pipeline_degree=2)
        h100.take_traffic()
        trainer.step(layers.vectors(0))
    products = {dtype for name, dtype in h100.take_traffic() if name in ("matmul", "linear_v2")}
    assert products == {"bfloat16"}, products
    trainer = transpiler.parallelize(*layers.built(layers.Net), layers.vectors(0))
    with (
        paddle.amp.auto_cast(dtype="bfloat16"),
        pytest.raises(transpiler.TranspileError, match=r"auto_cast that asks.*amp is off"),
    ):
        trainer.step(layers.vectors(0))


def auto_cast_inside_the_loss():
    def loss(model, batch):
        with paddle.amp.auto_cast(dtype="bfloat16"):
            return model(*batch)

    model, optimizer = layers.built(layers.Net)
    wanted = float(layers.eager_loss(model, layers.vectors(0), loss))
    trainer = transpiler.parallelize(model, optimizer, layers.vectors(0), loss=loss)
    h100.take_traffic()
    trainer.step(layers.share_of(layers.vectors(0), *transpiler.layout(trainer)[::2]))
    products = {dtype for name, dtype in h100.take_traffic() if name in ("matmul", "linear_v2")}
    assert products == {"bfloat16"}, products
    np.testing.assert_allclose(transpiler.last_step(trainer).loss, wanted, 0.02)


h100.answer_as_cuda()
for case in sys.argv[1:]:
    globals()[case]()
    print("passed", case)
