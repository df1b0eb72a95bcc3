"""The `transpiler` command.

Paddle takes seconds to import, so commands import what needs it only once they run.
"""

from typing import Any

import click

from passes.errors import TranspileError
from transpiler.cli.check import check
from transpiler.cli.demo import demo
from transpiler.cli.dump import dump
from transpiler.cli.export import export
from transpiler.cli.plan import plan
from transpiler.cli.run import run
from transpiler.cli.schedule import schedule
from transpiler.cli.selftest import selftest


class _Refusal(click.ClickException):
    exit_code = 2


class _Commands(click.Group):
    def invoke(self, context: click.Context) -> Any:
        try:
            return super().invoke(context)
        except TranspileError as error:
            raise _Refusal(str(error)) from None


@click.group(
    cls=_Commands,
    commands=[check, demo, dump, export, plan, run, schedule, selftest],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(package_name="paddle-pipeline-transpiler")
def main() -> None:
    """Pipeline parallelism for PaddlePaddle static graphs."""
