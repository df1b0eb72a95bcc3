"""The cost model, against figures worked out by hand."""

import json
from dataclasses import replace

import pytest

from passes.analysis.likely_shapes import likely_shapes
from passes.analysis.symbols import ASSUMED_SIZE
from passes.errors import TranspileError
from passes.hardware import CPU
from passes.planner.calibration import calibrated
from passes.planner.forecast import forecast
from passes.settings import Settings
from tests.support.planner_graphs import Net, chain, plan_for, planner_for

ROWS, WIDTH = 512, 1024
VALUE, MATRIX = ROWS * WIDTH * 4, WIDTH * WIDTH * 4
JOB = Settings(accumulate_steps=4, micro_batch_size=ROWS)


def priced(graph, world_size=None, **changes):
    return planner_for(graph, replace(JOB, **changes), world_size=world_size).choose().estimate


def two_and_six():
    return chain([WIDTH] * 9, marks={0: 0, 2: 1})


def test_marked_stages_cost_what_they_hold():
    costs = plan_for(two_and_six(), replace(JOB, schedule_mode="ZBH1")).costs
    assert costs.forward[1] / costs.forward[0] == pytest.approx(3, rel=0.1)
    assert costs.backward[1] / costs.backward[0] == pytest.approx(6, rel=0.1)  # none for the feed
    assert costs.weight[1] / costs.weight[0] == pytest.approx(3, rel=0.1)
    sent = VALUE / CPU.within_node.bytes_per_second
    assert costs.transfer == pytest.approx({(0, 1): sent, (1, 0): sent})


def test_memory_of_activations_and_state():
    found = priced(two_and_six())
    assert found.costs.memory == (2 * VALUE, 6 * VALUE + 4)  # the mean keeps nothing
    assert found.state_bytes == (2 * 3 * MATRIX, 6 * 3 * MATRIX)  # weight, gradient and velocity
    sharded = priced(two_and_six(), world_size=8, sharding=True)
    assert sharded.state_bytes == (2 * 2.25 * MATRIX, 6 * 2.25 * MATRIX)
    assert sharded.reduce[1] / sharded.reduce[0] == pytest.approx(3, rel=0.1)


def test_recompute_keeps_inputs_and_checkpoints_and_runs_forward_twice():
    plain, again = (priced(two_and_six(), recompute=on).costs for on in (False, True))
    assert again.memory == (VALUE, VALUE)
    assert again.backward[1] - plain.backward[1] == pytest.approx(plain.forward[1], rel=0.05)
    assert again.fixed_memory[1] - plain.fixed_memory[1] == 6 * VALUE + 4
    halved = priced(two_and_six(), recompute=True, checkpoints=("matmul4",)).costs
    assert halved.memory == (VALUE, 2 * VALUE)
    assert halved.fixed_memory[1] < again.fixed_memory[1] - VALUE


def test_a_tied_weight_is_held_reduced_and_updated_on_both_ranks():
    net = Net()
    table = net.weight(WIDTH, WIDTH)
    h = net.dense(net.feed(-1, WIDTH), WIDTH, table, stage=0)
    found = priced(net.program(net.mean(net.dense(h, WIDTH, table, stage=1))))
    assert found.state_bytes == (3 * MATRIX, 3 * MATRIX)
    assert found.update[0] == found.update[1] > MATRIX / 1e10
    ((ranks, seconds),) = found.shared
    assert ranks == (0, 1) and seconds == pytest.approx(
        MATRIX / CPU.within_node.bytes_per_second, rel=0.2
    )
    assert found.costs.transfer[1, 0] == found.costs.transfer[0, 1]  # its gradient does not travel


def test_a_skip_goes_straight_to_its_user():
    net = Net()
    first = net.chain([WIDTH, WIDTH], {0: 0})
    last = net.op("add", net.dense(first, WIDTH, stage=1), first, stage=2)
    edges = priced(net.program(net.mean(last)), world_size=3).costs.transfer
    assert set(edges) == {(0, 1), (1, 2), (0, 2), (2, 1), (1, 0), (2, 0)}


def test_unknown_sizes_follow_the_ops():
    net, length = Net(), ASSUMED_SIZE
    h = net.op("matmul", net.feed(-1, -1, 8), net.weight(8, 32), shape=(-1, -1, 32))
    heads = net.op("transpose", h, shape=(-1, -1, 32), perm=(1, 0, 2))
    scores = net.op("matmul", h, h, shape=(-1, -1, -1), transpose_y=True)
    flat = net.op("reshape", h, shape=(-1, 32))
    back = net.op(
        "reshape", flat, net.op("shape64", h, shape=(3,), dtype="int64"), shape=(-1, -1, 32)
    )
    sizes = net.op("shape64", heads, shape=(3,), dtype="int64")
    asked = net.op("reshape", flat, sizes, shape=(-1, -1, -1))
    twice = net.op("concat", h, back, axis=1)
    graph = net.program(net.mean(twice))
    shapes = likely_shapes(graph, 6)
    assert shapes[heads] == shapes[asked] == (length, 6, 32)
    assert shapes[scores] == (6, length, length)
    assert shapes[flat] == shapes[f"{flat}@GRAD.0"] == (6 * length, 32)
    assert shapes[back] == (6, length, 32)
    assert shapes[twice] == (6, 2 * length, 32)


@pytest.mark.parametrize("recompute", [False, True])
def test_calibration_reproduces_what_was_measured(recompute):
    job = replace(JOB, schedule_mode="ZBH1", recompute=recompute)
    planner = planner_for(two_and_six(), job)
    measured = [
        {"F": 1.0, "B": 2.0, "W": 3.0, "update": 2.0},
        {"F": 4.0, "B": 5.0, "W": 6.0, "update": 6.0},
    ]
    timings = calibrated(planner.graph, planner.timings, planner.work, (0, 1, 2), measured)
    found = planner_for(planner.graph, job, timings).choose().estimate
    costs = found.costs
    assert (*costs.forward, *costs.backward, *costs.weight, *found.update) == pytest.approx(
        (1, 4, 2, 5, 3, 6, 2, 6), rel=0.002
    )


@pytest.fixture
def saved(tmp_path):
    """A job with a plan whose first layer was measured to be slower than all the rest."""
    graph, job = chain([64] * 9), replace(JOB, pipeline_degree=2)
    timings = planner_for(graph, job).timings
    planner = planner_for(graph, job, replace(timings, seconds=(1.0, *timings.seconds[1:])))
    (tmp_path / "plan.json").write_text(planner.to_save(planner.choose()).to_json())
    return graph, replace(job, plan=str(tmp_path / "plan.json")), tmp_path / "plan.json"


def test_a_saved_plan_brings_its_cuts_and_costs(saved):
    graph, job, _ = saved
    for world_size, mode in ((2, "1F1B"), (1, "1F1B"), (6, "auto")):
        plan = plan_for(graph, replace(job, schedule_mode=mode), world_size)
        assert [op.stage for op in plan.placed.ops[:3]] == [0, 1, 1]
        assert plan.costs.forward[0] > 1


def test_a_plan_for_something_else_is_refused(saved):
    graph, job, _ = saved
    with pytest.raises(TranspileError, match="made for another program"):
        plan_for(chain([64] * 8 + [32]), job)
    with pytest.raises(TranspileError, match="does not suit this job"):
        plan_for(graph, replace(job, pipeline_degree=4))
    with pytest.raises(TranspileError, match="for micro_batch_size=512, not 2"):
        plan_for(graph, replace(job, micro_batch_size=2))


def test_a_damaged_plan_is_refused(saved):
    graph, job, path = saved
    text = path.read_text()
    content = json.loads(text)
    damages = [
        text[:-20],
        "",
        "[]",
        "null",
        "[" * 10**5,
        json.dumps({**content, "cuts": [0, 2, 9]}),
    ]
    for damaged in damages:
        path.write_text(damaged)
        with pytest.raises(TranspileError, match="corrupt"):
            plan_for(graph, job)
    path.write_text(json.dumps({**content, "version": 2}))
    with pytest.raises(TranspileError, match="has version 2"):
        plan_for(graph, job)
    path.unlink()
    with pytest.raises(TranspileError, match="cannot be read"):
        plan_for(graph, job)


def contrastive():
    net = Net()
    h = net.chain([WIDTH] * 5, marks={0: 0, 2: 1})
    pairs = net.op("matmul", h, h, shape=(-1, -1), transpose_x=False, transpose_y=True)
    return net.program(net.mean(pairs))


def forecast_of(graph, world_size=None, **changes):
    planner = planner_for(graph, replace(JOB, **changes), world_size=world_size)
    return forecast(planner, planner.choose())


def test_whole_batch_keeps_every_micro_batch_and_stops_the_pipeline():
    plain, whole = (forecast_of(contrastive(), whole_batch=on) for on in (False, True))
    # Under 1F1B the first stage keeps two micro-batches of two values, and now all four.
    assert whole.peak_bytes[0] - plain.peak_bytes[0] == 2 * 2 * VALUE
    [pause] = [span for span in whole.spans if span.kind == "whole"]
    assert pause.end - pause.start == pytest.approx(whole.stages[1].whole_batch_seconds)
    assert max(span.end for span in whole.spans if span.kind == "F") == pause.start
    assert min(span.start for span in whole.spans if span.kind == "BW") == pytest.approx(pause.end)
    assert whole.step_seconds == pytest.approx(max(span.end for span in whole.spans))
    assert whole.step_seconds > plain.step_seconds + whole.stages[1].whole_batch_seconds / 2


def test_all_pairs_of_rows_cost_four_times_as_much_on_two_replicas():
    one, two = (forecast_of(contrastive(), world, whole_batch=True).stages[1] for world in (2, 4))
    assert two.whole_batch_seconds / one.whole_batch_seconds == pytest.approx(4, rel=0.1)


def test_whole_batch_costs_nothing_where_no_rows_mix():
    assert forecast_of(two_and_six(), whole_batch=False) == forecast_of(two_and_six())


def test_the_memory_limit_counts_what_whole_batch_keeps():
    limit = max(forecast_of(contrastive(), whole_batch=False).peak_bytes)
    plan_for(contrastive(), replace(JOB, memory_limit=limit, whole_batch=False))
    with pytest.raises(TranspileError, match="Nothing fits"):
        plan_for(contrastive(), replace(JOB, memory_limit=limit))
