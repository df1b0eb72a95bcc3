"""Small changes to what the passes inserted into a program."""

import contextlib
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from typing import NamedTuple

from passes.analysis.batch_facts import STATISTICS, Kind
from passes.analysis.phases import Form
from passes.compile import Plan, compile_training
from passes.errors import VerificationError
from passes.ir import Type
from passes.mesh import AXIS_RINGS
from passes.ops.inserted import COLLECTIVES, IN_PLACE_COLLECTIVES, RESHARDING, SYNCS, is_declared
from passes.verifier import verify

NUMBERS = "scale value stream period begin incr_ratio decr_every_n_nan_or_inf".split()


class Mutant(NamedTuple):
    kind: str
    description: str
    build: Callable


def is_caught(program, compiled):
    try:
        verify(program, compiled.plan, compiled.batch_inputs)
    except VerificationError:
        return True
    return False


def mutants_of(compiled):
    program, graph = compiled.program, compiled.plan.placed
    original = {name for op in (*graph.startup, *graph.ops) for name in op.outputs}
    for field in ("startup", "ops"):
        ops = getattr(program, field)
        # Copies of Paddle's ops count as inserted, and so does the placing of updates and startup.
        inserted = [
            index
            for index, op in enumerate(ops)
            if op.key is None or op.rank is not None or not original.issuperset(op.outputs)
        ]
        for kind, edits in _edits(program, ops, inserted):
            op = ops[min(edits)]
            where = f"{op.type}{op.inputs} in {op.section or field} on rank {program.rank_of(op)}"
            yield Mutant(kind, f"{kind} {where}", partial(_edited, program, field, edits))
        for index in inserted:
            op = ops[index]
            where = f"{op.type}{op.inputs} in {op.section or field} on rank {program.rank_of(op)}"
            for kind, how, new, types in _of_types(program, graph, op):
                build = partial(_edited, program, field, {index: new}, types)
                yield Mutant(kind, f"{kind} ({how}) {where}", build)
    yield from _of_the_analysis(compiled)
    for rank, order in enumerate(program.orders):
        for index, task in enumerate(order):
            changes = [("drop", {index: []}), ("double", {index: [task, task]})]
            if index:
                changes.append(("swap", {index - 1: [task], index: [order[index - 1]]}))
            for kind, edits in changes:
                build = partial(_reordered, program, rank, edits)
                yield Mutant(f"{kind} a task", f"{kind} {task} on rank {rank}", build)


@dataclass(frozen=True)
class Misled(Plan):
    """Its passes get one wrong finding from the batch analysis."""

    table: str = ""
    name: str = ""
    wrong: Callable = None

    def phases(self, *arguments):
        phases = super().phases(*arguments)
        findings = getattr(phases.analysis, self.table)
        findings[self.name] = self.wrong(findings[self.name])
        return phases


def _of_the_analysis(compiled):
    """What the passes make of a wrong finding, where that is another program."""
    analysis, changes = compiled.analysis, []
    for name, statistic in analysis.statistics.items():
        for change in ({"mean": not statistic.mean}, {"feed_only": not statistic.feed_only}):
            changes.append(("statistics", name, change))
        changes.append(("statistics", name, {"counter": None}))
    for name, fact in analysis.facts.items():
        if fact.kind in STATISTICS:
            changes += [("facts", name, {"kind": kind}) for kind in Kind if kind is not fact.kind]
            changes.append(("facts", name, {"requires_grad": not fact.requires_grad}))
        # A wrong axis inside the whole batch's part only makes replicas gather that value. The
        # oracle cannot tell that an op on all rows equals the same op on each replica's.
        elif fact.kind is Kind.ROWS and compiled.phases.tail.wanted.get(name) is Form.JOINED:
            changes.append(("facts", name, {"axis": 1}))
    seen = [compiled.program.ops]
    for table, name, change in changes:
        wrong, stages = partial(replace, **change), {}
        plan = Misled(**vars(compiled.plan), table=table, name=name, wrong=wrong)
        with contextlib.suppress(Exception):  # a pass may refuse, and so may the verifier
            compile_training(plan, compiled.batch_inputs, stages.__setitem__)
        program = stages.get("order-transfers")
        # The oracle seeds each rank apart, so it cannot compare weights that other ranks draw.
        if program and program.ops not in seen and program.holders == compiled.program.holders:
            seen.append(program.ops)
            yield Mutant("analysis", f"analysis: {change} for {name}", lambda p=program: p)


def _edits(program, ops, inserted):
    """Each kind of change, with the ops that take the place of those at some indices."""
    places, twins = defaultdict(list), defaultdict(list)
    for index, op in enumerate(ops):
        places[program.rank_of(op), op.section_key].append(index)
    following = {a: b for indices in places.values() for a, b in pairwise(indices)}
    for index in inserted:
        twins[ops[index].type, ops[index].section, ops[index].inputs].append(index)
    # A fault in a pass hits all ranks alike, so that they still agree with each other.
    groups = [[index] for index in inserted] + [same for same in twins.values() if len(same) > 1]
    for group in groups:
        op = ops[group[0]]
        yield "drop", {index: [] for index in group}
        yield "double", {index: _doubled(ops, index, following) for index in group}
        if "ring_id" in op.attrs:
            for ring_id in sorted({ring.id for ring in program.rings} - {op.attrs["ring_id"]}):
                moved = [*group, *(n for i in group for n in _wait_for(ops, i, following))]
                yield "re-ring", {index: [_with(ops[index], ring_id=ring_id)] for index in moved}
        if op.type == "broadcast" and op.section:
            yield "re-ring", {i: [_with(ops[i], root=int(not op.attrs["root"]))] for i in group}
        if op.key is None and op.type in RESHARDING:
            for other in _other_reshardings(op):
                yield "re-shard", {index: [replace(ops[index], **other)] for index in group}
        if op.type in ("dispatch", "combine"):
            for other in _other_routings(op, ops):
                yield "re-route", {index: [replace(ops[index], **other)] for index in group}
        for name in NUMBERS:
            if op.key is None and name in op.attrs:
                value = 2 * op.attrs[name] or 1
                yield "re-scale", {index: [_with(ops[index], **{name: value})] for index in group}
    for index in inserted:
        op = ops[index]
        if op.key is None and op.outputs and program.types[op.outputs[0]].is_float:
            name = op.outputs[0]
            last = [index, *_wait_for(ops, index, following)][-1]
            if op.type not in (*SYNCS, "recv_v2"):
                twice = op.beside("scale", [name], name, scale=2.0)
                yield "re-scale", {last: [ops[last], twice]}
        if op.key is None and len(op.inputs) > 1 and op.type not in IN_PLACE_COLLECTIVES:
            inputs = (op.inputs[1], op.inputs[0], *op.inputs[2:])
            yield "swap operands", {index: [replace(op, inputs=inputs)]}
    for first, second in following.items():
        if first in inserted or second in inserted:
            yield "swap", {first: [ops[second]], second: [ops[first]]}
    for indices in places.values():
        yield from _misplaced(ops, indices)


def _other_reshardings(op):
    """Another collective in its place, or the same change on another axis."""
    if "axis" not in op.attrs:
        types = ("all_gather", "reduce_scatter", "all_to_all")
        return [{"type": type} for type in types if type != op.type]
    changes = [{"axis": axis} for axis in AXIS_RINGS if axis != op.attrs["axis"]]
    if op.type == "reshard":
        changes.append({"partial": not op.attrs.get("partial")})
    return [{"attrs": {**op.attrs, **change}} for change in changes]


def _other_routings(op, ops):
    """The other way, by another mixture's route, or not at all."""
    route, x = op.inputs
    routes = {each.outputs[0] for each in ops if each.type == "route"} - {route}
    yield {"type": "combine" if op.type == "dispatch" else "dispatch"}
    yield {"type": "assign", "inputs": (x,), "attrs": {}}
    yield from ({"inputs": (other, x)} for other in sorted(routes))


def _misplaced(ops, indices):
    """Each collective that changes a placement goes a little earlier or later, with its syncs."""
    for at, index in enumerate(indices):
        if ops[index].type in COLLECTIVES and ops[index].attrs["ring_id"] in AXIS_RINGS.values():
            call = [
                n for n in indices[max(at - 1, 0) : at + 2] if n == index or ops[n].type in SYNCS
            ]
            for other in (n for n in indices[max(at - 4, 0) : at + 5] if n not in call):
                moved = [*call, other] if other < index else [other, *call]
                yield "move", {n: [] for n in call} | {other: [ops[n] for n in moved]}


def _of_types(program, graph, op):
    """Changes of an op's types and signature: the kind, how, the ops for its place, new types."""
    if not is_declared(op) or op.type in SYNCS:
        return
    name = next(iter(op.outputs), "")
    type = program.types.get(name)
    if type and name not in graph.types:
        yield "re-type", "shape", [op], {name: Type(type.dtype, (2, *type.shape))}
    for dtype in ("int32", "float16") if type and type.dtype == "float32" else ():
        narrow = Type(dtype, type.shape)
        if name not in graph.types:
            yield "re-type", dtype, [op], {name: narrow}
        # An explicit conversion between floats is allowed: a pass may compress what it sends.
        if "ring_id" not in op.attrs and dtype == "int32":
            down, back = op.beside("convert", [name], "@narrow"), "@back"
            trip = (
                down,
                op.beside("convert", ["@narrow"], back),
                op.beside("overwrite", [name, back], name),
            )
            yield "round", dtype, [op, *trip], {"@narrow": narrow, back: type}
    changes = {
        "an operand less": {"inputs": op.inputs[:-1]},
        "an operand more": {"inputs": op.inputs + op.inputs[-1:]},
        "a result less": {"outputs": op.outputs[:-1]},
        "a result more": {"outputs": (*op.outputs, "@more")},
        "an attribute less": {"attrs": dict(list(op.attrs.items())[:-1])},
        "an attribute more": {"attrs": {**op.attrs, "more": 1}},
    }
    for how, fields in changes.items():
        if (changed := replace(op, **fields)) != op:
            yield "signature", how, [changed], {"@more": type or Type("float32")}


def _wait_for(ops, index, following):
    """The sync that follows a call. Changing both makes a mutant harder to catch."""
    after = following.get(index)
    communicates = ops[index].type in (*COLLECTIVES, "recv_v2") and after is not None
    return [after] if communicates and ops[after].type == "c_sync_comm_stream" else []


def _doubled(ops, index, following):
    return [ops[index], *(ops[n] for n in _wait_for(ops, index, following)), ops[index]]


def _with(op, **attrs):
    return replace(op, attrs={**op.attrs, **attrs})


def _spliced(items, edits):
    return tuple(new for index, old in enumerate(items) for new in edits.get(index, [old]))


def _edited(program, field, edits, types=None):
    ops = _spliced(getattr(program, field), edits)
    return replace(program, types={**program.types, **(types or {})}, **{field: ops})


def _reordered(program, rank, edits):
    orders = _spliced(program.orders, {rank: [_spliced(program.orders[rank], edits)]})
    return replace(program, orders=orders)
