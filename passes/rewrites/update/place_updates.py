from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace

from passes.analysis.dataflow import producers
from passes.analysis.parameters import parameters_of
from passes.errors import TranspileError
from passes.ir import Op, Program, Type
from passes.mesh import PIPELINE_RING, REPLICAS_RING
from passes.ops.registry import rule_of
from passes.rewrites.builder import Builder, at
from passes.sections import Section
from passes.sharding import placed


@dataclass(frozen=True)
class PlaceUpdates:
    """Runs each of the optimizer's ops on the ranks that hold its parameter.

    An op that joins several parameters, as a global norm does, runs on every rank. A sum is taken
    over each rank's own parameters and then over the pipeline, with a shared one counted once.

    Before: norm = sum(stack(a.norm, b.norm))
    After:  rank 0: part = add_scalars(a.norm)    all_reduce(part)    norm = convert(part)
            rank 1: part = add_scalars(b.norm)    all_reduce(part)    norm = convert(part)
    """

    replicas: int

    def __call__(self, program: Program) -> Program:
        updates = [op for op in program.ops if _is_unplaced(op)]
        _refuse_activations(updates, program)
        parameter_of = parameters_of(updates, program)
        updates = _fold_sums(updates, parameter_of, program)
        ranks = _ranks_of(updates, parameter_of, program)

        out = Builder(program, (op for op in program.ops if not _is_unplaced(op)))
        holders: dict[str, set[int]] = defaultdict(set)
        shared: set[str] = set()
        for op, where in zip(updates, ranks):
            if op.type == "add_scalars":
                self._global_sum(op, parameter_of, out)
                continue
            for name in op.inputs:
                if name in parameter_of and not where <= set(program.holders[parameter_of[name]]):
                    self._share(name, op, parameter_of[name], shared, out)
                elif name in program.state and name not in program.holders:
                    holders[name] |= where
            out.ops += [replace(op, rank=rank) for rank in sorted(where)]
        everyone = range(program.ranks)
        rest = [name for name in program.state if name not in program.holders]
        added = {name: tuple(sorted(holders.get(name, everyone))) for name in rest}
        return out.finish(shardings=placed(program.shardings, "pipeline", added))

    def _global_sum(self, op: Op, parameter_of: dict[str, str], out: Builder) -> None:
        program, (result,) = out.program, op.outputs
        scalar = Type(out.types[result].dtype)
        common: dict[int, list[str]] = defaultdict(list)
        own: dict[int, list[str]] = defaultdict(list)  # of parameters that differ between replicas
        for name in op.inputs:
            parameter = parameter_of.get(name)
            apart = parameter and program.is_distributed(parameter) and self.replicas > 1
            first_holder = program.holders[parameter][0] if parameter else 0
            (own if apart else common)[first_holder].append(name)
        for rank in range(program.ranks):
            where = at(rank, Section.UPDATE)
            if own[rank]:
                part = out.add(where, "add_scalars", own[rank], f"{result}@OWN", scalar)
                out.update(where, "all_reduce", part, ring_id=REPLICAS_RING)
                common[rank].append(part)
            part = out.add(where, "add_scalars", common[rank], f"{result}@PART", scalar)
            if program.ranks > 1:
                out.update(where, "all_reduce", part, ring_id=PIPELINE_RING)
            out.add(where, "convert", [part], result, out.types[result])

    def _share(self, name: str, op: Op, parameter: str, shared: set[str], out: Builder) -> None:
        program = out.program
        apart = program.is_distributed(parameter) and self.replicas > 1
        if name in program.state or name in program.gradients.values() or op.overwrites or apart:
            raise TranspileError(
                f"The optimizer's `{op.type}` works on `{parameter}` and on parameters of other "
                "ranks at once. Use an optimizer or clip that takes parameters one by one, and "
                "joins only values computed from them.",
                op.source,
            )
        if name in shared:
            return
        shared.add(name)
        holders = program.holders[parameter]
        for rank in range(program.ranks):
            where = at(rank, Section.UPDATE)
            if rank not in holders:
                out.zeros(where, name, out.types[name])
            out.update(where, "broadcast", name, ring_id=PIPELINE_RING, root=holders[0])


def _is_unplaced(op: Op) -> bool:
    return op.section == Section.UPDATE and op.rank is None


def _refuse_activations(updates: list[Op], program: Program) -> None:
    known = {*program.state, *program.gradients.values(), *producers(updates)}
    for op in updates:
        for name in op.inputs:
            if name not in known:
                raise TranspileError(
                    f"The optimizer reads `{name}`, which exists only during a micro-batch. "
                    "Give it a number, a scheduler or a persistable value instead.",
                    op.source,
                )


def _lists_addends(op: Op, made_by: Mapping[str, Op]) -> Op | None:
    """If the op is a sum of several values, the op that has those as its operands."""
    if rule_of(op.type).sums_operands:
        return op
    maker = made_by.get(op.inputs[0]) if rule_of(op.type).sums_elements else None
    return maker if maker and rule_of(maker.type).joins else None


def _fold_sums(ops: list[Op], parameter_of: dict[str, str], program: Program) -> list[Op]:
    """Writes sum(stack(scalars)) and add_n(scalars) over several parameters as `add_scalars`."""
    made_by = producers(ops)
    folded: list[Op] = []
    bypassed: set[str] = set()
    for op in ops:
        if source := _lists_addends(op, made_by):
            scalars = all(program.types[name].is_scalar for name in (*source.inputs, *op.outputs))
            joins = op.outputs[0] not in parameter_of and parameter_of.keys() & source.inputs
            if scalars and joins:
                bypassed.update(source.outputs if source is not op else ())
                op = op.beside("add_scalars", source.inputs, *op.outputs)
        folded.append(op)
    bypassed -= {name for op in folded for name in op.inputs}
    return [op for op in folded if bypassed.isdisjoint(op.outputs)]


def _ranks_of(ops: list[Op], parameter_of: dict[str, str], program: Program) -> list[set[int]]:
    """An op that concerns no parameter runs wherever its results are read."""
    everyone = set(range(program.ranks))
    read_on: dict[str, set[int]] = defaultdict(set)
    ranks: list[set[int]] = []
    for op in reversed(ops):
        about = [parameter_of[name] for name in op.outputs if name in parameter_of]
        if about:
            where = set(program.holders[about[0]])
        elif op.type == "add_scalars":
            where = everyone
        else:
            where = set().union(*(read_on[name] for name in op.outputs))
            where = everyone if op.overwrites or not where else where
        for name in op.inputs:
            read_on[name] |= where
        ranks.append(where)
    return ranks[::-1]
