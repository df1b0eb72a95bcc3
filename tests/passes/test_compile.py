"""Compiling is a function, and the IR is well formed between all of its passes."""

from dataclasses import replace

import pytest

from passes.compile import compile_evaluation
from tests.support.ir_checks import check_ir
from tests.support.programs import CASES, compiled


@pytest.mark.parametrize("name", CASES)
def test_the_ir_is_well_formed_after_every_pass(name):
    training = compiled(name)  # which checks it
    loss = training.plan.placed.loss
    evaluation = compile_evaluation(training.plan, [loss], observe=check_ir)
    assert all(op.role != "backward" for op in evaluation.program.ops)


@pytest.mark.parametrize(
    "change",
    [
        lambda op: replace(op, inputs=("nowhere",)),
        lambda op: replace(op, type="undeclared"),
        lambda op: replace(op, attrs={**op.attrs, "peer_stage": 0}),
        lambda op: replace(op, attrs={**op.attrs, "scale": object()}),
        lambda op: replace(op, section="BW"),
    ],
)
def test_the_check_of_the_ir_can_fail(change):
    program = compiled("two-by-two").program
    ops = [change(op) if (op.type, op.key) == ("scale", None) else op for op in program.ops]
    with pytest.raises(Exception, match=r"after.*a pass|is not IR"):
        check_ir("a pass", program.with_ops(ops))
