"""`save_checkpoint(wait=False)` on real processes."""

from pathlib import Path

import pytest

from tests.support.jobs import run_job, run_ok
from transpiler.checkpoint.manifest import read_manifest

WORKER = Path(__file__).parent / "workers/background_saves.py"


def test_training_goes_on_and_the_last_save_is_finished_at_exit(tmp_path):
    run_ok([WORKER, tmp_path / "saved", "well"], 2, tmp_path)
    assert read_manifest(tmp_path / "saved").extra == "well"
    assert {path.suffix for path in tmp_path.glob("saved/save-*/*")} == {".safetensors"}


@pytest.mark.slow
@pytest.mark.parametrize(("ending", "cause"), [("full", "No space left"), ("killed", "Rank 1")])
def test_a_last_save_that_fails_fails_the_job(ending, cause, tmp_path):
    run_ok([WORKER, tmp_path / "saved", "well"], 2, tmp_path)
    first, _ = run_job([WORKER, tmp_path / "saved", ending], 2, tmp_path, timeout=60)
    assert first.returncode == 1 and cause in first.output
    assert read_manifest(tmp_path / "saved").extra == "well"
