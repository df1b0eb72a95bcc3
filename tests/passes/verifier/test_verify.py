"""What the verifier says of particular faults, and that it accepts sound rewrites."""

from dataclasses import replace

import paddle
import pytest
from paddle.static.nn import cond

from passes.compile import compile_evaluation
from passes.errors import VerificationError
from passes.ir import Trait
from passes.schedules.tasks import Task, Transfer
from passes.sharding import placed
from passes.verifier import Summary, equivalences, verify
from tests.support import models as m
from tests.support.harness import Case
from tests.support.programs import compile_case, compiled


def rewritten(name, change):
    """Verifies the program with each op replaced by `change(op)`, unless that is None."""
    correct = compiled(name)
    ops = [new for op in correct.program.ops for new in _or_itself(change(op), op)]
    return verify(correct.program.with_ops(ops), correct.plan)


def _or_itself(ops, op):
    return [op] if ops is None else ops


def with_attrs(op, **attrs):
    return replace(op, attrs={**op.attrs, **attrs})


def test_a_fast_form_is_accepted_only_where_it_equals_its_op():
    def build():
        wide = m.dense(m.features(), 2048)
        return m.classify(wide.pow(2) + wide.pow(4) + wide.tanh())

    correct = compile_case(Case("powers", build, m.vectors, 1))
    marked = [
        (op.type, op.attrs["y"]) for op in correct.program.ops if Trait.FAST_FORM in op.traits
    ]
    assert marked == [("pow", 2), ("pow_grad", 2)]
    for type in ("pow", "pow_grad", "tanh", "accumulate"):
        ops = [
            replace(op, traits=op.traits | {Trait.FAST_FORM}) if op.type == type else op
            for op in correct.program.ops
        ]
        with pytest.raises(VerificationError, match=f"`{type}`.* has no form that equals it"):
            verify(correct.program.with_ops(ops), correct.plan)


def test_the_summary_counts_over_replicas():
    # 3 micro-batches go forth and back in each of 2 replicas. Each of 2 positions has a broadcast
    # at startup and an all-reduce, and each replica shares its loss. There are 6 parameters.
    correct = compiled("two-by-two")
    ops = len(correct.program.startup) + len(correct.program.ops)
    assert correct.summary == Summary(ranks=4, ops=ops, transfers=12, collectives=6, updates=12)


def test_textbook_1f1b_is_refused_with_its_wait_cycle():
    correct = compiled("two-by-two")

    def with_transfers(task):
        kind, stage, index = task
        if (kind, stage) in (("F", 0), ("BW", 1)):
            return [task, Transfer("SEND", stage, index, 1 - stage)]
        return [Transfer("RECV", stage, index, 1 - stage), task]

    tasks = correct.program.schedule.ranks
    orders = tuple(tuple(each for task in own for each in with_transfers(task)) for own in tasks)
    with pytest.raises(VerificationError) as refusal:
        verify(replace(correct.program, orders=orders), correct.plan)
    assert str(refusal.value).splitlines()[:3] == [
        "The ranks would wait in a cycle:",
        "  rank 0 waits in `send_v2` on ring 20 (SEND of stage 0 to stage 1, micro-batch 1) "
        "for rank 1",
        "  rank 1 waits in `send_v2` on ring 21 (SEND of stage 1 to stage 0, micro-batch 0) "
        "for rank 0",
    ]


def test_a_later_micro_batch_out_of_order_is_refused():
    correct = compiled("one-process")
    order = list(correct.program.orders[0])
    order.remove(Task("BW", 0, 2))
    order.insert(order.index(Task("BW", 1, 2)), Task("BW", 0, 2))
    with pytest.raises(VerificationError, match="BW of stage 0 before BW of stage 1 for micro-b"):
        verify(replace(correct.program, orders=(tuple(order),)), correct.plan)


def without(type, section=None):
    return lambda op: [] if op.type == type and section in (None, op.section) else None


def doubled_seed(op):
    return [with_attrs(op, scale=2 * op.attrs["scale"])] if op.type == "scale" else None


def crossed_message(op):
    return [replace(op, outputs=op.outputs[::-1])] if op.type == "recv_v2" else None


def early_overwrite(op):
    if op.type == "tanh":
        return [op, op.beside("relu_", op.outputs, "unused")]
    return None


def unsummed_norm(op):
    return (
        []
        if (op.type, op.section, op.attrs.get("ring_id")) == ("all_reduce", "update", 2)
        else None
    )


def ungated(op):
    return [replace(op, inputs=op.inputs[:2])] if op.type == "accumulate" else None


def local_overflow(op):
    return (
        [] if "@found_inf" in op.inputs and op.type.startswith(("all_reduce", "c_sync")) else None
    )


def unawaited(op):
    copies = [op.beside("assign", [x], y) for x, y in zip(op.inputs, op.outputs)]
    return copies if op.type == "reload" else None


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("two-by-two", doubled_seed, r"`sgd_` gets\n +2 / .*\n  in place of\n +1 / "),
        ("two-by-two", without("all_reduce"), "new value of `linear_0.[wb]_0` on rank 0"),
        ("two-by-two", without("sgd_"), "new value of `linear_0.[wb]_0` on rank 0"),
        ("two-by-two", without("send_v2"), "would wait in a cycle"),
        ("two-by-two", without("c_sync_calc_stream", "SEND"), "Put c_sync_calc_stream before"),
        ("two-by-two", without("c_sync_comm_stream", "RECV"), "while ring 2[01] may still carry"),
        ("two-by-two", without("tanh"), "reads `tanh_0.tmp_0` before it is written"),
        ("two-by-two", without("broadcast"), "The fetched loss on rank 0"),
        ("two-by-two", early_overwrite, r"relu_\(`tanh_.\.tmp_0`\)\n  in place of"),
        ("skips", crossed_message, "would not be that of the original program"),
        ("sums-and-counts", crossed_message, r"One has \(float32.*\), and the other \("),
        ("recomputed-noise", without("seed", "BW"), "`dropout` in BW .* does not follow seed"),
        ("given-weight", ungated, "is not zero"),
        ("loss-scaling", local_overflow, "condition on which rank 0 skips its update"),
        ("loss-scaling", without("skip_if"), "has 0 gates, but the strategy calls for 1"),
        ("sharded", without("all_gather_into"), "new value of .* It has\n    given up"),
        ("sharded", unsummed_norm, "each data rank has only a partial sum"),
        ("offloaded", unawaited, "on the device, but it is on its way to the device"),
        ("offloaded-state", without("offload_into"), "value of `.*` on rank 0"),
    ],
)
def test_a_fault_is_named(name, change, message):
    with pytest.raises(VerificationError, match=message):
        rewritten(name, change)


def test_a_counter_must_move_once_a_step():
    def each_time(op):
        return [replace(op, section="F")] if op.type == "increment_" else None

    with pytest.raises(VerificationError, match="once for each micro-batch"):
        rewritten("recomputed-noise", each_time)


def test_a_tied_weight_counts_once_in_the_norm():
    program = compiled("tied-and-clipped").program
    norms = {
        rank: [
            op.outputs[0] for op in program.ops if (op.type, op.rank) == ("squared_l2_norm", rank)
        ]
        for rank in range(3)
    }

    def all_held(op):
        return [replace(op, inputs=tuple(norms[op.rank]))] if op.type == "add_scalars" else None

    with pytest.raises(VerificationError, match="would not be that of the original program"):
        rewritten("tied-and-clipped", all_held)


def test_state_stays_on_its_holders():
    correct = compiled("two-by-two")
    holders = {**correct.program.holders, "linear_0.w_0": (1,)}
    with pytest.raises(VerificationError, match="w_0`, which this rank does not hold"):
        verify(
            replace(
                correct.program, shardings=placed(correct.program.shardings, "pipeline", holders)
            ),
            correct.plan,
        )


def test_replicas_must_start_equal():
    correct = compiled("two-by-two")
    startup = tuple(op for op in correct.program.startup if op.key is not None)
    with pytest.raises(VerificationError, match="could start unequal"):
        verify(replace(correct.program, startup=startup), correct.plan)


def test_a_factor_may_move_from_the_seed_to_the_update():
    def moved(op):
        if op.type == "sgd_":
            gradient = next(name for name in op.inputs if name.endswith("@MERGED"))
            return [op.beside("scale", [gradient], gradient, scale=0.5), op]
        return doubled_seed(op)

    assert rewritten("two-by-two", moved).updates == 12


def always():
    return paddle.full([1], 1.0) > 0


def normalised_in_a_branch():
    h, norm = m.trunk(), paddle.nn.BatchNorm1D(m.WIDTH)
    return m.classify(cond(always(), lambda: norm(h), lambda: h * 2))


def normalised_twice():
    norm = paddle.nn.BatchNorm1D(m.WIDTH)
    return m.classify(norm(m.dense(norm(m.trunk()))))


def test_an_evaluation_is_verified_too():
    plan = compiled("skips").plan
    summary = compile_evaluation(plan, [plan.placed.loss]).summary
    # Stage 0 sends to stages 1, 2 and 3, stage 1 to 2 and 3, and stage 2 to 3.
    assert (summary.transfers, summary.updates) == (6 * 3, 0)


@pytest.mark.parametrize("build", [normalised_in_a_branch, normalised_twice])
def test_batch_norm_may_run_again(build):
    case = Case("again", build, m.vectors, strategy={"recompute": True})
    assert compile_case(case).summary.ranks == 2


def test_a_branch_that_cannot_run_again_is_refused():
    def counting():
        count = paddle.create_parameter([1], "float32", attr=paddle.ParamAttr(trainable=False))
        h = m.trunk()
        grown = cond(always(), lambda: h * paddle.assign(count + h.mean(), count), lambda: h * 2)
        return m.classify(grown)

    with pytest.raises(VerificationError, match="outside control flow"):
        compile_case(Case("counting", counting, m.vectors, options={"whole_batch": False}))


def test_a_fusion_needs_its_rule(monkeypatch):
    def fused(op):
        if op.type == "tanh":
            return [op.beside("other_tanh", op.inputs, *op.outputs)]
        return None

    with pytest.raises(VerificationError, match="other_tanh"):
        rewritten("two-by-two", fused)
    for type in ("tanh", "other_tanh"):
        monkeypatch.setitem(equivalences.RULES, type, lambda site, x: [site.value("tanh", x)])
    assert rewritten("two-by-two", fused).updates == 12
