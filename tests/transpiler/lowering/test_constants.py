"""What gives the same in each run is computed once, and nothing else is."""

import numpy as np
import paddle
import pytest

from passes.ir import Type
from transpiler.bindings import pir, tensors
from transpiler.bindings.cpu_executor import CpuExecutable
from transpiler.bindings.executor import ops_in_order
from transpiler.lowering.constants import fold_constants

X, ANGLES = np.ones((3, 4), "float32"), np.arange(4, dtype="float32")
CPU = paddle.CPUPlace()


def angles():
    half = paddle.arange(2, dtype="float32")
    return paddle.concat([half, half + 2])


def folded(function):
    """The types of the ops that are left, and the results of a dozen runs."""
    main, scope = paddle.static.Program(), paddle.static.Scope()
    with paddle.pir_utils.IrGuard(), ops_in_order():
        with paddle.static.program_guard(main, paddle.static.Program()):
            pir.publish(function(pir.declare("x", Type("float32", (-1, 4)))), "y")
        executable = CpuExecutable(
            main, ["x"], ["y"], (), scope, 1, True, fold_constants(main, scope)
        )
        results = []
        for _ in range(12):
            (result,) = executable.run([tensors.from_array(X, CPU)])
            results.append(np.array(result))
            result.set(np.zeros_like(results[-1]), CPU)  # as a collective may
    return {op.name().removeprefix("pd_op.") for op in main.global_block().ops}, results


def written_later(x):
    table = angles()
    before = x * table.cos()
    return before + pir.ops.add_(table, x[0]).cos()


def written_through_a_view(x):
    table = angles()
    pir.ops.scale_(pir.ops.share_data(table), 2.0, 0.0, True)
    return x * table


def reshaped_and_written(x):
    table = angles().reshape(paddle.shape(x[:1]))
    return x * pir.ops.scale_(table, 2.0, 0.0, True)


@pytest.mark.parametrize(
    ("function", "wanted", "gone"),
    [
        (lambda x: x * angles().cos(), X * np.cos(ANGLES), {"arange", "concat", "cos", "full"}),
        (lambda x: angles().sin(), np.sin(ANGLES), {"arange", "sin"}),
        (lambda x: paddle.concat([x[0], angles()]), [*X[0], *ANGLES], {"arange"}),
        (lambda x: (x.tanh().sum(), x + 1)[1], X + 1, {"tanh", "sum"}),
        (written_later, X * np.cos(ANGLES) + np.cos(ANGLES + 1), {"arange"}),
        (written_through_a_view, X * ANGLES * 2, {"arange"}),
        (reshaped_and_written, X * ANGLES * 2, {"arange"}),
    ],
)
def test_each_run_gives_the_same_without_the_constant_ops(function, wanted, gone):
    left, results = folded(function)
    assert not left & gone
    for result in results:
        np.testing.assert_allclose(result, wanted, 1e-6)


@pytest.mark.parametrize(
    "draw", [lambda: paddle.rand([4]), lambda: paddle.nn.functional.dropout(paddle.ones([9, 4]))]
)
def test_draws_are_no_constants(draw):
    _, results = folded(lambda x: x[0] * draw())
    assert len({each.tobytes() for each in results}) > 6


def test_a_large_constant_takes_no_memory_between_runs():
    left, _ = folded(lambda x: x.sum() + paddle.ones([512, 512]).triu())
    assert "triu" in left
