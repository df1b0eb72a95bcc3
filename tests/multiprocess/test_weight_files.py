"""Files of weights, on real processes."""

from pathlib import Path

from tests.support.jobs import run_ok


def test_ranks_read_the_same_weights_and_refuse_together(tmp_path):
    run_ok([Path(__file__).with_name("workers") / "file_checks.py", tmp_path], 2, tmp_path, 300)
