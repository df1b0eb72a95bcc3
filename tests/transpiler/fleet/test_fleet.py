"""The calls on `fleet`, in a world of one and on a pretended rank."""

import inspect
import os

import numpy as np
import paddle
import pytest
from paddle.distributed import fleet as paddle_fleet

from tests.support.models import chain
from tests.support.scripting import (
    assert_trained_on,
    batch,
    fresh_programs,
    run,
    sgd,
    start,
    strategy_with,
)
from transpiler import TranspileError, TranspileWarning, fleet, layout
from transpiler.cluster import session

WORKING = set(
    "DistributedStrategy PaddleCloudRoleMaker UserDefinedRoleMaker Role UtilBase util init "
    "distributed_optimizer minimize worker_index worker_num is_first_worker local_rank rank "
    "rank_in_node nranks world_size worker_endpoints node_num local_device_ids world_device_ids "
    "barrier_worker all_reduce is_worker is_server is_coordinator server_num server_endpoints "
    "init_worker stop_worker set_log_level get_log_level_code get_log_level_name "
    "check_memory_usage".split()
)
PADDLES = {n for n, v in vars(paddle_fleet).items() if n[0] != "_" and not inspect.ismodule(v)}


@pytest.fixture(autouse=True)
def main():
    with fresh_programs() as (main, _):
        yield main
    fleet.init(is_collective=True)
    session.stop()


def test_every_name_of_paddles_works_or_is_refused_by_name():
    assert WORKING < PADDLES
    assert all(hasattr(fleet, name) for name in WORKING)
    for name in [*sorted(PADDLES - WORKING), "auto", "meta_parallel"]:
        with pytest.raises(TranspileError, match=rf"fleet\.{name} is not supported\. \S+ \S+"):
            getattr(fleet, name)()
    assert not hasattr(fleet, "worker_idnex")
    with pytest.raises(TranspileError, match="save_checkpoint"):
        fleet.save_persistables(paddle.static.Executor(), "folder")


def test_a_ranks_view_of_the_job():
    with session.pretend(2, 4):
        fleet.init(fleet.PaddleCloudRoleMaker(is_collective=True))
        fleet.init_worker()
        assert fleet.worker_index() == fleet.rank() == paddle.distributed.get_rank() == 2
        assert fleet.worker_num() == fleet.nranks() == fleet.world_size() == 4
        assert fleet.local_rank() == fleet.rank_in_node() == 2
        assert fleet.local_device_ids() == os.getenv("FLAGS_selected_gpus") == "2"  # noqa: SIM112
        assert len(set(fleet.worker_endpoints())) == 4 and fleet.node_num() == 1
        assert fleet.worker_endpoints(to_string=True).split(",") == fleet.worker_endpoints()
        assert fleet.is_worker() and not (fleet.is_server() or fleet.is_first_worker())
        assert (fleet.server_num(), fleet.server_endpoints()) == (0, [])
        fleet.stop_worker()


def test_nodes_are_counted_from_the_launchers_endpoints(monkeypatch):
    monkeypatch.setenv("PADDLE_TRAINER_ENDPOINTS", "a.invalid:1,a.invalid:2,b.invalid:1")
    with session.pretend(0, 3):
        assert fleet.node_num() == 2 and fleet.worker_endpoints()[2] == "b.invalid:1"


@pytest.mark.parametrize(
    ("arguments", "environment", "message"),
    [
        ({"is_collective": False}, {}, "parameter-server"),
        ({"role_maker": fleet.PaddleCloudRoleMaker()}, {}, "parameter-server"),
        ({}, {"PADDLE_PSERVERS_IP_PORT_LIST": "127.0.0.1:1"}, "parameter-server"),
        ({"is_collective": True}, {"TRAINING_ROLE": "PSERVER"}, "parameter-server"),
        ({"role_maker": True}, {}, "role_maker is a bool"),
        ({"is_collective": "yes"}, {}, "is_collective is 'yes'"),
        ({"strategy": {"pipeline": True}}, {}, "strategy is a dict"),
    ],
)
def test_init_refuses(arguments, environment, message, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(TranspileError, match=message):
        for name, value in environment.items():
            patch.setenv(name, value)
        fleet.init(**arguments)


def test_a_user_defined_role_must_agree_with_the_launcher():
    def role(rank, size):
        endpoints = [f"127.0.0.1:{port + 1}" for port in range(size)]
        return fleet.UserDefinedRoleMaker(True, current_id=rank, worker_endpoints=endpoints)

    with pytest.raises(TranspileError, match=r"rank 1 of 2.*rank 0 of 1"):
        fleet.init(role(1, 2))
    fleet.init(role(0, 1))
    assert (fleet.worker_num(), fleet.local_device_ids()) == (1, "0")


def test_file_shards_are_those_of_paddles_manual():
    def shards(files, size, **options):
        found = []
        for rank in range(size):
            with session.pretend(rank, size):
                found.append("".join(fleet.util.get_file_shard(list(files), **options)))
        return found

    assert shards("abcde", 2) == ["abc", "de"]
    assert shards("ab", 3) == ["a", "b", ""]
    assert shards("abcde", 4, pipeline_degree=2) == ["abc", "abc", "de", "de"]
    assert shards("ab", 1, pipeline_degree=2) == ["ab"]
    with pytest.raises(TranspileError, match="not a multiple"):
        shards("ab", 3, pipeline_degree=2)


def test_util_in_a_world_of_one(capsys):
    fleet.init()
    for mode in ("sum", "mean", "max", "min"):
        np.testing.assert_array_equal(fleet.util.all_reduce((1, 2), mode), [1, 2])
    assert fleet.util.all_gather(3, "all") == [3]
    fleet.util.print_on_rank("here", 0)
    fleet.util.print_on_rank("elsewhere", 1)
    assert capsys.readouterr().out == "here\n"
    for call, message in [
        (lambda: fleet.util.barrier("server"), "only workers"),
        (lambda: fleet.util.all_reduce([1], "product"), "mode is 'product'"),
        (lambda: fleet.util.all_reduce(["a"], "max"), "numbers"),
        (lambda: fleet.util.get_file_shard("a.txt"), "must be a list"),
    ]:
        with pytest.raises(TranspileError, match=message):
            call()


def test_fleet_minimize_uses_the_strategy_of_init(main):
    fleet.init(is_collective=True, strategy=strategy_with())
    loss = chain()
    with pytest.raises(TranspileError, match="distributed_optimizer"):
        fleet.minimize(loss)
    optimizer = fleet.distributed_optimizer(sgd())
    fleet.minimize(loss)
    start()
    optimizer.amp_init(paddle.CPUPlace())
    run(main, batch())
    assert layout(main).stages == [0, 1]
    assert_trained_on(main, [batch()])


@pytest.mark.parametrize("call", ["init", "distributed_optimizer"])
def test_a_strategy_that_is_changed_too_late_is_ignored_aloud(main, call):
    strategy = fleet.DistributedStrategy()
    fleet.init(is_collective=True, strategy=strategy)
    optimizer = None if call == "init" else fleet.distributed_optimizer(sgd(), strategy)
    strategy.pipeline = True
    with pytest.warns(TranspileWarning, match=f"strategy.pipeline was changed after fleet.{call}"):
        (optimizer or fleet.distributed_optimizer(sgd())).minimize(chain())
    assert layout(main).stages == [0]
