"""A helper for passes that add several small ops."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from passes.ir import FORWARD, REPLICA_SHARE, ROLES, Op, Program, Type
from passes.mesh import PIPELINE_RING
from passes.sections import Section


def at(rank: int, section: Section) -> Op:
    """Stands for a once-a-step section, to build ops `beside`."""
    return Op("", role=ROLES.get(section, FORWARD), section=section, rank=rank)


class Builder:
    """Collects a program's new list of ops, and the types of new names."""

    def __init__(self, program: Program, ops: Iterable[Op] = ()) -> None:
        self.program, self.ops, self.types = program, list(ops), dict(program.types)

    @property
    def real(self) -> Type:
        """The type in which factors are computed."""
        return self.types[REPLICA_SHARE]

    def add(
        self, where: Op, type: str, inputs: Iterable[str], output: str, result: Type, **attrs: Any
    ) -> str:
        self.ops.append(where.beside(type, inputs, output, **attrs))
        self.types[output] = result
        return output

    def update(self, where: Op, type: str, name: str, *inputs: str, **attrs: Any) -> None:
        """Adds an op that overwrites `name`."""
        self.ops.append(where.beside(type, (name, *inputs), name, **attrs))

    def zeros(self, where: Op, name: str, result: Type) -> str:
        return self.add(where, "fill_constant", (), name, result, value=0.0)

    def total(self, where: Op, value: str, name: str, factor: str | None = None) -> str:
        """Adds up a value over the step's micro-batches, each times its factor."""
        result = self.types[value].widened
        if factor:
            result = result if result.dtype == "float64" else Type(self.real.dtype, result.shape)
            value = self.add(where, "weigh", (value, factor), f"{name}.part", result)
        self.zeros(at(self.program.rank_of(where), Section.BEGIN), name, result)
        self.update(where, "accumulate", name, value)
        return name

    def share(self, name: str, owner: int, section: Section) -> None:
        """Gives every rank of the pipeline a value that `owner` has."""
        for rank in range(self.program.ranks if self.program.ranks > 1 else 0):
            where = at(rank, section)
            if rank != owner:
                self.zeros(where, name, self.types[name])
            self.update(where, "broadcast", name, ring_id=PIPELINE_RING, root=owner)

    def copy(self, op: Op, names: dict[str, str], suffix: str, where: Op | None = None) -> None:
        """Adds a copy of an op that reads `names`, and records its outputs there."""
        outputs = tuple(name + suffix if name else "" for name in op.outputs)
        copy = replace(op.reading(names), outputs=outputs)
        if where is not None:
            copy = replace(
                copy, role=where.role, section=where.section, stage=where.stage, rank=where.rank
            )
        self.ops.append(copy)
        for old, new in zip(op.outputs, outputs):
            if old:
                names[old], self.types[new] = new, self.types[old]

    def finish(self, **changes: Any) -> Program:
        return replace(self.program, ops=tuple(self.ops), types=self.types, **changes)
