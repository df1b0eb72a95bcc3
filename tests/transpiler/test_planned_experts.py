"""What the planner expects of a mixture of experts."""

import functools
from dataclasses import replace

import paddle
import pytest

import transpiler
from passes.hardware import H100
from passes.mesh import Mesh
from passes.planner.choose import Planner
from passes.planner.forecast import forecast
from passes.planner.layouts import LayoutSearch
from tests.support.blocks import WIDTH, text
from tests.support.layers import adam, built
from tests.support.mixtures import INNER, MixtureModel, Stacked, over_the_hit
from transpiler.runtime.pipeline import Pipeline

ROWS, TOKENS, TOP = 4096, 5, 2


@functools.cache
def traced(count):
    paddle.disable_static()
    make = functools.partial(MixtureModel, 1, loop=over_the_hit, experts=Stacked, count=count)
    trainer = transpiler.parallelize(*built(make, adam), text(0), micro_batch_size=ROWS)
    return Pipeline.find(trainer).compiled.plan


def stage(count, degree=1):
    plan = traced(count)
    graph = replace(plan.placed, marks=frozenset())
    planner = Planner(graph, replace(plan.settings, expert_degree=degree), Mesh(data=4))
    return forecast(planner, planner.choose()).stages[0]


def test_the_graph_and_the_time_follow_the_active_experts():
    assert stage(8).ops == stage(4).ops
    assert stage(8).seconds == pytest.approx(stage(4).seconds, 0.15)


def test_a_replica_has_its_share_of_the_experts_and_sends_the_other_rows():
    weights = 4 * (3 * WIDTH * INNER + 2 * INNER) * 4
    assert stage(4).bytes - stage(4, 4).bytes == pytest.approx(0.75 * 4 * weights, 0.01)
    assert stage(4).all_to_all_bytes == 0
    rows = ROWS * TOKENS * TOP  # there and back, in both passes, with their gates and numbers
    assert stage(4, 4).all_to_all_bytes == pytest.approx(0.75 * rows * 4 * WIDTH * 4, 0.1)


def test_the_search_tries_each_degree_that_divides():
    plan = traced(4)
    search = LayoutSearch(plan.placed, replace(plan.settings, hardware=H100), 6, 12)
    assert {each.expert_degree for each in search.candidates} == {1, 2}
