"""One script under each real launcher. A test skips where its launcher cannot run."""

import contextlib
import importlib.util
import os
import shutil
import signal
import socket
import subprocess
import sys
import time

import pytest

from tests.support.jobs import free_port, job_environment

pytestmark = pytest.mark.slow

SCRIPT = """
import os, pathlib, socket, sys
def open_files():
    return {os.path.realpath(each).rpartition("/")[2] for each in pathlib.Path("/dev/fd").iterdir()}
bound, inherited = set(), open_files()  # MPICH's launcher leaves its own listener open in a rank
import numpy as np, paddle
sys.addaudithook(lambda event, a: event == 'socket.bind' and a[0].type == 1 and bound.add(a[1][0]))
from transpiler.bindings.tensors import from_array, to_array
from transpiler.cluster import session
from transpiler.cluster.world import world

here, current = world(), session.current()
assert paddle.distributed.get_rank() == here.rank
assert (here.reduce_sum(np.ones(99_999)) == here.size).all()  # large enough to travel on Gloo
for pair in current.channels.open([(20, (here.size - 1, 0), True)]).values():
    if here.rank:
        pair.send([from_array(np.arange(3), paddle.CPUPlace())], "send")
    else:
        assert to_array(pair.recv("recv")[0]).tolist() == [0, 1, 2]
files = open_files() - inherited
for row in map(str.split, [*open("/proc/net/tcp"), *open("/proc/net/tcp6")]):
    if row[3] == "0A" and f"socket:[{row[9]}]" in files:
        bound.add(socket.inet_ntoa(bytes.fromhex(row[1].partition(":")[0])[::-1]))
own = (current.membership.launcher, here.rank, here.local_rank, *sorted(bound - {"::1"}))
report = here.all_gather(" ".join(map(str, own)))
if here.is_primary:
    pathlib.Path(__file__).with_name("report").write_text("\\n".join(report))
"""

SLURM_CONF = """
ClusterName=test
SlurmctldHost={host}(10.77.0.1)
SlurmUser=root
AuthType=auth/none
CredType=cred/none
ProctrackType=proctrack/linuxproc
SelectType=select/linear
SlurmdParameters=config_overrides
StateSaveLocation={folder}
SlurmdSpoolDir={folder}
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
NodeName={host} NodeAddr=10.77.0.1 CPUs=4
PartitionName=all Nodes=ALL Default=YES State=UP
"""


def program(name):
    return shutil.which(name) or pytest.skip(f"{name} is not installed")


def torchrun(*options):
    if importlib.util.find_spec("torch") is None:
        pytest.skip("torch is not installed")
    return [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", *options]


def on_one_host(launcher):
    return [f"{launcher} {rank} {rank} 127.0.0.1" for rank in range(2)]


@contextlib.contextmanager
def running(commands, folder, env=None):
    environment = job_environment(env)
    environment.pop("GLOO_SOCKET_IFNAME", None)
    with (folder / "output").open("a") as log:
        options = {"env": environment, "cwd": folder, "stdout": log, "stderr": log}
        processes = [subprocess.Popen(c, start_new_session=True, **options) for c in commands]
    try:
        yield processes
    finally:
        for process in processes:
            process.terminate()  # lets a launcher stop its ranks
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(5)
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def report_of(prefixes, folder, env=None):
    """Runs the script behind each prefix at once, and returns who and where its ranks were."""
    script = folder / "script.py"
    script.write_text(SCRIPT)
    with running([[*prefix, str(script)] for prefix in prefixes], folder, env) as processes:
        codes = [process.wait(120) for process in processes]
    assert not any(codes), (folder / "output").read_text()[-5000:]
    return (folder / "report").read_text().splitlines()


@pytest.fixture
def hosts():
    """Command prefixes for two new network namespaces, 10.77.0.1 and 10.77.0.2, on one cable."""
    ip, names = program("ip"), [f"transpiler-{os.getpid()}-{index}" for index in range(2)]
    with contextlib.ExitStack() as stack:
        for name in names:
            if subprocess.run([ip, "netns", "add", name]).returncode:
                pytest.skip("cannot make network namespaces")
            stack.callback(subprocess.run, [ip, "netns", "delete", name])
        steps = [f"-n {names[0]} link add wire0 type veth peer name wire1 netns {names[1]}"]
        for index, name in enumerate(names):
            steps.append(f"-n {name} address add 10.77.0.{index + 1}/24 dev wire{index}")
            steps += [f"-n {name} link set {link} up" for link in ("lo", f"wire{index}")]
        for step in steps:
            subprocess.run([ip, *step.split()], check=True)
        yield [[ip, "netns", "exec", name] for name in names]


def test_paddles_launcher(tmp_path):
    launcher = [sys.executable, "-m", "paddle.distributed.launch", "--host=127.0.0.1"]
    options = ["--nproc_per_node=2", "--log_dir=logs"]
    assert report_of([[*launcher, *options]], tmp_path) == on_one_host("paddle")


@pytest.mark.parametrize("rendezvous", ["static", "standalone"])
def test_torchrun(rendezvous, tmp_path):
    options = {
        "static": ["--master-addr=127.0.0.1", f"--master-port={free_port()}"],
        "standalone": ["--standalone", "--local-addr=127.0.0.1"],
    }
    assert report_of([torchrun(*options[rendezvous])], tmp_path) == on_one_host("torchrun")


def test_two_torchruns_on_neighbouring_ports(hosts, tmp_path):
    ports = [f"--master-port={port}" for port in (29500, 29501)]
    jobs = [[*hosts[0], *torchrun("--master-addr=127.0.0.1", port)] for port in ports]
    assert report_of(jobs, tmp_path) == on_one_host("torchrun")


def test_open_mpi(tmp_path):
    options = ["--allow-run-as-root", "--oversubscribe", "--mca", "oob_tcp_if_include", "lo"]
    command = [program("mpirun.openmpi"), *options, "-n", "2", sys.executable]
    assert report_of([command], tmp_path) == on_one_host("openmpi")


def test_mpich(tmp_path):
    command = [program("mpiexec.hydra"), "-iface", "lo", "-n", "2", sys.executable]
    assert report_of([command], tmp_path) == on_one_host("pmi")


def test_slurm(hosts, tmp_path):
    """A cluster of one node, inside a namespace so that nothing else can reach it."""
    inside, host = hosts[0], socket.gethostname().partition(".")[0]
    (tmp_path / "slurm.conf").write_text(SLURM_CONF.format(host=host, folder=tmp_path))
    # Nothing here uses control groups, but the plug-in for version 2 fails without them.
    (tmp_path / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
    env = {"SLURM_CONF": str(tmp_path / "slurm.conf")}
    srun, sbatch = [*inside, program("srun")], [*inside, program("sbatch"), "--wait", "-n2"]
    batch_script = tmp_path / "batch.sh"
    batch_script.write_text('#!/bin/sh\nexec "$@"\n')
    daemons = [[*inside, program(name), "-D"] for name in ("slurmctld", "slurmd")]
    states = [*inside, program("sinfo"), "--noheader", "--format=%t"]
    with running(daemons, tmp_path, env) as processes:
        while (
            subprocess.run(states, env=job_environment(env), capture_output=True).stdout
            != b"idle\n"
        ):
            assert all(each.poll() is None for each in processes), (tmp_path / "output").read_text()
            time.sleep(0.5)
        assert report_of([[*srun, "-n2", sys.executable]], tmp_path, env) == on_one_host("slurm")
        nested = [*srun, "-n1", *torchrun("--master-addr=127.0.0.1")]
        assert report_of([nested], tmp_path, env) == on_one_host("torchrun")
        alone = "import sys; from transpiler.cluster.environment import detect as d; "
        alone += "sys.exit(d().size != 1)"
        with running([[*sbatch, batch_script, sys.executable, "-c", alone]], tmp_path, env) as jobs:
            assert jobs[0].wait(120) == 0
        check_interactive_shell(srun, tmp_path, env)


def check_interactive_shell(srun, folder, env):
    """A script typed into `srun -n2 --pty bash` is alone. The tasks of an srun there are not."""
    script = folder / "size.py"
    script.write_text("from transpiler.cluster.environment import *; print(detect().size)")
    command = f"{sys.executable} {script} >> sizes"
    typed = f"{command}; srun --overlap {command}; exit\n"
    controller, terminal = os.openpty()
    with open(controller, "wb", 0) as keyboard, open(terminal, "r+b", 0) as screen:
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), screen)
        shell = [*srun, "-n2", "--pty", "bash", "--norc"]
        with subprocess.Popen(shell, env=job_environment(env), cwd=folder, **streams) as process:
            while b"bash-" not in os.read(controller, 4096):
                pass
            keyboard.write(typed.encode())
            process.wait(120)
    assert (folder / "sizes").read_text().split() == ["1", "2", "2"]


def across(hosts, rank, size, master="10.77.0.1", more=""):
    """Even ranks on the first host, and odd ones on the second."""
    variables = f"RANK={rank} WORLD_SIZE={size} MASTER_ADDR={master} MASTER_PORT=29500 {more}"
    return [*hosts[rank % 2], "env", *variables.split(), sys.executable]


def on_two_hosts(size, addresses=("10.77.0.1", "10.77.0.2")):
    return [f"torchrun {rank} {rank // 2} {addresses[rank % 2]}" for rank in range(size)]


def test_two_hosts_find_their_addresses_and_local_ranks(hosts, tmp_path):
    assert report_of([across(hosts, rank, 4) for rank in range(4)], tmp_path) == on_two_hosts(4)


def test_one_host_listens_on_loopback_whatever_its_launcher_calls_it(hosts, tmp_path):
    launcher = [sys.executable, "-m", "paddle.distributed.launch", "--host=10.77.0.1"]
    command = [*hosts[0], "env", "GLOO_SOCKET_IFNAME=wire0", *launcher, "--nproc_per_node=2"]
    assert report_of([command], tmp_path) == on_one_host("paddle")


def test_ranks_that_turn_out_to_share_a_host_move_to_loopback(hosts, tmp_path):
    ranks = [across(hosts[:1] * 2, rank, 2) for rank in range(2)]
    report = report_of(ranks, tmp_path, {"TRANSPILER_SHARED_MEMORY": "0"})  # so that Gloo listens
    assert report == ["torchrun 0 0 10.77.0.1 127.0.0.1", "torchrun 1 1 127.0.0.1"]


@pytest.mark.parametrize(
    ("size", "addresses"),
    [(4, ("10.88.0.1", "10.88.0.2")), (3, ("10.77.0.9", "10.77.0.2"))],
    ids=["a second subnet", "a second address in one subnet"],
)
def test_a_job_on_the_second_address_of_an_interface(size, addresses, hosts, tmp_path):
    """The second host has no route to the other subnet."""
    steps = [(0, "address add {0}/24 dev wire0"), (1, "address flush dev wire1")]
    for index, step in [*steps, (1, "address add {1}/24 dev wire1")]:
        subprocess.run([*hosts[index], "ip", *step.format(*addresses).split()], check=True)
    ranks = [across(hosts, rank, size, addresses[0]) for rank in range(size)]
    assert report_of(ranks, tmp_path) == on_two_hosts(size, addresses)


@pytest.mark.parametrize(
    ("size", "sign"), [(2, "KUBERNETES_SERVICE_HOST=api"), (4, "LOCAL_WORLD_SIZE=2")]
)
def test_only_the_first_pod_calls_the_master_localhost(size, sign, hosts, tmp_path):
    masters = ["localhost", "10.77.0.1"]
    pods = [across(hosts, r, size, masters[r % 2], sign) for r in range(size)]
    first, *others = report_of(pods, tmp_path)
    assert first.startswith("torchrun 0 0 0.0.0.0") and others == on_two_hosts(size)[1:]


LOSING_A_HOST = """
import pathlib, sys, time
from transpiler.cluster.world import world
here = world()
pathlib.Path(f"up{here.rank}").touch()
while not pathlib.Path("cut").exists():
    time.sleep(0.1)
here.barrier() if sys.argv[1] == "waiting" else time.sleep(600)
"""


@pytest.mark.parametrize("doing", ["idle", "waiting"])
def test_a_lost_host_ends_the_job(doing, hosts, tmp_path):
    """A waiting rank has sent something, and TCP sends no keep-alive until that is acknowledged."""
    commands = [[*across(hosts, rank, 2), "-c", LOSING_A_HOST, doing] for rank in range(2)]
    with running(commands, tmp_path) as ranks:
        while len(list(tmp_path.glob("up?"))) < 2:
            assert all(rank.poll() is None for rank in ranks), (tmp_path / "output").read_text()
            time.sleep(0.2)
        subprocess.run([*hosts[1], "ip", "link", "set", "wire1", "down"], check=True)
        (tmp_path / "cut").touch()
        assert [rank.wait(90) for rank in ranks] == [1, 1]
    assert "rank 1 died" in (tmp_path / "output").read_text()
