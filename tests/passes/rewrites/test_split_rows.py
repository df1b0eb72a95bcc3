"""What replicas exchange when they share out the ops on the whole batch."""

from collections import Counter

import pytest
from paddle import nn

from passes.errors import VerificationError
from passes.mesh import AXIS_RINGS
from passes.verifier import verify
from tests.support import models as m
from tests.support.harness import Case
from tests.support.programs import compile_case


def job(between, replicas=2):
    def build():
        return m.classify(m.dense(between(m.dense(m.features()))))

    return compile_case(Case("rows", build, None, ranks=1, replicas=replicas))


def batch_norm(h):
    return nn.BatchNorm1D(m.WIDTH)(h)


def collectives(compiled):
    whole = (op for op in compiled.program.ops if op.section == "whole")
    own = (
        op
        for op in whole
        if op.attrs.get("ring_id") == AXIS_RINGS["data"] and "sync" not in op.type
    )
    return Counter(op.type for op in own)


@pytest.mark.parametrize("between", [batch_norm, lambda h: h - h.mean(axis=0)])
def test_sums_over_rows_are_reduced_each_way_and_no_rows_travel(between):
    assert collectives(job(between)) == {"all_reduce": 3}  # the third is the loss


def test_an_op_that_needs_all_rows_gathers_only_its_own_operands():
    assert collectives(job(lambda h: h.cumsum(axis=0)))["all_gather"] == 2


def test_the_program_is_as_long_for_any_number_of_replicas():
    assert len(job(batch_norm, 2).program.ops) == len(job(batch_norm, 256).program.ops)


def test_the_verifier_refuses_statistics_of_one_replicas_rows():
    compiled = job(batch_norm)
    ops = [op for op in compiled.program.ops if op.type != "all_reduce" or op.section != "whole"]
    with pytest.raises(VerificationError):
        verify(compiled.program.with_ops(ops), compiled.plan, compiled.batch_inputs)
