import contextlib
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tests.support.jobs import job_environment
from transpiler.cluster.environment import EXPORTED

RUN = [sys.executable, "-c", "from transpiler.cli.run import run; run()"]
OUTER_RANK = {"RANK": "5", "WORLD_SIZE": "9", EXPORTED: "5/9"}  # of a job that starts another

# Starts a child, reports both, and then ignores every polite request to stop.
STUBBORN = """
import os, signal, subprocess, sys, time
signal.signal(signal.SIGINT, signal.SIG_IGN)
signal.signal(signal.SIGTERM, signal.SIG_IGN)
child = subprocess.Popen(["sleep", "60"])
sys.stdout.write(f"{os.getpid()} {child.pid}\\n")
time.sleep(60)
"""


@contextlib.contextmanager
def launcher(folder, source, *arguments, ranks=2):
    script = folder / "a script.py"
    script.write_text(source)
    with subprocess.Popen(
        [*RUN, "-n", str(ranks), script, *arguments],
        env=job_environment(OUTER_RANK),
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def is_running(pid):
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    return False


def test_ranks_get_their_arguments_and_all_output_is_kept(tmp_path):
    source = """
import sys
from transpiler.cluster.environment import detect
sys.stdout.write(f"{detect().rank}/{detect().size} {sys.argv[1:]}\\n")
"""
    with launcher(tmp_path, source, "--", "-n", "$HOME x") as process:
        output, _ = process.communicate(timeout=60)
    assert process.returncode == 0
    assert sorted(output.splitlines()) == [
        "0/2 ['-n', '$HOME x']",
        "[rank 1] 1/2 ['-n', '$HOME x']",
    ]


def test_the_first_error_is_shown_even_if_its_victim_exits_sooner(tmp_path):
    source = """
import atexit, time
atexit.register(lambda: time.sleep(1.5 * rank))
from transpiler.cluster.world import world
rank = world().rank
if rank == 1:
    raise ValueError("bad batch")
world().barrier()
"""
    with launcher(tmp_path, source) as process:
        _, errors = process.communicate(timeout=60)
    assert process.returncode == 1
    assert errors.count("Traceback") == errors.count("[rank 1] Traceback") == 1
    assert errors.endswith("Rank 1 failed first, with exit code 1: ValueError: bad batch\n")


@pytest.mark.parametrize(
    ("failure", "ending"),
    [
        ("raise ValueError('bad batch\\nin detail')", "1: ValueError: bad batch"),
        ("sys.exit(3)", "3. Its output is above."),
    ],
)
def test_the_last_line_quotes_no_unrelated_line(failure, ending, tmp_path):
    source = f"""
import atexit, os, sys, traceback
if os.environ["PADDLE_TRAINER_ID"] == "1":
    try:
        import absent
    except ImportError:
        traceback.print_exc()
    atexit.register(print, "INFO: closing the log", file=sys.stderr)
    {failure}
"""
    with launcher(tmp_path, source) as process:
        _, errors = process.communicate(timeout=60)
    assert errors.endswith(f"Rank 1 failed first, with exit code {ending}\n")


BLAMED = """
import atexit, sys, time
from passes.errors import PeerError
from transpiler.cluster import session
from transpiler.cluster.world import world
rank = world().rank
"""
BLAME = {
    "a victim that catches its error": (
        """
if rank == 0:
    session.current().channels.abort("MemoryError: no room")
    time.sleep(60)
try:
    world().barrier()
except PeerError:
    sys.exit(5)
""",
        "Rank 0 failed first: MemoryError: no room",
    ),
    "a refusal that all ranks raise": (
        """
atexit.register(time.sleep, rank)
world().all_gather(object() if rank else None)
""",
        "Rank 1 failed first, with exit code 1: TranspileError: world().all_gather() cannot send",
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize(("source", "last_line"), BLAME.values(), ids=BLAME)
def test_the_last_line_names_the_rank_that_began_it(source, last_line, tmp_path):
    with launcher(tmp_path, BLAMED + source) as process:
        _, errors = process.communicate(timeout=60)
    assert process.returncode and errors.splitlines()[-1].startswith(last_line), errors


@pytest.mark.parametrize(("number", "seconds"), [(signal.SIGTERM, 3.5), (signal.SIGUSR1, 0)])
def test_ranks_and_their_children_get_time_to_save(number, seconds, tmp_path):
    source = f"""
import signal, subprocess, sys, time
child = subprocess.Popen(["sleep", "60"])
signal.pthread_sigmask(signal.SIG_BLOCK, [{int(number)}])
sys.stdout.write("ready\\n")
signal.sigwait([{int(number)}])
time.sleep({seconds} + 0.2)
sys.stdout.write(f"saved, child at {{child.poll()}}\\n")
"""
    with launcher(tmp_path, source) as process:
        assert all("ready" in process.stdout.readline() for _ in range(2))
        process.send_signal(number)
        output, errors = process.communicate(timeout=60)
    assert output.count("saved, child at None") == 2 and "Killed" not in errors
    assert process.returncode == 128 + number


def test_ranks_that_do_not_handle_a_request_are_named(tmp_path):
    with launcher(tmp_path, STUBBORN) as process:
        assert all(process.stdout.readline() for _ in range(2))
        process.send_signal(signal.SIGUSR1)
        assert "SIGUSR1 ended ranks 0, 1 at once" in process.communicate(timeout=30)[1]


def test_a_second_ctrl_c_does_not_wait(tmp_path):
    with launcher(tmp_path, STUBBORN, "--grace", "600") as process:
        assert all(process.stdout.readline() for _ in range(2))
        for _ in range(2):
            time.sleep(0.2)
            process.send_signal(signal.SIGINT)
        assert "at the second Ctrl-C" in process.communicate(timeout=30)[1]


def test_rank_0_keeps_the_terminal(tmp_path):
    script = tmp_path / "script.py"
    script.write_text("import os, sys; sys.exit(os.isatty(1) != (os.environ[sys.argv[1]] == '0'))")
    controller, terminal = os.openpty()
    with open(controller), open(terminal):
        command = [*RUN, "-n", "2", script, "PADDLE_TRAINER_ID"]
        subprocess.run(command, stdout=terminal, env=job_environment(), timeout=60, check=True)


def test_a_killed_rank_stops_the_rest(tmp_path):
    with launcher(tmp_path, STUBBORN) as process:
        lines = sorted(process.stdout.readline() for _ in range(2))
        os.kill(int(lines[1].split()[-2]), signal.SIGKILL)
        _, errors = process.communicate(timeout=30)
    assert process.returncode == 128 + signal.SIGKILL
    assert "Rank 1 failed first: signal 9" in errors


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_no_process_outlives_the_launcher(number, tmp_path):
    with launcher(tmp_path, STUBBORN, "--grace", "0.3") as process:
        pids = [pid for _ in range(2) for pid in process.stdout.readline().split()[-2:]]
        assert sum(map(is_running, pids)) == 4
        process.send_signal(number)
        assert process.wait(30) in (128 + number, -signal.SIGKILL)
        if number != signal.SIGKILL:
            assert f"Killed ranks 0, 1 0.3 s after {number.name}" in process.stderr.read()
    deadline = time.monotonic() + 10
    while any(map(is_running, pids)) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert not any(map(is_running, pids))
