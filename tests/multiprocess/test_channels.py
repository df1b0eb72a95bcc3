from pathlib import Path

import pytest

from tests.support.jobs import run_ok

CHECKS = Path(__file__).parent / "workers/channel_checks.py"


# Five ranks take the paths for large groups: a relayed exchange, and a widened float16 sum.
@pytest.mark.parametrize("ranks", [2, pytest.param(5, marks=pytest.mark.slow)])
@pytest.mark.parametrize("shared", "10", ids=["one host", "as between hosts"])
def test_channels_carry_every_kind_of_value(ranks, shared, tmp_path):
    for outcome in run_ok([CHECKS], ranks, tmp_path, env={"TRANSPILER_SHARED_MEMORY": shared}):
        assert outcome.output.count("passed check_") == CHECKS.read_text().count("def check_")
