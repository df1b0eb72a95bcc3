from pathlib import Path

DROP_ALL_REDUCE = """
options["passes"] = [lambda p: p.with_ops(op for op in p.ops if op.type != "all_reduce")]
"""


def test_the_report_counts_over_a_whole_cluster(cli, script):
    report = cli.json("check", script(), "--world-size", 1024)
    assert (report["ranks"], report["replicas"], report["pipeline_degree"]) == (1024, 512, 2)
    assert report["transfers"] == 512 * 4 * 2  # each micro-batch crosses the cut both ways
    assert report["updates"] == 512 * 8
    assert report["warnings"] == []
    assert "Verified 1,024 ranks" in cli("check", script(), "--world-size", 1024).stdout


def test_ops_that_mix_rows_need_no_warning(cli, script):
    path = script("hidden = nn.BatchNorm1D(8)(hidden)")
    assert cli.json("check", path, "--world-size", 2)["warnings"] == []


def test_a_wrong_pass_is_refused(cli, script):
    assert "passes" in cli.refusal("check", script(before=DROP_ALL_REDUCE), "--world-size", 4)


def test_a_saved_program_is_checked(cli):
    path = Path(__file__).with_name("data") / "training.pdmodel"
    options = "--world-size 4 --loss mean_0.tmp_0 --micro-batches 3 --recompute".split()
    assert cli.json("check", path, *options)["transfers"] == 2 * 3 * 2
