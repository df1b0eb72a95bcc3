"""Trains on the simulated device beside plain Paddle on the CPU: `device_training.py CASE...`.

Prints a line of JSON for each case, with the largest difference in any loss or held tensor.
"""

import contextlib
import dataclasses
import itertools
import json
import os
import sys
import time
from pathlib import Path
from unittest import mock

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest

import transpiler
from tests.support.checkpointing import scope_of
from tests.support.simulated_device.h100 import counting_waits
from transpiler import fleet
from transpiler.bindings import tensors
from transpiler.comm.device_group import DeviceGroup
from transpiler.runtime.pipeline import Pipeline
from transpiler.runtime.runner import Runner

STEPS, ROWS = 3, 8  # of one replica
IS_ON_DEVICE = itertools.cycle([False, True])  # as `difference` builds a model

paddle.enable_static()
EARLY_EXECUTOR = paddle.static.Executor()  # on device 0, whatever the rank
fleet.init(is_collective=True)
REPLICA, REPLICAS = fleet.worker_index() // 2, max(fleet.worker_num() // 2, 1)


def mlp(x, y):
    with paddle.static.device_guard("gpu:0"):
        hidden = paddle.tanh(paddle.nn.Linear(6, 16)(x))
    with paddle.static.device_guard("gpu:1"):
        return paddle.mean(paddle.square(paddle.nn.Linear(16, 2)(hidden) - y))


def mixed(x, y):
    """A tied weight, a mask across the cut, and ops that the device has no kernel for."""
    with paddle.static.device_guard("gpu:0"):
        layer = paddle.nn.Linear(6, 6)
        hidden = paddle.nn.functional.gelu(paddle.nn.LayerNorm(6)(layer(x)))
        mask = x > 0
    with paddle.static.device_guard("gpu:1"):
        hidden = paddle.where(mask, layer(hidden), hidden)
        return paddle.mean(paddle.square(paddle.nn.Linear(6, 2)(hidden) - y))


def normalised(x, y):
    with paddle.static.device_guard("gpu:0"):
        hidden = paddle.nn.BatchNorm1D(6)(x)
    return mlp(hidden, y)


def with_host_output(x, y):
    with paddle.static.device_guard("gpu:0"):
        first, second = paddle.nn.Linear(6, 6)(x), paddle.nn.Linear(6, 6)(x)
        if next(IS_ON_DEVICE):  # only it has the kernel
            arguments = None, 0.0, False, "upscale_in_train", 0, False
            hidden = paddle._C_ops.fused_dropout_add(first, second, *arguments)[0]
        else:
            hidden = first + second
    return mlp(hidden, y)


def momentum():
    return paddle.optimizer.Momentum(0.1)


def adamw():
    rate = paddle.optimizer.lr.StepDecay(0.01, 1, 0.5)
    return paddle.optimizer.AdamW(rate, epsilon=1e-3, grad_clip=paddle.nn.ClipGradByGlobalNorm(0.5))


def train(model, make_optimizer, options=None, load=False):
    """The losses and the tensors in the scope. Without `options`, of plain Paddle on the CPU."""
    main, startup = paddle.static.Program(), paddle.static.Program()
    with paddle.static.program_guard(main, startup), paddle.utils.unique_name.guard():
        paddle.seed(5)
        loss = model(paddle.static.data("x", [-1, 6]), paddle.static.data("y", [-1, 2]))
        names = [parameter.name for parameter in main.global_block().all_parameters()]
        optimizer = make_optimizer()
        if options is not None:
            optimizer = transpiler.PipelineOptimizer(optimizer, **options)
        optimizer.minimize(loss)
    executor = paddle.static.Executor(paddle.CPUPlace() if options is None else None)
    executor.run(startup)
    scope = paddle.static.global_scope()
    variables = {name: variable for name in names if (variable := scope.find_var(name))}
    held = {n: t for n, v in variables.items() if (t := v.get_tensor())._is_initialized()}
    random, losses = np.random.default_rng(0), []
    for step in range(STEPS):
        if load and step == 1:  # as scripts load weights
            for tensor in held.values():
                tensor.set(np.array(tensor) / 2, paddle.CPUPlace())
        feed = {
            name: random.normal(size=(REPLICAS * ROWS, width)).astype("float32")
            for name, width in [("x", 6), ("y", 2)]
        }
        if options is not None:
            feed = {name: rows[REPLICA * ROWS :][:ROWS] for name, rows in feed.items()}
        losses.append(executor.run(main, feed, [loss])[0])
        if scheduler := getattr(main, "lr_scheduler", None):
            scheduler.step()
    if options is not None:
        assert load or all(tensor._place().is_custom_place() for tensor in held.values())
        assert not [name for name in scope_of() if "inner_var" in name], "a temporary was left"
        losses = transpiler.world().reduce_mean(np.array(losses))
    return {"losses": np.array(losses), **{name: np.array(t) for name, t in held.items()}}


def difference(model=mlp, optimizer=momentum, load=False, **options):
    with paddle.static.scope_guard(paddle.static.Scope()):
        expected = train(model, optimizer, load=load)
    with paddle.static.scope_guard(paddle.static.Scope()):
        found = train(model, optimizer, {"accumulate_steps": 2, **options}, load)
    assert len(found) > 1, "this rank holds nothing"
    gaps = [np.abs(found[name] - expected[name]).max() for name in found]
    return float(np.max(np.nan_to_num(gaps, nan=1e9)))


@contextlib.contextmanager
def without(sync, section):
    """Drops one such op from a pipeline's first rank, after the verifier has seen it."""
    construct = Pipeline.__init__

    def construct_mutant(pipeline, main, imported, compiled):
        program, ops = compiled.program, list(compiled.program.ops)
        own = [op for op in ops if program.rank_of(op) == 0 and op.inputs]
        ops.remove(next(op for op in own if (op.type, op.section) == (sync, section)))
        mutant = dataclasses.replace(compiled, program=program.with_ops(ops))
        construct(pipeline, main, imported, mutant)

    with mock.patch.object(Pipeline, "__init__", construct_mutant):
        yield


def update_in_a_branch():
    def branching(x, y):
        norm = paddle.nn.BatchNorm1D(6)
        with paddle.static.device_guard("gpu:0"):
            hidden = paddle.static.nn.cond(paddle.full([], 1.0) > 0, lambda: norm(x), lambda: x * 2)
        return mlp(hidden, y)

    with pytest.raises(transpiler.TranspileError, match="`batch_norm_` has no kernel for sim"):
        difference(branching, accumulate_steps=1)
    return 0.0


def early_executor():
    """A startup program with more in it than the pipeline's goes to Paddle's own executor."""
    main, startup = paddle.static.Program(), paddle.static.Program()
    with (
        paddle.static.program_guard(main, startup),
        paddle.static.scope_guard(paddle.static.Scope()),
    ):
        loss = mlp(paddle.static.data("x", [-1, 6]), paddle.static.data("y", [-1, 2]))
        transpiler.PipelineOptimizer(momentum()).minimize(loss)
        with paddle.static.program_guard(paddle.static.Program(), startup):
            paddle.nn.Linear(2, 2)
        EARLY_EXECUTOR.run(startup)
        scope = paddle.static.global_scope()
        held = [tensors.find(scope, p.name) for p in main.global_block().all_parameters()]
        devices = {tensor._place().custom_device_id() for tensor in held if tensor is not None}
    assert devices == {fleet.worker_index()}, devices
    return 0.0


def float16_without_a_kernel():
    """The device lists float16, but its matmul has no such kernel."""
    gap = difference(amp=True, amp_configs={"init_loss_scaling": 8.0})
    assert 1e-6 < gap < 5e-3, gap
    return 0.0


def merged():
    """Its gradients are written in place and then copied, and `train` finds no copy left."""
    with paddle.static.scope_guard(paddle.static.Scope()):
        options = {"gradient_merge": True, "gradient_merge_configs": {"k_steps": 2}}
        options |= {"amp": True, "amp_configs": {"use_pure_bf16": True}}
        train(mlp, adamw, {"accumulate_steps": 2, **options})
    return 0.0


def queued(model=mlp, optimizer=adamw, **options):
    with counting_waits() as steps:
        gap = difference(model, optimizer, **{"accumulate_steps": 8, **options})
    assert steps[0]["_meet"] and steps[1:] == [{}] * (STEPS - 1), steps
    return gap


def selecting(x, y):
    """The data decides the size of what crosses the cut."""
    with paddle.static.device_guard("gpu:0"):
        hidden = paddle.tanh(paddle.nn.Linear(6, 16)(x))
        chosen = paddle.masked_select(hidden, hidden > 0)
    with paddle.static.device_guard("gpu:1"):
        return paddle.square(chosen).sum() / 99 + (paddle.nn.Linear(16, 2)(hidden) * y).mean()


def attending(x, y):
    with paddle.static.device_guard("gpu:0"):
        qkv = paddle.nn.Linear(6, 3 * 4 * 16)(x).reshape([0, 4, 2, 24]).split(3, -1)
        hidden = F.scaled_dot_product_attention(*qkv, is_causal=True)
    with paddle.static.device_guard("gpu:1"):
        key = hidden[:, :, :1]
        mask = paddle.full([4, 4], paddle.finfo("float32").min).triu(2)
        hidden = F.scaled_dot_product_attention(hidden, key, key * 2, mask, scale=0.2)
        return paddle.square(paddle.nn.Linear(64, 2)(hidden.reshape([0, 64])) - y).mean()


def pure_float16():
    """The device has flash attention in float16, and runs the model's other ops on what it has."""
    programs, construct = [], Pipeline.__init__

    def noting(pipeline, *arguments):
        construct(pipeline, *arguments)
        programs.append(pipeline.program)

    with mock.patch.object(Pipeline, "__init__", noting):
        gap = difference(
            attending, amp=True, amp_configs={"use_pure_fp16": True, "init_loss_scaling": 8.0}
        )
    kernels = [op.attrs.get("flash") for op in programs[0].ops if op.type == "attention"]
    assert kernels == ["float16"] * 2, kernels
    assert 1e-6 < gap < 5e-3, gap
    return 0.0


def reduces_while_draining():
    """The last stage's sum over replicas ends before the first stage begins its last task."""
    all_reduce, run = DeviceGroup.all_reduce, Runner._run
    flag = Path(os.environ["SCRATCH"], f"reduced-{REPLICA}")

    def reduce_and_tell(group, *arguments):
        all_reduce(group, *arguments)
        group._await_all_but(0, "the test")
        flag.touch()

    def run_once_told(runner, key, task, *rest):
        deadline = time.monotonic() + 30
        while task == "BW of stage 0, micro-batch 1" and not flag.exists():
            assert time.monotonic() < deadline, "the last stage waits for the first"
            time.sleep(0.01)
        run(runner, key, task, *rest)

    with (
        mock.patch.object(DeviceGroup, "all_reduce", reduce_and_tell),
        mock.patch.object(Runner, "_run", run_once_told),
    ):
        return difference()


def peer_fails_in_a_send():
    """Needs transfers that never end. Rank 0 goes on until it needs a gradient."""

    def fail(*_):
        time.sleep(1)
        raise MemoryError("no room")

    if fleet.worker_index() == 1:
        DeviceGroup.deferred_wait = fail
    return difference()


CASES = {
    "peer_fails_in_a_send": peer_fails_in_a_send,
    "host_output": lambda: difference(with_host_output),
    "early_executor": early_executor,
    "float16": float16_without_a_kernel,
    "pure_float16": pure_float16,
    "queued": queued,
    "draining": reduces_while_draining,
    "queued_zero_bubble": lambda: queued(schedule_mode="ZBH1", accumulate_steps=3),
    "selecting": lambda: difference(selecting),
    "mlp": difference,
    "mixed": lambda: difference(mixed, adamw, accumulate_steps=3),
    "recompute": lambda: difference(recompute=True, schedule_mode="F-then-B"),
    "zero_bubble": lambda: difference(schedule_mode="ZBH1", accumulate_steps=4),
    "batch_norm": lambda: difference(normalised, accumulate_steps=1),
    "loaded_on_host": lambda: difference(load=True),
    "strategies": lambda: difference(
        mixed,
        adamw,
        sharding=True,
        amp=True,
        amp_configs={"use_pure_bf16": True, "custom_black_list": ["matmul"]},
    ),
    "merged": merged,
    "update_in_a_branch": update_in_a_branch,
}

for case in sys.argv[1:]:
    if case in CASES:
        result = CASES[case]()
    else:
        with without(*case.split("@")):
            result = difference()
    print(json.dumps({"case": case, "difference": result}))
