"""Keeping a small program's tensors from run to run changes none of its results."""

import numpy as np
import paddle
import pytest

from passes.ir import Type
from tests.support import models as m
from tests.support.harness import Case, assert_matches, train
from transpiler.bindings import cpu_executor, pir, tensors
from transpiler.bindings.executor import ops_in_order

CPU = paddle.CPUPlace()


@pytest.fixture
def run():
    """`y` is a view of a temporary, as are those of a gradient's fast forms."""
    main = paddle.static.Program()
    with paddle.pir_utils.IrGuard(), paddle.static.program_guard(main, paddle.static.Program()):
        x = pir.declare("x", Type("float32", (-1, 2)))
        doubled = paddle.concat([x, x]) @ paddle.eye(2)
        pir.publish(pir.ops.share_data(doubled), "y")
        pir.publish(doubled.sum(), "total")
    with ops_in_order():
        scope = paddle.static.Scope()
        executable = cpu_executor.CpuExecutable(main, ["x"], ["y", "total"], (), scope, 1, True)

        def run(rows, value):
            return executable.run([tensors.from_array(np.full((rows, 2), value, "float32"), CPU)])

        run.executable = executable
        yield run


def kept_bytes(executable):
    held = executable._keeping.temporaries() if executable._keeping else ()
    return sum(4 * each._numel() for each in held if each._is_initialized())


def test_later_runs_leave_earlier_results_alone_whatever_their_shapes(run):
    sizes = [3] * 12 + [5, 3, 3] + [4] * 12
    results = [run(rows, value) for value, rows in enumerate(sizes)]
    assert kept_bytes(run.executable)
    for value, (rows, (y, total)) in enumerate(zip(sizes, results)):
        np.testing.assert_array_equal(tensors.to_array(y), np.full((2 * rows, 2), value))
        assert tensors.to_array(total) == 4 * rows * value


def test_large_tensors_are_never_kept(run):
    for rows in [1 << 19] * 10 + [3] * 10 + [1 << 19] * 10:
        run(rows, 1)
        assert kept_bytes(run.executable) < 1 << 20


@pytest.mark.parametrize("schedule", ["1F1B", "ZBH1", "F-then-B"])
def test_training_is_unchanged(schedule):
    rows = (16, 16, 13, 16, 8, 8)
    case = Case(
        "kept", m.language_model, m.tokens, 1, micro_batches=8, schedule=schedule, rows=rows
    )
    assert_matches(case, [train(case, 0)])
