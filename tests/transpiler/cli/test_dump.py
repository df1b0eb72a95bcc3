import re
import shutil
import subprocess
from xml.etree import ElementTree

import pytest

# Recorded from Paddle 3.3.1's own PipelineOptimizer, for the same model and layout.
STOCK_RINGS = {1: [[0, 1, 2, 3]], 2: [[0, 2], [1, 3]], 20: [[0, 1], [2, 3]], 21: [[1, 0], [3, 2]]}
STOCK_STARTUP = ["broadcast 2", "c_sync_comm_stream 2"]
STOCK_MAIN = [  # without the linear layers, which we fuse
    "relu, relu, c_sync_calc_stream, send_v2 20, recv_v2 21, relu_grad, all_reduce 2, sgd_",
    "recv_v2 20, mean, scale, mean_grad, c_sync_calc_stream, send_v2 21, "
    "c_sync_comm_stream 21, sgd_",
]
OP_KEYS = {"type", "role", "stage", "task", "inputs", "outputs", "attrs"}


def kinds(ops):
    return [f"{op['type']} {op['attrs'].get('ring_id', '')}".strip() for op in ops]


def in_order(wanted, found):
    rest = iter(found)
    return all(each in rest for each in wanted)


def test_two_by_two_has_the_rings_and_ops_of_paddles_own_pipeline(cli, script):
    dump = cli.json("dump", script(), "--world-size", 4)
    for ring_id, groups in STOCK_RINGS.items():
        assert [ring["ranks"] for ring in dump["rings"] if ring["id"] == ring_id] == groups
    for number, rank in enumerate(dump["ranks"]):
        position, main = number % 2, rank["main"]
        assert (rank["rank"], rank["replica"], rank["stages"]) == (number, number // 2, [position])
        assert in_order(STOCK_STARTUP, kinds(rank["startup"]))
        assert in_order(STOCK_MAIN[position].split(", "), kinds(main))
        assert in_order(["zero_bucket", "accumulate", "all_reduce 2", "sgd_"], kinds(main))
        own = {f"{layer}.{part}" for layer in ("ab", "cd")[position] for part in "wb"}
        assert {
            n for op in rank["startup"] if op["type"] == "broadcast" for n in op["inputs"]
        } == own
        reduced = {n for op in main if op["type"] == "all_reduce" for n in op["inputs"]}
        assert reduced == {f"{name}@GRAD@MERGED" for name in own}
        peers = {op["type"]: op["attrs"]["peer"] for op in main if "peer" in op["attrs"]}
        assert peers == {"send_v2": 1, "recv_v2": 0}
    (scale,) = [op for op in dump["ranks"][1]["main"] if op["type"] == "scale"]
    assert scale["attrs"]["scale"] == 0.25 * 0.5  # there, a seed of 0.25 is scaled by 0.5


@pytest.mark.parametrize("mode", ["1F1B", "ZBH1", "ZBV"])
def test_ops_come_after_what_they_read_and_transfers_pair_up(cli, script, mode):
    before = f"strategy.pipeline_configs = dict(accumulate_steps=4, schedule_mode={mode!r})"
    path = script(before=before)
    if mode == "ZBV":
        text = path.read_text().replace('"gpu:1"', '"gpu:3"')
        guarded = (
            'with paddle.static.device_guard("gpu:{}"):\n    hidden = linear("s{}", 8, 8)(hidden)\n'
        )
        last = 'with paddle.static.device_guard("gpu:3")'
        path.write_text(text.replace(last, guarded.format(1, 1) + guarded.format(2, 2) + last))
    dump = cli.json("dump", path, "--world-size", 4)
    ends = {"SEND": [], "RECV": []}
    for rank in dump["ranks"]:
        known = {"x", "y", "@row_weight", "@replica_share", "@global_share"}
        for op in rank["startup"] + rank["main"]:
            assert op.keys() >= OP_KEYS and op["role"] in ("forward", "backward", "optimize")
            assert known.issuperset(op["inputs"]), op
            known.update(op["outputs"])
        tasks = {(op["task"], op["stage"]) for op in rank["main"] if op["task"]}
        assert tasks <= {(task["kind"], task["stage"]) for task in rank["order"]}
        assert all(op["task"] is None for op in rank["main"] if op["type"] == "sgd_")
        for task in rank["order"]:
            if task["kind"] in ends:
                pair = [rank["rank"], task["peer"]][:: 1 if task["kind"] == "SEND" else -1]
                assert {"id": task["ring_id"], "ranks": pair} in dump["rings"]
                ends[task["kind"]].append((pair, task["micro_batch"]))
    assert ends["SEND"] and sorted(ends["SEND"]) == sorted(ends["RECV"])


def test_one_rank_is_the_same_as_in_the_whole_dump(cli, script):
    whole = cli.json("dump", script(), "--world-size", 4)
    one = cli.json("dump", script(), "--world-size", 4, "--rank", 3)
    assert one == {"rings": whole["rings"], "ranks": whole["ranks"][3:]}
    assert "no rank 4" in cli.refusal("dump", script(), "--world-size", 4, "--rank", 4)


def test_json_has_no_infinity(cli, script):
    path = script("hidden = paddle.maximum(hidden, paddle.full([8], float('-inf')))")
    main = cli.json("dump", path, "--world-size", 2)["ranks"][1]["main"]
    assert "-inf" in [op["attrs"].get("value") for op in main]


def test_every_pass_can_be_seen_in_every_format(cli, script):
    dump = ("dump", script(), "--world-size", 2, "--after")
    names = cli.refusal(*dump, "no-such").partition("These do: ")[2].rstrip(".\n").split(", ")
    assert names[0] == "import" and {"send-recv", "scale-loss"} <= set(names)
    for index, name in enumerate(names):
        main = cli.json(*dump, name)["ranks"][0]["main"]
        assert ("send_v2 20" in kinds(main)) == (index >= names.index("send-recv"))
        output = ("text", "dot", "pir")[index % 3]
        assert "sgd_" in cli(*dump, name, "--format", output).stdout
    assert "pd_op.sgd_" in cli(*dump, "import", "--format", "pir").stdout


def test_after_shows_a_program_that_a_later_pass_refuses(cli, script):
    path = script(before="options['passes'] = [lambda program: print('noise')]")
    assert "returned NoneType" in cli.refusal("dump", path, "--world-size", 2)
    assert cli.json("dump", path, "--world-size", 2, "--after", "send-recv")["ranks"]


def test_text_marks_inserted_ops_and_explains_rings(cli, script):
    text = cli("dump", script(), "--world-size", 4).stdout
    assert re.search(r"20 +\[0 -> 1\] \[2 -> 3\] +one-way pair: activations", text)
    assert re.search(r"^  \+ send_v2\(.*ring_id=20", text, re.MULTILINE)
    assert re.search(r"^    \S+ = relu\(.*float32\[-1,8\]  train.py:13", text, re.MULTILINE)
    assert in_order(
        ["rank 1: replica 0, stage 1", "The same ops run on rank 3.", "stage 1 RECV from stage 0"],
        map(str.strip, text.splitlines()),
    )
    order = text.split("order of issue")[1].partition("rank 1:")[0].partition("\n")[2]
    assert re.findall(r"\b[FBW]+\d", order) == "F0 F1 BW0 F2 BW1 F3 BW2 BW3".split()


def test_pir_has_paddles_programs_with_the_host_ops_between(cli, script):
    text = cli("dump", script(), "--world-size", 2, "--rank", 0, "--format", "pir").stdout
    found = re.findall(r'"(pd_op\.\w+)"|// host: .*?(\w+)\(', text)
    wanted = ["pd_op.uniform", "pd_op.relu", "send_v2", "recv_v2", "pd_op.relu_grad", "pd_op.sgd_"]
    assert in_order(wanted, map("".join, found))
    assert "pd_op.mean" not in text


@pytest.mark.skipif(not shutil.which("dot"), reason="Graphviz is not installed")
def test_graphviz_draws_names_as_they_are(cli, script):
    name = 'a"]; \\N <b> &lt; é'
    path = script(f"hidden = linear({name!r}, 8, 8)(hidden)")
    dot = cli("dump", path, "--world-size", 2, "--format", "dot").stdout
    svg = subprocess.run(["dot", "-Tsvg"], input=dot.encode(), capture_output=True, check=True)
    texts = [node.text for node in ElementTree.fromstring(svg.stdout).findall(".//{*}text")]
    assert {f"{name}.w", "send_v2, ring 20", "rank 1: replica 0, stage 1"} <= set(texts)


@pytest.mark.parametrize(
    "before",
    [
        "strategy.amp, strategy.amp_configs = True, dict(use_pure_bf16=True)",
        "strategy.sharding, strategy.sharding_configs = True, dict(stage=1)",
        "strategy.gradient_merge, strategy.gradient_merge_configs = True, dict(k_steps=2)",
        "strategy.recompute = True",
    ],
)
def test_strategies_and_control_flow_show_in_every_format(cli, script, before):
    middle = "hidden = paddle.static.nn.cond(paddle.rand([]) > 0.5, hidden.sin, hidden.cos)"
    path = script(middle, f"optimizer = paddle.optimizer.Adam()\n{before}")
    for output in ("text", "json", "dot", "pir"):
        shown = cli("dump", path, "--world-size", 4, "--format", output).stdout
        assert "adam_" in shown and ("pd_op.sin_grad" in shown) == (output == "pir")


def test_an_absurd_world_gets_a_refusal(cli, script):
    assert "at most 1,048,576" in cli.refusal("dump", script(), "--world-size", 10**9)
    assert "too many to list" in cli.refusal("dump", script(), "--world-size", 2**20)
