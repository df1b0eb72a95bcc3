"""`transpiler selftest`, as a user runs it."""

import re
import subprocess
import sys

import pytest

from tests.support.jobs import job_environment, run_job
from tests.support.simulated_device import as_h100
from tests.support.simulated_device.fixtures import plug_in  # noqa: F401

BROKEN = """
import sys
from transpiler.comm.gloo_ring import GlooRing
from transpiler.selftest import report, training
GlooRing.all_gather = lambda *arguments: None
training.checks = lambda size: ()
sys.exit(report.main())
"""


def report_of(**variables):
    command = [sys.executable, "-m", "transpiler", "selftest"]
    done = subprocess.run(command, env=job_environment(variables), capture_output=True, text=True)
    assert done.returncode == 0 and "All match one process." in done.stdout, done
    return done.stdout


def test_on_the_cpu():
    passed = re.findall(r"^(\S.*?)  .* ok$", report_of(), re.MULTILINE)
    assert {"all-to-all", "stages", "replicas, sharded", "tensor ranks"} <= set(passed)


@pytest.mark.slow
def test_it_takes_every_device(plug_in):  # noqa: F811
    report = report_of(**as_h100(plug_in, SIM_DEVICE_COUNT="4"))
    assert "4 on sim" in report and re.search("in bfloat16 .* ok", report)


def test_a_wrong_collective_is_named(tmp_path):
    first, second = run_job(["-c", BROKEN], 2, tmp_path)
    assert first.returncode == second.returncode == 1
    assert "Failed: all-gather." in first.output
