"""Long work says on a terminal what it is doing, and nowhere else."""

import os
import pty
import re
import subprocess
import sys

from tests.support.jobs import ROOT

# It works until its standard input ends.
SCRIPT = """
import select, sys
from passes import progress

progress._FIRST_SECONDS = progress._PERIOD_SECONDS = 0.01
with progress.doing("parallelize"):
    with progress.doing("tracing"):
        progress.at("blocks.3")
    with progress.doing("compiling"):
        for _ in progress.counted(["only"], "pass"):
            select.select([sys.stdin], [], [], float(sys.argv[1]))
"""


def started(seconds, stderr):
    command = [sys.executable, "-c", SCRIPT, str(seconds)]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stderr=stderr, cwd=ROOT)


def test_a_terminal_gets_the_work_and_how_far_it_has_come():
    ours, theirs = pty.openpty()
    with started(30, theirs), open(ours) as terminal:
        os.close(theirs)
        line = next(line for line in terminal if "pass" in line)
    assert re.fullmatch(r"\[\d+ s\] parallelize: compiling: pass 1 of 1\n", line)


def test_a_log_gets_nothing():
    with started(0.2, subprocess.PIPE) as process:
        assert process.stderr.read() == b""
