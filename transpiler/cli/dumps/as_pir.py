"""The dump as the PIR programs that Paddle's executor gets, with the host's ops between them."""

from collections.abc import Iterator
from dataclasses import replace

import click

from passes.errors import TranspileError
from passes.ir import OPAQUE, Program
from passes.mesh import FIRST
from transpiler.cli.dumps.as_text import op_line
from transpiler.cli.dumps.listing import Listing, RankListing
from transpiler.frontend.program import ImportedProgram
from transpiler.lowering.lowering import Block, Lowering
from transpiler.runtime.units import units_of


def render(listing: Listing, whole: Listing, imported: ImportedProgram) -> str:
    """`whole` is the listing before any filter, which decides what each program puts out."""
    lines, unfiltered = [], {rank.rank: rank for rank in whole.ranks}
    for rank in listing.ranks:
        same = "" if rank.same_as is None else f" (as rank {rank.same_as})"
        same = (
            same.replace(")", ", on its own parts)")
            if rank.tensor_rank or rank.context_rank
            else same
        )
        lines += [f"// ===== {rank.title}{same} =====", ""]
        if rank.same_as is None:
            at = replace(FIRST, data=rank.replica or 0, tensor=rank.tensor_rank or 0)
            at = replace(at, context=rank.context_rank or 0)
            lowering = Lowering.of(listing.program, imported, at)
            lines += _sections(rank, unfiltered[rank.rank], listing.program, lowering)
    return "\n".join(lines).rstrip()


def _sections(
    rank: RankListing, whole: RankListing, program: Program, lowering: Lowering
) -> Iterator[str]:
    sections = [(section.title, units_of(section.ops)) for section in rank.shown_sections]
    wanted = {name for each in whole.sections for unit in units_of(each.ops) for name in unit.reads}
    wanted.update(program.state, program.aliases.get(program.loss or "", [program.loss or ""]))
    for title, units in sections:
        yield f"// {title}"
        for unit in units:
            if unit.on_host:
                line = click.unstyle(op_line(unit.ops[0], program, wrap=False))
                yield f"// host: {line.lstrip(' +')}"
                continue
            if any(program.types[name].dtype == OPAQUE for name in unit.reads):
                raise TranspileError(
                    "After this pass, a control-flow stack still runs from one section to another, "
                    "which PIR cannot show. Choose a later pass, or another format."
                )
            inputs = [name for name in unit.reads if name not in program.state]
            inputs += lowering.lengths_for(unit.ops)
            state = [name for name in unit.reads if name in program.state]
            outputs = [name for name in unit.defines if name in wanted]
            yield str(lowering.lower(Block(unit.ops, inputs, outputs, state))).rstrip()
        yield ""
