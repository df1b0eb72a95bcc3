"""A job that is stopped again and again learns what one that never stopped learns."""

import random
import re
import signal
import time

import pytest

from tests.multiprocess.workers.preemptible import LAYOUTS, laid_out
from tests.support.checkpointing import after, assert_close
from tests.support.jobs import log_of, run_ok, started_job
from transpiler import load_checkpoint

SCRIPT = ["-m", "tests.multiprocess.workers.preemptible"]
STOPS, RANKS, ENDLESS = 30, 4, 100_000


def steps_in(logs, word):
    return [int(step) for step in re.findall(rf"{word} (\d+)\.", log_of(logs, 0).read_text())]


@pytest.mark.slow
def test_thirty_stops_under_changing_layouts(tmp_path):
    choose, folder = random.Random(0), tmp_path / "checkpoint"
    saved = 0
    for stop in range(STOPS):
        logs, arguments = tmp_path / str(stop), [*SCRIPT, folder, stop % len(LAYOUTS), ENDLESS]
        number = signal.SIGTERM if stop % 2 else signal.SIGKILL
        with started_job(arguments, RANKS, logs) as ranks:
            deadline = time.monotonic() + 300
            while not steps_in(logs, "resumed at"):
                assert all(rank.poll() is None for rank in ranks), log_of(logs, 0).read_text()
                assert time.monotonic() < deadline
                time.sleep(0.01)
            (resumed,) = steps_in(logs, "resumed at")
            assert saved <= resumed <= saved + 2  # a kill may come before a save's line in the log
            time.sleep(choose.uniform(0, 1.5))
            for rank in choose.sample(ranks, choose.choice([1, RANKS])):
                rank.send_signal(number)
            codes = [rank.wait(120) for rank in ranks]
        if number == signal.SIGTERM:
            assert codes == [0] * RANKS and steps_in(logs, "saved")[-1] > resumed
        saved = max(steps_in(logs, "saved"), default=resumed)
    steps = saved + 5
    run_ok([*SCRIPT, folder, 0, steps], RANKS, tmp_path / "last", 300)
    assert len(list(folder.iterdir())) == 2
    with after(steps, laid_out(steps), rank=None) as plain:
        expected = plain.weights()
    with after(0, laid_out(steps, schedule="VPP")) as run:
        assert load_checkpoint(folder, run.main).step == steps
        print(steps, max(abs(run.weights()[n] - expected[n]).max() for n in expected))
        assert_close(run.weights(), expected)
