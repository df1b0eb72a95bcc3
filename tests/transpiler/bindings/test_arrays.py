"""bfloat16 on the host, against Paddle's own casts."""

import numpy as np
import paddle

from transpiler.bindings.arrays import converted, widened


def test_bfloat16_rounds_to_the_nearest_even_and_keeps_what_is_not_finite():
    ties = np.array([1 + 2**-8, 1 + 3 * 2**-8, 1 + 2**-8 + 2**-20, np.inf, 3.4e38], "float32")
    expected = [1, 1 + 2**-6, 1 + 2**-7, np.inf, np.inf]
    assert widened(converted(ties, "bfloat16")).tolist() == expected
    assert np.isnan(widened(converted(np.array(np.nan), "bfloat16")))


def test_every_bfloat16_widens_as_in_paddle():
    bits = np.arange(2**16, dtype="uint16")
    with paddle.base.dygraph.guard():
        expected = paddle.to_tensor(bits).astype("float32").numpy()
    np.testing.assert_array_equal(widened(bits), expected)
