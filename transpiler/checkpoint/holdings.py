"""Which ranks hold which part of the state, under keys that do not depend on the layout."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import product

from passes.ir import OPTIMIZE, Type
from passes.mesh import Mesh
from passes.sharding import Sharding
from transpiler.runtime.pipeline import Pipeline
from transpiler.runtime.regions import Region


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
    names = sorted(program.state)
    keys = optimizer_keys(name for name in names if program.state[name].kind == "optimizer")
    # The optimizer's state is named after its parameter.
    own = tuple(name + mark for name in names if program.is_distributed(name) for mark in "_@")
    drifting, is_local = statistics(pipeline), pipeline.settings.localsgd
    found = {}
    for name in names:
        kind, type = program.state[name].kind, program.types[name]
        distributed = program.is_distributed(name) or (kind == "optimizer" and name.startswith(own))
        by_replica = distributed or is_local or name in drifting
        parts = tuple(_parts(name, program.sharding_of(name), type, mesh))
        found[keys.get(name, name)] = StatePlacement(kind, type, distributed, by_replica, parts)
    return found


def _parts(name: str, sharding: Sharding, type: Type, mesh: Mesh) -> Iterator[LocalTensor]:
    shards = dict(sharding.shards())
    for indices in product(*(range(shard.parts) for shard in shards.values())):
        at = {
            axis: range(index, getattr(mesh, axis), shards[axis].parts)
            for axis, index in zip(shards, indices)
        }
        ranks = mesh.ranks(pipeline=sharding.pipeline, **at)
        ranks = tuple(rank for rank in ranks if sharding.reaches(mesh.coordinates(rank)))
        region = Region.held(sharding, mesh.coordinates(ranks[0]), type.shape)
        if not region.is_empty:
            yield LocalTensor(name, ranks, region)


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
