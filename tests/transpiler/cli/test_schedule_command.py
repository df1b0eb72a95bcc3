import json
import subprocess
import sys
from xml.etree import ElementTree

import pytest
from click.testing import CliRunner

from passes.errors import TranspileError
from transpiler.cli.schedule import schedule


def run(options):
    arguments = f"--ranks 2 --micro-batches 4 {options}".split()
    return CliRunner().invoke(schedule, arguments, catch_exceptions=False).stdout


def test_json_has_the_published_makespan():
    costs = "--forward 18522 --backward 18086 --weight 9337 --latency 601 --weight-memory 0.366412"
    result = json.loads(run(f"--ranks 8 --micro-batches 24 --mode zbvpp {costs} --format json"))
    assert result["makespan"] == 1189271
    assert result["placement"] == [*range(8), *reversed(range(8))]
    assert result["ranks"][1][0] == {"kind": "F", "stage": 1, "micro_batch": 0}
    assert max(result["peak_memory"]) == pytest.approx(8)


def test_blocking_shows_the_transfers_and_their_cost():
    overlapped, blocked = (
        json.loads(run(f"--latency 0.5 --format json {flag}")) for flag in ("", "--blocking")
    )
    assert blocked["makespan"] > overlapped["makespan"]
    assert [item["kind"] for item in blocked["ranks"][0]].count("SEND") == 4


def test_every_picture_shows_the_step():
    assert "Makespan 15, idle 20.0%, peak memory 2" in run("")
    assert len(ElementTree.fromstring(run("--format svg")).findall("{*}rect/{*}title")) == 16
    events = json.loads(run("--format trace"))["traceEvents"]
    assert max(each["ts"] + each["dur"] for each in events if each["ph"] == "X") == 15


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--forward -4 --chunks 2", "--forward is -4"),
        ("--latency nan", "--latency is nan"),
        ("--weight-memory 1.5", "more than the whole"),
        ("--chunks 0", "at least 1"),
        ("--ranks 1000000000000", "past the limit"),
        ("--mode auto --memory-limit 0.5", "No schedule fits"),
        ("--mode gpipe", "Unknown schedule"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(TranspileError, match=message):
        run(options)


def test_needs_no_paddle():
    code = "import sys, transpiler.cli.schedule; sys.exit('paddle' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
