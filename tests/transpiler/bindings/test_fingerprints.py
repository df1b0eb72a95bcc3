"""Only programs that compute the same may share an executor."""

import paddle
import pytest

from passes.ir import Type
from transpiler.bindings import pir
from transpiler.bindings.fingerprints import fingerprint


def of(name="x", width=2, factor=0.5, swapped=False, branches=False):
    main = paddle.static.Program()
    with paddle.pir_utils.IrGuard(), paddle.static.program_guard(main, paddle.static.Program()):
        x = pir.declare(name, Type("float64", (-1, width)))
        y = x * paddle.full([], factor, "float64")
        if branches:
            y = paddle.static.nn.cond(y.sum() > 0, y.exp, y.sin)
        pir.publish(y - x if swapped else x - y, f"{name}@OUT")
    return fingerprint(main)


def test_names_do_not_count():
    first, second = (of(name) for name in "xy")
    assert first and first == second


@pytest.mark.parametrize("change", [{"width": 3}, {"factor": 0.5 + 1e-15}, {"swapped": True}])
def test_all_else_does(change):
    first, second = (of(**each) for each in ({}, change))
    assert first and second and first != second


def test_control_flow_has_none():
    assert of(branches=True) is None


@pytest.mark.parametrize("marked", [0, 1])
def test_nor_has_an_op_whose_attributes_paddle_cannot_list(marked):
    main = paddle.static.Program()
    with paddle.pir_utils.IrGuard(), paddle.static.program_guard(main, paddle.static.Program()):
        paddle.topk(pir.declare("x", Type("float32", (4,))), 2)[marked].persistable = True
    assert fingerprint(main) is None
