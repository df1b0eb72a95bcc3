import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

HELP = """
import sys
from transpiler.cli.main import main
for arguments in (["--help"], ["--version"], *([name, "--help"] for name in main.commands)):
    assert main(arguments, standalone_mode=False) == 0
assert "paddle" not in sys.modules
"""


def run(*command):
    return subprocess.run(command, capture_output=True, text=True)


def test_help_and_version_do_not_import_paddle():
    result = run(sys.executable, "-c", HELP)
    assert result.returncode == 0, result.stderr
    assert version("paddle-pipeline-transpiler") in result.stdout


def test_both_spellings_refuse_alike_and_without_a_traceback():
    arguments = "schedule --ranks 2 --micro-batches 2 --mode [red]spiral".split()
    module = run(sys.executable, "-m", "transpiler", *arguments)
    program = run(Path(sys.executable).with_name("transpiler"), *arguments)
    assert module.returncode == program.returncode == 2
    assert module.stderr == program.stderr
    assert "[red]spiral" in module.stderr and "Traceback" not in module.stderr
