"""`transpiler selftest`: starts a rank on each device."""

import os
import sys

import click

from transpiler.cli.demo import QUIET
from transpiler.cluster.launch import launch

_ON_CPU = 2


@click.command()
@click.option(
    "-n", "--ranks", type=int, metavar="N", help="Ranks to start; by default one on each device."
)
def selftest(ranks: int | None) -> None:
    """Try each collective, and a small model on every axis, against one process.

    It prints a report, and exits with 1 if anything differs.
    """
    environment = {**QUIET, **os.environ}  # before Paddle narrows it to one device
    if ranks is None:
        from transpiler.devices import accelerator

        ranks = _ON_CPU if accelerator().name == "cpu" else accelerator().count
    command = [sys.executable, "-m", "transpiler.selftest.report"]
    sys.exit(launch(command, ranks, environment))
