"""What sharding saves, and how one memory budget is spent on activations and weights."""

from dataclasses import replace

import pytest

from passes.analysis.recomputed import RUNGS
from passes.errors import TranspileError
from passes.hardware import H100, Flops
from passes.settings import Settings, ShardingConfigs
from tests.support.planner_graphs import Net, plan_for, planner_for

WIDTH, BLOCKS = 64, 16
WEIGHTS = BLOCKS * 2 * 4 * WIDTH * WIDTH * 4  # in bytes


def residual_blocks():
    net = Net()
    x = net.feed(-1, WIDTH)
    for _ in range(BLOCKS):
        x = net.op("add", x, net.dense(net.op("gelu", net.dense(x, 4 * WIDTH)), WIDTH))
    return net.program(net.mean(x))


GRAPH = residual_blocks()
JOB = Settings(pipeline_degree=1, accumulate_steps=4, micro_batch_size=512)


def chosen(world_size=None, **options):
    planner = planner_for(GRAPH, replace(JOB, **options), world_size=world_size)
    return planner.choose(), planner.work


def stage(number):
    return {"sharding": True, "sharding_configs": ShardingConfigs(stage=number), "world_size": 4}


def test_each_stage_shares_out_one_more_copy_of_the_weights():
    held = [chosen(**each)[0].estimate.state_bytes[0] for each in ({}, *map(stage, (1, 2, 3)))]
    assert [size / WEIGHTS for size in held] == [3, 2.25, 1.5, 0.75]


def test_weights_stay_gathered_as_far_as_the_limit_allows():
    lean, work = chosen(**stage(3))
    assert not work.gathered
    filled, work = chosen(memory_limit=lean.peak_bytes + WEIGHTS / 2, **stage(3))
    assert len(work.gathered) == BLOCKS
    assert filled.peak_bytes == lean.peak_bytes + WEIGHTS / 2 and filled.seconds < lean.seconds


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_tighter_budget_recomputes_more_and_takes_longer(ranks):
    plain, _ = chosen(pipeline_degree=ranks)
    levels, seconds = [], []
    for share in (1.0, 0.8, 0.6, 0.45):
        limit = share * plain.peak_bytes
        choice, work = chosen(pipeline_degree=ranks, recompute="auto", memory_limit=limit)
        assert choice.peak_bytes <= limit
        levels.append(work.recomputed.level)
        seconds.append(choice.seconds)
    assert levels[0] == 0 < levels[1] < levels[3] < RUNGS and seconds == sorted(seconds)
    assert seconds[-1] < chosen(pipeline_degree=ranks, recompute=True)[0].seconds


def test_what_is_cheap_to_compute_is_dropped_first():
    _, work = chosen(recompute="auto", memory_limit=0.8 * chosen()[0].peak_bytes)
    kinds = {name.rstrip("0123456789") for name in work.recomputed.values}
    assert "gelu" in kinds and "matmul" not in kinds


def test_without_a_limit_the_budget_is_the_devices_memory():
    small = replace(H100, memory_bytes=chosen(hardware=H100)[0].peak_bytes)
    assert chosen(recompute="auto", hardware=small)[1].recomputes
    assert not chosen(recompute="auto", hardware=H100)[1].recomputes
    assert not chosen(recompute="auto")[1].recomputes


def test_offload_takes_the_place_of_dear_recomputing():
    slow = replace(H100, flops_per_second=Flops(1e9, 1e9, 1e9))
    job = {"recompute": "auto", "memory_limit": 0.45 * chosen(hardware=slow)[0].peak_bytes}
    choice, work = chosen(hardware=slow, **job)
    assert choice.peak_bytes <= job["memory_limit"] and work.on_host.before[-1]
    assert not [i for i in work.repeated if GRAPH.ops[i].type == "matmul"]
    assert not chosen(**job)[1].recomputed.offloaded  # a CPU has only one memory


def test_a_host_is_given_no_more_than_its_devices_have():
    slow = replace(H100, flops_per_second=Flops(1e9, 1e9, 1e9))
    limit = 0.45 * chosen(hardware=slow)[0].peak_bytes
    small = replace(slow, memory_bytes=limit)
    _, work = chosen(hardware=small, recompute="auto", memory_limit=limit)
    assert 0 < work.on_host.before[-1] <= limit


def test_enable_offload_keeps_the_checkpoints_on_the_host():
    ends = tuple(op.outputs[0] for op in GRAPH.ops if op.type == "add")
    job = {"recompute": True, "checkpoints": ends, "hardware": H100}
    (kept, _), (offloaded, work) = chosen(**job), chosen(enable_offload=True, **job)
    assert work.on_host.before[-1] >= (BLOCKS - 1) * 512 * WIDTH * 4
    assert offloaded.peak_bytes < kept.peak_bytes and offloaded.seconds > kept.seconds


def test_a_refusal_names_the_remedies():
    limit = 0.7 * chosen()[0].peak_bytes
    with pytest.raises(TranspileError, match='fit with recompute="auto"'):
        plan_for(GRAPH, replace(JOB, memory_limit=limit))
    job = replace(JOB, micro_batch_size=1, memory_limit=WEIGHTS)
    with pytest.raises(TranspileError, match="sharding = True at stage 3"):
        plan_for(GRAPH, job, world_size=4)
