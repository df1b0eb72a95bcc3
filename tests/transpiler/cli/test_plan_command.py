import json
import re
from dataclasses import asdict, replace
from xml.etree import ElementTree

import numpy as np
import pytest
from click.testing import CliRunner

from passes.hardware import H100
from tests.support import models as m
from tests.support.harness import Case, assert_matches, train
from transpiler.cli.main import main

SCRIPT = """
import json, sys
import paddle, transpiler
from tests.support import models

paddle.enable_static()
print("noise")
with paddle.static.program_guard(paddle.static.Program(), paddle.static.Program()):
    with paddle.utils.unique_name.guard():
        loss = models.language_model(None, layers=int(sys.argv[1]), tied=True)
        options = {"pipeline_degree": 2, "accumulate_steps": 4, **json.loads(sys.argv[2])}
        transpiler.PipelineOptimizer(paddle.optimizer.SGD(0.1), **options).minimize(loss)
"""


@pytest.fixture
def plan(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("transpiler.cli.plan.thread_settings", lambda count: {})
    monkeypatch.setattr("transpiler.cli.script._give_up_stdout", lambda: None)
    (tmp_path / "train.py").write_text(SCRIPT)

    def run(*flags, layers=2, size=2, code=0, **options):
        arguments = ["--world-size", str(size), *flags, "--", str(layers), json.dumps(options)]
        result = CliRunner().invoke(main, ["plan", "train.py", *arguments], catch_exceptions=False)
        assert result.exit_code == code, result.output
        return result

    return run


def test_json_describes_stages_and_tasks(plan):
    found = json.loads(plan("--format", "json").stdout)
    assert found["placement"] == [0, 1]
    first, second = (set(stage["parameters"]) for stage in found["stages"])
    assert first & second == {"embedding_0.w_0"}
    assert len(first | second) == 1 + 2 * 12
    assert found["ranks"][1][:2] == [
        {"kind": kind, "stage": 1, "micro_batch": 0} for kind in ("F", "BW")
    ]
    seconds = [stage["seconds"] for stage in found["stages"]]
    assert 4 * max(seconds) < found["step_seconds"] < 4 * sum(seconds)
    assert found["tokens_per_second"] > found["rows_per_second"] > 0 < found["utilization"] < 1
    assert all(peak > stage["bytes"] for peak, stage in zip(found["peak_bytes"], found["stages"]))
    assert json.loads(plan("--format", "json", size=1).stdout)["placement"] == [0, 1]


def test_the_other_formats(plan, monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")  # so that the table folds no path
    text = plan().stdout
    assert "Predicted step" in text and "tests/support/models.py:" in text and "noise" not in text
    assert "taken to have 1 row" in text
    assert ElementTree.fromstring(plan("--format", "svg").stdout).tag.endswith("svg")
    events = json.loads(plan("--format", "trace").stdout)["traceEvents"]
    assert {"F3", "BW3", "reduce", "update"} <= {event["name"] for event in events}


@pytest.mark.parametrize("flags", [(), ("--profile",)])
def test_it_shows_what_whole_batch_costs(plan, flags, tmp_path, monkeypatch):
    monkeypatch.setattr("transpiler.profiling.replay._SECONDS", 0)
    model = "(models.dense(paddle.nn.BatchNorm1D(models.WIDTH)(models.trunk()))).mean()"
    script = re.sub(r"models.language_model.*", model, SCRIPT)
    (tmp_path / "train.py").write_text(script)
    assert "whole_batch stops the pipeline for" in plan(*flags).stdout
    assert "whole_batch" not in plan(whole_batch=False).stdout


@pytest.mark.slow
def test_a_profiled_plan_is_saved_and_trains(plan, tmp_path, monkeypatch):
    monkeypatch.setattr("transpiler.profiling.replay._SECONDS", 0)
    monkeypatch.setattr("transpiler.profiling.profiler._SLICES", 6)
    result = plan("--profile", "--format", "json", schedule_mode="ZBV", plan="plan.json")
    assert "plan='plan.json'" in result.stderr
    profiled = json.loads(result.stdout)
    assert profiled["measured"] and np.isfinite(profiled["step_seconds"])
    loaded = plan("--format", "json", schedule_mode="ZBV", plan="plan.json")
    assert json.loads(loaded.stdout) == profiled
    refusal = plan(layers=3, code=2, schedule_mode="ZBV", plan="plan.json")
    assert "made for another program" in refusal.stderr

    options = {"pipeline_degree": 2, "plan": tmp_path / "plan.json"}
    case = Case(
        "loaded",
        lambda: m.language_model(None, layers=2, tied=True),
        m.tokens,
        ranks=1,
        schedule="ZBV",
        options=options,
    )
    assert_matches(case, [train(case, rank=0)])


def test_refusals(plan, tmp_path):
    assert "Nothing fits memory_limit=100" in plan(code=2, memory_limit=100).stderr
    assert "cannot be cut into 512" in plan(code=2, size=512, pipeline_degree=512).stderr
    assert "plan is 3, but must be the path" in plan(code=2, plan=3).stderr
    assert "no folder" in plan("--save", "nowhere/plan.json", code=2).stderr
    (tmp_path / "plan.json").write_text("someone's notes")
    assert "is not a saved plan" in plan("--profile", code=2).stderr
    assert "is not a saved plan" in plan("--save", "plan.json", code=2).stderr
    assert (tmp_path / "plan.json").read_text() == "someone's notes"


def test_other_hardware(plan, tmp_path):
    def seconds(*flags, **options):
        return json.loads(plan("--format", "json", *flags, **options).stdout)["step_seconds"]

    (tmp_path / "own.json").write_text(json.dumps(asdict(replace(H100, memory_bytes=1e5))))
    on_h100 = seconds("--hardware", "h100")
    assert on_h100 == seconds(hardware="own.json") != seconds("--hardware", "cpu", hardware="h100")
    assert "PyTorch's kernels" in plan("--blocking").stdout
    assert "does not fit the device's" in plan("--hardware", "own.json", micro_batch_size=64).stdout
    assert "--hardware is 'a100'" in plan("--hardware", "a100", code=2).stderr
    assert "measures this machine's cpu" in plan("--profile", code=2, hardware="h100").stderr


def searched(plan, *flags, **options):
    search = ("--search", "--global-batch", "8", "--format", "json")
    return json.loads(plan(*search, *flags, **options).stdout)["layouts"]


def test_the_options_of_a_search_give_the_plan_that_it_ranked(plan):
    layouts = searched(plan, size=4)
    seconds = [each["step_seconds"] for each in layouts]
    assert len(layouts) == 5 and seconds == sorted(seconds)
    for layout in (layouts[0], layouts[-1]):
        options = layout["options"]
        assert options["micro_batch_size"] * options["accumulate_steps"] * layout["replicas"] == 8
        pasted = json.loads(plan("--format", "json", size=4, **options).stdout)
        assert pasted["step_seconds"] == pytest.approx(layout["step_seconds"])


def test_a_search_keeps_to_the_memory_or_says_by_how_much_it_cannot(plan):
    limit = int(0.7 * searched(plan)[0]["peak_bytes"])
    assert max(each["peak_bytes"] for each in searched(plan, memory_limit=limit)) <= limit
    refusal = plan("--search", "--global-batch", "8", memory_limit=100, code=2).stderr
    assert re.search(r"closest needs .* too much: tensor_degree=", refusal)
    assert "go together" in plan("--search", code=2).stderr
