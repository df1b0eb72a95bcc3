import contextlib
import statistics
import subprocess
import sys
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from passes.errors import TranspileError
from passes.schedules.costs import Costs
from passes.schedules.modes import MODES, build_schedule
from tests.support import schedule_oracle as oracle
from tools.schedule_benchmark import SETTINGS, costs_of, measure


@settings(max_examples=80, deadline=None, derandomize=True)
@given(st.integers(1, 4), st.integers(1, 3), st.integers(1, 8), st.floats(0, 15), st.data())
def test_fits_and_never_loses_to_a_fixed_schedule(ranks, chunks, micro_batches, spare, data):
    costs = data.draw(oracle.uneven_costs(ranks, ranks * chunks))
    limit = max(oracle.peak_memory(build_schedule("1F1B", ranks, 1, chunks), costs)) + spare
    found = build_schedule("auto", ranks, micro_batches, chunks, costs, limit)
    oracle.assert_complete(found, micro_batches)
    assert max(oracle.peak_memory(found, costs)) <= limit + 1e-8
    makespan = oracle.makespan(found, costs)
    for mode in MODES[:-1]:
        with contextlib.suppress(TranspileError):
            fixed = build_schedule(mode, ranks, micro_batches, chunks, costs, limit)
            assert makespan <= oracle.makespan(fixed, costs) + 1e-8


@settings(max_examples=30, deadline=None, derandomize=True)
@given(st.permutations([0, 0, 0, 1, 2, 2]), oracle.uneven_costs(3, 6), st.booleans())
def test_keeps_a_given_placement(where, costs, blocking):
    found = build_schedule("auto", 3, 5, costs=replace(costs, blocking=blocking), placement=where)
    assert found.placement == tuple(where)
    oracle.assert_complete(found, 5)
    assert oracle.makespan(found, costs) >= 0


@pytest.mark.parametrize("chunks", [1, 2, 3])
def test_the_default_limit_is_the_peak_of_1f1b(chunks):
    costs = Costs.uniform(4 * chunks, latency=0.2)
    found = build_schedule("auto", 4, 8, chunks, costs)
    assert max(oracle.peak_memory(found, costs)) == 4 * chunks


def test_twice_the_memory_removes_all_idle_time_but_the_start():
    found = build_schedule("auto", 4, 12, memory_limit=8, costs=Costs.uniform(4, 1, 1.5, 1))
    assert oracle.makespan(found, Costs.uniform(4, 1, 1.5, 1)) == 12 * 3.5 + 3


def test_another_process_finds_the_same_schedule():
    call = "build_schedule('auto', 3, 7, 3, Costs.uniform(9, 1, 1.3, 0.6, latency=0.1))"
    code = f"from passes.schedules.modes import Costs, build_schedule; print({call})"
    output = subprocess.check_output([sys.executable, "-c", code], text=True)
    here = build_schedule("auto", 3, 7, 3, Costs.uniform(9, 1, 1.3, 0.6, latency=0.1))
    assert output.strip() == str(here)


def test_beats_the_best_peer_on_the_smallest_setting():
    setting, costs = SETTINGS[0], costs_of(SETTINGS[0], 2)
    found = build_schedule("auto", 8, setting["micro_batches"], 2, costs, memory_limit=8)
    assert oracle.makespan(found, costs) < min(setting["makespan"].values())
    assert max(oracle.peak_memory(found, costs)) <= 8 + 1e-8


@pytest.mark.slow
@pytest.mark.parametrize(("chunks", "worst", "mean"), [(2, 1.0, 1.0), (3, 0.82, 0.75)])
def test_idles_less_than_the_best_peer_on_every_setting(chunks, worst, mean):
    ratios = [measure(setting, chunks).idle_ratio for setting in SETTINGS]
    assert max(ratios) < worst
    assert statistics.mean(ratios) < mean
