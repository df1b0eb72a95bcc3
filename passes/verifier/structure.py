"""Checks that ops stand for their originals, and that state and stacks stay where they are."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace

from passes.analysis.dataflow import producers
from passes.errors import VerificationError
from passes.ir import BACKWARD, OPAQUE, Op, Program, Trait, Type
from passes.ops import inserted
from passes.ops.fast_forms import has_fast_form
from passes.ops.inserted import sums_of
from passes.sections import Section
from passes.verifier.operators import Operators
from passes.verifier.precision import check_precision
from passes.verifier.sections import Rank, RankSection


def check_declarations(program: Program, graph: Program, ranks: int) -> None:
    if program.ranks != ranks or len(program.orders) != ranks:
        raise VerificationError(f"The program needs a schedule and an order for {ranks} ranks.")
    for name, type in graph.types.items():
        declared = program.types.get(name)
        if declared is not type and declared != type:
            raise VerificationError(f"`{name}` was {type}, but the program now has {declared}.")
    for name, state in graph.state.items():
        is_same = program.is_distributed(name) == graph.is_distributed(name)
        if program.state.get(name) not in (state, replace(state, on_host=True)) or not is_same:
            raise VerificationError(f"`{name}` is no longer declared as the state that it was.")
    if program.feeds != graph.feeds:
        raise VerificationError(f"The inputs were {graph.feeds}, but are now {program.feeds}.")


def check_holders(program: Program, ranks: list[Rank], added: Iterable[str]) -> None:
    for name in (*program.state, *added):
        holders = program.holders.get(name)
        if not holders or not all(holder in range(len(ranks)) for holder in holders):
            raise VerificationError(f"`{name}` must be held by some rank, but has {holders}.")
    for rank in ranks:
        for section in rank.sections.values():
            for name in sorted(program.state.keys() & (section.reads | section.writes)):
                if rank.pipeline_rank not in program.holders[name]:
                    raise section.refusal(
                        _user(section, name), f"uses `{name}`, which this rank does not hold."
                    )


def state_on(rank: Rank, program: Program) -> list[str]:
    if program.holders:
        return [name for name, holders in program.holders.items() if rank.pipeline_rank in holders]
    used = {name for section in rank.sections.values() for name in section.reads}
    return sorted(used & program.state.keys())  # an evaluation borrows what it reads


def check_precisions(program: Program, graph: Program, ranks: list[Rank]) -> None:
    usual = {type.dtype for type in graph.types.values()}
    for section in (section for rank in ranks for section in rank.sections.values()):
        for op in filter(inserted.is_declared, section.ops):
            try:
                check_precision(op, program, usual)
            except TypeError as error:
                raise section.refusal(op, f"does not fit its operands: {error}.") from None


def check_fast_forms(operators: Operators, ranks: list[Rank]) -> None:
    """A form is built for the original, so the conditions go by that, in the marked op's place."""
    makers = producers(operators.graph.ops)
    for section in (section for rank in ranks for section in rank.sections.values()):
        for op in (op for op in section.ops if Trait.FAST_FORM in op.traits):
            original = op if op.key is None else operators.originals[op.key]
            placed = replace(original, section=op.section, traits=op.traits | original.traits)
            if not has_fast_form(placed, operators.types, makers):
                raise section.refusal(op, "is marked `fast_form`, but has no form that equals it.")


def check_section(
    section: RankSection, program: Program, operators: Operators, streams: Mapping[int | None, int]
) -> None:
    types = program.types
    for name in section.reads:
        if name not in types:
            raise section.refusal(_user(section, name), f"reads `{name}`, which has no type.")
    for name in section.reads - section.writes:
        if types[name].dtype == OPAQUE:
            raise section.refusal(
                _user(section, name), f"reads `{name}`, which cannot leave its own section."
            )
    seed = last_to_draw = None
    for op in section.ops:
        original = op
        if op.key is not None:
            original = operators.originals.get(op.key) or Op("")
            if not _stands_for(op, original):
                raise section.refusal(
                    op,
                    f"differs from the Paddle op with key {op.key}, which is what would run. "
                    "To change an op's type or attributes, replace it with one that has no key.",
                )
            for name in _retyped(op, original, types, operators.graph.types):
                raise section.refusal(op, f"does not give {types[name]}, as `{name}` is declared.")
            for name, own, dtype in zip(op.inputs, original.inputs, original.casts):
                kernel = Type(dtype, operators.graph.types[own].shape)
                if dtype and not inserted.agree(types[name], kernel):
                    raise section.refusal(op, f"needs `{name}` cast to {kernel}.")
        elif op.type in inserted.DECLARED:
            try:
                inserted.check_types(op, types)
            except TypeError as error:
                raise section.refusal(op, f"does not fit its declaration: {error}.") from None
            if op.type == "seed":
                seed = {name: op.attrs[name] for name in ("stream", "shared")}
        if original.random and section.key.section != Section.STARTUP:
            wanted = {
                "stream": streams.get(op.key),
                "shared": program.draws_alike(
                    replace(op, role=original.role, traits=original.traits)
                ),
            }
            uses_stack = op.role == BACKWARD and any(types[n].dtype == OPAQUE for n in op.inputs)
            goes_on = seed is None and uses_stack and op.forward == last_to_draw
            if op.key is not None and seed != wanted and not goes_on:
                raise section.refusal(op, f"draws numbers, but does not follow seed({wanted}).")
            seed, last_to_draw = None, op.key


def _stands_for(op: Op, original: Op) -> bool:
    if op.attrs is not original.attrs:
        settings = original.attrs.items()
        if any(repr(op.attrs.get(name)) != repr(value) for name, value in settings):
            return False
    return (
        op.type == original.type
        and len(op.inputs) == len(original.inputs) + sums_of(op)
        and len(op.outputs) == len(original.outputs)
    )


def _retyped(
    op: Op, original: Op, types: Mapping[str, Type], original_types: Mapping[str, Type]
) -> Iterator[str]:
    """The results that are not declared as the original's."""
    casts = original.casts[len(original.inputs) :] or [""] * len(original.outputs)
    for name, own, dtype in zip(op.outputs, original.outputs, casts):
        if name and own:
            stored = original_types[own]
            if types[name] != (Type(dtype, stored.shape) if dtype else stored):
                yield name


def _user(section: RankSection, name: str) -> Op:
    return next(op for op in section.ops if name in op.inputs or name in op.outputs)
