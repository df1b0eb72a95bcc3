"""Random graphs, placements, layouts, schedules and micro-batch counts."""

import json

import numpy as np
import pytest
from hypothesis import HealthCheck, assume, given, seed, settings
from hypothesis import strategies as st

from passes.errors import TranspileError
from tests.support.harness import assert_matches, train
from tests.support.jobs import run_ok, slow
from tests.support.programs import compile_case
from tests.support.random_graphs import case_of, recipes

pytestmark = pytest.mark.filterwarnings("ignore:The value .* is not found in program")


def examples(count):
    return settings(
        max_examples=count, deadline=None, database=None, suppress_health_check=list(HealthCheck)
    )


@pytest.mark.parametrize(
    ("count", "tensor", "context"),
    [(20, 1, 1), (10, 2, 1), (10, 1, 2), slow(300, 1, 1), slow(100, 2, 1), slow(100, 2, 2)],
)
def test_each_one_verifies(count, tensor, context):
    @seed(count)
    @examples(count)
    @given(recipes(st.tuples(st.integers(1, 4), st.integers(1, 3)), False, tensor, context))
    def verifies(recipe):
        try:
            summary = compile_case(case_of(recipe)).summary
        except TranspileError as error:
            assume("with or without a pipeline" not in str(error))  # Paddle fails on some loops
            raise
        assert summary.ranks == recipe["ranks"] * recipe["replicas"] * tensor * context
        assert summary.transfers >= (recipe["ranks"] - 1) * recipe["micro_batches"]

    verifies()


def sample(world_size, count, tensor=1, context=1):
    """Hypothesis starts with its simplest examples, so this keeps the later ones."""
    rest = world_size // (tensor * context)
    layouts = [(n, rest // n) for n in range(rest, 0, -1) if rest % n == 0]
    drawn = []

    @seed(count)
    @examples(5 * count)
    @given(recipes(st.sampled_from(layouts), True, tensor, context))
    def draw(recipe):
        drawn.append(recipe)

    draw()
    return drawn[4::5]


@pytest.mark.parametrize(
    ("world_size", "count", "tensor", "context"),
    [
        *[(2, 6, 1, 1), (4, 6, 1, 1), *(slow(n, 40, 1, 1) for n in (2, 3, 4))],
        *[slow(2, 40, 2, 1), slow(4, 30, 2, 1), slow(4, 30, 1, 2), slow(4, 30, 2, 2)],
    ],
)
def test_a_sample_trains_as_one_process(world_size, count, tensor, context, tmp_path):
    drawn = sample(world_size, count, tensor, context)
    assert len(drawn) == count
    (tmp_path / "recipes.json").write_text(json.dumps(drawn))
    run_ok(["-m", "tests.support.random_graphs", tmp_path], world_size, tmp_path, timeout=600)
    for index, recipe in enumerate(drawn):
        print(json.dumps(recipe))
        results = [dict(np.load(tmp_path / f"{index}.{rank}.npz")) for rank in range(world_size)]
        assert_matches(case_of(recipe), results)


@pytest.mark.slow
def test_graphs_of_any_ops_on_two_tensor_ranks(tmp_path):
    run_ok(["-m", "tests.support.verdicts", 60], 2, tmp_path, timeout=400)


@pytest.mark.parametrize("kind", ["branch", "loop"])
def test_control_flow_may_read_what_an_earlier_stage_uses_later(kind):
    recipe = sample(1, 1)[0] | {"schedule": "VPP", "chunks": 2, "marked": True, "strategies": []}
    recipe["stages"] = [[], [(kind, "own", 0, 0), ("dense", "none", 1, 1)]]
    recipe["terms"] = [("classes", 0)]
    case = case_of(recipe)
    assert_matches(case, [train(case, rank=0)])


def test_a_mean_counts_by_its_own_mask_where_an_equal_one_is_on_a_later_stage():
    recipe = sample(1, 1)[0] | {"schedule": "VPP", "chunks": 2, "marked": True, "strategies": []}
    case = case_of(recipe | {"stages": [[], []], "terms": [("selected", 0), ("selected", 1)]})
    assert_matches(case, [train(case, rank=0)])
