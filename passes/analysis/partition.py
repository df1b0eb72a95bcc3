"""Finds each parameter's update, and partitions the updates so that replicas hold equal state."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

from passes.analysis.parameters import parameters_of
from passes.errors import TranspileError
from passes.ir import Op, Program
from passes.ops.inserted import COMMUNICATION
from passes.ops.registry import rule_of
from passes.sections import Section

_SLACK = 1.05  # dividing a parameter costs copies, so a replica may hold this much over its share


@dataclass(frozen=True)
class Update:
    parameter: str
    ops: tuple[int, ...]  # the indices, on all its holders, of the ops that its state affects
    state: tuple[str, ...]
    bytes: int  # of that state
    row_state: tuple[str, ...] = ()  # what has the parameter's shape, if it can be divided
    rows: int = 0


class UpdatePart(NamedTuple):
    """The rows of a parameter that a replica updates; all of them without a start and stop."""

    replica: int
    start: int | None = None
    stop: int | None = None


def updates_of(program: Program) -> list[Update]:
    """The updates that have state, and that are the same on all replicas."""
    section = [(index, op) for index, op in enumerate(program.ops) if op.section == Section.UPDATE]
    parameter_of = parameters_of([op for _, op in section if op.type != "add_scalars"], program)
    state: dict[str, list[str]] = defaultdict(list)
    for name, parameter in parameter_of.items():
        common = parameter in program.gradients and not program.state[parameter].distributed
        if common and name in program.state and program.state[name].kind == "optimizer":
            state[parameter].append(name)

    # What only the owner will have, until the broadcast.
    private = {(r, n): p for p, names in state.items() for n in names for r in program.holders[p]}
    ops: dict[str, list[int]] = defaultdict(list)
    for index, op in section:
        rank = program.rank_of(op)
        about = {private[rank, name] for name in op.inputs if (rank, name) in private}
        about.update(name for name in op.overwrites if name in state)
        for parameter in about:
            own = all(parameter_of.get(name) == parameter for name in op.outputs if name)
            if len(about) > 1 or not own or op.type in COMMUNICATION:
                raise TranspileError(
                    f"sharding cannot give the update of `{parameter}` to one replica: the "
                    f"optimizer's `{op.type}` joins its state with that of other parameters. Turn "
                    "off strategy.sharding, or use an optimizer that takes parameters one by one.",
                    op.source,
                )
            ops[parameter].append(index)
            private.update({(rank, name): parameter for name in op.outputs})
    return [_update(name, ops[name], state[name], program) for name in sorted(state)]


def _update(parameter: str, indices: list[int], state: list[str], program: Program) -> Update:
    types, shape = program.types, program.types[parameter].shape
    size = sum(types[name].size * types[name].item_bytes for name in state)

    def allows_dividing(op: Op) -> bool:
        if op.type == "rprop_" and shape == (2,):  # its two bounds would pass for two rows
            return False
        if parameter in op.outputs:
            return rule_of(op.type).elementwise_update and set(op.outputs) <= {*op.inputs, ""}
        return all(types[name].is_scalar for name in op.inputs)

    ops = [program.ops[index] for index in indices]
    once = sum(parameter in op.outputs for op in ops) == len(program.holders[parameter])
    if not (shape and once and all(map(allows_dividing, ops))):
        return Update(parameter, tuple(indices), tuple(state), size)
    row_state = tuple(name for name in state if types[name].shape == shape)
    return Update(parameter, tuple(indices), tuple(state), size, row_state, shape[0])


def partition(
    updates: Sequence[Update], replicas: int, unit: int = 1
) -> dict[str, tuple[UpdatePart, ...]]:
    """Divides the largest 0, 1, 2, 4, ... parameters, until the rest can be spread evenly.

    Parts start at a multiple of `unit` rows.
    """
    ordered = sorted(updates, key=lambda update: -update.bytes)
    divisible = [update.parameter for update in ordered if update.rows >= replicas * unit]
    share = sum(update.bytes for update in updates) / replicas
    attempts, count = [], 0
    while True:
        attempts.append(_partition(ordered, set(divisible[:count]), replicas, unit))
        if attempts[-1][0] <= _SLACK * share or count >= len(divisible):
            return min(attempts, key=lambda attempt: attempt[0])[1]
        count = max(1, 2 * count)


def _partition(
    ordered: Sequence[Update], divided: set[str], replicas: int, unit: int
) -> tuple[float, dict[str, tuple[UpdatePart, ...]]]:
    """Returns the even share plus the largest deviation from it, and the parts."""
    loads = [0.0] * replicas
    parts: dict[str, tuple[UpdatePart, ...]] = {}
    for update in sorted(ordered, key=lambda update: update.parameter not in divided):
        emptiest = sorted(range(replicas), key=loads.__getitem__)
        if update.parameter not in divided:
            loads[emptiest[0]] += update.bytes
            parts[update.parameter] = (UpdatePart(emptiest[0]),)
            continue
        each, extra = divmod(update.rows // unit, replicas)
        counts = [each * unit] * replicas
        for replica in emptiest[:extra]:
            counts[replica] += unit
        counts[-1] += update.rows % unit
        bounds = [0, *accumulate(counts)]
        parts[update.parameter] = tuple(UpdatePart(r, *bounds[r : r + 2]) for r in range(replicas))
        loads = [load + update.bytes * n / update.rows for load, n in zip(loads, counts)]
    share = sum(loads) / replicas
    return max(max(loads), 2 * share - min(loads)), parts
