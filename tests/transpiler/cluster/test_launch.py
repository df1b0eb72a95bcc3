import socket

import pytest

from transpiler import TranspileError
from transpiler.cluster.environment import detect
from transpiler.cluster.launch import rank_environments


def test_the_masters_port_is_kept_for_rank_zero():
    host, port = rank_environments(2, {})[0]["PADDLE_MASTER"].split(":")
    with socket.socket() as stranger, pytest.raises(OSError, match="in use"):
        stranger.bind((host, int(port)))
    socket.create_server((host, int(port))).close()


def tasks_of_srun(per_host):
    step = {"SLURM_JOB_ID": "8", "SLURM_STEP_ID": "0", "SLURM_STEP_NODELIST": "gpu[1-2]"}
    step |= {"SLURM_NTASKS": str(2 * per_host), "SLURM_STEP_TASKS_PER_NODE": f"{per_host}(x2)"}
    places = [divmod(task, per_host) for task in range(2 * per_host)]
    return [
        step | {"SLURM_PROCID": str(task), "SLURM_NODEID": str(host), "SLURM_LOCALID": str(own)}
        for task, (host, own) in enumerate(places)
    ]


def test_a_launcher_on_each_host_of_srun_makes_one_job():
    ranks = [detect(each) for task in tasks_of_srun(1) for each in rank_environments(3, task)]
    assert [(each.rank, each.local_rank) for each in ranks] == [(n, n % 3) for n in range(6)]
    assert (
        len({(each.size, each.master_address, each.master_port, each.job) for each in ranks}) == 1
    )
    assert (ranks[0].size, ranks[0].master_address) == (6, "gpu1")


def test_several_launchers_on_a_host_are_refused():
    with pytest.raises(TranspileError, match="4 copies of `transpiler run`"):
        rank_environments(2, tasks_of_srun(2)[1])
