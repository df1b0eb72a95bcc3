"""The user is told why an op runs on the whole batch."""

import paddle
import pytest
from paddle import nn

from passes.analysis.batch_facts import Why
from passes.doubts import cost_of_whole_batch
from tests.support import models as m
from tests.support.harness import Case
from tests.support.programs import compile_case


@pytest.mark.parametrize(
    ("between", "why"),
    [
        (lambda h: h.cumsum(axis=0), Why.ALONG_ROWS),
        (lambda h: nn.BatchNorm1D(m.WIDTH)(h), Why.ALONG_ROWS),
        (lambda h: paddle.matmul(h, h, transpose_y=True) @ h, Why.PAIRS_ROWS),
        (lambda h: h - h.mean(axis=0), Why.ROWS_WITH_STATISTIC),
        (lambda h: paddle.concat([h[1:], h[:1]]), Why.PICKS_ROWS),
        (lambda h: paddle.gather(h, h.argmax(axis=1) % 2), Why.INDEX),
        (lambda h: paddle.static.nn.cond(h.sum() > 0, h.sin, h.cos), Why.CONDITION),
    ],
)
def test_the_warning_has_the_reason(between, why):
    def build():
        return m.classify(m.dense(between(m.dense(m.features()))))

    assert why in cost_of_whole_batch(compile_case(Case("why", build, None, ranks=1)).phases)
