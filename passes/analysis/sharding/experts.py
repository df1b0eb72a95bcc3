"""Which replica holds each expert, and which ops run where the experts are."""

import math
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace

from passes.analysis.dataflow import forward_ops
from passes.analysis.sharding.following import ANY_PLACEMENT
from passes.errors import TranspileError
from passes.ir import Op, Program, Type
from passes.mesh import Axes
from passes.ops import structures as s
from passes.ops.dims import Types
from passes.ops.experts import BY_EXPERT, experts_of, weights_of
from passes.ops.inserted import OFFLOADING
from passes.ops.registry import dims_of
from passes.sharding import Owned, Shard

Held = Mapping[str, Owned | Shard]  # by weight
Mixture = tuple[int | None, int | None]  # the key of the op that makes its `experts`, and a stage
# They treat each of their tensors by itself, or add them up.
_ON_LISTS = ANY_PLACEMENT.union(BY_EXPERT, OFFLOADING, ["add_scalars"])


@dataclass(frozen=True)
class ExpertPlan:
    degree: int = 1
    weights: Held = field(default_factory=dict)

    def deals(self, op: Op, types: Types) -> bool:
        """Whether the op is one of `passes.ops.experts`, and finds its weights as it needs them."""
        wanted = op.type in BY_EXPERT and placements_for(op, types, self.degree)
        return bool(wanted) and [*map(self.weights.get, weights_of(op))] == wanted


def count_of(op: Op, types: Types) -> int:
    """The number of experts."""
    weights = weights_of(op)
    return types[weights[0]].shape[0] if op.attrs["stacked"] else len(weights)


def placements_for(op: Op, types: Types, degree: int) -> list[Owned | Shard]:
    """Of its weights. Each replica of a group has a run of the experts."""
    if (count := count_of(op, types)) % degree:
        return []
    if op.attrs["stacked"]:
        return [Shard(0, (count,), degree)]
    return [Owned(number * degree // count, degree) for number in range(count)]


def plan_experts(graph: Program, degree: int) -> ExpertPlan:
    if degree == 1:
        return ExpertPlan()
    ops = [op for op in forward_ops(graph) if op.type in BY_EXPERT]
    if not ops:
        raise TranspileError(
            f"expert_degree is {degree}, but the model has no mixture whose experts can be dealt "
            "out. They must be a Layer's, compute alike, use their weights in products and biases, "
            "and have their results added up or joined. Leave expert_degree out."
        )
    if degree not in (degrees := expert_degrees(graph)):
        op = next(op for op in ops if count_of(op, graph.types) % degree)
        fitting = " or ".join(map(str, degrees))
        raise TranspileError(
            f"This mixture has {count_of(op, graph.types)} experts, which expert_degree={degree} "
            f"does not divide. Give it as {fitting}.",
            op.source,
        )
    return ExpertPlan(degree, dealt_weights(graph, degree))


def expert_degrees(graph: Program) -> list[int]:
    """Those that divide the experts of each mixture."""
    common = math.gcd(*(count_of(op, graph.types) for op in graph.ops if op.type in BY_EXPERT))
    return [n for n in range(1, max(common, 1) + 1) if not common % n]


def dealt_weights(graph: Program, degree: int) -> Held:
    ops = (op for op in forward_ops(graph) if op.type in BY_EXPERT)
    pairs = (zip(weights_of(op), placements_for(op, graph.types, degree)) for op in ops)
    return {name: held for each in pairs for name, held in each if name in graph.state}


def ops_at_the_experts(graph: Program, plan: ExpertPlan | None = None) -> dict[int | None, Mixture]:
    """By key: the forward ops that work on dispatched rows, under that plan or under any.

    Those are the experts' own ops, those between them, and those that need no other rows.
    """
    ops, types = forward_ops(graph), graph.types
    plan = plan or ExpertPlan(1, dealt_weights(graph, 1))
    if not plan.weights:
        return {}
    makers = {name: op.key for op in ops for name in op.outputs}
    constants, leading = constants_in(graph), set[str]()
    for op in reversed(ops):
        if plan.deals(op, types) or (
            not leading.isdisjoint(op.outputs) and keeps_rows_apart(op, types, constants)
        ):
            leading.update(op.inputs)
    found, mixture_of = dict[int | None, Mixture](), dict[str, Mixture]()
    for op in ops:
        if plan.deals(op, types):
            found[op.key] = makers[experts_of(op)], op.stage
        elif len(near := {mixture_of[n] for n in op.inputs if n in mixture_of}) == 1:
            needs_more = any(n not in mixture_of and n not in constants for n in op.inputs)
            is_worth_it = not needs_more or not leading.isdisjoint(op.outputs)
            _, stage = mixture = near.pop()
            if is_worth_it and stage == op.stage and keeps_rows_apart(op, types, constants):
                found[op.key] = mixture
        if op.key in found:
            mixture_of.update(dict.fromkeys(op.outputs, found[op.key]))
    return found


def constants_in(graph: Program) -> set[str]:
    """The values that are the same on all replicas, and have no gradient."""
    found: set[str] = set()
    for op in forward_ops(graph):
        if found.issuperset(op.inputs) and not op.random and op.key is not None:
            found.update(name for name in op.outputs if graph.types[name].is_static)
    return found


def has_rows_first(type: Type) -> bool:
    """Whether its memory is one row after another, and only their number is unknown."""
    sizes = [size for size in type.shape if size != 1]
    return sizes[:1] == [-1] and sizes.count(-1) == 1


def keeps_rows_apart(op: Op, types: Types, constants: Collection[str]) -> bool:
    """Whether it can run on any rows in any order. An idle replica could not repeat a draw."""
    rows = [name for name in (*op.inputs, *op.outputs) if name not in constants]
    if op.random or op.overwrites or not all(has_rows_first(types[name]) for name in rows):
        return False
    if (dims := dims_of(op, types)) is None or dims.indexes:
        return False
    if isinstance(dims.structure, s.Reshape):
        return len({types[name].size for name in rows}) == 1
    pairs = zip((*op.inputs, *op.outputs), (*dims.inputs, *dims.outputs))
    labels = {own[types[name].shape.index(-1)] for name, own in pairs if name in rows}
    if len(labels) != 1 or None in labels or not labels.isdisjoint(dims.needed):
        return False
    axis = types[rows[0]].shape.index(-1)
    match dims.structure:
        case s.Slice(axes):
            return axis not in axes
        case s.Divide(along, _) | s.Concat(along, _):
            return along != axis
    return dims.structure is None


def ops_at(ops: Iterable[Op], program: Program, at: Axes) -> Iterator[Op]:
    """What is left of some ops on a rank, which lacks the experts of other replicas."""
    absent = {name for name, each in program.shardings.items() if not each.reaches(at)}
    for op in ops:
        if absent.isdisjoint((*op.inputs, *op.outputs)):
            yield op
        elif op.type == "reshard" and op.attrs["axis"] == "expert":  # to a partial sum
            yield op.beside("fill_constant", (), *op.outputs, value=0.0)
        elif op.type in _ON_LISTS and any((own := _without(absent, op)).outputs):
            yield own


def _without(absent: Collection[str], op: Op) -> Op:
    inputs = tuple(name for name in op.inputs if name not in absent)
    if "operands" not in op.attrs:
        return replace(op, inputs=inputs, outputs=tuple(n for n in op.outputs if n not in absent))
    pairs = zip(op.attrs["operands"], op.outputs)
    own = {inputs.index(op.inputs[n]): name for n, name in pairs if op.inputs[n] not in absent}
    attrs = {**op.attrs, "operands": tuple(own)}
    return replace(op, inputs=inputs, outputs=tuple(own.values()), attrs=attrs)
