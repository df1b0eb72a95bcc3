import json
from pathlib import Path

import paddle
import pytest

DATA = Path(__file__).with_name("data")


def updated(rank, optimizer):
    return {op["outputs"][0] for op in rank["main"] if op["type"] == optimizer}


@pytest.fixture(params=["forward", "minimized"])
def saved(request, tmp_path):
    with paddle.pir_utils.IrGuard(), paddle.utils.unique_name.guard():
        with paddle.static.program_guard(main := paddle.static.Program(), paddle.static.Program()):
            hidden = paddle.tanh(paddle.nn.Linear(8, 8)(paddle.static.data("x", [-1, 8])))
            loss = paddle.nn.Linear(8, 8)(hidden).square().mean()
            if request.param == "minimized":
                paddle.optimizer.Adam().minimize(loss)
        paddle.save(main, str(tmp_path / "model.json"))
    return tmp_path / "model.json"


def test_a_pir_program_takes_its_settings_from_options(cli, saved):
    options = "--world-size 2 --loss mean_0.tmp_0 --micro-batches 3 --optimizer sgd"
    for rank in cli.json("dump", saved, *options.split())["ranks"]:
        assert updated(rank, "sgd_") == {f"linear_{i}.{p}_0" for i in "01" for p in "wb"}
        assert not updated(rank, "adam_")
        assert [task["kind"] for task in rank["order"]].count("F") == 3
        assert "broadcast" in [op["type"] for op in rank["startup"]]


def test_a_pir_program_with_no_marks_is_cut_by_the_planner(cli, saved):
    options = "--world-size 2 --loss mean_0.tmp_0 --micro-batches 8 --pipeline-degree 2"
    first, second = cli.json("dump", saved, *options.split())["ranks"]
    assert "linear_0.w_0" in updated(first, "adamw_") - updated(second, "adamw_")
    assert (first["stages"], second["stages"]) == ([0], [1])


def test_chunk_ids_in_a_pir_program_are_stage_marks(cli, saved):
    content = json.loads(saved.read_text())
    ops = content["program"]["regions"][0]["blocks"][0]["ops"]
    for stage, op in enumerate(op for op in ops if op["#"] == "1.matmul"):
        op["A"].append({"N": "chunk_id", "AT": {"#": "0.a_i32", "D": stage}})
    saved.write_text(json.dumps(content))
    ranks = cli.json("dump", saved, "--world-size", 2, "--loss", "mean_0.tmp_0")["ranks"]
    assert "linear_1.w_0" in updated(ranks[1], "adamw_") - updated(ranks[0], "adamw_")


def test_a_2x_program_keeps_its_marks_and_loses_its_optimizer(cli):
    options = "--world-size 2 --loss mean_0.tmp_0 --micro-batches 2 --schedule F-then-B"
    first, second = cli.json("dump", DATA / "training.pdmodel", *options.split())["ranks"]
    assert updated(first, "adamw_") == {"linear_0.w_0", "linear_0.b_0"}
    assert updated(second, "adamw_") == {"fc_0.w_0", "fc_0.b_0"}
    assert not updated(first, "momentum_")
    computed = [task["kind"] for task in second["order"] if "peer" not in task]
    assert computed == ["F", "F", "BW", "BW"]


@pytest.mark.parametrize("options", [[], ["--loss", "cost"]])
def test_the_candidates_for_the_loss_are_listed(cli, saved, options):
    for path in (saved, DATA / "training.pdmodel"):
        assert "order: mean_0.tmp_0.\n" in cli.refusal("dump", path, "--world-size", 2, *options)


def test_a_2x_program_for_inference_is_refused(cli):
    assert "test mode" in cli.refusal("dump", DATA / "inference.pdmodel", "--world-size", 2)


@pytest.mark.parametrize("suffix", [".json", ".pdmodel"])
def test_damaged_files_are_refused(cli, saved, suffix):
    whole = (saved if suffix == ".json" else DATA / "training.pdmodel").read_bytes()
    for content in (b"", b"[]", b'{"vocab_size": 3}', whole[: len(whole) // 2]):
        (path := saved.with_name(f"damaged{suffix}")).write_bytes(content)
        assert "cannot load" in cli.refusal("dump", path, "--world-size", 2)
