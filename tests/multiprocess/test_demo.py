import math
import re
import subprocess
import sys

import numpy as np
import pytest

from tests.support.jobs import ROOT, job_environment, run_job, run_ok
from transpiler.demo.train import differences

TEXT = "[bold]Été[/bold] \x1b[2J comes, and the days grow long. " * 20
# A pipeline whose optimizer is not the one that plain Paddle is given.
WRONG = """
import sys
import paddle
from transpiler.demo import train
right = train.PipelineOptimizer
train.PipelineOptimizer = lambda inner, **options: right(paddle.optimizer.SGD(0.1), **options)
sys.exit(train.main(sys.argv[1], 2))
"""


def run(*command, folder, env=None):
    result = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def test_the_demo_learns_and_matches_one_process(tmp_path):
    (tmp_path / "my text").write_text(TEXT, encoding="utf-16")
    command = sys.executable, "-m", "transpiler", "demo", "--steps", "4", "--text", "my text"
    output = run(*command, folder=tmp_path, env=job_environment())
    losses = [float(loss) for loss in re.findall(r"step +\d+  loss (\S+)", output)]
    assert len(losses) == 4 and losses == sorted(losses, reverse=True)
    assert 0 < float(re.search(r"weights +(\S+)", output)[1]) < 1e-4
    assert "matches one process" in output
    assert "[bold]Été[/bold]" in output and "\x1b[2J" not in output


@pytest.mark.slow
def test_the_demo_fails_if_the_pipeline_learns_something_else(tmp_path):
    (tmp_path / "text").write_text(TEXT, encoding="utf-8")
    first, _ = run_job(["-c", WRONG, tmp_path / "text"], 2, tmp_path)
    assert first.returncode == 1 and "FAILED" in first.output


def test_one_nan_is_not_lost_among_the_differences():
    plain = {"a": np.zeros(2), "b": np.zeros(2)}
    assert differences([1, 2], {**plain, "b": np.array([0, -3])}, [1, 2.5], plain) == (0.5, 3)
    broken = {**plain, "b": np.array([0, np.nan])}
    assert all(map(math.isnan, differences([1, np.nan], broken, [1, 2], plain)))


@pytest.mark.slow
def test_the_short_example_saves_when_asked_to_stop_and_resumes(tmp_path):
    example, folder = ROOT / "examples/train_mlp.py", tmp_path / "checkpoint"
    straight, _ = run_ok([example], 2, tmp_path)
    asked = "import os, runpy, signal, sys, transpiler; transpiler.world().stop_requested(); "
    asked += "signal.raise_signal(signal.SIGTERM); sys.argv.pop(0); runpy.run_path(sys.argv[0])"
    stopped, _ = run_ok(["-c", asked, example, folder], 2, tmp_path)
    resumed, _ = run_ok([example, folder], 2, tmp_path)
    lines = [
        re.findall("^(?:step|accuracy).*", o.output, re.M) for o in (straight, stopped, resumed)
    ]
    assert len(lines[1]) == 1 and lines[1] + lines[2] == lines[0]


def test_the_short_example_learns(tmp_path):
    first, _ = run_ok([ROOT / "examples/train_mlp.py"], 2, tmp_path)
    assert float(re.search(r"accuracy (\S+)", first.output)[1]) > 0.95


@pytest.mark.slow
def test_a_wheel_and_a_git_install_run_the_demo_from_another_folder(tmp_path):
    """Both are of the last commit. It downloads Paddle."""
    run("git", "clone", "--quiet", ROOT, "clone", folder=tmp_path)
    run(sys.executable, "-m", "venv", "venv", folder=tmp_path)
    pip, program = tmp_path / "venv/bin/pip", tmp_path / "venv/bin/transpiler"
    run(pip, "wheel", "--no-deps", "./clone", folder=tmp_path)
    (elsewhere := tmp_path / "elsewhere").mkdir()
    for source in (*tmp_path.glob("*.whl"), f"git+file://{tmp_path}/clone"):
        run(pip, "install", "--no-compile", source, folder=elsewhere)
        assert "matches one process" in run(program, "demo", "--steps", "3", folder=elsewhere)
        run(pip, "uninstall", "--yes", "paddle-pipeline-transpiler", folder=elsewhere)


def test_the_detector_learns_to_find_its_boxes(tmp_path):
    first, _ = run_ok([ROOT / "examples/train_detector.py"], 2, tmp_path)
    assert float(re.findall(r"recall (\S+)", first.output)[-1]) > 0.9
