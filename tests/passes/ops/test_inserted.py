"""One declaration of each inserted op serves all who build, run or check it."""

import pytest

from passes.ops.inserted import DECLARED, HEADS, ON_HOST, Implementations, check_types
from passes.text import parse_program
from transpiler.lowering.lowering import builders
from transpiler.runtime.host_ops import HOST_OPS

TYPES = """
    types m = float32[4,4]
    types s = float32[]
    ops:
"""


def check(line):
    program = parse_program(TYPES + line)
    check_types(program.ops[0], program.types)


def test_each_op_is_either_built_or_performed_by_the_host():
    assert HOST_OPS.keys() == ON_HOST | {"reshard"}  # of tokens
    by_tensor_rank = {"reshard", "softmax_statistics", "split_cross_entropy", *HEADS}
    assert builders.BUILDERS.keys() == DECLARED.keys() - ON_HOST - by_tensor_rank


@pytest.mark.parametrize(
    ("good", "bad"),
    [
        ("F y: float32[-1,4] = scale(m, scale=2.0)", "F y: float32[4,4] = scale(m)"),
        ("F y: float32[4,4] = assign(m)", "F y: float32[4,4] = assign(m, axis=1)"),
        ("F y: float32[4,4] = weigh(m, s)", "F y: float32[4,4] = weigh(m, m)"),
        ("F y: float64[4,4] = ratio(m, s)", "F y: int64[4,4] = ratio(m, s)"),
        ("F y: float64[16] = convert(m)", "F y: float64[15] = convert(m)"),
        ("F y: float32[] = fill_constant(value=0.0)", "F m, s = fill_constant(value=0.0)"),
        ("F m, s = all_reduce(m, s, ring_id=2)", "F s, m = all_reduce(m, s, ring_id=2)"),
        (
            "F y: float32[4,4] = reshard(m, axis='data')",
            "F y: float32[2,4] = reshard(m, axis='data')",
        ),
    ],
)
def test_an_op_must_fit_its_signature_and_type_rule(good, bad):
    check(good)
    with pytest.raises(TypeError):
        check(bad)


def test_an_implementation_must_fit_the_signature():
    with pytest.raises(TypeError, match="bias"):
        Implementations(scale=lambda _, x, scale: x * scale)
    with pytest.raises(KeyError):
        Implementations(undeclared=lambda _: 0)
