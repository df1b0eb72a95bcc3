"""Which ranks hold which part of the state, under keys that do not depend on the layout."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from passes.ir import OPTIMIZE, Shard, Type
from transpiler.checkpoint.regions import Region, RowSlice, region_of
from transpiler.runtime.pipeline import Pipeline

MASTER = "_fp32_master_0"  # ends the key of the optimizer's float32 copy of a 16-bit weight


@dataclass(frozen=True)
class LocalTensor:
    """A tensor in the scope of some ranks."""

    name: str
    ranks: tuple[int, ...]
    region: Region


@dataclass(frozen=True)
class StatePlacement:
    kind: str
    type: Type
    distributed: bool
    by_replica: bool  # replicas may have different values
    parts: tuple[LocalTensor, ...]

    def parts_on(self, rank: int) -> list[LocalTensor]:
        return [part for part in self.parts if rank in part.ranks]

    def type_of(self, part: LocalTensor) -> Type:
        return Type(self.type.dtype, part.region.shape_in(self.type.shape))


Holdings = dict[str, StatePlacement]  # by key


def holdings(pipeline: Pipeline) -> Holdings:
    """All the state of the job, in the same order on every rank."""
    program, mesh = pipeline.program, pipeline.mesh
    pieces = {s.name for name, shards in program.shards.items() for s in shards if s.name != name}
    names = sorted(program.state.keys() - pieces)
    keys = optimizer_keys(name for name in names if program.state[name].kind == "optimizer")
    # The optimizer's state is named after its parameter.
    own = tuple(name + mark for name in names if program.state[name].distributed for mark in "_@")
    drifting, is_local = statistics(pipeline), pipeline.settings.localsgd

    def parts_of(name: str, shard: Shard, replicas: Iterable[int]) -> Iterator[LocalTensor]:
        split, at = program.splits.get(name), {"data": replicas, "pipeline": program.holders[name]}
        for tensor in [[n] for n in range(mesh.tensor)] if split else [[*range(mesh.tensor)]]:
            region = region_of(split, tensor[0], program.types[name].shape, _rows(shard))
            yield LocalTensor(shard.name, mesh.ranks(**at, tensor=tensor), region)

    found = {}
    for name in names:
        state, shards = program.state[name], program.shards.get(name, ())
        parts = [part for shard in shards for part in parts_of(name, shard, [shard.replica])]
        distributed = state.distributed or (state.kind == "optimizer" and name.startswith(own))
        found[keys.get(name, name)] = StatePlacement(
            state.kind,
            program.types[name],
            distributed,
            not shards and (distributed or is_local or name in drifting),
            tuple(parts or parts_of(name, Shard(name, 0), range(mesh.data))),
        )
    return found


def statistics(pipeline: Pipeline) -> set[str]:
    """The state that the forward pass changes, as batch norm does, from a replica's own rows."""
    graph = pipeline.imported.graph
    written = (name for op in graph.ops if op.role != OPTIMIZE for name in op.overwrites)
    return set(written).intersection(graph.state)


def optimizer_keys(names: Iterable[str]) -> dict[str, str]:
    """The names that the state would have if its optimizer were the first in the process."""
    numbered = []
    for name in names:
        # Paddle names the moments of a 16-bit weight after its master copy.
        if match := re.fullmatch(r"(.+)_(\d+)", re.sub(r"_fp32_master_\d+(?=_)", "", name)):
            numbered.append((match[1], int(match[2]), name))
    keys, seen = {}, Counter[str]()
    for stem, _, name in sorted(numbered):
        keys[name] = f"{stem}_{seen[stem]}"
        seen[stem] += 1
    return keys


def _rows(shard: Shard) -> RowSlice:
    return None if shard.start is None or shard.stop is None else (shard.start, shard.stop)
