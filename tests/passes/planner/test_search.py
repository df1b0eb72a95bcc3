import random
from dataclasses import replace
from itertools import combinations

import pytest

from passes.errors import TranspileError
from passes.planner.prefix_sums import PrefixSums
from passes.schedules.simulator import peak_memory
from passes.settings import Settings
from tests.support.planner_graphs import Net, chain, plan_for, planner_for, random_graph

LAYOUTS = [  # ranks, chunks, schedule, ops
    (2, 1, "1F1B", 30),
    (3, 1, "1F1B", 36),
    (4, 1, "1F1B", 22),
    (4, 1, "ZBH1", 20),
    (2, 2, "ZBV", 20),
    (2, 2, "VPP", 20),
    (5, 1, "F-then-B", 17),
]


def settings(ranks=2, **others):
    defaults = {"accumulate_steps": 4, "micro_batch_size": 64}
    return Settings(pipeline_degree=ranks, **{**defaults, **others})


def first_layers(graph, job):
    """The index of the first op of each stage but the first."""
    stages = [op.stage for op in plan_for(graph, job).placed.ops if op.role == "forward"]
    return [stages.index(stage) for stage in range(1, max(stages) + 1)]


def against_all_cuts(seed):
    """The planner's step over the best possible, without a memory limit and with a tight one."""
    ranks, chunks, mode, ops = LAYOUTS[seed % len(LAYOUTS)]
    job = settings(ranks, chunks=chunks, schedule_mode=mode, accumulate_steps=4 + seed % 5)
    graph = random_graph(seed, ops)
    planner = planner_for(graph, job)
    found = planner.choose()
    every = (
        planner.priced((0, *cuts, ops), found.schedule)
        for cuts in combinations(range(1, ops), ranks * chunks - 1)
    )
    results = sorted((choice.peak_bytes, choice.seconds) for choice in every)
    limit = results[len(results) // 20][0]
    limited = planner_for(graph, replace(job, memory_limit=limit)).choose()
    assert limited.peak_bytes <= limit
    return (
        found.seconds / min(seconds for _, seconds in results),
        limited.seconds / min(seconds for peak, seconds in results if peak <= limit),
    )


@pytest.mark.parametrize("seed", range(14))
def test_within_two_percent_of_exhaustive_search(seed):
    assert max(against_all_cuts(seed)) <= 1.02


def test_equal_layers_are_dealt_out_equally():
    cuts = first_layers(chain([512] * 161), settings(8, accumulate_steps=64))
    assert cuts == pytest.approx(range(20, 160, 20), abs=1)


def test_a_heavy_layer_gets_a_rank_of_its_own():
    assert first_layers(chain([1024, 2048, 256, 256, 256, 256]), settings()) == [1]


def test_the_cut_avoids_wide_values():
    net = Net()
    h = net.dense(net.chain([256, 256]), 256)
    wide = net.op("tile", h, shape=(-1, 16384))
    h = net.dense(net.dense(net.op("slice", wide, shape=(-1, 256)), 256), 256)
    assert first_layers(net.program(net.mean(h)), settings(whole_batch=False)) in ([2], [4])


def tied_ends():
    net = Net()
    table = net.weight(2048, 2048)
    h = net.dense(net.feed(-1, 2048), 2048, table)
    for width in (2048, 2048, 2048, 2048):
        h = net.dense(h, width)
    return net.program(net.mean(net.dense(h, 2048, table)))


def test_auto_folds_the_pipeline_to_keep_a_tied_weight_on_one_rank():
    plan = plan_for(tied_ends(), settings(schedule_mode="auto", micro_batch_size=8))
    assert plan.schedule.placement == (0, 1, 1, 0)
    assert (plan.layout.stages, plan.layout.degree) == (4, 2)


@pytest.mark.parametrize("mode", ["1F1B", "ZBV", "auto"])
def test_a_world_of_one_cuts_as_the_ranks_would(mode):
    graph, job = random_graph(3, 40), settings(3, schedule_mode=mode)
    alone = plan_for(graph, job, world_size=1)
    assert alone.placed.ops == plan_for(graph, job).placed.ops
    assert set(alone.schedule.placement) == {0}


def test_recompute_under_auto_has_no_weight_tasks():
    plan = plan_for(chain([256] * 9), settings(schedule_mode="auto", recompute=True))
    assert {task.kind for tasks in plan.schedule.ranks for task in tasks} == {"F", "BW"}


def test_a_memory_limit_moves_layers_off_the_first_rank():
    graph, job = chain([64] * 41), settings(micro_batch_size=4096)
    free = plan_for(graph, job)
    limit = 0.8 * max(peak_memory(free.schedule, free.costs))
    assert first_layers(graph, replace(job, memory_limit=limit))[0] < first_layers(graph, job)[0]


def test_auto_fits_where_1f1b_does_not():
    graph = chain([64] * 9, marks={0: 0, 4: 1})
    job = settings(micro_batch_size=4096, memory_limit=9.5 * 2**20)
    with pytest.raises(TranspileError, match=r'as it is marked(?s:.*)schedule_mode "auto"'):
        plan_for(graph, job)
    plan = plan_for(graph, replace(job, schedule_mode="auto"))
    assert max(peak_memory(plan.schedule, plan.costs)) <= job.memory_limit


def test_the_error_names_only_remedies_that_fit():
    graph = chain([64] * 41)
    job = settings(4, micro_batch_size=4096, schedule_mode="F-then-B", memory_limit=30 * 2**20)
    with pytest.raises(TranspileError, match="Nothing fits memory_limit=31457280") as error:
        plan_for(graph, job)
    remedies = {
        "strategy.recompute": {"recompute": True},
        "micro_batch_size=2048, accumulate_steps=8": {"micro_batch_size": 2048},
        "pipeline_degree=8": {"pipeline_degree": 8},
    }
    # All forward passes come first, so smaller micro-batches leave as much to keep.
    assert "micro_batch_size" not in str(error.value)
    for words, changes in remedies.items():
        assert (words in str(error.value)) == ("micro_batch_size" not in changes)
        assert plan_for(graph, replace(job, **changes))
    with pytest.raises(TranspileError, match="micro_batch_size=2048, accumulate_steps=8"):
        plan_for(graph, replace(job, schedule_mode="1F1B", memory_limit=16 * 2**20))
    with pytest.raises(TranspileError, match="No one change is enough"):
        plan_for(graph, replace(job, memory_limit=1000))


def test_too_many_stages_are_refused():
    with pytest.raises(TranspileError, match="cannot be cut into 8 stages: it has only 4 parts"):
        plan_for(chain([8] * 4), settings(8))
    with pytest.raises(TranspileError, match="past the limit"):
        plan_for(chain([8] * 4), settings(10**9))


def test_a_tally_counts_each_thing_once():
    rng = random.Random(0)
    uses = {str(i): set(rng.sample(range(70), rng.randint(1, 4))) for i in range(60)}
    sizes = {name: rng.randint(1, 99) for name in uses}
    tally = PrefixSums(70, uses, sizes)
    for start, end in combinations(range(71), 2):
        used = [name for name in uses if uses[name].intersection(range(start, end))]
        assert tally.within(start, end) == sum(sizes[name] for name in used)
