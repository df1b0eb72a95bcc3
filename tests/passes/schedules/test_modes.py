import math

import pytest

from passes.errors import TranspileError
from passes.schedules.costs import Costs
from passes.schedules.modes import MODES, build_schedule, canonical_mode, check_size, placement
from passes.schedules.simulator import simulate
from tests.support import schedule_oracle as oracle


@pytest.mark.parametrize("mode", MODES[:-1])
@pytest.mark.parametrize("ranks", [1, 2, 3, 5])
def test_fixed_schedules_complete_at_any_size(mode, ranks):
    for chunks in [2] if mode == "ZBV" and ranks > 1 else [1, 2, 3]:
        for micro_batches in range(1, 2 * ranks + 4):
            schedule = build_schedule(mode, ranks, micro_batches, chunks)
            assert schedule.placement == placement(mode, ranks, chunks)
            oracle.assert_complete(schedule, micro_batches)
            assert (schedule.ranks[0][-1].kind == "W") == mode.startswith("ZB")
            assert oracle.makespan(schedule, Costs.uniform(ranks * chunks)) > 0


def test_1f1b_is_the_textbook_order():
    orders = build_schedule("1F1B", 2, 3).ranks
    assert [" ".join(f"{kind}{batch}" for kind, _, batch in order) for order in orders] == [
        "F0 F1 BW0 F2 BW1 BW2",
        "F0 BW0 F1 BW1 F2 BW2",
    ]


@pytest.mark.parametrize(
    ("mode", "chunks", "idle"),
    [("F-then-B", 1, 9), ("1F1B", 1, 9), ("VPP", 2, 4.5), ("ZBH1", 1, 3), ("ZBV", 2, 1.5)],
)
@pytest.mark.parametrize("micro_batches", [8, 9, 11])
def test_idle_time_follows_the_published_formulas(mode, chunks, idle, micro_batches):
    costs = Costs.uniform(4 * chunks, 1 / chunks, 1 / chunks, 1 / chunks)
    schedule = build_schedule(mode, 4, micro_batches, chunks)
    assert simulate(schedule, costs).makespan == 3 * micro_batches + idle


@pytest.mark.parametrize("mode", MODES)
def test_one_rank_holds_one_micro_batch(mode):
    schedule = build_schedule(mode, 1, 4, chunks=5)
    assert oracle.peak_memory(schedule, Costs.uniform(5)) == [20 if mode == "F-then-B" else 5]


def test_names_and_placements():
    names = ["1f1b", "FThenB", "f-THEN-b", "zbvpp", "AUTO"]
    assert list(map(canonical_mode, names)) == ["1F1B", "F-then-B", "F-then-B", "ZBV", "auto"]
    assert placement("VPP", 3, 2) == (0, 1, 2, 0, 1, 2)
    assert placement("ZBV", 3, 2) == (0, 1, 2, 2, 1, 0)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"mode": "2F2B"}, "Unknown schedule '2F2B'.*1F1B"),
        ({"ranks": 0}, "ranks must be at least 1"),
        ({"micro_batches": 0}, "micro-batches must be at least 1"),
        ({"chunks": -1}, "chunks must be at least 1"),
        ({"ranks": 10**12}, "past the limit"),
        ({"micro_batches": 10**12}, "past the limit"),
        ({"mode": "ZBV", "chunks": 3}, "2 chunks on each rank"),
        ({"memory_limit": 1.5}, "1F1B needs 2 "),
        ({"memory_limit": math.nan}, "finite"),
        ({"mode": "auto", "memory_limit": 0.9}, "one micro-batch at a time needs 1"),
        ({"costs": Costs.uniform(3)}, "3 stages"),
        ({"placement": (0, 0)}, "each of 2 ranks"),
        ({"placement": (1, 0)}, "Use that placement"),
    ],
)
def test_refusals(change, message):
    with pytest.raises(TranspileError, match=message):
        build_schedule(**{"mode": "1F1B", "ranks": 2, "micro_batches": 4, **change})


def test_the_size_limit_is_where_the_docs_say():
    check_size(64, 8, 1024)
    with pytest.raises(TranspileError, match="524,288"):
        check_size(64, 8, 1025)


@pytest.mark.parametrize("name", ["forward", "backward", "weight", "weight_memory", "latency"])
@pytest.mark.parametrize("value", [-1.0, math.inf, math.nan, 1e308])
def test_bad_costs_are_refused_by_name(name, value):
    with pytest.raises(TranspileError, match=f"^{name} is"):
        Costs.uniform(2, **{name: value})


def test_inconsistent_costs_are_refused():
    with pytest.raises(TranspileError, match="more than the whole"):
        Costs.uniform(2, memory=1, weight_memory=2)
    with pytest.raises(TranspileError, match="2 forward costs but 1 backward"):
        Costs((1, 1), (1,), (1, 1), (1, 1), (1, 1))
