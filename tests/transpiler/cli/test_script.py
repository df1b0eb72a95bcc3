import json
import subprocess
import sys

import pytest

NOISE = """
import atexit, ctypes, os
print("from python", sys.argv[1:], fleet.worker_index(), paddle.distributed.get_world_size())
ctypes.CDLL(None).printf(b"from c\\n")
os.system("echo from a child")
atexit.register(print, "at exit")
import sibling
"""


def test_stdout_holds_only_the_result(script, tmp_path):
    (tmp_path / "sibling.py").write_text("print('from a sibling')")
    options = ["--world-size", "4", "--rank", "3", "--format", "json", "--", "--size", "a b"]
    command = [sys.executable, "-m", "transpiler", "dump", script(before=NOISE), *options]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert json.loads(result.stdout)["ranks"][0]["rank"] == 3
    for line in ("python ['--size', 'a b'] 3 4", "from c", "a child", "at exit", "a sibling"):
        assert line in result.stderr


def test_no_weights_are_allocated(cli, script):
    path = script(
        "hidden = linear('up', 2**18, 8)(linear('huge', 2**18, 2**18)(hidden.tile([1, 2**15])))"
    )
    assert "float32[262144,262144]" in cli("dump", path, "--world-size", 2).stdout  # 256 GiB


@pytest.mark.parametrize(
    ("before", "message"),
    [
        ("sys.exit(3)", "exited before it called minimize, with status 3"),
        ("optimizer.minimize(loss); sys.exit()", "train.py:23: This is plain Paddle's minimize"),
        (
            "optimizer.minimize(loss)\nwhile True: paddle.static.Executor().run()",
            "train.py:23: This is plain Paddle's minimize",
        ),
        ("options['chunks'] = 0", "train.py:24: chunks is 0"),
    ],
)
def test_a_script_that_gives_no_pipeline_is_refused(cli, script, before, message):
    refusal = cli.refusal("dump", script(before=before), "--world-size", 2)
    assert message in refusal and "Traceback" not in refusal


def test_a_failing_script_shows_its_own_traceback(cli, script):
    refusal = cli.refusal("dump", script(before="1 / 0"), "--world-size", 2)
    assert 'train.py", line 23' in refusal and "ZeroDivisionError" in refusal
    assert "runpy" not in refusal
    assert "SyntaxError" in cli.refusal("dump", script(before="def"), "--world-size", 2)


def test_other_refusals(cli, script, tmp_path):
    (empty := tmp_path / "empty.py").write_text("")
    assert "never calls minimize" in cli.refusal("dump", empty, "--world-size", 2)
    assert "no file" in cli.refusal("dump", tmp_path / "absent.py", "--world-size", 2)
    assert "at least 1" in cli.refusal("dump", script(), "--world-size", 0)
    assert "not a multiple" in cli.refusal("dump", script(), "--world-size", 3)
    assert "saved program" in cli.refusal("dump", script(), "--world-size", 2, "--chunks", 2)
