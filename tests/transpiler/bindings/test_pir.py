"""The behaviours of PIR and its executor that the rest of the code leans on."""

import contextlib

import numpy as np
import paddle
import pytest

from passes.ir import EVERYWHERE, Type
from tests.support import models as m
from transpiler.bindings import autodiff, guards, pir, tensors
from transpiler.bindings.executor import Executable, ops_in_order
from transpiler.compat import patches

CPU = paddle.CPUPlace()
MATRIX = Type("float32", (-1, 2))


@contextlib.contextmanager
def new_program():
    paddle.enable_static()
    patches.install()
    main, startup = paddle.static.Program(), paddle.static.Program()
    with paddle.static.program_guard(main, startup):
        yield main, startup


def run(program, inputs, outputs, scope=None, persistent=(), times=1):
    with ops_in_order():
        scope = scope or paddle.static.Scope()
        executable = Executable(program, list(inputs), outputs, persistent, scope, CPU)
        return [executable.run(list(inputs.values())) for _ in range(times)]


def test_guards_mark_ops_and_nest():
    with new_program():
        x = m.features()
        with m.on(1):
            with m.on("all"):
                inner = x * 2
            outer = x * 3
        marks = [guards.stage_of(v.get_defining_op().chunk_id) for v in (inner, outer, x * 4)]
    assert marks == [EVERYWHERE, 1, None]


def test_a_clone_keeps_a_parameters_rate_and_regulariser():
    with new_program() as (main, _):
        m.dense(m.features(), learning_rate=0.5, regularizer=paddle.regularizer.L1Decay(0.1))
    copy, _ = pir.clone_program(main)
    for parameter in copy.global_block().all_parameters():
        assert parameter.optimize_attr == {"learning_rate": 0.5}
        assert isinstance(parameter.regularizer, paddle.regularizer.L1Decay)


def test_autodiff_ties_gradient_ops_to_their_forward_op():
    with new_program() as (main, startup):
        h = m.dense(m.features())
        seen = autodiff.minimize([(paddle.optimizer.SGD(0.1), [])], h.mean(), startup, [])
    ((start, end, _),) = (span for span in seen.spans if span[2] == h.get_defining_op().id())
    assert [op.name() for op in main.global_block().ops if start < op.id() <= end] == [
        "pd_op.tanh_grad"
    ]


def test_only_ops_that_write_count_as_in_place():
    with new_program():
        x = pir.declare("x", MATRIX)
        found = [pir.ops.add_(x, x), x.reshape([-1]), x.detach()]
        assert [pir.overwritten_operands(v.get_defining_op()) for v in found] == [{0: 0}, {}, {}]


def test_runs_leave_their_inputs_and_earlier_outputs_alone():
    with new_program() as (main, _):
        pir.publish(paddle.exp(pir.declare("x", MATRIX)) + 1, "y")
    x = tensors.from_array(np.zeros((3, 2), "float32"), CPU)
    (first,), (second,) = run(main, {"x": x}, ["y"], times=2)
    assert first._ptr() != second._ptr()
    assert not tensors.to_array(x).any()
    np.testing.assert_array_equal(tensors.to_array(first), np.full((3, 2), 2))


@pytest.mark.parametrize("persistent", [True, False])
def test_an_in_place_op_writes_through_a_view(persistent):
    with new_program() as (main, _):
        total = pir.declare("total", Type("float32", (2, 2)), persistent)
        pir.ops.add_(total, paddle.ones([2, 2]))
    flat, scope = tensors.from_array(np.zeros(6, "float32"), CPU), paddle.static.Scope()
    view = tensors.view(flat, 1, (2, 2))
    if persistent:
        tensors.store(scope, "total", view)
    run(main, {} if persistent else {"total": view}, [], scope, ["total"] * persistent, times=3)
    np.testing.assert_array_equal(tensors.to_array(flat), [0, 3, 3, 3, 3, 0])


def test_reshaping_shared_data_neither_copies_nor_changes_the_source():
    with new_program() as (main, _):
        x = pir.declare("x", MATRIX)
        pir.publish(pir.ops.reshape_(pir.ops.share_data(x), [-1]), "flat")
        pir.publish(paddle.exp(x), "other")
    x = tensors.from_array(np.ones((3, 2), "float32"), CPU)
    ((flat, other),) = run(main, {"x": x}, ["flat", "other"])
    assert (flat.shape(), other.shape(), flat._ptr()) == ([6], [3, 2], x._ptr())


def test_a_gradient_op_that_needs_only_a_shape_runs_without_the_data():
    with new_program() as (main, _):
        x, seed = pir.declare("x", MATRIX), pir.declare("seed", Type("float32", (-1,)))
        x.stop_gradient = False
        (gradient,) = paddle.static.gradients([x.reshape([-1])], [x], [seed])
        pir.publish(gradient, "gradient")
    op = gradient.get_defining_op()
    assert not pir.reads_data(op, x)
    assert pir.reads_data(op, seed)
    hollow = tensors.without_data(tensors.from_array(np.ones((3, 2), "float32"), CPU))
    assert not hollow._is_initialized()
    for unused in [op for op in main.global_block().ops if op.name() == "pd_op.reshape"]:
        unused.erase()
    inputs = {"x": hollow, "seed": tensors.from_array(np.arange(6, dtype="float32"), CPU)}
    ((found,),) = run(main, inputs, ["gradient"])
    np.testing.assert_array_equal(tensors.to_array(found), [[0, 1], [2, 3], [4, 5]])


def test_equal_constants_are_shared_unless_one_is_overwritten():
    with new_program() as (main, _):
        x = pir.declare("x", MATRIX)
        changed = pir.ops.add_(paddle.full([1], 2.0), paddle.ones([1]))
        pir.publish((x * 2.0) * 2.0 * paddle.full([1], 2.0) * changed, "y")
    before = main.num_ops()
    pir.share_constants(main)
    assert main.num_ops() == before - 1
    ((y,),) = run(main, {"x": tensors.from_array(np.ones((1, 2), "float32"), CPU)}, ["y"])
    np.testing.assert_array_equal(tensors.to_array(y), [[24, 24]])


def test_the_executors_flags_are_put_back():
    names = ["FLAGS_new_executor_sequential_run", "FLAGS_eager_delete_tensor_gb"]
    before = paddle.get_flags(names)
    with new_program() as (main, _):
        pir.publish(paddle.ones([2]), "y")
    run(main, {}, ["y"])
    assert paddle.get_flags(names) == before
