"""Puts into words what is split, and why the rest is not."""

import re
from collections import defaultdict
from collections.abc import Iterator

from passes.analysis.sharding.search import TensorPlan
from passes.ir import Program
from passes.sharding import Dispatched, Owned, Placement, Rows, Shard, Unsharded

_LITTLE = 0.1  # of the parameters' elements


def split_share(graph: Program, plan: TensorPlan) -> float:
    sizes = {
        n: graph.types[n].size for n, state in graph.state.items() if state.kind == "parameter"
    }
    return sum(size for name, size in sizes.items() if name in plan.shards) / max(
        sum(sizes.values()), 1
    )


def describe(placement: Placement) -> str:
    if isinstance(placement, Unsharded):
        return placement.value
    if isinstance(placement, Owned):
        return f"on replica {placement.part} of {placement.parts}"
    if isinstance(placement, Dispatched):
        return f"with the experts, by `{placement.route}`"
    if not isinstance(placement, Shard):
        return (
            "a replica's own rows" if isinstance(placement, Rows) else "scaled by a replica's rows"
        )
    return f"split on axis {placement.dim} in segments of {', '.join(map(str, placement.segments))}"


def summary_lines(graph: Program, plan: TensorPlan) -> Iterator[str]:
    """Parameters whose names differ only in numbers share a line, if they fare alike."""
    yield f"{plan.parts} tensor ranks split {split_share(graph, plan):.1%} of the parameters."
    groups: dict[tuple[str, str], list[str]] = defaultdict(list)
    for name, state in graph.state.items():
        if state.kind == "parameter" and (name in plan.shards or name in plan.reasons):
            groups[_pattern(name), _pattern(_fate(name, plan))].append(name)
    for (pattern, _), names in groups.items():
        shown = names[0] if len(names) == 1 else f"{pattern} ({len(names)})"
        yield f"  {shown}: {_fate(names[0], plan)}"
    yield "  Other vectors are whole."


def as_json(graph: Program, plan: TensorPlan) -> dict[str, object]:
    own = {name: plan.shards[name] for name in graph.state if name in plan.shards}
    shards = {name: {"axis": each.dim, "segments": each.segments} for name, each in own.items()}
    return {"degree": plan.parts, "splits": shards, "reasons": dict(plan.reasons)}


def too_little(graph: Program, plan: TensorPlan) -> Iterator[str]:
    """The warning, if one is due."""
    if plan.parts == 1 or (share := split_share(graph, plan)) >= _LITTLE:
        return
    whole = [name for name in plan.reasons if name not in plan.shards]
    largest = max(whole, key=lambda name: graph.types[name].size, default=None)
    example = f" `{largest}` is {_fate(largest, plan)}." if largest else ""
    yield (
        f"tensor_degree={plan.parts} splits only {share:.0%} of the parameters, so its ranks "
        f"mostly repeat each other's work.{example} `transpiler plan` has the reason for each. Use "
        "those ranks as stages or replicas instead."
    )


def _fate(name: str, plan: TensorPlan) -> str:
    if name not in plan.shards:
        return f"whole, since {plan.reasons[name]}"
    return describe(plan.shards[name]) + (
        f", but {plan.reasons[name]}" if name in plan.reasons else ""
    )


def _pattern(text: str) -> str:
    """Without the numbers that count layers: blocks.3.norm1 is blocks.*.norm1."""
    return re.sub(r"(?<=[._])\d+(?=[._,]|$| )", "*", text)
