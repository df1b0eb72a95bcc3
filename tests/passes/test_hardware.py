"""Links, against figures worked out by hand, and users' files of rates."""

import json
import re
from dataclasses import asdict, replace
from pathlib import Path

import pytest

from passes.errors import TranspileError
from passes.hardware import CPU, H100, Interconnect
from passes.settings import Settings
from tests.support.planner_graphs import chain, planner_for

SIZE = 8e9
PLAIN = replace(
    H100, ranks_per_node=4, within_node=Interconnect(0, 4e9), between_nodes=Interconnect(0, 1e9)
)


def test_a_transfer_takes_the_link_between_its_ranks():
    assert [PLAIN.transfer(SIZE, *pair) for pair in ((0, 3), (3, 4), (7, 4))] == [2, 8, 2]


@pytest.mark.parametrize(
    ("ranks", "seconds"),
    [
        ([5], 0),
        ([0, 1], 2),
        (range(4), 3),
        ([0, 4], 8),
        ([0, 2, 4, 6], 6),  # two links out of each node
        ([0, 1, 2, 4], 12),  # but only one out of the second
        (range(8), 3.5),
    ],
)
def test_an_allreduce_is_as_fast_as_its_narrowest_place(ranks, seconds):
    assert PLAIN.all_reduce(SIZE, ranks) == seconds


def test_each_hop_of_a_ring_has_its_latency():
    slow = replace(PLAIN, within_node=Interconnect(1, 1e16), between_nodes=Interconnect(10, 1e16))
    assert slow.all_reduce(8, range(4)) == pytest.approx(2 * 3)
    assert slow.all_reduce(8, range(8)) == pytest.approx(2 * (2 * 10 + 5))


def test_a_plan_pays_for_the_edges_and_rings_that_leave_a_node():
    graph, value, matrix = chain([64] * 5, {0: 0, 1: 1, 2: 2, 3: 3}), 64 * 4, 64 * 64 * 4
    job = Settings(hardware=replace(PLAIN, ranks_per_node=2))
    found = planner_for(graph, job, world_size=8).choose().estimate
    edges = [found.costs.message(stage, stage + 1) for stage in range(3)]
    assert edges == pytest.approx([value / 4e9, value / 1e9, value / 4e9])
    assert found.sent_bytes == (value, 2 * value, 2 * value, value)
    assert found.reduce[0] == pytest.approx(matrix / 1e9)
    for option, factor in (("sharding", 1), ("fp16_allreduce", 0.5), ("localsgd", 0)):
        other = planner_for(graph, replace(job, **{option: True}), world_size=8).choose()
        assert other.estimate.reduce[0] == pytest.approx(factor * matrix / 1e9)


def test_the_default_is_the_nearest_to_the_device():
    assert Settings().on_device(True, False).rates is CPU
    assert Settings().on_device(False, False).rates is H100
    assert Settings.from_keywords({"hardware": "cpu"}).on_device(False, True).rates is CPU
    assert Settings.from_keywords({"hardware": "H100"}).on_device(True, False).rates is H100


@pytest.fixture
def read(tmp_path):
    def from_file(text, encoding="utf-8"):
        (tmp_path / "rates.json").write_text(text, encoding, newline="\r\n")
        return Settings.from_keywords({"hardware": tmp_path / "rates.json"}).rates

    return from_file


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_manuals_file_is_the_built_in_model(encoding, read):
    page = (Path(__file__).parents[2] / "docs/planning.md").read_text()
    assert read(re.search(r"```json\n(.*?)```", page, re.DOTALL)[1], encoding) == H100


def edited(**changes):
    return json.dumps({k: v for k, v in (asdict(H100) | changes).items() if v is not ...})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (edited(launch_seconds=...), "there is no launch_seconds"),
        (edited(launch_seconds=..., lanch_seconds=0), "'lanch_seconds'.*mean launch_seconds"),
        (edited(zzz=1), "'zzz' is not a field. There are: kind"),
        (edited(within_node={"latency_seconds": 0}), "no within_node.bytes_per_second"),
        (edited(within_node=3), "within_node is 3, but must be an object with latency_seconds"),
        (edited(flops_per_second={"bfloat": 1}), "mean flops_per_second.bfloat16"),
        (edited(memory_bytes=80), "memory_bytes is 80, but must be a number of bytes from"),
        (edited(memory_bytes="80e9"), "memory_bytes is '80e9'"),
        (edited(launch_seconds=5), "launch_seconds is 5, but must be a number of seconds"),
        (edited(launch_seconds=float("nan")), "launch_seconds is nan"),
        (edited(launch_seconds=None), "launch_seconds is None"),
        (edited(attention_efficiency=True), "attention_efficiency is True"),
        (edited(ranks_per_node=0), "ranks_per_node is 0"),
        (edited(kind="gpu"), 'must be "cpu" or "accelerator"'),
        ('{"kind": "cpu", "kind": "cpu"}', "'kind' is given 2 times"),
        ("[]", "must be an object with kind"),
        ('{"kind": "cpu",}', "is not JSON.*line 1"),
        ("", "is not JSON"),
        ("[" * 10**5, "is not JSON"),
    ],
    ids=lambda text: text[-30:],
)
def test_a_fault_in_a_file_is_named(text, message, read):
    with pytest.raises(TranspileError, match=rf"rates\.json.*{message}"):
        read(text)


@pytest.mark.parametrize("given", ["a100", "", 3, "."])
def test_other_names_get_the_choices(given):
    with pytest.raises(TranspileError, match=r'hardware is .*"cpu", "h100" or the path'):
        Settings.from_keywords({"hardware": given})
