"""What a training script does, for tests that use the public API in their own process."""

import contextlib

import numpy as np
import paddle

from tests.support import models
from transpiler import fleet, state_dict


@contextlib.contextmanager
def fresh_programs():
    """Static mode with new default programs, names, scope and seed. Gives (main, startup)."""
    was_dynamic = paddle.in_dynamic_mode()
    paddle.enable_static()
    paddle.seed(7)
    main, startup = paddle.static.Program(), paddle.static.Program()
    try:
        with (
            paddle.static.scope_guard(paddle.static.Scope()),
            paddle.utils.unique_name.guard(),
            paddle.static.program_guard(main, startup),
        ):
            yield main, startup
    finally:
        if was_dynamic:
            paddle.disable_static()


def strategy_with(**fields):
    strategy = fleet.DistributedStrategy()
    for name, value in {
        "pipeline": True,
        "pipeline_configs": {"accumulate_steps": 2},
        **fields,
    }.items():
        setattr(strategy, name, value)
    return strategy


def sgd():
    return paddle.optimizer.SGD(0.1)


def pipelined(optimizer=None, strategy=None, **options):
    return fleet.distributed_optimizer(optimizer or sgd(), strategy or strategy_with(), **options)


def run(program=None, feed=None, fetch_list=None):
    return paddle.static.Executor(paddle.CPUPlace()).run(program, feed, fetch_list)


def start():
    run(paddle.static.default_startup_program())


def batch(seed=0, rows=4):
    return models.vectors(np.random.default_rng(seed), rows, 0)


def weights_of(main):
    """For a plain program, or a pipeline in a world of one."""
    scope, parameters = paddle.static.global_scope(), main.global_block().all_parameters()
    return {p.name: np.array(scope.find_var(p.name).get_tensor()) for p in parameters}


def plainly_trained(feeds, build=models.chain, optimizer=sgd):
    """The weights that Paddle alone reaches."""
    with fresh_programs() as (main, _):
        optimizer().minimize(build())
        start()
        for feed in feeds:
            run(main, feed)
        return weights_of(main)


def assert_close(weights, expected):
    assert weights.keys() == expected.keys()
    for name, weight in weights.items():
        np.testing.assert_allclose(weight, expected[name], 1e-4, 1e-6, err_msg=name)


def assert_trained_on(main, feeds, build=models.chain, optimizer=sgd):
    assert_close(state_dict(main), plainly_trained(feeds, build, optimizer))
