"""Runs the verifier on every mutant of the test suite's programs, and prints its score.

    python -m tools.mutation_score [PROGRAM ...]

Whether a mutant changes the meaning is decided by running it (tests/support/program_oracle.py).
The exit status is 1 if the verifier accepts one that does.
"""

from __future__ import annotations

import logging
from collections import Counter, defaultdict

import click
from rich.console import Console
from rich.table import Table

from tests.support.mutants import is_caught, mutants_of
from tests.support.program_oracle import outcome
from tests.support.programs import CASES, compiled

COLUMNS = {
    (True, True): "harmful, caught",
    (True, False): "harmful, missed",
    (False, False): "harmless, accepted",
    (False, True): "harmless, refused",
}


@click.command(help=__doc__)
@click.argument("names", nargs=-1, type=click.Choice(list(CASES)), metavar="[PROGRAM ...]")
@click.option("--verbose", is_flag=True, help="List the harmless mutants that are refused.")
@click.option("--kind", "kinds", multiple=True, help="Only this kind of mutation.")
def main(names: tuple[str, ...], verbose: bool, kinds: tuple[str, ...]) -> None:
    logging.disable(logging.INFO)
    counts: dict[str, Counter[tuple[bool, bool]]] = defaultdict(Counter)
    for name in names or CASES:
        correct = compiled(name)
        expected = outcome(correct.program, correct)
        if expected is None:
            raise click.ClickException(f"{name} does not run even without a mutation.")
        for mutant in mutants_of(correct):
            if kinds and mutant.kind not in kinds:
                continue
            program = mutant.build()
            harmful, caught = outcome(program, correct) != expected, is_caught(program, correct)
            counts[mutant.kind][harmful, caught] += 1
            if harmful != caught and (harmful or verbose):
                click.echo(f"{COLUMNS[harmful, caught]}: {name}: {mutant.description}")
    total = sum(counts.values(), Counter())
    table = Table("mutation", *COLUMNS.values())
    for kind, count in (*sorted(counts.items()), ("all", total)):
        table.add_row(kind, *(f"{count[column]:,}" for column in COLUMNS))
    Console().print(table)
    raise SystemExit(int(total[True, False] > 0))


if __name__ == "__main__":
    main()
