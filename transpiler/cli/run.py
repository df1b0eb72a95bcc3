"""`transpiler run`: starts a script's ranks on this host."""

import sys

import click

from transpiler.cluster.launch import GRACE_SECONDS, launch


@click.command()
@click.option("-n", "--ranks", type=int, required=True, metavar="N", help="Ranks to start.")
@click.option("--pin/--no-pin", default=True, help="Give each rank its own cores (the default).")
@click.option(
    "--grace",
    type=float,
    default=GRACE_SECONDS,
    show_default=True,
    metavar="SECONDS",
    help="How long ranks may take to save and exit after a signal.",
)
@click.argument("script", type=click.Path(exists=True, dir_okay=False))
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED, metavar="[-- ARGS]")
def run(ranks: int, pin: bool, grace: float, script: str, arguments: tuple[str, ...]) -> None:
    """Start N local ranks of SCRIPT.

    If one fails, the rest are stopped and its error is shown. Arguments after -- go to the script.
    """
    sys.exit(launch([sys.executable, "--", script, *arguments], ranks, pin=pin, grace=grace))
