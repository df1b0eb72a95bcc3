import json
import sys

import paddle
import pytest
from click.testing import CliRunner

from transpiler.cli.main import main

# The program of Paddle's own PipelineOptimizer that test_dump.py compares with.
SCRIPT = """
import sys
import paddle
from paddle import nn
from transpiler import fleet

def linear(name, *sizes):
    return nn.Linear(*sizes, paddle.ParamAttr(name + ".w"), paddle.ParamAttr(name + ".b"))

paddle.enable_static()
fleet.init(is_collective=True)
with paddle.static.device_guard("gpu:0"):
    hidden = nn.functional.relu(linear("a", 4, 8)(paddle.static.data("x", [-1, 4])))
    hidden = nn.functional.relu(linear("b", 8, 8)(hidden))
with paddle.static.device_guard("gpu:1"):
    {middle}
    prediction = linear("d", 8, 1)(nn.functional.relu(linear("c", 8, 8)(hidden)))
    loss = nn.functional.square_error_cost(prediction, paddle.static.data("y", [-1, 1])).mean()
strategy, options = fleet.DistributedStrategy(), dict()
strategy.pipeline = True
strategy.pipeline_configs = dict(accumulate_steps=4)
optimizer = paddle.optimizer.SGD(0.1)
{before}
fleet.distributed_optimizer(optimizer, strategy, **options).minimize(loss)
raise SystemExit("The script went on after minimize.")
"""


@pytest.fixture
def script(tmp_path):
    """Writes the script, with more lines in its second stage or before its minimize."""

    def write(middle="pass", before=""):
        path = tmp_path / "train.py"
        path.write_text(SCRIPT.format(middle=middle, before=before))
        return path

    return write


class Command:
    """Runs the command line in this process, with the empty programs that a new one has."""

    def __call__(self, *arguments, exit_code=0):
        was_dynamic, path = paddle.in_dynamic_mode(), list(sys.path)
        paddle.enable_static()
        try:
            with (
                paddle.static.program_guard(paddle.static.Program(), paddle.static.Program()),
                paddle.static.scope_guard(paddle.static.Scope()),
                paddle.utils.unique_name.guard(),
            ):
                result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
                paddle.enable_static()
        finally:
            sys.path[:] = path
            paddle.disable_static() if was_dynamic else paddle.enable_static()
        assert result.exit_code == exit_code, result.output
        return result

    def json(self, *arguments, given=None):
        result = self(*arguments, "--format", "json", *(["--", given] if given else []))
        return json.loads(result.stdout, parse_constant=pytest.fail)

    def refusal(self, *arguments):
        result = self(*arguments, exit_code=2)
        assert result.stdout == ""
        return result.stderr


@pytest.fixture
def cli():
    return Command()
