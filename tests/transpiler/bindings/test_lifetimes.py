import gc
import linecache
import traceback

import numpy as np
import paddle
import pytest
from paddle.base import core

import transpiler
from tests.support.scripting import fresh_programs
from transpiler.bindings import call_stacks, lifetimes, tensors


def allocated():
    return core.host_memory_stat_current_value("Allocated", 0)


def train_and_drop(scope):
    main, startup = paddle.static.Program(), paddle.static.Program()
    with paddle.static.program_guard(main, startup), paddle.utils.unique_name.guard():
        loss = paddle.nn.Linear(256, 256)(paddle.static.data("x", [-1, 256])).square().mean()
        transpiler.PipelineOptimizer(paddle.optimizer.SGD(0.1), num_microbatches=2).minimize(loss)
    executor = paddle.static.Executor()
    executor.run(startup, scope=scope)
    for _ in range(10):  # enough for the programs to keep their temporaries
        executor.run(main, {"x": np.ones((64, 256), "float32")}, [loss], scope=scope)


@pytest.mark.filterwarnings("ignore:The model was built before")
def test_a_dropped_program_leaves_no_tensors_and_no_stacks():
    scope, left = paddle.static.Scope(), []
    with paddle.pir_utils.IrGuard():
        for _ in range(3):  # the first does some things once
            transpiler.world()
            train_and_drop(scope)
            gc.collect()
            stacks = sum(type(each) is traceback.StackSummary for each in gc.get_objects())
            left.append((allocated(), stacks))
    assert left[2] == left[1]


def test_a_scopes_tensors_go_with_its_owner():
    owner = set()
    scope = lifetimes.scope_for(owner)
    tensors.store(scope, "weight", tensors.from_array(np.ones(3), paddle.CPUPlace()))
    assert scope.local_var_names() == ["weight"]
    del owner
    assert scope.local_var_names() == []


READERS = {
    "args": lambda loop: loop.body().args()[0],
    "kwargs": lambda loop: loop.body().kwargs()["extra"],
    "block_arguments": lambda loop: loop.block_arguments()[0],
}


@pytest.mark.parametrize("name", READERS)
def test_a_loops_arguments_do_not_point_into_its_block(name):
    """Pybind has one object for an address, so two objects are copies."""
    with fresh_programs():
        x = paddle.static.data("x", [2])
        (result,) = paddle.static.nn.while_loop(lambda h: h.sum() < 9, lambda h: [h + 1], [x])
        loop = result.get_defining_op().as_while_op()
        loop.body().add_kwarg("extra", x.type())
        first, second = READERS[name](loop), READERS[name](loop)
        are_copies = first is not second and first.is_same(second)
    assert are_copies


def test_other_callers_get_stacks_of_their_own():
    call_stacks.share_equal_stacks()
    first, second = [traceback.extract_stack() for _ in range(2)]
    assert first is not second and "extract_stack()" in first[-1].line
    assert len(traceback.extract_stack(limit=2)) == 2


def test_an_ops_stack_quotes_a_file_without_keeping_it():
    call_stacks.share_equal_stacks()
    linecache.cache.pop(__file__, None)
    with paddle.pir_utils.IrGuard(), paddle.static.program_guard(paddle.static.Program()):
        quoted = paddle.full([1], 0.0).get_defining_op().callstack
    assert any("quoted = paddle.full" in line for line in quoted)
    assert __file__ not in linecache.cache
