"""The verifier behind `minimize`, in a world of one."""

from dataclasses import replace
from pathlib import Path

import paddle
import pytest

from passes.errors import TranspileError, VerificationError
from passes.ir import Op
from tests.support import models as m
from tests.support.harness import Case, assert_matches, train
from tests.support.programs import compile_case
from tests.support.scripting import fresh_programs, sgd
from transpiler import PipelineOptimizer
from transpiler.cluster import session
from transpiler.runtime.pipeline import Pipeline


def minimize(*passes):
    """Returns the refusal, after checking that the user's programs are as they were."""
    paddle.enable_static()
    main, startup = paddle.static.Program(), paddle.static.Program()
    with paddle.static.program_guard(main, startup):
        loss = m.chain()
        before = str(main), str(startup)
        optimizer = paddle.optimizer.Adam(0.1)
        with pytest.raises(TranspileError) as refusal:
            PipelineOptimizer(optimizer, accumulate_steps=2, passes=passes).minimize(loss)
        assert (str(main), str(startup)) == before
        PipelineOptimizer(optimizer, accumulate_steps=2).minimize(loss)
    return refusal.value


def each(type, change):
    return lambda program: program.with_ops(
        new for op in program.ops for new in (change(op) if op.type == type else [op])
    )


def test_a_pass_that_breaks_the_program_is_refused():
    refusal = minimize(each("accumulate", lambda op: [op, op]))
    assert isinstance(refusal, VerificationError)
    assert "would not be that of the original program" in str(refusal)
    assert "`passes`" in str(refusal)


def test_a_changed_attribute_that_would_be_ignored_is_refused():
    flipped = each("mean", lambda op: [replace(op, attrs={**op.attrs, "keepdim": True})])
    refusal = minimize(flipped)
    assert "replace it with one that has no key" in str(refusal)
    assert refusal.source.startswith("tests/support/models.py:")


MALFORMED = {
    "nothing": lambda program: None,
    "no ops": lambda program: program.with_ops(()),
    "not an op": lambda program: program.with_ops([*program.ops, "relu"]),
    "unplaced": lambda program: program.with_ops([*program.ops, Op("relu", ("x",), ("z",))]),
    "no types": lambda program: replace(program, types={}),
    "no schedule": lambda program: replace(program, schedule=None),
    "no orders": lambda program: replace(program, orders=()),
    "no holders": lambda program: replace(program, shardings={}),
    "rings": lambda program: replace(program, rings=None),
    "unknown name": each("tanh", lambda op: [op, op.beside("relu", ["missing"], "z")]),
    "unknown key": each("tanh", lambda op: [replace(op, key=10**6)]),
    "unknown stage": each("tanh", lambda op: [replace(op, stage=9)]),
    "unknown ring": each("tanh", lambda op: [op, op.beside("send_v2", op.outputs, ring_id=99)]),
    "no attribute": each("scale", lambda op: [replace(op, attrs={})]),
    "no operand": each("accumulate", lambda op: [replace(op, inputs=op.inputs[:1])]),
}


@pytest.mark.parametrize("name", MALFORMED)
def test_a_malformed_result_is_refused(name):
    assert "pass" in str(minimize(MALFORMED[name]))


def printing(op):
    shown = {f"print_tensor_{what}": False for what in ("name", "type", "shape", "layout", "lod")}
    attrs = {"first_n": 1, "message": "watched", "summarize": 2, **shown}
    attrs |= {"print_phase": "FORWARD", "is_forward": True}
    return [op, op.beside("print", op.outputs, f"{op.outputs[0]}@SEEN", **attrs)]


def test_harmless_passes_are_accepted_and_run(capfd):
    passes = [lambda program: program, each("tanh", printing)]
    case = Case("watched", m.chain, m.vectors, ranks=1, options={"passes": passes})
    assert_matches(case, [train(case, rank=0)])
    assert "watched" in capfd.readouterr().out


def test_the_manuals_pass_is_accepted():
    manual = Path(__file__).parents[3] / "docs" / "architecture.md"
    namespace = {}
    blocks = [part.partition("```")[0] for part in manual.read_text().split("```python")[1:]]
    (example,) = (block for block in blocks if "class WatchSends" in block)
    exec(example, namespace)
    with fresh_programs(), session.pretend(0, 2):
        passes, loss = [namespace["WatchSends"]()], m.chain()
        PipelineOptimizer(sgd(), num_microbatches=2, passes=passes).minimize(loss)
    pipeline = Pipeline.find(loss.block.program)
    assert pipeline.settings.accumulate_steps == 2
    assert [op.stage for op in pipeline.program.ops if op.type == "squared_l2_norm"] == [0]


def test_a_users_pass_sees_the_ir_that_the_compilers_own_leave():
    seen = []

    def watch(program):
        seen.append(program)
        return program

    case = Case("seen", m.chain, m.vectors, 2, 2, options={"passes": [watch]})
    assert [compile_case(case).program] == seen
    assert sorted(op.peer_stage for op in seen[0].ops if op.type == "send_v2") == [0, 1]
