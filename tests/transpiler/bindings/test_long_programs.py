"""Autodiff builds the same program with and without the shortcuts."""

import re

import paddle
import pytest

from tests.support import models as m
from tests.support.scripting import fresh_programs, sgd
from transpiler.bindings import long_programs
from transpiler.bindings.patching import applied


def with_parts_and_a_branch():
    first, _, last = m.dense(m.features()).split([1, 1, -1], -1)
    joined = paddle.concat([last, first, first], -1)
    return paddle.static.nn.cond(joined.sum() > 0, joined.exp, joined.sin).mean()


def text_of(build, patches):
    with fresh_programs() as (main, _), applied(patches, None):
        sgd().minimize(build())
        return re.sub(r'origin_id:\d+|\[id:\d+\]|struct_name:".*?"', "", str(main))


@pytest.mark.parametrize("build", [lambda: m.language_model(1, 2), with_parts_and_a_branch])
def test_the_program_is_paddles_own(build):
    assert text_of(build, long_programs.PATCHES) == text_of(build, ())
