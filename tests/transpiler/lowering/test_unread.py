"""What a gradient op needs only the shape of is not kept for it."""

from dataclasses import replace

import paddle
from paddle import nn

from tests.support import models as m
from tests.support.harness import Case, assert_matches, train
from transpiler.runtime.pipeline import Pipeline


def model():
    frozen = nn.Linear(m.WIDTH, m.WIDTH, paddle.ParamAttr(trainable=False), False)
    h = nn.Linear(m.WIDTH, m.WIDTH)(m.features())
    by_constant = h.sin() * paddle.arange(m.WIDTH, dtype="float32")
    by_learnt = h.atan() * h.erf()
    joined = paddle.concat([h.asinh(), by_constant + by_learnt, frozen(h.cos())], -1)
    return m.classify(joined)


def kept(run):
    """The types of the ops whose results the backward pass reads."""
    runner = Pipeline.find(run.main).here.last_runner
    forward, backward = ([x for x in runner.program.ops if x.section == s] for s in ("F", "BW"))
    read = runner.interpreter.lowering.data_read_by(backward)
    return {"kept": {op.type for op in forward if read.intersection(op.outputs)}}


def test_only_a_factor_whose_partner_learns_is_kept():
    case = Case("unread", model, m.vectors, 1)
    result = train(replace(case, after=kept), 0)
    assert result["kept"] & {"sin", "cos", "asinh", "atan", "erf"} == {"atan", "erf"}
    assert_matches(case, [result])
