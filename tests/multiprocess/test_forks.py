from pathlib import Path

import pytest

from tests.support.jobs import run_ok

SCRIPT = Path(__file__).parent / "workers/forking.py"


@pytest.mark.parametrize(
    ("ranks", "shared_memory"),
    [(1, "1"), *(pytest.param(2, each, marks=pytest.mark.slow) for each in "01")],
)
def test_forked_children_destroy_nothing_of_their_parents(ranks, shared_memory, tmp_path):
    run_ok([SCRIPT], ranks, tmp_path, env={"TRANSPILER_SHARED_MEMORY": shared_memory})
