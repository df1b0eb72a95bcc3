"""`dump`, `check` and `plan` on a script that calls `parallelize`."""

import re

import pytest

SCRIPT = """
import sys
import paddle
import transpiler
from tests.support.layers import LanguageModel, sgd, tokens

paddle.disable_static()
with paddle.LazyGuard():
    model = LanguageModel(blocks=8)
optimizer, options = sgd(model), dict(pipeline_degree=2)
exec(" ".join(sys.argv[1:]))
transpiler.parallelize(model, optimizer, tokens(0), accumulate_steps=4, **options)
raise SystemExit("The script went on after parallelize.")
"""


@pytest.fixture
def job(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    return tmp_path / "train.py", "--world-size", 2


def test_a_plan_prints_cuts_that_give_its_stages(cli, job):
    (cuts,) = re.findall(r'cuts=\["blocks\.[\w.]+"\]', cli("plan", *job).stdout)
    planned, pasted = (
        cli.json("plan", *job),
        cli.json("plan", *job, given=f"options = dict({cuts})"),
    )
    for key in ("parameters", "ops", "begins"):
        assert [each[key] for each in pasted["stages"]] == [each[key] for each in planned["stages"]]
    assert f" in {planned['cuts'][0]}" in planned["stages"][1]["begins"]


def test_a_dump_is_filtered_and_folded(cli, job):
    one = ("--section", "f", "--stage", 1)
    cut = "options = dict(cuts=['blocks.4'])"
    (rank,) = cli.json("dump", *job, *one, given=cut)["ranks"]
    assert not rank["startup"] and {(op["section"], op["stage"]) for op in rank["main"]} == {
        ("F", 1)
    }
    assert {op["sublayer"] for op in rank["main"] if op["type"] == "softmax"} == {
        f"blocks.{number}" for number in range(4, 8)
    }
    text = cli("dump", *job, *one, "--fold", "--", cut).stdout
    assert text.count("= softmax(") == 1 and "3 more times, in blocks.5, blocks.6, blocks.7" in text
    assert re.search(r"layers.py:\d+ in blocks.4.qkv", text)
    assert "stage 1 F" in cli.refusal("dump", *job, "--stage", 5)


def test_a_pipeline_for_inference_is_checked_and_lowered(cli, job):
    assert "Verified 2 ranks" in cli("check", *job, "--", "optimizer = None").stdout
    shown = cli("dump", *job, "--format", "pir", "--stage", 0, "--", "optimizer = None").stdout
    assert "pd_op.softmax" in shown and "_grad" not in shown.replace("stop_gradient", "")


def test_a_plan_and_a_dump_say_what_tensor_ranks_split(cli, job):
    given = "from tests.support.blocks import Model; model = Model(keys=1); optimizer = sgd(model);"
    split = given + "options = dict(tensor_degree=2)"
    text = cli("plan", *job, "--", split).stdout
    assert "blocks.0.down.weight: split on axis 0" in text
    assert re.search(r"blocks.\*.qkv.\*.weight \(2\): whole, since it is too small", text)
    dump = cli.json("dump", *job, given=split)
    assert {"id": 0, "ranks": [0, 1]} in dump["rings"]
    assert dump["tensor"]["splits"]["table.weight"] == {"axis": 0, "segments": [19]}
    shown = cli("dump", *job, "--section", "F", "--", split).stdout
    assert "ring_id=0" in shown and ",24/2]" in shown
    assert "2 tensor ranks" in cli("check", *job, "--", split).stdout


def test_a_plan_prices_the_parts_and_their_traffic(cli, job):
    def planned(width, degree):
        model = f"model = LanguageModel(1, {width}); optimizer = sgd(model);"
        options = f"options = dict(tensor_degree={degree}, micro_batch_size=8)"
        return cli.json("plan", job[0], "--world-size", degree, given=model + options)

    whole, parts = planned(1024, 1), planned(1024, 2)
    assert 0.5 < parts["step_seconds"] / whole["step_seconds"] < 0.7
    assert 0.5 <= parts["peak_bytes"][0] / whole["peak_bytes"][0] < 0.7
    assert planned(8, 2)["step_seconds"] > planned(8, 1)["step_seconds"]


def test_replicas_for_inference_have_a_ring_to_start_from_the_same_weights(cli, job):
    dump = cli.json("dump", job[0], "--world-size", 4, given="optimizer = None")
    startup = dump["ranks"][0]["startup"]
    used = {op["attrs"]["ring_id"] for op in startup if op["type"] == "broadcast"}
    assert 2 in used and used <= {ring["id"] for ring in dump["rings"]}
    assert startup[-1]["type"] == "c_sync_comm_stream"


def test_a_plan_and_a_dump_show_each_region_with_its_cause(cli, job):
    given = "options['eager'] = ['blocks.2']; "
    given += "options['loss'] = lambda model, batch: (x := model(**batch)[0]) * float(x)"
    listed, tail = cli.json("plan", *job, given=given)["eager"]
    assert (listed["sublayer"], listed["pipelined"]) == ("blocks.2", True)
    assert "blocks.2.qkv.weight" in listed["weights"] and "layers.py:" in listed["source"]
    assert (tail["weights"], tail["pipelined"]) == ([], False)
    text = cli("plan", *job, "--", given).stdout
    assert re.search(r"Eager region at \S+:\d+, with 0 weights, once .*: This needs a tensor", text)
    assert "Verified 2 ranks" in cli("check", *job, "--run", "--", given).stdout
    for form in ("text", "json", "dot", "ir", "pir"):
        assert "eager_region" in cli("dump", *job, "--format", form, "--", given).stdout
    assert "`eager` lists blocks.2" in " ".join(cli("dump", *job, "--", given).stdout.split())
    assert "eager region" in cli.refusal("plan", *job, "--profile", "--", given)


def test_a_region_is_priced(cli, job):
    def totals(given):
        stages = cli.json("plan", *job, given=given)["stages"]
        return sum(each["bytes"] for each in stages), sum(each["seconds"] for each in stages)

    wide = "model = LanguageModel(2, width=512); optimizer = sgd(model);"
    wide += "options['micro_batch_size'] = 64;"
    traced, eager = totals(wide), totals(wide + "options['eager'] = ['blocks.0', 'blocks.1']")
    assert 0.5 < eager[0] / traced[0] < 2 and eager[1] > traced[1]
