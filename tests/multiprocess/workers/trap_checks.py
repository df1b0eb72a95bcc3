"""On two ranks: lists of optimizers, and programs that share a scope."""

import numpy as np
import paddle
import pytest
from paddle import nn, static

import transpiler
from tests.support import models as m
from tests.support.scripting import assert_close, batch, fresh_programs, run, start
from transpiler import fleet


def eagerly_trained(weights, steps):
    """`models.chain` with `models.two_optimizers`. Static Paddle has room for one scheduler."""
    paddle.disable_static()
    layers = [nn.Linear(m.WIDTH, width) for width in (m.WIDTH, m.WIDTH, m.CLASSES)]
    named = {
        f"linear_{n}.{kind}_0": parameter
        for n, layer in enumerate(layers)
        for kind, parameter in zip("wb", layer.parameters())
    }
    for name, parameter in named.items():
        parameter.set_value(weights[name])
    model = nn.Sequential(layers[0], nn.Tanh(), layers[1], nn.Tanh(), layers[2])
    optimizers = m.two_optimizers(model.parameters())
    for step in range(steps):
        x, y = (paddle.to_tensor(batch(step)[name]) for name in "xy")
        nn.functional.cross_entropy(model(x), y).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.clear_grad()
            optimizer._learning_rate.step()
    return {name: parameter.numpy() for name, parameter in named.items()}


def a_list_of_optimizers(stages, tolerance=1e-4, **options):
    with fresh_programs() as (main, _):
        loss = m.chain() if stages == 2 else m.classify(m.dense(m.trunk(1)))
        optimizers = m.two_optimizers()
        transpiler.PipelineOptimizer(optimizers, accumulate_steps=2, **options).minimize(loss)
        start()
        before, (replica, _, replicas) = transpiler.state_dict(main), transpiler.layout(main)
        for step in range(3):
            run(main, {name: array[replica::replicas] for name, array in batch(step).items()})
            for optimizer in optimizers:
                optimizer._learning_rate.step()
        after = transpiler.state_dict(main)
    for name, wanted in eagerly_trained(before, 3).items():
        error, move = (np.linalg.norm(each[name] - wanted) for each in (after, before))
        assert error < tolerance * move, name


def program(stages, wrap=True, middle=lambda h: h):
    main, startup = static.Program(), static.Program()
    with static.program_guard(main, startup), paddle.utils.unique_name.guard():
        h = m.features()
        for stage in stages:
            with m.on(stage):
                h = middle(m.dense(h))
        optimizer = paddle.optimizer.SGD(0.1)
        (transpiler.PipelineOptimizer(optimizer) if wrap else optimizer).minimize(h.mean())
    paddle.seed(7)
    run(startup)
    return main


def plain_weights(steps, **settings):
    with fresh_programs():
        main = program((0, 0, 1), False, **settings)
        for step in range(steps):
            run(main, {"x": batch(step)["x"]})
        return {name: np.array(tensor) for name, tensor in main.state_dict("param").items()}


def two_cuts_in_one_scope():
    wanted = plain_weights(2)
    with fresh_programs():
        first, second = program((0, 0, 1)), program((0, 1, 1))
        run(first, {"x": batch(0)["x"]})
        with pytest.raises(transpiler.TranspileError, match=r"trained `linear_1\.b_0` on other"):
            run(second, {"x": batch(1)["x"]})
        transpiler.set_state_dict(second, transpiler.state_dict(first))
        run(second, {"x": batch(1)["x"]})
        assert_close(transpiler.state_dict(second), wanted)
        replacement = program((0, 0, 1))
        for step in range(2):
            run(replacement, {"x": batch(step)["x"]})
        assert_close(transpiler.state_dict(replacement), wanted)


def own_backward_functions():
    def reversal(h):
        return static.nn.static_pylayer(lambda v: v * 1, [h], lambda d: -d)

    for _ in range(1 + fleet.worker_index()):  # so that the ranks number their functions apart
        wanted = plain_weights(1, middle=reversal)
    with fresh_programs():
        run(main := program((0, 0, 1), middle=reversal), {"x": batch(0)["x"]})
        assert_close(transpiler.state_dict(main), wanted)


if __name__ == "__main__":
    fleet.init(is_collective=True)
    a_list_of_optimizers(2)
    a_list_of_optimizers(1, sharding=True)
    a_list_of_optimizers(2, 0.05, amp=True, amp_configs={"use_pure_bf16": True})
    two_cuts_in_one_scope()
    own_backward_functions()
