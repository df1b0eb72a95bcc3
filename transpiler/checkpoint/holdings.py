"""Which ranks hold which part of the state, under keys that do not depend on the layout."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np

from passes.errors import CheckpointError
from passes.ir import OPTIMIZE, Shard, Type
from transpiler.bindings import tensors
from transpiler.checkpoint.manifest import Rows
from transpiler.devices import accelerator
from transpiler.runtime.pipeline import Pipeline

MASTER = "_fp32_master_0"  # ends the key of the optimizer's float32 copy of a 16-bit weight


@dataclass(frozen=True)
class Part:
    """A tensor in the scope of some ranks."""

    name: str
    ranks: tuple[int, ...]
    rows: Rows = None


@dataclass(frozen=True)
class Holding:
    kind: str
    type: Type
    distributed: bool
    by_replica: bool  # replicas may have different values
    parts: tuple[Part, ...]

    @property
    def is_weight(self) -> bool:
        return self.kind != "optimizer"

    def parts_on(self, rank: int) -> list[Part]:
        return [part for part in self.parts if rank in part.ranks]

    def type_of(self, part: Part) -> Type:
        if part.rows is None:
            return self.type
        return Type(self.type.dtype, (part.rows[1] - part.rows[0], *self.type.shape[1:]))


def holdings(pipeline: Pipeline) -> dict[str, Holding]:
    """All the state of the job, in the same order on every rank."""
    program, layout = pipeline.program, pipeline.layout
    pieces = {s.name for name, shards in program.shards.items() for s in shards if s.name != name}
    names = sorted(program.state.keys() - pieces)
    keys = optimizer_keys(name for name in names if program.state[name].kind == "optimizer")
    # The optimizer's state is named after its parameter.
    own = tuple(name + mark for name in names if program.state[name].distributed for mark in "_@")
    drifting, is_local = statistics(pipeline), bool(pipeline.compiled.plan.settings.local_steps)

    def part(name: str, replicas: Iterable[int], rows: Rows = None) -> Part:
        positions = program.holders[name]
        return Part(name, tuple(r * layout.ranks + p for r in replicas for p in positions), rows)

    found = {}
    for name in names:
        state, shards = program.state[name], program.shards.get(name, ())
        parts = [part(shard.name, [shard.replica], _rows(shard)) for shard in shards]
        distributed = state.distributed or (state.kind == "optimizer" and name.startswith(own))
        found[keys.get(name, name)] = Holding(
            state.kind,
            program.types[name],
            distributed,
            not shards and (distributed or is_local or name in drifting),
            tuple(parts or [part(name, range(layout.replicas))]),
        )
    return found


def statistics(pipeline: Pipeline) -> set[str]:
    """The state that the forward pass changes, as batch norm does, from a replica's own rows."""
    graph = pipeline.prepared.graph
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


def read(pipeline: Pipeline, name: str) -> np.ndarray:
    """A copy, on the host, of a tensor that this rank holds."""
    type = pipeline.program.types[name]
    if type.size == 0:  # a placeholder, such as the one that a GPU's LSTM keeps its scratch data in
        return zeros(type)
    tensor = tensors.find(pipeline.scope, name)
    if tensor is None:
        raise CheckpointError(f"`{name}` has no value. Run the startup program, or load it, first.")
    array = tensors.to_array(tensor)
    if array.shape != type.shape or array.dtype != array_dtype(type):
        raise CheckpointError(
            f"`{name}` is declared as {type}, but the scope has {array.dtype}{list(array.shape)}. "
            "Change weights with set_state_dict, which checks them."
        )
    return array


def write(pipeline: Pipeline, arrays: Mapping[str, np.ndarray]) -> None:
    """Overwrites tensors in place, so that views of their memory stay valid."""
    scope, place = pipeline.started_scope("loading weights"), accelerator().place
    for name, array in arrays.items():
        if array.size:
            scope.var(name).get_tensor().set(np.asarray(array, order="C"), place)


def zeros(type: Type) -> np.ndarray:
    return np.zeros(type.shape, array_dtype(type))


def array_dtype(type: Type) -> np.dtype:
    return np.dtype("uint16" if type.dtype == "bfloat16" else type.dtype)


def widened(array: np.ndarray) -> np.ndarray:
    """The array with bfloat16, which Paddle gives as uint16, turned into float32."""
    if array.dtype != np.uint16:
        return array
    return np.asarray(array.astype(np.uint32) << 16, np.uint32).view(np.float32)


def converted(array: np.ndarray, type: Type) -> np.ndarray:
    if array.dtype == array_dtype(type):
        return array
    if type.dtype != "bfloat16":
        return widened(array).astype(type.dtype)
    bits = array.astype(np.float32).view(np.uint32).astype(np.int64)
    nearest_even = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
    return np.where(np.isnan(array), 0x7FC0, nearest_even).astype(np.uint16)


def _rows(shard: Shard) -> Rows:
    return None if shard.start is None or shard.stop is None else (shard.start, shard.stop)
