"""Small programs as text, one op to a line: `SECTION[STAGE] outputs = type(inputs)`.

The section may be a role's usual one (F, BW, update), and the stage a number, `*` for "gpu:all",
`rN` for a rank, or absent. `<N` at the end ties a backward op to the forward op on line N.
"""

import re
from dataclasses import replace

from passes.ir import BACKWARD, EVERYWHERE, FORWARD, OPTIMIZE, ROW_SCALARS, Op, Program, State, Type
from passes.rings import standard_rings
from passes.schedules.modes import build_schedule

_LINE = re.compile(r"(\w+)(?:\[(\S+)\])? (?:(.*) = )?(\w+)\((.*)\)(?: <(\d+))?")
_ROLES = {"BW": BACKWARD, "B": BACKWARD, "W": BACKWARD, "update": OPTIMIZE, "reduce": OPTIMIZE}


def lines(text):
    return [line.strip() for line in text.strip().splitlines()]


def parse_ops(text):
    ops = []
    for key, line in enumerate(lines(text)):
        section, place, outputs, type, inputs, forward = _LINE.fullmatch(line).groups()
        inputs, outputs = (tuple(filter(None, (x or "").split(", "))) for x in (inputs, outputs))
        op = Op(type, inputs, outputs, {}, _ROLES.get(section, FORWARD), section, key=key)
        op = replace(op, forward=forward and int(forward), source=f"model.py:{key}")
        op = replace(op, random=type in ("dropout", "uniform"))
        if place and place.startswith("r"):
            op = replace(op, rank=int(place[1:]))
        elif place:
            op = replace(op, stage=EVERYWHERE if place == "*" else int(place))
        ops.append(op)
    return tuple(ops)


def program(text, parameters="", ranks=None, chunks=1, replicas=1, types=None, **fields):
    """Every value is a float32 matrix unless `types` says otherwise. `x` is the feed."""
    ops = parse_ops(text)
    names = {name for op in (*ops, *fields.get("startup", ())) for name in op.inputs + op.outputs}
    known = dict.fromkeys(names | set(parameters.split()), Type("float32", (4, 4)))
    known |= dict.fromkeys(ROW_SCALARS, Type("float32")) | (types or {})
    if ranks:
        fields["schedule"] = build_schedule("1F1B", ranks, 2, chunks)
        fields["rings"] = standard_rings(ranks, replicas)
    state = {name: State("parameter") for name in parameters.split()} | fields.pop("state", {})
    return Program(ops, known, ("x",), state, **fields)


def show(ops):
    shown = []
    for op in ops:
        place = f"[{op.stage}]" if op.stage is not None else ""
        place = f"[r{op.rank}]" if op.rank is not None else place
        outputs = ", ".join(name or "_" for name in op.outputs)
        call = f"{op.type}({', '.join(op.inputs)})"
        shown.append(
            f"{op.section}{place} {outputs} = {call}" if outputs else f"{op.section}{place} {call}"
        )
    return shown
