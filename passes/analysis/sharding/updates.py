"""What replicas share out of the update: the optimizer's state, and the work on it."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from passes.analysis.parameters import parameters_of
from passes.analysis.sharding.following import ANY_PLACEMENT
from passes.analysis.sharding.propagation import Propagation, Strategy
from passes.ir import Op, Program, Type
from passes.mesh import FIRST, ShardGroup
from passes.sections import Section
from passes.sharding import REPLICATED, Shard, Sharding

_SLACK = 1.05  # a part may be this much over an even share, to stay contiguous


class PlainPropagation(Propagation):
    """Follows only the ops that need not know which part they have, nor how large it is.

    So a part may be empty, or be a part of a tensor rank's part.
    """

    def __init__(self, program: Program, types: Mapping[str, Type]) -> None:
        super().__init__(program, types, {})

    def fits(self, name: str, shard: Shard) -> bool:
        return self.types[name].shape[shard.dim : shard.dim + 1] == shard.segments

    def around(self, op: Op, position: int, shard: Shard) -> Strategy | None:
        dims = self.dims(op)
        if op.random or not dims or dims.structure or dims.indexes or dims.needed:
            return None
        return super().around(op, position, shard)


@dataclass(frozen=True)
class UpdatePlan:
    state: dict[str, Shard]  # the optimizer's
    gradients: dict[str, Shard]  # by parameter: those of which a replica needs only its part
    parameters: dict[str, Shard]  # those of which a replica updates only its part


def plan_update(program: Program, group: ShardGroup) -> UpdatePlan:
    """A parameter's update is shared out if it has state, and is the same on all replicas.

    So is that of one which is in parts already, or whose gradient is.
    """
    held = program.shards_on(group.axis)

    def shard_of(name: str) -> Shard | None:
        return best_shard(program.types[name].shape, program.sharding_of(name), group)

    ops = [op for op in program.ops if op.section == Section.UPDATE]
    parameter_of = parameters_of(per_parameter(ops), program)
    changing = {
        name for op in program.ops if op.section != Section.UPDATE for name in op.overwrites
    }
    common = {n for n in program.gradients if n not in changing and not program.is_distributed(n)}
    common -= {n for n in common if program.sharding_of(n).expert is not REPLICATED}
    state = {
        name: shard
        for name, each in program.state.items()
        if each.kind == "optimizer"
        and parameter_of.get(name) in common
        and (shard := shard_of(name))
    }
    shared = {parameter_of[name] for name in state}
    shared.update(n for n, gradient in program.gradients.items() if n in held or gradient in held)
    shards = {n: shard for n in program.gradients if n in shared and (shard := shard_of(n))}

    rules = PlainPropagation(program, program.types)
    needed_whole: dict[str, set[str]] = defaultdict(set)  # by parameter
    for op in (op for op in ops if op.type not in ANY_PLACEMENT):
        for position, name in enumerate(op.inputs):
            shard = shards.get(parameter_of.get(name, ""))
            if shard and rules.fits(name, shard) and not rules.around(op, position, shard):
                needed_whole[parameter_of[name]].add(name)
    gradients = {name: shard for name, shard in shards.items() if not needed_whole[name]}
    parameters = {name: shard for name, shard in shards.items() if name not in needed_whole[name]}
    return UpdatePlan(
        state,
        {name: shard for name, shard in gradients.items() if program.gradients[name] not in held},
        {name: shard for name, shard in parameters.items() if name not in held},
    )


def per_parameter(ops: list[Op]) -> list[Op]:
    """Without those that list many parameters' values, and treat each by itself or add them up."""
    return [op for op in ops if op.type not in ANY_PLACEMENT and op.type != "add_scalars"]


def best_shard(shape: Sequence[int], sharding: Sharding, group: ShardGroup) -> Shard | None:
    """On the first dim that divides well enough, or else on the one that divides best.

    It cuts what the earlier axes of `sharding` leave.
    """
    earlier = sharding.with_placement(group.axis, REPLICATED)
    sizes, others = earlier.local_shape(FIRST, shape), {x.dim for _, x in earlier.shards()}
    # A checkpoint's piece is cut on dim 0 and on one other.
    dims = [n for n, size in enumerate(shape) if size > 1 and (not others or n in (0, *others))]
    if not dims or min(shape) < 1:
        return None

    def excess(dim: int) -> float:
        largest = -(-sizes[dim] // group.parts)
        return max(largest * group.parts / sizes[dim], _SLACK)

    dim = min(dims, key=excess)
    return Shard(dim, (shape[dim],), group.parts)
