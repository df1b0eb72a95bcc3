"""The weights and the gradients that ranks keep only in parts, as under sharding stages 2 and 3."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from passes.analysis.sharding.updates import best_shard
from passes.ir import OPTIMIZE, Program
from passes.mesh import FIRST, Axes, ShardGroup
from passes.sharding import REPLICATED, Shard, Sharding


@dataclass(frozen=True)
class WeightPlan:
    """For one group of ranks. All go by the names of parameters."""

    group: ShardGroup
    weights: Mapping[str, Shard] = field(default_factory=dict)  # between steps
    gradients: Mapping[str, Shard] = field(default_factory=dict)  # scattered by each micro-batch
    gathered: frozenset[str] = frozenset()  # the weights that stay whole throughout a step


def plan_weights(
    graph: Program,
    split: Mapping[str, Shard],
    groups: Sequence[ShardGroup],
    gathered: frozenset[str] = frozenset(),
    dealt: Collection[str] = (),
) -> tuple[WeightPlan, ...]:
    """`split` has the shards of tensor ranks. The experts that are `dealt` stay as they are."""
    changing = {name for op in graph.ops if op.role != OPTIMIZE for name in op.overwrites}
    shardings = {
        name: Sharding(tensor=split.get(name, REPLICATED))
        for name, state in graph.state.items()
        if state.kind == "parameter" and name not in changing and not graph.is_distributed(name)
        if name not in dealt
    }
    plans = []
    for group in groups:
        shards = {}
        for name, sharding in shardings.items():
            shape = graph.types[name].shape
            shard = best_shard(shape, sharding, group)
            if shard and _leaves_none_empty(
                cut := sharding.with_placement(group.axis, shard), shape
            ):
                shards[name], shardings[name] = shard, cut
        gradients = {
            name: shards[name] for name in graph.gradients if name in shards and group.stage > 1
        }
        weights = shards if group.keeps_weights_in_parts else {}
        lasting = gathered.intersection(weights) if group.stage == 3 else frozenset(weights)
        plans.append(WeightPlan(group, weights, gradients, lasting))
    return tuple(plans)


def _leaves_none_empty(sharding: Sharding, shape: Sequence[int]) -> bool:
    last = Axes(**vars(FIRST) | {axis: shard.parts - 1 for axis, shard in sharding.shards()})
    return all(sharding.local_shape(last, shape))
