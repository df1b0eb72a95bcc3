"""What holds of the IR between any two passes."""

from collections import Counter

from passes.ir import ROW_COUNTS, ROW_SCALARS, Program
from passes.ops import inserted
from passes.sections import Section
from passes.text import format_program, parse_program


def check_ir(after, program):
    """An observer for `compile_job`."""
    given = {*program.feeds, *program.state, *ROW_SCALARS, *ROW_COUNTS}
    # Until the update is placed, accumulators are only added to.
    defined = given.union(*(op.outputs for op in (*program.startup, *program.ops)))
    for op in (*program.startup, *program.ops):
        where = "after", after, op
        assert op.section is None or isinstance(op.section, Section), where
        assert all(name in program.types for name in (*op.inputs, *op.outputs) if name), where
        assert defined.issuperset(op.inputs), (*where, "reads what nothing defines")
        assert not {"peer_stage", *map(str, op.traits)} & op.attrs.keys(), where
        if op.key is None:
            assert op.type in inserted.DECLARED, (*where, "has no declaration")
            inserted.check_types(op, program.types)
    if program.schedule is None:
        new = Counter(n for op in program.ops for n in op.outputs if n and n not in op.inputs)
        assert max(new.values(), default=1) == 1, f"after {after}, {new.most_common(1)}"
    if after not in ("import", "order-transfers"):  # printing it all each time would be slow
        program = Program(tuple(op for op in program.ops if op.key is None and not op.rank), {})
    assert parse_program(format_program(program)) == program, f"after {after}, text loses something"
