"""The text form prints and parses the whole IR."""

import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from passes.errors import TranspileError
from passes.ir import Op, Program, Scaling, State, Trait, Type
from passes.mesh import Ring
from passes.schedules.tasks import Schedule, Task, Transfer
from passes.sections import Section
from passes.sharding import Shard, Sharding, Unsharded
from passes.text import format_program, parse_program


def tuples(of):
    return st.lists(of, max_size=3).map(tuple)


def maybe(of):
    return st.none() | of


AWKWARD = ["_", "-", "True", "None", "inf", "1", "ops", "ops:", "a b", "State", "x@GRAD.1", "F"]
names = st.text(min_size=1, max_size=4) | st.sampled_from(AWKWARD)
small, sections = st.integers(-1, 40), st.sampled_from(Section)
scalars = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text()
values = st.recursive(scalars, lambda inner: tuples(inner) | st.lists(inner, max_size=2))
types = st.builds(Type, st.sampled_from(["float32", "bfloat16", "bool", "opaque"]), tuples(small))
ops = st.builds(
    Op,
    names,
    tuples(names),
    tuples(names | st.just("")),
    st.dictionaries(names, values, max_size=3),
    st.sampled_from(["forward", "backward", "optimize"]),
    maybe(sections),
    *[maybe(small)] * 4,
    maybe(st.text()),
    st.booleans(),
    maybe(small),
    st.frozensets(st.sampled_from(Trait)),
    maybe(st.text()),
    slots=tuples(names),
)
tasks = st.builds(Task, sections, small, small)
placements = st.sampled_from(Unsharded) | st.builds(Shard, small, tuples(small), small)


def by_name(of):
    return st.dictionaries(names, of, max_size=3)


programs = st.builds(
    Program,
    tuples(ops),
    by_name(types),
    tuples(names),
    by_name(st.builds(State, names, maybe(small))),
    tuples(ops),
    st.frozensets(small),
    maybe(names),
    maybe(names),
    by_name(names),
    maybe(st.builds(Schedule, tuples(small), tuples(tuples(tasks)))),
    by_name(st.builds(Sharding, tuples(small), placements, placements)),
    tuples(st.builds(Ring, small, tuples(small), tuples(names), st.booleans())),
    tuples(tuples(tasks | st.builds(Transfer, sections, small, small, small))),
    by_name(tuples(names)),
    st.builds(Scaling, maybe(names), st.booleans(), *[maybe(names)] * 3),
    st.frozensets(names),
    inner=tuples(ops),
    batch_axes=by_name(maybe(small)),
)


@settings(derandomize=True, deadline=None, max_examples=150)
@given(programs)
def test_any_program_comes_back_whole(program):
    text = format_program(program)
    assert parse_program(text) == program
    assert repr(parse_program(text).ops[-1:] and parse_program(text).ops[-1].attrs) == repr(
        program.ops[-1:] and program.ops[-1].attrs
    )  # True is not 1, and 1 is not 1.0


def test_a_line_means_what_it_says():
    program = parse_program(
        """
        state w = State('parameter', None)
        types w = float32[4,4]
        ops:
          BW[1] y: float32[-1,4], _ = f(x, w, axes=(0,), fill=nan) {key=3, source='a.py:9'}
        """
    )
    (op,) = program.ops
    assert math.isnan(op.attrs.pop("fill"))
    assert op == Op(
        "f", ("x", "w"), ("y", ""), {"axes": (0,)}, "backward", "BW", 1, key=3, source="a.py:9"
    )
    assert program.types == {"w": Type("float32", (4, 4)), "y": Type("float32", (-1, 4))}
    assert program.state == {"w": State("parameter")}


@pytest.mark.parametrize(
    "line", ["F y = f(x", "G y = f(x)", "F y = f(x) {colour=1}", "F y = f(x) z"]
)
def test_a_bad_line_is_named(line):
    with pytest.raises(TranspileError, match="Line 2 is not IR"):
        parse_program(f"ops:\n{line}")
