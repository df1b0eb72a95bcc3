"""`transpiler dump`: shows the programs that a script's ranks would run."""

from collections import Counter
from typing import TYPE_CHECKING, Any

import click

from passes.analysis.sharding.search import find_splits
from passes.compile import compile_job
from passes.errors import TranspileError
from passes.ir import Program
from passes.layout import resolve_mesh
from passes.mesh import Mesh
from passes.sections import Section
from passes.text import format_program
from transpiler.cli import script
from transpiler.cli.dumps import as_dot, as_json, as_text
from transpiler.cli.dumps.listing import list_ranks

if TYPE_CHECKING:  # `--help` does not wait for Paddle
    from transpiler.frontend.program import ImportedProgram


_MOST_ENTRIES = 20_000_000  # ops and tasks, over all the ranks that are listed


@click.command()
@script.options
@click.option("--rank", type=int, metavar="R", help="Show only this rank.")
@click.option("--after", metavar="PASS", help="Stop after this pass. A wrong name lists them all.")
@click.option(
    "--section",
    "sections",
    multiple=True,
    type=click.Choice([section.value for section in Section], case_sensitive=False),
    help="Show only this section. It may be repeated.",
)
@click.option("--stage", type=int, metavar="N", help="Show only this stage's ops.")
@click.option("--fold", is_flag=True, help="Show repeated blocks of ops once.")
@script.device_options
@script.format_option("pir", "dot", "ir")
def dump(
    world_size: int,
    rank: int | None,
    after: str | None,
    sections: tuple[str, ...],
    stage: int | None,
    fold: bool,
    output: str,
    **source: Any,
) -> None:
    """Show the transformed programs, as they would run.

    SCRIPT runs up to its minimize or parallelize, with no peers. Arguments after -- go to it.
    """
    if output == "ir" and rank is not None:
        raise TranspileError("--format ir prints the one program of all ranks. Leave --rank out.")
    if output == "ir" and (sections or stage is not None):
        raise TranspileError(
            "--format ir prints the whole program. Leave --section and --stage out."
        )
    if fold and output != "text":
        raise TranspileError(f"--fold is for reading, and --format {output} is not. Leave one out.")
    imported = script.import_script(world_size, rank=rank or 0, **source)
    graph, settings = imported.graph, imported.settings
    with script.stdout_to_stderr():
        if after and after in imported.history:  # it can be seen even if the world does not fit
            program, mesh = imported.history[after](), Mesh(data=world_size)
        else:
            mesh = resolve_mesh(graph.marks, settings, world_size)
            program = _program_after(after, imported, mesh)
        if rank is None and output != "ir":
            _check_length(program, mesh)
        ranks = mesh.ranks() if rank is None and output != "ir" else [rank or 0]
        listing = list_ranks(program, mesh, ranks, find_splits(graph, mesh.tensor))
        whole, listing = listing, listing.only(sections, stage)
        if output == "pir":
            from transpiler.cli.dumps import as_pir

            shown = as_pir.render(listing, whole, imported)
        elif output == "text":
            shown = as_text.render(listing, fold)
        else:
            renderers = {"json": as_json.render, "dot": as_dot.render}
            shown = format_program(program) if output == "ir" else renderers[output](listing)
    click.echo(shown)


def _check_length(program: Program, mesh: Mesh) -> None:
    entries = (len(program.ops) + sum(map(len, program.orders))) * mesh.size // mesh.pipeline
    if entries > _MOST_ENTRIES:
        raise TranspileError(
            f"The {mesh.size:,} ranks have {entries:,} ops and tasks, which is too many to list. "
            "Give --rank, or a smaller --world-size: all replicas run the same program."
        )


def _program_after(wanted: str | None, imported: "ImportedProgram", mesh: Mesh) -> Program:
    """Ends the compilation early, so that a program which a later pass refuses can be seen."""
    names = list(imported.history)
    runs: Counter[str] = Counter()

    def observe(name: str, program: Program) -> None:
        runs[name] += 1
        names.append(name if runs[name] == 1 else f"{name}-{runs[name]}")
        if names[-1] == wanted:
            raise script.Reached(program)

    try:
        compiled = compile_job(imported.graph, imported.settings, mesh, observe)
    except script.Reached as reached:
        return reached.args[0]
    if wanted is not None:
        raise TranspileError(
            f"No pass named {wanted!r} runs on this program. These do: {', '.join(names)}."
        )
    return compiled.program
