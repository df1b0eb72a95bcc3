"""The plans in released/ have format 1, and stay as they are for good. 0.1.0 wrote them, as in

transpiler plan planned.py --world-size 2 --profile --save plan.json -- plan.json
"""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]
SCRIPT, PLAN = ROOT / "tests/released/planned.py", ROOT / "tests/released/plan.json"


def python(*arguments):
    environment = {**os.environ, "PYTHONPATH": str(ROOT)}
    command = [sys.executable, *arguments]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def losses(output):
    return [json.loads(each) for each in re.findall(r"losses (\[.*?\])", output)]


def test_it_gives_the_saved_cut_and_costs():
    options = "--world-size", "2", "--format", "json"
    shown = json.loads(python("-m", "transpiler", "plan", SCRIPT, *options, "--", PLAN))
    assert shown["measured"] and shown["placement"] == [0, 1]
    assert [stage["ops"] for stage in shown["stages"]] == [1, 9]
    assert shown["stages"][0]["parameters"] == ["linear_0.w_0"]


def test_two_ranks_train_with_it_as_one_process_does():
    (plain,) = losses(python(SCRIPT))
    ranks = losses(python("-m", "transpiler", "run", "-n", "2", SCRIPT, PLAN))
    assert plain[-1] < plain[0] / 2
    assert ranks == [pytest.approx(plain, rel=1e-4)] * 2


@pytest.mark.parametrize(
    ("precision", "parameters"), [("float32", [2, 10, 0]), ("O1", [6, 5, 1]), ("O2", [2, 8, 2])]
)
def test_a_plan_with_attention_and_casts_gives_its_cuts(precision, parameters):
    script, plan = (SCRIPT.with_name(n) for n in ("attending.py", f"attending_{precision}.json"))
    options = "--world-size", "3", "--format", "json"
    shown = json.loads(python("-m", "transpiler", "plan", script, *options, "--", precision, plan))
    assert [len(stage["parameters"]) for stage in shown["stages"]] == parameters


def test_a_plan_that_cuts_between_experts_gives_its_cuts():
    script, plan = (SCRIPT.with_name(name) for name in ("routing.py", "routing.json"))
    options = "--world-size", "2", "--format", "json"
    shown = json.loads(python("-m", "transpiler", "plan", script, *options, "--", plan))
    assert shown["cuts"] == ["experts.3"]
