"""What is split, which collectives that takes, and what the verifier makes of others."""

from dataclasses import replace

import paddle
import paddle.nn.functional as F
import pytest
from paddle import nn
from paddle.static import data

from passes.analysis.sharding.summary import too_little
from passes.errors import VerificationError
from passes.mesh import TENSOR_RING, Axes
from passes.rewrites.sharding.redistribute import Redistributor
from passes.sharding import Shard, placed
from passes.verifier import verify
from tests.support import models as m
from tests.support.blocks import AWKWARD, SPELLINGS
from tests.support.harness import Case
from tests.support.programs import SHARDED, compile_case, compiled
from tests.support.text_ir import program


def split(build):
    return compile_case(Case("split", build, None, ranks=1, tensor=2))


def language_model(make):
    return split(lambda: make()(data("tokens", [2, 6], "int64"), data("labels", [2, 6], "int64")))


def allreduces(job, section):
    own = (op for op in job.program.ops if op.section == section and op.type == "all_reduce")
    return [name for op in own if op.attrs["ring_id"] == TENSOR_RING for name in op.inputs]


@pytest.mark.parametrize("name", SPELLINGS)
def test_a_block_takes_two_allreduces_each_way(name):
    job = language_model(SPELLINGS[name])
    # The embedding and the cross entropy add one each, and the head one backward.
    assert (len(allreduces(job, "F")), len(allreduces(job, "BW"))) == (4, 3)
    held = job.program.types_on(Axes(0, 0, 0, 1))
    made = (name for op in job.program.ops for name in op.outputs if name)
    assert not [name for name in made if held[name].shape[-1:] == (19,)]
    matrices = [n for n in job.program.gradients if len(held[n].shape) == 2]
    assert sum(n not in job.program.shards_on("tensor") for n in matrices) == 2 * name.startswith(
        "one-key"
    )


def test_heads_that_do_not_divide_are_gathered_with_the_reason():
    reasons = language_model(AWKWARD["three-heads"]).plan.tensors.reasons
    assert any("gathered" in each and "blocks.py:" in each for each in reasons.values())


def test_a_model_with_little_to_split_gets_a_warning():
    def build():
        x = m.features().reshape([-1, m.WIDTH, 1])
        return m.classify(nn.Conv1D(m.WIDTH, m.WIDTH, 99, padding=49)(x).flatten(1))

    for job, count in ((split(build), 1), (compiled("split-words"), 0)):
        warnings = list(too_little(job.plan.placed, job.plan.tensors))
        assert len(warnings) == count
        assert all(
            "`conv2d` at tests/passes/rewrites/test_split_tensors.py" in each for each in warnings
        )


def test_an_op_with_no_use_for_parts_gets_the_whole():
    job = split(lambda: m.classify(paddle.cumsum(F.softmax(m.dense(m.features(), 32)), 1)))
    (softmax,) = (op for op in job.program.ops if op.type == "softmax")
    assert softmax.inputs[0] not in job.program.shards_on("tensor")
    assert "linear_0.w_0" in job.program.shards_on("tensor")


def test_a_gradient_that_is_added_up_may_be_sent_at_once():
    def cut_after_softmax():
        with m.on(0):
            h = F.softmax(m.dense(m.features()))
        with m.on(1):
            return m.classify(m.dense(h, 16))

    program = compile_case(Case("sent", cut_after_softmax, None, tensor=2)).program
    summed, sent = (
        {n for op in program.ops if op.type == kind for n in op.inputs}
        for kind in ("all_reduce", "send_v2")
    )
    assert "softmax_0.tmp_0@GRAD" in summed & sent


def test_partial_sums_pass_through_the_faster_kernels():
    def build():
        x = m.dense(m.features(), 128)
        key = nn.LayerNorm(128)(x) * nn.Layer().create_parameter([128])
        heads = m.dense(x, 512).reshape([-1, 4, 128]) * key.unsqueeze(1)
        return m.dense(heads.flatten(1), 128).mean()

    job = split(build)
    assert {"fast_layer_norm_grad", "fast_gain_grad"} <= {op.type for op in job.program.ops}
    assert len(allreduces(job, "BW")) == 1


@pytest.mark.parametrize("on_rows", [True, False])
def test_replicas_may_share_out_the_rows_of_a_split_parameter(on_rows):
    def build():
        if on_rows:
            return nn.Embedding(41, m.WIDTH)(data("x", [-1], "int64")).mean()
        return F.softmax(m.dense(m.features(), 42)).square().mean()

    case = Case("rows", build, None, 1, 2, optimizer=m.adamw_recipe, strategy=SHARDED, tensor=2)
    program = compile_case(case).program
    updated = (op.inputs[0] for op in program.ops if op.type == "adamw_")
    assert any(len([*program.sharding_of(name).shards()]) == 2 for name in updated)


def test_a_value_that_is_split_on_another_dim_takes_an_all_to_all():
    (call,) = (op for op in compiled("split-two-ways").program.ops if op.type == "all_to_all")
    assert (call.section, call.attrs["ring_id"]) == ("F", TENSOR_RING)


def test_a_new_name_is_not_one_that_another_pass_has_taken():
    taken = program("F y@WHOLE = f(y)")
    assert Redistributor(taken, "tensor").fresh("y", "WHOLE") not in taken.types


def other_axis(program, name):
    return placed(program.shardings, "tensor", {name: Shard(0, program.types[name].shape[:1], 2)})


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda p: {"shardings": other_axis(p, "linear_0.w_0")}, "not split as the ranks hold it"),
        (
            lambda p: {
                "shardings": {n: s for n, s in p.shardings.items() if not n.startswith("tanh")}
            },
            "cannot work with",
        ),
        (
            lambda p: {
                "ops": tuple(op for op in p.ops if (op.type, op.section) != ("all_reduce", "BW"))
            },
            "only a partial sum",
        ),
        (
            lambda p: {
                "ops": tuple(
                    replace(op, attrs={**op.attrs, "split": ()}) if op.type == "seed" else op
                    for op in p.ops
                )
            },
            "draw alike",
        ),
    ],
)
def test_the_verifier_names_what_is_wrong(change, words):
    job = compiled("split-words")
    with pytest.raises(VerificationError, match=words):
        verify(replace(job.program, **change(job.program)), job.plan, job.batch_inputs)
