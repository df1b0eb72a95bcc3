import os

import pytest

from passes.errors import TranspileError
from transpiler.cluster.environment import Membership, detect
from transpiler.cluster.launch import rank_environments


def detected(text):
    return detect(dict(word.split("=", 1) for word in text.split()))


MASTER = "MASTER_ADDR=10.0.0.1 MASTER_PORT=700"
SRUN = (
    "SLURM_JOB_ID=8 SLURM_STEP_ID=0 SLURM_PROCID=6 SLURM_NTASKS=7 SLURM_LOCALID=0 SLURM_NODEID=3 "
    "SLURM_STEP_NODELIST=gpu[03-05,9],cpu1 SLURM_STEP_TASKS_PER_NODE=2(x3),1"
)
SBATCH = "SLURM_JOB_ID=8 SLURM_PROCID=0 SLURM_NTASKS=4 SLURM_LOCALID=0"
TORCHRUN = f"RANK=3 WORLD_SIZE=4 LOCAL_RANK=1 LOCAL_WORLD_SIZE=2 {MASTER}"
PADDLE = "PADDLE_TRAINER_ID=2 PADDLE_TRAINERS_NUM=3 PADDLE_TRAINER_ENDPOINTS=a:1,b:1,b:2"
OPENMPI = "OMPI_COMM_WORLD_RANK=1 OMPI_COMM_WORLD_SIZE=2"


@pytest.mark.parametrize(
    "text",
    [
        "",
        "RANK= WORLD_SIZE=",
        MASTER,
        SBATCH,
        f"{SBATCH} SLURM_STEP_ID=4294967290",
        f"{SBATCH} SLURM_STEP_ID=0 SLURM_PTY_PORT=40000",
        "SLURM_JOB_ID=8 SLURM_NTASKS=4",
        "PADDLE_TRAINER_ID=0 PADDLE_TRAINERS_NUM=1 TRANSPILER_EXPORTED=0/1",
    ],
)
def test_no_launcher_means_a_world_of_one(text):
    assert detected(text) == Membership()


@pytest.mark.parametrize(
    ("launcher", "text"),
    [
        ("torchrun", "RANK=1 WORLD_SIZE=2"),
        ("slurm", "SLURM_PROCID=1 SLURM_NTASKS=2"),
        ("openmpi", OPENMPI),
        ("pmi", "PMI_RANK=1 PMI_SIZE=2"),
        ("paddle", "PADDLE_TRAINER_ID=1 PADDLE_TRAINERS_NUM=2"),
        ("torchrun", "RANK=1 WORLD_SIZE=2 SLURM_PROCID=1 SLURM_NTASKS=2"),
    ],
)
def test_rank_size_and_master_are_enough(launcher, text):
    found = detected(f"{text} MASTER_ADDR=127.0.0.1 MASTER_PORT=700")
    assert found == Membership(1, 2, 1, 2, "127.0.0.1", 700, launcher, local_is_guess=True)


def test_paddles_endpoints_give_the_master_and_the_local_rank():
    assert detected(f"{PADDLE} PADDLE_MASTER=a:9") == Membership(2, 3, 1, 2, "a", 1, "paddle")


def test_as_in_fleet_master_addr_wins_and_the_endpoints_give_the_size():
    assert detected(f"{PADDLE} {MASTER}") == Membership(2, 3, 1, 2, "10.0.0.1", 700, "paddle")
    assert detected(f"{PADDLE} PADDLE_TRAINERS_NUM=") == detected(PADDLE)
    launched = detected(f"{PADDLE} {MASTER} PADDLE_LOCAL_SIZE=2")  # the launcher may hold 700
    assert (launched.master_address, launched.master_port) == ("10.0.0.1", 1)


def test_our_launcher_makes_a_job_of_its_own_inside_anothers():
    outer = {"MASTER_ADDR": "10.0.0.1", "MASTER_PORT": "700", "TRANSPILER_JOB": "outer"}
    (first, second), (other, _) = (map(detect, rank_environments(2, outer)) for _ in range(2))
    assert first.master_address == "127.0.0.1" and first.master_port != 700
    assert first.job == second.job != other.job


def test_ranks_of_mpirun_inside_sbatch_agree_on_the_master():
    job = f"{OPENMPI} OMPI_COMM_WORLD_LOCAL_SIZE=1 {SBATCH} SLURM_JOB_NODELIST=n[1-2]"
    first = f"{job} OMPI_COMM_WORLD_RANK=0 SLURMD_NODENAME=n1"
    daemon = f"{job} SLURM_STEP_ID=0 SLURM_STEP_NODELIST=n2 SLURMD_NODENAME=n2"
    masters = {(m.master_address, m.master_port, m.job) for m in map(detected, (first, daemon))}
    assert [address for address, _, _ in masters] == ["n1"]
    with pytest.raises(TranspileError, match="Set MASTER_ADDR"):
        detected(f"{first} SLURMD_NODENAME=n2")


def test_an_srun_typed_in_an_interactive_shell_has_peers():
    task = f"SLURM_PROCID=0 SLURM_PTY_PORT=40000 SLURM_TASK_PID={os.getpgrp()}"
    assert detected(f"{SRUN} {task}").size == 7


@pytest.mark.parametrize(
    ("text", "name"),
    [
        (TORCHRUN, "TORCHELASTIC_RUN_ID"),
        (f"{TORCHRUN} TORCHELASTIC_RUN_ID=a", "TORCHELASTIC_RESTART_COUNT"),
        (f"{TORCHRUN} TORCHELASTIC_RUN_ID=none", "SLURM_JOB_ID"),
        (SRUN, "SLURM_JOB_ID"),
        (SRUN, "SLURM_STEP_ID"),
        (PADDLE, "PADDLE_JOB_ID"),
        (f"{OPENMPI} {MASTER}", "PMIX_NAMESPACE"),
        (TORCHRUN, "TRANSPILER_JOB"),
    ],
)
def test_what_tells_jobs_apart(text, name):
    assert detected(f"{text} {name}=1").job != detected(f"{text} {name}=2").job
    assert detected(f"{text} {name}=1 TRANSPILER_JOB=a").job == "TRANSPILER_JOB=a"


def test_slurms_lists_give_the_master_and_the_local_size():
    found = detected(SRUN)
    assert (found.master_address, found.local_rank, found.local_size) == ("gpu03", 0, 1)
    assert found.master_port != detected(f"{SRUN} SLURM_STEP_ID=1").master_port
    assert found.master_port == detected(f"{SRUN} SLURM_PROCID=0 SLURM_NODEID=0").master_port


def test_the_port_of_torchruns_agent_is_left_to_it():
    for first in (700, 12345, 29500, 40000):
        agents = set(range(first, first + 50))
        held = f"{TORCHRUN} TORCHELASTIC_USE_AGENT_STORE=True"
        ours = {detected(f"{held} MASTER_PORT={port}").master_port for port in agents}
        assert len(ours - agents) == len(agents)
    assert detected(f"{TORCHRUN} TRANSPILER_PORT=9").master_port == 9


@pytest.mark.parametrize("outer", [SRUN, SBATCH, "PMI_RANK=0 PMI_SIZE=1"])
def test_the_innermost_launcher_wins(outer):
    assert detected(f"{outer} {TORCHRUN}") == Membership(3, 4, 1, 2, "10.0.0.1", 700, "torchrun")
    assert detected(f"{outer} {PADDLE} PADDLE_LOCAL_SIZE=2").rank == 2
    mpirun = detected(f"{outer} {OPENMPI} OMPI_COMM_WORLD_LOCAL_SIZE=2")
    assert (mpirun.rank, mpirun.size, mpirun.master_address) == (1, 2, "127.0.0.1")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("RANK=0", "RANK is set but WORLD_SIZE is not"),
        ("SLURM_NTASKS=2", "SLURM_NTASKS is set but SLURM_PROCID is not"),
        ("RANK=2 WORLD_SIZE=2", "RANK is '2'.* from 0 to 1, as WORLD_SIZE is 2"),
        ("RANK=0 WORLD_SIZE=two", "WORLD_SIZE is 'two'"),
        ("RANK=0 WORLD_SIZE=2", "Set MASTER_ADDR"),
        ("RANK=0 WORLD_SIZE=2 MASTER_ADDR=a", "MASTER_PORT is not set"),
        (f"{TORCHRUN} MASTER_PORT=70000", "MASTER_PORT is '70000'"),
        (f"{TORCHRUN} LOCAL_RANK=2", "LOCAL_RANK is '2'"),
        (f"RANK=0 WORLD_SIZE=2 {OPENMPI}", "RANK=0, WORLD_SIZE=2 against OMPI_COMM_WORLD_RANK=1"),
        (f"{PADDLE} PADDLE_LOCAL_SIZE=2 {TORCHRUN}", "PADDLE_TRAINER_ID=2.* against RANK=3"),
        (f"{PADDLE} PADDLE_TRAINERS_NUM=4", "PADDLE_TRAINER_ENDPOINTS lists 3 endpoints"),
        (f"{PADDLE} PADDLE_TRAINER_ENDPOINTS=a,b,c", "Write it as HOST:PORT"),
    ],
)
def test_partial_or_conflicting_settings_are_refused_by_name(text, message):
    with pytest.raises(TranspileError, match=message):
        detected(text)
