"""`transpiler demo`: starts the demo's two ranks."""

import os
import sys
import tempfile
from pathlib import Path

import click

from transpiler.cluster.launch import launch
from transpiler.demo.text import python_reference, read_text

# Paddle's remarks on its own internals, which would break up the progress bar.
QUIET = {"GLOG_minloglevel": "2", "PYTHONWARNINGS": "ignore::UserWarning"}


@click.command()
@click.option(
    "--text",
    type=click.Path(path_type=Path),
    metavar="FILE",
    help="Train on this text, in place of Python's language reference.",
)
@click.option(
    "--steps", type=click.IntRange(min=1), default=700, show_default=True, help="Steps to train."
)
def demo(text: Path | None, steps: int) -> None:
    """Train a small GPT on two ranks, and compare it with one process."""
    content = python_reference() if text is None else read_text(text)
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(folder, "text")
        copy.write_bytes(content)
        command = [sys.executable, "-m", "transpiler.demo.train", str(copy), str(steps)]
        sys.exit(launch(command, 2, {**QUIET, **os.environ}))
