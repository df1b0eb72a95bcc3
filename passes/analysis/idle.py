"""What a replica runs in the place of a micro-batch that has no rows.

It skips the micro-batch's ops, but the other replicas wait for it in each collective that they
share. So it makes those calls, with zeros for what only rows could give. It also adds up its parts
of the others' gradients, and runs its experts on their rows.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from passes.ir import Op
from passes.mesh import Ring
from passes.ops.inserted import COLLECTIVES, GATES, ROUTING, SYNCS, TRANSFERS
from passes.sections import ONCE


class IdleVersion(NamedTuple):
    ops: list[Op]
    absent: set[str]  # the operands of its collectives that are zeros, unless that is their due


def idle_version(ops: Sequence[Op], given: Iterable[str], rings: Mapping[int, Ring]) -> IdleVersion:
    """`ops` are one rank's, as a micro-batch meets them. `given` is what comes with its rows."""
    ops = [op for op in ops if op.section not in ONCE]

    def is_shared(op: Op) -> bool:
        return op.type in COLLECTIVES and rings[op.attrs["ring_id"]].across_replicas

    if not any(map(is_shared, ops)):
        return IdleVersion([], set())
    missing, made, absent = set(given), set[str](), set[str]()

    of_others = {
        n for op in ops if op.type == "reduce_scatter" and is_shared(op) for n in op.outputs
    }
    there: set[str] = set()  # the rows that other replicas send, and what is made of them
    for op in ops:
        if op.type == "dispatch" or (op.type != "combine" and not there.isdisjoint(op.inputs)):
            there.update(op.outputs)
    of_others |= there

    def adds_a_part(op: Op) -> bool:
        return op.type == "accumulate" and of_others.issuperset(op.inputs[1:])

    def can_run(op: Op) -> bool:
        """What outlasts the micro-batch must stay as it is."""
        needs_rows = op.random or op.type in TRANSFERS or not missing.isdisjoint(op.inputs)
        return not needs_rows and (made.issuperset(op.overwrites) or adds_a_part(op))

    read = {n for op in ops if op.type not in SYNCS and not adds_a_part(op) for n in op.inputs}
    possible: list[Op] = []
    for op in ops:
        if op.type in ROUTING:
            op = replace(op, inputs=tuple(name for name in op.inputs if name not in missing))
            if op.type == "combine":  # which gives it no rows
                possible.append(op)
                missing.update(op.outputs)
                continue
        elif is_shared(op):
            zeros = [name for name in op.inputs if name in missing]
            possible += [op.beside("fill_constant", (), name, value=0.0) for name in zeros]
            absent.update(zeros if op.type != "reduce_scatter" or read & {*op.outputs} else ())
            made.update(zeros)
        elif op.type in (*SYNCS, *GATES):
            continue
        elif not can_run(op):
            missing.update(op.outputs)
            continue
        missing.difference_update(op.outputs)
        made.update(name for name in op.outputs if name not in op.inputs)
        possible.append(op)

    wanted, needed = set[str](), list[Op]()
    for op in reversed(possible):
        if is_shared(op) or adds_a_part(op) or not wanted.isdisjoint(op.outputs):
            wanted.difference_update(op.outputs)
            wanted.update(op.inputs)
            needed.append(op)
    return IdleVersion(needed[::-1], absent)
