"""A job that is interrupted can save, and one that fails says why."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.jobs import job_environment, run_ok

FAILING = """
import transpiler
world = transpiler.world()
try:
    if world.rank == 1:
        raise ValueError("the real " + "cause")
    world.barrier()
finally:
    world.all_gather(0)
"""


@pytest.mark.parametrize("ranks", [pytest.param(1, marks=pytest.mark.slow), 2])
def test_ctrl_c_leaves_all_ranks_able_to_save(ranks, tmp_path):
    script = Path(__file__).parent / "workers/interrupted.py"
    run_ok([script, tmp_path / "saved"], ranks, tmp_path)


def test_a_ranks_own_exception_is_printed_when_a_peer_error_follows_it(tmp_path):
    (tmp_path / "job.py").write_text(FAILING)
    command = [sys.executable, "-m", "transpiler", "run", "-n", "2", tmp_path / "job.py"]
    done = subprocess.run(command, env=job_environment(), capture_output=True, text=True)
    assert "[rank 1] ValueError: the real cause" in done.stdout + done.stderr
    assert done.stderr.strip().endswith("ValueError: the real cause")
