"""Whichever cut the search takes, it is legal and keeps the marks."""

from itertools import pairwise, product

import pytest

from passes.errors import TranspileError
from passes.ir import EVERYWHERE, OPAQUE, Trait
from passes.settings import Settings
from tests.support.planner_graphs import Net, chain, planner_for


def placements(graph, stages=2, **settings):
    """For each cut that the planner may take, the forward op that makes each value."""
    planner = planner_for(graph, Settings(pipeline_degree=stages, **settings))
    return [
        {op.outputs[0]: op for op in planner.placed(cuts).ops if op.role == "forward"}
        for cuts in product(*planner.segments.ranges(stages))
        if all(a < b for a, b in pairwise(cuts))
    ]


def stages_of(found, *names):
    return {tuple(each[name].stage for name in names) for each in found}


def test_marks_are_kept_and_gaps_filled():
    found = placements(chain([8] * 9, marks={1: 0, 6: 3}), 4)
    assert len(found) == 10  # any three of the five places between the marks
    assert stages_of(found, "matmul1", "matmul6") == {(0, 3)}
    assert all({op.stage for op in each.values()} == {0, 1, 2, 3} for each in found)


def test_marks_may_come_in_any_order():
    net = Net()
    x = net.feed(-1, 8)
    late = net.dense(x, 8, stage=2)
    early = net.dense(x, 8, stage=0)
    free = net.dense(net.dense(early, 8), 8)
    found = placements(net.program(net.mean(net.op("add", late, free))), 3)
    assert stages_of(found, early, late) == {(0, 2)}
    assert stages_of(found, free) == {(1,), (2,)}


def test_marks_that_leave_no_room_or_flow_backwards_are_refused():
    with pytest.raises(TranspileError, match="marks leave too few"):
        placements(chain([8] * 9, marks={3: 0, 4: 2}), 3)
    with pytest.raises(TranspileError, match="only flow to later stages"):
        placements(chain([8] * 9, marks={3: 2, 6: 0}), 3)


def test_ops_on_weights_or_inputs_alone_stay_with_their_user():
    net = Net()
    table = net.weight(8, 8)
    turned, labels = net.op("transpose", table, perm=(1, 0)), net.op("reshape", net.feed(-1, 8))
    h = net.dense(net.dense(net.dense(net.feed(-1, 8), 8, table), 8), 8)
    logits = net.dense(h, 8, turned)
    error = net.op("subtract", logits, labels)
    found = placements(net.program(net.mean(error)))
    assert stages_of(found, turned, logits) == stages_of(found, labels, error) == {(0, 0), (1, 1)}


def test_a_mask_is_computed_wherever_it_is_used():
    net = Net()
    mask = net.op("triu", net.feed(-1, 8))
    h = net.chain([8, 8])
    marked = net.op("tanh", h, stage=EVERYWHERE)
    for _ in range(3):
        h = net.op("add", net.dense(net.op("add", h, marked), 8), mask)
    for each in placements(net.program(net.mean(h))):
        assert Trait.EVERYWHERE in each[mask].traits & each[marked].traits


def test_a_penalty_stays_with_its_weight():
    net = Net()
    weight = net.weight(8, 8)
    first = net.dense(net.feed(-1, 8), 8, weight)
    loss = net.mean(net.dense(net.dense(first, 8), 8))
    squares = net.op("square", weight)
    penalty = net.mean(squares)
    found = placements(net.program(net.op("add", loss, penalty)))
    assert stages_of(found, first, squares, penalty) == {(0, 0, 0)}


def test_no_cut_divides_the_users_of_changing_state():
    net = Net()
    mean = net.weight(8, kind="buffer")
    first = net.op("batch_norm_", net.chain([8, 8]), mean, writes=[mean])
    second = net.op("batch_norm_", net.dense(first, 8), mean, writes=[mean])
    found = placements(net.program(net.mean(net.dense(second, 8))))
    assert stages_of(found, first, second) == {(0, 0), (1, 1)}


def test_no_cut_crosses_a_tensor_array():
    net = Net()
    array = net.op("array_write", net.chain([8, 8]), dtype=OPAQUE)
    read = net.op("array_read", array, shape=(-1, 8))
    found = placements(net.program(net.mean(net.dense(read, 8))))
    assert stages_of(found, array, read) == {(0, 0), (1, 1)}


def test_the_loss_weight_is_never_later_than_the_loss():
    net = Net()
    h = net.chain([8, 8, 8])
    loss = net.mean(h)
    weight = net.mean(net.op("abs", h))
    assert stages_of(placements(net.program(loss), loss_weight=weight), loss, weight) == {(1, 1)}
