"""Small programs for tests of passes, in the text form of `passes.text`."""

from dataclasses import replace

from passes.ir import ROW_SCALARS, Program, State, Type
from passes.mesh import Mesh
from passes.schedules.modes import build_schedule
from passes.text import format_op, parse_program


def lines(text):
    return [line.strip() for line in text.strip().splitlines()]


def parse_ops(text):
    """Each op stands for one of Paddle's, and its line's number is its key."""
    return tuple(
        replace(op, key=key, source=f"model.py:{key}", random=op.type in ("dropout", "uniform"))
        for key, op in enumerate(parse_program(f"ops:\n{text}").ops)
    )


def program(text, parameters="", ranks=None, chunks=1, replicas=1, types=None, **fields):
    """Every value is a float32 matrix unless `types` says otherwise. `x` is the feed."""
    ops = parse_ops(text)
    names = {name for op in (*ops, *fields.get("startup", ())) for name in op.inputs + op.outputs}
    known = dict.fromkeys(names | set(parameters.split()), Type("float32", (4, 4)))
    known |= dict.fromkeys(ROW_SCALARS, Type("float32")) | (types or {})
    if ranks:
        fields["schedule"] = build_schedule("1F1B", ranks, 2, chunks)
        fields["rings"] = Mesh(data=replicas, pipeline=ranks).standard_rings()
    state = {name: State("parameter") for name in parameters.split()} | fields.pop("state", {})
    return Program(ops, known, ("x",), state, **fields)


def show(ops):
    """Without the ties to Paddle's ops."""
    return [format_op(replace(op, key=None, forward=None, source=None, random=False)) for op in ops]
