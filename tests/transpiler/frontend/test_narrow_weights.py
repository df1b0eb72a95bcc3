"""A natively bfloat16 parameter of a static graph."""

import paddle
import pytest

from tests.support import scripting
from transpiler import TranspileError


@pytest.mark.parametrize(
    ("optimizer", "words"),
    [("SGD", r"test_narrow_weights.py:\d+: `w` is bfloat16"), ("AdamW", "train it with AdamW")],
)
def test_what_the_cpu_cannot_train_is_refused(optimizer, words):
    with scripting.fresh_programs():
        weight = paddle.pir.core.create_parameter(
            "bfloat16", [4, 4], "w", initializer=paddle.nn.initializer.Constant(0.5)
        )
        x = paddle.static.data("x", [-1, 4]).astype("bfloat16")
        loss = paddle.matmul(x, weight).astype("float32").mean()
        with pytest.raises(TranspileError, match=f"{words}.*in float32"):
            scripting.pipelined(getattr(paddle.optimizer, optimizer)(0.1)).minimize(loss)
